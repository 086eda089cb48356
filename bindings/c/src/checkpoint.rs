//! Protect, checkpoint and resume.

use std::{
    ffi::{c_int, c_void},
    ptr::NonNull,
    sync::Arc,
};

use millpond::{Error, Result, Step};
use millpond_model::bail;

use crate::{
    args::{Axes, Out, Text, given},
    block::{self, Block, Memory},
    protected::{self, Array, Rows},
    status::guard,
    stream::StreamHandle,
    write,
};

/// The step that the next `millpond_resume` fills from. Only the first look is a collective call, so
/// ranks need not ask for the same counts.
fn resuming(handle: &StreamHandle) -> Result<Option<Step>> {
    let mut answer = handle.resuming.lock();
    match &*answer {
        Some(step) => Ok(step.clone()),
        None => Ok(answer.insert(handle.stream.resume()?).clone()),
    }
}

fn cannot_resume(handle: &StreamHandle, step: &Step, error: Error) -> Error {
    let (number, stream) = (step.number(), handle.stream.name());
    error.context(format_args!("cannot resume from step {number} of {stream:?}")).at_step(number)
}

#[unsafe(no_mangle)]
extern "C" fn millpond_protect(
    stream: Option<&StreamHandle>,
    name: Text,
    code: c_int,
    ndim: c_int,
    shape: Axes,
    start: Axes,
    count: Axes,
    halo: Axes,
    data: *mut c_void,
) -> c_int {
    guard(|| {
        let block = Block::new(code, ndim, &shape, &start, &count)?;
        let memory = Memory::with_halo(&block, &halo, data)?;
        given(stream, "stream")?.protected.lock().insert(name.get("name")?, Array::Fixed(block, memory))
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_protect_append(
    stream: Option<&StreamHandle>,
    name: Text,
    code: c_int,
    row: i64,
    pointer: *const c_void,
    count: *mut i64,
) -> c_int {
    guard(|| {
        if row < 1 {
            bail!(Invalid, "`row` is {row}; give the number of elements in a row, 1 or more");
        }
        let rows = Rows {
            dtype: block::dtype_of(code)?,
            row_elements: row as u64,
            pointer: given(NonNull::new(pointer.cast_mut()), "pointer")?.cast(),
            count: given(NonNull::new(count), "count")?,
        };
        given(stream, "stream")?.protected.lock().insert(name.get("name")?, Array::Appended(rows))
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_unprotect(stream: Option<&StreamHandle>, name: Text) -> c_int {
    guard(|| given(stream, "stream")?.protected.lock().remove(name.get("name")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_checkpoint(stream: Option<&StreamHandle>, step: i64) -> c_int {
    guard(|| {
        let handle = given(stream, "stream")?;
        let writer = Arc::new(handle.write(step)?);
        *handle.last_checkpoint.lock() = Some(writer.clone());
        let put = handle.protected.lock().put(&writer);
        if let Err(error) = put {
            // The put's error is the cause, and says more than one from the abort could.
            let _ = writer.abort(error.message());
            let context = format!("step {step} of {:?} aborted", handle.stream.name());
            return Err(error.context(context).at_step(writer.number()));
        }
        writer.commit()
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_checkpoint_wait(stream: Option<&StreamHandle>, until: c_int, timeout: f64) -> c_int {
    guard(|| {
        let (until, timeout) = write::wait_arguments(until, timeout)?;
        let writer = given(stream, "stream")?.last_checkpoint.lock().clone();
        writer.map_or(Ok(()), |writer| writer.wait(until, timeout))
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_resume(stream: Option<&StreamHandle>, step: Out<i64>) -> c_int {
    guard(|| {
        step.set(-1);
        let (number, handle) = (step.required("step")?, given(stream, "stream")?);
        let step = resuming(handle)?;
        // Used up whether or not the fill works, so that every rank's next resume is a collective one.
        handle.resuming.lock().take();
        if let Some(step) = step {
            let filled = handle.protected.lock().fill(&step, handle.stream.store());
            filled.map_err(|error| cannot_resume(handle, &step, error))?;
            number.set(step.number() as i64);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_resume_count(stream: Option<&StreamHandle>, name: Text, count: Out<i64>) -> c_int {
    guard(|| {
        let (handle, name, count) = (given(stream, "stream")?, name.get("name")?, count.required("count")?);
        let rows = match resuming(handle)? {
            Some(step) => step
                .variable(name)
                .and_then(|variable| protected::share(&step, &variable, handle.stream.store()))
                .map_err(|error| cannot_resume(handle, &step, error))?,
            None => 0..0,
        };
        count.set((rows.end - rows.start) as i64);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_resume_step(stream: Option<&StreamHandle>, step: Out<*mut Step>) -> c_int {
    guard(|| {
        let out = step.cleared("step")?;
        if let Some(step) = resuming(given(stream, "stream")?)? {
            out.set_handle(step);
        }
        Ok(())
    })
}
