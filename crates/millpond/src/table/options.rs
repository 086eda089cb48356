//! What a program says of a table, a put and a scan.

use millpond_model::{
    Key, KeyType, Result,
    cells::{Bytes, Span},
    table::{Engine, RECORDS, Schema, SchemaChange, span_of},
};
use millpond_protocol::table::client::Expect;

/// How to open a table. What is not given keeps its stored value.
#[derive(Clone, Debug, Default)]
pub struct TableOptions {
    change: SchemaChange,
    splits: Option<Vec<Key>>,
}

impl TableOptions {
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates the table if there is none, and else must be its key type.
    pub fn key(mut self, key: impl Into<KeyType>) -> Self {
        self.change.key = Some(key.into());
        self
    }

    /// Adds an index, unless the table has one of this name and type.
    pub fn index(mut self, name: &str, key: impl Into<KeyType>) -> Self {
        self.change.indexes.push((name.to_owned(), key.into(), None));
        self
    }

    /// The same for an index in which no two records have one key.
    pub fn unique_index(mut self, name: &str, key: impl Into<KeyType>) -> Self {
        self.change.indexes.push((name.to_owned(), key.into(), Some(true)));
        self
    }

    /// Ascending keys at which ranges begin. Without a [`Self::range_size`] those do not split further.
    pub fn splits<K: Into<Key>>(self, keys: impl IntoIterator<Item = K>) -> Self {
        Self { splits: Some(keys.into_iter().map(Into::into).collect()), ..self }
    }

    /// The bytes above which a range splits.
    pub fn range_size(mut self, bytes: u64) -> Self {
        self.change.range_bytes = Some(bytes);
        self
    }

    /// How many servers answer for its ranges. Others may hold copies.
    pub fn servers(mut self, count: u32) -> Self {
        self.change.servers = Some(count);
        self
    }

    pub fn engine(mut self, engine: Engine) -> Self {
        self.change.engine = Some(engine);
        self
    }

    pub(super) fn change_of(&self, name: &str, stored: Option<&Schema>) -> Result<SchemaChange> {
        let key = self.change.applied_to(name, stored)?.key;
        let encode = |split| {
            bound_in(RECORDS, &key, split)
                .map_err(|error| error.context(format_args!("cannot split {name:?}")))
        };
        let splits = self.splits.as_ref().map(|splits| splits.iter().map(encode).collect()).transpose()?;
        Ok(SchemaChange { splits, ..self.change.clone() })
    }
}

/// What a put does besides storing its value.
#[derive(Clone, Debug, Default)]
pub struct Put {
    pub(super) index: Vec<(String, Key)>,
    pub(super) expect: Expect,
}

impl Put {
    pub fn new() -> Self {
        Self::default()
    }

    /// The record's key in an index. It has none in those that the put does not name.
    pub fn index(mut self, name: &str, key: impl Into<Key>) -> Self {
        self.index.push((name.to_owned(), key.into()));
        self
    }

    /// The put fails with `Conflict` unless the record has this value or, with `None`, is absent.
    pub fn expect(self, value: Option<&[u8]>) -> Self {
        Self {
            expect: value.map_or(Expect::Absent, |value| Expect::Value(Bytes::copy_from_slice(value))),
            ..self
        }
    }
}

/// Which records a scan gives. By default all, in ascending order.
#[derive(Clone, Debug, Default)]
pub struct ScanOptions {
    start: Option<Key>,
    stop: Option<Key>,
    pub(super) reverse: bool,
    pub(super) limit: Option<u64>,
}

impl ScanOptions {
    pub fn new() -> Self {
        Self::default()
    }

    /// The lowest key. A tuple may lack its last fields, and then comes before all keys that begin with it.
    pub fn start(self, key: impl Into<Key>) -> Self {
        Self { start: Some(key.into()), ..self }
    }

    /// The lowest key that is left out.
    pub fn stop(self, key: impl Into<Key>) -> Self {
        Self { stop: Some(key.into()), ..self }
    }

    /// The same keys, from the highest down.
    pub fn reverse(self, reverse: bool) -> Self {
        Self { reverse, ..self }
    }

    pub fn limit(self, records: u64) -> Self {
        Self { limit: Some(records), ..self }
    }

    pub(super) fn span_in(&self, space: u16, key: &KeyType) -> Result<Span> {
        let bound = |bound: &Option<Key>| bound.as_ref().map(|bound| bound_in(space, key, bound)).transpose();
        Ok(span_of(space)
            .clip(&Span { start: bound(&self.start)?.unwrap_or_default(), stop: bound(&self.stop)? }))
    }
}

fn bound_in(space: u16, kind: &KeyType, key: &Key) -> Result<Bytes> {
    let mut bytes = space.to_be_bytes().to_vec();
    kind.encode_bound(key, &mut bytes).map(|()| bytes.into())
}
