//! Spreads the writers that have no server on their node over the staging servers, by the bytes that they write.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millpond_model::{BufferId, ClientId};

use super::{Root, lines::Leave};
use crate::message::{Role, ToClient};

/// A burst that only some writers have begun looks uneven, too.
const UNEVEN_LOOKS_MIN: u32 = 3;
/// What a writer wrote counts half after so many looks.
const HALVING_LOOKS: u64 = 64;

#[derive(Default)]
pub(super) struct Balance {
    bytes: BTreeMap<ClientId, u64>,
    /// Until then a writer that was told to move is left alone. It may be unable to reach that server.
    resting_until: BTreeMap<ClientId, Duration>,
    next_look_at: Duration,
    looks: u64,
    uneven_looks: u32,
}

struct Writer {
    client: ClientId,
    home: BufferId,
    bytes: u64,
    movable: bool,
}

impl Balance {
    pub fn count(&mut self, client: ClientId, bytes: u64) {
        let total = self.bytes.entry(client).or_default();
        *total = total.saturating_add(bytes);
    }
}

impl Root {
    pub(super) fn balance(&mut self) {
        if self.now < self.balance.next_look_at {
            return;
        }
        let (now, clients) = (self.now, &self.consensus.replica.catalog.roster.clients);
        self.balance.next_look_at = now + self.config.failure_timeout / 8;
        self.balance.looks += 1;
        let halvings = u32::from(self.balance.looks.is_multiple_of(HALVING_LOOKS));
        self.balance.bytes.retain(|client, _| clients.contains_key(client));
        self.balance.bytes.values_mut().for_each(|bytes| *bytes >>= halvings);
        self.balance.resting_until.retain(|_, until| now < *until);

        let moves = self.due_moves();
        self.balance.uneven_looks = if moves.is_empty() { 0 } else { self.balance.uneven_looks + 1 };
        if self.balance.uneven_looks >= UNEVEN_LOOKS_MIN {
            self.balance.uneven_looks = 0;
            for (client, server) in moves {
                self.balance
                    .resting_until
                    .insert(client, now + self.config.failure_timeout.saturating_mul(3));
                self.send(client, ToClient::Move(Box::new(self.lines.all[&server].entrant.card.clone())));
            }
        }
    }

    fn due_moves(&self) -> Vec<(ClientId, BufferId)> {
        if self.guests.roaming().next().is_none() {
            return Vec::new();
        }
        let is_staging = |server: &BufferId| {
            self.lines
                .all
                .get(server)
                .is_some_and(|line| !line.entrant.card.embedded && line.leave == Leave::Staying)
        };
        let servers: Vec<_> = self.lines.takers.iter().copied().filter(is_staging).collect();
        let roaming: BTreeSet<_> = self.guests.roaming().collect();
        let writer = |client| {
            Some(Writer {
                client,
                home: self.guests.home_of(client).filter(is_staging)?,
                bytes: self.balance.bytes.get(&client).copied().unwrap_or(0),
                movable: roaming.contains(&client) && !self.balance.resting_until.contains_key(&client),
            })
        };
        plan(&servers, &self.open_clients(Role::Writer).filter_map(writer).collect::<Vec<_>>())
    }
}

/// Moves writers from the busiest server to the idlest, while that one has a quarter more to do.
fn plan(servers: &[BufferId], writers: &[Writer]) -> Vec<(ClientId, BufferId)> {
    // A quiet writer costs something too.
    let floor = writers.iter().map(|writer| writer.bytes / 8 / writers.len() as u64).sum::<u64>() + 1;
    let mut loads: BTreeMap<_, _> = servers.iter().map(|&server| (server, 0)).collect();
    let mut movable = BTreeSet::new();
    for &Writer { client, home, bytes, movable: is_movable } in writers {
        loads.entry(home).and_modify(|load| *load += bytes + floor);
        movable.extend(is_movable.then_some((home, bytes + floor, client)));
    }
    let mut order: BTreeSet<(u64, _)> = loads.into_iter().map(|(server, load)| (load, server)).collect();
    let mut moves = Vec::new();
    while let Some((most, busiest)) = order.pop_last()
        && let Some(&(least, idlest)) = order.first().filter(|least| most - least.0 > least.0 / 4)
    {
        let fitting = (busiest, 0, ClientId(0))..=(busiest, (most - least) * 2 / 3, ClientId(u64::MAX));
        if let Some(&chosen @ (_, weight, client)) = movable.range(fitting).next_back() {
            movable.remove(&chosen);
            order.pop_first();
            order.extend([(most - weight, busiest), (least + weight, idlest)]);
            moves.push((client, idlest));
        }
    }
    moves
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each writer's server and bytes, and gives the bytes of each server afterwards, sorted.
    fn balanced(servers: u64, writers: &[(u64, u64)], movable: bool) -> Vec<u64> {
        let writer =
            |(&(home, bytes), id)| Writer { client: ClientId(id), home: BufferId(home), bytes, movable };
        let mut writers: Vec<_> = writers.iter().zip(0..).map(writer).collect();
        let servers: Vec<_> = (0..servers).map(BufferId).collect();
        for (client, to) in plan(&servers, &writers) {
            writers[client.0 as usize].home = to;
        }
        assert_eq!(plan(&servers, &writers), [], "it comes to rest");
        let mut loads = vec![0; servers.len()];
        writers.iter().for_each(|writer| loads[writer.home.0 as usize] += writer.bytes);
        loads.sort_unstable();
        loads
    }

    #[test]
    fn writers_spread_by_their_bytes_and_not_by_their_number() {
        assert_eq!(balanced(3, &[(0, 100); 6], true), [200, 200, 200]);
        assert_eq!(balanced(2, &[(0, 900), (0, 900), (1, 10), (1, 10)], true), [900, 920]);
    }

    #[test]
    fn nobody_moves_for_nothing() {
        assert_eq!(balanced(2, &[(0, 100)], true), [0, 100]);
        assert_eq!(balanced(2, &[(0, 100), (0, 100), (1, 100)], true), [100, 200]);
        assert_eq!(balanced(2, &[(0, 100); 4], false), [0, 400]);
    }
}
