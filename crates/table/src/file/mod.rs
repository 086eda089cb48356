//! A table in the directory: one SQLite file, which `docs/format-table.md` describes.
//!
//! Each space is an SQL table whose rows are numbered from 1 in the order of their cells, and a row's
//! checksum covers its number. So a reader can prove that it has missed no cell, without trusting SQLite's
//! pages, which have no checksums.

mod batch;
mod checksum;
mod header;
mod insert;
mod layout;
mod natural;
mod reader;
mod sort;
mod sqlite;
mod writer;

pub use reader::TableFile;
pub use writer::TableWriter;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contents {
    pub records: u64,
    /// Of the users' values alone.
    pub value_bytes: u64,
}
