//! The one source of chance. It is SplitMix64, written out so that no library's update changes a seed's run.

use std::{cell::Cell, ops::RangeInclusive, time::Duration};

pub struct Rng(Cell<u64>);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(Cell::new(seed))
    }

    pub fn bits(&self) -> u64 {
        self.0.set(self.0.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mut bits = self.0.get();
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    }

    pub fn within(&self, range: RangeInclusive<u64>) -> u64 {
        range.start() + self.bits() % (range.end() - range.start() + 1)
    }

    pub fn one_in(&self, count: u64) -> bool {
        self.bits().is_multiple_of(count)
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.bits() as usize % choices.len()].clone()
    }

    /// Up to `most`, with each of `octaves` halvings as likely as any other.
    pub fn scaled(&self, most: u64, octaves: u64) -> u64 {
        self.within(0..=most >> self.within(0..=octaves))
    }

    /// Mostly far shorter than `most`, so that races of every width are run.
    pub fn delay(&self, most: Duration) -> Duration {
        Duration::from_micros(1 + self.scaled(most.as_micros() as u64, 8))
    }
}
