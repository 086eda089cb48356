//! Gives every record and manifest its copies, in their places, and drops those that nobody needs.
//!
//! Writing, repair, rebuilding after a loss, and moving after a join or a leave are all this one comparison of
//! where a record is with where it belongs. Its copies are made one after another, each from the last.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    time::Duration,
};

use millpond_model::{BufferId, ClientId, RecordId};

use super::{Purpose, Root, lots::Spot};
use crate::{
    catalog::{Outcome, TxKey},
    message::{Answer, Batch, ToClient},
    node::{Located, Sabotage},
    peer::{Item, Lack, Order, Pressure, ToKeeper},
    ring,
    vote::Seq,
};

const RETRY_PERIOD: Duration = Duration::from_millis(100);
/// For how long a keeper that had no room is passed over.
const REFUSAL_TIME: Duration = Duration::from_millis(500);

impl Root {
    pub(super) fn copies_needed(&self) -> usize {
        self.staying().take(self.catalog().members.copies()).count().max(1)
    }

    pub(super) fn has_copies(&self, holders: &BTreeSet<BufferId>) -> bool {
        let counted = holders.iter().filter(|&&holder| self.stays(holder)).count();
        counted >= self.catalog().members.copies()
            || counted >= if self.breaks(Sabotage::Replicas) { 1 } else { self.copies_needed() }
    }

    /// Answers the request once these records have their copies.
    pub(super) fn await_copies(&mut self, client: ClientId, id: u64, batch: &Batch, offered: bool) {
        let (known, home) = (self.catalog().roster.clients.get(&client), self.guests.home_of(client));
        let Some((known, home)) = known.zip(home).filter(|_| !batch.records.is_empty()) else {
            return self.reply(client, id, Ok(Answer::Done));
        };
        let (tx, placement) = (
            TxKey { lane: known.seats.in_lane(&batch.lane).0, seq: batch.seq, part: batch.part },
            self.placement_of(client),
        );
        for record in &batch.records {
            let record_id = RecordId { client, number: record.number };
            let anchor = ring::anchor(placement, home, record_id);
            self.balance.count(client, record.extent.len);
            self.lots.ask(
                Item { tx: tx.clone(), id: record_id, len: record.extent.len, anchor },
                id,
                offered,
            );
        }
    }

    pub(super) fn lack(&mut self, keeper: BufferId, tx: &TxKey, record: RecordId, why: Lack) {
        let Some(lot) = self.lots.all.get_mut(tx) else { return };
        let Some(spot) = lot.records.get_mut(&record) else { return };
        spot.coming.remove(&keeper);
        self.lots.due.insert((tx.clone(), Some(record)));
        let blames_source = why == Lack::BadSource;
        let pause = match why {
            Lack::Rotten(error) => {
                spot.holders.remove(&keeper);
                (lot.damage, self.cache.review_due) = (Some(error), true);
                return;
            }
            Lack::NoRoom(error) => {
                lot.hindrance = Some(error);
                REFUSAL_TIME
            }
            Lack::BadSource | Lack::Unreachable => RETRY_PERIOD / 2,
        };
        spot.refusers.insert(keeper, self.now + pause);
        if blames_source {
            self.check_copies(tx);
        }
    }

    /// Has every holder read its copies through. Those that are damaged go, and are replaced.
    pub(super) fn check_copies(&mut self, tx: &TxKey) {
        let Some(lot) = self.lots.all.get_mut(tx) else { return };
        let mut by_holder = BTreeMap::<BufferId, Vec<RecordId>>::new();
        for (&id, spot) in &lot.records {
            spot.holders.iter().for_each(|&holder| by_holder.entry(holder).or_default().push(id));
        }
        by_holder.retain(|&holder, _| lot.checking.insert(holder));
        for (holder, records) in by_holder {
            self.tell(holder, ToKeeper::Check { tx: tx.clone(), records });
        }
    }

    /// With those first that are likeliest to answer.
    pub(super) fn located(&self, tx: &TxKey, records: &[RecordId]) -> Vec<Located> {
        let locate = |&id: &RecordId| {
            let spot = self.lots.all.get(tx).and_then(|lot| lot.records.get(&id));
            let mut holders: Vec<_> =
                spot.into_iter().flat_map(|spot| spot.holders.iter().copied()).collect();
            holders.sort_by_key(|&holder| (self.is_suspect(holder), ring::mix(holder.0, id.number)));
            Located {
                id,
                len: spot.map_or(0, |spot| spot.len),
                holders: holders.into_iter().map(|holder| self.peer(holder)).collect(),
            }
        };
        records.iter().map(locate).collect()
    }

