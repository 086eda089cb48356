//! Moves calls, words, orders and time into the tables' state machine, and its outputs out.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::mpsc::{Receiver, TryRecvError},
    time::{Duration, Instant},
};

use millpond_log::warn;
use millpond_model::BufferId;
use millpond_net::Connection;
use millpond_protocol::{
    bulk::Purpose,
    peer::Peer,
    table::{
        call,
        chart::Holder,
        server::{Caller, Output, Tables, Word},
    },
};
use millpond_transfer::Post;
use mio::{Events, Poll, Token};

use super::{Input, room::Room};
use crate::{jobs::Storage, lender::Call};

pub(super) const WAKER: Token = Token(0);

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
    links: BTreeMap<BufferId, Token>,
    unflushed: BTreeSet<Token>,
    arrivals: Vec<Arrival>,
    made: usize,
}

impl<'a> Driver<'a> {
    pub fn new(storage: &'a Storage, poll: Poll) -> Self {
        let own = Holder { buffer: storage.card.buffer, server: storage.card.server };
        let room = Room { shelves: storage.shelves.clone(), directory: storage.site.directory.clone() };
        let tables = Tables::new(own, Box::new(room), storage.snapshots.clone());
        let (posts, links, unflushed, arrivals) = Default::default();
        Self { storage, poll, tables, posts, links, unflushed, arrivals, made: 0 }
    }

    /// Until the event loop hangs up.
    pub fn run(mut self, inputs: &Receiver<Input>) {
        let (mut events, began) = (Events::with_capacity(256), Instant::now());
        loop {
            let mut orders = Vec::new();
            loop {
                match inputs.try_recv() {
                    Ok(Input::Orders(given)) => orders.push(given.map(|given| *given)),
                    Ok(Input::Connection(connection, from)) => {
                        let token = self.add(connection, from.map_or(Kind::Client, Kind::From));
                        token.into_iter().for_each(|token| self.read(token));
                    }
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return,
                }
            }
            self.tables.handle_time(began.elapsed());
            orders.into_iter().for_each(|given| self.tables.handle_orders(given));
            for arrival in self.arrivals.drain(..) {
                match arrival {
                    Arrival::Call(caller, call) => self.tables.handle_call(caller, call),
                    Arrival::Word(from, word) => self.tables.handle_word(from, word),
                    Arrival::HangUp(caller) => self.tables.handle_hang_up(caller),
                }
            }
            // Answers need not wait for a page of copying or weighing.
            self.act();
            self.tables.advance();
            self.act();
            let patience =
                if self.arrivals.is_empty() { self.tables.patience() } else { Some(Duration::ZERO) };
            let _ = self.poll.poll(&mut events, patience);
            events.iter().for_each(|event| self.read(event.token()));
        }
    }

    fn add(&mut self, mut connection: Connection, kind: Kind) -> Option<Token> {
        self.made += 1;
        let token = Token(self.made);
        connection.watch(self.poll.registry(), token).ok()?;
        self.posts.insert(token, (Post::new(connection), kind));
        Some(token)
    }

    fn read(&mut self, token: Token) {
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
                Ok(Some(arrival)) => self.arrivals.push(arrival),
                Ok(None) => return,
                Err(_) => return self.hang_up(token),
            }
        }
    }

    fn hang_up(&mut self, token: Token) {
        let Some((mut post, kind)) = self.posts.remove(&token) else { return };
        // A forked child of this process would keep it registered.
        let _ = self.poll.registry().deregister(&mut post.connection);
        match kind {
            Kind::Client => self.arrivals.push(Arrival::HangUp(token.0 as Caller)),
            Kind::To(peer) => drop(self.links.remove(&peer.buffer)),
            Kind::From(_) => {}
        }
    }

    fn act(&mut self) {
        while let Some(output) = self.tables.poll_output() {
            match output {
                Output::Reply(caller, reply) => self.send(Token(caller as usize), &reply),
                Output::Tell(to, word) => {
                    self.link_to(to).into_iter().for_each(|token| self.send(token, &word))
                }
                Output::Stock(stock) => self.storage.caller.call(Call::Stock(Box::new(stock))),
                Output::Warn(warning) => warn(warning),
            }
        }
        while let Some(token) = self.unflushed.pop_first() {
            if let Some((Post { connection, .. }, _)) = self.posts.get_mut(&token)
                && connection.flush().and_then(|()| connection.rewatch(self.poll.registry(), token)).is_err()
            {
                self.hang_up(token);
            }
        }
    }

    fn send(&mut self, token: Token, message: &impl serde::Serialize) {
        if let Some((post, _)) = self.posts.get_mut(&token) {
            post.send(message);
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
