//! One client's state machine: its requests, its lease and its transactions.
//!
//! The driver connects, sends [`Session::hello`], passes on what arrives to the `handle_*` methods, and
//! sends what [`Session::poll_message`] gives. A call that may have to wait returns `Poll::Pending`; the
//! caller makes it again after the next input, with the same `ticket`.

mod blocks;
mod drafts;
mod lanes;
mod layout;
mod lease;
mod lives;
mod pacts;
mod patches;
mod retention;
mod subs;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    task::Poll,
    time::Duration,
};

pub use blocks::{Block, Slot};
pub use drafts::DraftId;
pub use layout::Layout;
pub use lives::Counts;
use millpond_model::{BufferId, ClientId, Error, Extent, GroupId, Result, Settings, StepKey, error};
pub use pacts::{Origin, Pact};
pub use retention::OWN_POOL_OFFSET;

use crate::{
    message::{
        Answer, Following, Hello, Join, Lane, Request, Role, ToClient, ToServer, Turn, Visit, Welcome,
    },
    peer::Peer,
};

/// Names a request. It is also the id under which the server holds a step for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// What the driver should do or say.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Warn(String),
    /// Pages leased ahead of need, which are worth mapping now.
    Leased(Vec<Extent>),
    /// Send the record there, between [`Session::begin_send`] and [`Session::end_send`].
    Pull {
        record: u64,
        to: Peer,
    },
}

/// Where a client's steps go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residence {
    /// It has yet to write, and takes any home.
    Free,
    /// Into this buffer's pool.
    Local(BufferId),
    /// Into its own pool, for good.
    Remote,
}

/// Who takes a request's answer.
#[derive(Debug)]
enum Taker {
    Caller,
    Nobody,
    /// Nobody, but `close` waits for it and raises its failure.
    Background,
    Lease,
    Draft(DraftId),
    /// It retains the request's records until then.
    Retention,
}

pub struct Session {
    hello: Hello,
    failure_timeout: Duration,
    /// The last server's. `None` before the first, and after the servers have gone.
    welcome: Option<Welcome>,
    /// The last that a server gave, even if there is none now.
    tenure: Option<GroupId>,
    residence: Residence,
    /// Why its home can answer nothing, and for how long it has known that.
    adrift: Option<(Error, Duration)>,
    /// It has said hello on this connection, and whether it has been welcomed.
    greeting: bool,
    connected: bool,
    closing: bool,
    since_heard: Duration,
    since_ping: Duration,
    requests_made: u64,
    /// Sent again, in order, to every successor.
    open: BTreeMap<u64, (Arc<Request>, Taker)>,
    /// The highest id that has gone out on this connection.
    sent: u64,
    ping_due: bool,
    answers: BTreeMap<Ticket, Box<Result<Answer>>>,
    events: VecDeque<Event>,
    followers: BTreeMap<u64, Following>,
    /// The followers that some server's log may have.
    registered: BTreeSet<u64>,
    holds: BTreeMap<u64, StepKey>,
    pins: BTreeSet<u64>,
    lease: lease::Lease,
    retention: retention::Retention,
    drafts: BTreeMap<DraftId, Box<drafts::Draft>>,
    drafts_made: u64,
    records_made: u64,
    /// The sizes of the reserved arrays that the program holds, by record.
    views: BTreeMap<u64, u64>,
    lanes: BTreeMap<Lane, Box<lanes::LaneState>>,
    failures: lanes::Failures,
    lives: lives::Lives,
    /// Why nothing more can be written.
    broken: Option<Error>,
    /// How the last search for a server has failed.
    unserved: Option<Error>,
}

