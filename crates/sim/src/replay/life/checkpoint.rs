//! A life's checkpoints, its jump to one, and the trimming that they allow.

use std::rc::Rc;

use millpond_model::Result;

use super::{
    super::{
        Probe,
        logs::{Checkpoint, Frame, Output},
        program::Program,
        world::{pause, until},
    },
    Life,
};

impl Life<'_> {
    /// Ends the start-up, and goes on from the newest checkpoint if there is one.
    pub async fn resume(&mut self, program: &mut Program) -> Result<()> {
        self.start_up = self.rank.resume()?.map(|bytes| (bytes, self.traffic.ordinal));
        self.publish().await?;
        self.trace(format_args!("resumes after {:?}", self.start_up));
        if self.start_up.is_none() {
            self.world.reach(Probe::Entangled);
        }
        let newest = self.world.store.borrow()[self.me as usize].checkpoints.back().cloned();
        let Some(checkpoint) = newest else { return Ok(()) };
        // Loading it reads clocks that no other life read.
        self.read(0).await?;
        self.logs.pipe.borrow_mut().push_back(Output::GoTo(checkpoint.printed));
        self.rank.jump(&checkpoint.standing);
        self.rewind();
        self.past.merge(&checkpoint.past);
        self.world.reach(Probe::Jumped);
        for frame in &checkpoint.untrimmed {
            if !self.logs.frames.borrow().iter().any(|logged| Rc::ptr_eq(logged, frame)) {
                self.world.reach(Probe::JumpedWithoutLog);
                self.append(frame.clone()).await;
            }
        }
        self.traffic.ordinal = checkpoint.ordinal;
        (*program, self.receipts) = (checkpoint.program.clone(), checkpoint.receipts.clone());
        self.end_call(format!("jumps to {:?}", checkpoint.standing)).await
    }

    /// The program goes on while it is being committed, and never learns whether it was taken.
    pub async fn checkpoint(&mut self, program: &Program) -> Result<()> {
        let standing = self.rank.checkpoint();
        self.end_call("comes to a checkpoint").await?;
        let is_behind = self.rank.journal.is_ahead() || self.logs.reaches(self.traffic.ordinal);
        let (Some(standing), Some((event_bytes, messages)), false) = (standing, self.start_up, is_behind)
        else {
            return Ok(());
        };
        self.commit().await;
        self.stabilize().await?;
        until(|| self.logs.pipe.borrow().is_empty()).await;
        self.world.let_out(format_args!("rank {}'s checkpoint", self.me), &self.past);
        let is_untrimmed = |frame: &&Rc<Frame>| frame.ordinal >= messages && !frame.is_trimmed.get();
        self.uncommitted = Some(Checkpoint {
            program: program.clone(),
            receipts: self.receipts.clone(),
            past: self.past.clone(),
            standing,
            ordinal: self.traffic.ordinal,
            unused_events: event_bytes..self.logs.event_bytes(),
            printed: self.logs.transcript.borrow().position(),
            untrimmed: self.logs.frames.borrow().iter().filter(is_untrimmed).cloned().collect(),
        });
        Ok(())
    }

    pub(super) async fn commit(&mut self) {
        let (Some(checkpoint), Some((_, messages))) = (self.uncommitted.take(), self.start_up) else {
            return;
        };
        self.trace(format_args!("commits {:?}", checkpoint.standing));
        let (store, me) = (&self.world.store, self.me as usize);
        let oldest = {
            let kept = &mut store.borrow_mut()[me].checkpoints;
            kept.push_back(Rc::new(checkpoint));
            kept.drain(..kept.len().saturating_sub(self.world.job.checkpoints_kept));
            kept[0].clone()
        };
        pause().await;
        store.borrow_mut()[me].needs = oldest.standing.needs();
        store.borrow_mut()[me].unused_events = oldest.unused_events.clone();
        pause().await;
        self.logs.unused_events.replace(oldest.unused_events.clone());
        if !oldest.unused_events.is_empty() {
            self.world.reach(Probe::EventsTrimmed);
        }
        // A real log has one hole, and so keeps more.
        for frame in self.logs.frames.borrow().iter() {
            let needs = store.borrow()[frame.to as usize].needs.get(&self.me).copied().unwrap_or_default();
            if (messages..oldest.ordinal).contains(&frame.ordinal) && !needs.includes(&frame.envelope) {
                frame.is_trimmed.set(true);
                self.world.reach(Probe::MessagesTrimmed);
            }
        }
    }
}
