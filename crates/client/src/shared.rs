//! The state that a client's threads share, and how a caller waits on it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, Weak, atomic::AtomicBool},
    task::Poll,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use millpond_log::{Files, Pace, Pool, Presence, lock};
use millpond_model::{BufferId, Error, Extent, RecordId, Result, Settings, Transport, bail, error};
use millpond_net::Connection;
use millpond_protocol::{
    message::{Role, ToClient},
    node::SMALL_BYTES_MAX,
    peer::Peer,
    session::{Block, DraftId, Event, OWN_POOL_OFFSET, Session},
};
use millpond_transfer::Dialler;
use mio::Waker;

use crate::{
    Interrupt, Locator, bell::Bell, courier::Satchel, interrupt::INTERRUPT_PERIOD, reserve::Pages,
    switchboard::Switchboard, worker::Worker,
};

pub(crate) struct Shared {
    state: Mutex<State>,
    pub changed: Bell,
    pub locator: Box<dyn Locator>,
    pub timeout: Duration,
    pub failure_timeout: Duration,
    transport: Option<Transport>,
    pub interrupt: Interrupt,
    pub generation: u64,
    pub copier: Worker,
    /// Maps, protects and releases pages. It never waits for room, so it can make room for the copier.
    pub pager: Worker,
    /// They send the records that servers pull. The first has the small ones. Of the others, one sums a record while
    /// the other sends.
    pub senders: [Worker; 3],
    /// Ends transfers once the store has closed.
    pub closed: Arc<AtomicBool>,
    pub own_pool_bytes: u64,
    own_pool: OnceLock<Pool>,
    dialler: OnceLock<Dialler>,
    this: Weak<Self>,
}

pub(crate) struct State {
    pub session: Session,
    pub connection: Option<Connection>,
    /// It came over TCP only to read. To write, it chooses again, and may bring a server to its own node.
    pub visiting: bool,
    pub attachment: Option<Arc<Attachment>>,
    pub link: Option<(Waker, JoinHandle<()>)>,
    /// Callers that want a server count up `searches_asked`, and the link's thread catches up.
    pub searches_asked: u64,
    pub searches_done: u64,
    /// Why the last search found no server that it could use.
    pub search_failure: Option<Error>,
    /// Reserved blocks, which are concluded once their step is sealed and their pages are protected.
    pub reserved: BTreeMap<DraftId, Vec<(Block, Arc<Pages>)>>,
    /// Those that no courier has, and how many couriers there are.
    pub satchels: Vec<Satchel>,
    pub couriers: usize,
    pub switchboard: Option<Arc<Switchboard>>,
    /// Its transactions with writes to tables that may be undecided.
    pub tabled: Vec<DraftId>,
    pub phase: Phase,
}

