//! What servers say to each other. Any message may be lost, delayed or overtaken.
//!
//! Every server is a *keeper* of records, and one, the catalog's leader, is also the *root*. Each keeper has a
//! *line* to the root, whose messages are numbered. A gap ends the line, and a new one begins with all that
//! the keeper holds. So the root logs nothing about where records are, and a new root is nothing special.

use std::sync::Arc;

use millpond_model::{Address, BufferId, ClientId, ClusterId, Error, Placement, RecordId, Result};
use serde::{Deserialize, Serialize};

use crate::{
    catalog::{Seats, TxKey, wire::RaftMessage},
    codec,
    journal::Card,
    line::Packet,
    manifest::Manifest,
    message::{Answer, Hello, Request, ToClient, Visit},
    node::Ending,
    table::orders::{Orders, Stock},
    vote::Vote,
};

/// A server to move bytes to or from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Peer {
    pub buffer: BufferId,
    pub address: Option<Address>,
}

/// Drivers carry it without looking inside.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerMessage(pub(crate) Message);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    Raft {
        cluster: ClusterId,
        generation: u64,
        message: Box<RaftMessage>,
    },
    /// A keeper without a root asks the server that the directory names.
    Seek,
    /// The root asks for a line, in place of `broken` if the keeper still believes in that.
    Call {
        cluster: ClusterId,
        epoch: u64,
        broken: Option<u64>,
    },
    /// The sender is not the root of this epoch, or no longer.
    Abdicated {
        epoch: u64,
    },
    Up(Packet<ToRoot>),
    Down(Packet<ToKeeper>),
    /// Packets of many lines. With `paced`, the sender holds its next back until it hears `Taken`.
    Bundle {
        packets: Vec<Message>,
        paced: bool,
    },
    Taken,
    Ping,
    Pong,
    /// Asks how new the catalog is there. With `urge`, the newest should recover.
    Poll {
        urge: bool,
    },
    Polled(Option<(ClusterId, Standing)>),
}

/// How new a copy of the catalog is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub generation: u64,
    pub term: u64,
    pub index: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToRoot {
    /// A line's first message. What the keeper holds follows, up to `Synced`.
    Enter(Box<Entrant>),
    Synced,
    /// Also the heartbeat.
    Load(Load),
    Leaving(bool),

    /// Replaces all that the root knew of the client's connection. With `greeting` it waits for `Admitted`.
    Attach {
        hello: Box<Hello>,
        local: bool,
        greeting: bool,
    },
    /// A local client's lock is free, or a remote one's connection has closed.
    Detach(ClientId),
    Silent {
        client: ClientId,
        silent: bool,
    },
    Request {
        client: ClientId,
        id: u64,
        request: Arc<Request>,
    },
    Vote {
        tx: TxKey,
        rank: u32,
        client: ClientId,
        vote: Arc<Vote>,
        /// The client has sent it on its present connection, and so has announced all that it retains.
        spoken: bool,
    },

    /// A record is on its way in. With `pull`, its client is to send it.
    Expecting {
        item: Item,
        pull: bool,
    },
    /// Sent once for each copy on each line, so that none crosses the `Drop` of that copy.
    Have(Item),
    /// A `Copy` has failed, or a copy that was here has.
    Lack {
        tx: TxKey,
        record: RecordId,
        why: Lack,
    },
    HaveManifest(TxKey, Arc<Manifest>),
    /// The answer to `Store`, with the manifest's edition.
    Stored(TxKey, u64),
    Checked(TxKey),
    Probed {
        member: BufferId,
        alive: bool,
    },
    /// Every client whose lock was free at the roll call has been reported.
    Rolled(u64),
    Stock(Box<Stock>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entrant {
    pub card: Card,
    pub copies: Option<u32>,
    pub placement: Option<Placement>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToKeeper {
    /// Also the answer to a heartbeat.
    View(View),
    Admitted {
        client: ClientId,
        visit: Visit,
        result: Result<Admission>,
    },
    /// This visit of the client is not its last, or it was taken for dead.
    Disown {
        client: ClientId,
        visit: Visit,
    },
    Client(ClientId, ToClient),
    /// The client's vote need no longer be kept.
    Decided {
        tx: TxKey,
        client: ClientId,
        result: Result<Answer>,
    },

    /// Keep a copy of a dead client's vote, and report it.
    Witness {
        tx: TxKey,
        rank: u32,
        client: ClientId,
        vote: Arc<Vote>,
    },

    Copy(Order),
    Store {
        tx: TxKey,
        manifest: Arc<Manifest>,
    },
    Drop {
        records: Vec<RecordId>,
        manifest: Option<TxKey>,
    },
    /// Read these records through, and report those that are damaged.
    Check {
        tx: TxKey,
        records: Vec<RecordId>,
    },
    /// The answer to pressure, once what is drained has been dropped.
    Relief(Relief),

    Probe(BufferId),
    Roll(u64),
    /// `millpond down` was called.
    Leave,
    /// It is about to be dismissed, since the directory or other servers have all that it holds.
    Evacuated,
    End(Ending),
    /// With `None` it asks for a stock.
    Orders(Option<Box<Orders>>),
}

/// A record, with what any root needs to know to place it or let it go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Item {
    pub tx: TxKey,
    pub id: RecordId,
    pub len: u64,
    /// Where its chain of copies begins on the ring.
    pub anchor: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Lack {
    /// The keeper's own copy failed its checksum, and is gone.
    Rotten(Error),
    /// What arrived failed its checksum.
    BadSource,
    Unreachable,
    NoRoom(Error),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Load {
    /// Of the pool.
    pub capacity: u64,
    /// In neither a record nor a lease.
    pub memory_room: u64,
    pub spill_room: u64,
    pub pressure: Pressure,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Pressure {
    #[default]
    None,
    /// Somebody waits for memory, and the pool cannot grow.
    Short,
    /// And the spill tier cannot help.
    Full,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Relief {
    /// The drain works, and will free records of this keeper.
    pub draining: bool,
    /// Another server has memory to spare.
    pub elsewhere: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct View {
    /// The catalog has the keeper as a member.
    pub listed: bool,
    pub company: bool,
    /// The keeper's id in Raft, if it is a voter.
    pub seat: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Admission {
    pub seats: Seats,
    pub placement: Placement,
    pub losses: bool,
}

/// What a message takes that has no part of unbounded size.
const SMALL_BYTES: u64 = 128;

impl ToRoot {
    /// About what it takes on the wire.
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Vote { .. } | Self::HaveManifest(..) | Self::Request { .. } | Self::Stock(_) => {
                codec::len(self)
            }
            _ => SMALL_BYTES,
        }
    }
}

impl ToKeeper {
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Store { .. }
            | Self::Witness { .. }
            | Self::Client(..)
            | Self::Drop { .. }
            | Self::Check { .. }
            | Self::Orders(_) => codec::len(self),
            _ => SMALL_BYTES,
        }
    }
}

/// A copy that a keeper is to make.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Order {
    pub item: Item,
    /// It is fetched from the first of these that has it or, without any, from its client.
    pub from: Vec<Peer>,
    /// It lacks copies, so it may displace other records.
    pub urgent: bool,
    /// Its stream's.
    pub priority: i64,
}
