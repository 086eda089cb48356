//! Leases, and what is done when the pool is short: grow it, recall idle leases, drop what is drained,
//! drain early, overflow to the staging folder, and only then make the writer wait.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use millpond_model::{ClientId, Error, Extent, RecordId, Result, bail, error, units::format_bytes};
use rangemap::RangeSet;

use super::{
    Job, Node,
    job::Purpose,
    state::{Entry, Owner},
};
use crate::message::{Answer, Handed, Need, Request, ToClient};

/// Every extent starts and ends on a cache line.
pub const ALIGN_BYTES: u64 = 64;
/// The pool grows by multiples of this.
const GROWTH_UNIT_BYTES: u64 = 2 << 20;
/// Growth comes in pieces, so that a writer fills one while the next is made.
const GROWTH_BYTES_MAX: u64 = 32 << 20;
const OVERFLOW_BYTES_MAX: u64 = 256 << 20;
const LEASE_EXTENTS_MAX: usize = 256;
/// How long clients get to answer a recall before anything dearer is tried.
pub(super) const RECALL_WAIT: Duration = Duration::from_millis(5);
const RECALL_PERIOD: Duration = Duration::from_millis(100);
/// How long a failed growth or overflow is taken as final.
const RETRY_PERIOD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Space {
    /// The pages that each client has had, and so has mapped.
    homes: BTreeMap<ClientId, RangeSet<u64>>,
    growth_goal: u64,
    growing: bool,
    overflowing: bool,
    growth_failure: Option<(Duration, Error)>,
    overflow_failure: Option<(Duration, Error)>,
    recalled_at: Option<Duration>,
    /// A writer is waiting, and the pool cannot grow.
    short: bool,
    /// The requests whose clients have been told why they wait.
    stalled: BTreeSet<(ClientId, u64)>,
}

impl Space {
    pub fn is_short(&self) -> bool {
        self.short
    }

    pub fn forget(&mut self, client: ClientId) {
        self.homes.remove(&client);
    }
}

fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}

impl Node {
    pub(super) fn check_leased(&self, client: ClientId, extents: impl Iterator<Item = Extent>) -> Result<()> {
        let (leased, mut seen) = (&self.state.clients[&client].leased, RangeSet::new());
        for Extent { offset, len } in extents {
            let range = offset..offset.saturating_add(len);
            let inside = leased.get(&offset).is_some_and(|lease| range.end <= lease.end);
            if len == 0 || (offset | len) % ALIGN_BYTES != 0 || !inside || seen.overlaps(&range) {
                bail!(Invalid, "bytes {range:?} of the pool are not in this client's lease");
            }
            seen.insert(range);
        }
        Ok(())
    }

    pub(super) fn take_records(&mut self, client: ClientId, records: Vec<Handed>) -> Result<()> {
        self.check_leased(client, records.iter().map(|record| record.extent))?;
        let ids: BTreeSet<_> =
            records.iter().map(|record| RecordId { client, number: record.number }).collect();
        if ids.len() != records.len() || ids.iter().any(|id| self.state.records.contains_key(id)) {
            bail!(Invalid, "a record's number is in use");
        }
        self.log(Entry::Handed { client, records });
        ids.into_iter().for_each(|id| self.checksum(id));
        Ok(())
    }

