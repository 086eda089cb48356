//! Promise 1: whole or absent, and never a mix of runs.

use std::{collections::BTreeSet, sync::Arc};

use millpond_model::{ClusterId, Missing, Serial, StepKey, StepMeta};
use millpond_protocol::{manifest::Manifest, node::Lot};

use super::{
    Checked, Commit, Fate, History,
    Invariant::{Atomic, Fenced, WholeOrAbsent},
    Transaction,
};
use crate::workload::Plan;

impl History {
    /// A catalog lists or has prepared a step that nobody has seen before. It should be on `copies` nodes.
    pub fn formed(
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
        let (Transaction { plan, votes, .. }, Missing { ranks: absent, subs }) =
            (&self.transactions[tag], &meta.missing);
        let agreed =
            (0..plan.ranks).all(|rank| absent.contains(&rank) || votes.get(&rank) == Some(&step.number));
        WholeOrAbsent.demands(agreed && !plan.is_spoiled() && plan.stream == step.stream, || {
            format!("{step} committed with the votes {votes:?} for {plan:?}")
        })?;
        let may_lack = |name: &String| plan.subs.iter().any(|sub| sub.variable.name == *name && sub.optional);
        WholeOrAbsent
            .demands(if absent.is_empty() { subs.iter().all(may_lack) } else { plan.partial }, || {
                format!("{step} committed without {:?}, for {plan:?}", meta.missing)
            })?;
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

    /// With more copies than a majority, a recovery may lack a commit that no program has heard of, and decide it again.
    pub fn take_back_unreported(&mut self, recovered: &BTreeSet<StepKey>) {
        let lacking = self.listed.difference(recovered).map(|step| step.serial);
        self.taken_back
            .extend(lacking.filter(|serial| !self.transactions[self.commits[serial].tag].called_committed));
    }

    /// A catalog lists these steps for the first time.
    pub fn committed(&mut self, steps: &[&StepKey]) -> Checked {
        for step in steps {
            let commit @ &Commit { tag, ref manifest, .. } = &self.commits[&step.serial];
            let transaction = &mut self.transactions[tag];
            let shares_a_rank = |earlier: &&Serial| {
                (0..transaction.plan.ranks)
                    .any(|rank| commit.has_rank(rank) && self.commits[earlier].has_rank(rank))
            };
            if let Some(earlier) =
                transaction.commits.iter().filter(|own| !self.taken_back.contains(own)).find(shares_a_rank)
            {
                return WholeOrAbsent
                    .broken(format!("{step} committed as {earlier} and again as {}", step.serial));
            }
            transaction.commits.push(step.serial);
            transaction.was_told_right(&manifest.meta)?;
            let owners = self.owners.entry(step.stream.clone()).or_default();
            let earlier = &owners[..owners.partition_point(|own| own.1 <= self.decided_at)];
            if let Some(run) =
                transaction.plan.run.filter(|&run| earlier.last().is_none_or(|own| own.0 != run))
            {
                Fenced.demands(earlier.iter().all(|own| own.0 != run), || {
                    format!("run {run} committed {step} after runs {earlier:?}")
                })?;
                owners.insert(earlier.len(), (run, self.decided_at));
            }
        }
        steps.iter().try_for_each(|step| {
            let mut siblings = self.transactions[self.commits[&step.serial].tag].siblings.iter();
            Atomic.demands(siblings.all(|&tag| !self.transactions[tag].commits.is_empty()), || {
                format!("{step} committed without the other steps of its transaction")
            })
        })
    }

    /// Somebody has read all of a step, from anywhere.
    pub fn saw(&self, step: &StepKey, meta: &StepMeta, arrays: &[Vec<u8>]) -> Checked {
        let Some(commit) = self.commits.get(&step.serial).filter(|commit| commit.step == *step) else {
            return WholeOrAbsent.broken(format!("{step} was read, and was never committed"));
        };
        let plan = &self.transactions[commit.tag].plan;
        let (attrs, variables) = plan.expected(meta);
        WholeOrAbsent.demands(meta.attrs == attrs && meta.ranks == plan.ranks, || {
            format!("{step} has the attributes {:?}, not {attrs:?}", meta.attrs)
        })?;
        WholeOrAbsent.demands(
            meta.missing == commit.manifest.meta.missing && meta.variables.len() == variables.len(),
            || {
                format!(
                    "{step} has {} variables, not {}, and lacks {:?}",
                    meta.variables.len(),
                    variables.len(),
                    meta.missing
                )
            },
        )?;
        for ((found, bytes), (planned, expected)) in meta.variables.iter().zip(arrays).zip(variables) {
            let same = found.name == planned.name && found.shape[..] == planned.shape && *bytes == expected;
            WholeOrAbsent
                .demands(same, || format!("{:?} of {step} is not what was written", planned.name))?;
        }
        Ok(())
    }
}
