//! The thread that keeps a client connected. When the server ends it finds the successor, or becomes it.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use millpond_log::{Folder, Pace, Pool, Presence};
use millpond_model::{BufferId, Error, Result, ServerId, error};
use millpond_net::Connection;
use millpond_protocol::{
    codec,
    message::{Role, ToClient},
};
use mio::{Events, Interest, Poll, Token, Waker};

use crate::shared::{Attachment, Phase, Shared, State};

const TICK_MAX: Duration = Duration::from_millis(100);
const RETRY_DELAY_MIN: Duration = Duration::from_millis(1);
const RETRY_DELAY_MAX: Duration = Duration::from_millis(20);
/// Servers that end this many times in a row without a greeting will not do better.
const UNGREETED_MAX: u32 = 50;

pub trait Locator: Send + Sync {
    /// Looks for the store's server on this node. With `start`, starts one if there is none.
    fn locate(&self, start: bool, cancelled: &dyn Fn() -> bool) -> Result<Located>;
    fn overflow_dir(&self, buffer: BufferId) -> PathBuf;
    /// Free bytes where the overflow goes.
    fn overflow_room(&self) -> u64;
    /// Names the store in a message.
    fn describe(&self) -> String;
    fn server_pid(&self) -> Option<u32>;
}

pub enum Located {
    /// A server has this folder's seat, though it may not be listening yet.
    Serving(Folder),
    /// One is about to take over.
    Soon,
    Nowhere,
}

/// Wakes the link's thread, starting it if need be.
pub(crate) fn wake(shared: &Arc<Shared>, state: &mut State) -> Result<()> {
    let failed = |cause| Error::io("cannot start the client's thread", cause);
    if let Some((waker, _)) = &state.link {
        return waker.wake().map_err(failed);
    }
    let poll = Poll::new().map_err(failed)?;
    let waker = Waker::new(poll.registry(), Token(0)).map_err(failed)?;
    let link =
        Link { shared: shared.clone(), poll, presence: None, server: None, search: None, ungreeted: 0 };
    state.link = Some((waker, millpond_log::spawn("millpond-link", Pace::Prompt, move || link.run())?));
    Ok(())
}

struct Link {
    shared: Arc<Shared>,
    poll: Poll,
    presence: Option<Arc<Presence>>,
    /// The server at the other end, and for how long it has not greeted this client.
    server: Option<(ServerId, Duration)>,
    /// For how long the present search has gone on.
    search: Option<Duration>,
    ungreeted: u32,
}

impl Link {
    fn run(mut self) {
        let (shared, mut events, mut ticked) =
            (self.shared.clone(), Events::with_capacity(4), Instant::now());
        loop {
            if self.server.is_none() {
                self.search();
            }
            let tick = shared.state().session.tick_period().min(TICK_MAX);
            let pause =
                self.search.map_or(tick, |so_far| (so_far / 8).clamp(RETRY_DELAY_MIN, RETRY_DELAY_MAX));
            let _ = self.poll.poll(&mut events, Some(pause));

            let mut state = shared.state();
            if state.phase == Phase::Closed {
                return self.disconnect(&mut state);
            }
            let elapsed = std::mem::replace(&mut ticked, Instant::now()).elapsed().min(2 * TICK_MAX);
            state.session.handle_elapsed(elapsed);
            self.search = self.search.map(|so_far| so_far + elapsed);
            if let Some((server, ungreeted)) = &mut self.server {
                *ungreeted += elapsed;
                state.unanswered = state.session.welcome().is_none() && *ungreeted > shared.failure_timeout;
                // Only its lock shows a server dead whose forked child keeps the socket open.
                let seated = |presence: &Arc<Presence>| presence.folder().server() == Some(*server);
                let dead = events.is_empty() && !self.presence.as_ref().is_some_and(seated);
                match self.receive(&mut state) {
                    Ok(open) if open && !dead => {}
                    Ok(_) => self.disconnect(&mut state),
                    Err(error) => self.give_up(&mut state, Some(error)),
                }
            }
            shared.publish(&mut state);
        }
    }

