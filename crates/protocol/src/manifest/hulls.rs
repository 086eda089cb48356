//! Finds the boxes that meet a box among many, in about log n for the decompositions that programs use.

use millpond_model::Region;

/// How many boxes, or hulls of the level below, share a hull.
const FAN_OUT: usize = 16;

/// The boxes in the order of their corners, under a tree of hulls.
pub(super) struct Hulls {
    order: Vec<usize>,
    /// From the bottom up.
    levels: Vec<Vec<Region>>,
}

fn hulls_of<'a, T>(items: &'a [T], region: impl Fn(&'a T) -> &'a Region) -> Vec<Region> {
    let hull = |group: &'a [T]| {
        group[1..].iter().fold(region(&group[0]).clone(), |hull, next| hull.hull(region(next)))
    };
    items.chunks(FAN_OUT).map(hull).collect()
}

impl Hulls {
    /// A scan of so few is as fast.
    pub const BOXES_MIN: usize = 2 * FAN_OUT;

    /// Each box comes with its position.
    pub fn new<'a>(boxes: impl Iterator<Item = (usize, &'a Region)>) -> Self {
        let mut boxes: Vec<_> = boxes.collect();
        boxes.sort_by_key(|(_, region)| &region.start);
        let mut levels = vec![hulls_of(&boxes, |own| own.1)];
        while let Some(top) = levels.last().filter(|top| top.len() > FAN_OUT) {
            levels.push(hulls_of(top, |own| own));
        }
        Self { order: boxes.into_iter().map(|own| own.0).collect(), levels }
    }

    /// Ascending positions, among which are those of all boxes that meet `region`.
    pub fn near(&self, region: &Region) -> Vec<usize> {
        let below = |at: usize| at * FAN_OUT..(at + 1) * FAN_OUT;
        let mut near: Vec<_> = below(0).collect();
        for level in self.levels.iter().rev() {
            let meets = |&at: &usize| level.get(at).is_some_and(|hull| hull.intersect(region).is_some());
            near = near.into_iter().filter(meets).flat_map(below).collect();
        }
        let mut near: Vec<_> = near.into_iter().filter_map(|at| self.order.get(at).copied()).collect();
        near.sort_unstable();
        near
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn misses_no_box(boxes in prop::collection::vec([0..90u64, 0..90u64, 0..9u64, 0..9u64], 1..700)) {
            let regions: Vec<_> = boxes.iter().map(|b| Region::new(&b[..2], &b[2..])).collect();
            let near = Hulls::new(regions.iter().enumerate()).near(&regions[0]);
            let meets = |&at: &usize| regions[at].intersect(&regions[0]).is_some();
            prop_assert!(near.into_iter().filter(meets).eq((0..regions.len()).filter(meets)));
        }
    }

    #[test]
    fn looks_at_few_boxes_of_a_large_grid() {
        let grid: Vec<_> =
            (0..32_768).map(|i| Region::new(&[i % 32, i / 32 % 32, i / 1024], &[1; 3])).collect();
        assert_eq!(Hulls::new(grid.iter().enumerate()).near(&grid[20_000]).len(), FAN_OUT);
    }
}
