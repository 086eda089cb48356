//! Messages of any size with a checksum each, as tables send them.
//!
//! A message is its encoding and a CRC32C of that. It goes in frames whose last byte says whether more follow, or through
//! a mailbox. An empty frame wakes a side that has a message in that.

use std::io;

use millpond_log::crc32c;
use millpond_model::{Result, bail};
use millpond_net::{Connection, Mailbox};
use millpond_protocol::codec;
use serde::{Serialize, de::DeserializeOwned};

const PIECE_BYTES: usize = 128 << 20;
/// A frame's last byte.
const LAST: u8 = 0;
const MORE: u8 = 1;
/// It is about the way that messages take, and none of them.
const ASIDE: u8 = 2;

pub fn seal(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = codec::encode_roomy(message, size_of::<u32>() + 1);
    bytes.extend(crc32c(&bytes).to_le_bytes());
    bytes
}

fn seal_into(message: &impl Serialize, out: &mut [u8]) -> Option<usize> {
    let len = codec::encode_into(message, out)?;
    let (body, rest) = out.split_at_mut(len);
    *rest.first_chunk_mut()? = crc32c(body).to_le_bytes();
    Some(len + size_of::<u32>())
}

pub fn unseal<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    match bytes.split_last_chunk() {
        Some((body, checksum)) if crc32c(body) == u32::from_le_bytes(*checksum) => {
            codec::decode("a table's message", body)
        }
        _ => bail!(Unavailable, "a table's message was damaged on its way"),
    }
}

pub struct Post {
    pub connection: Connection,
    pub mailbox: Option<Mailbox>,
    /// The first pieces of the next message.
    begun: Vec<u8>,
    aside: Option<Vec<u8>>,
}

impl Post {
    pub fn new(connection: Connection) -> Self {
        Self { connection, mailbox: None, begun: Vec::new(), aside: None }
    }

    /// Queues it, for the connection's next flush.
    pub fn send(&mut self, message: &impl Serialize) {
        self.send_sealed(seal(message));
    }

    /// The same, but through the mailbox if it fits. It is this side's turn there.
    pub fn send_in_turn(&mut self, message: &impl Serialize) {
        match self.mailbox.as_mut().and_then(|mailbox| mailbox.send(|out| seal_into(message, out))) {
            Some(true) => {}
            Some(false) => self.connection.send(&[]),
            None => self.send(message),
        }
    }

    pub fn receive_in_turn<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.mailbox
            .as_mut()
            .and_then(Mailbox::receive)
            .map(|bytes| unseal(bytes).map_err(io::Error::other))
            .transpose()
    }

    pub(crate) fn send_aside(&mut self, message: &impl Serialize) {
        self.connection.send(&[&seal(message)[..], &[ASIDE]].concat());
    }

    /// The last that [`Self::receive`] has come across.
    pub(crate) fn take_aside<T: DeserializeOwned>(&mut self) -> Option<T> {
        unseal(&self.aside.take()?).ok()
    }

    pub(crate) fn send_sealed(&mut self, mut bytes: Vec<u8>) {
        let last = (bytes.len() - 1) / PIECE_BYTES * PIECE_BYTES;
        bytes[..last].chunks(PIECE_BYTES).for_each(|piece| self.connection.send(&[piece, &[MORE]].concat()));
        bytes.push(LAST);
        self.connection.send(&bytes[last..]);
    }

    /// `None` if it has not all arrived. After an error the connection is of no more use.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        while let Some(mut frame) = self.connection.receive()? {
            let mark = frame.pop();
            if mark == Some(ASIDE) {
                self.aside = Some(frame)
            } else if self.begun.is_empty() {
                self.begun = frame
            } else {
                self.begun.extend(frame)
            }
            if mark == Some(LAST) {
                return unseal(&std::mem::take(&mut self.begun)).map(Some).map_err(io::Error::other);
            }
        }
        Ok(None)
    }
}
