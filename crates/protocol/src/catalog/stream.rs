//! One stream in the catalog: its steps, writers, followers and claimants, and the rule of `keep`.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Bound,
};

use millpond_model::{ClientId, Error, GroupId, Keep, Serial, StepKey, error};
use serde::{Deserialize, Serialize};

use crate::journal::{Cursor, Displaced, Flow, Marks, StepEntry, StreamContents, StreamState};

/// After more restorations in a row, a follower is told that it missed a step which it then gets.
const DISPLACED_EARLIER_MAX: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    pub state: StreamState,
    pub steps: BTreeMap<u64, StepEntry>,
    /// The numbers of `steps` in commit order.
    order: BTreeMap<Serial, u64>,
    /// The group that fenced the others.
    pub owner: Option<GroupId>,
    pub writers: BTreeSet<GroupId>,
    /// One writer died while others went on.
    writer_lost: bool,
    /// The followers that are following now.
    pub readers: BTreeMap<u64, Reader>,
    /// For each of the claimants' names, the steps that it has yet to have.
    owed: BTreeMap<String, BTreeSet<Serial>>,
    /// Removed by a transaction, but still owed.
    doomed: BTreeSet<Serial>,
    /// `resume` has passed over the partial steps up to here, so they may be written again.
    pub(super) passed_over: Serial,
    /// The last values of `state.displaced`, to go back to when its step is listed again.
    displaced_earlier: VecDeque<Option<Displaced>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reader {
    pub name: Option<String>,
    /// `None` for one that left word in the directory and has not connected yet.
    pub client: Option<ClientId>,
    pub cursor: Cursor,
}

impl From<StreamContents> for Stream {
    fn from(StreamContents { mut state, steps, marks }: StreamContents) -> Self {
        if state.flow == Flow::Open {
            state.flow = Flow::Lost;
        }
        let owed = state.claimants.iter().map(|name| (name.clone(), BTreeSet::new())).collect();
        let (mut stream, unmarked) = (Self { state, owed, ..Self::default() }, Marks::default());
        for (number, entry) in steps {
            stream.insert(number, entry, marks.get(&number).unwrap_or(&unmarked));
        }
        stream
    }
}

/// The lowest steps that `keep` retains. A partial step displaces no whole one, which `resume` would miss.
pub struct Floor {
    any: Option<u64>,
    whole: Option<u64>,
}

impl Floor {
    /// `steps` descend, each with whether it is partial.
    pub fn of(keep: Keep, steps: impl Iterator<Item = (u64, bool)> + Clone) -> Self {
        let Keep::Highest(keep) = keep else { return Self { any: None, whole: None } };
        let (last, number) = (keep as usize - 1, |step: (u64, bool)| step.0);
        Self {
            any: steps.clone().nth(last).map(number),
            whole: steps.filter(|step| !step.1).nth(last).map(number),
        }
    }

    pub fn displaces(&self, number: u64, partial: bool) -> bool {
        Some(number) < if partial { self.any } else { self.whole }
    }
}

impl Stream {
    /// Whether users see it. A stream that somebody only follows or resumes is not there yet.
    pub fn exists(&self) -> bool {
        !self.steps.is_empty() || self.state != StreamState::default()
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.exists() && self.owner.is_none() && self.writers.is_empty() && self.readers.is_empty()
    }

    pub fn highest(&self) -> Option<u64> {
        self.steps.keys().next_back().copied()
    }

    /// Why step `number` may not be written.
    pub fn refusal(&self, name: &str, number: u64) -> Option<Error> {
        let mut in_the_way = self.steps.range(number..).filter(|(_, entry)| !self.is_replaceable(entry));
        let problem = match in_the_way.next_back().map(|(&highest, _)| highest) {
            _ if self.steps.get(&number).is_some_and(|entry| !self.is_replaceable(entry)) => {
                "exists".to_owned()
            }
            Some(highest) if self.state.options.keep != Keep::All => {
                format!("is below step {highest}, and a stream with keep only goes upward")
            }
            _ => return None,
        };
        let error = error!(
            Exists,
            "step {number} of {name:?} {problem}; resume() to go on from the highest step, or rewind({}) to write from here again",
            number as i64 - 1
        );
        Some(error.at_step(number))
    }

