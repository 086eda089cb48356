//! Serves the connections on which bytes move, each on a thread of its own while it is busy.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use millpond_log::{Pace, lock};
use millpond_model::{CHECKSUM_SPAN_BYTES, Extent, Place, RecordId, Region, Result, StepKey, bail, error};
use millpond_net::{Blocking, Connection};
use millpond_protocol::{
    bulk::{Errand, STORED_BOX_BYTES_MAX},
    codec,
    node::{JobId, Received, Report, SMALL_BYTES_MAX},
};
use millpond_transfer::{Parcel, Source, seal, send_no_parcel, send_parcel};

use crate::{
    filing::Patches,
    jobs::{Storage, received},
    lender::Call,
};

/// With more than this, new errands are refused.
const THREADS_MAX: usize = 512;
/// So many threads wait a moment for their connections' next errands. Any other leaves that to the event loop.
const LINGERING_MAX: usize = 16;
const LINGER_TIME: Duration = Duration::from_millis(25);

/// An intake that waits for its client.
struct Expected {
    job: JobId,
    len: u64,
    into: Place,
    since: Instant,
}

pub(crate) struct Bulk {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    storage: Arc<Storage>,
    expected: Mutex<BTreeMap<RecordId, Expected>>,
    stopping: Arc<AtomicBool>,
}

impl Bulk {
    pub fn new(storage: Arc<Storage>) -> Self {
        Self {
            shared: Arc::new(Shared { storage, expected: Mutex::default(), stopping: Arc::default() }),
            threads: Vec::new(),
        }
    }

    /// `errand` is its next frame.
    pub fn serve(&mut self, connection: Connection, errand: Vec<u8>) {
        self.threads.retain(|thread| !thread.is_finished());
        let (shared, lingers) = (self.shared.clone(), self.threads.len() < LINGERING_MAX);
        let serve = move || {
            if let Ok(idle) = shared.serve_errands(connection, errand, lingers) {
                shared.storage.caller.call(Call::Park(idle));
            }
        };
        if self.threads.len() < THREADS_MAX {
            self.threads.extend(millpond_log::spawn("millpond-bulk", self.shared.storage.pace(), serve));
        }
    }

    pub fn expect(&self, job: JobId, record: RecordId, len: u64, into: Place) {
        lock(&self.shared.expected).insert(record, Expected { job, len, into, since: Instant::now() });
    }

    /// Gives up on the clients that have not come in time, and on the one for `cancelled`.
    pub fn expire(&self, cancelled: Option<JobId>) {
        let limit = self.shared.storage.site.settings.failure_timeout() / 2;
        let is_over = |_: &RecordId, expected: &mut Expected| {
            Some(expected.job) == cancelled || expected.since.elapsed() > limit
        };
        for (_, expected) in lock(&self.shared.expected).extract_if(.., is_over) {
            self.shared.report(expected.job, Received::Unreachable);
        }
    }
}

/// No transfer outlives the server, since a successor reuses the memory that it touches.
impl Drop for Bulk {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// For the rest of an errand, so that small ones go first.
fn give_way(bytes: u64) {
    if bytes > SMALL_BYTES_MAX {
        millpond_log::set_pace(Pace::Background);
    }
}

/// Does a part of a drain, and gives signs of life meanwhile.
fn write_share<T: serde::Serialize>(
    stream: &mut Blocking,
    write: impl FnOnce(&mut dyn FnMut() -> Result<()>) -> Result<T>,
) -> io::Result<()> {
    stream.send(&[])?;
    millpond_log::set_pace(Pace::Background);
    let written = write(&mut || stream.send(&[]).map_err(|cause| error!(Unavailable, "{cause}")));
    stream.send(&codec::encode(&written))
}

impl Shared {
    fn report(&self, job: JobId, received: Received) {
        self.storage.caller.call(Call::Report(job, Box::new(Report::Received(received))));
    }

    fn serve_errands(
        &self,
        connection: Connection,
        mut errand: Vec<u8>,
        lingers: bool,
    ) -> io::Result<Connection> {
        let mut stream = Blocking::new(connection, LINGER_TIME, self.stopping.clone());
        loop {
            stream.patience = self.storage.site.settings.failure_timeout();
            self.serve_errand(&mut stream, &errand)?;
            millpond_log::set_pace(self.storage.pace());
            stream.patience = LINGER_TIME;
            match lingers.then(|| stream.receive()) {
                Some(Ok(next)) => errand = next,
                Some(Err(cause)) if cause.kind() != io::ErrorKind::TimedOut => return Err(cause),
                _ => return Ok(stream.into_connection()),
            }
        }
    }

