//! Brings a table's chart into line with the servers that there are, one step at a time.
//!
//! A holder is left out of a new term only once it can no longer serve an earlier one: it has said that it is broken,
//! it has hailed the present term, or its lease has run out.

use std::{ops, time::Duration};

use millpond_model::{BufferId, Error, error};

use super::layout::Layout;
use crate::{
    catalog::{Table, TableChange},
    root::Root,
    table::{
        chart::{Chart, Holder, Range, TableId},
        orders::LEASE,
    },
};

/// For clocks that run at slightly different rates.
const LEASE_MARGIN: Duration = Duration::from_millis(200);
/// A server whose copy broke gets no new one for so long.
const SHUNNED_TIME: Duration = Duration::from_secs(2);
/// A copy that breaks again within this time is not expected to mend.
const RELAPSE_TIME: Duration = Duration::from_secs(10);
/// So many ranges of one primary are copied at a time.
const COPIES_MAX: usize = 4;
/// With more commits than this to forget, that does not wait for a tick.
const UNSETTLED_MAX: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Sound,
    /// It has yet to report on the table.
    Unknown,
    Broken,
    /// It is no member, and may still think that it is a primary.
    Leased,
    Gone,
}

impl Root {
    fn health(&self, table: TableId, buffer: BufferId) -> Health {
        let granted_at = self.tables.granted_at.get(&buffer).copied().unwrap_or(self.began_at);
        match (self.holder(buffer), self.shelved(buffer, table)) {
            (None, _) if self.now < granted_at + LEASE + LEASE_MARGIN => Health::Leased,
            (None, _) => Health::Gone,
            (_, None) => Health::Unknown,
            (_, Some(shelved)) if shelved.broken.is_some() => Health::Broken,
            _ => Health::Sound,
        }
    }

    pub(super) fn next_change_of(&mut self, name: &str) -> Option<TableChange> {
        let chart = self.loaded().get(name)?.chart.clone();
        let broken = self.lines.all.keys().filter(|&&server| self.health(chart.id, server) == Health::Broken);
        let broken: Vec<_> = broken.map(|&server| (chart.id, server)).collect();
        self.tables.broken_at.retain(|_, at| self.now - at.end < RELAPSE_TIME);
        for key in broken {
            self.tables.broken_at.entry(key).or_insert(self.now..self.now).end = self.now;
        }
        if chart.seed.is_some() {
            return self.next_in_seeding(&chart);
        }
        if let Some(cause) = self.cause_of_table_loss(&chart) {
            self.announce_loss(
                cause.clone().context(format_args!("the table {name:?} is again as it was last drained")),
            );
            return Some(TableChange::Lose(cause.to_string()));
        }
        let ranges = self.new_ranges(&chart);
        if ranges.is_empty() {
            self.settlement(&self.loaded()[name])
        } else {
            Some(TableChange::Ranges(ranges))
        }
    }

    /// Nothing has been served, so it can begin again anywhere.
    fn next_in_seeding(&mut self, chart: &Chart) -> Option<TableChange> {
        let members = || chart.ranges.values().flat_map(Range::members);
        let failure = chart.ranges.values().find_map(|range| self.progress(chart.id, range)?.failure.clone());
        if let Some(error) =
            failure.or_else(|| members().find_map(|own| self.shelved(own.buffer, chart.id)?.broken.clone()))
        {
            self.tables.failures.retain(|_, failure| self.now - failure.1 < super::FAILURE_TIME);
            let error = error.context(format_args!("cannot open the table {:?}", chart.name));
            // The next life has new shelves, so damage to one of these need not fail anybody.
            if !self.tables.retried.insert(chart.name.clone()) {
                self.tables.failures.insert(chart.name.clone(), (error, self.now));
            }
            return Some(TableChange::Unload);
        }
        if members().any(|own| self.holder(own.buffer) != Some(own)) {
            return Some(TableChange::Unload);
        }
        chart.ranges.values().all(|range| self.is_open(chart.id, range)).then_some(())?;
        self.tables.retried.remove(&chart.name);
        Some(TableChange::Seeded)
    }

    fn cause_of_table_loss(&self, chart: &Chart) -> Option<Error> {
        let is_lost = |holder: &Holder| match self.health(chart.id, holder.buffer) {
            Health::Gone => !self.is_mourning(),
            health => health == Health::Broken,
        };
        let lost = chart
            .ranges
            .values()
            .find(|range| range.holders.iter().all(is_lost) && !self.drain.is_changing_tables())?;
        let damage =
            lost.holders.iter().find_map(|holder| self.shelved(holder.buffer, chart.id)?.broken.clone());
        let names = self.catalog().members.fallen.join(", ");
        Some(damage.unwrap_or_else(|| {
            error!(Corrupt, "every copy of one of its ranges was on a node that is lost ({names})")
        }))
    }

