//! How a rank waits: it spins as MPI does, but gives its core away if that is wanted, and sleeps through a restart.

use std::time::{Duration, Instant};

/// Looks, of which each takes from 10 ns in shared memory to 1 µs on a socket.
const SPINS: u32 = 2000;
const SHARING_SPINS: u32 = 8;
const AWAKE: Duration = Duration::from_millis(5);
/// A sleep adds at most this fraction to a wait.
const SLEEP_SHARE: u32 = 64;
const SLEEP_MAX: Duration = Duration::from_millis(2);

pub struct Pace {
    spins: u32,
    since: Option<Instant>,
}

impl Pace {
    #[inline]
    pub fn new(shares_core: bool) -> Self {
        Self { spins: if shares_core { SHARING_SPINS } else { SPINS }, since: None }
    }

    /// Returns how long it has been waiting, once that is worth knowing.
    #[inline]
    pub fn idle(&mut self) -> Option<Duration> {
        if self.spins > 0 {
            self.spins -= 1;
            std::hint::spin_loop();
            return None;
        }
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited < AWAKE {
            std::thread::yield_now();
        } else {
            std::thread::sleep(SLEEP_MAX.min(waited / SLEEP_SHARE));
        }
        Some(waited)
    }
}
