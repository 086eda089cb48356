//! The thread that keeps a client connected. When its home ends, it finds a successor or another server, or
//! becomes the successor.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use millpond_log::{Files, Folder, Pace, Pool, Presence};
use millpond_model::{Address, Error, Result, ServerId, error};
use millpond_net::Connection;
use millpond_protocol::{
    bulk::Purpose,
    message::{Role, ToClient, Welcome},
    session::Residence,
};
use mio::{Events, Poll, Token, Waker};

use crate::{
    Located, Wish,
    shared::{Attachment, Phase, Shared, State},
};

const TICK_MAX: Duration = Duration::from_millis(100);
/// With a server, it wakes only for its heartbeat, and to look at that server's lock.
const CONNECTED_TICK_MAX: Duration = Duration::from_secs(1);
const RETRY_DELAY_MIN: Duration = Duration::from_millis(1);
const RETRY_DELAY_MAX: Duration = Duration::from_millis(20);
/// Servers that end this many times in a row without a greeting will not do better.
const UNGREETED_MAX: u32 = 50;

/// Wakes the link's thread, starting it if need be.
pub(crate) fn wake(shared: &Arc<Shared>, state: &mut State) -> Result<()> {
    let failed = |cause| Error::io("cannot start the client's thread", cause);
    if let Some((waker, _)) = &state.link {
        return waker.wake().map_err(failed);
    }
    let poll = Poll::new().map_err(failed)?;
    let waker = Waker::new(poll.registry(), Token(0)).map_err(failed)?;
    let (presences, call, search, ungreeted, bound_for) = Default::default();
    let link = Link { shared: shared.clone(), poll, presences, call, search, ungreeted, bound_for };
    state.link = Some((waker, millpond_log::spawn("millpond-link", Pace::Prompt, move || link.run())?));
    Ok(())
}

struct Link {
    shared: Arc<Shared>,
    poll: Poll,
    /// Its locks in the folders of the servers that it has greeted, the newest last. Were it to give one up, that
    /// server would take it for dead.
    presences: Vec<Arc<Presence>>,
    call: Option<Call>,
    /// For how long the present search has gone on.
    search: Option<Duration>,
    ungreeted: u32,
    /// The server that it has been told to move to.
    bound_for: Option<Located>,
}

/// The present connection.
struct Call {
    server: ServerId,
    local: bool,
    roaming: bool,
    age: Duration,
    said_hello: bool,
}

impl Link {
    fn run(mut self) {
        let (shared, mut events, mut ticked) =
            (self.shared.clone(), Events::with_capacity(4), Instant::now());
        loop {
            if self.call.is_none() {
                self.search();
            }
            let tick = {
                let session = &shared.state().session;
                session.tick_period().min(if session.welcome().is_some() {
                    CONNECTED_TICK_MAX
                } else {
                    TICK_MAX
                })
            };
            let pause =
                self.search.map_or(tick, |so_far| (so_far / 8).clamp(RETRY_DELAY_MIN, RETRY_DELAY_MAX));
            let _ = self.poll.poll(&mut events, Some(pause));

            let mut state = shared.state();
            if state.phase == Phase::Closed {
                return self.disconnect(&mut state);
            }
            let elapsed =
                std::mem::replace(&mut ticked, Instant::now()).elapsed().min(2 * tick.max(TICK_MAX));
            state.session.handle_elapsed(elapsed);
            self.search = self.search.map(|so_far| so_far + elapsed);
            if let Some(call) = &mut self.call {
                call.age += elapsed;
                self.attend(&mut state, events.is_empty());
            }
            shared.flush(&mut state);
            if state
                .connection
                .as_mut()
                .is_some_and(|own| own.rewatch(self.poll.registry(), Token(1)).is_err())
            {
                self.disconnect(&mut state);
            }
            // A caller that woke under the lock would only sleep again.
            drop(state);
            shared.changed.ring();
        }
    }

    fn attend(&mut self, state: &mut State, is_quiet: bool) {
        let received = self.receive(state);
        let Some(Call { server, local, age, said_hello, .. }) = self.call else { return };
        if self.bound_for.is_some() || state.ends_visit() {
            return self.disconnect(state);
        }
        // Only its lock shows a server dead whose forked child keeps the socket open.
        let dead =
            local && is_quiet && self.presences.last().and_then(|own| own.folder().server()) != Some(server);
        let is_overdue = if said_hello {
            state.session.wants_other_home(age)
        } else {
            age > self.shared.failure_timeout / 2
        };
        match received {
            Ok(true) if !dead && !is_overdue => return,
            Ok(open) if !said_hello || (open && !dead) => self.shared.locator.shun(server, said_hello),
            Ok(_) => self.ungreeted += 1,
            Err(error) => {
                self.shared.locator.shun(server, true);
                return self.give_up(state, Some(error));
            }
        }
        self.disconnect(state);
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
        let (residence, company) = (state.session.residence(), state.session.has_company());
        let home = state.attachment.clone().filter(|_| residence != Residence::Remote);
        drop(state);
        let so_far = *self.search.get_or_insert_default();
        let home = home.as_ref().map(|attachment| attachment.presence.folder());
        let wish = Wish {
            start: role >= Role::Keeper,
            home,
            attached,
            bound: residence != Residence::Free,
            company,
        };
        let located = self.bound_for.take().map_or_else(|| shared.locator.locate(wish), Ok);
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
        let roaming = matches!(located, Located::Remote(..));
        let connection = match located {
            _ if self.ungreeted > UNGREETED_MAX => None,
            Located::Local(folder) => {
                self.connect_locally(state, &folder)?.map(|(server, connection)| (server, connection, true))
            }
            Located::Near(server, address) | Located::Remote(server, address) => {
                self.dial(server, address)?.map(|connection| (server, connection, false))
            }
            Located::Soon => None,
            Located::Nowhere => {
                self.search = None;
                None
            }
        };
        let Some((server, mut connection, local)) = connection else { return Ok(false) };
        connection
            .watch(self.poll.registry(), Token(1))
            .map_err(|cause| Error::io("cannot watch the server's socket", cause))?;
        state.visiting = !local && state.session.role() < Role::Keeper;
        (state.connection, self.call) =
            (Some(connection), Some(Call { server, local, roaming, age: Duration::ZERO, said_hello: false }));
        self.say_hello(state);
        self.shared.flush(state);
        Ok(true)
    }

