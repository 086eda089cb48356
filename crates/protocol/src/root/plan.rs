//! Decides what the next journal record holds.

use std::collections::BTreeSet;

use millpond_model::{DrainMode, Keep, StepKey};

use super::{Root, lines::Leave};
use crate::{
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
    pub(super) fn plan(&mut self) -> Vec<Change> {
        // Removals go alone: they need no room, and their numbers may be about to be published again.
        let obsolete = self.obsolete();
        if !obsolete.is_empty() {
            return obsolete;
        }
        if self.drain.trouble.is_some() {
            let displaced: Vec<_> =
                self.drain.changed.iter().flat_map(|name| self.retractions(name, &[])).collect();
            if !displaced.is_empty() {
                return displaced;
            }
        }
        let batch = self.readable(self.batch());
        let streams: BTreeSet<_> =
            self.drain.changed.iter().chain(batch.iter().map(|(step, _)| &step.stream)).collect();
        let mut changes: Vec<_> = streams.iter().filter_map(|name| self.state_change(name, &batch)).collect();
        changes
            .extend(batch.iter().map(|(step, bytes)| Change::Publish { step: step.clone(), bytes: *bytes }));
        // After the publishes: an old step leaves only when what displaces it has arrived.
        changes.extend(streams.iter().flat_map(|name| self.retractions(name, &batch)));
        // Every stream has now been looked at. Those that the record touches are looked at again after it.
        self.stirred |= !std::mem::take(&mut self.drain.changed).is_empty();
        changes
    }

    fn obsolete(&self) -> Vec<Change> {
        let catalog = self.catalog();
        let unlisted = self.drain.changed.iter().flat_map(|name| self.unlisted_in_directory(name));
        let retract = |(step, _): (StepKey, u64)| match catalog.cut_of(&step.stream, step.number, step.serial)
        {
            Some(cut) => Some(Change::Retract { step, damaged: cut.damaged }),
            None => catalog
                .find(&step.stream, Some(step.number))
                .map(|_| Change::Retract { step, damaged: false }),
        };
        unlisted.filter_map(retract).collect()
    }

    /// The oldest undrained steps of the streams that are due, in commit order, with their sizes.
    fn batch(&self) -> Vec<(StepKey, u64)> {
        let needs_drain = |line: &super::lines::Line| {
            line.load.pressure == Pressure::Full
                || (line.entrant.card.embedded && matches!(line.leave, Leave::Asked(..)))
        };
        let everything = self.is_stopping()
            || self.lines.all.values().any(needs_drain)
            || self.drain.backlog_steps() > LAZY_STEPS_MAX;
        let asked = |name: &String| {
            self.waiting.iter().any(|waiting| match &*waiting.request {
                Request::Drain { step } => step.as_ref().is_none_or(|(stream, _)| stream == name),
                _ => waiting.wants_drain,
            })
        };
        let eager = |name: &String| self.catalog().streams[name].state.options.drain == DrainMode::Eager;
        let due = self.drain.undrained.iter().filter(|(name, _)| everything || eager(name) || asked(name));
        let mut serials: Vec<_> = due.flat_map(|(_, steps)| steps.keys().take(BATCH_STEPS_MAX)).collect();
        serials.sort_unstable();
        // A directory that refused a batch may have room for one step.
        serials.truncate(if self.drain.trouble.is_some() { 1 } else { BATCH_STEPS_MAX });
        let mut total = 0u64;
        let sized = serials.into_iter().map(|serial| &self.catalog().buffered[serial]).enumerate();
        let within = sized.map_while(|(position, step)| {
            let bytes = step.bytes;
            total = total.saturating_add(bytes);
            (position == 0 || total <= BATCH_BYTES_MAX).then(|| (step.key.clone(), bytes))
        });
        within.collect()
    }

    /// The batch up to its first step that cannot be read now. If it never can, that step is lost.
    fn readable(&mut self, mut batch: Vec<(StepKey, u64)>) -> Vec<(StepKey, u64)> {
        let tx_of = |step: &StepKey| &self.catalog().buffered[&step.serial].tx;
        let is_ready = |step: &StepKey| {
            self.lots.all.get(tx_of(step)).is_some_and(|lot| lot.checking.is_empty() && lot.is_whole())
        };
        if let Some(position) = batch.iter().position(|(step, _)| !is_ready(step)) {
            let step = batch[position].0.clone();
            self.cause_of_loss(tx_of(&step))
                .into_iter()
                .for_each(|cause| self.report_loss(step.clone(), cause));
            batch.truncate(position);
        }
        batch
    }

    /// A reader of the directory must not conclude anything from steps that have not arrived. So the stream
    /// stays open there, and misses nothing, until they have.
    fn state_change(&self, name: &str, batch: &[(StepKey, u64)]) -> Option<Change> {
        let stored = self.drain.directory.streams.get(name);
        let Some(stream) = self.catalog().streams.get(name).filter(|stream| stream.exists()) else {
            return stored
                .filter(|stored| stored.steps.is_empty())
                .map(|_| Change::RemoveStream { name: name.to_owned() });
        };
        let mut state = stream.state.clone();
        let arriving = batch.iter().filter(|(step, _)| step.stream == name).count();
        if self.drain.undrained.get(name).is_some_and(|undrained| undrained.len() > arriving) {
            state.flow = Flow::Open;
            if arriving == 0 {
                state.displaced = stored.and_then(|stored| stored.state.displaced);
            }
        }
        stored
            .is_none_or(|stored| stored.state != state)
            .then(|| Change::Stream { name: name.to_owned(), state })
    }

    /// Displaced steps above which the directory, with `batch`, has `keep` others.
    fn retractions(&self, name: &str, batch: &[(StepKey, u64)]) -> Vec<Change> {
        let mut displaced = self.displaced_in_directory(name).peekable();
        let (Keep::Highest(keep), Some(_)) = (self.keep_of(name), displaced.peek()) else {
            return Vec::new();
        };
        let arriving = batch.iter().filter(|(step, _)| step.stream == name).map(|(step, _)| step.number);
        let mut numbers: BTreeSet<_> =
            self.drain.directory.streams[name].steps.keys().copied().chain(arriving).collect();
        if self.breaks(Sabotage::Retention) {
            numbers.extend(self.catalog().streams[name].steps.keys());
        }
        let Some(&lowest_kept) = numbers.iter().rev().nth(keep as usize - 1) else { return Vec::new() };
        if self.guests.may_hold_more() && !self.is_stopping() {
            return Vec::new();
        }
        let held = if self.is_stopping() { BTreeSet::new() } else { self.held() };
        let free = displaced.filter(|(step, _)| step.number < lowest_kept && !held.contains(&step.serial));
        free.map(|(step, _)| Change::Retract { step, damaged: false }).collect()
    }

    /// The highest displaced step in the directory, if too few steps are left above it to displace it.
    pub(super) fn restorable(&self, name: &str) -> Option<(StepKey, u64)> {
        let listed = self.catalog().streams.get(name).map(|stream| &stream.steps);
        let (step, bytes) = self.displaced_in_directory(name).next()?;
        let displaced = match (self.keep_of(name), listed) {
            (_, Some(listed)) if listed.contains_key(&step.number) => true,
            (Keep::Highest(keep), Some(listed)) => {
                listed.range(step.number..).nth(keep as usize - 1).is_some()
            }
            _ => false,
        };
        (!displaced).then_some((step, bytes))
    }

    fn keep_of(&self, name: &str) -> Keep {
        self.catalog().streams.get(name).map_or(Keep::All, |stream| stream.state.options.keep)
    }

    /// Highest first.
    pub(super) fn displaced_in_directory(&self, name: &str) -> impl Iterator<Item = (StepKey, u64)> {
        self.unlisted_in_directory(name)
            .filter(|(step, _)| self.catalog().cut_of(&step.stream, step.number, step.serial).is_none())
    }

    /// The directory's steps that the catalog does not list, highest first, with their sizes.
    fn unlisted_in_directory(&self, name: &str) -> impl Iterator<Item = (StepKey, u64)> {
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
                (StepKey { stream: name.to_owned(), number, serial: entry.serial }, entry.bytes)
            },
        )
    }
}
