//! What the next journal record holds of transactions that are more than one step.

use std::collections::{BTreeMap, BTreeSet};

use millpond_model::{Serial, StepKey};

use super::Root;
use crate::{
    catalog::{Phase, Unit},
    deal::Deed,
    journal::{Change, Marks},
    node::Sabotage,
};

const BATCH_UNITS_MAX: usize = 64;

impl Root {
    fn is_undrained(&self, step: &StepKey) -> bool {
        self.drain.undrained.get(&step.stream).is_some_and(|steps| steps.contains_key(&step.serial))
    }

    /// Widens a batch until it has all or nothing of each unit, and returns the units that it has.
    ///
    /// Units that are `due` join it. So do those with deeds, which old steps wait for.
    pub(super) fn widen(&self, batch: &mut BTreeSet<Serial>, due: impl Fn(&String) -> bool) -> Vec<u64> {
        let mut left: BTreeMap<_, _> = self.catalog().units.iter().map(|(&id, unit)| (id, unit)).collect();
        let is_wanted = |unit: &Unit| {
            unit.joint.is_some()
                || !unit.deeds.is_empty()
                || !unit.files.is_empty()
                || (unit.tables.is_empty() && !unit.steps.iter().any(|step| self.is_undrained(step)))
                || unit.steps.iter().any(|step| due(&step.stream))
        };
        // Only as far as the batch goes, which keeps it within its limits.
        let first_left_out = (self.drain.undrained.iter().filter(|(name, _)| due(name)))
            .filter_map(|(_, steps)| steps.keys().find(|serial| !batch.contains(serial)).copied())
            .min();
        let is_near = |unit: &Unit| {
            unit.steps.first().zip(first_left_out).is_none_or(|(step, left_out)| step.serial < left_out)
        };
        let wanted = left.iter().filter(|(_, unit)| is_wanted(unit) && is_near(unit)).take(BATCH_UNITS_MAX);
        let (mut joining, mut units): (Vec<u64>, _) = (wanted.map(|(&id, _)| id).collect(), Vec::new());
        // A cut has every transaction so far that writes tables.
        joining.extend(
            left.iter()
                .filter(|(_, unit)| self.is_cutting_tables() && !unit.tables.is_empty())
                .map(|(&id, _)| id),
        );
        loop {
            let is_begun = |unit: &Unit| unit.steps.iter().any(|step| batch.contains(&step.serial));
            joining.extend(left.iter().filter(|(_, unit)| is_begun(unit)).map(|(&id, _)| id));
            // Those with files drain all together.
            let has_files = |id: &u64| !self.catalog().units[id].files.is_empty();
            if joining.iter().any(has_files) {
                joining.extend(left.keys().copied().filter(has_files));
            }
            if joining.is_empty() {
                return units;
            }
            for (id, unit) in joining.drain(..).filter_map(|id| left.remove_entry(&id)) {
                units.push(id);
                // A step that has been displaced counts as there once what displaced it is.
                let written = unit.steps.iter().filter(|step| !self.drain.directory.has(step));
                let written = written.map(|step| (step, self.is_undrained(step).then_some(step.serial)));
                let touched = unit.deeds.iter().filter_map(Deed::step).filter(|step| self.is_undrained(step));
                for (step, last) in written.chain(touched.map(|step| (step, Some(step.serial)))) {
                    let earlier = self.drain.undrained.get(&step.stream).into_iter().flat_map(BTreeMap::keys);
                    batch.extend(earlier.take_while(|&&serial| last.is_none_or(|last| serial <= last)));
                }
            }
        }
    }

    pub(super) fn deeds_of<'a>(&'a self, units: &'a [u64]) -> impl Iterator<Item = &'a Deed> {
        units.iter().flat_map(|id| &self.catalog().units[id].deeds)
    }

    /// Of a step in the directory, with the claimants whose transactions have yet to drain.
    pub(super) fn marks_of(&self, step: &StepKey) -> Marks {
        let stored = self.drain.directory.streams[&step.stream].marks.get(&step.number);
        let mut marks = stored.cloned().unwrap_or_default();
        for deed in self.catalog().units.values().flat_map(|unit| &unit.deeds) {
            if let Deed::Have(own, by) = deed
                && own == step
            {
                marks.had.insert(by.clone());
            }
        }
        marks
    }

    /// `batch` is published in the same record.
    pub(super) fn marks(&self, units: &[u64], batch: &[StepKey]) -> Vec<Change> {
        let mark = |deed: &Deed| {
            let step = deed.step().filter(|step| self.drain.directory.has(step) || batch.contains(step))?;
            let name = if let Deed::Have(_, name) = deed { Some(name.clone()) } else { None };
            Some(Change::MarkStep(step.clone(), name))
        };
        self.deeds_of(units).filter_map(mark).collect()
    }

    /// The steps that must stay in the directory, since a result that was made from them has yet to arrive in this
    /// one, other than with `units`, or in another store's.
    pub(super) fn spoken_for(&self, units: &[u64]) -> BTreeSet<Serial> {
        let catalog = self.catalog();
        let own =
            catalog.units.iter().filter(|(id, _)| !units.contains(id)).flat_map(|(_, unit)| &unit.deeds);
        let shared = catalog.joints.values().filter(|shared| shared.phase != Phase::Over);
        let deeds = own.chain(shared.flat_map(|shared| &shared.joint.deeds));
        let steps = deeds.filter_map(Deed::step).filter(|_| !self.breaks(Sabotage::Removal));
        steps.map(|step| step.serial).collect()
    }

    /// Prepares the joint transactions that are in doubt, and forgets those that are over.
    pub(super) fn joint_changes(&self) -> Vec<Change> {
        let (catalog, directory, mut changes) = (self.catalog(), &self.drain.directory, Vec::new());
        let mut needed = BTreeSet::new();
        for (&id, shared) in &catalog.joints {
            let steps =
                || shared.joint.steps.iter().map(|(step, _)| step).filter(|step| !directory.has(step));
            match (shared.phase, directory.joints.contains_key(&id)) {
                (Phase::InDoubt, false)
                    if steps().all(|step| self.is_ready(step))
                        && self.is_in_cut(shared.joint.deeds.iter()) =>
                {
                    changes.push(Change::Joint(id, Some(shared.joint.clone())));
                    changes.extend(steps().cloned().map(Change::Prepare));
                }
                (Phase::Over, true) => changes.push(Change::Joint(id, None)),
                _ => {}
            }
            needed.extend(steps().filter(|_| shared.phase == Phase::InDoubt));
        }
        let unused = directory.prepared.iter().filter(|step| !needed.contains(step) && !catalog.lists(step));
        changes.extend(unused.cloned().map(Change::Discard));
        changes
    }
}
