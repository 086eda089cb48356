//! Files in the store. `docs/files-inside.md` tells how they work.

mod desk;
mod handle;
mod names;
mod options;
mod outbox;
pub mod overlay;
mod read;
mod stage;
mod store;
mod transacted;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

pub(crate) use desk::Desk;
use handle::Handle;
use millpond_model::{Error, ErrorKind, FilePath, Result, bail, error};
use millpond_protocol::file::Alteration;
pub use options::{FileInfo, FileOptions};
use options::{nanoseconds, now};
pub(crate) use transacted::TransactedFiles;

use crate::{access::Access, open::canonical};

/// An open file. Others see what it writes once it is closed or synced, and it appears in the directory whole when
/// its last writer has closed it. Dropping it closes it, and turns a failure into a warning.
///
/// After a write has failed it can only be closed, and the file goes back to its earlier version.
pub struct File {
    // Before `access`, whose drop may close the store.
    inner: Inner,
    access: Arc<Access>,
    name: PathBuf,
    options: FileOptions,
    /// `None` after an append.
    position: Option<u64>,
}

enum Inner {
    Buffered(Arc<Handle>),
    /// Only the directory has it, and it is only read.
    Stored(std::fs::File),
    Transacted(Arc<TransactedFiles>, FilePath),
}

/// A program's name for a file, as the catalog has it. With `follow`, a final symbolic link is resolved too.
fn resolve(access: &Access, name: &Path, follow: bool) -> Result<FilePath> {
    let root = access.directory().root();
    if access.host.seen_directory().is_none() {
        bail!(Unavailable, "files need the directory {}, which this node cannot see", root.display());
    }
    // The system's errors for these do not say what is wrong.
    name.iter()
        .filter(|part| !matches!(part.to_str(), Some("/" | "..")))
        .try_for_each(|part| FilePath::new(part.as_ref()).map(drop))?;
    let full = root.join(name);
    let resolved = match full.parent().zip(full.file_name()).filter(|_| !follow) {
        Some((folder, leaf)) => canonical(folder)?.join(leaf),
        None => canonical(&full)?,
    };
    let outside = |_| error!(Invalid, "{name:?} is outside the store {}", root.display());
    FilePath::new(resolved.strip_prefix(root).map_err(outside)?)
}

fn stored_info(file: &std::fs::File) -> Result<FileInfo> {
    let metadata = file.metadata().map_err(|cause| Error::io("in the directory", cause))?;
    Ok(FileInfo::stored(millpond_archive::stamp_of(&metadata)))
}

impl File {
    fn new(access: &Arc<Access>, name: &Path, options: &FileOptions, inner: Inner) -> Self {
        let position = (!options.append || options.read).then_some(0);
        Self { inner, access: access.clone(), name: name.to_owned(), options: *options, position }
    }

    /// As it was given when the file was opened.
    pub fn name(&self) -> &Path {
        &self.name
    }

    /// Names the call and the file in an error.
    fn call<T>(&self, verb: &str, call: impl FnOnce(&Arc<Desk>) -> Result<T>) -> Result<T> {
        self.access
            .desk()
            .and_then(call)
            .map_err(|error| error.context(format_args!("cannot {verb} {:?}", self.name)))
    }

    fn handle(&self) -> Result<&Arc<Handle>> {
        match &self.inner {
            Inner::Buffered(handle) => Ok(handle),
            Inner::Stored(_) => bail!(Invalid, "it is open only to read"),
            Inner::Transacted(..) => bail!(Invalid, "a transaction's file can only be written at offsets"),
        }
    }

    fn check_writes(&self) -> Result<()> {
        self.options.writes().then_some(()).ok_or_else(|| error!(Invalid, "it is not open to write"))
    }

    pub fn info(&self) -> Result<FileInfo> {
        self.call("examine", |desk| match &self.inner {
            Inner::Stored(file) => stored_info(file),
            _ => desk.info(self.handle()?),
        })
    }

    /// Returns how many bytes it has read, which is fewer than `out` holds only at the end. Holes read as zeros.
    pub fn read_at(&self, out: &mut [u8], offset: u64) -> Result<usize> {
        if let Inner::Stored(file) = &self.inner {
            let about = |error: Error| error.context(format_args!("cannot read {:?}", self.name));
            return read::read_stored(file, out, offset).map_err(about);
        }
        self.call("read", |desk| match self.handle()? {
            handle if self.options.read => desk.read(handle, out, offset),
            _ => bail!(Invalid, "it is not open to read"),
        })
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.put(bytes, Some(offset))
    }

    /// Writes at the end, wherever other processes' appends have moved that.
    pub fn append(&self, bytes: &[u8]) -> Result<()> {
        self.put(bytes, None)
    }

    fn put(&self, bytes: &[u8], offset: Option<u64>) -> Result<()> {
        if self.try_write(bytes, offset) {
            return Ok(());
        }
        self.call("write", |desk| match (self.check_writes().map(|()| &self.inner)?, offset) {
            (Inner::Transacted(files, path), Some(_)) if bytes.is_empty() => files.len(path).map(drop),
            (Inner::Transacted(files, path), Some(at)) => files.write(path, bytes, at),
            _ if bytes.is_empty() => self.handle()?.check(),
            _ => desk.write(self.handle()?, bytes, offset),
        })
    }

