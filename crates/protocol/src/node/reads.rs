//! Listing, opening and pinning steps, and the server's status.

use std::collections::BTreeSet;

use millpond_model::{ClientId, RecordId, Result, Serial, StepKey, bail, error};

use super::{
    Node,
    state::{Entry, Hold},
};
use crate::{
    catalog::Stream,
    journal::StepEntry,
    message::{Answer, Opened, ServerStatus, StepListing, StreamListing},
};

/// How many undecided transactions `status` describes.
const PENDING_SHOWN_MAX: usize = 16;

impl Node {
    pub(super) fn list(&self, only: Option<&str>, with_steps: bool) -> Answer {
        let listing = |(name, stream): (&String, &Stream)| {
            let stored = self.drain.directory.streams.get(name).map(|stored| &stored.steps);
            let step = |(&number, entry): (&u64, &StepEntry)| StepListing {
                number,
                bytes: entry.bytes,
                buffered: self.state.buffered.contains_key(&entry.serial),
                drained: stored.and_then(|stored| stored.get(&number)) == Some(entry),
            };
            let steps = if with_steps { stream.steps.iter().map(step).collect() } else { Vec::new() };
            StreamListing {
                name: name.clone(),
                options: stream.state.options,
                flow: stream.state.flow,
                steps,
            }
        };
        let streams = self.catalog().streams.iter();
        Answer::Listing(
            streams
                .filter(|(name, stream)| stream.exists() && only.is_none_or(|only| only == *name))
                .map(listing)
                .collect(),
        )
    }

    pub(super) fn open(&mut self, client: ClientId, id: u64, stream: &str, number: Option<u64>) -> Answer {
        Answer::Step(self.catalog().find(stream, number).map(|step| self.hold(client, id, step)))
    }

    /// Keeps a step readable until request `id` is released.
    pub(super) fn hold(&mut self, client: ClientId, id: u64, key: StepKey) -> Opened {
        self.let_go(client, id);
        self.log(Entry::Held { client, id, hold: Hold { step: key.clone(), pinned: Vec::new() } });
        Opened {
            manifest: self.state.buffered.get(&key.serial).map(|buffered| buffered.manifest.clone()),
            key,
        }
    }

    pub(super) fn pin(
        &mut self,
        client: ClientId,
        id: u64,
        step: &StepKey,
        records: &[RecordId],
    ) -> Result<Answer> {
        self.let_go(client, id);
        let buffered = self.state.buffered.get(&step.serial);
        if buffered.is_none() && !self.drain.directory.has(step) {
            return Err(error!(NotFound, "{step} has been removed since it was opened").at_step(step.number));
        }
        let known = |id| self.state.records.get(id).is_some_and(|record| record.checksums.is_some());
        let pinned = match buffered {
            Some(_) if !records.iter().all(known) => bail!(Invalid, "{step} has no such records"),
            Some(_) => Some(records.to_vec()),
            None => None,
        };
        let places = pinned.as_deref().map(|pinned| self.locate(pinned));
        self.log(Entry::Held {
            client,
            id,
            hold: Hold { step: step.clone(), pinned: pinned.unwrap_or_default() },
        });
        Ok(Answer::Pinned(places))
    }

    pub(super) fn let_go(&mut self, client: ClientId, id: u64) {
        if let Some(hold) = self.state.holds.get(&(client, id)) {
            if !self.catalog().lists(&hold.step) {
                self.drain.changed.insert(hold.step.stream.clone());
            }
            self.cache.review_due = true;
            self.log(Entry::Released { client, id });
        }
    }

    /// A read on another thread may outlast `close`, so pins go only with their own release or the process.
    pub(super) fn let_all_go(&mut self, client: ClientId) {
        let holds = self.state.holds.range((client, 0)..=(client, u64::MAX));
        for id in holds.filter(|(_, hold)| hold.pinned.is_empty()).map(|(key, _)| key.1).collect::<Vec<_>>() {
            self.let_go(client, id);
        }
    }

    /// The steps that must stay readable.
    pub(super) fn held(&self) -> BTreeSet<Serial> {
        let resumed = self.catalog().lanes.values().filter_map(|lane| lane.resumed.as_ref());
        self.state.holds.values().map(|hold| &hold.step).chain(resumed).map(|step| step.serial).collect()
    }

    pub(super) fn status(&self) -> ServerStatus {
        let (contact, state) = (&self.config.contact, &self.state);
        let undrained = self.drain.undrained.values().flat_map(|steps| steps.keys());
        let oldest =
            state.pending.iter().filter_map(|(lane, all)| Some(self.explain(lane, *all.keys().next()?)));
        ServerStatus {
            id: contact.server.to_string(),
            node: contact.node.clone(),
            pid: contact.pid,
            state: if self.is_stopping() { "stopping" } else { "up" }.to_owned(),
            embedded: self.config.embedded,
            paths: vec![contact.folder.clone()],
            memory: self.config.memory_bytes,
            memory_used: state
                .records
                .values()
                .filter(|record| record.memory.is_some())
                .map(|record| record.len)
                .sum(),
            spill_used: 0,
            overflow_used: state
                .records
                .values()
                .filter(|record| record.overflow.is_some())
                .map(|record| record.len)
                .sum(),
            clients: state.clients.values().filter(|client| !client.closed).count() as u64,
            undrained_bytes: undrained
                .fold(0, |sum, serial| sum.saturating_add(state.buffered[serial].manifest.meta.bytes())),
            drain_error: self.drain.trouble.as_ref().map(ToString::to_string),
            pending: oldest.take(PENDING_SHOWN_MAX).collect(),
        }
    }
}
