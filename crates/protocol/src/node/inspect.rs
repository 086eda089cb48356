//! Looks into a log from outside, for the simulator's checkers.

use std::sync::Arc;

use millpond_model::{BufferId, ClientId, ClusterId, RecordId, Result, StepKey, StoredRecord, bail};

use super::{Buffer, Node};
use crate::{
    catalog::{TxKey, replica::Replica},
    keeper::{self, Condition},
    manifest::Manifest,
    table::chart::Chart,
};

/// One voter's catalog at one moment.
pub struct CatalogView<'a> {
    kept: &'a keeper::State,
    replica: &'a Replica,
}

/// Names the transaction of a step.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lot(TxKey);

/// What one log has of steps.
#[derive(Clone, Copy)]
pub struct Holdings<'a>(&'a keeper::State);

impl Holdings<'_> {
    pub fn manifests(&self) -> impl Iterator<Item = (Lot, &Arc<Manifest>)> {
        self.0.manifests.iter().map(|(tx, manifest)| (Lot(tx.clone()), manifest))
    }

    pub fn manifest(&self, lot: &Lot) -> Option<Arc<Manifest>> {
        self.0.manifests.get(&lot.0).cloned()
    }

    pub fn record(&self, id: &RecordId) -> Option<StoredRecord> {
        self.0.stored(id)
    }

    /// The transaction of each record, manifest and vote.
    pub fn lots(&self) -> impl Iterator<Item = Lot> {
        let held = self.0.records.values().filter(|record| record.condition == Condition::Held);
        let others = self.0.manifests.keys().chain(self.0.votes.keys().map(|key| &key.0));
        held.map(|record| &record.item.tx).chain(others).map(|tx| Lot(tx.clone()))
    }
}

impl CatalogView<'_> {
    pub fn cluster(&self) -> Option<ClusterId> {
        self.kept.cluster
    }

    /// Its generation and its place in that. Equal positions have equal catalogs.
    pub fn position(&self) -> (u64, u64) {
        (self.replica.generation, self.replica.applied.index)
    }

    pub fn steps(&self) -> impl Iterator<Item = StepKey> {
        self.replica.catalog.streams.iter().flat_map(|(name, stream)| {
            let steps = stream.steps.iter();
            steps.map(|(&number, entry)| StepKey { stream: name.clone(), number, serial: entry.serial })
        })
    }

    /// The steps that wait for other stores, each with whether only the journal told of it.
    pub fn prepared(&self) -> impl Iterator<Item = (&StepKey, bool)> {
        let joints = self.replica.catalog.in_doubt();
        joints.flat_map(|shared| shared.joint.steps.iter().map(|(step, _)| (step, shared.tx.is_none())))
    }

    pub fn charts(&self) -> impl Iterator<Item = &Arc<Chart>> {
        self.replica.catalog.tables.all.values().map(|table| &table.chart)
    }

    pub fn has_files(&self) -> bool {
        !self.replica.catalog.files.names.is_empty()
    }

    pub fn has_client(&self, client: ClientId) -> bool {
        self.replica.catalog.roster.clients.contains_key(&client)
    }

    pub fn lot_of(&self, step: &StepKey) -> Option<Lot> {
        Some(Lot(self.replica.catalog.buffered.get(&step.serial)?.tx.clone()))
    }

    /// Whether the step lacks just what this manifest of its transaction does.
    pub fn is_edition_of(&self, step: &StepKey, manifest: &Manifest) -> bool {
        self.replica.catalog.buffered.get(&step.serial).is_some_and(|own| own.edition == manifest.edition())
    }

    pub fn members(&self) -> impl Iterator<Item = BufferId> {
        self.replica.catalog.members.all.keys().copied()
    }

    /// The members that a transaction has retired.
    pub fn retiring(&self) -> impl Iterator<Item = BufferId> {
        self.replica.catalog.members.retiring.iter().copied()
    }

    pub fn holdings(&self) -> Holdings<'_> {
        Holdings(self.kept)
    }

    /// How many members have been declared dead.
    pub fn deaths(&self) -> u64 {
        self.replica.catalog.members.deaths
    }

    /// Whether the next `resume` will warn.
    pub fn has_losses(&self) -> bool {
        !self.replica.catalog.losses.is_empty()
    }

    pub fn followers_of(&self, client: ClientId) -> usize {
        let readers = self.replica.catalog.streams.values().flat_map(|stream| stream.readers.values());
        readers.filter(|reader| reader.client == Some(client)).count()
    }
}

impl Node {
    /// How many entries its copy of the catalog has applied.
    pub fn catalog_entries(&self) -> u64 {
        self.office.replica().map_or(0, |replica| replica.applied.index)
    }
}

impl Buffer {
    /// Applies one more frame, and shows `observe` each state of the catalog on the way.
    pub fn apply(&mut self, frame: &[u8], mut observe: impl FnMut(CatalogView)) -> Result<()> {
        self.apply_observed(frame, |kept, replica| observe(CatalogView { kept, replica }))
    }

    pub fn catalog(&self) -> Option<CatalogView<'_>> {
        self.replica.as_ref().map(|replica| CatalogView { kept: &self.kept, replica })
    }

    pub fn holdings(&self) -> Holdings<'_> {
        Holdings(&self.kept)
    }

    /// How many holds and pins a client has.
    pub fn claims_of(&self, client: ClientId) -> usize {
        self.kept.clients.get(&client).map_or(0, |client| client.holds.len() + client.pins.len())
    }

    /// Checks that every byte of the pool has exactly one use, and that all counts are right.
    pub fn audit(&self) -> Result<()> {
        let state = &self.kept;
        let leases = state.clients.values().flat_map(|client| client.leased.iter());
        let records =
            state.records.values().filter_map(|record| record.memory.map(|at| at..at + record.item.len));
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
        for (id, record) in &state.records {
            let pins = state.clients.values().flat_map(|client| client.pins.values().flatten());
            let is_done_with = matches!(record.condition, Condition::Dropped | Condition::Spoiled);
            if pins.filter(|pinned| *pinned == id).count() != record.pins as usize
                || (is_done_with && !state.loose.contains(id))
                || (record.viewed && !state.clients.contains_key(&id.client))
            {
                bail!(Corrupt, "{id:?} has other users than it says: {record:?}");
            }
        }
        for (&number, file) in &state.files {
            let inside =
                state.records.values().filter(|record| record.filed.is_some_and(|filed| filed.0 == number));
            if inside.count() as u64 != file.records {
                bail!(Corrupt, "file {number} has other records than it says: {file:?}");
            }
        }
        let catalog = self.replica.iter().map(|replica| &replica.catalog);
        match catalog
            .flat_map(|own| own.lanes.keys().find(|lane| !own.roster.groups.contains_key(&lane.group)))
            .next()
        {
            Some(lane) => bail!(Corrupt, "{lane:?} has outlived its group"),
            None => Ok(()),
        }
    }
}
