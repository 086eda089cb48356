use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use millpond_client::Client;
use millpond_model::{Error, Result, StreamChange, bail, error, names};
use millpond_protocol::{
    message::{Answer, Lane, Request, Role},
    ruling::Question,
};

use crate::{OpenOptions, Stream, access::Access, replay, step::Resumed};

/// A directory on the shared file system, with the buffer in front of it.
///
/// Clones are the same store. Dropping the last handle closes it, and turns failures into warnings.
#[derive(Clone)]
pub struct Store {
    pub(crate) access: Arc<Access>,
    pub(crate) resumed: Arc<Resumed>,
    rank: u32,
    size: u32,
    /// Set for a handle from [`Store::alone`], which is closed apart from its parent.
    alone_closed: Option<Arc<AtomicBool>>,
}

impl Store {
    /// Opens or creates a store, to write alone. [`OpenOptions`] has the other ways.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        OpenOptions::new().open(path)
    }

    pub(crate) fn new(access: Access, rank: u32, size: u32) -> Self {
        Self { access: Arc::new(access), resumed: Arc::default(), rank, size, alone_closed: None }
    }

    /// Absolute, with links resolved.
    pub fn path(&self) -> &Path {
        self.access.directory().root()
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    /// Whether reads now go through a server, and not to the directory.
    pub fn live(&self) -> bool {
        let attach = || self.check_open().and_then(|()| self.access.client()?.attach(Role::Reader));
        replay::logged(format_args!("live"), || attach().unwrap_or(false))
    }

    /// A handle through which this process writes without its group. Closing it leaves the store open.
    pub fn alone(&self) -> Self {
        Self { rank: 0, size: 1, alone_closed: Some(Arc::default()), ..self.clone() }
    }

    /// A stream with its stored options. It comes into being with its first step.
    pub fn stream(&self, name: &str) -> Result<Stream> {
        self.check_open()?;
        names::check_stream(name)?;
        Ok(Stream::new(self.clone(), Lane { stream: name.to_owned(), alone: self.is_alone() }))
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.alone_closed.is_some() || self.access.seat.is_none()
    }

    /// A stream, after storing the options that `change` gives.
    pub fn stream_with(&self, name: &str, change: StreamChange) -> Result<Stream> {
        let stream = self.stream(name)?;
        change.check()?;
        if change != StreamChange::default() {
            let call = replay::aside();
            if call.as_ref().map_or(Ok(false), |call| replay::defer(call, self, name, change))? {
                return Ok(stream);
            }
            let stored = stream.stored_options()?;
            if change.applied_to(stored) != stored {
                self.change(Request::Configure { stream: name.to_owned(), change })?;
            }
        }
        Ok(stream)
    }

    /// The names of all streams, sorted.
    pub fn streams(&self) -> Result<Vec<String>> {
        self.check_open()?;
        replay::logged(format_args!("streams()"), || {
            Ok(self.access.list(None, false)?.into_iter().map(|stream| stream.name).collect())
        })
    }

    /// Whether the job's time limit is so near that the program should checkpoint and end. It is collective: every
    /// member calls it equally often and gets the same answers, though none waits for another.
    pub fn should_stop(&self) -> Result<bool> {
        self.access.pacing.ask(self, Question::Stop, format_args!("should_stop()"))
    }

    /// Returns when all that is committed, this process's pending steps included, is in the directory.
    pub fn drain(&self) -> Result<()> {
        let client = self.writer()?;
        let drain = || {
            self.access.desk()?.publish()?;
            client.settle(false)?;
            self.access.await_drain(None, None)?;
            client.report()
        };
        replay::enter(format_args!("drain()"))
            .map_or_else(drain, |call| replay::writes::reporting(&call, client, drain))
    }

    /// Waits for this process's transactions, and returns any failure that has not been reported. A step
    /// that is still open aborts, and a file is closed. With an embedded server, the last writer's close also drains.
    ///
    /// Streams and steps from this store can still be read afterwards.
    pub fn close(&self) -> Result<()> {
        match &self.alone_closed {
            None => self.access.close(true),
            Some(closed) if closed.swap(true, Ordering::AcqRel) || self.access.check_open().is_err() => {
                Ok(())
            }
            Some(_) => {
                let client = self.access.client()?;
                let close = || client.settle(true).and_then(|()| client.report());
                let call = replay::enter(format_args!("close() of a handle from alone()"));
                call.map_or_else(close, |call| replay::writes::reporting(&call, client, close))
            }
        }
    }

    /// Closes as a writer that has failed: it waits for no other rank and reports nothing, and followers get
    /// `WriterLost`. The last writer still drains.
    pub fn abandon(&self) {
        match &self.alone_closed {
            None => drop(self.access.close(false)),
            Some(closed) => closed.store(true, Ordering::Release),
        }
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        if self.alone_closed.as_ref().is_some_and(|closed| closed.load(Ordering::Acquire)) {
            bail!(Invalid, "this handle of the store {} is closed", self.path().display());
        }
        self.access.check_open()
    }

    pub(crate) fn writer(&self) -> Result<&Client> {
        self.check_open()?;
        self.access.writer()
    }

    /// Sends a request that changes the store, starting a server if need be.
    pub(crate) fn change(&self, request: Request) -> Result<Answer> {
        let client = self.writer()?;
        client.attach(Role::Writer)?;
        client.request(request)?.map(|(answer, _)| answer).ok_or_else(|| self.stopped())
    }

    pub(crate) fn stopped(&self) -> Error {
        error!(Unavailable, "the server of {} stopped before it answered; try again", self.path().display())
    }
}
