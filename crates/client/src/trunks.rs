//! The [switchboard](crate::switchboard)'s connections, and whose calls are open on them. Nothing here waits for a server.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    time::{Duration, Instant},
};

use millpond_model::{Address, Result};
use millpond_protocol::{
    bulk::Purpose,
    table::{
        call::{Call, PAGE_BYTES, Reply, Told},
        chart::Holder,
    },
};
use millpond_transfer::{Dialler, Express, Post, Side};
use mio::{Events, Registry, Token};

const FABRIC: Token = Token(0);
/// After a call has gone unanswered over the fabric, its server is called over TCP for so long.
const FABRIC_REST: Duration = Duration::from_secs(30);

/// Where an answer belongs.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub waiter: u64,
    pub position: u32,
}

struct Trunk {
    holder: Holder,
    post: Post,
    /// By the ids that the calls have on this trunk.
    open: BTreeMap<u32, Seat>,
    calls_made: u32,
    has_offered: bool,
    /// How often bytes have come that made no whole reply. A long one is then on its way.
    trickles: u64,
}

pub(crate) struct Trunks {
    registry: Registry,
    all: BTreeMap<Token, Trunk>,
    tokens: BTreeMap<Holder, Token>,
    made: usize,
    unflushed: Vec<Token>,
    express: Express,
    fabric_failed_at: BTreeMap<Holder, Instant>,
    /// Each call that was queued comes here once.
    pub answered: VecDeque<(Seat, Result<Told>)>,
}

impl Trunk {
    fn is_awaited_by(&self, waiter: u64) -> bool {
        self.open.values().any(|seat| seat.waiter == waiter)
    }
}

impl Trunks {
    pub fn new(registry: Registry) -> Self {
        let (all, tokens, made, unflushed, fabric_failed_at, answered) = Default::default();
        let express = Express::new(Side::Client, FABRIC);
        Self { registry, all, tokens, made, unflushed, express, fabric_failed_at, answered }
    }

    /// False if the server cannot be dialled.
    pub fn queue(
        &mut self,
        dialler: &Dialler,
        (holder, address): (Holder, Address),
        seat: Seat,
        call: Call,
    ) -> bool {
        let known = self.tokens.get(&holder).copied();
        let Some(token) = known.or_else(|| self.dial(dialler, holder, address).ok()) else { return false };
        let trunk = self.all.get_mut(&token).expect("it has a token");
        if !trunk.has_offered {
            self.fabric_failed_at.retain(|_, at| at.elapsed() < FABRIC_REST);
            trunk.has_offered = !self.fabric_failed_at.contains_key(&holder);
            if trunk.has_offered {
                self.express.offer(&dialler.ports, &self.registry, token, &mut trunk.post);
            }
        }
        trunk.calls_made = trunk.calls_made.wrapping_add(1);
        trunk.open.insert(trunk.calls_made, seat);
        self.express.send(token, &mut trunk.post, &Call { id: trunk.calls_made, ..call });
        if self.unflushed.last() != Some(&token) {
            self.unflushed.push(token);
        }
        true
    }

    fn dial(&mut self, dialler: &Dialler, holder: Holder, address: Address) -> io::Result<Token> {
        let mut post = Post::new(dialler.dial(address, &Purpose::Tables { from: None, to: holder.buffer })?);
        self.made += 1;
        let (token, open) = (Token(self.made), BTreeMap::new());
        post.connection.keep_buffers(PAGE_BYTES);
        post.connection.watch(&self.registry, token)?;
        self.all.insert(token, Trunk { holder, post, open, calls_made: 0, has_offered: false, trickles: 0 });
        self.tokens.insert(holder, token);
        Ok(token)
    }

    pub fn flush(&mut self) {
        while let Some(token) = self.unflushed.pop() {
            let Some(Trunk { post, .. }) = self.all.get_mut(&token) else { continue };
            self.express.flush(token, post);
            if post.connection.flush().and_then(|()| post.connection.rewatch(&self.registry, token)).is_err()
            {
                self.close(token, false);
            }
        }
    }

    /// How long a poll may sleep, if there is a limit.
    pub fn patience(&mut self) -> Option<Duration> {
        self.express.patience()
    }

    /// After a poll.
    pub fn read(&mut self, dialler: &Dialler, events: &Events) {
        events.iter().for_each(|event| self.read_trunk(dialler, event.token(), event.is_read_closed(), true));
        self.read_fabric();
    }

    /// In place of a poll, for a caller that spins.
    pub fn look(&mut self, dialler: &Dialler, waiter: u64) {
        let answered_before = self.answered.len();
        self.read_fabric();
        if self.answered.len() > answered_before {
            return;
        }
        let mut next = Token(0);
        while let Some((&token, _)) = self.all.range(next..).find(|(_, trunk)| trunk.is_awaited_by(waiter)) {
            self.read_trunk(dialler, token, false, false);
            next = Token(token.0 + 1);
        }
    }

    /// Unless it must read `to_end`, it spares the read that would find nothing.
    fn read_trunk(&mut self, dialler: &Dialler, token: Token, to_end: bool, has_event: bool) {
        let Some(Trunk { post, open, trickles, .. }) = self.all.get_mut(&token) else { return };
        let open_before = open.len();
        let read = loop {
            match post.receive() {
                Ok(Some(Reply { id, told })) => {
                    self.answered.extend(open.remove(&id).map(|seat| (seat, told)));
                    if !to_end && post.connection.is_spent() {
                        break Ok(());
                    }
                }
                ended => break ended.map(drop),
            }
        };
        *trickles += u64::from(has_event && open.len() == open_before);
        self.express.hear(&dialler.ports, &self.registry, token, post);
        // Calls that are held back stay so. What is left to write here are the handshake and what the socket refused.
        let is_held = self.unflushed.contains(&token);
        let written = |()| if is_held { Ok(()) } else { post.connection.flush() };
        if read.and_then(written).and_then(|()| post.connection.rewatch(&self.registry, token)).is_err() {
            self.close(token, false);
        }
    }

    fn read_fabric(&mut self) {
        let mut broken = Vec::new();
        self.express.receive(&self.registry, |token, reply| match (reply, self.all.get_mut(&token)) {
            (Some(Reply { id, told }), Some(trunk)) => {
                self.answered.extend(trunk.open.remove(&id).map(|seat| (seat, told)))
            }
            _ => broken.push(token),
        });
        broken.into_iter().for_each(|token| self.close(token, true));
    }

    /// It changes while a long reply is arriving on a trunk that the waiter has a call on.
    pub fn trickles_for(&self, waiter: u64) -> u64 {
        self.all.values().filter(|trunk| trunk.is_awaited_by(waiter)).map(|trunk| trunk.trickles).sum()
    }

    /// Ends the trunks that the waiter has a call on.
    pub fn abandon(&mut self, waiter: u64, was_silent: bool) {
        let awaited = self.all.iter().filter(|(_, trunk)| trunk.is_awaited_by(waiter));
        for token in awaited.map(|(&token, _)| token).collect::<Vec<_>>() {
            self.close(token, was_silent && self.express.carries(token));
        }
    }

    fn close(&mut self, token: Token, blames_fabric: bool) {
        let Some(Trunk { holder, mut post, open, .. }) = self.all.remove(&token) else { return };
        // A forked child of this process would keep it registered.
        let _ = self.registry.deregister(&mut post.connection);
        self.tokens.remove(&holder);
        self.express.close(token);
        self.fabric_failed_at.extend(blames_fabric.then(|| (holder, Instant::now())));
        self.answered.extend(open.into_values().map(|seat| (seat, Ok(Told::Stale))));
    }
}
