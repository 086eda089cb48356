//! Keeps the directory following the catalog: runs one drain at a time, and answers those who wait for it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millpond_model::{ClientId, Error, ErrorKind, FilePath, Serial, StepKey, error};

use super::{
    Purpose, Root,
    requests::{Served, Waiting},
};
use crate::{
    catalog::{Cause, Command, Fate, Phase},
    journal::{Change, Contents},
    life::SNAPSHOTS,
    message::{Answer, Request, Role, ToClient},
    node::{Drained, Job, JobId, Output, Source},
};

/// A drain that cannot read a step this often in a row counts as failing.
const UNREADABLE_MAX: u32 = 5;
const RETRY_DELAY_MIN: Duration = Duration::from_millis(100);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(3);
/// How often the places of named followers are written when nothing else is.
const MOVES_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Drain {
    /// What the journal says.
    pub directory: Contents,
    /// By stream, the numbers of the catalog's steps that the directory lacks.
    pub undrained: BTreeMap<String, BTreeMap<Serial, u64>>,
    /// Streams whose state or old steps may differ between the catalog and the directory.
    pub changed: BTreeSet<String>,
    /// Streams with claimants, and with a step that a reader has found lost. They drain even if they are lazy, which
    /// gives that step up. It would else be claimed again and again.
    pub ailing: BTreeSet<String>,
    /// Streams in which only followers have moved.
    pub moved: BTreeSet<String>,
    moves_written_at: Duration,
    /// The newest commit of each stream that this server has drained.
    reached: BTreeMap<String, Serial>,
    running: Option<(JobId, Vec<Change>)>,
    cancelled: Option<JobId>,
    /// The units that the running drain will show, and those that the journal shows and the catalog still has.
    units: Vec<u64>,
    shown: Vec<u64>,
    /// The last drain is in the journal, but some of its renames failed.
    pub unfinished: bool,
    pub begun: u64,
    pub trouble: Option<Error>,
    /// The directory has refused a record, and may have room for a smaller one. Unlike `trouble`, this lasts while
    /// nothing is due.
    pub is_wary: bool,
    /// The value of `begun` when a drain last failed.
    failed: u64,
    unreadable: u32,
    retry_at: Duration,
    retry_delay: Duration,
}

impl Drain {
    pub fn new(directory: Contents, unfinished: bool) -> Self {
        Self { directory, unfinished, ..Self::default() }
    }

    pub fn expect(&mut self, step: &StepKey) {
        self.undrained.entry(step.stream.clone()).or_default().insert(step.serial, step.number);
    }

    pub fn forget(&mut self, step: &StepKey) {
        if let Some(steps) = self.undrained.get_mut(&step.stream) {
            steps.remove(&step.serial);
            if steps.is_empty() {
                self.undrained.remove(&step.stream);
                self.ailing.remove(&step.stream);
            }
        }
        self.changed.insert(step.stream.clone());
    }

    /// Somebody waits, so a failed drain is tried again now, and nothing is put off.
    pub fn hurry(&mut self) {
        self.retry_at = Duration::ZERO;
        self.changed.append(&mut self.moved);
    }

    pub fn backlog_steps(&self) -> usize {
        self.undrained.values().map(BTreeMap::len).sum()
    }

    fn changes(&self) -> &[Change] {
        self.running.as_ref().map_or(&[], |(_, changes)| changes)
    }

    /// Whether the running drain touches this stream.
    pub fn is_changing(&self, name: &str) -> bool {
        self.changes().iter().any(|change| change.stream() == Some(name))
    }

    pub fn is_changing_joint(&self, id: u64) -> bool {
        self.changes().iter().any(|change| matches!(change, Change::Joint(own, _) if *own == id))
    }

    pub fn is_changing_table(&self, name: &str) -> bool {
        self.changes().iter().any(|change| change.table() == Some(name))
    }

    /// Until it ends, no transaction that wrote a table may be taken back. That would spread to other transactions
    /// and tables, which this drain may yet show.
    pub fn is_changing_tables(&self) -> bool {
        self.changes().iter().any(|change| change.table().is_some())
    }

    pub fn is_changing_files(&self) -> bool {
        self.changes().iter().any(|change| matches!(change, Change::Files(_)))
    }