impl Session {
    pub fn new(
        client: ClientId,
        pid: u32,
        join: Option<Join>,
        settings: &Settings,
        own_pool_bytes: u64,
    ) -> Self {
        let (role, placement) = (Role::Reader, settings.placement);
        Self {
            hello: Hello {
                client,
                pid,
                role,
                join,
                life: None,
                visit: Visit::default(),
                holds: Vec::new(),
                pins: Vec::new(),
                placement,
                recover: false,
                roaming: false,
            },
            failure_timeout: settings.failure_timeout(),
            tenure: None,
            residence: Residence::Free,
            adrift: None,
            holds: BTreeMap::new(),
            pins: BTreeSet::new(),
            retention: retention::Retention::new(own_pool_bytes),
            welcome: None,
            greeting: false,
            connected: false,
            closing: false,
            since_heard: Duration::ZERO,
            since_ping: Duration::ZERO,
            requests_made: 0,
            open: BTreeMap::new(),
            sent: 0,
            ping_due: false,
            answers: BTreeMap::new(),
            events: VecDeque::new(),
            followers: BTreeMap::new(),
            registered: BTreeSet::new(),
            lease: lease::Lease::default(),
            drafts: BTreeMap::new(),
            drafts_made: 0,
            records_made: 0,
            views: BTreeMap::new(),
            lanes: BTreeMap::new(),
            failures: lanes::Failures::default(),
            lives: lives::Lives::default(),
            broken: None,
            unserved: None,
        }
    }

    pub fn id(&self) -> ClientId {
        self.hello.client
    }

    pub fn role(&self) -> Role {
        self.hello.role
    }

    /// Roles only rise while a server is there.
    pub fn promote(&mut self, role: Role) {
        if role > self.hello.role {
            self.hello.role = role;
            self.send(Request::Become(role), Taker::Nobody);
        }
    }

    /// The server's greeting, while connected.
    pub fn welcome(&self) -> Option<&Welcome> {
        self.welcome.as_ref().filter(|_| self.connected)
    }

    /// Whether it has had a server, and expects that or a successor to answer.
    pub fn is_attached(&self) -> bool {
        self.welcome.is_some()
    }

    /// Its close has been answered, so the end of the connection calls for no successor.
    pub fn has_left(&self) -> bool {
        self.closing && !self.open.values().any(|(request, _)| matches!(**request, Request::Close { .. }))
    }

    /// Asks the servers to go on without those that are gone, if they have no majority.
    pub fn demand_recovery(&mut self) {
        self.hello.recover = true;
    }

    pub fn residence(&self) -> Residence {
        self.residence
    }

