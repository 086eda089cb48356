//! What programs put into tables. No two puts have the same value, and a value says which index keys its record has.

use millpond_model::{
    cells::{Bytes, Span},
    table::{RECORDS, Record, SPACE_BYTES, Tag},
};

/// The spaces of the plain index and of the unique one.
pub const COLORS: u16 = 1;
pub const BADGES: u16 = 2;
const HEAD_BYTES: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value {
    pub id: u32,
    /// Its keys in the two indexes, or 0 for none.
    pub color: u32,
    pub badge: u32,
    pub padding: usize,
}

impl Value {
    pub fn key_in(self, space: u16) -> Option<u32> {
        Some(if space == COLORS { self.color } else { self.badge }).filter(|&key| key > 0)
    }

    pub fn bytes(self) -> Bytes {
        let mut bytes = [self.id, self.color, self.badge].map(u32::to_be_bytes).concat();
        bytes.resize(HEAD_BYTES + self.padding, 0);
        bytes.into()
    }

    pub fn cell(self) -> Bytes {
        let tag = |space| {
            let key = Bytes::copy_from_slice(&self.key_in(space)?.to_be_bytes());
            Some(Tag { space, unique: space == BADGES, stamp: self.id.into(), key })
        };
        Record { tags: [COLORS, BADGES].into_iter().filter_map(tag).collect(), value: &self.bytes() }.encode()
    }

    pub fn of(bytes: &[u8]) -> Self {
        let [id, color, badge] = [0, 4, 8].map(|at| number_in(&bytes[at..]));
        Self { id, color, badge, padding: bytes.len() - HEAD_BYTES }
    }

    pub fn in_cell(cell: &[u8]) -> Self {
        Self::of(Record::decode(cell).expect("it was encoded").value)
    }
}

impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "v{}c{}b{}", self.id, self.color, self.badge)
    }
}

pub fn number_in(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(*bytes.first_chunk().expect("it has a number"))
}

fn cell_key(space: u16, key: u32) -> Bytes {
    [&space.to_be_bytes()[..], &key.to_be_bytes()].concat().into()
}

pub fn record_key(key: u32) -> Bytes {
    cell_key(RECORDS, key)
}

pub fn key_of(cell_key: &[u8]) -> u32 {
    number_in(&cell_key[SPACE_BYTES..])
}

pub fn span_in(space: u16, keys: &std::ops::Range<u32>) -> Span {
    Span { start: cell_key(space, keys.start), stop: Some(cell_key(space, keys.end)) }
}
