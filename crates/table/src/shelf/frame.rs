//! The bytes of one write: a checksummed frame of items.

use millpond_log::crc32c;
use millpond_model::cells::{Edit, Span};

pub const HEADER_BYTES: usize = 8;
const ITEM_HEADER_BYTES: usize = 9;
pub const CHECKSUM_BYTES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Put = 1,
    Delete = 2,
    /// From the key up to the value.
    Clear = 3,
    /// From the key on.
    ClearRest = 4,
    Note = 5,
    Summary = 6,
}

/// An item in the log.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub kind: Kind,
    pub key: &'a [u8],
    /// The value and then the cell's checksum. An engine stores just this, so one checksum holds from write to read.
    pub sealed: &'a [u8],
}

/// What a frame is made from.
#[derive(Clone, Copy)]
pub struct Draft<'a> {
    pub edits: &'a [Edit],
    pub note: Option<(Kind, &'a [u8])>,
}

/// The rotation keeps a key and a value that are equal from cancelling out.
fn checksum(key: &[u8], value: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (crc32c(key).rotate_left(1) ^ crc32c(value)).to_le_bytes()
}

/// The value, if the cell is sound.
pub fn unseal<'a>(key: &[u8], sealed: &'a [u8]) -> Option<&'a [u8]> {
    let (value, sum) = sealed.split_last_chunk()?;
    (checksum(key, value) == *sum).then_some(value)
}

/// The length of the frame that `bytes` begin with, if it is sound.
pub fn verify(bytes: &[u8]) -> Option<usize> {
    let (sum, rest) = bytes.split_first_chunk()?;
    let len = u32::from_le_bytes(*rest.first_chunk()?) as usize;
    (crc32c(rest.get(..4 + len)?).to_le_bytes() == *sum).then_some(HEADER_BYTES + len)
}

impl Draft<'_> {
    fn items(&self) -> impl Iterator<Item = (Kind, &[u8], &[u8])> {
        let edits = self.edits.iter().map(|edit| match edit {
            Edit::Put(key, value) => (Kind::Put, &key[..], &value[..]),
            Edit::Delete(key) => (Kind::Delete, &key[..], &[][..]),
            Edit::Clear(Span { start, stop: Some(stop) }) => (Kind::Clear, &start[..], &stop[..]),
            Edit::Clear(Span { start, stop: None }) => (Kind::ClearRest, &start[..], &[][..]),
        });
        edits.chain(self.note.map(|(kind, note)| (kind, &[][..], note)))
    }

    pub fn bytes(&self) -> usize {
        let items = self.items().map(|(_, key, value)| key.len() + value.len());
        HEADER_BYTES + items.map(|len| ITEM_HEADER_BYTES + len + CHECKSUM_BYTES).sum::<usize>()
    }

    /// `frame` is as long as [`Self::bytes`] says, and shorter than 4 GiB.
    pub fn encode(&self, frame: &mut [u8]) {
        let len = (frame.len() - HEADER_BYTES) as u32;
        let (sum, covered) = frame.split_at_mut(CHECKSUM_BYTES);
        let mut at = 0;
        let mut put = |bytes: &[u8]| {
            covered[at..at + bytes.len()].copy_from_slice(bytes);
            at += bytes.len();
        };
        put(&len.to_le_bytes());
        for (kind, key, value) in self.items() {
            put(&[kind as u8]);
            put(&(key.len() as u32).to_le_bytes());
            put(&(value.len() as u32).to_le_bytes());
            put(key);
            put(value);
            put(&checksum(key, value));
        }
        sum.copy_from_slice(&crc32c(covered).to_le_bytes());
    }
}

impl<'a> Item<'a> {
    /// The item that `bytes` begin with.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        use Kind::*;
        let (&[kind, a, b, c, d, value_len @ ..], rest) = bytes.split_first_chunk::<ITEM_HEADER_BYTES>()?;
        let kind = *[Put, Delete, Clear, ClearRest, Note, Summary].get(usize::from(kind.wrapping_sub(1)))?;
        let (key, rest) = rest.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize)?;
        Some(Self { kind, key, sealed: rest.get(..u32::from_le_bytes(value_len) as usize + CHECKSUM_BYTES)? })
    }

    pub fn bytes(&self) -> usize {
        ITEM_HEADER_BYTES + self.key.len() + self.sealed.len()
    }

    /// Not verified.
    pub fn value(&self) -> &'a [u8] {
        &self.sealed[..self.sealed.len() - CHECKSUM_BYTES]
    }
}

/// The items of a frame, each with its offset in that.
pub fn items(frame: &[u8]) -> impl Iterator<Item = (usize, Item<'_>)> {
    let mut next = HEADER_BYTES;
    std::iter::from_fn(move || {
        let (at, item) = (next, Item::parse(&frame[next..])?);
        next += item.bytes();
        Some((at, item))
    })
}
