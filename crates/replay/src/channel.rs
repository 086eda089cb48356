//! The numbered messages from one rank to another.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Message,
    /// A message whose sender waits until it is matched.
    Synchronous,
    /// Says that the receiver's message `number` has been matched. When it is sent depends on timing, so it has no
    /// number of its own, is no part of what a replay must repeat, and may come twice.
    Acknowledgement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub kind: Kind,
    /// From 0, in its channel.
    pub number: u64,
    pub context: u64,
    pub tag: i32,
    pub bytes: u64,
    /// A hash of the channel's envelopes up to this one. By it a receiver notices a sender that has lost its log and
    /// replayed something else.
    pub history: u32,
}

impl Envelope {
    pub const fn acknowledging(number: u64) -> Self {
        Self { kind: Kind::Acknowledgement, number, context: 0, tag: 0, bytes: 0, history: 0 }
    }

    pub(crate) fn history_after(&self, before: u32) -> u32 {
        let mix = |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(31);
        let hash = mix(mix(u64::from(before) << 32 | u64::from(self.tag as u32), self.context), self.bytes);
        (hash ^ hash >> 32) as u32
    }
}

/// Where a rank stands with one peer, in both directions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Channel {
    #[serde(deserialize_with = "crate::count")]
    pub sent: u64,
    pub sent_history: u32,
    /// The next message to take in.
    #[serde(deserialize_with = "crate::count")]
    pub next: u64,
    /// Unknown after a jump to a checkpoint.
    pub history: Option<u32>,
    /// Messages from `next` on that were matched before the checkpoint, out of order.
    pub matched: BTreeSet<u64>,
}

impl Channel {
    pub fn new() -> Self {
        Self { history: Some(0), ..Self::default() }
    }

    /// After a jump, a channel that is back at its first message may have later ones matched.
    pub fn is_used(&self) -> bool {
        self.sent > 0 || self.next > 0 || !self.matched.is_empty()
    }

    pub fn position(&self) -> Position {
        Position { received: self.next, sent: self.sent }
    }
}

/// How many messages a rank is done with from one peer, and has sent to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub received: u64,
    pub sent: u64,
}

impl Position {
    fn is_past(self, envelope: &Envelope) -> bool {
        envelope.number < if envelope.kind == Kind::Acknowledgement { self.sent } else { self.received }
    }
}

/// What a rank may still ask of one peer's log: all of its start-up, and all after its oldest kept checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    pub start_up: Position,
    pub checkpoint: Position,
}

impl Needs {
    pub fn is_start_up(&self, envelope: &Envelope) -> bool {
        self.start_up.is_past(envelope)
    }

    pub fn includes(&self, envelope: &Envelope) -> bool {
        self.is_start_up(envelope) || !self.checkpoint.is_past(envelope)
    }
}
