//! A short wait without sleeping, since waking a thread costs more than a small call does.

use std::time::{Duration, Instant};

const RESTS_MAX: u32 = 256;
/// A yield that lasts so long has gone to a thread that computes, which only a sleeper gets ahead of.
const LONG_YIELD: Duration = Duration::from_millis(1);
/// It then sleeps through one wait for each such time that the yield has taken.
const REST_PERIOD: Duration = Duration::from_micros(2);

/// It spins ever more seldom while that is in vain: the other side is slow, or needs this very core.
#[derive(Default)]
pub struct Spin {
    /// How many waits it sleeps through after its next failure, and how many are left of those after its last.
    rests: u32,
    resting: u32,
}

impl Spin {
    /// For an answer. The core of a caller that waits has nothing else to do.
    pub const CALLER_TIME_MAX: Duration = Duration::from_micros(300);
    /// For the next call, which may never come.
    pub const SERVER_TIME_MAX: Duration = Duration::from_micros(60);

    /// Whether the next wait will not spin at all.
    pub fn is_resting(&self) -> bool {
        self.resting > 0
    }

    /// False if the caller should sleep. If the other side `shares_core`, that is given up between looks.
    pub fn until(
        &mut self,
        time_max: Duration,
        shares_core: bool,
        mut is_ready: impl FnMut() -> bool,
    ) -> bool {
        if self.is_resting() {
            self.resting -= 1;
            return false;
        }
        let (began, mut took) = (Instant::now(), Duration::ZERO);
        while !is_ready() {
            if took > time_max {
                self.resting = self.resting.max(self.rests);
                self.rests = (self.rests * 4 + 1).min(RESTS_MAX);
                return false;
            }
            if shares_core {
                std::thread::yield_now()
            } else {
                std::hint::spin_loop()
            }
            took = began.elapsed();
            if shares_core && took > LONG_YIELD {
                self.resting = took.min(8 * LONG_YIELD).div_duration_f32(REST_PERIOD) as u32;
            }
        }
        self.rests /= 2;
        true
    }
}
