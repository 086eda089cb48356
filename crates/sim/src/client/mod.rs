//! Drives a [`Session`] as the real library does: one thread keeps the connection, takes over a dead
//! server, and calls wait on the program's threads.

mod file;
mod life;
mod link;
mod pact;
mod read;
mod sub;
mod table;
mod write;

use std::{
    cell::{Cell, Ref, RefCell},
    rc::Rc,
    task::Poll,
    time::Duration,
};

use millpond_archive::{Directory, model::ModelFs};
use millpond_model::{ClientId, ClusterId, Error, Extent, Result, Settings, error};
use millpond_protocol::{
    life::Life,
    message::{Answer, Join, Request, Role, ToServer, Turn},
    session::{Event, OWN_POOL_OFFSET, Session, Ticket},
};
pub use pact::Transaction;
pub use read::Step;
pub use table::Table;
pub use write::Writer;

use crate::{
    FAILURE_TIMEOUT, Probe, Process, World,
    check::{Inbox, Removal},
    machine::{Lock, Log},
    pool::Pool,
    tasks::Bell,
    wire::End,
    world::TIMEOUT,
};

/// One open store.
pub struct Client {
    this: std::rc::Weak<Self>,
    pub process: Rc<Process>,
    pub(crate) id: ClientId,
    pub(crate) rank: u32,
    pub(crate) directory: Directory<ModelFs>,
    session: RefCell<Session>,
    link: RefCell<Option<End>>,
    /// The log whose pool it has mapped.
    log: RefCell<Option<Rc<Log>>>,
    own_pool: RefCell<Pool>,
    /// That of the server that last welcomed it.
    pub(crate) cluster: Cell<Option<ClusterId>>,
    /// Changes whenever what a server held for it may have been lost.
    pub(crate) tenure: Cell<u64>,
    /// How often it has been welcomed as a stranger.
    pub(crate) buffers_met: Cell<u64>,
    /// A call is waiting for a server, or for word that there is none.
    seeking: Cell<bool>,
    absence: RefCell<Option<Error>>,
    closed: Cell<bool>,
    /// Copies that are being made in the background.
    copies: Cell<u32>,
    /// Nothing waits for room any more.
    leaving: Cell<bool>,
    link_bell: Bell,
    calls_bell: Bell,
    pub(crate) inbox: RefCell<Inbox>,
    /// The tags of the transactions that the program has committed.
    committed: RefCell<Vec<usize>>,
}

impl Client {
    /// A member of a group joins at once.
    pub async fn open(process: &Rc<Process>, join: Option<Join>) -> Result<Rc<Self>> {
        Self::open_as(process, join, None).await
    }

    /// So does a rank that is started again when it dies.
    pub async fn open_as(process: &Rc<Process>, join: Option<Join>, life: Option<Life>) -> Result<Rc<Self>> {
        let (world, id) = (&process.world, ClientId(process.world.id()));
        let settings = Settings { failure_timeout: Some(FAILURE_TIMEOUT), ..Settings::default() };
        let directory = process.io(|| process.directory(process.fs(|| None))).await?;
        let client = Rc::new_cyclic(|this| Self {
            this: this.clone(),
            process: process.clone(),
            id,
            rank: join.as_ref().map_or(0, |join| join.rank),
            directory,
            session: RefCell::new(Session::new(
                id,
                process.pid,
                join.clone(),
                &settings,
                world.setup.capacity,
            )),
            own_pool: RefCell::default(),
            cluster: Cell::default(),
            link: RefCell::default(),
            log: RefCell::default(),
            tenure: Cell::new(0),
            buffers_met: Cell::new(0),
            seeking: Cell::new(false),
            absence: RefCell::default(),
            closed: Cell::new(false),
            copies: Cell::new(0),
            leaving: Cell::new(false),
            link_bell: world.bell(),
            calls_bell: world.bell(),
            inbox: RefCell::default(),
            committed: RefCell::default(),
        });
        trace!(process, "opens the store as {id:?}, {join:?}");
        process.machine.locks.borrow_mut().insert(id, Lock { pid: process.pid, keeper: false });
        life.into_iter().for_each(|life| client.session.borrow_mut().set_life(life));
        world.spawn(Some(process), client.clone().keep_link());
        if join.is_some() || life.is_some() {
            client.attach(Role::Writer).await?;
        }
        Ok(client)
    }

    pub(crate) fn world(&self) -> &World {
        &self.process.world
    }

