//! The checksum of a row, and the tally of an SQL table.

use rusqlite::{Row, types::ValueRef};
use serde::{Deserialize, Serialize};

/// Sums up SQL values with their types and lengths, so that no byte can move to another column unseen.
#[derive(Default)]
pub struct RowSum(Vec<u8>);

impl RowSum {
    pub fn add(&mut self, value: ValueRef) {
        let (kind, word, bytes): (u8, u64, &[u8]) = match value {
            ValueRef::Integer(number) => (1, number as u64, &[]),
            ValueRef::Real(number) => (2, number.to_bits(), &[]),
            ValueRef::Text(bytes) => (3, bytes.len() as u64, bytes),
            ValueRef::Blob(bytes) => (4, bytes.len() as u64, bytes),
            ValueRef::Null => (5, 0, &[]),
        };
        self.0.push(kind);
        self.0.extend_from_slice(&word.to_le_bytes());
        self.0.extend_from_slice(bytes);
    }

    /// Ends the row.
    pub fn take(&mut self) -> u32 {
        let crc = crc_fast::crc32_iscsi(&self.0);
        self.0.clear();
        crc
    }

    /// The checksum in column `at`, if it is that of the columns before it.
    pub fn verified(&mut self, row: &Row, at: usize) -> Option<u32> {
        (0..at).for_each(|column| self.add(row.get_ref(column).unwrap_or(ValueRef::Null)));
        let crc = self.take();
        (row.get_ref(at).ok()? == ValueRef::Integer(crc.into())).then_some(crc)
    }
}

/// Tells the rows that were written from any others, such as sound rows of an earlier drain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub rows: i64,
    digest: u64,
}

impl Tally {
    pub fn add(&mut self, crc: u32) {
        self.rows += 1;
        self.digest = (self.digest ^ u64::from(crc)).wrapping_mul(0x100_0000_01b3);
    }
}
