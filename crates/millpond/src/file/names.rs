//! What a name stands for, between the catalog and the directory, and the calls that go by name.

use std::{
    ffi::OsString,
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use millpond_archive::stamp_at;
use millpond_model::{Error, FilePath, Result, Serial, bail, error};
use millpond_protocol::{
    file::{FileAnswer, FileChange, FileId, FileRequest, Opening, Overlaid, Seen, Stamp, Use},
    message::Role,
};
use rustix::fs::{Access as Right, AtFlags, CWD};

use super::{
    FileInfo,
    desk::{Desk, unexpected},
    handle::Handle,
};
use crate::access::Access;

/// What the buffer says of a name.
#[derive(Clone, Copy, Debug)]
pub enum Sight {
    /// The real file system is the truth.
    Directory,
    Absent,
    Buffered(FileInfo),
}

/// The inner error says why the buffer leaves a call to the real file system.
pub(super) type Served<T> = Result<Result<T>>;

/// A name in the catalog and in the directory.
pub(super) struct Finding {
    pub seen: Seen,
    overlaid: Overlaid,
    /// What the directory has there, if that counts.
    real: Option<Metadata>,
}

impl Finding {
    fn file(&self) -> Option<FileId> {
        if let Overlaid::File(state) = &self.overlaid { Some(state.id) } else { None }
    }

    /// Its mode, if only the buffer has it.
    fn buffered(&self) -> Option<u32> {
        let Overlaid::File(state) = &self.overlaid else { return None };
        state.plain.is_none().then_some(state.attributes.mode)
    }

    fn exists(&self) -> bool {
        self.real.is_some() || self.buffered().is_some()
    }
}

fn check_right(path: &Path, right: Right) -> Result<()> {
    match rustix::fs::accessat(CWD, path, right, AtFlags::EACCESS) {
        // Older container runtimes answer this call with EPERM, whatever the path.
        Ok(()) | Err(rustix::io::Errno::PERM) => Ok(()),
        Err(cause) => Err(Error::io(path.display(), cause)),
    }
}

impl Access {
    /// `None` if no server runs. That is an error for the preload library, unless they left nothing behind.
    fn ask_file(&self, request: FileRequest) -> Result<Option<FileAnswer>> {
        let desk = self.desk()?;
        match desk.client.ask_file(request)? {
            None if !self.host.may_start && self.contents(|contents| contents.mark.is_some())? => {
                Err(desk.no_server())
            }
            answer => Ok(answer),
        }
    }

    /// With the catalog's serial. This process's own writes show in it.
    fn overlaid(&self, path: &FilePath) -> Result<Option<(Serial, Overlaid)>> {
        let look = || match self.ask_file(FileRequest::Look(path.clone()))? {
            Some(FileAnswer::Sighted(serial, overlaid)) => Ok(Some((serial, overlaid))),
            Some(other) => Err(unexpected(&other)),
            None => Ok(None),
        };
        // A patch that is decided just after the answer would not be waited for.
        let (desk, pending) = (self.desk()?, self.desk()?.unpublished());
        match look()? {
            Some((_, Overlaid::File(state))) if pending.contains(&state.id) => {
                desk.publish().and_then(|()| look())
            }
            found => Ok(found),
        }
    }

    fn sight_of(desk: &Desk, overlaid: &Overlaid) -> Sight {
        match overlaid {
            Overlaid::No => Sight::Directory,
            Overlaid::Absent => Sight::Absent,
            Overlaid::File(state) => match desk.stored(state) {
                None if state.plain.is_some() => Sight::Directory,
                stored => Sight::Buffered(FileInfo::of(state, stored)),
            },
        }
    }

    pub(super) fn look(&self, path: &FilePath) -> Result<Sight> {
        let desk = self.desk()?;
        Ok(self.overlaid(path)?.map_or(Sight::Directory, |(_, overlaid)| Self::sight_of(desk, &overlaid)))
    }

    /// The overlaid names in a folder, with `None` for those that are absent.
    pub(super) fn list_files(&self, folder: &FilePath) -> Result<Vec<(OsString, Option<FileInfo>)>> {
        let desk = self.desk()?;
        desk.publish()?;
        let names = self.listed(FileRequest::List(folder.clone()))?;
        let entry = |(path, overlaid): (FilePath, Overlaid)| {
            let info = match Self::sight_of(desk, &overlaid) {
                Sight::Directory => return None,
                Sight::Absent => None,
                Sight::Buffered(info) => Some(info),
            };
            Some((path.as_path().file_name()?.to_owned(), info))
        };
        Ok(names.into_iter().filter_map(entry).collect())
    }

    /// The files in all folders that are open, staged or undrained.
    pub(crate) fn survey_files(&self) -> Result<Vec<(PathBuf, FileInfo)>> {
        let (desk, names) = (self.desk()?, self.listed(FileRequest::Survey)?);
        let entry = |(path, overlaid): (FilePath, Overlaid)| match overlaid {
            Overlaid::File(state) if !path.is_hidden() => {
                Some((path.as_path().to_owned(), FileInfo::of(&state, desk.stored(&state))))
            }
            _ => None,
        };
        Ok(names.into_iter().filter_map(entry).collect())
    }

    fn listed(&self, request: FileRequest) -> Result<Vec<(FilePath, Overlaid)>> {
        match self.ask_file(request)? {
            Some(FileAnswer::Listed(names)) => Ok(names),
            Some(other) => Err(unexpected(&other)),
            None => Ok(Vec::new()),
        }
    }

    pub(super) fn settle(&self, path: &FilePath) -> Result<()> {
        self.desk()?.publish()?;
        self.ask_file(FileRequest::Settle(path.clone())).map(drop)
    }

    /// Leaves to the real file system all but regular files on the store's own, and free names in its folders.
    /// With `changes_folder`, this process must have the right to that.
    pub(super) fn find(&self, path: &FilePath, changes_folder: impl Fn(bool) -> bool) -> Served<Finding> {
        path.check_usable()?;
        let desk = self.desk()?;
        let Some((as_of, overlaid)) = self.overlaid(path)? else { return Ok(Err(desk.no_server())) };
        let place = desk.place(path);
        let failed = |cause: io::Error| Error::io(place.display(), cause);
        let counts = match &overlaid {
            Overlaid::File(state) => state.plain.is_some(),
            other => *other == Overlaid::No,
        };
        let examine = || {
            let (stamp, real): (Option<Stamp>, _) = stamp_at(&place).map_err(failed)?.unzip();
            let stamp = stamp.filter(|_| real.as_ref().is_some_and(Metadata::is_file));
            let seen = Seen { path: path.clone(), stamp, as_of };
            let finding = Finding { seen, overlaid: overlaid.clone(), real: real.filter(|_| counts) };
            let folder = place.parent().expect("it is in the store");
            let device = match &finding.real {
                Some(real) if !real.is_file() => bail!(Invalid, "{path} is no regular file"),
                Some(real) => real.dev(),
                None => std::fs::metadata(folder.join(".")).map_err(failed)?.dev(),
            };
            if device != desk.device()? {
                bail!(Invalid, "{path} is on another file system than the rest of the store");
            }
            if changes_folder(finding.exists()) {
                check_right(folder, Right::WRITE_OK | Right::EXEC_OK)?;
            }
            Ok(finding)
        };
        if counts { Ok(examine()) } else { examine().map(Ok) }
    }

    pub(super) fn open_file(&self, path: &FilePath, how: Opening, reads: bool) -> Served<Arc<Handle>> {
        let (desk, writes) = (self.desk()?, how.purpose == Use::Write || how.truncate);
        loop {
            let finding = match self.find(path, |exists| !exists && how.create.is_some())? {
                Ok(finding) => finding,
                Err(reason) => return Ok(Err(reason)),
            };
            let is_new = !finding.exists() && how.create.is_some();
            if finding.exists() && how.exclusive {
                bail!(Exists, "the file {path} exists");
            } else if finding.overlaid == Overlaid::No
                && !is_new
                && !(finding.exists() && (writes || how.purpose == Use::Stage))
            {
                return Ok(Err(error!(NotFound, "there is no file {path}")));
            } else if writes && finding.real.as_ref().is_some_and(|real| real.nlink() > 1) {
                return Ok(Err(error!(Invalid, "{path} has several hard links, which a drain would part")));
            }
            let mut right = Right::empty();
            right.set(Right::READ_OK, reads);
            right.set(Right::WRITE_OK, writes);
            match finding.buffered() {
                Some(mode)
                    if mode >> 6 & right.bits() != right.bits() && !rustix::process::geteuid().is_root() =>
                {
                    bail!(Denied, "the mode of {path} is {mode:o}")
                }
                None if finding.exists() => check_right(&desk.place(path), right)?,
                _ => {}
            }
            if writes || is_new || how.purpose == Use::Stage {
                desk.client.attach(Role::Writer)?;
            }
            if let Some(handle) = desk.open(finding.seen, how)? {
                return Ok(Ok(handle));
            }
        }
    }

    pub(super) fn rename_file(&self, from: &FilePath, to: &FilePath, replace: bool) -> Served<()> {
        let desk = self.desk()?;
        desk.publish()?;
        self.change_names(&[from, to], |findings| {
            let [from, to] = findings else { unreachable!("there are two") };
            let is_linked = |own: &Finding| own.real.as_ref().is_some_and(|real| real.nlink() > 1);
            // The rename would make it whole.
            let mut own = desk.open_handles().into_iter().filter(|own| Some(own.file) == from.file());
            own.try_for_each(|own| own.check_writes())?;
            Ok(match is_linked(from) && is_linked(to) {
                true => Err(error!(Invalid, "both have several hard links")),
                false => Ok(FileChange::Rename { from: from.seen.clone(), to: to.seen.clone(), replace }),
            })
        })
    }

    pub(super) fn remove_file(&self, path: &FilePath) -> Served<()> {
        self.change_names(&[path], |findings| Ok(Ok(FileChange::Remove(findings[0].seen.clone()))))
    }

    /// If it is left to the real file system, that is brought up to date first.
    fn change_names(
        &self,
        paths: &[&FilePath],
        plan: impl Fn(&[Finding]) -> Served<FileChange>,
    ) -> Served<()> {
        let desk = self.desk()?;
        loop {
            let findings: Vec<_> =
                paths.iter().map(|path| self.find(path, |_| true)).collect::<Result<_>>()?;
            let planned = findings.into_iter().collect::<Result<Vec<_>>>().map(|findings| plan(&findings));
            match planned.unwrap_or_else(|reason| Ok(Err(reason)))? {
                Ok(change) if desk.change(change.clone())? == FileAnswer::Again => {}
                Ok(_) => return Ok(Ok(())),
                Err(reason) => {
                    return paths.iter().try_for_each(|path| self.settle(path)).map(|()| Err(reason));
                }
            }
        }
    }
}
