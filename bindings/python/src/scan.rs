//! The iterator of a table's or an index's scan.

use std::{
    iter::Peekable,
    sync::{Mutex, PoisonError},
};

use millpond::{Bytes, Entry, Error, ErrorKind, Key};
use pyo3::{IntoPyObjectExt, prelude::*, types::PyBytes};

use crate::{
    call::{Handle, blocking, exception},
    key::{key_into, record_into},
};

pub enum Row {
    Record((Key, Bytes)),
    Entry(Entry),
}

type Rows = Peekable<Box<dyn Iterator<Item = millpond::Result<Row>> + Send>>;

/// It keeps the GIL for the rows that it has, and releases it to fetch more.
#[pyclass(frozen, module = "millpond._native")]
pub struct Scan {
    rows: Handle<Mutex<Rows>>,
    pid: u32,
    /// The Python half's table, through which the store is closed at exit.
    _owner: Py<PyAny>,
}

impl Scan {
    pub fn new<T: 'static>(
        scan: impl Iterator<Item = millpond::Result<T>> + Send + 'static,
        row: fn(T) -> Row,
        owner: Py<PyAny>,
    ) -> Self {
        let rows: Box<dyn Iterator<Item = _> + Send> = Box::new(scan.map(move |found| found.map(row)));
        Self { rows: Mutex::new(rows.peekable()).into(), pid: std::process::id(), _owner: owner }
    }

    fn fetched_row(&self) -> Option<millpond::Result<Row>> {
        self.rows.try_lock().ok().filter(|rows| rows.size_hint().0 > 0)?.next()
    }

    /// Whether there is more. It takes no row, so that none is lost if a signal's exception comes instead.
    fn fetch(&self) -> millpond::Result<bool> {
        // A thread that the child lacks may hold the lock.
        if std::process::id() != self.pid {
            let message = "a scan cannot be used in a forked child; open the store again there";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let mut rows = self.rows.lock().unwrap_or_else(PoisonError::into_inner);
        rows.next_if(Result::is_err).transpose()?;
        Ok(rows.peek().is_some())
    }
}

#[pymethods]
impl Scan {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        loop {
            match self.fetched_row().transpose().map_err(exception)? {
                Some(Row::Record(record)) => return record_into(py, record).map(Some),
                Some(Row::Entry(Entry { index_key, key, value })) => {
                    let entry = (key_into(py, &index_key)?, key_into(py, &key)?, PyBytes::new(py, &value));
                    return entry.into_bound_py_any(py).map(Some);
                }
                None if blocking(py, || self.fetch())? => py.check_signals()?,
                None => return Ok(None),
            }
        }
    }
}
