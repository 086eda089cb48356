//! A short wait without sleeping, since waking a thread costs more than a small call does.

use std::time::{Duration, Instant};

const SPIN_TIME_MAX: Duration = Duration::from_micros(60);
const RESTS_MAX: u32 = 256;

/// It spins ever more seldom while that is in vain: the other side is slow, or needs this very core.
#[derive(Default)]
pub struct Spin {
    /// How many waits it sleeps through after its next failure, and how many are left of those after its last.
    rests: u32,
    resting: u32,
}

impl Spin {
    /// False if the caller should sleep.
    pub fn until(&mut self, mut is_ready: impl FnMut() -> bool) -> bool {
        if self.resting > 0 {
            self.resting -= 1;
            return false;
        }
        let began = Instant::now();
        while !is_ready() {
            if began.elapsed() > SPIN_TIME_MAX {
                (self.resting, self.rests) = (self.rests, (self.rests * 4 + 1).min(RESTS_MAX));
                return false;
            }
            std::hint::spin_loop();
        }
        self.rests /= 2;
        true
    }
}
