//! Puts and deletes. All arguments are checked before anything is written.

use millpond_model::{
    Key, Result, bail,
    cells::Bytes,
    table::{Record, Tag, VALUE_BYTES_MAX},
    units::format_bytes,
};
use millpond_protocol::table::{
    call::weight,
    client::{Expect, ROUND_BYTES, Row, write_rows},
};

use super::{
    Put, Table,
    port::{run, stamps},
};
use crate::replay::{self, tables::Once};

/// Rows with keys in unique indexes commit so many at a time.
pub(super) const TRANSACTED_ROWS_MAX: usize = 4096;

impl Table {
    /// Replaces the record, which then is in no index.
    pub fn put(&self, key: impl Into<Key>, value: &[u8]) -> Result<()> {
        self.put_with(key, value, &Put::new())
    }

    /// `Conflict` if the record is not as expected, or another has one of its keys in a unique index.
    pub fn put_with(&self, key: impl Into<Key>, value: &[u8], put: &Put) -> Result<()> {
        let index: Vec<_> =
            put.index.iter().map(|(name, key)| (name.as_str(), std::slice::from_ref(key))).collect();
        self.put_all(self.cell_keys([key])?, &[value], &index, &put.expect)
    }

    /// Each key is put whole, and the last of equal keys wins. `index` has, by name, one index key for each record.
    ///
    /// After an error other than `Invalid`, some may have been put.
    pub fn put_many<K: Into<Key>>(
        &self,
        keys: impl IntoIterator<Item = K>,
        values: &[impl AsRef<[u8]>],
        index: &[(&str, &[Key])],
    ) -> Result<()> {
        self.put_all(self.cell_keys(keys)?, values, index, &Expect::Anything)
    }

    /// An absent key is no error.
    pub fn delete(&self, key: impl Into<Key>) -> Result<()> {
        self.delete_many([key])
    }

    pub fn delete_many<K: Into<Key>>(&self, keys: impl IntoIterator<Item = K>) -> Result<()> {
        let rows = self.cell_keys(keys)?.into_iter().map(|key| Row { key, cell: None });
        replay::tables::write(format_args!("a delete from the table {:?}", self.name()), |once| {
            self.write(rows.collect(), &Expect::Anything, false, once)
        })
    }

    fn put_all(
        &self,
        keys: Vec<Bytes>,
        values: &[impl AsRef<[u8]>],
        index: &[(&str, &[Key])],
        expect: &Expect,
    ) -> Result<()> {
        let name = self.name();
        replay::tables::write(format_args!("a put into the table {name:?}"), |once| {
            // A receipt tells of a refusal only until the index's entries are taken back.
            if once.as_ref().is_some_and(|once| once.is_repeated)
                && *expect != Expect::Anything
                && !index.is_empty()
            {
                bail!(
                    Unavailable,
                    "this rank died during a put with expect and index keys into {name:?}, so the outcome is not known"
                );
            }
            self.put_rows(keys, values, index, expect, once)
        })
    }

    fn put_rows(
        &self,
        keys: Vec<Bytes>,
        values: &[impl AsRef<[u8]>],
        index: &[(&str, &[Key])],
        expect: &Expect,
        mut once: Option<&mut Once>,
    ) -> Result<()> {
        let (name, count) = (self.name(), keys.len());
        if values.len() != count {
            bail!(Invalid, "cannot put {count} keys with {} values into the table {name:?}", values.len());
        } else if let Some(len) =
            values.iter().map(|value| value.as_ref().len()).find(|&len| len > VALUE_BYTES_MAX)
        {
            let limit = format_bytes(VALUE_BYTES_MAX as u64);
            bail!(Invalid, "cannot put a value of {len} bytes into the table {name:?}; the limit is {limit}");
        }
        let mut columns = self.columns(index, count, once.as_deref())?;
        let is_unique = columns.iter().any(|column| column.as_slice().first().is_some_and(|tag| tag.unique));
        let (rows_max, bytes_max) = match is_unique {
            true => (TRANSACTED_ROWS_MAX, ROUND_BYTES),
            false if once.is_some() => (usize::MAX, ROUND_BYTES),
            false => (usize::MAX, if count > 1 { self.finder.last()?.round_bytes } else { 0 }),
        };
        let (mut rows, mut bytes) = (Vec::new(), 0);
        for (left, (key, value)) in (0..count).rev().zip(keys.into_iter().zip(values)) {
            let tags = columns.iter_mut().filter_map(Iterator::next).collect();
            let cell = Record { tags, value: value.as_ref() }.encode();
            bytes += weight(&key, &cell);
            rows.push(Row { key, cell: Some(cell) });
            // A transaction takes all of a call or none.
            if left == 0 || (self.transacted.is_none() && (bytes >= bytes_max || rows.len() >= rows_max)) {
                self.write(std::mem::take(&mut rows), expect, is_unique, once.as_deref_mut())?;
                bytes = 0;
            }
        }
        Ok(())
    }

    /// The tags of `count` records, index by index in the order of their spaces.
    fn columns(
        &self,
        index: &[(&str, &[Key])],
        count: usize,
        once: Option<&Once>,
    ) -> Result<Vec<std::vec::IntoIter<Tag>>> {
        let (mut columns, mut stamp) = (std::collections::BTreeMap::new(), stamps(once));
        for &(name, keys) in index {
            let index = self.index(name)?;
            if keys.len() != count {
                bail!(Invalid, "cannot put {count} keys with {} keys of the index {name:?}", keys.len());
            }
            let tags = keys.iter().map(|key| index.tag(key, stamp())).collect::<Result<Vec<_>>>()?;
            if columns.insert(index.space, tags.into_iter()).is_some() {
                bail!(Invalid, "a put names the index {name:?} twice");
            }
        }
        Ok(columns.into_values().collect())
    }

    fn write(&self, rows: Vec<Row>, expect: &Expect, is_unique: bool, once: Option<&mut Once>) -> Result<()> {
        let refused = match &self.transacted {
            Some(transacted) => transacted.with(|draft, port| run(draft.write(port, rows, expect)))?,
            None if is_unique => self.transact(|draft, port| run(draft.write(port, rows.clone(), expect)))?,
            None => run(write_rows(&mut self.finder.batch_port(once)?, rows, expect))?,
        };
        let Some(key) = refused.first() else { return Ok(()) };
        let how = if *expect == Expect::Absent { "exists" } else { "does not have the expected value" };
        bail!(Conflict, "the record {} of the table {:?} {how}", self.key_of(key)?, self.name())
    }
}
