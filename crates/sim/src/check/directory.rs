//! Promise 2 in the directory: what is drained stays, until what displaces it has arrived.

use std::{collections::BTreeSet, path::PathBuf};

use millpond_model::StepKey;

use super::{
    Checked, Fate, History,
    Invariant::{DisplacerFirst, DrainedIsDurable, NoLeak, RemovedStaysRemoved},
    history::above,
};

impl History {
    /// One journal record has changed the directory's steps.
    pub fn journaled(&self, before: &BTreeSet<StepKey>, after: &BTreeSet<StepKey>) -> Checked {
        for step in before.difference(after) {
            DisplacerFirst.demands(
                self.commits[&step.serial].is_forfeit() || self.is_displaced_by(step, after),
                || format!("{step} left the directory, which now has {after:?}"),
            )?;
        }
        Ok(())
    }

    /// A server says that `owed` are drained. `durable` is what a power loss would leave.
    pub fn drained(&self, owed: &[StepKey], durable: &BTreeSet<StepKey>) -> Checked {
        for step in owed.iter().filter(|step| !durable.contains(step)) {
            let commit = &self.commits[&step.serial];
            let mut later = self.commits.range(step.serial..).map(|(_, later)| later);
            let displaced = matches!(commit.fate, Fate::Displaced { .. })
                && (above(step, durable).next().is_some()
                    || later.any(|later| later.step.stream == step.stream && later.is_forfeit()));
            DrainedIsDurable.demands(commit.is_forfeit() || displaced, || {
                format!("{step} is called drained, and a power loss would leave {durable:?}")
            })?;
        }
        Ok(())
    }

    /// A server says that it has rewound a stream.
    pub fn rewound(&self, stream: &str, durable: &BTreeSet<StepKey>) -> Checked {
        match durable
            .iter()
            .find(|step| step.stream == stream && self.commits[&step.serial].fate == Fate::Removed)
        {
            Some(step) => RemovedStaysRemoved.broken(format!("a power loss would bring back {step}")),
            None => Ok(()),
        }
    }

    /// A server gives up its log.
    pub fn retiring(&self, durable: &BTreeSet<StepKey>) -> Checked {
        DrainedIsDurable.demands(self.listed == *durable, || {
            format!("a server retires with {:?}, and a power loss would leave {durable:?}", self.listed)
        })
    }
}

/// `paths` are what is still there, of all that a clean stop should remove.
pub fn nothing_left(paths: &[PathBuf]) -> Checked {
    NoLeak.demands(paths.is_empty(), || format!("a clean stop left {paths:?}"))
}
