//! What programs did and what became of it: the facts that the checkers share.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use millpond_model::{BufferId, ClientId, ClusterId, Serial, StepKey};
use millpond_protocol::{manifest::Manifest, node::Lot};

use crate::workload::Plan;

#[derive(Default)]
pub struct History {
    pub now: Duration,
    /// The `keep` of each stream that has one.
    pub keeps: BTreeMap<String, u64>,
    /// By tag.
    pub transactions: Vec<Transaction>,
    pub commits: BTreeMap<Serial, Commit>,
    /// The cluster that continues the directory's history, and the steps that it lists.
    pub cluster: Option<ClusterId>,
    pub listed: BTreeSet<StepKey>,
    /// Clusters that handed all their steps to the directory.
    pub retired: BTreeSet<ClusterId>,
    /// By the request that asked for each, until that is answered.
    pub removals: BTreeMap<(ClientId, u64), Removal>,
    /// Each stream's highest step, from each time on.
    pub(super) highest: BTreeMap<String, Vec<(Duration, Option<Serial>)>>,
    /// The groups' runs that have committed to each stream, in order.
    pub(super) owners: BTreeMap<String, Vec<u64>>,
}

pub struct Transaction {
    pub plan: Rc<Plan>,
    /// The ranks that called `commit`, with the number that each gave.
    pub votes: BTreeMap<u32, u64>,
    pub commit: Option<Serial>,
    pub called_committed: bool,
    /// What some rank was told, if it was that the step certainly did not commit.
    pub called_aborted: Option<String>,
}

pub struct Commit {
    pub step: StepKey,
    pub tag: usize,
    pub cluster: ClusterId,
    pub lot: Lot,
    pub manifest: Arc<Manifest>,
    pub fate: Fate,
    /// On how many nodes it must have been at all times, and those that a fault has struck since.
    pub copies: usize,
    pub struck: BTreeSet<BufferId>,
    /// Faults have struck so many of its copies that it may be lost.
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
    pub fn strike(&mut self, buffer: BufferId) {
        self.struck.insert(buffer);
        self.damaged |= self.struck.len() >= self.copies;
    }

    /// Whether a user or a fault may have done away with it.
    pub fn is_forfeit(&self) -> bool {
        self.damaged || self.doomed || matches!(self.fate, Fate::Removed | Fate::Lost)
    }
}

impl History {
    /// Notes a transaction. `plan` is given its tag.
    pub fn plan(&mut self, plan: impl FnOnce(usize) -> Plan) -> Rc<Plan> {
        let plan = Rc::new(plan(self.transactions.len()));
        let transaction = Transaction {
            plan: plan.clone(),
            votes: BTreeMap::new(),
            commit: None,
            called_committed: false,
            called_aborted: None,
        };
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
