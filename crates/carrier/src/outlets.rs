//! A rank's TCP connections to those that it sends to. Each carries frames out of its log, from the message that
//! the receiver asks for. So a broken one is only made again, whichever end has died.
//!
//! The rank writes what a socket takes at once. A thread dials, and writes the rest.

use std::{
    collections::BTreeMap,
    io::IoSlice,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use millpond_log::Pace;
use millpond_model::{Address, Error, Result};
use millpond_net::{Connection, foreign_ips};
use millpond_replay::Envelope;
use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll},
    io::Errno,
    net::{SendFlags, sendmsg},
};

use crate::{
    Board, Frame, Frames, Reader, Site, Tape, Track, decode, encode,
    fabric::{Fabric, Outflow, PIECE_BYTES_MAX},
    frame::HEADER_BYTES,
    inlets::{Greeting, Welcome},
    mapping::Mapping,
};

const STAGED_BYTES_MAX: usize = PIECE_BYTES_MAX;
const PATIENCE: Range<Duration> = Duration::from_millis(2)..Duration::from_millis(250);
/// A provider of libfabric works only when it is called: so often while it has messages to send, and else.
const FABRIC_PERIODS: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(20)];

struct Stream {
    socket: Arc<Connection>,
    /// Takes the bytes in the socket's place.
    flow: Option<Outflow>,
    frames: Frames,
    /// The receiver has all messages before this one.
    first: u64,
    /// The offsets of what is left of the present message, and its length.
    rest: (Range<u64>, u64),
    /// How much of the next frame went out before it was logged.
    early_bytes: usize,
    staged: Vec<u8>,
    sent: usize,
    /// Its socket is full.
    waits: bool,
}

impl Stream {
    fn stage(&mut self) -> Result<()> {
        self.staged.clear();
        self.sent = 0;
        while self.staged.len() < STAGED_BYTES_MAX {
            let (rest, total) = &mut self.rest;
            if rest.is_empty() {
                let Some((frame, offset)) = self.frames.poll()? else { break };
                if !frame.is_message() || frame.envelope.number >= self.first {
                    let early_bytes = std::mem::take(&mut self.early_bytes);
                    self.staged.extend(&frame.encode()[early_bytes.min(HEADER_BYTES)..]);
                    let start = offset + early_bytes.saturating_sub(HEADER_BYTES) as u64;
                    self.rest = (start..offset + frame.envelope.bytes, frame.envelope.bytes);
                }
                continue;
            }
            let filled = self.staged.len();
            self.staged.resize(STAGED_BYTES_MAX.min(filled + (rest.end - rest.start) as usize), 0);
            // A receiver in its start-up may be sent what is trimmed meanwhile. It jumps past that.
            let (copied, is_kept) =
                self.frames.copy_if_kept(rest.start, *total, &mut self.staged[filled..])?;
            if !is_kept {
                self.staged[filled..].fill(0);
            }
            self.staged.truncate(filled + copied);
            rest.start += copied as u64;
            if copied == 0 {
                break;
            }
        }
        Ok(())
    }

    fn write_early(&mut self, frame: &Frame, data: &[u8]) {
        if self.waits || !self.rest.0.is_empty() || self.flow.is_some() || frame.envelope.number < self.first
        {
            return;
        }
        let header = frame.encode();
        let parts = &mut &mut [IoSlice::new(&header), IoSlice::new(data)][..];
        while !parts.is_empty()
            && let Ok(sent) = sendmsg(&self.socket, parts, &mut Default::default(), SendFlags::NOSIGNAL)
        {
            self.early_bytes += sent;
            IoSlice::advance_slices(parts, sent);
        }
    }

    /// False if the connection has broken.
    fn write(&mut self) -> Result<bool> {
        loop {
            if self.sent == self.staged.len() {
                self.stage()?;
            }
            self.waits = !self.staged.is_empty();
            if !self.waits {
                return Ok(true);
            }
            let sent = match &mut self.flow {
                Some(flow) => flow.write(&self.socket, &self.staged[self.sent..]),
                None => rustix::net::send(&self.socket, &self.staged[self.sent..], SendFlags::NOSIGNAL),
            };
            match sent {
                Ok(sent) => self.sent += sent,
                Err(Errno::INTR) => {}
                Err(cause) => return Ok(cause == Errno::AGAIN),
            }
        }
    }
}

struct Shared {
    /// `None` while there is no connection.
    streams: Mutex<BTreeMap<u32, Option<Stream>>>,
    wake: OwnedFd,
    has_backlog: AtomicBool,
    /// Once a connection has needed it.
    fabric: OnceLock<Option<Fabric>>,
}

