//! Gathers rows for one SQL table, with their checksums.

use millpond_model::Result;
use rusqlite::types::ValueRef;

use super::{
    checksum::{RowSum, Tally},
    insert::{Inserter, Rows},
};

const BATCH_BYTES: usize = 1 << 20;

pub struct Batch {
    rows: Rows,
    sum: RowSum,
    /// Of every row so far, flushed or not.
    pub tally: Tally,
}

impl Batch {
    pub fn new(table: &str, columns: usize) -> Self {
        Self { rows: Rows::new(table, columns), sum: RowSum::default(), tally: Tally::default() }
    }

    /// Begins a row of a table whose first column is its rowid. Given none, SQLite counts on from the last
    /// in the same way, and saves a search.
    pub fn number(&mut self) {
        self.sum.add(ValueRef::Integer(self.tally.rows + 1));
        self.rows.push(ValueRef::Null);
    }

    /// The next columns of a row, which its checksum covers.
    pub fn add<'a>(&mut self, values: impl IntoIterator<Item = ValueRef<'a>>) {
        for value in values {
            self.sum.add(value);
            self.rows.push(value);
        }
    }

    /// Adds the row's checksum.
    pub fn seal(&mut self) {
        let crc = self.sum.take();
        self.tally.add(crc);
        self.rows.push(ValueRef::Integer(crc.into()));
    }

    /// A column after the row's checksum, and outside it.
    pub fn append(&mut self, value: ValueRef) {
        self.rows.push(value);
    }

    pub fn flush_if_full(&mut self, db: &mut Inserter) -> Result<()> {
        if self.rows.held_bytes() < BATCH_BYTES { Ok(()) } else { self.flush(db) }
    }

    pub fn flush(&mut self, db: &mut Inserter) -> Result<()> {
        db.send(self.rows.take())
    }
}
