//! The threads that call Millpond's client for the program's.
//!
//! They and the client's own threads share a descriptor table that is not the program's. So the program can
//! neither close nor inherit the client's descriptors, and numbers its own as it would without us.

use std::{
    collections::BTreeSet,
    mem,
    os::fd::{AsRawFd, IntoRawFd},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicPtr, AtomicU32, Ordering::*},
    },
};

use millpond::overlay::{self, Overlay};
use millpond_log::{Pace, lock, spawn, warn};
use rustix::{
    fs::{Mode, OFlags},
    thread::futex,
};

use crate::{
    config,
    hook::{Errno, Result},
};

const WARNINGS_MAX: usize = 16;

static CREW: AtomicPtr<Crew> = AtomicPtr::new(ptr::null_mut());

/// Runs `work` on an agent. The reason for an error that `errno` cannot tell is printed, once.
pub fn call<T: Send>(work: impl FnOnce(&Overlay) -> millpond::Result<T> + Send) -> Result<T> {
    let crew = Crew::get();
    run(|| work(crew.overlay()?))?.map_err(|error| crew.report(&error))
}

/// The same conversion, for work under [`run`].
pub fn reported<T>(result: millpond::Result<T>) -> Result<T> {
    result.map_err(|error| Crew::get().report(&error))
}

/// Runs `work` with the agents' descriptor table.
pub fn run<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    let crew = Crew::get();
    let idle = lock(&crew.idle).pop();
    let agent = idle.map_or_else(|| crew.hire(), Ok)?;
    let result = agent.run(work);
    lock(&crew.idle).push(agent);
    result
}

/// Whether this very process has used the store.
pub fn have_started() -> bool {
    Crew::at(CREW.load(Acquire)).is_some()
}

/// Tells the servers that this process is done, or they would wait for a remote one to come back. A later
/// call attaches afresh.
pub fn leave() -> Result<()> {
    if !have_started() {
        return Ok(());
    }
    let left = call(Overlay::close);
    forget();
    left
}

/// In a forked child, which has none of the threads.
pub fn forget() {
    CREW.store(ptr::null_mut(), Release);
}

/// One process's agents. There are as many as threads have ever called at once. None is ever freed.
#[derive(Default)]
struct Crew {
    /// Tells a child that was made without `fork`'s handlers.
    pid: u32,
    /// Only starts the others, which thereby share its table.
    founder: Mutex<Option<&'static Agent>>,
    idle: Mutex<Vec<&'static Agent>>,
    overlay: OnceLock<Overlay>,
    warned: Mutex<BTreeSet<String>>,
}

impl Crew {
    fn at(pointer: *mut Self) -> Option<&'static Self> {
        // SAFETY: `CREW` is null or a leaked box.
        unsafe { pointer.as_ref() }.filter(|crew| crew.pid == std::process::id())
    }

    fn get() -> &'static Self {
        loop {
            let seen = CREW.load(Acquire);
            if let Some(crew) = Self::at(seen) {
                return crew;
            }
            let new = Box::into_raw(Box::new(Self { pid: std::process::id(), ..Self::default() }));
            let _ = CREW.compare_exchange(seen, new, AcqRel, Acquire);
        }
    }

    fn hire(&self) -> Result<&'static Agent> {
        let mut slot = lock(&self.founder);
        let founder = match *slot {
            Some(founder) => founder,
            None => *slot.insert(Agent::start(leave_table).map_err(|error| self.report(&error))?),
        };
        founder.run(|| Agent::start(|| ()))?.map_err(|error| self.report(&error))
    }

    fn overlay(&self) -> millpond::Result<&Overlay> {
        if let Some(overlay) = self.overlay.get() {
            return Ok(overlay);
        }
        let overlay = Overlay::attach(&config::get().expect("a store's path was found").store)?;
        Ok(self.overlay.get_or_init(|| overlay))
    }

    fn report(&self, error: &millpond::Error) -> Errno {
        let errno = Errno::from_raw_os_error(overlay::errno(error));
        if matches!(errno, Errno::IO | Errno::NOSPC) {
            let mut warned = lock(&self.warned);
            if warned.len() < WARNINGS_MAX && warned.insert(error.to_string()) {
                warn(error);
            }
        }
        errno
    }
}

/// Gives this thread a descriptor table of its own, with only stderr in it.
fn leave_table() {
    // SAFETY: the calls take no pointer, and close only this thread's copies, which nothing here owns.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) != 0 {
            if libc::unshare(libc::CLONE_FILES) != 0 {
                return warn(
                    "the system refuses unshare(CLONE_FILES), so the program must not close descriptors \
                     that it did not open",
                );
            }
            let names = std::fs::read_dir("/proc/thread-self/fd").into_iter().flatten().flatten();
            let open: Vec<i32> = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
            for fd in open.into_iter().filter(|&fd| fd > 2) {
                libc::close(fd);
            }
        }
        libc::close(0);
        libc::close(1);
    }
    // If the program has no stderr, warnings must not go to whatever the client opens third.
    while let Ok(filler) = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())
        && filler.as_raw_fd() <= 2
    {
        let _ = filler.into_raw_fd();
    }
}

type Job<'a> = &'a mut (dyn FnMut() + Send);

#[derive(Default)]
struct Agent {
    job: Mutex<Option<Job<'static>>>,
    posted: Bell,
    done: Bell,
}

impl Agent {
    fn start(prepare: fn()) -> millpond::Result<&'static Self> {
        let agent: &'static Self = Box::leak(Box::default());
        spawn("millpond-posix", Pace::Prompt, move || {
            prepare();
            loop {
                agent.posted.wait();
                if let Some(job) = lock(&agent.job).take() {
                    job();
                }
                agent.done.ring();
            }
        })?;
        Ok(agent)
    }

    /// For one thread at a time.
    fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        let (mut work, mut result) = (Some(work), None);
        let mut job = || result = work.take().and_then(|work| catch_unwind(AssertUnwindSafe(work)).ok());
        // SAFETY: the agent has finished with the job when it rings, and this frame lasts until then.
        *lock(&self.job) = Some(unsafe { mem::transmute::<Job<'_>, Job<'static>>(&mut job) });
        self.posted.ring();
        self.done.wait();
        result.ok_or(Errno::IO)
    }
}

/// Wakes one thread. Unlike a channel it needs no thread-local state, which a thread that is exiting has
/// lost.
#[derive(Default)]
struct Bell(AtomicU32);

impl Bell {
    const QUIET: u32 = 0;
    const RUNG: u32 = 1;
    const AWAITED: u32 = 2;

    fn ring(&self) {
        if self.0.swap(Self::RUNG, Release) == Self::AWAITED {
            let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
        }
    }

    fn wait(&self) {
        while self.0.compare_exchange(Self::QUIET, Self::AWAITED, Acquire, Acquire) != Err(Self::RUNG) {
            let _ = futex::wait(&self.0, futex::Flags::PRIVATE, Self::AWAITED, None);
        }
        self.0.store(Self::QUIET, Relaxed);
    }
}
