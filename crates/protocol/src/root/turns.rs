//! How a group enters a stream: its first step, `resume` and `rewind`. Each fences the group before it.

use std::collections::{BTreeMap, BTreeSet};

use millpond_model::{ClientId, ErrorKind, Keep, Result, Serial, StepKey, error};

use super::{
    Purpose, Root,
    requests::{Served, Waiting, or_answer},
};
use crate::{
    catalog::{Command, FENCED, Fate, LaneKey, Turned},
    message::{Answer, Lane, Request, Turn},
    node::{Job, Sabotage},
};

/// `resume` gives only a step that is known to be whole.
#[derive(Default)]
pub(super) struct Checks {
    /// Buffered steps that this root did not see committed, and has not had checked.
    pub doubted: BTreeSet<Serial>,
    /// Whether the highest of those have been sent to be checked.
    begun: bool,
    /// Of the directory's copies. `None` while the job runs. They serve one `resume`.
    results: BTreeMap<Serial, Option<Result<()>>>,
}

impl Checks {
    pub fn forget(&mut self, serial: Serial) {
        self.doubted.remove(&serial);
    }
}

impl Root {
    pub(super) fn begin(&mut self, client: ClientId, lane: &Lane, round: u64, number: u64) -> Served {
        let (lane, _) = or_answer!(self.seat_in(client, lane));
        let state = self.catalog().lanes.get(&lane);
        let (turned, opened) = state.map_or((0, None), |state| (state.next.round, state.opened_round));
        if state.is_some_and(|state| state.fenced) {
            return Some(Err(fenced(&lane).at_step(number)));
        }
        let (name, stream) = (&lane.stream, self.catalog().streams.get(&lane.stream));
        let ascending = stream.is_some_and(|stream| stream.state.options.keep != Keep::All);
        let in_the_way = |step: u64| step == number || (ascending && step > number);
        let for_commit = self.votes_of(client, &lane).filter(|(_, vote)| vote.refusal.is_none());
        let own = for_commit.filter_map(|(_, vote)| vote.number()).find(|&step| in_the_way(step));
        if round > turned || self.earlier_run_is_deciding(&lane) || (own.is_some() && self.is_deciding(&lane))
        {
            return None;
        }
        if let Some(refusal) = stream.and_then(|stream| stream.refusal(name, number)) {
            return Some(Err(refusal));
        }
        if let Some(step) = own {
            let before = number as i64 - 1;
            let error = error!(
                Exists,
                "step {number} of {name:?} cannot be written, since this process has written step {step}, \
                 which waits for other ranks; rewind({before}) to write from here again"
            );
            return Some(Err(error.at_step(number)));
        }
        or_answer!(self.take_stream(&lane)?.map_err(|error| error.at_step(number)));
        if opened < Some(round) {
            self.propose(Command::Open { lane: lane.clone(), round })?;
        }
        Some(Ok(Answer::Begun {
            highest: self.catalog().streams.get(&lane.stream).and_then(|stream| stream.highest()),
        }))
    }

    /// A step for which a dead run had all its votes in still commits, and its successor must see it.
    fn earlier_run_is_deciding(&self, lane: &LaneKey) -> bool {
        let mut ailing =
            self.guests.ailing.keys().flat_map(|&group| self.lanes_writing(&lane.stream, Some(group)));
        ailing.any(|other| self.is_deciding(other))
    }

    fn take_stream(&mut self, lane: &LaneKey) -> Option<Result<()>> {
        let group = &self.catalog().roster.groups[&lane.group];
        let owner = self.catalog().streams.get(&lane.stream).and_then(|stream| stream.owner);
        if group.key.is_none() || owner == Some(lane.group) || self.breaks(Sabotage::RunFencing) {
            return Some(Ok(()));
        }
        self.catalog().prepared_in(&lane.stream).next().is_none().then_some(())?;
        // A straggler of an old run must not fence the run that replaced it.
        let rival =
            owner.filter(|&owner| owner > lane.group).map(|owner| &self.catalog().roster.groups[&owner]);
        if rival.is_some_and(|rival| rival.has(Fate::Present)) {
            self.propose(Command::Yield(lane.clone()))?;
            return Some(Err(fenced(lane)));
        }
        self.propose(Command::Fence(lane.clone())).map(Ok)
    }

