//! Shows the checkers the directory each time that it changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use millpond_archive::{Depth, Directory, Journal, StoredStep, model::ModelFs};
use millpond_model::{ClusterId, Region, Result, StepKey};
use millpond_protocol::journal::Contents;

use super::{
    Checked, History,
    Invariant::{self, DrainedIsDurable, WholeOrAbsent},
    files::File,
    records::Rows,
};
use crate::{Probe, World};

#[derive(Default)]
pub(crate) struct Watcher {
    /// The journal may have a new record.
    pub stale: bool,
    directory: Option<(Directory<ModelFs>, Journal<ModelFs>)>,
    pub stored: BTreeSet<StepKey>,
    pub tables: BTreeMap<String, File>,
    /// The journal's position when a server last promised something.
    promised: u64,
}

fn steps_in(contents: &Contents) -> BTreeSet<StepKey> {
    let steps = contents.streams.iter().flat_map(|(name, stream)| {
        stream.steps.iter().map(|(&number, entry)| StepKey {
            stream: name.clone(),
            number,
            serial: entry.serial,
        })
    });
    steps.collect()
}

/// Every variable of a step in the directory.
pub(crate) fn read_stored(stored: &StoredStep<ModelFs>) -> Result<Vec<Vec<u8>>> {
    let read = stored.meta().variables.iter().enumerate().map(|(position, variable)| {
        let mut out = vec![0; variable.bytes() as usize];
        let mut sink = |at: u64, bytes: &[u8]| out[at as usize..][..bytes.len()].copy_from_slice(bytes);
        stored.read(position, &Region::whole(&variable.shape), &mut sink).map(|()| out)
    });
    read.collect()
}

pub(super) fn blame<T>(invariant: Invariant, result: Result<T>) -> Checked<T> {
    result.or_else(|error| invariant.broken(error.to_string()))
}

fn open(fs: ModelFs, root: &Path) -> Checked<Option<(Directory<ModelFs>, Journal<ModelFs>)>> {
    let Some(directory) = blame(WholeOrAbsent, Directory::open(fs, root))? else {
        return Ok(None);
    };
    let journal = blame(WholeOrAbsent, directory.journal())?;
    Ok(Some((directory, journal)))
}

impl Watcher {
    pub fn newest_epoch(&self) -> Option<u64> {
        let (directory, _) = self.directory.as_ref()?;
        Some(directory.newest_epoch().expect("nothing changes it meanwhile")?.number)
    }

    pub fn contents(&self) -> Option<&Contents> {
        self.directory.as_ref().map(|(_, journal)| journal.contents())
    }

    /// Whether the directory has the step's bytes, in their place or out of sight.
    pub fn has(&self, step: &StepKey) -> bool {
        self.stored.contains(step) || self.contents().is_some_and(|contents| contents.prepared.contains(step))
    }

    pub fn marks(&self, cluster: Option<ClusterId>) -> bool {
        self.contents()
            .and_then(|contents| contents.mark.as_ref())
            .is_some_and(|mark| Some(mark.cluster) == cluster)
    }

    fn refresh(&mut self, disk: &ModelFs, root: &Path, history: &History) -> Checked {
        if self.directory.is_none() {
            self.directory = open(disk.clone(), root)?;
        }
        let Some((directory, journal)) = &mut self.directory else { return Ok(()) };
        blame(WholeOrAbsent, journal.refresh())?;
        let stored = steps_in(journal.contents());
        for step in stored.difference(&self.stored) {
            let opened = blame(WholeOrAbsent, directory.open_step(step))?;
            blame(WholeOrAbsent, opened.check(Depth::Sizes).pop().map_or(Ok(()), Err))?;
            history.saw(step, opened.meta(), &blame(WholeOrAbsent, read_stored(&opened))?)?;
        }
        history.journaled(&std::mem::replace(&mut self.stored, stored), &self.stored)
    }

    /// Returns the names of those that are new.
    fn refresh_tables(&mut self, disk: &ModelFs) -> Checked<Vec<String>> {
        let Some((directory, journal)) = &self.directory else { return Ok(Vec::new()) };
        let mut changed = Vec::new();
        for (name, entry) in &journal.contents().tables {
            if self.tables.get(name).is_none_or(|file| file.entry != *entry) {
                self.tables.insert(name.clone(), File::read(disk, directory, name, entry)?);
                changed.push(name.clone());
            }
        }
        Ok(changed)
    }
}

impl World {
    pub(crate) fn history(&self) -> std::cell::RefMut<'_, History> {
        let mut history = self.history.borrow_mut();
        history.now = self.now();
        history
    }

    pub(crate) fn watch_directory(&self) {
        let mut watcher = self.watcher.borrow_mut();
        if std::mem::take(&mut watcher.stale) {
            let before = watcher.stored.clone();
            self.check(watcher.refresh(&self.disk.borrow(), self.root(), &self.history()));
            self.check(self.watch_versions());
            let changed = watcher.refresh_tables(&self.disk.borrow());
            self.check(changed.and_then(|changed| self.watch_files(&watcher, &changed)));
            before
                .difference(&watcher.stored)
                .for_each(|step| self.check(self.left_directory(step, &watcher.stored)));
        }
    }

    /// Reads the whole directory afresh, as after a power loss.
    pub(crate) fn reread_directory(&self) {
        let promised = self.watcher.replace(Watcher { stale: true, ..Watcher::default() }).promised;
        self.watch_directory();
        let mut watcher = self.watcher.borrow_mut();
        watcher.promised = promised;
        let position = watcher.directory.as_ref().map_or(0, |(_, journal)| journal.position());
        self.check(DrainedIsDurable.demands(position >= promised, || {
            format!("the journal went back from record {promised} to {position}")
        }));
    }

    fn after_power_loss(&self) -> Checked<Option<(Directory<ModelFs>, Journal<ModelFs>)>> {
        open(self.disk.borrow().duplicate().lose_power(|| false), self.root())
    }

    pub(super) fn durable_steps(&self) -> Checked<BTreeSet<StepKey>> {
        Ok(self.after_power_loss()?.map(|(_, journal)| steps_in(journal.contents())).unwrap_or_default())
    }

    pub(super) fn durable_rows(&self, table: &str) -> Checked<Rows> {
        let disk = self.disk.borrow().duplicate().lose_power(|| false);
        let Some((directory, journal)) = open(disk.clone(), self.root())? else { return Ok(Rows::new()) };
        let entry = journal.contents().tables.get(table);
        entry.map_or(Ok(Rows::new()), |entry| Ok(File::read(&disk, &directory, table, entry)?.rows))
    }

    /// Holds a server to its word, against what a power loss would leave now.
    pub(crate) fn check_durable(
        &self,
        cluster: Option<ClusterId>,
        check: impl FnOnce(&History, &BTreeSet<StepKey>) -> Checked,
    ) {
        if !self.watcher.borrow().marks(cluster) {
            return;
        }
        self.probe(Probe::DrainPromised);
        self.check(self.after_power_loss().and_then(|opened| {
            let Some((_, journal)) = opened else {
                return DrainedIsDurable.broken("the store is not durable");
            };
            self.watcher.borrow_mut().promised = journal.position();
            check(&self.history(), &steps_in(journal.contents()))
        }));
    }
}
