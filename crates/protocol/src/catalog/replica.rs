//! A voter's durable state, which the node-local log holds.

use millpond_model::BufferId;
use serde::{Deserialize, Serialize};

use super::{Catalog, Effect};
use crate::{
    codec,
    journal::Contents,
    peer::{Entrant, Standing},
};

/// `catalog` is the snapshot at `applied`, and `entries` is the log after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Replica {
    pub generation: u64,
    pub seat: u64,
    pub catalog: Catalog,
    pub applied: Position,
    pub(super) entries: Vec<Entry>,
    pub(super) term: u64,
    pub(super) voted_for: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub index: u64,
    pub term: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub at: Position,
    pub changes_voters: bool,
    /// Empty in a leader's first entry.
    #[serde(with = "serde_bytes")]
    pub command: Vec<u8>,
}

/// A change to a [`Replica`]. Log it before anything that follows from it leaves the process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub(super) snapshot: Option<(Position, Box<Catalog>)>,
    pub(super) term_and_vote: Option<(u64, u64)>,
    pub(super) entries: Vec<Entry>,
    pub(super) committed: u64,
}

impl Replica {
    /// A new voter, which waits for a snapshot.
    pub fn empty(generation: u64, seat: u64) -> Self {
        Self { generation, seat, ..Self::default() }
    }

    /// The only voter of a new cluster.
    pub fn found(founder: &Entrant, generation: u64, contents: &Contents) -> Self {
        let mut catalog = Catalog::default();
        catalog.load(contents);
        Self::alone(catalog, founder, generation)
    }

    /// The only voter of a new generation. Entries that were not known to be committed may have been, so they count.
    pub fn recover(
        mut self,
        own: &Entrant,
        generation: u64,
        survivors: &[BufferId],
        contents: &Contents,
    ) -> Self {
        self.apply(Progress { committed: u64::MAX, ..Progress::default() }, &mut Vec::new(), |_| {});
        self.catalog.recover(own.card.buffer, self.generation, survivors, contents);
        Self::alone(self.catalog, own, generation)
    }

    fn alone(mut catalog: Catalog, own: &Entrant, generation: u64) -> Self {
        let seat = catalog.members.next_seat();
        catalog.members.enlist(own);
        catalog.members.seat(own.card.buffer);
        // Starting above 0 makes Raft send each new voter a snapshot.
        Self { catalog, applied: Position { index: 1, term: 1 }, term: 1, ..Self::empty(generation, seat) }
    }

    /// `None` until it has had a snapshot.
    pub(crate) fn standing(&self) -> Option<Standing> {
        let Position { index, term } = self.entries.last().map_or(self.applied, |entry| entry.at);
        (index > 0).then_some(Standing { generation: self.generation, term, index })
    }

    /// Shows `observe` the state after each command.
    pub fn apply(&mut self, progress: Progress, effects: &mut Vec<Effect>, mut observe: impl FnMut(&Self)) {
        if let Some((at, catalog)) = progress.snapshot {
            (self.applied, self.catalog, self.entries) = (at, *catalog, Vec::new());
        }
        if let Some((term, voted_for)) = progress.term_and_vote {
            (self.term, self.voted_for) = (term, voted_for);
        }
        if let Some(first) = progress.entries.first() {
            self.entries.retain(|entry| entry.at.index < first.at.index);
        }
        self.entries.extend(progress.entries);
        let committed = self.entries.partition_point(|entry| entry.at.index <= progress.committed);
        for entry in self.entries.drain(..committed).collect::<Vec<_>>() {
            self.applied = entry.at;
            if !entry.command.is_empty() {
                let command =
                    codec::decode("a catalog entry", &entry.command).expect("it has this log's version");
                self.catalog.apply(command, effects);
                observe(self);
            }
        }
    }
}
