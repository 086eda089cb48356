//! The loops over a strided array, compiled for each element size, byte order and direction.
//!
//! Every function here needs the same of its caller: the elements that it names are valid on both sides,
//! writable on the side that is written, and the two sides do not overlap.

use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::{LINE_BYTES, Stores, stream::prefetch};

/// A tile's rows are several cache lines long on both sides, and all of it fits the nearest cache.
const TILE_ROWS: usize = 32;
const TILE_ROW_BYTES: usize = 512;

/// How far ahead to prefetch: about as long as memory takes to answer.
const ROWS_AHEAD: usize = 8;
const COLUMNS_AHEAD: isize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub len: usize,
    /// Bytes from one index to the next, in the array and in its dense form.
    pub stride: isize,
    pub dense_stride: usize,
}

/// The axis that is fastest in memory, if that is not the last. Going row by row would then use one
/// element of each cache line.
pub(super) fn tiled_axis(axes: &[Axis]) -> Option<usize> {
    let (row, outer) = axes.split_last()?;
    let moving = outer.iter().enumerate().filter(|(_, axis)| axis.len > 1 && axis.stride != 0);
    let (index, fastest) = moving.min_by_key(|(_, axis)| axis.stride.unsigned_abs())?;
    (fastest.stride.unsigned_abs() < row.stride.unsigned_abs()).then_some(index)
}

/// Copies elements of `SIZE` bytes, reversing each `WORD` bytes: to the dense side if `GATHER`, else from it.
#[derive(Clone, Copy)]
pub(super) struct Walk<const GATHER: bool, const SIZE: usize, const WORD: usize> {
    pub stores: Stores,
}

impl<const GATHER: bool, const SIZE: usize, const WORD: usize> Walk<GATHER, SIZE, WORD> {
    /// Copies dense bytes `start..start + len` of the array, which are at `dense` on the other side.
    pub unsafe fn range(self, axes: &[Axis], array: *mut u8, start: usize, dense: *mut u8, len: usize) {
        let (&outer, inner) = axes.split_first().expect("there is an axis");
        let slab = |index: usize| array.wrapping_offset(index as isize * outer.stride);
        // SAFETY: the parts make up the range: the end of one slab, whole slabs, and the start of one.
        unsafe {
            if inner.is_empty() {
                return self.row(slab(start / SIZE), outer.stride, dense, len / SIZE);
            }
            let (mut index, within) = (start / outer.dense_stride, start % outer.dense_stride);
            let mut done = 0;
            if within > 0 {
                done = len.min(outer.dense_stride - within);
                self.range(inner, slab(index), within, dense, done);
                index += 1;
            }
            let whole = (len - done) / outer.dense_stride;
            if whole > 0 {
                let mut axes = SmallVec::<[Axis; 4]>::from_slice(axes);
                axes[0].len = whole;
                self.whole(axes, slab(index), dense.add(done));
                done += whole * outer.dense_stride;
            }
            if done < len {
                self.range(inner, slab(index + whole), 0, dense.add(done), len - done);
            }
        }
    }

    unsafe fn whole(self, mut axes: SmallVec<[Axis; 4]>, array: *mut u8, dense: *mut u8) {
        let tiled = tiled_axis(&axes);
        let row = axes.pop().expect("there are two axes");
        let column = axes.remove(tiled.unwrap_or(axes.len() - 1));
        // SAFETY: each plane is a part of the caller's elements.
        for_each_plane(&axes, array, dense, &mut |array, dense| unsafe {
            if row.len * SIZE < LINE_BYTES {
                return Self::narrow(column, row, array, dense);
            }
            if tiled.is_some() {
                return self.tiles(column, row, array, dense);
            }
            for i in 0..column.len {
                // A row's ends share their lines with a neighbour, so they are not streamed and must be read.
                if self.stores == Stores::Streamed {
                    let next = i + ROWS_AHEAD;
                    let (array, dense) = (
                        array.wrapping_offset(next as isize * column.stride),
                        dense.wrapping_add(next * column.dense_stride),
                    );
                    prefetch(if GATHER { dense } else { array });
                    prefetch(if GATHER { array } else { array.wrapping_add(row.len * SIZE - 1) });
                }
                self.row(
                    array.offset(i as isize * column.stride),
                    row.stride,
                    dense.add(i * column.dense_stride),
                    row.len,
                );
            }
        });
    }

