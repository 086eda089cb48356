//! A block as C describes it: its place in the global array, and its place in the caller's memory.
//! Up to four axes, nothing here allocates.

use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
};

use millpond::{ArrayView, ArrayViewMut, DType, Layout, Result};
use millpond_model::{Dims, bail, byte_count, error};
use smallvec::{SmallVec, smallvec};

use crate::args::{self, Axes};

/// The header numbers the element types from 1, in this order.
const TYPES: [DType; 15] = {
    use DType::*;
    [
        Bool, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float16, BFloat16, Float32, Float64,
        Complex64, Complex128,
    ]
};

pub fn dtype_of(code: c_int) -> Result<DType> {
    let found = usize::try_from(code).ok().and_then(|code| TYPES.get(code.checked_sub(1)?));
    found.copied().ok_or_else(|| error!(Invalid, "`type` is {code}; give a constant such as MILLPOND_F64"))
}

pub fn code_of(dtype: DType) -> c_int {
    TYPES.iter().position(|known| *known == dtype).expect("the header has every type") as c_int + 1
}

pub struct Block {
    pub dtype: DType,
    /// `None` if the block is the whole array.
    pub shape: Option<Dims>,
    pub start: Dims,
    pub count: Dims,
}

impl Block {
    pub fn new(code: c_int, ndim: c_int, shape: &Axes, start: &Axes, count: &Axes) -> Result<Self> {
        let (dtype, ndim) = (dtype_of(code)?, args::axis_count(ndim)?);
        let start = start.get(ndim, "start")?.unwrap_or_else(|| smallvec![0; ndim]);
        let (shape, count) = match (shape.get(ndim, "shape")?, count.get(ndim, "count")?) {
            _ if ndim == 0 => (None, Dims::new()),
            (shape, Some(count)) => (shape, count),
            (Some(shape), None) => (None, shape),
            (None, None) => return Err(args::null("count")),
        };
        Ok(Self { dtype, shape, start, count })
    }

    pub fn layout(&self) -> Result<Layout<'_>> {
        match &self.shape {
            Some(shape) => Ok(Layout::new().shape(shape).start(&self.start)),
            None if self.start.iter().all(|&index| index == 0) => Ok(Layout::new()),
            None => bail!(Invalid, "`start` is {:?}, which needs both `shape` and `count`", self.start),
        }
    }

    pub fn global_shape(&self) -> &[u64] {
        self.shape.as_ref().unwrap_or(&self.count)
    }
}

/// The elements of a block in the caller's memory.
pub struct Memory {
    first: *mut u8,
    strides_bytes: Option<SmallVec<[isize; 4]>>,
}

impl Memory {
    pub fn dense(block: &Block, data: *const c_void) -> Result<Self> {
        let first = match NonNull::new(data.cast_mut()) {
            Some(data) => data.cast(),
            None if block.count.contains(&0) => NonNull::dangling(),
            None => return Err(args::null("data")),
        };
        Ok(Self { first: first.as_ptr(), strides_bytes: None })
    }

    pub fn with_halo(block: &Block, halo: &Axes, data: *const c_void) -> Result<Self> {
        let mut memory = Self::dense(block, data)?;
        let Some(halo) = halo.get(block.count.len(), "halo")? else { return Ok(memory) };
        let padded: Dims =
            block.count.iter().zip(&halo).map(|(len, halo)| len.saturating_add(2 * halo)).collect();
        // Once this passes, no product below overflows.
        byte_count(block.dtype, &padded)?;
        let mut strides = smallvec![0; padded.len()];
        let mut stride = block.dtype.size() as isize;
        for axis in (0..padded.len()).rev() {
            strides[axis] = stride;
            memory.first = memory.first.wrapping_offset(halo[axis] as isize * stride);
            stride *= padded[axis] as isize;
        }
        Ok(Self { strides_bytes: Some(strides), ..memory })
    }

    pub fn with_strides(block: &Block, strides: &Axes, data: *const c_void) -> Result<Self> {
        let strides = strides.signed(block.count.len());
        let strides_bytes = strides.map(|strides| strides.iter().map(|&stride| stride as isize).collect());
        Ok(Self { strides_bytes, ..Self::dense(block, data)? })
    }

    /// # Safety
    /// The caller's array, which was described with `block`, must be there and unchanged for `'a`.
    pub unsafe fn view<'a>(&self, block: &Block) -> Result<ArrayView<'a>> {
        // SAFETY: passed on to our caller.
        unsafe { ArrayView::from_raw(self.first, block.dtype, &block.count, self.strides_bytes.as_deref()) }
    }

    /// # Safety
    /// The caller's array, which was described with `block`, must be there and otherwise unused for `'a`.
    pub unsafe fn view_mut<'a>(&self, block: &Block) -> Result<ArrayViewMut<'a>> {
        // SAFETY: passed on to our caller.
        unsafe {
            ArrayViewMut::from_raw(self.first, block.dtype, &block.count, self.strides_bytes.as_deref())
        }
    }
}
