//! Connections for bulk, kept for the next transfer.

use std::{
    io,
    sync::{Arc, Mutex, PoisonError, atomic::AtomicBool},
    time::Duration,
};

use millpond_model::{Address, Transport};
use millpond_net::{Blocking, Connection, Key};
use millpond_protocol::{
    bulk::{Errand, Purpose},
    codec,
    peer::Peer,
};

use crate::{Ports, routes::Routes};

const IDLE_MAX: usize = 16;

pub struct Dialler {
    pub ports: Ports,
    key: Key,
    routes: Routes,
    patience: Duration,
    /// The last used come last.
    idle: Mutex<Vec<Wire>>,
}

/// One connection. Give it back with [`Dialler::keep`] if its errand went well.
pub struct Wire {
    address: Address,
    pub stream: Blocking,
}

impl Dialler {
    /// A transfer fails after half of `failure_timeout` without a byte.
    pub fn new(key: Key, failure_timeout: Duration, transport: Option<Transport>) -> Self {
        let (routes, idle) = Default::default();
        Self { ports: Ports::new(transport), key, routes, patience: failure_timeout / 2, idle }
    }

    /// Begins to connect. A refusal may show only later, as the end of the stream.
    pub fn dial(&self, address: Address, purpose: &Purpose) -> io::Result<Connection> {
        let mut connection = Connection::dial(self.routes.choose(address, &self.key), &self.key)?;
        connection.send(&codec::encode(purpose));
        Ok(connection)
    }

    /// Sends the errand, and returns the first frame of the answer.
    pub fn ask(
        &self,
        peer: Peer,
        errand: &Errand,
        cancelled: &Arc<AtomicBool>,
    ) -> io::Result<(Wire, Vec<u8>)> {
        let address = peer.address.ok_or_else(|| io::Error::other("it has no network address"))?;
        let ask = |mut wire: Wire| {
            (wire.stream.cancelled, wire.stream.patience) = (cancelled.clone(), self.patience);
            wire.stream.send(&codec::encode(errand))?;
            wire.stream.receive().map(|frame| (wire, frame))
        };
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let kept =
            idle.iter().rposition(|wire| wire.address == address).map(|position| idle.remove(position));
        drop(idle);
        match kept.map(ask) {
            // The server closes a connection that has long been idle.
            Some(Err(cause)) if cause.kind() != io::ErrorKind::TimedOut => {}
            Some(asked) => return asked,
            None => {}
        }
        let connection = self.dial(address, &Purpose::Bulk)?;
        ask(Wire { address, stream: Blocking::new(connection, self.patience, cancelled.clone()) })
    }

    pub fn keep(&self, wire: Wire) {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        idle.push(wire);
        if idle.len() > IDLE_MAX {
            idle.remove(0);
        }
    }
}
