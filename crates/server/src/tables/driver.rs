//! Moves calls, words, orders and time into the tables' state machine, and its outputs out.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::mpsc::{Receiver, TryRecvError},
    time::{Duration, Instant},
};

use millpond_log::{Pace, set_pace};
use millpond_model::BufferId;
use millpond_net::{Connection, Mailbox, Spin};
use millpond_protocol::{
    bulk::Purpose,
    peer::Peer,
    table::{
        call,
        chart::Holder,
        server::{Caller, Output, Tables, Word},
    },
};
use millpond_transfer::{Express, Post, Side};
use mio::{Events, Poll, Token};

use super::{Input, room::Room};
use crate::{jobs::Storage, lender::Call};

pub(super) const WAKER: Token = Token(0);
const FABRIC: Token = Token(usize::MAX);
/// Marks the caller of a call that came through a mailbox.
const IN_TURN: Caller = 1 << 63;
/// How often it looks at its sockets while it watches mailboxes, and how many of those it watches.
const POLL_PERIOD: Duration = Duration::from_micros(16);
const WATCHED_MAX: usize = 64;
/// The page of a longer scan goes out at once, so that its client works on that while the next is read.
const SHORT_SCAN_CELLS_MAX: u32 = 32;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Client,
    From(BufferId),
    To(Peer),
}

enum Arrival {
    Call(Caller, call::Call),
    Word(BufferId, Word),
    HangUp(Caller),
}

pub(super) struct Driver<'a> {
    storage: &'a Storage,
    poll: Poll,
    tables: Tables,
    posts: HashMap<Token, (Post, Kind)>,
    express: Express,
    links: BTreeMap<BufferId, Token>,
    unflushed: BTreeSet<Token>,
    arrivals: Vec<Arrival>,
    /// The connections whose mailboxes have had a call since it last slept.
    watched: Vec<Token>,
    spin: Spin,
    pace: Pace,
    polled_at: Instant,
    made: usize,
}

impl<'a> Driver<'a> {
    pub fn new(storage: &'a Storage, poll: Poll) -> Self {
        let own = Holder { buffer: storage.card.buffer, server: storage.card.server };
        let room = Room { shelves: storage.shelves.clone(), directory: storage.site.directory.clone() };
        let tables = Tables::new(own, Box::new(room), storage.snapshots.clone());
        let (posts, links, unflushed, arrivals, watched, spin) = Default::default();
        Self {
            storage,
            poll,
            tables,
            posts,
            express: Express::new(Side::Server, FABRIC),
            links,
            unflushed,
            arrivals,
            watched,
            spin,
            pace: Pace::Prompt,
            polled_at: Instant::now(),
            made: 0,
        }
    }

    /// Until the event loop hangs up.
    pub fn run(mut self, inputs: &Receiver<Input>) {
        let (mut events, began) = (Events::with_capacity(256), Instant::now());
        loop {
            let mut orders = Vec::new();
            loop {
                match inputs.try_recv() {
                    Ok(Input::Orders(given)) => orders.push(given.map(|given| *given)),
                    Ok(Input::Local(connection)) => {
                        let offered = Mailbox::offer(&connection);
                        offered
                            .into_iter()
                            .zip([connection])
                            .for_each(|(mailbox, connection)| self.take(connection, mailbox, Kind::Client));
                    }
                    Ok(Input::Remote(connection, from)) => {
                        self.take(connection, None, from.map_or(Kind::Client, Kind::From))
                    }
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return,
                }
            }
            self.tables.handle_time(began.elapsed());
            orders.into_iter().for_each(|given| self.tables.handle_orders(given));
            let is_active = !self.arrivals.is_empty();
            self.hand_over_arrivals();
            // Answers need not wait for a page of copying or weighing.
            self.act();
            self.tables.advance();
            self.act();
            self.wait(&mut events, is_active);
            self.read_fabric();
            events.iter().for_each(|event| self.read(event.token(), event.is_read_closed()));
            self.watched.clone().into_iter().for_each(|token| self.look_in_mailbox(token));
        }
    }

