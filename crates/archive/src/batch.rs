//! Carrying out a journal record.
//!
//! Several servers may be at this at once, any of which may stop, or pause for ever so long, between two
//! operations. So every change is a rename out of or into the record's batch folder, doing one twice does
//! nothing, and the folder is removed before the next record is written. After that a straggler's
//! renames fail.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use millpond_model::{ErrorKind, Result, ServerId, StepKey};
use millpond_protocol::journal::{Change, Contents};

use crate::{
    Directory, files,
    fs::{Fs, FsExt, IoResult, is_taken},
    journal::{Record, staged_name},
    layout::{HIDDEN, Layout, ZARR_JSON, head_in, number_in},
    manifest::Manifest,
    precheck::{in_the_way, is_folder},
    zarr,
};

/// An empty file in the batch, which becomes the journal's head.
pub(crate) const HEAD: &str = "head";

pub(crate) struct Batch<'a, F: Fs> {
    directory: &'a Directory<F>,
    fs: &'a F,
    layout: &'a Layout,
    record: &'a Record,
    /// With the record applied.
    contents: &'a Contents,
    /// The server that is at work, which need not be the record's.
    server: ServerId,
    folder: PathBuf,
}

impl<'a, F: Fs> Batch<'a, F> {
    pub fn new(
        directory: &'a Directory<F>,
        record: &'a Record,
        contents: &'a Contents,
        server: ServerId,
    ) -> Self {
        let Directory { fs, layout, .. } = directory;
        Self { directory, fs, layout, record, contents, server, folder: record.batch(layout) }
    }

    pub fn carry_out(&self) -> Result<()> {
        if self.fs.exists(&self.folder)?
            && let Err(error) = self.move_all().and_then(|()| self.clear())
            // Else another server got to the end first.
            && self.fs.find(&self.folder) != Ok(None)
        {
            return Err(error);
        }
        // What was not found may only have been out of reach, on a file system that is not mounted just now.
        self.directory.check_current()
    }

    fn move_all(&self) -> Result<()> {
        self.fs.flush(&self.layout.journal())?;
        let changes = || self.record.changes.iter().enumerate();
        let mut streams = BTreeSet::new();
        for (index, change) in changes() {
            match change {
                // The stream has its folder already, or gets it with its next step.
                Change::Stream { name, .. }
                    if self.contents.streams.get(name).is_none_or(|s| !s.steps.is_empty()) => {}
                Change::Stream { name, .. } => {
                    // A stream without steps can do without a folder, so this holds up no record.
                    let _ = self.make_group(name);
                }
                Change::Prepare(step) => {
                    self.fs.shift(&self.folder.join(staged_name(index)), &self.layout.prepared(step))?
                }
                Change::Table(name, Some(_)) => {
                    self.fs.shift(&self.folder.join(staged_name(index)), &self.layout.table(name))?
                }
                Change::Table(name, None) => {
                    let (place, bin) = (self.layout.table(name), self.bin(index));
                    if !is_folder(self.fs, &place)? && !self.fs.exists(&bin)? {
                        self.fs.shift(&place, &bin)?;
                    }
                }
                Change::Files(filing) => files::place(self.fs, self.layout, &self.folder, filing)?,
                Change::Mark(None) => self.clear_transient()?,
                Change::Discard(step) => self.fs.shift(&self.layout.prepared(step), &self.bin(index))?,
                &Change::Publish { ref step, prepared, .. } => {
                    if prepared {
                        // By way of the batch, like every other change.
                        self.fs.shift(&self.layout.prepared(step), &self.folder.join(staged_name(index)))?;
                    }
                    if streams.insert(&step.stream) {
                        self.make_group(&step.stream)?;
                    }
                    self.publish(index, step)?;
                }
                _ => {}
            }
        }
        let is_waiting = |change: &Change| {
            matches!(change, Change::Prepare(_) | Change::Discard(_) | Change::Publish { prepared: true, .. })
        };
        if self.record.changes.iter().any(is_waiting) {
            self.fs.flush(&self.layout.waiting_room())?;
        }
        if self.record.changes.iter().any(|change| change.table().is_some()) {
            self.fs.flush(self.layout.root())?;
        }
        // Other programs must not see an old step leave before its successor is there, even after a power loss.
        streams.iter().try_for_each(|name| self.sync_if_present(&self.layout.stream(name)))?;
        for (index, change) in changes() {
            match change {
                Change::Retract { step, .. } => {
                    // What is no folder, or came after the step left, is not the step.
                    let (place, bin) = (self.layout.step(step), self.bin(index));
                    if is_folder(self.fs, &place)? && !self.fs.exists(&bin)? {
                        self.fs.shift(&place, &bin)?;
                    }
                }
                Change::Files(filing) => files::remove(self.fs, self.layout, &self.folder, filing)?,
                Change::RemoveStream { name } if !self.contents.streams.contains_key(name) => {
                    self.remove_group(index, name)?;
                }
                _ => {}
            }
        }
        let removing =
            |change: &&Change| matches!(change, Change::Retract { .. } | Change::RemoveStream { .. });
        let streams: BTreeSet<_> =
            self.record.changes.iter().filter(removing).filter_map(Change::stream).collect();
        streams.iter().try_for_each(|name| self.sync_if_present(&self.layout.stream(name)))?;
        if self.record.changes.iter().any(|change| matches!(change, Change::RemoveStream { .. })) {
            self.fs.flush(self.layout.root())?;
        }
        self.trim_journal()
    }

