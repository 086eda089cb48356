//! A name in the store, and what the directory and the buffer have under it.

use std::path::{Path, PathBuf};

use millpond::{FileInfo, overlay::Sight};
use rustix::fs::FileType;

use crate::{
    agent,
    config::Config,
    hook::{Errno, Outcome, Result},
};

/// What the directory has under a name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Real {
    Missing,
    File { device: u64, inode: u64, is_linked: bool },
    Folder,
    Link,
    Special,
}

impl Real {
    pub fn at(path: &Path) -> Option<Self> {
        match rustix::fs::lstat(path) {
            Ok(status) => Some(match FileType::from_raw_mode(status.st_mode) {
                FileType::RegularFile => {
                    Self::File { device: status.st_dev, inode: status.st_ino, is_linked: status.st_nlink > 1 }
                }
                FileType::Directory => Self::Folder,
                FileType::Symlink => Self::Link,
                _ => Self::Special,
            }),
            Err(error) => (error == Errno::NOENT).then_some(Self::Missing),
        }
    }
}

/// A name in the store, outside `.millpond`, whose folder exists.
pub struct Name {
    /// From the store, with no `.`, `..` or symbolic link on the way.
    pub path: PathBuf,
    pub real: Real,
    /// Whether the buffer may have something to say about it.
    pub is_bufferable: bool,
    pub config: &'static Config,
}

impl Name {
    pub fn new(config: &'static Config, absolute: &Path, real: Real) -> Option<Self> {
        let path = absolute.strip_prefix(&config.store).ok().filter(|path| !path.starts_with(".millpond"))?;
        let is_bufferable = matches!(real, Real::Missing | Real::File { .. }) && config.buffers(path);
        Some(Self { path: path.to_owned(), real, is_bufferable, config })
    }

    pub fn absolute(&self) -> PathBuf {
        self.config.store.join(&self.path)
    }

    pub fn look(&self) -> Result<Sight> {
        if self.is_bufferable {
            agent::call(|overlay| overlay.look(&self.path))
        } else {
            Ok(Sight::Directory)
        }
    }

    /// `None` if the directory is right about it.
    pub fn buffered(&self) -> Outcome<FileInfo> {
        match self.look()? {
            Sight::Directory => Ok(None),
            Sight::Absent => Err(Errno::NOENT),
            Sight::Buffered(info) => Ok(Some(info)),
        }
    }

    /// Waits until the directory has the whole versions and the removals at and below it.
    pub fn settle(&self) -> Result<()> {
        agent::call(|overlay| overlay.settle(&self.path))
    }

    /// Before the kernel makes something else under this name. Fails with `taken` if a buffered file has it.
    pub fn vacate(&self, taken: Errno) -> Result<()> {
        match self.look()? {
            Sight::Directory => Ok(()),
            Sight::Absent => self.settle(),
            Sight::Buffered(_) => Err(taken),
        }
    }
}
