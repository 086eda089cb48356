//! One encrypted connection of frames. An empty frame is a heartbeat.

use std::{
    io::{self, BufReader, ErrorKind, Read, Write},
    net::TcpStream,
    time::Duration,
};

use millpond_model::{Result, error};
use millpond_protocol::codec;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    PublicKey,
    tls::{Tls, explain},
};

/// The description of a step with very many blocks is the longest.
const FRAME_BYTES_MAX: usize = 256 << 20;
/// What one system call moves. It stays in the processor's cache while it is encrypted.
const BURST_BYTES: usize = 128 << 10;

pub(crate) struct Wire {
    socket: BufReader<TcpStream>,
    tls: rustls::Connection,
}

impl Wire {
    /// A read fails after `patience` without a byte.
    pub fn secure(
        socket: TcpStream,
        tls: &Tls,
        dialled: bool,
        patience: Duration,
    ) -> Result<(Self, PublicKey)> {
        socket.set_nodelay(true).and(socket.set_read_timeout(Some(patience))).map_err(explain)?;
        let (mut tls, key) = tls.secure(&socket, dialled).map_err(explain)?;
        tls.set_buffer_limit(Some(BURST_BYTES));
        Ok((Self { socket: BufReader::with_capacity(BURST_BYTES, socket), tls }, key))
    }

    pub fn socket(&self) -> &TcpStream {
        self.socket.get_ref()
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_frames(&[&codec::encode(message)])
    }

    /// Waits for as long as the peer leaves its window shut.
    pub fn send_frames(&mut self, frames: &[&[u8]]) -> Result<()> {
        if let Some(long) = frames.iter().find(|frame| frame.len() > FRAME_BYTES_MAX) {
            return Err(error!(
                Invalid,
                "a message has {} bytes; the limit is {FRAME_BYTES_MAX}",
                long.len()
            ));
        }
        let mut send = || {
            for frame in frames {
                self.write(&(frame.len() as u32).to_le_bytes())?;
                self.write(frame)?;
            }
            self.flush()
        };
        send().map_err(explain)
    }

    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        loop {
            bytes = &bytes[self.tls.writer().write(bytes)?..];
            if bytes.is_empty() {
                return Ok(());
            }
            self.flush()?;
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            uninterrupted(self.tls.write_tls(self.socket.get_mut()))?;
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut frame = Vec::new();
        codec::decode("the other site's message", self.receive_frame(&mut frame)?)
    }

    /// `buffer` only grows.
    pub fn receive_frame<'a>(&mut self, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        let mut prefix = [0; 4];
        while prefix == [0; 4] {
            self.read(&mut prefix).map_err(explain)?;
        }
        let len = u32::from_le_bytes(prefix) as usize;
        if len > FRAME_BYTES_MAX {
            return Err(error!(Invalid, "it sent a message of {len} bytes; the limit is {FRAME_BYTES_MAX}"));
        }
        buffer.resize(buffer.len().max(len), 0);
        self.read(&mut buffer[..len]).map_err(explain)?;
        Ok(&buffer[..len])
    }

    fn read(&mut self, mut out: &mut [u8]) -> io::Result<()> {
        while !out.is_empty() {
            match self.tls.reader().read(out) {
                Ok(len @ 1..) => out = &mut out[len..],
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    uninterrupted(self.tls.read_tls(&mut self.socket))?;
                    self.tls.process_new_packets().map_err(io::Error::other)?;
                }
                _ => return Err(io::Error::other("it has closed the connection")),
            }
        }
        Ok(())
    }
}

/// The caller tries again.
fn uninterrupted(moved: io::Result<usize>) -> io::Result<()> {
    match moved {
        Err(cause) if cause.kind() != ErrorKind::Interrupted => Err(cause),
        _ => Ok(()),
    }
}
