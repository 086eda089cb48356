//! Writing a step: the one copy on the caller's time, or on the copier's.

use std::{sync::Arc, task::Poll, time::Duration};

use millpond_log::ArrayView;
use millpond_model::{Error, Json, Result, bail, error, units::format_bytes};
use millpond_protocol::{
    message::{Lane, Role},
    session::{Block, DraftId, Layout, Session, Ticket},
    vote::Likeness,
};

use crate::{
    Client, Interrupt, reserve,
    shared::{Attachment, Phase, Shared, State},
};

/// A copy this large gives the program a chance to interrupt.
const LONG_COPY_BYTES: u64 = 4 << 20;

/// A step, a sub-transaction or a general transaction, in one store. Dropping one that is open aborts it, unless it
/// is a step of a general one.
pub struct Transaction {
    pub(crate) client: Client,
    pub(crate) id: DraftId,
    /// Its lease is in this buffer, whatever the client is attached to later.
    pub(crate) attachment: Option<Arc<Attachment>>,
}

impl Client {
    pub fn begin(&self, lane: &Lane, number: u64) -> Result<Transaction> {
        let awaited = || format!("step {number} of {:?}", lane.stream);
        let begun = self.open_draft(awaited, |session, ticket| session.begin(lane, number, ticket));
        begun.unwrap_or_else(|halt| {
            let mut state = self.shared.enter()?;
            state.session.skip(lane, number);
            self.shared.flush(&mut state);
            Err(halt.at_step(number))
        })
    }

    /// The outer error means that the call stopped waiting for `begin`.
    pub(crate) fn open_draft(
        &self,
        subject: impl FnOnce() -> String,
        mut begin: impl FnMut(&mut Session, &mut Option<Ticket>) -> Poll<Result<DraftId>>,
    ) -> Result<Result<Transaction>> {
        if let Err(error) = self.attach(Role::Writer) {
            return Ok(Err(error));
        }
        let (shared, mut ticket) = (&self.shared, None);
        let begun = shared.wait(Some(shared.timeout), shared.interrupt, |state| {
            let attachment = state.attachment.clone();
            begin(&mut state.session, &mut ticket).map(|begun| Ok(begun.map(|id| (id, attachment))))
        });
        let halt = match begun {
            Ok(Some(begun)) => {
                return Ok(begun.map(|(id, attachment)| Transaction {
                    client: self.clone(),
                    id,
                    attachment,
                }));
            }
            Ok(None) => {
                let (subject, timeout) = (subject(), shared.timeout);
                error!(
                    Timeout,
                    "{subject} has waited {timeout:?} for a server, or for other ranks to vote on earlier steps"
                )
            }
            Err(error) => error,
        };
        let mut state = shared.enter()?;
        ticket.into_iter().for_each(|ticket| state.session.release(ticket));
        shared.flush(&mut state);
        Err(halt)
    }
}

impl Transaction {
    /// The handle of a draft inside this one, which uses its lease.
    pub(crate) fn part(&self, id: DraftId) -> Self {
        Self { client: self.client.clone(), id, attachment: self.attachment.clone() }
    }

    pub fn put(&self, name: &str, array: &ArrayView, layout: Layout) -> Result<()> {
        let (shared, mut block) = (&self.client.shared, self.declare(name, array, layout)?);
        let copied = copy(shared, self.attachment.as_deref(), &mut block, array, shared.interrupt);
        self.conclude(&mut *shared.enter()?, block);
        copied.map_err(|error| error.context(format_args!("cannot put {name:?}")))
    }

    /// After a block's copy.
    pub(crate) fn conclude(&self, state: &mut State, block: Block) {
        let shared = &self.client.shared;
        state.session.conclude(block);
        // Another thread may have committed meanwhile, and be waiting.
        if state.session.is_open(self.id) { shared.flush(state) } else { shared.publish(state) }
    }

    pub fn put_later(
        &self,
        name: &str,
        array: ArrayView<'static>,
        owner: Box<dyn Send>,
        layout: Layout,
    ) -> Result<()> {
        self.client.check_process()?;
        self.client.shared.copier.start()?;
        let mut block = self.declare(name, &array, layout)?;
        let (shared, attachment, id, name) =
            (self.client.shared.clone(), self.attachment.clone(), self.id, name.to_owned());
        self.client.shared.copier.run(move || {
            let copied = copy(&shared, attachment.as_deref(), &mut block, &array, Interrupt::new(None));
            // Before anyone hears that it is copied, so that the program can count on having its memory back.
            drop(owner);
            let mut state = shared.state();
            if let Err(error) = copied {
                state.session.fail(id, error.context(format_args!("cannot put {name:?}")));
                reserve::seal(&shared, &mut state);
            }
            state.session.conclude(block);
            shared.publish(&mut state);
        });
        Ok(())
    }

    pub(crate) fn declare(&self, name: &str, array: &ArrayView, layout: Layout) -> Result<Block> {
        let shared = &self.client.shared;
        let mut state = shared.enter()?;
        let alone = state.session.welcome().filter(|welcome| !welcome.company);
        let capacity = alone.map_or(u64::MAX, |welcome| welcome.capacity.saturating_add(welcome.spill_bytes));
        if array.byte_count() > capacity {
            let room = shared.locator.overflow_room();
            if array.byte_count() - capacity > room {
                let [size, capacity, room] = [array.byte_count(), capacity, room].map(format_bytes);
                bail!(
                    Full,
                    "cannot put {name:?}: {size} can never fit the buffer of {capacity} and the {room} free in the directory; \
                     free some space there, or raise the memory setting"
                );
            }
        }
        state.session.declare(self.id, name, array.dtype(), array.shape(), layout)
    }

