//! Drives a [`Session`] as the real library does: one thread keeps the connection, takes over a dead
//! server, and calls wait on the program's threads.

mod read;
mod write;

use std::{
    cell::{Cell, Ref, RefCell},
    rc::Rc,
    task::Poll,
    time::Duration,
};

use millpond_archive::{Directory, model::ModelFs};
use millpond_model::{BufferId, ClientId, Error, Result, error};
use millpond_protocol::{
    codec,
    message::{Answer, Join, Request, Role, ToClient, ToServer},
    session::{Event, Session, Ticket},
};
pub use read::Step;
pub use write::Writer;

use crate::{
    FAILURE_TIMEOUT, Probe, Process, World,
    check::Inbox,
    machine::{Lock, Log},
    tasks::Bell,
    wire::End,
    world::TIMEOUT,
};

const RECONNECT_PERIOD: Duration = Duration::from_millis(20);

/// One open store.
pub struct Client {
    pub process: Rc<Process>,
    pub(crate) id: ClientId,
    pub(crate) rank: u32,
    pub(crate) directory: Directory<ModelFs>,
    session: RefCell<Session>,
    link: RefCell<Option<End>>,
    /// The log whose pool it has mapped.
    log: RefCell<Option<Rc<Log>>>,
    /// Changes whenever what a server held for it may have been lost.
    pub(crate) tenure: Cell<u64>,
    /// How many buffers have welcomed it.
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
        let (world, id) = (&process.world, ClientId(process.world.id()));
        let client = Rc::new(Self {
            process: process.clone(),
            id,
            rank: join.as_ref().map_or(0, |join| join.rank),
            directory: process.io(|| process.directory(process.fs(|| None))).await?,
            session: RefCell::new(Session::new(id, process.pid, join.clone(), FAILURE_TIMEOUT)),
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
        world.spawn(Some(process), client.clone().keep_link());
        if join.is_some() {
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
                    Request::Hand(records) => records.iter().map(|record| record.extent).collect(),
                    Request::GiveBack(extents) => extents.clone(),
                    _ => Vec::new(),
                };
                for extent in surrendered {
                    self.mapped().pool.borrow_mut().uses.surrender(self.id, *id, extent);
                }
            }
            self.link.borrow().as_ref().expect("it is connected").send(self.world(), codec::encode(&message));
        }
        while let Some(event) = session.poll_event() {
            if let Event::Warn(text) = event {
                trace!(self.process, "warns: {text}");
                self.world().probe_if(text.contains("passed over it"), Probe::PassedOver);
                self.inbox.borrow_mut().texts.push(text);
            }
        }
    }

    pub(crate) fn buffer(&self) -> BufferId {
        self.mapped().id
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
            match (polled, deadline.saturating_sub(self.world().now())) {
                (Poll::Ready(result), _) => return result,
                (Poll::Pending, Duration::ZERO) => {
                    let (name, stall) = (&self.process.name, self.session().stall().cloned());
                    return Err(error!(Timeout, "{name} waited {timeout:?} for {what}; stall: {stall:?}"));
                }
                (Poll::Pending, left) => self.world().listen(self.calls_bell, left).await,
            }
        }
    }

    /// The answer, and the ticket under which the server may hold something.
    pub(crate) async fn ask(&self, request: Request) -> Result<(Answer, Ticket)> {
        if !self.session().is_attached() {
            return Err(error!(Unavailable, "no server runs"));
        }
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

    async fn keep_link(self: Rc<Self>) {
        let (world, mut ticked_at) = (self.world(), self.world().now());
        while !self.closed.get() {
            let link = self.link.borrow().clone();
            let Some(end) = link else {
                if (!self.seeking.get() && !self.session().is_attached()) || self.session().has_left() {
                    world.listen(self.link_bell, TIMEOUT).await;
                } else if !self.connect().await {
                    world.dawdle(RECONNECT_PERIOD).await;
                    world.sleep(RECONNECT_PERIOD / 4).await;
                }
                continue;
            };
            while let Some(frame) = end.receive() {
                self.handle(codec::decode("a message", &frame).expect("it was encoded"));
                if world.rng.one_in(8) {
                    world.breathe().await;
                }
            }
            if end.is_hung_up() {
                self.hang_up();
                continue;
            }
            let elapsed = world.now() - std::mem::replace(&mut ticked_at, world.now());
            self.session.borrow_mut().handle_elapsed(elapsed);
            self.flush();
            let period = self.session().tick_period();
            world.listen(self.link_bell, period).await;
        }
    }

    fn handle(&self, message: ToClient) {
        match &message {
            ToClient::Pong => return self.session.borrow_mut().handle_message(message),
            ToClient::Reply { id, result: Ok(answer) } => trace!(self.process, "  <- {id} {}", brief(answer)),
            other => trace!(self.process, "  <- {other:?}"),
        }
        match &message {
            ToClient::Refused(cause) => {
                self.hang_up();
                return self.go_without(cause.clone());
            }
            ToClient::Welcome(welcome) => {
                // The folder may have gone since, and then the connection is about to end.
                let Some(log) = self.process.machine.log().filter(|log| log.id == welcome.buffer) else {
                    return self.hang_up();
                };
                self.log.replace(Some(log));
                self.tenure.set(self.tenure.get() + u64::from(!welcome.known));
                self.buffers_met.set(self.buffers_met.get() + u64::from(!welcome.known));
                self.absence.take();
                self.seeking.set(false);
            }
            _ => {}
        }
        self.with(|session| session.handle_message(message));
    }

    fn hang_up(&self) {
        if let Some(end) = self.link.take() {
            end.close(self.world());
            while end.receive().is_some() {}
        }
        self.session.borrow_mut().handle_disconnect();
    }

    /// False if there is nothing to do but to look again soon.
    async fn connect(&self) -> bool {
        let machine = &self.process.machine;
        if let Some(end) = machine.connect(&self.process, self.link_bell) {
            end.send(self.world(), codec::encode(&self.session().hello()));
            self.link.replace(Some(end));
        } else if self.session().role() >= Role::Keeper {
            match self.process.serve(true).await {
                Ok(started) => return started,
                Err(cause) => self.go_without(error!(Unavailable, "{cause}")),
            }
        } else if machine.seat.get().is_some() || (machine.has_keeper() && machine.log().is_some()) {
            return false;
        } else {
            self.go_without(error!(Unavailable, "no server runs"));
        }
        true
    }

    fn go_without(&self, cause: Error) {
        self.process.machine.locks.borrow_mut().entry(self.id).and_modify(|lock| lock.keeper = false);
        self.tenure.set(self.tenure.get() + 1);
        self.absence.replace(Some(cause.clone()));
        self.seeking.set(false);
        self.with(|session| session.handle_no_server(cause));
    }

    /// Ends the session after its last answer.
    fn shut(&self) {
        self.closed.set(true);
        self.hang_up();
        self.process.machine.leave(self.id);
    }
}

/// The start of a value's `Debug` text.
fn brief(value: &impl std::fmt::Debug) -> String {
    use std::fmt::Write;
    struct Start(String);
    impl Write for Start {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            self.0.push_str(text);
            if self.0.len() < 160 { Ok(()) } else { Err(std::fmt::Error) }
        }
    }
    let mut start = Start(String::new());
    let _ = write!(start, "{value:?}");
    start.0
}
