//! Borrowed arrays of any layout.
#![allow(unsafe_code)]

use std::{fmt, marker::PhantomData, ptr, slice};

use crc_fast::{CrcAlgorithm, Digest};
use millpond_model::{DType, Dims, Element, Result, bail, byte_count};

use crate::{
    copy::{Layout, Stores, expect_next},
    crc32c,
};

/// A verified read copies this much, then checksums it while it is in the nearest cache and the stores
/// are still on their way to memory.
const PIPELINE_BYTES: usize = 2 << 10;

#[derive(Clone)]
struct Array {
    first: *mut u8,
    dtype: DType,
    shape: Dims,
    bytes: u64,
    layout: Layout,
}

impl Array {
    #[inline]
    fn new(first: *mut u8, dtype: DType, shape: &[u64], strides_bytes: Option<&[isize]>) -> Result<Self> {
        let bytes = byte_count(dtype, shape)?;
        if first.is_null() && bytes > 0 {
            bail!(Invalid, "the data of an array with shape {shape:?} is a null pointer");
        }
        let layout = match strides_bytes {
            Some(strides) if strides.len() != shape.len() => {
                bail!(
                    Invalid,
                    "an array with shape {shape:?} has {} strides; give one for each axis",
                    strides.len()
                )
            }
            Some(strides) if bytes > 0 => Layout::strided(dtype, shape, strides)?,
            _ => Layout::dense(dtype, bytes),
        };
        Ok(Self { first, dtype, shape: Dims::from_slice(shape), bytes, layout })
    }

    fn in_slice(first: *mut u8, bytes: usize, dtype: DType, shape: &[u64]) -> Result<Self> {
        let array = Self::new(first, dtype, shape, None)?;
        if array.bytes != bytes as u64 {
            bail!(
                Invalid,
                "an array of {dtype} with shape {shape:?} has {} bytes, but {bytes} were given",
                array.bytes
            );
        }
        Ok(array)
    }

    #[inline]
    fn check_range(&self, start: u64, len: usize) {
        assert!(start <= self.bytes && len as u64 <= self.bytes - start, "bytes outside the array");
    }
}

/// An array to read from: borrowed memory with an element type, a shape and any strides.
///
/// ```
/// # use millpond_log::ArrayView;
/// let field = vec![0.0f64; 6];
/// let view = ArrayView::new(&field, &[2, 3])?;
/// assert_eq!((view.shape(), view.byte_count()), (&[2, 3][..], 48));
/// # Ok::<(), millpond_model::Error>(())
/// ```
#[derive(Clone)]
pub struct ArrayView<'a> {
    array: Array,
    data: PhantomData<&'a [u8]>,
}

/// An array to write to: borrowed memory with an element type, a shape and any strides.
/// What lies between its elements, such as a halo, is never touched.
pub struct ArrayViewMut<'a> {
    array: Array,
    data: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a shared borrow of plain bytes.
unsafe impl Send for ArrayView<'_> {}
// SAFETY: as above.
unsafe impl Sync for ArrayView<'_> {}
// SAFETY: it stands for an exclusive borrow of plain bytes.
unsafe impl Send for ArrayViewMut<'_> {}

macro_rules! both_views {
    ($($view:ident),*) => {$(
        impl $view<'_> {
            fn of(array: Array) -> Self {
                Self { array, data: PhantomData }
            }

            /// Says that the elements in memory are big-endian. They are swapped as they are copied.
            pub fn big_endian(mut self) -> Self {
                self.array.layout.swap_words_of(self.array.dtype);
                self
            }

            /// The element type.
            pub fn dtype(&self) -> DType {
                self.array.dtype
            }

            /// The length of each axis, slowest first. A scalar has none.
            pub fn shape(&self) -> &[u64] {
                &self.array.shape
            }

            /// The size of all the elements, without any gaps between them.
            pub fn byte_count(&self) -> u64 {
                self.array.bytes
            }
        }

        impl fmt::Debug for $view<'_> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({} {:?})", stringify!($view), self.dtype(), self.shape())
            }
        }
    )*};
}

both_views!(ArrayView, ArrayViewMut);

impl<'a> ArrayView<'a> {
    /// `data` as an array in C order. It must have exactly the elements that `shape` needs.
    pub fn new<T: Element>(data: &'a [T], shape: &[u64]) -> Result<Self> {
        Array::in_slice(data.as_ptr().cast_mut().cast(), size_of_val(data), T::DTYPE, shape).map(Self::of)
    }

    /// Like [`new`](Self::new), for any element type, such as bool or bfloat16. No alignment is needed.
    pub fn from_bytes(data: &'a [u8], dtype: DType, shape: &[u64]) -> Result<Self> {
        Array::in_slice(data.as_ptr().cast_mut(), data.len(), dtype, shape).map(Self::of)
    }

    /// One value, as an array with no axes.
    pub fn scalar<T: Element>(value: &'a T) -> Self {
        Self::new(slice::from_ref(value), &[]).expect("no axes make one element")
    }

    /// An array whose element `[0, 0, …]` is at `first`. Strides may be negative, zero or unaligned, and
    /// `None` means C order.
    ///
    /// # Safety
    /// Every element must be readable, and must not change, for as long as `'a`.
    #[inline]
    pub unsafe fn from_raw(
        first: *const u8,
        dtype: DType,
        shape: &[u64],
        strides_bytes: Option<&[isize]>,
    ) -> Result<Self> {
        Array::new(first.cast_mut(), dtype, shape, strides_bytes).map(Self::of)
    }