    pub fn set_attr(&self, name: &str, value: Option<Json>) -> Result<()> {
        self.client.shared.enter()?.session.set_attr(self.id, name, value)
    }

    pub fn set_likeness(&self, likeness: Likeness) -> Result<()> {
        self.client.shared.enter().map(|mut state| state.session.set_likeness(self.id, likeness))
    }

    pub fn commit(&self) -> Result<()> {
        self.seal(|session| session.commit(self.id))
    }

    pub fn abort(&self, reason: &str) -> Result<()> {
        self.seal(|session| session.abort(self.id, reason))
    }

    fn seal(&self, how: impl FnOnce(&mut Session) -> Result<()>) -> Result<()> {
        let shared = &self.client.shared;
        let mut state = shared.enter()?;
        let sealed = how(&mut state.session);
        reserve::seal(shared, &mut state);
        shared.publish(&mut state);
        sealed
    }

    pub fn is_open(&self) -> bool {
        self.client.shared.enter().is_ok_and(|state| state.session.is_open(self.id))
    }

    pub fn is_decided(&self) -> bool {
        self.client.shared.enter().is_ok_and(|state| state.session.is_decided(self.id))
    }

    /// Also raises the failure of a copy.
    pub fn wait_copied(&self, limit: Option<Duration>) -> Result<()> {
        let shared = &self.client.shared;
        let copied = |state: &mut State| {
            if state.session.is_copied(self.id) { Poll::Ready(Ok(())) } else { Poll::Pending }
        };
        match shared.wait(limit, shared.interrupt, copied)? {
            Some(()) => Ok(()),
            None => bail!(Timeout, "the arrays are still being copied after {:?}", limit.unwrap_or_default()),
        }
    }

    /// False if it has none yet.
    pub fn outcome_within(&self, limit: Duration) -> Result<bool> {
        let shared = &self.client.shared;
        Ok(shared.wait(Some(limit), shared.interrupt, |state| state.session.poll_outcome(self.id))?.is_some())
    }

    /// With no `limit`, other ranks get the `timeout` setting.
    pub fn await_outcome(&self, limit: Option<Duration>) -> Result<()> {
        let limit = limit.unwrap_or(self.client.shared.timeout);
        if self.outcome_within(limit)? { Ok(()) } else { Err(self.client.undecided(self.id, limit)) }
    }

    /// The outcome, or else another failure that the program has not seen.
    pub fn wait_decided(&self, limit: Option<Duration>) -> Result<()> {
        let shared = &self.client.shared;
        shared.enter()?.session.check_ended(self.id)?;
        // A later life must get the same answer, whenever other failures reach it.
        if shared.enter()?.session.has_lineage() {
            return self.await_outcome(limit);
        }
        // A drain that begins to fail during this wait is for the next call, whose step it may be.
        let troubled = shared.enter()?.session.has_trouble();
        self.await_outcome(limit)?;
        self.client.report()?;
        if troubled { shared.enter()?.session.take_trouble().map_or(Ok(()), Err) } else { Ok(()) }
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        let _ = self.seal(|session| {
            session.drop_handle(self.id);
            Ok(())
        });
        if let Ok(mut state) = self.client.shared.enter() {
            state.session.forget(self.id);
            self.client.shared.flush(&mut state);
        }
    }
}

pub(crate) fn copy(
    shared: &Shared,
    attachment: Option<&Attachment>,
    block: &mut Block,
    array: &ArrayView,
    mut interrupt: Interrupt,
) -> Result<()> {
    let mut left = array.byte_count();
    while left > 0 {
        let slot = wait_for_room(shared, interrupt, |session, ticket| session.allocate(block, ticket))?;
        // An earlier life of this rank has written it.
        let Some(slot) = slot else { break };
        let (pool, to) = shared.resolve(attachment, slot.to)?;
        pool.warm(to);
        pool.write(to, array, slot.from_byte);
        left -= to.len;
        if left > 0 && to.len >= LONG_COPY_BYTES {
            interrupt.check()?;
        }
    }
    Ok(())
}

pub(crate) fn wait_for_room<T>(
    shared: &Shared,
    interrupt: Interrupt,
    mut take: impl FnMut(&mut Session, &mut Option<Ticket>) -> Poll<Result<T>>,
) -> Result<T> {
    let mut ticket = None;
    let taken =
        shared.wait(Some(shared.timeout), interrupt, |state| match take(&mut state.session, &mut ticket) {
            Poll::Pending if state.phase >= Phase::Leaving && state.session.stall().is_some() => {
                Poll::Ready(Err(error!(Aborted, "the store was closed while the buffer was full")))
            }
            polled => polled,
        });
    if let Ok(Some(taken)) = taken {
        return Ok(taken);
    }
    let mut state = shared.enter()?;
    let stall = state.session.stall().cloned();
    ticket.into_iter().for_each(|ticket| state.session.release(ticket));
    shared.publish(&mut state);
    Err(taken.err().unwrap_or_else(|| {
        let full: Error = stall.unwrap_or_else(|| error!(Full, "the buffer is full"));
        full.advise(format_args!(
            "no room came within {:?}: raise the memory or timeout setting",
            shared.timeout
        ))
    }))
}
