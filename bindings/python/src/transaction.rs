use std::path::PathBuf;

use millpond::Claim;
use pyo3::prelude::*;

use crate::{
    call::{self, Handle, blocking},
    file::File,
    read::Step,
    store::Stream,
    table::Table,
    write::{self, Writer},
};

#[pyclass(frozen, module = "millpond._native")]
pub struct Transaction(pub Handle<millpond::Transaction>);

#[pymethods]
impl Transaction {
    fn write(&self, py: Python<'_>, stream: &Stream, number: u64) -> PyResult<Writer> {
        blocking(py, || self.0.write(&stream.0, number)).map(Writer::new)
    }

    fn table(&self, py: Python<'_>, table: &Table) -> PyResult<Table> {
        Ok(Table(blocking(py, || self.0.table(&table.0))?.into()))
    }

    fn file(&self, py: Python<'_>, name: PathBuf) -> PyResult<File> {
        Ok(File(blocking(py, || self.0.file(name))?.into()))
    }

    fn claim(
        &self,
        py: Python<'_>,
        stream: &Stream,
        name: &str,
        until_finish: bool,
        timeout: Option<&str>,
    ) -> PyResult<Option<Step>> {
        let step = blocking(py, || {
            let mut claim = Claim::new().name(name).until_finish(until_finish);
            if let Some(timeout) = call::duration(timeout)? {
                claim = claim.timeout(timeout);
            }
            self.0.claim(&stream.0, &claim)
        })?;
        Ok(step.map(Step::new))
    }

    fn remove(&self, py: Python<'_>, step: &Step) -> PyResult<()> {
        blocking(py, || self.0.remove(&step.0))
    }

    fn add_service(&self, py: Python<'_>, name: &str, address: &str) -> PyResult<()> {
        blocking(py, || self.0.add_service(name, address))
    }

    fn retire_service(&self, py: Python<'_>, name: &str, address: &str) -> PyResult<()> {
        blocking(py, || self.0.retire_service(name, address))
    }

    fn add_server(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        blocking(py, || self.0.add_server(id))
    }

    fn retire_server(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        blocking(py, || self.0.retire_server(id))
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.0.commit())
    }

    fn abort(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        blocking(py, || self.0.abort(reason))
    }

    fn wait(&self, py: Python<'_>, until: u8, timeout: Option<&str>) -> PyResult<()> {
        blocking(py, || self.0.wait(write::until(until), call::duration(timeout)?))
    }

    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        blocking(py, || Ok(self.0.done()))
    }
}
