use millpond::Region;
use pyo3::prelude::*;

use crate::{
    array::Array,
    call::{Handle, blocking, exception, quietly},
};

/// A box's start and count.
type Corners = (Vec<u64>, Vec<u64>);

fn corners(region: &Region) -> Corners {
    (region.start.to_vec(), region.count.to_vec())
}

#[pyclass(frozen, module = "millpond._native")]
pub struct Follower(Handle<millpond::Follower>);

impl Follower {
    pub fn new(follower: millpond::Follower) -> Self {
        Self(follower.into())
    }
}

#[pymethods]
impl Follower {
    fn next_step(&self, py: Python<'_>) -> PyResult<Option<Step>> {
        Ok(blocking(py, || self.0.next_step())?.map(Step::new))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        quietly(py, || self.0.close())
    }
}

#[pyclass(frozen, module = "millpond._native")]
pub struct Step(pub Handle<millpond::Step>);

impl Step {
    pub fn new(step: millpond::Step) -> Self {
        Self(step.into())
    }
}

#[pymethods]
impl Step {
    fn number(&self) -> u64 {
        self.0.number()
    }

    fn ranks(&self) -> u32 {
        self.0.ranks()
    }

    /// The sub-transactions and the ranks.
    fn missing(&self) -> (Vec<String>, Vec<u32>) {
        (self.0.missing().subs.clone(), self.0.missing().ranks.clone())
    }

    /// Each attribute's name and JSON text.
    fn attrs(&self) -> Vec<(&str, &str)> {
        self.0.attrs().iter().map(|(name, value)| (name.as_str(), value.as_str())).collect()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().collect()
    }

    fn variable(&self, name: &str) -> PyResult<Variable> {
        Ok(Variable(self.0.variable(name).map_err(exception)?.into()))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        quietly(py, || self.0.close())
    }
}

#[pyclass(frozen, module = "millpond._native")]
pub struct Variable(Handle<millpond::Variable>);

#[pymethods]
impl Variable {
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    fn shape(&self) -> Vec<u64> {
        self.0.shape().into()
    }

    fn dims(&self) -> Vec<String> {
        self.0.dims().into()
    }

    fn blocks(&self, py: Python<'_>) -> PyResult<Vec<(u32, Corners)>> {
        Ok(blocking(py, || self.0.blocks())?
            .iter()
            .map(|block| (block.rank, corners(&block.region)))
            .collect())
    }

    fn region_of_rank(&self, py: Python<'_>, rank: u32) -> PyResult<Corners> {
        blocking(py, || self.0.region_of_rank(rank)).map(|region| corners(&region))
    }

    fn read(&self, out: &Bound<'_, PyAny>, dtype: &str, start: Vec<u64>) -> PyResult<()> {
        let mut array = Array::new(out, dtype)?;
        let mut view = array.view_mut()?;
        blocking(out.py(), || self.0.read(&mut view, &start))
    }
}
