//! The words that a site's ranks and supervisors share.
#![allow(unsafe_code)]

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Release},
};

use millpond_replay::Progress;

use crate::mapping::{Header, Word};

#[repr(C)]
pub struct SiteBoard {
    /// For [`Progress`].
    pub cuts: Word,
    /// The number under which the next cut is stored.
    pub next_cut: AtomicU64,
    /// How often any site has been started anew. Connections from before may lead nowhere.
    pub moves: AtomicU64,
    /// 0 while the job runs, and then its status plus 1.
    end: AtomicU64,
}

// SAFETY: all its fields are atomic integers.
unsafe impl Header for SiteBoard {}

impl SiteBoard {
    pub fn end(&self, status: u8) {
        let _ = self.end.compare_exchange(0, u64::from(status) + 1, Release, Acquire);
    }

    pub fn status(&self) -> Option<u8> {
        self.end.load(Acquire).checked_sub(1).map(|status| status as u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Starting,
    Initialized,
    Finalized,
    /// Its program has exited with status 0.
    Finished,
    /// The same, but it never called `MPI_Init`.
    Bypassed,
}

/// One rank's. For each rank of the job a mailbox follows.
#[repr(C)]
pub struct Board {
    pub progress: Progress,
    /// The tick of the last call from which the present life returned.
    pub tick: Word,
    /// 1 more than the offset of the frame that was begun last.
    pub last_frame: Word,
    /// The highest tick of an earlier life at this site.
    pub furthest: AtomicU64,
    pub lives: AtomicU64,
    /// When the present life began, and how long all restarted ones took to catch up.
    pub born_nanos: AtomicU64,
    pub replay_nanos: AtomicU64,
    /// What has come through the MPI's own transport.
    pub mpi_bytes: AtomicU64,
    stage: AtomicU64,
}

// SAFETY: all its fields are atomic integers, or made of them.
unsafe impl Header for Board {}

impl Board {
    pub fn stage(&self) -> Stage {
        use Stage::*;
        [Starting, Initialized, Finalized, Finished, Bypassed][self.stage.load(Acquire) as usize]
    }

    pub fn set_stage(&self, stage: Stage) {
        self.stage.store(stage as u64, Release);
    }

    /// On a clock that all processes of a host share.
    pub fn now_nanos() -> u64 {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    }
}