    pub fn is_publishing(&self, serial: Serial) -> bool {
        let is_it = |change: &Change| matches!(change, Change::Publish { step, .. } | Change::Prepare(step) if step.serial == serial);
        self.changes().iter().any(is_it)
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_publishing_any(&self) -> bool {
        self.changes().iter().any(|change| matches!(change, Change::Publish { .. }))
    }

    fn is_settled(&self, name: &str) -> bool {
        !self.unfinished
            && !self.undrained.contains_key(name)
            && !self.changed.contains(name)
            && !self.is_changing(name)
    }

    /// Whether the directory has the stream as it was at `serial`, or as it was later.
    fn has_reached(&self, name: &str, serial: Serial) -> bool {
        self.is_settled(name)
            || (!self.unfinished && self.reached.get(name).is_some_and(|&reached| reached > serial))
    }

    fn has_all_reached(&self, serial: Serial) -> bool {
        let busy = self.changes().iter().filter_map(Change::stream);
        let mut streams = self.undrained.keys().chain(&self.changed).map(String::as_str).chain(busy);
        !self.unfinished && streams.all(|name| self.has_reached(name, serial))
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_none() && !self.unfinished && self.undrained.is_empty() && self.changed.is_empty()
    }

    /// The failure of a drain that began after `begun` others had.
    pub fn failure_after(&self, begun: u64) -> Option<Error> {
        self.trouble.clone().filter(|_| self.failed > begun)
    }
}

impl Root {
    /// Whether the directory has all steps and files as they were at `serial`, or as they were later.
    pub(super) fn has_all_reached(&self, serial: Serial) -> bool {
        self.drain.has_all_reached(serial) && self.files_have_reached(&FilePath::default(), serial)
    }

    /// Compares the catalog with the journal, as a new root must.
    pub(super) fn take_stock(&mut self) {
        self.checks.doubted = self.catalog().buffered.keys().copied().collect();
        let prepared =
            self.catalog().in_doubt().flat_map(|shared| &shared.joint.steps).map(|(step, _)| step.serial);
        let snapshots = self.catalog().checkpointed().filter(|step| step.stream == SNAPSHOTS);
        let needed = prepared.chain(self.catalog().files.patches.keys().copied());
        let needed = needed.chain(snapshots.map(|step| step.serial));
        self.cache.spare = &self.checks.doubted - &needed.collect();
        self.cache.review_due = true;
        self.guests.note_census();
        let catalog = &self.consensus.replica.catalog;
        self.lots.steps = catalog.buffered.iter().map(|(&serial, step)| (step.tx.clone(), serial)).collect();
        let ailing = catalog
            .roster
            .groups
            .iter()
            .filter(|(_, group)| group.has(Fate::Closed) || group.has(Fate::Died));
        self.guests.ailing = ailing.map(|(&id, _)| (id, self.now)).collect();
        self.drain.shown = catalog
            .units
            .iter()
            .filter(|(_, unit)| unit.is_shown_in(&self.drain.directory))
            .map(|(&id, _)| id)
            .collect();
        if !catalog.members.fallen.is_empty() {
            self.lines.mourn_until = self.now + self.config.failure_timeout;
        }
        let mut lost = Vec::new();
        for (name, stream) in &self.consensus.replica.catalog.streams {
            self.drain.changed.insert(name.clone());
            for (&number, entry) in &stream.steps {
                let step = StepKey { stream: name.clone(), number, serial: entry.serial };
                if self.drain.directory.has(&step) {
                    continue;
                }
                if self.cache.spare.remove(&step.serial) {
                    self.drain.expect(&step);
                } else {
                    lost.push(step);
                }
            }
        }
        self.drain.changed.extend(self.drain.directory.streams.keys().cloned());
        for step in lost {
            self.chores.push_back(Command::Lose {
                step,
                cause: "it was drained, and the directory no longer has it".to_owned(),
            });
        }
    }

