//! The names that the buffer overlays, the files under them, and who has those open. For any other name the directory
//! is the truth, so this holds only what is open or has yet to drain.

mod changes;
mod file;
mod filing;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

pub use changes::Demand;
pub use file::{Edit, File, What};
use millpond_model::{ClientId, FilePath, GroupId, Result, Serial, error};
use serde::{Deserialize, Serialize};

use super::{Catalog, Effect};
use crate::file::{Alteration, Base, FileAnswer, FileId, FileState, Filing, Guard, Overlaid, Stamp, Use};
use crate::journal::Contents;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Files {
    pub names: BTreeMap<FilePath, Name>,
    pub all: BTreeMap<FileId, File>,
    pub users: BTreeMap<ClientId, User>,
    /// Users that have closed the store or died. Their handles stay until their last patches are decided.
    pub departed: BTreeSet<ClientId>,
    /// How many edits each patch is in.
    pub patches: BTreeMap<Serial, u32>,
    /// The names that the directory is behind on, with their [`Name::since`].
    pub due: BTreeSet<(Serial, FilePath)>,
    /// The names that need no entry, unless a drain is changing them.
    pub idle: BTreeSet<FilePath>,
    /// The serial of the last filing that it shows.
    pub filed: Serial,
    /// When it learnt that a drain had changed a path, by the path's key. It no longer has those up to `forgotten`.
    recent: VecDeque<(Serial, u64)>,
    pub(super) forgotten: Serial,
    /// The spans of time, merged and ascending, in which files had names that they left before they drained.
    superseded: VecDeque<(Serial, Serial)>,
    pub opened_to_write: u64,
    /// Until the user has been told of it.
    pub loss: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Name {
    pub file: Option<FileId>,
    /// What the directory has here, and the file whose base that is.
    pub stored: Option<Stamp>,
    pub guard: Guard,
    pub heir: Option<FileId>,
    /// The directory shows all changes before this one.
    pub since: Option<Serial>,
    /// When a file last left it.
    pub vacated: Serial,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    /// The one in which it writes its patches.
    pub group: GroupId,
    pub handles: BTreeMap<u64, Handle>,
    /// Its last change's request id and outcome.
    pub last: (u64, Result<FileAnswer>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handle {
    /// Or why it can no longer be used.
    pub file: Result<FileId>,
    pub purpose: Use,
    patches: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileCommand {
    Demands(Vec<Demand>),
    /// Ends the handles of users that have departed.
    Desert(Vec<ClientId>),
    Filed(Filing),
    /// Forgets these names if they are idle. No drain is changing them.
    Tidy(Vec<FilePath>),
    /// No drain is changing files.
    Lose {
        file: FileId,
        cause: String,
    },
    /// Lets go of all that was staged.
    Unstage,
    LossTold,
}

impl Files {
    /// For a cluster that knows only the directory. `cause` is why, unless the last one stopped cleanly.
    pub(super) fn after(contents: &Contents, cause: Option<&str>) -> Self {
        let loss = |cause| {
            format!("any files that were closed and not drained are lost, or as they were before: {cause}")
        };
        let (filed, loss) = (contents.filing.serial, cause.filter(|_| contents.has_files).map(loss));
        // A filing takes effect some time after its serial, so any look of that root's may be older.
        Self { filed, forgotten: Serial { count: u64::MAX, ..filed }, loss, ..Self::default() }
    }

    pub(super) fn see_off(&mut self, client: ClientId) {
        self.departed.extend(self.users.contains_key(&client).then_some(client));
    }

    pub fn file_of(&self, client: ClientId, handle: u64) -> Result<FileId> {
        let handle = self.users.get(&client).and_then(|user| user.handles.get(&handle));
        let forgotten =
            || error!(Unavailable, "the servers took this process for dead, or lost their buffer");
        handle.ok_or_else(forgotten)?.file.clone()
    }

    /// The file whose whole version belongs in the directory under this name.
    pub fn version_at(&self, path: &FilePath) -> Option<(FileId, &File)> {
        let id = self.names.get(path)?.file?;
        Some((id, &self.all[&id])).filter(|(_, file)| file.whole.is_some())
    }

    /// The overlaid names at and below a path.
    pub fn below<'a>(&'a self, folder: &'a FilePath) -> impl Iterator<Item = &'a FilePath> {
        let from = self.names.range(folder..).map(|(path, _)| path);
        from.take_while(|path| path.as_bytes().starts_with(folder.as_bytes()))
            .filter(|path| path.below(folder).is_some())
    }

    /// The removal at a path waits for the files that were whole by this time. Where one of those has been renamed or
    /// removed undrained, it waits for what had come by then instead.
    pub fn barrier_of(&self, path: &FilePath) -> Serial {
        let vacated = self.names[path].vacated;
        let span = self.superseded.get(self.superseded.partition_point(|span| span.1 < vacated));
        span.filter(|span| span.0 <= vacated).map_or(vacated, |span| span.1)
    }

    pub fn base_of(&self, file: &File) -> Option<Base> {
        let (path, name) = self.names.get_key_value(file.base.as_ref()?)?;
        Some(Base { path: path.clone(), stamp: name.stored?, guard: name.guard })
    }

    /// Whether the directory has all that there is to this name, if no drain is changing it.
    fn is_plain(&self, path: &FilePath) -> bool {
        self.names.get(path).is_none_or(|name| match name.file {
            Some(id) => self.all[&id].is_stored() && self.all[&id].edits.is_empty(),
            None => name.stored.is_none(),
        })
    }

    /// `busy` if a drain is changing its name.
    pub fn state_of(&self, id: FileId, busy: bool) -> FileState {
        let file = &self.all[&id];
        let stored = self.names[&file.name].stored.filter(|_| !busy && self.is_plain(&file.name));
        FileState {
            id,
            name: file.name.clone(),
            attributes: file.after(&file.edits),
            inode: file.inode,
            plain: stored.map(|stamp| stamp.inode),
            writing: file.writers > 0,
            episode: file.episode,
        }
    }

    pub fn overlaid(&self, path: &FilePath, busy: bool) -> Overlaid {
        match self.names.get(path).and_then(|name| name.file) {
            Some(id) => Overlaid::File(self.state_of(id, busy)),
            None if busy || !self.is_plain(path) => Overlaid::Absent,
            None => Overlaid::No,
        }
    }
}

/// The files, while one entry changes them.
pub(super) struct Editor<'a> {
    files: &'a mut Files,
    serial: &'a mut Serial,
    effects: &'a mut Vec<Effect>,
}

impl Catalog {
    pub(super) fn edit_files<'a>(&'a mut self, effects: &'a mut Vec<Effect>) -> Editor<'a> {
        self.serial.count += 1;
        Editor { files: &mut self.files, serial: &mut self.serial, effects }
    }

    pub(super) fn change_files(&mut self, command: FileCommand, effects: &mut Vec<Effect>) {
        let mut editor = self.edit_files(effects);
        match command {
            FileCommand::Demands(demands) => demands.into_iter().for_each(|demand| editor.meet(demand)),
            FileCommand::Desert(clients) => clients.into_iter().for_each(|client| editor.desert(client)),
            FileCommand::Filed(filing) => editor.take_filing(&filing),
            FileCommand::Tidy(paths) => editor.tidy(&paths),
            FileCommand::LossTold => editor.files.loss = None,
            FileCommand::Unstage => editor.unstage_all(),
            FileCommand::Lose { file, cause } => {
                editor.lose(file, &cause);
                let cause = "it is of one transaction with a file that is lost";
                self.undo_unit(|unit| unit.files.contains(&file), cause, effects);
            }
        }
    }
}

impl Editor<'_> {
    fn file(&mut self, id: FileId) -> &mut File {
        self.files.all.get_mut(&id).expect("a name or a handle has it")
    }

    fn name(&mut self, path: &FilePath) -> &mut Name {
        self.files.names.entry(path.clone()).or_default()
    }

    /// Its name is free.
    fn add(&mut self, file: File) -> FileId {
        self.serial.count += 1;
        let id = *self.serial;
        // Far above those that file systems give out, and exact as a float.
        let inode = 1 << 52 | (id.epoch << 36 ^ id.count) & ((1 << 52) - 1);
        self.name(&file.name).file = Some(id);
        self.files.all.insert(id, File { born: id, inode, ..file });
        id
    }

    fn edit(&mut self, id: FileId, what: What, time: i64) {
        let edit = self.new_edit(what, time);
        self.file(id).edits.push(edit);
        if self.file(id).growing || self.file(id).writers == 0 {
            self.seal(id);
        }
    }

    fn new_edit(&mut self, what: What, time: i64) -> Edit {
        self.serial.count += 1;
        let edit = Edit { serial: *self.serial, time, what };
        edit.patch().into_iter().for_each(|patch| *self.files.patches.entry(patch).or_default() += 1);
        edit
    }

    fn release(&mut self, edits: impl IntoIterator<Item = Edit>) {
        for patch in edits.into_iter().filter_map(|edit| edit.patch()) {
            let uses = self.files.patches.get_mut(&patch).expect("an edit has it");
            *uses -= 1;
            if *uses == 0 {
                self.files.patches.remove(&patch);
                self.effects.push(Effect::Unused(patch));
            }
        }
    }

    /// Makes what it holds now its whole version.
    fn seal(&mut self, id: FileId) {
        let file = self.file(id);
        let known = file.whole.unwrap_or(0);
        if file.edits.len() > known {
            file.grown = file.growing;
        }
        let empties = |edit: &Edit| edit.what == What::Alter(Alteration::Resize(0));
        if let Some(last) = file.edits[known..].iter().rposition(empties).map(|position| known + position) {
            (file.origin, file.born) = (file.after(&file.edits[..=last]), file.edits[last].serial);
            let overtaken: Vec<_> = file.edits.drain(..=last).collect();
            self.release(overtaken);
            self.rebase(id, None);
        }
        let file = self.file(id);
        file.whole = Some(file.edits.len());
        self.review(id);
    }

    fn rebase(&mut self, id: FileId, base: Option<FilePath>) {
        self.unstage(id);
        if let Some(old) = std::mem::replace(&mut self.file(id).base, base.clone()) {
            self.name(&old).heir.take_if(|heir| *heir == id);
        }
        base.into_iter().for_each(|base| self.name(&base).heir = Some(id));
    }

    fn unstage(&mut self, id: FileId) {
        let staged = std::mem::take(&mut self.file(id).staged);
        self.release(staged);
        let changed = error!(Conflict, "it was changed, or its room was needed, while it was being staged");
        self.revoke(id, |purpose| purpose == Use::Stage, &changed);
    }

    /// Makes some of a file's handles fail from now on.
    fn revoke(&mut self, id: FileId, is_hit: impl Fn(Use) -> bool, error: &millpond_model::Error) {
        let Files { all, users, .. } = &mut *self.files;
        let File { handles, writers, .. } = all.get_mut(&id).expect("the caller has it");
        handles.retain(|(client, number)| {
            let handle = users.get_mut(client).and_then(|user| user.handles.get_mut(number));
            let Some(handle) = handle.filter(|handle| is_hit(handle.purpose)) else { return true };
            *writers -= u32::from(handle.purpose == Use::Write);
            handle.file = Err(error.clone());
            false
        });
    }

    fn rename(&mut self, id: FileId, to: FilePath) {
        let from = std::mem::replace(&mut self.file(id).name, to.clone());
        self.vacate(&from);
        self.name(&to).file = Some(id);
    }

    fn vacate(&mut self, path: &FilePath) {
        if let Some(since) = self.name(path).since {
            let Files { superseded, due, .. } = &mut *self.files;
            let first = superseded.partition_point(|span| span.1 < since);
            let start = superseded.drain(first..).next().map_or(since, |span| span.0.min(since));
            superseded.push_back((start, *self.serial));
            let oldest = due.first().map_or(since, |(since, _)| *since);
            superseded.drain(..superseded.partition_point(|span| span.1 < oldest));
        }
        (self.name(path).file, self.name(path).vacated) = (None, *self.serial);
        self.review_name(path);
    }

    fn unlink(&mut self, id: FileId) {
        if self.file(id).handles.is_empty() {
            return self.delete(id);
        }
        self.rename(id, FilePath::unlinked(id));
        self.review(id);
    }

    /// It has no handles.
    fn delete(&mut self, id: FileId) {
        self.rebase(id, None);
        let file = self.files.all.remove(&id).expect("the caller has it");
        self.release(file.edits);
        self.vacate(&file.name);
    }

    /// Every change to a file ends here.
    fn review(&mut self, id: FileId) {
        let file = &self.files.all[&id];
        if file.name.is_unlinked() && file.handles.is_empty() {
            return self.delete(id);
        }
        let (name, base) = (file.name.clone(), file.base.clone());
        if let Some(base) = base.filter(|_| !file.is_stored() && file.in_place().is_some()) {
            self.name(&base).guard = Guard::Inode;
        }
        self.review_name(&name);
    }

    fn review_name(&mut self, path: &FilePath) {
        self.review_name_since(path, *self.serial);
    }

    fn review_name_since(&mut self, path: &FilePath, since: Serial) {
        let Some(name) = self.files.names.get(path) else { return };
        let version = self.files.version_at(path);
        let is_due = version.map_or(name.stored.is_some(), |(_, file)| !file.is_stored());
        let file = name.file.map(|id| &self.files.all[&id]);
        let is_idle = !is_due && file.is_none_or(|file| file.handles.is_empty() && file.staged.is_empty());
        if is_idle {
            self.files.idle.insert(path.clone());
        } else {
            self.files.idle.remove(path);
        }
        match (self.name(path).since, is_due) {
            (None, true) => {
                self.name(path).since = Some(since);
                self.files.due.insert((since, path.clone()));
            }
            (Some(_), false) => self.excuse(path),
            _ => {}
        }
    }

    fn excuse(&mut self, path: &FilePath) {
        if let Some(since) = self.name(path).since.take() {
            self.files.due.remove(&(since, path.clone()));
        }
    }

    /// Lets the directory be the truth about a name, unless a file needs the entry.
    fn forget(&mut self, path: &FilePath) {
        if self.files.names.get(path).is_some_and(|name| name.file.is_none() && name.heir.is_none()) {
            self.excuse(path);
            self.files.idle.remove(path);
            self.files.names.remove(path);
        }
    }
}
