//! Answers requests about files, and keeps the catalog's files up to date about deaths and drains.

mod index;
mod plan;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use index::Index;
use millpond_model::{
    ClientId, FilePath, RecordId, Result, Serial, bail, error,
    names::{TABLE_SUFFIX, ZARR_JSON},
};
pub(super) use plan::Scope;

use super::{
    Root,
    requests::{Waiting, or_answer},
};
use crate::{
    catalog::{Command, Demand, FileCommand, LaneKey, Stream},
    file::{FileAnswer, FileChange, FileId, FileRequest, Mapped, Order, PATCHES, Use},
    manifest::Manifest,
    node::{Located, Output},
    peer::Pressure,
};

/// Opening to write waits while the directory is behind on so many names.
const DUE_MAX: usize = 65_536;
/// It keeps the indexes of so many files that are being read.
const INDEXES_MAX: usize = 4096;

#[derive(Default)]
pub(super) struct Files {
    /// The filing that is being drained, or that the catalog does not show yet.
    running: Option<plan::Running>,
    /// For the drain that has just been planned.
    pub orders: Vec<Order>,
    /// Of the requests that have just been looked at.
    demands: Vec<Demand>,
    indexes: BTreeMap<FileId, Index>,
    /// Files that still grow wait until then, unless somebody asks.
    growth_due_at: Duration,
}

impl Root {
    fn change_files(&mut self, command: FileCommand) -> Option<()> {
        self.propose(Command::Files(Box::new(command)))
    }

    pub(super) fn tend_files(&mut self) -> Option<()> {
        self.take_filing()?;
        if let Some(loss) = self.catalog().files.loss.clone() {
            self.outbox.output(Output::Warn(loss));
            self.change_files(FileCommand::LossTold)?;
        }
        let files = &self.catalog().files;
        let has_votes = |client: &ClientId| {
            let lane = LaneKey { group: files.users[client].group, stream: PATCHES.to_owned() };
            self.commits.pending.contains_key(&lane)
        };
        let deserters: Vec<_> = files.departed.iter().copied().filter(|client| !has_votes(client)).collect();
        if !deserters.is_empty() {
            self.change_files(FileCommand::Desert(deserters))?;
        }
        if self.lines.all.values().any(|line| line.load.pressure == Pressure::Full)
            && self.catalog().files.all.values().any(|file| !file.staged.is_empty())
        {
            self.change_files(FileCommand::Unstage)?;
        }
        let idle: Vec<_> =
            self.catalog().files.idle.iter().filter(|path| !self.is_filing(path)).cloned().collect();
        if !idle.is_empty() {
            self.change_files(FileCommand::Tidy(idle))?;
            let all = &self.consensus.replica.catalog.files.all;
            self.files.indexes.retain(|id, _| all.contains_key(id));
        }
        Some(())
    }

    /// All in one entry, since every rank of a job opens and closes at the same time. The next pass answers them.
    pub(super) fn propose_demands(&mut self) -> Option<()> {
        let demands = std::mem::take(&mut self.files.demands);
        if demands.is_empty() { Some(()) } else { self.change_files(FileCommand::Demands(demands)) }
    }

    /// The files of which a writer is, or may be, dead. Nobody is shown them until that is dealt with.
    fn files_in_doubt(&self) -> BTreeSet<FileId> {
        let files = &self.catalog().files;
        let users =
            files.departed.iter().chain(self.guests.absent()).filter_map(|client| files.users.get(client));
        let handles =
            users.flat_map(|user| user.handles.values()).filter(|handle| handle.purpose == Use::Write);
        handles.filter_map(|handle| handle.file.as_ref().ok().copied()).collect()
    }

