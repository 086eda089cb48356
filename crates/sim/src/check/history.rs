//! What programs did and what became of it: the facts that the checkers share.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    rc::Rc,
    time::Duration,
};

use millpond_model::{BufferId, Serial, StepKey};

use crate::workload::Plan;

#[derive(Default)]
pub struct History {
    pub now: Duration,
    /// The `keep` of each stream that has one.
    pub keeps: BTreeMap<String, u64>,
    /// By tag.
    pub transactions: Vec<Transaction>,
    pub commits: BTreeMap<Serial, Commit>,
    /// The buffer that continues the directory's history, and the steps that it lists.
    pub buffer: Option<BufferId>,
    pub listed: BTreeSet<StepKey>,
    /// Buffers that handed all their steps to the directory.
    pub retired: BTreeSet<BufferId>,
    /// Each stream's highest step, from each time on.
    pub(super) highest: BTreeMap<String, Vec<(Duration, Option<Serial>)>>,
    /// The groups' runs that have committed to each stream, in order.
    pub(super) owners: BTreeMap<String, Vec<u64>>,
    /// A loss that the next `resume` must warn of.
    pub(super) unannounced: Option<StepKey>,
}

pub struct Transaction {
    pub plan: Rc<Plan>,
    /// The ranks that called `commit`, with the number that each gave.
    pub votes: BTreeMap<u32, u64>,
    pub commit: Option<Serial>,
    /// What some rank was told, if it was that the step certainly did not commit.
    pub called_aborted: Option<String>,
}

pub struct Commit {
    pub step: StepKey,
    pub tag: usize,
    pub buffer: BufferId,
    pub fate: Fate,
    /// A fault changed its bytes.
    pub damaged: bool,
    /// A removal that covers it was asked for while it was not listed, and so may have taken place unseen.
    pub doomed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Listed,
    Displaced { at: Duration },
    Removed,
    Lost,
}

/// A rewind or removal that a server has been asked for, and has not answered.
#[derive(Clone, Debug)]
pub struct Removal {
    pub stream: String,
    pub numbers: RangeInclusive<u64>,
}

impl Removal {
    pub fn covers(&self, step: &StepKey) -> bool {
        self.stream == step.stream && self.numbers.contains(&step.number)
    }
}

impl Commit {
    /// Whether a user or a fault may have done away with it.
    pub fn is_forfeit(&self) -> bool {
        self.damaged || self.doomed || matches!(self.fate, Fate::Removed | Fate::Lost)
    }
}

impl History {
    /// Notes a transaction. `plan` is given its tag.
    pub fn plan(&mut self, plan: impl FnOnce(usize) -> Plan) -> Rc<Plan> {
        let plan = Rc::new(plan(self.transactions.len()));
        let transaction =
            Transaction { plan: plan.clone(), votes: BTreeMap::new(), commit: None, called_aborted: None };
        self.transactions.push(transaction);
        plan
    }

    pub fn commit_of(&self, tag: usize) -> Option<&Commit> {
        self.commits.get(&self.transactions[tag].commit?)
    }

    /// Whether `steps` has enough above `step` for its stream's `keep` to displace it.
    pub(super) fn is_displaced_by(&self, step: &StepKey, steps: &BTreeSet<StepKey>) -> bool {
        self.keeps.get(&step.stream).is_some_and(|&keep| above(step, steps).count() as u64 >= keep)
    }
}

pub(super) fn above<'a>(step: &StepKey, steps: &'a BTreeSet<StepKey>) -> impl Iterator<Item = &'a StepKey> {
    steps.iter().filter(|other| other.stream == step.stream && other.number > step.number)
}
