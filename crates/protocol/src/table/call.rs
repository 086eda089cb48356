//! What a client asks of a range's primary.

use millpond_model::{
    Result,
    cells::{Bytes, Span, View},
    table::{Record, Tag},
};
use serde::{Deserialize, Serialize};

use super::chart::TableId;
use crate::catalog::TxKey;

/// A call or an answer ends with the cell that takes it past this.
pub const PAGE_BYTES: usize = 1 << 20;
/// What a cell counts for besides its key and value.
const CELL_BYTES: usize = 16;

pub fn weight(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + CELL_BYTES
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The reply repeats it.
    pub id: u32,
    pub table: TableId,
    /// It names the range. In no other term is the call carried out, so a late duplicate meets its receipt.
    pub term: u64,
    pub ask: Ask,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub id: u32,
    pub told: Result<Told>,
}

/// Makes a write take effect once. A caller's numbers rise, and it has one write open at a time.
///
/// A write's part for one range has all of its keys that lie between the part's lowest and highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub caller: u64,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ask {
    /// → `Values`. A `patient` one waits a moment for the transactions that would change them.
    Get { keys: Vec<Bytes>, patient: bool },
    /// → `Page`
    Scan { span: Span, reverse: bool, limit: u32 },
    /// → `Counted`
    Count(Span),
    /// → `Written`
    Write { ticket: Ticket, writes: Vec<(Bytes, Write)> },
    /// → `Written`. Its `refused` are the keys that are not as they were seen, or that others hold. With any, it
    /// has no effect.
    Intend { ticket: Ticket, owner: Owner, intentions: Vec<Intention> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Told {
    /// Ask again, by a newer chart if there is one. A write may have taken effect.
    Stale,
    /// Of the first keys, as many as a page holds.
    Values(Vec<Option<Bytes>>),
    Page(Page),
    Counted(Count),
    /// `displaced` are the tags that records have lost, with their keys.
    Written {
        refused: Vec<Bytes>,
        displaced: Vec<(Bytes, Tag)>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "ArrivedPage")]
pub struct Page {
    /// The keys and values, one after another. Two allocations for each cell would cost more than copying it does.
    all: Bytes,
    /// Of each key and its value.
    lens: Vec<(u32, u32)>,
    /// The span has no more.
    pub done: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub cells: u64,
    /// The lowest key and the highest.
    pub ends: Option<(Bytes, Bytes)>,
    pub done: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Write {
    Put(Bytes),
    Delete,
    /// Refused unless the record has this value, or with `None` is absent.
    PutIf {
        cell: Bytes,
        value: Option<Bytes>,
    },
    /// Refused unless the cell is just so.
    DeleteIf(Bytes),
    /// Refused unless there is a record.
    Tag(Box<Tag>),
}

/// One member of a transaction.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub(crate) tx: TxKey,
    pub(crate) rank: u32,
}

/// What a transaction needs of one cell. Once it is at the primary it is an *intent*.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Intention {
    pub key: Bytes,
    /// The [`digest`] of what was read, which must stay so until the outcome.
    pub seen: Option<u128>,
    pub write: Option<Write>,
}

pub fn digest(cell: Option<&[u8]>) -> u128 {
    cell.map_or(0, |cell| xxhash_rust::xxh3::xxh3_128(cell) | 1)
}

impl Write {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Put(cell) | Self::DeleteIf(cell) => cell.len(),
            Self::PutIf { cell, value } => cell.len() + value.as_ref().map_or(0, Bytes::len),
            Self::Delete => 0,
            Self::Tag(tag) => tag.key.len(),
        }
    }

    pub fn is_blind(&self) -> bool {
        matches!(self, Self::Put(_) | Self::Delete)
    }

    /// What becomes of a cell, or `None` if the write is refused.
    pub fn applied_to(self, old: Option<&[u8]>) -> Result<Option<Option<Bytes>>> {
        Ok(match self {
            Self::Put(cell) => Some(Some(cell)),
            Self::Delete => Some(None),
            Self::PutIf { cell, value } => {
                let found = old.map(Record::decode).transpose()?.map(|record| record.value);
                (found == value.as_deref()).then_some(Some(cell))
            }
            Self::DeleteIf(cell) => (old == Some(&cell)).then_some(None),
            Self::Tag(tag) => {
                old.map(Record::decode).transpose()?.map(|record| Some(record.tagged(*tag).encode()))
            }
        })
    }
}

impl Intention {
    pub fn bytes(&self) -> usize {
        weight(&self.key, &[]) + self.write.as_ref().map_or(0, Write::bytes)
    }
}

