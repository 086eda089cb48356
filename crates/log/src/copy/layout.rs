//! An array's strides in their simplest form, and the choice of how to copy it.

use std::mem::MaybeUninit;

use millpond_model::{DType, Result, bail};
use smallvec::{SmallVec, smallvec};

use super::{
    LINE_BYTES, Stores,
    walk::{Axis, Walk, tiled_axis},
};

/// Shorter rows are gathered in the cache first, so that whole lines can be streamed.
const LONG_ROW_BYTES_MIN: usize = 256;
const STAGE_BYTES: usize = 2 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// Slowest first, at least one, and none that could be merged with the next.
    axes: SmallVec<[Axis; 4]>,
    element_bytes: usize,
    /// The bytes to reverse together: 1 for a little-endian array.
    word_bytes: usize,
}

impl Layout {
    #[inline]
    pub fn dense(dtype: DType, bytes: u64) -> Self {
        let size = dtype.size();
        let axis =
            Axis { len: bytes as usize >> size.trailing_zeros(), stride: size as isize, dense_stride: size };
        Self { axes: smallvec![axis], element_bytes: size, word_bytes: 1 }
    }

    /// For an array that has elements, and whose size `byte_count` has accepted.
    pub fn strided(dtype: DType, shape: &[u64], strides: &[isize]) -> Result<Self> {
        let reach = |(&len, stride): (&u64, &isize)| (len - 1).saturating_mul(stride.unsigned_abs() as u64);
        if shape.iter().zip(strides).map(reach).fold(0, u64::saturating_add) > isize::MAX as u64 / 2 {
            bail!(Invalid, "an array with shape {shape:?} and strides {strides:?} is larger than any memory");
        }
        let mut axes = SmallVec::<[Axis; 4]>::new();
        let mut dense_stride = dtype.size();
        for (&len, &stride) in shape.iter().zip(strides).rev().filter(|(len, _)| **len > 1) {
            match axes.last_mut() {
                Some(inner) if inner.stride * inner.len as isize == stride => inner.len *= len as usize,
                _ => axes.push(Axis { len: len as usize, stride, dense_stride }),
            }
            dense_stride *= len as usize;
        }
        if axes.is_empty() {
            return Ok(Self::dense(dtype, dtype.size() as u64));
        }
        axes.reverse();
        Ok(Self { axes, element_bytes: dtype.size(), word_bytes: 1 })
    }

    pub fn swap_words_of(&mut self, dtype: DType) {
        self.word_bytes = dtype.word_size();
    }

    /// The bytes that lie in memory as they do in the dense form, if a row's do.
    #[inline]
    fn plain_row_bytes(&self) -> Option<usize> {
        let row = self.axes[self.axes.len() - 1];
        (self.word_bytes == 1 && row.stride == self.element_bytes as isize)
            .then(|| row.len * self.element_bytes)
    }

    #[inline]
    fn is_dense(&self) -> bool {
        self.axes.len() == 1 && self.plain_row_bytes().is_some()
    }

    pub fn is_transposed(&self) -> bool {
        tiled_axis(&self.axes).is_some()
    }

    pub fn has_long_rows(&self) -> bool {
        self.plain_row_bytes().is_some_and(|bytes| bytes >= LONG_ROW_BYTES_MIN)
    }

    /// A length near `bytes`, such that a piece from dense byte `start` on ends with a row or a cache line.
    /// Two pieces that shared a line could not stream it. For arrays with long rows.
    pub fn piece_ending_on_line(&self, first: *const u8, start: usize, bytes: usize) -> usize {
        let (mut address, mut rest) = (first.addr(), start);
        let (row, outer) = self.axes.split_last().expect("there is an axis");
        for axis in outer {
            address = address.wrapping_add_signed((rest / axis.dense_stride) as isize * axis.stride);
            rest %= axis.dense_stride;
        }
        let past_line = ((address + rest) % LINE_BYTES) & !(self.element_bytes - 1);
        match row.len * self.element_bytes {
            row_bytes if row_bytes <= 2 * bytes => 4 * bytes / row_bytes * row_bytes - rest,
            row_bytes => (bytes - past_line).min(row_bytes - rest),
        }
    }

