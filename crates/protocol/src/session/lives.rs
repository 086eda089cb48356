//! A later life's side of the calls that an earlier one has made, and the counts that go with a checkpoint.
//!
//! A transaction that was decided before this life began is *past*: nothing of it is copied, and it only asks for its
//! outcome. Any other is written again, and its vote replaces that of an earlier life.

use std::{collections::BTreeMap, task::Poll};

use millpond_model::{Error, Result, StepKey};
use serde::{Deserialize, Serialize};

use super::{
    DraftId, Session, Taker,
    drafts::{Draft, Stage},
    lanes::UNDECIDED_MAX,
};
use crate::{
    deal::Deed,
    life::{Life, SNAPSHOTS},
    message::{Lane, Request, Turn, Welcome},
    vote::{Seq, StepVote},
};

#[derive(Default)]
pub(super) struct Lives {
    /// Each lane's first transaction that is not past.
    standing: BTreeMap<Lane, Seq>,
    /// An earlier life has closed the store, so all are.
    is_epilogue: bool,
    /// The checkpoints that have committed, until all before them are decided.
    pub committed: Vec<DraftId>,
}

/// Where a rank stands in its collective calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Counts {
    lanes: Vec<(Lane, Count)>,
    /// Each with its step, and whether the rank refused it.
    undecided: Vec<(Lane, Seq, Option<u64>, bool)>,
    unreported: Vec<Error>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Count {
    next: Seq,
    skipped: Option<u64>,
    forfeited: Option<u64>,
    finished: bool,
}

impl Session {
    /// Before its first connection.
    pub fn set_life(&mut self, life: Life) {
        self.hello.life = Some(life);
    }

    pub fn has_lineage(&self) -> bool {
        self.hello.life.is_some()
    }

    /// Whether its lineage has no seats any more: it has closed the store, or was given up.
    pub fn is_over(&self) -> bool {
        self.hello.life.is_some() && self.welcome.as_ref().is_some_and(|welcome| welcome.lasting.is_none())
    }

    /// Whether a server has admitted it without the seats that it writes in.
    pub(super) fn is_unseated(&self, welcome: &Welcome) -> bool {
        let lacks_one = (self.hello.join.is_some() && welcome.group.is_none())
            || (self.hello.life.is_some() && welcome.lasting.is_none());
        lacks_one && !self.lives.is_epilogue
    }

    /// The answer to [`Request::Standing`], before its first transaction.
    pub fn take_standing(&mut self, lanes: Vec<(Lane, Seq)>) {
        (self.lives.standing, self.lives.is_epilogue) = (lanes.into_iter().collect(), self.is_over());
    }

    #[inline]
    pub(super) fn is_past(&self, lane: &Lane, seq: Seq) -> bool {
        (self.lives.is_epilogue || self.lives.standing.get(lane).is_some_and(|&next| seq < next))
            && !lane.is_passing()
    }

    #[inline]
    pub fn is_decided_before(&self, id: DraftId) -> bool {
        self.hello.life.is_some() && self.is_past(&self.drafts[&id].lane, self.drafts[&id].seq)
    }

    pub(super) fn ask_outcome(&mut self, id: DraftId) {
        let Draft { lane, seq, step, .. } = &*self.drafts[&id];
        let (lane, seq, step) = (lane.clone(), *seq, step.as_ref().map(|step| step.number));
        self.send(Request::Outcome { lane, seq, step }, Taker::Draft(id));
    }

    /// An earlier life has been given this error, so it is no news.
    pub fn note_told(&mut self, error: &Error) {
        self.failures.note_told(error);
    }

    /// Repeats a [`Self::begin`] that succeeded.
    pub fn begin_again(&mut self, lane: &Lane, number: u64) -> Poll<Result<DraftId>> {
        self.check_writable(format_args!("write step {number} of {:?}", lane.stream))?;
        if self.lane(lane).undecided >= UNDECIDED_MAX {
            return Poll::Pending;
        }
        self.fail_again(lane, number, false);
        self.pass_over_skipped(lane, Some(number));
        Poll::Ready(Ok(self.add_step(lane, number, None)))
    }

    /// Whether the `begin` that has just failed leaves the other members waiting for this step.
    pub fn has_skipped(&mut self, lane: &Lane, number: u64) -> bool {
        self.lane(lane).skipped == Some(number)
    }