    /// Whether it may use the pool of the server that it is connected to.
    pub fn is_resident(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.local) && self.residence != Residence::Remote
    }

    /// Whether the store had other servers when it last heard.
    pub fn has_company(&self) -> bool {
        self.welcome.as_ref().is_some_and(|welcome| welcome.company)
    }

    /// The server that it is talking to has been silent or adrift for so long that another should be tried.
    pub fn wants_other_home(&self, connected_for: Duration) -> bool {
        let limit = self.failure_timeout / 2;
        connected_for > limit && (self.since_heard > limit || self.adrift.is_some()) && !self.hello.recover
    }

    /// No server has said anything for so long that no call should go on waiting.
    pub fn is_server_silent(&self) -> bool {
        self.since_heard / if self.has_company() { 3 } else { 1 } > self.failure_timeout
    }

    /// The servers have been without a majority for so long that no call should go on waiting.
    pub fn impasse(&self) -> Option<&Error> {
        let adrift =
            self.adrift.as_ref().filter(|adrift| adrift.1 > self.failure_timeout && !self.hello.recover);
        adrift.map(|adrift| &adrift.0)
    }

    /// A follower should be registered with any server that appears.
    pub fn has_followers(&self) -> bool {
        !self.followers.is_empty()
    }

    /// The first message on a connection. Nothing but pings is sent until it is welcomed.
    pub fn hello(&mut self, roaming: bool) -> ToServer {
        self.hello.roaming = roaming;
        self.hello.visit = self.hello.visit.next();
        self.greeting = true;
        let is_fresh = self.hello.role == Role::Writer && !self.closing && !self.has_written();
        let holds = self.holds.iter().map(|(&id, step)| (id, step.clone())).collect();
        ToServer::Hello(Hello {
            join: self.hello.join.clone().filter(|_| is_fresh),
            holds,
            pins: self.pins.iter().copied().collect(),
            ..self.hello.clone()
        })
    }

    fn has_written(&self) -> bool {
        self.lanes.values().any(|state| state.is_used())
    }

    /// Servers that do not know this client take it only as long as it has not written, so it begins with a server.
    fn poll_first_write(&self) -> Poll<()> {
        if self.is_attached() && !self.connected && !self.has_written() {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }

    /// It writes alone, and all that it has begun are turns without an answer. Any server can take those.
    fn has_only_asked(&self) -> bool {
        let is_asked = |lane: &Lane| {
            let mut open = self.open.values();
            open.any(|(request, _)| matches!(&**request, Request::Turn { lane: own, .. } if own == lane))
        };
        self.hello.join.is_none()
            && self.drafts_made == 0
            && self.lanes.iter().all(|(lane, state)| !state.is_used() || is_asked(lane))
    }

    /// `Move` is for the driver. So is `Refused`, after which it calls [`Self::handle_no_server`].
    pub fn handle_message(&mut self, message: ToClient) {
        self.since_heard = Duration::ZERO;
        match message {
            ToClient::Welcome(welcome) => self.welcomed(welcome),
            // It is meant for the last connection, and this one's hello has let go of what it holds.
            ToClient::Reply { .. } if !self.connected => {}
            ToClient::Reply { id, result } => self.answered(id, result),
            ToClient::Pong | ToClient::Refused(_) | ToClient::Status(_) | ToClient::Move(_) => {}
            ToClient::Pull { record, to } => self.events.push_back(Event::Pull { record, to }),
            ToClient::Adrift(cause) => {
                let so_far = self.adrift.as_ref().map_or(Duration::ZERO, |adrift| adrift.1);
                self.adrift = cause.map(|cause| (cause, so_far));
            }
            ToClient::Company(company) => {
                self.welcome.iter_mut().for_each(|welcome| welcome.company = company)
            }
            ToClient::Judged { id, result } => self.judged(id, result),
            ToClient::Recall => self.recall(),
            ToClient::Stalled(cause) => self.lease.stall = Some(cause),
            ToClient::DrainTrouble(trouble) => self.failures.set_trouble(trouble),
            ToClient::Loss(error) => self.failures.add_loss(error),
        }
    }

    pub fn handle_disconnect(&mut self) {
        (self.greeting, self.connected) = (false, false);
    }

    /// No server runs, and none will be started. Every open request ends with `cause`.
    ///
    /// A client that has written can no longer tell what became of its lease and votes, and writes no more.
    pub fn handle_no_server(&mut self, cause: Error) {
        self.handle_disconnect();
        (self.welcome, self.adrift, self.since_heard) = (None, None, Duration::ZERO);
        self.hello.role = Role::Reader;
        self.break_off(&cause);
        self.unserved = Some(cause.clone());
        // A later server may adopt the log, and with it what is held for this client.
        let undoings = self.open.iter().filter_map(|(&id, (request, _))| match &**request {
            &Request::Release { id } => Some(Request::Release { id }),
            Request::Pin(_) => Some(Request::Release { id }),
            Request::Unfollow(following) => Some(late_unfollow(following.clone())),
            _ => None,
        });
        let undoings: Vec<_> = undoings.collect();
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            self.answered(id, Err(cause.clone()));
        }
        for request in undoings {
            self.send(request, Taker::Nobody);
        }
    }

    /// As for the server, a long gap means that this process was stopped.
    pub fn handle_elapsed(&mut self, elapsed: Duration) {
        let elapsed = elapsed.min(self.tick_period() * 2);
        // While it looks for a server, the search has limits of its own.
        self.since_heard += if self.greeting { elapsed } else { Duration::ZERO };
        self.adrift.iter_mut().for_each(|adrift| adrift.1 += elapsed);
        self.since_ping += elapsed;
        if self.since_ping >= self.tick_period() {
            self.since_ping = Duration::ZERO;
            self.ping_due = self.greeting;
        }
    }

    pub fn tick_period(&self) -> Duration {
        let theirs = self.welcome.as_ref().map_or(self.failure_timeout, |welcome| welcome.failure_timeout);
        self.failure_timeout.min(theirs) / 8
    }

    pub fn poll_message(&mut self) -> Option<ToServer> {
        match self.open.range(self.sent + 1..).next().filter(|_| self.connected) {
            Some((&id, (request, _))) => {
                self.sent = id;
                Some(ToServer::Request { id, request: request.clone() })
            }
            None => (std::mem::take(&mut self.ping_due) && self.greeting).then_some(ToServer::Ping),
        }
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Every ticket ends with [`Self::poll_answer`] giving its answer, or with [`Self::release`].
    pub fn call(&mut self, request: Request) -> Ticket {
        if let Request::Follow(following) = &request {
            self.registered.insert(following.id);
        }
        let id = self.send(request, Taker::Caller);
        if let Err(cause) = self.check_attached() {
            self.answered(id, Err(self.broken.clone().unwrap_or(cause)));
        }
        Ticket(id)
    }

    /// The servers may have gone since the caller found them, and nobody then looks for others.
    fn check_attached(&self) -> Result<()> {
        let cause = || self.unserved.clone().unwrap_or_else(|| error!(Unavailable, "the server has stopped"));
        if self.is_attached() { Ok(()) } else { Err(cause()) }
    }

    /// Sends a request whose answer does not matter.
    pub fn post(&mut self, request: Request) {
        if self.is_attached() {
            self.send(request, Taker::Nobody);
        }
    }

    pub fn poll_answer(&mut self, ticket: Ticket) -> Poll<Result<Answer>> {
        self.answers.remove(&ticket).map_or(Poll::Pending, |answer| Poll::Ready(*answer))
    }

    /// Stops waiting for a request, and ends whatever the server holds for it.
    pub fn release(&mut self, ticket: Ticket) {
        self.answers.remove(&ticket);
        if let Some((_, taker @ Taker::Caller)) = self.open.get_mut(&ticket.0) {
            *taker = Taker::Nobody;
        }
        self.lease.disown(ticket);
        self.holds.remove(&ticket.0);
        self.pins.remove(&ticket.0);
        self.send(Request::Release { id: ticket.0 }, Taker::Nobody);
    }

    /// Remembers a follower's place, to register it with a server that does not know this client.
    pub fn track(&mut self, following: Following) {
        self.registered.extend(self.is_attached().then_some(following.id));
        self.followers.insert(following.id, following);
    }

    pub fn untrack(&mut self, following: Following) {
        self.followers.remove(&following.id);
        if self.registered.remove(&following.id) && !self.is_attached() {
            self.send(late_unfollow(following), Taker::Nobody);
        } else {
            self.post(Request::Unfollow(following));
        }
    }

    /// The last request. Unless the program is giving up, it has first waited for its outcomes.
    pub fn close(&mut self, clean: bool) -> Ticket {
        self.closing = true;
        for following in std::mem::take(&mut self.followers).into_values() {
            self.post(Request::Unfollow(following));
        }
        self.give_back();
        self.call(Request::Close { clean })
    }

    fn send(&mut self, request: Request, taker: Taker) -> u64 {
        self.requests_made += 1;
        self.open.insert(self.requests_made, (Arc::new(request), taker));
        self.requests_made
    }

    fn welcomed(&mut self, welcome: Welcome) {
        self.hello.visit = self.hello.visit.welcomed();
        let last = self.tenure.replace(welcome.tenure);
        let known = last == Some(welcome.tenure);
        if !known {
            // A closing client also meets a new log when the old one retired just before it could say so.
            if self.is_attached() && (!self.closing || welcome.losses) && !self.has_only_asked() {
                let lost = error!(
                    Unavailable,
                    "the buffer was lost, with all that was not drained; open the store again and resume"
                );
                if self.break_off(&lost) {
                    self.failures.add_loss(lost);
                }
            }
            // It would else write alone, and its part of a step would commit as the whole.
            if last.is_some() && self.is_unseated(&welcome) && !self.closing && self.broken.is_none() {
                self.end_writing(&error!(
                    Unavailable,
                    "the servers no longer know this rank's place in its job; open the store again and resume"
                ));
            }
        }
        if !known || !self.is_attached() {
            for following in self.followers.values().cloned().collect::<Vec<_>>() {
                self.registered.insert(following.id);
                self.send(Request::Follow(following), Taker::Nobody);
            }
        }
        self.failures.set_trouble(None);
        self.hello.life.iter_mut().for_each(|life| life.has_joined = true);
        let is_moving = self
            .welcome
            .as_ref()
            .is_some_and(|last| (last.buffer, last.local) != (welcome.buffer, welcome.local));
        (self.welcome, self.connected, self.sent, self.adrift) = (Some(welcome), true, 0, None);
        if is_moving {
            self.move_house();
        }
    }

    /// Ends all writing, if there has been any.
    fn break_off(&mut self, cause: &Error) -> bool {
        if self.broken.is_some() || !self.has_written() {
            return false;
        }
        self.end_writing(cause);
        true
    }

    fn end_writing(&mut self, cause: &Error) {
        self.broken = Some(cause.clone());
        self.lease = lease::Lease::default();
        let of_writing = |request: &Request| {
            use Request::*;
            matches!(
                request,
                Lease(_)
                    | Hand { .. }
                    | Announce(_)
                    | GiveBack(_)
                    | Unview(_)
                    | Begin { .. }
                    | Vote { .. }
                    | Outcome { .. }
                    | Pledge { .. }
                    | Claim(_)
                    | Turn { .. }
            )
        };
        for id in
            self.open.iter().filter(|(_, open)| of_writing(&open.0)).map(|(&id, _)| id).collect::<Vec<_>>()
        {
            self.answered(id, Err(cause.clone()));
        }
        for draft in self.drafts.keys().copied().collect::<Vec<_>>() {
            if self.drafts.get(&draft).is_some_and(|draft| draft.parent.is_none()) {
                self.fail(draft, cause.clone());
            }
        }
    }

    fn answered(&mut self, id: u64, result: Result<Answer>) {
        let Some((request, taker)) = self.open.remove(&id) else { return };
        if let (Request::Turn { lane, turn, .. }, Ok(answer)) = (&*request, &result) {
            let kept = match (turn, answer) {
                (Turn::Rewind(kept), _) => *kept,
                (Turn::Resume, Answer::Turned { step, .. }) => step.as_ref().map(|step| step.key.number),
                (Turn::Resume, _) => None,
            };
            self.turned(lane, *turn, kept);
        }
        match (taker, result) {
            (Taker::Caller, result) => {
                self.holds.extend(result.as_ref().ok().and_then(Answer::held).map(|step| (id, step.clone())));
                self.pins.extend(matches!(result, Ok(Answer::Pinned(_))).then_some(id));
                self.answers.insert(Ticket(id), Box::new(result));
            }
            (Taker::Retention, _) => self.stop_retaining(&request),
            (Taker::Lease, result) => self.leased(result),
            (Taker::Draft(draft), result) => self.decided(draft, result),
            (Taker::Background, Err(error)) => self.failures.add_loss(error),
            (Taker::Background | Taker::Nobody, _) => {}
        }
    }
}

/// Leaves the name's place alone, since another follower may have moved it by the time that this arrives.
fn late_unfollow(following: Following) -> Request {
    Request::Unfollow(Following { name: None, ..following })
}
