//! Streams, and the state that C keeps beside each.

use std::{
    ffi::{c_char, c_int},
    sync::Arc,
};

use millpond::{DrainMode, Keep, Result, Step, Stream, StreamChange, Writer};
use millpond_model::bail;
use parking_lot::Mutex;

use crate::{
    args::{self, Out, Text, given},
    options,
    protected::Protected,
    status::guard,
    store::StoreHandle,
};

pub struct StreamHandle {
    pub stream: Stream,
    /// Shared with writers, which may outlive the stream's handle.
    pub protected: Arc<Mutex<Protected>>,
    /// The answer of a collective resume that `millpond_resume` has yet to fill from.
    pub resuming: Mutex<Option<Option<Step>>>,
    pub last_checkpoint: Mutex<Option<Arc<Writer>>>,
}

impl StreamHandle {
    fn new(stream: Stream) -> Self {
        Self {
            stream,
            protected: Arc::default(),
            resuming: Mutex::default(),
            last_checkpoint: Mutex::default(),
        }
    }

    pub fn write(&self, step: i64) -> Result<Writer> {
        self.write_by(step, Stream::write)
    }

    pub fn write_by(&self, step: i64, begin: impl FnOnce(&Stream, u64) -> Result<Writer>) -> Result<Writer> {
        let step = args::unsigned(step, "step")?;
        self.resuming.lock().take();
        begin(&self.stream, step)
    }
}

#[unsafe(no_mangle)]
extern "C" fn millpond_stream_open(
    store: Option<&StoreHandle>,
    name: Text,
    options: Text,
    stream: Out<*mut StreamHandle>,
) -> c_int {
    guard(|| {
        let (out, store, name) = (stream.cleared("stream")?, given(store, "store")?, name.get("name")?);
        let pairs = options::pairs(&options)?;
        let change =
            pairs.iter().try_fold(StreamChange::default(), |change, (key, value)| change.set(key, value))?;
        let stream = store.store.stream_with(name, change)?;
        let mut streams = store.streams.lock();
        let handle = streams.entry(name.to_owned()).or_insert_with(|| Arc::new(StreamHandle::new(stream)));
        out.set(Arc::as_ptr(handle).cast_mut());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_stream_options(stream: Option<&StreamHandle>, options: Out<*mut c_char>) -> c_int {
    guard(|| {
        let (out, options) = (options.cleared("options")?, given(stream, "stream")?.stream.options()?);
        let keep = match options.keep {
            Keep::All => "all".to_owned(),
            Keep::Highest(count) => count.to_string(),
        };
        let drain = match options.drain {
            DrainMode::Eager => "eager",
            DrainMode::Lazy => "lazy",
        };
        out.set(args::allocate_text(&format!("keep={keep} drain={drain} priority={}", options.priority))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_rewind(stream: Option<&StreamHandle>, step: i64) -> c_int {
    guard(|| {
        let stream = given(stream, "stream")?;
        if step < -1 {
            bail!(Invalid, "`step` is {step}; give the highest step to keep, or -1 to empty the stream");
        }
        stream.resuming.lock().take();
        stream.stream.rewind(step.try_into().ok())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_due(stream: Option<&StreamHandle>, due: Out<c_int>) -> c_int {
    guard(|| {
        due.set(0);
        let out = due.required("due")?;
        out.set(given(stream, "stream")?.stream.due()?.into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_finish(stream: Option<&StreamHandle>) -> c_int {
    guard(|| given(stream, "stream")?.stream.finish())
}
