//! Byte locks that the kernel frees when their process dies, and that a forked child does not inherit.
//!
//! Closing *any* descriptor of a file frees all of a process's POSIX locks on it. So a process opens
//! each lock file once, and a registry shares that descriptor.
//!
//! A process may have several copies of this library, such as Python's and C's, each with its own registry. So a copy
//! that takes locks leaves a *mark* in the file, and none closes its descriptor while another's mark is there.
#![allow(unsafe_code)]

use std::{
    io,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd},
    ptr,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicPtr, Ordering},
    },
};

use rustix::fs::{self, AtFlags, Mode, OFlags, Stat};

use crate::{fork_generation, process::ID_END};

/// A mark is a read lock on one byte from here on, which names the process and the descriptor.
const MARKS: u64 = 3 * ID_END;

type FileId = (u64, u64);

struct Entry {
    id: FileId,
    fd: OwnedFd,
    users: usize,
}

/// This process's open lock files. A forked child starts a registry of its own, since a thread that it
/// did not inherit may hold its parent's.
fn registry() -> MutexGuard<'static, Vec<Entry>> {
    struct Registry {
        generation: u64,
        entries: Mutex<Vec<Entry>>,
    }
    static CURRENT: AtomicPtr<Registry> = AtomicPtr::new(ptr::null_mut());

    let generation = fork_generation();
    loop {
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: the pointer is null or a leaked box.
        if let Some(registry) = unsafe { current.as_ref() }
            && registry.generation == generation
        {
            return registry.entries.lock().unwrap_or_else(PoisonError::into_inner);
        }
        let fresh = Box::leak(Box::new(Registry { generation, entries: Mutex::default() }));
        let _ = CURRENT.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

fn file_id(stat: &Stat) -> FileId {
    (stat.st_dev, stat.st_ino)
}

/// Where this process's marks lie.
fn marks() -> Range<u64> {
    let start = MARKS + (u64::from(std::process::id()) << 32);
    start..start + (1 << 32)
}

fn mark_of(fd: RawFd) -> Range<u64> {
    let at = marks().start + fd as u64;
    at..at + 1
}

/// A share in this process's one descriptor of a lock file.
#[derive(Debug)]
pub(crate) struct LockFile {
    id: FileId,
    fd: RawFd,
    generation: u64,
}

impl LockFile {
    pub fn open(dir: &OwnedFd, name: &str, create: bool) -> rustix::io::Result<Self> {
        let mut entries = registry();
        let mut share = |id| {
            let entry = entries.iter_mut().find(|entry| entry.id == id)?;
            entry.users += 1;
            Some(Self { id, fd: entry.fd.as_raw_fd(), generation: fork_generation() })
        };
        let known = fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        if let Some(shared) = known.and_then(|stat| share(file_id(&stat))) {
            return Ok(shared);
        }
        let mut flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        flags.set(OFlags::CREATE, create);
        let private = Mode::RUSR | Mode::WUSR;
        let fd = fs::openat(dir, name, flags, private)?;
        let id = file_id(&fs::fstat(&fd)?);
        if let Some(shared) = share(id) {
            // Closing the second descriptor would free the locks.
            let _ = fd.into_raw_fd();
            return Ok(shared);
        }
        fs::fchmod(&fd, private)?;
        let file = Self { id, fd: fd.as_raw_fd(), generation: fork_generation() };
        entries.push(Entry { id, fd, users: 1 });
        Ok(file)
    }

    pub fn same_as(&self, other: &Self) -> bool {
        self.id == other.id
    }

    pub fn is_unlinked(&self) -> bool {
        // SAFETY: the registry keeps the descriptor open while this share lives.
        fs::fstat(unsafe { BorrowedFd::borrow_raw(self.fd) }).is_ok_and(|stat| stat.st_nlink == 0)
    }

    /// Locks `bytes`, unless any process, this one included, holds one of them.
    pub fn try_lock(&self, bytes: Range<u64>) -> io::Result<bool> {
        // The kernel lets a process take its own locks again, so its threads take turns to look first.
        let _turn = registry();
        if self.holder(bytes.clone())?.is_some() {
            return Ok(false);
        }
        fcntl(self.fd, libc::F_SETLK, libc::F_RDLCK, mark_of(self.fd))?;
        match fcntl(self.fd, libc::F_SETLK, libc::F_WRLCK, bytes) {
            Ok(_) => Ok(true),
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
            Err(cause) => Err(cause),
        }
    }

    /// Does nothing through a share that came by a fork: the child may hold those bytes for itself.
    pub fn unlock(&self, bytes: Range<u64>) {
        if self.generation == fork_generation() {
            let _ = fcntl(self.fd, libc::F_SETLK, libc::F_UNLCK, bytes);
        }
    }

    /// The whole of some lock that touches `bytes`. Unlike `F_GETLK`, this also sees this process's.
    pub fn holder(&self, bytes: Range<u64>) -> io::Result<Option<Range<u64>>> {
        holder(self.fd, bytes)
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // A child never closes what it inherited, since it may have locked the same file anew.
        if self.generation == fork_generation() {
            registry().retain_mut(|entry| {
                entry.users -= usize::from(entry.id == self.id);
                entry.users > 0 || !entry.release()
            });
        }
    }
}

impl Entry {
    /// Takes its mark away, and says whether it may be closed.
    fn release(&self) -> bool {
        let fd = self.fd.as_raw_fd();
        let _ = fcntl(fd, libc::F_SETLK, libc::F_UNLCK, mark_of(fd));
        !matches!(holder(fd, marks()), Ok(Some(_)))
    }
}

fn holder(fd: RawFd, bytes: Range<u64>) -> io::Result<Option<Range<u64>>> {
    let lock = fcntl(fd, libc::F_OFD_GETLK, libc::F_WRLCK, bytes)?;
    let start = lock.l_start as u64;
    Ok((i32::from(lock.l_type) != libc::F_UNLCK).then_some(start..start + lock.l_len as u64))
}

fn fcntl(fd: RawFd, command: i32, kind: i32, bytes: Range<u64>) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: bytes.start as i64,
        l_len: (bytes.end - bytes.start) as i64,
        l_pid: 0,
    };
    // SAFETY: each command used here takes one `flock`, which outlives the call.
    match unsafe { libc::fcntl(fd, command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    #[test]
    fn closing_spares_the_locks_of_another_copy_of_the_library() {
        let folder = tempfile::tempdir().unwrap();
        let dir = OwnedFd::from(File::open(folder.path()).unwrap());
        let own = LockFile::open(&dir, "lock", true).unwrap();
        let (id, file) =
            (own.id, File::options().read(true).write(true).open(folder.path().join("lock")).unwrap());
        // This share is in no registry.
        let other = std::mem::ManuallyDrop::new(LockFile { fd: file.as_raw_fd(), ..own });
        assert!(own.try_lock(1..2).unwrap() && other.try_lock(5..6).unwrap());
        drop(own);
        assert_eq!(other.holder(5..6).unwrap(), Some(5..6));

        drop(file);
        drop(LockFile::open(&dir, "lock", false).unwrap());
        assert!(registry().iter().all(|entry| entry.id != id));
    }
}
