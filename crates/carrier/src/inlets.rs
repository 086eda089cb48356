//! A rank's TCP connections from those that send to it. One is read only while the rank wants something of it.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ops::Range};

use millpond_model::{Address, Result};
use millpond_net::{Connection, Listener};
use millpond_replay::{Envelope, RequestId};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use crate::{
    Frame, Plan, decode, encode,
    fabric::{Fabric, Inflow, Invitation},
    frame::HEADER_BYTES,
};

/// Enough for many short frames, and little of a long message, whose bytes go straight to their buffer.
const AHEAD_BYTES: usize = 16 << 10;
/// Beyond so many connections that have not said who they are, the oldest is dropped. A real sender dials again.
const STRANGERS_MAX: usize = 256;

/// A sender's first words, after the handshake.
#[derive(Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub from: u32,
    pub to: u32,
    /// Of its medium, if it would send through that.
    pub provider: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// The number of the message to begin with.
    pub first: u64,
    pub invitation: Option<Invitation>,
}

/// The program's memory for a message.
#[derive(Debug)]
pub struct Buffer {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it stands for memory that nobody else uses meanwhile.
unsafe impl Send for Buffer {}

impl Buffer {
    /// # Safety
    /// The bytes may be written, and nothing else uses them, until the receive is complete.
    pub unsafe fn new(start: *mut u8, bytes: usize) -> Self {
        Self { start, bytes }
    }

    /// As much as it has of `range`.
    #[inline]
    pub fn part(&mut self, range: Range<u64>) -> &mut [u8] {
        let end = self.bytes.min(range.end as usize);
        if range.start as usize >= end {
            return &mut [];
        }
        // SAFETY: the range is inside what `new` was promised.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.add(range.start as usize), end - range.start as usize)
        }
    }

    fn put(&mut self, offset: u64, bytes: &[u8]) {
        let part = self.part(offset..offset + bytes.len() as u64);
        part.copy_from_slice(&bytes[..part.len()]);
    }
}

enum Sink {
    /// No receive has matched it. Its bytes are read only to get at a later frame.
    Kept(Vec<u8>),
    Filled(RequestId, Buffer),
    Dropped,
}

/// The message that is coming in.
struct Body {
    envelope: Envelope,
    read: u64,
    sink: Sink,
    /// Its connection broke, and it comes again from its header on.
    is_cut: bool,
}

#[derive(Default)]
struct Inlet {
    socket: Option<(Connection, Option<Inflow>)>,
    ahead: Vec<u8>,
    unread: Range<usize>,
    body: Option<Body>,
    /// Whole messages that no receive has matched, by number.
    kept: BTreeMap<u64, Vec<u8>>,
}

/// 0 if there is nothing now. A connection that has ended is dropped.
fn receive(socket: &mut Option<(Connection, Option<Inflow>)>, out: &mut [u8]) -> usize {
    let read = socket.as_mut().map(|(socket, flow)| match flow {
        Some(flow) => flow.read(socket, out),
        None => rustix::io::read(socket, out),
    });
    match read {
        Some(Ok(read @ 1..)) => return read,
        Some(Err(Errno::AGAIN | Errno::INTR)) => {}
        _ => *socket = None,
    }
    0
}

impl Inlet {
    fn read_ahead(&mut self) -> bool {
        self.ahead.resize(AHEAD_BYTES, 0);
        self.ahead.copy_within(self.unread.clone(), 0);
        let left = self.unread.len();
        self.unread = 0..left + receive(&mut self.socket, &mut self.ahead[left..]);
        self.unread.len() > left
    }

    /// Returns whether the next header can be read.
    fn read_body(&mut self, filled: &mut Vec<RequestId>) -> bool {
        while let Some(body) = self.body.as_mut().filter(|body| !body.is_cut) {
            let rest = body.read..body.envelope.bytes;
            if rest.is_empty() {
                let Body { envelope, sink, .. } = self.body.take().expect("it is there");
                match sink {
                    Sink::Kept(bytes) => drop(self.kept.insert(envelope.number, bytes)),
                    Sink::Filled(request, _) => filled.push(request),
                    Sink::Dropped => {}
                }
            } else if !self.unread.is_empty() {
                let bytes = &self.ahead[self.unread.clone()];
                let bytes = &bytes[..bytes.len().min((rest.end - rest.start) as usize)];
                match &mut body.sink {
                    Sink::Kept(kept) => kept.extend(bytes),
                    Sink::Filled(_, buffer) => buffer.put(body.read, bytes),
                    Sink::Dropped => {}
                }
                body.read += bytes.len() as u64;
                self.unread.start += bytes.len();
            } else if let Sink::Filled(_, buffer) = &mut body.sink
                && let part @ [_, ..] = buffer.part(rest)
            {
                match receive(&mut self.socket, part) {
                    0 => return false,
                    read => body.read += read as u64,
                }
            } else if !self.read_ahead() {
                return false;
            }
        }
        true
    }

    fn poll(&mut self, filled: &mut Vec<RequestId>) -> Result<Option<Envelope>> {
        let before = filled.len();
        // A receive that is complete may have been all that the rank wanted.
        while self.read_body(filled) && filled.len() == before {
            let Some(header) = self.ahead[self.unread.clone()].first_chunk() else {
                if self.read_ahead() {
                    continue;
                }
                break;
            };
            let frame = Frame::decode(header)?;
            self.unread.start += HEADER_BYTES;
            match &mut self.body {
                _ if !frame.is_message() => {}
                Some(body) if body.envelope == frame.envelope => {
                    body.is_cut = false;
                    continue;
                }
                Some(body)
                    if matches!(body.sink, Sink::Filled(..))
                        || frame.envelope.number <= body.envelope.number =>
                {
                    return Err(millpond_replay::diverged("a sender has changed a message"));
                }
                // One that was cut has been trimmed since, so the rank will jump past it.
                _ => {
                    let sink = Sink::Kept(Vec::new());
                    self.body = Some(Body { envelope: frame.envelope, read: 0, sink, is_cut: false });
                }
            }
            return Ok(Some(frame.envelope));
        }
        Ok(None)
    }
}

