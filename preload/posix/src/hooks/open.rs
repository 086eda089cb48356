//! `open` and `mkstemp`.

use std::{
    ffi::c_int,
    os::fd::{AsRawFd, IntoRawFd, OwnedFd},
    sync::Arc,
};

use libc::{
    O_ACCMODE, O_APPEND, O_CLOEXEC, O_CREAT, O_DIRECTORY, O_EXCL, O_NOCTTY, O_NOFOLLOW, O_PATH, O_RDONLY,
    O_RDWR, O_TRUNC, O_WRONLY, mode_t,
};
use millpond::{DrainMode, FileOptions};
use rustix::fs::{self, Mode, OFlags};

use crate::{
    agent,
    argument::Text,
    description::{Description, Held},
    direct, handover,
    hook::{self, Errno, Outcome, Result},
    life,
    name::Name,
    place::Place,
    table::{self, Kind},
};

const CREAT_FLAGS: c_int = O_WRONLY | O_CREAT | O_TRUNC;
const TEMPLATE: &[u8] = b"XXXXXX";

hooks! {
    fn open | open64 | __open | __open64 (path: Text, flags: c_int, mode: mode_t) -> c_int as real {
        Some(open_at(libc::AT_FDCWD, path, flags, mode, real))
    }
    fn openat | openat64 (folder: c_int, path: Text, flags: c_int, mode: mode_t) -> c_int as real {
        Some(open_at(folder, path, flags, mode, real))
    }
    // With O_CREAT these end the program.
    fn __open_2 | __open64_2 (path: Text, flags: c_int) -> c_int as real {
        (flags & O_CREAT == 0).then(|| open_at(libc::AT_FDCWD, path, flags, 0, real))
    }
    fn __openat_2 | __openat64_2 (folder: c_int, path: Text, flags: c_int) -> c_int as real {
        (flags & O_CREAT == 0).then(|| open_at(folder, path, flags, 0, real))
    }
    fn creat | creat64 (path: Text, mode: mode_t) -> c_int as real {
        Some(open_at(libc::AT_FDCWD, path, CREAT_FLAGS, mode, real))
    }

    fn mkstemp | mkstemp64 (template: Text) -> c_int {
        temporary(template, 0, 0)
    }
    fn mkostemp | mkostemp64 (template: Text, flags: c_int) -> c_int {
        temporary(template, 0, flags)
    }
    fn mkstemps | mkstemps64 (template: Text, suffix: c_int) -> c_int {
        temporary(template, suffix, 0)
    }
    fn mkostemps | mkostemps64 (template: Text, suffix: c_int, flags: c_int) -> c_int {
        temporary(template, suffix, flags)
    }
}

#[inline]
pub fn open_at(folder: c_int, path: Text, flags: c_int, mode: mode_t, real: impl FnOnce() -> c_int) -> c_int {
    let mut kind = Kind::Outside;
    try_open(folder, path, flags, mode, &mut kind).unwrap_or_else(|| {
        let fd = real();
        if fd >= 0 {
            table::note(fd, kind);
        }
        fd
    })
}

/// `None` if libc is to open it. `kind` is then changed, unless the path is plainly outside the store.
#[inline]
pub fn try_open(folder: c_int, path: Text, flags: c_int, mode: mode_t, kind: &mut Kind) -> Option<c_int> {
    let follows = flags & O_NOFOLLOW == 0 && flags & (O_CREAT | O_EXCL) != O_CREAT | O_EXCL;
    let place = if follows { Place::at(folder, path, 0) } else { Place::link_at(folder, path) };
    if !place.may_be_ours() {
        return None;
    }
    hook::serve(|| {
        *kind = Kind::Unknown;
        // With O_CREAT, a file that is taken for a folder gives ENOTDIR or EISDIR.
        let found = if flags & O_CREAT != 0 { place.find_for_kernel() } else { place.find() };
        let Some(name) = found? else { return Ok(None) };
        *kind = Kind::Within;
        open_name(&name, flags, mode)
    })
}

