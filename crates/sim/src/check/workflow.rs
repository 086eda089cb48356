//! What claimants promise, across all stores: each step has one result, and never goes without it.

use std::collections::BTreeSet;

use millpond_model::{Serial, StepKey};

use super::{
    Checked, Commit, Fate,
    Invariant::{Atomic, ExactlyOnce, ResultFirst},
};
use crate::{Probe, World};

#[derive(Default)]
pub(crate) struct Workflow {
    /// The first store's stream that is claimed, once its directory knows the claimants' `names`.
    pub raw: Option<String>,
    pub names: Vec<&'static str>,
    pub analyses: Vec<Analysis>,
    /// The last commit before the last analysers began, if later ones may still wait for ranks that never came.
    pub swept_up_to: Option<Serial>,
}

/// One transaction that has claimed a step.
#[derive(Clone, Debug)]
pub(crate) struct Analysis {
    pub raw: StepKey,
    pub name: &'static str,
    /// By store and tag. The first is its result.
    pub steps: Vec<(usize, usize)>,
}

impl World {
    fn look_at<T>(&self, (store, tag): (usize, usize), look: impl FnOnce(&Commit) -> T) -> Option<T> {
        self.all()[store].history().commit_of(tag).map(look)
    }

    fn results_of(&self, raw: &StepKey, name: &str) -> Vec<(usize, usize)> {
        let workflow = self.workflow.borrow();
        workflow
            .analyses
            .iter()
            .filter(|own| own.raw == *raw && own.name == name)
            .map(|own| own.steps[0])
            .collect()
    }

    /// The names that are owed a step.
    fn claimants_of(&self, step: &StepKey) -> Vec<&'static str> {
        let (workflow, history) = (self.workflow.borrow(), self.history());
        let commit = &history.commits[&step.serial];
        let is_owed = self.store == 0
            && workflow.raw.as_ref() == Some(&step.stream)
            && !(history.reset
                || history.regressed
                || commit.is_removed_by_hand()
                || commit.fate == Fate::Lost
                || (commit.damaged && matches!(commit.fate, Fate::Displaced { .. })));
        if is_owed { workflow.names.clone() } else { Vec::new() }
    }

    /// A catalog lists the step for the first time.
    pub(super) fn watch_listing(&self, step: &StepKey) -> Checked {
        let history = self.history();
        let Commit { tag, ref manifest, .. } = history.commits[&step.serial];
        self.probe_if(history.transactions[tag].siblings.len() > 1, Probe::SeveralSteps);
        self.probe_if(!manifest.meta.missing.ranks.is_empty(), Probe::PartialCommit);
        self.probe_if(!manifest.meta.missing.subs.is_empty(), Probe::SubMissing);
        drop(history);
        let own = (self.store, tag);
        let analysis =
            self.workflow.borrow().analyses.iter().find(|analysis| analysis.steps[0] == own).cloned();
        let Some(Analysis { raw, name, .. }) = analysis.filter(|_| !self.all()[0].history().regressed) else {
            return Ok(());
        };
        self.probe_if(self.store > 0, Probe::JointCommitted);
        let is_listed =
            |&other: &_| other != own && self.look_at(other, |result| result.fate) == Some(Fate::Listed);
        ExactlyOnce.demands(!self.results_of(&raw, name).iter().any(is_listed), || {
            format!("{step} is a second result of {raw} for {name:?}")
        })
    }

    /// One journal record has taken the step away, and left `stored`.
    pub(super) fn left_directory(&self, step: &StepKey, stored: &BTreeSet<StepKey>) -> Checked {
        let is_displaced = matches!(self.history().commits[&step.serial].fate, Fate::Displaced { .. });
        for name in self.claimants_of(step) {
            let mut has_result = false;
            for result in self.results_of(step, name) {
                let there = if result.0 == self.store {
                    stored.clone()
                } else {
                    self.all()[result.0].durable_steps()?
                };
                // `keep` does not take back a step whose result is lost, as a transaction does.
                let is_safe = |own: &Commit| {
                    there.contains(&own.step)
                        || own.is_removed_by_hand()
                        || (is_displaced && own.is_forfeit())
                };
                has_result |= self.look_at(result, is_safe) == Some(true);
            }
            ResultFirst.demands(has_result, || {
                format!("{step} left the directory before its result for {name:?} came")
            })?;
        }
        Ok(())
    }

    /// The claimants have had all steps, and all stores have stopped.
    pub(crate) fn check_workflow(&self) -> Checked {
        let steps: Vec<_> =
            self.history().commits.values().map(|commit| (commit.step.clone(), commit.fate)).collect();
        let last = self.workflow.borrow().swept_up_to;
        for (raw, fate) in steps.into_iter().filter(|(raw, _)| last.is_none_or(|last| raw.serial <= last)) {
            for name in self.claimants_of(&raw) {
                let counts = |own: &Commit| {
                    own.fate == Fate::Listed || own.is_removed_by_hand() || fate != Fate::Listed
                };
                let has_result = self
                    .results_of(&raw, name)
                    .into_iter()
                    .any(|own| self.look_at(own, counts) == Some(true));
                ExactlyOnce.demands(has_result, || {
                    format!("{raw}, which is {fate:?}, has no result for {name:?}")
                })?;
            }
        }
        for Analysis { raw, steps, .. } in
            self.workflow.borrow().analyses.iter().filter(|own| own.steps[0].0 > 0)
        {
            let is_kept =
                |&step: &_| self.look_at(step, |own| own.fate == Fate::Listed || own.is_removed_by_hand());
            let kept: Vec<_> = steps.iter().map(is_kept).collect();
            Atomic.demands(
                kept.iter().all(|&own| own == Some(true)) || kept.iter().all(Option::is_none),
                || format!("of the steps {steps:?}, made from {raw} in two stores, these are kept: {kept:?}"),
            )?;
        }
        Ok(())
    }
}
