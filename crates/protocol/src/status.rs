//! What a server tells of itself.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::journal::Card;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerStatus {
    pub id: String,
    pub node: String,
    pub pid: u32,
    /// `up`, `joining`, `standby`, `adrift` (it has lost its root), `stopping` or `unreachable`.
    pub state: String,
    pub address: Option<String>,
    /// `fabric` with the provider, or `tcp` with the reason.
    pub transport: String,
    /// What it has fetched by remote reads.
    pub fabric_bytes: u64,
    /// The calls on tables that have reached it as libfabric messages.
    pub fabric_calls: u64,
    pub embedded: bool,
    pub voter: bool,
    /// It leads the catalog. Only then are the fields from `steady` on filled in.
    pub root: bool,
    /// The id of the cluster that it has joined. `totals` count from when that began.
    pub cluster: Option<String>,
    pub paths: Vec<PathBuf>,
    /// Its log file. Whoever asks fills this in, since stores may be seen under other paths.
    pub log: String,
    pub memory: u64,
    pub memory_used: u64,
    /// 0 if the tier is off.
    pub spill: u64,
    pub spill_used: u64,
    pub overflow_used: u64,
    pub clients: u64,
    pub counters: Counters,
    /// Every member answers, the catalog has all its voters, and every record has its copies in their places.
    pub steady: bool,
    pub epoch: u64,
    pub totals: Totals,
    pub undrained_steps: u64,
    pub undrained_bytes: u64,
    /// The transactions that have a vote and no outcome.
    pub undecided: u64,
    /// How often a file has been opened to write since the servers began.
    pub files_written: u64,
    pub drain_error: Option<String>,
    /// What the oldest undecided transactions, and a stop, wait for.
    pub pending: Vec<String>,
    /// Those that it has prepared, and shares with other stores.
    pub in_doubt: Vec<String>,
}

/// What one server has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// From clients.
    pub bytes_taken_in: u64,
    /// From other servers.
    pub bytes_copied: u64,
    pub bytes_spilled: u64,
    pub bytes_overflowed: u64,
    /// Its share of drains, counted as they run, and whether or not they succeed.
    pub bytes_written: u64,
    /// What drains have put in place while it was the root. The bytes are those of steps and of files.
    pub steps_drained: u64,
    pub bytes_drained: u64,
}

/// What a cluster has decided since it began. The catalog holds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub steps_committed: u64,
    pub bytes_committed: u64,
    pub file_bytes_committed: u64,
    /// Steps and other transactions.
    pub aborted: u64,
    pub last_abort: Option<String>,
}

impl Counters {
    pub fn plus(&self, other: &Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(&self, other: &Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            bytes_taken_in: by(self.bytes_taken_in, other.bytes_taken_in),
            bytes_copied: by(self.bytes_copied, other.bytes_copied),
            bytes_spilled: by(self.bytes_spilled, other.bytes_spilled),
            bytes_overflowed: by(self.bytes_overflowed, other.bytes_overflowed),
            bytes_written: by(self.bytes_written, other.bytes_written),
            steps_drained: by(self.steps_drained, other.steps_drained),
            bytes_drained: by(self.bytes_drained, other.bytes_drained),
        }
    }
}

impl Totals {
    pub fn plus(&self, later: &Self) -> Self {
        Self {
            last_abort: later.last_abort.clone().or(self.last_abort.clone()),
            ..self.combine(later, u64::saturating_add)
        }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        let last_abort = self.last_abort.clone().filter(|_| self.aborted > earlier.aborted);
        Self { last_abort, ..self.combine(earlier, u64::saturating_sub) }
    }

    fn combine(&self, other: &Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            steps_committed: by(self.steps_committed, other.steps_committed),
            bytes_committed: by(self.bytes_committed, other.bytes_committed),
            file_bytes_committed: by(self.file_bytes_committed, other.file_bytes_committed),
            aborted: by(self.aborted, other.aborted),
            last_abort: None,
        }
    }
}

impl ServerStatus {
    /// A root that has been replaced may not know it yet.
    pub fn root_among(servers: &[Self]) -> Option<&Self> {
        servers.iter().filter(|server| server.root).max_by_key(|root| root.epoch)
    }

    pub fn is_reached(&self) -> bool {
        self.state != "unreachable"
    }

    /// All that a server's card tells.
    pub fn of(card: &Card, state: &str) -> Self {
        Self {
            id: card.server.to_string(),
            node: card.name(),
            pid: card.pid,
            state: state.to_owned(),
            address: card.address.map(|address| address.to_string()),
            embedded: card.embedded,
            paths: vec![card.folder.clone()],
            ..Self::default()
        }
    }
}
