//! A store's files as the preload library needs them. This is no part of the stable interface.
//!
//! Names are relative to the store, and have no `..` and no symbolic link in them.

use std::{ffi::OsString, path::Path, sync::Arc};

use millpond_client::Interrupt;
use millpond_model::{Error, ErrorKind, FilePath, Result, Settings};
use millpond_protocol::file::FileChange;
use rustix::io::Errno;

pub use super::names::Sight;
use super::{File, FileInfo, FileOptions, Inner};
use crate::{access::Access, host::Host, open};

pub struct Overlay(Arc<Access>);

/// What the launchers call a process's rank.
const RANK_VARIABLES: [&str; 5] = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "RANK", "SLURM_PROCID"];

impl Overlay {
    /// It connects at its first use, and never starts a server.
    pub fn attach(store: &Path) -> Result<Self> {
        let rank = RANK_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
        let host = Host::new(open::site(store, &Settings::default(), false)?, rank).without_servers();
        Ok(Self(Arc::new(Access::at(host, None, false, Interrupt::new(None)))))
    }

    /// `Directory` too if the servers have stopped cleanly.
    pub fn look(&self, name: &Path) -> Result<Sight> {
        self.0.look(&FilePath::new(name)?)
    }

    /// Only the overlaid names, with `None` for those that are absent. Read the real folder after this.
    pub fn list(&self, folder: &Path) -> Result<Vec<(OsString, Option<FileInfo>)>> {
        self.0.list_files(&FilePath::new(folder)?)
    }

    /// `None` leaves it to the real file system.
    pub fn open(&self, name: &Path, options: &FileOptions) -> Result<Option<File>> {
        let opened = self.0.open_file(&FilePath::new(name)?, options.opening(), options.read)?;
        Ok(opened.ok().map(|handle| File::new(&self.0, name, options, Inner::Buffered(handle))))
    }

    /// False if it has settled both for the real call.
    pub fn rename(&self, from: &Path, to: &Path, replace: bool) -> Result<bool> {
        Ok(self.0.rename_file(&FilePath::new(from)?, &FilePath::new(to)?, replace)?.is_ok())
    }

    /// False if it has settled the name for the real call.
    pub fn remove(&self, name: &Path) -> Result<bool> {
        Ok(self.0.remove_file(&FilePath::new(name)?)?.is_ok())
    }

    /// Returns when the directory shows the whole versions and the removals at and below this path.
    pub fn settle(&self, path: &Path) -> Result<()> {
        self.0.settle(&FilePath::new(path)?)
    }

    /// After settling both and renaming a folder in the directory, for the files that are open in it.
    pub fn folder_moved(&self, from: &Path, to: &Path) -> Result<()> {
        let change = FileChange::MoveFolder { from: FilePath::new(from)?, to: FilePath::new(to)? };
        self.0.desk()?.try_change(change).map(drop)
    }

    /// Returns when others can see all that this process has written. A failure is left with its files.
    pub fn publish(&self) -> Result<()> {
        self.0.desk()?.publish()
    }

    /// Files that are still open are abandoned.
    pub fn close(&self) -> Result<()> {
        self.0.desk()?.shut(false).and(self.0.close(true))
    }
}

pub fn errno(error: &Error) -> i32 {
    let errno = match error.kind() {
        ErrorKind::NotFound => Errno::NOENT,
        ErrorKind::Exists => Errno::EXIST,
        ErrorKind::Denied => Errno::ACCESS,
        ErrorKind::Invalid => Errno::INVAL,
        ErrorKind::Full => Errno::NOSPC,
        _ => Errno::IO,
    };
    errno.raw_os_error()
}
