//! Counts a client's collective calls in each stream, and keeps its failures until they are reported.

use std::{collections::VecDeque, task::Poll};

use millpond_model::{Error, ErrorKind, Result, STEP_NUMBER_MAX, bail, error};

use super::{DraftId, Event, Residence, Session, Taker, Ticket, drafts::Draft};
use crate::{
    message::{Answer, Lane, Request, Turn},
    vote::{Failure, Seq, StepVote},
};

/// A rank that runs this many undecided transactions ahead of the others waits.
pub(super) const UNDECIDED_MAX: usize = 4096;
const FAILURES_MAX: usize = UNDECIDED_MAX;

#[derive(Default)]
pub(super) struct LaneState {
    pub next: Seq,
    /// Of each lane, the newest transaction that began a step in this stream.
    writers: Vec<DraftId>,
    /// Once the server has let this round begin: the highest step that exists or that this client began.
    pub highest: Option<Option<u64>>,
    /// `write` raised for this step. If the program goes on to another, the other members must be told.
    pub skipped: Option<u64>,
    /// The program went on with another stream, so this step was aborted, and trying it again must fail once.
    pub forfeited: Option<u64>,
    pub finished: bool,
    pub undecided: usize,
}

impl LaneState {
    pub fn is_used(&self) -> bool {
        self.next != Seq::default()
    }
}

#[derive(Default)]
pub(super) struct Failures {
    /// With the transaction and lane that each is about.
    unreported: VecDeque<(Option<(DraftId, Lane)>, Error)>,
    trouble: Option<Error>,
    /// What earlier lives were told, and this one has yet to hear.
    told: VecDeque<Error>,
}

impl Failures {
    pub fn add(&mut self, draft: DraftId, lane: Lane, error: Error) {
        self.push(Some((draft, lane)), error);
    }

    pub fn add_loss(&mut self, error: Error) {
        self.push(None, error);
    }

    fn push(&mut self, about: Option<(DraftId, Lane)>, error: Error) {
        if let Some(position) = self.told.iter().position(|told| told.message().starts_with(error.message()))
        {
            self.told.remove(position);
        } else if self.unreported.len() < FAILURES_MAX {
            self.unreported.push_back((about, error));
        }
    }

    pub fn note_told(&mut self, error: &Error) {
        self.told.truncate(FAILURES_MAX);
        self.told.push_front(error.clone());
        std::mem::take(&mut self.unreported).into_iter().for_each(|(about, error)| self.push(about, error));
    }

    pub fn errors(&self) -> impl Iterator<Item = &Error> {
        self.unreported.iter().map(|(_, error)| error)
    }

    pub fn set_trouble(&mut self, trouble: Option<Error>) {
        self.trouble = trouble;
    }

    pub fn reported(&mut self, draft: DraftId) {
        self.unreported.retain(|(about, _)| about.as_ref().is_none_or(|about| about.0 != draft));
    }
}

impl Session {
    /// The oldest failure that the program has not seen, which also names the steps of any later ones.
    pub fn take_failure(&mut self) -> Option<Error> {
        let mut all = std::mem::take(&mut self.failures.unreported).into_iter();
        let (_, first) = all.next()?;
        let (count, name) =
            (all.len(), |(about, error): (Option<(DraftId, Lane)>, Error)| match about.zip(error.step()) {
                Some(((_, lane), step)) if !lane.is_labelled() => format!("step {step} of {:?}", lane.stream),
                _ => error.to_string(),
            });
        let names = all.take(8).map(name).collect::<Vec<_>>().join(", ");
        Some(if count == 0 { first } else { first.advise(format_args!("{count} more failed too: {names}")) })
    }

    pub fn has_trouble(&self) -> bool {
        self.failures.trouble.is_some()
    }

    pub fn has_undecided(&self, lane: &Lane) -> bool {
        self.lanes.get(lane).is_some_and(|state| state.undecided > 0)
    }

    /// The drain's failure, once.
    pub fn take_trouble(&mut self) -> Option<Error> {
        self.failures.trouble.take()
    }

    /// Begins step `number`. A step above all that are known takes no message.
    ///
    /// A caller that stops waiting calls [`Self::skip`], and releases the ticket if it has one.
    pub fn begin(&mut self, lane: &Lane, number: u64, ticket: &mut Option<Ticket>) -> Poll<Result<DraftId>> {
        if self.broken.is_none() && !self.closing && number <= STEP_NUMBER_MAX {
            self.forfeit_skipped_beside(lane);
            if self.lane(lane).forfeited.take() == Some(number) {
                return Poll::Ready(Err(self.passed_over(lane, number)));
            }
        }
        std::task::ready!(self.ask_leave(lane, number, ticket))?;
        if let Some(failure) = self.take_failure().or_else(|| self.take_trouble()) {
            self.skip(lane, number);
            return Poll::Ready(Err(failure));
        }
        self.pass_over_skipped(lane, Some(number));
        Poll::Ready(Ok(self.add_step(lane, number, None)))
    }

