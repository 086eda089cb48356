//! Tables in the directory: each file is the one that the journal names, and has all of a transaction or none.

use std::{collections::BTreeMap, time::Duration};

use millpond_archive::{Directory, model::ModelFs};
use millpond_protocol::{journal::TableEntry, table::chart::TableId};

use super::{
    Checked,
    Invariant::{Atomic, CommittedIsKept, Unique, WholeOrAbsent},
    records::{Bond, Rows},
    watcher::{Watcher, blame},
};
use crate::{
    Probe, World,
    shelves::TableFile,
    workload::{BADGES, Value, key_of},
};

pub(crate) struct File {
    pub entry: TableEntry,
    life: TableId,
    pub rows: Rows,
}

impl File {
    pub(super) fn read(
        fs: &ModelFs,
        directory: &Directory<ModelFs>,
        name: &str,
        entry: &TableEntry,
    ) -> Checked<Self> {
        let TableFile { life, cut, records } = blame(WholeOrAbsent, TableFile::read(fs, directory, name))?;
        WholeOrAbsent.demands(cut == entry.cut && records.is_sorted_by(|a, b| a.0 < b.0), || {
            format!(
                "the file of {name:?} is out of order, or its cut {cut} is not the journal's {}",
                entry.cut
            )
        })?;
        let rows = records.iter().map(|(key, cell)| (key_of(key), Value::in_cell(cell))).collect();
        unique(&rows).map(|()| Self { entry: entry.clone(), life, rows })
    }
}

/// `rows` are a whole table at one time.
pub(crate) fn unique(rows: &Rows) -> Checked {
    let mut holders = BTreeMap::new();
    for (key, badge) in rows.iter().filter_map(|(key, value)| Some((key, value.key_in(BADGES)?))) {
        if let Some(other) = holders.insert(badge, key) {
            return Unique.broken(format!("the records {other} and {key} both have the unique key {badge}"));
        }
    }
    Ok(())
}

impl World {
    /// The journal has a new record, with new files of these tables.
    pub(super) fn watch_files(&self, watcher: &Watcher, changed: &[String]) -> Checked {
        for File { life, rows, .. } in changed.iter().map(|name| &watcher.tables[name]) {
            self.probe(Probe::TableCut);
            self.watch_file((self.store, *life), "a file", rows, Duration::ZERO, self.now());
        }
        for bond in &mut self.records.borrow_mut().bonds {
            let parts = self.parts_in(watcher, bond);
            Atomic.demands(parts.iter().all(|&own| own == parts[0]), || {
                format!("of the records and the step of {bond:?}, {} has {parts:?}", self.root().display())
            })?;
            bond.drained |= parts.contains(&true);
            self.probe_if(bond.step_drained && parts.len() > 1, Probe::StepDrainedWithTable);
        }
        Ok(())
    }

    /// Whether this store's directory has each of its parts. A step that has been removed does not count.
    fn parts_in(&self, watcher: &Watcher, bond: &mut Bond) -> Vec<bool> {
        let has = |name: &str, key| watcher.tables.get(name).is_some_and(|file| file.rows.contains_key(key));
        let markers = bond.markers.iter().filter(|marker| marker.0 == self.store);
        let mut parts: Vec<_> = markers.map(|(_, name, key)| has(name, key)).collect();
        if let Some((_, tag)) = bond.step.filter(|step| step.0 == self.store) {
            let history = self.history();
            let commit = history.commit_of(tag);
            let is_there = watcher.stored.iter().any(|step| history.commits[&step.serial].tag == tag);
            let is_removed = commit.is_some_and(|own| own.is_removed_by_hand());
            bond.step_drained |= is_there;
            parts.extend((is_there || !(is_removed || bond.step_drained)).then_some(is_there));
        }
        parts
    }

    /// All stores have stopped, with nothing in doubt.
    pub(crate) fn check_joint_bonds(&self) -> Checked {
        for bond in self.records.borrow_mut().bonds.iter_mut().filter(|bond| bond.is_joint) {
            let parts: Vec<_> =
                self.all().iter().flat_map(|own| own.parts_in(&own.watcher.borrow(), bond)).collect();
            Atomic.demands(parts.iter().all(|&own| own == parts[0]), || {
                format!("of {bond:?}, the stores have {parts:?}")
            })?;
            CommittedIsKept.demands(parts[0] || !bond.called_committed, || format!("{bond:?} is lost"))?;
            self.probe_if(parts[0], Probe::TablesJoined);
        }
        Ok(())
    }
}
