//! Pessimistic message logging, with no I/O, clock or thread. docs/replay-inside.md gives the reasons.
//!
//! A [`Rank`] matches messages, and logs the outcomes that could have been different. Its next life reads them as
//! a script. A [`Progress`] lets a node's logs be cut where none depends on what another lacks, and a
//! [`Transcript`] keeps a replay from printing twice.

mod channel;
mod choice;
mod cut;
mod event;
mod journal;
mod notes;
mod rank;
mod request;
mod transcript;

pub use channel::{Envelope, Kind, Needs, Position};
pub use choice::{Choice, How, Probe};
pub use cut::{Mark, Progress};
pub use event::{Chosen, Prelude, Reading};
pub use journal::{Counts, Journal};
pub use notes::Notes;
pub use rank::{Effect, Rank, Standing, Wanted};
pub use request::{Arrival, Pattern, RequestId, Status};
pub use transcript::{Piece, Transcript};

use millpond_model::{Error, error};
use serde::{Deserialize, Deserializer, de};

/// Of the logs, the frames, and all that a supervisor and its rank tell each other.
pub const VERSION: u16 = 1;

/// The error for a rank that does something else than it did before.
pub fn diverged(how: impl std::fmt::Display) -> Error {
    error!(Conflict, "the replay diverged from its log: {how}")
        .advise("the program depends on something that is not logged, such as a file, an address or a thread")
}

/// Reads a number from which counting goes on.
fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let count = u64::deserialize(deserializer)?;
    if count >> 62 == 0 { Ok(count) } else { Err(de::Error::custom("a count is beyond any run's")) }
}
