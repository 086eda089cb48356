//! Listing, opening and locating steps, and the root's part of a status.

use std::{collections::BTreeSet, sync::Arc};

use millpond_model::{ClientId, Error, RecordId, Result, Serial, StepKey, error};

use super::{
    Root,
    requests::{Served, or_answer},
};
use crate::{
    catalog::{Phase, Stream, TxKey, VOTERS_MAX},
    journal::StepEntry,
    manifest::{Manifest, Wanted},
    message::{Answer, Opened, ServerStatus, StreamListing},
};

/// How many undecided transactions `status` describes.
const PENDING_SHOWN_MAX: usize = 16;

impl Root {
    pub(super) fn list(&self, only: Option<&str>, with_steps: bool) -> Answer {
        let listing = |(name, stream): (&String, &Stream)| {
            let stored = self.drain.directory.streams.get(name).map(|stored| &stored.steps);
            let place = |number, entry: &StepEntry| {
                let drained = stored.and_then(|stored| stored.get(&number)) == Some(entry);
                (self.catalog().buffered.contains_key(&entry.serial), drained)
            };
            StreamListing::new(name, &stream.state, stream.steps.iter().take_while(|_| with_steps), place)
        };
        let streams = self.catalog().streams.iter();
        Answer::Listing(
            streams
                .filter(|(name, stream)| stream.exists() && only.is_none_or(|only| only == *name))
                .map(listing)
                .collect(),
        )
    }

    pub(super) fn open(&mut self, client: ClientId, id: u64, stream: &str, number: Option<u64>) -> Served {
        match self.catalog().find(stream, number) {
            Some(step) => Some(self.hold(client, id, step)?.map(|opened| Answer::Step(Some(opened)))),
            None => Some(Ok(Answer::Step(None))),
        }
    }

    /// Keeps a step readable until request `id` is released. `None` while its manifest may yet come back.
    pub(super) fn hold(&mut self, client: ClientId, id: u64, key: StepKey) -> Option<Result<Opened>> {
        let manifest = match self.hold_whole(client, id, &key)? {
            Ok(Some(manifest)) if manifest.meta.ranks > self.config.outline_above_ranks => manifest,
            whole => return Some(whole.map(|manifest| Opened { key, manifest, outline: None })),
        };
        let seat = self.catalog().roster.clients.get(&client).and_then(|own| own.seats.group);
        let (manifest, outline) = manifest.outline(seat.map_or(0, |(_, rank)| rank));
        Some(Ok(Opened { key, manifest: Some(manifest.into()), outline: Some(outline.into()) }))
    }

    pub(super) fn excerpt(&mut self, client: ClientId, id: u64, key: &StepKey, wanted: &Wanted) -> Served {
        let whole = or_answer!(self.hold_whole(client, id, key)?);
        let manifest = or_answer!(whole.map(|whole| whole.excerpt(wanted)).transpose());
        Some(Ok(Answer::Step(Some(Opened { key: key.clone(), manifest, outline: None }))))
    }

    fn hold_whole(
        &mut self,
        client: ClientId,
        id: u64,
        key: &StepKey,
    ) -> Option<Result<Option<Arc<Manifest>>>> {
        let tx = self.catalog().buffered.get(&key.serial).map(|buffered| &buffered.tx);
        let manifest = tx.and_then(|tx| self.lots.all.get(tx)?.manifest.clone());
        if let Some(tx) = tx.filter(|_| manifest.is_none() && !self.drain.directory.has(key)) {
            let cause = self.cause_of_loss(tx)?;
            return Some(Err(self.unreadable(key, cause)));
        }
        // A request that goes on waiting comes here in every pass, and must not cause another.
        if self.guests.holds.get(&(client, id)) != Some(key) {
            self.let_go(client, id);
            self.guests.holds.insert((client, id), key.clone());
        }
        Some(Ok(manifest))
    }

    /// If the step is only in the directory, it stays there until request `id` is released.
    pub(super) fn locate(
        &mut self,
        client: ClientId,
        id: u64,
        step: &StepKey,
        records: &[RecordId],
    ) -> Served {
        if step.serial == Serial::default() {
            return Some(self.locate_own(step, records));
        }
        let tx = self.catalog().buffered.get(&step.serial).map(|buffered| &buffered.tx);
        let lot = tx.and_then(|tx| self.lots.all.get(tx));
        if lot.is_some_and(|lot| !lot.checking.is_empty()) {
            return None;
        }
        let holders = match tx {
            Some(tx) if records.iter().all(|record| lot.is_some_and(|lot| lot.is_held(record))) => {
                Some(self.located(tx, records))
            }
            _ if self.drain.directory.has(step) => None,
            Some(tx) => {
                let cause = self.cause_of_loss(tx)?;
                return Some(Err(self.unreadable(step, cause)));
            }
            None => {
                return Some(Err(
                    error!(NotFound, "{step} has been removed since it was opened").at_step(step.number)
                ));
            }
        };
        self.guests.holds.insert((client, id), step.clone());
        Some(Ok(Answer::Located(holders)))
    }

