//! Reading steps.

use std::ffi::{c_char, c_int, c_void};

use millpond::{Result, Step, Variable};
use millpond_model::bail;

use crate::{
    args::{self, Axes, Out, Text, given},
    block::{self, Block, Memory},
    status::guard,
    stream::StreamHandle,
};

fn variable(step: Option<&Step>, name: &Text) -> Result<Variable> {
    given(step, "step")?.variable(name.get("name")?)
}

/// The variable, if the caller's arrays have an entry for each of its axes.
fn variable_with_axes(step: Option<&Step>, name: &Text, ndim: c_int) -> Result<Variable> {
    let variable = variable(step, name)?;
    if variable.shape().len() != args::axis_count(ndim)? {
        bail!(Invalid, "`ndim` is {ndim}, but {:?} has the shape {:?}", variable.name(), variable.shape());
    }
    Ok(variable)
}

fn read(step: Option<&Step>, name: &Text, block: &Block, memory: &Memory) -> Result<()> {
    let variable = variable_with_axes(step, name, block.count.len() as c_int)?;
    // SAFETY: the header binds the caller to give an array of this block that is ours during the call.
    variable.read(&mut unsafe { memory.view_mut(block) }?, &block.start)
}

#[unsafe(no_mangle)]
extern "C" fn millpond_steps(
    stream: Option<&StreamHandle>,
    numbers: Out<*mut i64>,
    count: Out<i64>,
) -> c_int {
    guard(|| args::give_numbers(numbers, count, || given(stream, "stream")?.stream.steps()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_step_open(stream: Option<&StreamHandle>, number: i64, step: Out<*mut Step>) -> c_int {
    guard(|| {
        let out = step.cleared("step")?;
        out.set_handle(given(stream, "stream")?.stream.step(args::unsigned(number, "number")?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_latest(stream: Option<&StreamHandle>, step: Out<*mut Step>) -> c_int {
    guard(|| {
        let out = step.cleared("step")?;
        if let Some(step) = given(stream, "stream")?.stream.latest()? {
            out.set_handle(step);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_step_info(step: Option<&Step>, number: Out<i64>, ranks: Out<i64>) -> c_int {
    guard(|| {
        let step = given(step, "step")?;
        number.set(step.number() as i64);
        ranks.set(step.ranks().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_missing_ranks(step: Option<&Step>, numbers: Out<*mut i64>, count: Out<i64>) -> c_int {
    let ranks = || Ok(given(step, "step")?.missing().ranks.iter().map(|&rank| rank.into()).collect());
    guard(|| args::give_numbers(numbers, count, ranks))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_missing_subs(
    step: Option<&Step>,
    names: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> c_int {
    guard(|| args::give_names(names, count, || Ok(given(step, "step")?.missing().subs.clone())))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_keys(step: Option<&Step>, names: Out<*mut *mut c_char>, count: Out<i64>) -> c_int {
    guard(|| args::give_names(names, count, || Ok(given(step, "step")?.keys().map(String::from).collect())))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_variable(
    step: Option<&Step>,
    name: Text,
    code: Out<c_int>,
    ndim: Out<c_int>,
) -> c_int {
    guard(|| {
        let variable = variable(step, &name)?;
        code.set(block::code_of(variable.dtype()));
        ndim.set(variable.shape().len() as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_shape(step: Option<&Step>, name: Text, ndim: c_int, shape: Out<i64>) -> c_int {
    guard(|| shape.set_axes(variable_with_axes(step, &name, ndim)?.shape(), "shape"))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_dims(
    step: Option<&Step>,
    name: Text,
    names: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> c_int {
    guard(|| args::give_names(names, count, || Ok(variable(step, &name)?.dims().to_vec())))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_of_rank(
    step: Option<&Step>,
    name: Text,
    rank: i64,
    ndim: c_int,
    start: Out<i64>,
    count: Out<i64>,
) -> c_int {
    guard(|| {
        let region =
            variable_with_axes(step, &name, ndim)?.region_of_rank(args::rank_number(rank, "rank")?)?;
        start.set_axes(&region.start, "start")?;
        count.set_axes(&region.count, "count")
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_read(
    step: Option<&Step>,
    name: Text,
    code: c_int,
    ndim: c_int,
    start: Axes,
    count: Axes,
    halo: Axes,
    data: *mut c_void,
) -> c_int {
    guard(|| {
        let block = Block::new(code, ndim, &Axes::NULL, &start, &count)?;
        read(step, &name, &block, &Memory::with_halo(&block, &halo, data)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_read_strided(
    step: Option<&Step>,
    name: Text,
    code: c_int,
    ndim: c_int,
    start: Axes,
    count: Axes,
    strides: Axes,
    data: *mut c_void,
) -> c_int {
    guard(|| {
        let block = Block::new(code, ndim, &Axes::NULL, &start, &count)?;
        read(step, &name, &block, &Memory::with_strides(&block, &strides, data)?)
    })
}

/// Drops the step and does not close it: a resume that has yet to fill from it shares it.
#[unsafe(no_mangle)]
extern "C" fn millpond_step_close(step: Option<Box<Step>>) -> c_int {
    guard(|| {
        drop(step);
        Ok(())
    })
}