    /// Brings the catalog up to date about the directory: what it shows, and steps to list again.
    pub(super) fn reconcile(&mut self) -> Option<()> {
        let mut shown = Vec::new();
        for (&id, cut) in &self.consensus.replica.catalog.cuts {
            let covered = |change: &Change| matches!(change, Change::Publish { step, .. } if cut.covers(&step.stream, step.number, step.serial));
            if let Some((job, _)) =
                self.drain.running.as_ref().filter(|(_, changes)| changes.iter().any(covered))
            {
                if cut.cause != Cause::Deed && self.drain.cancelled.replace(*job) != Some(*job) {
                    self.outbox.output(Output::Cancel(*job));
                }
                continue;
            }
            let stored = self.drain.directory.streams.get(&cut.stream).into_iter();
            let mut stored = stored.flat_map(|stream| stream.steps.range(cut.first..=cut.last));
            if !stored.any(|(&number, entry)| cut.covers(&cut.stream, number, entry.serial)) {
                shown.push(id);
            }
        }
        let is_forgotten =
            |id: &u64| !self.drain.directory.joints.contains_key(id) && !self.drain.is_changing_joint(*id);
        let over = self.catalog().joints.iter().filter(|(_, shared)| shared.phase == Phase::Over);
        let joints: Vec<_> = over.map(|(&id, _)| id).filter(is_forgotten).collect();
        let units = std::mem::take(&mut self.drain.shown);
        if !(shown.is_empty() && units.is_empty() && joints.is_empty()) {
            self.propose(Command::Journaled { cuts: shown, units, joints })?;
        }
        for name in self
            .drain
            .changed
            .iter()
            .filter(|name| !self.drain.is_changing(name))
            .cloned()
            .collect::<Vec<_>>()
        {
            while let Some((step, entry)) = self.restorable(&name) {
                let marks = self.marks_of(&step);
                self.propose(Command::Restore { step, entry, marks })?;
            }
        }
        Some(())
    }

    pub(super) fn start_drain(&mut self) {
        if self.drain.running.is_some() || self.now < self.drain.retry_at {
            return;
        }
        if self.now - self.drain.moves_written_at >= MOVES_PERIOD {
            self.drain.moves_written_at = self.now;
            self.drain.changed.append(&mut self.drain.moved);
        }
        let Some((changes, units)) = self.plan() else { return };
        if changes.is_empty() && !self.drain.unfinished {
            self.stirred |= !units.is_empty();
            self.drain.shown = units;
            return self.set_trouble(None);
        }
        let mut sources = BTreeMap::new();
        for step in changes.iter().filter_map(Change::written) {
            let tx = &self.catalog().buffered[&step.serial].tx;
            let manifest = self.lots.all[tx].manifest.clone().expect("only a whole step is planned");
            sources.insert(step.serial, Source { records: self.located(tx, &manifest.records), manifest });
        }
        let own = self.config.card.buffer;
        let others = self
            .catalog()
            .members
            .all
            .keys()
            .copied()
            .filter(|&member| member != own && !self.is_suspect(member));
        let servers = [own].into_iter().chain(others).map(|server| self.peer(server)).collect();
        self.drain.begun += 1;
        let (tables, files) = (self.drain_cut(), std::mem::take(&mut self.files.orders));
        let job = self
            .run(Job::Drain { changes: changes.clone(), sources, tables, files, servers }, Purpose::Drain);
        (self.drain.running, self.drain.units) = (Some((job, changes)), units);
    }

    pub(super) fn drained(&mut self, drained: Drained) {
        let (_, mut changes) = self.drain.running.take().expect("a drain was running");
        self.end_cut();
        self.drain.changed.extend(changes.iter().filter_map(Change::stream).map(str::to_owned));
        match drained {
            Drained::Journaled { unfinished, doubted, filing } => {
                if let Some(filing) = filing {
                    changes.push(Change::Files(filing));
                    self.set_trouble(None);
                }
                (self.drain.unfinished, self.drain.unreadable) = (unfinished, 0);
                self.drain.is_wary = self.drain.trouble.is_some();
                doubted.into_iter().for_each(|serial| self.doubt(serial));
                self.cache.review_due = true;
                self.drain.shown.append(&mut self.drain.units);
                if changes.iter().any(|change| change.table().is_some()) {
                    self.set_trouble(None);
                }
                for change in &changes {
                    self.drain.directory.apply(change);
                    if let Change::Publish { step, .. } = change {
                        self.drain.forget(step);
                        self.drain.reached.insert(step.stream.clone(), step.serial);
                        self.cache.spare.insert(step.serial);
                        self.set_trouble(None);
                    }
                }
            }
            Drained::Cancelled | Drained::Fenced(_) => {}
            Drained::Unreadable(serial, _) if self.drain.unreadable < UNREADABLE_MAX => {
                self.drain.retry_at = self.now + RETRY_DELAY_MIN * self.drain.unreadable;
                self.drain.unreadable += 1;
                let patches = self.filed_patches().filter(|_| serial.is_none());
                serial
                    .into_iter()
                    .chain(patches)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|own| self.doubt(own));
            }
            Drained::Failed(error) if error.kind() == ErrorKind::Full && !self.drain.is_wary => {
                self.drain.is_wary = true
            }
            Drained::Unreadable(_, error) | Drained::Failed(error) => self.fail_drain(error),
        }
    }

