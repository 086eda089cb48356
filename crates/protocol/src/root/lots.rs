//! Where each transaction's records and manifest are, as the keepers have reported it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use millpond_model::{BufferId, ClientId, Error, RecordId, Serial};

use crate::{catalog::TxKey, manifest::Manifest, peer::Item};

/// After the members have changed, drained steps wait this long for new copies: the job may be ending.
const CALM_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Lots {
    pub all: BTreeMap<TxKey, Lot>,
    /// The catalog's buffered steps, by transaction.
    pub steps: BTreeMap<TxKey, Serial>,
    /// Those that were undecided when they were last looked at.
    pub undecided: BTreeSet<TxKey>,
    /// What must be looked at now, and after `retry_at`. No record means all of the lot.
    pub due: BTreeSet<(TxKey, Option<RecordId>)>,
    pub later: BTreeSet<(TxKey, Option<RecordId>)>,
    /// Requests that wait for records to have their copies, each with its lot and how many still lack them. The lot
    /// may be decided: a client can offer records again until it hears of that.
    pub askers: BTreeMap<(ClientId, u64), (TxKey, usize)>,
    pub retry_at: Duration,
    pub calm_at: Duration,
}

#[derive(Default)]
pub(super) struct Lot {
    pub records: BTreeMap<RecordId, Spot>,
    pub manifest: Option<Arc<Manifest>>,
    /// Who has the manifest, and who has been sent it.
    pub keepers: BTreeSet<BufferId>,
    pub storing: BTreeSet<BufferId>,
    /// Who has been sent another edition of it, and who has one.
    pub sent: BTreeSet<BufferId>,
    pub strays: BTreeMap<BufferId, Arc<Manifest>>,
    /// Who is reading its copies through.
    pub checking: BTreeSet<BufferId>,
    /// The last damage that was found, and why the last copy could not be made.
    pub damage: Option<Error>,
    pub hindrance: Option<Error>,
}

pub(super) struct Spot {
    pub len: u64,
    pub anchor: u64,
    pub holders: BTreeSet<BufferId>,
    /// Who will have it, and whether its client has yet to be told to send it there.
    pub coming: BTreeMap<BufferId, bool>,
    /// Who could not take it, until when.
    pub refusers: BTreeMap<BufferId, Duration>,
    /// The request of its client's that waits for it, and whether that offers to send it.
    pub asker: Option<(u64, bool)>,
}

impl Spot {
    pub fn is_offered(&self) -> bool {
        self.asker.is_some_and(|asker| asker.1)
    }

    pub fn has_source(&self) -> bool {
        !self.holders.is_empty() || !self.coming.is_empty() || self.is_offered()
    }
}

impl Lot {
    /// From now on only this edition of the manifest counts. Returns it, if anyone has it.
    pub fn choose(&mut self, edition: u64) -> Option<&Manifest> {
        if let Some(other) = self.manifest.take_if(|manifest| manifest.edition() != edition) {
            self.strays
                .extend(std::mem::take(&mut self.keepers).into_iter().map(|keeper| (keeper, other.clone())));
            self.sent.append(&mut self.storing);
        }
        for (keeper, manifest) in self.strays.extract_if(.., |_, manifest| manifest.edition() == edition) {
            self.keepers.insert(keeper);
            self.manifest = Some(manifest);
        }
        self.manifest.as_deref()
    }

    pub fn is_held(&self, record: &RecordId) -> bool {
        self.records.get(record).is_some_and(|spot| !spot.holders.is_empty())
    }

    /// Whether every part of its step has a copy.
    pub fn is_whole(&self) -> bool {
        self.manifest
            .as_ref()
            .is_some_and(|manifest| manifest.records.iter().all(|record| self.is_held(record)))
    }

    /// Whether a record that nobody has is on its way there.
    pub fn awaits(&self, keeper: BufferId) -> bool {
        self.records.values().any(|spot| spot.holders.is_empty() && spot.coming.contains_key(&keeper))
    }

    pub fn is_at(&self, keeper: BufferId) -> bool {
        self.records.values().any(|spot| spot.holders.contains(&keeper))
    }
}

impl Lots {
    pub fn touch(&mut self, tx: &TxKey) {
        self.due.insert((tx.clone(), None));
    }

    pub fn touch_all(&mut self, now: Duration) {
        self.due.extend(self.all.keys().map(|tx| (tx.clone(), None)));
        self.calm_at = now + CALM_TIME;
    }

