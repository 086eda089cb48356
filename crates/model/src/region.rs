use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::{DType, Result, bail};

pub const DIMENSIONS_MAX: usize = 32;

/// One length or index per axis, slowest first.
pub type Dims = SmallVec<[u64; 4]>;

/// The bytes in an array, or an error if it has too many axes or could not be addressed.
pub fn byte_count(dtype: DType, shape: &[u64]) -> Result<u64> {
    if shape.len() > DIMENSIONS_MAX {
        bail!(Invalid, "an array has {} dimensions; the limit is {DIMENSIONS_MAX}", shape.len());
    }
    // Empty axes count as 1 here, so that no product of some of the lengths overflows either.
    match shape.iter().try_fold(dtype.size() as u64, |bytes, &len| bytes.checked_mul(len.max(1))) {
        Some(bytes) if bytes <= i64::MAX as u64 => Ok(if shape.contains(&0) { 0 } else { bytes }),
        _ => bail!(Invalid, "an array of {dtype} with shape {shape:?} has more than 2^63 bytes"),
    }
}

/// A half-open box of an array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    pub start: Dims,
    pub count: Dims,
}

/// Elements that lie side by side in two boxes, with their C-order positions in each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub from: u64,
    pub to: u64,
    pub len: u64,
}

impl Region {
    pub fn new(start: &[u64], count: &[u64]) -> Self {
        Self { start: Dims::from_slice(start), count: Dims::from_slice(count) }
    }

    pub fn whole(shape: &[u64]) -> Self {
        Self { start: smallvec![0; shape.len()], count: Dims::from_slice(shape) }
    }

    pub fn elements(&self) -> u64 {
        self.count.iter().product()
    }

    /// Cuts the box into boxes of at most `elements_max` that follow each other in its C order.
    pub fn slabs(&self, elements_max: u64) -> impl Iterator<Item = Self> + '_ {
        let (mut slab, mut room) = (Dims::from_elem(1, self.count.len()), elements_max.max(1));
        for (axis, &len) in self.count.iter().enumerate().rev() {
            slab[axis] = len.clamp(1, room);
            room = (room / len.max(1)).max(1);
        }
        let across: Dims = self.count.iter().zip(&slab).map(|(len, step)| len.div_ceil(*step)).collect();
        (0..across.iter().product()).map(move |mut nth: u64| {
            let mut part = self.clone();
            for axis in (0..slab.len()).rev() {
                let offset = nth % across[axis] * slab[axis];
                part.start[axis] += offset;
                part.count[axis] = slab[axis].min(self.count[axis] - offset);
                nth /= across[axis];
            }
            part
        })
    }

    pub fn end(&self, axis: usize) -> u64 {
        self.start[axis] + self.count[axis]
    }

    /// Whether the box has the axes of `shape` and lies inside it. The other methods assume so.
    pub fn fits(&self, shape: &[u64]) -> bool {
        self.start.len() == shape.len()
            && self.count.len() == shape.len()
            && (0..shape.len())
                .all(|i| self.start[i].checked_add(self.count[i]).is_some_and(|end| end <= shape[i]))
    }

    /// What two boxes share, if it is not empty.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let mut shared = Self { start: Dims::new(), count: Dims::new() };
        for axis in 0..self.start.len() {
            let start = self.start[axis].max(other.start[axis]);
            let end = self.end(axis).min(other.end(axis));
            if start >= end {
                return None;
            }
            shared.start.push(start);
            shared.count.push(end - start);
        }
        Some(shared)
    }

    /// The smallest box that holds both.
    pub fn hull(&self, other: &Self) -> Self {
        let start: Dims = self.start.iter().zip(&other.start).map(|(a, b)| *a.min(b)).collect();
        let count = (0..start.len()).map(|axis| self.end(axis).max(other.end(axis)) - start[axis]).collect();
        Self { start, count }
    }

    /// The longest runs that copy what `self` shares with `to`, in ascending order in both.
    pub fn runs(&self, to: &Self) -> impl Iterator<Item = Run> {
        let shared = self.intersect(to);
        let mut remaining = 0;
        let mut outer = 0;
        let mut len = 1;
        if let Some(shared) = &shared {
            outer = shared.count.len();
            while outer > 0 {
                outer -= 1;
                len *= shared.count[outer];
                if shared.count[outer] != self.count[outer] || shared.count[outer] != to.count[outer] {
                    break;
                }
            }
            remaining = shared.count[..outer].iter().product();
        }
        let mut at = shared.as_ref().map(|shared| shared.start.clone()).unwrap_or_default();
        (0..remaining).map_while(move |_: u64| {
            let shared = shared.as_ref()?;
            let run = Run { from: self.position(&at), to: to.position(&at), len };
            for axis in (0..outer).rev() {
                at[axis] += 1;
                if at[axis] < shared.end(axis) {
                    break;
                }
                at[axis] = shared.start[axis];
            }
            Some(run)
        })
    }

    fn position(&self, at: &[u64]) -> u64 {
        (0..at.len()).fold(0, |position, axis| position * self.count[axis] + at[axis] - self.start[axis])
    }
}

