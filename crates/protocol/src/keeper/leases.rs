//! Leases, and the growth of the pool.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use millpond_model::{ClientId, Error, Extent, Result, bail, error, units::format_bytes};
use rangemap::RangeSet;

use super::{Entry, Keeper, Purpose};
use crate::{
    message::{Answer, Need, ToClient},
    node::Job,
};

/// Every extent starts and ends on a cache line.
pub const ALIGN_BYTES: u64 = 64;
/// The pool grows by multiples of this.
const GROWTH_UNIT_BYTES: u64 = 2 << 20;
/// Growth comes in pieces, so that a writer fills one while the next is made.
const GROWTH_BYTES_MAX: u64 = 32 << 20;
const LEASE_EXTENTS_MAX: usize = 256;
/// How long a failed growth, spill or overflow is taken as final.
pub(super) const RETRY_PERIOD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Space {
    /// The leases that wait, with their requests' ids.
    asked: Vec<(ClientId, u64, Need)>,
    /// The pages that each client has had, and so has mapped.
    homes: BTreeMap<ClientId, RangeSet<u64>>,
    growth_goal: u64,
    growing: bool,
    growth_failure: Option<(Duration, Error)>,
    /// A writer or a copy is waiting, and the pool cannot grow.
    pub short: bool,
    /// The clients that have been told why they wait.
    pub stalled: BTreeSet<ClientId>,
}

impl Space {
    pub fn forget(&mut self, client: ClientId) {
        self.homes.remove(&client);
    }

    /// Forgets the client's request with this id, or any. False if there was none.
    pub fn withdraw(&mut self, client: ClientId, id: Option<u64>) -> bool {
        self.asked.extract_if(.., |asked| asked.0 == client && id.is_none_or(|id| id == asked.1)).count() > 0
    }
}

fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}

impl Keeper {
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

    pub(super) fn ask_lease(&mut self, client: ClientId, id: u64, need: Need) -> Result<()> {
        if need.bytes_min == 0 || need.bytes_min > need.bytes_wanted {
            bail!(Invalid, "a lease of {} to {} bytes makes no sense", need.bytes_min, need.bytes_wanted);
        }
        self.space.asked.push((client, id, need));
        Ok(())
    }

    /// Answers the waiting leases that it can, and makes room for the rest.
    pub(super) fn allot(&mut self) {
        self.space.growth_failure.take_if(|(at, _)| self.now - *at >= RETRY_PERIOD);
        self.age_pressure();
        self.begin_intakes();
        let mut leases = std::mem::take(&mut self.space.asked);
        leases.sort_by_key(|(_, _, need)| need.ahead);

        let can_grow = self.state.grown_bytes < self.state.capacity && self.space.growth_failure.is_none();
        let mut lacking = self.intakes.waiting_bytes();
        for (client, id, need) in leases {
            let repeated = self.state.clients[&client].granted.clone().filter(|granted| granted.0 == id);
            let result = if let Some((_, extents)) = repeated {
                Ok(extents)
            } else if let Some(error) = self.never_fits(need) {
                if need.ahead { Ok(Vec::new()) } else { Err(error) }
            } else if need.ahead && lacking > 0 && !can_grow {
                Ok(Vec::new())
            } else {
                let extents = self.choose(client, need);
                let found: u64 = extents.iter().map(|extent| extent.len).sum();
                // A lease ahead waits for the pool to grow, since its client is not waiting for it.
                let waits = if need.ahead { found < need.bytes_wanted && can_grow } else { found == 0 };
                if waits || can_grow {
                    lacking = lacking.saturating_add(need.bytes_wanted - found);
                }
                if waits {
                    self.space.asked.push((client, id, need));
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
            self.reply(client, id, result.map(Answer::Leased));
        }

        let Space { stalled, asked, .. } = &mut self.space;
        stalled.retain(|&client| asked.iter().any(|asked| asked.0 == client));
        self.space.short = lacking > 0 && !can_grow;
        if can_grow {
            self.grow(lacking);
        } else if self.space.short && !self.stirred {
            self.relieve();
        }
    }

    /// Room for a copy, from the pool's end, which leaves clients the pages that they have mapped.
    pub(super) fn spare_extent(&self, bytes: u64) -> Option<Extent> {
        let range = self.state.free.iter().rev().find(|range| len(range) >= bytes)?;
        Some(Extent { offset: range.end - bytes, len: bytes })
    }

    /// An array from `reserve` is not sent, since the client's own pool may be too small for it.
    pub(super) fn send_elsewhere(&mut self) {
        for (client, id, _) in
            self.space.asked.extract_if(.., |asked| !asked.2.contiguous).collect::<Vec<_>>()
        {
            self.reply(client, id, Ok(Answer::Elsewhere));
            self.stirred = true;
        }
    }

    pub(super) fn explain_stall(&mut self) {
        for (client, ..) in self.space.asked.clone() {
            if self.space.stalled.insert(client) {
                self.send(client, ToClient::Stalled(self.fullness()));
            }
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
        let too_large =
            need.step_bytes > limit.saturating_add(self.config.spill_bytes) && !self.link.view.company;
        let refusal = self.overflow_refusal().filter(|_| too_large)?;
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
}
