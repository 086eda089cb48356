//! Writing a step, or a sub-transaction of it.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
    time::Duration,
};

use millpond::{Layout, Party, Reserved, Result, Stream, Until, Writer};
use millpond_model::{bail, units};
use parking_lot::Mutex;

use crate::{
    args::{self, Axes, Out, Text, given},
    block::{Block, Memory},
    fill, options,
    protected::Protected,
    status::guard,
    stream::StreamHandle,
};

pub struct WriterHandle {
    pub writer: Writer,
    protected: Arc<Mutex<Protected>>,
    /// Keeps what `millpond_reserve` gave out mapped until the writer's close.
    reserved: Mutex<Vec<Reserved>>,
}

impl WriterHandle {
    pub fn new(writer: Writer, protected: &Arc<Mutex<Protected>>) -> Self {
        Self { writer, protected: protected.clone(), reserved: Mutex::default() }
    }
}

/// The options of a put, an append or a reserve.
#[derive(Default)]
struct PutOptions {
    fill: Option<Vec<u8>>,
    dims: Option<String>,
    later: bool,
}

impl PutOptions {
    /// `known` are the options that `call` takes.
    fn parse(text: &Text, block: &Block, call: &str, known: &[&str]) -> Result<Self> {
        let mut it = Self::default();
        for (key, value) in options::pairs(text)? {
            match (key.as_str(), known.contains(&key.as_str())) {
                ("fill", true) => it.fill = Some(fill::parse(block.dtype, &value)?),
                ("dims", true) => it.dims = Some(value),
                ("copy", true) => it.later = !options::boolean(&key, &value)?,
                _ => return Err(options::unknown(&key, call, known)),
            }
        }
        Ok(it)
    }

    fn apply<T>(&self, layout: Layout, call: impl FnOnce(Layout) -> T) -> T {
        let dims: Option<Vec<_>> = self.dims.as_ref().map(|dims| dims.split(',').map(str::trim).collect());
        let layout = self.fill.as_ref().map_or(layout, |fill| layout.fill(fill));
        call(dims.as_ref().map_or(layout, |dims| layout.dims(dims)))
    }
}

/// The arguments that every kind of put has.
struct Put<'a> {
    writer: Option<&'a WriterHandle>,
    name: Text,
    options: Text,
}

impl Put<'_> {
    fn block(self, block: &Block, memory: &Memory) -> Result<()> {
        self.run(block, memory, block.layout()?, "put", &["fill", "dims", "copy"])
    }

    fn run(self, block: &Block, memory: &Memory, layout: Layout, call: &str, known: &[&str]) -> Result<()> {
        let (writer, name) = (&given(self.writer, "writer")?.writer, self.name.get("name")?);
        // SAFETY: the header binds the caller to leave the array as it is during the call, and with
        // copy=false until it has been copied.
        let array = unsafe { memory.view(block) }?;
        if self.options.bytes().is_none() {
            return writer.put(name, &array, layout);
        }
        let options = PutOptions::parse(&self.options, block, call, known)?;
        options.apply(layout, |layout| match options.later {
            true => writer.put_later(name, array, Box::new(()), layout),
            false => writer.put(name, &array, layout),
        })
    }
}

pub fn wait_arguments(until: c_int, timeout_seconds: f64) -> Result<(Until, Option<Duration>)> {
    let until = match until {
        1 => Until::Copied,
        2 => Until::Committed,
        3 => Until::Drained,
        _ => {
            bail!(Invalid, "`until` is {until}; give MILLPOND_COPIED, MILLPOND_COMMITTED or MILLPOND_DRAINED")
        }
    };
    Ok((until, time_limit(timeout_seconds)?))
}

pub fn time_limit(timeout_seconds: f64) -> Result<Option<Duration>> {
    match timeout_seconds {
        -1.0 => Ok(None),
        0.0.. => Ok(Some(Duration::from_secs_f64(timeout_seconds.min(units::FOREVER.as_secs_f64())))),
        _ => bail!(Invalid, "`timeout` is {timeout_seconds}; give seconds, or MILLPOND_NO_TIMEOUT"),
    }
}

