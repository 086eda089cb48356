//! Writes to tables. Their tickets are logged first, so a write that a later life makes again meets its receipts.

use std::fmt::Arguments;

use millpond_log::{lock, random_id};
use millpond_model::Result;
use millpond_protocol::table::call::Ticket;

/// A batch takes more tickets in one life than in another, so each has a range of its own.
const BATCH_TICKETS: u64 = 1 << 24;

/// All that must be the same in each try at one write.
pub(crate) struct Once {
    next: Ticket,
    pub stamp: u64,
    /// An earlier life died during this write.
    pub is_repeated: bool,
}

impl Once {
    /// The ticket after which those of the next batch begin.
    pub fn batch(&mut self) -> Ticket {
        let first = self.next;
        self.next.number += BATCH_TICKETS;
        first
    }
}

#[inline]
pub(crate) fn write(name: Arguments, write: impl FnOnce(Option<&mut Once>) -> Result<()>) -> Result<()> {
    let Some(call) = super::enter(name) else { return write(None) };
    let mut is_repeated = true;
    let (next, stamp) = call.once(|| {
        is_repeated = false;
        (
            lock(&call.rank.next_ticket).unwrap_or_else(|| Ticket { caller: random_id(), number: 0 }),
            random_id(),
        )
    });
    let mut once = Once { next, stamp, is_repeated };
    let written = call.once(|| write(Some(&mut once)));
    if !is_repeated {
        *lock(&call.rank.next_ticket) = Some(once.next);
    }
    written
}
