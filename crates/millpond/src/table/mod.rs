//! Ordered tables: their handles, and the calls that read them.

mod index;
mod options;
mod port;
mod scan;
mod transacted;
mod write;

use std::sync::Arc;

pub use index::Index;
use millpond_model::{
    Error, Key, KeyType, Result, bail,
    cells::{Bytes, Span, after},
    names,
    table::{IndexSchema, RECORDS, SPACE_BYTES, SchemaChange, span_of},
};
use millpond_protocol::{
    message::{Answer, Request},
    table::client::{self, RangeCount},
};
pub use options::{Put, ScanOptions, TableOptions};
use port::{Finder, run};
pub use scan::{Entry, IndexScan, Scan};
pub(crate) use transacted::Transacted;

use crate::{Store, access::unexpected, replay};

/// Records in the order of their keys. Each call on one key takes effect at one moment between its start and its end,
/// and a write is on `copies` nodes when it returns.
///
/// ```
/// use millpond::{Field, Key, Put, ScanOptions, Store, TableOptions};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let store = Store::open(folder.path().join("out"))?;
/// let atoms = store.table_with("atoms", &TableOptions::new().key(Field::Int64).index("energy", Field::Float64))?;
/// atoms.put_with(7, b"argon", &Put::new().index("energy", 1.5))?;
/// assert_eq!(atoms.get(7)?.unwrap(), "argon");
/// let warm = atoms.index("energy")?.scan(&ScanOptions::new().start(1.0))?.next().unwrap()?;
/// assert_eq!(warm.key, Key::from(7));
/// store.close()?;
/// # Ok::<(), millpond::Error>(())
/// ```
#[derive(Clone)]
pub struct Table {
    finder: Arc<Finder>,
    /// For a handle from [`crate::Transaction::table`].
    transacted: Option<Arc<Transacted>>,
}

/// One range of a table's records.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RangeStats {
    /// The id of the server that answers for it, and its node. `None` for a table that is read from the directory.
    pub server: Option<(String, String)>,
    pub count: u64,
    pub min: Option<Key>,
    pub max: Option<Key>,
}

impl Store {
    /// A table that exists.
    pub fn table(&self, name: &str) -> Result<Table> {
        self.table_with(name, &TableOptions::new())
    }

    /// A table, after creating it or storing the options that are given. Any rank may call it, and it waits for none.
    pub fn table_with(&self, name: &str, options: &TableOptions) -> Result<Table> {
        self.check_open()?;
        names::check_table(name)?;
        let open = || Finder::open(self, name, |stored| options.change_of(name, stored));
        let finder = replay::repeatable(format_args!("table({name:?})"), open)?;
        Ok(Table { finder: finder.into(), transacted: None })
    }

    /// The names of all tables, sorted.
    pub fn tables(&self) -> Result<Vec<String>> {
        self.check_open()?;
        replay::logged(format_args!("tables()"), || {
            match self.access.client()?.request(Request::ListTables)? {
                Some((Answer::Names(names), _)) => Ok(names),
                Some((other, _)) => Err(unexpected(&other)),
                None => self.access.contents(|contents| contents.tables.keys().cloned().collect()),
            }
        })
    }

    /// Removes a table from the buffer and the directory.
    pub fn remove_table(&self, name: &str) -> Result<()> {
        let _call = replay::unrepeatable(format_args!("remove_table({name:?})"));
        self.change(Request::RemoveTable(name.to_owned())).map(drop)
    }
}

impl Table {
    pub fn name(&self) -> &str {
        &self.finder.name
    }

    pub fn key_type(&self) -> &KeyType {
        &self.finder.key
    }

    /// In the order in which they were added.
    pub fn indexes(&self) -> Result<Vec<IndexSchema>> {
        let indexes = || Ok(self.finder.refresh(false)?.chart.schema.indexes.clone());
        replay::logged(format_args!("indexes of the table {:?}", self.name()), indexes)
    }

    /// Adds an index, unless there is just such a one. Records come into it by a put, or by [`Index::add`].
    pub fn add_index(&self, name: &str, key: impl Into<KeyType>, unique: bool) -> Result<Index> {
        let indexes = vec![(name.to_owned(), key.into(), Some(unique))];
        let change = SchemaChange { indexes, ..SchemaChange::default() };
        replay::repeatable(format_args!("add_index({name:?})"), || self.finder.change(&change))?;
        self.index(name)
    }

    pub fn index(&self, name: &str) -> Result<Index> {
        replay::repeatable(format_args!("index({name:?})"), || self.find_index(name))
    }

    fn find_index(&self, name: &str) -> Result<Index> {
        let find = |schema: &millpond_model::table::Schema| {
            schema.index(name).map(|(space, own)| Index::new(self, space, own))
        };
        if let Some(index) = find(&self.finder.last()?.chart.schema) {
            return Ok(index);
        }
        let sighting = self.finder.refresh(false)?;
        find(&sighting.chart.schema).ok_or_else(|| {
            let known: Vec<_> =
                sighting.chart.schema.indexes.iter().map(|index| index.name.as_str()).collect();
            let (table, hint) = (self.name(), names::suggest(name, &known));
            millpond_model::error!(
                NotFound,
                "the table {table:?} has no index {:?}{hint}",
                names::shorten(name)
            )
        })
    }

