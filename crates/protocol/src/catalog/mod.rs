//! What is small and must be agreed. Applying the same commands in the same order gives the same catalog,
//! and a command that has been overtaken changes nothing.

mod command;
pub mod consensus;
mod deals;
mod files;
mod lane;
mod lineages;
mod members;
mod raft_log;
pub mod replica;
mod roster;
mod services;
mod stream;
mod tables;
#[cfg(test)]
mod tests;
mod totals;
pub mod wire;

use std::{collections::BTreeMap, ops::RangeInclusive};

pub use command::{Command, Effect};
pub use deals::{Claimed, Deal, FENCED, NewStep, Phase, Shared, Unit};
pub use files::{Demand, Edit, File, FileCommand, What};
pub use lane::{LaneKey, LaneState, Outcome, Turned, TxKey};
pub use lineages::{Checkpoint, Horizon, Lineage};
pub use members::{Members, VOTERS_MAX};
use millpond_model::{BufferId, ClientId, GroupId, Serial, StepKey};
pub use roster::{Arrival, Fate, Group, Member, Roster, Seats};
use serde::{Deserialize, Serialize};
pub use services::{Service, ServiceChange};
pub use stream::{Floor, Reader, Stream};
pub use tables::{Table, TableChange};

use crate::{
    deal::Deed,
    journal::{Contents, Flow, Mark, StreamContents},
    message::Turn,
    vote::Delivery,
};

const LOSSES_MAX: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    /// The newest commit's.
    pub serial: Serial,
    /// The serial of the last death that the journal has to know of.
    pub death: Serial,
    pub members: Members,
    pub totals: crate::status::Totals,
    pub roster: Roster,
    pub streams: BTreeMap<String, Stream>,
    /// The steps, listed or not, whose records the servers keep.
    pub buffered: BTreeMap<Serial, Buffered>,
    pub lanes: BTreeMap<LaneKey, LaneState>,
    /// Removals that the directory does not show yet.
    pub cuts: BTreeMap<u64, Cut>,
    cuts_made: u64,
    pub units: BTreeMap<u64, Unit>,
    pub units_made: u64,
    pub joints: BTreeMap<u64, Shared>,
    /// By transaction, and their count in it.
    pub claims: BTreeMap<(TxKey, u32), Claimed>,
    pub services: services::Services,
    pub tables: tables::Tables,
    pub files: files::Files,
    /// Committed steps that were lost, for the next `resume` to name.
    pub losses: Vec<Loss>,
    /// Oldest first. They outlast their group, for as long as one of its lineages does.
    pub checkpoints: BTreeMap<GroupId, Vec<Checkpoint>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Buffered {
    pub key: StepKey,
    pub tx: TxKey,
    pub bytes: u64,
    /// Of its manifest.
    pub edition: u64,
    pub delivery: Option<Delivery>,
}

/// Removes a stream's steps with numbers in `first..=last` that were committed by then, wherever they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub stream: String,
    pub first: u64,
    pub last: u64,
    committed_by: Serial,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Asked,
    Damage,
    /// A transaction's. It cancels no drain, and the directory shows it no sooner than the rest of that.
    Deed,
}

