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
        next_frame(|out| self.read(out), buffer)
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

/// `read` fills what it is given. `buffer` grows as bytes come, and not by the length that they claim.
pub fn next_frame(mut read: impl FnMut(&mut [u8]) -> io::Result<()>, buffer: &mut Vec<u8>) -> Result<&[u8]> {
    let mut prefix = [0; 4];
    while prefix == [0; 4] {
        read(&mut prefix).map_err(explain)?;
    }
    let len = u32::from_le_bytes(prefix) as usize;
    if len > FRAME_BYTES_MAX {
        return Err(error!(Invalid, "it sent a message of {len} bytes; the limit is {FRAME_BYTES_MAX}"));
    }
    for start in (0..len).step_by(BURST_BYTES) {
        let end = len.min(start + BURST_BYTES);
        buffer.resize(buffer.len().max(end), 0);
        read(&mut buffer[start..end]).map_err(explain)?;
    }
    Ok(&buffer[..len])
}

/// The caller tries again.
fn uninterrupted(moved: io::Result<usize>) -> io::Result<()> {
    match moved {
        Err(cause) if cause.kind() != ErrorKind::Interrupted => Err(cause),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claimed_length_costs_no_memory_and_has_a_limit() {
        for (len, is_allowed) in [(256 << 20, true), ((256 << 20) + 1, false), (u32::MAX, false)] {
            let (mut rest, mut buffer) = (&len.to_le_bytes()[..], Vec::new());
            let error = next_frame(|out| rest.read_exact(out), &mut buffer).unwrap_err();
            assert_eq!(error.message().contains("the limit is"), !is_allowed);
            assert!(buffer.len() <= BURST_BYTES);
        }
    }
}