    pub(super) fn place_copies(&mut self) {
        if self.now >= self.lots.retry_at {
            self.lots.retry_at = self.now + RETRY_PERIOD;
            self.lots.due.append(&mut self.lots.later);
        }
        // A lane's transactions are decided in order, so only its first can be newly decided.
        let mut next = self.lots.undecided.first().cloned();
        while let Some(tx) = next {
            let mut after = tx.clone();
            if self.catalog().outcome(&tx) == Outcome::Undecided {
                after.seq = Seq { round: u64::MAX, count: u64::MAX };
            } else {
                self.lots.undecided.remove(&tx);
                self.lots.touch(&tx);
            }
            next = self.lots.undecided.range(after..).next().cloned();
        }
        for (tx, record) in std::mem::take(&mut self.lots.due) {
            let undecided = self.catalog().outcome(&tx) == Outcome::Undecided;
            if let Some(serial) = self.lots.steps.get(&tx).filter(|_| record.is_none()) {
                let edition = self.catalog().buffered[serial].edition;
                self.lots.all.get_mut(&tx).into_iter().for_each(|lot| _ = lot.choose(edition));
            }
            match (self.lots.all.get(&tx), record) {
                (None, _) => {}
                _ if !undecided && !self.lots.steps.contains_key(&tx) => self.discard(&tx),
                (Some(_), Some(record)) => self.review(&tx, record),
                (Some(lot), None) => {
                    lot.records
                        .keys()
                        .copied()
                        .collect::<Vec<_>>()
                        .into_iter()
                        .for_each(|record| self.review(&tx, record));
                    self.place_manifest(&tx);
                    self.lots.undecided.extend(undecided.then_some(tx));
                }
            }
        }
    }

    fn discard(&mut self, tx: &TxKey) {
        let lot = self.lots.all.remove(tx).expect("the caller found it");
        let keepers = lot.keepers.union(&lot.storing).chain(&lot.sent).chain(lot.strays.keys());
        let mut drops: BTreeMap<_, _> =
            keepers.map(|&keeper| (keeper, (Vec::new(), Some(tx.clone())))).collect();
        for (id, spot) in lot.records {
            for &keeper in spot.holders.iter().chain(spot.coming.keys()) {
                drops.entry(keeper).or_default().0.push(id);
            }
        }
        drops.into_iter().for_each(|(keeper, (records, manifest))| {
            self.tell(keeper, ToKeeper::Drop { records, manifest })
        });
        let askers: Vec<_> = self.lots.askers.extract_if(.., |_, (own, _)| own == tx).collect();
        askers.into_iter().for_each(|((client, id), _)| self.reply(client, id, Ok(Answer::Done)));
    }

    /// Whether no step will read it: its client left without voting, or it repeats another rank's array.
    fn is_needless(&self, tx: &TxKey, record: RecordId) -> bool {
        match self.lots.steps.contains_key(tx) {
            true => self.lots.all[tx]
                .manifest
                .as_ref()
                .is_some_and(|manifest| manifest.records.binary_search(&record).is_err()),
            false => {
                !self.catalog().roster.clients.contains_key(&record.client)
                    && !self.has_voted(tx, record.client)
            }
        }
    }

    fn review(&mut self, tx: &TxKey, id: RecordId) {
        let Some(spot) = self.lots.all[tx].records.get(&id) else { return };
        let (needless, kept) = (self.is_needless(tx, id), self.has_copies(&spot.holders));
        let is_spare = self.lots.steps.get(tx).is_some_and(|serial| self.cache.spare.contains(serial));
        let urgent = !kept && !is_spare;
        let wanted = self.places_for(spot, urgent);
        let missing = wanted.iter().copied().find(|place| !spot.holders.contains(place));
        let is_coming = spot.coming.keys().any(|&keeper| !self.is_suspect(keeper));
        let is_placed = missing.is_none() && wanted.len() == self.copies_needed() && kept;
        // With too few servers staying, one that leaves keeps its copies until it has gone.
        let has_enough = is_placed && wanted.len() >= self.catalog().members.copies();
        let surplus = spot.holders.iter().chain(spot.coming.keys().filter(|_| needless));
        let surplus: Vec<_> =
            surplus.copied().filter(|holder| needless || (has_enough && !wanted.contains(holder))).collect();
        let in_use = !surplus.is_empty() && !needless && self.is_being_read(tx);

        if kept || needless || !spot.has_source() {
            self.answer_asker(tx, id);
        }
        self.send_pulls(tx, id);
        if !in_use {
            if needless || is_placed {
                return self.drop_copies(tx, id, &surplus, needless);
            }
            if is_coming || !self.lots.all[tx].records[&id].has_source() {
                return;
            }
            let due = missing.filter(|_| !is_spare || self.now >= self.lots.calm_at);
            if due.is_some_and(|place| self.order_copy(tx, id, place, &wanted, urgent)) {
                return;
            }
        }
        self.lots.later.insert((tx.clone(), Some(id)));
    }

    fn spot(&mut self, tx: &TxKey, id: RecordId) -> &mut Spot {
        self.lots.lot(tx).records.get_mut(&id).expect("it is under review")
    }

