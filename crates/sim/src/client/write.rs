//! A program's calls that write: steps, turns, drains and `close`.

use std::{cell::RefCell, rc::Rc, task::Poll, time::Duration};

use millpond_model::{ErrorKind, Extent, Result, error};
use millpond_protocol::{
    message::{Answer, Lane, Request, Role, Turn},
    session::{Block, DraftId, OWN_POOL_OFFSET, Ticket},
};

use super::{Client, Step};
use crate::{
    Probe,
    check::{User, Uses},
    workload::{DTYPE, Mode, Plan, Variable},
};

const PAGE_BYTES: u64 = 256;

/// A reserved block, which is filled just before the commit.
struct Reserved {
    block: Block,
    extent: Extent,
    record: u64,
    bytes: Vec<u8>,
}

/// One rank's part of one transaction.
pub struct Writer {
    pub(super) client: Rc<Client>,
    pub(super) draft: DraftId,
    pub plan: Rc<Plan>,
    pub number: u64,
    reserved: RefCell<Vec<Reserved>>,
    /// The records of the arrays from `reserve` that the program still has.
    views: RefCell<Vec<(u64, Extent)>>,
}

impl Client {
    pub async fn write(self: &Rc<Self>, plan: &Rc<Plan>, number: u64) -> Result<Writer> {
        trace!(self.process, "writes step {number} of {:?}, tag {}", plan.stream, plan.tag);
        self.tell(self.attach(Role::Writer).await)?;
        let (lane, mut ticket) = (Lane { stream: plan.stream.clone(), alone: plan.run.is_none() }, None);
        let begun = self.wait("a step to begin", |session| session.begin(&lane, number, &mut ticket)).await;
        if begun.as_ref().is_err_and(|error| error.kind() == ErrorKind::Timeout) {
            self.with(|session| session.skip(&lane, number));
            self.release(ticket);
        }
        let draft = self.tell(begun)?;
        if plan.partial {
            self.with(|session| session.allow_partial(draft));
        }
        Ok(Writer::new(self, draft, plan, number))
    }

    pub(crate) fn release(&self, ticket: Option<Ticket>) {
        if let Some(ticket) = ticket {
            self.with(|session| session.release(ticket));
        }
    }

    pub async fn resume(self: &Rc<Self>, lane: &Lane) -> Result<Option<Step>> {
        let (step, warnings) = self.turn(lane, Turn::Resume).await?;
        self.world().probe_if(!warnings.is_empty(), Probe::ResumeWarned);
        if let Some(step) = &step {
            self.world().probe(if step.is_buffered() {
                Probe::ResumedFromBuffer
            } else {
                Probe::ResumedFromDirectory
            });
        }
        self.inbox.borrow_mut().texts.extend(warnings);
        Ok(step)
    }

    pub async fn rewind(self: &Rc<Self>, lane: &Lane, kept: Option<u64>) -> Result<()> {
        self.turn(lane, Turn::Rewind(kept)).await.map(drop)
    }

    async fn turn(self: &Rc<Self>, lane: &Lane, turn: Turn) -> Result<(Option<Step>, Vec<String>)> {
        trace!(self.process, "calls {turn} of {:?}", lane.stream);
        self.tell(self.attach(Role::Writer).await)?;
        let ticket = self.tell(self.wait("copies", |session| session.turn(lane, turn)).await)?;
        let tenure = self.tenure.get();
        match self.tell(self.answer("a turn", ticket).await)? {
            Answer::Turned { step, warnings } => {
                Ok((step.map(|opened| Step::held(self, opened, ticket, tenure)), warnings))
            }
            other => panic!("{other:?} is no answer to a turn"),
        }
    }

    pub async fn finish(&self, lane: &Lane) -> Result<()> {
        self.tell(self.attach(Role::Writer).await)?;
        if let Some(ticket) = self.tell(self.wait("copies", |session| session.finish(lane)).await)? {
            self.tell(self.answer("finish", ticket).await)?;
        }
        Ok(())
    }

    pub async fn drain(&self) -> Result<()> {
        self.tell(self.attach(Role::Keeper).await)?;
        self.tell(self.call(Request::Drain { step: None }).await.map(drop))
    }

