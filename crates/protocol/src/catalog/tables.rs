//! The tables that the servers have: their charts, and the commits that some range has yet to carry out.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use millpond_model::{Error, cells::Bytes, error, table::Schema};
use serde::{Deserialize, Serialize};

use super::{Catalog, Effect, Phase, Unit};
use crate::{
    deal::{Deed, Lodged},
    journal::Contents,
    table::{
        chart::{Chart, Range, Seed},
        orders::Commit,
    },
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tables {
    pub all: BTreeMap<String, Table>,
    /// The directory may still have them.
    pub removed: BTreeSet<String>,
    /// What to tell those who open these next.
    warnings: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub chart: Arc<Chart>,
    pub commits: VecDeque<Commit>,
    pub commits_made: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TableChange {
    /// `stored` if the directory has it, with the joint transactions that its file has.
    Load {
        schema: Schema,
        stored: Option<BTreeSet<u64>>,
        ranges: Vec<(Bytes, Range)>,
    },
    Seeded,
    Schema(Schema),
    /// Replaces or adds the ranges with these starts, each in a new term.
    Ranges(Vec<(Bytes, Range)>),
    /// Every range has carried out so many commits.
    Settled(u64),
    /// The directory has all of it.
    Unload,
    /// It is again as the directory has it, for this reason.
    Lose(String),
    Remove,
    /// The directory shows its removal.
    Removed,
}

impl Table {
    pub fn settled(&self) -> u64 {
        self.commits_made - self.commits.len() as u64
    }

    fn edit_chart(&mut self) -> &mut Chart {
        let chart = Arc::make_mut(&mut self.chart);
        chart.version += 1;
        chart
    }

    fn set_ranges(&mut self, ranges: Vec<(Bytes, Range)>) {
        for (start, range) in ranges {
            let chart = self.edit_chart();
            chart.ranges.insert(start, Range { term: chart.version, ..range });
        }
    }

    /// Has the intents take effect that these deeds of one transaction name.
    fn commit(&mut self, deeds: &BTreeSet<Deed>) {
        let own = lodged_in(deeds, &self.chart.name).filter(|lodged| lodged.writes);
        let owners: BTreeSet<_> = own.map(|lodged| &lodged.owner).collect();
        if let Some(first) = owners.first() {
            self.commits_made += 1;
            let ranks = owners.iter().map(|owner| owner.rank).collect();
            self.commits.push_back(Commit { number: self.commits_made, tx: first.tx.clone(), ranks });
        }
    }
}

fn lodged_in<'a>(deeds: &'a BTreeSet<Deed>, table: &'a str) -> impl Iterator<Item = &'a Lodged> {
    deeds.iter().filter_map(Deed::lodged).filter(move |lodged| lodged.table == table)
}

impl Unit {
    pub fn is_shown_in(&self, contents: &Contents) -> bool {
        let has_it = |name| contents.tables.get(name).is_some_and(|entry| entry.serial >= self.serial);
        self.tables.iter().any(has_it) || (!self.files.is_empty() && contents.filing.serial >= self.serial)
    }
}

impl Catalog {
    pub(super) fn change_table(&mut self, name: String, change: TableChange, effects: &mut Vec<Effect>) {
        effects.push(Effect::Tables);
        match (change, self.tables.all.get_mut(&name)) {
            (TableChange::Load { schema, stored, ranges }, None) => {
                self.load_table(name, schema, stored, ranges)
            }
            (TableChange::Seeded, Some(table)) => table.edit_chart().seed = None,
            (TableChange::Schema(schema), Some(table)) => table.edit_chart().schema = schema,
            (TableChange::Ranges(ranges), Some(table)) => table.set_ranges(ranges),
            (TableChange::Settled(count), Some(table)) => {
                table.commits.retain(|commit| commit.number > count)
            }
            (TableChange::Unload, Some(_)) => drop(self.tables.all.remove(&name)),
            (TableChange::Lose(cause), Some(_)) => self.lose_table(&name, &cause, effects),
            (TableChange::Remove, _) => {
                self.tables.all.remove(&name);
                self.tables.warnings.remove(&name);
                self.tables.removed.insert(name);
            }
            (TableChange::Removed, _) => drop(self.tables.removed.remove(&name)),
            _ => {}
        }
    }

    fn load_table(
        &mut self,
        name: String,
        schema: Schema,
        stored: Option<BTreeSet<u64>>,
        ranges: Vec<(Bytes, Range)>,
    ) {
        let is_lacking = |id: &u64| stored.as_ref().is_none_or(|joints| !joints.contains(id));
        let committed =
            self.units.values().filter_map(|unit| self.joints.get(&unit.joint.filter(is_lacking)?));
        let in_doubt = self.joints.iter().filter(|(id, own)| own.phase == Phase::InDoubt && is_lacking(id));
        let joints = committed.clone().chain(in_doubt.map(|(_, shared)| shared));
        let lodged = joints.flat_map(|shared| lodged_in(&shared.joint.deeds, &name));
        let intents = lodged.map(|lodged| (lodged.owner.clone(), lodged.intentions.clone())).collect();

        self.serial.count += 1;
        let chart = Chart {
            id: self.serial.into(),
            name: name.clone(),
            version: 0,
            schema,
            seed: Some(Seed { stored: stored.is_some(), intents }),
            warning: self.tables.warnings.remove(&name),
            ranges: BTreeMap::new(),
        };
        let mut table = Table { chart: chart.into(), commits: VecDeque::new(), commits_made: 0 };
        table.set_ranges(ranges);
        committed.for_each(|shared| table.commit(&shared.joint.deeds));
        self.tables.all.insert(name, table);
    }

    /// Returns the tables that the deeds write.
    pub(super) fn commit_to_tables(&mut self, deeds: &BTreeSet<Deed>) -> BTreeSet<String> {
        let names: BTreeSet<_> = deeds.iter().filter_map(Deed::table).cloned().collect();
        for name in &names {
            self.tables.all.get_mut(name).into_iter().for_each(|table| table.commit(deeds));
        }
        names
    }

    /// Whether the table still is in the life in which the intents were left.
    pub fn has_intents_of(&self, lodged: &Lodged) -> bool {
        self.tables.all.get(&lodged.table).is_some_and(|table| table.chart.id == lodged.id)
    }

    pub(super) fn objection_of_tables(&self, tx: &super::TxKey, deeds: &BTreeSet<Deed>) -> Option<Error> {
        let mut lodged = deeds.iter().filter_map(Deed::lodged);
        let Lodged { table, .. } = lodged.find(|own| own.owner.tx != *tx || !self.has_intents_of(own))?;
        Some(error!(
            Conflict,
            "a transaction did not commit: the table {table:?} was removed or lost while it ran"
        ))
    }

    /// Whether a transaction with more in it has yet to be decided or drained.
    pub fn is_table_in_use(&self, name: &str) -> bool {
        self.units.values().any(|unit| unit.tables.contains(name))
            || self.joints.values().any(|shared| lodged_in(&shared.joint.deeds, name).next().is_some())
    }

    /// Also takes back the rest of the transactions that wrote it.
    pub(super) fn lose_table(&mut self, name: &str, cause: &str, effects: &mut Vec<Effect>) {
        if self.tables.all.remove(name).is_none() {
            return;
        }
        effects.push(Effect::Tables);
        self.note_lost_writes(name, cause);
        let cause = format!("it is of one transaction with a write to the table {name:?}, which is lost");
        while self.undo_unit(|unit| unit.tables.contains(name), &cause, effects) {}
    }

    fn note_lost_writes(&mut self, name: &str, cause: &str) {
        let text = format!("any writes to the table {name:?} that were not drained are lost: {cause}");
        self.tables.warnings.insert(name.to_owned(), text);
    }

    /// No chart can be trusted, or there is none.
    pub(super) fn restart_tables(&mut self, contents: &Contents, cause: &str) {
        for name in self.tables.all.keys().cloned().collect::<Vec<_>>() {
            self.lose_table(&name, cause, &mut Vec::new());
        }
        // A table of that name may have been made and drained since.
        self.tables.removed.clear();
        contents.tables.keys().for_each(|name| self.note_lost_writes(name, cause));
    }
}