    /// The first member to get here carries the turn out, and the others read the result.
    pub(super) fn turn(&mut self, position: usize, lane: &Lane, round: u64, turn: Turn) -> Served {
        let Waiting { client, id, .. } = self.waiting[position];
        let (key, _) = or_answer!(self.seat_in(client, lane));
        let state = self.catalog().lanes.get(&key);
        if state.is_some_and(|state| state.fenced) {
            return Some(Err(fenced(&key)));
        }
        if state.is_none_or(|state| state.next.round < round) {
            if self.votes_of(client, &key).any(|(seq, _)| seq.round < round)
                || self.earlier_run_is_deciding(&key)
                || self.catalog().prepared_in(&key.stream).next().is_some()
            {
                return None;
            }
            or_answer!(self.take_stream(&key)?);
            let command = match turn {
                Turn::Resume => {
                    Command::Resume { step: self.highest_whole(&key.stream)?, lane: key.clone(), round }
                }
                Turn::Rewind(kept) if self.is_still_read(&key, round, kept) => return None,
                Turn::Rewind(keep_up_to) => Command::Rewind { lane: key.clone(), round, keep_up_to },
            };
            self.propose(command)?;
        }
        let stream = &key.stream;
        let Some(Turned { turn: first, step, warnings }) =
            self.catalog().lanes[&key].turns.get(&round).cloned()
        else {
            return Some(Err(error!(
                Unavailable,
                "this rank is too far behind the others in resuming or rewinding {stream:?}"
            )));
        };
        if first != turn {
            return Some(Err(error!(
                Invalid,
                "members disagree on {stream:?}: one called {first}, and this one {turn}"
            )));
        }
        if turn != Turn::Resume && self.catalog().is_cutting(stream) {
            return self.drain_failure(position).map(Err);
        }
        let step = match or_answer!(step) {
            Some(step) => Some(or_answer!(self.hold(client, id, step)?)),
            None => None,
        };
        Some(Ok(Answer::Turned { step, warnings }))
    }

    /// Whether a rewind would take the resumed step from a member that may not have read it yet.
    fn is_still_read(&self, lane: &LaneKey, round: u64, kept: Option<u64>) -> bool {
        let mut resumed = self.catalog().lanes.get(lane).into_iter().flat_map(|state| state.resumed.values());
        if resumed.all(|step| Some(step.number) <= kept) {
            return false;
        }
        let arrivals = self.waiting.iter().filter(|waiting| {
            matches!(&*waiting.request, Request::Turn { lane: own, round: at, .. } if own.stream == lane.stream && *at >= round)
        });
        let arrived: BTreeSet<_> = arrivals.map(|waiting| waiting.client).collect();
        let mut members = self.catalog().roster.groups[&lane.group].members.values();
        self.awaits_latecomers(lane.group)
            || members.any(|member| self.absence_of(member).is_none() && !arrived.contains(&member.client))
    }