#[unsafe(no_mangle)]
extern "C" fn millpond_write(
    stream: Option<&StreamHandle>,
    step: i64,
    writer: Out<*mut WriterHandle>,
) -> c_int {
    guard(|| {
        let (out, stream) = (writer.cleared("writer")?, given(stream, "stream")?);
        out.set_handle(WriterHandle::new(stream.write(step)?, &stream.protected));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_write_partial(
    stream: Option<&StreamHandle>,
    step: i64,
    writer: Out<*mut WriterHandle>,
) -> c_int {
    guard(|| {
        let (out, stream) = (writer.cleared("writer")?, given(stream, "stream")?);
        out.set_handle(WriterHandle::new(stream.write_by(step, Stream::write_partial)?, &stream.protected));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_sub(
    writer: Option<&WriterHandle>,
    name: Text,
    count: i64,
    ranks: Axes,
    options: Text,
    sub: Out<*mut WriterHandle>,
) -> c_int {
    guard(|| {
        let (out, step, name) = (sub.cleared("sub")?, given(writer, "writer")?, name.get("name")?);
        let (count, optional) =
            (args::rank_number(count, "count")?, options::flag(&options, "optional", "a sub-transaction")?);
        let party = match ranks.signed(count as usize) {
            None => Party::Count(count),
            Some(ranks) => Party::Ranks(
                ranks.iter().map(|&rank| args::rank_number(rank, "rank")).collect::<Result<_>>()?,
            ),
        };
        out.set_handle(WriterHandle::new(step.writer.sub(name, party, optional)?, &step.protected));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_put(
    writer: Option<&WriterHandle>,
    name: Text,
    code: c_int,
    ndim: c_int,
    shape: Axes,
    start: Axes,
    count: Axes,
    halo: Axes,
    data: *const c_void,
    options: Text,
) -> c_int {
    guard(|| {
        let block = Block::new(code, ndim, &shape, &start, &count)?;
        Put { writer, name, options }.block(&block, &Memory::with_halo(&block, &halo, data)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_put_strided(
    writer: Option<&WriterHandle>,
    name: Text,
    code: c_int,
    ndim: c_int,
    shape: Axes,
    start: Axes,
    count: Axes,
    strides: Axes,
    data: *const c_void,
    options: Text,
) -> c_int {
    guard(|| {
        let block = Block::new(code, ndim, &shape, &start, &count)?;
        Put { writer, name, options }.block(&block, &Memory::with_strides(&block, &strides, data)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_append(
    writer: Option<&WriterHandle>,
    name: Text,
    code: c_int,
    ndim: c_int,
    count: Axes,
    data: *const c_void,
    options: Text,
) -> c_int {
    guard(|| {
        let block = Block::new(code, ndim, &Axes::NULL, &Axes::NULL, &count)?;
        let memory = Memory::dense(&block, data)?;
        Put { writer, name, options }.run(
            &block,
            &memory,
            Layout::new().append(),
            "append",
            &["dims", "copy"],
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_reserve(
    writer: Option<&WriterHandle>,
    name: Text,
    code: c_int,
    ndim: c_int,
    shape: Axes,
    start: Axes,
    count: Axes,
    options: Text,
    data: Out<*mut c_void>,
) -> c_int {
    guard(|| {
        let (out, handle, name) = (data.cleared("data")?, given(writer, "writer")?, name.get("name")?);
        let block = Block::new(code, ndim, &shape, &start, &count)?;
        let options = PutOptions::parse(&options, &block, "reserve", &["fill", "dims"])?;
        let reserve = |layout: Layout| handle.writer.reserve(name, block.dtype, &block.count, layout);
        let reserved = options.apply(block.layout()?, reserve)?;
        out.set(reserved.as_ptr().cast());
        handle.reserved.lock().push(reserved);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_put_protected(writer: Option<&WriterHandle>) -> c_int {
    guard(|| {
        let handle = given(writer, "writer")?;
        handle.protected.lock().put(&handle.writer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_commit(writer: Option<&WriterHandle>) -> c_int {
    guard(|| given(writer, "writer")?.writer.commit())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_abort(writer: Option<&WriterHandle>, reason: Text) -> c_int {
    guard(|| given(writer, "writer")?.writer.abort(&reason.as_reason()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_wait(writer: Option<&WriterHandle>, until: c_int, timeout: f64) -> c_int {
    guard(|| {
        let (until, timeout) = wait_arguments(until, timeout)?;
        given(writer, "writer")?.writer.wait(until, timeout)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_done(writer: Option<&WriterHandle>, done: Out<c_int>) -> c_int {
    guard(|| {
        done.required("done")?.set(given(writer, "writer")?.writer.done().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_writer_close(writer: Option<Box<WriterHandle>>) -> c_int {
    guard(|| {
        drop(writer);
        Ok(())
    })
}