fn open_name(name: &Name, flags: c_int, mode: mode_t) -> Outcome<c_int> {
    if !name.is_bufferable {
        return Ok(None);
    }
    if flags & O_DIRECTORY != 0 {
        return name.buffered()?.map_or(Ok(None), |_| Err(Errno::NOTDIR));
    }
    let access = flags & O_ACCMODE;
    if flags & O_PATH != 0 || access == O_ACCMODE || !life::is_buffering() {
        return handover::name(name).map(|()| None);
    }
    let changes = access != O_RDONLY || flags & (O_CREAT | O_TRUNC) != 0;
    if changes && direct::is_in_use(name)? {
        return Ok(None);
    }
    // First, so that a process with no descriptor to spare creates nothing.
    let placeholder = placeholder(name, flags)?;
    let options = FileOptions::new()
        .read(access != O_WRONLY)
        .write(access != O_RDONLY || flags & O_TRUNC != 0)
        // Each write says whether it appends, so this only makes the file grow.
        .append(access != O_RDONLY && (flags & O_APPEND != 0 || name.config.all_grow))
        .create(flags & O_CREAT != 0)
        .create_new(flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL)
        .truncate(flags & O_TRUNC != 0)
        .permissions(mode & 0o7777);
    if flags & O_TRUNC != 0 {
        pin_positions();
    }
    let options = with_settings(name, options);
    let opened = agent::call(|overlay| {
        overlay.open(&name.path, &options)?.map(|file| Ok((file.info()?.inode, file))).transpose()
    });
    let Some((inode, file)) = opened? else { return Ok(None) };
    let kept =
        flags & !(O_CREAT | O_EXCL | O_NOCTTY | O_TRUNC | O_CLOEXEC) | OFlags::LARGEFILE.bits() as c_int;
    adopt(placeholder, Description::new(file, inode, kept)).map(Some)
}

pub fn with_settings(name: &Name, options: FileOptions) -> FileOptions {
    let drain = if name.config.lazy { DrainMode::Lazy } else { DrainMode::Eager };
    options.whole(name.config.whole.matches(&name.path)).drain(drain)
}

/// Before a file is truncated by name, which may be one that was last appended to.
pub fn pin_positions() {
    for description in Description::all(|_, description| description.is_at_end()) {
        // A failure shows at its own next call.
        let _ = description.seek(0, libc::SEEK_CUR);
    }
}

/// A descriptor of a symbolic link is good for nothing, not even for opening again through /proc.
fn placeholder(name: &Name, flags: c_int) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::from_bits_retain((flags & O_CLOEXEC) as u32);
    fs::open(c"/proc/self", flags, Mode::empty())
        .or_else(|_| fs::open(&name.config.store, flags, Mode::empty()))
}

fn adopt(placeholder: OwnedFd, description: Description) -> Result<c_int> {
    let (fd, description) = (placeholder.as_raw_fd(), Arc::new(description));
    let others = Description::all(|_, other| other.inode == description.inode);
    if !others.is_empty() {
        others.iter().chain([&description]).for_each(|one| one.share());
    }
    // The number was free, so whatever the table had there was closed past the hooks.
    let stale = table::lock().put_served(fd, description.clone());
    let _ = stale.map(|stale| stale.close());
    if !(3..table::DESCRIPTORS_MAX).contains(&fd)
        && let Err(error) = handover::file(description.inode)
    {
        table::lock().put(fd, Kind::Unknown);
        return description.exclusively(|held| held.take().map_or(Ok(()), Held::abandon)).and(Err(error));
    }
    Ok(placeholder.into_raw_fd())
}

fn temporary(template: Text, suffix: c_int, flags: c_int) -> Option<c_int> {
    const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    if !Place::link(template).may_be_ours() || hook::is_ours() {
        return None;
    }
    let end = template.bytes().len().checked_sub(suffix.try_into().ok()?)?;
    let start = template.bytes()[..end].strip_suffix(TEMPLATE)?.len();
    let before = hook::errno();
    loop {
        let mut random = millpond_log::random_id() as usize;
        for index in start..end {
            // SAFETY: `mkstemp` may write to its template, and the index is within that.
            unsafe { template.overwrite(index, LETTERS[random % LETTERS.len()]) };
            random /= LETTERS.len();
        }
        hook::set_errno(before);
        let fd = open(template, flags & !O_ACCMODE | O_RDWR | O_CREAT | O_EXCL, 0o600);
        if fd >= 0 || hook::errno() != libc::EEXIST {
            return Some(fd);
        }
    }
}
