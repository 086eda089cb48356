//! Drains tables. A *cut* holds back the commits that use tables until every range has a snapshot, and the drain that
//! follows writes those snapshots together with the rest of the transactions that they have.

use std::{collections::BTreeMap, time::Duration};

use millpond_model::{Serial, error};

use crate::{
    catalog::{Deal, Phase, Shared, Table, TableChange},
    deal::Deed,
    journal::{Change, TableEntry},
    root::Root,
    table::{
        chart::TableId,
        orders::{Part, SnapshotKey},
    },
};

/// Commits are held back for no longer. After a cut that came to nothing they get their turn.
const CUT_TIME_MAX: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// While nobody waits, tables drain this seldom, and for at most one part in so many of the time.
const PERIOD_MIN: Duration = Duration::from_secs(5);
const TIME_SHARE: u32 = 10;
/// Commits wait while a table has this many to carry out, and tables drain when so many units wait for that.
const COMMITS_MAX: usize = 4096;
const BOUNDS_MAX: usize = 256;

#[derive(Default)]
pub(super) struct Cuts {
    cut: Option<Cut>,
    retry_at: Duration,
    /// When the tables' next drain is due, once any has been written.
    due_at: Option<Duration>,
    period: Duration,
    /// Since when a cut has been needed and could not be had.
    wanted_at: Option<Duration>,
}

struct Cut {
    era: Serial,
    tables: BTreeMap<String, TableId>,
    began_at: Duration,
    /// It has its snapshots, and a drain is reading them.
    is_draining: bool,
}

impl Cuts {
    pub fn current(&self) -> Option<Serial> {
        self.cut.as_ref().map(|cut| cut.era)
    }

    fn open(&self) -> Option<&Cut> {
        self.cut.as_ref().filter(|cut| !cut.is_draining)
    }

    pub fn needs_snapshots_of(&self, table: TableId) -> bool {
        self.open().is_some_and(|cut| cut.tables.values().any(|&own| own == table))
    }
}

impl Root {
    pub(in crate::root) fn is_cutting_tables(&self) -> bool {
        self.tables.cuts.open().is_some()
    }

    /// What a commit waits for because of its tables.
    pub(in crate::root) fn hindrance_of_tables(&self, deal: &Deal) -> Option<String> {
        let is_behind =
            |name: &&String| self.loaded().get(*name).is_some_and(|table| table.commits.len() >= COMMITS_MAX);
        let name = deal
            .deeds
            .iter()
            .filter_map(Deed::table)
            .find(|name| self.is_cutting_tables() || is_behind(name))?;
        Some(format!("the servers of the table {name:?}"))
    }

    /// Whether the directory has all that the primaries last reported, and they reported it in `era` or later.
    fn is_clean(&self, table: &Table, era: Serial) -> bool {
        let chart = &table.chart;
        let Some(entry) =
            self.drain.directory.tables.get(&chart.name).filter(|entry| entry.schema == chart.schema)
        else {
            return false;
        };
        let is_drained = |primary| {
            self.stock(primary).is_some_and(|stock| stock.era >= era)
                && self.shelved(primary, chart.id).is_some_and(|shelved| shelved.stamp < Some(entry.cut))
        };
        match chart.seed {
            Some(_) => table.commits.is_empty(),
            None => {
                self.settled_in(chart) == Some(table.commits_made)
                    && chart
                        .ranges
                        .values()
                        .all(|range| self.is_open(chart.id, range) && is_drained(range.primary().buffer))
            }
        }
    }

    /// Whether a request that waits for the drain has all the writes that came before it.
    pub(in crate::root) fn tables_have_drained(&mut self, position: usize) -> bool {
        if self.waiting[position].era.is_none() && !self.loaded().is_empty() {
            (self.waiting[position].era, self.stirred) = (Some(self.tables.begin_era()), true);
        }
        let era = self.waiting[position].era.unwrap_or_default();
        let is_cut = |name| self.drain.directory.tables.get(name).is_some_and(|entry| entry.cut > era);
        self.catalog().tables.removed.is_empty()
            && self.loaded().iter().all(|(name, table)| is_cut(name) || self.is_clean(table, era))
    }

    /// Whether it takes no more writes, and the directory has all of it.
    fn is_at_rest(&self, table: &Table) -> bool {
        self.tables.frozen
            && self.tables.cuts.cut.is_none()
            && self.is_clean(table, self.tables.era)
            && self.catalog().units.values().all(|unit| !unit.tables.contains(&table.chart.name))
    }

