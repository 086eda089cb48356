//! Runs SQLite's half of a writer's work on a thread of its own.

use std::{
    mem,
    ops::Range,
    sync::mpsc::{self, SyncSender},
    thread::{self, JoinHandle},
};

use millpond_model::{Error, Result};
use rusqlite::{Connection, Statement, types::ValueRef};

use super::sqlite::failure;

/// One statement for many rows opens its B-trees once.
const STATEMENT_ROWS: usize = 32;

/// Owns a connection in a transaction, and has closed it by the time it is dropped.
pub struct Inserter {
    /// `None` asks for the commit.
    sender: Option<SyncSender<Option<Rows>>>,
    thread: Option<JoinHandle<rusqlite::Result<()>>>,
}

impl Inserter {
    pub fn start(db: Connection) -> Result<Self> {
        // With no queue, at most one batch is being filled and one inserted.
        let (sender, receiver) = mpsc::sync_channel::<Option<Rows>>(0);
        let run = move || {
            for rows in receiver {
                match rows {
                    Some(rows) => rows.insert(&db)?,
                    None => db.execute_batch("COMMIT")?,
                }
            }
            db.close().map_err(|(_, cause)| cause)
        };
        let thread = thread::Builder::new().name("table-file".into()).spawn(run);
        let thread = thread.map_err(|cause| Error::io("no thread can be started", cause))?;
        Ok(Self { sender: Some(sender), thread: Some(thread) })
    }

    /// An error is that of earlier rows, and nothing may be sent after it.
    pub fn send(&mut self, rows: Rows) -> Result<()> {
        let sender = self.sender.as_ref().expect("nothing is sent after an error");
        sender.send(Some(rows)).or_else(|_| self.join())
    }

    pub fn commit(mut self) -> Result<()> {
        // If the thread has ended, joining it tells why.
        let _ = self.sender.as_ref().map(|sender| sender.send(None));
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        self.sender = None;
        let thread = self.thread.take().expect("nothing is sent after an error");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(failure)
    }
}

impl Drop for Inserter {
    fn drop(&mut self) {
        self.sender = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Rows of one SQL table, value after value.
pub struct Rows {
    table: String,
    columns: usize,
    values: Vec<Held>,
    bytes: Vec<u8>,
}

enum Held {
    Null,
    Integer(i64),
    Real(f64),
    Text(Range<usize>),
    Blob(Range<usize>),
}

impl Rows {
    pub fn new(table: &str, columns: usize) -> Self {
        Self { table: table.to_owned(), columns, values: Vec::new(), bytes: Vec::new() }
    }

    pub fn push(&mut self, value: ValueRef) {
        let mut keep = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            self.bytes.len() - bytes.len()..self.bytes.len()
        };
        self.values.push(match value {
            ValueRef::Null => Held::Null,
            ValueRef::Integer(number) => Held::Integer(number),
            ValueRef::Real(number) => Held::Real(number),
            ValueRef::Text(bytes) => Held::Text(keep(bytes)),
            ValueRef::Blob(bytes) => Held::Blob(keep(bytes)),
        });
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&*self.values)
    }

    pub fn take(&mut self) -> Self {
        assert!(self.values.len().is_multiple_of(self.columns), "a row of {} is unfinished", self.table);
        let next =
            Self { values: Vec::with_capacity(self.values.len()), ..Self::new(&self.table, self.columns) };
        mem::replace(self, next)
    }

    fn insert(&self, db: &Connection) -> rusqlite::Result<()> {
        let odd = self.values.len() % (STATEMENT_ROWS * self.columns);
        let (many, rest) = self.values.split_at(self.values.len() - odd);
        for (values, rows) in [(many, STATEMENT_ROWS), (rest, 1)] {
            if values.is_empty() {
                continue;
            }
            let marks = vec![format!("({})", vec!["?"; self.columns].join(",")); rows].join(",");
            // With OR FAIL, SQLite does not prepare to undo a statement.
            let mut statement =
                db.prepare_cached(&format!("INSERT OR FAIL INTO {} VALUES {marks}", self.table))?;
            for values in values.chunks(rows * self.columns) {
                (1..).zip(values).try_for_each(|(at, value)| self.bind(&mut statement, at, value))?;
                statement.raw_execute()?;
            }
        }
        Ok(())
    }

    fn bind(&self, statement: &mut Statement, at: usize, value: &Held) -> rusqlite::Result<()> {
        let bytes = |range: &Range<usize>| &self.bytes[range.clone()];
        match value {
            Held::Null => statement.raw_bind_parameter(at, rusqlite::types::Null),
            Held::Integer(number) => statement.raw_bind_parameter(at, *number),
            Held::Real(number) => statement.raw_bind_parameter(at, *number),
            Held::Text(range) => statement.raw_bind_parameter(at, &*String::from_utf8_lossy(bytes(range))),
            Held::Blob(range) => statement.raw_bind_parameter(at, bytes(range)),
        }
    }
}
