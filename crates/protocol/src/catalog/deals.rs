//! How a transaction takes effect: its steps and its deeds, all in one entry.

use std::collections::{BTreeMap, BTreeSet};

use millpond_model::{Error, GroupId, Serial, StepKey, error};
use serde::{Deserialize, Serialize};

use super::{Buffered, Catalog, Cause, Checkpoint, Effect, Horizon, LaneKey, Outcome, TxKey};
use crate::{
    deal::{Deed, Joint, Partners},
    file::{FileId, PATCHES},
    journal::{Contents, Flow, Marks, StepEntry},
    life::SNAPSHOTS,
    vote::{Delivery, Failure, Seq},
};

pub const FENCED: &str = "a later run has taken over the stream, so this one must stop writing it";

/// A transaction that has passed the root's checks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deal {
    pub tx: TxKey,
    /// Sorted by stream and number.
    pub steps: Vec<NewStep>,
    pub deeds: BTreeSet<Deed>,
    /// `Some` if it is partial, with the ranks that it lacks.
    pub absent: Option<Vec<u32>>,
    /// With these it is only prepared.
    pub partners: Option<Partners>,
    /// The ranks for which it is a checkpoint.
    pub horizons: BTreeMap<Horizon, BTreeSet<u32>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewStep {
    pub part: u64,
    pub stream: String,
    pub number: u64,
    pub round: u64,
    pub bytes: u64,
    pub edition: u64,
    /// It lacks some ranks.
    pub partial: bool,
    pub delivery: Option<Delivery>,
}

/// A transaction that did more than write one step, until one journal record shows all of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    pub steps: Vec<StepKey>,
    /// Those that are about steps.
    pub deeds: Vec<Deed>,
    pub joint: Option<u64>,
    /// The tables that it writes and the files that it makes. With any, it has a serial that is its own.
    pub tables: BTreeSet<String>,
    pub files: Vec<FileId>,
    pub serial: Serial,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shared {
    pub joint: Joint,
    /// `None` if only the journal told of it.
    pub tx: Option<TxKey>,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    InDoubt,
    /// What it removed stays in the directory until the other stores' directories show it too.
    Committed,
    /// Only the journal has yet to forget it.
    Over,
}

/// A step that a transaction has to itself, among those of one name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claimed {
    pub name: String,
    /// `None` if the members were told that the stream has ended.
    pub step: Option<StepKey>,
}

impl Catalog {
    pub fn in_doubt(&self) -> impl Iterator<Item = &Shared> {
        self.joints.values().filter(|shared| shared.phase == Phase::InDoubt)
    }

    /// The steps of a stream that have their places in its order, and may yet commit.
    pub fn prepared_in(&self, stream: &str) -> impl Iterator<Item = &StepKey> {
        let steps = self.in_doubt().flat_map(|shared| &shared.joint.steps);
        steps.map(|(step, _)| step).filter(move |step| step.stream == stream)
    }

    /// Whether some transaction may yet have this step for claimants of `name`.
    pub fn is_claimed(&self, step: &StepKey, name: &str) -> bool {
        let is_it = |deed: &Deed| matches!(deed, Deed::Have(own, by) if own == step && by == name);
        self.claims.values().any(|claim| claim.step.as_ref() == Some(step) && claim.name == name)
            || self.in_doubt().any(|shared| shared.joint.deeds.iter().any(is_it))
    }

