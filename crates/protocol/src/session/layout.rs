use millpond_model::{DType, Dims, Region, Result, bail, byte_count, names};

use crate::{
    file::FILE_BYTES_MAX,
    vote::{Declared, Form},
};

/// Where a block lies in its variable, and what else is said about the variable.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout<'a> {
    shape: Option<&'a [u64]>,
    start: Option<&'a [u64]>,
    fill: Option<&'a [u8]>,
    dims: Option<&'a [&'a str]>,
    append: bool,
    range: bool,
}

impl<'a> Layout<'a> {
    /// The block is the whole array.
    pub fn new() -> Self {
        Self::default()
    }

    /// The block is part of a global array of this shape.
    pub fn shape(self, shape: &'a [u64]) -> Self {
        Self { shape: Some(shape), ..self }
    }

    /// Where the block begins in the global array. The default is its origin.
    pub fn start(self, start: &'a [u64]) -> Self {
        Self { start: Some(start), ..self }
    }

    /// Allows holes, which read as this little-endian element.
    pub fn fill(self, element: &'a [u8]) -> Self {
        Self { fill: Some(element), ..self }
    }

    /// Names the axes.
    pub fn dims(self, dims: &'a [&'a str]) -> Self {
        Self { dims: Some(dims), ..self }
    }

    /// Blocks are joined along the first axis, in rank order.
    pub fn append(self) -> Self {
        Self { append: true, ..self }
    }

    /// The block is a range of a file, in a patch.
    #[doc(hidden)]
    pub fn range(start: &'a [u64; 1]) -> Self {
        Self { range: true, ..Self::new().shape(&[FILE_BYTES_MAX]).start(start) }
    }

    pub(super) fn resolve(&self, dtype: DType, count: &[u64]) -> Result<(Declared, Region)> {
        let mut region = Region::whole(count);
        let (form, shape) = match (self.append, self.shape) {
            (true, _) if count.is_empty() => bail!(Invalid, "a scalar has no first axis to append along"),
            (true, None) if self.start.is_none() && self.fill.is_none() => {
                (Form::Appended, [0].into_iter().chain(count[1..].iter().copied()).collect())
            }
            (true, _) => bail!(Invalid, "append takes no shape, start or fill"),
            (false, None) if self.start.is_some() => {
                bail!(Invalid, "start needs shape, the size of the global array")
            }
            (false, None) => (Form::Whole, Dims::from_slice(count)),
            (false, Some(shape)) => {
                byte_count(dtype, shape)?;
                if let Some(start) = self.start {
                    region.start = Dims::from_slice(start);
                }
                if region.start.len() != shape.len() || count.len() != shape.len() {
                    let start = &region.start;
                    bail!(
                        Invalid,
                        "a block of shape {count:?} at {start:?} has other axes than the shape {shape:?}"
                    );
                }
                if !region.fits(shape) {
                    bail!(Invalid, "the block {region} lies outside the shape {shape:?}");
                }
                (if self.range { Form::Ranges } else { Form::Blocks }, Dims::from_slice(shape))
            }
        };
        if let Some(fill) = self.fill.filter(|fill| fill.len() != dtype.size()) {
            bail!(Invalid, "fill has {} bytes, and one {dtype} has {}", fill.len(), dtype.size());
        }
        if let Some(dims) = self.dims {
            if dims.len() != count.len() {
                bail!(Invalid, "dims {dims:?} names {} axes, and the array has {}", dims.len(), count.len());
            }
            dims.iter().try_for_each(|dim| names::check_label("dimension", dim))?;
        }
        let dims = self.dims.map(|dims| dims.iter().map(|&dim| dim.to_owned()).collect());
        Ok((Declared { dtype, form, shape, dims, fill: self.fill.map(<[u8]>::to_vec) }, region))
    }
}