    /// Why a step lacks a part. `None` if it does not, or while that may yet change.
    pub(super) fn cause_of_loss(&self, tx: &TxKey) -> Option<Error> {
        let lot = self.lots.all.get(tx);
        let is_arriving = |spot: &super::lots::Spot| spot.holders.is_empty() && !spot.coming.is_empty();
        let is_open = lot.is_some_and(|lot| {
            lot.is_whole() || !lot.checking.is_empty() || lot.records.values().any(is_arriving)
        });
        let step = self.lots.steps.get(tx).and_then(|serial| self.catalog().buffered.get(serial));
        let is_prepared = step.is_some_and(|step| self.drain.directory.prepared.contains(&step.key));
        if is_open || is_prepared || self.is_mourning() {
            return None;
        }
        let nodes = self.catalog().members.fallen.join(", ");
        Some(
            lot.and_then(|lot| lot.damage.clone())
                .unwrap_or_else(|| error!(Corrupt, "a part of it was only on nodes that are gone: {nodes}")),
        )
    }

    pub(super) fn let_go(&mut self, client: ClientId, id: u64) {
        if let Some(step) = self.guests.holds.remove(&(client, id)) {
            if !self.catalog().lists(&step) {
                self.drain.changed.insert(step.stream);
            }
            self.cache.review_due = true;
        }
    }

    pub(super) fn let_all_go(&mut self, client: ClientId) {
        let holds = self.guests.holds.range((client, 0)..=(client, u64::MAX));
        holds.map(|(key, _)| key.1).collect::<Vec<_>>().into_iter().for_each(|id| self.let_go(client, id));
    }

    /// The steps that must stay readable.
    pub(super) fn held(&self) -> BTreeSet<Serial> {
        let resumed = self.catalog().lanes.values().flat_map(|lane| lane.resumed.values());
        let all = self.guests.holds.values().chain(resumed).chain(self.catalog().checkpointed());
        all.map(|step| step.serial).collect()
    }

    pub fn describe(&self, status: ServerStatus) -> ServerStatus {
        let (members, buffered) = (&self.catalog().members, &self.catalog().buffered);
        let edits = self.catalog().files.all.values().flat_map(|file| &file.edits);
        let patches = &edits.filter_map(|edit| edit.patch()).collect::<BTreeSet<_>>();
        let undrained = self
            .drain
            .undrained
            .values()
            .flat_map(|steps| steps.keys())
            .chain(patches)
            .filter_map(|serial| buffered.get(serial));
        let oldest = self.commits.pending.iter().filter_map(|(lane, all)| {
            Some(self.explain(lane, *all.range(self.next_in(lane).seq..).next()?.0))
        });
        let shared = self.catalog().joints.values().filter(|shared| shared.phase != Phase::Over);
        let stop = self.is_stopping().then(|| self.hindrance_to_stop()).flatten();
        let stop = stop.map(|hindrance| format!("the servers' stop waits for {hindrance}"));
        let is_busy = |lot: &super::lots::Lot| {
            !lot.storing.is_empty()
                || !lot.checking.is_empty()
                || lot.records.values().any(|spot| !spot.coming.is_empty())
        };
        ServerStatus {
            root: true,
            steady: self.consensus.is_settled()
                && self.has_census()
                && self.lines.takers.len() == members.all.len()
                && members.voters().count() == members.all.len().min(VOTERS_MAX)
                && self.tables_are_steady()
                && self.lots.due.is_empty()
                && self.lots.later.is_empty()
                && !self.lots.all.values().any(is_busy),
            epoch: self.epoch,
            totals: self.catalog().totals.clone(),
            undecided: self.commits.pending.values().map(|all| all.len() as u64).sum(),
            undrained_steps: self.drain.backlog_steps() as u64,
            undrained_bytes: undrained.fold(0, |sum, step| sum.saturating_add(step.bytes)),
            files_written: self.catalog().files.opened_to_write,
            drain_error: self.drain.trouble.as_ref().map(ToString::to_string),
            pending: oldest.take(PENDING_SHOWN_MAX).chain(stop).collect(),
            in_doubt: shared.map(|shared| self.explain_doubt(shared)).take(PENDING_SHOWN_MAX).collect(),
            ..status
        }
    }

    fn unreadable(&mut self, step: &StepKey, cause: Error) -> Error {
        let is_claimed =
            self.catalog().streams.get(&step.stream).is_some_and(|own| !own.state.claimants.is_empty());
        if is_claimed && self.drain.undrained.contains_key(&step.stream) {
            self.drain.ailing.insert(step.stream.clone());
        }
        cause.context(format_args!("cannot read {step}")).at_step(step.number)
    }
}
