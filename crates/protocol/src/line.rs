//! The packets of a keeper's line to the root, and their order.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::peer::Peer;

/// The root, the servers in between, and the keeper. It is empty for a line outside the tree.
pub(crate) type Path = Arc<[Peer]>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Packet<T> {
    pub epoch: u64,
    /// A buffer's lines count upward, across all its servers.
    pub line: u64,
    /// Of its first message.
    pub number: u64,
    pub path: Path,
    /// About what its messages take on the wire.
    pub bytes: u64,
    pub messages: Vec<T>,
}

impl<T> Packet<T> {
    /// Takes in `next` if that follows it on its line, and else gives it back.
    pub fn absorb(&mut self, mut next: Self) -> Option<Self> {
        let end = self.number + self.messages.len() as u64;
        if (self.epoch, self.line, end) != (next.epoch, next.line, next.number) || self.path != next.path {
            return Some(next);
        }
        self.bytes += next.bytes;
        self.messages.append(&mut next.messages);
        None
    }
}

/// The receiving end of one direction. Packets on one path keep their order, so a gap among them is a loss. Those on a
/// new path may have overtaken others, and wait for them a little.
pub(crate) struct Inflow<T> {
    received: u64,
    /// Of the last packet that was in order.
    pub path: Path,
    early: BTreeMap<u64, (Packet<T>, Duration)>,
}

impl<T> Default for Inflow<T> {
    fn default() -> Self {
        Self { received: 0, path: Path::default(), early: BTreeMap::new() }
    }
}

impl<T> Inflow<T> {
    /// The messages that are now in order. `None` if some are lost.
    pub fn take(&mut self, packet: Packet<T>, now: Duration) -> Option<Vec<T>> {
        if packet.number != self.received && packet.path == self.path {
            return None;
        }
        self.early.insert(packet.number, (packet, now));
        let mut messages = Vec::new();
        while let Some((mut packet, _)) = self.early.remove(&self.received) {
            (self.received, self.path) = (self.received + packet.messages.len() as u64, packet.path);
            messages.append(&mut packet.messages);
        }
        Some(messages)
    }

    /// Whether a gap has stayed open for too long.
    pub fn is_broken(&self, now: Duration, failure_timeout: Duration) -> bool {
        let patience = (failure_timeout / 16).min(Duration::from_millis(100));
        self.early.values().any(|(_, since)| now - *since > patience)
    }
}
