//! The outcomes of one group's transactions in one stream, or under one label.

use std::collections::{BTreeMap, BTreeSet};

use millpond_model::{GroupId, Result, StepKey};
use serde::{Deserialize, Serialize};

use crate::{
    message::Turn,
    vote::{Failure, Seq},
};

/// How many runs of commits, reasons and turns are remembered for members that ask late.
const HISTORY_MAX: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneKey {
    pub group: GroupId,
    pub stream: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TxKey {
    pub lane: LaneKey,
    pub seq: Seq,
    /// Which of its steps is meant, as [`crate::vote::part_of`] gives it. 0 stands for the whole too.
    pub part: u64,
}

impl TxKey {
    pub fn new(lane: LaneKey, seq: Seq) -> Self {
        Self { lane, seq, part: 0 }
    }

    pub fn with_part(&self, part: u64) -> Self {
        Self { part, ..self.clone() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaneState {
    /// Everything before it is decided, or in doubt.
    pub next: Seq,
    /// Prepared, and waiting for another store.
    pub in_doubt: BTreeSet<Seq>,
    /// Its last step was written to commit without dead ranks, so their death does not end the stream.
    pub tolerant: bool,
    /// A later group took the stream. Nothing more commits.
    pub fenced: bool,
    pub opened_round: Option<u64>,
    /// What `resume` gave in each round. It stays readable for slower members until the lane's next commit.
    pub resumed: BTreeMap<u64, StepKey>,
    pub turns: BTreeMap<u64, Turned>,
    /// Runs of commits, from the first to just after the last. All else that is decided has aborted.
    commits: BTreeMap<Seq, Seq>,
    /// Commits before this are no longer listed.
    forgotten: Seq,
    reasons: BTreeMap<Seq, Failure>,
    /// The ranks that commits went on without. Those before `absences_forgotten` are no longer listed.
    absences: BTreeMap<Seq, Vec<u32>>,
    absences_forgotten: Seq,
}

/// The first member's call fixes the answer for all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turned {
    pub turn: Turn,
    pub step: Result<Option<StepKey>>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome<'a> {
    Undecided,
    Committed,
    Aborted(Option<&'a Failure>),
    Fenced,
    Forgotten,
}

impl LaneState {
    pub fn outcome(&self, seq: Seq) -> Outcome<'_> {
        if self.in_doubt.contains(&seq) {
            Outcome::Undecided
        } else if seq >= self.next {
            if self.fenced { Outcome::Fenced } else { Outcome::Undecided }
        } else if self.commits.range(..=seq).next_back().is_some_and(|(_, &end)| seq < end) {
            Outcome::Committed
        } else if seq < self.forgotten {
            Outcome::Forgotten
        } else {
            Outcome::Aborted(self.reasons.get(&seq))
        }
    }

    /// Whether a commit has this rank's part. `None` if that is no longer known.
    pub fn has_part_of(&self, seq: Seq, rank: u32) -> Option<bool> {
        let is_absent = self.absences.get(&seq).is_some_and(|ranks| ranks.binary_search(&rank).is_ok());
        (seq >= self.absences_forgotten).then_some(!is_absent)
    }

    /// Nothing in this store can abort it any more.
    pub(super) fn prepare(&mut self, seq: Seq, absent: Vec<u32>) {
        self.next = seq.next();
        self.in_doubt.insert(seq);
        if !absent.is_empty()
            && let Some((oldest, _)) = insert_bounded(&mut self.absences, seq, absent)
        {
            self.absences_forgotten = oldest.next();
        }
    }

    /// Ends the doubt about a prepared transaction.
    pub(super) fn conclude(&mut self, seq: Seq, outcome: Result<(), Failure>) {
        self.in_doubt.remove(&seq);
        if let Err(failure) = outcome {
            insert_bounded(&mut self.reasons, seq, failure);
            return;
        }
        self.resumed.clear();
        match self.commits.values_mut().next_back().filter(|end| **end == seq) {
            Some(end) => *end = seq.next(),
            None => {
                if let Some((_, end)) = insert_bounded(&mut self.commits, seq, seq.next()) {
                    self.forgotten = end;
                }
            }
        }
    }

    pub(super) fn abort(&mut self, seq: Seq, failure: Failure) {
        if !self.fenced && seq >= self.next {
            self.next = seq.next();
            insert_bounded(&mut self.reasons, seq, failure);
        }
    }

    pub(super) fn fence(&mut self) {
        self.fenced = true;
        self.resumed.clear();
    }

    pub(super) fn may_turn(&self, round: u64) -> bool {
        !self.fenced && round > self.next.round
    }

    /// What the earlier round left undecided is thereby aborted.
    pub(super) fn turn(&mut self, round: u64, turned: Turned) {
        self.next = Seq { round, count: 0 };
        if let Ok(Some(step)) = &turned.step {
            insert_bounded(&mut self.resumed, round, step.clone());
        } else if let Turn::Rewind(keep_up_to) = turned.turn {
            self.resumed.retain(|_, step| Some(step.number) <= keep_up_to);
        }
        insert_bounded(&mut self.turns, round, turned);
    }
}

/// Returns the oldest entry if it had to make room.
fn insert_bounded<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: V) -> Option<(K, V)> {
    map.insert(key, value);
    if map.len() > HISTORY_MAX { map.pop_first() } else { None }
}

#[cfg(test)]
mod tests {
    use millpond_model::error;

    use super::*;

    #[test]
    fn a_forgotten_commit_is_never_called_an_abort() {
        let mut lane = LaneState::default();
        let seq = |count| Seq { round: 0, count };
        for count in 0..1000 {
            lane.prepare(seq(2 * count), Vec::new());
            lane.conclude(seq(2 * count), Ok(()));
            lane.abort(seq(2 * count + 1), error!(Aborted, "no").into());
        }
        assert_eq!(lane.outcome(seq(0)), Outcome::Forgotten);
        assert!((0..1000).all(|count| !matches!(lane.outcome(seq(2 * count)), Outcome::Aborted(_))));
        assert_eq!(lane.outcome(seq(1998)), Outcome::Committed);
        assert!(matches!(lane.outcome(seq(1999)), Outcome::Aborted(Some(_))));
        assert_eq!(lane.outcome(seq(2000)), Outcome::Undecided);
    }
}