    fn hand_over_arrivals(&mut self) {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        for arrival in arrivals.drain(..) {
            match arrival {
                Arrival::Call(caller, call) => {
                    let is_long =
                        matches!(call.ask, call::Ask::Scan { limit, .. } if limit > SHORT_SCAN_CELLS_MAX);
                    self.tables.handle_call(caller, call);
                    if is_long {
                        self.act();
                    }
                }
                Arrival::Word(from, word) => self.tables.handle_word(from, word),
                Arrival::HangUp(caller) => self.tables.handle_hang_up(caller),
            }
        }
        arrivals.append(&mut self.arrivals);
        self.arrivals = arrivals;
    }

    /// After a call the next is likely to come soon, so it spins a little before it sleeps.
    fn wait(&mut self, events: &mut Events, is_active: bool) {
        let Self { poll, posts, express, watched, spin, pace, polled_at, .. } = self;
        let mailboxes = || watched.iter().filter_map(|token| posts.get(token)?.0.mailbox.as_ref());
        let patience = if self.arrivals.is_empty() { self.tables.patience() } else { Some(Duration::ZERO) };
        events.clear();
        let mut is_ready = || {
            if watched.is_empty() || polled_at.elapsed() > POLL_PERIOD {
                let _ = poll.poll(events, Some(Duration::ZERO));
                *polled_at = Instant::now();
            }
            // The fabric's bell also rings for a message that has been sent.
            events.iter().any(|event| event.token() != FABRIC)
                || express.has_news(poll.registry())
                || mailboxes().any(Mailbox::has_message)
        };
        mailboxes().for_each(|mailbox| mailbox.set_awake(true));
        let mut go_at = |wanted| {
            if std::mem::replace(pace, wanted) != wanted {
                set_pace(wanted);
            }
        };
        if is_active && patience != Some(Duration::ZERO) && watched.len() <= WATCHED_MAX {
            let shares_core = mailboxes().any(Mailbox::shares_core);
            go_at(if shares_core && !spin.is_resting() { Pace::Plain } else { Pace::Prompt });
            if spin.for_call(shares_core, &mut is_ready) {
                return;
            }
        }
        go_at(Pace::Prompt);
        mailboxes().for_each(|mailbox| mailbox.set_awake(false));
        std::mem::take(&mut self.watched).into_iter().for_each(|token| self.look_in_mailbox(token));
        let patience = patience.into_iter().chain(self.express.patience()).min();
        let _ =
            self.poll.poll(events, if self.arrivals.is_empty() { patience } else { Some(Duration::ZERO) });
    }

    fn read_fabric(&mut self) {
        let mut broken = Vec::new();
        self.express.receive(self.poll.registry(), |token, call| match call {
            Some(call) => {
                self.storage.dialler.ports.note_call();
                self.arrivals.push(Arrival::Call(token.0 as Caller, call));
            }
            None => broken.push(token),
        });
        broken.into_iter().for_each(|token| self.hang_up(token));
    }

    fn look_in_mailbox(&mut self, token: Token) {
        let Some((post, _)) = self.posts.get_mut(&token) else { return };
        match post.receive_in_turn() {
            Ok(Some(call)) => {
                self.arrivals.push(Arrival::Call(token.0 as Caller | IN_TURN, call));
                self.watched.extend((!self.watched.contains(&token)).then_some(token));
            }
            Ok(None) => {}
            Err(_) => self.hang_up(token),
        }
    }

    fn take(&mut self, connection: Connection, mailbox: Option<Mailbox>, kind: Kind) {
        if let Some(token) = self.add(connection, kind) {
            self.posts.entry(token).and_modify(|(post, _)| post.mailbox = mailbox);
            self.read(token, true);
        }
    }

