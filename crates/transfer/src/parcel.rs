//! Bytes of a record on the wire, after their checksums.

use std::{fs::File, io};

use millpond_log::crc32c;
use millpond_model::{CHECKSUM_SPAN_BYTES, Error, Result, bail, error};
use millpond_net::Blocking;
use millpond_protocol::codec;

/// Sends `len` bytes of a file, and returns once the receiver has them, so that they may change.
pub fn send_parcel(
    stream: &mut Blocking,
    checksums: &[u32],
    file: &File,
    offset: u64,
    len: u64,
) -> io::Result<()> {
    stream.send(&codec::encode(&Some(checksums)))?;
    stream.send_file(file, offset, len)?;
    stream.receive().map(drop)
}

/// One that is arriving. Its errors are `Corrupt` if a checksum fails, and else `Unavailable`.
pub struct Parcel<'a> {
    stream: &'a mut Blocking,
    checksums: Vec<u32>,
    spans_read: usize,
    bytes_left: u64,
}

pub(crate) fn broken(cause: io::Error) -> Error {
    error!(Unavailable, "{cause}")
}

impl<'a> Parcel<'a> {
    /// `header` is its first frame.
    pub fn new(stream: &'a mut Blocking, header: &[u8], len: u64) -> Result<Self> {
        match codec::decode::<Option<Vec<u32>>>("a parcel", header) {
            Ok(Some(checksums)) if checksums.len() as u64 == len.div_ceil(CHECKSUM_SPAN_BYTES) => {
                Ok(Self { stream, checksums, spans_read: 0, bytes_left: len })
            }
            _ => bail!(Unavailable, "it no longer has the record"),
        }
    }

    /// Fills `out`, which is whole spans or all that is left. Each span is checked while it is still in the cache.
    pub fn read(&mut self, out: &mut [u8]) -> Result<()> {
        for span in out.chunks_mut(CHECKSUM_SPAN_BYTES as usize) {
            self.bytes_left -= span.len() as u64;
            self.stream.receive_raw(span, self.bytes_left).map_err(broken)?;
            if crc32c(span) != self.checksums[self.spans_read] {
                bail!(Corrupt, "its bytes fail their checksum");
            }
            self.spans_read += 1;
        }
        Ok(())
    }

    /// Returns the checksums.
    pub fn finish(self) -> Result<Vec<u32>> {
        self.stream.send(&[]).map_err(broken)?;
        Ok(self.checksums)
    }
}