    /// The first servers on its chain. For any that has no room, the least loaded stands in: for an `urgent` record,
    /// even if that is full too.
    fn places_for(&self, spot: &Spot, urgent: bool) -> Vec<BufferId> {
        let needed = self.copies_needed();
        let has_it = |keeper: &BufferId| spot.holders.contains(keeper) || spot.coming.contains_key(keeper);
        let is_willing = |keeper: &BufferId| {
            has_it(keeper) || spot.refusers.get(keeper).is_none_or(|&until| self.now >= until)
        };
        let room = |keeper: &BufferId| {
            let load = self.lines.all[keeper].load;
            if load.pressure == Pressure::Full { 0 } else { load.memory_room + load.spill_room }
        };
        let fits = |keeper: &BufferId| has_it(keeper) || room(keeper) >= spot.len;
        let chain = self.lines.ring.chain(spot.anchor).take(needed);
        let mut places: Vec<_> = chain.filter(|keeper| is_willing(keeper) && fits(keeper)).collect();
        if places.len() < needed {
            let others = self.lines.takers.iter().filter(|keeper| !places.contains(keeper));
            let mut others: Vec<_> =
                others.copied().filter(|keeper| is_willing(keeper) && (urgent || fits(keeper))).collect();
            let memory_room = |keeper: &BufferId| self.lines.all[keeper].load.memory_room;
            others.sort_by_key(|keeper| {
                std::cmp::Reverse((has_it(keeper), fits(keeper), memory_room(keeper), room(keeper)))
            });
            places.extend(others.into_iter().take(needed - places.len()));
        }
        places
    }

    /// False if there is nowhere to take it from yet.
    fn order_copy(
        &mut self,
        tx: &TxKey,
        id: RecordId,
        place: BufferId,
        chain: &[BufferId],
        urgent: bool,
    ) -> bool {
        let spot = &self.lots.all[tx].records[&id];
        let mut sources: Vec<_> = spot.holders.iter().copied().collect();
        sources.sort_by_key(|source| {
            (self.is_suspect(*source), std::cmp::Reverse(chain.iter().position(|link| link == source)))
        });
        if spot.is_offered() {
            sources.retain(|&source| !self.is_suspect(source));
        } else if sources.is_empty() {
            return false;
        }
        let (item, from) = (
            Item { tx: tx.clone(), id, len: spot.len, anchor: spot.anchor },
            sources.into_iter().map(|source| self.peer(source)).collect(),
        );
        self.spot(tx, id).coming.insert(place, false);
        let load = &mut self.line(place).load;
        let room = if load.memory_room >= item.len { &mut load.memory_room } else { &mut load.spill_room };
        *room = room.saturating_sub(item.len);
        let priority =
            self.catalog().streams.get(&tx.lane.stream).map_or(0, |own| own.state.options.priority);
        self.tell(place, ToKeeper::Copy(Order { item, from, urgent, priority }));
        true
    }

    fn send_pulls(&mut self, tx: &TxKey, id: RecordId) {
        let spot = self.spot(tx, id);
        if spot.is_offered() {
            let due =
                spot.coming.iter_mut().filter_map(|(&keeper, pull)| std::mem::take(pull).then_some(keeper));
            for keeper in due.collect::<Vec<_>>() {
                self.send(id.client, ToClient::Pull { record: id.number, to: self.peer(keeper) });
            }
        }
    }

    fn answer_asker(&mut self, tx: &TxKey, record: RecordId) {
        let Some((id, _)) = self.spot(tx, record).asker.take() else { return };
        let Entry::Occupied(mut asker) = self.lots.askers.entry((record.client, id)) else { return };
        asker.get_mut().1 -= 1;
        if asker.get().1 == 0 {
            asker.remove();
            self.reply(record.client, id, Ok(Answer::Done));
        }
    }

    fn drop_copies(&mut self, tx: &TxKey, id: RecordId, holders: &[BufferId], all: bool) {
        for &holder in holders {
            self.spot(tx, id).holders.remove(&holder);
            self.tell(holder, ToKeeper::Drop { records: vec![id], manifest: None });
        }
        if all {
            self.lots.lot(tx).records.remove(&id);
        }
    }

    /// Whether a running job was told where its records are.
    pub(super) fn is_being_read(&self, tx: &TxKey) -> bool {
        self.lots.steps.get(tx).is_some_and(|&serial| self.is_draining(serial))
            || self.jobs.values().any(|purpose| matches!(purpose, Purpose::Digest(own, _) if own == tx))
    }

    pub(super) fn place_manifest(&mut self, tx: &TxKey) {
        let lot = &self.lots.all[tx];
        let Some(manifest) = lot.manifest.clone() else { return };
        let has_it = |keeper: &BufferId| lot.keepers.contains(keeper) || lot.storing.contains(keeper);
        let counted =
            lot.keepers.union(&lot.storing).filter(|keeper| self.lines.takers.binary_search(keeper).is_ok());
        let lacking = self.copies_needed().saturating_sub(counted.count());
        let anchor = ring::mix(tx.lane.group.0, tx.seq.count ^ tx.part);
        for keeper in
            self.lines.ring.chain(anchor).filter(|keeper| !has_it(keeper)).take(lacking).collect::<Vec<_>>()
        {
            self.lots.lot(tx).strays.remove(&keeper);
            self.lots.lot(tx).storing.insert(keeper);
            self.tell(keeper, ToKeeper::Store { tx: tx.clone(), manifest: manifest.clone() });
        }
    }
}
