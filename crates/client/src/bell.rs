//! How callers learn that a client's state has changed.

use std::{
    sync::{
        Condvar, Mutex, MutexGuard,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use millpond_net::Spin;

/// A condition variable that costs no system call while nobody sleeps. The state's lock orders the counts.
#[derive(Default)]
pub(crate) struct Bell {
    condvar: Condvar,
    sleepers: AtomicU32,
    rings: AtomicU32,
    /// One caller at a time has it.
    spin: Mutex<Spin>,
}

impl Bell {
    /// After a change that was made under the lock.
    pub fn ring(&self) {
        self.rings.fetch_add(1, Relaxed);
        if self.sleepers.load(Relaxed) > 0 {
            self.condvar.notify_all();
        }
    }

    /// Does `work` for a brief time, or until it rings. The caller must look at the state again before it sleeps.
    pub fn watch<T>(&self, state: MutexGuard<T>, mut work: impl FnMut()) {
        let rings = self.rings.load(Relaxed);
        drop(state);
        if let Ok(mut spin) = self.spin.try_lock() {
            spin.for_answer(|| {
                work();
                self.rings.load(Relaxed) != rings
            });
        }
    }

    pub fn listen<T>(&self, state: MutexGuard<T>, limit: Duration) {
        self.sleepers.fetch_add(1, Relaxed);
        drop(self.condvar.wait_timeout(state, limit));
        self.sleepers.fetch_sub(1, Relaxed);
    }
}
