//! A transaction on the client's side, from its beginning to its outcome.
//!
//! A draft that is inside another holds up that one's vote, as a block does, and then leaves its part there.

use std::{collections::HashMap, task::Poll};

use millpond_model::{Error, Result, error};

use super::{
    Event, Session, Taker, Ticket,
    blocks::{Run, complete},
};
use crate::{
    file::PATCHES,
    message::{Answer, Lane, Request},
    vote::{self, Body, Contribution, Failure, Seq, StepVote, SubVote, Vote},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DraftId(u64);

/// A step, a transaction of any steps, or a sub-transaction.
#[derive(Default)]
pub(super) struct Draft {
    /// Those of the outermost draft.
    pub lane: Lane,
    pub seq: Seq,
    /// Unless it is a general transaction. A sub-transaction has its step's stream and number.
    pub step: Option<StepVote>,
    pub sub: Option<SubVote>,
    /// Only the outermost draft's counts.
    pub vote: Vote,
    pub parent: Option<DraftId>,
    pub children: Vec<DraftId>,
    pub stage: Stage,
    pub contribution: Contribution,
    /// Of each variable in the contribution, and of one in each group. With `String` keys they would grow by
    /// protobuf's copy of that code, which is not optimised.
    pub positions: HashMap<Box<str>, usize>,
    pub groups: HashMap<Box<str>, usize>,
    pub runs: Vec<Run>,
    /// Blocks that are declared and not concluded, and drafts inside it that have not voted.
    pub writing: u32,
    /// The blocks that are the program's own arrays.
    pub copying: u32,
    pub written_bytes: u64,
    pub unhanded_bytes: u64,
    pub description_bytes: usize,
    /// The page size, if it has reserved.
    pub reserved: Option<u64>,
    pub claims_made: u32,
    /// A call in it raised an earlier failure, which is then why the program aborts it.
    pub consequent: bool,
    /// Another store reports the transaction's failure. This one's reason is a warning, unless the program asks.
    pub is_branch: bool,
    /// It has the rank's snapshot.
    pub is_checkpoint: bool,
    /// Its parent waits for it.
    pub awaited: bool,
    /// This member aborted it, and so needs no telling.
    pub refused: bool,
    /// The program has dropped its handle.
    pub forgotten: bool,
}

#[derive(Default)]
pub(super) enum Stage {
    #[default]
    Open,
    /// It votes when its last block is concluded: no, if there is a failure.
    Sealed(Option<Failure>),
    /// With the failure, if it voted no.
    Voted(Option<Error>),
    Decided(Result<()>),
}

impl Draft {
    pub fn title(&self) -> String {
        let step =
            self.step.as_ref().or(self.vote.steps.first()).map(|step| (step.stream.as_str(), step.number));
        let whole =
            vote::title(step.filter(|_| self.step.is_some()).map_or(&self.lane.stream, |step| step.0), step);
        self.sub
            .as_ref()
            .map_or(whole.clone(), |sub| format!("the sub-transaction {:?} of {whole}", sub.name))
    }

    pub fn about(&self, error: Error) -> Error {
        self.step.iter().filter(|_| !self.is_patch()).fold(error, |error, step| error.at_step(step.number))
    }

    pub fn is_patch(&self) -> bool {
        self.step.as_ref().is_some_and(|step| step.stream == PATCHES)
    }

    pub fn part(&self) -> u64 {
        self.step.as_ref().map_or(0, |step| vote::part_of(&self.lane.stream, &step.stream, step.number))
    }

    /// Whether it is a step of the stream that this lane is for, in any transaction.
    fn is_step_in(&self, lane: &Lane) -> bool {
        self.sub.is_none()
            && self.lane.alone == lane.alone
            && self.step.as_ref().is_some_and(|step| step.stream == lane.stream)
    }

    pub fn is_voted(&self) -> bool {
        matches!(self.stage, Stage::Voted(_) | Stage::Decided(_))
    }

    pub(super) fn check_open(&self) -> Result<()> {
        match (&self.stage, self.doom()) {
            (Stage::Open, _) => Ok(()),
            (Stage::Decided(_), Some(error)) => Err(error),
            // It failed in the background, which the program learns here.
            (_, Some(error)) if !self.refused => Err(error),
            _ => {
                let ended = if self.refused { "aborted" } else { "committed" };
                Err(self.about(error!(Invalid, "{} has been {ended}, and cannot change", self.title())))
            }
        }
    }

    /// The reason why a block of it need not be finished.
    pub(super) fn doom(&self) -> Option<Error> {
        match &self.stage {
            Stage::Sealed(Some(failure)) => Some(failure.error.clone()),
            Stage::Voted(Some(error)) | Stage::Decided(Err(error)) => Some(error.clone()),
            _ => None,
        }
    }
}

impl Session {
    pub(super) fn add_draft(&mut self, mut draft: Draft) -> DraftId {
        self.drafts_made += 1;
        let id = DraftId(self.drafts_made);
        if let Some(parent) = draft.parent.map(|parent| self.get(parent)) {
            (draft.lane, draft.seq, draft.awaited) = (parent.lane.clone(), parent.seq, true);
            parent.writing += 1;
            parent.children.push(id);
        }
        self.drafts.insert(id, Box::new(draft));
        id
    }

    pub(super) fn get(&mut self, id: DraftId) -> &mut Draft {
        self.drafts.get_mut(&id).expect("a draft lasts until it is forgotten, decided and no longer written")
    }

    pub(super) fn children_of(&self, id: DraftId) -> impl Iterator<Item = (DraftId, &Draft)> {
        self.drafts[&id].children.iter().filter_map(|child| Some((*child, &**self.drafts.get(child)?)))
    }

    /// The draft whose outcome is this one's: a step's transaction, and else itself.
    fn whole(&self, id: DraftId) -> DraftId {
        let draft = &self.drafts[&id];
        draft.parent.filter(|parent| draft.sub.is_none() && self.drafts.contains_key(parent)).unwrap_or(id)
    }

    /// Also commits what is open inside it.
    pub fn commit(&mut self, id: DraftId) -> Result<()> {
        // After `close`, no later call would report it.
        if let Some(error) = self.drafts[&id].doom().filter(|_| self.closing) {
            return Err(error);
        }
        match &*self.drafts[&id] {
            Draft { stage: Stage::Open, .. } => self.seal(id, None, false),
            draft if draft.refused => {
                return Err(draft.doom().expect("a refusal has its reason").context("cannot commit"));
            }
            _ => {}
        }
        Ok(())
    }

    /// Aborting a step aborts all of its transaction.
    pub fn abort(&mut self, id: DraftId, reason: &str) -> Result<()> {
        let id = self.whole(id);
        let draft = &self.drafts[&id];
        if draft.refused || draft.doom().is_some() {
            return Ok(());
        }
        draft.check_open()?;
        let failure = Failure { error: self.own_abort(id, reason), consequent: draft.consequent };
        self.seal(id, Some(failure), true);
        Ok(())
    }

    fn own_abort(&self, id: DraftId, reason: &str) -> Error {
        let (draft, reason) = (&self.drafts[&id], &reason[..reason.floor_char_boundary(1024)]);
        draft.about(error!(Aborted, "{} aborted by rank {}: {reason}", draft.title(), self.rank(&draft.lane)))
    }

    pub(super) fn seal(&mut self, id: DraftId, failure: Option<Failure>, refused: bool) {
        let is_due = |child: &Draft| match child.stage {
            Stage::Sealed(None) => failure.is_some(),
            ref stage => matches!(stage, Stage::Open),
        };
        let children: Vec<_> =
            self.children_of(id).filter(|child| is_due(child.1)).map(|child| child.0).collect();
        let draft = self.get(id);
        (draft.stage, draft.refused) = (Stage::Sealed(failure.clone()), refused);
        self.move_on(id);
        children.into_iter().for_each(|child| self.seal(child, failure.clone(), refused));
    }

    /// Work that the program no longer waits for has failed, so the draft aborts and the program is told.
    pub fn fail(&mut self, id: DraftId, cause: Error) {
        let id = self.whole(id);
        if self.broken.is_some() {
            return self.decided(id, Err(cause));
        }
        if matches!(self.drafts[&id].stage, Stage::Open | Stage::Sealed(None)) {
            let error = Error::new(cause.kind(), self.own_abort(id, cause.message()).message());
            self.seal(id, Some(self.drafts[&id].about(error).into()), false);
        }
    }

    /// Aborts what the program has left open, as `close` must. It hears of these.
    pub fn fail_open(&mut self, alone_only: bool) {
        let is_due = |draft: &Draft| {
            matches!(draft.stage, Stage::Open) && draft.parent.is_none() && (draft.lane.alone || !alone_only)
        };
        for id in self.drafts.iter().filter(|draft| is_due(draft.1)).map(|(&id, _)| id).collect::<Vec<_>>() {
            let what = if self.drafts[&id].step.is_some() { "the step" } else { "it" };
            self.fail(id, error!(Aborted, "the store was closed before {what} was committed"));
        }
    }

    /// The program has dropped its handle. That aborts what is open, but for a step that has a transaction round it.
    pub fn drop_handle(&mut self, id: DraftId) {
        if self.is_open(id) && self.whole(id) == id {
            self.fail(id, error!(Aborted, "its writer was dropped before it was committed"));
        }
    }

    /// The last call about a draft, after [`Self::drop_handle`] if it may be open.
    pub fn forget(&mut self, id: DraftId) {
        self.get(id).forgotten = true;
        self.move_on(id);
    }

    /// Votes, or lets go of the draft, if its last block has been concluded.
    pub(super) fn move_on(&mut self, id: DraftId) {
        let Some(draft) = self.drafts.get_mut(&id).filter(|draft| draft.writing == 0) else { return };
        if let Stage::Sealed(failure) = &mut draft.stage {
            let failure = failure.take();
            self.cast(id, failure);
        }
        let draft = self.get(id);
        let parent = draft.parent.filter(|_| draft.is_voted() && std::mem::take(&mut draft.awaited));
        if let (Stage::Decided(outcome), true) = (&draft.stage, draft.forgotten) {
            let warning = outcome.clone().err().filter(|_| draft.is_branch && !draft.refused);
            self.events.extend(warning.map(|error| Event::Warn(error.to_string())));
            self.drafts.remove(&id);
        }
        if let Some(parent) = parent {
            self.get(parent).writing -= 1;
            self.move_on(parent);
        }
    }

    fn cast(&mut self, id: DraftId, failure: Option<Failure>) {
        let draft = self.get(id);
        draft.stage = Stage::Voted(failure.as_ref().map(|failure| failure.error.clone()));
        let (written, contribution) = (draft.take_written(), std::mem::take(&mut draft.contribution));
        let body = Body {
            records: std::mem::take(&mut draft.runs).into_iter().map(|run| run.record.number).collect(),
            contribution: if failure.is_none() { complete(contribution) } else { Contribution::default() },
        };
        let (lane, seq, parent, written_bytes) =
            (draft.lane.clone(), draft.seq, draft.parent, draft.written_bytes);
        self.hand_over(written);
        parent.into_iter().for_each(|parent| self.get(parent).written_bytes += written_bytes);
        let draft = self.get(id);
        if draft.sub.is_some() {
            return self.pledge(id, failure.map_or(Ok(body), |failure| Err(failure.error)));
        }
        let step = draft.step.as_mut().map(|step| {
            let subs = std::mem::take(&mut step.subs);
            StepVote { body, subs, ..step.clone() }
        });
        let outermost = self.get(parent.unwrap_or(id));
        outermost.vote.steps.reserve_exact(usize::from(parent.is_none() && step.is_some()));
        outermost.vote.steps.extend(step);
        if parent.is_some() {
            return;
        }
        let mut vote = Vote { refusal: failure, ..std::mem::take(&mut outermost.vote) };
        vote.refuse_if_too_large(&lane.stream);
        outermost.stage = Stage::Voted(vote.refusal.as_ref().map(|failure| failure.error.clone()));
        if outermost.step.is_some() {
            // Its snapshot was done first, and goes last.
            vote.steps.reverse();
        }
        vote.terms.restarts = self.hello.life.map_or(0, |life| life.number - 1);
        if self.is_past(&lane, seq) {
            self.ask_outcome(id);
        } else {
            self.send(Request::Vote { lane, seq, vote: vote.into() }, Taker::Draft(id));
        }
    }

    pub(super) fn decided(&mut self, id: DraftId, result: Result<Answer>) {
        let Some(draft) = self.drafts.get(&id).filter(|draft| !matches!(draft.stage, Stage::Decided(_)))
        else {
            return;
        };
        let outcome = match result {
            Ok(Answer::Committed) => Ok(()),
            Ok(Answer::Aborted(failure)) => Err(failure),
            Ok(other) => Err(error!(Corrupt, "the server answered a vote with {other:?}").into()),
            Err(cause) if self.broken.is_some() && cause.step().is_none() => {
                let text = format!("{} may not have committed: {cause}", draft.title());
                Err(draft.about(Error::new(cause.kind(), text)).into())
            }
            Err(error) => Err(draft.about(error).into()),
        };
        if draft.parent.is_none() {
            let (lane, heard) = (draft.lane.clone(), draft.refused || draft.is_branch);
            let (bytes, contiguous) =
                (draft.written_bytes + draft.reserved.unwrap_or(0), draft.reserved.is_some());
            self.lives.committed.extend((draft.is_checkpoint && outcome.is_ok()).then_some(id));
            self.lane(&lane).undecided -= 1;
            match outcome.clone() {
                Ok(()) if self.lane(&lane).undecided == 0 => self.lease_ahead(bytes, contiguous),
                Err(failure) if !heard && failure.consequent => {
                    self.events.push_back(Event::Warn(failure.error.to_string()))
                }
                Err(failure) if !heard => self.failures.add(id, lane, failure.error),
                _ => {}
            }
        }
        self.conclude_draft(id, outcome.map_err(|failure| failure.error));
    }

    /// A sub-transaction gets its own answer, unless the whole has failed.
    pub(super) fn conclude_draft(&mut self, id: DraftId, outcome: Result<()>) {
        let is_due = |child: &Draft| {
            !matches!(child.stage, Stage::Decided(_)) && (child.sub.is_none() || outcome.is_err())
        };
        let children: Vec<_> =
            self.children_of(id).filter(|child| is_due(child.1)).map(|child| child.0).collect();
        let draft = self.get(id);
        // Here, so that freeing them is not on the caller's time.
        (draft.positions, draft.groups) = Default::default();
        draft.stage = Stage::Decided(outcome.clone());
        if let Some(step) = draft.step.as_ref().filter(|_| draft.parent.is_some() && draft.sub.is_none()) {
            let lane = Lane { stream: step.stream.clone(), alone: draft.lane.alone };
            self.lane(&lane).undecided -= 1;
        }
        children.into_iter().for_each(|child| self.conclude_draft(child, outcome.clone()));
        self.move_on(id);
    }

    /// Whether the program may change the arrays that it put.
    pub fn is_copied(&self, id: DraftId) -> bool {
        self.drafts[&id].copying == 0 && self.children_of(id).all(|(child, _)| self.is_copied(child))
    }

    pub fn is_open(&self, id: DraftId) -> bool {
        matches!(self.drafts[&id].stage, Stage::Open)
    }

    pub fn is_decided(&self, id: DraftId) -> bool {
        matches!(self.drafts[&id].stage, Stage::Decided(_))
    }

    /// An error if the program has yet to end it, or the transaction that it is a step of.
    pub fn check_ended(&self, id: DraftId) -> Result<()> {
        let whole = &self.drafts[&self.whole(id)];
        let error = || {
            error!(Invalid, "{} has no outcome to wait for until it is committed or aborted", whole.title())
        };
        if matches!(whole.stage, Stage::Open) { Err(self.drafts[&id].about(error())) } else { Ok(()) }
    }

    /// The outcome, which thereby counts as reported.
    pub fn poll_outcome(&mut self, id: DraftId) -> Poll<Result<()>> {
        let draft = self.get(id);
        let Stage::Decided(outcome) = &draft.stage else { return Poll::Pending };
        let (outcome, whole) = (outcome.clone(), draft.parent.filter(|_| draft.sub.is_none()).unwrap_or(id));
        draft.is_branch = false;
        self.failures.reported(whole);
        Poll::Ready(outcome)
    }

    /// The newest transaction so far, to wait for all up to it.
    pub fn newest(&self) -> DraftId {
        DraftId(self.drafts_made)
    }

    /// The oldest transaction up to `newest` that is committed or aborted here and has no outcome yet.
    pub fn oldest_undecided(&self, newest: DraftId, alone_only: bool) -> Option<DraftId> {
        let waits = |draft: &Draft| {
            matches!(draft.stage, Stage::Sealed(_) | Stage::Voted(_))
                && draft.parent.is_none()
                && (draft.lane.alone || !alone_only)
        };
        self.drafts.range(..=newest).find(|(_, draft)| waits(draft)).map(|(&id, _)| id)
    }

    /// Asks the server what the draft waits for.
    pub fn explain(&mut self, id: DraftId) -> Option<Ticket> {
        let draft = self.drafts.get(&id)?;
        let sub = draft.sub.as_ref().map(|sub| (draft.part(), sub.name.clone(), sub.attempt));
        Some(self.call(Request::Explain { lane: draft.lane.clone(), seq: draft.seq, sub }))
    }

    /// Whether the lane's stream has a step whose transaction is open: this one, or any.
    pub(super) fn is_writing(&self, lane: &Lane, number: Option<u64>) -> bool {
        self.drafts.iter().any(|(&id, draft)| {
            draft.is_step_in(lane)
                && number.is_none_or(|number| draft.step.as_ref().is_some_and(|step| step.number == number))
                && self.is_open(self.whole(id))
        })
    }

    pub(super) fn has_unvoted(&self, stream: &str) -> bool {
        self.drafts.iter().any(|(&id, draft)| {
            draft.step.as_ref().is_some_and(|step| step.stream == stream)
                && matches!(self.drafts[&self.whole(id)].stage, Stage::Sealed(_))
        })
    }

    /// An ended and undecided general transaction that writes the lane's stream, and so must come before a new round.
    pub fn pact_before_turn(&self, lane: &Lane) -> Option<DraftId> {
        let mut steps = self.drafts.values().filter(|draft| draft.is_step_in(lane));
        steps.find_map(|draft| {
            draft.parent.filter(|&pact| !matches!(draft.stage, Stage::Decided(_)) && !self.is_open(pact))
        })
    }
}
