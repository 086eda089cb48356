//! The calls of a rank that is started again when it dies: those that it repeats, and its checkpoints.

use std::task::Poll;

use millpond_log::ArrayView;
use millpond_model::{Error, Result, StepKey, bail};
use millpond_protocol::{
    life::{Life, snapshot_of},
    message::{Answer, Lane, Request, Turn},
    session::{Counts, DraftId, Layout, Session},
};

use crate::{Client, Transaction, shared::State, unexpected};

impl Client {
    fn with_session<T>(&self, change: impl FnOnce(&mut Session) -> T) -> Result<T> {
        let mut state = self.shared.enter()?;
        let result = change(&mut state.session);
        self.shared.flush(&mut state);
        Ok(result)
    }

    fn until(&self, what: &str, mut poll: impl FnMut(&mut Session) -> Poll<()>) -> Result<()> {
        let (shared, poll) = (&self.shared, |state: &mut State| poll(&mut state.session).map(Ok));
        if shared.wait(Some(shared.timeout), shared.interrupt, poll)?.is_none() {
            bail!(Timeout, "{what} has waited {:?} for the outcomes of earlier steps", shared.timeout);
        }
        Ok(())
    }

    /// Before it is attached.
    pub fn set_life(&self, life: Life) -> Result<()> {
        self.with_session(|session| session.set_life(life))
    }

    /// Learns which transactions its earlier lives have seen to. False if it has no server.
    pub fn take_standing(&self) -> Result<bool> {
        match self.request(Request::Standing)? {
            Some((Answer::Standing(lanes), _)) => {
                self.with_session(|own| own.take_standing(lanes)).map(|()| true)
            }
            Some((other, _)) => Err(unexpected(&other)),
            None => Ok(false),
        }
    }

    /// Whether its seats are gone, so that it can only repeat.
    pub fn is_over(&self) -> bool {
        self.with_session(|session| session.is_over()).unwrap_or(false)
    }

    pub fn note_told(&self, error: &Error) {
        let _ = self.with_session(|session| session.note_told(error));
    }

    pub fn begin_again(&self, lane: &Lane, number: u64) -> Result<Transaction> {
        let awaited = || format!("step {number} of {:?}", lane.stream);
        self.open_draft(awaited, |session, _| session.begin_again(lane, number))?
    }

    pub fn has_skipped(&self, lane: &Lane, number: u64) -> Result<bool> {
        self.with_session(|session| session.has_skipped(lane, number))
    }

    pub fn fail_again(&self, lane: &Lane, number: u64, skipped: bool) -> Result<()> {
        self.with_session(|session| session.fail_again(lane, number, skipped))
    }

    pub fn round(&self, lane: &Lane) -> Result<u64> {
        self.with_session(|session| session.round(lane))
    }

    pub fn turn_again(&self, lane: &Lane, turn: Turn, round: u64, kept: Option<Option<u64>>) -> Result<()> {
        self.until(&turn.to_string(), |session| session.turn_again(lane, turn, round, kept))
    }

    pub fn finish_again(&self, lane: &Lane) -> Result<()> {
        self.until("finish()", |session| session.finish_again(lane))
    }

    pub fn settle_lane(&self, lane: &Lane) -> Result<()> {
        self.until(
            "resume()",
            |session| if session.has_undecided(lane) { Poll::Pending } else { Poll::Ready(()) },
        )
    }

    /// The first thing that a close does.
    pub fn abort_open(&self) -> Result<()> {
        self.shared.enter().map(|mut state| self.fail_open(&mut state))
    }

    pub fn counts(&self, checkpoint: Option<&Transaction>) -> Option<Counts> {
        self.with_session(|session| session.counts(checkpoint.map(Transaction::id))).ok()?
    }

    pub fn jump(&self, counts: Counts) -> Result<()> {
        self.with_session(|session| session.jump(counts))
    }

    /// The newest checkpoint, once, behind which no later life will have to go.
    pub fn take_settled(&self) -> Option<DraftId> {
        self.with_session(Session::take_settled).ok()?
    }
}

impl Transaction {
    pub fn id(&self) -> DraftId {
        self.id
    }

    /// Whether it was decided before this life began.
    pub fn is_past(&self) -> bool {
        self.client.with_session(|session| session.is_decided_before(self.id)).unwrap_or(false)
    }

    pub fn write_again(&self, stream: &str, number: u64) -> Result<Self> {
        let begin =
            |session: &mut Session, _: &mut _| Poll::Ready(session.begin_in_again(self.id, stream, number));
        self.client.open_draft(String::new, begin)?
    }

    /// Repeats a claim that gave this step, or that found the stream's end.
    pub fn claim_again(&self, name: &str, step: Option<&StepKey>) -> Result<()> {
        self.client.with_session(|session| session.claim_again(self.id, name, step))?
    }

    /// Makes a step that is about to be committed the rank's checkpoint. After an error it is still a step.
    pub fn put_snapshot(&self, rank: u32, snapshot: &[u8]) -> Result<()> {
        let id = self.client.with_session(|session| session.begin_snapshot(self.id))??;
        let part = self.part(id);
        part.put(&snapshot_of(rank), &ArrayView::from(snapshot), Layout::new())?;
        self.client.with_session(|session| session.make_checkpoint(self.id))
    }
}
