//! Verified reads of records, from the pool or from files.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use millpond_model::{CHECKSUM_SPAN_BYTES, Error, Extent, Place, Result, StoredRecord, Tier, bail, error};

use crate::{ArrayViewMut, Files, Pool, crc32c};

/// The part of a record that one checksum covers.
#[derive(Clone, Copy, PartialEq)]
struct Span {
    place: Place,
    len: u64,
    checksum: u32,
}

/// Reads records wherever they are. Make one for each read operation: it trusts the span that it verified
/// last, so that many small runs in ascending order verify each span once.
pub struct Records<'a> {
    pool: &'a Pool,
    files: &'a Files,
    open: Option<(u64, File)>,
    /// The last span that was read from a file.
    buffer: Vec<u8>,
    verified: Option<Span>,
}

impl<'a> Records<'a> {
    pub fn new(pool: &'a Pool, files: &'a Files) -> Self {
        Self { pool, files, open: None, buffer: Vec::new(), verified: None }
    }

    /// Copies `len` bytes from `from_byte` of the record to byte `to_byte` of the array's C order.
    /// After an error, that part of the array holds anything.
    pub fn copy(
        &mut self,
        record: &StoredRecord,
        from_byte: u64,
        len: u64,
        to: &mut ArrayViewMut,
        mut to_byte: u64,
    ) -> Result<()> {
        if let Place::Memory { offset } = record.place
            && len > 0
            && to.is_transposed()
        {
            // One span holds too few rows to fill a tile.
            self.visit(record, from_byte, len, &mut |_| {})?;
            to.store(to_byte, self.pool.bytes(Extent { offset: offset + from_byte, len }));
            return Ok(());
        }
        for (span, wanted) in spans(record, from_byte, len)? {
            let wanted_bytes = wanted.len() as u64;
            if wanted_bytes == span.len {
                let checksum = to.store_and_checksum(to_byte, self.fetch(span)?);
                self.check(span, checksum)?;
            } else {
                to.store(to_byte, &self.verify(span)?[wanted]);
            }
            to_byte += wanted_bytes;
        }
        Ok(())
    }

    /// Shows `f` the same bytes, in order and each only after it has been verified.
    pub fn visit(
        &mut self,
        record: &StoredRecord,
        from_byte: u64,
        len: u64,
        f: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        for (span, wanted) in spans(record, from_byte, len)? {
            f(&self.verify(span)?[wanted]);
        }
        Ok(())
    }

    fn verify(&mut self, span: Span) -> Result<&[u8]> {
        if self.verified != Some(span) {
            let checksum = crc32c(self.fetch(span)?);
            self.check(span, checksum)?;
        }
        Ok(match span.place {
            Place::Memory { offset } => self.pool.bytes(Extent { offset, len: span.len }),
            Place::File { .. } => &self.buffer,
        })
    }

    fn check(&mut self, span: Span, checksum: u32) -> Result<()> {
        if checksum != span.checksum {
            return Err(self.damaged(span, "fail their checksum"));
        }
        self.verified = Some(span);
        Ok(())
    }

    /// The span's bytes, not yet verified.
    fn fetch(&mut self, span: Span) -> Result<&[u8]> {
        self.verified = None;
        match span.place {
            Place::Memory { offset } => match (Extent { offset, len: span.len }) {
                extent if self.pool.contains(extent) => Ok(self.pool.bytes(extent)),
                _ => Err(self.damaged(span, "are missing")),
            },
            Place::File { tier, file, offset } => match self.read_file(tier, file, offset, span.len) {
                Ok(()) => Ok(&self.buffer),
                Err(cause)
                    if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof) =>
                {
                    Err(self.damaged(span, "are missing"))
                }
                Err(cause) => {
                    let path = self.files.path(tier, file);
                    Err(Error::io(format_args!("cannot read {}", path.display()), cause))
                }
            },
        }
    }

    fn read_file(&mut self, tier: Tier, number: u64, offset: u64, len: u64) -> io::Result<()> {
        let file = match self.open.take() {
            Some((open, file)) if open == number => file,
            _ => File::open(self.files.path(tier, number))?,
        };
        self.buffer.resize(len as usize, 0);
        self.open.insert((number, file)).1.read_exact_at(&mut self.buffer, offset)
    }

    fn damaged(&self, span: Span, how: &str) -> Error {
        let (path, offset) = match span.place {
            Place::Memory { offset } => (self.pool.path().to_owned(), offset),
            Place::File { tier, file, offset } => (self.files.path(tier, file), offset),
        };
        error!(Corrupt, "the {} bytes at {offset} of {} {how}", span.len, path.display())
    }
}

/// The spans that hold `len` bytes from `from_byte` of a record, each with its part of those bytes.
fn spans(
    record: &StoredRecord,
    from_byte: u64,
    len: u64,
) -> Result<impl Iterator<Item = (Span, Range<usize>)>> {
    let end = from_byte.saturating_add(len);
    if end > record.len || record.checksums.len() as u64 != record.len.div_ceil(CHECKSUM_SPAN_BYTES) {
        let (bytes, checksums) = (record.len, record.checksums.len());
        bail!(
            Corrupt,
            "a record of {bytes} bytes and {checksums} checksums lacks bytes {from_byte} to {end}"
        );
    }
    let indices =
        if len == 0 { 0..0 } else { from_byte / CHECKSUM_SPAN_BYTES..end.div_ceil(CHECKSUM_SPAN_BYTES) };
    Ok(indices.map(move |index| {
        let start = index * CHECKSUM_SPAN_BYTES;
        let len = CHECKSUM_SPAN_BYTES.min(record.len - start);
        let mut place = record.place;
        let (Place::Memory { offset } | Place::File { offset, .. }) = &mut place;
        *offset = offset.saturating_add(start);
        let wanted = from_byte.saturating_sub(start) as usize..len.min(end - start) as usize;
        (Span { place, len, checksum: record.checksums[index as usize] }, wanted)
    }))
}
