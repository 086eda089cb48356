//! Whether what was done to one record can be put in one order, with each access at some time during its call.

use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
    ops::Range,
    time::Duration,
};

use crate::workload::Value;

/// What a call has learnt of a record. `None` is its absence.
#[derive(Clone, Debug, PartialEq)]
pub enum Sight {
    Nothing,
    Is(Option<Value>),
    IsNot(Option<Value>),
    /// It has this key in the index of that space.
    Listed(u16, u32),
    /// It has none of these.
    Unlisted(u16, Range<u32>),
}

/// What one call does to one record, all at one time.
#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    pub sight: Sight,
    pub write: Option<Option<Value>>,
}

pub struct Timed<'a> {
    pub who: &'a str,
    pub start: Duration,
    /// With `None` it may take effect at any later time, or never.
    pub end: Option<Duration>,
    pub access: &'a Access,
}

/// The record, and which of the open accesses have taken effect.
type Possibility = (Option<Value>, BTreeSet<usize>);

impl Sight {
    fn fits(&self, record: Option<Value>) -> bool {
        let key_in = |space| record.and_then(|value| value.key_in(space));
        match self {
            Self::Nothing => true,
            Self::Is(seen) => record == *seen,
            Self::IsNot(other) => record != *other,
            Self::Listed(space, key) => key_in(*space) == Some(*key),
            Self::Unlisted(space, keys) => key_in(*space).is_none_or(|key| !keys.contains(&key)),
        }
    }
}

impl fmt::Display for Timed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {:?} to {:?}: {:?}", self.who, self.start, self.end, self.access)
    }
}

impl Access {
    pub fn read(sight: Sight) -> Self {
        Self { sight, write: None }
    }
}

/// The first access that ends with no order left, and what the record could have been before it.
pub fn first_misfit(initial: Option<Value>, all: &[Timed]) -> Option<(usize, BTreeSet<Option<Value>>)> {
    let starts = all.iter().enumerate().map(|(position, own)| (own.start, false, position));
    let ends = all.iter().enumerate().filter_map(|(position, own)| Some((own.end?, true, position)));
    let (mut open, mut possible) = (BTreeSet::new(), BTreeSet::from([(initial, BTreeSet::new())]));
    for (_, is_end, position) in starts.chain(ends).collect::<BTreeSet<_>>() {
        if !is_end {
            open.insert(position);
            continue;
        }
        let next = with_effect_of(position, &possible, &open, all);
        if next.is_empty() {
            return Some((position, possible.iter().map(|own| own.0).collect()));
        }
        open.remove(&position);
        possible = next;
    }
    None
}

/// Lets open accesses take effect, in every order, until `due` has.
fn with_effect_of(
    due: usize,
    possible: &BTreeSet<Possibility>,
    open: &BTreeSet<usize>,
    all: &[Timed],
) -> BTreeSet<Possibility> {
    // Nothing is gained by having used up a write that need never take effect.
    let is_worse = |(record, taken): &Possibility, others: &BTreeSet<Possibility>| {
        let alike = others.range((*record, BTreeSet::new())..).take_while(|other| other.0 == *record);
        alike.filter(|(_, fewer)| fewer.len() < taken.len()).any(|(_, fewer)| {
            fewer.is_subset(taken) && taken.difference(fewer).all(|&extra| all[extra].end.is_none())
        })
    };
    // Those that have taken fewer come first, and so rule out the worse ones before these multiply.
    let mut left = VecDeque::from_iter(possible.clone());
    let (mut met, mut done) = (BTreeSet::new(), BTreeSet::new());
    while let Some((record, mut taken)) = left.pop_front() {
        let fitting = || open.iter().copied().filter(|&own| all[own].access.sight.fits(record));
        // Nor is anything gained by putting off a read.
        taken.extend(fitting().filter(|&own| all[own].access.write.is_none()));
        if taken.remove(&due) {
            done.insert((record, taken));
            continue;
        }
        let state = (record, taken);
        if is_worse(&state, &met) || !met.insert(state.clone()) {
            continue;
        }
        let writes: Vec<_> = fitting().filter(|own| !state.1.contains(own)).collect();
        // Of equal writes without an end, one is as good as another.
        let repeats = |own: usize, other: usize| {
            all[own].end.or(all[other].end).is_none() && all[own].access == all[other].access
        };
        for (at, &own) in writes.iter().enumerate() {
            if !writes[..at].iter().any(|&other| repeats(own, other)) {
                left.extend(all[own].access.write.map(|written| (written, &state.1 | &[own].into())));
            }
        }
    }
    done.iter().filter(|own| !is_worse(own, &done)).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(id: u32) -> Option<Value> {
        Some(Value { id, color: 0, badge: 0, padding: 0 })
    }

    fn put(id: u32) -> Access {
        Access { sight: Sight::Nothing, write: Some(value(id)) }
    }

    fn get(id: u32) -> Access {
        Access::read(Sight::Is(value(id)))
    }

    fn misfit(calls: &[(u64, Option<u64>, Access)]) -> Option<usize> {
        let at = Duration::from_secs;
        let all = calls.iter().map(|(start, end, access)| Timed {
            who: "",
            start: at(*start),
            end: end.map(at),
            access,
        });
        first_misfit(value(0), &all.collect::<Vec<_>>()).map(|misfit| misfit.0)
    }

    #[test]
    fn a_read_may_miss_only_a_write_that_has_not_ended_or_been_seen() {
        assert_eq!(misfit(&[(0, Some(5), put(1)), (1, Some(2), get(0)), (3, Some(4), get(1))]), None);
        assert_eq!(misfit(&[(0, Some(5), put(1)), (1, Some(2), get(1)), (3, Some(4), get(0))]), Some(2));
        assert_eq!(misfit(&[(0, Some(1), put(1)), (2, Some(3), get(0))]), Some(1));
    }

    #[test]
    fn an_unknown_outcome_takes_effect_once_or_never() {
        let before = [(0, None, put(1)), (1, Some(2), get(0)), (3, Some(4), get(1)), (5, Some(6), put(2))];
        assert_eq!(misfit(&before), None);
        assert_eq!(misfit(&[&before[..], &[(7, Some(8), get(1))]].concat()), Some(4));
    }

    #[test]
    fn many_unknown_outcomes_each_take_effect_once() {
        let removal = Access { sight: Sight::Nothing, write: Some(None) };
        let unknown = (1..=40).flat_map(|id| [(0, None, put(id)), (0, None, removal.clone())]);
        let sights = (1..=40).flat_map(|id| [get(id), Access::read(Sight::Is(None))]).chain([get(7)]);
        let reads = (1..).zip(sights).map(|(at, access)| (2 * at, Some(2 * at + 1), access));
        assert_eq!(misfit(&Vec::from_iter(unknown.chain(reads))), Some(160));
    }

    #[test]
    fn two_changes_of_the_same_value_do_not_fit() {
        let change = |id| Access { sight: Sight::Is(value(0)), ..put(id) };
        assert_eq!(misfit(&[(0, Some(3), change(1)), (1, Some(4), change(2))]), Some(1));
    }
}
