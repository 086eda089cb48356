//! Where things are in the directory.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

pub(crate) use millpond_model::names::ZARR_JSON;
use millpond_model::{BufferId, FilePath, ServerId, StepKey, names::TABLE_SUFFIX};

/// The store's own folder in the root, and the manifest in a step.
pub(crate) const HIDDEN: &str = ".millpond";
/// The folder in a staging folder through which its journal records pass.
pub(crate) const GATE: &str = "gate";
pub(crate) const OVERFLOW: &str = "overflow-";

#[derive(Clone, Debug)]
pub(crate) struct Layout(Arc<Path>);

impl Layout {
    pub fn new(root: &Path) -> Self {
        Self(root.into())
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn hidden(&self) -> PathBuf {
        self.0.join(HIDDEN)
    }

    pub fn format(&self) -> PathBuf {
        self.hidden().join("format")
    }

    pub fn epochs(&self) -> PathBuf {
        self.hidden().join("epochs")
    }

    pub fn epoch(&self, number: u64) -> PathBuf {
        self.epochs().join(number.to_string())
    }

    pub fn journal(&self) -> PathBuf {
        self.hidden().join("journal")
    }

    pub fn record(&self, number: u64) -> PathBuf {
        self.journal().join(number.to_string())
    }

    pub fn head(&self, number: u64) -> PathBuf {
        self.journal().join(format!("head-{number}"))
    }

    pub fn stagings(&self) -> PathBuf {
        self.hidden().join("staging")
    }

    /// The server's id is in the name, because a store that replaces this one counts epochs afresh.
    pub fn staging(&self, epoch: u64, server: ServerId) -> PathBuf {
        self.stagings().join(format!("{epoch}-{server}"))
    }

    pub fn overflow(&self, buffer: BufferId) -> PathBuf {
        self.stagings().join(format!("{OVERFLOW}{buffer}"))
    }

    pub fn cards(&self) -> PathBuf {
        self.hidden().join("servers")
    }

    pub fn logs(&self) -> PathBuf {
        self.hidden().join("logs")
    }

    pub fn waiters(&self) -> PathBuf {
        self.hidden().join("waiters")
    }

    /// Where the steps of joint transactions wait for their outcome.
    pub fn waiting_room(&self) -> PathBuf {
        self.hidden().join("prepared")
    }

    pub fn prepared(&self, step: &StepKey) -> PathBuf {
        self.waiting_room().join(format!("{}-{}", step.serial.epoch, step.serial.count))
    }

    pub fn joints(&self) -> PathBuf {
        self.hidden().join("joint")
    }

    /// Folders that matter only while servers run: of the files that are open and have no name, and of locks.
    pub fn transient(&self) -> [PathBuf; 2] {
        ["open", "locks"].map(|name| self.hidden().join(name))
    }

    pub fn file(&self, path: &FilePath) -> PathBuf {
        self.0.join(path.as_path())
    }

    pub fn damaged(&self) -> PathBuf {
        self.hidden().join("damaged")
    }

    pub fn stream(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn table(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}{TABLE_SUFFIX}"))
    }

    pub fn step(&self, step: &StepKey) -> PathBuf {
        self.stream(&step.stream).join(step.number.to_string())
    }
}

/// The number that a name spells, in the one way that we would spell it.
pub(crate) fn number_in(name: &str) -> Option<u64> {
    name.parse().ok().filter(|number: &u64| *number < u64::MAX && number.to_string() == name)
}

pub(crate) fn head_in(name: &str) -> Option<u64> {
    number_in(name.strip_prefix("head-")?)
}

pub(crate) fn epoch_of_staging(name: &str) -> Option<u64> {
    number_in(name.split_once('-')?.0)
}
