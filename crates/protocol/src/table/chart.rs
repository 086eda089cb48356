//! Where a table's cells are.

use std::{collections::BTreeMap, ops::Bound};

use millpond_model::{
    BufferId, Serial, ServerId,
    cells::{Bytes, Span},
    table::Schema,
};
use serde::{Deserialize, Serialize};

use super::call::{Intention, Owner};

/// One life of a table in the buffer, from its creation or its loading from the directory. It names the shelves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableId(pub u64);

impl From<Serial> for TableId {
    fn from(Serial { epoch, count }: Serial) -> Self {
        Self(epoch << 40 | count)
    }
}

/// A successor on the same log has the same cells, but plays no part until the chart names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    pub buffer: BufferId,
    pub server: ServerId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    /// A new one, which no range of the table has had, comes with any change of its span, holders or learners.
    pub term: u64,
    /// Each has every write that was acknowledged. The first is the *primary*.
    pub holders: Vec<Holder>,
    /// They are being given a copy.
    pub learners: Vec<Holder>,
    /// Where its primary should be.
    pub home: BufferId,
    /// As last known.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chart {
    pub id: TableId,
    pub name: String,
    pub version: u64,
    pub schema: Schema,
    /// Until every range has it, none serves.
    pub seed: Option<Seed>,
    /// An earlier life of the table ended with writes that the directory may lack.
    pub warning: Option<String>,
    /// By their starts, of which the first is empty. They only ever split.
    pub ranges: BTreeMap<Bytes, Range>,
}

/// What a table begins with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Seed {
    /// The cells of its file in the directory.
    pub stored: bool,
    /// Of transactions with other stores that the file lacks.
    pub intents: Vec<(Owner, Vec<Intention>)>,
}

impl Range {
    pub fn primary(&self) -> Holder {
        self.holders[0]
    }

    pub fn members(&self) -> impl Iterator<Item = Holder> {
        self.holders.iter().chain(&self.learners).copied()
    }
}

impl Chart {
    pub fn spans(&self) -> impl Iterator<Item = (Span, &Range)> {
        let stops = self.ranges.keys().skip(1).cloned().map(Some).chain([None]);
        self.ranges
            .iter()
            .zip(stops)
            .map(|((start, range), stop)| (Span { start: start.clone(), stop }, range))
    }

    pub fn range_of(&self, key: &[u8]) -> &Range {
        self.last_within(Bound::Included(key)).1
    }

    /// The range in which a scan of `span` begins, and the part of `span` that it has.
    pub fn first_of(&self, span: &Span, reverse: bool) -> (Span, &Range) {
        let (start, range) = self.last_within(match &span.stop {
            _ if !reverse || span.is_empty() => Bound::Included(&span.start),
            Some(stop) => Bound::Excluded(stop),
            None => Bound::Unbounded,
        });
        let next = self.ranges.range::<[u8], _>((Bound::Excluded(&**start), Bound::Unbounded)).next();
        (span.clip(&Span { start: start.clone(), stop: next.map(|(stop, _)| stop.clone()) }), range)
    }

    fn last_within(&self, end: Bound<&[u8]>) -> (&Bytes, &Range) {
        self.ranges.range::<[u8], _>((Bound::Unbounded, end)).next_back().expect("the first start is empty")
    }
}
