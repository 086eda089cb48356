//! What two sites say to each other.

use std::{ops::Range, sync::Arc, time::Duration};

use millpond_model::{Error, Serial, StepMeta, StoreId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    Sender,
    Receiver,
}

/// The dialler's first message on each connection. The answer is a `Result` with the other end's patience.
#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub role: Role,
    /// Random.
    pub link: u64,
    pub position: usize,
    pub connections: usize,
    pub patience: Duration,
}

/// A stream goes by its position in `Hello`, and a step by its serial in the sending store.
#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Hello {
        store: StoreId,
        streams: Vec<String>,
    },
    Offer(usize, Offer),
    /// No more steps will be offered.
    End(usize, Ending),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub number: u64,
    pub serial: Serial,
    pub meta: Arc<StepMeta>,
    /// Its stream has `keep`, so a step below the highest shows that it was rewound.
    pub ascending: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Closed,
    Finished,
    WriterLost,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    /// For each stream, the step after which offers are to begin.
    Places(Vec<Serial>),
    /// The parts that it lacks.
    Want(usize, Serial, Vec<Range<u32>>),
    /// It needs no more of the steps up to here.
    Committed(usize, Serial),
    /// They are as safe as they will get, so the sender need no longer hold back `keep`.
    Kept(usize, Serial),
    Ended(usize),
    /// It takes nothing more on this link, which the sender is to cut.
    Refused(Error),
}

/// A frame with the part's bytes follows.
#[derive(Serialize, Deserialize)]
pub(crate) struct Label {
    pub stream: usize,
    pub serial: Serial,
    pub part: u32,
}