    /// Repeats one that failed.
    pub fn fail_again(&mut self, lane: &Lane, number: u64, skipped: bool) {
        self.forfeit_skipped_beside(lane);
        self.lane(lane).forfeited = None;
        if skipped {
            self.skip(lane, number);
        }
    }

    /// Repeats a [`Self::begin_in`] that succeeded.
    pub fn begin_in_again(&mut self, pact: DraftId, stream: &str, number: u64) -> Result<DraftId> {
        let lane = Lane { stream: stream.to_owned(), alone: self.drafts[&pact].lane.alone };
        self.check_open(pact)?;
        self.lane(&lane).undecided += 1;
        Ok(self.add_step(&lane, number, Some(pact)))
    }

    /// Repeats a [`Self::claim`] that was answered. The catalog has kept the claim, if that is still undecided.
    pub fn claim_again(&mut self, pact: DraftId, name: &str, step: Option<&StepKey>) -> Result<()> {
        self.get(pact).claims_made += 1;
        step.map_or(Ok(()), |step| self.add_deed(pact, Deed::Have(step.clone(), name.to_owned())))
    }

    pub fn round(&mut self, lane: &Lane) -> u64 {
        self.lane(lane).next.round
    }

    /// Repeats a [`Self::turn`] that ended in `round`. If it was answered, `kept` has the step that it went back to.
    pub fn turn_again(&mut self, lane: &Lane, turn: Turn, round: u64, kept: Option<Option<u64>>) -> Poll<()> {
        if round > self.round(lane) {
            self.forfeit_skipped_beside(lane);
            self.pass_over_skipped(lane, None);
            if kept.is_some() && self.has_undecided(lane) {
                return Poll::Pending;
            }
            self.next_round(lane);
            kept.into_iter().for_each(|kept| self.turned(lane, turn, kept));
        }
        Poll::Ready(())
    }

    /// Repeats a [`Self::finish`], whose request may have been lost unless the stream has gone on since.
    pub fn finish_again(&mut self, lane: &Lane) -> Poll<()> {
        if self.has_unvoted(&lane.stream) {
            return Poll::Pending;
        }
        self.lane(lane).finished = true;
        let next = self.lane(lane).next;
        if !self.is_past(lane, next) {
            self.send(Request::Finish { stream: lane.stream.clone() }, Taker::Background);
        }
        Poll::Ready(())
    }

    /// `None` if a transaction is open, other than the `checkpoint` that is about to be committed.
    pub fn counts(&self, checkpoint: Option<DraftId>) -> Option<Counts> {
        let mut undecided = Vec::new();
        for (&id, draft) in
            self.drafts.iter().filter(|(_, own)| own.parent.is_none() && !own.lane.is_passing())
        {
            if self.is_open(id) && Some(id) != checkpoint {
                return None;
            } else if !self.is_decided(id) {
                let step = draft.step.as_ref().map(|step| step.number);
                undecided.push((draft.lane.clone(), draft.seq, step, draft.refused));
            }
        }
        let lanes = self.lanes.iter().filter(|(lane, _)| !lane.is_passing()).map(|(lane, own)| {
            let (next, skipped, forfeited, finished) = (own.next, own.skipped, own.forfeited, own.finished);
            (lane.clone(), Count { next, skipped, forfeited, finished })
        });
        Some(Counts {
            lanes: lanes.collect(),
            undecided,
            unreported: self.failures.errors().cloned().collect(),
        })
    }

    /// Goes on from a checkpoint, and awaits the outcomes that were open then.
    pub fn jump(&mut self, Counts { lanes, undecided, unreported }: Counts) {
        self.take_failure();
        unreported.into_iter().for_each(|error| self.failures.add_loss(error));
        for (lane, seq, number, refused) in undecided {
            let step =
                number.map(|number| StepVote { stream: lane.stream.clone(), number, ..StepVote::default() });
            self.lane(&lane).undecided += 1;
            let stage = Stage::Voted(None);
            let id = self.add_draft(Draft {
                lane,
                seq,
                step,
                stage,
                refused,
                forgotten: true,
                ..Draft::default()
            });
            self.ask_outcome(id);
        }
        for (lane, Count { next, skipped, forfeited, finished }) in lanes {
            let own = self.lane(&lane);
            (own.next, own.skipped, own.forfeited, own.highest) = (next, skipped, forfeited, None);
            if finished {
                let _ = self.finish_again(&lane);
            }
        }
    }

