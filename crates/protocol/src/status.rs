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
    pub paths: Vec<PathBuf>,
    pub memory: u64,
    pub memory_used: u64,
    pub spill_used: u64,
    pub overflow_used: u64,
    pub clients: u64,
    /// Every member answers, the catalog has all its voters, and every record has its copies in their places.
    pub steady: bool,
    pub undrained_bytes: u64,
    /// How often a file has been opened to write since the servers began.
    pub files_written: u64,
    pub drain_error: Option<String>,
    /// What the oldest undecided transactions, and a stop, wait for.
    pub pending: Vec<String>,
    /// Those that it has prepared, and shares with other stores.
    pub in_doubt: Vec<String>,
}

impl ServerStatus {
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
