//! What a rank logs. Each event follows its *tick*: the number of calls that the rank had begun.

use millpond_model::{Result, error};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// An event is written whole or not at all, so a longer answer is logged in parts.
pub(crate) const PART_BYTES_MAX: usize = 32 << 10;

pub type Chosen = SmallVec<[u32; 4]>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Event<'a> {
    /// The wildcard receive that was posted at this tick. These two are logged when they happen, so out of order.
    Matched { source: u32 },
    /// The receive that was posted at this tick.
    Cancelled,
    /// The requests that a test or wait gave, or the source that a probe found.
    Chose(Chosen),
    /// A part of what a call outside answered. One with `is_first` voids those before it at its tick.
    Answered {
        is_first: bool,
        is_last: bool,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    /// What a clock or randomness gave, between the call of this tick and the next.
    Read {
        kind: u32,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    /// The start-up ended.
    Resumed,
    /// Names the program whose readings have tick 0.
    Began { program: u64 },
    /// A part of a [note](crate::Notes), made between the call of this tick and the next.
    Noted {
        key: u64,
        is_first: bool,
        is_last: bool,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
}

impl<'a> Event<'a> {
    /// Takes the first off `log`.
    pub fn take(log: &mut &'a [u8]) -> Result<Option<(u64, Self)>> {
        if log.is_empty() {
            return Ok(None);
        }
        let (event, rest) = postcard::take_from_bytes(log)
            .map_err(|cause| error!(Corrupt, "the log of events is damaged: {cause}"))?;
        *log = rest;
        Ok(Some(event))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub kind: u32,
    pub bytes: Vec<u8>,
}

/// What a program read before it became a rank. Until then it may be any process that the rank's script starts.
#[derive(Debug, Default, PartialEq)]
pub struct Prelude {
    pub program: u64,
    pub readings: Vec<Reading>,
}

impl Prelude {
    /// From the start of a log, which may end inside an event.
    pub fn of(mut log: &[u8]) -> Option<Self> {
        let mut readings = Vec::new();
        loop {
            match Event::take(&mut log).ok()?? {
                (0, Event::Read { kind, bytes }) => readings.push(Reading { kind, bytes: bytes.to_vec() }),
                (0, Event::Began { program }) => return Some(Self { program, readings }),
                _ => return None,
            }
        }
    }
}
