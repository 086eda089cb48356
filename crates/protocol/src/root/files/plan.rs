//! Decides which files the next journal record brings into the directory, and takes note of what it did.

use std::{collections::BTreeSet, time::Duration};

use millpond_model::{Error, FilePath, Serial, error};

use super::index::Index;
use crate::{
    catalog::{Command, File, FileCommand},
    file::{Content, FILE_BYTES_MAX, FileId, FileRequest, Filing, Guard, Order},
    journal::Change,
    message::Request,
    node::Sabotage,
    root::Root,
};

const BATCH_NAMES_MAX: usize = 1024;
const BATCH_BYTES_MAX: u64 = 256 << 20;
/// Lazy files drain too when there are this many patches or names, since each takes room in the catalog.
const LAZY_MAX: usize = 4096;
const GROWTH_PERIOD: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(in crate::root) enum Scope {
    /// They need no room, and may make it.
    Removals,
    Due,
    /// Lazy files too.
    Everything,
}

pub(super) struct Running {
    serial: Serial,
    paths: BTreeSet<FilePath>,
    patches: BTreeSet<Serial>,
}

impl Root {
    /// Whether the directory may differ at this path from what the catalog says of it.
    pub(super) fn is_filing(&self, path: &FilePath) -> bool {
        self.files.running.as_ref().is_some_and(|running| running.paths.contains(path))
    }

    /// Whether the running drain reads this step or patch.
    pub(in crate::root) fn is_draining(&self, serial: Serial) -> bool {
        self.drain.is_publishing(serial)
            || self.files.running.as_ref().is_some_and(|running| running.patches.contains(&serial))
    }

    pub(in crate::root) fn filed_patches(&self) -> impl Iterator<Item = Serial> {
        self.files.running.iter().flat_map(|running| running.patches.iter().copied())
    }

    pub(in crate::root) fn is_filing_any(&self) -> bool {
        self.files.running.is_some()
    }

    /// Tells the catalog of the journal's last filing, once that has been carried out.
    pub(super) fn take_filing(&mut self) -> Option<()> {
        let filing = &self.drain.directory.filing;
        if filing.serial <= self.catalog().files.filed {
            self.files.running.take_if(|_| !self.drain.is_changing_files());
            return Some(());
        }
        // A new root may find one.
        let paths = || filing.places.iter().map(|placed| placed.path.clone()).collect();
        let inherited = || Running { serial: filing.serial, paths: paths(), patches: BTreeSet::new() };
        self.files.running.get_or_insert_with(inherited);
        if self.drain.unfinished {
            return Some(());
        }
        let filing = filing.clone();
        for placed in &filing.places {
            if let Some((version, obstacle)) = placed.version.zip(placed.obstacle.as_ref()) {
                let (path, aside) = (&placed.path, version.aside(&placed.path));
                self.announce_loss(error!(
                    Conflict,
                    "cannot drain {path}: {obstacle}; it is kept as {aside}"
                ));
            }
        }
        self.files.running = None;
        self.change_files(FileCommand::Filed(filing))
    }

    /// Whether the directory has the files at and below `folder` as they were at `serial`, or later. Files that are
    /// open and have no name count only if they are asked for.
    pub(in crate::root) fn files_have_reached(&self, folder: &FilePath, serial: Serial) -> bool {
        let files = &self.catalog().files;
        let counts =
            |path: &FilePath| path.below(folder).is_some() && (path == folder || !self.is_nameless(path));
        let behind = files.due.iter().take_while(|(since, _)| *since <= serial).map(|(_, path)| path);
        let earlier = self.files.running.iter().filter(|running| running.serial < serial);
        !behind.chain(earlier.flat_map(|running| &running.paths)).any(counts)
    }

    fn is_nameless(&self, path: &FilePath) -> bool {
        path.is_unlinked() && self.catalog().files.version_at(path).is_some()
    }

    /// What the last servers wait for.
    pub(in crate::root) fn hindrance_of_files(&self) -> Option<String> {
        let files = &self.catalog().files;
        let written = files.all.values().find(|file| file.writers > 0);
        let is_behind = self.is_filing_any() || files.due.iter().any(|(_, path)| !self.is_nameless(path));
        (written.map(|file| format!("the writers of the file {}", file.name)))
            .or_else(|| is_behind.then(|| "the drain of files".to_owned()))
    }

