//! Files: wherever one is seen it is a version that a program finished, and it is the last unless faults struck as
//! many nodes as it had copies.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use millpond_archive::{Fs, model::ModelFs};
use millpond_model::BufferId;

use super::{
    Checked,
    Invariant::{CommittedIsKept, DisplacerFirst, WholeOrAbsent},
};
use crate::World;

/// One scribe's files, by name.
pub(crate) type Tree = BTreeMap<String, Vec<u8>>;

/// A scribe makes a file with this in its name, and then removes the one before.
pub(crate) const CHECKPOINT: &str = "-checkpoint";

#[derive(Default)]
pub(crate) struct Versions {
    /// `None` while no program uses files.
    pub whole: Option<BTreeSet<Vec<u8>>>,
    /// The fewest that any patch can have had, and the nodes that faults have struck.
    pub copies_min: Option<usize>,
    pub struck: BTreeSet<BufferId>,
    /// The scribes of which the directory has had a checkpoint.
    checkpointed: BTreeSet<String>,
}

fn sizes(tree: &Tree) -> Vec<(&String, usize)> {
    tree.iter().map(|(name, bytes)| (name, bytes.len())).collect()
}

/// The files in a store's directory whose names begin so.
pub(crate) fn tree_in(disk: &ModelFs, root: &Path, prefix: &str) -> Tree {
    let names = disk.list(root).unwrap_or_default().into_iter().filter_map(|name| name.into_string().ok());
    let read = |name: String| Some((name.clone(), read_file(disk, &root.join(name))?));
    names.filter(|name| name.starts_with(prefix)).filter_map(read).collect()
}

pub(crate) fn read_file(disk: &ModelFs, path: &Path) -> Option<Vec<u8>> {
    let (file, stat) = disk.open(path).ok()?;
    let mut bytes = vec![0; stat.bytes as usize];
    disk.read_at(&file, 0, &mut bytes).ok().map(|()| bytes)
}

impl World {
    pub(crate) fn may_have_lost_files(&self) -> bool {
        let versions = self.versions.borrow();
        versions.struck.len() >= versions.copies_min.unwrap_or(1) || self.history().regressed
    }

    pub(crate) fn check_whole(&self, place: &str, tree: &Tree) -> Checked {
        let versions = self.versions.borrow();
        let torn =
            tree.iter().find(|(_, bytes)| versions.whole.as_ref().is_some_and(|all| !all.contains(*bytes)));
        torn.map_or(Ok(()), |(name, bytes)| {
            WholeOrAbsent
                .broken(format!("{place} has {name:?} with {} bytes that no program finished", bytes.len()))
        })
    }

    /// `possible` has more than one tree if a call's outcome is not known.
    pub(crate) fn check_tree(&self, place: &str, tree: &Tree, possible: &[Tree]) -> Checked {
        self.check_whole(place, tree)?;
        CommittedIsKept.demands(possible.contains(tree) || self.may_have_lost_files(), || {
            format!(
                "{place} has {:?}, and not {:?}",
                sizes(tree),
                possible.iter().map(sizes).collect::<Vec<_>>()
            )
        })
    }

    /// The journal has a new record, so the one before has been carried out.
    pub(crate) fn watch_versions(&self) -> Checked {
        if self.versions.borrow().whole.is_none() {
            return Ok(());
        }
        let tree = tree_in(&self.disk.borrow(), self.root(), "f");
        self.check_whole("the directory", &tree)?;
        let now: BTreeSet<_> =
            tree.keys().filter_map(|name| Some(name.split_once(CHECKPOINT)?.0.to_owned())).collect();
        let before = std::mem::replace(&mut self.versions.borrow_mut().checkpointed, now.clone());
        DisplacerFirst.demands(before.is_subset(&now) || self.may_have_lost_files(), || {
            format!(
                "the directory has lost the last checkpoint of one of {before:?}, and has {:?}",
                sizes(&tree)
            )
        })
    }
}
