//! Promise 2 in the buffer: committed is kept.

use std::{collections::BTreeSet, time::Duration};

use millpond_model::{ClusterId, Error, ErrorKind, StepKey};
use millpond_protocol::node::Buffer;

use super::{
    Checked, Fate, History,
    Invariant::{
        CommittedIsKept, HeldIsReadable, LogReplays, NoSilentFailure, RemovedStaysRemoved, ResumeGivesHighest,
    },
    Removal,
};

impl History {
    /// A cluster starts from the directory, or from a catalog that may be out of date. All else is lost.
    ///
    /// `must_warn` tells whether the loss of a stream's step must be known, and `warns` whether any is.
    pub fn start_afresh(
        &mut self,
        cluster: ClusterId,
        listed: BTreeSet<StepKey>,
        must_warn: impl Fn(&str) -> bool,
        warns: bool,
    ) -> Checked {
        if let Some(step) = self.listed.difference(&listed).find(|step| must_warn(&step.stream) && !warns) {
            return NoSilentFailure.broken(format!("{step} was lost, and resume will not warn"));
        }
        let retired = self.cluster.is_some_and(|earlier| self.retired.contains(&earlier));
        for commit in self.commits.values_mut() {
            if listed.contains(&commit.step) {
                commit.fate = Fate::Listed;
            } else if commit.fate == Fate::Listed || (!retired && Some(commit.cluster) == self.cluster) {
                commit.fate = Fate::Lost;
            }
        }
        self.cluster = Some(cluster);
        self.set_listed(listed);
        Ok(())
    }

    /// The catalog has changed, and `warns` of a loss or not. Returns what became of each step that it did.
    pub fn lists(&mut self, listed: BTreeSet<StepKey>, warns: bool) -> Checked<Vec<Fate>> {
        let removals: Vec<Removal> = self.removals.values().cloned().collect();
        let covered = |step: &StepKey| removals.iter().any(|removal| removal.covers(step));
        let mut changes = Vec::new();
        // One entry may let `keep` displace a step, and then remove what displaces it.
        let consumed = self.listed.iter().filter(|step| self.consumable.contains(&step.serial));
        let with_consumed = listed.iter().chain(consumed).cloned().collect();
        for step in self.listed.symmetric_difference(&listed) {
            let commit = &self.commits[&step.serial];
            let is_rewrite = |other: &StepKey| {
                other.stream == step.stream && other.number <= step.number && other.serial > step.serial
            };
            let mut siblings = self.transactions[commit.tag].siblings.iter();
            let fate = if listed.contains(step) {
                RemovedStaysRemoved
                    .demands(commit.fate != Fate::Removed, || format!("{step} is listed again"))?;
                Fate::Listed
            } else if commit.is_partial() && listed.difference(&self.listed).any(is_rewrite) {
                Fate::Removed
            } else if self.is_displaced_by(step, &listed) || self.is_displaced_by(step, &with_consumed) {
                Fate::Displaced { at: self.now }
            } else if covered(step) {
                Fate::Removed
            } else if self.consumable.contains(&step.serial) && !commit.damaged {
                Fate::Consumed
            } else if commit.damaged && self.consumable.contains(&step.serial) {
                Fate::Lost
            } else if commit.damaged
                || siblings.any(|&tag| self.commit_of(tag).is_some_and(|own| own.damaged))
            {
                NoSilentFailure.demands(warns, || format!("{step} was lost, and resume will not warn"))?;
                Fate::Lost
            } else {
                return CommittedIsKept.broken(format!("{step} is gone, and {listed:?} are left"));
            };
            changes.push((step.serial, fate));
        }
        for (serial, fate) in &changes {
            let commit = self.commits.get_mut(serial).expect("it was found above");
            (commit.fate, commit.damaged) = (*fate, commit.damaged || *fate == Fate::Lost);
        }
        for commit in self.commits.values_mut().filter(|commit| commit.fate != Fate::Listed) {
            commit.doomed |= covered(&commit.step);
        }
        self.set_listed(listed);
        Ok(changes.into_iter().map(|(_, fate)| fate).collect())
    }

    fn set_listed(&mut self, listed: BTreeSet<StepKey>) {
        for step in self.listed.symmetric_difference(&listed) {
            let highest = [false, true].map(|whole| {
                let counts = |other: &&StepKey| {
                    other.stream == step.stream && !(whole && self.commits[&other.serial].is_partial())
                };
                listed.iter().rfind(counts).map(|step| step.serial)
            });
            self.highest
                .entry(step.stream.clone())
                .or_insert(vec![(Duration::ZERO, [None; 2])])
                .push((self.now, highest));
        }
        self.listed = listed;
    }

    /// Each listed step has a copy somewhere.
    pub fn all_exist(&self, exists: impl Fn(&StepKey) -> bool) -> Checked {
        match self.listed.iter().find(|step| !self.commits[&step.serial].damaged && !exists(step)) {
            Some(step) => {
                CommittedIsKept.broken(format!("{step} is in neither the buffer nor the directory"))
            }
            None => Ok(()),
        }
    }

    /// `latest`, or `resume` for a `whole` step, first called at `since`, gave `step`.
    pub fn resumed(&self, stream: &str, step: Option<&StepKey>, whole: bool, since: Duration) -> Checked {
        let all = self.highest.get(stream).map_or(&[(Duration::ZERO, [None; 2])][..], Vec::as_slice);
        let recent = &all[all.partition_point(|&(at, _)| at < since).saturating_sub(1)..];
        ResumeGivesHighest.demands(
            recent.iter().any(|&(_, highest)| highest[usize::from(whole)] == step.map(|step| step.serial)),
            || format!("resume of {stream:?} gave {step:?}, and the highest were {recent:?}"),
        )
    }

    /// A read failed. `held` says that a server has held the step for the reader all along.
    pub fn unreadable(&self, step: &StepKey, error: &Error, held: bool) -> Checked {
        let commit = &self.commits[&step.serial];
        // A step that is written again gives up its place in the directory.
        let is_forfeit = self.is_rewritten(step)
            || commit.damaged
            || commit.is_removed_by_hand()
            || commit.fate == Fate::Lost;
        let excused = is_forfeit
            // No server answers, or none can start in a full directory.
            || matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Full)
            || (!held && (commit.fate != Fate::Listed || !self.listed.contains(step)));
        HeldIsReadable
            .demands(excused, || format!("{step}, which is {:?}, cannot be read: {error}", commit.fate))
    }
}

/// The frames give back the state that `snapshot` shows.
pub fn replays(frames: &[Vec<u8>], snapshot: &[u8]) -> Checked {
    match Buffer::replay(frames) {
        Ok(buffer) if buffer.snapshot() == snapshot => Ok(()),
        Ok(_) => LogReplays.broken("the log's frames give another state than the server has"),
        Err(error) => LogReplays.broken(error.to_string()),
    }
}
