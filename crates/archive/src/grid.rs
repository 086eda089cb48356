//! How an array is cut into chunks.

use std::collections::BTreeSet;

use millpond_model::{Dims, Region, VariableMeta};

pub(crate) const CHUNK_BYTES_MAX: u64 = 16 << 20;
/// The sizes of tile that are tried for a sparse array.
const TILE_BYTES: [u64; 3] = [8 << 20, 512 << 10, 32 << 10];
/// Creating and syncing a file costs about as much as writing this much.
const FILE_COST_BYTES: u64 = 256 << 10;

/// Chunks are numbered in C order.
#[derive(Clone, Copy)]
pub(crate) struct Grid<'a> {
    pub shape: &'a [u64],
    pub chunk: &'a [u64],
}

impl<'a> Grid<'a> {
    fn across(self, axis: usize) -> u64 {
        self.shape[axis].div_ceil(self.chunk[axis])
    }

    pub fn count(self) -> u64 {
        (0..self.shape.len()).map(|axis| self.across(axis)).product()
    }

    pub fn chunk_elements(self) -> u64 {
        self.chunk.iter().product()
    }

    fn position(self, mut index: u64) -> Dims {
        let mut position = Dims::from_elem(0, self.shape.len());
        for axis in (0..self.shape.len()).rev() {
            position[axis] = index % self.across(axis);
            index /= self.across(axis);
        }
        position
    }

    /// A chunk's box, which reaches past the array at its edges.
    pub fn region(self, index: u64) -> Region {
        let start = self.position(index).iter().zip(self.chunk).map(|(at, len)| at * len).collect();
        Region { start, count: Dims::from_slice(self.chunk) }
    }

    /// The part of a chunk that lies in its array.
    pub fn inside(self, index: u64) -> Region {
        let inside = self.region(index).intersect(&Region::whole(self.shape));
        inside.expect("every chunk of the grid holds an element")
    }

    /// Cuts a chunk's box into boxes of at most `elements_max` that follow each other in its file.
    pub fn parts(self, index: u64, elements_max: u64) -> Vec<Region> {
        let (whole, part) = (self.region(index), slab(self.chunk, elements_max));
        let parts = Grid { shape: self.chunk, chunk: &part };
        let in_array = |nth| {
            let mut part = parts.inside(nth);
            part.start.iter_mut().zip(&whole.start).for_each(|(start, origin)| *start += origin);
            part
        };
        (0..parts.count()).map(in_array).collect()
    }

    /// The name of a chunk's file.
    pub fn key(self, index: u64) -> String {
        self.position(index).iter().fold("c".to_owned(), |key, at| format!("{key}.{at}"))
    }

    /// The chunks that a box touches, as a box of the grid.
    fn cells(self, region: &Region) -> Region {
        let mut cells = region.clone();
        for (axis, &len) in self.chunk.iter().enumerate() {
            cells.start[axis] /= len;
            if region.count[axis] > 0 {
                cells.count[axis] = region.end(axis).div_ceil(len) - cells.start[axis];
            }
        }
        cells
    }

    /// The chunks that a box touches, ascending.
    pub fn touched(self, region: &Region) -> impl Iterator<Item = u64> + use<'a> {
        let cells = self.cells(region);
        (0..cells.elements()).map(move |mut nth| {
            let (mut index, mut stride) = (0, 1);
            for axis in (0..self.shape.len()).rev() {
                index += (cells.start[axis] + nth % cells.count[axis]) * stride;
                nth /= cells.count[axis];
                stride *= self.across(axis);
            }
            index
        })
    }

    /// The chunks that get a file, ascending.
    pub fn written(self, variable: &VariableMeta) -> BTreeSet<u64> {
        match variable.fill {
            None => (0..self.count()).collect(),
            Some(_) => variable.blocks.iter().flat_map(|block| self.touched(&block.region)).collect(),
        }
    }
}

