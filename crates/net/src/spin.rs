//! A short wait without sleeping, since waking a thread costs more than a small call does.

use std::time::{Duration, Instant};

const ANSWER_TIME_MAX: Duration = Duration::from_micros(300);
/// The next call may never come.
const CALL_TIME_MAX: Duration = Duration::from_micros(60);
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
    /// Whether the next wait will not spin at all.
    pub fn is_resting(&self) -> bool {
        self.resting > 0
    }

    /// False if the caller should sleep. It yields between looks, since on a crowded node others need its core.
    pub fn for_answer(&mut self, is_ready: impl FnMut() -> bool) -> bool {
        self.until(ANSWER_TIME_MAX, true, is_ready)
    }

    /// False if the server should sleep. It yields only if a caller `shares_core`.
    pub fn for_call(&mut self, shares_core: bool, is_ready: impl FnMut() -> bool) -> bool {
        self.until(CALL_TIME_MAX, shares_core, is_ready)
    }

    fn until(&mut self, time_max: Duration, yields: bool, mut is_ready: impl FnMut() -> bool) -> bool {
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
            if yields {
                std::thread::yield_now()
            } else {
                std::hint::spin_loop()
            }
            took = began.elapsed();
            if yields && took > LONG_YIELD {
                self.resting = took.min(8 * LONG_YIELD).div_duration_f32(REST_PERIOD) as u32;
            }
        }
        self.rests /= 2;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many waits it sleeps through without a look.
    fn rests(spin: &mut Spin) -> usize {
        std::iter::from_fn(|| (!spin.for_call(false, || true)).then_some(())).count()
    }

    #[test]
    fn it_rests_ever_longer_while_spinning_is_in_vain() {
        let mut spin = Spin::default();
        let fail = |_| {
            assert!(!spin.for_call(false, || false));
            std::mem::take(&mut spin.resting)
        };
        assert_eq!([(); 7].map(fail), [0, 1, 5, 21, 85, 256, 256]);
    }

    #[test]
    fn it_rests_after_a_long_yield_though_the_answer_came() {
        let (mut spin, mut looks) = (Spin::default(), 0);
        assert!(spin.for_answer(|| {
            looks += 1;
            std::thread::sleep(10 * LONG_YIELD);
            looks > 1
        }));
        assert!((3999..=4000).contains(&rests(&mut spin)));
    }
}