    /// Copies dense bytes `start..start + len` of the array at `first` to `to`.
    ///
    /// # Safety
    /// The range is inside the array, the two sides are valid and apart, and `stores.finish` follows.
    #[inline]
    pub unsafe fn gather(&self, first: *const u8, start: usize, to: *mut u8, len: usize, stores: Stores) {
        // SAFETY: the caller's promise. Gathering only reads the array.
        unsafe {
            if len == 0 {
            } else if self.is_dense() {
                stores.copy(to, first.add(start), len);
            } else if stores == Stores::Streamed && !self.has_long_rows() && !self.is_transposed() {
                self.gather_staged(first, start, to, len);
            } else {
                self.walk::<true>(first.cast_mut(), start, to, len, stores);
            }
        }
    }

    unsafe fn gather_staged(&self, first: *const u8, start: usize, to: *mut u8, len: usize) {
        let mut stage = MaybeUninit::<[u8; STAGE_BYTES]>::uninit();
        let stage = stage.as_mut_ptr().cast();
        let mut done = 0;
        while done < len {
            let past_line = ((to.addr() + done) % LINE_BYTES) & !(self.element_bytes - 1);
            let piece = (STAGE_BYTES - past_line).min(len - done);
            // SAFETY: the piece is inside `gather`'s range, and fits the stage, which is filled first.
            unsafe {
                self.walk::<true>(first.cast_mut(), start + done, stage, piece, Stores::Cached);
                Stores::Streamed.copy(to.add(done), stage, piece);
            }
            done += piece;
        }
    }

    /// The reverse of [`gather`](Self::gather).
    ///
    /// # Safety
    /// As for `gather`.
    pub unsafe fn scatter(&self, first: *mut u8, start: usize, from: *const u8, len: usize, stores: Stores) {
        // SAFETY: the caller's promise. Scattering only reads the dense side.
        unsafe {
            if len == 0 {
            } else if self.is_dense() {
                stores.copy(first.add(start), from, len);
            } else {
                let stores = if self.has_long_rows() { stores } else { Stores::Cached };
                self.walk::<false>(first, start, from.cast_mut(), len, stores);
            }
        }
    }

    /// Scatters `from` with streamed stores and returns its CRC32C, if one kernel can do both here.
    ///
    /// # Safety
    /// As for `gather`.
    #[cfg(target_arch = "x86_64")]
    pub unsafe fn scatter_summed(&self, first: *mut u8, start: usize, from: &[u8]) -> Option<u32> {
        // SAFETY: the caller's promise, and a dense array's bytes lie in their order.
        self.is_dense().then(|| unsafe { super::summed::copy(first.add(start), from) })?
    }

    unsafe fn walk<const GATHER: bool>(
        &self,
        first: *mut u8,
        start: usize,
        dense: *mut u8,
        len: usize,
        stores: Stores,
    ) {
        assert!((start | len) & (self.element_bytes - 1) == 0, "a copy must not split an element");
        macro_rules! by_size {
            ($(($size:literal, $word:literal)),*) => {
                match (self.element_bytes, self.word_bytes) {
                    // SAFETY: the promise made to `gather` or `scatter`.
                    $(($size, $word) => unsafe {
                        Walk::<GATHER, $size, $word> { stores }.range(&self.axes, first, start, dense, len)
                    },)*
                    sizes => unreachable!("no element type has the sizes {sizes:?}"),
                }
            };
        }
        by_size!((1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (2, 2), (4, 4), (8, 8), (8, 4), (16, 8));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_that_continue_each_other_are_merged() {
        let lens = |shape: &[u64], strides: &[isize]| -> Vec<usize> {
            Layout::strided(DType::Float64, shape, strides)
                .unwrap()
                .axes
                .iter()
                .map(|axis| axis.len)
                .collect()
        };
        assert_eq!(lens(&[2, 1, 3, 4], &[96, 7, 32, 8]), [24]);
        assert_eq!(lens(&[2, 3, 4], &[-96, -32, -8]), [24]);
        assert_eq!(lens(&[2, 3, 4], &[200, 32, 8]), [2, 12]);
        assert!(Layout::strided(DType::Float64, &[3, 3], &[isize::MAX, 8]).is_err());
    }
}