impl Cut {
    pub fn covers(&self, stream: &str, number: u64, serial: Serial) -> bool {
        self.stream == stream && (self.first..=self.last).contains(&number) && serial <= self.committed_by
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// The stream, if a step of it is known to have been committed and damaged.
    pub damaged: Option<String>,
    pub text: String,
}

impl Catalog {
    pub fn apply(&mut self, command: Command, effects: &mut Vec<Effect>) {
        match command {
            Command::Epoch(epoch) => {
                self.serial = self.serial.max(Serial { epoch, count: 0 });
                self.roster.begin_epoch(epoch);
                // The journal may have told of doomed steps that nobody is owed.
                for name in self.streams.keys().cloned().collect::<Vec<_>>() {
                    self.cut_condemned(&name, effects);
                }
            }
            Command::Enlist(entrants) => entrants.iter().for_each(|entrant| self.members.enlist(entrant)),
            Command::Seat(member) => self.members.seat(member),
            Command::Dismiss { member, dead } => {
                self.members.dismiss(member, dead);
                // With more copies than a majority, its own catalog cannot tell it that it was left behind.
                if dead && self.members.copies() > 2 {
                    self.serial.count += 1;
                    self.death = self.serial;
                }
            }
            Command::Admit(arrivals) => {
                for arrival in &arrivals {
                    if self.roster.has_missed_a_welcome(arrival) {
                        self.see_off(arrival.client, effects);
                    }
                }
                self.unbind_followers(&arrivals);
                arrivals.into_iter().for_each(|arrival| self.roster.admit(arrival, effects))
            }
            Command::Become(client, role) => self.roster.promote(client, role),
            Command::Close { client, clean } => {
                self.roster.depart(client, Some(if clean { Fate::Closed } else { Fate::Died }), effects);
                self.close_lineage(client);
                self.services.see_off(client);
                self.files.see_off(client);
            }
            Command::Gone(clients) => clients.into_iter().for_each(|client| self.see_off(client, effects)),
            Command::Forsake(lineages) => self.forsake(&lineages, effects),
            Command::Disband(group) => self.disband(group, effects),
            Command::Rule { group, question, call, offer } => {
                if let Some(group) = self.roster.groups.get_mut(&group) {
                    group.rulings.entry(question).or_default().offer(call, offer);
                }
            }
            Command::Retrying(retrying) => self.roster.retrying = retrying,
            Command::Drop(serials) => {
                let dropped = serials.iter().filter_map(|serial| self.buffered.remove(serial));
                effects.extend(dropped.map(|step| Effect::Dropped(step.tx)));
            }
            Command::Configure { stream, change } => self.change(&stream, effects, |stream| {
                stream.state.options = change.applied_to(stream.state.options);
            }),
            Command::Fence(lane) => self.fence(lane, effects),
            Command::Yield(lane) => self.lanes.entry(lane).or_default().fence(),
            Command::Open { lane, round } => {
                self.lanes.entry(lane.clone()).or_default().opened_round = Some(round);
                self.change(&lane.stream, effects, |stream| stream.add_writer(lane.group));
            }
            Command::Commit(deal) => self.commit(*deal, effects),
            Command::Resolve { joint, phase, reason } => self.resolve(joint, phase, &reason, effects),
            Command::Enrol { stream, name } => self.change(&stream, effects, |stream| stream.enrol(name)),
            Command::Claim { tx, count, claimed } => {
                self.lanes.entry(tx.lane.clone()).or_default();
                self.claims.insert((tx, count), claimed);
            }
            Command::Service(endpoint, change) => self.services.apply(endpoint, change),
            Command::Abort { lane, seq, failure } => self.abort(lane, seq, failure),
            Command::Resume { lane, round, step } => {
                if let Some(stream) = self.streams.get_mut(&lane.stream) {
                    stream.passed_over = self.serial;
                }
                let (group, state) = (lane.group, self.lanes.entry(lane).or_default());
                if state.may_turn(round) {
                    let warnings = self.losses.drain(..).map(|loss| loss.text).collect();
                    state.turn(round, Turned { turn: Turn::Resume, step: step.clone(), warnings });
                    step.iter().flatten().for_each(|step| self.hold_resumed(group, step));
                }
            }
            Command::Rewind { lane, round, keep_up_to } => {
                let state = self.lanes.entry(lane.clone()).or_default();
                if state.may_turn(round) {
                    state.turn(
                        round,
                        Turned { turn: Turn::Rewind(keep_up_to), step: Ok(None), warnings: vec![] },
                    );
                    let first = keep_up_to.map_or(0, |kept| kept.saturating_add(1));
                    self.cut(&lane.stream, first..=u64::MAX, Cause::Asked, effects);
                    self.change(&lane.stream, effects, |stream| stream.forget_displaced_above(keep_up_to));
                }
            }
            Command::Finish { stream } => {
                self.change(&stream, effects, |stream| stream.state.flow = Flow::Finished)
            }
            Command::Leave { lane, ending } => {
                self.change(&lane.stream, effects, |stream| stream.remove_writer(lane.group, ending))
            }
            Command::GiveUp => {
                for name in self.deserted_streams().cloned().collect::<Vec<_>>() {
                    self.change(&name, effects, |stream| stream.state.flow = Flow::Lost);
                }
            }
            Command::Follow { stream, id, name, client, cursor } => {
                self.update(&stream, effects, |stream| stream.follow(id, Reader { name, client, cursor }));
                effects.push(Effect::Moved(stream));
            }
            Command::Unfollow { stream, id } => self.change(&stream, effects, |stream| {
                stream.readers.remove(&id);
            }),
            Command::ForgetFollower { stream, name } => {
                self.change(&stream, effects, |stream| stream.forget(&name))
            }
            Command::Remove { stream, number: Some(number) } => {
                self.cut(&stream, number..=number, Cause::Asked, effects)
            }
            Command::Remove { stream, number: None } => {
                self.cut(&stream, 0..=u64::MAX, Cause::Asked, effects);
                self.change(&stream, effects, Stream::reset);
            }
            Command::Lose { step, cause } => {
                if self.lose(&step, &cause, effects) {
                    let cause = format!("it is of one transaction with {step}");
                    self.undo_unit(|unit| unit.steps.contains(&step), &cause, effects);
                }
            }
            Command::Table(name, change) => self.change_table(name, change, effects),
            Command::Files(command) => self.change_files(*command, effects),
            Command::Restore { step, entry, marks } => {
                self.change(&step.stream, effects, |stream| stream.restore(step.number, entry, &marks))
            }
            Command::Journaled { cuts, units, joints } => {
                cuts.iter().for_each(|id| drop(self.cuts.remove(id)));
                joints.iter().for_each(|id| drop(self.joints.remove(id)));
                let deeds = units.iter().filter_map(|id| self.units.remove(id)).flat_map(|unit| unit.deeds);
                effects.extend(
                    deeds.filter_map(|deed| Some(Effect::Changed(Deed::step(&deed)?.stream.clone()))),
                );
            }
        }
        self.free_claims();
        self.prune_checkpoints(effects);
    }

