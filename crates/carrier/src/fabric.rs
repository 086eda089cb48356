//! A connection's bytes through a [`Medium`]. Its messages may overtake each other and tell of no death, so each carries
//! its offset, and the TCP connection stays: it shows who the peer is and that it lives, and brings credit back.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{Read, Write},
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use millpond_fabric::{Addressee, Delivery, Messenger, Providers, Slots, has_rdma_device};
use millpond_model::{Error, Result};
use millpond_net::Connection;
use rustix::{io::Errno, net::SendFlags};
use serde::{Deserialize, Serialize};

use crate::{MESSAGE_BYTES_MAX, Medium, Plan};

/// A flow's secret token, and the offset.
const HEADER_BYTES: usize = 16;
const SLOTS: Slots = Slots { count: 64, bytes: MESSAGE_BYTES_MAX };
pub(crate) const PIECE_BYTES_MAX: usize = MESSAGE_BYTES_MAX - HEADER_BYTES;
/// How far a sender may be ahead of what its receiver has read, and the steps in which it hears of that.
const WINDOW_BYTES: u64 = 2 << 20;
const CREDIT_BYTES: u64 = WINDOW_BYTES / 4;
/// So that no one receiver takes all slots.
const FLOW_SLOTS: usize = SLOTS.count / 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FabricUse {
    #[default]
    Never,
    IfRdma,
    /// Through any provider.
    Always,
}

/// Where a receiver takes one flow.
#[derive(Serialize, Deserialize)]
pub struct Invitation {
    endpoint: Vec<u8>,
    token: u64,
}

#[derive(Default)]
struct Arrived {
    /// In order, and not yet read.
    bytes: VecDeque<u8>,
    end: u64,
    early: BTreeMap<u64, Vec<u8>>,
}

impl Arrived {
    /// What comes next goes straight to `out`, as far as that has room.
    fn take(&mut self, offset: u64, bytes: &[u8], out: &mut &mut [u8]) {
        if offset == self.end {
            let direct =
                if self.bytes.is_empty() { out.write(bytes).expect("memory can be written") } else { 0 };
            self.bytes.extend(&bytes[direct..]);
            self.end += bytes.len() as u64;
        } else if (self.end..self.end + WINDOW_BYTES).contains(&offset) {
            self.early.insert(offset, bytes.to_vec());
        }
        while let Some(bytes) = self.early.remove(&self.end) {
            self.end += bytes.len() as u64;
            self.bytes.extend(bytes);
        }
    }
}

struct Endpoint {
    messenger: Box<dyn Medium>,
    /// By token.
    inflows: BTreeMap<u64, Arrived>,
    /// Whether each has failed, by token.
    outflows: BTreeMap<u64, bool>,
    is_broken: bool,
}

static ENDPOINT: OnceLock<Result<Mutex<Endpoint>>> = OnceLock::new();

impl Endpoint {
    fn new(messenger: Box<dyn Medium>) -> Mutex<Self> {
        let (inflows, outflows) = Default::default();
        Mutex::new(Self { messenger, inflows, outflows, is_broken: false })
    }

    fn advance(&mut self) {
        self.advance_for(0, &mut &mut [][..]);
    }

    fn advance_for(&mut self, reader: u64, out: &mut &mut [u8]) {
        let mut take = |delivery: Delivery| match delivery {
            Delivery::Message(message) => {
                let Some((header, bytes)) = message.split_first_chunk::<HEADER_BYTES>() else { return };
                let [token, offset] = [0, 1].map(|at| u64::from_le_bytes(header.as_chunks().0[at]));
                self.inflows.entry(token).and_modify(|arrived| match token == reader {
                    true => arrived.take(offset, bytes, out),
                    false => arrived.take(offset, bytes, &mut &mut [][..]),
                });
            }
            Delivery::Failure(token) => {
                self.outflows.entry(token as u64).and_modify(|failed| *failed = true);
            }
        };
        self.is_broken = self.is_broken || self.messenger.receive(&mut take).is_err();
    }

