//! Where a table's ranges should begin, and on which servers they belong.

use std::collections::{BTreeMap, BTreeSet};

use millpond_model::{
    BufferId,
    cells::Bytes,
    table::{RECORDS, Schema, space_of, span_of},
};

use crate::{
    ring,
    root::Root,
    table::chart::{Chart, Range},
};

/// Without a size from the user, a table has about so many ranges for each server, within these sizes.
const RANGES_PER_SERVER: u64 = 8;
const SPLIT_BYTES_MIN: u64 = 256 << 10;
const SPLIT_BYTES_MAX: u64 = 64 << 20;
/// Beyond this, ranges grow instead of splitting. It bounds a chart.
const RANGES_MAX: usize = 4096;
/// What an empty range counts for.
const RANGE_BYTES: u64 = 1 << 10;
/// Ranges move while a server has more than so many percent of the mean.
const SHARE_PERCENT_MAX: u64 = 110;

/// The servers of one table, in an order of its own.
pub(super) struct Layout {
    servers: Vec<BufferId>,
    /// The bytes of which each is the home, for those that may be one.
    loads: BTreeMap<BufferId, u64>,
    copies: usize,
}

impl Layout {
    /// The servers that a range should be on, its home first.
    pub fn chain(&self, home: BufferId) -> impl Iterator<Item = BufferId> {
        let first = self.servers.iter().position(|&server| server == home).unwrap_or(0);
        self.servers.iter().copied().cycle().skip(first).take(self.copies.min(self.servers.len()))
    }

    /// A home for a range that has none. One that has a copy needs no other first.
    fn house(&mut self, holders: &[BufferId], bytes: u64) -> BufferId {
        let homes = self.servers.iter().filter(|server| self.loads.contains_key(server));
        let home =
            *homes.min_by_key(|home| (!holders.contains(home), self.loads[home])).expect("there is a server");
        self.loads.entry(home).and_modify(|load| *load += bytes + RANGE_BYTES);
        home
    }

    /// The same as it has, unless that may no longer be one.
    pub fn home_of(&mut self, range: &Range) -> BufferId {
        match self.loads.contains_key(&range.home) {
            true => range.home,
            false => {
                self.house(&range.holders.iter().map(|holder| holder.buffer).collect::<Vec<_>>(), range.bytes)
            }
        }
    }

    /// Gives some of these ranges other homes, if that evens out the loads. Returns those.
    pub fn balance(&mut self, mut ranges: Vec<(Bytes, Range)>) -> Vec<(Bytes, Range)> {
        let (mean, mut moved) = (self.loads.values().sum::<u64>() / self.loads.len() as u64, Vec::new());
        while moved.len() < self.loads.len() {
            let loads = || self.loads.iter().map(|(&home, &load)| (load, home));
            let ((most, from), (least, to)) = loads().max().zip(loads().min()).expect("there is a server");
            let gap = most - least;
            let own = ranges.iter().enumerate().filter(|(_, (_, range))| range.home == from);
            // One that is nearly as large as the gap would move back after a few writes.
            let helpful = own
                .map(|(position, (_, range))| (position, range.bytes + RANGE_BYTES))
                .filter(|own| own.1 <= gap - gap / 4);
            let best = helpful.min_by_key(|own| own.1.abs_diff(gap / 2));
            let Some((position, bytes)) = best.filter(|_| most > mean / 100 * SHARE_PERCENT_MAX) else {
                break;
            };
            self.loads.extend([(from, most - bytes), (to, least + bytes)]);
            let (start, range) = ranges.swap_remove(position);
            moved.push((start, Range { home: to, ..range }));
        }
        moved
    }
}

/// The starts that a table must have: those of its spaces, and the user's.
fn fixed_starts(schema: &Schema) -> impl Iterator<Item = Bytes> {
    (1..=schema.indexes.len() as u16).map(|space| span_of(space).start).chain(schema.splits.iter().cloned())
}