    /// False if it was not listed.
    fn lose(&mut self, step: &StepKey, cause: &str, effects: &mut Vec<Effect>) -> bool {
        let is_listed = self.lists(step);
        if is_listed {
            self.cut(&step.stream, step.number..=step.number, Cause::Damage, effects);
            self.note_loss(Some(step.stream.clone()), format!("{step} was committed, and is lost: {cause}"));
        }
        is_listed
    }

    pub fn outcome(&self, tx: &TxKey) -> Outcome<'_> {
        match self.lanes.get(&tx.lane) {
            Some(state) => state.outcome(tx.seq),
            None if self.roster.groups.contains_key(&tx.lane.group) => Outcome::Undecided,
            None => Outcome::Forgotten,
        }
    }

    pub fn lanes_of(&self, group: GroupId) -> impl Iterator<Item = &LaneKey> {
        let lanes = self.lanes.range(LaneKey { group, stream: String::new() }..).map(|(lane, _)| lane);
        lanes.take_while(move |lane| lane.group == group)
    }

    /// Whether this very commit of the step is one of its stream's steps.
    pub fn lists(&self, step: &StepKey) -> bool {
        self.find(&step.stream, Some(step.number)).is_some_and(|listed| listed.serial == step.serial)
    }

    /// A step by number, or the highest.
    pub fn find(&self, stream: &str, number: Option<u64>) -> Option<StepKey> {
        let steps = &self.streams.get(stream)?.steps;
        let (&number, entry) =
            number.map_or_else(|| steps.last_key_value(), |number| steps.get_key_value(&number))?;
        Some(StepKey { stream: stream.to_owned(), number, serial: entry.serial })
    }