    pub(super) fn check_writable(&self, deed: impl std::fmt::Display) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)?;
        if self.closing {
            bail!(Invalid, "cannot {deed}: the store is closed");
        }
        self.check_attached()
    }

    /// Makes sure that the lane's stream has room for a step of this number.
    pub(super) fn ask_leave(
        &mut self,
        lane: &Lane,
        number: u64,
        ticket: &mut Option<Ticket>,
    ) -> Poll<Result<()>> {
        let stream = &lane.stream;
        if number > STEP_NUMBER_MAX {
            return Poll::Ready(Err(error!(
                Invalid,
                "cannot write step {number} of {stream:?}: the highest step is 2^63 - 1"
            )));
        }
        self.check_writable(format_args!("write step {number} of {stream:?}"))
            .map_err(|error| error.at_step(number))?;
        let state = self.lane(lane);
        let (round, known) = (state.next.round, state.highest);
        if state.finished {
            let error = error!(
                Invalid,
                "cannot write step {number} of {stream:?} after finish(); resume or rewind to go on"
            );
            return Poll::Ready(Err(error.at_step(number)));
        }
        if ticket.is_none() {
            if state.undecided >= UNDECIDED_MAX {
                return Poll::Pending;
            }
            if known.is_none_or(|highest| Some(number) <= highest) {
                if self.is_writing(lane, Some(number)) {
                    let error = error!(
                        Exists,
                        "step {number} of {stream:?} is being written by this process; commit or abort it, and rewind to write it again"
                    );
                    return Poll::Ready(Err(error.at_step(number)));
                }
                *ticket = Some(self.call(Request::Begin { lane: lane.clone(), round, step: number }));
            }
        }
        if let Some(asked) = *ticket {
            let answer = std::task::ready!(self.poll_answer(asked));
            *ticket = None;
            match answer {
                Ok(Answer::Begun { highest }) => self.lane(lane).highest = Some(highest.max(known.flatten())),
                Ok(other) => {
                    return Poll::Ready(Err(error!(Corrupt, "the server answered a write with {other:?}")));
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// At the beginning of each step.
    pub(super) fn take_up_residence(&mut self) {
        self.lease.elsewhere = false;
        if self.residence == Residence::Free {
            let home = self.welcome.as_ref().filter(|welcome| welcome.local);
            self.residence = home.map_or(Residence::Remote, |home| Residence::Local(home.buffer));
        }
    }

    /// `lane` is the stream's. Without a `parent`, the step is a transaction in that lane.
    pub(super) fn add_step(&mut self, lane: &Lane, number: u64, parent: Option<DraftId>) -> DraftId {
        self.take_up_residence();
        let state = self.lane(lane);
        state.highest = state.highest.map(|highest| highest.max(Some(number)));
        let step = Some(StepVote {
            stream: lane.stream.clone(),
            number,
            round: state.next.round,
            ..StepVote::default()
        });
        let seq = if parent.is_none() { self.next_seq(lane) } else { Seq::default() };
        let id = self.add_draft(Draft { lane: lane.clone(), seq, step, parent, ..Draft::default() });
        self.queue_behind_writers(lane, parent.unwrap_or(id));
        id
    }

    /// A stream's steps commit in the order in which their transactions began, whatever their lanes.
    fn queue_behind_writers(&mut self, lane: &Lane, id: DraftId) {
        let (mut writers, own) = (std::mem::take(&mut self.lane(lane).writers), &self.drafts[&id].lane);
        writers.retain(|&other| {
            self.drafts.get(&other).is_some_and(|draft| draft.lane != *own) && !self.is_decided(other)
        });
        let earlier = writers.iter().filter(|&&other| other < id).map(|other| &self.drafts[other]);
        let earlier: Vec<_> = earlier.map(|draft| (draft.lane.stream.clone(), draft.seq)).collect();
        self.get(id).vote.terms.after.extend(earlier);
        writers.push(id);
        self.lane(lane).writers = writers;
    }

    /// This member's `write` failed where the others' may not have. It may try the same step again.
    pub fn skip(&mut self, lane: &Lane, number: u64) {
        if self.size(lane) > 1 {
            self.pass_over_skipped(lane, Some(number));
            self.lane(lane).skipped = Some(number);
        }
    }

    /// Votes against the lane's skipped step, unless that is being `retried`.
    pub(super) fn pass_over_skipped(&mut self, lane: &Lane, retried: Option<u64>) {
        if let Some(skipped) = self.lane(lane).skipped.take().filter(|&skipped| Some(skipped) != retried) {
            let draft = self.add_step(lane, skipped, None);
            self.seal(
                draft,
                Some(Failure { error: self.passed_over(lane, skipped), consequent: true }),
                true,
            );
            self.forget(draft);
        }
    }

    /// Other members may wait for a skipped step before they join in the collective call on `lane`.
    pub(super) fn forfeit_skipped_beside(&mut self, lane: &Lane) {
        let others = self
            .lanes
            .iter()
            .filter(|(other, state)| state.skipped.is_some() && !lane.alone && *other != lane);
        for other in others.map(|(other, _)| other.clone()).collect::<Vec<_>>() {
            self.lane(&other).forfeited = self.lanes[&other].skipped;
            self.pass_over_skipped(&other, None);
        }
    }

    fn passed_over(&self, lane: &Lane, number: u64) -> Error {
        let (rank, stream) = (self.rank(lane), &lane.stream);
        error!(
            Aborted,
            "step {number} of {stream:?} aborted: rank {rank} passed over it after an earlier failure"
        )
        .at_step(number)
    }

    pub(super) fn rank(&self, lane: &Lane) -> u32 {
        self.hello.join.as_ref().filter(|_| !lane.alone).map_or(0, |join| join.rank)
    }

    pub(super) fn size(&self, lane: &Lane) -> u32 {
        self.hello.join.as_ref().filter(|_| !lane.alone).map_or(1, |join| join.size)
    }

    pub(super) fn lane(&mut self, lane: &Lane) -> &mut LaneState {
        if !self.lanes.contains_key(lane) {
            self.lanes.insert(lane.clone(), Box::default());
        }
        self.lanes.get_mut(lane).expect("it was just made")
    }

    pub(super) fn next_seq(&mut self, lane: &Lane) -> Seq {
        let state = self.lane(lane);
        state.undecided += 1;
        let seq = state.next;
        state.next = seq.next();
        seq
    }

    /// Begins a new round. `Pending` while a committed step's arrays are being copied, and for [`Self::pact_before_turn`].
    pub fn turn(&mut self, lane: &Lane, turn: Turn) -> Poll<Result<Ticket>> {
        if let Some(cause) = &self.broken {
            return Poll::Ready(Err(cause.clone()));
        }
        if self.is_writing(lane, None) {
            return Poll::Ready(Err(error!(
                Invalid,
                "{turn} of {:?} came while a step is open; commit or abort it first", lane.stream
            )));
        }
        if self.has_unvoted(&lane.stream) || self.pact_before_turn(lane).is_some() {
            return Poll::Pending;
        }
        self.forfeit_skipped_beside(lane);
        self.pass_over_skipped(lane, None);
        let round = self.next_round(lane);
        Poll::Ready(Ok(self.call(Request::Turn { lane: lane.clone(), round, turn })))
    }

    pub(super) fn next_round(&mut self, lane: &Lane) -> u64 {
        let state = self.lane(lane);
        let round = state.next.round + 1;
        *state =
            LaneState { next: Seq { round, count: 0 }, undecided: state.undecided, ..LaneState::default() };
        round
    }

    /// The program goes back to step `kept`, so failures above it need no longer stop it.
    pub(super) fn turned(&mut self, lane: &Lane, turn: Turn, kept: Option<u64>) {
        let Self { failures, events, .. } = self;
        failures.unreported.retain(|(about, error)| match about {
            Some((_, own)) if own == lane && error.step() > kept => {
                events.push_back(Event::Warn(error.to_string()));
                false
            }
            Some(_) => true,
            // `resume` has named the steps that were lost.
            None => turn != Turn::Resume || error.kind() != ErrorKind::Corrupt,
        });
    }

    /// Returns a ticket, unless undecided steps come first: then only `close` waits for it.
    pub fn finish(&mut self, lane: &Lane) -> Poll<Result<Option<Ticket>>> {
        if self.is_writing(lane, None) {
            return Poll::Ready(Err(error!(
                Invalid,
                "finish() of {:?} came while a step is open; commit or abort it first", lane.stream
            )));
        }
        if self.has_unvoted(&lane.stream) {
            return Poll::Pending;
        }
        let request = Request::Finish { stream: lane.stream.clone() };
        self.lane(lane).finished = true;
        if self.lane(lane).undecided == 0 {
            return Poll::Ready(Ok(Some(self.call(request))));
        }
        self.send(request, Taker::Background);
        Poll::Ready(Ok(None))
    }
}