    fn connect_locally(&mut self, state: &State, folder: &Folder) -> Result<Option<(ServerId, Connection)>> {
        // The lock comes first, or the server would take this client for dead.
        self.presences.extend(state.attachment.iter().map(|attachment| attachment.presence.clone()));
        let known: Vec<_> =
            self.presences.extract_if(.., |presence| presence.folder().same_as(folder)).collect();
        let presence = known
            .into_iter()
            .next()
            .map_or_else(|| folder.enter(state.session.id(), false).map(Arc::new), Ok)?;
        self.presences.retain(|presence| !presence.folder().is_removed());
        self.presences.dedup_by(|a, b| Arc::ptr_eq(a, b));
        self.presences.push(presence);
        let Some(server) = folder.server() else { return Ok(None) };
        Ok(Connection::connect(&folder.socket_path(server))?.map(|connection| (server, connection)))
    }

    fn dial(&self, server: ServerId, address: Address) -> Result<Option<Connection>> {
        let dialled = self.shared.dialler()?.dial(address, &Purpose::Client);
        Ok(dialled.inspect_err(|_| self.shared.locator.shun(server, false)).ok())
    }

    fn say_hello(&mut self, state: &mut State) {
        if let Some((call, connection)) = self.call.as_mut().zip(state.connection.as_mut())
            && connection.is_trusted()
            && !std::mem::replace(&mut call.said_hello, true)
        {
            connection.send(&state.session.hello(call.roaming).encode());
        }
    }

    /// False when the connection has closed.
    fn receive(&mut self, state: &mut State) -> Result<bool> {
        loop {
            let frame = match state.connection.as_mut().map(Connection::receive) {
                Some(Ok(Some(frame))) => frame,
                Some(Ok(None)) => {
                    self.say_hello(state);
                    return Ok(true);
                }
                Some(Err(cause)) if cause.kind() == std::io::ErrorKind::Unsupported => {
                    return Err(error!(
                        Invalid,
                        "cannot use the server of {}: {cause}",
                        self.shared.locator.describe()
                    ));
                }
                Some(Err(_)) | None => return Ok(false),
            };
            let message = ToClient::decode(&frame)?;
            match &message {
                ToClient::Refused(error) => return Err(error.clone()),
                ToClient::Welcome(welcome) if !self.attach(state, welcome)? => return Ok(false),
                ToClient::Move(card) if state.phase == Phase::Open => {
                    self.bound_for = self.shared.locator.way_to(card)
                }
                _ => {}
            }
            state.session.handle_message(message);
        }
    }

    /// Maps the buffer that the server has named, if this client may use it. False if the server has gone since.
    fn attach(&mut self, state: &mut State, &Welcome { buffer, local, .. }: &Welcome) -> Result<bool> {
        let residence = state.session.residence();
        self.presences.iter().rev().skip(usize::from(local)).for_each(|presence| presence.stop_keeping());
        if let Some(presence) = self.presences.last().filter(|_| local) {
            if residence == Residence::Free
                && state.attachment.as_ref().is_none_or(|attachment| attachment.buffer != buffer)
            {
                let (folder, pool) = (presence.folder(), Pool::open(presence.folder()));
                // While that server has the seat, the folder's pool is that buffer's.
                if folder.server() != self.call.as_ref().map(|call| call.server) {
                    return Ok(false);
                }
                let files = Files::new(folder, self.shared.locator.overflow_dir(buffer), None);
                state.attachment =
                    Some(Arc::new(Attachment { buffer, pool: pool?, files, presence: presence.clone() }));
            }
            if state.session.role() >= Role::Keeper {
                presence.become_keeper()?;
            }
        } else if residence == Residence::Free {
            state.attachment = None;
        }
        self.shared.locator.found();
        (state.searches_done, state.search_failure, self.ungreeted) = (state.searches_asked, None, 0);
        Ok(true)
    }

    fn disconnect(&mut self, state: &mut State) {
        if let Some(mut connection) = state.connection.take() {
            let _ = self.poll.registry().deregister(&mut connection);
        }
        self.call = None;
        state.session.handle_disconnect();
    }

    /// `cause` is `None` if there simply is no server.
    fn give_up(&mut self, state: &mut State, cause: Option<Error>) {
        self.disconnect(state);
        self.presences.drain(..).for_each(|presence| presence.stop_keeping());
        (self.search, self.ungreeted, state.attachment) = (None, 0, None);
        let gone = || error!(Unavailable, "the server of {} has stopped", self.shared.locator.describe());
        state.session.handle_no_server(cause.clone().unwrap_or_else(gone));
        (state.searches_done, state.search_failure) = (state.searches_asked, cause);
    }
}
