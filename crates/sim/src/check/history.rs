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
    /// Commits that may be decided again.
    pub(super) taken_back: BTreeSet<Serial>,
    pub now: Duration,
    /// When the server decided what it is now logging.
    pub(super) decided_at: Duration,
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
    /// The steps that transactions have asked to remove.
    pub consumable: BTreeSet<Serial>,
    /// A whole stream may have been removed, and its claimants' names with it.
    pub reset: bool,
    /// So many nodes were lost that the catalog may have gone back in time.
    pub regressed: bool,
    /// Faults have struck so many copies of a table or file that it may be lost.
    pub has_struck_others: bool,
    /// Each stream's highest step and its highest whole one, from each time on.
    pub(super) highest: BTreeMap<String, Vec<(Duration, Highest)>>,
    /// The groups' runs that have committed to each stream, in order, and since when.
    pub(super) owners: BTreeMap<String, Vec<(u64, Duration)>>,
}

pub struct Transaction {
    pub plan: Rc<Plan>,
    /// The ranks that called `commit`, with the number that each gave.
    pub votes: BTreeMap<u32, u64>,
    /// A run whose ranks never met in one group may commit partial steps from each of its groups.
    pub commits: Vec<Serial>,
    pub called_committed: bool,
    /// What ranks were told, if it was that their parts certainly did not commit.
    pub called_aborted: BTreeMap<u32, String>,
    /// The tries of its sub-transactions that a rank was told had failed.
    pub failed_tries: BTreeSet<(String, usize)>,
    /// If it is a step of a general transaction, the tags of all that that has in this store.
    pub siblings: Vec<usize>,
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
    Displaced {
        at: Duration,
    },
    Removed,
    /// A transaction has removed it.
    Consumed,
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
    pub(super) fn is_removed_by_hand(&self) -> bool {
        self.doomed || self.fate == Fate::Removed
    }

    pub fn strike(&mut self, buffer: BufferId) {
        self.struck.insert(buffer);
        self.damaged |= self.struck.len() >= self.copies;
    }

    /// Whether a user or a fault may have done away with it.
    pub fn is_forfeit(&self) -> bool {
        self.damaged || self.is_removed_by_hand() || matches!(self.fate, Fate::Consumed | Fate::Lost)
    }

    pub fn has_rank(&self, rank: u32) -> bool {
        !self.manifest.meta.missing.ranks.contains(&rank)
    }

    pub fn is_partial(&self) -> bool {
        !self.manifest.meta.missing.ranks.is_empty()
    }
}

impl History {
    /// Notes a transaction. `plan` is given its tag.
    pub fn plan(&mut self, plan: impl FnOnce(usize) -> Plan) -> Rc<Plan> {
        let plan = Rc::new(plan(self.transactions.len()));
        let transaction = Transaction {
            plan: plan.clone(),
            votes: BTreeMap::new(),
            commits: Vec::new(),
            called_committed: false,
            called_aborted: BTreeMap::new(),
            failed_tries: BTreeSet::new(),
            siblings: Vec::new(),
        };
        self.transactions.push(transaction);
        plan
    }

    pub fn was_listed(&self, step: &StepKey) -> bool {
        self.commits
            .get(&step.serial)
            .is_some_and(|own| self.transactions[own.tag].commits.contains(&step.serial))
    }

    pub fn unite(&mut self, tags: &[usize]) {
        tags.iter().for_each(|&tag| self.transactions[tag].siblings = tags.to_vec());
    }

    pub fn commit_of(&self, tag: usize) -> Option<&Commit> {
        self.commits.get(self.transactions[tag].commits.first()?)
    }

    pub fn is_removed(&self, step: &StepKey) -> bool {
        self.commits[&step.serial].is_removed_by_hand()
    }

    /// Whether `steps` has enough above `step` for its stream's `keep` to displace it.
    pub(super) fn is_displaced_by(&self, step: &StepKey, steps: &BTreeSet<StepKey>) -> bool {
        let is_partial = |step: &StepKey| self.commits[&step.serial].is_partial();
        let displacers = above(step, steps).filter(|other| is_partial(step) || !is_partial(other));
        Some(&(displacers.count() as u64))
            .zip(self.keeps.get(&step.stream))
            .is_some_and(|(count, keep)| count >= keep)
    }
}

pub(super) fn above<'a>(step: &StepKey, steps: &'a BTreeSet<StepKey>) -> impl Iterator<Item = &'a StepKey> {
    steps.iter().filter(|other| other.stream == step.stream && other.number > step.number)
}

type Highest = [Option<Serial>; 2];