impl State {
    pub fn ends_visit(&self) -> bool {
        self.connection.is_some() && self.visiting && self.session.role() >= Role::Keeper
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Phase {
    Open,
    /// Nothing new begins.
    Closing,
    /// Nothing waits for room any more.
    Leaving,
    Closed,
}

/// One buffer as this process maps it. While anything holds this, the process counts as present there, so
/// the pages that it may still touch are not reused.
pub(crate) struct Attachment {
    pub buffer: BufferId,
    pub pool: Pool,
    pub files: Files,
    pub presence: Arc<Presence>,
}

pub(crate) type Guard<'a> = MutexGuard<'a, State>;

impl Shared {
    pub fn new(
        session: Session,
        locator: Box<dyn Locator>,
        settings: &Settings,
        interrupt: Interrupt,
        own_pool_bytes: u64,
    ) -> Arc<Self> {
        let state = State {
            session,
            connection: None,
            visiting: false,
            attachment: None,
            link: None,
            searches_asked: 0,
            searches_done: 0,
            search_failure: None,
            reserved: BTreeMap::new(),
            satchels: Vec::new(),
            couriers: 0,
            switchboard: None,
            tabled: Vec::new(),
            phase: Phase::Open,
        };
        Arc::new_cyclic(|this| Self {
            state: Mutex::new(state),
            changed: Bell::default(),
            locator,
            timeout: settings.timeout(),
            failure_timeout: settings.failure_timeout(),
            transport: settings.transport,
            interrupt,
            generation: millpond_log::fork_generation(),
            copier: Worker::new("millpond-copy", Pace::Background),
            pager: Worker::new("millpond-pages", Pace::Background),
            senders: [
                Worker::new("millpond-small", Pace::Prompt),
                Worker::new("millpond-send", Pace::Background),
                Worker::new("millpond-send", Pace::Background),
            ],
            closed: Arc::default(),
            own_pool_bytes,
            own_pool: OnceLock::new(),
            dialler: OnceLock::new(),
            this: this.clone(),
        })
    }

    pub fn own_pool(&self) -> Result<&Pool> {
        match self.own_pool.get() {
            Some(pool) => Ok(pool),
            None => Pool::own(self.own_pool_bytes).map(|pool| self.own_pool.get_or_init(|| pool)),
        }
    }

    pub fn has_own_pool(&self) -> bool {
        self.own_pool.get().is_some()
    }

    pub fn dialler(&self) -> Result<&Dialler> {
        match self.dialler.get() {
            Some(dialler) => Ok(dialler),
            None => self.locator.key().map(|key| {
                self.dialler.get_or_init(|| Dialler::new(key, self.failure_timeout, self.transport))
            }),
        }
    }

    /// The pool that one of the session's extents lies in, and its place there.
    #[inline]
    pub fn resolve<'a>(
        &'a self,
        attachment: Option<&'a Attachment>,
        extent: Extent,
    ) -> Result<(&'a Pool, Extent)> {
        match extent.offset.checked_sub(OWN_POOL_OFFSET) {
            Some(offset) => Ok((self.own_pool()?, Extent { offset, ..extent })),
            None => {
                Ok((&attachment.ok_or_else(|| error!(Unavailable, "the server has stopped"))?.pool, extent))
            }
        }
    }

    /// If this fails, the server asks again, or another does.
    fn send_record(&self, number: u64, to: Peer) {
        let mut state = self.state();
        let Some(extent) = state.session.begin_send(number) else { return };
        let (record, attachment) =
            (RecordId { client: state.session.id(), number }, state.attachment.clone());
        drop(state);
        if let (Ok((pool, extent)), Ok(dialler)) =
            (self.resolve(attachment.as_deref(), extent), self.dialler())
        {
            let _ = dialler.push(to, record, pool, extent, &self.closed);
        }
        let mut state = self.state();
        state.session.end_send(number);
        self.publish(&mut state);
    }

    pub fn is_inherited(&self) -> bool {
        self.generation != millpond_log::fork_generation()
    }

    /// For the client's own threads, which a fork does not copy.
    pub fn state(&self) -> Guard<'_> {
        lock(&self.state)
    }

