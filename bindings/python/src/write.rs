use millpond::{Json, Layout, Party, Until};
use pyo3::{prelude::*, pybacked::PyBackedStr};

use crate::{
    array::Array,
    call::{self, Handle, blocking},
};

/// A [`Layout`] that owns its parts.
#[derive(FromPyObject)]
struct Placement<'py>(
    /// Whether to append.
    bool,
    /// The shape.
    Option<Vec<u64>>,
    /// The start.
    Option<Vec<u64>>,
    /// The fill value's little-endian bytes.
    Option<Bound<'py, pyo3::types::PyBytes>>,
    /// The names of the dimensions.
    Option<Vec<PyBackedStr>>,
);

impl Placement<'_> {
    fn with_layout<T>(&self, f: impl FnOnce(Layout) -> T) -> T {
        let Self(append, shape, start, fill, dims) = self;
        let dims: Option<Vec<&str>> = dims.as_ref().map(|dims| dims.iter().map(|dim| &**dim).collect());
        let mut layout = if *append { Layout::new().append() } else { Layout::new() };
        if let Some(shape) = shape {
            layout = layout.shape(shape);
        }
        if let Some(start) = start {
            layout = layout.start(start);
        }
        if let Some(fill) = fill {
            layout = layout.fill(fill.as_bytes());
        }
        if let Some(dims) = &dims {
            layout = layout.dims(dims);
        }
        f(layout)
    }
}

/// Who takes part in a sub-transaction.
#[derive(FromPyObject)]
enum Members {
    Count(u32),
    Ranks(Vec<u32>),
}

/// `stage` is 0 for copied, 1 for committed and 2 for drained.
pub fn until(stage: u8) -> Until {
    match stage {
        0 => Until::Copied,
        1 => Until::Committed,
        _ => Until::Drained,
    }
}

#[pyclass(frozen, module = "millpond._native")]
pub struct Writer(Handle<millpond::Writer>);

impl Writer {
    pub fn new(writer: millpond::Writer) -> Self {
        Self(writer.into())
    }
}

#[pymethods]
impl Writer {
    fn put(
        &self,
        name: &str,
        array: &Bound<'_, PyAny>,
        dtype: &str,
        placement: Placement<'_>,
        copy: bool,
    ) -> PyResult<()> {
        let py = array.py();
        let array = Array::new(array, dtype)?;
        placement.with_layout(|layout| {
            if !copy {
                return array.put_later(&self.0, name, layout);
            }
            let view = array.view()?;
            blocking(py, || self.0.put(name, &view, layout))
        })
    }

    fn reserve(
        &self,
        py: Python<'_>,
        name: &str,
        dtype: &str,
        count: Vec<u64>,
        placement: Placement<'_>,
    ) -> PyResult<Reserved> {
        let reserved = placement
            .with_layout(|layout| blocking(py, || self.0.reserve(name, dtype.parse()?, &count, layout)))?;
        Ok(Reserved(reserved.into()))
    }

    fn sub(&self, py: Python<'_>, name: &str, members: Members, optional: bool) -> PyResult<Self> {
        let party = match members {
            Members::Count(count) => Party::Count(count),
            Members::Ranks(ranks) => Party::Ranks(ranks),
        };
        blocking(py, || self.0.sub(name, party, optional)).map(Self::new)
    }

    fn set_attr(&self, py: Python<'_>, name: &str, json: &str) -> PyResult<()> {
        blocking(py, || self.0.set_attr(name, Json::parse(json)?))
    }

    fn remove_attr(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        blocking(py, || self.0.remove_attr(name))
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.commit())
    }

    fn abort(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        blocking(py, || self.0.abort(reason))
    }

    fn wait(&self, py: Python<'_>, until: u8, timeout: Option<&str>) -> PyResult<()> {
        blocking(py, || self.0.wait(self::until(until), call::duration(timeout)?))
    }

    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        blocking(py, || Ok(self.0.done()))
    }
}

#[pyclass(frozen, module = "millpond._native")]
pub struct Reserved(Handle<millpond::Reserved>);

#[pymethods]
impl Reserved {
    fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }
}
