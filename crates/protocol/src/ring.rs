//! Consistent hashing: which servers a record's copies belong on. A join or a leave moves few of them.

use millpond_model::{BufferId, Placement, RecordId};

/// Enough to even out the servers' shares to about a tenth.
const POINTS_PER_SERVER: u64 = 128;

#[derive(Default)]
pub struct Ring {
    points: Vec<(u64, BufferId)>,
}

/// SplitMix64's finaliser. Anchors are in the log, so it is part of the format.
pub fn mix(a: u64, b: u64) -> u64 {
    let mut bits = a ^ b.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

pub fn hash(seed: u64, words: impl Iterator<Item = u64>) -> u64 {
    words.fold(mix(seed, 0), mix)
}

/// Where the chain of a record begins whose client is connected to `home`.
pub fn anchor(placement: Placement, home: BufferId, record: RecordId) -> u64 {
    match placement {
        Placement::Local => point_of(home),
        Placement::Ketama => mix(record.client.0, record.number),
        Placement::Isolated => mix(record.client.0, u64::MAX),
    }
}

/// The chain from here begins with that server.
pub fn point_of(server: BufferId) -> u64 {
    mix(server.0, 0)
}

impl Ring {
    pub fn new(servers: impl Iterator<Item = BufferId>) -> Self {
        let points = |server: BufferId| (0..POINTS_PER_SERVER).map(move |n| (mix(server.0, n), server));
        let mut points: Vec<_> = servers.flat_map(points).collect();
        points.sort_unstable();
        Self { points }
    }

    /// Every server once, in the order in which they follow `anchor`.
    pub fn chain(&self, anchor: u64) -> impl Iterator<Item = BufferId> {
        let (before, after) = self.points.split_at(self.points.partition_point(|point| point.0 < anchor));
        let mut seen = Vec::new();
        let first_time = move |server: &BufferId| !seen.contains(server) && (seen.push(*server), true).1;
        let servers = self.points.len() / POINTS_PER_SERVER as usize;
        after.iter().chain(before).map(|point| point.1).filter(first_time).take(servers)
    }
}

#[cfg(test)]
mod tests {
    use millpond_model::ClientId;

    use super::*;

    fn ring(servers: u64) -> Ring {
        Ring::new((1..=servers).map(BufferId))
    }

    fn firsts(ring: &Ring, placement: Placement) -> Vec<BufferId> {
        let anchor = |number| anchor(placement, BufferId(3), RecordId { client: ClientId(77), number });
        (0..10_000).map(|number| ring.chain(anchor(number)).next().unwrap()).collect()
    }

    #[test]
    fn each_placement_begins_where_it_says() {
        assert!(firsts(&ring(5), Placement::Local).iter().all(|&first| first == BufferId(3)));
        assert!(firsts(&ring(5), Placement::Isolated).windows(2).all(|pair| pair[0] == pair[1]));
        let spread = firsts(&ring(5), Placement::Ketama);
        for server in (1..=5).map(BufferId) {
            assert!((1500..2500).contains(&spread.iter().filter(|&&first| first == server).count()));
        }
        let mut chain: Vec<_> = ring(5).chain(u64::MAX).collect();
        chain.sort();
        assert_eq!(chain, [1, 2, 3, 4, 5].map(BufferId));
    }

    #[test]
    fn a_join_moves_records_only_to_the_newcomer() {
        let (before, after) = (firsts(&ring(4), Placement::Ketama), firsts(&ring(5), Placement::Ketama));
        assert!(before.iter().zip(&after).all(|(before, after)| before == after || *after == BufferId(5)));
    }
}