    /// For callers. A forked child must not touch the lock, which a thread that it lacks may hold.
    pub fn enter(&self) -> Result<Guard<'_>> {
        if self.is_inherited() {
            bail!(
                Invalid,
                "this store was opened by the parent of a forked process; open it again in the child"
            );
        }
        Ok(self.state())
    }

    /// Sends what the session has to say.
    pub fn flush(&self, state: &mut State) {
        while let Some(event) = state.session.poll_event() {
            match (event, state.attachment.clone()) {
                (Event::Warn(warning), _) => millpond_log::warn(warning),
                (Event::Leased(extents), Some(attachment))
                    if !extents.iter().all(|&own| attachment.pool.is_warm(own)) =>
                {
                    self.pager
                        .run(move || extents.into_iter().for_each(|extent| attachment.pool.warm(extent)));
                }
                (Event::Leased(_), _) => {}
                (Event::Pull { record, to }, _) => {
                    let shared = self.this.upgrade().expect("it is in use");
                    let [small, first, second] = &self.senders;
                    let sender = match state.session.retained_bytes(record) {
                        ..=SMALL_BYTES_MAX => small,
                        _ if second.backlog() < first.backlog() => second,
                        _ => first,
                    };
                    sender.run(move || shared.send_record(record, to));
                }
            }
        }
        // What it sent now, it would send again, and a removal would find its own work done.
        if state.ends_visit() {
            return state.link.iter().for_each(|(waker, _)| drop(waker.wake()));
        }
        if let Some(connection) = &mut state.connection {
            while let Some(message) = state.session.poll_message() {
                connection.send(&message.encode());
            }
            // The link's thread learns of a broken connection when it reads.
            if connection.wants_write() {
                let _ = connection.flush();
            }
            if let Some((waker, _)) = state.link.as_ref().filter(|_| connection.needs_rewatch()) {
                let _ = waker.wake();
            }
        }
    }

    /// Flushes, and wakes the callers that may be waiting for this change.
    pub fn publish(&self, state: &mut State) {
        self.flush(state);
        self.changed.ring();
    }

    /// Takes a reply from the connection, which spares its caller the wait for the link's thread. All else is that thread's.
    fn overhear(&self) {
        // A greeting that was read here would leave that thread asleep.
        let Some(mut state) = self.state.try_lock().ok().filter(|state| state.session.welcome().is_some())
        else {
            return;
        };
        let State { connection: Some(connection), link: Some((waker, _)), session, .. } = &mut *state else {
            return;
        };
        let mut has_heard = false;
        while let Ok(Some(frame)) = connection.receive() {
            if let Ok(reply @ ToClient::Reply { .. }) = ToClient::decode(&frame) {
                session.handle_message(reply);
                has_heard = true;
            } else {
                connection.put_back(frame);
                let _ = waker.wake();
                break;
            }
        }
        if has_heard {
            self.publish(&mut state);
        }
    }

    /// Why no call should go on waiting.
    pub fn halt(&self, session: &Session) -> Option<Error> {
        session.impasse().cloned().or_else(|| session.is_server_silent().then(|| self.silence()))
    }

    fn silence(&self) -> Error {
        error!(
            Unavailable,
            "the server of {} is alive but has not answered for {:?}, so the outcome is not known; \
             continue or kill {} if it is stopped",
            self.locator.describe(),
            self.failure_timeout,
            self.locator.server_pid().map_or("its process".to_owned(), |pid| format!("process {pid}"))
        )
    }

    /// Calls `poll` after every change until it is ready. `None` means that `limit` has passed.
    ///
    /// Time in which this process was stopped does not count.
    pub fn wait<T>(
        &self,
        limit: Option<Duration>,
        mut interrupt: Interrupt,
        mut poll: impl FnMut(&mut State) -> Poll<Result<T>>,
    ) -> Result<Option<T>> {
        let (mut waited, mut has_spun) = (Duration::ZERO, false);
        loop {
            let mut state = self.enter()?;
            let polled = poll(&mut state);
            self.flush(&mut state);
            if let Poll::Ready(result) = polled {
                return result.map(Some);
            }
            if state.phase == Phase::Closed {
                bail!(Invalid, "the store was closed during this call");
            }
            if let Some(error) = self.halt(&state.session) {
                return Err(error);
            }
            if limit.is_some_and(|limit| waited >= limit) {
                return Ok(None);
            }
            if !std::mem::replace(&mut has_spun, true) && state.session.is_resident() {
                self.changed.watch(state, || self.overhear());
                continue;
            }
            let (slice, began) = (
                limit.map_or(INTERRUPT_PERIOD, |limit| (limit - waited).min(INTERRUPT_PERIOD)),
                Instant::now(),
            );
            self.changed.listen(state, slice);
            waited += began.elapsed().min(10 * INTERRUPT_PERIOD);
            interrupt.check()?;
        }
    }
}
