//! Work on bytes and files, which the node asks its driver to do. Each job is answered once, in any order.
//! The records that a job names by their places stay there until then. Those that it names by their holders
//! are read through [`super::Node::lend`], on this server or another.

use std::{collections::BTreeMap, sync::Arc};

use millpond_model::{
    ClusterId, Error, Extent, Place, RecordId, Result, Serial, StepKey, StoredRecord, Tier,
};
use serde::{Deserialize, Serialize};

use crate::{
    deal::{Partners, Stance, Verdict},
    file::{Filing, Order},
    journal::{Card, Change, Contents, EpochState, Mark, Reign, Waiter},
    manifest::Manifest,
    peer::Peer,
    table::orders::Part,
    vote::Piece,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId(pub(crate) u64, pub(crate) u64);

#[derive(Clone, Debug)]
pub enum Job {
    /// Gives the pool pages. → `Finished`
    Grow(Extent),
    /// → `Checksums`
    Checksum(Extent),
    /// Reads every byte of each record. → `Checked`
    Check(Vec<StoredRecord>),
    /// Writes records from memory to a new file, in order and verified. → `Moved`
    Move { tier: Tier, file: u64, records: Vec<StoredRecord> },
    /// The file may be absent. → `Finished`
    RemoveFile { tier: Tier, file: u64 },
    /// Takes in a record, verified: from the first of these servers that gives it or, without any, from its
    /// client, which is asked to send it once this job has begun. A place in a file is the start of a new one.
    /// It gives up after half of `failure_timeout` without a byte, and when it is cancelled. → `Received`
    Intake { record: RecordId, len: u64, from: Vec<Peer>, into: Place },
    /// Calls [`super::Node::handle_gone`] for each local client whose lock is free. → `Finished`
    RollCall,
    /// Looks at the directory, and posts this server's card again if that has gone or differs. → `Surveyed`
    Survey { standby: bool },

    /// Hashes the bytes of each list of pieces, whose `record` is a position in `records`. → `Digests`
    Digest { records: Vec<Located>, arrays: Vec<Vec<Piece>> },
    /// Reads every byte of the directory's copy. → `Finished`
    Verify(StepKey),
    /// Says where this store stands in the directory that decides a joint transaction. → `Consulted`
    Consult(Partners, Stance),

    // These three use the epoch, so they run one at a time and in the order given.
    /// Wins a new epoch, and starts its heartbeat. → `Opened`
    Open(Claim),
    /// Commits the changes to the directory. `servers`, this one first, share the writing. → `Drained`
    Drain {
        changes: Vec<Change>,
        sources: BTreeMap<Serial, Source>,
        tables: BTreeMap<String, Vec<Part>>,
        files: Vec<Order>,
        servers: Vec<Peer>,
    },
    /// Stops the heartbeat and ends the epoch, if there is one. → `Finished`
    Resign,
}

/// On what grounds a server takes the directory.
#[derive(Clone, Copy, Debug)]
pub enum Claim {
    /// A majority has elected it.
    Lead(ClusterId, Reign),
    /// It has judged the epoch before this one dead, and marks a new cluster.
    Found { epoch: u64 },
    /// The same, but it marks a new generation of its cluster.
    Recover { epoch: u64, cluster: ClusterId },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Located {
    pub id: RecordId,
    pub len: u64,
    pub holders: Vec<Peer>,
}

/// A buffered step, with its records in the manifest's order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub manifest: Arc<Manifest>,
    pub records: Vec<Located>,
}

#[derive(Clone, Debug)]
pub enum Report {
    Finished(Result<()>),
    Checksums(Vec<u32>),
    /// The positions of the records that are damaged.
    Checked(Vec<(usize, Error)>),
    /// Where each record begins in the file. `Corrupt` if one failed its checksum.
    Moved(Result<Vec<u64>>),
    Received(Received),
    Surveyed(Result<Survey>),
    /// `Corrupt` if no copy of a record is whole, and `Unavailable` if none could be reached.
    Digests(Result<Vec<u128>>),
    /// `None` if a later reign has the directory, or another server won the race.
    Opened(Result<Option<Opening>>),
    Drained(Drained),
    /// `NotFound` if that store is not there.
    Consulted(Result<Verdict>),
}

#[derive(Clone, Debug)]
pub enum Received {
    /// With its checksums.
    Whole(Vec<u32>),
    /// No source gave it, and one gave bytes that failed their checksum.
    Damaged,
    Unreachable,
    Unwritable(Error),
}

/// The epoch is read before the mark, so the mark is final if the epoch is over.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// It counts as ended if a lock on this node proves its holder dead, or if the directory is a copy.
    pub epoch: Option<EpochState>,
    /// `None` also if the store was removed or replaced.
    pub mark: Option<Mark>,
    /// The other servers, but for those whose logs are known to be gone.
    pub cards: Vec<Card>,
}

#[derive(Clone, Debug)]
pub struct Opening {
    pub epoch: u64,
    pub cluster: ClusterId,
    /// The journal after roll-forward, and before any new mark.
    pub contents: Contents,
    pub waiters: Vec<Waiter>,
    pub unfinished: bool,
}

#[derive(Clone, Debug)]
pub enum Drained {
    /// The changes are in the journal. If `unfinished`, some renames are left for the next job.
    /// `doubted` are steps of which a copy failed its checksum, while another served.
    Journaled {
        unfinished: bool,
        doubted: Vec<Serial>,
        /// As it was journaled, if there was one among the changes.
        filing: Option<Filing>,
    },
    Cancelled,
    /// It has failed, and this epoch is over. That is no trouble to the writers, who go on under the next root.
    Fenced(u64),
    /// A record of this step could not be had whole from any of its holders. With `None`, a table's snapshot or a file's patch.
    Unreadable(Option<Serial>, Error),
    Failed(Error),
}

impl Drained {
    /// What a commit in the directory has failed of. `fenced` gives the epoch if that is over.
    pub fn failure(
        error: Error,
        is_cancelled: bool,
        fenced: impl FnOnce() -> Option<u64>,
        unreadable: Option<Option<Serial>>,
    ) -> Self {
        if is_cancelled {
            return Self::Cancelled;
        }
        match (fenced(), unreadable) {
            (Some(epoch), _) => Self::Fenced(epoch),
            (None, Some(step)) => Self::Unreadable(step, error),
            (None, None) => Self::Failed(error),
        }
    }
}
