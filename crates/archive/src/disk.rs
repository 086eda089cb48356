//! The real file system.

use std::{
    ffi::OsString,
    fs::{self, File, Metadata, OpenOptions},
    io::{self, ErrorKind, Write},
    os::{
        fd::{AsRawFd, IntoRawFd},
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    path::Path,
    thread::{self, JoinHandle},
};

use millpond_model::Result;
use rustix::{
    fs::{Access, Advice, AtFlags, CWD, FallocateFlags, StatxFlags, statx},
    io::Errno,
};

use crate::{
    FileKind, Fs, Stat,
    fs::{IoResult, is_stale},
};

const PREALLOCATE_BYTES_MIN: usize = 1 << 20;
/// A drain leaves what it wrote last in the page cache, up to this much, since that may still be on its way out.
/// Reusing the other pages takes a third of the processor time that new ones do, and evicts none of the program's.
pub(crate) const CACHED_BYTES_MAX: usize = 48 << 20;

/// The operating system's files. Their modes follow the umask.
#[derive(Clone, Copy, Debug, Default)]
pub struct Disk;

impl Fs for Disk {
    type File = File;

    fn make_dir(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn write_new(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let mut file = create(path, bytes.len())?;
        file.write_all(bytes)?;
        start_writeback(&file);
        close(file)
    }

    fn write_parts<T>(
        &self,
        path: &Path,
        len: usize,
        fill: impl FnOnce(&mut dyn Write) -> Result<T>,
    ) -> Result<T> {
        let mut file = create(path, len).cannot("write", path)?;
        let filled = fill(&mut file)?;
        start_writeback(&file);
        close(file).cannot("write", path).map(|()| filled)
    }

    fn overwrite(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let mut file = OpenOptions::new().write(true).open(path)?;
        file.write_all(bytes)?;
        close(file)
    }

    fn open(&self, path: &Path) -> io::Result<(File, Stat)> {
        // Opening a named pipe would otherwise wait for a writer.
        let file = afresh(path, || OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path))?;
        let stat = stat_of(&file.metadata()?);
        Ok((file, stat))
    }

    fn read_at(&self, file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
        file.read_exact_at(out, offset)
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        let file = afresh(path, || File::open(path))?;
        match file.sync_all() {
            // Some network file systems change folders synchronously, and refuse to sync them.
            Err(cause)
                if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported)
                    && file.metadata()?.is_dir() =>
            {
                Ok(())
            }
            synced => synced,
        }
    }

    fn begin_sync(&self, path: &Path) -> Option<JoinHandle<io::Result<()>>> {
        // It inherits the caller's signal mask and pace.
        let (thread, path) =
            (thread::Builder::new().name("millpond-sync".into()).stack_size(64 << 10), path.to_owned());
        thread.spawn(move || Self.sync(&path)).ok()
    }

    fn uncache(&self, path: &Path) -> io::Result<()> {
        let Ok(file) = File::open(path) else { return Ok(()) };
        let _ = rustix::fs::fadvise(&file, 0, None, Advice::DontNeed);
        close(file)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::hard_link(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        afresh(path, || fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect())
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        afresh(path, || fs::symlink_metadata(path)).map(|metadata| stat_of(&metadata))
    }

    fn check_writable(&self, path: &Path) -> io::Result<()> {
        match rustix::fs::accessat(CWD, path, Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS) {
            Err(cause @ (Errno::ACCESS | Errno::ROFS)) => Err(cause.into()),
            // Older container runtimes answer this call with EPERM, whatever the path.
            _ => Ok(()),
        }
    }
}

/// NFS remembers for up to a minute that a name was missing, unless it learns that the folder has changed. So a name
/// counts as missing only after the server has been asked about the nearest folder above it.
fn afresh<T>(path: &Path, look: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match look() {
        Err(cause) if cause.kind() == ErrorKind::NotFound || is_stale(&cause) => {
            let ask = |folder| statx(CWD, folder, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS);
            let _ = path.ancestors().skip(1).map(ask).find(|asked| !matches!(asked, Err(Errno::NOENT)));
            look()
        }
        looked => looked,
    }
}

fn create(path: &Path, len: usize) -> io::Result<File> {
    let file = File::create_new(path)?;
    if len >= PREALLOCATE_BYTES_MIN {
        // One allocation costs less than one for each page. The write reports any lack of room.
        let _ = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64);
    }
    Ok(file)
}

fn stat_of(metadata: &Metadata) -> Stat {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Folder,
        _ => FileKind::Other,
    };
    let modified = i128::from(metadata.mtime()) * 1_000_000_000 + i128::from(metadata.mtime_nsec());
    Stat { kind, bytes: metadata.len(), modified, device: metadata.dev(), inode: metadata.ino() }
}

/// Lets the device work while the next file is gathered. It is a hint: the sync reports any failure.
#[allow(unsafe_code)]
pub(crate) fn start_writeback(file: &File) {
    // SAFETY: the descriptor is open, and the call touches none of our memory.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// NFS and Lustre report a failed write at the next close, and then perhaps never again. Dropping a `File` would
/// ignore that.
#[allow(unsafe_code)]
pub(crate) fn close(file: File) -> io::Result<()> {
    // SAFETY: `into_raw_fd` gives up the descriptor, so it is closed exactly once.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 {
        return Ok(());
    }
    match io::Error::last_os_error() {
        cause if cause.kind() == ErrorKind::Interrupted => Ok(()),
        cause => Err(cause),
    }
}
