//! Sites in temporary folders, and a list of frames as the model of a log.
#![allow(dead_code, reason = "each test program uses a part")]

use std::{
    net::Ipv4Addr,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use millpond_carrier::{MessageLog, Plan, Site};
use millpond_model::Address;
use millpond_replay::{Envelope, Journal, Kind, Rank};
use tempfile::TempDir;

/// The least that a site allows.
pub const RING_BYTES: u64 = 1 << 20;
pub const PATIENCE: Duration = Duration::from_secs(60);

/// SplitMix64.
pub struct Rng(pub u64);

impl Rng {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ bits >> 31
    }

    pub fn within(&mut self, range: Range<usize>) -> usize {
        range.start + self.bits() as usize % range.len()
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.within(0..count) == 0
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        let words: Vec<_> = (0..count.div_ceil(8)).map(|_| self.bits().to_le_bytes()).collect();
        words.as_flattened()[..count].to_vec()
    }

    /// Of every order of magnitude, and often at a limit of the format.
    pub fn length(&mut self, most: usize) -> usize {
        let edges = [0, 8, 9, 8 << 10, (8 << 10) + 1, (16 << 10) - 56, 64 << 10];
        let octaves = self.within(0..12);
        if self.one_in(4) { edges[self.within(0..edges.len())] } else { self.within(0..most) >> octaves }
    }
}

pub struct Folder {
    pub site: Arc<Site>,
    pub root: TempDir,
}

/// Of three ranks, in which rank 0 sends.
pub fn folder(change: impl FnOnce(&mut Plan)) -> Folder {
    let root = tempfile::tempdir().unwrap();
    let mut plan = Plan {
        fabric: Default::default(),
        sites: vec![0; 3],
        site: 0,
        generation: 0,
        secret: [7; 32],
        listen: Address::new(&[Ipv4Addr::LOCALHOST.into()], 0).unwrap(),
        only_tcp: false,
        is_crowded: true,
        compares_bytes: true,
        message_ring_bytes: RING_BYTES,
        spill_folder: root.path().join("spill").into(),
        spill_bytes: RING_BYTES,
        overflow_folder: root.path().join("overflow").into(),
        timeout: PATIENCE,
        failure_timeout: PATIENCE,
    };
    change(&mut plan);
    let site = Site::create(&root.path().join("site"), plan).unwrap();
    site.publish().unwrap();
    Folder { site: Arc::new(site), root }
}

#[derive(Clone, PartialEq)]
pub struct Sent {
    pub to: u32,
    pub envelope: Envelope,
    pub data: Vec<u8>,
}

impl Sent {
    pub fn acknowledging(to: u32, number: u64) -> Self {
        Self { to, envelope: Envelope::acknowledging(number), data: Vec::new() }
    }

    pub fn is_message(&self) -> bool {
        self.envelope.kind != Kind::Acknowledgement
    }
}

/// Numbers messages to these ranks, of these lengths.
pub fn messages(rng: &mut Rng, shapes: &[(u32, usize)]) -> Vec<Sent> {
    let mut rank = Rank::<()>::new(3, Journal::default());
    let message = |&(to, bytes): &(u32, usize)| {
        let (envelope, _) = rank.send(to, Kind::Message, rng.bits(), rng.within(0..9) as i32, bytes as u64);
        Sent { to, envelope, data: rng.bytes(bytes) }
    };
    shapes.iter().map(message).collect()
}

/// To ranks 1 and 2.
pub fn draw(rng: &mut Rng, count: usize, bytes_max: usize) -> Vec<Sent> {
    let shapes: Vec<_> = (0..count).map(|_| (rng.within(1..3) as u32, rng.length(bytes_max))).collect();
    messages(rng, &shapes)
}

pub fn send(log: &mut MessageLog, frames: &[Sent]) {
    frames.iter().for_each(|sent| log.send(sent.to, sent.envelope, &sent.data).unwrap());
}

pub fn those_to(to: u32, frames: &[Sent]) -> Vec<Sent> {
    frames.iter().filter(|sent| sent.to == to).cloned().collect()
}

/// A failure shows no megabytes.
#[track_caller]
pub fn assert_same(found: &[Sent], expected: &[Sent], seed: u64) {
    let envelopes = |frames: &[Sent]| frames.iter().map(|sent| sent.envelope).collect::<Vec<_>>();
    assert_eq!(envelopes(found), envelopes(expected), "seed {seed}");
    assert!(found == expected, "seed {seed}: the bytes differ");
}

#[track_caller]
pub fn until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "it takes too long");
        std::thread::yield_now();
    }
}
