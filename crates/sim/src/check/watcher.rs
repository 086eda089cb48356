//! Shows the checkers the log and the directory each time that they change.

use std::{collections::BTreeSet, path::Path};

use millpond_archive::{Depth, Directory, Journal, StoredStep, model::ModelFs};
use millpond_model::{BufferId, Region, Result, StepKey, StepMeta};
use millpond_protocol::{
    journal::{Contents, Flow},
    node::Buffer,
};

use super::{
    Checked, Fate, History,
    Invariant::{self, DrainedIsDurable, NoLeak, WholeOrAbsent},
    Removal,
};
use crate::{Probe, World, machine::Log, pool::Records, world::ROOT};

#[derive(Default)]
pub(crate) struct Watcher {
    /// The journal may have a new record.
    pub stale: bool,
    directory: Option<(Directory<ModelFs>, Journal<ModelFs>)>,
    pub stored: BTreeSet<StepKey>,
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

fn blame<T>(invariant: Invariant, result: Result<T>) -> Checked<T> {
    result.or_else(|error| invariant.broken(error.to_string()))
}

fn open(fs: ModelFs) -> Checked<Option<(Directory<ModelFs>, Journal<ModelFs>)>> {
    let Some(directory) = blame(WholeOrAbsent, Directory::open(fs, Path::new(ROOT)))? else {
        return Ok(None);
    };
    let journal = blame(WholeOrAbsent, directory.journal())?;
    Ok(Some((directory, journal)))
}

impl Watcher {
    pub fn contents(&self) -> Option<&Contents> {
        self.directory.as_ref().map(|(_, journal)| journal.contents())
    }

    pub fn marks(&self, buffer: BufferId) -> bool {
        self.contents().and_then(|contents| contents.mark.as_ref()).is_some_and(|mark| mark.buffer == buffer)
    }

    fn refresh(&mut self, disk: &ModelFs, history: &History) -> Checked {
        if self.directory.is_none() {
            self.directory = open(disk.clone())?;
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
            self.check(watcher.refresh(&self.disk.borrow(), &self.history()));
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

    /// Holds a server to its word, against what a power loss would leave now.
    pub(crate) fn check_durable(
        &self,
        buffer: BufferId,
        check: impl FnOnce(&History, &BTreeSet<StepKey>) -> Checked,
    ) {
        if !self.watcher.borrow().marks(buffer) {
            return;
        }
        self.probe(Probe::DrainPromised);
        self.check(open(self.disk.borrow().duplicate().lose_power(|| false)).and_then(|opened| {
            let Some((_, journal)) = opened else {
                return DrainedIsDurable.broken("the store is not durable");
            };
            self.watcher.borrow_mut().promised = journal.position();
            check(&self.history(), &steps_in(journal.contents()))
        }));
    }

    /// A server starts on this log.
    pub(crate) fn watch_start(&self, log: &Log) {
        let (watcher, mut history) = (self.watcher.borrow(), self.history());
        if history.buffer != Some(log.id) && watcher.marks(log.id) {
            let streams = &watcher.contents().expect("it marks the buffer").streams;
            let was_open =
                |name: &str| streams.get(name).is_some_and(|stream| stream.state.flow == Flow::Open);
            self.check(history.start_buffer(
                log.id,
                log.shadow.borrow().steps().collect(),
                &watcher.stored,
                was_open,
            ));
        }
    }

    pub(crate) fn watch_frame(&self, log: &Log, records: &Records, frame: &[u8], removals: &[Removal]) {
        let mut shadow = log.shadow.borrow_mut();
        let applied = shadow.apply(frame, |buffer| self.check(self.watch_catalog(buffer, records, removals)));
        self.check(blame(Invariant::LogReplays, applied));
        let watcher = self.watcher.borrow();
        if watcher.marks(log.id) && self.history().buffer == Some(log.id) {
            self.check(
                self.history()
                    .all_exist(|step| watcher.stored.contains(step) || shadow.source(step).is_some()),
            );
        }
        if self.rng.one_in(8) {
            self.check(blame(NoLeak, shadow.audit()));
        }
    }

    fn watch_catalog(&self, buffer: &Buffer, records: &Records, removals: &[Removal]) -> Checked {
        let (listed, mut history) = (buffer.steps().collect::<BTreeSet<_>>(), self.history());
        let mut restored = false;
        for step in listed.iter().filter(|_| !self.is_over()) {
            if let Some(commit) = history.commits.get(&step.serial) {
                restored |= commit.fate != Fate::Listed;
                continue;
            }
            let Some(source) = buffer.source(step) else {
                return WholeOrAbsent.broken(format!("{step} is listed without its records"));
            };
            let meta: &StepMeta = &source.manifest.meta;
            self.note("catalog", format_args!("{step} commits as {}", step.serial));
            history.committed(buffer.id(), step, meta)?;
            history.saw(step, meta, &blame(WholeOrAbsent, records.read_all(&source))?)?;
        }
        // A server that has been fenced may go on for a moment, but speaks for the store no more.
        if history.buffer == Some(buffer.id()) {
            for step in history.listed.difference(&listed) {
                self.note("catalog", format_args!("{step} leaves"));
            }
            self.probe_if(restored, Probe::Restored);
            for fate in history.lists(listed, removals)? {
                match fate {
                    Fate::Listed => {}
                    Fate::Displaced { .. } => self.probe(Probe::Displaced),
                    Fate::Removed => self.probe(Probe::Rewound),
                    Fate::Lost => self.probe(Probe::Lost),
                }
            }
        }
        Ok(())
    }
}
