//! What clients and servers say to each other.
//!
//! A client is connected to one server, its *home*, which passes on to the root what it cannot answer itself.
//! The client keeps each request until it is answered, and sends it again to a successor or to a new home.
//! So every request either may be repeated, or is guarded by its id.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use millpond_model::{
    BufferId, ClientId, Error, Extent, GroupId, Placement, RecordId, Result, Serial, StepKey, StoreId,
    StoredRecord, StreamChange, StreamOptions, names, table::SchemaChange,
};
use serde::{Deserialize, Serialize};

pub use crate::status::ServerStatus;
use crate::{
    deal::Endpoint,
    file::{FileAnswer, FileRequest, PATCHES},
    journal::{Card, Cursor, Flow, StepEntry, StreamState},
    life::{Life, SNAPSHOTS, Saved},
    manifest::{Manifest, Outline, Wanted},
    node::Located,
    peer::Peer,
    ruling::{Question, Ruling},
    table::chart::Chart,
    vote::{Failure, Seq, SubVote, Vote},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToServer {
    Hello(Hello),
    /// Ids rise.
    Request {
        id: u64,
        request: Arc<Request>,
    },
    Ping,
    /// It needs no `Hello`, and no root.
    Status,
    /// A first message, after which the connection carries calls on tables and nothing else.
    Tables,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToClient {
    Welcome(Welcome),
    /// The answer to a `Hello` that cannot be accepted.
    Refused(Error),
    Reply {
        id: u64,
        result: Result<Answer>,
    },
    Pong,
    Status(Box<ServerStatus>),
    /// A server has room for an announced record: send it there. It may come again, naming any server.
    Pull {
        record: u64,
        to: Peer,
    },
    /// The home has long had no root, or has one again. Open requests stand.
    Adrift(Option<Error>),
    /// That server has less to do than the home.
    Move(Box<Card>),
    /// The store has more servers than one, or no longer has.
    Company(bool),
    /// Room is short: hand over what is written, and give back what is not.
    Recall,
    /// Why the client's lease has to wait.
    Stalled(Error),
    /// The drain has begun to fail, or works again.
    DrainTrouble(Option<Error>),
    /// How the sub-transaction of this `Pledge` stands, ahead of its transaction's outcome.
    Judged {
        id: u64,
        result: Result<(), String>,
    },
    /// A committed step was lost.
    Loss(Error),
}

/// Orders a client's connections. The last names its home.
///
/// It counts the client's welcomes in its upper half, and its connections since in the lower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Visit(u64);

impl Visit {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// The next has one welcome more.
    pub(crate) fn welcomed(self) -> Self {
        Self(self.0 | u64::from(u32::MAX))
    }

    pub(crate) fn welcomes(self) -> u64 {
        self.0 >> u32::BITS
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub client: ClientId,
    pub pid: u32,
    pub role: Role,
    /// Left out once the client has begun anything, so that one taken for dead joins no later group.
    pub join: Option<Join>,
    /// For a rank that is started again when it dies.
    pub life: Option<Life>,
    pub visit: Visit,
    /// The steps that are held for it, by request id.
    pub holds: Vec<(u64, StepKey)>,
    /// The pins that it still needs. An earlier home may have missed the release of others.
    pub pins: Vec<u64>,
    /// `None` for the servers' setting.
    pub placement: Option<Placement>,
    /// If the servers have no majority, those that are left should go on without the others.
    pub recover: bool,
    /// Its home is on another node, so any other would do as well.
    pub roaming: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Role {
    /// Never starts a server.
    Reader,
    /// Takes over the log when a server on its node ends, so an embedded one stays for it.
    Keeper,
    /// A keeper for whose close the last drain waits.
    Writer,
}

/// A claim to one rank of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    pub name: String,
    pub run: Option<String>,
    pub rank: u32,
    pub size: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    pub buffer: BufferId,
    /// While it stays the same, so do the client's place in its group, its votes and its followers.
    pub tenure: GroupId,
    /// The group that it has joined.
    pub group: Option<GroupId>,
    /// The group of one in which all lives of its lineage write alone. `None` if it has none, or that is over.
    pub lasting: Option<GroupId>,
    /// The client came over the node's own socket, and may lease and read the pool.
    pub local: bool,
    /// The store has more servers than one.
    pub company: bool,
    pub capacity: u64,
    pub spill_bytes: u64,
    /// The pool has pages up to here.
    pub grown_bytes: u64,
    /// An earlier buffer, or part of this one, was lost with committed steps in it.
    pub losses: bool,
    pub failure_timeout: Duration,
}

/// A stream or a label as one client uses it: with its group, or alone. Its transactions are decided in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane {
    /// A label's begins with `/`, as no stream's name does.
    pub stream: String,
    pub alone: bool,
}

/// How the names of the lanes begin that may have gaps.
pub(crate) const JOINED: &str = "/@";
/// And those of the transactions that the library makes for itself.
const INNER: &str = "/~";

impl Lane {
    pub fn labelled(label: &str, alone: bool) -> Result<Self> {
        names::check_label("transaction", label)?;
        Ok(Self { stream: format!("/={label}"), alone })
    }

    /// One of those for transactions without a label.
    pub(crate) fn unlabelled(position: usize, alone: bool) -> Self {
        Self { stream: format!("/{position}"), alone }
    }

    pub(crate) fn inner(position: usize) -> Self {
        Self { stream: format!("{INNER}{position}"), alone: true }
    }

    /// Whether its transactions belong to one process, since a later life would not count them alike.
    pub(crate) fn is_passing(&self) -> bool {
        self.stream == PATCHES || self.stream == SNAPSHOTS || self.stream.starts_with(INNER)
    }

    /// For a group's transactions that began in this lane of another store.
    pub(crate) fn joined(store: StoreId, lane: &str) -> Self {
        Self { stream: format!("{JOINED}{store}{lane}"), alone: false }
    }

    pub(crate) fn of_patches() -> Self {
        Self { stream: PATCHES.to_owned(), alone: true }
    }

    pub fn is_labelled(&self) -> bool {
        self.stream.starts_with('/')
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Become(Role),
    /// → `Leased` or `Elsewhere`. A local client has one open at a time.
    Lease(Need),
    /// Turns written parts of the client's lease into records, which it never writes again.
    ///
    /// If they are `retained`, the client can still announce them elsewhere: the answer comes once they have
    /// all their copies, and their pages stay as they are until `Unview`.
    Hand {
        batch: Batch,
        retained: bool,
    },
    /// Offers records that only the client can read: they are in its own pool, or in a former home's.
    /// It is answered once they have all their copies, or are not wanted.
    Announce(Batch),
    GiveBack(Vec<Extent>),
    /// The client has done with the pages of these records: it retains them no longer, and the program has no
    /// array from `reserve` on them.
    Unview(Vec<u64>),

    Configure {
        stream: String,
        change: StreamChange,
    },
    /// → `Begun`. Sent for a round's first step, and for any step that may exist.
    Begin {
        lane: Lane,
        round: u64,
        step: u64,
    },
    /// → `Committed` or `Aborted`.
    Vote {
        lane: Lane,
        seq: Seq,
        vote: Arc<Vote>,
    },
    /// A member's part of a sub-transaction, which its vote will repeat. → `Committed` or `Aborted`, once the
    /// whole is decided.
    Pledge {
        lane: Lane,
        seq: Seq,
        part: u64,
        sub: Arc<SubVote>,
    },
    /// → `Step`, held under this request's id.
    Claim(Claiming),
    /// → `Service`. Any call makes the client that endpoint's provider.
    Provide {
        endpoint: Endpoint,
        ready: bool,
        call: ServiceCall,
    },
    /// → `Addresses`.
    Lookup(String),
    /// → `Text`: what an undecided transaction waits for, or the sub-transaction of this part, name and attempt.
    Explain {
        lane: Lane,
        seq: Seq,
        sub: Option<(u64, String, u32)>,
    },
    /// → `Turned`, whose step is held under this request's id.
    Turn {
        lane: Lane,
        round: u64,
        turn: Turn,
    },
    Finish {
        stream: String,
    },
    /// → `Ruled`: the `offer`, unless another member's for this call came first.
    Rule {
        question: Question,
        call: u64,
        offer: Ruling,
    },

    /// → `Standing`.
    Standing,
    /// → `Committed` or `Aborted`, for a transaction that an earlier life has voted on.
    Outcome {
        lane: Lane,
        seq: Seq,
        step: Option<u64>,
    },
    /// → `Checkpoint`: the rank's newest or, once it is decided, `exactly` this one. A whole step is held under this
    /// request's id.
    Checkpoint {
        lane: Lane,
        exactly: Option<Seq>,
    },
    /// → `Step`, held under this request's id, whether or not it is still listed.
    Reopen(StepKey),
    /// → `Step`, with that much of the manifest of a step that was opened in outline.
    Excerpt {
        step: StepKey,
        wanted: Wanted,
    },

    /// → `Listing`.
    List {
        stream: Option<String>,
        steps: bool,
    },
    /// → `Step`, held under this request's id. No number means the highest.
    Open {
        stream: String,
        number: Option<u64>,
    },
    /// → `Pinned`. Those that a local client's home has stay where they are until this request's id is released.
    Pin(Vec<RecordId>),
    /// → `Located`. The step is held under this request's id.
    Locate {
        step: StepKey,
        records: Vec<RecordId>,
    },
    /// Ends what request `id` holds, or its wait.
    Release {
        id: u64,
    },
    /// A reader found a copy damaged. All the step's copies are checked, and bad ones replaced.
    Doubt {
        step: StepKey,
    },

    /// → `Cursor`. Registers a follower, or records that it has moved on.
    Follow(Following),
    /// → `Step`, held under this request's id, or `Missed`.
    Next {
        following: Following,
        until_finish: bool,
    },
    Unfollow(Following),
    ForgetFollower {
        stream: String,
        name: String,
    },

    /// → `Table`, once it serves. It is created, or loaded from the directory, if need be.
    Table {
        name: String,
        change: Box<SchemaChange>,
    },
    /// → `Names`.
    ListTables,
    RemoveTable(String),
    /// → `File`.
    File(Box<FileRequest>),
    /// As `Doubt`, for the file of this handle.
    DoubtFile(u64),

    /// Everything, or one step.
    Drain {
        step: Option<(String, u64)>,
    },
    Remove {
        stream: String,
        number: Option<u64>,
    },
    /// `clean` is false for a program that gives up.
    Close {
        clean: bool,
    },
    /// With the [`Life::job`] of its ranks, if they have one.
    Attempt(Attempt, Option<u64>),
    /// Drains and stops every server that is not embedded. It is answered when the home has stopped.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Need {
    pub bytes_min: u64,
    pub bytes_wanted: u64,
    pub contiguous: bool,
    /// Nobody waits for it, so it takes only room that is to spare.
    pub ahead: bool,
    /// What this client's part of the step will at least come to.
    pub step_bytes: u64,
}

/// Records of one step of one transaction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    pub lane: Lane,
    pub seq: Seq,
    pub part: u64,
    pub records: Vec<Handed>,
}

/// A transaction's call for a step of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claiming {
    pub lane: Lane,
    pub seq: Seq,
    /// How many claims the transaction has made. The first member's call fixes the answer for all.
    pub count: u32,
    pub stream: String,
    pub name: String,
    pub until_finish: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ServiceCall {
    Look,
    Emptied,
    /// Answered once it is retired. If it has `emptied` its queue, also once that is called off.
    AwaitStop {
        emptied: bool,
    },
    Withdraw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ServiceState {
    Serving,
    /// A transaction waits for it to empty its queue.
    Retiring,
    Retired,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handed {
    pub number: u64,
    pub extent: Extent,
    /// The program still has an array on these pages.
    pub viewed: bool,
}

/// A collective call that begins a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Turn {
    Resume,
    /// Keeps the steps up to this one.
    Rewind(Option<u64>),
}

impl fmt::Display for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resume => f.write_str("resume()"),
            Self::Rewind(kept) => write!(f, "rewind({})", kept.map_or(-1, i128::from)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Following {
    /// Random.
    pub id: u64,
    pub stream: String,
    pub name: Option<String>,
    pub cursor: Cursor,
    /// The follower has just begun, and only the cursor's `after` and `skip` are set.
    pub fresh: bool,
}

/// Where `millpond run` stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attempt {
    /// Writers that join from now on are started again if they die.
    Retried,
    Last,
    Over,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Leased(Vec<Extent>),
    /// The home is overloaded and another server is not: write the rest of this step into your own pool.
    Elsewhere,
    Begun {
        highest: Option<u64>,
    },
    Committed,
    Aborted(Failure),
    Text(String),
    Turned {
        step: Option<Opened>,
        warnings: Vec<String>,
    },
    Ruled(Ruling),
    Listing(Vec<StreamListing>),
    Step(Option<Opened>),
    /// `None` for a record that the home lacks.
    Pinned(Vec<Option<StoredRecord>>),
    /// `None` if the step is only in the directory.
    Located(Option<Vec<Located>>),
    Cursor(Cursor),
    Missed {
        error: Error,
        cursor: Cursor,
    },
    Service(ServiceState),
    Addresses(Vec<String>),
    /// With the cards of its primaries.
    Table(Arc<Chart>, Vec<Card>),
    Names(Vec<String>),
    File(FileAnswer),
    /// The first transaction in each of the client's lanes that still needs votes.
    Standing(Vec<(Lane, Seq)>),
    Checkpoint(Option<Box<Saved>>),
}

impl Answer {
    /// The step that is held under the request's id.
    pub fn held(&self) -> Option<&StepKey> {
        match self {
            Self::Step(step) | Self::Turned { step, .. } => step.as_ref().map(|step| &step.key),
            Self::Checkpoint(Some(saved)) if saved.appended.is_none() => Some(&saved.step.key),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opened {
    pub key: StepKey,
    /// `None` if the step is only in the directory.
    pub manifest: Option<Arc<Manifest>>,
    /// If that lacks other ranks' blocks.
    pub outline: Option<Box<Outline>>,
}

impl Opened {
    pub fn stored(key: StepKey) -> Self {
        Self { key, manifest: None, outline: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamListing {
    pub name: String,
    pub options: StreamOptions,
    pub flow: Flow,
    pub received: BTreeMap<StoreId, Serial>,
    pub steps: Vec<StepListing>,
}

impl StreamListing {
    /// `place` tells whether a step is buffered, and whether it is drained.
    pub fn new<'a>(
        name: &str,
        state: &StreamState,
        steps: impl Iterator<Item = (&'a u64, &'a StepEntry)>,
        place: impl Fn(u64, &StepEntry) -> (bool, bool),
    ) -> Self {
        let step = |(&number, entry): (&u64, &StepEntry)| {
            let (buffered, drained) = place(number, entry);
            StepListing { number, bytes: entry.bytes, partial: entry.partial, buffered, drained }
        };
        Self {
            name: name.to_owned(),
            options: state.options,
            flow: state.flow,
            received: state.received.clone(),
            steps: steps.map(step).collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepListing {
    pub number: u64,
    pub bytes: u64,
    /// It lacks some ranks.
    pub partial: bool,
    pub buffered: bool,
    pub drained: bool,
}