    fn settlement(&self, table: &Table) -> Option<TableChange> {
        let settled = self.settled_in(&table.chart)?;
        let is_due = self.tables.tick_due || table.commits.len() > UNSETTLED_MAX;
        (is_due && settled > table.settled()).then_some(TableChange::Settled(settled))
    }

    /// How many commits every range has carried out.
    pub(super) fn settled_in(&self, chart: &Chart) -> Option<u64> {
        chart
            .ranges
            .values()
            .map(|range| self.progress(chart.id, range).map(|progress| progress.settled))
            .min()?
    }

    fn new_ranges(&self, chart: &Chart) -> Vec<(millpond_model::cells::Bytes, Range)> {
        let ranges = self.weighed(chart);
        let changed = |change: &mut dyn FnMut(&Range) -> Option<Range>| {
            let new = ranges.iter().filter_map(|(start, range)| {
                Some((start.clone(), change(range).filter(|new| new != range)?))
            });
            new.collect::<Vec<_>>()
        };
        let repaired = changed(&mut |range| self.repaired(chart.id, range));
        let is_known = |server| self.health(chart.id, server) != Health::Unknown;
        if !repaired.is_empty() || !self.staying().all(is_known) {
            return repaired;
        }
        let split = self.splits(chart, &ranges);
        let is_fit = |server| self.shunning(chart.id, server).is_none();
        let layout = self.layout(&chart.name, &chart.schema, is_fit, &ranges);
        let Some(mut layout) = layout.filter(|_| split.is_empty() && !self.is_stopping()) else {
            return split;
        };

        let mut copying: Vec<_> =
            ranges.iter().filter(|own| !own.1.learners.is_empty()).map(|own| own.1.primary()).collect();
        let moved = changed(&mut |range| self.moved(chart.id, range, &mut layout, &mut copying));
        if moved.is_empty()
            && copying.is_empty()
            && ranges.iter().all(|(_, range)| range.primary().buffer == range.home)
        {
            return layout.balance(ranges);
        }
        moved
    }

    /// From when its copy first broke until it last did, while it gets no new one.
    fn shunning(&self, table: TableId, server: BufferId) -> Option<&ops::Range<Duration>> {
        self.tables.broken_at.get(&(table, server)).filter(|at| self.now - at.end < SHUNNED_TIME)
    }

    /// Without the servers that are lost, and with the successors of those that have restarted.
    fn repaired(&self, table: TableId, range: &Range) -> Option<Range> {
        let health = |holder: &Holder| self.health(table, holder.buffer);
        range.holders.iter().any(|holder| health(holder) == Health::Sound).then_some(())?;
        let renewed = |holders: &[Holder]| {
            let kept =
                holders.iter().filter(|holder| !matches!(health(holder), Health::Broken | Health::Gone));
            kept.map(|&holder| self.holder(holder.buffer).unwrap_or(holder)).collect()
        };
        Some(Range { holders: renewed(&range.holders), learners: renewed(&range.learners), ..range.clone() })
    }

    /// One step nearer to its home. `copying` has the primary of each range with learners.
    fn moved(
        &self,
        table: TableId,
        range: &Range,
        layout: &mut Layout,
        copying: &mut Vec<Holder>,
    ) -> Option<Range> {
        let progress = self.progress(table, range).filter(|progress| progress.open)?;
        let mut new = Range { home: layout.home_of(range), ..range.clone() };
        let wanted: Vec<_> = layout.chain(new.home).filter_map(|server| self.holder(server)).collect();
        if progress.copied {
            new.holders.append(&mut new.learners);
        }
        let lacking: Vec<_> = wanted.iter().copied().filter(|own| !new.holders.contains(own)).collect();
        let may_mend =
            |server| self.shunning(table, server).is_some_and(|at| at.end - at.start < SHUNNED_TIME);
        if lacking.is_empty() && wanted.len() < self.copies_needed() && self.staying().any(may_mend) {
            // A holder that is leaving keeps its copy until that server can take one again.
            new.learners.clear();
        } else if lacking.is_empty() {
            // The primary hails its successor's term before it is left out.
            let primary = Some(range.primary()).filter(|primary| !wanted.contains(primary));
            (new.holders, new.learners) = (wanted.into_iter().chain(primary).collect(), Vec::new());
        } else if !new.learners.is_empty()
            || copying.iter().filter(|&&own| own == range.primary()).count() < COPIES_MAX
        {
            copying.extend(new.learners.is_empty().then_some(range.primary()));
            new.learners = lacking;
        }
        Some(new)
    }

    /// Whether every range serves, with its copies in their places.
    pub(in crate::root) fn tables_are_steady(&self) -> bool {
        let copies = self.catalog().members.copies().min(self.staying().count());
        let is_steady = |chart: &Chart, range: &Range| {
            self.is_open(chart.id, range)
                && range.learners.is_empty()
                && range.holders.len() == copies
                && range.primary().buffer == range.home
        };
        self.loaded()
            .values()
            .all(|Table { chart, .. }| chart.ranges.values().all(|range| is_steady(chart, range)))
    }
}
