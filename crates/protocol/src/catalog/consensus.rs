//! A thin wrapper round Raft: commands go in, and come out in the order that the voters agreed.

use raft::{
    Config, RawNode,
    eraftpb::{self, HardState, Snapshot},
    storage::MemStorage,
};
use serde::{Deserialize, Serialize};

use super::{Catalog, Command, Effect};
use crate::codec;

const VOTER: u64 = 1;

/// A voter's durable state. `catalog` is the snapshot at `applied`, and `entries` is the log after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Replica {
    pub catalog: Catalog,
    applied: Position,
    entries: Vec<Entry>,
    term: u64,
    voted_for: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Position {
    index: u64,
    term: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    at: Position,
    /// Empty in a leader's first entry.
    #[serde(with = "serde_bytes")]
    command: Vec<u8>,
}

/// A change to a [`Replica`]. Log it before anything that follows from it leaves the process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    term_and_vote: Option<(u64, u64)>,
    entries: Vec<Entry>,
    committed: u64,
}

impl Replica {
    pub fn apply(&mut self, progress: Progress, effects: &mut Vec<Effect>) {
        if let Some((term, voted_for)) = progress.term_and_vote {
            (self.term, self.voted_for) = (term, voted_for);
        }
        if let Some(first) = progress.entries.first() {
            self.entries.retain(|entry| entry.at.index < first.at.index);
        }
        self.entries.extend(progress.entries);
        let committed = self.entries.partition_point(|entry| entry.at.index <= progress.committed);
        for entry in self.entries.drain(..committed) {
            self.applied = entry.at;
            if !entry.command.is_empty() {
                let command =
                    codec::decode("a catalog entry", &entry.command).expect("it has this log's version");
                self.catalog.apply(command, effects);
            }
        }
    }
}

pub struct Consensus {
    raft: RawNode<MemStorage>,
}

impl Consensus {
    pub fn new(replica: &Replica) -> Self {
        let storage = MemStorage::new_with_conf_state(([VOTER], []));
        {
            let mut core = storage.wl();
            if replica.applied.index > 0 {
                let mut snapshot = Snapshot::default();
                let about = snapshot.mut_metadata();
                (about.index, about.term) = (replica.applied.index, replica.applied.term);
                about.mut_conf_state().voters = vec![VOTER];
                core.apply_snapshot(snapshot).expect("the storage is empty");
            }
            let entries = replica.entries.iter().map(|entry| eraftpb::Entry {
                index: entry.at.index,
                term: entry.at.term,
                data: entry.command.clone().into(),
                ..Default::default()
            });
            core.append(&entries.collect::<Vec<_>>()).expect("the entries follow the snapshot");
            let (term, vote, commit) = (replica.term, replica.voted_for, replica.applied.index);
            core.set_hardstate(HardState { term, vote, commit, ..Default::default() });
        }
        // One possible election timeout leaves Raft nothing to draw at random, so a seed replays.
        let config = Config {
            id: VOTER,
            applied: replica.applied.index,
            election_tick: 10,
            min_election_tick: 10,
            max_election_tick: 11,
            ..Config::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let mut raft = RawNode::new(&config, storage, &logger).expect("the configuration is valid");
        raft.campaign().expect("a lone voter may stand");
        Self { raft }
    }

    pub fn propose(&mut self, command: &Command) {
        self.raft.propose(Vec::new(), codec::encode(command)).expect("a lone voter leads");
    }

    /// Whether all that was proposed has come out of [`Self::poll`].
    pub fn is_settled(&self) -> bool {
        let log = &self.raft.raft.raft_log;
        log.applied == log.last_index()
    }

    pub fn poll(&mut self) -> Option<Progress> {
        if !self.raft.has_ready() {
            return None;
        }
        let mut ready = self.raft.ready();
        let mut progress = Progress {
            term_and_vote: ready.hs().map(|state| (state.term, state.vote)),
            ..Default::default()
        };
        let entries = ready.take_entries();
        self.raft.store().wl().append(&entries).expect("Raft's entries follow its log");
        let own = |entry: &eraftpb::Entry| Entry {
            at: Position { index: entry.index, term: entry.term },
            command: entry.data.to_vec(),
        };
        progress.entries = entries.iter().map(own).collect();
        let before = ready.committed_entries().last().map(|entry| entry.index);
        // Raft is told now that the entries are stable. That is sound, because the caller logs them before
        // it acts on any result.
        let after = self.raft.advance(ready).committed_entries().last().map(|entry| entry.index);
        self.raft.advance_apply();
        if let Some(committed) = after.or(before) {
            progress.committed = committed;
            // The last applied entry stays, since Raft asks for its term.
            self.raft.store().wl().compact(committed).expect("it is in the log");
        }
        Some(progress)
    }
}
