//! Small messages of a [`Post`] as libfabric messages, in a *lane* beside its connection.
//!
//! Both ends send a [`Card`] down the connection, the client first. A libfabric message begins with the lane's *pass*, a
//! random number that only the cards have carried, and any other is dropped unread. Then come whole messages of the
//! post, each after its length. Whatever the fabric does not take at once goes down the connection, whose end is also
//! the lane's.

use std::{
    collections::{BTreeMap, HashMap, btree_map::Entry},
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use millpond_fabric::{Addressee, Delivery, Messenger, Slots};
use mio::{Registry, Token};
use rustix::event::epoll;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Ports, Post, seal, unseal};

const CALL_BYTES: usize = 16 << 10;
const REPLY_BYTES: usize = 128 << 10;
/// Some providers set up connections only when they are polled. So it polls this often, for so long after any traffic.
const POLL_PERIOD: Duration = Duration::from_millis(1);
const POLLING_TIME: Duration = Duration::from_secs(1);
/// A peer that is stopped can hold no more of the outgoing slots.
const SLOTS_OF_LANE_MAX: usize = 8;
const OUTGOING_SLOTS: usize = 32;
/// A messenger that is worn out is replaced once so few of its peers are left. Until then newcomers get no lane.
const DISPLACED_MAX: usize = 128;

type Pass = [u8; 16];
type Length = [u8; 4];

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Client,
    Server,
}

#[derive(Serialize, Deserialize)]
struct Card {
    provider: String,
    name: Vec<u8>,
    pass: Pass,
}

struct Lane {
    ip: IpAddr,
    pass: Pass,
    /// A client has it once the server's card has come.
    peer: Option<Addressee>,
    /// Whether anything has arrived by it. A server answers by it only then.
    is_proven: bool,
    queued: Vec<Vec<u8>>,
}

/// All lanes of one side, by the tokens of their connections.
pub struct Express {
    side: Side,
    /// What a poll reports when [`Self::receive`] has work.
    bell: Token,
    messengers: BTreeMap<IpAddr, Messenger>,
    lanes: BTreeMap<Token, Lane>,
    passes: HashMap<Pass, Token>,
    /// Messages of the fabric, without their passes. There are no more than one look at each messenger gives.
    arrived: Vec<(Token, Vec<u8>)>,
    broken: Vec<Token>,
    used_at: Instant,
}

impl Express {
    /// The longest encoded call that fits.
    pub const CALL_BYTES_MAX: usize = CALL_BYTES - size_of::<Pass>() - size_of::<Length>();

    pub fn new(side: Side, bell: Token) -> Self {
        let (messengers, lanes, passes, arrived, broken) = Default::default();
        Self { side, bell, messengers, lanes, passes, arrived, broken, used_at: Instant::now() }
    }

    /// A client asks for a lane, if it has a fabric.
    pub fn offer(&mut self, ports: &Ports, registry: &Registry, token: Token, post: &mut Post) {
        if let Some(random) = ports.is_wanted().then(millpond_net::random_bytes).and_then(Result::ok) {
            self.begin_lane(ports, registry, token, post, *random.first_chunk().expect("it is longer"));
        }
    }

    /// Takes the other end's card, if that has come down the connection.
    pub fn hear(&mut self, ports: &Ports, registry: &Registry, token: Token, post: &mut Post) {
        let Some(card) = post.take_aside::<Card>() else { return };
        if self.side == Side::Server
            && !self.lanes.contains_key(&token)
            && !self.passes.contains_key(&card.pass)
        {
            self.begin_lane(ports, registry, token, post, card.pass);
        }
        let Some(lane) = self.lanes.get_mut(&token) else { return };
        let messenger = self.messengers.get_mut(&lane.ip).expect("its lanes end with it");
        if messenger.provider() == card.provider {
            (lane.peer, self.used_at) = (messenger.meet(&card.name).ok(), Instant::now());
        }
    }

