//! The order in which waiting copies begin.
//!
//! Urgent ones come first, and among them the higher priority. Within a priority each client's stream gets the same
//! share of the bytes, by self-clocked fair queueing. So clients take turns, and a small record passes large ones.
//! Every few turns go to the urgent copy that has waited longest, whatever its priority.

use std::{cmp::Reverse, collections::BTreeMap};

use millpond_model::ClientId;

use crate::peer::Order;

/// One turn in so many goes by age.
const AGE_PERIOD: u64 = 8;
/// What a transfer costs besides its bytes.
const TURN_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    urgent: Reverse<bool>,
    priority: Reverse<i64>,
    /// When it would be done, in the bytes that one flow is given.
    finish: u64,
    arrival: u64,
}

#[derive(Default)]
pub(super) struct Schedule {
    waiting: BTreeMap<Rank, Order>,
    /// The urgent ones.
    by_arrival: BTreeMap<u64, Rank>,
    /// The last finish of each flow that has one waiting.
    flows: BTreeMap<(ClientId, String), u64>,
    clock: u64,
    arrivals: u64,
    turns: u64,
}

fn flow(order: &Order) -> (ClientId, String) {
    (order.item.id.client, order.item.tx.lane.stream.clone())
}

impl Schedule {
    pub fn push(&mut self, order: Order) {
        let finish = self.flows.entry(flow(&order)).or_default();
        *finish = self.clock.max(*finish) + TURN_BYTES + order.item.len;
        self.arrivals += 1;
        let (urgent, priority) = (Reverse(order.urgent), Reverse(order.priority));
        let rank = Rank { urgent, priority, finish: *finish, arrival: self.arrivals };
        self.by_arrival.extend(order.urgent.then_some((rank.arrival, rank)));
        self.waiting.insert(rank, order);
    }

    fn oldest_if_due(&self) -> Option<&Rank> {
        self.by_arrival.values().next().filter(|_| (self.turns + 1).is_multiple_of(AGE_PERIOD))
    }

    /// The next, and then others that are soon due.
    pub fn upcoming(&self) -> impl Iterator<Item = &Order> {
        let oldest = self.oldest_if_due();
        let others =
            self.waiting.iter().filter(move |(rank, _)| Some(*rank) != oldest).map(|(_, order)| order);
        oldest.map(|rank| &self.waiting[rank]).into_iter().chain(others)
    }

    pub fn pop(&mut self) -> Option<Order> {
        let rank = match self.oldest_if_due() {
            Some(&oldest) => oldest,
            None => {
                let first = *self.waiting.keys().next()?;
                self.clock = self.clock.max(first.finish);
                first
            }
        };
        self.turns += 1;
        self.remove(rank)
    }

    pub fn cancel(&mut self, is_cancelled: impl Fn(&Order) -> bool) {
        let ranks: Vec<_> = self.waiting.iter().filter(|own| is_cancelled(own.1)).map(|own| *own.0).collect();
        ranks.into_iter().for_each(|rank| drop(self.remove(rank)));
    }

    fn remove(&mut self, rank: Rank) -> Option<Order> {
        self.by_arrival.remove(&rank.arrival);
        let order = self.waiting.remove(&rank)?;
        if self.flows.get(&flow(&order)) == Some(&rank.finish) {
            self.flows.remove(&flow(&order));
        }
        Some(order)
    }
}

#[cfg(test)]
mod tests {
    use millpond_model::{GroupId, RecordId};

    use super::*;
    use crate::{
        catalog::{LaneKey, TxKey},
        peer::Item,
    };

    const MIB: u64 = 1 << 20;

    fn order(client: u64, stream: &str, len: u64, priority: i64) -> Order {
        let tx = TxKey::new(LaneKey { group: GroupId(1), stream: stream.to_owned() }, Default::default());
        let item = Item { tx, id: RecordId { client: ClientId(client), number: 0 }, len, anchor: 0 };
        Order { item, from: Vec::new(), urgent: true, priority }
    }

    fn clients_in_order(orders: impl IntoIterator<Item = Order>) -> Vec<u64> {
        let (mut schedule, mut clients) = (Schedule::default(), Vec::new());
        orders.into_iter().for_each(|order| schedule.push(order));
        while let Some(next) = { schedule.upcoming().next().cloned() } {
            assert_eq!(schedule.pop().as_ref(), Some(&next));
            clients.push(next.item.id.client.0);
        }
        assert!(schedule.flows.is_empty() && schedule.by_arrival.is_empty());
        clients
    }

    #[test]
    fn clients_take_turns() {
        let orders = [1, 1, 1, 2, 2, 3].map(|client| order(client, "s", MIB, 0));
        assert_eq!(clients_in_order(orders), [1, 2, 3, 1, 2, 1]);
    }

    #[test]
    fn small_goes_before_large_unless_priority_says_otherwise() {
        let orders = |priority| [order(1, "large", 4 * MIB, priority), order(2, "small", MIB, 0)];
        assert_eq!(clients_in_order(orders(0)), [2, 1]);
        assert_eq!(clients_in_order(orders(1)), [1, 2]);
    }

    #[test]
    fn copies_that_no_commit_waits_for_come_last() {
        let spare = Order { urgent: false, ..order(1, "s", 1, 9) };
        assert_eq!(clients_in_order([spare, order(2, "s", MIB, -9)]), [2, 1]);
    }

    #[test]
    fn a_low_priority_does_not_starve() {
        let mut schedule = Schedule::default();
        schedule.push(order(1, "low", 64 * MIB, -5));
        let is_its_turn = |_: &u64| {
            schedule.push(order(2, "high", 1, 5));
            schedule.pop().unwrap().priority < 0
        };
        assert_eq!((1..100).find(is_its_turn), Some(AGE_PERIOD));
    }
}