    fn add(&mut self, mut connection: Connection, kind: Kind) -> Option<Token> {
        self.made += 1;
        let token = Token(self.made);
        connection.watch(self.poll.registry(), token).ok()?;
        self.posts.insert(token, (Post::new(connection), kind));
        Some(token)
    }

    /// Unless it must read `to_end`, it spares the read that would find nothing.
    fn read(&mut self, token: Token, to_end: bool) {
        let Some((post, kind)) = self.posts.get_mut(&token) else { return };
        self.unflushed.insert(token);
        loop {
            let arrival = match *kind {
                Kind::Client => {
                    post.receive().map(|call| call.map(|call| Arrival::Call(token.0 as Caller, call)))
                }
                Kind::From(from) | Kind::To(Peer { buffer: from, .. }) => {
                    post.receive().map(|word| word.map(|word| Arrival::Word(from, word)))
                }
            };
            match arrival {
                Ok(Some(arrival)) => {
                    self.arrivals.push(arrival);
                    if !to_end && post.connection.is_spent() {
                        break;
                    }
                }
                Ok(None) => break,
                Err(_) => return self.hang_up(token),
            }
        }
        self.express.hear(&self.storage.dialler.ports, self.poll.registry(), token, post);
        self.look_in_mailbox(token);
    }

    fn hang_up(&mut self, token: Token) {
        let Some((mut post, kind)) = self.posts.remove(&token) else { return };
        // A forked child of this process would keep it registered.
        let _ = self.poll.registry().deregister(&mut post.connection);
        self.express.close(token);
        match kind {
            Kind::Client => {
                self.arrivals.extend([0, IN_TURN].map(|mark| Arrival::HangUp(token.0 as Caller | mark)))
            }
            Kind::To(peer) => drop(self.links.remove(&peer.buffer)),
            Kind::From(_) => {}
        }
    }

    fn act(&mut self) {
        while let Some(output) = self.tables.poll_output() {
            match output {
                Output::Reply(caller, reply) if caller & IN_TURN != 0 => {
                    self.send(Token((caller ^ IN_TURN) as usize), |post, _| post.send_in_turn(&reply))
                }
                Output::Reply(caller, reply) => {
                    let token = Token(caller as usize);
                    self.send(token, |post, express| express.send(token, post, &reply))
                }
                Output::Tell(to, word) => self
                    .link_to(to)
                    .into_iter()
                    .for_each(|token| self.send(token, |post, _| post.send(&word))),
                Output::Stock(stock) => self.storage.caller.call(Call::Stock(Box::new(stock))),
                Output::Warn(warning) => self.storage.logbook.warn(warning),
            }
        }
        while let Some(token) = self.unflushed.pop_first() {
            let Some((post, _)) = self.posts.get_mut(&token) else { continue };
            self.express.flush(token, post);
            if post
                .connection
                .flush()
                .and_then(|()| post.connection.rewatch(self.poll.registry(), token))
                .is_err()
            {
                self.hang_up(token);
            }
        }
    }

    fn send(&mut self, token: Token, send: impl FnOnce(&mut Post, &mut Express)) {
        if let Some((post, _)) = self.posts.get_mut(&token) {
            send(post, &mut self.express);
            self.unflushed.insert(token);
        }
    }

    fn link_to(&mut self, to: Peer) -> Option<Token> {
        match self.links.get(&to.buffer).copied() {
            Some(token) if self.posts[&token].1 == Kind::To(to) => return Some(token),
            known => known.into_iter().for_each(|token| self.hang_up(token)),
        }
        let purpose = Purpose::Tables { from: Some(self.storage.card.buffer), to: to.buffer };
        let connection = self.storage.dialler.dial(to.address?, &purpose).ok()?;
        connection.limit_silence(self.storage.site.settings.failure_timeout());
        let token = self.add(connection, Kind::To(to))?;
        self.links.insert(to.buffer, token);
        Some(token)
    }
}
