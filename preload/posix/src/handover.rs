//! Drains a file and gives it to the real file system, for a call that the buffer cannot serve.

use std::{
    ffi::c_int,
    mem::ManuallyDrop,
    os::fd::{FromRawFd, OwnedFd},
    path::Path,
    ptr,
    sync::atomic::Ordering::Relaxed,
};

use millpond::{FileOptions, overlay::Sight};
use rustix::{
    fs::{self, Mode, OFlags, SeekFrom},
    io::{DupFlags, FdFlags, dup3, fcntl_getfd},
};

use crate::{
    agent, config,
    description::{Description, Held},
    hook::{self, Answer, Errno, Result},
    name::{Name, Real},
    place::Place,
    table::{self, Kind},
};

/// For a hook: hands a descriptor over if it is ours. `Some` only if that fails.
#[inline]
pub fn before_use<T: Answer>(fd: c_int) -> Option<T> {
    table::on_file(fd, |description| file(description.inode).map(|()| None))
}

/// For a hook: puts what a path names into the directory. `Some` only if that fails.
#[inline]
pub fn before_lookup<T: Answer>(place: Place) -> Option<T> {
    place.may_be_ours().then(|| hook::serve(|| path(place).map(|()| None)))?
}

pub fn path(place: Place) -> Result<()> {
    place.find_for_kernel()?.map_or(Ok(()), |found| name(&found))
}

pub fn descriptor(fd: c_int) -> Result<()> {
    table::description(fd).map_or(Ok(()), |description| file(description.inode))
}

/// Every description of the file goes, since one left behind would not see the others' writes.
pub fn file(inode: u64) -> Result<()> {
    Description::all(|_, description| description.inode == inode).iter().try_for_each(|one| replace(one))
}

/// Hands over each file that has a descriptor for which `wanted` holds, even if some fail.
pub fn each(wanted: impl Fn(c_int, &Description) -> bool) -> Result<()> {
    let results: Vec<_> =
        Description::all(wanted).iter().map(|description| file(description.inode)).collect();
    results.into_iter().collect()
}

/// Makes the directory right about a name, even if its file is still being written.
pub fn name(name: &Name) -> Result<()> {
    match name.look()? {
        Sight::Directory => Ok(()),
        Sight::Absent => name.settle(),
        Sight::Buffered(info) => {
            file(info.inode)?;
            agent::call(|overlay| {
                let reading = FileOptions::new().read(true);
                if info.writing
                    && let Some(file) = overlay.open(&name.path, &reading)?
                {
                    file.hand_over()?;
                    file.close()?;
                }
                overlay.settle(&name.path)
            })
        }
    }
}

/// The same for all at and below it.
pub fn tree(top: &Name) -> Result<()> {
    if top.real != Real::Folder {
        return name(top);
    }
    top.settle()?;
    let mut folders = vec![top.path.clone()];
    while let Some(folder) = folders.pop() {
        for (file, _) in agent::call(|overlay| overlay.list(&folder))? {
            name(&Name {
                path: folder.join(file),
                real: Real::Missing,
                is_bufferable: true,
                config: top.config,
            })?;
        }
        let entries = top.config.store.join(&folder).read_dir().into_iter().flatten().flatten();
        let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(
            below.map(|entry| folder.join(entry.file_name())).filter(|path| !path.starts_with(".millpond")),
        );
    }
    Ok(())
}

pub fn closes_on_exec(fd: c_int) -> bool {
    fcntl_getfd(table::borrow(fd)).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC))
}

/// Puts a real descriptor in the place of each placeholder. After a failure the buffer still serves them.
fn replace(description: &Description) -> Result<()> {
    description.exclusively(|slot| {
        let Some(Held { file, .. }) = slot.as_ref() else { return Ok(()) };
        let position = description.position(file)?;
        let path = agent::call(|_| file.hand_over())?;
        let real = reopen(&path, description.flags.load(Relaxed))?;
        fs::seek(&real, SeekFrom::Start(position))?;
        let mut table = table::lock();
        let ours = table.served.iter().filter(|(_, other)| ptr::eq(&***other, description));
        let fds: Vec<_> = ours.map(|(&fd, _)| fd).collect();
        for &fd in &fds {
            let flags = if closes_on_exec(fd) { DupFlags::CLOEXEC } else { DupFlags::empty() };
            // SAFETY: the table lists it, so it is open, and it is not dropped here.
            let mut placeholder = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
            dup3(&real, &mut placeholder, flags)?;
            table.put(fd, Kind::Within);
        }
        // Closing any descriptor of a file ends the process's record locks on it, so this comes before they
        // move.
        drop((table, real));
        let held = slot.take().expect("it was there above");
        let moved = fds.first().map_or(Ok(()), |&fd| millpond_log::lock(&held.locks).move_to(fd));
        held.close().and(moved)?;
        // A file that was removed while open has a name there until now, and `fstat` would count that.
        let name = config::get().and_then(|config| path.strip_prefix(&config.store).ok());
        let hidden = name.filter(|name| name.starts_with(".millpond"));
        hidden.map_or(Ok(()), |name| agent::call(|overlay| overlay.settle(name)))
    })
}

/// Opens the drained file as it was opened before. A program may write to a file that it has created as
/// read-only.
fn reopen(path: &Path, flags: c_int) -> Result<OwnedFd> {
    let flags = OFlags::from_bits_retain((flags & !libc::O_DIRECT) as u32) | OFlags::CLOEXEC;
    match fs::open(path, flags, Mode::empty()) {
        Err(Errno::ACCESS) => {
            let mode = Mode::from_raw_mode(fs::stat(path)?.st_mode);
            fs::chmod(path, mode | Mode::RUSR | Mode::WUSR).map_err(|_| Errno::ACCESS)?;
            let opened = fs::open(path, flags, Mode::empty());
            fs::chmod(path, mode).and(opened)
        }
        opened => opened,
    }
}

/// For a hook that has no way to fail: libc's call then fails on the placeholder.
#[inline]
pub fn try_before_use(fd: c_int) {
    if table::is_served(fd) {
        hook::aside(|| descriptor(fd));
    }
}

/// Lets other processes see what this one has written to the files that it keeps.
pub fn publish() -> Result<()> {
    if table::any_served() { agent::call(|overlay| overlay.publish()) } else { Ok(()) }
}
