//! Promise 2 in the directory: what is drained stays, until what displaces it has arrived.

use std::{collections::BTreeSet, path::PathBuf};

use millpond_model::StepKey;

use super::{
    Checked, Fate, History,
    Invariant::{Atomic, DisplacerFirst, DrainedIsDurable, NoLeak, RemovedStaysRemoved},
    history::above,
};

impl History {
    /// One journal record has changed the directory's steps.
    pub fn journaled(&self, before: &BTreeSet<StepKey>, after: &BTreeSet<StepKey>) -> Checked {
        for step in before.difference(after) {
            DisplacerFirst.demands(
                self.commits[&step.serial].is_forfeit()
                    || self.consumable.contains(&step.serial)
                    || self.is_displaced_by(step, after)
                    // No run resumes from it, and a rewrite may take its displacer away with it.
                    || (self.commits[&step.serial].is_partial()
                        && (self.is_displaced_by(step, before) || self.is_rewritten(step))),
                || format!("{step} left the directory, which now has {after:?}"),
            )?;
        }
        for step in after.difference(before) {
            let siblings = self.transactions[self.commits[&step.serial].tag].siblings.iter();
            for other in siblings.filter_map(|&tag| self.commit_of(tag)) {
                let is_there =
                    after.contains(&other.step) || other.is_forfeit() || other.fate != Fate::Listed;
                Atomic
                    .demands(is_there, || format!("{step} reached the directory without {}", other.step))?;
            }
        }
        Ok(())
    }

    pub(super) fn is_rewritten(&self, step: &StepKey) -> bool {
        let mut later = self.commits.range(step.serial..).skip(1).map(|(_, later)| &later.step);
        later.any(|later| later.stream == step.stream && later.number == step.number)
    }

    /// A server says that `owed` are drained. `durable` is what a power loss would leave.
    pub fn drained(&self, owed: &[StepKey], durable: &BTreeSet<StepKey>) -> Checked {
        for step in owed.iter().filter(|step| !durable.contains(step)) {
            let commit = &self.commits[&step.serial];
            let mut later = self.commits.range(step.serial..).map(|(_, later)| later);
            let displaced = matches!(commit.fate, Fate::Displaced { .. })
                && (above(step, durable).next().is_some()
                    || self.consumable.contains(&step.serial)
                    || later.any(|later| later.step.stream == step.stream && later.is_forfeit()));
            DrainedIsDurable.demands(commit.is_forfeit() || displaced, || {
                format!("{step} is called drained, and a power loss would leave {durable:?}")
            })?;
        }
        Ok(())
    }

    /// A server says that it has rewound a stream to step `kept`. A later rewind may have begun on lower steps.
    pub fn rewound(&self, stream: &str, kept: Option<u64>, durable: &BTreeSet<StepKey>) -> Checked {
        match durable
            .iter()
            .filter(|step| step.stream == stream && Some(step.number) > kept)
            .find(|step| self.commits[&step.serial].fate == Fate::Removed)
        {
            Some(step) => RemovedStaysRemoved.broken(format!("a power loss would bring back {step}")),
            None => Ok(()),
        }
    }

    /// A server gives up its log. If another store has yet to drain a result, the step that that was made from `waits`.
    pub fn retiring(&self, durable: &BTreeSet<StepKey>, waits: bool) -> Checked {
        let is_going = |step: &StepKey| waits && durable.contains(step);
        DrainedIsDurable.demands(self.listed.symmetric_difference(durable).all(is_going), || {
            format!("a server retires with {:?}, and a power loss would leave {durable:?}", self.listed)
        })
    }
}

/// `paths` are what is still there, of all that a clean stop should remove.
pub fn nothing_left(paths: &[PathBuf]) -> Checked {
    NoLeak.demands(paths.is_empty(), || format!("a clean stop left {paths:?}"))
}
