//! Records that the client can still send: those in its own pool, and those in its home's that lack their copies.
//! So the death of a server costs its clients nothing.

use std::{collections::BTreeMap, sync::Arc};

use millpond_model::Extent;
use rangemap::RangeSet;

use super::{Residence, Session, Taker};
use crate::message::{Answer, Batch, Handed, Request};

/// Extents of the client's own pool have this added to their offsets.
pub const OWN_POOL_OFFSET: u64 = 1 << 62;

pub(super) struct Retention {
    pub own_capacity: u64,
    pub own_free: RangeSet<u64>,
    records: BTreeMap<u64, Retained>,
}

struct Retained {
    extent: Extent,
    /// Its request has not been answered.
    wanted: bool,
    sending: u32,
}

impl Retention {
    pub fn new(own_capacity: u64) -> Self {
        let own_free = std::iter::once(OWN_POOL_OFFSET..OWN_POOL_OFFSET + own_capacity).collect();
        Self { own_capacity, own_free, records: BTreeMap::new() }
    }

    pub fn has(&self, record: u64) -> bool {
        self.records.contains_key(&record)
    }
}

impl Session {
    pub(super) fn hand_over(&mut self, Batch { lane, seq, part, records }: Batch) {
        if self.is_past(&lane, seq) {
            for &Handed { number, extent, .. } in &records {
                self.retention.records.insert(number, Retained { extent, wanted: false, sending: 0 });
            }
            return self.let_go(records.iter().map(|record| record.number));
        }
        let (resident, retained) = (self.is_resident(), self.has_company());
        let (shared, own): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| resident && record.extent.offset < OWN_POOL_OFFSET);
        for record in own.iter().chain(shared.iter().filter(|_| retained)) {
            self.retention
                .records
                .insert(record.number, Retained { extent: record.extent, wanted: true, sending: 0 });
        }
        if !shared.is_empty() {
            let batch = Batch { lane: lane.clone(), seq, part, records: shared };
            self.send(Request::Hand { batch, retained }, Taker::Retention);
        }
        if !own.is_empty() {
            self.send(Request::Announce(Batch { lane, seq, part, records: own }), Taker::Retention);
        }
    }

    /// Where a record is that a server has asked for. It stays as it is until [`Self::end_send`].
    pub fn begin_send(&mut self, record: u64) -> Option<Extent> {
        let retained = self.retention.records.get_mut(&record).filter(|retained| retained.wanted)?;
        retained.sending += 1;
        Some(retained.extent)
    }

    /// The size of a record that it still has, or 0.
    pub fn retained_bytes(&self, record: u64) -> u64 {
        self.retention.records.get(&record).map_or(0, |retained| retained.extent.len)
    }

    pub fn end_send(&mut self, record: u64) {
        self.retention.records.get_mut(&record).expect("it is being sent").sending -= 1;
        self.let_go([record]);
    }

    pub(super) fn stop_retaining(&mut self, request: &Request) {
        if let Request::Hand { batch, retained: true } | Request::Announce(batch) = request {
            for record in &batch.records {
                self.retention.records.entry(record.number).and_modify(|retained| retained.wanted = false);
            }
            self.let_go(batch.records.iter().map(|record| record.number));
        }
    }

    /// Frees the pages of those of these records that nothing needs any more.
    pub(super) fn let_go(&mut self, records: impl IntoIterator<Item = u64>) {
        let mut unviewed = Vec::new();
        for number in records.into_iter().filter(|number| !self.views.contains_key(number)) {
            let is_done = |_: &u64, retained: &mut Retained| !retained.wanted && retained.sending == 0;
            match self.retention.records.extract_if(number..=number, is_done).next() {
                Some((_, done)) if done.extent.offset >= OWN_POOL_OFFSET => {
                    self.retention.own_free.insert(done.extent.range())
                }
                Some(_) => unviewed.push(number),
                None => {}
            }
        }
        self.tell_unviewed(unviewed);
    }

    pub(super) fn tell_unviewed(&mut self, records: Vec<u64>) {
        if !records.is_empty() && self.is_resident() && self.broken.is_none() {
            self.post(Request::Unview(records));
        }
    }

    /// Its new home knows nothing of the old one's pool. What it still retains there, it now announces.
    pub(super) fn move_house(&mut self) {
        if self.residence != Residence::Free {
            self.residence = Residence::Remote;
        }
        let mut moot = Vec::new();
        for (&id, (request, _)) in &mut self.open {
            match &**request {
                Request::Hand { batch, retained: true } => {
                    *request = Arc::new(Request::Announce(batch.clone()))
                }
                Request::Hand { .. } | Request::GiveBack(_) | Request::Unview(_) => {
                    moot.push((id, Answer::Done))
                }
                Request::Lease(_) => moot.push((id, Answer::Leased(Vec::new()))),
                Request::Pin(records) => moot.push((id, Answer::Pinned(vec![None; records.len()]))),
                _ => {}
            }
        }
        moot.into_iter().for_each(|(id, answer)| self.answered(id, Ok(answer)));
        self.lease.free.clear();
    }
}
