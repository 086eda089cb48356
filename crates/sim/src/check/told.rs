//! Promise 4: programs are told the truth, all of it, and in time.

use std::collections::BTreeSet;

use millpond_model::{Error, ErrorKind, Missing, Result, StepMeta};

use super::{
    Checked, History,
    Invariant::{NoHang, NoNeedlessFailure, NoSilentFailure, TrueOutcome},
    Transaction,
};
use crate::workload::Sub;

/// All the errors and warnings that one program has been given.
#[derive(Default)]
pub struct Inbox {
    pub texts: Vec<String>,
    /// It has been told that nothing more can be known.
    pub cut_off: bool,
}

impl Inbox {
    pub fn add(&mut self, error: &Error) {
        self.cut_off |= error.kind() == ErrorKind::Unavailable || error.kind() == ErrorKind::Timeout;
        self.texts.push(error.to_string());
    }

    fn names(&self, stream: &str, number: u64) -> bool {
        let name = format!("step {number} of {stream:?}");
        // A failure names at most eight more, and counts the rest.
        let counts = |text: &str| {
            text.split_once(" more failed too").is_some_and(|(_, rest)| rest.matches("step ").count() >= 8)
        };
        self.cut_off || self.texts.iter().any(|text| text.contains(&name) || counts(text))
    }
}

impl Transaction {
    /// Its step has committed as `meta`.
    pub(super) fn was_told_right(&self, meta: &StepMeta) -> Checked {
        if let Some((_, told)) =
            self.called_aborted.iter().find(|(rank, _)| !meta.missing.ranks.contains(rank))
        {
            return TrueOutcome.broken(format!("a step committed, yet a rank was told: {told}"));
        }
        let has_failed = |sub: &&Sub| {
            sub.attempt_in(meta).is_some_and(|attempt| {
                self.failed_tries.contains(&(sub.variable.name.clone(), attempt))
                    || (attempt == 0 && sub.spoiler.is_some())
            })
        };
        let failed = self.plan.subs.iter().find(has_failed);
        TrueOutcome.demands(failed.is_none(), || format!("a step has a try that failed of {failed:?}"))
    }
}

impl History {
    fn has_part(&self, tag: usize, rank: u32) -> bool {
        self.transactions[tag].commits.iter().any(|serial| self.commits[serial].has_rank(rank))
    }

    fn was_told_right(&self, tag: usize) -> Checked {
        self.commit_of(tag)
            .map_or(Ok(()), |commit| self.transactions[tag].was_told_right(&commit.manifest.meta))
    }

    /// A rank has waited for a transaction's outcome.
    pub fn heard(&mut self, tag: usize, rank: u32, outcome: &Result<()>) -> Checked {
        self.transactions[tag].called_committed |= outcome.is_ok();
        match outcome {
            Ok(()) => TrueOutcome.demands(self.has_part(tag, rank), || {
                format!(
                    "{:?} is called committed, and was never listed with rank {rank}",
                    self.transactions[tag].plan
                )
            }),
            Err(error)
                if matches!(error.kind(), ErrorKind::Aborted | ErrorKind::Exists | ErrorKind::Conflict) =>
            {
                self.transactions[tag].called_aborted.insert(rank, error.to_string());
                self.was_told_right(tag)
            }
            Err(_) => Ok(()),
        }
    }

    pub fn heard_sub_fail(&mut self, tag: usize, sub: &Sub, attempt: usize) -> Checked {
        self.transactions[tag].failed_tries.insert((sub.variable.name.clone(), attempt));
        self.was_told_right(tag)
    }

    /// A program's `close` has returned. It had committed the transactions `tags` as `rank`.
    pub fn closed(&self, rank: u32, tags: &[usize], inbox: &Inbox) -> Checked {
        for &tag in tags {
            let Transaction { plan, votes, siblings, .. } = &self.transactions[tag];
            let (stream, number) = (&plan.stream, votes[&rank]);
            // One error stands for all steps of a general transaction.
            let is_told = inbox.names(stream, number) || (!siblings.is_empty() && !inbox.texts.is_empty());
            NoSilentFailure.demands(self.has_part(tag, rank) || is_told, || {
                format!("step {number} of {stream:?} failed, and rank {rank} heard only {:?}", inbox.texts)
            })?;
        }
        Ok(())
    }

    /// No fault touched the transactions `tags`, so those that every rank wrote well have committed whole.
    pub fn undisturbed(&self, tags: &BTreeSet<usize>) -> Checked {
        let is_well_written = |&tag: &usize| {
            let Transaction { plan, votes, .. } = &self.transactions[tag];
            votes.len() == plan.ranks as usize && !plan.is_spoiled()
        };
        for &tag in tags {
            let Transaction { plan, siblings, called_aborted, .. } = &self.transactions[tag];
            let spoiled =
                plan.subs.iter().filter(|sub| sub.is_spoiled()).map(|sub| sub.variable.name.clone());
            let due = Missing { ranks: Vec::new(), subs: spoiled.collect() };
            let missing = self.commit_of(tag).map(|commit| &commit.manifest.meta.missing);
            NoNeedlessFailure.demands(
                missing == Some(&due) || !siblings.iter().chain([&tag]).all(is_well_written),
                || format!("{plan:?} did not commit, or lacks {missing:?}: {called_aborted:?}"),
            )?;
        }
        Ok(())
    }

    /// Every writer hears of a loss, whoever wrote what is lost.
    pub fn may_have_losses(&self) -> bool {
        self.has_struck_others || self.commits.values().any(|commit| commit.damaged)
    }

    /// A call has failed. `calm` says that no fault could be the cause, and `complete` that every rank that
    /// it could wait for had joined.
    pub fn failed(&self, error: &Error, calm: bool, complete: bool) -> Checked {
        let explained = match error.kind() {
            ErrorKind::Timeout => return NoHang.demands(!complete, || error.to_string()),
            // Programs make these mistakes. `undisturbed` finds the aborts that had no cause.
            ErrorKind::Aborted | ErrorKind::Exists | ErrorKind::Conflict => true,
            ErrorKind::Corrupt => self.may_have_losses(),
            _ => false,
        };
        NoNeedlessFailure.demands(explained || !calm, || error.to_string())
    }
}