impl Root {
    /// `None` if no server is fit.
    pub(super) fn layout(
        &self,
        name: &str,
        schema: &Schema,
        is_fit: impl Fn(BufferId) -> bool,
        ranges: &[(Bytes, Range)],
    ) -> Option<Layout> {
        let seed = ring::hash(0, name.bytes().map(u64::from));
        let mut servers: Vec<_> = self.staying().filter(|&server| is_fit(server)).collect();
        servers.sort_by_key(|server| ring::mix(seed, server.0));
        let homes = servers.iter().take(schema.servers.map_or(usize::MAX, |count| count as usize));
        let mut loads: BTreeMap<_, _> = homes.map(|&home| (home, 0)).collect();
        for (_, range) in ranges {
            loads.entry(range.home).and_modify(|load| *load += range.bytes + RANGE_BYTES);
        }
        (!servers.is_empty()).then(|| Layout { servers, loads, copies: self.catalog().members.copies() })
    }

    /// `bounds` are where ranges began in its last life.
    pub(super) fn first_ranges(
        &self,
        name: &str,
        schema: &Schema,
        bounds: &[Bytes],
    ) -> Option<Vec<(Bytes, Range)>> {
        let mut layout = self.layout(name, schema, |server| self.holder(server).is_some(), &[])?;
        let is_own = |bound: &&Bytes| space_of(bound) != RECORDS || schema.splits.is_empty();
        let starts: BTreeSet<_> =
            fixed_starts(schema).chain(bounds.iter().filter(is_own).cloned()).chain([Bytes::new()]).collect();
        let range = |start| {
            let home = layout.house(&[], 0);
            let holders = layout.chain(home).filter_map(|server| self.holder(server)).collect();
            (start, Range { term: 0, holders, learners: Vec::new(), home, bytes: 0 })
        };
        Some(starts.into_iter().map(range).collect())
    }

    /// A table's ranges, with the sizes that were last reported.
    pub(super) fn weighed(&self, chart: &Chart) -> Vec<(Bytes, Range)> {
        let weigh = |(start, range): (&Bytes, &Range)| {
            (start.clone(), Range { bytes: self.bytes_of(chart, range), ..range.clone() })
        };
        chart.ranges.iter().map(weigh).collect()
    }

    fn bytes_of(&self, chart: &Chart, range: &Range) -> u64 {
        self.progress(chart.id, range).and_then(|progress| progress.bytes).unwrap_or(range.bytes)
    }

    pub(super) fn split_bytes(&self, chart: &Chart) -> Option<u64> {
        let members = self.catalog().members.all.len() as u64;
        let servers = chart.schema.servers.map_or(members, |count| members.min(count.into()));
        chart.schema.range_bytes.or_else(|| {
            let total = || chart.ranges.values().map(|range| self.bytes_of(chart, range)).sum::<u64>();
            (members > 1)
                .then(|| (total() / (RANGES_PER_SERVER * servers)).clamp(SPLIT_BYTES_MIN, SPLIT_BYTES_MAX))
        })
    }

    /// The ranges that result from the splits that are due. `ranges` are the chart's, weighed.
    pub(super) fn splits(&self, chart: &Chart, ranges: &[(Bytes, Range)]) -> Vec<(Bytes, Range)> {
        let schema = &chart.schema;
        let mut starts: BTreeSet<_> =
            fixed_starts(schema).filter(|start| !chart.ranges.contains_key(start)).collect();
        for (span, range) in chart.spans().filter(|(_, range)| range.learners.is_empty()) {
            let is_fixed =
                space_of(&span.start) == RECORDS && !schema.splits.is_empty() && schema.range_bytes.is_none();
            let middle = self.progress(chart.id, range).and_then(|progress| progress.middle.clone());
            let has_room = chart.ranges.len() + starts.len() < RANGES_MAX;
            starts.extend(
                middle.filter(|middle| !is_fixed && has_room && span.start < middle && span.contains(middle)),
            );
        }
        let mut split = Vec::new();
        for ((span, _), (start, range)) in chart.spans().zip(ranges) {
            let inside: Vec<_> = starts.range::<[u8], _>(span.bounds()).collect();
            let part = Range { bytes: range.bytes / (inside.len() as u64 + 1), ..range.clone() };
            split.extend(
                inside
                    .first()
                    .map(|_| start)
                    .into_iter()
                    .chain(inside)
                    .map(|start| (start.clone(), part.clone())),
            );
        }
        split
    }
}
