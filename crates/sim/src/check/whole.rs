//! Promise 1: whole or absent, and never a mix of runs.

use std::sync::Arc;

use millpond_model::{ClusterId, StepKey, StepMeta};
use millpond_protocol::{manifest::Manifest, node::Lot};

use super::{
    Checked, Commit, Fate, History,
    Invariant::{Fenced, TrueOutcome, WholeOrAbsent},
};
use crate::workload::Plan;

impl History {
    /// A catalog lists a step that nobody has seen before. It should be on `copies` nodes.
    pub fn committed(
        &mut self,
        cluster: ClusterId,
        step: &StepKey,
        lot: Lot,
        manifest: Arc<Manifest>,
        copies: usize,
    ) -> Checked {
        let meta = &manifest.meta;
        let Some(tag) = Plan::tag_in(meta).filter(|&tag| tag < self.transactions.len()) else {
            return WholeOrAbsent
                .broken(format!("{step} has the attributes {:?}, which nobody wrote", meta.attrs));
        };
        let transaction = &mut self.transactions[tag];
        let (plan, votes) = (&transaction.plan, &transaction.votes);
        let agreed = votes.values().filter(|&&number| number == step.number).count() == plan.ranks as usize;
        WholeOrAbsent.demands(agreed && !plan.is_spoiled() && plan.stream == step.stream, || {
            format!("{step} committed with the votes {votes:?} for {plan:?}")
        })?;
        if let Some(earlier) = transaction.commit.replace(step.serial) {
            return WholeOrAbsent
                .broken(format!("{step} committed as {earlier} and again as {}", step.serial));
        }
        if let Some(told) = &transaction.called_aborted {
            return TrueOutcome.broken(format!("{step} committed after a rank was told: {told}"));
        }
        let owners = self.owners.entry(step.stream.clone()).or_default();
        if let Some(run) = plan.run.filter(|run| owners.last() != Some(run)) {
            Fenced.demands(!owners.contains(&run), || {
                format!("run {run} committed {step} after runs {owners:?}")
            })?;
            owners.push(run);
        }
        // Until it is listed by the cluster that counts.
        let fate = Fate::Lost;
        self.commits.insert(
            step.serial,
            Commit {
                step: step.clone(),
                tag,
                cluster,
                lot,
                manifest,
                copies,
                struck: Default::default(),
                fate,
                damaged: false,
                doomed: false,
            },
        );
        Ok(())
    }

    /// Somebody has read all of a step, from anywhere.
    pub fn saw(&self, step: &StepKey, meta: &StepMeta, arrays: &[Vec<u8>]) -> Checked {
        let Some(commit) = self.commits.get(&step.serial).filter(|commit| commit.step == *step) else {
            return WholeOrAbsent.broken(format!("{step} was read, and was never committed"));
        };
        let plan = &self.transactions[commit.tag].plan;
        WholeOrAbsent.demands(meta.attrs == plan.attrs() && meta.ranks == plan.ranks, || {
            format!("{step} has the attributes {:?}, not {:?}", meta.attrs, plan.attrs())
        })?;
        WholeOrAbsent.demands(meta.variables.len() == plan.variables.len(), || {
            format!("{step} has {} variables, not {}", meta.variables.len(), plan.variables.len())
        })?;
        for ((found, bytes), planned) in meta.variables.iter().zip(arrays).zip(&plan.variables) {
            let same = found.name == planned.name
                && found.shape[..] == planned.shape
                && *bytes == planned.expected();
            WholeOrAbsent
                .demands(same, || format!("{:?} of {step} is not what was written", planned.name))?;
        }
        Ok(())
    }
}
