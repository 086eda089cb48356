//! What `stat` and its relatives report.

use std::{
    collections::VecDeque,
    ffi::c_int,
    mem,
    path::Path,
    sync::OnceLock,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use libc::{stat, statx};
use millpond::FileInfo;
use rustix::process::{getegid, geteuid};

use crate::{
    argument::Pointer,
    config,
    hook::{self, Errno, Outcome, Result, checked},
    place::Place,
    table::{self, Kind},
};

/// Programs size their buffers by it.
const BLOCK_BYTES: i32 = 128 << 10;
const SIGHTINGS_MAX: usize = 64;

/// `stat` or `statx`.
pub trait Status: Copy {
    fn of(status: &stat) -> Self;
    /// Has at least the fields that [`amend`](Self::amend) takes, the mode, the links and the time of
    /// modification.
    fn summary(&self) -> stat;
    /// Takes the inode, the size and the time of the last change.
    fn amend(&mut self, from: &stat);
}

impl Status for stat {
    fn of(status: &stat) -> Self {
        *status
    }

    fn summary(&self) -> stat {
        *self
    }

    fn amend(&mut self, from: &stat) {
        (self.st_ino, self.st_size, self.st_ctime, self.st_ctime_nsec) =
            (from.st_ino, from.st_size, from.st_ctime, from.st_ctime_nsec);
    }
}

impl Status for statx {
    fn of(status: &stat) -> Self {
        // SAFETY: all zeros is a `statx`.
        let mut new: Self = unsafe { mem::zeroed() };
        new.amend(status);
        (new.stx_mask, new.stx_blksize, new.stx_blocks) =
            (libc::STATX_BASIC_STATS, status.st_blksize as u32, status.st_blocks as u64);
        (new.stx_nlink, new.stx_mode) = ((status.st_nlink > 0).into(), status.st_mode as u16);
        (new.stx_uid, new.stx_gid) = (status.st_uid, status.st_gid);
        (new.stx_dev_major, new.stx_dev_minor) = (libc::major(status.st_dev), libc::minor(status.st_dev));
        (new.stx_atime, new.stx_mtime) = (new.stx_ctime, new.stx_ctime);
        new
    }

    fn summary(&self) -> stat {
        let mut status = blank();
        (status.st_dev, status.st_ino) =
            (libc::makedev(self.stx_dev_major, self.stx_dev_minor), self.stx_ino);
        (status.st_mode, status.st_size) = (self.stx_mode.into(), self.stx_size as i64);
        status.st_nlink = self.stx_nlink as _;
        (status.st_mtime, status.st_mtime_nsec) = (self.stx_mtime.tv_sec, self.stx_mtime.tv_nsec.into());
        (status.st_ctime, status.st_ctime_nsec) = (self.stx_ctime.tv_sec, self.stx_ctime.tv_nsec.into());
        status
    }

    fn amend(&mut self, from: &stat) {
        (self.stx_ino, self.stx_size) = (from.st_ino, from.st_size as u64);
        (self.stx_ctime.tv_sec, self.stx_ctime.tv_nsec) = (from.st_ctime, from.st_ctime_nsec as u32);
    }
}

fn blank() -> stat {
    // SAFETY: all zeros is a `stat`.
    unsafe { mem::zeroed() }
}

/// The buffer keeps one time for a file, and no owner.
pub fn describe(info: &FileInfo) -> Result<stat> {
    static DEVICE: OnceLock<u64> = OnceLock::new();
    let mut status = blank();
    status.st_dev = match DEVICE.get() {
        Some(&device) => device,
        None => {
            let device = rustix::fs::stat(&config::get().ok_or(Errno::IO)?.store)?.st_dev;
            *DEVICE.get_or_init(|| device)
        }
    };
    (status.st_ino, status.st_nlink) = (info.inode, (!info.unlinked).into());
    (status.st_mode, status.st_size) = (libc::S_IFREG | info.permissions, info.size as i64);
    (status.st_uid, status.st_gid) = (geteuid().as_raw(), getegid().as_raw());
    (status.st_blksize, status.st_blocks) = (BLOCK_BYTES as _, info.size.div_ceil(512) as i64);
    let nanoseconds = match info.modified.duration_since(UNIX_EPOCH) {
        Ok(since) => since.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    let time = (nanoseconds.div_euclid(1_000_000_000) as i64, nanoseconds.rem_euclid(1_000_000_000) as i64);
    (status.st_atime, status.st_atime_nsec) = time;
    (status.st_mtime, status.st_mtime_nsec) = time;
    (status.st_ctime, status.st_ctime_nsec) = time;
    Ok(status)
}

pub fn system_time(seconds: i64, nanoseconds: i64) -> Result<SystemTime> {
    let fraction =
        u32::try_from(nanoseconds).ok().filter(|&count| count < 1_000_000_000).ok_or(Errno::INVAL)?;
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time = if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    time.and_then(|time| time.checked_add(Duration::new(0, fraction))).ok_or(Errno::INVAL)
}

/// The hook of a call that takes a path.
#[inline]
pub fn of_place<S: Status>(place: Place, out: Pointer<S>, real: impl FnOnce() -> c_int) -> Option<c_int> {
    place.on_name(|name| {
        if let Some(info) = name.buffered()? {
            let status = describe(&info)?;
            table::lock().sightings.add(&name.absolute(), status);
            return out.set(S::of(&status)).map(|()| Some(0));
        }
        checked(real())?;
        amend(out, |status| table::lock().sightings.earlier(status, || Some(name.absolute())))
    })
}

/// The hook of a call that takes a descriptor.
#[inline]
pub fn of_descriptor<S: Status>(fd: c_int, out: Pointer<S>, real: impl FnOnce() -> c_int) -> Option<c_int> {
    match table::kind(fd) {
        Kind::Unknown | Kind::Outside => None,
        Kind::Served => table::on_file(fd, |description| {
            let Some(mut info) = description.info()? else { return Ok(None) };
            info.inode = description.inode;
            out.set(S::of(&describe(&info)?)).map(|()| Some(0))
        }),
        Kind::Within => hook::serve(|| {
            checked(real())?;
            amend(out, |status| {
                let mut table = table::lock();
                if status.st_mode & libc::S_IFMT != libc::S_IFDIR {
                    return table.sightings.earlier(status, || table::path_of(fd));
                }
                // tar fails if a folder changes while it has that open, which a drain into it would do.
                Some(**table.within.get_mut(&fd)?.first_status.get_or_insert_with(|| Box::new(*status)))
            })
        }),
    }
}

fn amend<S: Status>(out: Pointer<S>, earlier: impl FnOnce(&stat) -> Option<stat>) -> Outcome<c_int> {
    let mut status = out.get()?;
    if let Some(earlier) = earlier(&status.summary()) {
        status.amend(&earlier);
        out.set(status)?;
    }
    Ok(Some(0))
}

/// The last buffered files that the program has looked at. A drain gives a file a new inode, and cp and tar
/// refuse one whose inode differs between two looks.
pub struct Sightings(VecDeque<(Box<Path>, stat)>);

impl Sightings {
    pub const fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn add(&mut self, path: &Path, status: stat) {
        self.0.retain(|(other, _)| **other != *path);
        self.0.truncate(SIGHTINGS_MAX - 1);
        self.0.push_front((path.into(), status));
    }

    /// What was reported of this very version when it was buffered. The directory may keep coarser times.
    fn earlier(&self, now: &stat, path: impl FnOnce() -> Option<std::path::PathBuf>) -> Option<stat> {
        let version = |status: &stat| (status.st_mode, status.st_nlink, status.st_size, status.st_mtime);
        let is_same = |then: &stat| {
            version(then) == version(now) && [0, then.st_mtime_nsec].contains(&now.st_mtime_nsec)
        };
        let mut alike = self.0.iter().filter(|(_, then)| is_same(then)).peekable();
        alike.peek()?;
        let path = path()?;
        alike.find(|(other, _)| **other == *path).map(|&(_, then)| then)
    }
}
