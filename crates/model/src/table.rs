//! What a table is declared to be, and how its records and index entries are laid out as [cells](crate::cells).
//!
//! A cell's key begins with the two bytes of its *space*: 0 for records, and n for the entries of the nth index.

use serde::{Deserialize, Serialize};

use crate::{
    Error, KeyType, Result, bail,
    cells::{Bytes, Span},
    error, names,
};

pub const VALUE_BYTES_MAX: usize = 64 << 20;
pub const INDEXES_MAX: usize = 1000;
pub const SPLITS_MAX: usize = 1024;
pub const RANGE_BYTES_MIN: u64 = 1 << 10;
pub const SPACE_BYTES: usize = 2;
pub const RECORDS: u16 = 0;
const STAMP_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Engine {
    #[default]
    Redb,
    Sqlite,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexSchema {
    pub name: String,
    pub key: KeyType,
    pub unique: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    pub key: KeyType,
    /// Only ever added to.
    pub indexes: Vec<IndexSchema>,
    /// The keys of the cells at which the user has ranges begin, ascending.
    pub splits: Vec<Bytes>,
    pub range_bytes: Option<u64>,
    pub servers: Option<u32>,
    /// A change counts for the copies that are made after it.
    pub engine: Engine,
}

/// What one call says of a table. What it leaves out keeps its stored value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchemaChange {
    pub key: Option<KeyType>,
    /// With whether each is unique, if the call says.
    pub indexes: Vec<(String, KeyType, Option<bool>)>,
    pub splits: Option<Vec<Bytes>>,
    pub range_bytes: Option<u64>,
    pub servers: Option<u32>,
    pub engine: Option<Engine>,
}

impl std::str::FromStr for Engine {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "redb" => Ok(Self::Redb),
            "sqlite" => Ok(Self::Sqlite),
            _ => bail!(Invalid, "{:?} is no engine; give redb or sqlite", names::shorten(text)),
        }
    }
}

impl Schema {
    /// The index of that name, with its space.
    pub fn index(&self, name: &str) -> Option<(u16, &IndexSchema)> {
        (1..).zip(&self.indexes).find(|(_, index)| index.name == name)
    }

    pub fn index_in(&self, space: u16) -> Option<&IndexSchema> {
        self.indexes.get(usize::from(space).checked_sub(1)?)
    }
}

impl SchemaChange {
    pub fn applied_to(&self, table: &str, stored: Option<&Schema>) -> Result<Schema> {
        names::check_table(table)?;
        let mut schema = match (stored, self.key.clone()) {
            (Some(stored), Some(key)) if key != stored.key => {
                bail!(Invalid, "the table {table:?} has keys of type {}, not {key}", stored.key)
            }
            (Some(stored), _) => stored.clone(),
            (None, Some(key)) => {
                let (indexes, splits, range_bytes, servers, engine) = Default::default();
                Schema { key, indexes, splits, range_bytes, servers, engine }
            }
            (None, None) => bail!(NotFound, "there is no table {table:?}; give a key type to create it"),
        };
        for (name, key, unique) in self.indexes.iter().cloned() {
            names::check_label("index", &name)?;
            match schema.index(&name) {
                Some((_, own)) if own.key != key => {
                    bail!(Invalid, "the index {name:?} of {table:?} has keys of type {}, not {key}", own.key)
                }
                Some((_, own)) if unique.is_some_and(|unique| unique != own.unique) => {
                    bail!(
                        Invalid,
                        "the index {name:?} of {table:?} is {}unique",
                        if own.unique { "" } else { "not " }
                    )
                }
                Some(_) => {}
                None if schema.indexes.len() >= INDEXES_MAX => {
                    bail!(Invalid, "the table {table:?} has {INDEXES_MAX} indexes, which is the limit")
                }
                None => schema.indexes.push(IndexSchema { name, key, unique: unique.unwrap_or(false) }),
            }
        }
        schema.splits = self.splits.clone().unwrap_or(schema.splits);
        schema.range_bytes = self.range_bytes.or(schema.range_bytes);
        schema.servers = self.servers.or(schema.servers);
        schema.engine = self.engine.unwrap_or(schema.engine);
        if schema.splits.len() > SPLITS_MAX || !schema.splits.is_sorted_by(|a, b| a < b) {
            bail!(Invalid, "the splits of {table:?} must ascend, and be at most {SPLITS_MAX}");
        }
        if schema.servers == Some(0) || schema.range_bytes.is_some_and(|bytes| bytes < RANGE_BYTES_MIN) {
            bail!(
                Invalid,
                "the table {table:?} needs at least one server, and a range_size of at least 1 KiB"
            );
        }
        Ok(schema)
    }
}