    pub(super) fn commit(&mut self, deal: Deal, effects: &mut Vec<Effect>) {
        let state = self.lanes.entry(deal.tx.lane.clone()).or_default();
        if state.fenced || state.next != deal.tx.seq {
            return;
        }
        let objection = self.objection(&deal);
        let Deal { tx, steps, deeds, absent, partners, horizons } = deal;
        if let Some(error) = objection {
            return self.abort(tx.lane, tx.seq, error.into());
        }
        let state = self.lanes.get_mut(&tx.lane).expect("it was just made");
        let tolerant = absent.is_some();
        state.prepare(tx.seq, absent.unwrap_or_default());
        let mut entries = Vec::new();
        for NewStep { part, stream, number, bytes, edition, partial, delivery, .. } in steps {
            self.serial.count += 1;
            let (key, tx) = (StepKey { stream, number, serial: self.serial }, tx.with_part(part));
            if key.stream != PATCHES && key.stream != SNAPSHOTS {
                self.note_tolerance(tx.lane.group, &key.stream, tolerant, effects);
            }
            effects.push(Effect::Buffered(key.serial, tx.clone()));
            entries.push((key.clone(), StepEntry { serial: key.serial, bytes, partial }));
            if let Some(Delivery { store, serial, .. }) = delivery {
                self.change(&key.stream, effects, |stream| _ = stream.state.received.insert(store, serial));
            }
            self.buffered.insert(key.serial, Buffered { key, tx, bytes, edition, delivery });
        }
        if let Some((snapshots, _)) = entries.extract_if(.., |(key, _)| key.stream == SNAPSHOTS).last() {
            for (horizon, ranks) in horizons {
                let (step, snapshots) = (entries[0].0.clone(), Some((tx.seq, snapshots.clone())));
                self.add_checkpoint(tx.lane.group, Checkpoint { step, snapshots, ranks, horizon });
            }
            self.release_snapshots(snapshots.serial, effects);
        }
        match partners {
            Some(partners) => {
                let (id, joint) = (partners.id, Joint { partners, steps: entries, deeds });
                self.joints.insert(id, Shared { joint, tx: Some(tx), phase: Phase::InDoubt });
            }
            None => {
                self.conclude(&tx, Ok(()));
                self.enact(entries, &deeds, None, effects);
            }
        }
    }

    fn note_tolerance(&mut self, group: GroupId, stream: &str, tolerant: bool, effects: &mut Vec<Effect>) {
        let state = self.lanes.entry(LaneKey { group, stream: stream.to_owned() }).or_default();
        (state.tolerant, state.resumed) = (tolerant, Default::default());
        if tolerant {
            self.change(stream, effects, |stream| stream.add_writer(group));
        }
    }

    fn objection(&self, Deal { tx, steps, deeds, .. }: &Deal) -> Option<Error> {
        let of_step = |NewStep { stream: name, number, round, delivery, .. }: &NewStep| {
            let (lane, stream) =
                (LaneKey { group: tx.lane.group, stream: name.clone() }, self.streams.get(name));
            let aborted = |reason| error!(Aborted, "step {number} of {name:?} aborted: {reason}");
            let is_out_of_turn = |delivery: Delivery| {
                let last = stream.and_then(|stream| stream.state.received.get(&delivery.store));
                last.copied().unwrap_or_default() != delivery.after
            };
            let error = match self.lanes.get(&lane) {
                _ if delivery.is_some_and(is_out_of_turn) => {
                    aborted("it is not the next that its store has to forward")
                }
                Some(state) if state.fenced => aborted(FENCED),
                Some(state) if state.next.round != *round => {
                    aborted("a member called resume or rewind meanwhile")
                }
                _ => stream?.refusal(name, *number).or_else(|| {
                    (stream?.state.flow == Flow::Finished).then(|| {
                        error!(
                            Invalid,
                            "step {number} of {name:?} came after finish(); resume or rewind to go on"
                        )
                    })
                })?,
            };
            Some(error.at_step(*number))
        };
        let gone = || {
            let step = deeds.iter().filter_map(Deed::step).find(|step| !self.lists(step))?;
            let error = error!(Conflict, "a transaction did not commit: {step} was removed while it ran");
            Some(error.at_step(step.number))
        };
        steps.iter().find_map(of_step).or_else(gone).or_else(|| self.objection_of_tables(tx, deeds))
    }

    fn conclude(&mut self, tx: &TxKey, outcome: Result<(), Failure>) {
        self.lanes.get_mut(&tx.lane).into_iter().for_each(|state| state.conclude(tx.seq, outcome.clone()));
    }