    /// Truncates it, or extends it with a hole.
    pub fn set_len(&self, len: u64) -> Result<()> {
        self.resize(len, Alteration::Resize(len))
    }

    fn resize(&self, len: u64, alteration: Alteration) -> Result<()> {
        self.call("resize", |desk| {
            self.check_writes().and(outbox::end_of(len, 0))?;
            desk.alter(self.handle()?, alteration, now())
        })
    }

    pub fn set_permissions(&self, permissions: u32) -> Result<()> {
        self.alter(Alteration::Mode(permissions & 0o7777), now())
    }

    pub fn set_modified(&self, time: SystemTime) -> Result<()> {
        self.alter(Alteration::Touch, nanoseconds(time))
    }

    fn alter(&self, alteration: Alteration, time: i64) -> Result<()> {
        self.call("change", |desk| {
            self.access.writer().and_then(|_| desk.alter(self.handle()?, alteration, time))
        })
    }

    /// Returns when what this process has written has its copies, and others can read it. Later reads see what others
    /// have published. It does not wait for the drain, and does not make the file whole.
    pub fn sync(&self) -> Result<()> {
        let Inner::Buffered(handle) = &self.inner else { return Ok(()) };
        self.call("sync", |desk| desk.sync(handle))
    }

    /// Returns when what it has written has its copies. A second call does nothing.
    pub fn close(&self) -> Result<()> {
        match &self.inner {
            Inner::Buffered(handle) if !self.access.is_closed() => {
                self.call("close", |desk| desk.close(handle, true))
            }
            _ => Ok(()),
        }
    }

    /// Closes it as a writer that has failed, so the file goes back to its earlier version unless it is growing.
    /// For a transaction's file, this aborts the transaction.
    pub fn abandon(&self) {
        match (&self.inner, self.access.desk()) {
            (Inner::Buffered(handle), Ok(desk)) => drop(desk.close(handle, false)),
            (Inner::Transacted(files, path), Ok(_)) => files.abort(&format!("the file {path} was abandoned")),
            _ => {}
        }
    }

    /// Writes all, or with no offset appends it, if that takes no message and no descriptor.
    #[doc(hidden)]
    pub fn try_write(&self, bytes: &[u8], offset: Option<u64>) -> bool {
        let Inner::Buffered(handle) = &self.inner else { return false };
        !bytes.is_empty() && self.access.desk().is_ok_and(|desk| desk.try_write(handle, bytes, offset))
    }

    /// Fills all of `out` from what it has read ahead, or nothing.
    #[doc(hidden)]
    pub fn try_read_at(&self, out: &mut [u8], offset: u64) -> bool {
        let Inner::Buffered(handle) = &self.inner else { return false };
        self.options.read && !self.access.is_inherited() && handle.read_ahead(out, offset)
    }

    /// Extends it to `len` bytes, and never shrinks it.
    #[doc(hidden)]
    pub fn allocate(&self, len: u64) -> Result<()> {
        self.resize(len, Alteration::Extend(len))
    }

    /// Drains what it holds now, and returns where the directory has it. Open that, and then close this.
    #[doc(hidden)]
    pub fn hand_over(&self) -> Result<PathBuf> {
        self.call("drain", |desk| desk.hand_over(self.handle()?))
    }

    /// A file to lock in its stead, which is the same for all who have it open.
    #[doc(hidden)]
    pub fn lock_path(&self) -> Result<PathBuf> {
        self.call("lock", |desk| desk.lock_path(self.handle()?))
    }

    fn end(&self) -> Result<u64> {
        match &self.inner {
            Inner::Transacted(files, path) => self.call("seek in", |_| files.len(path)),
            _ => Ok(self.info()?.size),
        }
    }

    fn position(&self) -> io::Result<u64> {
        self.position.map_or_else(|| self.end(), Ok).map_err(io_error)
    }
}

fn io_error(error: Error) -> io::Error {
    let kind = match error.kind() {
        ErrorKind::Full => io::ErrorKind::StorageFull,
        ErrorKind::Invalid => io::ErrorKind::InvalidInput,
        _ => io::ErrorKind::Other,
    };
    io::Error::new(kind, error)
}

impl io::Read for File {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let at = self.position()?;
        let count = self.read_at(out, at).map_err(io_error)?;
        self.position = Some(at + count as u64);
        Ok(count)
    }
}

impl io::Write for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let at = (!self.options.append).then(|| self.position()).transpose()?;
        self.put(bytes, at).map_err(io_error)?;
        self.position = at.map(|at| at + bytes.len() as u64);
        Ok(bytes.len())
    }

    /// It keeps nothing back. [`File::sync`] publishes.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl io::Seek for File {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let at = match to {
            io::SeekFrom::Start(at) => Some(at),
            io::SeekFrom::Current(by) => self.position()?.checked_add_signed(by),
            io::SeekFrom::End(by) => self.end().map_err(io_error)?.checked_add_signed(by),
        };
        let outside = || io_error(error!(Invalid, "cannot seek in {:?} to before its start", self.name));
        Ok(*self.position.insert(at.ok_or_else(outside)?))
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if matches!(self.inner, Inner::Buffered(_)) && !self.access.is_inherited() {
            if std::thread::panicking() {
                self.abandon()
            } else {
                self.close().unwrap_or_else(millpond_log::warn)
            }
        }
    }
}
