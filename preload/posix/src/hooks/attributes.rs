//! Modes, owners and times.

use std::{ffi::c_int, time::SystemTime};

use libc::{gid_t, mode_t, timespec, timeval, uid_t, utimbuf};
use millpond::{File, FileOptions};
use rustix::process::{getegid, geteuid};

use crate::{
    agent,
    argument::{Pointer, Text},
    handover,
    hook::{self, Errno, Outcome, Result},
    name::{Name, Real},
    place::Place,
    status::system_time,
    table,
};

/// What a call changes.
#[derive(Clone, Copy)]
pub enum Subject {
    Path(Place),
    Descriptor(c_int),
}

use Subject::{Descriptor, Path};

hooks! {
    fn chmod(path: Text, mode: mode_t) -> c_int {
        Path(Place::of(path)).set_mode(mode)
    }
    fn lchmod(path: Text, mode: mode_t) -> c_int {
        Path(Place::link(path)).set_mode(mode)
    }
    fn fchmod(fd: c_int, mode: mode_t) -> c_int {
        Descriptor(fd).set_mode(mode)
    }
    fn fchmodat(folder: c_int, path: Text, mode: mode_t, flags: c_int) -> c_int {
        Subject::at(folder, path, flags).set_mode(mode)
    }

    fn chown(path: Text, user: uid_t, group: gid_t) -> c_int {
        Path(Place::of(path)).set_owner(user, group)
    }
    fn lchown(path: Text, user: uid_t, group: gid_t) -> c_int {
        Path(Place::link(path)).set_owner(user, group)
    }
    fn fchown(fd: c_int, user: uid_t, group: gid_t) -> c_int {
        Descriptor(fd).set_owner(user, group)
    }
    fn fchownat(folder: c_int, path: Text, user: uid_t, group: gid_t, flags: c_int) -> c_int {
        Subject::at(folder, path, flags).set_owner(user, group)
    }

    fn utime(path: Text, times: Pointer<utimbuf>) -> c_int {
        Path(Place::of(path)).set_time(|| modified(times, |times| system_time(times.modtime, 0).map(Some)))
    }
    fn utimes(path: Text, times: Pointer<[timeval; 2]>) -> c_int {
        Path(Place::of(path)).set_time(|| modified(times, coarse))
    }
    fn lutimes(path: Text, times: Pointer<[timeval; 2]>) -> c_int {
        Path(Place::link(path)).set_time(|| modified(times, coarse))
    }
    fn futimes(fd: c_int, times: Pointer<[timeval; 2]>) -> c_int {
        Descriptor(fd).set_time(|| modified(times, coarse))
    }
    fn futimesat(folder: c_int, path: Text, times: Pointer<[timeval; 2]>) -> c_int {
        let subject = if path.is_null() { Descriptor(folder) } else { Subject::at(folder, path, 0) };
        subject.set_time(|| modified(times, coarse))
    }
    fn futimens(fd: c_int, times: Pointer<[timespec; 2]>) -> c_int {
        Descriptor(fd).set_time(|| modified(times, fine))
    }
    fn utimensat(folder: c_int, path: Text, times: Pointer<[timespec; 2]>, flags: c_int) -> c_int {
        Subject::at(folder, path, flags).set_time(|| modified(times, fine))
    }
}

impl Subject {
    fn at(folder: c_int, path: Text, flags: c_int) -> Self {
        match flags & libc::AT_EMPTY_PATH != 0 && path.first() == 0 {
            true => Descriptor(folder),
            false => Path(Place::at(folder, path, flags)),
        }
    }

    /// Answers a call if its file is buffered or served.
    pub fn answer<T: hook::Answer>(self, answer: Result<T>) -> Option<T> {
        match self {
            Path(place) => place.on_buffered(|_, _| answer.map(Some)),
            Descriptor(fd) => table::on_file(fd, |_| answer.map(Some)),
        }
    }

    pub fn hand_over(self) -> Option<c_int> {
        match self {
            Path(place) => handover::before_lookup(place),
            Descriptor(fd) => handover::before_use(fd),
        }
    }

    /// Changes a buffered or served file. Of a real folder, `settles` says whether what waits to drain into
    /// it goes first.
    fn change(self, settles: bool, work: impl FnOnce(&File) -> millpond::Result<()> + Send) -> Option<c_int> {
        match self {
            Path(place) => place.on_name(|name| match name.real {
                Real::Folder if settles => name.settle().map(|()| None),
                _ => name.buffered()?.map_or(Ok(None), |_| change_by_name(name, work)),
            }),
            Descriptor(fd) if settles && table::is_within(fd) => {
                Path(Place::at(fd, Text::of(c"."), 0)).change(true, work)
            }
            Descriptor(fd) => {
                table::on_file(fd, |description| description.call(|file| work(file).map(|()| 0)))
            }
        }
    }

    /// A drain needs to write to the folder, and to search it.
    pub fn set_mode(self, mode: mode_t) -> Option<c_int> {
        self.change(mode & 0o700 != 0o700, |file| file.set_permissions(mode & 0o7777))
    }

    fn set_owner(self, user: uid_t, group: gid_t) -> Option<c_int> {
        let is_ours = match self {
            Path(place) => place.may_be_ours(),
            Descriptor(fd) => table::is_served(fd),
        };
        let stays = || {
            [uid_t::MAX, geteuid().as_raw()].contains(&user)
                && [gid_t::MAX, getegid().as_raw()].contains(&group)
        };
        if is_ours && stays() { self.answer(Ok(0)) } else { self.hand_over() }
    }

    /// `time` gives `None` to leave it. libc judges bad times, once the file is where it can find it.
    fn set_time(self, time: impl FnOnce() -> Result<Option<SystemTime>>) -> Option<c_int> {
        match time() {
            Ok(Some(time)) => self.change(false, |file| file.set_modified(time)),
            Ok(None) => self.answer(Ok(0)),
            Err(_) => self.hand_over(),
        }
    }
}

fn change_by_name(name: &Name, work: impl FnOnce(&File) -> millpond::Result<()> + Send) -> Outcome<c_int> {
    let changed = agent::call(|overlay| {
        let Some(file) = overlay.open(&name.path, &FileOptions::new().read(true))? else { return Ok(None) };
        work(&file)?;
        file.close().map(|()| Some(0))
    });
    // Its owner may change a file that it may not read.
    if changed == Err(Errno::ACCESS) { handover::name(name).map(|()| None) } else { changed }
}

/// The time of modification among `times`, of which a null pointer means now.
fn modified<T: Copy>(
    times: Pointer<T>,
    pick: impl FnOnce(T) -> Result<Option<SystemTime>>,
) -> Result<Option<SystemTime>> {
    times.get().map_or_else(|_| Ok(Some(SystemTime::now())), pick)
}

fn coarse([_, time]: [timeval; 2]) -> Result<Option<SystemTime>> {
    system_time(time.tv_sec, time.tv_usec.saturating_mul(1000)).map(Some)
}

fn fine([_, time]: [timespec; 2]) -> Result<Option<SystemTime>> {
    match time.tv_nsec {
        libc::UTIME_OMIT => Ok(None),
        libc::UTIME_NOW => Ok(Some(SystemTime::now())),
        nanoseconds => system_time(time.tv_sec, nanoseconds).map(Some),
    }
}
