//! Takes requests in, and keeps those that must wait until they can be answered.

use std::{sync::Arc, time::Duration};

use millpond_model::{ClientId, Result, Serial, error, names};

use super::Root;
use crate::{
    catalog::Command,
    file::FileRequest,
    message::{Answer, Attempt, Claiming, Request},
};

/// A request that has not been answered. It is not logged: its client's home sends it again to the next root.
pub(super) struct Waiting {
    pub client: ClientId,
    pub id: u64,
    pub request: Arc<Request>,
    /// The newest commit when it arrived.
    pub serial: Serial,
    pub arrived_at: Duration,
    pub units_made: u64,
    /// How many drains had begun when it arrived. It fails only if a later one does.
    pub drains_begun: u64,
    /// Its command has gone to the catalog.
    pub proposed: bool,
    /// It has come to wait for the drain.
    pub wants_drain: bool,
    /// The era that began when it came to wait for tables.
    pub era: Option<Serial>,
    /// It is not served before this round has shown that the root still leads, so no answer is stale.
    round: u64,
    /// The first roll call that began after it arrived.
    pub roll: u64,
    answered: bool,
}

/// `None` means that the request goes on waiting.
pub(super) type Served = Option<Result<Answer>>;

/// Like `?` on a `Result`, in a function that returns [`Served`].
macro_rules! or_answer {
    ($result:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Some(Err(error)),
        }
    };
}
pub(super) use or_answer;

impl Root {
    pub(super) fn accept(&mut self, client: ClientId, id: u64, request: Arc<Request>) {
        match &*request {
            Request::Hand { batch, .. } => return self.await_copies(client, id, batch, false),
            Request::Announce(batch) => return self.await_copies(client, id, batch, true),
            &Request::Release { id: held } => self.release(client, held),
            Request::Doubt { step } => self.doubt(step.serial),
            &Request::DoubtFile(handle) => self.doubt_file(client, handle),
            _ => return self.park(client, id, request),
        }
        self.reply(client, id, Ok(Answer::Done));
    }

    fn park(&mut self, client: ClientId, id: u64, request: Arc<Request>) {
        if let Err(error) = check(&request) {
            return self.reply(client, id, Err(error));
        }
        let settles = matches!(&*request, Request::File(own) if matches!(**own, FileRequest::Settle(_)));
        if settles
            || matches!(
                *request,
                Request::Close { .. }
                    | Request::Drain { .. }
                    | Request::Turn { .. }
                    | Request::Remove { .. }
                    | Request::RemoveTable(_)
            )
        {
            self.drain.hurry();
        }
        let (serial, drains_begun, round) =
            (self.catalog().serial, self.drain.begun, self.consensus.next_round());
        self.waiting.push(Waiting {
            client,
            id,
            request,
            serial,
            arrived_at: self.now,
            units_made: self.catalog().units_made,
            answered: false,
            drains_begun,
            proposed: false,
            wants_drain: false,
            era: None,
            round,
            roll: self.guests.next_roll(),
        });
    }

    pub(super) fn serve_waiting(&mut self) {
        for position in 0..self.waiting.len() {
            let Waiting { client, id, round, .. } = self.waiting[position];
            if !self.consensus.is_settled() {
                break;
            }
            if self.is_confirmed(round)
                && self.guests.is_admitted(client)
                && let Some(result) = self.serve(position)
            {
                self.waiting[position].answered = true;
                self.reply(client, id, result);
            }
        }
        self.waiting.retain(|waiting| !waiting.answered);
    }

