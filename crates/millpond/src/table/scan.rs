//! Lazy scans of tables and indexes.

use millpond_model::{
    Key, KeyType, Result,
    cells::{Bytes, Span},
};
use millpond_protocol::table::client::{self, Found, value_of};
use serde::{Serialize, de::DeserializeOwned};

use super::{ScanOptions, Table, port::run};
use crate::replay;

/// A scan that is given up early has fetched little, and a long one takes few round trips.
const PAGE_RECORDS_MIN: u64 = 256;
const PAGE_RECORDS_MAX: u64 = 1 << 16;

/// Keys with their values. After an error it may be asked again.
pub struct Scan {
    table: Table,
    scan: client::Scan,
    pages: Pages<(Bytes, Bytes)>,
}

/// The same for an index.
pub struct IndexScan {
    table: Table,
    index_key: KeyType,
    scan: client::IndexScan,
    pages: Pages<Found>,
}

/// A record, as an index finds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub index_key: Key,
    pub key: Key,
    pub value: Bytes,
}

struct Pages<T> {
    page: std::vec::IntoIter<T>,
    left: u64,
    page_records: u64,
}

impl<T> Pages<T> {
    fn new(limit: Option<u64>) -> Self {
        Self { page: Vec::new().into_iter(), left: limit.unwrap_or(u64::MAX), page_records: PAGE_RECORDS_MIN }
    }

    fn next(&mut self, fetch: impl FnOnce(u32) -> Result<Vec<T>>) -> Result<Option<T>> {
        if self.page.len() == 0 && self.left > 0 {
            self.page = fetch(self.page_records.min(self.left) as u32)?.into_iter();
            self.left = if self.page.len() == 0 { 0 } else { self.left - self.page.len() as u64 };
            self.page_records = (self.page_records * 4).min(PAGE_RECORDS_MAX);
        }
        Ok(self.page.next())
    }
}

/// The log has each page with the scan's place after it, from where a restarted rank goes on.
fn fetch<S: Clone + Serialize + DeserializeOwned, T: Serialize + DeserializeOwned>(
    table: &Table,
    scan: &mut S,
    next: impl FnOnce(&mut S) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    let Some(call) = replay::enter(format_args!("a scan of the table {:?}", table.name())) else {
        return next(scan);
    };
    let page;
    (page, *scan) = call.once(|| (next(scan), scan.clone()));
    page
}

impl Scan {
    pub(super) fn new(table: &Table, span: Span, options: &ScanOptions) -> Result<Self> {
        table.check_unchecked()?;
        Ok(Self {
            table: table.clone(),
            scan: client::Scan::new(span, options.reverse),
            pages: Pages::new(options.limit),
        })
    }
}

impl Iterator for Scan {
    type Item = Result<(Key, Bytes)>;

    fn next(&mut self) -> Option<Self::Item> {
        let fetch = |limit| {
            fetch(&self.table, &mut self.scan, |scan| {
                run(scan.next(&mut self.table.finder.port(false)?, limit))
            })
        };
        let cell = self.pages.next(fetch).transpose()?;
        Some(cell.and_then(|(key, cell)| Ok((self.table.key_of(&key)?, value_of(cell)?))))
    }

    /// At least so many come without a wait.
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.pages.page.len(), None)
    }
}

impl IndexScan {
    pub(super) fn new(
        table: &Table,
        index_key: KeyType,
        scan: client::IndexScan,
        limit: Option<u64>,
    ) -> Result<Self> {
        table.check_unchecked()?;
        Ok(Self { table: table.clone(), index_key, scan, pages: Pages::new(limit) })
    }
}

impl Iterator for IndexScan {
    type Item = Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        // A page of entries is followed by all their values, so it stays short.
        let fetch = |limit: u32| {
            fetch(&self.table, &mut self.scan, |scan| {
                run(scan.next(&mut self.table.finder.port(false)?, limit.min(1024)))
            })
        };
        let found = self.pages.next(fetch).transpose()?;
        Some(found.and_then(|Found { index_key, key, value }| {
            Ok(Entry {
                index_key: self.index_key.decode(&index_key)?.0,
                key: self.table.key_of(&key)?,
                value,
            })
        }))
    }

    /// At least so many come without a wait.
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.pages.page.len(), None)
    }
}