/// Slabs, unless the array is mostly holes: then a small block would touch many slabs, and tiles cost less.
pub(crate) fn choose_chunk(variable: &VariableMeta) -> Dims {
    let VariableMeta { shape, blocks, .. } = variable;
    let size = variable.dtype.size() as u64;
    let slab = slab(shape, CHUNK_BYTES_MAX / size);
    let covered = blocks.iter().fold(0, |sum: u64, block| sum.saturating_add(block.region.elements()));
    if variable.fill.is_none() || covered >= shape.iter().product::<u64>() / 4 {
        return slab;
    }
    let cost = |chunk: &Dims| {
        let grid = Grid { shape, chunk };
        let files: u128 = blocks.iter().map(|block| u128::from(grid.cells(&block.region).elements())).sum();
        files.min(grid.count().into()) * u128::from(grid.chunk_elements() * size + FILE_COST_BYTES)
    };
    let tiles = TILE_BYTES.into_iter().map(|bytes| tile(shape, bytes / size));
    tiles.fold(slab, |best, tile| if cost(&tile) < cost(&best) { tile } else { best })
}

/// The largest chunk that is contiguous in C order and cuts its axis into nearly equal parts.
fn slab(shape: &[u64], elements_max: u64) -> Dims {
    let mut chunk = Dims::from_elem(1, shape.len());
    let mut room = elements_max;
    for (axis, &len) in shape.iter().enumerate().rev() {
        let len = len.max(1);
        chunk[axis] = len.div_ceil(len.div_ceil(room));
        if chunk[axis] < len {
            break;
        }
        room /= len;
    }
    chunk
}

/// A chunk that is about as long on each axis.
fn tile(shape: &[u64], elements_max: u64) -> Dims {
    let mut chunk: Dims = shape.iter().map(|&len| len.max(1)).collect();
    while chunk.iter().product::<u64>() > elements_max {
        if let Some(longest) = chunk.iter_mut().rev().max() {
            *longest = longest.div_ceil(2);
        }
    }
    chunk
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn slabs_hold_whole_rows_where_they_fit() {
        assert_eq!(slab(&[8192, 8192], 2 << 20)[..], [256, 8192]);
        assert_eq!(slab(&[3, (2 << 20) + 2], 2 << 20)[..], [1, (1 << 20) + 1]);
        assert_eq!(slab(&[0, 5], 2 << 20)[..], [1, 5]);
        assert!(slab(&[], 2 << 20).is_empty());
    }

    proptest! {
        #[test]
        fn parts_follow_each_other_through_their_chunk(
            axes in prop::collection::vec([1..9u64, 1..6u64], 0..4),
            elements_max in 1..40u64,
        ) {
            let column = |i: usize| axes.iter().map(|axis| axis[i]).collect::<Vec<_>>();
            let grid = Grid { shape: &column(0), chunk: &column(1) };
            let (last, mut next) = (grid.count() - 1, 0);
            for part in grid.parts(last, elements_max) {
                prop_assert!(part.elements() <= elements_max);
                for run in part.runs(&grid.region(last)) {
                    prop_assert_eq!(run.to, next);
                    next += run.len;
                }
            }
            prop_assert_eq!(next, grid.chunk_elements());
        }

        #[test]
        fn touched_chunks_are_those_that_intersect(
            axes in prop::collection::vec([0..4u64, 0..5u64, 0..3u64], 0..4),
            elements_max in 1..40u64,
        ) {
            let column = |i: usize| axes.iter().map(|axis| axis[i]).collect::<Vec<_>>();
            let shape: Vec<u64> = axes.iter().map(|axis| axis.iter().sum()).collect();
            let region = Region::new(&column(0), &column(1));
            for chunk in [slab(&shape, elements_max), tile(&shape, elements_max)] {
                let grid = Grid { shape: &shape, chunk: &chunk };
                prop_assert!((1..=elements_max).contains(&grid.chunk_elements()));
                let expected = (0..grid.count()).filter(|&index| grid.region(index).intersect(&region).is_some());
                prop_assert_eq!(grid.touched(&region).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
            }
        }
    }
}
