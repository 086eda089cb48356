//! Takes connections from sites that dial, and gathers them into links.

use std::{
    collections::{BTreeMap, VecDeque},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    time::{Duration, Instant},
};

use millpond_model::{Error, Result, bail};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{
    PublicKey,
    link::{CONNECTIONS_MAX, CONTROL_CONNECTIONS, LOOK_PERIOD, Link},
    message::{Greeting, Role},
    tls::Tls,
    wire::Wire,
};

/// So many connections may be unproven at once. The oldest makes way, so that idle ones lock nobody out.
const STRANGERS_MAX: usize = 128;

pub(crate) struct Gate {
    listener: TcpListener,
    pub address: SocketAddr,
    tls: Tls,
    role: Role,
    patience: Duration,
    strangers: Mutex<VecDeque<(SocketAddr, TcpStream)>>,
    /// By key and link.
    gathering: Mutex<BTreeMap<(PublicKey, u64), Gathering>>,
}

struct Gathering {
    since: Instant,
    wires: BTreeMap<usize, Wire>,
}

impl Gate {
    pub fn open(address: &str, tls: Tls, role: Role, patience: Duration) -> Result<Self> {
        let failed = |cause| Error::io(format_args!("cannot accept connections on {address}"), cause);
        let listener = TcpListener::bind(address).map_err(failed)?;
        let address = listener.set_nonblocking(true).and(listener.local_addr()).map_err(failed)?;
        let (strangers, gathering) = Default::default();
        Ok(Self { listener, address, tls, role, patience, strangers, gathering })
    }

    /// Waits a moment for a connection.
    pub fn accept(&self) -> Option<(TcpStream, SocketAddr)> {
        self.gathering.lock().retain(|_, link| link.since.elapsed() < self.patience);
        let period = Timespec::try_from(LOOK_PERIOD).expect("it is short");
        poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], Some(&period))
            .ok()
            .filter(|&ready| ready > 0)?;
        // With no descriptor free, the listener stays ready.
        let (socket, from) = self.listener.accept().inspect_err(|_| std::thread::sleep(LOOK_PERIOD)).ok()?;
        self.strangers.lock().push_back((from, socket.try_clone().ok()?));
        self.dismiss_strangers(STRANGERS_MAX);
        Some((socket, from))
    }

    pub fn dismiss_strangers(&self, staying: usize) {
        let mut strangers = self.strangers.lock();
        let surplus = strangers.len().saturating_sub(staying);
        strangers.drain(..surplus).for_each(|(_, socket)| drop(socket.shutdown(Shutdown::Both)));
    }

    /// Returns the link, if this was the last of its connections.
    pub fn admit(&self, socket: TcpStream, from: SocketAddr) -> Result<Option<(PublicKey, Link)>> {
        let greeted = Wire::secure(socket, &self.tls, false, self.patience)
            .and_then(|(mut wire, key)| Ok((self.greet(&mut wire)?, wire, key)));
        self.strangers.lock().retain(|stranger| stranger.0 != from);
        let (Greeting { link, position, connections, patience, .. }, wire, key) = greeted?;
        let mut gathering = self.gathering.lock();
        let mut own = gathering
            .remove(&(key, link))
            .unwrap_or(Gathering { since: Instant::now(), wires: BTreeMap::new() });
        own.wires.insert(position, wire);
        if own.wires.len() < connections {
            gathering.insert((key, link), own);
            return Ok(None);
        }
        Ok(Some((key, Link::new(own.wires.into_values().collect(), patience.min(self.patience))?)))
    }

    fn greet(&self, wire: &mut Wire) -> Result<Greeting> {
        let greeting = wire.receive().and_then(|greeting: Greeting| {
            let parts = greeting.connections.saturating_sub(CONTROL_CONNECTIONS);
            if greeting.role == self.role {
                bail!(
                    Invalid,
                    "one of the two sites must run `millpond forward`, and the other `millpond receive`"
                );
            } else if !(1..=CONNECTIONS_MAX).contains(&parts) || greeting.position >= greeting.connections {
                bail!(Invalid, "a link has from 1 to {CONNECTIONS_MAX} connections");
            }
            Ok(greeting)
        });
        let answered = wire.send(&greeting.as_ref().map(|_| self.patience));
        greeting.and_then(|greeting| answered.map(|()| greeting))
    }
}