impl Shared {
    fn streams(&self) -> MutexGuard<'_, BTreeMap<u32, Option<Stream>>> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fabric(&self) -> Option<Fabric> {
        self.fabric.get().copied().flatten()
    }

    fn write_backlog(&self) -> Result<()> {
        let mut has_backlog = false;
        for slot in self.streams().values_mut() {
            if let Some(stream) = slot.as_mut().filter(|stream| stream.waits) {
                // If it has broken, the thread finds that out too.
                has_backlog |= stream.write()? && stream.waits;
            }
        }
        self.has_backlog.store(has_backlog, Relaxed);
        Ok(())
    }
}

pub struct Outlets(Arc<Shared>);

impl Outlets {
    /// `locate` gives the address at which a rank last listened. `fail` is for a log that cannot be read.
    pub fn start(
        site: Arc<Site>,
        rank: u32,
        locate: impl FnMut(u32) -> Option<Address> + Send + 'static,
        fail: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Self> {
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::io("cannot make an event descriptor", cause))?;
        let shared = Arc::new(Shared {
            streams: Mutex::default(),
            wake,
            has_backlog: false.into(),
            fabric: OnceLock::new(),
        });
        let (tape, board) = (site.tape(rank, Track::Messages)?, site.board_of(rank)?);
        let locate = Box::new(locate);
        let mut dialler = Dialler {
            shared: shared.clone(),
            site,
            rank,
            tape,
            board,
            locate,
            dials: BTreeMap::new(),
            moves: 0,
        };
        for to in (0..dialler.site.plan.size()).filter(|&to| !dialler.site.plan.are_near(rank, to)) {
            if dialler.board.mailbox(to).link() != 0 {
                shared.streams().insert(to, None);
            }
        }
        let run = move || {
            let Err(error) = dialler.run();
            fail(error);
        };
        millpond_log::spawn("millpond-send", Pace::Prompt, run)?;
        Ok(Self(shared))
    }

    /// Sends what the socket takes of the message that is logged next, so that the copy to the log delays nobody. If
    /// the rank dies before that, its replay logs the message, and the receiver does not ask for it again.
    pub fn send_early(&self, to: u32, envelope: Envelope, data: &[u8]) {
        if let Some(Some(stream)) = self.0.streams().get_mut(&to) {
            stream.write_early(&Frame { previous: 0, ordinal: 0, to, envelope }, data);
        }
    }

    /// The log has more for `to`.
    pub fn push(&self, to: u32) -> Result<()> {
        let mut streams = self.0.streams();
        let is_news = match streams.get_mut(&to) {
            Some(Some(stream)) if !stream.waits => stream.write()? && stream.waits,
            Some(_) => false,
            None => streams.insert(to, None).is_none(),
        };
        if is_news {
            self.0.has_backlog.store(true, Relaxed);
            let _ = rustix::io::write(&self.0.wake, &1u64.to_ne_bytes());
        }
        Ok(())
    }

    /// For a rank that waits, and may share its only core with the thread.
    #[inline]
    pub fn help(&self) -> Result<()> {
        self.0.fabric().map(Fabric::advance);
        if self.0.has_backlog.load(Relaxed) { self.0.write_backlog() } else { Ok(()) }
    }
}

struct Dial {
    connection: Option<Connection>,
    attempts: u32,
    due: Instant,
    /// The last connection's flow has failed, so each address is first tried for TCP alone. If those tries fail too,
    /// the receiver has died, and the fabric may serve its successor.
    shuns_fabric: bool,
}

impl Dial {
    fn new(shuns_fabric: bool) -> Self {
        Self { connection: None, attempts: 0, due: Instant::now(), shuns_fabric }
    }
}

struct Dialler {
    shared: Arc<Shared>,
    site: Arc<Site>,
    rank: u32,
    tape: Arc<Tape>,
    board: Arc<Mapping<Board>>,
    locate: Box<dyn FnMut(u32) -> Option<Address> + Send>,
    dials: BTreeMap<u32, Dial>,
    moves: u64,
}

