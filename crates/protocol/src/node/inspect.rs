//! Looks into a log from outside, for the simulator's checkers.

use std::collections::BTreeMap;

use millpond_model::{ClientId, RecordId, Result, StepKey, bail};

use super::{
    Buffer, Source,
    state::{Entry, Owner},
};
use crate::{catalog::Effect, codec};

impl Buffer {
    /// Applies one more frame, and shows `observe` each state of the catalog on the way.
    pub fn apply(&mut self, frame: &[u8], mut observe: impl FnMut(&Self)) -> Result<()> {
        for entry in codec::decode::<Vec<Entry>>("the node-local log", frame)? {
            let (shown, mut effects) =
                (matches!(entry, Entry::Catalog(_) | Entry::Settled { .. }), Vec::new());
            self.0.apply(entry, &mut effects);
            // A new step gets its records from the next entry.
            if shown && !effects.iter().any(|effect| matches!(effect, Effect::Committed { .. })) {
                observe(self);
            }
        }
        Ok(())
    }

    /// The steps that the catalog lists.
    pub fn steps(&self) -> impl Iterator<Item = StepKey> {
        self.0.replica.catalog.streams.iter().flat_map(|(name, stream)| {
            let steps = stream.steps.iter();
            steps.map(|(&number, entry)| StepKey { stream: name.clone(), number, serial: entry.serial })
        })
    }

    /// Where a step's bytes are, if they are in the buffer.
    pub fn source(&self, step: &StepKey) -> Option<Source> {
        let manifest = self.0.buffered.get(&step.serial)?.manifest.clone();
        let records = manifest.records.iter().map(|id| self.0.records.get(id)?.stored());
        Some(Source { records: records.collect::<Option<_>>()?, manifest })
    }

    /// How many holds, pins and followers a client has.
    pub fn claims_of(&self, client: ClientId) -> usize {
        let readers = self.0.replica.catalog.streams.values().flat_map(|stream| stream.readers.values());
        self.0.holds.keys().filter(|(holder, _)| *holder == client).count()
            + readers.filter(|reader| reader.client == Some(client)).count()
    }

    /// Checks that every byte of the pool has exactly one use, and every record the owner that it names.
    pub fn audit(&self) -> Result<()> {
        let state = &self.0;
        let leases = state.clients.values().flat_map(|client| client.leased.iter());
        let records = state.records.values().filter_map(|record| record.memory.map(|at| at..at + record.len));
        let mut ranges: Vec<_> = state.free.iter().chain(leases).cloned().chain(records).collect();
        ranges.sort_by_key(|range| range.start);
        if ranges.iter().try_fold(0, |at, range| (range.start == at).then_some(range.end))
            != Some(state.grown_bytes)
        {
            bail!(
                Corrupt,
                "the uses of the pool, {ranges:?}, do not add up to its {} bytes",
                state.grown_bytes
            );
        }

        let voted = state.pending.values().flat_map(BTreeMap::values).flat_map(|pending| pending.records());
        let committed = state.buffered.values().flat_map(|step| step.manifest.records.iter().copied());
        let mut owners: BTreeMap<RecordId, _> =
            voted.map(|id| (id, Owner::Vote)).chain(committed.map(|id| (id, Owner::Step))).collect();
        for (id, record) in &state.records {
            let owned = match (record.owner, owners.remove(id)) {
                (Owner::Client, None) => state.clients.contains_key(&id.client),
                (Owner::Nobody, None) => state.loose.contains(id),
                (named, found) => Some(named) == found,
            };
            let pins = state.holds.values().flat_map(|hold| &hold.pinned).filter(|pinned| *pinned == id);
            if !owned || pins.count() != record.pins as usize {
                bail!(Corrupt, "{id:?} has other owners or pins than it says: {record:?}");
            }
        }
        if let Some((id, owner)) = owners.first_key_value() {
            bail!(Corrupt, "{id:?} of a {owner:?} is missing");
        }
        if let Some(lane) =
            state.replica.catalog.lanes.keys().find(|lane| !state.groups.contains_key(&lane.group))
        {
            bail!(Corrupt, "{lane:?} has outlived its group");
        }
        Ok(())
    }
}