    pub(in crate::root) fn tables_are_at_rest(&self) -> bool {
        self.loaded().values().all(|table| self.is_at_rest(table))
    }

    /// For servers that stop for good.
    pub(in crate::root) fn unload_tables(&mut self) -> Option<()> {
        let is_synced = !self.drain.unfinished;
        let done = self.loaded().iter().filter(|(_, table)| is_synced && self.is_at_rest(table));
        let done: Vec<_> = done.map(|(name, _)| name.clone()).collect();
        done.iter().try_for_each(|name| self.change_table(name, TableChange::Unload))
    }

    pub(in crate::root) fn table_removals(&self) -> Vec<Change> {
        let stored = self
            .catalog()
            .tables
            .removed
            .iter()
            .filter(|name| self.drain.directory.tables.contains_key(*name));
        stored.map(|name| Change::Table(name.clone(), None)).collect()
    }

    /// The joint transactions that the journal can prepare only together with a cut of their tables.
    fn unprepared(&self) -> impl Iterator<Item = &Shared> {
        self.catalog()
            .in_doubt()
            .filter(|shared| !self.drain.directory.joints.contains_key(&shared.joint.partners.id))
    }

    /// Whether the cut that a drain is being planned with has all the tables that these deeds write, each in the life
    /// in which they wrote it.
    pub(in crate::root) fn is_in_cut<'a>(&self, deeds: impl Iterator<Item = &'a Deed>) -> bool {
        let cut = self.tables.cuts.open();
        let mut written = deeds.filter_map(Deed::lodged).filter(|lodged| lodged.writes);
        written.all(|lodged| cut.is_some_and(|cut| cut.tables.get(&lodged.table) == Some(&lodged.id)))
    }

    fn is_served(&self, name: &str) -> bool {
        let chart = self.loaded().get(name).map(|table| &table.chart).filter(|chart| chart.seed.is_none());
        chart.is_some_and(|chart| chart.ranges.values().all(|range| self.is_open(chart.id, range)))
    }

    /// Begins a cut if one is due or `is_needed` by the next steps, and can be had. True if it did.
    pub(in crate::root) fn begin_cut(&mut self, is_needed: bool) -> bool {
        // It stays unset unless a cut is still wanted. The table may have been lost, or its waiter have gone.
        let wanted_at = self.tables.cuts.wanted_at.take();
        let catalog = self.catalog();
        let of_joints = self.unprepared().flat_map(|shared| &shared.joint.deeds).filter_map(Deed::table);
        let mut names: Vec<_> = of_joints.cloned().collect();
        let is_needed = is_needed || !names.is_empty();
        if catalog.tables.all.is_empty() && !is_needed {
            return false;
        }
        let is_awaited = self.waiting.iter().any(|waiting| {
            waiting.era.is_some() || matches!(*waiting.request, crate::message::Request::RemoveTable(_))
        });
        let is_urgent = is_awaited || self.tables.frozen || catalog.units.len() >= COMMITS_MAX;
        let is_due = is_urgent || self.tables.cuts.due_at.is_some_and(|at| self.now >= at);
        if self.tables.cuts.due_at.is_some() && !is_due && !is_needed {
            return false;
        }
        names.extend(catalog.units.values().flat_map(|unit| &unit.tables).cloned());
        let dirty = self.loaded().iter().filter(|(_, table)| !self.is_clean(table, Serial::default()));
        let dirty: Vec<_> = dirty.map(|(name, _)| name.clone()).collect();
        let is_written = !(names.is_empty() && dirty.is_empty());
        // A table that cannot be written must not keep steps from the directory.
        let gives_way = !is_urgent && self.drain.trouble.is_some() && self.drain.backlog_steps() > 0;
        let is_possible =
            names.iter().all(|name| self.is_served(name)) && self.now >= self.tables.cuts.retry_at;
        names.extend(dirty.into_iter().filter(|name| is_due && !gives_way && self.is_served(name)));

        let (now, cuts) = (self.now, &mut self.tables.cuts);
        cuts.due_at = is_written.then(|| cuts.due_at.unwrap_or(now + cuts.period.max(PERIOD_MIN)));
        cuts.wanted_at = (is_needed || (is_urgent && is_written)).then(|| wanted_at.unwrap_or(now));
        if !(is_needed || (is_due && !gives_way)) || !is_possible || names.is_empty() {
            return false;
        }
        let tables = names
            .into_iter()
            .map(|name| (self.loaded()[&name].chart.id, name))
            .map(|(id, name)| (name, id))
            .collect();
        let era = self.tables.begin_era();
        (self.tables.cuts.cut, self.stirred) =
            (Some(Cut { era, tables, began_at: now, is_draining: false }), true);
        true
    }

    /// Whether a drain can be planned: no cut is open, or it has its snapshots.
    pub(in crate::root) fn is_cut_complete(&mut self) -> bool {
        if self.tables.cuts.wanted_at.take_if(|at| self.now - *at > self.config.timeout).is_some() {
            self.drain.begun += 1;
            self.fail_drain(error!(
                Unavailable,
                "some range of a table has not been served for {:?}", self.config.timeout
            ));
            self.drop_cut();
            return false;
        }
        let Some(cut) = self.tables.cuts.open() else { return true };
        let is_taken = |(name, &id): (&String, &TableId)| {
            let chart = self.loaded().get(name).map(|table| &table.chart).filter(|chart| chart.id == id);
            chart.is_some_and(|chart| {
                chart
                    .ranges
                    .values()
                    .all(|range| self.progress(id, range).is_some_and(|own| own.cut == Some(cut.era)))
            })
        };
        let is_complete = cut.tables.iter().all(is_taken);
        if !is_complete && self.now - cut.began_at > CUT_TIME_MAX {
            self.drop_cut();
        }
        is_complete
    }

    /// Ends a cut that no drain will read.
    pub(in crate::root) fn drop_cut(&mut self) {
        if self.tables.cuts.cut.take_if(|cut| !cut.is_draining).is_some() {
            (self.tables.cuts.retry_at, self.stirred) = (self.now + RETRY_DELAY, true);
            self.tables.note_change();
        }
    }

    /// The files of the cut that a drain is being planned with.
    pub(in crate::root) fn table_changes(&self) -> Vec<Change> {
        let (catalog, Some(cut)) = (self.catalog(), self.tables.cuts.open()) else { return Vec::new() };
        let change = |name: &String| {
            let (chart, old) = (&self.loaded()[name].chart, self.drain.directory.tables.get(name));
            let has = |(id, shared): &(&u64, &Shared)| {
                shared.phase != Phase::InDoubt || old.is_some_and(|old| old.joints.contains(id))
            };
            let entry = TableEntry {
                schema: chart.schema.clone(),
                cut: cut.era,
                serial: catalog.serial,
                joints: catalog.joints.iter().filter(has).map(|(&id, _)| id).collect(),
                bounds: chart
                    .ranges
                    .keys()
                    .step_by(chart.ranges.len().div_ceil(BOUNDS_MAX))
                    .skip(1)
                    .cloned()
                    .collect(),
            };
            Change::Table(name.clone(), Some(entry))
        };
        cut.tables.keys().map(change).collect()
    }

    /// Where the drain that begins now finds the records of each table.
    pub(in crate::root) fn drain_cut(&mut self) -> BTreeMap<String, Vec<Part>> {
        let Some(cut) = self.tables.cuts.open() else { return BTreeMap::new() };
        let records = millpond_model::table::span_of(millpond_model::table::RECORDS);
        let parts = |(name, &table): (&String, &TableId)| {
            let spans = self.loaded()[name].chart.spans().map(|(span, range)| (span.clip(&records), range));
            let parts = spans.filter(|(span, _)| !span.is_empty()).map(|(span, range)| Part {
                server: self.peer(range.primary().buffer),
                snapshot: SnapshotKey { cut: cut.era, table, term: range.term },
                span,
            });
            (name.clone(), parts.collect())
        };
        let parts = cut.tables.iter().map(parts).collect();
        self.tables.cuts.cut.iter_mut().for_each(|cut| cut.is_draining = true);
        (self.tables.cuts.wanted_at, self.stirred) = (None, true);
        parts
    }

    /// After any drain.
    pub(in crate::root) fn end_cut(&mut self) {
        self.tables.review_due = true;
        if let Some(cut) = self.tables.cuts.cut.take_if(|cut| cut.is_draining) {
            (self.tables.cuts.period, self.tables.cuts.due_at) =
                ((self.now - cut.began_at) * TIME_SHARE, None);
            self.tables.note_change();
        }
    }
}
