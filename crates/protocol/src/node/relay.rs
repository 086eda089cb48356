//! Carries the lines' packets along their paths, merged into one bundle for each neighbour.
//!
//! In the tree a server has one bundle on its way up at a time. What arrives meanwhile, from its own ranks and from
//! below, goes with the next. So a quiet line waits for nothing, and the busier the root, the fewer messages it gets.

use std::collections::{BTreeMap, BTreeSet};

use millpond_model::BufferId;

use super::Node;
use crate::{
    line::Packet,
    peer::{Message, Peer},
};

/// A bundle ends with the first packet that takes it past this.
const BUNDLE_BYTES_MAX: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Relay {
    /// By neighbour, and whether they go up the tree.
    queues: BTreeMap<(BufferId, bool), Queue>,
    /// Those that have yet to take a bundle.
    awaited: BTreeSet<BufferId>,
}

#[derive(Default)]
struct Queue {
    packets: Vec<Message>,
    /// The position of each keeper's last.
    last: BTreeMap<BufferId, usize>,
}

impl Relay {
    /// An answer that is lost holds nothing up for longer than a tick.
    pub fn stop_waiting(&mut self, neighbour: Option<BufferId>) {
        self.awaited.retain(|&own| neighbour.is_some_and(|neighbour| neighbour != own));
    }

    /// The bundles that may go now, or `all`.
    pub fn flush(&mut self, all: bool) -> Vec<(BufferId, Message)> {
        let mut bundles = Vec::new();
        let is_due =
            |&(to, paced): &(BufferId, bool), _: &mut Queue| !paced || self.awaited.insert(to) || all;
        for ((to, paced), Queue { packets, .. }) in self.queues.extract_if(.., is_due) {
            let mut packets = packets.into_iter().peekable();
            while packets.peek().is_some() {
                let mut bytes = 0;
                let mut fits = |packet: &Message| {
                    let before = bytes;
                    bytes += bytes_of(packet);
                    before < BUNDLE_BYTES_MAX
                };
                let packets = std::iter::from_fn(|| packets.next_if(&mut fits)).collect();
                bundles.push((to, Message::Bundle { packets, paced }));
            }
        }
        bundles
    }
}

fn bytes_of(packet: &Message) -> u64 {
    match packet {
        Message::Up(Packet { bytes, .. }) | Message::Down(Packet { bytes, .. }) => *bytes,
        _ => 0,
    }
}

impl Node {
    /// Queues a packet of this server's own, for `to`, or one that it passes on.
    pub(super) fn route(&mut self, to: BufferId, packet: Message) {
        let own = self.config.card.buffer;
        let (path, up) = match &packet {
            Message::Up(packet) => (&packet.path, true),
            Message::Down(packet) => (&packet.path, false),
            _ => unreachable!("only packets are routed"),
        };
        let here = path.iter().position(|peer| peer.buffer == own);
        let next = here.and_then(|here| path.get(if up { here.checked_sub(1)? } else { here + 1 }));
        self.book.extend(next.map(|&Peer { buffer, address }| (buffer, address)));
        let keeper = path.last().map_or(if up { own } else { to }, |keeper| keeper.buffer);
        let key = (next.map_or(to, |next| next.buffer), up && next.is_some());
        let Queue { packets, last } = self.relay.queues.entry(key).or_default();
        let earlier =
            last.get(&keeper).map(|&at| &mut packets[at]).filter(|own| bytes_of(own) < BUNDLE_BYTES_MAX);
        let packet = match (earlier, packet) {
            (Some(Message::Up(earlier)), Message::Up(packet)) => earlier.absorb(packet).map(Message::Up),
            (Some(Message::Down(earlier)), Message::Down(packet)) => {
                earlier.absorb(packet).map(Message::Down)
            }
            (_, packet) => Some(packet),
        };
        if let Some(packet) = packet {
            last.insert(keeper, packets.len());
            packets.push(packet);
        }
    }

    pub(super) fn unbundle(&mut self, neighbour: BufferId, packets: Vec<Message>, paced: bool) {
        if paced {
            self.outbox.tell(neighbour, Message::Taken);
        }
        for packet in packets {
            let ends = match &packet {
                Message::Up(packet) => packet.path.last().zip(packet.path.first()),
                Message::Down(packet) => packet.path.first().zip(packet.path.last()),
                _ => continue,
            };
            match ends.map(|(from, to)| (*from, to.buffer)) {
                None => self.deliver(neighbour, packet),
                Some((from, to)) if to == self.config.card.buffer => {
                    self.book.entry(from.buffer).or_insert(from.address);
                    self.deliver(from.buffer, packet)
                }
                Some((_, to)) => self.route(to, packet),
            }
        }
    }
}