    fn serve_errand(&self, stream: &mut Blocking, errand: &[u8]) -> io::Result<()> {
        match codec::decode("an errand", errand).map_err(io::Error::other)? {
            Errand::Read { record, from_byte, len } => self.read(stream, record, from_byte, len),
            Errand::Push(record) => self.take(stream, record),
            Errand::Stage(share) => {
                write_share(stream, |progress| self.storage.stage(&share, &self.stopping, progress))
            }
            Errand::Fill(domains) => write_share(stream, |progress| {
                let mut patches = Patches::new(&self.storage, Vec::new(), &self.stopping, progress);
                self.storage.site.directory.fill_files(&domains, &mut patches)
            }),
            Errand::Page(snapshot, span) => {
                millpond_log::set_pace(Pace::Background);
                stream.send(&seal(&self.storage.snapshots.page(snapshot, &span)))
            }
            Errand::Describe(step) => {
                let stored = self.storage.site.directory.open_step(&step);
                stream.send(&codec::encode(&stored.map(|stored| stored.meta().clone())))
            }
            Errand::ReadStored { step, variable, region } => {
                let read = self.read_stored(&step, variable, &region);
                stream.send(&codec::encode(&read.as_deref().map(millpond_log::crc32c)))?;
                read.map_or(Ok(()), |bytes| stream.send(&bytes))
            }
        }
    }

    fn read_stored(&self, step: &StepKey, variable: usize, region: &Region) -> Result<Vec<u8>> {
        let stored = self.storage.site.directory.open_step(step)?;
        let about = stored.meta().variables.get(variable).filter(|about| region.fits(&about.shape));
        let Some(len) = about
            .map(|about| region.elements() * about.dtype.size() as u64)
            .filter(|&len| len <= STORED_BOX_BYTES_MAX)
        else {
            bail!(Invalid, "the box is no part of {step}, or is too large");
        };
        let mut out = vec![0; len as usize];
        stored.read(variable, region, &mut |at, bytes| {
            out[at as usize..][..bytes.len()].copy_from_slice(bytes)
        })?;
        Ok(out)
    }

    fn read(&self, stream: &mut Blocking, record: RecordId, from_byte: u64, len: u64) -> io::Result<()> {
        give_way(len);
        let (span, end) = (CHECKSUM_SPAN_BYTES, from_byte.saturating_add(len));
        let borrowed = self.storage.caller.borrow(vec![record]).map_err(io::Error::other)?;
        let fits = |bytes| {
            from_byte.is_multiple_of(span) && (end == bytes || (end < bytes && end.is_multiple_of(span)))
        };
        let Some(stored) = borrowed.places[0].as_ref().filter(|stored| fits(stored.len)) else {
            return send_no_parcel(stream);
        };
        let checksums = &stored.checksums[(from_byte / span) as usize..end.div_ceil(span) as usize];
        let mut send = |source: Source, offset: u64| {
            let extent = Extent { offset: offset + from_byte, len };
            send_parcel(stream, &self.storage.dialler.ports, checksums.to_vec(), source, extent)
        };
        match stored.place {
            Place::Memory { offset } => send(Source::Pool(&self.storage.pool), offset),
            Place::File { tier, file, offset } => {
                send(Source::File(&File::open(self.storage.files.path(tier, file))?), offset)
            }
        }
    }

    fn take(&self, stream: &mut Blocking, record: RecordId) -> io::Result<()> {
        let Some(Expected { job, len, into, .. }) = lock(&self.expected).remove(&record) else {
            return stream.send(&codec::encode(&false));
        };
        give_way(len);
        let mut unwritable = None;
        let header = stream.send(&codec::encode(&true)).and_then(|()| stream.receive());
        let checksums = header.map_err(|cause| error!(Unavailable, "{cause}")).and_then(|header| {
            let mut parcel = Parcel::new(stream, &self.storage.dialler.ports, &header, len)?;
            self.storage.take_in(&mut parcel, len, into, &mut unwritable)?;
            parcel.finish()
        });
        self.report(job, received(checksums.clone(), unwritable));
        checksums.map(drop).map_err(io::Error::other)
    }
}
