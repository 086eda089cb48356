//! Models of what outlives a rank's process: its logs in its site's memory, and its records in the store.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    ops::Range,
    rc::Rc,
};

use millpond_replay::{Envelope, Kind, Mark, Needs, Piece, Progress, Standing, Transcript};

use super::{
    check::{Past, Receipts},
    program::Program,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Payload {
    /// Among the job's messages.
    pub id: usize,
    pub value: u64,
    pub bytes: u64,
}

pub struct Frame {
    pub to: u32,
    /// How many messages its sender had sent before.
    pub ordinal: u64,
    pub envelope: Envelope,
    pub payload: Payload,
    pub past: Past,
    pub is_trimmed: Cell<bool>,
}

impl Frame {
    pub fn is_message(&self) -> bool {
        self.envelope.kind != Kind::Acknowledgement
    }
}

/// What a rank's supervisor has yet to deal with, in order.
#[derive(Clone)]
pub enum Output {
    Text(Vec<u8>, Past),
    GoTo(u64),
}

/// Lost with the site.
#[derive(Default)]
pub struct Logs {
    pub progress: Progress,
    pub events: RefCell<Vec<u8>>,
    pub unused_events: RefCell<Range<u64>>,
    pub frames: RefCell<Vec<Rc<Frame>>>,
    pub pipe: RefCell<VecDeque<Output>>,
    pub transcript: RefCell<Transcript>,
}

impl Logs {
    /// Of a site's first generation, or of a later one.
    pub fn restore(stored: &Stored) -> Self {
        Self {
            events: stored.events.clone().into(),
            unused_events: stored.unused_events.clone().into(),
            transcript: Transcript::new(stored.pieces.clone()).into(),
            ..Self::default()
        }
    }

    pub fn event_bytes(&self) -> u64 {
        self.events.borrow().len() as u64
    }

    pub fn script(&self) -> Vec<u8> {
        let (events, unused) = (self.events.borrow(), self.unused_events.borrow());
        [&events[..unused.start as usize], &events[unused.end as usize..]].concat()
    }

    pub fn message(&self, ordinal: u64) -> Option<Rc<Frame>> {
        self.frames.borrow().iter().rfind(|frame| frame.is_message() && frame.ordinal == ordinal).cloned()
    }

    /// Whether it has a message from `ordinal` on.
    pub fn reaches(&self, ordinal: u64) -> bool {
        self.frames
            .borrow()
            .iter()
            .rfind(|frame| frame.is_message())
            .is_some_and(|last| last.ordinal >= ordinal)
    }
}

pub struct Checkpoint {
    pub program: Program,
    pub receipts: Receipts,
    pub past: Past,
    pub standing: Standing,
    pub ordinal: u64,
    pub unused_events: Range<u64>,
    pub printed: u64,
    pub untrimmed: Vec<Rc<Frame>>,
}

/// Never lost.
#[derive(Default)]
pub struct Stored {
    pub events: Vec<u8>,
    pub horizon: u64,
    pub pieces: Vec<Piece>,
    /// The oldest first.
    pub checkpoints: VecDeque<Rc<Checkpoint>>,
    /// These two are of the oldest checkpoint, or of one that was.
    pub needs: BTreeMap<u32, Needs>,
    pub unused_events: Range<u64>,
}

impl Stored {
    pub fn mark(&self) -> Mark {
        Mark { bytes: self.events.len() as u64, horizon: self.horizon }
    }
}
