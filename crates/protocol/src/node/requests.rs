//! Takes requests in, and keeps those that must wait until they can be answered.

use std::sync::Arc;

use millpond_model::{ClientId, Extent, RecordId, Result, Serial, bail, error, names};

use super::{Node, state::Entry};
use crate::{
    catalog::Command,
    message::{Answer, Attempt, Request},
};

/// A request that has not been answered. It is not logged: its client sends it again to a successor.
pub(super) struct Waiting {
    pub client: ClientId,
    pub id: u64,
    pub request: Arc<Request>,
    /// The newest commit when it arrived.
    pub serial: Serial,
    /// How many drains had begun when it arrived. It fails only if a later one does.
    pub drains_begun: u64,
    /// Its command has gone to the catalog.
    pub proposed: bool,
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

impl Node {
    pub(super) fn accept(&mut self, client: ClientId, id: u64, request: Request) {
        self.stirred = true;
        let repeated = id <= self.state.clients[&client].applied;
        if !repeated && matches!(request, Request::Hand(_) | Request::GiveBack(_) | Request::Vote { .. }) {
            self.log(Entry::Applied { client, id });
        }
        let mut done = Ok(());
        match request {
            Request::Hand(_) | Request::GiveBack(_) if repeated => {}
            Request::Hand(records) => done = self.take_records(client, records),
            Request::GiveBack(extents) => done = self.take_back(client, extents),
            Request::Vote { lane, seq, vote } => {
                match self.take_vote(client, id, &lane, seq, vote.step, (!repeated).then_some(vote)) {
                    Ok(()) => return,
                    refused => done = refused,
                }
            }
            Request::Become(role) => self.promote(client, role),
            Request::Unview { record } => self.unview(RecordId { client, number: record }),
            Request::Release { id } => self.release(client, id),
            Request::Doubt { step } => self.doubt(&step),
            request => match check(&request) {
                Ok(()) => return self.park(client, id, request),
                refused => done = refused,
            },
        }
        self.reply(client, id, done.map(|()| Answer::Done));
    }

    fn park(&mut self, client: ClientId, id: u64, request: Request) {
        match request {
            Request::Close { clean } => {
                self.close(client, clean);
                self.drain.hurry();
            }
            Request::Drain { .. } | Request::Stop | Request::Turn { .. } | Request::Remove { .. } => {
                self.drain.hurry()
            }
            _ => {}
        }
        let (serial, drains_begun) = (self.catalog().serial, self.drain.begun);
        self.waiting.push(Waiting {
            client,
            id,
            request: Arc::new(request),
            serial,
            drains_begun,
            proposed: false,
        });
    }

    pub(super) fn serve_waiting(&mut self) {
        let mut position = 0;
        while position < self.waiting.len() && self.consensus.is_settled() {
            match self.serve(position) {
                Some(result) => {
                    let Waiting { client, id, .. } = self.waiting.remove(position);
                    self.reply(client, id, result);
                }
                None => position += 1,
            }
        }
    }

    fn serve(&mut self, position: usize) -> Served {
        let Waiting { client, id, ref request, .. } = self.waiting[position];
        match &*request.clone() {
            Request::Configure { stream, change } => {
                self.propose_once(position, Command::Configure { stream: stream.clone(), change: *change })?;
            }
            Request::Begin { lane, round, step } => return self.begin(client, lane, *round, *step),
            Request::Explain { lane, seq } => return Some(self.explain_to(client, lane, *seq)),
            Request::Turn { lane, round, turn } => return self.turn(position, lane, *round, *turn),
            Request::Finish { stream } => {
                if self
                    .state
                    .pending
                    .keys()
                    .any(|lane| lane.stream == *stream && self.votes_of(client, lane).next().is_some())
                {
                    return None;
                }
                self.propose_once(position, Command::Finish { stream: stream.clone() })?;
            }
            Request::List { stream, steps } => return Some(Ok(self.list(stream.as_deref(), *steps))),
            Request::Open { stream, number } => return Some(Ok(self.open(client, id, stream, *number))),
            Request::Pin { step, records } => return Some(self.pin(client, id, step, records)),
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
            Request::Drain { step } => return self.await_drain(position, step.as_ref()),
            Request::Remove { stream, number } => return self.remove(position, stream, *number),
            Request::Close { .. } => return self.await_close(position),
            Request::Attempt(attempt) => {
                let retrying = *attempt == Attempt::Retried;
                if retrying != self.state.retrying {
                    self.log(Entry::Retrying(retrying));
                }
                if *attempt == Attempt::Over {
                    self.propose_once(position, Command::GiveUp)?;
                }
            }
            Request::Status => return Some(Ok(Answer::Status(Box::new(self.status())))),
            Request::Stop => return self.ask_stop(),
            // Leases are answered together, by `allot`.
            Request::Lease(_) => return None,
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

    fn take_back(&mut self, client: ClientId, extents: Vec<Extent>) -> Result<()> {
        self.check_leased(client, extents.iter().copied())?;
        self.log(Entry::GivenBack { client, extents });
        Ok(())
    }
}

/// Names go into the directory's paths, so they are checked here as well as at the call.
fn check(request: &Request) -> Result<()> {
    match request {
        Request::Configure { stream, change } => change.check().and(names::check_stream(stream)),
        Request::Begin { lane, .. } | Request::Turn { lane, .. } => names::check_stream(&lane.stream),
        Request::Finish { stream } => names::check_stream(stream),
        Request::Follow(following) | Request::Next { following, .. } | Request::Unfollow(following) => {
            names::check_stream(&following.stream)
        }
        Request::Lease(need) if need.bytes_min == 0 || need.bytes_min > need.bytes_wanted => {
            bail!(Invalid, "a lease of {} to {} bytes makes no sense", need.bytes_min, need.bytes_wanted)
        }
        _ => Ok(()),
    }
}
