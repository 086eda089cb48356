//! What a guest in someone else's process must take care over: forks, signals, threads and stderr.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    fmt::Display,
    hash::{BuildHasher, RandomState},
    mem::MaybeUninit,
    ptr,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::SystemTime,
};

use millpond_model::{Error, Result, Settings};
use rustix::{
    io::retry_on_intr,
    rand::{GetRandomFlags, getrandom},
};

/// Ids are below this, so that each can name a byte of the lock file.
pub(crate) const ID_END: u64 = 1 << 60;

const STACK_BYTES: usize = 1 << 20;
/// A thread that asks for shorter time slices than the running one preempts it on waking. Its share stays the same.
/// Linux before 6.12 ignores this.
const PROMPT_SLICE_NANOSECONDS: u64 = 100_000;

/// Ignores poisoning, so that one thread's panic does not spread to the program's others.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number in `1..2^60`. No state is kept, so a forked child does not repeat its parent.
pub fn random_id() -> u64 {
    let mut bytes = [0; 8];
    let random = match retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty())) {
        Ok(8) => u64::from_le_bytes(bytes),
        // An old kernel or a sandbox may lack the call.
        _ => RandomState::new().hash_one((std::process::id(), SystemTime::now())),
    };
    (random % ID_END).max(1)
}

/// Prints a warning with one write, so that ranks do not interleave, and with no lock that a fork could
/// have left held.
pub fn warn(message: impl Display) {
    let line = format!("millpond: warning: {message}\n");
    let _ = retry_on_intr(|| rustix::io::write(std::io::stderr(), line.as_bytes()));
}

/// A number that differs between a process and any child that it forks after this call.
#[inline]
pub fn fork_generation() -> u64 {
    static GENERATION: AtomicU64 = AtomicU64::new(0);
    static WATCHING: AtomicBool = AtomicBool::new(false);

    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Ordering::Relaxed);
    }

    // Threads that race here each add a handler, which is harmless. A `Once` could hang a child.
    if !WATCHING.load(Ordering::Acquire) {
        // SAFETY: the handler only touches an atomic, which is allowed after a fork.
        let failed = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        WATCHING.fetch_or(failed == 0, Ordering::Release);
    }
    GENERATION.load(Ordering::Relaxed)
}

/// How a thread competes with the application.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Prompt,
    /// As one of the application's threads. Only two of one pace hand a core to each other when they yield.
    Plain,
    /// It gets its fair share, but waking it never preempts a rank.
    Background,
}

thread_local!(static IS_OWN: Cell<bool> = const { Cell::new(false) });

/// Whether [`spawn`] started this thread.
#[inline]
pub fn is_own_thread() -> bool {
    IS_OWN.get()
}

/// Starts a thread that never receives a signal meant for the application.
pub fn spawn(name: &str, pace: Pace, f: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    share_arenas();
    let builder = thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES);
    // A thread inherits its mask, so blocking here leaves no moment at which it is open.
    let _blocked = BlockedSignals::new();
    let run = move || {
        IS_OWN.set(true);
        set_pace(pace);
        f();
    };
    builder.spawn(run).map_err(|cause| {
        Error::io(format_args!("cannot start the thread {name}"), cause)
            .advise("check `ulimit -u` and `ulimit -v`")
    })
}

/// glibc reserves 64 MiB of address space for each thread that allocates, which under a tight `ulimit -v` would
/// leave the program none.
fn share_arenas() {
    #[cfg(target_env = "gnu")]
    if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some_and(|limit| limit <= 4 << 30)
    {
        // SAFETY: it only sets one of the allocator's parameters, under the allocator's lock.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
    }
}

/// For a thread from [`spawn`]. A refusal only costs speed.
pub fn set_pace(pace: Pace) {
    let (policy, sched_runtime) = match pace {
        Pace::Prompt => (libc::SCHED_OTHER, PROMPT_SLICE_NANOSECONDS),
        Pace::Plain => (libc::SCHED_OTHER, 0),
        Pace::Background => (libc::SCHED_BATCH, 0),
    };
    let Ok(sched_nice) = rustix::process::getpriority_process(None) else { return };
    let (size, sched_policy) = (size_of::<libc::sched_attr>() as u32, policy as u32);
    // SAFETY: all zeros is a `sched_param` and a `sched_attr`, and each outlives its call.
    unsafe {
        let wanted = libc::sched_attr { size, sched_policy, sched_nice, sched_runtime, ..std::mem::zeroed() };
        if libc::syscall(libc::SYS_sched_setattr, 0, &raw const wanted, 0) != 0 {
            libc::pthread_setschedparam(libc::pthread_self(), policy, &std::mem::zeroed());
        }
    }
}

/// Blocks, in this thread and while it lives, all signals but those that report a fault.
struct BlockedSignals {
    before: libc::sigset_t,
}

impl BlockedSignals {
    fn new() -> Self {
        use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
        let (mut blocked, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are valid, and all zeros is a `sigset_t`.
        unsafe {
            libc::sigfillset(blocked.as_mut_ptr());
            for fault in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP] {
                libc::sigdelset(blocked.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
            Self { before: before.assume_init() }
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the set is the one that `pthread_sigmask` gave.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, ptr::null_mut()) };
    }
}

/// The `node` setting, else Slurm's name for this node, else the host's.
pub fn node_name(settings: &Settings) -> String {
    let slurm = || std::env::var("SLURMD_NODENAME").ok().filter(|name| !name.is_empty());
    settings.node.clone().or_else(slurm).unwrap_or_else(host_name)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_blocked(signal: i32) -> bool {
        let mut set = MaybeUninit::zeroed();
        // SAFETY: the set is valid, and a null new set changes nothing.
        unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), set.as_mut_ptr());
            libc::sigismember(set.as_ptr(), signal) == 1
        }
    }

    #[test]
    fn only_the_new_thread_blocks_signals() {
        let check = || {
            assert!(is_blocked(libc::SIGINT) && is_blocked(libc::SIGXFSZ) && !is_blocked(libc::SIGSEGV));
            // SAFETY: the call takes no pointer.
            assert_eq!(unsafe { libc::sched_getscheduler(0) }, libc::SCHED_BATCH);
        };
        spawn("test", Pace::Background, check).unwrap().join().unwrap();
        assert!(!is_blocked(libc::SIGINT));
    }
}
