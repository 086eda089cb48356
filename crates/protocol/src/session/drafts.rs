//! A transaction on the client's side, from its beginning to its outcome.

use std::{collections::HashMap, task::Poll};

use millpond_model::{Error, Result, error};

use super::{
    Event, Residence, Session, Taker, Ticket,
    blocks::{Run, complete},
};
use crate::{
    message::{Answer, Lane, Request},
    vote::{Ballot, Contribution, Failure, Seq, Vote},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DraftId(u64);

pub(super) struct Draft {
    pub lane: Lane,
    pub seq: Seq,
    pub number: u64,
    stage: Stage,
    pub contribution: Contribution,
    /// Of each variable in the contribution, and of one in each group.
    pub positions: HashMap<String, usize>,
    pub groups: HashMap<String, usize>,
    pub runs: Vec<Run>,
    /// Blocks that are declared and not concluded.
    pub writing: u32,
    /// Those of them that are the program's own arrays.
    pub copying: u32,
    pub written_bytes: u64,
    pub unhanded_bytes: u64,
    pub description_bytes: usize,
    /// The page size, if it has reserved.
    pub reserved: Option<u64>,
    /// This member aborted it, and so needs no telling.
    refused: bool,
    /// The program has dropped its handle.
    forgotten: bool,
}

enum Stage {
    Open,
    /// It votes when its last block is concluded: no, if there is a failure.
    Sealed(Option<Failure>),
    /// With the failure, if it voted no.
    Voted(Option<Error>),
    Decided(Result<()>),
}

impl Draft {
    pub(super) fn check_open(&self) -> Result<()> {
        match (&self.stage, self.doom()) {
            (Stage::Open, _) => Ok(()),
            (Stage::Decided(_), Some(error)) => Err(error),
            // It failed in the background, which the program learns here.
            (_, Some(error)) if !self.refused => Err(error),
            _ => {
                let (stream, ended) = (&self.lane.stream, if self.refused { "aborted" } else { "committed" });
                Err(error!(Invalid, "step {} of {stream:?} has been {ended}, and cannot change", self.number)
                    .at_step(self.number))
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
    pub(super) fn draft(&mut self, lane: &Lane, number: u64) -> DraftId {
        self.drafts_made += 1;
        self.lease.elsewhere = false;
        if self.residence == Residence::Free {
            let home = self.welcome.as_ref().filter(|welcome| welcome.local);
            self.residence = home.map_or(Residence::Remote, |home| Residence::Local(home.buffer));
        }
        let draft = Draft {
            seq: self.next_seq(lane),
            lane: lane.clone(),
            number,
            stage: Stage::Open,
            contribution: Contribution::default(),
            positions: HashMap::new(),
            groups: HashMap::new(),
            runs: Vec::new(),
            writing: 0,
            copying: 0,
            written_bytes: 0,
            unhanded_bytes: 0,
            description_bytes: 0,
            reserved: None,
            refused: false,
            forgotten: false,
        };
        self.drafts.insert(DraftId(self.drafts_made), draft);
        DraftId(self.drafts_made)
    }

    pub(super) fn get(&mut self, id: DraftId) -> &mut Draft {
        self.drafts.get_mut(&id).expect("a draft lasts until it is forgotten, decided and no longer written")
    }

    pub fn commit(&mut self, id: DraftId) -> Result<()> {
        // After `close`, no later call would report it.
        if let Some(error) = self.drafts[&id].doom().filter(|_| self.closing) {
            return Err(error);
        }
        let draft = self.get(id);
        match draft.stage {
            Stage::Open => draft.stage = Stage::Sealed(None),
            _ if draft.refused => {
                return Err(draft.doom().expect("a refusal has its reason").context("cannot commit"));
            }
            _ => {}
        }
        self.move_on(id);
        Ok(())
    }

    pub fn abort(&mut self, id: DraftId, reason: &str) -> Result<()> {
        let draft = &self.drafts[&id];
        if draft.refused || draft.doom().is_some() {
            return Ok(());
        }
        draft.check_open()?;
        let error = self.own_abort(id, reason);
        self.refuse(id, error.into());
        Ok(())
    }

    fn own_abort(&self, id: DraftId, reason: &str) -> Error {
        let Draft { lane, number, .. } = &self.drafts[&id];
        let reason = &reason[..reason.floor_char_boundary(1024)];
        error!(Aborted, "step {number} of {:?} aborted by rank {}: {reason}", lane.stream, self.rank(lane))
            .at_step(*number)
    }

    pub(super) fn refuse(&mut self, id: DraftId, failure: Failure) {
        let draft = self.get(id);
        (draft.stage, draft.refused) = (Stage::Sealed(Some(failure)), true);
        self.move_on(id);
    }

    /// Work that the program no longer waits for has failed, so the step aborts and the program is told.
    pub fn fail(&mut self, id: DraftId, cause: Error) {
        if !matches!(self.get(id).stage, Stage::Open | Stage::Sealed(None)) && self.broken.is_none() {
            return;
        }
        if self.broken.is_some() {
            return self.decided(id, Err(cause));
        }
        let error = self.own_abort(id, cause.message());
        let error = Error::new(cause.kind(), error.message()).at_step(self.get(id).number);
        self.get(id).stage = Stage::Sealed(Some(error.into()));
        self.move_on(id);
    }

    /// Aborts what the program has left open, as `close` must. It hears of these.
    pub fn fail_open(&mut self, alone_only: bool) {
        let open = self
            .drafts
            .iter()
            .filter(|(_, draft)| matches!(draft.stage, Stage::Open) && (draft.lane.alone || !alone_only));
        for id in open.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail(id, error!(Aborted, "the store was closed before the step was committed"));
        }
    }

    /// The program has dropped its handle, having committed or aborted.
    pub fn forget(&mut self, id: DraftId) {
        self.get(id).forgotten = true;
        self.move_on(id);
    }

    /// Votes, or lets go of the draft, if its last block has been concluded.
    pub(super) fn move_on(&mut self, id: DraftId) {
        let draft = self.get(id);
        if draft.writing > 0 {
            return;
        }
        match &mut draft.stage {
            Stage::Decided(_) if draft.forgotten => drop(self.drafts.remove(&id)),
            Stage::Sealed(failure) => {
                let voted = Stage::Voted(failure.as_ref().map(|failure| failure.error.clone()));
                let ballot = failure.take().map_or_else(
                    || Ballot::Yes(complete(std::mem::take(&mut draft.contribution))),
                    Ballot::No,
                );
                let written = draft.take_written();
                let records =
                    std::mem::take(&mut draft.runs).into_iter().map(|run| run.record.number).collect();
                let request = Request::Vote {
                    lane: draft.lane.clone(),
                    seq: draft.seq,
                    vote: Vote { step: draft.number, records, ballot }.into(),
                };
                (draft.stage, draft.contribution) = (voted, Contribution::default());
                self.hand_over(written);
                self.send(request, Taker::Draft(id));
            }
            _ => {}
        }
    }

    pub(super) fn decided(&mut self, id: DraftId, result: Result<Answer>) {
        let result = result.map_err(|cause| match self.drafts.get(&id) {
            Some(Draft { number, lane, .. }) if self.broken.is_some() && cause.step().is_none() => {
                let text = format!("step {number} of {:?} may not have committed: {cause}", lane.stream);
                Error::new(cause.kind(), text).at_step(*number)
            }
            _ => cause,
        });
        let draft = self.get(id);
        if matches!(draft.stage, Stage::Decided(_)) {
            return;
        }
        let outcome = match result {
            Ok(Answer::Committed) => Ok(()),
            Ok(Answer::Aborted(failure)) => Err(failure),
            Ok(other) => Err(error!(Corrupt, "the server answered a vote with {other:?}").into()),
            Err(error) => Err(error.at_step(draft.number).into()),
        };
        // Here, so that freeing them is not on the caller's time.
        (draft.positions, draft.groups) = Default::default();
        draft.stage = Stage::Decided(outcome.clone().map_err(|failure: Failure| failure.error));
        let (lane, refused, written_bytes, reserved) =
            (draft.lane.clone(), draft.refused, draft.written_bytes, draft.reserved);
        self.lane(&lane).undecided -= 1;
        match outcome {
            Ok(()) if self.lane(&lane).undecided == 0 => {
                self.lease_ahead(written_bytes + reserved.unwrap_or(0), reserved.is_some())
            }
            Err(failure) if !refused && failure.consequent => {
                self.events.push_back(Event::Warn(failure.error.to_string()))
            }
            Err(failure) if !refused => self.failures.add(id, lane, failure.error),
            _ => {}
        }
        self.move_on(id);
    }

    /// Whether the program may change the arrays that it put.
    pub fn is_copied(&self, id: DraftId) -> bool {
        self.drafts[&id].copying == 0
    }

    pub fn is_open(&self, id: DraftId) -> bool {
        matches!(self.drafts[&id].stage, Stage::Open)
    }

    pub fn is_decided(&self, id: DraftId) -> bool {
        matches!(self.drafts[&id].stage, Stage::Decided(_))
    }

    /// The outcome, which thereby counts as reported.
    pub fn poll_outcome(&mut self, id: DraftId) -> Poll<Result<()>> {
        let Stage::Decided(outcome) = &self.drafts[&id].stage else { return Poll::Pending };
        self.failures.reported(id);
        Poll::Ready(outcome.clone())
    }

    /// The newest transaction so far, to wait for all up to it.
    pub fn newest(&self) -> DraftId {
        DraftId(self.drafts_made)
    }

    /// The oldest transaction up to `newest` that is committed or aborted here and has no outcome yet.
    pub fn oldest_undecided(&self, newest: DraftId, alone_only: bool) -> Option<DraftId> {
        let waits = |draft: &Draft| {
            matches!(draft.stage, Stage::Sealed(_) | Stage::Voted(_)) && (draft.lane.alone || !alone_only)
        };
        self.drafts.range(..=newest).find(|(_, draft)| waits(draft)).map(|(&id, _)| id)
    }

    /// Asks the server what the transaction waits for.
    pub fn explain(&mut self, id: DraftId) -> Option<Ticket> {
        let draft = self.drafts.get(&id)?;
        Some(self.call(Request::Explain { lane: draft.lane.clone(), seq: draft.seq }))
    }

    /// Whether the lane has an open step: this one, or any.
    pub(super) fn is_writing(&self, lane: &Lane, number: Option<u64>) -> bool {
        self.drafts.values().any(|draft| {
            matches!(draft.stage, Stage::Open)
                && number.is_none_or(|number| number == draft.number)
                && draft.lane == *lane
        })
    }

    pub(super) fn has_unvoted(&self, stream: &str) -> bool {
        self.drafts
            .values()
            .any(|draft| matches!(draft.stage, Stage::Sealed(_)) && draft.lane.stream == stream)
    }
}