    fn enact(
        &mut self,
        mut steps: Vec<(StepKey, StepEntry)>,
        deeds: &BTreeSet<Deed>,
        joint: Option<u64>,
        effects: &mut Vec<Effect>,
    ) {
        self.totals.note_commit(&steps);
        let patch = steps.extract_if(.., |(step, _)| step.stream == PATCHES).next();
        let written = deeds.iter().filter_map(Deed::written);
        let files = patch.map(|(patch, _)| self.edit_files(effects).take_patch(patch.serial, written));
        let tables = self.commit_to_tables(deeds);
        self.serial.count += u64::from(!tables.is_empty());
        let unit = Unit {
            steps: steps.iter().map(|(step, _)| step.clone()).collect(),
            deeds: deeds.iter().filter(|deed| deed.step().is_some()).cloned().collect(),
            joint,
            tables,
            files: files.unwrap_or_default(),
            serial: self.serial,
        };
        if unit.steps.len() + unit.tables.len() + unit.files.len() > 1
            || !unit.deeds.is_empty()
            || joint.is_some()
        {
            self.units_made += 1;
            self.units.insert(self.units_made, unit);
        }
        for (step, entry) in steps {
            // A recovery may have found it in the directory.
            if self.lists(&step) {
                continue;
            }
            let replaced: Option<Vec<_>> =
                self.streams.get(&step.stream).map(|stream| stream.in_the_way_of(step.number).collect());
            for number in replaced.unwrap_or_default() {
                self.cut_step(&self.find(&step.stream, Some(number)).expect("it is listed"), effects);
            }
            effects.push(Effect::Committed(step.clone()));
            self.change(&step.stream, effects, |stream| stream.insert(step.number, entry, &Marks::default()));
        }
        for deed in deeds {
            match deed {
                Deed::Have(..) | Deed::Remove(_) => self.mark(deed, true, effects),
                Deed::AddService(endpoint) => self.services.list(endpoint),
                Deed::RetireService(endpoint) if !deeds.contains(&Deed::AddService(endpoint.clone())) => {
                    self.services.retire(endpoint)
                }
                Deed::RetireService(_) | Deed::Table(_) | Deed::File(_) => {}
                Deed::AddServer(server, _) => self.members.invite(*server),
                Deed::RetireServer(server, _) => self.members.retire(*server),
            }
        }
    }

    /// Spares the step that takes its place, although that has its serial already.
    fn cut_step(&mut self, step: &StepKey, effects: &mut Vec<Effect>) {
        self.cut(&step.stream, step.number..=step.number, Cause::Asked, effects);
        self.cuts.values_mut().next_back().expect("it was just made").committed_by = step.serial;
    }

    fn mark(&mut self, deed: &Deed, marked: bool, effects: &mut Vec<Effect>) {
        let name = if let Deed::Have(_, name) = deed { Some(name.as_str()) } else { None };
        if let Some(step) = deed.step() {
            self.change(&step.stream, effects, |stream| stream.mark(step.serial, name, marked));
        }
    }

    /// The other stores have spoken. `Over` is an abort for one that is in doubt.
    pub(super) fn resolve(&mut self, id: u64, phase: Phase, reason: &str, effects: &mut Vec<Effect>) {
        let Some(shared) = self.joints.get_mut(&id) else { return };
        let (was, Shared { joint, tx, .. }) = (std::mem::replace(&mut shared.phase, phase), shared.clone());
        effects.extend(
            joint.deeds.iter().filter_map(Deed::step).map(|step| Effect::Changed(step.stream.clone())),
        );
        match (was, phase) {
            (Phase::InDoubt, Phase::Committed) => {
                tx.iter().for_each(|tx| self.conclude(tx, Ok(())));
                self.enact(joint.steps, &joint.deeds, Some(id), effects);
            }
            (Phase::InDoubt, _) => {
                let error =
                    error!(Aborted, "a transaction with {} aborted: {reason}", joint.partners.others());
                self.totals.note_abort(error.message());
                tx.iter().for_each(|tx| self.conclude(tx, Err(error.clone().into())));
                effects.extend(joint.steps.into_iter().map(|(step, _)| Effect::Removed(step)));
            }
            _ => {}
        }
    }

