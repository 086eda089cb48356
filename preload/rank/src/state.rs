//! The process's one engine, and how a failure of it ends the job.

use std::{
    cell::Cell,
    env,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use millpond_carrier::{Ask, LIFE_VARIABLE, Line, RANK_VARIABLE, SITE_VARIABLE, Site};
use millpond_log::fork_generation;
use millpond_model::{Result, bail, error};
use millpond_replay::Counts;

use crate::{engine::Engine, files::Caller, prelude::Early};

const FAILURE: u8 = 1;

struct State {
    early: Option<Early>,
    engine: Option<Engine>,
}

static STATE: Mutex<State> = Mutex::new(State { early: None, engine: None });
/// 1 more than the fork generation of the process that has called `MPI_Init`.
static OWNER: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static IS_ASIDE: Cell<bool> = const { Cell::new(false) };
    static IS_FIRST_THREAD: Cell<Option<bool>> = const { Cell::new(None) };
}

pub fn life() -> u32 {
    env::var(LIFE_VARIABLE).ok().and_then(|life| life.parse().ok()).unwrap_or(0)
}

pub fn is_rank() -> bool {
    OWNER.load(Relaxed) == fork_generation() + 1
}

pub fn find_site() -> Result<(Site, u32)> {
    let rank = env::var(RANK_VARIABLE).ok().and_then(|rank| rank.parse().ok());
    let (Some(path), Some(rank)) = (env::var_os(SITE_VARIABLE), rank) else {
        bail!(
            Invalid,
            "this process has no supervisor; start it by a launcher under `millpond run --log-messages`"
        );
    };
    let site = Site::open(Path::new(&path))?;
    Ok((site.ok_or_else(|| error!(NotFound, "the folder of its logs is gone"))?, rank))
}

pub fn start() -> (u32, u32) {
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    OWNER.store(fork_generation() + 1, Relaxed);
    let early = state.early.take().unwrap_or_else(Early::new);
    match Engine::start(&early.prelude) {
        Ok(engine) => state.engine.insert(engine).rank_and_size(),
        Err(error) => stop(FAILURE, error.message(), Counts::default()),
    }
}

/// A failure ends the job.
#[inline]
pub fn with_engine<T>(call: impl FnOnce(&mut Engine) -> Result<T>) -> T {
    if !is_rank() {
        stop(FAILURE, "a forked child has called MPI, which cannot be replayed", Counts::default());
    }
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    let engine = state.engine.as_mut().expect("the rank has started");
    match catch_unwind(AssertUnwindSafe(|| call(engine).and_then(|value| engine.end_call().map(|()| value))))
    {
        Ok(Ok(value)) => value,
        Ok(Err(error)) => stop(FAILURE, error.message(), engine.rank.journal.counts()),
        Err(_) => stop(FAILURE, "Millpond's MPI layer has a bug", Counts::default()),
    }
}

/// While it is on, this thread's readings are not the program's.
pub fn set_aside(is_on: bool) {
    IS_ASIDE.set(is_on);
}

pub fn caller() -> Caller {
    let is_first =
        IS_FIRST_THREAD.get().unwrap_or_else(|| rustix::thread::gettid() == rustix::process::getpid());
    IS_FIRST_THREAD.set(Some(is_first));
    match (is_first, IS_ASIDE.get()) {
        _ if OWNER.load(Relaxed) != 0 && !is_rank() => Caller::Child,
        (true, false) => Caller::Program,
        (true, true) => Caller::Store,
        (false, _) => Caller::OtherThread,
    }
}

/// The engine's own readings find it locked, as do those of a signal handler.
pub fn read(kind: u32, value: &mut [u8]) {
    if !matches!(caller(), Caller::Program) {
        return;
    }
    let Ok(mut state) = STATE.try_lock() else { return };
    match &mut state.engine {
        Some(engine) => engine.read(kind, value).unwrap_or_else(|error| fail(&error)),
        None => state.early.get_or_insert_with(Early::new).read(kind, value),
    }
}

pub fn fail(error: &millpond_model::Error) -> ! {
    stop(FAILURE, error.message(), Counts::default())
}

/// From any thread, whatever the engine is doing.
pub fn abort(status: u8, message: &str) -> ! {
    let state = STATE.try_lock().ok();
    let counts = state.as_ref().and_then(|state| Some(state.engine.as_ref()?.rank.journal.counts()));
    stop(status, message, counts.unwrap_or_default())
}

fn stop(status: u8, message: &str, counts: Counts) -> ! {
    set_aside(true);
    flush_stdio();
    let ask = Ask::Stop { status, message: message.into(), counts };
    if find_site().and_then(|(site, rank)| Line::connect(&site, rank)?.ask(&ask)).is_err() {
        eprintln!("millpond: error: {message}");
    }
    // SAFETY: it takes no pointer. Exit handlers could call MPI.
    unsafe { libc::_exit(status.into()) }
}

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

pub fn flush_stdio() {
    // SAFETY: the stream is libc's own.
    unsafe { libc::fflush(stdout) };
}

/// As it would be if it were the launcher's terminal, and not the supervisor's pipe.
pub fn buffer_stdout_by_lines() {
    flush_stdio();
    // SAFETY: glibc allows this on a stream that has been used, once it is flushed.
    unsafe { libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0) };
}