    pub fn cut_of(&self, stream: &str, number: u64, serial: Serial) -> Option<&Cut> {
        let covering = self.cuts.values().filter(|cut| cut.covers(stream, number, serial));
        covering.min_by_key(|cut| cut.cause == Cause::Deed)
    }

    /// Whether the directory has yet to show a rewind or a removal by hand.
    pub fn is_cutting(&self, stream: &str) -> bool {
        self.cuts.values().any(|cut| cut.stream == stream && cut.cause != Cause::Deed)
    }

    /// Streams whose writers died and were to be started again.
    pub fn deserted_streams(&self) -> impl Iterator<Item = &String> {
        let deserted = |stream: &Stream| stream.state.flow == Flow::Open && stream.writers.is_empty();
        self.streams.iter().filter(move |(_, stream)| deserted(stream)).map(|(name, _)| name)
    }

    /// A new cluster starts from what the directory holds.
    fn load(&mut self, contents: &Contents) {
        let cause = |Mark { card, .. }: &Mark| {
            format!("their buffer, {} on node {}, is not here", card.folder.display(), card.name())
        };
        let cause = contents.mark.as_ref().map(cause);
        for (name, stored) in &contents.streams {
            self.streams.insert(name.clone(), Stream::from(stored.clone()));
            if let Some(cause) = cause.as_ref().filter(|_| stored.state.flow == Flow::Open) {
                self.note_unknown_losses(name, cause);
            }
        }
        cause.iter().for_each(|cause| self.restart_tables(contents, cause));
        self.files = files::Files::after(contents, cause.as_deref());
        self.adopt_joints(contents);
    }

    /// Goes on with the `survivors`, of which `leader` is the only voter. This catalog is of `generation`.
    fn recover(&mut self, leader: BufferId, generation: u64, survivors: &[BufferId], contents: &Contents) {
        // A survivor that had got anywhere with a later generation would lead this recovery.
        let is_later = |Mark { generation: marked, card, .. }: &Mark| {
            *marked > generation && card.buffer != leader && !survivors.contains(&card.buffer)
        };
        let newest = self.serial;
        let is_ahead = |stored: &StreamContents| stored.steps.values().any(|step| step.serial > newest);
        let outdated = self.members.go_on_with(leader, survivors)
            || contents.mark.as_ref().is_some_and(is_later)
            || contents.death > newest
            || contents.filing.serial > newest
            || contents.streams.values().any(is_ahead)
            || contents.tables.values().any(|entry| entry.serial > newest)
            || contents.joints.keys().any(|id| !self.joints.contains_key(id));
        if !outdated {
            return;
        }
        // Outcomes may have been reported that this catalog lacks, so no writer can go on from where it is.
        for client in self.roster.clients.keys().copied().collect::<Vec<_>>() {
            self.see_off(client, &mut Vec::new());
        }
        self.forsake(&self.roster.lineages.keys().copied().collect::<Vec<_>>(), &mut Vec::new());
        self.lanes.values_mut().for_each(LaneState::fence);
        let cause = "more nodes were lost than there were copies";
        self.files = files::Files::after(contents, Some(cause));
        for (name, stored) in &contents.streams {
            if is_ahead(stored) || !self.streams.contains_key(name) {
                self.streams.insert(name.clone(), Stream::from(stored.clone()));
            }
        }
        self.cut_units_back_to(contents, cause);
        self.restart_tables(contents, cause);
        for (name, stored) in &contents.streams {
            if stored.state.flow == Flow::Open || self.streams[name].state.flow == Flow::Open {
                self.note_unknown_losses(name, cause);
            }
        }
        self.adopt_joints(contents);
        self.free_claims();
    }

    fn note_unknown_losses(&mut self, name: &str, cause: &str) {
        let steps = self.streams[name].highest().map_or(String::new(), |last| format!(" after step {last}"));
        self.note_loss(
            None,
            format!("any steps of {name:?}{steps} that were committed and not drained are lost: {cause}"),
        );
    }