    /// One try at connecting, if anything calls for a server.
    fn search(&mut self) {
        let shared = self.shared.clone();
        let state = shared.state();
        let (role, asked, attached) =
            (state.session.role(), state.searches_asked, state.session.is_attached());
        let idle = !attached && asked == state.searches_done && !state.session.has_followers();
        if idle || state.session.has_left() {
            return;
        }
        drop(state);
        let so_far = *self.search.get_or_insert_default();
        let located = shared.locator.locate(role >= Role::Keeper, &|| shared.state().phase == Phase::Closed);
        let mut state = shared.state();
        let patience = if role >= Role::Keeper { shared.timeout } else { shared.failure_timeout };
        let cause = match located.and_then(|located| self.connect(&mut state, located)) {
            Ok(true) => return self.search = None,
            Ok(false) if self.ungreeted > UNGREETED_MAX => {
                Some(error!(Unavailable, "the server of {} keeps stopping", shared.locator.describe()))
            }
            Ok(false) if self.search.is_none() => None,
            Ok(false) if so_far < patience => return,
            Ok(false) => Some(error!(
                Unavailable,
                "no server of {} has come up within {patience:?}",
                shared.locator.describe()
            )),
            // Giving up ends this client's writing for good, so a takeover gets more than one try.
            Err(_) if attached && role >= Role::Keeper && so_far < shared.failure_timeout => return,
            Err(error) => Some(error),
        };
        if (state.session.role(), state.searches_asked) == (role, asked) {
            self.give_up(&mut state, cause);
            shared.publish(&mut state);
        } else {
            self.search = Some(Duration::ZERO);
        }
    }

    /// False if there is nobody to connect to yet. It ends the search if nobody is coming.
    fn connect(&mut self, state: &mut State, located: Located) -> Result<bool> {
        let folder = match located {
            _ if self.ungreeted > UNGREETED_MAX => return Ok(false),
            Located::Serving(folder) => folder,
            Located::Soon => return Ok(false),
            Located::Nowhere => {
                self.search = None;
                return Ok(false);
            }
        };
        // The lock comes first, or the server would take this client for dead.
        let presence = match self.presence.take().filter(|presence| presence.folder().same_as(&folder)) {
            Some(presence) => presence,
            None => match &state.attachment {
                Some(attachment) if attachment.presence.folder().same_as(&folder) => {
                    attachment.presence.clone()
                }
                _ => Arc::new(folder.enter(state.session.id(), false)?),
            },
        };
        self.presence = Some(presence);
        let Some(server) = folder.server() else { return Ok(false) };
        let Some(mut connection) = Connection::connect(&folder.socket_path(server))? else {
            return Ok(false);
        };
        let registered =
            self.poll.registry().register(&mut connection, Token(1), Interest::READABLE | Interest::WRITABLE);
        registered.map_err(|cause| Error::io("cannot watch the server's socket", cause))?;
        connection.send(&codec::encode(&state.session.hello()));
        (state.connection, self.server) = (Some(connection), Some((server, Duration::ZERO)));
        self.ungreeted += 1;
        self.shared.flush(state);
        Ok(true)
    }

    /// False when the connection has closed.
    fn receive(&mut self, state: &mut State) -> Result<bool> {
        loop {
            let frame = match state.connection.as_mut().map(Connection::receive) {
                Some(Ok(Some(frame))) => frame,
                Some(Ok(None)) => return Ok(true),
                Some(Err(_)) | None => return Ok(false),
            };
            let message = codec::decode("the server's message", &frame)?;
            match &message {
                ToClient::Refused(error) => return Err(error.clone()),
                ToClient::Welcome(welcome) if !self.attach(state, welcome.buffer)? => return Ok(false),
                _ => {}
            }
            state.session.handle_message(message);
        }
    }

    /// Maps the buffer that the server has named. False if the server has gone since.
    fn attach(&mut self, state: &mut State, buffer: BufferId) -> Result<bool> {
        let presence = self.presence.clone().expect("a connection has a presence");
        if state.attachment.as_ref().is_none_or(|attachment| attachment.buffer != buffer) {
            let pool = Pool::open(presence.folder());
            // While that server has the seat, the folder's pool is that buffer's.
            if presence.folder().server() != self.server.map(|(server, _)| server) {
                return Ok(false);
            }
            let overflow_dir = self.shared.locator.overflow_dir(buffer);
            state.attachment =
                Some(Arc::new(Attachment { buffer, pool: pool?, overflow_dir, presence: presence.clone() }));
        }
        if state.session.role() >= Role::Keeper {
            presence.become_keeper()?;
        }
        (state.searches_done, state.search_failure, state.unanswered) = (state.searches_asked, None, false);
        self.ungreeted = 0;
        Ok(true)
    }

    fn disconnect(&mut self, state: &mut State) {
        if let Some(mut connection) = state.connection.take() {
            let _ = self.poll.registry().deregister(&mut connection);
        }
        (self.server, state.unanswered) = (None, false);
        state.session.handle_disconnect();
    }

    /// `cause` is `None` if there simply is no server.
    fn give_up(&mut self, state: &mut State, cause: Option<Error>) {
        self.disconnect(state);
        if let Some(presence) = self.presence.take() {
            presence.stop_keeping();
        }
        (self.search, self.ungreeted, state.attachment) = (None, 0, None);
        let gone = || error!(Unavailable, "the server of {} has stopped", self.shared.locator.describe());
        state.session.handle_no_server(cause.clone().unwrap_or_else(gone));
        (state.searches_done, state.search_failure) = (state.searches_asked, cause);
    }
}