    /// Slots that dead receivers never gave back do not count.
    fn is_fit(&self) -> bool {
        let lost = self.messenger.under_way(&|token| !self.outflows.contains_key(&(token as u64)));
        !self.is_broken && !self.messenger.is_worn_out() && lost <= SLOTS.count / 2
    }
}

/// A process has one, since an endpoint takes megabytes.
#[derive(Clone, Copy)]
pub struct Fabric(&'static Mutex<Endpoint>);

impl Fabric {
    /// Takes libfabric's place in this process. It must come before any connection.
    pub fn install(medium: Box<dyn Medium>) -> Self {
        let endpoint = ENDPOINT.get_or_init(|| Ok(Endpoint::new(medium)));
        Self(endpoint.as_ref().expect("nothing has opened libfabric"))
    }

    /// The medium is never called again, and its flows' senders dial anew for TCP.
    pub fn retire(self) {
        self.endpoint().is_broken = true;
    }

    pub(crate) fn open(plan: &Plan) -> Result<Option<Self>> {
        if let Some(Ok(endpoint)) = ENDPOINT.get() {
            return Ok(Some(Self(endpoint)));
        }
        let providers = match plan.fabric {
            FabricUse::Always => Providers::Any,
            FabricUse::IfRdma if has_rdma_device() => Providers::Rdma,
            _ => return Ok(None),
        };
        let open = || {
            let messenger = Messenger::open(plan.listen.ips()[0], providers, SLOTS, SLOTS)
                .map_err(|cause| Error::io("cannot send through libfabric", cause))?;
            Ok(Endpoint::new(Box::new(messenger)))
        };
        match ENDPOINT.get_or_init(open) {
            Ok(endpoint) => Ok(Some(Self(endpoint))),
            Err(error) if plan.fabric == FabricUse::Always => Err(error.clone()),
            Err(_) => Ok(None),
        }
    }

    fn endpoint(self) -> MutexGuard<'static, Endpoint> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What a sender offers. `None` leaves the connection to TCP.
    pub(crate) fn provider(self) -> Option<String> {
        Some(self.endpoint()).filter(|it| it.is_fit()).map(|it| it.messenger.provider().into())
    }

    /// Lets the provider work, and returns whether it still has messages to send.
    pub(crate) fn advance(self) -> bool {
        let mut endpoint = self.endpoint();
        endpoint.advance();
        endpoint.messenger.under_way(&|token| endpoint.outflows.contains_key(&(token as u64))) > 0
    }

    pub(crate) fn invite(self, provider: &str) -> Option<(Inflow, Invitation)> {
        let (mut endpoint, token) = (self.endpoint(), millpond_log::random_id());
        if endpoint.is_broken || endpoint.messenger.provider() != provider {
            return None;
        }
        endpoint.inflows.insert(token, Arrived::default());
        let invitation = Invitation { endpoint: endpoint.messenger.name().into(), token };
        Some((Inflow { fabric: self, token, read: 0, credited: 0 }, invitation))
    }

    pub(crate) fn accept(self, Invitation { endpoint: name, token }: Invitation) -> Option<Outflow> {
        let mut endpoint = self.endpoint();
        let met = endpoint.messenger.meet(&name);
        endpoint.is_broken |= met.is_err();
        let to = met.ok()?;
        endpoint.outflows.insert(token, false);
        Some(Outflow { fabric: self, token, to, sent: 0, allowed: WINDOW_BYTES, refused_at: None })
    }
}

/// Its calls answer as those of a socket do.
pub struct Outflow {
    fabric: Fabric,
    token: u64,
    to: Addressee,
    sent: u64,
    allowed: u64,
    /// When the provider first refused its first message, until it takes that.
    refused_at: Option<Instant>,
}

impl Outflow {
    /// A provider that cannot connect may only ever say "try again".
    pub fn has_failed(&self, patience: Duration) -> bool {
        let endpoint = self.fabric.endpoint();
        endpoint.is_broken
            || endpoint.outflows[&self.token]
            || self.refused_at.is_some_and(|at| at.elapsed() > patience)
    }

    /// Each byte that comes back is one credit. False if the connection has ended.
    pub fn take_credit(&mut self, socket: &Connection) -> bool {
        match rustix::io::read(socket, &mut [0; 16]) {
            Ok(credits @ 1..) => self.allowed += credits as u64 * CREDIT_BYTES,
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => return false,
        }
        true
    }

    /// Whether it waits for the provider, and not for the receiver.
    pub fn has_credit(&self) -> bool {
        self.sent < self.allowed
    }

    pub fn write(&mut self, socket: &Connection, bytes: &[u8]) -> Result<usize, Errno> {
        if !self.has_credit() && !self.take_credit(socket) {
            return Err(Errno::PIPE);
        }
        let bytes = &bytes[..bytes.len().min(PIECE_BYTES_MAX).min((self.allowed - self.sent) as usize)];
        let (mut endpoint, label) = (self.fabric.endpoint(), self.token as usize);
        let header = [self.token, self.sent].map(u64::to_le_bytes);
        let is_sent = !bytes.is_empty()
            && !endpoint.is_broken
            && endpoint.messenger.under_way(&|other| other == label) < FLOW_SLOTS
            && endpoint.messenger.send(self.to, label, [header.as_flattened(), bytes]);
        endpoint.advance();
        self.sent += if is_sent { bytes.len() as u64 } else { 0 };
        self.refused_at = (self.sent == 0).then(|| self.refused_at.unwrap_or_else(Instant::now));
        if is_sent { Ok(bytes.len()) } else { Err(Errno::AGAIN) }
    }
}

impl Drop for Outflow {
    fn drop(&mut self) {
        self.fabric.endpoint().outflows.remove(&self.token);
    }
}

pub struct Inflow {
    fabric: Fabric,
    token: u64,
    read: u64,
    credited: u64,
}

impl Inflow {
    pub fn read(&mut self, socket: &Connection, mut out: &mut [u8]) -> Result<usize, Errno> {
        let (mut endpoint, room) = (self.fabric.endpoint(), out.len());
        if endpoint.inflows[&self.token].bytes.is_empty() {
            endpoint.advance_for(self.token, &mut out);
        }
        if endpoint.is_broken {
            return Err(Errno::PIPE);
        }
        let arrived = &mut endpoint.inflows.get_mut(&self.token).expect("it lasts as long as this").bytes;
        let read = room - out.len() + arrived.read(out).expect("memory can be read");
        drop(endpoint);
        self.read += read as u64;
        while self.read - self.credited >= CREDIT_BYTES {
            // At most a window's credits are unread, so the socket has room. A dead sender's successor dials anew.
            let _ = rustix::io::retry_on_intr(|| rustix::net::send(socket, &[0], SendFlags::NOSIGNAL));
            self.credited += CREDIT_BYTES;
        }
        if read == 0 { Err(Errno::AGAIN) } else { Ok(read) }
    }
}

impl Drop for Inflow {
    fn drop(&mut self) {
        self.fabric.endpoint().inflows.remove(&self.token);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_put_in_order() {
        let (mut arrived, mut first) = (Arrived::default(), [0]);
        let out = &mut &mut first[..];
        for (offset, bytes) in
            [(4, "ef"), (2, "cd"), (WINDOW_BYTES, "far"), (0, "ab"), (2, "again"), (7, "h")]
        {
            arrived.take(offset, bytes.as_bytes(), out);
        }
        assert_eq!(&first, b"a");
        assert_eq!(arrived.bytes, b"bcdef");
        assert_eq!(Vec::from_iter(arrived.early.into_keys()), [7]);
    }
}
