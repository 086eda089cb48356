use pyo3::prelude::*;

use crate::call::{self, Handle, blocking};

#[pyclass(frozen, module = "millpond._native")]
pub struct Service(pub Handle<millpond::Service>);

#[pymethods]
impl Service {
    fn ready(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.ready())
    }

    fn retiring(&self, py: Python<'_>) -> PyResult<bool> {
        blocking(py, || self.0.retiring())
    }

    fn emptied(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.emptied())
    }

    fn wait_stop(&self, py: Python<'_>, timeout: Option<&str>) -> PyResult<bool> {
        blocking(py, || self.0.wait_stop(call::duration(timeout)?))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.close())
    }
}
