//! Advisory locks on a served file.
//!
//! The kernel keeps them, on a real file that stands for this one for all who have it open through the
//! buffer. They are also taken on the file's version in the directory, if it has one, since a process that
//! only reads that, or to which it was handed over, locks it there. Both descriptors are in the agents'
//! table.

use std::{
    ffi::c_int,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    time::Duration,
};

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_RDLCK, F_SETLK, F_SETLKW, F_UNLCK, F_WRLCK};
use millpond::File;
use rangemap::RangeMap;
use rustix::{
    fs::{self, Mode, OFlags},
    time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec},
};

use crate::{
    agent, config,
    description::{Description, Held},
    hook::{self, Errno, Outcome, Result, checked},
};

const PAUSE_MIN: Duration = Duration::from_micros(100);
const PAUSE_MAX: Duration = Duration::from_millis(10);

/// A range that ends here has no end.
pub const ENDLESS: u64 = 1 << 63;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Flock,
    /// A process's record locks.
    Process,
    /// An open file description's record locks.
    Description,
}

#[derive(Clone)]
pub struct Request {
    pub family: Family,
    /// `F_RDLCK`, `F_WRLCK` or `F_UNLCK`.
    pub kind: c_int,
    pub range: Range<u64>,
}

impl Request {
    fn record(&self) -> libc::flock {
        let (start, end) = (self.range.start, self.range.end);
        let l_len = if end == ENDLESS { 0 } else { (end - start) as i64 };
        libc::flock {
            l_type: self.kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: start as i64,
            l_len,
            l_pid: 0,
        }
    }

    fn apply(&self, fd: RawFd, wait: bool) -> Result<()> {
        let command = match (self.family, wait) {
            (Family::Flock, _) => {
                let operation = match self.kind {
                    F_RDLCK => libc::LOCK_SH,
                    F_WRLCK => libc::LOCK_EX,
                    _ => libc::LOCK_UN,
                };
                // SAFETY: the call takes no pointer.
                return checked(unsafe { libc::flock(fd, operation | if wait { 0 } else { libc::LOCK_NB }) })
                    .map(drop);
            }
            (Family::Process, false) => F_SETLK,
            (Family::Process, true) => F_SETLKW,
            (Family::Description, false) => F_OFD_SETLK,
            (Family::Description, true) => F_OFD_SETLKW,
        };
        // SAFETY: these commands read one `flock`.
        checked(unsafe { libc::fcntl(fd, command, &self.record()) }).map(drop)
    }

    /// A record lock that stands in its way.
    fn obstacle(&self, fd: RawFd) -> Result<Option<libc::flock>> {
        let command = if self.family == Family::Process { libc::F_GETLK } else { F_OFD_GETLK };
        let mut record = self.record();
        // SAFETY: these commands read and write one `flock`.
        checked(unsafe { libc::fcntl(fd, command, &mut record) })?;
        // The program's own record locks have another owner than the agents', and yet are no obstacle.
        let is_own = self.family == Family::Process && record.l_pid as u32 == std::process::id();
        Ok((c_int::from(record.l_type) != F_UNLCK && !is_own).then_some(record))
    }
}

#[derive(Default)]
pub struct Locks {
    stand_in: Option<OwnedFd>,
    drained: Option<OwnedFd>,
    /// The kinds of what is held, by `Family`.
    held: [RangeMap<u64, c_int>; 3],
}

impl Locks {
    /// On an agent. Gives the stand-in.
    fn open(&mut self, file: &File) -> Result<RawFd> {
        let open = |path: &_, access| fs::open(path, access | OFlags::CLOEXEC, Mode::empty());
        if self.held.iter().all(RangeMap::is_empty) {
            // A drain may have replaced it since the last lock.
            let path = config::get().ok_or(Errno::NOLCK)?.store.join(file.name());
            self.drained = open(&path, OFlags::RDWR).or_else(|_| open(&path, OFlags::RDONLY)).ok();
        }
        if self.stand_in.is_none() {
            self.stand_in = Some(open(&agent::reported(file.lock_path())?, OFlags::RDWR)?);
        }
        self.stand_in.as_ref().map(AsRawFd::as_raw_fd).ok_or(Errno::NOLCK)
    }