    fn begin_lane(&mut self, ports: &Ports, registry: &Registry, token: Token, post: &mut Post, pass: Pass) {
        let Ok(ip) = post.connection.local_ip() else { return };
        if let Some(messenger) = self.messengers.get(&ip) {
            let stuck = messenger.labels().filter(|&label| !self.lanes.contains_key(&Token(label))).count();
            if messenger.is_worn_out() && self.lanes.len() > DISPLACED_MAX {
                return;
            } else if messenger.is_worn_out() || stuck > OUTGOING_SLOTS / 2 {
                self.give_up(ip, registry);
            }
        }
        let messenger = match self.messengers.entry(ip) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => match open(self.side, ip, ports, registry, self.bell) {
                Some(messenger) => place.insert(messenger),
                None => return,
            },
        };
        post.send_aside(&Card { provider: messenger.provider().into(), name: messenger.name().into(), pass });
        self.lanes.insert(token, Lane { ip, pass, peer: None, is_proven: false, queued: Vec::new() });
        self.passes.insert(pass, token);
    }

    fn give_up(&mut self, ip: IpAddr, registry: &Registry) {
        if let Some(messenger) = self.messengers.remove(&ip) {
            // A forked child of this process would keep it registered.
            let _ = epoll::delete(registry, messenger.bell());
        }
        for (token, lane) in self.lanes.extract_if(.., |_, lane| lane.ip == ip) {
            self.passes.remove(&lane.pass);
            self.broken.push(token);
        }
    }

    /// With its connection.
    pub fn close(&mut self, token: Token) {
        self.lanes.remove(&token).and_then(|lane| self.passes.remove(&lane.pass));
    }

    /// Whether the connection's messages try the fabric.
    pub fn carries(&self, token: Token) -> bool {
        let is_open = |lane: &Lane| lane.peer.is_some() && (self.side == Side::Client || lane.is_proven);
        self.lanes.get(&token).is_some_and(is_open)
    }

    /// Queues it, for [`Self::flush`] and then the connection's flush.
    pub fn send(&mut self, token: Token, post: &mut Post, message: &impl Serialize) {
        match self.carries(token).then(|| self.lanes.get_mut(&token)).flatten() {
            Some(lane) => lane.queued.push(seal(message)),
            None => post.send(message),
        }
    }

    pub fn flush(&mut self, token: Token, post: &mut Post) {
        let Some(lane) = self.lanes.get_mut(&token).filter(|lane| !lane.queued.is_empty()) else { return };
        let messenger = self.messengers.get_mut(&lane.ip).expect("its lanes end with it");
        let room = if self.side == Side::Client { CALL_BYTES } else { REPLY_BYTES } - size_of::<Pass>();
        self.used_at = Instant::now();
        while !lane.queued.is_empty() {
            let mut bytes = 0;
            let fitting = lane.queued.iter().take_while(|sealed| {
                bytes += size_of::<Length>() + sealed.len();
                bytes <= room
            });
            let lengths: Vec<Length> = fitting.map(|sealed| (sealed.len() as u32).to_le_bytes()).collect();
            let parts = || lengths.iter().zip(&lane.queued).flat_map(|(len, sealed)| [&len[..], sealed]);
            let is_sent = !lengths.is_empty()
                && messenger.labels().filter(|&label| label == token.0).count() < SLOTS_OF_LANE_MAX
                && lane.peer.is_some_and(|to| {
                    messenger.send(to, token.0, [&lane.pass[..]].into_iter().chain(parts()))
                });
            let done = lane.queued.drain(..lengths.len().max(1));
            done.filter(|_| !is_sent).for_each(|sealed| post.send_sealed(sealed));
        }
    }

    /// Lets the provider work, unless [`Self::receive`] has something already. True if it then has.
    pub fn has_news(&mut self, registry: &Registry) -> bool {
        if self.arrived.is_empty() {
            self.look(registry);
        }
        !self.arrived.is_empty() || !self.broken.is_empty()
    }

    fn look(&mut self, registry: &Registry) {
        let Self { messengers, lanes, passes, arrived, broken, used_at, .. } = self;
        let mut deliver = |delivery: Delivery| match delivery {
            Delivery::Failure(label) => broken.push(Token(label)),
            Delivery::Message(bytes) => {
                let Some((token, messages)) = admit(passes, bytes) else { return };
                lanes.entry(token).and_modify(|lane| lane.is_proven = true);
                *used_at = Instant::now();
                arrived.push((token, messages.to_vec()));
            }
        };
        let failed =
            messengers.iter_mut().filter_map(|(&ip, own)| own.receive(&mut deliver).err().map(|_| ip));
        failed.collect::<Vec<_>>().into_iter().for_each(|ip| self.give_up(ip, registry));
    }

    /// Hands over what has arrived. With `None` a message may have been lost, and the connection must be closed.
    pub fn receive<T: DeserializeOwned>(
        &mut self,
        registry: &Registry,
        mut take: impl FnMut(Token, Option<T>),
    ) {
        self.has_news(registry);
        for (token, messages) in self.arrived.drain(..) {
            if unpack(&messages, |message| take(token, Some(message))).is_none() {
                self.broken.push(token);
            }
        }
        self.broken.drain(..).for_each(|token| take(token, None));
    }

    /// Whether [`Self::receive`] can ever have anything.
    fn is_in_use(&self) -> bool {
        !self.messengers.is_empty() || !self.broken.is_empty()
    }

    /// Just before a poll: how long that may sleep.
    pub fn patience(&mut self) -> Option<Duration> {
        if !self.is_in_use() {
            None
        } else if self.arrived.is_empty()
            && self.broken.is_empty()
            && self.messengers.values_mut().all(Messenger::may_sleep)
        {
            (self.used_at.elapsed() < POLLING_TIME).then_some(POLL_PERIOD)
        } else {
            Some(Duration::ZERO)
        }
    }
}

fn open(side: Side, ip: IpAddr, ports: &Ports, registry: &Registry, bell: Token) -> Option<Messenger> {
    let (incoming, outgoing_bytes) = match side {
        Side::Client => (Slots { count: 16, bytes: REPLY_BYTES }, CALL_BYTES),
        Side::Server => (Slots { count: 128, bytes: CALL_BYTES }, REPLY_BYTES),
    };
    let outgoing = Slots { count: OUTGOING_SLOTS, bytes: outgoing_bytes };
    ports.open_for_messages(|providers| {
        let messenger = Messenger::open(ip, providers, incoming, outgoing)?;
        // Not by edges, as mio would have it: a provider may leave work for its next turn.
        epoll::add(
            registry,
            messenger.bell(),
            epoll::EventData::new_u64(bell.0 as u64),
            epoll::EventFlags::IN,
        )?;
        io::Result::Ok(messenger)
    })
}

/// The connection that a libfabric message belongs to, and the rest of that message.
fn admit<'a>(passes: &HashMap<Pass, Token>, bytes: &'a [u8]) -> Option<(Token, &'a [u8])> {
    let (pass, rest) = bytes.split_first_chunk()?;
    Some((*passes.get(pass)?, rest))
}

/// `None` if one is damaged.
fn unpack<T: DeserializeOwned>(mut bytes: &[u8], mut take: impl FnMut(T)) -> Option<()> {
    while !bytes.is_empty() {
        let (len, rest) = bytes.split_first_chunk()?;
        let (sealed, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        take(unseal(sealed).ok()?);
        bytes = rest;
    }
    Some(())
}

#[cfg(test)]
mod tests;