    /// Takes the joint transactions from the journal that this catalog does not know.
    pub(super) fn adopt_joints(&mut self, contents: &Contents) {
        for (&id, joint) in &contents.joints {
            if self.joints.contains_key(&id) {
                continue;
            }
            let mut joint = joint.clone();
            joint.steps.retain(|(step, _)| contents.prepared.contains(step) && !self.lists(step));
            for (key, entry) in &joint.steps {
                let nobody = LaneKey { group: GroupId(0), stream: String::new() };
                let tx = TxKey::new(nobody, Seq { round: key.serial.epoch, count: key.serial.count });
                let buffered =
                    Buffered { key: key.clone(), tx, bytes: entry.bytes, edition: 0, delivery: None };
                self.buffered.entry(key.serial).or_insert(buffered);
            }
            self.joints.insert(id, Shared { joint, tx: None, phase: Phase::InDoubt });
        }
    }

    /// A part of a transaction is lost before that has drained, so the rest is taken back. False if there is none.
    pub(super) fn undo_unit(
        &mut self,
        is_it: impl Fn(&Unit) -> bool,
        cause: &str,
        effects: &mut Vec<Effect>,
    ) -> bool {
        let found = self.units.extract_if(.., |_, unit| is_it(unit) && unit.joint.is_none()).next();
        found.map(|(_, unit)| self.take_back(unit, cause, effects)).is_some()
    }

    fn take_back(
        &mut self,
        Unit { steps, deeds, tables, files, .. }: Unit,
        cause: &str,
        effects: &mut Vec<Effect>,
    ) {
        for deed in &deeds {
            let step = deed.step().expect("a unit has no others");
            // The root lists it again, if the directory has it.
            self.cuts.retain(|_, cut| {
                cut.cause != Cause::Deed || !cut.covers(&step.stream, step.number, step.serial)
            });
            self.mark(deed, false, effects);
        }
        steps.iter().for_each(|step| _ = self.lose(step, cause, effects));
        tables.iter().for_each(|name| self.lose_table(name, cause, effects));
        files.into_iter().for_each(|file| self.edit_files(effects).lose(file, cause));
    }

    /// All tables and files go back to the directory, so the transactions that wrote them keep only what that has.
    ///
    /// A newer file of a table is no proof that one has drained: other servers may have taken it back first.
    pub(super) fn cut_units_back_to(&mut self, contents: &Contents, cause: &str) {
        let mut hit = Vec::new();
        for (&id, unit) in &mut self.units {
            let has_files = !std::mem::take(&mut unit.files).is_empty();
            if unit.joint.is_none() && (has_files || !unit.tables.is_empty()) {
                unit.steps.retain(|step| !contents.has(step));
                unit.deeds.retain(|deed| !contents.shows(deed));
                hit.push(id);
            }
        }
        self.units.retain(|_, unit| unit.joint.is_none() || !unit.is_shown_in(contents));
        let cause = format!("it is of one transaction with a write to a table or file, and {cause}");
        for id in hit {
            self.units.remove(&id).into_iter().for_each(|unit| self.take_back(unit, &cause, &mut Vec::new()));
        }
    }

    /// Frees what transactions held that are now decided.
    pub(super) fn free_claims(&mut self) {
        let is_over = |tx: &TxKey| self.outcome(tx) != Outcome::Undecided;
        let held = self.claims.keys().map(|key| &key.0).chain(self.services.retirers());
        for tx in held.filter(|tx| is_over(tx)).cloned().collect::<BTreeSet<_>>() {
            self.claims.retain(|key, _| key.0 != tx);
            self.services.call_off(&tx);
        }
    }
}