    /// Begins the part of an open step that takes the snapshot. It is committed with that.
    pub fn begin_snapshot(&mut self, step: DraftId) -> Result<DraftId> {
        self.check_open(step)?;
        let lane = Lane { stream: SNAPSHOTS.to_owned(), alone: self.drafts[&step].lane.alone };
        self.lane(&lane).undecided += 1;
        let part = Some(StepVote { stream: lane.stream, ..StepVote::default() });
        Ok(self.add_draft(Draft { step: part, parent: Some(step), ..Draft::default() }))
    }

    /// The snapshot has been put, so the step is a checkpoint.
    pub fn make_checkpoint(&mut self, step: DraftId) {
        let open = self.lanes.iter().filter(|(lane, own)| own.undecided > 0 && !lane.is_passing());
        let horizon = open.map(|(lane, own)| (lane.clone(), own.next)).collect();
        let draft = self.get(step);
        (draft.vote.terms.horizon, draft.is_checkpoint) = (Some(horizon), true);
    }

    /// The newest checkpoint, once, behind which no later life will have to go.
    pub fn take_settled(&mut self) -> Option<DraftId> {
        let oldest = self.oldest_undecided(*self.lives.committed.last()?, false);
        self.lives.committed.extract_if(.., |&mut id| oldest.is_none_or(|oldest| id < oldest)).last()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use millpond_model::{BufferId, ClientId, ErrorKind, GroupId, Settings};

    use super::*;
    use crate::message::{Answer, Join, Role, ToClient};

    fn welcome(session: &mut Session, tenure: u64, seat: Option<GroupId>) {
        session.hello(false);
        session.handle_message(ToClient::Welcome(Welcome {
            buffer: BufferId(tenure),
            tenure: GroupId(tenure),
            group: seat,
            lasting: seat,
            local: true,
            company: true,
            capacity: 0,
            spill_bytes: 0,
            grown_bytes: 0,
            losses: false,
            failure_timeout: Duration::from_secs(1),
        }));
    }

    #[test]
    fn a_pin_that_is_granted_before_the_welcome_is_asked_for_again() {
        let mut session = Session::new(ClientId(1), 1, None, &Settings::default(), 0);
        welcome(&mut session, 1, None);
        let ticket = session.call(Request::Pin(Vec::new()));
        let request = session.poll_message();
        session.handle_disconnect();
        session.hello(false);
        session.handle_message(ToClient::Reply { id: 1, result: Ok(Answer::Pinned(Vec::new())) });
        assert!(session.poll_answer(ticket).is_pending());
        welcome(&mut session, 1, None);
        assert_eq!(format!("{:?}", session.poll_message()), format!("{request:?}"));
    }

    #[test]
    fn a_call_that_comes_after_the_servers_have_gone_is_refused_at_once() {
        let mut session = Session::new(ClientId(1), 1, None, &Settings::default(), 0);
        welcome(&mut session, 1, None);
        session.handle_no_server(millpond_model::error!(Full, "no server can start"));
        let Poll::Ready(Ok(Some(ticket))) = session.finish(&Lane { stream: "s".into(), alone: true }) else {
            panic!("nothing holds it up");
        };
        let refusal = session.poll_answer(ticket).map(|answer| answer.err().map(|error| error.kind()));
        assert_eq!(refusal, Poll::Ready(Some(ErrorKind::Full)));
        let step = session.begin(&Lane { stream: "t".into(), alone: true }, 0, &mut None);
        for begun in [step, session.begin_patch(None)] {
            assert_eq!(begun.map_err(|error| error.kind()), Poll::Ready(Err(ErrorKind::Full)));
        }
    }

    #[test]
    fn a_rank_that_new_servers_admit_without_its_seat_does_not_write_alone() {
        for (seat, expected) in [(Some(GroupId(9)), None), (None, Some(ErrorKind::Unavailable))] {
            let join = Join { name: "job".into(), run: None, rank: 1, size: 2 };
            let mut session = Session::new(ClientId(1), 1, Some(join), &Settings::default(), 0);
            session.set_life(Life { lineage: 1, job: 1, number: 1, has_joined: false });
            session.promote(Role::Writer);
            welcome(&mut session, 1, Some(GroupId(8)));
            session.take_standing(Vec::new());
            session.handle_disconnect();
            welcome(&mut session, 2, seat);
            let begun = session.begin(&Lane { stream: "s".into(), alone: false }, 0, &mut None);
            let refusal = if let Poll::Ready(Err(error)) = begun { Some(error.kind()) } else { None };
            assert_eq!(refusal, expected);
        }
    }
}