    #[inline(always)]
    unsafe fn row(self, array: *mut u8, stride: isize, dense: *mut u8, count: usize) {
        // SAFETY: only the row's elements are touched.
        unsafe {
            if stride != SIZE as isize {
                (0..count)
                    .for_each(|i| Self::element(array.offset(i as isize * stride), dense.add(i * SIZE)));
            } else if WORD > 1 {
                // With a constant stride the compiler uses vectors.
                (0..count).for_each(|i| Self::element(array.add(i * SIZE), dense.add(i * SIZE)));
            } else if GATHER {
                self.stores.copy(dense, array, count * SIZE);
            } else {
                self.stores.copy(array, dense, count * SIZE);
            }
        }
    }

    /// Rows of a few elements, such as positions, are too short to loop over. So this goes down the columns.
    #[inline(never)]
    unsafe fn narrow(column: Axis, row: Axis, array: *mut u8, dense: *mut u8) {
        for top in (0..column.len).step_by(TILE_ROWS) {
            for j in 0..row.len {
                for i in top..column.len.min(top + TILE_ROWS) {
                    // SAFETY: the element is inside the plane.
                    unsafe {
                        let array = array.offset(i as isize * column.stride + j as isize * row.stride);
                        Self::element(array, dense.add(i * column.dense_stride + j * SIZE));
                    }
                }
            }
        }
    }

    /// Transposes through a buffer, so that each side's lines are touched once, whatever the strides.
    #[inline(never)]
    unsafe fn tiles(self, column: Axis, row: Axis, array: *mut u8, dense: *mut u8) {
        let mut tile = MaybeUninit::<[[u8; TILE_ROW_BYTES]; TILE_ROWS]>::uninit();
        let tile = tile.as_mut_ptr().cast::<u8>();
        for top in (0..column.len).step_by(TILE_ROWS) {
            for left in (0..row.len).step_by(TILE_ROW_BYTES / SIZE) {
                let (height, width) =
                    (TILE_ROWS.min(column.len - top), (TILE_ROW_BYTES / SIZE).min(row.len - left));
                // SAFETY: the tile is inside the plane and fits the buffer, which is filled before it is read.
                unsafe {
                    let array = array.offset(top as isize * column.stride + left as isize * row.stride);
                    let dense_row = |i: usize| dense.add((top + i) * column.dense_stride + left * SIZE);
                    let tile_row = |i: usize| tile.add(i * TILE_ROW_BYTES);
                    if !GATHER {
                        (0..height)
                            .for_each(|i| Stores::Cached.copy(tile_row(i), dense_row(i), width * SIZE));
                    }
                    for j in 0..width {
                        let array = array.offset(j as isize * row.stride);
                        let ahead = array.wrapping_offset(COLUMNS_AHEAD * row.stride);
                        for i in (0..height).step_by(LINE_BYTES / SIZE).chain([height - 1]) {
                            prefetch(ahead.wrapping_offset(i as isize * column.stride));
                        }
                        for i in 0..height {
                            Self::element(
                                array.offset(i as isize * column.stride),
                                tile_row(i).add(j * SIZE),
                            );
                        }
                    }
                    if GATHER {
                        (0..height).for_each(|i| self.stores.copy(dense_row(i), tile_row(i), width * SIZE));
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn element(array: *mut u8, dense: *mut u8) {
        let (to, from) = if GATHER { (dense, array) } else { (array, dense) };
        macro_rules! swap {
            ($word:ty) => {
                for i in 0..SIZE / WORD {
                    to.cast::<$word>()
                        .add(i)
                        .write_unaligned(from.cast::<$word>().add(i).read_unaligned().swap_bytes());
                }
            };
        }
        // SAFETY: one element is read and one written, with no need of alignment.
        unsafe {
            match WORD {
                2 => swap!(u16),
                4 => swap!(u32),
                8 => swap!(u64),
                _ => to.cast::<[u8; SIZE]>().write(from.cast::<[u8; SIZE]>().read()),
            }
        }
    }
}

/// Calls `f` with both sides' addresses at every index of `axes`.
fn for_each_plane(axes: &[Axis], array: *mut u8, dense: *mut u8, f: &mut dyn FnMut(*mut u8, *mut u8)) {
    let Some((outer, inner)) = axes.split_first() else { return f(array, dense) };
    for i in 0..outer.len {
        let array = array.wrapping_offset(i as isize * outer.stride);
        for_each_plane(inner, array, dense.wrapping_add(i * outer.dense_stride), f);
    }
}
