use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A record has one CRC32C for each span of this many bytes, so a small read verifies little.
pub const CHECKSUM_SPAN_BYTES: u64 = 256 << 10;

/// Bytes of the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

impl Extent {
    pub fn end(self) -> u64 {
        self.offset + self.len
    }

    pub fn range(self) -> Range<u64> {
        self.offset..self.end()
    }
}

impl From<Range<u64>> for Extent {
    fn from(range: Range<u64>) -> Self {
        Self { offset: range.start, len: range.end - range.start }
    }
}

/// Where a record's first byte is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    Memory { offset: u64 },
    File { tier: Tier, file: u64, offset: u64 },
}

/// Where a buffer's files are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tier {
    /// On the node's own disk.
    Spill,
    /// In the directory's staging folder.
    Overflow,
}

/// All that a reader needs to fetch a record and verify it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredRecord {
    pub place: Place,
    pub len: u64,
    /// One for each [`CHECKSUM_SPAN_BYTES`]; the last span may be shorter.
    pub checksums: Vec<u32>,
}
