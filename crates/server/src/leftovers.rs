//! Node-local folders that no server is using.

use std::path::{Path, PathBuf};

use millpond_archive::Directory;
use millpond_log::{Folder, Ledger};
use millpond_model::{BufferId, ClusterId, Result, ServerId, Settings, units::format_bytes};
use millpond_protocol::{journal::Contents, node::Buffer};
use serde::Serialize;

use crate::{site, tables::shelves_in};

#[derive(Clone, Debug, Serialize)]
pub struct Leftover {
    pub path: PathBuf,
    /// Committed steps that the directory lacks.
    pub undrained_steps: u64,
    pub undrained_bytes: u64,
    /// How many tables it has a part of. The directory may lack their last writes.
    pub tables: u64,
    /// Why its log cannot be read. It may then hold anything.
    pub unreadable: Option<String>,
    /// A server or a writer has it.
    pub in_use: bool,
    #[serde(skip)]
    pub(crate) buffer: Option<BufferId>,
    #[serde(skip)]
    pub(crate) cluster: Option<ClusterId>,
}

impl Leftover {
    pub fn may_hold_data(&self) -> bool {
        self.undrained_steps > 0 || self.tables > 0 || self.unreadable.is_some()
    }

    /// What it holds, for a message.
    pub fn describe(&self) -> String {
        let tables = if self.tables > 0 { " and writes to tables" } else { "" };
        format!("{}{tables}", format_bytes(self.undrained_bytes))
    }

    /// False if a server has come meanwhile.
    pub fn remove(&self, directory: Option<&Directory>) -> Result<bool> {
        let Some(folder) = Folder::open(&self.path)? else { return Ok(true) };
        let Some(seat) = folder.take_seat(ServerId(millpond_log::random_id()))? else { return Ok(false) };
        seat.remove_folder()?;
        if let Some((directory, buffer)) = directory.zip(self.buffer) {
            directory.remove_overflow(buffer)?;
        }
        Ok(true)
    }
}

/// This user's folders for the canonical path `root`, whichever store was there when they were made.
pub fn find(root: &Path, settings: &Settings, contents: &Contents) -> Result<Vec<Leftover>> {
    let hash = site::path_hash(root);
    let marked = contents.mark.iter().map(|mark| &mark.card).filter(|card| card.path_hash == hash);
    let mut paths = Folder::leftovers(&site::memory_dir(settings)?, hash);
    paths.extend(
        marked.filter_map(|card| card.folder.parent()).flat_map(|parent| Folder::leftovers(parent, hash)),
    );
    paths.sort();
    paths.dedup();
    let folders = paths.iter().filter_map(|path| Folder::open(path).transpose());
    folders.map(|folder| Ok(inspect(&folder?, contents))).collect()
}

fn inspect(folder: &Folder, contents: &Contents) -> Leftover {
    let served = folder.server().is_some();
    let frames = if served { Ok(None) } else { Ledger::read(folder) };
    let (buffer, unreadable) =
        match frames.and_then(|frames| frames.map(|frames| Buffer::replay(&frames)).transpose()) {
            Ok(buffer) => (buffer, None),
            Err(error) => (None, Some(error.to_string())),
        };
    let undrained = buffer.as_ref().map(|buffer| buffer.undrained(contents)).unwrap_or_default();
    Leftover {
        path: folder.path().to_owned(),
        undrained_steps: undrained.len() as u64,
        undrained_bytes: undrained.into_iter().fold(0, u64::saturating_add),
        tables: shelves_in(folder, None, PathBuf::new(), 0).list().map_or(0, |ids| ids.len() as u64),
        unreadable,
        in_use: served || folder.has_keeper(),
        cluster: buffer.as_ref().and_then(Buffer::cluster),
        buffer: buffer.map(|buffer| buffer.id()),
    }
}

/// Removes the spill folders for `root` whose logs are gone.
pub fn remove_orphaned_spills(root: &Path, settings: &Settings) -> Result<()> {
    site::spill_dir(settings)
        .map(|spill_dir| millpond_log::remove_orphaned_spills(&spill_dir, site::path_hash(root)))
}
