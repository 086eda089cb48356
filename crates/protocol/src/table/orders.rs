//! What the root and a server say to each other about tables: the server sends its *stock*, and is answered with
//! *orders*. Those are as the catalog was at some time after the stock was sent, so they also renew its lease.

use std::{sync::Arc, time::Duration};

use millpond_model::{
    Error, Serial,
    cells::{Bytes, Span},
};
use serde::{Deserialize, Serialize};

use super::chart::{Chart, TableId};
use crate::{catalog::TxKey, peer::Peer};

/// A primary serves for so long after it sent a stock that has been answered.
pub const LEASE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stock {
    pub(crate) number: u64,
    /// Of the last orders.
    pub(crate) era: Serial,
    /// The digest of the last book.
    pub(crate) book: u64,
    pub(crate) tables: Vec<Shelved>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shelved {
    pub id: TableId,
    pub version: u64,
    /// How many of the table's commits it has heard of.
    pub heard: u64,
    /// Its cells are damaged or gone, and it plays no part until the chart gives it none.
    pub broken: Option<Error>,
    /// The era of the last write. A cut of a later era has it.
    pub stamp: Option<Serial>,
    /// The transactions that have intents here.
    pub owners: Vec<TxKey>,
    /// Of the ranges that it is the primary of, by ascending term.
    pub ranges: Vec<Progress>,
}

/// Only what all of the range's holders and learners have acknowledged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub term: u64,
    /// They are all in this term and agree, and have the seed.
    pub open: bool,
    /// The learners have it all.
    pub copied: bool,
    /// How many of the table's commits it has carried out.
    pub settled: u64,
    /// The last cut that it has taken a snapshot for.
    pub cut: Option<Serial>,
    pub bytes: Option<u64>,
    /// Where to split it, if it is too large.
    pub middle: Option<Bytes>,
    /// Why it cannot be given its seed.
    pub failure: Option<Error>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    /// The number of the stock.
    pub(crate) answers: u64,
    /// It rises whenever the root has to know of all writes so far. A cut is named by the era in which it began.
    pub(crate) era: Serial,
    /// The servers are stopping, and take no more writes.
    pub(crate) frozen: bool,
    /// Its snapshots are kept, and no others.
    pub(crate) cut: Option<Serial>,
    /// All that the catalog has.
    pub(crate) tables: Vec<Brief>,
    /// If the stock's was another. A holder may leave the members and come back with no change of any chart.
    pub(crate) book: Option<Book>,
}

/// Where the members are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Book {
    pub peers: Vec<Peer>,
    pub digest: u64,
}

impl Book {
    pub fn new(peers: Vec<Peer>) -> Self {
        Self { digest: xxhash_rust::xxh3::xxh3_64(&crate::codec::encode(&peers)), peers }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Brief {
    pub id: TableId,
    /// If the stock's was older.
    pub chart: Option<Arc<Chart>>,
    /// Those that the stock had not heard of, and that some range may have yet to carry out.
    pub commits: Vec<Commit>,
    pub commits_made: u64,
    pub settled: u64,
    /// The stock's owners that are decided, and have no commit to carry out.
    pub void: Vec<TxKey>,
    /// With `None`, nobody needs to know the ranges' sizes.
    pub split_bytes: Option<u64>,
    /// The cut needs snapshots of it, and no transaction on it commits meanwhile.
    pub cutting: bool,
}

/// The intents of these ranks take effect, in the order of the commits' numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub(crate) number: u64,
    pub(crate) tx: TxKey,
    pub(crate) ranks: Vec<u32>,
}

/// One range as it was at a cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SnapshotKey {
    pub cut: Serial,
    pub table: TableId,
    pub term: u64,
}

/// Where a drain reads some of a table's records.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub server: Peer,
    pub snapshot: SnapshotKey,
    pub span: Span,
}
