//! Cuts through the event logs of one node's ranks, taken while they run.
//!
//! Ranks of a node pass messages as soon as their events are in its shared memory. So what goes to other nodes must
//! hold, with any event, all that it may depend on. The node counts its cuts, and a rank stamps what it publishes with
//! that count. A cut raises the count and takes all with an earlier stamp. An event's causes were published before it
//! was stamped, so they are taken too.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Release, SeqCst},
};

use serde::{Deserialize, Serialize};

/// How far one rank's log goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub bytes: u64,
    pub horizon: u64,
}

#[derive(Default)]
#[repr(C)]
struct SharedMark {
    bytes: AtomicU64,
    horizon: AtomicU64,
}

/// A horizon says that no poll succeeded but those in the log, so it is never newer than the bytes beside it.
impl SharedMark {
    #[inline]
    fn load(&self) -> Mark {
        let horizon = self.horizon.load(Acquire);
        Mark { horizon, bytes: self.bytes.load(Acquire) }
    }

    #[inline]
    fn store(&self, mark: Mark) {
        self.bytes.store(mark.bytes, Release);
        self.horizon.store(mark.horizon, Release);
    }
}

/// One rank's, in shared memory. All zeros is an empty log.
#[derive(Default)]
#[repr(C)]
pub struct Progress {
    stamp: AtomicU64,
    before_stamp: SharedMark,
    latest: SharedMark,
    stable: SharedMark,
}

impl Progress {
    /// By the rank alone.
    #[inline]
    pub fn publish(&self, cuts: &AtomicU64, mark: Mark) {
        let stamp = cuts.load(SeqCst);
        if stamp != self.stamp.load(Acquire) {
            self.before_stamp.store(self.latest.load());
            self.stamp.store(stamp, Release);
        }
        self.latest.store(mark);
    }

    pub fn latest(&self) -> Mark {
        self.latest.load()
    }

    /// Begins a cut, for [`Self::at`]. A node takes one at a time.
    pub fn cut(cuts: &AtomicU64) -> u64 {
        cuts.fetch_add(1, SeqCst)
    }

    pub fn at(&self, cut: u64) -> Mark {
        let latest = self.latest.load();
        if self.stamp.load(Acquire) > cut { self.before_stamp.load() } else { latest }
    }

    /// How much is on other nodes.
    pub fn stable(&self) -> Mark {
        self.stable.load()
    }

    pub fn set_stable(&self, mark: Mark) {
        self.stable.store(mark);
    }

    /// Nothing may leave a node unless this holds for all its ranks, or a cut has been stored since it was made.
    #[inline]
    pub fn is_stable(&self) -> bool {
        self.latest.load() == self.stable.load()
    }
}