impl Dialler {
    fn run(&mut self) -> Result<std::convert::Infallible> {
        loop {
            let moves = self.site.board.moves.load(Relaxed);
            if std::mem::replace(&mut self.moves, moves) != moves {
                self.dials.clear();
                self.shared.streams().values_mut().for_each(|slot| *slot = None);
            }
            let down: Vec<_> =
                self.shared.streams().iter().filter(|(_, slot)| slot.is_none()).map(|(&to, _)| to).collect();
            if !down.is_empty() && self.shared.fabric.get().is_none() {
                let _ = self.shared.fabric.set(Fabric::open(&self.site.plan)?);
            }
            down.into_iter().for_each(|to| self.dial(to));
            self.shared.write_backlog()?;
            self.wait();
        }
    }

    fn dial(&mut self, to: u32) {
        let dial = self.dials.entry(to).or_insert_with(|| Dial::new(false));
        if dial.connection.is_none() && dial.due <= Instant::now() {
            dial.connection = (self.locate)(to).and_then(|address| {
                let ips = foreign_ips(&address);
                let ip = ips[dial.attempts as usize % ips.len()];
                let mut connection =
                    Connection::dial((ip, address.port()).into(), &self.site.plan.key()).ok()?;
                connection.limit_silence(self.site.plan.failure_timeout);
                let is_plain = dial.shuns_fabric && (dial.attempts as usize) < ips.len();
                let provider = self.shared.fabric().filter(|_| !is_plain).and_then(Fabric::provider);
                connection.send(&encode(&Greeting { from: self.rank, to, provider }));
                Some(connection)
            });
            dial.due = Instant::now() + PATIENCE.end.min(PATIENCE.start * (1 << dial.attempts.min(8)));
            dial.attempts += 1;
        }
        let Some(mut connection) = dial.connection.take() else { return };
        match connection.flush().and_then(|()| connection.receive()) {
            Ok(None) => dial.connection = Some(connection),
            Ok(Some(answer)) => {
                let Ok(Welcome { first, invitation }) = decode(&answer) else { return };
                let flow = invitation.map(|invitation| self.shared.fabric()?.accept(invitation));
                if matches!(flow, Some(None)) {
                    return;
                }
                let stream = Stream {
                    flow: flow.flatten(),
                    socket: Arc::new(connection),
                    frames: Frames::new(Reader::new(self.tape.clone()), self.board.clone(), to),
                    first,
                    rest: (0..0, 0),
                    early_bytes: 0,
                    staged: Vec::new(),
                    sent: 0,
                    waits: true,
                };
                self.shared.streams().insert(to, Some(stream));
                self.dials.remove(&to);
            }
            Err(_) => {}
        }
    }

    /// A receiver sends nothing but a flow's credit, so any other connection that can be read has ended.
    fn wait(&mut self) {
        let flags = |writes| if writes { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let (mut streams, mut is_busy) = (Vec::new(), self.shared.fabric().is_some_and(Fabric::advance));
        for (&to, stream) in self.shared.streams().iter().filter_map(|(to, slot)| Some((to, slot.as_ref()?)))
        {
            streams.push((to, stream.socket.clone(), stream.waits && stream.flow.is_none()));
            is_busy |= stream.waits && stream.flow.as_ref().is_some_and(Outflow::has_credit);
        }
        let dials = self.dials.values().filter_map(|dial| dial.connection.as_ref());
        let mut watched: Vec<_> = (streams.iter().map(|(_, socket, waits)| (socket.as_fd(), *waits)))
            .chain(dials.map(|connection| (connection.as_fd(), connection.wants_write())))
            .chain([(self.shared.wake.as_fd(), false)])
            .map(|(socket, writes)| PollFd::from_borrowed_fd(socket, flags(writes)))
            .collect();
        let idle = self.dials.values().filter(|dial| dial.connection.is_none());
        let patience = idle.map(|dial| dial.due.saturating_duration_since(Instant::now()));
        let patience =
            patience.chain(self.shared.fabric().map(|_| FABRIC_PERIODS[usize::from(!is_busy)])).min();
        let _ = poll(&mut watched, Timespec::try_from(patience.unwrap_or(PATIENCE.end)).ok().as_ref());
        let _ = rustix::io::read(&self.shared.wake, &mut [0; 8]);
        let stirred: Vec<_> =
            watched.iter().map(|it| !it.revents().difference(PollFlags::OUT).is_empty()).collect();
        for ((to, socket, _), is_stirred) in streams.iter().zip(stirred) {
            self.shared.streams().entry(*to).or_default().take_if(|stream| match &mut stream.flow {
                Some(flow) if flow.has_failed(self.site.plan.failure_timeout) => {
                    self.dials.insert(*to, Dial::new(true));
                    true
                }
                Some(flow) => is_stirred && !flow.take_credit(socket),
                None => is_stirred,
            });
        }
    }
}