    fn clear_transient(&self) -> Result<()> {
        for (index, folder) in self.layout.transient().iter().enumerate() {
            let bin = self.folder.join(format!("transient-{index}"));
            if self.fs.exists(folder)? && !self.fs.exists(&bin)? {
                self.fs.shift(folder, &bin)?;
            }
        }
        Ok(())
    }

    fn sync_if_present(&self, folder: &Path) -> Result<()> {
        self.fs.sync(folder).if_present().cannot("sync", folder).map(drop)
    }

    /// Where the change at `index` puts what it takes out of the directory.
    fn bin(&self, index: usize) -> PathBuf {
        self.folder.join(format!("old-{index}"))
    }

    fn publish(&self, index: usize, step: &StepKey) -> Result<()> {
        let place = self.layout.step(step);
        self.fs.shift(&self.folder.join(staged_name(index)), &place).map_err(|error| {
            let error = if self.fs.exists(&place) == Ok(true) { in_the_way(step, &place) } else { error };
            error.at_step(step.number)
        })
    }

    /// Makes the stream's folder, and the root, Zarr groups where they are not.
    fn make_group(&self, stream: &str) -> Result<()> {
        let folder = self.layout.stream(stream);
        let root = self.layout.root();
        if !self.fs.exists(&folder.join(ZARR_JSON))? {
            let draft = self.draft_group()?;
            if self.fs.exists(&folder)? {
                self.fs.shift(&draft.join(ZARR_JSON), &folder.join(ZARR_JSON))?;
            } else {
                self.fs.shift(&draft, &folder)?;
            }
        }
        // The root is the user's. It is a group only as a convenience, so failing to make it one is no error.
        if !self.fs.exists(&root.join(ZARR_JSON))? && self.fs.check_writable(root).is_ok() {
            let _ =
                self.draft_group().map(|draft| self.fs.link(&draft.join(ZARR_JSON), &root.join(ZARR_JSON)));
        }
        // Even if the folder was there: whoever made it may have died before syncing.
        self.fs.flush(root)
    }

    fn draft_group(&self) -> Result<PathBuf> {
        let draft = self.folder.join(format!("group-{}", self.server));
        self.fs.remove_tree(&draft)?;
        self.fs.make_dir(&draft).cannot("create", &draft)?;
        self.fs.write_synced(&draft.join(ZARR_JSON), zarr::PLAIN_GROUP.as_bytes())?;
        self.fs.flush(&draft)?;
        Ok(draft)
    }

    /// Takes the stream's folder if nothing else is in it, and otherwise only what made it a group.
    fn remove_group(&self, index: usize, stream: &str) -> Result<()> {
        let folder = self.layout.stream(stream);
        let metadata = folder.join(ZARR_JSON);
        if !is_folder(self.fs, &folder)? || !zarr::is_plain_group(self.fs, &metadata)? {
            return Ok(());
        }
        match self.fs.list(&folder).if_present().cannot("list", &folder)? {
            Some(names) if names == [ZARR_JSON] => self.fs.shift(&folder, &self.bin(index)),
            _ => self.fs.shift(&metadata, &self.folder.join(format!("metadata-{index}"))),
        }
    }

