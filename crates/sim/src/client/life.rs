//! The calls of a rank that is started again when it dies.

use std::{rc::Rc, time::Duration};

use millpond_model::{DType, Result, StepKey, error};
use millpond_protocol::{
    life::{Saved, snapshot_of},
    message::{Answer, Lane, Request},
    session::{DraftId, Layout},
};

use super::{Client, Step, Writer};
use crate::workload::Plan;

impl Client {
    pub async fn take_standing(&self) -> Result<()> {
        let Answer::Standing(lanes) = self.call(Request::Standing).await? else {
            panic!("it gets its standing")
        };
        self.with(|session| session.take_standing(lanes));
        Ok(())
    }

    pub async fn write_again(self: &Rc<Self>, plan: &Rc<Plan>, number: u64) -> Result<Writer> {
        trace!(self.process, "writes step {number} of {:?} again, tag {}", plan.stream, plan.tag);
        let lane = Lane { stream: plan.stream.clone(), alone: plan.run.is_none() };
        let draft =
            self.tell(self.wait("a step to begin", |session| session.begin_again(&lane, number)).await)?;
        Ok(Writer::new(self, draft, plan, number))
    }

    pub async fn reopen(self: &Rc<Self>, step: StepKey) -> Result<Step> {
        let tenure = self.tenure.get();
        let (Answer::Step(Some(opened)), ticket) = self.ask(Request::Reopen(step)).await? else {
            panic!("it gets the step")
        };
        Ok(Step::held(self, opened, ticket, tenure))
    }

    /// The rank's newest checkpoint: its step, whether that has only its own part, and its snapshot.
    pub async fn checkpoint(self: &Rc<Self>, lane: &Lane) -> Result<Option<(Step, bool, Vec<u8>)>> {
        let (request, tenure) =
            (Request::Checkpoint { lane: lane.clone(), exactly: None }, self.tenure.get());
        let (Answer::Checkpoint(saved), ticket) = self.ask(request).await? else {
            panic!("it gets a checkpoint")
        };
        let Some(Saved { step, snapshots, appended, .. }) = saved.map(|saved| *saved) else {
            return Ok(None);
        };
        let read = Step::held(self, snapshots, ticket, tenure).fetch(Duration::from_millis(5)).await;
        let (meta, mut arrays) = read.inspect_err(|_| self.release(Some(ticket)))?;
        let position =
            meta.find(&snapshot_of(self.rank)).ok_or_else(|| error!(Invalid, "it has no snapshot"))?;
        Ok(Some((Step::held(self, step, ticket, tenure), appended.is_some(), arrays.swap_remove(position))))
    }
}

impl Writer {
    pub fn id(&self) -> DraftId {
        self.draft
    }

    pub async fn put_snapshot(&self, bytes: &[u8]) -> Result<()> {
        let (client, name) = (&self.client, snapshot_of(self.client.rank));
        let part = client.with(|session| session.begin_snapshot(self.draft))?;
        let count = [bytes.len() as u64];
        let mut block =
            client.with(|session| session.declare(part, &name, DType::UInt8, &count, Layout::new()))?;
        let copied = client.copy(&mut block, bytes).await;
        client.with(|session| {
            session.conclude(block);
            session.forget(part);
            copied.map(|()| session.make_checkpoint(self.draft))
        })
    }
}