pub struct Inlets {
    rank: u32,
    size: u32,
    listener: Listener,
    fabric: Option<Fabric>,
    strangers: Vec<Connection>,
    inlets: BTreeMap<u32, Inlet>,
    filled: Vec<RequestId>,
}

impl Inlets {
    pub fn bind(plan: &Plan, rank: u32) -> Result<(Self, Address)> {
        let (listener, address) = Listener::bind_tcp(plan.listen, &plan.key())?;
        let (strangers, inlets, filled) = Default::default();
        Ok((
            Self {
                rank,
                size: plan.size(),
                listener,
                fabric: Fabric::open(plan)?,
                strangers,
                inlets,
                filled,
            },
            address,
        ))
    }

    pub fn is_connected(&self, source: u32) -> bool {
        self.inlets.get(&source).is_some_and(|inlet| inlet.socket.is_some())
    }

    pub fn has_strangers(&self) -> bool {
        !self.strangers.is_empty()
    }

    /// Takes new connections, and tells each sender the number of the message that comes `next`.
    pub fn accept(&mut self, next: impl Fn(u32) -> u64) -> Result<()> {
        while let Some(connection) = self.listener.accept()? {
            if self.strangers.len() == STRANGERS_MAX {
                self.strangers.remove(0);
            }
            self.strangers.push(connection);
        }
        for mut connection in std::mem::take(&mut self.strangers) {
            let Greeting { from: source, provider, .. } =
                match connection.flush().and_then(|()| connection.receive()) {
                    Ok(Some(greeting)) => match decode::<Greeting>(&greeting) {
                        Ok(greeting) if greeting.to == self.rank && greeting.from < self.size => greeting,
                        _ => continue,
                    },
                    Ok(None) => {
                        self.strangers.push(connection);
                        continue;
                    }
                    Err(_) => continue,
                };
            let inlet = self.inlets.entry(source).or_default();
            inlet.body.take_if(|body| matches!(body.sink, Sink::Dropped));
            if let Some(body) = &mut inlet.body {
                (body.read, body.is_cut) = (0, true);
                if let Sink::Kept(bytes) = &mut body.sink {
                    bytes.clear();
                }
            }
            let first = inlet.body.as_ref().map_or(next(source), |body| body.envelope.number);
            let (flow, invitation) = provider.and_then(|provider| self.fabric?.invite(&provider)).unzip();
            connection.send(&encode(&Welcome { first, invitation }));
            (inlet.socket, inlet.unread) = (connection.flush().is_ok().then_some((connection, flow)), 0..0);
        }
        Ok(())
    }

    /// The sources that may have a frame, found with one system call.
    pub fn ready(&self, sources: &mut Vec<u32>) {
        let sockets =
            || self.inlets.iter().filter_map(|(&source, inlet)| Some((source, &inlet.socket.as_ref()?.0)));
        let mut watched: Vec<_> = sockets().map(|(_, socket)| PollFd::new(socket, PollFlags::IN)).collect();
        if watched.len() == 1 || poll(&mut watched, Some(&Timespec::default())).is_ok() {
            let ready =
                sockets().zip(&watched).filter(|(_, it)| watched.len() == 1 || !it.revents().is_empty());
            sources.extend(ready.map(|((source, _), _)| source));
        }
        let needs_no_socket = |(_, inlet): &(&u32, &Inlet)| {
            !inlet.unread.is_empty() || inlet.body.is_some() || matches!(inlet.socket, Some((_, Some(_))))
        };
        sources.extend(self.inlets.iter().filter(needs_no_socket).map(|(source, _)| source));
    }

    /// The next frame's envelope. Its message is kept until [`Self::fill`] or [`Self::discard`].
    pub fn poll(&mut self, source: u32) -> Result<Option<Envelope>> {
        self.inlets.get_mut(&source).map_or(Ok(None), |inlet| inlet.poll(&mut self.filled))
    }

    pub fn poll_filled(&mut self) -> Option<RequestId> {
        self.filled.pop()
    }

    pub fn fill(&mut self, source: u32, number: u64, request: RequestId, mut buffer: Buffer) {
        let inlet = self.inlets.get_mut(&source).expect("the message came from it");
        if let Some(bytes) = inlet.kept.remove(&number) {
            buffer.put(0, &bytes);
            return self.filled.push(request);
        }
        let body = inlet.body.as_mut().filter(|body| body.envelope.number == number);
        let body = body.expect("the message is coming in");
        if let Sink::Kept(bytes) = &body.sink {
            buffer.put(0, bytes);
        }
        body.sink = Sink::Filled(request, buffer);
        inlet.read_body(&mut self.filled);
    }

    /// For the message whose envelope came last.
    pub fn discard(&mut self, source: u32) {
        if let Some(body) = self.inlets.get_mut(&source).and_then(|inlet| inlet.body.as_mut()) {
            body.sink = Sink::Dropped;
        }
    }

    /// Makes every sender ask again where to begin.
    pub fn rewind(&mut self) {
        self.inlets.clear();
    }
}