    /// The next step that a follower is owed.
    pub fn next_for(&self, cursor: &Cursor) -> Option<u64> {
        let mut later = self.order.range((Bound::Excluded(cursor.position), Bound::Unbounded));
        later.find(|&(&serial, &number)| cursor.wants(number, serial)).map(|(_, &number)| number)
    }

    /// The steps that go when step `number` commits. Else those of an abandoned run would displace it.
    pub(super) fn in_the_way_of(&self, number: u64) -> impl Iterator<Item = u64> {
        let last = if self.state.options.keep == Keep::All { number } else { u64::MAX };
        let steps = self.steps.range(number..=last);
        steps.filter(move |&(&own, entry)| own == number || self.is_replaceable(entry)).map(|(&own, _)| own)
    }

    fn is_replaceable(&self, entry: &StepEntry) -> bool {
        entry.partial && entry.serial <= self.passed_over
    }

    /// The numbers of the steps that a name is still owed, in commit order. `None` if it is no claimant's.
    pub fn owed_to(&self, name: &str) -> Option<impl Iterator<Item = (u64, Serial)>> {
        Some(self.owed.get(name)?.iter().map(|serial| (self.order[serial], *serial)))
    }

    fn is_owed(&self, serial: Serial) -> bool {
        self.owed.values().any(|owed| owed.contains(&serial))
    }

    pub(super) fn enrol(&mut self, name: String) {
        if self.state.claimants.insert(name.clone()) {
            self.owed.insert(name, self.order.keys().copied().collect());
        }
    }

    /// Forgets a follower's place, and what claimants are owed.
    pub(super) fn forget(&mut self, name: &str) {
        self.state.followers.remove(name);
        self.state.claimants.remove(name);
        self.owed.remove(name);
    }

    pub(super) fn reset(&mut self) {
        (self.state, self.owed, self.displaced_earlier) = Default::default();
    }

    /// Notes that claimants of `name` are done with a step or, without one, that it is doomed. Or takes that back.
    pub(super) fn mark(&mut self, serial: Serial, name: Option<&str>, marked: bool) {
        let set = name.map_or(Some(&mut self.doomed), |name| self.owed.get_mut(name));
        if let Some(set) = set.filter(|_| self.order.contains_key(&serial)) {
            let _ = if marked == name.is_none() { set.insert(serial) } else { set.remove(&serial) };
        }
    }

    /// The doomed steps that nobody is owed.
    pub(super) fn condemned(&self) -> Vec<u64> {
        self.doomed.iter().filter(|&&serial| !self.is_owed(serial)).map(|serial| self.order[serial]).collect()
    }

    pub(super) fn insert(&mut self, number: u64, entry: StepEntry, marks: &Marks) {
        self.steps.insert(number, entry);
        self.order.insert(entry.serial, number);
        for (_, owed) in self.owed.iter_mut().filter(|(name, _)| !marks.had.contains(*name)) {
            owed.insert(entry.serial);
        }
        self.doomed.extend(marks.doomed.then_some(entry.serial));
    }

    pub(super) fn restore(&mut self, number: u64, entry: StepEntry, marks: &Marks) {
        if !self.steps.contains_key(&number) {
            self.insert(number, entry, marks);
            let is_it = |gone: &Option<Displaced>| gone.is_some_and(|gone| gone.serial == entry.serial);
            self.displaced_earlier.retain(|gone| !is_it(gone));
            if is_it(&self.state.displaced) {
                self.state.displaced = self.displaced_earlier.pop_back().unwrap_or(self.state.displaced);
            }
        }
    }

    pub(super) fn remove(&mut self, name: &str, number: u64) -> StepKey {
        let serial = self.steps.remove(&number).expect("the caller found the step").serial;
        self.order.remove(&serial);
        self.owed.values_mut().chain([&mut self.doomed]).for_each(|set| _ = set.remove(&serial));
        StepKey { stream: name.to_owned(), number, serial }
    }

