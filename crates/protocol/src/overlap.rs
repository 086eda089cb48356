//! Finds two boxes that overlap among many, in about n log n for the decompositions that programs use.

use millpond_model::Region;

/// The positions of two overlapping boxes, the lower first.
pub fn find(regions: &[&Region]) -> Option<(usize, usize)> {
    let mut work = vec![(0..regions.len()).filter(|&i| regions[i].elements() > 0).collect::<Vec<_>>()];
    while let Some(set) = work.pop() {
        match split(regions, &set) {
            Some(halves) => work.extend(halves),
            None => {
                for (n, &a) in set.iter().enumerate() {
                    if let Some(&b) =
                        set[n + 1..].iter().find(|&&b| regions[a].intersect(regions[b]).is_some())
                    {
                        return Some((a, b));
                    }
                }
            }
        }
    }
    None
}

/// Cuts space by a plane, if that saves comparisons. A box that the plane crosses goes to both sides.
fn split(regions: &[&Region], set: &[usize]) -> Option<[Vec<usize>; 2]> {
    if set.len() <= 8 {
        return None;
    }
    let pairs = |count: usize| (count as u128).pow(2);
    let cuts = (0..regions[set[0]].start.len()).flat_map(|axis| {
        let mut starts: Vec<u64> = set.iter().map(|&i| regions[i].start[axis]).collect();
        let median = *starts.select_nth_unstable(set.len() / 2).1;
        let above = starts.iter().copied().filter(|&start| start > median).min();
        [Some(median), above].into_iter().flatten().map(move |at| {
            let side =
                |keep: &dyn Fn(&Region) -> bool| set.iter().copied().filter(|&i| keep(regions[i])).collect();
            [side(&|region| region.start[axis] < at), side(&|region| region.end(axis) > at)]
        })
    });
    let cost = |halves: &[Vec<usize>; 2]| pairs(halves[0].len()) + pairs(halves[1].len());
    cuts.min_by_key(cost).filter(|halves| cost(halves) < pairs(set.len()) / 8 * 7)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_comparing_all_pairs(boxes in prop::collection::vec([0..60u64, 0..60u64, 0..5u64, 0..5u64], 0..60)) {
            let regions: Vec<_> = boxes.iter().map(|b| Region::new(&b[..2], &b[2..])).collect();
            let overlap = |a: usize, b: usize| regions[a].intersect(&regions[b]).is_some();
            match find(&regions.iter().collect::<Vec<_>>()) {
                Some((a, b)) => prop_assert!(a < b && overlap(a, b)),
                None => prop_assert!((0..regions.len()).all(|a| (0..a).all(|b| !overlap(a, b)))),
            }
        }
    }

    #[test]
    fn finds_the_one_overlap_in_a_large_grid() {
        let mut grid: Vec<_> =
            (0..32_768).map(|i| Region::new(&[i % 32, i / 32 % 32, i / 1024], &[1; 3])).collect();
        assert_eq!(find(&grid.iter().collect::<Vec<_>>()), None);
        grid[20_000].count[0] = 2;
        assert_eq!(find(&grid.iter().collect::<Vec<_>>()), Some((20_000, 20_001)));
    }
}
