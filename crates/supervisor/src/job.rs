//! What `run` and all its supervisors agree on.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use millpond::{
    Field, Store, TableOptions,
    admin::{ServerStatus, supervising},
};
use millpond_carrier::{decode, encode};
use millpond_model::{ErrorKind, Result, Settings, error};
use serde::{Deserialize, Serialize};

use crate::{Report, Vigil};

pub(crate) const NAME_START: &str = "millpond-replay-";

pub(crate) fn overflow_dir(store: &Path) -> PathBuf {
    store.join(".millpond/replay")
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub(crate) id: u64,
    /// Absolute.
    pub(crate) store: OsString,
    /// The library that replaces MPI's calls.
    pub(crate) layer: OsString,
    /// The node on which `run` is, and how many servers there each count as one.
    pub(crate) node: String,
    pub(crate) local_servers: u32,
    pub(crate) servers: u32,
    pub(crate) message_memory_bytes: u64,
    pub(crate) compares_bytes: bool,
    pub uses_mpi_transport: bool,
}

/// A rank that has lost its supervisor, and whose site is ready.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Orphan {
    pub launch: u64,
    pub rank: u32,
    pub site: OsString,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Order {
    pub job: Job,
    pub orphan: Option<Orphan>,
}

impl Order {
    pub fn word(&self) -> String {
        hex::encode(encode(self))
    }

    pub fn parse(word: &str) -> Result<Self> {
        decode(&hex::decode(word).map_err(|_| error!(Invalid, "only `millpond run` starts supervisors"))?)
    }
}

impl Job {
    pub fn new(store: PathBuf, layer: PathBuf, message_memory_bytes: u64, compares_bytes: bool) -> Self {
        Self {
            store: store.into(),
            layer: layer.into(),
            message_memory_bytes,
            compares_bytes,
            ..Self::default()
        }
    }

    /// One word, for [`crate::supervise`].
    pub fn order(&self) -> String {
        Order { job: self.clone(), orphan: None }.word()
    }

    /// Of its table, and the start of its folders' names.
    pub(crate) fn name(&self) -> String {
        format!("{NAME_START}{:x}", self.id)
    }

    pub(crate) fn overflow_dir(&self) -> PathBuf {
        overflow_dir(self.store.as_ref())
    }

    fn open(&self, settings: &Settings) -> Result<Store> {
        supervising::attach(self.store.as_ref(), settings, 0)
    }

    /// Gives it a new id, and a table with a range on each server for the sites' events.
    pub fn begin(&mut self, settings: &Settings, servers: &[ServerStatus]) -> Result<()> {
        let store = self.open(settings)?;
        (self.id, self.node) = (millpond::nonce(), millpond_log::node_name(supervising::settings(&store)));
        self.servers = servers.len().clamp(1, u8::MAX.into()) as u32;
        self.local_servers = supervising::local_servers(&store)?.max(1);
        let splits = (1..self.servers as u8).map(|range| vec![range]);
        store.table_with(&self.name(), &TableOptions::new().key(Field::Bytes).splits(splits))?;
        store.close()
    }

    pub fn vigil(&self, settings: &Settings) -> Result<Vigil> {
        let store = self.open(settings)?;
        Ok(Vigil::new(&store, store.table(&self.name())?))
    }

    /// Says what happened, and removes its table and what is left of it on this node. Supervisors that still run then end.
    pub fn end(&self, settings: &Settings) -> Result<Report> {
        let store = self.open(settings)?;
        let report = store.table(&self.name()).and_then(|table| Report::read(&table));
        let (memory_dir, spill_dir) = supervising::folders(&store);
        for parent in [memory_dir, spill_dir, &self.overflow_dir()] {
            let is_ours = |name: &str| name.starts_with(&format!("{}-", self.name()));
            for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
                if entry.file_name().to_str().is_some_and(is_ours) {
                    let _ = fs::remove_dir_all(entry.path());
                }
            }
        }
        let _ = fs::remove_dir(self.overflow_dir());
        match store.remove_table(&self.name()) {
            // A request that is sent again through a failover finds its own work done.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed?,
        }
        store.close().and(report)
    }
}