    /// Fills `to` with the little-endian bytes in C order, from byte `from_byte` of them on.
    #[doc(hidden)]
    pub fn load(&self, from_byte: u64, to: &mut [u8]) {
        // SAFETY: an exclusive borrow is writable and overlaps nothing.
        unsafe { self.gather(from_byte, to.as_mut_ptr(), to.len()) }
    }

    /// # Safety
    /// `len` bytes at `to` are writable, and are no part of the array.
    #[inline]
    pub(crate) unsafe fn gather(&self, from_byte: u64, to: *mut u8, len: usize) {
        let array = &self.array;
        array.check_range(from_byte, len);
        let stores = Stores::choose(array.bytes, len);
        // SAFETY: the range is inside the array, whose constructor vouches for its memory.
        unsafe { array.layout.gather(array.first, from_byte as usize, to, len, stores) };
        stores.finish();
        expect_next(to.wrapping_add(len), len);
    }
}

impl<'a, T: Element> From<&'a [T]> for ArrayView<'a> {
    /// An array with one axis.
    fn from(data: &'a [T]) -> Self {
        Self::new(data, &[data.len() as u64]).expect("a slice fits its own length")
    }
}

impl<'a> ArrayViewMut<'a> {
    /// `data` as an array in C order. It must have exactly the elements that `shape` needs.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[u64]) -> Result<Self> {
        let bytes = size_of_val(data);
        Array::in_slice(data.as_mut_ptr().cast(), bytes, T::DTYPE, shape).map(Self::of)
    }

    /// Like [`new`](Self::new), for any element type, such as bool or bfloat16. No alignment is needed.
    pub fn from_bytes(data: &'a mut [u8], dtype: DType, shape: &[u64]) -> Result<Self> {
        Array::in_slice(data.as_mut_ptr(), data.len(), dtype, shape).map(Self::of)
    }

    /// One value, as an array with no axes.
    pub fn scalar<T: Element>(value: &'a mut T) -> Self {
        Self::new(slice::from_mut(value), &[]).expect("no axes make one element")
    }

    /// An array whose element `[0, 0, …]` is at `first`. Strides may be negative, zero or unaligned, and
    /// `None` means C order.
    ///
    /// # Safety
    /// Every element must be writable, and used through this view alone, for as long as `'a`.
    pub unsafe fn from_raw(
        first: *mut u8,
        dtype: DType,
        shape: &[u64],
        strides_bytes: Option<&[isize]>,
    ) -> Result<Self> {
        Array::new(first, dtype, shape, strides_bytes).map(Self::of)
    }

    /// Sets whole elements from little-endian `bytes`, from byte `to_byte` of the C order on.
    #[doc(hidden)]
    pub fn store(&mut self, to_byte: u64, bytes: &[u8]) {
        let stores = Stores::choose(self.array.bytes, bytes.len());
        self.scatter(to_byte, bytes, stores);
        stores.finish();
    }

    /// Sets every element to one little-endian value.
    #[doc(hidden)]
    pub fn fill(&mut self, element: &[u8]) {
        assert_eq!(element.len(), self.dtype().size(), "a fill value is one element");
        let pattern = element.repeat(self.array.bytes.min(64 << 10) as usize / element.len());
        for at in (0..self.array.bytes).step_by(pattern.len().max(1)) {
            self.store(at, &pattern[..pattern.len().min((self.array.bytes - at) as usize)]);
        }
    }

    pub(crate) fn is_transposed(&self) -> bool {
        self.array.layout.is_transposed()
    }

    /// Like [`store`](Self::store), and returns the CRC32C of `bytes` from the same pass over memory.
    pub(crate) fn store_and_checksum(&mut self, mut to_byte: u64, bytes: &[u8]) -> u32 {
        let stores = Stores::choose(self.array.bytes, bytes.len());
        if stores == Stores::Cached || !self.array.layout.has_long_rows() {
            let checksum = crc32c(bytes);
            self.store(to_byte, bytes);
            return checksum;
        }
        #[cfg(target_arch = "x86_64")]
        {
            let array = &self.array;
            array.check_range(to_byte, bytes.len());
            // SAFETY: the range is inside the array, whose memory is this view's alone.
            let summed = unsafe { array.layout.scatter_summed(array.first, to_byte as usize, bytes) };
            if let Some(checksum) = summed {
                stores.finish();
                return checksum;
            }
        }
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        let mut rest = bytes;
        while !rest.is_empty() {
            let len =
                self.array.layout.piece_ending_on_line(self.array.first, to_byte as usize, PIPELINE_BYTES);
            let piece;
            (piece, rest) = rest.split_at(len.min(rest.len()));
            self.scatter(to_byte, piece, stores);
            digest.update(piece);
            to_byte += piece.len() as u64;
        }
        stores.finish();
        digest.finalize() as u32
    }

    fn scatter(&mut self, to_byte: u64, bytes: &[u8], stores: Stores) {
        let array = &self.array;
        array.check_range(to_byte, bytes.len());
        // SAFETY: the range is inside the array, whose memory is this view's alone.
        unsafe {
            array.layout.scatter(
                array.first,
                to_byte as usize,
                ptr::from_ref(bytes).cast(),
                bytes.len(),
                stores,
            )
        }
    }
}

impl<'a, T: Element> From<&'a mut [T]> for ArrayViewMut<'a> {
    /// An array with one axis.
    fn from(data: &'a mut [T]) -> Self {
        let shape = [data.len() as u64];
        Self::new(data, &shape).expect("a slice fits its own length")
    }
}