    /// Goes down from the highest step until one is whole, and sets aside the damaged ones above it.
    fn highest_whole(&mut self, name: &str) -> Option<Result<Option<StepKey>>> {
        let mut damaged = Vec::new();
        let found = loop {
            let below = damaged.last().map_or(u64::MAX, |(step, _): &(StepKey, _)| step.number);
            let stream = self.catalog().streams.get(name);
            let next =
                stream.and_then(|stream| stream.steps.range(..below).rfind(|(_, entry)| !entry.partial));
            let Some((&number, entry)) = next else { break Ok(None) };
            let step = StepKey { stream: name.to_owned(), number, serial: entry.serial };
            match self.check(&step)? {
                Ok(()) => break Ok(Some(step)),
                Err(error) if error.kind() == ErrorKind::Corrupt => damaged.push((step, error)),
                Err(error) => break Err(error.context(format_args!("cannot read {step}")).at_step(number)),
            }
        };
        // A displaced step that is still in the directory is listed again once what displaced it is lost.
        let fallback = self.displaced_in_directory(name).any(|(_, entry)| !entry.partial);
        if found == Ok(None) && (fallback || self.drain.is_changing(name)) {
            self.lose(damaged.into_iter().filter(|_| fallback))?;
            return None;
        }
        self.checks.results.retain(|_, result| result.is_none());
        if found == Ok(None) {
            let way_out = "no earlier step is whole; rewind(-1) to start from scratch";
            if let Some((step, error)) = damaged.into_iter().next() {
                return Some(Err(error
                    .context(format_args!("{step} is damaged"))
                    .advise(way_out)
                    .at_step(step.number)));
            }
            let loss = self.catalog().losses.iter().find(|loss| loss.damaged.as_deref() == Some(name));
            return Some(loss.map_or(Ok(None), |loss| Err(error!(Corrupt, "{}; {way_out}", loss.text))));
        }
        if found.is_ok() {
            self.lose(damaged)?;
        }
        Some(found)
    }

    fn lose(&mut self, steps: impl IntoIterator<Item = (StepKey, millpond_model::Error)>) -> Option<()> {
        steps.into_iter().try_for_each(|(step, error)| {
            self.propose(Command::Lose {
                step,
                cause: format!("{error}; what is left of it goes to .millpond/damaged"),
            })
        })
    }

    /// `None` while the step is being read through, or may yet come back with a server.
    fn check(&mut self, step: &StepKey) -> Option<Result<()>> {
        if let Some(tx) = self.catalog().buffered.get(&step.serial).map(|buffered| buffered.tx.clone()) {
            if self.checks.doubted.contains(&step.serial) {
                self.doubt(step.serial);
            }
            let lot = self.lots.all.get(&tx);
            if lot.is_some_and(|lot| !lot.checking.is_empty()) {
                return None;
            } else if lot.is_some_and(|lot| lot.is_whole()) {
                return Some(Ok(()));
            } else if !self.drain.directory.has(step) {
                let is_held = self.drain.is_publishing(step.serial)
                    || self.drain.is_changing_tables()
                    || self.is_filing_any();
                let cause = self.cause_of_loss(&tx).filter(|_| !is_held)?;
                return self
                    .propose(Command::Lose { step: step.clone(), cause: cause.to_string() })
                    .and(None);
            }
        }
        if let Some(result) = self.checks.results.get(&step.serial) {
            return result.clone();
        }
        self.checks.results.insert(step.serial, None);
        self.run(Job::Verify(step.clone()), Purpose::Verify(step.clone()));
        None
    }

    pub(super) fn verified(&mut self, step: &StepKey, result: Result<()>) {
        self.checks.results.insert(step.serial, Some(result));
    }

    pub(super) fn doubt(&mut self, serial: Serial) {
        if let Some(tx) = self.catalog().buffered.get(&serial).map(|buffered| buffered.tx.clone()) {
            self.checks.forget(serial);
            self.check_copies(&tx);
        }
    }

    /// A crash left these steps, so `resume` is likely next: its check starts while clients are connecting.
    pub(super) fn check_inherited(&mut self) {
        if !std::mem::replace(&mut self.checks.begun, true) {
            let highest = self.catalog().streams.keys().filter_map(|name| self.catalog().find(name, None));
            highest.collect::<Vec<_>>().into_iter().for_each(|step| self.doubt(step.serial));
        }
    }
}

fn fenced(lane: &LaneKey) -> millpond_model::Error {
    error!(Aborted, "cannot go on with {:?}: {FENCED}", lane.stream)
}
