//! The state that a client's threads share, and how a caller waits on it.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    task::Poll,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use millpond_log::{Pool, Presence};
use millpond_model::{BufferId, Error, Result, bail, error};
use millpond_net::Connection;
use millpond_protocol::{
    codec,
    session::{Block, DraftId, Event, Session},
};
use mio::Waker;

use crate::{Locator, reserve::Pages, worker::Worker};

/// How often a blocked call lets the program interrupt it.
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

/// Asks the program, now and then, whether a long call should end.
#[derive(Clone, Copy)]
pub struct Interrupt {
    check: Option<fn() -> bool>,
    asked_at: Option<Instant>,
}

impl Interrupt {
    pub fn new(check: Option<fn() -> bool>) -> Self {
        Self { check, asked_at: None }
    }

    /// The caller holds no lock, since the program's signal handlers may run.
    pub fn check(&mut self) -> Result<()> {
        let Some(check) = self.check else { return Ok(()) };
        if self.asked_at.get_or_insert_with(Instant::now).elapsed() >= INTERRUPT_PERIOD {
            self.asked_at = Some(Instant::now());
            if check() {
                bail!(Interrupted, "the call was interrupted");
            }
        }
        Ok(())
    }
}

pub(crate) struct Shared {
    state: Mutex<State>,
    pub changed: Condvar,
    pub locator: Box<dyn Locator>,
    pub timeout: Duration,
    pub failure_timeout: Duration,
    pub interrupt: Interrupt,
    pub generation: u64,
    pub copier: Worker,
    /// Maps, protects and releases pages. It never waits for room, so it can make room for the copier.
    pub pager: Worker,
}

pub(crate) struct State {
    pub session: Session,
    pub connection: Option<Connection>,
    pub attachment: Option<Arc<Attachment>>,
    pub link: Option<(Waker, JoinHandle<()>)>,
    /// Callers that want a server count up `searches_asked`, and the link's thread catches up.
    pub searches_asked: u64,
    pub searches_done: u64,
    /// Why the last search found no server that it could use.
    pub search_failure: Option<Error>,
    /// The server has the seat and has not answered a new connection for `failure_timeout`.
    pub unanswered: bool,
    /// Reserved blocks, which are concluded once their step is sealed and their pages are protected.
    pub reserved: BTreeMap<DraftId, Vec<(Block, Arc<Pages>)>>,
    pub phase: Phase,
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
    pub overflow_dir: PathBuf,
    pub presence: Arc<Presence>,
}

pub(crate) type Guard<'a> = MutexGuard<'a, State>;

impl Shared {
    pub fn new(
        session: Session,
        locator: Box<dyn Locator>,
        timeouts: (Duration, Duration),
        interrupt: Interrupt,
    ) -> Self {
        let state = State {
            session,
            connection: None,
            attachment: None,
            link: None,
            searches_asked: 0,
            searches_done: 0,
            search_failure: None,
            unanswered: false,
            reserved: BTreeMap::new(),
            phase: Phase::Open,
        };
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            locator,
            timeout: timeouts.0,
            failure_timeout: timeouts.1,
            interrupt,
            generation: millpond_log::fork_generation(),
            copier: Worker::new("millpond-copy"),
            pager: Worker::new("millpond-pages"),
        }
    }

    pub fn is_inherited(&self) -> bool {
        self.generation != millpond_log::fork_generation()
    }

    /// For the client's own threads, which a fork does not copy.
    pub fn state(&self) -> Guard<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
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
                (Event::Leased(extents), Some(attachment)) => {
                    self.pager
                        .run(move || extents.into_iter().for_each(|extent| attachment.pool.warm(extent)));
                }
                (Event::Leased(_), None) => {}
            }
        }
        if let Some(connection) = &mut state.connection {
            while let Some(message) = state.session.poll_message() {
                connection.send(&codec::encode(&message));
            }
            // The link's thread learns of a broken connection when it reads.
            if connection.queued_bytes() > 0 {
                let _ = connection.flush();
            }
        }
    }

    /// Flushes, and wakes the callers that may be waiting for this change.
    pub fn publish(&self, state: &mut State) {
        self.flush(state);
        self.changed.notify_all();
    }

    pub fn silence(&self) -> Error {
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
        let mut waited = Duration::ZERO;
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
            if state.session.is_server_silent() || state.unanswered {
                return Err(self.silence());
            }
            if limit.is_some_and(|limit| waited >= limit) {
                return Ok(None);
            }
            let (slice, began) = (
                limit.map_or(INTERRUPT_PERIOD, |limit| (limit - waited).min(INTERRUPT_PERIOD)),
                Instant::now(),
            );
            drop(self.changed.wait_timeout(state, slice));
            waited += began.elapsed().min(10 * INTERRUPT_PERIOD);
            interrupt.check()?;
        }
    }
}