    fn disband(&mut self, group: GroupId, effects: &mut Vec<Effect>) {
        let Some(ending) = self.roster.groups.get(&group).map(Group::ending) else { return };
        for lane in self.lanes_of(group).cloned().collect::<Vec<_>>() {
            self.lanes.remove(&lane);
            self.change(&lane.stream, effects, |stream| {
                stream.remove_writer(group, ending);
                stream.owner.take_if(|owner| *owner == group);
            });
        }
        self.roster.disband(group);
    }

    /// A client that the roster does not know registers its followers again. Any that a recovered catalog still has
    /// of it may have ended since, so they count as not yet connected.
    fn unbind_followers(&mut self, arrivals: &[Arrival]) {
        let is_stranger = |client: &mut ClientId| {
            !self.roster.clients.contains_key(client) && arrivals.iter().any(|own| own.client == *client)
        };
        for reader in self.streams.values_mut().flat_map(|stream| stream.readers.values_mut()) {
            reader.client.take_if(is_stranger);
        }
    }

    fn see_off(&mut self, client: ClientId, effects: &mut Vec<Effect>) {
        self.roster.depart(client, None, effects);
        self.services.see_off(client);
        self.files.see_off(client);
        let Some(alone) = self.roster.clients.remove(&client).map(|gone| gone.seats.alone) else { return };
        if self.lanes_of(alone).next().is_none() {
            self.roster.disband(alone);
        }
        effects.push(Effect::Ailing(alone));
    }

    fn note_loss(&mut self, damaged: Option<String>, text: String) {
        if self.losses.len() < LOSSES_MAX {
            self.losses.push(Loss { damaged, text });
        }
    }

    fn fence(&mut self, lane: LaneKey, effects: &mut Vec<Effect>) {
        if self.lanes.entry(lane.clone()).or_default().fenced {
            return;
        }
        let earlier = self.streams.entry(lane.stream.clone()).or_default().owner.replace(lane.group);
        if let Some(group) = earlier.filter(|&earlier| earlier != lane.group) {
            self.lanes.entry(LaneKey { group, stream: lane.stream.clone() }).or_default().fence();
            self.change(&lane.stream, effects, |stream| {
                // The newcomer stands in for the earlier writers, so followers wait for it.
                if stream.writers.remove(&group) {
                    stream.writers.insert(lane.group);
                }
            });
        }
    }

    fn cut_condemned(&mut self, name: &str, effects: &mut Vec<Effect>) {
        for number in self.streams[name].condemned() {
            self.cut(name, number..=number, Cause::Deed, effects);
        }
    }

    fn cut(&mut self, name: &str, numbers: RangeInclusive<u64>, cause: Cause, effects: &mut Vec<Effect>) {
        let (first, last) = numbers.into_inner();
        self.cuts_made += 1;
        self.cuts.insert(
            self.cuts_made,
            Cut { stream: name.to_owned(), first, last, committed_by: self.serial, cause },
        );
        if let Some(stream) = self.streams.get_mut(name) {
            for number in stream.steps.range(first..=last).map(|(&number, _)| number).collect::<Vec<_>>() {
                effects.push(Effect::Removed(stream.remove(name, number)));
            }
        }
        effects.push(Effect::Changed(name.to_owned()));
    }

    fn change(&mut self, name: &str, effects: &mut Vec<Effect>, change: impl FnOnce(&mut Stream)) {
        self.update(name, effects, change);
        effects.push(Effect::Changed(name.to_owned()));
    }

    /// Every change to a stream ends here, so retention always holds and nothing empty is kept.
    fn update(&mut self, name: &str, effects: &mut Vec<Effect>, change: impl FnOnce(&mut Stream)) {
        change(self.streams.entry(name.to_owned()).or_default());
        self.cut_condemned(name, effects);
        let stream = self.streams.get_mut(name).expect("it was just made");
        effects.extend(stream.trim(name).into_iter().map(Effect::Removed));
        if stream.is_unused() {
            self.streams.remove(name);
        }
    }
}