    fn is_in_doubt<'a>(&self, mut paths: impl Iterator<Item = &'a FilePath>) -> bool {
        let (doubted, names) = (self.files_in_doubt(), &self.catalog().files.names);
        let file_at = |path| names.get(path).and_then(|name| name.file);
        !doubted.is_empty() && paths.any(|path| file_at(path).is_some_and(|id| doubted.contains(&id)))
    }

    /// Whether the writers of files that died before the request came have been dealt with.
    pub(super) fn knows_dead_writers(&mut self, position: usize) -> bool {
        self.catalog().files.all.values().all(|file| file.writers == 0)
            || (self.has_rolled(self.waiting[position].roll)
                && self.files_in_doubt().is_empty()
                && !self.may_have_lost_remote_writer(&self.waiting[position]))
    }

    /// No roll call shows a remote client's death. If its node went too, only its silence does.
    fn may_have_lost_remote_writer(&self, request: &Waiting) -> bool {
        let (files, limit) = (&self.catalog().files, self.config.failure_timeout);
        let is_early = self.now - request.arrived_at < limit.saturating_add(limit / 4);
        files.users.iter().any(|(client, user)| {
            let written = user.handles.values().filter(|handle| handle.purpose == Use::Write);
            let mut written = written.filter_map(|handle| files.all.get(handle.file.as_ref().ok()?));
            *client != request.client
                && self.catalog().roster.is_remote(*client)
                && (is_early || self.guests.silent.contains(client))
                && written.any(|file| file.episode <= request.serial)
        })
    }

    pub(super) fn serve_file(
        &mut self,
        position: usize,
        request: &FileRequest,
    ) -> Option<Result<FileAnswer>> {
        let (Waiting { client, serial, .. }, files) = (&self.waiting[position], &self.catalog().files);
        let answer = match request {
            FileRequest::Look(path) if self.is_in_doubt([path].into_iter()) => return None,
            FileRequest::Look(path) => {
                FileAnswer::Sighted(self.catalog().serial, files.overlaid(path, self.is_filing(path)))
            }
            FileRequest::List(folder) => {
                let inside =
                    || files.below(folder).filter(|path| path.as_path().parent() == Some(folder.as_path()));
                let entry = |path: &FilePath| (path.clone(), files.overlaid(path, self.is_filing(path)));
                (!self.is_in_doubt(inside())).then(|| FileAnswer::Listed(inside().map(entry).collect()))?
            }
            FileRequest::Survey => {
                let entry = |path: &FilePath| (path.clone(), files.overlaid(path, self.is_filing(path)));
                FileAnswer::Listed(files.names.keys().map(entry).collect())
            }
            &FileRequest::Inspect(handle) => {
                let id = or_answer!(files.file_of(*client, handle));
                FileAnswer::State(files.state_of(id, self.is_filing(&files.all[&id].name)))
            }
            FileRequest::Map { handle, range, fresh } => {
                let id = or_answer!(files.file_of(*client, *handle));
                FileAnswer::Mapped(Box::new(or_answer!(self.map_file(id, range.clone(), *fresh)?)))
            }
            FileRequest::Settle(path) if self.is_in_doubt(files.below(path)) => return None,
            FileRequest::Settle(path) if self.files_have_reached(path, *serial) => FileAnswer::Done,
            FileRequest::Settle(_) => return self.drain_failure(position).map(Err),
            FileRequest::Change(change) => return self.change_file(position, change),
        };
        Some(Ok(answer))
    }

    fn change_file(&mut self, position: usize, change: &FileChange) -> Option<Result<FileAnswer>> {
        let Waiting { client, id: request, .. } = self.waiting[position];
        let last = |root: &Self| root.catalog().files.users.get(&client).map(|user| user.last.clone());
        if last(self).is_none_or(|last| last.0 < request) {
            let (lane, _) = or_answer!(self.seat_in(client, &crate::message::Lane::of_patches()));
            or_answer!(self.check_change(change));
            let paths = || change.seen().into_iter().map(|seen| &seen.path);
            let files = &self.catalog().files;
            match change {
                _ if self.is_in_doubt(paths()) => return None,
                FileChange::Open { how, .. } if how.purpose == Use::Write && files.due.len() > DUE_MAX => {
                    return self.drain_failure(position).map(Err);
                }
                FileChange::MoveFolder { from, .. } if files.below(from).any(|path| self.is_filing(path)) => {
                    return None;
                }
                _ => {}
            }
            let busy = paths().filter(|path| self.is_filing(path)).cloned().collect();
            let demand = Demand { client, group: lane.group, request, change: change.clone(), busy };
            self.files.demands.push(demand);
            return None;
        }
        Some(match last(self) {
            Some((own, outcome)) if own == request => outcome,
            _ => Err(error!(Interrupted, "a later request has overtaken it")),
        })
    }

    /// Names go into the directory's paths, so they are checked here as well as at the call.
    fn check_change(&self, change: &FileChange) -> Result<()> {
        change.seen().iter().try_for_each(|seen| seen.path.check_usable())?;
        match change {
            FileChange::MoveFolder { from, to } => from.check_usable().and(to.check_usable()),
            FileChange::Open { how, .. } if how.purpose == Use::Read && how.create.is_none() => Ok(()),
            _ => change.seen().iter().try_for_each(|seen| self.check_may_change(&seen.path)),
        }
    }

    /// Streams and tables keep files in the directory too.
    pub(super) fn check_may_change(&self, path: &FilePath) -> Result<()> {
        let (name, streams) = (path.as_path().to_string_lossy(), &self.catalog().streams);
        let mut parts = name.split('/');
        let (first, second) = (parts.next().unwrap_or_default(), parts.next());
        let is_in_layout = |part: &str| part == ZARR_JSON || part.bytes().all(|byte| byte.is_ascii_digit());
        if streams.get(first).is_some_and(Stream::exists) && second.is_none_or(is_in_layout) {
            bail!(Exists, "{name:?} belongs to the stream {first:?}, and cannot be changed as a file");
        } else if name == ZARR_JSON && streams.values().any(Stream::exists) {
            bail!(Exists, "{name:?} belongs to the store's streams, and cannot be changed as a file");
        } else if name.strip_suffix(TABLE_SUFFIX).is_some_and(|table| self.has_table(table)) {
            bail!(Exists, "{name:?} is a table's file");
        }
        Ok(())
    }

    fn manifest_of(&self, patch: Serial) -> Option<&Manifest> {
        self.lots.all.get(&self.catalog().buffered.get(&patch)?.tx)?.manifest.as_deref()
    }

    fn locate_in(&self, patch: Serial, record: RecordId) -> Option<Located> {
        let tx = &self.catalog().buffered.get(&patch)?.tx;
        self.lots.all.get(tx).filter(|lot| lot.checking.is_empty() && lot.is_held(&record))?;
        self.located(tx, &[record]).pop()
    }

    fn map_file(&mut self, id: FileId, range: Range<u64>, fresh: bool) -> Option<Result<Mapped>> {
        let known = self.files.indexes.remove(&id);
        let files = &self.catalog().files;
        let file = &files.all[&id];
        if fresh && file.base.as_ref().is_some_and(|base| self.is_filing(base)) {
            return None;
        }
        if fresh
            && file.staged.iter().filter_map(|edit| edit.patch()).any(|patch| !self.is_patch_ready(patch))
        {
            return self.change_files(FileCommand::Unstage).and(None);
        }
        let mut index = known.filter(|index| index.fits(file)).unwrap_or_else(|| {
            let mut index = Index::new(file);
            index.stage(file, |patch| self.manifest_of(patch));
            index
        });
        let map = (index.catch_up(&file.edits, |patch| self.manifest_of(patch)))
            .and_then(|()| index.map(range, |patch, record| self.locate_in(patch, record)));
        let (state, base) = (files.state_of(id, self.is_filing(&file.name)), files.base_of(file));
        let is_staged = |patch| file.staged.iter().any(|edit| edit.patch() == Some(patch));
        match map {
            Ok(map) => {
                if self.files.indexes.len() >= INDEXES_MAX {
                    self.files.indexes.pop_first();
                }
                self.files.indexes.insert(id, index);
                Some(Ok(Mapped { state, base, map }))
            }
            Err(patch) if is_staged(patch) => self.change_files(FileCommand::Unstage).and(None),
            Err(patch) => self.mourn_file(id, patch).map(Err),
        }
    }

    /// A reader found a copy damaged.
    pub(super) fn doubt_file(&mut self, client: ClientId, handle: u64) {
        let files = &self.catalog().files;
        let file = files.file_of(client, handle).map(|id| &files.all[&id]);
        let edits = file.into_iter().flat_map(|file| file.edits.iter().chain(&file.staged));
        edits
            .filter_map(|edit| edit.patch())
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|patch| self.doubt(patch));
    }
}