/// As a NumPy index: `[0:4, 8:16]`.
impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = self.start.iter().zip(&self.count);
        let axes: Vec<_> =
            axes.map(|(&start, &count)| format!("{start}:{}", start as u128 + count as u128)).collect();
        write!(f, "[{}]", axes.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn points(region: &Region) -> Vec<Vec<u64>> {
        (0..region.start.len()).fold(vec![vec![]], |points, axis| {
            let along = |point: &Vec<u64>| -> Vec<_> {
                (region.start[axis]..region.end(axis)).map(|i| [&point[..], &[i]].concat()).collect()
            };
            points.iter().flat_map(along).collect()
        })
    }

    proptest! {
        #[test]
        fn runs_pair_every_shared_point(axes in prop::collection::vec([0..3u64, 0..4u64, 0..3u64, 0..4u64], 0..4)) {
            let column = |i: usize| axes.iter().map(|axis| axis[i]).collect::<Vec<_>>();
            let (a, b) = (Region::new(&column(0), &column(1)), Region::new(&column(2), &column(3)));
            let in_b = points(&b);
            let expected: Vec<_> = (0..).zip(points(&a))
                .filter_map(|(from, point)| Some((from, in_b.iter().position(|p| *p == point)? as u64)))
                .collect();
            let got: Vec<_> = a.runs(&b).flat_map(|run| (0..run.len).map(move |i| (run.from + i, run.to + i))).collect();
            prop_assert_eq!(got, expected);
        }
    }

    #[test]
    fn whole_rows_make_one_run() {
        let (block, wanted) = (Region::new(&[0, 0], &[8, 5]), Region::new(&[2, 0], &[9, 5]));
        assert_eq!(block.runs(&wanted).collect::<Vec<_>>(), [Run { from: 10, to: 0, len: 30 }]);
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(byte_count(DType::Float64, &[1 << 40, 0, 1 << 40]).is_err());
        assert_eq!(byte_count(DType::Float64, &[]), Ok(8));
        assert!(!Region::new(&[u64::MAX], &[2]).fits(&[4]));
    }

    proptest! {
        #[test]
        fn slabs_follow_each_other_through_their_box(
            axes in prop::collection::vec((0..4u64, 0..6u64), 0..4),
            elements_max in 1..40u64,
        ) {
            let (start, count): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            let (region, mut next) = (Region::new(&start, &count), 0);
            for slab in region.slabs(elements_max) {
                prop_assert!((1..=elements_max).contains(&slab.elements()));
                for run in slab.runs(&region) {
                    prop_assert_eq!(run.to, next);
                    next += run.len;
                }
            }
            prop_assert_eq!(next, region.elements());
        }
    }
}
