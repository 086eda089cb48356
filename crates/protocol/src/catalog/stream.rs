//! One stream in the catalog: its steps, writers and followers, and the rule of `keep`.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use millpond_model::{ClientId, Error, GroupId, Keep, Serial, StepKey, error};
use serde::{Deserialize, Serialize};

use crate::journal::{Cursor, Displaced, Flow, StepEntry, StreamContents, StreamState};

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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reader {
    pub name: Option<String>,
    /// `None` for one that left word in the directory and has not connected yet.
    pub client: Option<ClientId>,
    pub cursor: Cursor,
}

impl From<StreamContents> for Stream {
    fn from(StreamContents { mut state, steps }: StreamContents) -> Self {
        if state.flow == Flow::Open {
            state.flow = Flow::Lost;
        }
        let order = steps.iter().map(|(&number, entry)| (entry.serial, number)).collect();
        Self { state, steps, order, ..Self::default() }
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
        let problem = match self.highest() {
            _ if self.steps.contains_key(&number) => "exists".to_owned(),
            Some(highest) if number < highest && self.state.options.keep != Keep::All => {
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

    pub(super) fn insert(&mut self, number: u64, entry: StepEntry) {
        self.steps.insert(number, entry);
        self.order.insert(entry.serial, number);
    }

    pub(super) fn restore(&mut self, number: u64, entry: StepEntry) {
        if !self.steps.contains_key(&number) {
            self.insert(number, entry);
            self.state.displaced.take_if(|gone| gone.serial == entry.serial);
        }
    }

    pub(super) fn remove(&mut self, name: &str, number: u64) -> StepKey {
        let serial = self.steps.remove(&number).expect("the caller found the step").serial;
        self.order.remove(&serial);
        StepKey { stream: name.to_owned(), number, serial }
    }

    /// Displaces the steps below the highest `keep` that no follower is still owed.
    pub(super) fn trim(&mut self, name: &str) -> Vec<StepKey> {
        let Keep::Highest(keep) = self.state.options.keep else { return Vec::new() };
        let cursors = self.readers.values().map(|reader| &reader.cursor).chain(self.state.followers.values());
        let cursors: Vec<_> = cursors.filter(|cursor| !cursor.skip).collect();
        let surplus = self.steps.iter().take((self.steps.len() as u64).saturating_sub(keep) as usize);
        let unwanted = surplus
            .filter(|&(&number, entry)| !cursors.iter().any(|cursor| cursor.wants(number, entry.serial)));
        let numbers: Vec<u64> = unwanted.map(|(&number, _)| number).collect();
        let displaced: Vec<_> = numbers.into_iter().map(|number| self.remove(name, number)).collect();
        let all = displaced.iter().map(|step| Displaced { number: step.number, serial: step.serial });
        self.state.displaced = all.chain(self.state.displaced).max_by_key(|gone| gone.serial);
        displaced
    }

    /// A follower has not missed steps that will be written again.
    pub(super) fn forget_displaced_above(&mut self, kept: Option<u64>) {
        let both = self.state.displaced.zip(kept);
        self.state.displaced = both.map(|(gone, kept)| Displaced { number: gone.number.min(kept), ..gone });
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
