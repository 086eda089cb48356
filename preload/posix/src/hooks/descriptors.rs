//! Closing, duplicating and controlling descriptors.

use std::{
    ffi::{c_int, c_uint, c_ulong},
    sync::atomic::Ordering::Relaxed,
};

use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};

use super::locks;
use crate::{
    argument::Pointer,
    description::Description,
    handover,
    hook::{self, Errno, Outcome, checked},
    table::{self, Kind, on_file},
};

const SETTABLE_FLAGS: c_int = libc::O_APPEND | libc::O_DIRECT | libc::O_NOATIME | libc::O_NONBLOCK;
const FIEMAP: c_ulong = 0xc020_660b;
/// The group of a terminal's requests.
const TERMINAL: c_ulong = b'T' as c_ulong;

hooks! {
    fn close | __close (fd: c_int) -> c_int {
        if table::is_served(fd) {
            hook::serve(|| close_served(fd))
        } else {
            table::note(fd, Kind::Unknown);
            None
        }
    }
    fn close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int {
        before_closing(first, last, flags);
        None
    }
    fn closefrom(first: c_int) -> () {
        before_closing(first.max(0) as c_uint, c_uint::MAX, 0);
        None
    }

    fn dup(old: c_int) -> c_int as real {
        duplicate(old, None, real)
    }
    fn dup2 | __dup2 (old: c_int, new: c_int) -> c_int as real {
        duplicate(old, Some(new), real)
    }
    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int as real {
        duplicate(old, Some(new), real)
    }

    fn fcntl | fcntl64 | __fcntl (fd: c_int, command: c_int, argument: Pointer<u8>) -> c_int as real {
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, None, real),
            _ if !table::is_served(fd) => None,
            libc::F_GETFD | libc::F_SETFD => None,
            libc::F_GETFL => on_file(fd, |description| Ok(Some(description.flags.load(Relaxed)))),
            libc::F_SETFL => {
                on_file(fd, |description| set_flags(description, SETTABLE_FLAGS, argument.raw() as c_int))
            }
            libc::F_GETLK..=libc::F_SETLKW | libc::F_OFD_GETLK..=libc::F_OFD_SETLKW => {
                // SAFETY: these commands take a `flock`.
                locks::control(fd, command, unsafe { argument.cast() })
            }
            _ => handover::before_use(fd),
        }
    }
    fn ioctl(fd: c_int, request: c_ulong, argument: Pointer<c_int>) -> c_int {
        // The kernel reads 32 bits, and some programs extend the sign.
        match request as u32 as c_ulong {
            libc::FICLONE if table::is_served(argument.raw() as c_int) => {
                hook::serve(|| Err(Errno::OPNOTSUPP))
            }
            request => on_file(fd, |description| control(fd, description, request, argument)),
        }
    }
    fn isatty(fd: c_int) -> c_int {
        on_file::<c_int>(fd, |_| Err(Errno::NOTTY)).map(|_| 0)
    }
}

pub fn close_served(fd: c_int) -> Outcome<c_int> {
    let mut table = table::lock();
    let last = table.put(fd, Kind::Unknown);
    // SAFETY: the program has asked to close it.
    unsafe { rustix::io::close(fd) };
    drop(table);
    last.map_or(Ok(()), |description| description.close()).map(|()| Some(0))
}

pub fn before_closing(first: c_uint, last: c_uint, flags: c_uint) {
    if flags & !libc::CLOSE_RANGE_UNSHARE == 0 && first <= last {
        hook::aside(|| {
            let [first, last] = [first, last].map(|fd| fd.try_into().unwrap_or(c_int::MAX));
            let closed = table::lock().clear(first, last);
            closed.iter().for_each(|description| _ = description.close());
            Ok(())
        });
    }
}

/// `real` makes a duplicate of `old`, as `target` if that is given.
#[inline]
fn duplicate(old: c_int, target: Option<c_int>, real: impl FnOnce() -> c_int) -> Option<c_int> {
    if target == Some(old) {
        return None;
    }
    if table::kind(old).max(target.map_or(Kind::Unknown, table::kind)) < Kind::Within {
        let new = real();
        if new >= 0 {
            table::note(new, table::kind(old));
        }
        return Some(new);
    }
    hook::serve(|| {
        // libc's own streams make system calls past the hooks. They are on 0 to 2, and maybe on any open
        // descriptor.
        let needs_real = |new| !(3..table::DESCRIPTORS_MAX).contains(&new);
        let is_real = |new| !table::is_served(new) && fcntl_getfd(table::borrow(new)).is_ok();
        if target.is_some_and(|new| new >= 0 && needs_real(new) || is_real(new)) {
            handover::descriptor(old)?;
        }
        let mut table = table::lock();
        let new = checked(real())?;
        let displaced = table.duplicate(old, new);
        drop(table);
        // As in the kernel, a failure to close what was there is not this call's.
        let _ = displaced.map(|description| description.close());
        if needs_real(new)
            && let Err(error) = handover::descriptor(old)
        {
            return close_served(new).and(Err(error));
        }
        Ok(Some(new))
    })
}

fn set_flags(description: &Description, mask: c_int, flags: c_int) -> Outcome<c_int> {
    description.with(|_| {
        let _ = description.flags.fetch_update(Relaxed, Relaxed, |old| Some(old & !mask | flags & mask));
        Ok(0)
    })
}

fn control(
    fd: c_int,
    description: &Description,
    request: c_ulong,
    argument: Pointer<c_int>,
) -> Outcome<c_int> {
    match request {
        libc::FIOCLEX => fcntl_setfd(table::borrow(fd), FdFlags::CLOEXEC).map(|()| Some(0)),
        libc::FIONCLEX => fcntl_setfd(table::borrow(fd), FdFlags::empty()).map(|()| Some(0)),
        libc::FIONBIO => set_flags(description, libc::O_NONBLOCK, if argument.get()? == 0 { 0 } else { !0 }),
        libc::FIONREAD => {
            let Some((info, position)) = description.info()?.zip(description.seek(0, libc::SEEK_CUR)?) else {
                return Ok(None);
            };
            argument.set((info.size as i64 - position) as c_int).map(|()| Some(0))
        }
        libc::FICLONE | libc::FICLONERANGE | FIEMAP => Err(Errno::OPNOTSUPP),
        _ if (request >> 8) & 0xff == TERMINAL => Err(Errno::NOTTY),
        _ => handover::file(description.inode).map(|()| None),
    }
}