impl Ask {
    /// Answers one that only reads.
    pub fn read(&self, view: &mut dyn View) -> Result<Told> {
        match self {
            Self::Get { keys, .. } => {
                let (mut values, mut bytes) = (Vec::with_capacity(keys.len()), 0);
                while let Some(key) = keys.get(values.len()).filter(|_| bytes < 4 * PAGE_BYTES) {
                    let value = view.get(key)?;
                    bytes += value.as_ref().map_or(0, Bytes::len);
                    values.push(value);
                }
                Ok(Told::Values(values))
            }
            Self::Scan { span, reverse, limit } => page(view, span, *reverse, *limit).map(Told::Page),
            Self::Count(span) => {
                let (mut cells, mut bytes, mut first, mut last) = (0, 0, None, Vec::new());
                view.scan(span, false, &mut |key, value| {
                    first.get_or_insert_with(|| Bytes::copy_from_slice(key));
                    key.clone_into(&mut last);
                    (cells, bytes) = (cells + 1, bytes + weight(key, value));
                    bytes < 4 * PAGE_BYTES
                })?;
                let ends = first.map(|first| (first, last.into()));
                Ok(Told::Counted(Count { cells, ends, done: bytes < 4 * PAGE_BYTES }))
            }
            Self::Write { .. } | Self::Intend { .. } => unreachable!("it writes"),
        }
    }
}

pub fn page(view: &mut dyn View, span: &Span, reverse: bool, limit: u32) -> Result<Page> {
    let (mut all, mut lens, mut done) = (Vec::new(), Vec::with_capacity(limit.min(256) as usize), true);
    view.scan(span, reverse, &mut |key, value| {
        if lens.is_empty() {
            all.reserve(
                weight(key, value).saturating_mul(limit as usize).min(PAGE_BYTES + weight(key, value)),
            );
        }
        all.extend_from_slice(key);
        all.extend_from_slice(value);
        lens.push((key.len() as u32, value.len() as u32));
        done = all.len() + lens.len() * CELL_BYTES < PAGE_BYTES && lens.len() < limit as usize;
        done
    })?;
    Ok(Page { all: all.into(), lens, done })
}

impl Page {
    pub fn is_empty(&self) -> bool {
        self.lens.is_empty()
    }

    pub fn into_cells(self) -> impl ExactSizeIterator<Item = (Bytes, Bytes)> {
        let Self { mut all, lens, .. } = self;
        let mut take = move |len: u32| all.split_to(len as usize);
        lens.into_iter().map(move |(key, value)| (take(key), take(value)))
    }

    /// What is left of the span that it is a page of.
    pub fn rest_of(&self, span: &Span, reverse: bool) -> Option<Span> {
        let &(key, value) = self.lens.last().filter(|_| !self.done)?;
        let end = self.all.len() - value as usize;
        Some(span.past(&self.all[end - key as usize..end], reverse))
    }
}

/// A page as it has arrived, whose lengths have yet to be checked.
#[derive(Deserialize)]
struct ArrivedPage {
    all: Bytes,
    lens: Vec<(u32, u32)>,
    done: bool,
}

impl TryFrom<ArrivedPage> for Page {
    type Error = &'static str;

    fn try_from(ArrivedPage { all, lens, done }: ArrivedPage) -> Result<Self, Self::Error> {
        let len: u64 = lens.iter().map(|&(key, value)| u64::from(key) + u64::from(value)).sum();
        if len == all.len() as u64 {
            Ok(Self { all, lens, done })
        } else {
            Err("a page's cells do not fill it")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec;

    #[test]
    fn a_page_arrives_with_its_cells_or_not_at_all() {
        let cells = [("a", ""), ("bc", "def"), ("g", "h")].map(|(key, value)| (key.into(), value.into()));
        let mut view = std::collections::BTreeMap::<Bytes, Bytes>::from(cells.clone());
        let sent = page(&mut view, &Span::default(), false, 2).unwrap();
        let arrived: Page = codec::decode("a page", &codec::encode(&sent)).unwrap();
        assert_eq!(arrived.rest_of(&Span::default(), false).unwrap().start, "bc\0");
        assert_eq!(arrived.into_cells().collect::<Vec<_>>(), cells[..2]);
        for lens in [vec![(1, 0)], vec![(1, 0), (2, 4)], vec![(u32::MAX, 7)]] {
            assert!(codec::decode::<Page>("a page", &codec::encode(&Page { lens, ..sent.clone() })).is_err());
        }
    }
}