    pub(crate) fn session(&self) -> Ref<'_, Session> {
        self.session.borrow()
    }

    /// Reaches a server in this role. A reader gets `Unavailable` if none runs.
    pub async fn attach(&self, role: Role) -> Result<()> {
        if role >= Role::Keeper {
            self.process.machine.locks.borrow_mut().entry(self.id).and_modify(|lock| lock.keeper = true);
        }
        self.with(|session| session.promote(role));
        if self.session().is_attached() {
            return Ok(());
        }
        self.seeking.set(true);
        self.world().ring(self.link_bell);
        self.wait("a server", |_| if self.seeking.get() { Poll::Pending } else { Poll::Ready(Ok(())) })
            .await?;
        self.absence.borrow().clone().map_or(Ok(()), Err)
    }

    /// Changes the session, and sends what follows from that.
    pub(crate) fn with<T>(&self, change: impl FnOnce(&mut Session) -> T) -> T {
        let result = change(&mut self.session.borrow_mut());
        self.flush();
        self.world().ring(self.calls_bell);
        result
    }

    fn flush(&self) {
        let mut session = self.session.borrow_mut();
        while let Some(message) = session.poll_message() {
            if let ToServer::Request { id, request } = &message {
                trace!(self.process, "  -> {id} {}", brief(request));
                let surrendered = match &**request {
                    Request::Hand { batch, .. } => batch.records.iter().map(|record| record.extent).collect(),
                    Request::GiveBack(extents) => extents.clone(),
                    _ => Vec::new(),
                };
                let removal = match &**request {
                    Request::Turn { lane, turn: Turn::Rewind(kept), .. } => {
                        Some((&lane.stream, kept.map_or(0, |kept| kept + 1)..=u64::MAX))
                    }
                    Request::Remove { stream, number } => {
                        Some((stream, number.map_or(0..=u64::MAX, |one| one..=one)))
                    }
                    _ => None,
                };
                self.world().history().reset |= matches!(**request, Request::Remove { number: None, .. });
                self.world().history().removals.extend(
                    removal.map(|(stream, numbers)| {
                        ((self.id, *id), Removal { stream: stream.clone(), numbers })
                    }),
                );
                for extent in surrendered {
                    self.mapped().pool.borrow_mut().uses.surrender(self.id, *id, extent);
                }
            }
            self.link.borrow().as_ref().expect("it is connected").send(self.world(), message.encode());
        }
        while let Some(event) = session.poll_event() {
            match event {
                Event::Warn(text) => {
                    trace!(self.process, "warns: {text}");
                    self.world().probe_if(text.contains("passed over it"), Probe::PassedOver);
                    self.inbox.borrow_mut().texts.push(text);
                }
                Event::Pull { record, to } => self
                    .world()
                    .spawn(Some(&self.process), self.this.upgrade().expect("it is in use").push(record, to)),
                Event::Leased(_) => {}
            }
        }
    }

    /// Lends some bytes of the pool that the session's extent lies in.
    fn with_bytes<T>(&self, extent: Extent, look: impl FnOnce(&mut [u8]) -> T) -> T {
        let Some(offset) = extent.offset.checked_sub(OWN_POOL_OFFSET) else {
            return look(self.mapped().pool.borrow_mut().at(extent));
        };
        let mut pool = self.own_pool.borrow_mut();
        pool.extend_to(offset + extent.len.next_multiple_of(256));
        look(pool.at(Extent { offset, ..extent }))
    }

    fn mapped(&self) -> Rc<Log> {
        self.log.borrow().clone().expect("a server has welcomed it")
    }

    pub(crate) async fn wait<T>(
        &self,
        what: &str,
        poll: impl FnMut(&mut Session) -> Poll<Result<T>>,
    ) -> Result<T> {
        self.wait_for(what, TIMEOUT, poll).await
    }

    pub(crate) async fn wait_for<T>(
        &self,
        what: &str,
        timeout: Duration,
        mut poll: impl FnMut(&mut Session) -> Poll<Result<T>>,
    ) -> Result<T> {
        let deadline = self.world().now() + timeout;
        loop {
            let polled = poll(&mut self.session.borrow_mut());
            self.flush();
            let impasse = self.session().impasse().cloned();
            match (polled, deadline.saturating_sub(self.world().now())) {
                (Poll::Ready(result), _) => return result,
                (Poll::Pending, _) if impasse.is_some() => return Err(impasse.expect("there is one")),
                (Poll::Pending, Duration::ZERO) => {
                    let (name, stall) = (&self.process.name, self.session().stall().cloned());
                    return Err(error!(Timeout, "{name} waited {timeout:?} for {what}; stall: {stall:?}"));
                }
                (Poll::Pending, left) => {
                    self.world().listen(self.calls_bell, left.min(FAILURE_TIMEOUT / 2)).await
                }
            }
        }
    }

    /// The answer, and the ticket under which the server may hold something.
    pub(crate) async fn ask(&self, request: Request) -> Result<(Answer, Ticket)> {
        let (what, ticket) = (brief(&request), self.with(|session| session.call(request)));
        Ok((self.answer(&what, ticket).await?, ticket))
    }

    async fn answer(&self, what: &str, ticket: Ticket) -> Result<Answer> {
        let mut answered = false;
        let answer = self
            .wait(what, |session| {
                session.poll_answer(ticket).map(|answer| {
                    answered = true;
                    answer
                })
            })
            .await;
        if !answered {
            self.with(|session| session.release(ticket));
        }
        answer
    }

    pub async fn call(&self, request: Request) -> Result<Answer> {
        Ok(self.ask(request).await?.0)
    }

    /// The program gets this result.
    fn tell<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            trace!(self.process, "gets {:?}: {error}", error.kind());
            self.inbox.borrow_mut().add(error);
            let says = |text| error.message().contains(text);
            self.world().probe_if(says("died before voting"), Probe::AbortByDeath);
            self.world().probe_if(says("was silent"), Probe::AbortBySilence);
            self.world().probe_if(says("has a hole"), Probe::AbortByHole);
            self.world().probe_if(says("a later run"), Probe::RunFenced);
        })
    }

    /// Ends the session after its last answer.
    fn shut(&self) {
        self.closed.set(true);
        self.hang_up();
        self.process.machine.leave(self.id);
    }
}

/// The start of a value's `Debug` text.
pub(crate) fn brief(value: &impl std::fmt::Debug) -> String {
    use std::fmt::Write;
    struct Start(String);
    impl Write for Start {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            self.0.push_str(text);
            if self.0.len() < 260 { Ok(()) } else { Err(std::fmt::Error) }
        }
    }
    let mut start = Start(String::new());
    let _ = write!(start, "{value:?}");
    start.0
}
