//! The thread that takes a frozen memtable to the engine, and what it shares with its shelf.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use millpond_log::Pace;
use millpond_model::{Error, Result, bail, cells::Span};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    engine::{Batch, Store},
    layers::Older,
    log::Log,
    memtable::Memtable,
    room::Room,
};

const RETRY_MIN: Duration = Duration::from_millis(10);
const RETRY_MAX: Duration = Duration::from_secs(1);
/// How often a writer that waits looks how far the flush has come.
const PACING: Duration = Duration::from_millis(1);

pub struct State {
    pub log: Log,
    /// Its reader is opened when it is needed, and dropped whenever the engine changes.
    older: Older,
    store: Option<Arc<Store>>,
    /// Why the last try failed.
    failure: Option<Error>,
}

struct Shared {
    room: Room,
    id: u64,
    state: Mutex<State>,
    changed: Condvar,
    /// Spares each write the lock.
    is_failing: AtomicBool,
    is_stopping: AtomicBool,
    keys_done: AtomicU64,
}

/// Runs one flush at a time, each on a thread of its own, so that an idle shelf has none.
pub struct Flusher {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl State {
    pub fn older(&mut self) -> Result<&mut Older> {
        if let (None, Some(store)) = (&self.older.reader, &self.store) {
            self.older.reader = Some(store.reader()?);
        }
        Ok(&mut self.older)
    }

    pub fn snapshot(&self) -> Result<Older> {
        Ok(Older {
            frozen: self.older.frozen.clone(),
            reader: self.store.as_ref().map(Store::reader).transpose()?,
        })
    }
}

impl Flusher {
    pub fn new(room: Room, id: u64, log: Log, store: Option<Arc<Store>>) -> Self {
        let state = Mutex::new(State { log, older: Older::default(), store, failure: None });
        let (changed, is_failing, is_stopping, keys_done) = Default::default();
        let shared = Shared { room, id, state, changed, is_failing, is_stopping, keys_done };
        Self { shared: Arc::new(shared), thread: None }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.state.lock()
    }

    pub fn is_idle(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Fails from a failed try until one succeeds.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.shared.is_failing.load(Relaxed) {
            true => self.state().failure.clone().map_or(Ok(()), Err),
            false => Ok(()),
        }
    }

    /// Waits until that part of the frozen keys has gone to the engine. From 1 on, it waits for the flush to end.
    pub fn wait(&mut self, part: f64) -> Result<()> {
        let mut state = self.shared.state.lock();
        while let Some(frozen) = &state.older.frozen {
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            if part < 1.0 && self.shared.keys_done.load(Relaxed) as f64 >= part * frozen.keys() as f64 {
                return Ok(());
            }
            self.shared.changed.wait_for(&mut state, PACING);
        }
        drop(state);
        if part >= 1.0 {
            self.join();
        }
        Ok(())
    }

    /// Flushes the memtable of all the segments so far, and returns the number of the next. It must be idle.
    pub fn start(&mut self, memtable: &Memtable) -> Result<u64> {
        self.join();
        let mut state = self.shared.state.lock();
        state.log.cut(|head| head.spilled = true)?.free();
        let (shared, frozen, next) = (self.shared.clone(), memtable.clone(), state.log.head().next);
        shared.keys_done.store(0, Relaxed);
        let run = move || shared.flush(frozen, next);
        self.thread = Some(millpond_log::spawn("millpond-shelf", Pace::Background, run)?);
        state.older.frozen = Some(memtable.clone());
        Ok(next)
    }

    fn join(&mut self) {
        if let Some(thread) = self.thread.take() {
            // It catches its own panics.
            let _ = thread.join();
        }
    }
}

impl Drop for Flusher {
    /// A flush is given up, since the log has all of it.
    fn drop(&mut self) {
        let state = self.state();
        self.shared.is_stopping.store(true, Relaxed);
        self.shared.changed.notify_all();
        drop(state);
        self.join();
    }
}

impl Shared {
    fn flush(&self, frozen: Memtable, next: u64) {
        // If the thread ended with a memtable still frozen, the next one would take its place.
        let attempt = || {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.try_flush(&frozen, next)));
            outcome
                .unwrap_or_else(|_| bail!(Unavailable, "the thread for that panicked; report this as a bug"))
        };
        let mut pause = RETRY_MIN;
        while let Err(cause) = attempt() {
            let mut state = self.state.lock();
            state.failure = Some(cause.context("cannot move a table's cells from memory to disk"));
            self.is_failing.store(true, Relaxed);
            self.changed.notify_all();
            if !self.is_stopping.load(Relaxed) {
                self.changed.wait_for(&mut state, pause);
            }
            if self.is_stopping.load(Relaxed) {
                return;
            }
            pause = RETRY_MAX.min(pause * 2);
        }
    }

    fn try_flush(&self, frozen: &Memtable, next: u64) -> Result<()> {
        let (head, store) = {
            let state = self.state.lock();
            (state.log.head(), state.store.clone())
        };
        let store = store.map_or_else(|| Store::create(&self.room, self.id, &head), Ok)?;
        let all = Span::default();
        let mut changes = frozen.changes(&all, false).zip(1..).map(|(change, done)| {
            if done % 64 == 0 {
                self.keys_done.store(done, Relaxed);
            }
            if self.is_stopping.load(Relaxed) {
                bail!(Interrupted, "the table is being closed");
            }
            Ok((change.key(), change.sealed()?))
        });
        store.commit(Batch { cleared: &mut frozen.cleared(), changes: &mut changes }, next)?;

        // A reader of the state before the commit would keep the engine from tidying, and one from before the
        // tidying would keep it from reusing the room.
        let stale = self.state.lock().older.reader.take();
        drop(stale);
        store.tidy();

        let mut state = self.state.lock();
        let stale = state.older.reader.take();
        let offcut = state.log.cut(|head| (head.replay, head.flushed) = (next, next))?;
        (state.store, state.older.frozen, state.failure) = (Some(store), None, None);
        self.is_failing.store(false, Relaxed);
        self.changed.notify_all();
        drop((state, stale));
        offcut.free();
        Ok(())
    }
}
