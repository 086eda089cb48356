//! Bytes of a record on their way, after their checksums: down the connection, or by remote reads beside it.

use std::{
    fs::File,
    io,
    os::fd::AsFd,
    ptr::NonNull,
    time::{Duration, Instant},
};

use millpond_fabric::{Port, Progress, Window};
use millpond_log::{Pool, crc32c};
use millpond_model::{CHECKSUM_SPAN_BYTES, Error, Extent, Result, bail, error};
use millpond_net::Blocking;
use millpond_protocol::codec;
use serde::{Deserialize, Serialize};

use crate::Ports;

const SPAN: usize = CHECKSUM_SPAN_BYTES as usize;
/// Fewer are sent sooner than they are registered.
const EXPOSED_BYTES_MIN: u64 = 64 << 10;
/// A reader tells so often that it is at work. A longer gap between two looks means that the process was stopped.
const BEAT: Duration = Duration::from_millis(50);

/// The first frame holds an `Option` of this. With no window, the bytes follow.
#[derive(Serialize, Deserialize)]
struct Header {
    checksums: Vec<u32>,
    window: Option<Window>,
}

/// What the receiver says.
#[derive(Serialize, Deserialize)]
enum Receipt {
    Reading,
    /// It cannot use the window, and wants the rest down the connection.
    SendFrom(u64),
    Whole,
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Pool(&'a Pool),
    File(&'a File),
}

/// Time without progress, but for that in which the process did not run.
struct Stall {
    looked_at: Instant,
    so_far: Duration,
}

impl Stall {
    fn new() -> Self {
        Self { looked_at: Instant::now(), so_far: Duration::ZERO }
    }

    fn check(&mut self, limit: Duration) -> io::Result<()> {
        self.so_far += std::mem::replace(&mut self.looked_at, Instant::now()).elapsed().min(BEAT);
        if self.so_far < limit {
            return Ok(());
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("a remote read stood still for {limit:?}")))
    }
}

/// In place of a parcel.
pub fn send_no_parcel(stream: &mut Blocking) -> io::Result<()> {
    stream.send(&codec::encode(&None::<Header>))
}

/// Returns once the receiver has the bytes, so that they may change.
pub fn send_parcel(
    stream: &mut Blocking,
    ports: &Ports,
    checksums: Vec<u32>,
    source: Source,
    extent: Extent,
) -> io::Result<()> {
    let (file, (port, window)) = match source {
        Source::Pool(pool) => (pool.file(), expose(stream, ports, pool, extent).unzip()),
        Source::File(file) => (file, (None, None)),
    };
    stream.send(&codec::encode(&Some(Header { checksums, window })))?;
    let mut from_byte = 0;
    if let Some(mut port) = port {
        let receipt = serve(stream, &mut port)?;
        port.withdraw();
        ports.keep(stream.local_ip()?, port);
        let Receipt::SendFrom(wanted) = receipt else { return Ok(()) };
        from_byte = wanted.min(extent.len);
    }
    stream.send_file(file, extent.offset + from_byte, extent.len - from_byte)?;
    stream.receive().map(drop)
}

#[allow(unsafe_code)]
fn expose(stream: &Blocking, ports: &Ports, pool: &Pool, extent: Extent) -> Option<(Port, Window)> {
    if extent.len < EXPOSED_BYTES_MIN || !ports.is_wanted() {
        return None;
    }
    let mut port = ports.take(stream.local_ip().ok()?).ok()?;
    let bytes = NonNull::slice_from_raw_parts(pool.pointer(extent), extent.len as usize);
    // SAFETY: the pool is mapped for all of `send_parcel`, which withdraws the bytes or drops the port.
    let window = unsafe { port.expose(bytes, millpond_log::random_id()) };
    window.inspect_err(|cause| ports.note_failure(cause.to_string())).ok().map(|window| (port, window))
}

/// Lets the receiver read, until it says something else than that it does.
fn serve(stream: &mut Blocking, port: &mut Port) -> io::Result<Receipt> {
    let mut stall = Stall::new();
    loop {
        stream.check_cancelled()?;
        stall.check(stream.patience)?;
        if !port.wait(stream.as_fd())? {
            continue;
        }
        while let Some(frame) = stream.try_receive()? {
            match codec::decode("a receipt", &frame).map_err(io::Error::other)? {
                Receipt::Reading => stall = Stall::new(),
                last => return Ok(last),
            }
        }
    }
}

/// One that is arriving. Its errors are `Corrupt` if a checksum fails, and else `Unavailable`.
pub struct Parcel<'a> {
    stream: &'a mut Blocking,
    ports: &'a Ports,
    header: Header,
    len: u64,
    bytes_read: u64,
    /// Why it gave up on the window. That counts against the fabric only if the connection does better.
    setback: Option<io::Error>,
}

