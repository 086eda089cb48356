//! What a store's servers have done since a first look, although servers and whole clusters come and go.

use std::collections::BTreeMap;

use millpond::admin::{Counters, ServerStatus, Totals};

pub struct Odometer {
    /// The last readings, by the id of their server or cluster. `None` for one that was there at the first look
    /// and has yet to give one: what it did before is not to be counted.
    servers: BTreeMap<String, Option<Counters>>,
    clusters: BTreeMap<String, Option<Totals>>,
    /// Of all servers together.
    pub counters: Counters,
    pub totals: Totals,
}

/// What has happened between two looks.
#[derive(Default)]
pub struct Leg {
    /// In the order of the look.
    pub servers: Vec<Counters>,
    pub counters: Counters,
    pub totals: Totals,
}

impl Odometer {
    pub fn new(servers: &[ServerStatus]) -> Self {
        let mut odometer = Self {
            servers: servers.iter().map(|server| (server.id.clone(), None)).collect(),
            clusters: servers.iter().filter_map(|server| Some((server.cluster.clone()?, None))).collect(),
            counters: Counters::default(),
            totals: Totals::default(),
        };
        odometer.advance(servers);
        odometer
    }

    pub fn advance(&mut self, servers: &[ServerStatus]) -> Leg {
        let mut leg = Leg::default();
        for server in servers {
            let last = self.servers.entry(server.id.clone()).or_insert(Some(Counters::default()));
            let before = server.is_reached().then(|| last.replace(server.counters)).flatten();
            let done = before.map(|before| server.counters.since(&before)).unwrap_or_default();
            leg.counters = leg.counters.plus(&done);
            leg.servers.push(done);
        }
        if let Some(ServerStatus { cluster: Some(cluster), totals, .. }) = ServerStatus::root_among(servers) {
            let last = self.clusters.entry(cluster.clone()).or_insert(Some(Totals::default()));
            leg.totals = last.replace(totals.clone()).map(|before| totals.since(&before)).unwrap_or_default();
        }
        (self.counters, self.totals) = (self.counters.plus(&leg.counters), self.totals.plus(&leg.totals));
        leg
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(id: &str, cluster: &str, count: u64) -> ServerStatus {
        ServerStatus {
            id: id.into(),
            cluster: Some(cluster.into()),
            root: true,
            counters: Counters { bytes_taken_in: count, ..Counters::default() },
            totals: Totals { steps_committed: count, ..Totals::default() },
            ..ServerStatus::default()
        }
    }

    #[test]
    fn it_counts_only_what_came_after_the_first_look_and_that_once() {
        let silent =
            |id: &str| ServerStatus { id: id.into(), state: "unreachable".into(), ..Default::default() };
        let mut odometer = Odometer::new(&[server("a", "x", 100), silent("b")]);
        let mut after = |servers: &[ServerStatus]| {
            odometer.advance(servers);
            (odometer.counters.bytes_taken_in, odometer.totals.steps_committed)
        };
        assert_eq!(after(&[server("a", "x", 105)]), (5, 5));
        assert_eq!(after(&[silent("a"), server("b", "x", 107)]), (5, 7));
        assert_eq!(after(&[]), (5, 7));
        assert_eq!(after(&[server("a", "x", 110)]), (10, 10));
        assert_eq!(after(&[server("c", "y", 3)]), (13, 13));
    }
}
