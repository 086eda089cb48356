//! A table as its servers see it: one ordered map of *cells*, from bytes to bytes, and the traits of what stores them.

pub use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use crate::Result;

/// The keys from `start` up to, but not with, `stop`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub start: Bytes,
    /// `None` for no end.
    pub stop: Option<Bytes>,
}

impl Span {
    pub fn contains(&self, key: &[u8]) -> bool {
        *self.start <= *key && self.stop.as_deref().is_none_or(|stop| key < stop)
    }

    pub fn is_empty(&self) -> bool {
        self.stop.as_ref().is_some_and(|stop| *stop <= self.start)
    }

    /// What is in both.
    pub fn clip(&self, other: &Self) -> Self {
        let stop = self.stop.iter().chain(&other.stop).min().cloned();
        Self { start: (&self.start).max(&other.start).clone(), stop }
    }

    /// The parts before and after `other` that are not empty.
    pub fn without(&self, other: &Self) -> impl Iterator<Item = Self> + use<> {
        let before = self.clip(&Self { start: Bytes::new(), stop: Some(other.start.clone()) });
        let after = other.stop.clone().map(|start| self.clip(&Self { start, stop: None }));
        [before].into_iter().chain(after).filter(|part| !part.is_empty())
    }

    /// What a scan has left to do once it has had `key`.
    pub fn past(&self, key: &[u8], reverse: bool) -> Self {
        match reverse {
            true => Self { start: self.start.clone(), stop: Some(Bytes::copy_from_slice(key)) },
            false => Self { start: after(key), stop: self.stop.clone() },
        }
    }

    /// For an ordered map's `range`. An empty span gives bounds that are in order too.
    pub fn bounds(&self) -> (std::ops::Bound<&[u8]>, std::ops::Bound<&[u8]>) {
        use std::ops::Bound::{Excluded, Included, Unbounded};
        (
            Included(&*self.start),
            self.stop.as_deref().map_or(Unbounded, |stop| Excluded(stop.max(&*self.start))),
        )
    }
}

/// The lowest key above this one.
pub fn after(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edit {
    Put(Bytes, Bytes),
    Delete(Bytes),
    Clear(Span),
}

/// Is given a key and its value, and says whether the scan should go on.
pub type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> bool;

/// Cells to read. Bytes that fail their checksum give `Corrupt`.
pub trait View {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>>;
    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()>;
}

/// One server's cells of one table, with *notes* that only their writer understands. Both outlive a kill at any
/// instruction, and opening it again gives back the last summary and the notes after that.
pub trait Shelf: View {
    /// Makes the edits, in their order, and keeps the note unless it is empty: all of it, or after an error none.
    fn write(&mut self, edits: &[Edit], note: &[u8]) -> Result<()>;
    /// An error while it cannot make room for more. Whoever could refuse a write asks this first.
    fn check_room(&self) -> Result<()> {
        Ok(())
    }
    /// As [`Self::write`], but it goes beyond its share of memory if it must.
    fn write_anyway(&mut self, edits: &[Edit], note: &[u8]) -> Result<()> {
        self.write(edits, note)
    }
    /// Whether its log is long, and can be cut once it has a summary.
    fn wants_summary(&self) -> bool;
    /// Puts one note in the place of all so far.
    fn summarize(&mut self, note: &[u8]) -> Result<()>;
    /// The cells as they are now, whatever is written later.
    fn snapshot(&mut self) -> Result<Box<dyn View + Send>>;
}

/// The trivial view: the tests' oracle, and that of a table with nothing in it.
impl View for std::collections::BTreeMap<Bytes, Bytes> {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(Self::get(self, key).cloned())
    }

    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()> {
        let (mut cells, visit) =
            (self.range::<[u8], _>(span.bounds()), |(key, value): (&Bytes, &Bytes)| visit(key, value));
        if reverse {
            cells.rev().all(visit)
        } else {
            cells.all(visit)
        };
        Ok(())
    }
}
