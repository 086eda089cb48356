//! Copies that the root has ordered: from another server, or pulled from a client when there is room.

use std::collections::BTreeMap;

use millpond_model::{Extent, Place, RecordId, Tier, error};

use super::{Condition, Entry, Keeper, Purpose, schedule::Schedule};
use crate::{
    node::{Job, JobId, Output, Received},
    peer::{Item, Lack, Order, ToRoot},
};

/// For each queue, so that slow clients hold up no replication, and large records no small ones.
pub const INTAKES_MAX: usize = 4;
/// Up to this size a record has queues and threads of its own.
pub const SMALL_BYTES_MAX: u64 = 64 << 10;
const QUEUES: usize = 4;
/// A smaller record waits to be moved out of memory among others, rather than get a file of its own.
const OWN_FILE_BYTES_MIN: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Intakes {
    /// Small records from servers and from clients, and then large ones.
    queued: [Schedule; QUEUES],
    /// With the position of its queue.
    running: BTreeMap<RecordId, (JobId, usize)>,
}

impl Intakes {
    pub fn forget_queued(&mut self) {
        self.queued = Default::default();
    }

    /// The orders that wait for nothing but room.
    fn next(&self, queue: usize) -> Option<&Order> {
        self.queued[queue]
            .upcoming()
            .next()
            .filter(|_| self.running.values().filter(|own| own.1 == queue).count() < INTAKES_MAX)
    }

    pub fn waiting_bytes(&self) -> u64 {
        let waiting = (0..QUEUES).filter(|&queue| self.next(queue).is_some());
        waiting
            .flat_map(|queue| self.queued[queue].upcoming().take(INTAKES_MAX))
            .map(|order| order.item.len)
            .sum()
    }
}

impl Keeper {
    pub(super) fn order_intake(&mut self, order: Order) {
        let queue = 2 * usize::from(order.item.len > SMALL_BYTES_MAX) + usize::from(order.from.is_empty());
        self.intakes.queued[queue].push(order);
    }

    pub(super) fn cancel_intake(&mut self, id: RecordId) {
        self.intakes.queued.iter_mut().for_each(|queue| queue.cancel(|order| order.item.id == id));
        if let Some(&(job, _)) = self.intakes.running.get(&id) {
            self.outbox.output(Output::Cancel(job));
        }
    }

    /// Begins those that have room in memory.
    pub(super) fn begin_intakes(&mut self) {
        for queue in 0..QUEUES {
            while let Some(Order { item, .. }) = self.intakes.next(queue) {
                let place = self.spare_extent(item.len).map(|Extent { offset, .. }| Place::Memory { offset });
                if place.is_none() && !self.state.records.contains_key(&item.id) {
                    break;
                }
                self.begin_intake(queue, place);
            }
        }
    }

    /// Memory is short. Sends waiting records straight to files in `tier`, or refuses them if that is `None`.
    /// Unless `all`, small urgent ones go on waiting.
    pub(super) fn divert_intakes(&mut self, tier: Option<Tier>, all: bool) {
        for queue in 0..QUEUES {
            while let Some(&Order { item: Item { len, id, .. }, urgent, .. }) = self.intakes.next(queue) {
                if urgent && !all && len < OWN_FILE_BYTES_MIN {
                    break;
                }
                let tier = tier
                    .filter(|&tier| (urgent || tier == Tier::Spill) && !self.state.records.contains_key(&id));
                if tier == Some(Tier::Spill) && self.spill_room() < len {
                    break;
                }
                let place =
                    tier.map(|tier| Place::File { tier, file: self.begin_file(tier, len), offset: 0 });
                self.begin_intake(queue, place);
            }
        }
    }

    fn begin_intake(&mut self, queue: usize, place: Option<Place>) {
        let Order { item, from, .. } = self.intakes.queued[queue].pop().expect("there is a next");
        let (id, len) = (item.id, item.len);
        match (self.state.records.get(&id), place) {
            // The root has been told, or will be.
            (Some(record), _) if matches!(record.condition, Condition::Held | Condition::Incoming) => {}
            (Some(record), _) if record.condition == Condition::Dropped && record.checksums.is_some() => {
                self.log(Entry::Judged(id, Condition::Held));
                self.tell_root(ToRoot::Have(item));
            }
            (Some(_), _) => self.tell_root(ToRoot::Lack { tx: item.tx, record: id, why: Lack::Unreachable }),
            (None, None) => {
                self.tell_root(ToRoot::Lack { tx: item.tx, record: id, why: Lack::NoRoom(self.fullness()) })
            }
            (None, Some(place)) => {
                let pull = from.is_empty();
                self.log(Entry::Expected { item: item.clone(), place });
                let job =
                    self.run(Job::Intake { record: id, len, from, into: place }, Purpose::Intake, vec![id]);
                self.intakes.running.insert(id, (job, queue));
                self.tell_root(ToRoot::Expecting { item, pull });
            }
        }
    }

    pub(super) fn received(&mut self, id: RecordId, received: Received) {
        self.intakes.running.remove(&id);
        let record = &self.state.records[&id];
        if record.condition != Condition::Incoming {
            return;
        }
        let (tx, filed) = (record.item.tx.clone(), record.filed);
        let why = match received {
            Received::Whole(checksums) => {
                self.log(Entry::Judged(id, Condition::Held));
                return self.checksummed(id, checksums);
            }
            Received::Damaged => Lack::BadSource,
            Received::Unreachable => Lack::Unreachable,
            Received::Unwritable(cause) => {
                filed
                    .into_iter()
                    .for_each(|(file, _)| self.note_refusal(self.state.files[&file].tier, cause.clone()));
                Lack::NoRoom(error!(Full, "node {} has no room: {cause}", self.config.card.name()))
            }
        };
        self.log(Entry::Judged(id, Condition::Spoiled));
        self.tell_root(ToRoot::Lack { tx, record: id, why });
    }
}
