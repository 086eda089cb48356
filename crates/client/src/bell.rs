//! How callers learn that a client's state has changed.

use std::{
    sync::{
        Condvar, MutexGuard,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

/// A condition variable that costs no system call while nobody sleeps. The state's lock orders the count.
#[derive(Default)]
pub(crate) struct Bell {
    condvar: Condvar,
    sleepers: AtomicU32,
}

impl Bell {
    /// After a change that was made under the lock.
    pub fn ring(&self) {
        if self.sleepers.load(Relaxed) > 0 {
            self.condvar.notify_all();
        }
    }

    pub fn listen<T>(&self, state: MutexGuard<T>, limit: Duration) {
        self.sleepers.fetch_add(1, Relaxed);
        drop(self.condvar.wait_timeout(state, limit));
        self.sleepers.fetch_sub(1, Relaxed);
    }
}
