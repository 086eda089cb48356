//! Requests, and the messages that they match.

use std::ops::{Index, IndexMut};

use crate::Envelope;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct RequestId(pub u64);

impl RequestId {
    /// Complete from the start, and never ended.
    pub const DONE: Self = Self(0);
}

/// `None` matches any.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub source: Option<u32>,
    pub context: u64,
    pub tag: Option<i32>,
}

impl Pattern {
    #[inline]
    pub(crate) fn matches(&self, arrival: &Arrival) -> bool {
        self.context == arrival.envelope.context
            && self.source.is_none_or(|source| source == arrival.source)
            && self.tag.is_none_or(|tag| tag == arrival.envelope.tag)
    }
}

/// A message whose envelope has come. Its bytes stay with the carrier until it is matched.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub source: u32,
    pub envelope: Envelope,
    /// The carrier's word for where the bytes are.
    pub place: u64,
}

impl Arrival {
    pub(crate) fn status(&self) -> Status {
        Status { bytes: self.envelope.bytes, source: self.source, tag: self.envelope.tag, cancelled: 0 }
    }
}

/// As C has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Status {
    pub bytes: u64,
    pub source: u32,
    pub tag: i32,
    pub cancelled: i32,
}

#[derive(Debug)]
pub(crate) enum State {
    /// A receive that waits for a match, or a send that waits to hear of one.
    Waiting,
    /// A receive that an earlier life went on to cancel, so it must match nothing.
    Doomed,
    Claimed(Arrival),
    Filling,
    Joining(Vec<RequestId>),
    Done,
}

pub(crate) struct Request {
    pub state: State,
    pub status: Status,
    pub is_forgotten: bool,
    /// Of a synchronous send, the receiver and the message's number.
    pub sent: Option<(u32, u64)>,
}

pub(crate) struct Requests {
    all: Vec<Request>,
    free: Vec<RequestId>,
}

impl Requests {
    pub fn new() -> Self {
        let mut requests = Self { all: Vec::new(), free: Vec::new() };
        requests.add(State::Done);
        requests
    }

    #[inline]
    pub fn add(&mut self, state: State) -> RequestId {
        let request = Request { state, status: Status::default(), is_forgotten: false, sent: None };
        if let Some(id) = self.free.pop() {
            self[id] = request;
            return id;
        }
        self.all.push(request);
        RequestId(self.all.len() as u64 - 1)
    }

    #[inline]
    pub fn end(&mut self, id: RequestId) -> Status {
        if id != RequestId::DONE {
            self.free.push(id);
        }
        self[id].status
    }

    #[inline]
    pub fn complete(&mut self, id: RequestId) {
        self[id].state = State::Done;
        if self[id].is_forgotten {
            self.end(id);
        }
    }

    #[inline]
    pub fn is_done(&self, id: RequestId) -> bool {
        match &self[id].state {
            State::Done => true,
            State::Joining(parts) => parts.iter().all(|&part| self.is_done(part)),
            _ => false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.len() == self.free.len() + 1
    }
}

impl Index<RequestId> for Requests {
    type Output = Request;

    fn index(&self, id: RequestId) -> &Request {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<RequestId> for Requests {
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.all[id.0 as usize]
    }
}