    pub(super) fn fail_drain(&mut self, error: Error) {
        (self.drain.unreadable, self.drain.is_wary) = (0, true);
        self.drain.failed = self.drain.begun;
        self.drain.retry_delay = (self.drain.retry_delay * 2).clamp(RETRY_DELAY_MIN, RETRY_DELAY_MAX);
        self.drain.retry_at = self.now + self.drain.retry_delay;
        let way_out = "what is committed stays in the buffer, and drains once that is mended";
        self.set_trouble(Some(error.context("the drain failed").advise(way_out)));
    }

    /// Writers hear when the drain begins to fail and when it works again, not of every try.
    fn set_trouble(&mut self, trouble: Option<Error>) {
        if std::mem::replace(&mut self.drain.trouble, trouble.clone()).is_some() != trouble.is_some() {
            self.drain.retry_delay = Duration::ZERO;
            trouble.iter().for_each(|error| self.outbox.output(Output::Warn(error.to_string())));
            for client in self.clients_from(Role::Writer) {
                self.send(client, ToClient::DrainTrouble(trouble.clone()));
            }
        }
    }

    pub(super) fn report_loss(&mut self, step: StepKey, cause: Error) {
        self.announce_loss(
            cause.clone().context(format_args!("{step} was committed, and is lost")).at_step(step.number),
        );
        self.chores.push_back(Command::Lose { step, cause: cause.to_string() });
        self.stirred = true;
    }

    pub(super) fn announce_loss(&mut self, error: Error) {
        let asking = self.waiting.iter().filter(|waiting| matches!(*waiting.request, Request::Drain { .. }));
        let told: BTreeSet<_> = asking
            .map(|waiting| waiting.client)
            .chain(self.stop.asker)
            .chain(self.clients_from(Role::Keeper))
            .collect();
        told.into_iter().for_each(|client| self.send(client, ToClient::Loss(error.clone())));
        self.outbox.output(Output::Warn(error.to_string()));
    }

    fn clients_from(&self, role: Role) -> Vec<ClientId> {
        self.catalog()
            .roster
            .clients
            .iter()
            .filter(|(_, client)| client.role >= role)
            .map(|(&id, _)| id)
            .collect()
    }

    pub(super) fn drain_failure(&self, position: usize) -> Option<Error> {
        self.drain.failure_after(self.waiting[position].drains_begun)
    }

    pub(super) fn await_drain(&mut self, position: usize, step: Option<&(String, u64)>) -> Served {
        let Waiting { serial, units_made, .. } = self.waiting[position];
        self.waiting[position].wants_drain = true;
        let reached = match step {
            None => {
                self.tables_have_drained(position)
                    && self.has_all_reached(serial)
                    && self.catalog().units.range(..=units_made).next().is_none()
            }
            Some((name, number)) => match self.catalog().find(name, Some(*number)) {
                Some(step) => !self.drain.unfinished && self.drain.directory.has(&step),
                None => {
                    let displaced =
                        self.catalog().streams.get(name).and_then(|stream| stream.state.displaced);
                    if displaced.is_none_or(|displaced| displaced.number < *number) {
                        let error = error!(
                            NotFound,
                            "step {number} of {name:?} was removed, and so will not be drained"
                        );
                        return Some(Err(error.at_step(*number)));
                    }
                    self.drain.has_reached(name, serial)
                }
            },
        };
        if reached { Some(Ok(Answer::Done)) } else { self.drain_failure(position).map(Err) }
    }

    pub(super) fn remove(&mut self, position: usize, name: &str, number: Option<u64>) -> Served {
        if !self.waiting[position].proposed {
            let Some(stream) = self.catalog().streams.get(name).filter(|stream| stream.exists()) else {
                return Some(Err(error!(NotFound, "there is no stream {name:?}")));
            };
            match number {
                Some(number) if !stream.steps.contains_key(&number) => {
                    return Some(Err(
                        error!(NotFound, "there is no step {number} in {name:?}").at_step(number)
                    ));
                }
                None if !stream.writers.is_empty() => {
                    return Some(Err(error!(
                        Conflict,
                        "{name:?} is being written; remove it once its writers have closed"
                    )));
                }
                None if self.catalog().prepared_in(name).next().is_some() => return None,
                _ => self.propose_once(position, Command::Remove { stream: name.to_owned(), number })?,
            }
        }
        let shown = !self.catalog().is_cutting(name)
            && (number.is_some() || self.drain.has_reached(name, self.waiting[position].serial));
        if shown && !self.drain.unfinished {
            Some(Ok(Answer::Done))
        } else {
            self.drain_failure(position).map(Err)
        }
    }
}
