//! YCSB's core workloads, on records of one 1,000-byte field. Every value that is read is checked.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::{Result, Session};

pub const VALUE_BYTES: usize = 1000;
const SCAN_RECORDS_MAX: u64 = 100;
const ZIPF_EXPONENT: f64 = 0.99;

/// SplitMix64's finaliser, which maps no two numbers to one.
pub fn scramble(number: u64) -> u64 {
    let bits = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

pub fn key(number: u64) -> String {
    format!("user{:016x}", scramble(number))
}

/// It begins with the number, and does not compress.
pub fn value(number: u64) -> Vec<u8> {
    let (mut value, seed) = (vec![0; VALUE_BYTES], scramble(number));
    for (position, word) in (0u64..).zip(value.as_chunks_mut().0) {
        *word = if position == 0 { number } else { scramble(seed ^ position) }.to_le_bytes();
    }
    value
}

pub fn is_value_of(number: u64, value: &[u8]) -> bool {
    let last = scramble(scramble(number) ^ (VALUE_BYTES as u64 / 8 - 1));
    value.len() == VALUE_BYTES
        && value.starts_with(&number.to_le_bytes())
        && value.ends_with(&last.to_le_bytes())
}

pub struct Records {
    /// So many were there when the run began, and this is the next to insert.
    count: u64,
    next: AtomicU64,
    zeta: f64,
}

impl Records {
    pub fn new(count: u64) -> Self {
        Self {
            count,
            next: count.into(),
            zeta: (1..=count).map(|rank| (rank as f64).powf(-ZIPF_EXPONENT)).sum(),
        }
    }

    pub fn settled(self) -> Self {
        Self::new(self.next.into_inner())
    }

    /// By Gray's method, for `fraction` uniform in 0..1. Rank 0 is the most frequent.
    fn zipfian_ranks(&self) -> impl Fn(f64) -> u64 {
        let (count, zeta_2) = (self.count as f64, 1.0 + 0.5f64.powf(ZIPF_EXPONENT));
        let eta = (1.0 - (2.0 / count).powf(1.0 - ZIPF_EXPONENT)) / (1.0 - zeta_2 / self.zeta);
        move |fraction| match fraction * self.zeta {
            scaled if scaled < zeta_2 => scaled as u64,
            _ => ((count * (eta * fraction - eta + 1.0).powf(1.0 / (1.0 - ZIPF_EXPONENT))) as u64)
                .min(self.count - 1),
        }
    }
}

#[derive(Clone, Copy)]
enum Operation {
    Read,
    Update,
    Insert,
    Scan,
    ReadModifyWrite,
}

pub struct Workload {
    /// The first in so many percent of the calls, and else the second.
    mix: (u64, Operation, Operation),
    zipfian: bool,
    /// The newest records are the frequent ones.
    latest: bool,
}

impl Workload {
    pub fn new(name: &str, spread: &str) -> Result<Self> {
        use Operation::*;
        let mix = match name {
            "A" => (50, Read, Update),
            "B" => (95, Read, Update),
            "C" => (100, Read, Read),
            "D" => (95, Read, Insert),
            "E" => (95, Scan, Insert),
            "F" => (50, Read, ReadModifyWrite),
            _ => return Err(format!("there is no workload {name:?}").into()),
        };
        Ok(Self { mix, zipfian: spread == "zipfian", latest: name == "D" })
    }

    /// Returns the number of operations.
    pub fn run(&self, session: &mut dyn Session, records: &Records, time: Duration) -> Result<u64> {
        let (began, mut state, mut done, rank_of) =
            (Instant::now(), millpond::nonce(), 0, records.zipfian_ranks());
        let mut draw = || {
            state += 1;
            scramble(state)
        };
        while began.elapsed() < time {
            let rank =
                if self.zipfian { rank_of(draw() as f64 / u64::MAX as f64) } else { draw() % records.count };
            let number = if self.latest { records.count - 1 - rank } else { rank };
            let operation = if draw() % 100 < self.mix.0 { self.mix.1 } else { self.mix.2 };
            match operation {
                Operation::Read => drop(read(session, number)?),
                Operation::Update => session.put(&key(number), &value(number))?,
                Operation::Insert => {
                    let number = records.next.fetch_add(1, Relaxed);
                    session.insert(&key(number), &value(number))?
                }
                Operation::Scan => scan(session, number, (1 + draw() % SCAN_RECORDS_MAX) as u32)?,
                Operation::ReadModifyWrite => {
                    let mut value = read(session, number)?;
                    value[8] ^= 1;
                    session.put(&key(number), &value)?
                }
            }
            done += 1;
        }
        Ok(done)
    }
}

fn read(session: &mut dyn Session, number: u64) -> Result<Vec<u8>> {
    session
        .get(&key(number))?
        .filter(|value| is_value_of(number, value))
        .ok_or_else(|| format!("record {number} is wrong").into())
}

fn scan(session: &mut dyn Session, number: u64, limit: u32) -> Result<()> {
    let (mut count, mut is_right) = (0, true);
    session.scan(&key(number), limit, &mut |value| {
        is_right &= value.len() == VALUE_BYTES && (count > 0 || is_value_of(number, value));
        count += 1;
    })?;
    if is_right && (1..=limit).contains(&count) {
        Ok(())
    } else {
        Err(format!("the scan from record {number} is wrong").into())
    }
}
