//! Counts outcomes as the catalog applies them, so that the counts outlast any root.

use millpond_model::StepKey;

use super::{Catalog, LaneKey};
use crate::{
    file::PATCHES,
    journal::StepEntry,
    message::Lane,
    status::Totals,
    vote::{Failure, Seq},
};

const REASON_CHARS_MAX: usize = 500;

impl Totals {
    pub(super) fn note_commit(&mut self, steps: &[(StepKey, StepEntry)]) {
        for (step, entry) in steps {
            let is_patch = step.stream == PATCHES;
            self.steps_committed += u64::from(!is_patch);
            let sum = if is_patch { &mut self.file_bytes_committed } else { &mut self.bytes_committed };
            *sum = sum.saturating_add(entry.bytes);
        }
    }

    pub(super) fn note_abort(&mut self, reason: &str) {
        self.aborted += 1;
        self.last_abort = Some(reason.chars().take(REASON_CHARS_MAX).collect());
    }
}

impl Catalog {
    /// The library's own transactions are not counted, since it tries them again.
    pub(super) fn abort(&mut self, lane: LaneKey, seq: Seq, failure: Failure) {
        let is_users = !Lane { stream: lane.stream.clone(), alone: false }.is_passing();
        let state = self.lanes.entry(lane).or_default();
        if is_users && !state.fenced && seq >= state.next {
            self.totals.note_abort(failure.error.message());
        }
        state.abort(seq, failure);
    }
}
