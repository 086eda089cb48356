//! Stores a table's cells: on a node, behind a log and in one of two engines, and in the directory as an SQLite file.
//!
//! Nothing here knows of ranges, servers or transactions.

pub mod file;
pub mod shelf;
