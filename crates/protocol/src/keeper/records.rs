//! A record's life in this log, from being handed over to being swept.

use std::collections::BTreeSet;

use millpond_model::{ClientId, Error, Extent, RecordId, Result, bail};

use super::{Condition, Entry, Keeper, Purpose};
use crate::{
    catalog::TxKey,
    message::{Batch, Handed},
    node::Job,
    peer::{Item, Lack, ToRoot},
    ring,
};

impl Keeper {
    pub(super) fn take_records(&mut self, client: ClientId, batch: &Batch, retained: bool) -> Result<()> {
        self.check_leased(client, batch.records.iter().map(|record| record.extent))?;
        let ids: BTreeSet<_> =
            batch.records.iter().map(|record| RecordId { client, number: record.number }).collect();
        if ids.len() != batch.records.len() || ids.iter().any(|id| self.state.records.contains_key(id)) {
            bail!(Invalid, "a record's number is in use");
        }
        let admission = self.admission(client);
        let tx = TxKey { lane: admission.seats.in_lane(&batch.lane).0, seq: batch.seq, part: batch.part };
        for &Handed { number, extent, viewed } in &batch.records {
            let id = RecordId { client, number };
            let anchor = ring::anchor(admission.placement, self.state.buffer, id);
            let item = Item { tx: tx.clone(), id, len: extent.len, anchor };
            self.log(Entry::Handed { item: item.clone(), offset: extent.offset, viewed: viewed || retained });
            self.tell_root(ToRoot::Expecting { item, pull: false });
            self.run(Job::Checksum(extent), Purpose::Checksum, vec![id]);
        }
        Ok(())
    }

    /// Goes on with, or gives up, what a dead server's jobs had begun.
    pub(super) fn take_over_records(&mut self) {
        let unchecked = self.state.records.values().filter(|record| record.checksums.is_none());
        for record in unchecked.cloned().collect::<Vec<_>>() {
            let (id, len) = (record.item.id, record.item.len);
            match (record.condition, record.memory) {
                (Condition::Held, Some(offset)) => {
                    self.run(Job::Checksum(Extent { offset, len }), Purpose::Checksum, vec![id]);
                }
                _ => self.log(Entry::Judged(id, Condition::Spoiled)),
            }
        }
        self.remove_empty_files();
    }

    pub(super) fn checksummed(&mut self, id: RecordId, checksums: Vec<u32>) {
        self.log(Entry::Checksummed { record: id, checksums });
        let record = &self.state.records[&id];
        if record.is_whole() {
            self.tell_root(ToRoot::Have(record.item.clone()));
        }
    }

    pub(super) fn unview(&mut self, id: RecordId) {
        if self.state.records.get(&id).is_some_and(|record| record.viewed) {
            self.log(Entry::Unviewed(id));
        }
    }

    pub(super) fn drop_record(&mut self, id: RecordId) {
        self.cancel_intake(id);
        match self.state.records.get(&id).map(|record| record.condition) {
            Some(Condition::Held) => self.log(Entry::Judged(id, Condition::Dropped)),
            Some(Condition::Incoming) => self.log(Entry::Judged(id, Condition::Spoiled)),
            _ => {}
        }
    }

    pub(super) fn check(&mut self, tx: Option<TxKey>, records: Vec<RecordId>) {
        let (records, stored) =
            records.into_iter().filter_map(|id| Some((id, self.state.stored(&id)?))).unzip();
        self.run(Job::Check(stored), Purpose::Check(tx), records);
    }

    pub(super) fn checked(&mut self, tx: Option<TxKey>, records: &[RecordId], damage: Vec<(usize, Error)>) {
        for (position, error) in damage {
            let record = records[position];
            let tx = self.state.records[&record].item.tx.clone();
            self.log(Entry::Judged(record, Condition::Spoiled));
            self.tell_root(ToRoot::Lack { tx, record, why: Lack::Rotten(error) });
        }
        tx.into_iter().for_each(|tx| self.tell_root(ToRoot::Checked(tx)));
    }

    /// Space is reused only when no job, reader or view is on it.
    pub(super) fn sweep(&mut self) {
        let unused: Vec<_> = self.state.loose.iter().copied().filter(|id| self.is_idle(id)).collect();
        let frees_a_file = unused.iter().any(|id| self.state.records[id].filed.is_some());
        unused.into_iter().for_each(|id| self.log(Entry::Swept(id)));
        if frees_a_file {
            self.remove_empty_files();
        }
    }

    pub(super) fn is_idle(&self, id: &RecordId) -> bool {
        let record = &self.state.records[id];
        !record.viewed && record.pins == 0 && !self.busy.contains_key(id)
    }
}
