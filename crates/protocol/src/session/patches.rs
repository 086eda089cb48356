//! Patches: steps whose variables are ranges of files.

use std::task::Poll;

use millpond_model::{DType, Result};

use super::{Block, DraftId, Layout, Session, Slot, drafts::Draft, lanes::UNDECIDED_MAX};
use crate::{file::PATCHES, keeper::ALIGN_BYTES, message::Lane, vote::StepVote};

impl Session {
    /// Begins this process's next patch, or that of a transaction. It takes no message, and raises no earlier failure.
    pub fn begin_patch(&mut self, pact: Option<DraftId>) -> Poll<Result<DraftId>> {
        self.check_writable("write a file")?;
        let (mut lane, mut draft) = (Lane::of_patches(), Draft { parent: pact, ..Draft::default() });
        if let Some(pact) = pact {
            self.check_open(pact)?;
            lane.alone = self.drafts[&pact].lane.alone;
            self.lane(&lane).undecided += 1;
        } else if self.lane(&lane).undecided < UNDECIDED_MAX {
            draft.seq = self.next_seq(&lane);
        } else {
            return Poll::Pending;
        }
        self.take_up_residence();
        let step = Some(StepVote { stream: PATCHES.to_owned(), ..StepVote::default() });
        Poll::Ready(Ok(self.add_draft(Draft { lane, step, ..draft })))
    }

    /// Declares a range and gives it one slot, if that needs no message.
    pub fn try_range(&mut self, id: DraftId, name: &str, at: u64, len: u64) -> Option<(Block, Slot)> {
        let (draft, bytes_max) = (&self.drafts[&id], self.record_bytes_max(id));
        let free = if self.writes_own_pool() { &self.retention.own_free } else { &self.lease.free };
        let after = draft.runs.last().and_then(|run| free.get(&run.record.extent.end()))?;
        let has_room = after.end - after.start >= len.next_multiple_of(ALIGN_BYTES);
        if !has_room || len > bytes_max || draft.unhanded_bytes >= bytes_max || self.lease.recalled {
            return None;
        }
        let mut block = self.declare(id, name, DType::UInt8, &[len], Layout::range(&[at])).ok()?;
        match self.allocate(&mut block, &mut None) {
            Poll::Ready(Ok(Some(slot))) if slot.to.len == len => Some((block, slot)),
            other => unreachable!("a range that fits its lease got {other:?}"),
        }
    }
}