    fn trim_journal(&self) -> Result<()> {
        let Record { number, base, .. } = *self.record;
        self.fs.shift(&self.folder.join(HEAD), &self.layout.head(number))?;
        let journal = self.layout.journal();
        for name in self.fs.names(&journal)? {
            if number_in(&name).is_some_and(|n| n < base) || head_in(&name).is_some_and(|n| n < number) {
                self.fs.shift(&journal.join(&name), &self.folder.join(format!("journal-{name}")))?;
            }
        }
        Ok(())
    }

    /// Deletes what Millpond wrote of what was taken out, keeps the rest, and removes the batch.
    fn clear(&self) -> Result<()> {
        for (index, change) in self.record.changes.iter().enumerate() {
            let bin = self.bin(index);
            match change {
                Change::Retract { step, damaged } => {
                    if !damaged {
                        self.delete_step(&bin, step)?;
                    }
                    self.keep_remains(&bin, &step.stream, &step.number.to_string())?;
                }
                Change::RemoveStream { name } => {
                    self.delete_file(&bin.join(ZARR_JSON))?;
                    self.keep_remains(&bin, name, "stream")?;
                }
                _ => {}
            }
        }
        // NFS keeps a deleted file in its folder for as long as a program has it open, so these leave the batch first.
        let is_taken_out = |name: &&String| name.starts_with("old-") || name.starts_with("transient-");
        for name in self.fs.names(&self.folder)?.iter().filter(is_taken_out) {
            let outside = self.folder.with_added_extension(name);
            let _ =
                self.fs.shift(&self.folder.join(name), &outside).and_then(|()| self.fs.remove_tree(&outside));
        }
        self.fs.remove_tree(&self.folder)
    }

    /// Goes by the manifest, so that a user's file in the step's folder is spared. The manifest goes last.
    fn delete_step(&self, folder: &Path, step: &StepKey) -> Result<()> {
        let manifest = match Manifest::read(self.fs, folder, step) {
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            Err(_) => return Ok(()),
            Ok(manifest) => manifest,
        };
        let mut folders: Vec<_> = manifest.nodes().collect();
        folders.sort_by_key(|(name, ..)| std::cmp::Reverse(name.len()));
        for (name, _, variable) in folders {
            let node = folder.join(name);
            if !self.is_real_folder(&node, folder)? {
                continue;
            }
            for (key, _) in variable.into_iter().flat_map(|variable| manifest.chunks(variable)) {
                self.delete_file(&node.join(key))?;
            }
            self.delete_file(&node.join(ZARR_JSON))?;
            if !name.is_empty() {
                let _ = self.fs.remove_dir(&node);
            }
        }
        self.delete_file(&folder.join(HIDDEN))
    }

    /// A link that took a folder's place leads to files that are not the step's.
    fn is_real_folder(&self, node: &Path, step: &Path) -> Result<bool> {
        for above in node.ancestors().take_while(|above| *above != step) {
            if !is_folder(self.fs, above)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// What a user has protected, or replaced by a folder, stays.
    fn delete_file(&self, path: &Path) -> Result<()> {
        use std::io::ErrorKind::{IsADirectory, PermissionDenied};
        match self.fs.remove_file(path).if_present() {
            Err(cause) if matches!(cause.kind(), IsADirectory | PermissionDenied) => Ok(()),
            removed => removed.cannot("remove", path).map(drop),
        }
    }

    fn keep_remains(&self, bin: &Path, stream: &str, name: &str) -> Result<()> {
        let (damaged, folder) = (self.layout.damaged(), self.layout.damaged().join(stream));
        match self.fs.remove_dir(bin).if_present() {
            Err(cause) if is_taken(&cause) => {}
            // An earlier attempt may have moved it and failed to sync.
            Ok(None) => return self.sync_if_present(&folder),
            removed => return removed.cannot("remove", bin).map(drop),
        }
        self.fs.ensure_dir(&damaged)?;
        self.fs.ensure_dir(&folder)?;
        self.fs.flush(&self.layout.hidden())?;
        self.fs.flush(&damaged)?;
        self.fs.shift(bin, &folder.join(format!("{name}-{}", self.record.number)))?;
        self.fs.flush(&folder)
    }
}