    /// Waits for this process's transactions, and raises what it has not been told.
    pub async fn close(&self) -> Result<()> {
        trace!(self.process, "closes");
        let newest = self.with(|session| {
            session.fail_open(false);
            session.newest()
        });
        let decided = self
            .wait("outcomes", |session| {
                session.oldest_undecided(newest, false).map_or(Poll::Ready(Ok(())), |_| Poll::Pending)
            })
            .await;
        let left = self.leave(decided.is_ok()).await;
        let failure = self.with(|session| session.take_failure()).map_or(Ok(()), Err);
        let [decided, failure, left] = [decided, failure, left].map(|result| self.tell(result));
        self.world().check(self.world().history().closed(
            self.rank,
            &self.committed.borrow(),
            &self.inbox.borrow(),
        ));
        decided.and(failure).and(left)
    }

    /// Closes as a program that has failed.
    pub async fn abandon(&self) -> Result<()> {
        trace!(self.process, "gives up");
        self.with(|session| session.fail_open(false));
        self.leave(false).await
    }

    async fn leave(&self, clean: bool) -> Result<()> {
        self.leaving.set(true);
        let mut left = self
            .wait("copies", |_| if self.copies.get() == 0 { Poll::Ready(Ok(())) } else { Poll::Pending })
            .await;
        if self.session().is_attached() {
            let (role, ticket) = self.with(|session| (session.role(), session.close(clean)));
            left = self
                .answer("close", ticket)
                .await
                .map(drop)
                .or_else(|error| if role == Role::Reader { Ok(()) } else { Err(error) });
        }
        self.shut();
        left
    }

    pub(super) async fn copy(&self, block: &mut Block, bytes: &[u8]) -> Result<()> {
        loop {
            let mut ticket = None;
            let slot = self
                .wait("room", |session| match session.allocate(block, &mut ticket) {
                    Poll::Pending if self.leaving.get() && session.stall().is_some() => {
                        Poll::Ready(Err(error!(Aborted, "the store was closed while the buffer was full")))
                    }
                    polled => polled,
                })
                .await;
            self.release(ticket);
            let Some(slot) = slot? else { return Ok(()) };
            self.world().dawdle(Duration::from_millis(2)).await;
            self.store(slot.to, &bytes[slot.from_byte as usize..][..slot.to.len as usize], None);
        }
    }

    fn store(&self, to: Extent, bytes: &[u8], view: Option<User>) {
        self.with_uses(to, |uses| self.world().check(uses.write(self.id, to, view)));
        self.with_bytes(to, |place| place.copy_from_slice(bytes));
    }

    /// Nobody else uses the client's own pool.
    fn with_uses(&self, extent: Extent, look: impl FnOnce(&mut Uses)) {
        if let Some(log) = self.log.borrow().as_ref().filter(|_| extent.offset < OWN_POOL_OFFSET) {
            look(&mut log.pool.borrow_mut().uses);
        }
    }
}

impl Writer {
    pub(super) fn new(client: &Rc<Client>, draft: DraftId, plan: &Rc<Plan>, number: u64) -> Self {
        let (reserved, views) = Default::default();
        Self { client: client.clone(), draft, plan: plan.clone(), number, reserved, views }
    }

    pub async fn put_all(&self) -> Result<()> {
        let (client, rank) = (&self.client, self.client.rank);
        for (name, value) in self.plan.attrs_of(rank) {
            client.tell(client.with(|session| session.set_attr(self.draft, &name, Some(value))))?;
        }
        for variable in &self.plan.variables {
            self.put_own(variable, 0).await?;
        }
        for sub in self.plan.subs.iter().filter(|sub| sub.ranks.contains(&rank)) {
            self.write_sub(sub).await?;
        }
        Ok(())
    }

    pub(super) async fn put_own(&self, variable: &Variable, attempt: usize) -> Result<()> {
        for position in
            (0..variable.blocks.len()).filter(|&position| variable.blocks[position].rank == self.client.rank)
        {
            self.client.tell(self.put(variable, position, attempt).await)?;
        }
        Ok(())
    }