    /// The patches that a drain would free, or is freeing.
    pub(in crate::root) fn drainable_patches(&self) -> impl Iterator<Item = Serial> {
        let files = &self.catalog().files;
        let versions = files.due.iter().filter_map(|(_, path)| files.version_at(path));
        versions.flat_map(|(_, file)| file.whole_edits()).filter_map(|edit| edit.patch())
    }

    pub(super) fn is_patch_ready(&self, patch: Serial) -> bool {
        self.catalog().buffered.get(&patch).is_some_and(|patch| self.is_ready(&patch.key))
    }

    /// Gives the file up, with the error for its readers, unless the patch may yet come back.
    pub(super) fn mourn_file(&mut self, id: FileId, patch: Serial) -> Option<Error> {
        (!self.is_filing_any() && !self.drain.is_changing_tables()).then_some(())?;
        let cause = self.cause_of_loss(&self.catalog().buffered[&patch].tx)?;
        let name = &self.catalog().files.all[&id].name;
        let error = cause.clone().context(format_args!("what was written to the file {name} is lost"));
        let lose = Command::Files(Box::new(FileCommand::Lose { file: id, cause: cause.to_string() }));
        if !self.chores.contains(&lose) {
            self.announce_loss(error.clone());
            self.chores.push_back(lose);
            self.stirred = true;
        }
        Some(error)
    }

    /// Whether all that a drain of these names would read can be had.
    fn can_file(&mut self, paths: &BTreeSet<FilePath>) -> bool {
        let lacking = |(id, file): (FileId, &File)| {
            let mut patches = file.whole_edits().iter().filter_map(|edit| edit.patch());
            Some((id, patches.find(|&patch| !self.is_patch_ready(patch))?))
        };
        let lacking = paths.iter().filter_map(|path| self.catalog().files.version_at(path)).find_map(lacking);
        lacking.inspect(|&(id, patch)| drop(self.mourn_file(id, patch))).is_none() && !self.is_filing_any()
    }

    /// While a transaction with files has yet to drain, any other change may build on it. So then all files drain
    /// together with all such transactions, or none does.
    pub(in crate::root) fn can_file_all(&mut self) -> bool {
        self.can_file(&self.catalog().files.due.iter().map(|(_, path)| path.clone()).collect())
    }

    pub(in crate::root) fn plan_files(&mut self, units: &[u64], scope: Scope) -> Option<Change> {
        let catalog = self.catalog();
        let with_files: Vec<_> = catalog.units.iter().filter(|(_, unit)| !unit.files.is_empty()).collect();
        let paths = match with_files.first() {
            Some((id, _)) if !units.contains(id) => return None,
            Some(_) => catalog.files.due.iter().map(|(_, path)| path.clone()).collect(),
            None => self.choose_files(scope),
        };
        if paths.is_empty() || !self.can_file(&paths) {
            return None;
        }
        let files = &self.catalog().files;
        let versions = || paths.iter().filter_map(|path| files.version_at(path)).map(|(_, file)| file);
        let patches = versions().flat_map(File::whole_edits).filter_map(|edit| edit.patch()).collect();
        let (grows, serial) = (versions().any(|file| file.growing), self.catalog().serial);
        self.files.orders = paths.iter().map(|path| self.order_for(path)).collect();
        self.files.running = Some(Running { serial, paths, patches });
        if grows {
            self.files.growth_due_at = self.now + GROWTH_PERIOD;
        }
        Some(Change::Files(Filing { serial, places: Vec::new() }))
    }