pub fn span_of(space: u16) -> Span {
    let bytes = |space: u16| Bytes::copy_from_slice(&space.to_be_bytes());
    Span { start: bytes(space), stop: Some(bytes(space + 1)) }
}

pub fn space_of(key: &[u8]) -> u16 {
    key.first_chunk().copied().map_or(RECORDS, u16::from_be_bytes)
}

/// A record's key in one index.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Tag {
    pub space: u16,
    pub unique: bool,
    /// Tells its entry from those of any other put. It is 0 for what was read from the directory.
    pub stamp: u64,
    /// Encoded, without a space.
    pub key: Bytes,
}

impl Tag {
    /// Its cell in the index, for the record whose cell has this key.
    ///
    /// The bytes are the space, the index key, the record's key and the stamp. In a unique index the last two are the
    /// cell's value.
    pub fn entry(&self, record: &[u8]) -> (Bytes, Bytes) {
        let parts =
            [&self.space.to_be_bytes()[..], &self.key, &record[SPACE_BYTES..], &self.stamp.to_be_bytes()];
        let mut key = Bytes::from(parts.concat());
        let value = if self.unique { key.split_off(SPACE_BYTES + self.key.len()) } else { Bytes::new() };
        (key, value)
    }

    /// Whether it is the same key of the same index, whichever put wrote it.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.space, &self.key) == (other.space, &other.key)
    }

    /// The key of the record that an entry of a unique index names, from that entry's value.
    pub fn record_in(value: &[u8]) -> Bytes {
        [&RECORDS.to_be_bytes(), &value[..value.len().saturating_sub(STAMP_BYTES)]].concat().into()
    }

    /// The reverse of [`Self::entry`].
    pub fn of_entry(index: &IndexSchema, key: &[u8], value: &[u8]) -> Result<(Self, Bytes)> {
        let parse = || {
            let bytes = [key.get(SPACE_BYTES..)?, value].concat();
            let (own, rest) = bytes.split_at(index.key.split(&bytes).map(<[u8]>::len).sum());
            let (record, stamp) = rest.split_last_chunk::<STAMP_BYTES>()?;
            let (space, stamp) = (space_of(key), u64::from_be_bytes(*stamp));
            let tag = Self { space, unique: index.unique, stamp, key: Bytes::copy_from_slice(own) };
            Some((tag, [&RECORDS.to_be_bytes(), record].concat().into()))
        };
        parse().ok_or_else(|| error!(Corrupt, "an entry of the index {:?} cannot be read", index.name))
    }
}

/// The value of a record's cell: the number of its tags, each of them, and the user's bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// By space.
    pub tags: Vec<Tag>,
    pub value: &'a [u8],
}

impl<'a> Record<'a> {
    pub fn encode(&self) -> Bytes {
        let tags_len: usize = self.tags.iter().map(|tag| 13 + tag.key.len()).sum();
        let mut out = Vec::with_capacity(2 + tags_len + self.value.len());
        out.extend((self.tags.len() as u16).to_le_bytes());
        for Tag { space, unique, stamp, key } in &self.tags {
            out.extend(space.to_le_bytes());
            out.push((*unique).into());
            out.extend(stamp.to_le_bytes());
            out.extend((key.len() as u16).to_le_bytes());
            out.extend_from_slice(key);
        }
        out.extend_from_slice(self.value);
        out.into()
    }

    pub fn decode(mut bytes: &'a [u8]) -> Result<Self> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            bytes.split_off(..N)?.try_into().ok()
        }
        let tag = |bytes: &mut &[u8]| {
            let (space, [unique], stamp) =
                (u16::from_le_bytes(take(bytes)?), take(bytes)?, u64::from_le_bytes(take(bytes)?));
            let len = usize::from(u16::from_le_bytes(take(bytes)?));
            Some(Tag {
                space,
                unique: unique != 0,
                stamp,
                key: Bytes::copy_from_slice(bytes.split_off(..len)?),
            })
        };
        let count = take(&mut bytes).map(u16::from_le_bytes);
        let tags = match count {
            Some(0) => Some(Vec::new()),
            count => count.and_then(|count| (0..count).map(|_| tag(&mut bytes)).collect()),
        };
        Ok(Self {
            tags: tags.ok_or_else(|| error!(Corrupt, "a table's record cannot be read"))?,
            value: bytes,
        })
    }

    /// With this tag in place of any that it has in that index.
    pub fn tagged(mut self, tag: Tag) -> Self {
        match self.tags.binary_search_by_key(&tag.space, |own| own.space) {
            Ok(position) => self.tags[position] = tag,
            Err(position) => self.tags.insert(position, tag),
        }
        self
    }

    pub fn tag_in(&self, space: u16) -> Option<&Tag> {
        self.tags.iter().find(|tag| tag.space == space)
    }
}
