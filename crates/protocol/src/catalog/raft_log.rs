//! The recent entries, as Raft wants to see them.

use std::collections::VecDeque;

use raft::{
    GetEntriesContext, RaftState, Storage, StorageError,
    eraftpb::{ConfState, Entry, HardState, Snapshot},
};

use super::replica::{Position, Replica};

pub(super) struct RaftLog {
    initial: RaftState,
    /// Of the entry before the first.
    before: Position,
    entries: VecDeque<Entry>,
    applied: Position,
}

impl RaftLog {
    pub fn new(replica: &Replica) -> Self {
        let (term, vote, commit) = (replica.term, replica.voted_for, replica.applied.index);
        let voters = replica.catalog.members.voters().map(|(seat, _)| seat);
        Self {
            initial: RaftState::new(
                HardState { term, vote, commit, ..Default::default() },
                ConfState::from((voters, [])),
            ),
            before: replica.applied,
            entries: replica.entries.iter().cloned().map(Entry::from).collect(),
            applied: replica.applied,
        }
    }

    pub fn restore(&mut self, at: Position) {
        (self.before, self.applied) = (at, at);
        self.entries.clear();
    }

    pub fn append(&mut self, entries: &[Entry]) {
        if let Some(first) = entries.first() {
            self.entries.truncate((first.index - self.before.index - 1) as usize);
            self.entries.extend(entries.iter().cloned());
        }
    }

    /// Forgets all but `kept` of the applied entries. A voter that lags further gets a snapshot.
    pub fn compact(&mut self, applied: Position, kept: u64) {
        self.applied = applied;
        while self.before.index + kept < applied.index {
            let Entry { index, term, .. } = self.entries.pop_front().expect("what is applied is in the log");
            self.before = Position { index, term };
        }
    }
}

impl Storage for RaftLog {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        bytes_max: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let first = self.before.index + 1;
        if low < first {
            return Err(StorageError::Compacted.into());
        }
        let mut entries =
            self.entries.range((low - first) as usize..(high - first) as usize).cloned().collect();
        raft::util::limit_size(&mut entries, bytes_max.into());
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.checked_sub(self.before.index).ok_or(StorageError::Compacted)? {
            0 => Ok(self.before.term),
            after => Ok(self.entries.get(after as usize - 1).ok_or(StorageError::Unavailable)?.term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.before.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.before.index + self.entries.len() as u64)
    }

    /// Only a place-holder: the catalog is put in when the message is sent.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        let about = snapshot.mut_metadata();
        (about.index, about.term) = (self.applied.index, self.applied.term);
        Ok(snapshot)
    }
}
