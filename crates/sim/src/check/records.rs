//! What programs did to tables and saw of them. Within each life of a table, every record is linearizable.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millpond_model::{BufferId, ClusterId};
use millpond_protocol::table::chart::TableId;

use super::{
    Access, Checked,
    Invariant::{Indexed, Linearizable},
    Sight,
    linear::{Timed, first_misfit},
};
use crate::{World, workload::Value};

/// By store.
pub(crate) type LifeKey = (usize, TableId);
pub(crate) type Rows = BTreeMap<u32, Value>;

#[derive(Default)]
pub(crate) struct Records {
    pub calls: Vec<Call>,
    pub lives: BTreeMap<LifeKey, Life>,
    pub bonds: Vec<Bond>,
    /// Those that any call has set out to write.
    pub keys: BTreeSet<u32>,
    pub values_made: u32,
}

pub(crate) struct Call {
    pub who: String,
    pub life: LifeKey,
    pub start: Duration,
    /// `None` while it is not known to have taken effect.
    pub end: Option<Duration>,
    pub accesses: BTreeMap<u32, Access>,
    /// The transaction that it is part of.
    pub bond: Option<usize>,
}

pub(crate) struct Life {
    pub name: String,
    pub cluster: ClusterId,
    /// What the directory had when it began.
    pub initial: Rows,
    /// On how many nodes it must have been at all times since it was last whole, and those that faults have struck.
    pub copies: usize,
    pub struck: BTreeSet<BufferId>,
    pub ended_at: Option<Duration>,
    /// It has ended, and faults may have cost it its undrained writes.
    pub forfeit: bool,
}

/// A transaction, with parts that nothing else writes. They show whether it has taken effect.
#[derive(Debug, Default)]
pub(crate) struct Bond {
    /// Records, by store, table and key.
    pub markers: Vec<(usize, &'static str, u32)>,
    /// By store and tag.
    pub step: Option<(usize, usize)>,
    pub is_joint: bool,
    pub called_committed: bool,
    /// A directory has had its step.
    pub step_drained: bool,
    pub drained: bool,
}

impl Life {
    pub fn is_damaged(&self) -> bool {
        self.forfeit || self.struck.len() >= self.copies
    }
}

impl Records {
    /// What a read of these `keys` has seen, if it has found just `rows`.
    pub fn sights(&self, keys: impl Fn(&u32) -> bool, rows: &Rows) -> BTreeMap<u32, Access> {
        let all = self.keys.iter().filter(|key| keys(key)).chain(rows.keys());
        all.map(|key| (*key, Access::read(Sight::Is(rows.get(key).copied())))).collect()
    }

    /// A transaction with another store takes effect in whichever life its table then has.
    fn lives_of(&self, call: &Call) -> Vec<LifeKey> {
        let is_joint = call.bond.is_some_and(|bond| self.bonds[bond].is_joint);
        let later = self.lives.range(call.life..).skip(1).filter(|(key, life)| {
            is_joint && key.0 == call.life.0 && life.name == self.lives[&call.life].name
        });
        [call.life].into_iter().chain(later.map(|(key, _)| *key)).collect()
    }

    /// Once any of a transaction has been seen, all that it does in that store has taken effect.
    fn first_sights(&self) -> BTreeMap<(usize, LifeKey), Duration> {
        let mut writers = BTreeMap::new();
        for call in &self.calls {
            let values = call.accesses.values().filter_map(|access| access.write.flatten());
            writers.extend(values.filter_map(|value| Some((value, call.bond?))));
        }
        let mut firsts = BTreeMap::new();
        for (call, end) in self.calls.iter().filter_map(|call| Some((call, call.end?))) {
            for access in call.accesses.values() {
                let Sight::Is(Some(value)) = access.sight else { continue };
                let Some(&bond) = writers.get(&value) else { continue };
                let first = firsts.entry((bond, call.life)).or_insert(end);
                *first = end.min(*first);
            }
        }
        firsts
    }

    fn by_record(&self) -> BTreeMap<(LifeKey, u32), Vec<Timed<'_>>> {
        let (firsts, mut records) = (self.first_sights(), BTreeMap::<_, Vec<_>>::new());
        for (call, life) in
            self.calls.iter().flat_map(|call| self.lives_of(call).into_iter().map(move |life| (call, life)))
        {
            let is_joint = call.bond.is_some_and(|bond| self.bonds[bond].is_joint);
            let end = if is_joint {
                let is_in_life = |end: &Duration| self.lives[&life].ended_at.is_none_or(|at| *end < at);
                call.end.filter(|end| life == call.life && is_in_life(end))
            } else {
                let seen = firsts.iter().filter(|((bond, _), _)| Some(*bond) == call.bond);
                seen.map(|(_, at)| *at).chain(call.end).min()
            };
            for (&key, access) in &call.accesses {
                records.entry((life, key)).or_default().push(Timed {
                    who: &call.who,
                    start: call.start,
                    end,
                    access,
                });
            }
        }
        records
    }
}

/// An index need not list a record that changes while it is scanned.
fn drop_excused(all: &mut Vec<Timed>) {
    let writes: Vec<_> =
        all.iter().filter(|own| own.access.write.is_some()).map(|own| (own.start, own.end)).collect();
    all.retain(|own| {
        let meets = |&(start, end): &(Duration, Option<Duration>)| {
            Some(start) <= own.end && end.is_none_or(|end| own.start <= end)
        };
        !matches!(own.access.sight, Sight::Unlisted(..)) || !writes.iter().any(meets)
    });
}

impl World {
    pub(crate) fn check_records(&self) -> Checked {
        let records = self.records.borrow();
        for ((life, key), mut all) in records.by_record() {
            drop_excused(&mut all);
            let Life { name, initial, .. } = &records.lives[&life];
            let Some((position, possible)) = first_misfit(initial.get(&key).copied(), &all) else { continue };
            let misfit = &all[position];
            for own in all.iter().filter(|own| Some(own.start) <= misfit.end) {
                self.note("record", format_args!("{own}"));
            }
            let invariant =
                if matches!(misfit.access.sight, Sight::Unlisted(..)) { Indexed } else { Linearizable };
            return invariant
                .broken(format!("record {key} of {name:?} in {life:?} was one of {possible:?}: {misfit}"));
        }
        Ok(())
    }
}
