//! The event loop's connections: to clients, to and from other servers, and from peers that have yet to say.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

use millpond_model::{BufferId, ClientId};
use millpond_net::{Connection, FRAME_BYTES_MAX};
use millpond_protocol::{
    bulk::Purpose,
    message::ToClient,
    peer::{Peer, PeerMessage},
};
use millpond_transfer::Dialler;
use mio::{Registry, Token};
use rustix::process::{Resource, getrlimit};

/// Lower ones are the event loop's own.
pub(crate) const FIRST_TOKEN: usize = 3;
/// So many connections may be unproven at once. The oldest makes way, so that idle ones lock nobody out.
const STRANGERS_MAX: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Stranger,
    /// It is known from its first message.
    Client {
        client: Option<ClientId>,
        local: bool,
    },
    From(Peer),
    To(Peer),
    /// Between two errands.
    Bulk,
}

pub(crate) struct Socket {
    pub connection: Connection,
    pub kind: Kind,
}

pub(crate) struct Sockets {
    registry: Registry,
    pub all: HashMap<Token, Socket>,
    pub clients: BTreeMap<ClientId, Token>,
    pub links_from: BTreeMap<BufferId, Token>,
    links_to: BTreeMap<BufferId, Token>,
    /// Since when each has been connecting, or has not said what it is for.
    unproven: BTreeMap<Token, Instant>,
    /// Since when each has waited for its next errand. Later tokens are higher.
    parked: BTreeMap<Token, Instant>,
    parked_max: usize,
    pub unflushed: BTreeSet<Token>,
    made: usize,
}

impl Sockets {
    pub fn new(registry: Registry) -> Self {
        let (all, clients, links_from, links_to, unproven, parked, unflushed) = Default::default();
        // The rest are for clients and files, and perhaps for the program that this server is embedded in.
        let parked_max = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 4);
        Self {
            registry,
            all,
            clients,
            links_from,
            links_to,
            unproven,
            parked,
            parked_max,
            unflushed,
            made: 0,
        }
    }

    pub fn add(&mut self, mut connection: Connection, kind: Kind) -> Option<Token> {
        let token = Token(FIRST_TOKEN + self.made);
        self.made += 1;
        connection.watch(&self.registry, token).ok()?;
        if !connection.is_trusted() {
            self.unproven.insert(token, Instant::now());
        }
        self.all.insert(token, Socket { connection, kind });
        Some(token)
    }

    /// With too many, it is closed. Its peer then dials again.
    pub fn park(&mut self, connection: Connection) -> Option<Token> {
        let token = (self.parked.len() < self.parked_max).then(|| self.add(connection, Kind::Bulk))??;
        self.parked.insert(token, Instant::now());
        Some(token)
    }

    pub fn remove(&mut self, token: Token) -> Option<Socket> {
        let mut socket = self.all.remove(&token)?;
        // A forked child of this process would keep it registered.
        let _ = self.registry.deregister(&mut socket.connection);
        self.unproven.remove(&token);
        self.parked.remove(&token);
        match socket.kind {
            Kind::Client { client: Some(client), .. } => self.clients.remove(&client),
            Kind::From(peer) => self.links_from.remove(&peer.buffer),
            Kind::To(peer) => self.links_to.remove(&peer.buffer),
            _ => None,
        };
        Some(socket)
    }

    fn send_on(&mut self, token: Token, frame: &[u8]) {
        self.all.get_mut(&token).expect("it is open").connection.send(frame);
        self.unflushed.insert(token);
    }

    pub fn send(&mut self, client: ClientId, message: &ToClient) {
        if let Some(&token) = self.clients.get(&client) {
            self.send_on(token, &message.encode());
        }
    }

    /// Closes a client's connection, after one try at sending what is queued.
    pub fn dismiss(&mut self, client: ClientId) {
        if let Some(mut socket) = self.clients.get(&client).copied().and_then(|token| self.remove(token)) {
            let _ = socket.connection.flush();
        }
    }

    /// `None` if the server cannot even be dialled.
    pub fn tell(
        &mut self,
        (own, dialler, limit): (Peer, &Dialler, Duration),
        to: Peer,
        message: &PeerMessage,
    ) -> Option<()> {
        let known = self.links_to.get(&to.buffer).copied();
        let token = match known.filter(|token| self.all[token].kind == Kind::To(to)) {
            Some(token) => token,
            None => {
                known.into_iter().for_each(|token| drop(self.remove(token)));
                let connection =
                    dialler.dial(to.address?, &Purpose::Link { from: own, to: to.buffer }).ok()?;
                connection.limit_silence(limit);
                let token = self.add(connection, Kind::To(to))?;
                self.links_to.insert(to.buffer, token);
                token
            }
        };
        self.send_on(token, &message.encode());
        Some(())
    }

    /// Returns the connections that have failed, or whose peers have stopped reading.
    pub fn flush(&mut self) -> Vec<Token> {
        let failed = |token: &Token| {
            let Some(Socket { connection, .. }) = self.all.get_mut(token) else { return false };
            connection.flush().and_then(|()| connection.rewatch(&self.registry, *token)).is_err()
                || connection.queued_bytes() > 2 * FRAME_BYTES_MAX
        };
        std::mem::take(&mut self.unflushed).into_iter().filter(failed).collect()
    }

    /// Those that have had `limit` to prove themselves or to bring an errand, or that must make way.
    pub fn overdue(&mut self, limit: Duration) -> Vec<Token> {
        self.unproven.retain(|token, _| {
            matches!(self.all[token].kind, Kind::Stranger | Kind::Bulk)
                || !self.all[token].connection.is_trusted()
        });
        let strangers = self.unproven.keys().filter(|token| self.all[token].kind == Kind::Stranger);
        let late = self.unproven.iter().filter(|(_, since)| since.elapsed() > limit).map(|(token, _)| token);
        let idle =
            self.parked.iter().take_while(|(_, since)| since.elapsed() > limit).map(|(token, _)| token);
        strangers.rev().skip(STRANGERS_MAX).chain(late).chain(idle).copied().collect()
    }
}