    pub fn floor(&self) -> Floor {
        Floor::of(
            self.state.options.keep,
            self.steps.iter().rev().map(|(&number, entry)| (number, entry.partial)),
        )
    }

    /// Displaces the steps below the highest `keep` that no follower or claimant is still owed.
    pub(super) fn trim(&mut self, name: &str) -> Vec<StepKey> {
        let floor = self.floor();
        let Some(lowest) = floor.any else { return Vec::new() };
        let cursors = self.readers.values().map(|reader| &reader.cursor).chain(self.state.followers.values());
        let cursors: Vec<_> = cursors.filter(|cursor| !cursor.skip).collect();
        // A follower that lags must not make each commit go through all that it is owed.
        let slowest =
            cursors.iter().filter(|cursor| cursor.after.is_none()).map(|cursor| cursor.position).min();
        let had = slowest
            .map(|position| self.order.range(..=position).map(|(_, number)| (number, &self.steps[number])));
        let all = slowest.is_none().then(|| self.steps.range(..lowest));
        let unwanted =
            had.into_iter().flatten().chain(all.into_iter().flatten()).filter(|&(&number, entry)| {
                floor.displaces(number, entry.partial)
                    && !self.is_owed(entry.serial)
                    && !cursors.iter().any(|cursor| cursor.wants(number, entry.serial))
            });
        let numbers: BTreeSet<u64> = unwanted.map(|(&number, _)| number).collect();
        let displaced: Vec<_> = numbers.into_iter().map(|number| self.remove(name, number)).collect();
        displaced.iter().for_each(|step| self.note_displaced(step));
        displaced
    }

    fn note_displaced(&mut self, &StepKey { number, serial, .. }: &StepKey) {
        let all = &mut self.displaced_earlier;
        all.push_back(self.state.displaced);
        let at = all.partition_point(|gone| gone.is_none_or(|gone| gone.serial < serial));
        all.insert(at, Some(Displaced { number, serial }));
        self.state.displaced = all.pop_back().flatten();
        all.drain(..all.len().saturating_sub(DISPLACED_EARLIER_MAX));
    }

    /// A follower has not missed steps that will be written again.
    pub(super) fn forget_displaced_above(&mut self, kept: Option<u64>) {
        for gone in self.displaced_earlier.iter_mut().chain([&mut self.state.displaced]) {
            *gone = gone.zip(kept).map(|(gone, kept)| Displaced { number: gone.number.min(kept), ..gone });
        }
    }

    pub(super) fn follow(&mut self, id: u64, reader: Reader) {
        if let Some(name) = &reader.name {
            self.readers.retain(|_, other| other.name.as_ref() != Some(name));
            self.state.followers.insert(name.clone(), reader.cursor);
        }
        self.readers.insert(id, reader);
    }

    pub(super) fn add_writer(&mut self, group: GroupId) {
        self.writers.insert(group);
        self.state.flow = Flow::Open;
    }

    pub(super) fn remove_writer(&mut self, group: GroupId, ending: Flow) {
        if !self.writers.remove(&group) {
            return;
        }
        self.writer_lost |= ending == Flow::Lost;
        if self.writers.is_empty() {
            let lost = std::mem::take(&mut self.writer_lost);
            if self.state.flow == Flow::Open {
                self.state.flow = if lost { Flow::Lost } else { ending };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_is_listed_again_hides_no_earlier_miss() {
        let entry = |count| StepEntry { serial: Serial { epoch: 1, count }, bytes: 0, partial: false };
        let mut stream = Stream::default();
        stream.state.options.keep = Keep::Highest(1);
        for number in 1..=3 {
            stream.insert(number, entry(number), &Marks::default());
            stream.trim("s");
        }
        let miss = |stream: &Stream| Cursor::default().take_miss("s", &stream.state)?.step();
        assert_eq!(miss(&stream), Some(2));
        for (gone, missed) in [(3, Some(1)), (2, None)] {
            stream.remove("s", gone);
            stream.restore(gone - 1, entry(gone - 1), &Marks::default());
            assert_eq!(miss(&stream), missed);
        }
    }
}
