//! Decides what the next journal record holds.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
};

use millpond_model::{DrainMode, Keep, Serial, StepKey};

use super::{Root, files::Scope, lines::Leave};
use crate::{
    catalog::{Cause, Floor},
    deal::Deed,
    journal::{Change, Flow, StepEntry},
    message::Request,
    node::Sabotage,
    peer::Pressure,
};

const BATCH_STEPS_MAX: usize = 64;
const BATCH_BYTES_MAX: u64 = 256 << 20;
/// Lazy streams drain too when this many steps are undrained, since each has a manifest in the log.
const LAZY_STEPS_MAX: usize = 4096;

impl Root {
    /// With the units that the record shows. `None` while it waits for the snapshots of tables.
    pub(super) fn plan(&mut self) -> Option<(Vec<Change>, Vec<u64>)> {
        self.is_cut_complete().then_some(())?;
        let mut removals = self.removals();
        if self.drain.is_wary {
            removals.extend(self.plan_files(&[], Scope::Removals));
        }
        if !removals.is_empty() {
            self.drop_cut();
            return Some((removals, Vec::new()));
        }
        let (batch, units) = self.batch();
        let (mut batch, mut units) = self.readable(batch, units);
        let writes_tables = |id: &u64| !self.catalog().units[id].tables.is_empty();
        let needs_cut = units.iter().any(writes_tables);
        if self.is_cutting_tables() {
            if self.catalog().units.keys().any(|id| writes_tables(id) && !units.contains(id)) {
                self.drop_cut();
            }
        } else if self.begin_cut(needs_cut) {
            return None;
        } else if needs_cut {
            self.leave_out(&mut batch, &std::mem::take(&mut units), None);
        }
        Some((self.record(&batch, &units), units))
    }

    /// These go alone: they need no room, and their numbers may be about to be published again.
    fn removals(&self) -> Vec<Change> {
        let staying = self.spoken_for(&[]);
        let mut changes = self.obsolete(self.drain.changed.iter(), &staying);
        changes.extend(self.table_removals());
        if changes.is_empty() && self.drain.is_wary {
            changes.extend(self.drain.changed.iter().flat_map(|name| self.retractions(name, &[], &staying)));
        }
        // It goes ahead of all that the others did without that server.
        let death = self.catalog().death;
        changes.extend((death > self.drain.directory.death).then_some(Change::Death(death)));
        let has_files = self.catalog().files.opened_to_write > 0;
        changes.extend((has_files && !self.drain.directory.has_files).then_some(Change::HasFiles));
        changes
    }

    fn record(&mut self, batch: &[StepKey], units: &[u64]) -> Vec<Change> {
        let files =
            self.plan_files(units, if self.needs_everything() { Scope::Everything } else { Scope::Due });
        let touched = self.deeds_of(units).filter_map(Deed::step).chain(batch).map(|step| &step.stream);
        let streams: BTreeSet<_> = self.drain.changed.iter().chain(touched).collect();
        let mut changes: Vec<_> = streams.iter().filter_map(|name| self.state_change(name, batch)).collect();
        changes.extend(batch.iter().map(|step| {
            let StepEntry { bytes, partial, .. } = self.entry_of(step);
            Change::Publish {
                step: step.clone(),
                bytes,
                partial,
                prepared: self.drain.directory.prepared.contains(step),
            }
        }));
        changes.extend(self.table_changes());
        changes.extend(files);
        changes.extend(self.marks(units, batch));
        // After the publishes: an old step leaves only when what displaces it, or was made from it, has arrived.
        let staying = self.spoken_for(units);
        changes.extend(self.obsolete(streams.iter().copied(), &staying));
        changes.extend(streams.iter().flat_map(|name| self.retractions(name, batch, &staying)));
        changes.extend(self.joint_changes());
        // Every stream has now been looked at. Those that the record touches are looked at again after it.
        self.stirred |= !std::mem::take(&mut self.drain.changed).is_empty();
        changes
    }

    fn entry_of(&self, step: &StepKey) -> StepEntry {
        self.catalog().streams[&step.stream].steps[&step.number]
    }

