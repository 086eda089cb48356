//! Patches: steps whose variables are ranges of files.

use std::task::Poll;

use millpond_model::{DType, Result};

use super::{Block, DraftId, Layout, Session, Slot, drafts::Draft, lanes::UNDECIDED_MAX};
use crate::{
    file::PATCHES,
    keeper::ALIGN_BYTES,
    message::Lane,
    vote::{StepVote, VotedBlock},
};

impl Session {
    /// Begins this process's next patch, or that of a transaction. It takes no message, and raises no earlier failure.
    pub fn begin_patch(&mut self, pact: Option<DraftId>) -> Poll<Result<DraftId>> {
        self.check_writable("write a file")?;
        std::task::ready!(self.poll_first_write());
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

/// Lets `range` take in `next` if that goes on where it ends, so that a file that is written in order has one.
pub(super) fn join(range: &mut VotedBlock, next: &VotedBlock) -> bool {
    if range.region.start[0] + range.region.count[0] != next.region.start[0] {
        return false;
    }
    range.region.count[0] += next.region.count[0];
    for &piece in &next.pieces {
        match range.pieces.last_mut() {
            Some(last) if (last.record, last.offset + last.len) == (piece.record, piece.offset) => {
                last.len += piece.len
            }
            _ => range.pieces.push(piece),
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use millpond_model::{Dims, Region};

    use super::*;
    use crate::vote::Piece;

    fn range(at: u64, pieces: &[(u64, u64, u64)]) -> VotedBlock {
        let len = pieces.iter().map(|piece| piece.2).sum();
        VotedBlock {
            region: Region { start: Dims::from_slice(&[at]), ..Region::whole(&[len]) },
            pieces: pieces.iter().map(|&(record, offset, len)| Piece { record, offset, len }).collect(),
        }
    }

    #[test]
    fn only_what_goes_on_is_joined() {
        let mut joined = range(100, &[(1, 0, 64)]);
        assert!(join(&mut joined, &range(164, &[(1, 64, 10)])));
        // Padding lies before the first piece, and the second is in another record.
        assert!(join(&mut joined, &range(174, &[(1, 192, 64), (2, 256, 2)])));
        for at in [0, 100, 239, 241] {
            assert!(!join(&mut joined, &range(at, &[(2, 258, 100)])));
        }
        assert_eq!(joined, range(100, &[(1, 0, 74), (1, 192, 64), (2, 256, 2)]));
    }
}
