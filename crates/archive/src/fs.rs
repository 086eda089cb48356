//! What the archive asks of a file system.

use std::{
    ffi::OsString,
    io::{self, ErrorKind, Write},
    path::Path,
    thread::JoinHandle,
};

use millpond_model::{Error, Result};

/// How often an operation starts again because another process changed what it was looking at.
pub(crate) const ATTEMPTS_MAX: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    File,
    Folder,
    /// A symbolic link, for one.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub kind: FileKind,
    pub bytes: u64,
    /// In nanoseconds. It is only ever compared with another file's.
    pub modified: i128,
    pub device: u64,
    pub inode: u64,
}

/// A file system with POSIX's rules. Nothing is durable until it is synced: a file's bytes by syncing
/// the file, and its name by syncing its folder.
pub trait Fs: Clone {
    /// A file that is open for reading. It stays readable when it is renamed or removed.
    type File;

    fn make_dir(&self, path: &Path) -> io::Result<()>;
    /// Creates a file that does not exist yet. A failure may leave part of it.
    fn write_new(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    /// The same for a file of `len` bytes that `fill` gives a part at a time.
    fn write_parts<T>(
        &self,
        path: &Path,
        len: usize,
        fill: impl FnOnce(&mut dyn Write) -> Result<T>,
    ) -> Result<T> {
        let mut bytes = Vec::with_capacity(len);
        let filled = fill(&mut bytes)?;
        self.write_new(path, &bytes).cannot("write", path).map(|()| filled)
    }
    /// Replaces the first bytes of a file that exists.
    fn overwrite(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    fn open(&self, path: &Path) -> io::Result<(Self::File, Stat)>;
    /// Fills all of `out`, or fails.
    fn read_at(&self, file: &Self::File, offset: u64, out: &mut [u8]) -> io::Result<()>;
    /// Syncs a file or a folder.
    fn sync(&self, path: &Path) -> io::Result<()>;
    /// Begins [`Self::sync`] in the background, if it can. A failure there may never show in a later sync.
    fn begin_sync(&self, _path: &Path) -> Option<JoinHandle<io::Result<()>>> {
        None
    }
    /// A hint: the cache need not keep what of this file has been written out. It may learn that a write has failed.
    fn uncache(&self, _path: &Path) -> io::Result<()> {
        Ok(())
    }
    /// A file replaces a file, and a folder replaces only an empty folder.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
    fn list(&self, path: &Path) -> io::Result<Vec<OsString>>;
    /// Does not follow a final symbolic link.
    fn stat(&self, path: &Path) -> io::Result<Stat>;
    /// Fails if this process certainly may not change the folder.
    fn check_writable(&self, path: &Path) -> io::Result<()>;
}

pub(crate) fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Another machine has removed a file that is open here, or else the whole file system is out of reach.
pub(crate) fn is_stale(cause: &io::Error) -> bool {
    cause.kind() == ErrorKind::StaleNetworkFileHandle
}

pub(crate) fn is_taken(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty)
}

pub(crate) trait IoResult<T> {
    /// Turns "no such file" into `None`.
    fn if_present(self) -> io::Result<Option<T>>;
    /// Names the operation and its path in the error.
    fn cannot(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoResult<T> for io::Result<T> {
    fn if_present(self) -> io::Result<Option<T>> {
        match self {
            Err(cause) if is_absent(&cause) => Ok(None),
            other => other.map(Some),
        }
    }

    fn cannot(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::io(format_args!("cannot {verb} {}", path.display()), cause))
    }
}

/// Sequences of operations, with errors that name the path.
pub(crate) trait FsExt: Fs {
    fn find(&self, path: &Path) -> Result<Option<Stat>> {
        self.stat(path).if_present().cannot("examine", path)
    }

    fn exists(&self, path: &Path) -> Result<bool> {
        Ok(self.find(path)?.is_some())
    }

    /// The sorted names in a folder that could be ours. An absent folder has none.
    fn names(&self, path: &Path) -> Result<Vec<String>> {
        let names = self.list(path).if_present().cannot("list", path)?.unwrap_or_default();
        let mut names: Vec<_> = names.into_iter().filter_map(|name| name.into_string().ok()).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// A whole file. What is no file, or has over `bytes_max`, reads as empty, which no format accepts.
    fn read_file(&self, path: &Path, bytes_max: u64) -> Result<Option<Vec<u8>>> {
        let read = || {
            let (file, stat) = self.open(path)?;
            if stat.kind != FileKind::File || stat.bytes > bytes_max {
                return Ok(Vec::new());
            }
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(stat.bytes as usize).map_err(io::Error::from)?;
            bytes.resize(stat.bytes as usize, 0);
            self.read_part((&file, path), 0, &mut bytes).map(|()| bytes)
        };
        read().if_present().cannot("read", path)
    }

    /// [`Fs::read_at`], for which a file that another machine has removed meanwhile is absent.
    fn read_part(&self, (file, path): (&Self::File, &Path), offset: u64, out: &mut [u8]) -> io::Result<()> {
        match self.read_at(file, offset, out) {
            Err(cause) if is_stale(&cause) && self.stat(path).if_present().is_ok() => {
                Err(ErrorKind::NotFound.into())
            }
            read => read,
        }
    }

    fn ensure_dir(&self, path: &Path) -> Result<()> {
        match self.make_dir(path) {
            Err(cause) if is_taken(&cause) => Ok(()),
            made => made.cannot("create", path),
        }
    }

    fn flush(&self, path: &Path) -> Result<()> {
        self.sync(path).cannot("sync", path)
    }

    fn write_synced(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.write_new(path, bytes).cannot("write", path)?;
        self.flush(path)
    }

    /// Renames `from`, unless someone else has taken it away already.
    fn shift(&self, from: &Path, to: &Path) -> Result<()> {
        match self.rename(from, to) {
            Err(_) if self.find(from) == Ok(None) => Ok(()),
            moved => moved.cannot(&format!("move {} to", from.display()), to),
        }
    }

    /// Removes a file or a folder, even while another process adds to it or removes it too.
    fn remove_tree(&self, path: &Path) -> Result<()> {
        match self.find(path)? {
            None => return Ok(()),
            Some(Stat { kind: FileKind::Folder, .. }) => {}
            Some(_) => return self.remove_file(path).if_present().cannot("remove", path).map(drop),
        }
        let mut attempts = 0;
        loop {
            attempts += 1;
            for name in self.list(path).if_present().cannot("list", path)?.unwrap_or_default() {
                self.remove_tree(&path.join(name))?;
            }
            match self.remove_dir(path).if_present() {
                Err(cause) if is_taken(&cause) && attempts < ATTEMPTS_MAX => {}
                removed => return removed.cannot("remove", path).map(drop),
            }
        }
    }
}

impl<F: Fs> FsExt for F {}