    /// The oldest names that are due. If somebody waits for some, only those, so that they come soon.
    fn choose_files(&self, scope: Scope) -> BTreeSet<FilePath> {
        let files = &self.catalog().files;
        let everything = scope == Scope::Everything || files.patches.len().max(files.due.len()) > LAZY_MAX;
        let (mut awaited, mut all_awaited) = (Vec::new(), false);
        for waiting in self.waiting.iter().take_while(|_| !files.due.is_empty()) {
            match &*waiting.request {
                Request::File(request) => {
                    awaited.extend(if let FileRequest::Settle(path) = &**request { Some(path) } else { None })
                }
                Request::Drain { step } => all_awaited |= step.is_none(),
                _ => all_awaited |= waiting.wants_drain,
            }
        }
        let is_awaited = |path: &FilePath| awaited.iter().any(|folder| path.below(folder).is_some());
        let is_due = |path: &FilePath| match files.version_at(path) {
            _ if everything => true,
            Some(_) if path.is_unlinked() => false,
            Some((_, file)) => {
                all_awaited || !(file.lazy || file.growing && self.now < self.files.growth_due_at)
            }
            // A rename is shown with its file.
            None => all_awaited || files.names[path].heir.is_none(),
        };
        let urgent = !everything && !awaited.is_empty() && files.due.iter().any(|(_, path)| is_awaited(path));
        let is_wanted = |path: &FilePath| if urgent { is_awaited(path) } else { is_due(path) };

        // What is removed may be the checkpoint that an earlier file replaces, so that arrives first.
        let destroys = |path: &FilePath| files.version_at(path).is_none() && files.names[path].heir.is_none();
        let removals =
            || files.due.iter().map(|(_, path)| path).filter(|path| destroys(path) && is_wanted(path));
        let hurried = removals().filter(|_| urgent).map(|path| files.barrier_of(path)).max();
        let arrivals = || files.due.iter().filter(|(_, path)| !destroys(path));
        // A directory that refused a batch may have room for one file.
        let names_max = match scope {
            Scope::Removals => 0,
            _ if self.drain.is_wary => 1,
            _ => BATCH_NAMES_MAX,
        };
        let (mut chosen, mut bytes) = (BTreeSet::new(), 0u64);
        for (since, path) in arrivals() {
            if chosen.len() >= names_max || bytes >= BATCH_BYTES_MAX {
                break;
            } else if is_wanted(path) || (Some(*since) <= hurried && !self.is_nameless(path)) {
                bytes = bytes.saturating_add(self.choose_linked(path, &mut chosen));
            }
        }
        let left_out = arrivals().find(|(_, path)| !chosen.contains(path) && !self.is_nameless(path));
        let left_out = left_out.filter(|_| !self.breaks(Sabotage::Retention));
        let is_free = |path: &&FilePath| left_out.is_none_or(|(since, _)| files.barrier_of(path) < *since);
        chosen.extend(removals().filter(is_free).take(BATCH_NAMES_MAX).cloned());
        chosen
    }

    /// A base leaves its old name in the record that gives it the new one. Returns the bytes of the files added.
    fn choose_linked(&self, path: &FilePath, chosen: &mut BTreeSet<FilePath>) -> u64 {
        let (files, mut linked, mut bytes) = (&self.catalog().files, vec![path], 0u64);
        while let Some(path) = linked.pop() {
            if chosen.insert(path.clone()) {
                let version = files.version_at(path).map(|(_, file)| file);
                bytes = bytes.saturating_add(version.map_or(0, |file| file.after(file.whole_edits()).size));
                linked.extend(version.and_then(|file| file.base.as_ref()));
                linked.extend(files.names[path].heir.map(|heir| &files.all[&heir].name));
            }
        }
        bytes
    }

    fn order_for(&self, path: &FilePath) -> Order {
        let files = &self.catalog().files;
        let content = files.version_at(path).map(|(id, file)| {
            let (mut index, edits) = (Index::new(file), file.whole_edits());
            let map = (index.catch_up(edits, |patch| self.manifest_of(patch)))
                .and_then(|()| index.map(0..FILE_BYTES_MAX, |patch, record| self.locate_in(patch, record)));
            Content {
                file: id,
                edited: edits.last().map_or(file.born, |edit| edit.serial.max(file.born)),
                attributes: file.after(edits),
                base: files.base_of(file),
                map: map.expect("its patches are ready"),
                in_place: file.in_place(),
            }
        });
        let name = &files.names[path];
        let guard = if path.is_unlinked() { Guard::Any } else { name.guard };
        Order { path: path.clone(), expected: name.stored, guard, content }
    }
}
