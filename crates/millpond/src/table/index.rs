//! A table's secondary indexes.

use millpond_model::{
    Error, Key, KeyType, Result, bail,
    cells::Bytes,
    table::{IndexSchema, Tag},
};
use millpond_protocol::table::client;

use super::{
    IndexScan, ScanOptions, Table,
    port::{run, stamps},
};
use crate::replay::{self, tables::Once};

/// Finds a table's records by another key. A record has at most one key in each index.
#[derive(Clone)]
pub struct Index {
    table: Table,
    pub(super) space: u16,
    schema: IndexSchema,
}

impl Index {
    pub(super) fn new(table: &Table, space: u16, schema: &IndexSchema) -> Self {
        Self { table: table.clone(), space, schema: schema.clone() }
    }

    pub fn name(&self) -> &str {
        &self.schema.name
    }

    pub fn key_type(&self) -> &KeyType {
        &self.schema.key
    }

    pub fn is_unique(&self) -> bool {
        self.schema.unique
    }

    /// In the order of the index keys, and then of the records' keys.
    pub fn scan(&self, options: &ScanOptions) -> Result<IndexScan> {
        let span = options.span_in(self.space, self.key_type()).map_err(|error| self.explain(error))?;
        let scan = client::IndexScan::new(self.schema.clone(), span, options.reverse);
        IndexScan::new(&self.table, self.key_type().clone(), scan, options.limit)
    }

    /// The records for which every field of the index key is at least that of `low`, and below that of `high`.
    pub fn within(&self, low: impl Into<Key>, high: impl Into<Key>) -> Result<IndexScan> {
        let (low, high) = (self.encode(&low.into())?, self.encode(&high.into())?);
        let scan = client::IndexScan::within(self.schema.clone(), self.space, &low, &high);
        IndexScan::new(&self.table, self.key_type().clone(), scan, None)
    }

    /// Gives a record that exists this index key, in place of any that it has.
    pub fn add(&self, key: impl Into<Key>, index_key: impl Into<Key>) -> Result<()> {
        self.add_many([(key, index_key)])
    }

    /// If some records are absent, the others get their index keys, and the result is `NotFound`.
    pub fn add_many<K: Into<Key>, I: Into<Key>>(
        &self,
        pairs: impl IntoIterator<Item = (K, I)>,
    ) -> Result<()> {
        replay::tables::write(format_args!("an add to the index {:?}", self.name()), |once| {
            self.add_tags(pairs, once)
        })
    }

    fn add_tags<K: Into<Key>, I: Into<Key>>(
        &self,
        pairs: impl IntoIterator<Item = (K, I)>,
        once: Option<&mut Once>,
    ) -> Result<()> {
        let (table, mut stamp) = (&self.table, stamps(once.as_deref()));
        let tag = |(key, index_key): (K, I)| {
            Ok((table.cell_key(&key.into())?, self.tag(&index_key.into(), stamp())?))
        };
        let tags = pairs.into_iter().map(tag).collect::<Result<Vec<_>>>()?;
        let absent = match &table.transacted {
            Some(transacted) => transacted.with(|draft, port| run(draft.add_tags(port, tags)))?,
            None if self.is_unique() => {
                let add = |tags: &[_]| table.transact(|draft, port| run(draft.add_tags(port, tags.to_vec())));
                tags.chunks(super::write::TRANSACTED_ROWS_MAX).map(add).collect::<Result<Vec<_>>>()?.concat()
            }
            None => run(client::add_tags(&mut table.finder.batch_port(once)?, tags))?,
        };
        match absent.first() {
            Some(key) => {
                bail!(NotFound, "the table {:?} has no record {} to index", table.name(), table.key_of(key)?)
            }
            None => Ok(()),
        }
    }

    pub(super) fn tag(&self, key: &Key, stamp: u64) -> Result<Tag> {
        Ok(Tag { space: self.space, unique: self.is_unique(), stamp, key: self.encode(key)? })
    }

    fn encode(&self, key: &Key) -> Result<Bytes> {
        let mut bytes = Vec::new();
        self.key_type().encode(key, &mut bytes).map(|()| bytes.into()).map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        error.context(format_args!("in the index {:?} of {:?}", self.name(), self.table.name()))
    }
}