    fn serve(&mut self, position: usize) -> Served {
        let Waiting { client, id, ref request, .. } = self.waiting[position];
        match &*request.clone() {
            &Request::Become(role) => {
                if role > self.catalog().roster.clients[&client].role {
                    self.propose(Command::Become(client, role))?;
                }
                self.tell_of_trouble(client, role);
            }
            Request::Configure { stream, change } => {
                or_answer!(self.check_no_table_at(stream));
                let known = self.catalog().streams.get(stream).map(|known| known.state.options);
                if known.is_some_and(|options| change.applied_to(options) == options) {
                    return Some(Ok(Answer::Done));
                }
                self.propose_once(position, Command::Configure { stream: stream.clone(), change: *change })?;
            }
            Request::Begin { lane, round, step } => {
                or_answer!(self.check_no_table_at(&lane.stream));
                return self.begin(client, lane, *round, *step);
            }
            Request::Explain { lane, seq, sub } => {
                return Some(self.explain_to(client, lane, *seq, sub.clone()));
            }
            Request::Pledge { lane, seq, part, sub } => {
                return self.pledge(position, lane, (*seq, *part), sub);
            }
            Request::Claim(claiming) => return self.claim(position, claiming),
            Request::Provide { endpoint, ready, call } => {
                return self.provide(position, endpoint, *ready, *call);
            }
            Request::Lookup(name) => return Some(Ok(self.lookup(name))),
            Request::Turn { lane, round, turn } => return self.turn(position, lane, *round, *turn),
            Request::Finish { stream } => {
                if self.lanes_writing(stream, None).any(|lane| self.votes_of(client, lane).next().is_some())
                    || self.catalog().prepared_in(stream).next().is_some()
                {
                    return None;
                }
                self.propose_once(position, Command::Finish { stream: stream.clone() })?;
            }
            Request::Rule { question, call, offer } => return self.rule(client, question, *call, *offer),
            Request::Standing => return Some(Ok(self.standing(client))),
            Request::Outcome { lane, seq, step } => return self.outcome_for(client, lane, *seq, *step),
            Request::Checkpoint { lane, exactly } => return self.checkpoint_for(client, id, lane, *exactly),
            Request::Reopen(step) => {
                return Some(self.hold(client, id, step.clone())?.map(|opened| Answer::Step(Some(opened))));
            }
            Request::Excerpt { step, wanted } => return self.excerpt(client, id, step, wanted),
            Request::List { stream, steps } => return Some(Ok(self.list(stream.as_deref(), *steps))),
            Request::Open { stream, number } => return self.open(client, id, stream, *number),
            Request::Locate { step, records } => return self.locate(client, id, step, records),
            Request::Follow(following) => return Some(self.follow(position, following)?.map(Answer::Cursor)),
            Request::Next { following, until_finish } => {
                return self.next_step(position, following, *until_finish);
            }
            Request::Unfollow(following) => return self.unfollow(position, following),
            Request::ForgetFollower { stream, name } => {
                self.propose_once(
                    position,
                    Command::ForgetFollower { stream: stream.clone(), name: name.clone() },
                )?;
            }
            Request::Table { name, change } => return self.open_table(name, change),
            Request::ListTables => return Some(Ok(self.list_tables())),
            Request::RemoveTable(name) => return self.remove_table(position, name),
            Request::File(request) => return Some(self.serve_file(position, request)?.map(Answer::File)),
            Request::Drain { step } => return self.await_drain(position, step.as_ref()),
            Request::Remove { stream, number } => return self.remove(position, stream, *number),
            &Request::Close { clean } => return self.close(position, clean),
            Request::Attempt(attempt, job) => {
                // The next attempt must not find a file that the last one left half written.
                self.knows_dead_writers(position).then_some(())?;
                self.forsake_absent(position, *job)?;
                let retrying = *attempt == Attempt::Retried;
                if retrying != self.catalog().roster.retrying {
                    self.propose(Command::Retrying(retrying))?;
                }
                if *attempt == Attempt::Over {
                    self.propose_once(position, Command::GiveUp)?;
                }
            }
            Request::Stop => return Some(self.ask_stop(client)),
            request => unreachable!("{request:?} is answered when it arrives"),
        }
        Some(Ok(Answer::Done))
    }

    pub(super) fn propose_once(&mut self, position: usize, command: Command) -> Option<()> {
        if std::mem::replace(&mut self.waiting[position].proposed, true) {
            Some(())
        } else {
            self.propose(command)
        }
    }

    fn release(&mut self, client: ClientId, id: u64) {
        // A turn is collective, so it goes on even if this member has stopped waiting for it.
        let withdrawn = |waiting: &Waiting| {
            (waiting.client, waiting.id) == (client, id) && !matches!(*waiting.request, Request::Turn { .. })
        };
        if let Some(position) = self.waiting.iter().position(withdrawn) {
            self.waiting.remove(position);
            self.reply(client, id, Err(error!(Interrupted, "the request was withdrawn")));
        }
        self.let_go(client, id);
    }
}

/// Names go into the directory's paths, so they are checked here as well as at the call.
fn check(request: &Request) -> Result<()> {
    match request {
        Request::Configure { stream, change } => change.check().and(names::check_stream(stream)),
        Request::Begin { lane, .. } | Request::Turn { lane, .. } => names::check_stream(&lane.stream),
        Request::Claim(Claiming { stream, .. }) | Request::Finish { stream } => names::check_stream(stream),
        Request::Follow(following) | Request::Next { following, .. } | Request::Unfollow(following) => {
            names::check_stream(&following.stream)
        }
        _ => Ok(()),
    }
}
