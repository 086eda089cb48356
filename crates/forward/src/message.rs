//! What two sites say to each other.

use std::{ops::Range, sync::Arc, time::Duration};

use millpond_model::{Error, Serial, StepMeta, StoreId};
use serde::{Deserialize, Serialize};

use crate::files::FileOffer;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Sender,
    Receiver,
}

/// The dialler's first message on each connection. The answer is a `Result` with the other end's patience.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub role: Role,
    /// Random.
    pub link: u64,
    pub position: usize,
    pub connections: usize,
    pub patience: Duration,
}

/// A stream goes by its position in `Hello`, and a step by its serial in the sending store. The files have the
/// position after the last stream, and each offer of one has a serial that counts only on this link.
#[derive(Serialize, Deserialize)]
pub enum Call {
    Hello {
        store: StoreId,
        streams: Vec<String>,
        has_files: bool,
    },
    Offer(usize, Offer),
    /// Nothing more will be offered.
    End(usize, Ending),
    OfferFile(Serial, FileOffer),
    /// It has changed, so some parts will never come.
    WithdrawFile(Serial),
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub number: u64,
    pub serial: Serial,
    pub meta: Arc<StepMeta>,
    /// Its stream has `keep`, so a step below the highest shows that it was rewound.
    pub ascending: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Closed,
    Finished,
    WriterLost,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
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
    WantFile(Serial, Vec<Range<u32>>),
    /// It has reached the directory, now or earlier.
    FileKept(Serial),
    /// It is to be offered again.
    FileLost(Serial),
    FileDeclined(Serial, Error),
}

/// A frame with the part's bytes follows, unless they are zeros.
#[derive(Serialize, Deserialize)]
pub enum Label {
    Step { stream: usize, serial: Serial, part: u32 },
    File { serial: Serial, part: u32, is_zeros: bool },
}