    pub fn get(&self, key: impl Into<Key>) -> Result<Option<Bytes>> {
        Ok(self.get_many([key])?.pop().flatten())
    }

    /// In the order of the keys.
    pub fn get_many<K: Into<Key>>(&self, keys: impl IntoIterator<Item = K>) -> Result<Vec<Option<Bytes>>> {
        let keys = self.cell_keys(keys)?;
        replay::logged(format_args!("a get from the table {:?}", self.name()), || match &self.transacted {
            Some(transacted) => transacted.with(|draft, port| run(draft.get(port, &keys))),
            None => run(client::get(&mut self.finder.port(false)?, &keys)),
        })
    }

    /// It is no snapshot, but gives every record that does not change meanwhile.
    pub fn scan(&self, options: &ScanOptions) -> Result<Scan> {
        let span = options.span_in(RECORDS, self.key_type()).map_err(|error| self.explain(error))?;
        Scan::new(self, span, options)
    }

    pub fn first(&self) -> Result<Option<(Key, Bytes)>> {
        self.nearest(Span::default(), false)
    }

    pub fn last(&self) -> Result<Option<(Key, Bytes)>> {
        self.nearest(Span::default(), true)
    }

    /// The record with the lowest key above this one.
    pub fn next(&self, key: impl Into<Key>) -> Result<Option<(Key, Bytes)>> {
        self.nearest(Span { start: after(&self.cell_key(&key.into())?), stop: None }, false)
    }

    /// The record with the highest key below this one.
    pub fn prev(&self, key: impl Into<Key>) -> Result<Option<(Key, Bytes)>> {
        self.nearest(Span { start: Bytes::new(), stop: Some(self.cell_key(&key.into())?) }, true)
    }

    /// The record with this key, or else the one before it.
    pub fn floor(&self, key: impl Into<Key>) -> Result<Option<(Key, Bytes)>> {
        self.nearest(Span { start: Bytes::new(), stop: Some(after(&self.cell_key(&key.into())?)) }, true)
    }

    fn nearest(&self, span: Span, reverse: bool) -> Result<Option<(Key, Bytes)>> {
        Scan::new(self, span.clip(&span_of(RECORDS)), &ScanOptions::new().reverse(reverse).limit(1))?
            .next()
            .transpose()
    }

    /// In the order of their keys. It counts the records, so it takes as long as the servers take to read them.
    pub fn stats(&self) -> Result<Vec<RangeStats>> {
        let count = || -> Result<Vec<_>> {
            let mut port = self.finder.port(false)?;
            port.refresh()?;
            let ranges =
                run(client::count(&mut port))?.into_iter().map(|RangeCount { primary, records, ends }| {
                    let card = port.sighting.cards.iter().find(|card| card.buffer == primary.buffer);
                    (card.map(|card| (card.server.to_string(), card.name())), records, ends)
                });
            Ok(ranges.collect())
        };
        let stats = |(server, count, ends)| {
            let (min, max) = Option::unzip(ends);
            let key = |cell: Option<Bytes>| cell.map(|cell| self.key_of(&cell)).transpose();
            Ok(RangeStats { server, count, min: key(min)?, max: key(max)? })
        };
        replay::logged(format_args!("stats() of the table {:?}", self.name()), count)?
            .into_iter()
            .map(stats)
            .collect()
    }

    fn check_unchecked(&self) -> Result<()> {
        if self.transacted.is_some() {
            bail!(
                Invalid,
                "a transaction checks only the keys that it gets; scan the table {:?} itself, and get them",
                self.name()
            );
        }
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        error.context(format_args!("in the table {:?}", self.name()))
    }

    fn cell_key(&self, key: &Key) -> Result<Bytes> {
        let mut bytes = RECORDS.to_be_bytes().to_vec();
        self.key_type().encode(key, &mut bytes).map_err(|error| self.explain(error))?;
        Ok(bytes.into())
    }

    /// They share one allocation.
    fn cell_keys<K: Into<Key>>(&self, keys: impl IntoIterator<Item = K>) -> Result<Vec<Bytes>> {
        let (mut bytes, mut lens) = (Vec::new(), Vec::new());
        for key in keys {
            let start = bytes.len();
            bytes.extend(RECORDS.to_be_bytes());
            self.key_type().encode(&key.into(), &mut bytes).map_err(|error| self.explain(error))?;
            lens.push(bytes.len() - start);
        }
        let mut bytes = Bytes::from(bytes);
        Ok(lens.into_iter().map(|len| bytes.split_to(len)).collect())
    }

    fn key_of(&self, cell_key: &[u8]) -> Result<Key> {
        Ok(self.key_type().decode(cell_key.get(SPACE_BYTES..).unwrap_or_default())?.0)
    }
}
