//! The client's part of the pool. It is carved up with no message, and topped up between steps.

use std::task::Poll;

use millpond_model::{Error, Extent, Result, error};
use rangemap::RangeSet;

use super::{Event, Session, Taker, Ticket};
use crate::{
    keeper::ALIGN_BYTES,
    message::{Answer, Need, Request},
};

/// Leases start this small, so that thousands of clients fit.
const LEASE_BYTES_MIN: u64 = 256 << 10;
/// The most that a lease adds on the guess that a step will go on as it began.
const GUESS_BYTES_MAX: u64 = 64 << 20;
/// A writer does not wake for less, unless that is all it needs.
const SCRAP_BYTES: u64 = 32 << 10;

#[derive(Default)]
pub(super) struct Lease {
    pub free: RangeSet<u64>,
    /// The one open request, and whether a caller waits on its ticket.
    asked: Option<(Ticket, bool)>,
    /// Granted to a caller that has not come for it yet, so a recall leaves it.
    promised: Option<Ticket>,
    /// The server wants records as soon as they are written.
    pub recalled: bool,
    /// The home has no room, so the rest of this step goes to the client's own pool.
    pub elsewhere: bool,
    pub stall: Option<Error>,
}

impl Lease {
    pub fn disown(&mut self, ticket: Ticket) {
        self.promised.take_if(|promised| *promised == ticket);
        if self.asked == Some((ticket, true)) {
            self.asked = Some((ticket, false));
        }
    }
}

/// Up to `bytes`, going on from `after` if that is free.
pub(super) fn take_some(free: &mut RangeSet<u64>, bytes: u64, after: Option<u64>) -> Option<Extent> {
    let range = after.and_then(|after| free.get(&after)).or_else(|| free.first())?;
    let extent =
        Extent { offset: range.start, len: bytes.next_multiple_of(ALIGN_BYTES).min(range.end - range.start) };
    free.remove(extent.range());
    Some(extent)
}

/// Whole pages in one piece.
pub(super) fn take_pages(free: &mut RangeSet<u64>, bytes: u64, page_bytes: u64) -> Option<Extent> {
    let len = bytes.next_multiple_of(page_bytes);
    let pages = |start: u64| Extent { offset: start.next_multiple_of(page_bytes), len };
    let extent = pages(free.iter().find(|range| pages(range.start).end() <= range.end)?.start);
    free.remove(extent.range());
    Some(extent)
}

impl Session {
    /// Why the server cannot give room yet, if it has said.
    pub fn stall(&self) -> Option<&Error> {
        self.lease.stall.as_ref()
    }

    /// `Ready` once the caller has no request open, so that it may look at the lease again.
    pub(super) fn poll_lease(&mut self, ticket: &mut Option<Ticket>) -> Poll<Result<()>> {
        let Some(asked) = *ticket else { return Poll::Ready(Ok(())) };
        let result = match &self.broken {
            Some(cause) => self.answers.remove(&asked).map_or(Err(cause.clone()), |answer| *answer),
            None => std::task::ready!(self.poll_answer(asked)),
        };
        *ticket = None;
        self.lease.disown(asked);
        Poll::Ready(result.map(drop))
    }

    /// Asks for `bytes`, and more in proportion to the `written_bytes` of the step so far.
    pub(super) fn ask_lease(
        &mut self,
        bytes: u64,
        contiguous: bool,
        written_bytes: u64,
        ticket: &mut Option<Ticket>,
    ) {
        if self.lease.asked.is_some() {
            return;
        }
        // What the server may have to move to make room must be its own.
        self.hand_over_written();
        self.give_back();
        let bytes = bytes.next_multiple_of(ALIGN_BYTES);
        let guess = written_bytes.clamp(LEASE_BYTES_MIN, GUESS_BYTES_MAX).min(self.capacity() / 16);
        let need = Need {
            bytes_min: if contiguous { bytes } else { bytes.min(SCRAP_BYTES).min(guess) },
            bytes_wanted: bytes.max(guess),
            contiguous,
            ahead: false,
            step_bytes: written_bytes + bytes,
        };
        let asked = Ticket(self.send(Request::Lease(need), Taker::Lease));
        (self.lease.asked, *ticket) = (Some((asked, true)), Some(asked));
    }

    /// Expects the next step to be like the last, and leases for it while the program computes.
    pub(super) fn lease_ahead(&mut self, step_bytes: u64, contiguous: bool) {
        let lens = self.lease.free.iter().map(|range| range.end - range.start);
        let have = if contiguous { lens.max().unwrap_or(0) } else { lens.sum() };
        if have >= step_bytes
            || self.lease.asked.is_some()
            || self.closing
            || self.broken.is_some()
            || !self.is_resident()
        {
            return;
        }
        if contiguous && self.lease.promised.is_none() {
            self.give_back();
        }
        let lacking = (if contiguous { step_bytes } else { step_bytes - have }).next_multiple_of(ALIGN_BYTES);
        let bytes_wanted = lacking.max(LEASE_BYTES_MIN.min(self.capacity() / 16));
        let bytes_min = if contiguous { lacking } else { ALIGN_BYTES };
        let need = Need { bytes_min, bytes_wanted, contiguous, ahead: true, step_bytes: 0 };
        self.lease.asked = Some((Ticket(self.send(Request::Lease(need), Taker::Lease)), false));
    }

    pub(super) fn capacity(&self) -> u64 {
        self.welcome.as_ref().map_or(0, |welcome| welcome.capacity)
    }

    pub(super) fn leased(&mut self, result: Result<Answer>) {
        let Some((ticket, awaited)) = self.lease.asked.take() else { return };
        (self.lease.stall, self.lease.recalled) = (None, false);
        let result = result.and_then(|answer| match answer {
            Answer::Leased(extents) => {
                self.lease.free.extend(extents.iter().map(|extent| extent.range()));
                if !awaited {
                    self.events.push_back(Event::Leased(extents));
                }
                Ok(Answer::Done)
            }
            Answer::Elsewhere => {
                self.lease.elsewhere = true;
                Ok(Answer::Done)
            }
            other => Err(error!(Corrupt, "the server answered a lease with {other:?}")),
        });
        if awaited {
            self.lease.promised = Some(ticket);
            self.answers.insert(ticket, Box::new(result));
        }
    }

    pub(super) fn recall(&mut self) {
        self.lease.recalled = true;
        self.hand_over_written();
        if self.lease.promised.is_none() {
            self.give_back();
        }
    }

    pub(super) fn give_back(&mut self) {
        if !self.lease.free.is_empty() {
            let extents = std::mem::take(&mut self.lease.free).into_iter().map(Extent::from).collect();
            self.send(Request::GiveBack(extents), Taker::Nobody);
        }
    }
}
