//! What clients do to files: by their requests, by their patches, and by dying.

use std::collections::BTreeMap;

use millpond_model::{ClientId, FilePath, GroupId, Result, Serial, bail, error};
use serde::{Deserialize, Serialize};

use super::{Editor, File, Handle, User, What};
use crate::{
    catalog::Effect,
    file::{
        Alteration, Attributes, FileAnswer, FileChange, FileId, Guard, Opening, Seen, Target, Use, Written,
        key_of,
    },
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    pub client: ClientId,
    pub group: GroupId,
    pub request: u64,
    pub change: FileChange,
    /// Those of its paths that a drain is changing. What the client saw there means nothing.
    pub busy: Vec<FilePath>,
}

impl FileChange {
    pub fn seen(&self) -> Vec<&Seen> {
        match self {
            Self::Open { seen, .. } | Self::Remove(seen) => vec![seen],
            Self::Rename { from, to, .. } => vec![from, to],
            _ => Vec::new(),
        }
    }
}

impl Editor<'_> {
    pub(super) fn meet(&mut self, Demand { client, group, request, change, busy }: Demand) {
        let new = || User { group, handles: BTreeMap::new(), last: (0, Ok(FileAnswer::Done)) };
        if self.files.users.entry(client).or_insert_with(new).last.0 >= request {
            return;
        }
        let mut counted = change.seen();
        counted.retain(|seen| !busy.contains(&seen.path) && self.files.is_plain(&seen.path));
        let outcome = if counted.iter().any(|seen| self.is_stale(seen)) {
            Ok(FileAnswer::Again)
        } else {
            counted.into_iter().for_each(|seen| self.take_up(seen));
            self.carry_out(client, change)
        };
        let user = self.user(client);
        (user.group, user.last) = (group, (request, outcome));
    }

    fn user(&mut self, client: ClientId) -> &mut User {
        self.files.users.get_mut(&client).expect("it has made a demand")
    }

    fn is_stale(&self, Seen { path, as_of, .. }: &Seen) -> bool {
        let mut later = self.files.recent.iter().rev().take_while(|(serial, _)| serial > as_of);
        let key = key_of(path);
        self.files.forgotten > *as_of || later.any(|(_, own)| *own == key)
    }

    /// Makes a plain name's entry say what the client saw.
    fn take_up(&mut self, Seen { path, stamp, .. }: &Seen) {
        let stored = std::mem::replace(&mut self.name(path).stored, *stamp);
        self.name(path).guard = Guard::Exact;
        let is_same = stored.map(|own| own.inode) == stamp.map(|own| own.inode);
        if let Some(id) = self.name(path).file.filter(|_| !is_same) {
            self.revoke(
                id,
                |_| true,
                &error!(Conflict, "another program replaced or removed it in the directory"),
            );
            self.delete(id);
        }
        match (self.name(path).file, stamp) {
            (Some(id), Some(stamp)) if stored != Some(*stamp) => {
                self.file(id).origin = stamp.attributes;
                self.unstage(id);
            }
            (None, Some(stamp)) => {
                let file =
                    File { name: path.clone(), origin: stamp.attributes, whole: Some(0), ..File::default() };
                let id = self.add(file);
                self.file(id).inode = stamp.inode;
                self.rebase(id, Some(path.clone()));
            }
            _ => {}
        }
        self.review_name(path);
    }

    fn find(&self, path: &FilePath) -> Result<FileId> {
        let file = self.files.names.get(path).and_then(|name| name.file);
        file.ok_or_else(|| error!(NotFound, "there is no file {path}"))
    }

    fn carry_out(&mut self, client: ClientId, change: FileChange) -> Result<FileAnswer> {
        match change {
            FileChange::Open { handle, seen, how, time } => {
                let id = self.open((client, handle), seen.path, how, time)?;
                return Ok(FileAnswer::State(self.files.state_of(id, false)));
            }
            FileChange::Close { handle, clean } => {
                return self.close(client, handle, clean).map(FileAnswer::Closed);
            }
            FileChange::Alter { handle, alteration, time } => {
                self.edit(self.files.file_of(client, handle)?, What::Alter(alteration), time)
            }
            FileChange::Grow { handle, forced } => {
                let id = self.files.file_of(client, handle)?;
                self.grow(id, forced);
                return Ok(FileAnswer::State(self.files.state_of(id, false)));
            }
            FileChange::Rename { from, to, replace } => {
                let id = self.find(&from.path)?;
                match self.find(&to.path) {
                    Ok(_) if !replace => bail!(Exists, "the file {} exists", to.path),
                    Ok(other) if other == id => return Ok(FileAnswer::Done),
                    other => other.into_iter().for_each(|other| self.unlink(other)),
                }
                self.rename(id, to.path);
                // A program that renames before it closes has finished the file.
                self.seal(id);
            }
            FileChange::Remove(seen) => self.unlink(self.find(&seen.path)?),
            FileChange::MoveFolder { from, to } => self.move_folder(&from, &to),
        }
        Ok(FileAnswer::Done)
    }

    fn create(&mut self, name: FilePath, mode: u32, modified: i64) -> FileId {
        self.add(File { name, origin: Attributes { size: 0, mode, modified }, ..File::default() })
    }

    fn open(&mut self, key: (ClientId, u64), path: FilePath, how: Opening, time: i64) -> Result<FileId> {
        let (id, is_new) = match (self.find(&path), how.create) {
            (Ok(_), Some(_)) if how.exclusive => bail!(Exists, "the file {path} exists"),
            (Err(_), Some(mode)) => (self.create(path, mode, time), true),
            (found, _) => (found?, false),
        };
        let (now, file) = (*self.serial, self.file(id));
        if file.handles.is_empty() {
            file.episode = now;
        }
        file.handles.insert(key);
        if how.purpose == Use::Write {
            if file.writers == 0 {
                (file.lazy, file.whole_only, file.growing) = (how.lazy, false, false);
            }
            file.writers += 1;
            file.whole_only |= how.whole;
            self.files.opened_to_write += 1;
        } else if is_new {
            file.lazy = how.lazy;
            self.seal(id);
        }
        self.user(key.0).handles.insert(key.1, Handle { file: Ok(id), purpose: how.purpose, patches: 0 });
        if how.truncate && !is_new {
            self.edit(id, What::Alter(Alteration::Resize(0)), time);
        }
        if how.append {
            self.grow(id, false);
        }
        self.review(id);
        Ok(id)
    }

    fn grow(&mut self, id: FileId, forced: bool) {
        let file = self.file(id);
        if file.writers > 0 && !file.growing && (forced || !file.whole_only) {
            (file.growing, file.grown) = (true, true);
            self.seal(id);
        }
    }

    /// Returns whether it was the file's last handle.
    fn close(&mut self, client: ClientId, number: u64, clean: bool) -> Result<bool> {
        let found = self.files.file_of(client, number);
        let purpose = self.user(client).handles.remove(&number).map(|handle| handle.purpose);
        let (id, writes) = (found?, purpose == Some(Use::Write));
        let file = self.file(id);
        file.handles.remove(&(client, number));
        file.writers -= u32::from(writes);
        let is_last = file.handles.is_empty();
        if writes && !clean && !file.growing {
            self.roll_back(id);
        } else if writes && file.writers == 0 {
            file.growing = false;
            self.seal(id);
        } else {
            self.review(id);
        }
        Ok(is_last)
    }

    pub(super) fn desert(&mut self, client: ClientId) {
        let handles = self.files.users.get(&client).into_iter().flat_map(|user| user.handles.keys().copied());
        for number in handles.collect::<Vec<_>>() {
            let _ = self.close(client, number, false);
        }
        self.files.users.remove(&client);
        self.files.departed.remove(&client);
    }

    /// A writer has failed, so the file goes back to its whole version, and the rest is set aside.
    fn roll_back(&mut self, id: FileId) {
        let (now, file) = (*self.serial, self.file(id));
        let (name, is_new, origin) = (file.name.clone(), file.whole.is_none(), file.origin);
        let edits = file.edits.split_off(file.whole.unwrap_or(0));
        let outcome = if is_new { "it is not there" } else { "its earlier version stays" };
        let mut news = format!("a writer of {name} died or failed before it closed the file, so {outcome}");
        if name.is_unlinked() || edits.iter().all(|edit| edit.patch().is_none()) {
            self.release(edits);
        } else {
            let (aside, origin) = (name.aside(now.max(id)), Attributes { size: 0, ..origin });
            news += &format!("; what was written of it is kept as {aside}");
            let fragment = self.add(File { name: aside, origin, edits, ..File::default() });
            self.seal(fragment);
            self.effects.push(Effect::Notice(news.clone()));
        }
        self.revoke(id, |purpose| is_new || purpose == Use::Write, &error!(WriterLost, "{news}"));
        if is_new { self.delete(id) } else { self.review(id) }
    }

    fn move_folder(&mut self, from: &FilePath, to: &FilePath) {
        for old in self.files.below(from).cloned().collect::<Vec<_>>() {
            let new = FilePath::new(&to.as_path().join(old.below(from).expect("it is below")));
            let Some(new) = new.ok().filter(|new| !self.files.names.contains_key(new)) else { continue };
            self.excuse(&old);
            self.files.idle.remove(&old);
            let name = self.files.names.remove(&old).expect("it was listed");
            name.file.into_iter().for_each(|id| self.file(id).name = new.clone());
            name.heir.into_iter().for_each(|id| self.file(id).base = Some(new.clone()));
            self.files.names.insert(new, name);
        }
        self.files.below(to).cloned().collect::<Vec<_>>().iter().for_each(|path| self.review_name(path));
    }

    /// Takes in a committed patch. Returns the files that its transaction has made.
    pub(in crate::catalog) fn take_patch<'w>(
        &mut self,
        patch: Serial,
        deeds: impl Iterator<Item = &'w Written>,
    ) -> Vec<FileId> {
        let mut made = BTreeMap::new();
        for &Written { ref target, end, time } in deeds {
            match *target {
                Target::Handle { client, handle, nth, appends } => {
                    self.write((client, handle), nth, What::Write { patch, key: handle, end, appends }, time)
                }
                Target::Anew { ref seen, mode } => {
                    let longest = &mut made.entry(&seen.path).or_insert((seen, mode, time, end)).3;
                    *longest = end.max(*longest);
                }
            }
        }
        let replace = |(seen, mode, time, end): (&Seen, u32, i64, u64)| {
            if !self.files.names.contains_key(&seen.path) {
                let guard = if self.is_stale(seen) { Guard::Any } else { Guard::Exact };
                let name = self.name(&seen.path);
                (name.stored, name.guard) = (seen.stamp, guard);
            }
            self.find(&seen.path).into_iter().for_each(|old| self.unlink(old));
            let id = self.create(seen.path.clone(), mode, time);
            self.edit(id, What::Write { patch, key: key_of(&seen.path), end, appends: false }, time);
            self.files.opened_to_write += 1;
            id
        };
        let made = made.into_values().map(replace).collect();
        self.effects.extend((!self.files.patches.contains_key(&patch)).then_some(Effect::Unused(patch)));
        made
    }

    fn write(&mut self, (client, number): (ClientId, u64), nth: u64, what: What, time: i64) {
        let handle = self.files.users.get_mut(&client).and_then(|user| user.handles.get_mut(&number));
        let Some(Handle { file: Ok(id), purpose, patches }) = handle else { return };
        // After a gap the count never fits again. The client knows of the failure, and closes the file as failed.
        if *patches != nth {
            return;
        }
        *patches += 1;
        match (*id, *purpose) {
            (id, Use::Write) => self.edit(id, what, time),
            (id, Use::Stage) => {
                let edit = self.new_edit(what, time);
                self.file(id).staged.push(edit);
            }
            (_, Use::Read) => {}
        }
    }
}