    fn obsolete<'a>(
        &self,
        streams: impl Iterator<Item = &'a String>,
        staying: &BTreeSet<Serial>,
    ) -> Vec<Change> {
        let (catalog, held, mut changes) = (self.catalog(), LazyCell::new(|| self.held()), Vec::new());
        let is_held =
            |serial| !self.is_dissolving() && (self.guests.may_hold_more() || held.contains(&serial));
        for (step, _) in streams.flat_map(|name| self.unlisted_in_directory(name)) {
            let cause = catalog.cut_of(&step.stream, step.number, step.serial).map(|cut| cut.cause);
            let is_due = match cause {
                _ if catalog.find(&step.stream, Some(step.number)).is_some() => true,
                Some(Cause::Deed) => !staying.contains(&step.serial) && !is_held(step.serial),
                cause => cause.is_some(),
            };
            changes.extend(is_due.then_some(Change::Retract { step, damaged: cause == Some(Cause::Damage) }));
        }
        changes
    }

    /// Whether what is lazy must drain too.
    fn needs_everything(&self) -> bool {
        let needs_drain = |line: &super::lines::Line| {
            line.load.pressure == Pressure::Full
                || (line.entrant.card.embedded && matches!(line.leave, Leave::Asked(..)))
        };
        self.is_stopping()
            || self.lines.all.values().any(needs_drain)
            || self.drain.backlog_steps() > LAZY_STEPS_MAX
    }

    /// The oldest undrained steps of the streams that are due, in commit order, and the units among them.
    fn batch(&self) -> (Vec<StepKey>, Vec<u64>) {
        let everything = self.needs_everything();
        let asked = |name: &String| {
            self.waiting.iter().any(|waiting| match &*waiting.request {
                Request::Drain { step } => step.as_ref().is_none_or(|(stream, _)| stream == name),
                _ => waiting.wants_drain,
            })
        };
        let eager = |name: &String| {
            self.catalog()
                .streams
                .get(name)
                .is_none_or(|stream| stream.state.options.drain == DrainMode::Eager)
        };
        let is_due =
            |name: &String| everything || eager(name) || asked(name) || self.drain.ailing.contains(name);
        let due = self.drain.undrained.iter().filter(|(name, _)| is_due(name));
        let mut serials: Vec<_> =
            due.flat_map(|(_, steps)| steps.keys().take(BATCH_STEPS_MAX)).copied().collect();
        serials.sort_unstable();
        // A directory that refused a batch may have room for one step.
        serials.truncate(if self.drain.is_wary { 1 } else { BATCH_STEPS_MAX });
        let (buffered, mut total) = (&self.catalog().buffered, 0u64);
        let within = serials.into_iter().enumerate().take_while(|(position, serial)| {
            total = total.saturating_add(buffered[serial].bytes);
            *position == 0 || total <= BATCH_BYTES_MAX
        });
        let mut batch = within.map(|(_, serial)| serial).collect();
        let units = self.widen(&mut batch, is_due);
        (batch.iter().map(|serial| buffered[serial].key.clone()).collect(), units)
    }

    /// Whether a drain could write or move the step now.
    pub(super) fn is_ready(&self, step: &StepKey) -> bool {
        let lot = self.catalog().buffered.get(&step.serial).and_then(|step| self.lots.all.get(&step.tx));
        self.drain.directory.prepared.contains(step)
            || lot.is_some_and(|lot| lot.checking.is_empty() && lot.is_whole())
    }

    /// The batch up to its first step that cannot be read now, and without units then. If it never can, that step
    /// is lost.
    fn readable(&mut self, mut batch: Vec<StepKey>, units: Vec<u64>) -> (Vec<StepKey>, Vec<u64>) {
        let Some(position) = batch.iter().position(|step| !self.is_ready(step)) else {
            if units.iter().any(|id| !self.catalog().units[id].files.is_empty()) && !self.can_file_all() {
                self.leave_out(&mut batch, &units, None);
                return (batch, Vec::new());
            }
            return (batch, units);
        };
        if let Some(cause) = self.cause_of_loss(&self.catalog().buffered[&batch[position].serial].tx) {
            self.report_loss(batch[position].clone(), cause);
        }
        let end = batch[position].serial;
        self.leave_out(&mut batch, &units, Some(end));
        (batch, Vec::new())
    }

    /// Ends the batch before the first step of these units, and before `end`.
    fn leave_out(&self, batch: &mut Vec<StepKey>, units: &[u64], end: Option<Serial>) {
        let in_units = units.iter().flat_map(|id| &self.catalog().units[id].steps);
        let end = in_units.map(|step| step.serial).chain(end).min();
        batch.retain(|step| end.is_none_or(|end| step.serial < end));
    }

    /// A reader of the directory must not conclude anything from steps that have not arrived. So the stream
    /// stays open there, and misses nothing, until they have.
    fn state_change(&self, name: &str, batch: &[StepKey]) -> Option<Change> {
        let stored = self.drain.directory.streams.get(name);
        let Some(stream) = self.catalog().streams.get(name).filter(|stream| stream.exists()) else {
            return stored
                .filter(|stored| stored.steps.is_empty())
                .map(|_| Change::RemoveStream { name: name.to_owned() });
        };
        let mut state = stream.state.clone();
        let arriving = batch.iter().filter(|step| step.stream == name).count();
        if self.drain.undrained.get(name).is_some_and(|undrained| undrained.len() > arriving) {
            state.flow = Flow::Open;
            if arriving == 0 {
                state.displaced = stored.and_then(|stored| stored.state.displaced);
            }
        }
        if !state.received.is_empty() {
            // So a store that reopens from the directory asks for the others again.
            let undrained = self.drain.undrained.get(name).into_iter().flat_map(|steps| steps.keys().rev());
            let later = undrained.filter(|&&serial| batch.iter().all(|step| step.serial != serial));
            let deliveries = later.filter_map(|serial| self.catalog().buffered.get(serial)?.delivery);
            deliveries.for_each(|delivery| _ = state.received.insert(delivery.store, delivery.after));
        }
        stored
            .is_none_or(|stored| stored.state != state)
            .then(|| Change::Stream { name: name.to_owned(), state })
    }

    /// Displaced steps above which the directory, with `batch`, has `keep` others.
    fn retractions(&self, name: &str, batch: &[StepKey], staying: &BTreeSet<Serial>) -> Vec<Change> {
        let mut displaced = self.displaced_in_directory(name).peekable();
        if displaced.peek().is_none() || (self.guests.may_hold_more() && !self.is_dissolving()) {
            return Vec::new();
        }
        let arriving =
            batch.iter().filter(|step| step.stream == name).map(|step| (step.number, self.entry_of(step)));
        let mut steps: BTreeMap<_, _> = self.drain.directory.streams[name].steps.clone();
        steps.retain(|&number, entry| self.catalog().cut_of(name, number, entry.serial).is_none());
        steps.extend(arriving);
        if self.breaks(Sabotage::Retention) {
            steps.extend(self.catalog().streams.get(name).into_iter().flat_map(|stream| &stream.steps));
        }
        let floor =
            Floor::of(self.keep_of(name), steps.iter().rev().map(|(&number, entry)| (number, entry.partial)));
        let held = if self.is_dissolving() { BTreeSet::new() } else { self.held() };
        let free = displaced.filter(|(step, entry)| {
            floor.displaces(step.number, entry.partial)
                && !held.contains(&step.serial)
                && !staying.contains(&step.serial)
        });
        free.map(|(step, _)| Change::Retract { step, damaged: false }).collect()
    }

    /// The highest displaced step in the directory that has too few steps left above it to displace it, or that is
    /// owed again, since what a claimant made of it has been lost.
    pub(super) fn restorable(&self, name: &str) -> Option<(StepKey, StepEntry)> {
        let Some(stream) = self.catalog().streams.get(name) else {
            return self.displaced_in_directory(name).next();
        };
        let is_owed = |step: &StepKey| {
            let (had, stored) = (self.marks_of(step).had, &self.drain.directory.streams[name].state);
            !stream.state.claimants.intersection(&stored.claimants).all(|claimant| had.contains(claimant))
        };
        self.displaced_in_directory(name).find(|(step, entry)| {
            !stream.steps.contains_key(&step.number)
                && (!stream.floor().displaces(step.number, entry.partial)
                    || (!self.catalog().losses.is_empty() && is_owed(step)))
        })
    }

    fn keep_of(&self, name: &str) -> Keep {
        self.catalog().streams.get(name).map_or(Keep::All, |stream| stream.state.options.keep)
    }

    /// Highest first.
    pub(super) fn displaced_in_directory(&self, name: &str) -> impl Iterator<Item = (StepKey, StepEntry)> {
        self.unlisted_in_directory(name)
            .filter(|(step, _)| self.catalog().cut_of(&step.stream, step.number, step.serial).is_none())
    }

    /// The directory's steps that the catalog does not list, highest first.
    fn unlisted_in_directory(&self, name: &str) -> impl Iterator<Item = (StepKey, StepEntry)> {
        let listed = self.catalog().streams.get(name).map(|stream| &stream.steps);
        let stored = self.drain.directory.streams.get(name).map(|stream| &stream.steps);
        let undrained = self.drain.undrained.get(name).map_or(0, |steps| steps.len());
        // Counting them first spares a long stream the search.
        let count = stored.map_or(0, |steps| steps.len()) + undrained - listed.map_or(0, |steps| steps.len());
        let is_listed = move |number: &u64, entry: &StepEntry| {
            listed.and_then(|listed| listed.get(number)) == Some(entry)
        };
        let all = stored.into_iter().flat_map(|steps| steps.iter().rev());
        all.filter(move |(number, entry)| !is_listed(number, entry)).take(count).map(
            move |(&number, entry)| {
                (StepKey { stream: name.to_owned(), number, serial: entry.serial }, *entry)
            },
        )
    }
}