    pub fn lot(&mut self, tx: &TxKey) -> &mut Lot {
        if !self.all.contains_key(tx) {
            self.all.insert(tx.clone(), Lot::default());
            self.touch(tx);
        }
        self.all.get_mut(tx).expect("it was just made")
    }

    pub fn spot(&mut self, Item { tx, id, len, anchor }: Item) -> &mut Spot {
        self.due.insert((tx.clone(), Some(id)));
        let (holders, coming, refusers) = Default::default();
        self.lot(&tx).records.entry(id).or_insert(Spot {
            len,
            anchor,
            holders,
            coming,
            refusers,
            asker: None,
        })
    }

    pub fn expect(&mut self, keeper: BufferId, item: Item, pull: bool) {
        self.spot(item).coming.insert(keeper, pull);
    }

    pub fn have(&mut self, keeper: BufferId, item: Item) {
        let spot = self.spot(item);
        spot.coming.remove(&keeper);
        spot.holders.insert(keeper);
    }

    /// A client waits for a record's copies. `offered` if it can send the record.
    pub fn ask(&mut self, item: Item, id: u64, offered: bool) {
        self.askers.entry((item.id.client, id)).or_insert_with(|| (item.tx.clone(), 0)).1 += 1;
        let spot = self.spot(item);
        spot.asker = Some((id, offered));
        // Word to send it may have been lost with the client's last connection.
        spot.coming.values_mut().for_each(|pull| *pull = offered && spot.holders.is_empty());
    }

    pub fn have_manifest(&mut self, keeper: BufferId, tx: TxKey, manifest: Arc<Manifest>) {
        let lot = self.lot(&tx);
        if lot.manifest.get_or_insert_with(|| manifest.clone()).edition() == manifest.edition() {
            lot.keepers.insert(keeper);
        } else {
            lot.strays.insert(keeper, manifest);
        }
        self.touch(&tx);
    }

    /// It may have been told to drop it since, or have been sent another edition.
    pub fn stored(&mut self, keeper: BufferId, tx: &TxKey, edition: u64) {
        let is_current = |lot: &&mut Lot| lot.manifest.as_ref().is_some_and(|own| own.edition() == edition);
        if let Some(lot) = self.all.get_mut(tx).filter(is_current)
            && lot.storing.remove(&keeper)
        {
            lot.keepers.insert(keeper);
        }
    }

    pub fn checked(&mut self, keeper: BufferId, tx: &TxKey) {
        self.all.get_mut(tx).into_iter().for_each(|lot| _ = lot.checking.remove(&keeper));
    }

    pub fn forget_keeper(&mut self, keeper: BufferId) {
        for (tx, lot) in &mut self.all {
            for set in [&mut lot.keepers, &mut lot.storing, &mut lot.sent, &mut lot.checking] {
                set.remove(&keeper);
            }
            lot.strays.remove(&keeper);
            for spot in lot.records.values_mut() {
                spot.holders.remove(&keeper);
                spot.coming.remove(&keeper);
            }
            self.due.insert((tx.clone(), None));
        }
    }

    /// Its requests will come again, or never.
    pub fn forget_asker(&mut self, client: ClientId) {
        for (_, (tx, _)) in self.askers.extract_if((client, 0)..=(client, u64::MAX), |_, _| true) {
            let lot = self.all.get_mut(&tx).expect("a lot that goes answers its askers");
            let own = RecordId { client, number: 0 }..=RecordId { client, number: u64::MAX };
            lot.records.range_mut(own).for_each(|(_, spot)| spot.asker = None);
        }
    }
}

#[cfg(test)]
mod tests {
    use millpond_model::GroupId;

    use super::*;
    use crate::{catalog::LaneKey, vote::Seq};

    #[test]
    fn a_client_that_goes_offers_nothing_more_to_a_lot_that_is_decided() {
        let tx = TxKey::new(LaneKey { group: GroupId(1), stream: "s".into() }, Seq::default());
        let [gone, other] = [1, 2].map(|client| RecordId { client: ClientId(client), number: 0 });
        let mut lots = Lots::default();
        [gone, other]
            .into_iter()
            .for_each(|id| lots.ask(Item { tx: tx.clone(), id, len: 8, anchor: 0 }, 7, true));
        lots.due.clear();
        lots.forget_asker(gone.client);
        assert_eq!([gone, other].map(|id| lots.all[&tx].records[&id].has_source()), [false, true]);
        assert!(lots.askers.keys().eq([&(other.client, 7)]));
    }
}
