//! The node-local folder, and who is present in it.

use std::{
    fmt,
    fs::File,
    io,
    ops::Range,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use millpond_model::{ClientId, Error, Result, ServerId, StoreId, bail, error};
use rustix::{
    fs::{self, AtFlags, Mode, OFlags},
    io::Errno,
    process::geteuid,
};

use crate::{crc32c, locks::LockFile, process::ID_END};

pub(crate) const LOCK: &str = "lock";
pub(crate) const LEDGER: &str = "ledger";
pub(crate) const POOL: &str = "pool";
pub(crate) const SOCKET_PREFIX: &str = "socket-";

/// Client `c` locks byte `c` of the lock file, and as a keeper also byte `KEEPERS + c`.
const KEEPERS: u64 = 2 * ID_END;
/// Server `s` locks `s` bytes from here. So any two servers collide, and the lock's length names its holder.
pub(crate) const SEAT: u64 = 4 * ID_END;

/// Each retry means that another process removed the folder within a few system calls.
const CREATE_ATTEMPTS_MAX: u32 = 1000;

/// One store's private folder on this node.
#[derive(Clone, Debug)]
pub struct Folder(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    path: PathBuf,
    dir: OwnedFd,
    lock: LockFile,
    making_spill: Mutex<()>,
}

impl Folder {
    pub fn path_for(memory_dir: &Path, node: &str, path_hash: u64, store: StoreId) -> PathBuf {
        memory_dir.join(format!("{}{store}-{:08x}", name_prefix(path_hash), crc32c(node.as_bytes())))
    }

    /// Opens the folder, making it and its parents if need be.
    pub fn create(path: &Path) -> Result<Self> {
        let failed = |cause: io::Error| {
            Error::io(format_args!("cannot create the buffer {}", path.display()), cause)
                .advise("set memory_dir to a folder that you can write")
        };
        if let Some(parent) = path.parent() {
            std::fs::create_dir_all(parent).map_err(failed)?;
        }
        for _ in 0..CREATE_ATTEMPTS_MAX {
            match fs::mkdir(path, Mode::RWXU) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(cause) => return Err(failed(cause.into())),
            }
            if let Some(folder) = Self::attach(path, true)? {
                return Ok(folder);
            }
        }
        bail!(Unavailable, "cannot create the buffer {}: something keeps removing it", path.display())
    }

    /// `None` if there is none. An empty one, as a kill during creation or removal leaves, is removed.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        match Self::attach(path, false)? {
            None if fs::rmdir(path) == Err(Errno::NOTEMPTY) => Self::attach(path, true),
            folder => Ok(folder),
        }
    }

    fn attach(path: &Path, create_lock: bool) -> Result<Option<Self>> {
        let failed =
            |cause: io::Error| Error::io(format_args!("cannot open the buffer {}", path.display()), cause);
        let not_ours = || {
            error!(Denied, "the buffer {} is not a folder of this user's", path.display())
                .advise("have its owner remove it, or set memory_dir to another folder")
        };
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let dir = match fs::open(path, flags, Mode::empty()) {
            Ok(dir) => dir,
            Err(Errno::NOENT) => return Ok(None),
            Err(Errno::ACCESS | Errno::LOOP | Errno::NOTDIR) if path.symlink_metadata().is_ok() => {
                return Err(not_ours());
            }
            Err(cause) => return Err(failed(cause.into())),
        };
        let stat = fs::fstat(&dir).map_err(|cause| failed(cause.into()))?;
        if stat.st_uid != geteuid().as_raw() {
            return Err(not_ours());
        }
        if stat.st_mode & 0o777 != 0o700 {
            fs::fchmod(&dir, Mode::RWXU).map_err(|cause| failed(cause.into()))?;
        }
        let path = std::path::absolute(path).map_err(failed)?;
        match LockFile::open(&dir, LOCK, create_lock) {
            Ok(lock) => Ok(Some(Self(Arc::new(Inner { path, dir, lock, making_spill: Mutex::new(()) })))),
            Err(Errno::NOENT) => Ok(None),
            Err(cause) => Err(failed(cause.into())),
        }
    }

    /// This user's folders for one path, whatever their store's id, and those set aside too.
    pub fn leftovers(memory_dir: &Path, path_hash: u64) -> Vec<PathBuf> {
        Self::all(memory_dir).into_iter().filter(|path| Self::is_named_for(path, path_hash)).collect()
    }

    /// This user's folders for any path.
    pub fn all(memory_dir: &Path) -> Vec<PathBuf> {
        let mut paths: Vec<_> = (std::fs::read_dir(memory_dir).into_iter().flatten().flatten())
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(user_prefix().as_bytes()))
            .filter(|entry| entry.metadata().is_ok_and(|is| is.is_dir() && is.uid() == geteuid().as_raw()))
            .map(|entry| entry.path())
            .collect();
        paths.sort();
        paths
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Short enough for a socket's address wherever the folder is. Good while `self` lives, in the threads that share
    /// its descriptor table, which under the preload library the main thread does not.
    pub fn socket_path(&self, server: ServerId) -> PathBuf {
        format!("/proc/thread-self/fd/{}/{SOCKET_PREFIX}{server}", self.0.dir.as_raw_fd()).into()
    }

    /// A folder that was removed and made again is not the same.
    pub fn same_as(&self, other: &Self) -> bool {
        self.0.lock.same_as(&other.0.lock)
    }

    /// A removed folder never has a server again. Create it anew, and enter that.
    pub fn is_removed(&self) -> bool {
        self.0.lock.is_unlinked()
    }

    pub fn has_ledger(&self) -> bool {
        // In doubt there is one, so that nobody replaces it.
        fs::statat(&self.0.dir, LEDGER, AtFlags::SYMLINK_NOFOLLOW).err() != Some(Errno::NOENT)
    }

    /// Shows `client` as alive until the result is dropped or this process dies. A keeper is a client
    /// that would take over the log.
    pub fn enter(&self, client: ClientId, keeper: bool) -> Result<Presence> {
        assert!(client.0 < ID_END, "{client:?} is not from random_id");
        if !self.try_lock(byte(client.0))? {
            bail!(Conflict, "client {client} is already present in {}", self.path().display());
        }
        let presence = Presence { folder: self.clone(), client };
        if keeper {
            presence.become_keeper()?;
        }
        Ok(presence)
    }

    /// True in doubt, since a client's space is reused once it is absent.
    pub fn is_present(&self, client: ClientId) -> bool {
        client.0 < ID_END && !matches!(self.0.lock.holder(byte(client.0)), Ok(None))
    }

    pub fn has_keeper(&self) -> bool {
        !matches!(self.0.lock.holder(KEEPERS..KEEPERS + ID_END), Ok(None))
    }

    /// Who holds the seat now.
    pub fn server(&self) -> Option<ServerId> {
        self.0.lock.holder(byte(SEAT)).ok().flatten().map(|bytes| ServerId(bytes.end - bytes.start))
    }

    pub(crate) fn try_lock(&self, bytes: Range<u64>) -> Result<bool> {
        self.0.lock.try_lock(bytes).map_err(|cause| {
            self.error("lock", LOCK, cause).advise("set memory_dir to a local folder, such as /dev/shm")
        })
    }

    pub(crate) fn unlock(&self, bytes: Range<u64>) {
        self.0.lock.unlock(bytes);
    }

    pub(crate) fn spill_lock(&self) -> &Mutex<()> {
        &self.0.making_spill
    }

    pub(crate) fn is_named_for(path: &Path, path_hash: u64) -> bool {
        path.file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(name_prefix(path_hash).as_bytes()))
    }

    pub(crate) fn dir(&self) -> &OwnedFd {
        &self.0.dir
    }

    pub(crate) fn open_file(&self, name: &str, access: OFlags) -> io::Result<File> {
        Ok(fs::openat(
            self.dir(),
            name,
            access | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        )?
        .into())
    }

    /// Makes a file appear with what `fill` put in it, or not at all. Only the seat's holder may call this.
    pub(crate) fn create_file(&self, name: &str, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<File> {
        let draft = format!("{name}.new");
        self.remove_file(&draft)?;
        let create = || -> io::Result<File> {
            let file = self.open_file(&draft, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
            fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
            fill(&file)?;
            fs::renameat(self.dir(), &draft, self.dir(), name)?;
            Ok(file)
        };
        create().map_err(|cause| {
            let _ = self.remove_file(&draft);
            self.error("create", name, cause)
        })
    }

    pub(crate) fn remove_file(&self, name: &str) -> Result<()> {
        match fs::unlinkat(self.dir(), name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(cause) => Err(self.error("remove", name, cause)),
        }
    }

    pub(crate) fn error(&self, verb: impl fmt::Display, name: &str, cause: impl Into<io::Error>) -> Error {
        Error::io(format_args!("cannot {verb} {}", self.path().join(name).display()), cause)
    }
}

fn user_prefix() -> String {
    format!("millpond-{}-", geteuid().as_raw())
}

fn name_prefix(path_hash: u64) -> String {
    format!("{}{path_hash:016x}-", user_prefix())
}

fn byte(at: u64) -> Range<u64> {
    at..at + 1
}

/// A client's proof of life. It holds while the process is stopped, and a forked child has no part in it.
#[derive(Debug)]
pub struct Presence {
    folder: Folder,
    client: ClientId,
}

impl Presence {
    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Does nothing if it already is one.
    pub fn become_keeper(&self) -> Result<()> {
        self.folder.try_lock(byte(KEEPERS + self.client.0)).map(drop)
    }

    /// Stays present, but will no longer take over the log.
    pub fn stop_keeping(&self) {
        self.folder.unlock(byte(KEEPERS + self.client.0));
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.stop_keeping();
        self.folder.unlock(byte(self.client.0));
    }
}