    /// On an agent. Takes or releases both locks, or neither.
    fn attempt(&mut self, file: &File, request: &Request) -> Result<()> {
        let stand_in = self.open(file)?;
        let held = &mut self.held[request.family as usize];
        // What was written under a lock is published before it is released or weakened.
        let published = if held.overlaps(&request.range) { agent::reported(file.sync()) } else { Ok(()) };
        request.apply(stand_in, false)?;
        if let Some(drained) = self.drained.as_ref().map(AsRawFd::as_raw_fd)
            && request.apply(drained, false) == Err(Errno::AGAIN)
            && (request.family != Family::Process || !matches!(request.obstacle(drained), Ok(None)))
        {
            let kept = held.overlapping(&request.range).map(|(range, &kind)| (range.clone(), kind));
            for (range, kind) in kept.chain(held.gaps(&request.range).map(|range| (range, F_UNLCK))) {
                Request { family: request.family, kind, range }.apply(stand_in, false)?;
            }
            return Err(Errno::AGAIN);
        }
        if request.kind == F_UNLCK {
            held.remove(request.range.clone());
            return published;
        }
        held.insert(request.range.clone(), request.kind);
        agent::reported(file.sync())
    }

    /// Takes what is held on a real descriptor of the program's. The stand-in stays locked meanwhile.
    pub fn move_to(&mut self, fd: c_int) -> Result<()> {
        if let Some(drained) = self.drained.take() {
            agent::run(|| drop(drained))?;
        }
        for family in [Family::Flock, Family::Process, Family::Description] {
            for (range, &kind) in self.held[family as usize].iter() {
                rustix::io::retry_on_intr(|| Request { family, kind, range: range.clone() }.apply(fd, true))?;
            }
        }
        Ok(())
    }
}

/// Makes a request. `None` if the file was handed over first.
pub fn set(description: &Description, request: &Request) -> Outcome<c_int> {
    description.with(|Held { file, locks }| {
        agent::run(|| millpond_log::lock(locks).attempt(file, request))?.map(|()| 0)
    })
}

/// What `F_GETLK` reports: a lock that stands in the way of this one.
pub fn obstacle(description: &Description, request: &Request) -> Outcome<Option<libc::flock>> {
    description.with(|Held { file, locks }| {
        agent::run(|| {
            let mut locks = millpond_log::lock(locks);
            let found = request.obstacle(locks.open(file)?)?;
            match &locks.drained {
                Some(drained) if found.is_none() => request.obstacle(drained.as_raw_fd()),
                _ => Ok(found),
            }
        })?
    })
}

/// Repeats a hook's attempt until its lock is free. An agent that waited in the kernel could not be
/// interrupted.
pub fn waiting(wait: bool, attempt: impl Fn() -> Option<c_int>) -> Option<c_int> {
    let (before, mut pause) = (hook::errno(), PAUSE_MIN);
    loop {
        let answer = attempt();
        if !wait || answer != Some(-1) || hook::errno() != libc::EAGAIN {
            return answer;
        }
        hook::set_errno(before);
        if let Err(error) = sleep(pause) {
            return Some(hook::fail(error));
        }
        pause = PAUSE_MAX.min(pause * 2);
    }
}

/// Unlike `nanosleep`, and like a wait for a lock, reading a timer goes on after a handler that has
/// SA_RESTART.
fn sleep(pause: Duration) -> Result<()> {
    let timer =
        time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).map_err(|_| Errno::NOLCK)?;
    let it_value = Timespec { tv_sec: 0, tv_nsec: pause.subsec_nanos().into() };
    time::timerfd_settime(
        &timer,
        TimerfdTimerFlags::empty(),
        &Itimerspec { it_interval: Timespec::default(), it_value },
    )?;
    rustix::io::read(&timer, &mut [0; 8]).map(drop)
}