    pub(super) fn resume_checksums(&mut self) {
        let unchecked = self.state.records.iter().filter(|(_, record)| record.checksums.is_none());
        unchecked.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.checksum(id));
    }

    fn checksum(&mut self, id: RecordId) {
        let record = &self.state.records[&id];
        let extent =
            Extent { offset: record.memory.expect("only a checksummed record moves"), len: record.len };
        self.run(Job::Checksum(extent), Purpose::Checksum, vec![id]);
    }

    pub(super) fn unview(&mut self, id: RecordId) {
        if self.state.records.get(&id).is_some_and(|record| record.viewed) {
            self.log(Entry::Unviewed(id));
        }
    }

    /// Answers the waiting leases that it can, and makes room for the rest.
    pub(super) fn allot(&mut self) {
        for failure in [&mut self.space.growth_failure, &mut self.space.overflow_failure] {
            failure.take_if(|(at, _)| self.now - *at >= RETRY_PERIOD);
        }
        let leases = self.waiting.iter().filter_map(|waiting| match *waiting.request {
            Request::Lease(need) => Some((waiting.client, waiting.id, need)),
            _ => None,
        });
        let mut leases: Vec<_> = leases.collect();
        leases.sort_by_key(|(_, _, need)| need.ahead);

        let can_grow = self.state.grown_bytes < self.state.capacity && self.space.growth_failure.is_none();
        let (mut unmet, mut lacking) = (Vec::new(), 0u64);
        for (client, id, need) in leases {
            let repeated = self.state.clients[&client].granted.clone().filter(|granted| granted.0 == id);
            let result = if let Some((_, extents)) = repeated {
                Ok(extents)
            } else if let Some(error) = self.never_fits(need) {
                if need.ahead { Ok(Vec::new()) } else { Err(error) }
            } else if need.ahead && !unmet.is_empty() && !can_grow {
                Ok(Vec::new())
            } else {
                let extents = self.choose(client, need);
                let found: u64 = extents.iter().map(|extent| extent.len).sum();
                lacking = lacking.saturating_add(need.bytes_wanted - found);
                // A lease ahead waits for the pool to grow, since its client is not waiting for it.
                if if need.ahead { found < need.bytes_wanted && can_grow } else { found == 0 } {
                    unmet.push((client, id, need));
                    continue;
                }
                self.space
                    .homes
                    .entry(client)
                    .or_default()
                    .extend(extents.iter().map(|extent| extent.range()));
                self.log(Entry::Leased { client, id, extents: extents.clone() });
                Ok(extents)
            };
            self.waiting.retain(|waiting| (waiting.client, waiting.id) != (client, id));
            self.reply(client, id, result.map(Answer::Leased));
        }

        self.space.stalled.retain(|stalled| unmet.iter().any(|&(client, id, _)| *stalled == (client, id)));
        self.space.short = !unmet.is_empty() && !can_grow;
        if can_grow {
            self.grow(lacking);
        } else if self.space.short {
            self.relieve(&unmet);
        }
    }

    fn never_fits(&self, need: Need) -> Option<Error> {
        let (limit, cause) = match &self.space.growth_failure {
            Some((_, cause)) => (self.state.grown_bytes, format!(" ({cause})")),
            None => (self.state.capacity, String::new()),
        };
        let buffer = || format!("the buffer of {}{cause}", format_bytes(limit));
        if need.bytes_min > limit {
            let size = format_bytes(need.bytes_min);
            return Some(error!(
                Full,
                "{size} in one piece can never fit {}; raise the memory setting",
                buffer()
            ));
        }
        let (_, refusal) = self.space.overflow_failure.as_ref().filter(|_| need.step_bytes > limit)?;
        let size = format_bytes(need.step_bytes);
        Some(error!(
            Full,
            "{size} can never fit {}, and cannot overflow ({refusal}); raise the memory setting",
            buffer()
        ))
    }

    /// Free extents for a need, the client's own pages first. Empty if they come to less than its least.
    fn choose(&self, client: ClientId, need: Need) -> Vec<Extent> {
        let (free, nowhere) = (&self.state.free, RangeSet::new());
        let home = self.space.homes.get(&client).unwrap_or(&nowhere);
        let mut left = need.bytes_wanted / ALIGN_BYTES * ALIGN_BYTES;
        let mut take = |range: Range<u64>| {
            let extent = Extent { offset: range.start, len: len(&range).min(left) };
            left -= extent.len;
            (extent.len > 0).then_some(extent)
        };
        let extents: Vec<_> = if need.contiguous {
            let mut ranges = free.intersection(home).chain(free.iter().cloned());
            ranges.find(|range| len(range) >= need.bytes_min).and_then(take).into_iter().collect()
        } else {
            let elsewhere = free.iter().flat_map(|range| home.gaps(range));
            free.intersection(home).chain(elsewhere).take(LEASE_EXTENTS_MAX).map_while(&mut take).collect()
        };
        if extents.iter().map(|extent| extent.len).sum::<u64>() >= need.bytes_min {
            extents
        } else {
            Vec::new()
        }
    }

    fn grow(&mut self, lacking: u64) {
        let (grown, capacity) = (self.state.grown_bytes, self.state.capacity);
        self.space.growth_goal = self.space.growth_goal.max(grown.saturating_add(lacking)).min(capacity);
        if !self.space.growing && self.space.growth_goal > grown {
            let to = self
                .space
                .growth_goal
                .min(grown + GROWTH_BYTES_MAX)
                .next_multiple_of(GROWTH_UNIT_BYTES)
                .min(capacity);
            self.space.growing = true;
            self.run(Job::Grow((grown..to).into()), Purpose::Grow { to }, Vec::new());
        }
    }

    pub(super) fn grown(&mut self, to: u64, result: Result<()>) {
        self.space.growing = false;
        match result {
            Ok(()) => self.log(Entry::Grown { to }),
            // The folder may still have room for a smaller piece.
            Err(_) if to - self.state.grown_bytes > GROWTH_UNIT_BYTES => {
                let to = self.state.grown_bytes + GROWTH_UNIT_BYTES;
                (self.space.growth_goal, self.space.growing) = (to, true);
                self.run(Job::Grow((self.state.grown_bytes..to).into()), Purpose::Grow { to }, Vec::new());
            }
            Err(error) => (self.space.growth_goal, self.space.growth_failure) = (0, Some((self.now, error))),
        }
    }

    /// Takes the cheapest step that may bring room. The next pass sees whether it did.
    fn relieve(&mut self, unmet: &[(ClientId, u64, Need)]) {
        if self.stirred {
            return;
        }
        if self.space.recalled_at.is_none_or(|at| self.now - at >= RECALL_PERIOD) {
            let lessees = self.state.clients.iter().filter(|(_, client)| !client.leased.is_empty());
            for client in lessees.map(|(&id, _)| id).collect::<Vec<_>>() {
                self.space.recalled_at = Some(self.now);
                self.send(client, ToClient::Recall);
            }
        }
        if self.space.recalled_at.is_some_and(|at| self.now - at < RECALL_WAIT) {
            return;
        }
        self.drop_spare_steps(true);
        if self.stirred || self.space.overflowing {
            return;
        }
        // Overflow writes to the disk that the drain writes to, so a drain that frees memory comes first.
        let in_memory =
            |id: &RecordId| self.state.records[id].memory.is_some() && !self.state.records[id].viewed;
        let undrained = self.drain.undrained.values().flat_map(|steps| steps.keys());
        let mut draining = undrained
            .flat_map(|serial| &self.state.buffered[serial].manifest.records)
            .chain(self.busy.keys());
        let cause = if self.drain.trouble.is_none() && draining.any(in_memory) {
            "the drain is making room, but too slowly".to_owned()
        } else if let Some((_, refusal)) = &self.space.overflow_failure {
            format!("it cannot drain or overflow to the directory ({refusal})")
        } else if self
            .overflow(unmet.iter().fold(0, |sum, (_, _, need)| need.bytes_wanted.saturating_add(sum)))
        {
            return;
        } else {
            "arrays from reserve, reads in progress or stopped processes hold it".to_owned()
        };
        let size = format_bytes(self.state.grown_bytes);
        for &(client, id, _) in unmet {
            if self.space.stalled.insert((client, id)) {
                self.send(client, ToClient::Stalled(error!(Full, "the buffer of {size} is full: {cause}")));
            }
        }
    }

    /// Starts moving records out, those that are furthest from being drained first.
    fn overflow(&mut self, wanted_bytes: u64) -> bool {
        let movable = self.state.records.iter().filter(|(id, record)| {
            let idle = !record.viewed && record.pins == 0 && !self.busy.contains_key(id);
            idle && record.overflow.is_none() && record.checksums.is_some() && record.owner != Owner::Nobody
        });
        let mut movable: Vec<_> = movable.collect();
        movable.sort_by_key(|(id, record)| (record.owner, std::cmp::Reverse(id.number)));
        let mut left = wanted_bytes.max(self.state.grown_bytes / 4).min(OVERFLOW_BYTES_MAX);
        let chosen = movable.into_iter().map_while(|(&id, record)| {
            let wanted = left > 0;
            left = left.saturating_sub(record.len);
            wanted.then_some(id)
        });
        let records: Vec<_> = chosen.collect();
        self.space.overflowing = !records.is_empty();
        if self.space.overflowing {
            let job = Job::Overflow { file: self.state.files_made, records: self.locate(&records) };
            self.run(job, Purpose::Overflow, records);
        }
        self.space.overflowing
    }

    pub(super) fn overflowed(&mut self, records: Vec<RecordId>, result: Result<()>) {
        self.space.overflowing = false;
        match result {
            Ok(()) => self.log(Entry::Overflowed(records)),
            Err(error) => {
                self.space.overflow_failure = Some((self.now, error));
                self.space.stalled.clear();
            }
        }
    }
}