pub(crate) fn broken(cause: io::Error) -> Error {
    error!(Unavailable, "{cause}")
}

impl<'a> Parcel<'a> {
    /// `header` is its first frame.
    pub fn new(stream: &'a mut Blocking, ports: &'a Ports, header: &[u8], len: u64) -> Result<Self> {
        match codec::decode::<Option<Header>>("a parcel", header) {
            Ok(Some(header)) if header.checksums.len() as u64 == len.div_ceil(CHECKSUM_SPAN_BYTES) => {
                Ok(Self { stream, ports, header, len, bytes_read: 0, setback: None })
            }
            _ => bail!(Unavailable, "it no longer has the record"),
        }
    }

    /// Fills `out`, which is whole spans or all that is left. Each span is checked while it is still in the cache.
    pub fn read(&mut self, out: &mut [u8]) -> Result<()> {
        if let Some(window) = self.header.window.take() {
            match self.read_remotely(&window, out) {
                Ok(true) => {
                    (self.header.window, self.bytes_read) =
                        (Some(window), self.bytes_read + out.len() as u64);
                    return Ok(());
                }
                declined => self.setback = declined.err(),
            }
            self.stream.send(&codec::encode(&Receipt::SendFrom(self.bytes_read))).map_err(broken)?;
        }
        for span in out.chunks_mut(SPAN) {
            let checksum = self.header.checksums[self.bytes_read as usize / SPAN];
            self.bytes_read += span.len() as u64;
            self.stream.receive_raw(span, self.len - self.bytes_read).map_err(broken)?;
            if crc32c(span) != checksum {
                bail!(Corrupt, "its bytes fail their checksum");
            }
        }
        Ok(())
    }

    /// False if this end has no port like the sender's.
    fn read_remotely(&mut self, window: &Window, out: &mut [u8]) -> io::Result<bool> {
        let (ip, len) = (self.stream.local_ip()?, out.len() as u64);
        let Ok(port) = self.ports.take(ip) else { return Ok(false) };
        if port.provider() != window.provider {
            self.ports.keep(ip, port);
            return Ok(false);
        }
        let (socket, reading) = (self.stream.as_fd().try_clone_to_owned()?, codec::encode(&Receipt::Reading));
        let (mut stall, mut told_at) = (Stall::new(), Instant::now());
        let checksums = &self.header.checksums[self.bytes_read as usize / SPAN..];
        let watch = |progress: Progress| {
            match progress {
                Progress::Piece(at, piece) if crc32c(piece) == checksums[at / SPAN] => stall = Stall::new(),
                Progress::Piece(..) => return Err(io::Error::other("a remote read gave wrong bytes")),
                Progress::Waiting => stall.check(self.stream.patience)?,
            }
            if told_at.elapsed() > BEAT {
                told_at = Instant::now();
                self.stream.send(&reading)?;
            }
            self.stream.check_cancelled()
        };
        let port = port.read((window, self.bytes_read), (out, SPAN), socket.as_fd(), watch)?;
        self.ports.keep(ip, port);
        self.ports.note_read(len);
        // The caller may take its time before it asks for more.
        if self.bytes_read + len < self.len {
            self.stream.send(&reading)?;
        }
        Ok(true)
    }

    /// Returns the checksums.
    pub fn finish(self) -> Result<Vec<u32>> {
        self.stream.send(&codec::encode(&Receipt::Whole)).map_err(broken)?;
        self.setback.iter().for_each(|cause| self.ports.note_failure(cause.to_string()));
        Ok(self.header.checksums)
    }
}
