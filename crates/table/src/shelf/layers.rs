//! Reads through memtables and the engine below them, for a shelf and for its snapshots.

use std::{cmp::Ordering, iter::Peekable};

use millpond_model::{
    Result,
    cells::{Bytes, Span, View, Visit},
};

use super::{
    engine::Reader,
    memtable::{Change, Memtable},
};

/// A memtable in front of older cells.
pub struct Layer<'a> {
    pub memtable: &'a Memtable,
    pub below: Option<&'a mut dyn View>,
}

/// What lies below the active memtable.
#[derive(Default)]
pub struct Older {
    pub frozen: Option<Memtable>,
    pub reader: Option<Reader>,
}

pub struct Snapshot {
    pub active: Memtable,
    pub older: Older,
}

impl View for Layer<'_> {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        match (self.memtable.get(key)?, &mut self.below) {
            (None, Some(below)) => below.get(key),
            (value, _) => Ok(value.flatten()),
        }
    }

    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()> {
        if span.is_empty() {
            return Ok(());
        }
        let mut own = self.memtable.changes(span, reverse).peekable();
        if let Some(below) = &mut self.below {
            for part in self.memtable.uncleared(span, reverse) {
                let mut goes_on = Ok(true);
                below.scan(&part, reverse, &mut |key, value| {
                    goes_on = merge(&mut own, key, value, reverse, visit);
                    matches!(goes_on, Ok(true))
                })?;
                if !goes_on? {
                    return Ok(());
                }
            }
        }
        for change in own {
            if !show(change, visit)? {
                break;
            }
        }
        Ok(())
    }
}

fn show(change: Change, visit: Visit) -> Result<bool> {
    Ok(change.value()?.is_none_or(|value| visit(change.key(), value)))
}

/// Visits the changes that come before an older cell, and then that cell or what has become of it.
fn merge<'a>(
    own: &mut Peekable<impl Iterator<Item = Change<'a>>>,
    key: &[u8],
    value: &[u8],
    reverse: bool,
    visit: Visit,
) -> Result<bool> {
    while let Some(&change) = own.peek() {
        let order = if reverse { key.cmp(change.key()) } else { change.key().cmp(key) };
        if order == Ordering::Greater {
            break;
        }
        own.next();
        let goes_on = show(change, visit)?;
        if !goes_on || order == Ordering::Equal {
            return Ok(goes_on);
        }
    }
    Ok(visit(key, value))
}

impl Older {
    pub fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        match (&self.frozen, self.reader.as_mut().map(|reader| reader as &mut dyn View)) {
            (Some(memtable), below) => Layer { memtable, below }.get(key),
            (None, below) => below.map_or(Ok(None), |below| below.get(key)),
        }
    }

    /// Has `read` look through `active` and these.
    pub fn under<T>(&mut self, active: &Memtable, read: impl FnOnce(&mut Layer) -> T) -> T {
        let below = self.reader.as_mut().map(|reader| reader as &mut dyn View);
        match &self.frozen {
            Some(memtable) => {
                read(&mut Layer { memtable: active, below: Some(&mut Layer { memtable, below }) })
            }
            None => read(&mut Layer { memtable: active, below }),
        }
    }
}

impl View for Snapshot {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        self.older.under(&self.active, |cells| cells.get(key))
    }

    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()> {
        self.older.under(&self.active, |cells| cells.scan(span, reverse, visit))
    }
}
