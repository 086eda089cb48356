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

pub fn seal(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = codec::encode_roomy(message, size_of::<u32>() + 1);
    bytes.extend(crc32c(&bytes).to_le_bytes());
    bytes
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
}

impl Post {
    pub fn new(connection: Connection) -> Self {
        Self { connection, mailbox: None, begun: Vec::new() }
    }

    /// Queues it, for the connection's next flush.
    pub fn send(&mut self, message: &impl Serialize) {
        self.send_sealed(seal(message));
    }

    /// The same, but through the mailbox if it fits. It is this side's turn there.
    pub fn send_in_turn(&mut self, message: &impl Serialize) {
        let bytes = seal(message);
        match self.mailbox.as_mut().and_then(|mailbox| mailbox.send(&bytes)) {
            Some(true) => {}
            Some(false) => self.connection.send(&[]),
            None => self.send_sealed(bytes),
        }
    }

    pub fn receive_in_turn<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.mailbox
            .as_mut()
            .and_then(Mailbox::receive)
            .map(|bytes| unseal(&bytes).map_err(io::Error::other))
            .transpose()
    }

    fn send_sealed(&mut self, mut bytes: Vec<u8>) {
        let last = (bytes.len() - 1) / PIECE_BYTES * PIECE_BYTES;
        bytes[..last].chunks(PIECE_BYTES).for_each(|piece| self.connection.send(&[piece, &[1]].concat()));
        bytes.push(0);
        self.connection.send(&bytes[last..]);
    }

    /// `None` if it has not all arrived. After an error the connection is of no more use.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        while let Some(mut frame) = self.connection.receive()? {
            let is_last = frame.pop() == Some(0);
            if self.begun.is_empty() {
                self.begun = frame
            } else {
                self.begun.extend(frame)
            }
            if is_last {
                return unseal(&std::mem::take(&mut self.begun)).map(Some).map_err(io::Error::other);
            }
        }
        Ok(None)
    }
}