    async fn put(&self, variable: &Variable, position: usize, attempt: usize) -> Result<()> {
        let (client, draft) = (self.client.clone(), self.draft);
        let (part, bytes) = (&variable.blocks[position], variable.bytes_of(position, attempt));
        let layout = variable.layout(position);
        let mut block = client
            .with(|session| session.declare(draft, &variable.name, DTYPE, &part.region.count, layout))?;
        match part.mode {
            Mode::Later => {
                client.copies.set(client.copies.get() + 1);
                client.world().spawn(Some(&self.client.process), {
                    let client = client.clone();
                    async move {
                        client.world().dawdle(Duration::from_millis(50)).await;
                        if let Err(error) = client.copy(&mut block, &bytes).await {
                            client.with(|session| session.fail(draft, error));
                        }
                        client.copies.set(client.copies.get() - 1);
                        client.with(|session| session.conclude(block));
                    }
                });
                Ok(())
            }
            Mode::Reserve if !bytes.is_empty() => {
                let mut ticket = None;
                let reserved = client
                    .wait("pages", |session| session.reserve(&mut block, PAGE_BYTES, &mut ticket))
                    .await;
                client.release(ticket);
                let (extent, record) = match reserved {
                    Ok(reserved) => reserved,
                    Err(error) => {
                        client.with(|session| session.conclude(block));
                        return Err(error);
                    }
                };
                client.with_uses(extent, |uses| uses.add(User::View(client.id, record), [extent]));
                self.views.borrow_mut().push((record, extent));
                self.reserved.borrow_mut().push(Reserved { block, extent, record, bytes });
                Ok(())
            }
            Mode::Now | Mode::Reserve => {
                let copied = client.copy(&mut block, &bytes).await;
                client.with(|session| session.conclude(block));
                copied
            }
        }
    }

    pub async fn commit(&self) -> Result<()> {
        self.prepare();
        let committed = self.client.with(|session| session.commit(self.draft));
        self.client.world().breathe().await;
        self.conclude_reserved();
        self.client.tell(committed)
    }

    /// The program is about to commit it, or its transaction.
    pub(super) fn prepare(&self) {
        let (client, world) = (&self.client, self.client.world());
        trace!(client.process, "commits step {} of {:?}", self.number, self.plan.stream);
        for Reserved { extent, record, bytes, .. } in self.reserved.borrow().iter() {
            let to = Extent { len: bytes.len() as u64, ..*extent };
            client.store(to, bytes, Some(User::View(client.id, *record)));
        }
        world.history().transactions[self.plan.tag].votes.insert(client.rank, self.number);
        client.committed.borrow_mut().push(self.plan.tag);
    }

    pub fn abort(&self) {
        trace!(self.client.process, "aborts step {} of {:?}", self.number, self.plan.stream);
        self.client.with(|session| session.abort(self.draft, "as planned")).expect("it is not committed");
        self.conclude_reserved();
        self.drop_views();
    }

    pub(super) fn conclude_reserved(&self) {
        for Reserved { block, .. } in self.reserved.take() {
            self.client.with(|session| session.conclude(block));
        }
    }

    pub fn drop_views(&self) {
        for (record, extent) in self.views.take() {
            self.client.with_uses(extent, |uses| uses.remove(User::View(self.client.id, record)));
            self.client.with(|session| session.unview(record));
        }
    }

    /// Waits until it is committed.
    pub async fn outcome(&self) -> Result<()> {
        let (client, world) = (&self.client, self.client.world());
        let outcome = client.wait("an outcome", |session| session.poll_outcome(self.draft)).await;
        world.probe_if(
            outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable),
            Probe::OutcomeUnknown,
        );
        let heard = world.history().heard(self.plan.tag, client.rank, &outcome);
        world.check(heard);
        client.tell(outcome)
    }

    pub async fn drained(&self) -> Result<()> {
        self.outcome().await?;
        let step = Some((self.plan.stream.clone(), self.number));
        self.client.tell(self.client.call(Request::Drain { step }).await.map(drop))
    }

    /// Drops the handle.
    pub fn forget(self) {
        self.drop_views();
        self.client.with(|session| session.forget(self.draft));
    }
}
