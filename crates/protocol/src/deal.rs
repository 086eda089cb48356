//! What a transaction does besides writing steps, and how stores share one. The journal stores these types.

use std::{collections::BTreeSet, ffi::OsString, path::Path};

use millpond_model::{BufferId, StepKey, StoreId};
use serde::{Deserialize, Serialize};

use crate::{
    file::Written,
    journal::StepEntry,
    table::{
        call::{Intention, Owner},
        chart::TableId,
    },
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Deed {
    /// The claimants of this name are done with the step.
    Have(StepKey, String),
    Remove(StepKey),
    AddService(Endpoint),
    RetireService(Endpoint),
    /// With the name of its node.
    AddServer(BufferId, String),
    RetireServer(BufferId, String),
    Table(Box<Lodged>),
    File(Box<Written>),
}

/// A member has left intents in this life of a table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lodged {
    pub table: String,
    pub id: TableId,
    pub owner: Owner,
    /// False if it has only read.
    pub writes: bool,
    /// Only in a joint transaction, which may have to commit after the table's servers are gone.
    pub intentions: Vec<Intention>,
}

impl Deed {
    pub fn step(&self) -> Option<&StepKey> {
        match self {
            Self::Have(step, _) | Self::Remove(step) => Some(step),
            _ => None,
        }
    }

    pub fn lodged(&self) -> Option<&Lodged> {
        if let Self::Table(lodged) = self { Some(lodged) } else { None }
    }

    pub fn written(&self) -> Option<&Written> {
        if let Self::File(written) = self { Some(written) } else { None }
    }

    /// The table that it writes.
    pub fn table(&self) -> Option<&String> {
        self.lodged().filter(|lodged| lodged.writes).map(|lodged| &lodged.table)
    }
}

/// One provider of a service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub name: String,
    pub address: String,
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the service {:?} at {:?}", self.name, self.address)
    }
}

/// The stores of a *joint* transaction. Its outcome is the name of one folder in the first one's directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partners {
    /// Random.
    pub id: u64,
    /// With their paths.
    pub stores: Vec<(StoreId, OsString)>,
    /// Where this store is among them.
    pub position: usize,
}

impl Partners {
    /// The other stores, for a message.
    pub fn others(&self) -> String {
        let others = self.stores.iter().enumerate().filter(|(position, _)| *position != self.position);
        others.map(|(_, store)| Path::new(&store.1).display().to_string()).collect::<Vec<_>>().join(" and ")
    }
}

/// One store's part of a joint transaction, once it is prepared.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joint {
    pub partners: Partners,
    pub steps: Vec<(StepKey, StepEntry)>,
    pub deeds: BTreeSet<Deed>,
}

/// What a store has to say about a joint transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stance {
    Preparing,
    /// Its journal has its part, so it can commit whatever befalls its servers.
    Ready,
    /// Abort it, unless it has committed.
    GiveUp,
    /// Its directory shows the commit.
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// `pulse` changes while the servers of the stores that are not ready live.
    Open {
        pulse: u64,
    },
    Committed,
    /// It has aborted, or else every store is done.
    Over,
}
