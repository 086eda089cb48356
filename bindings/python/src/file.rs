use std::time::UNIX_EPOCH;

use millpond::FileInfo;
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    array::Array,
    call::{Handle, blocking, quietly},
};

/// A longer read first asks how much there is, so that it allocates no more.
const BLIND_READ_BYTES_MAX: u64 = 1 << 20;

/// The size, the permissions, nanoseconds since 1970, and whether it is buffered and being written.
pub type Info = (u64, u32, i128, bool, bool);

pub fn info(info: FileInfo) -> Info {
    let since = info.modified.duration_since(UNIX_EPOCH);
    let modified =
        since.map_or_else(|before| -(before.duration().as_nanos() as i128), |since| since.as_nanos() as i128);
    (info.size, info.permissions, modified, info.buffered, info.writing)
}

#[pyclass(frozen, module = "millpond._native")]
pub struct File(pub Handle<millpond::File>);

#[pymethods]
impl File {
    fn read<'py>(&self, py: Python<'py>, mut len: u64, offset: u64) -> PyResult<Bound<'py, PyBytes>> {
        if len > BLIND_READ_BYTES_MAX {
            len = len.min(blocking(py, || self.0.info())?.size.saturating_sub(offset));
        }
        let mut filled = 0;
        let bytes = PyBytes::new_with(py, len as usize, |out| {
            blocking(py, || self.0.read_at(out, offset)).map(|len| filled = len)
        })?;
        Ok(if filled as u64 == len { bytes } else { PyBytes::new(py, &bytes.as_bytes()[..filled]) })
    }

    fn read_into(&self, py: Python<'_>, out: &Bound<'_, PyAny>, offset: u64) -> PyResult<usize> {
        let mut out = Array::new(out, "uint8")?;
        let out = out.bytes_mut()?;
        blocking(py, || self.0.read_at(out, offset))
    }

    /// With no offset it appends.
    fn write(&self, py: Python<'_>, data: &Bound<'_, PyAny>, offset: Option<u64>) -> PyResult<usize> {
        let data = Array::new(data, "uint8")?;
        let data = data.bytes()?;
        blocking(py, || offset.map_or_else(|| self.0.append(data), |offset| self.0.write_at(data, offset)))?;
        Ok(data.len())
    }

    fn set_len(&self, py: Python<'_>, len: u64) -> PyResult<()> {
        blocking(py, || self.0.set_len(len))
    }

    fn info(&self, py: Python<'_>) -> PyResult<Info> {
        blocking(py, || self.0.info()).map(info)
    }

    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.sync())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.close())
    }

    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        quietly(py, || self.0.abandon())
    }
}
