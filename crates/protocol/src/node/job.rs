//! Work on bytes and files, which the node asks its driver to do. Each job is answered once, in any order.
//! The records that a job names stay where they are until then.

use std::{collections::BTreeMap, sync::Arc};

use millpond_model::{Error, Extent, RecordId, Result, Serial, StepKey, StoredRecord};

use crate::{journal::Change, manifest::Manifest, vote::Piece};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId(pub(super) u64);

#[derive(Clone, Debug)]
pub enum Job {
    /// Gives the pool pages. → `Finished`
    Grow(Extent),
    /// → `Checksums`
    Checksum(Extent),
    /// Hashes the bytes of each list of pieces, whose `record` is a position in `records`. → `Digests`
    Digest { records: Vec<StoredRecord>, arrays: Vec<Vec<Piece>> },
    /// Reads every byte of these records or, without any, of the directory's copy. → `Finished`
    Verify { step: StepKey, records: Option<Vec<StoredRecord>> },
    /// Writes the records back to back to a new overflow file. → `Finished`
    Overflow { file: u64, records: Vec<StoredRecord> },
    /// Deletes an overflow file. → `Finished`
    RemoveFile(u64),
    /// Commits the changes to the directory. One runs at a time. → `Drained`
    Drain { changes: Vec<Change>, sources: BTreeMap<Serial, Source> },
}

/// A buffered step, with its records in the manifest's order.
#[derive(Clone, Debug)]
pub struct Source {
    pub manifest: Arc<Manifest>,
    pub records: Vec<StoredRecord>,
}

#[derive(Clone, Debug)]
pub enum Report {
    Finished(Result<()>),
    Checksums(Vec<u32>),
    Digests(Result<Vec<u128>>),
    Drained(Drained),
}

#[derive(Clone, Debug)]
pub enum Drained {
    /// The changes are in the journal. If `unfinished`, some renames are left for the next job.
    Journaled {
        unfinished: bool,
    },
    Cancelled,
    /// A record of this step failed its checksum.
    Damaged(StepKey, Error),
    Failed(Error),
}

/// What a running job is for.
#[derive(Debug)]
pub(super) enum Purpose {
    Grow { to: u64 },
    Checksum,
    Digest(super::commit::TransactionKey),
    Verify { step: StepKey, buffered: bool },
    Overflow,
    RemoveFile,
    Drain,
}

#[derive(Debug)]
pub(super) struct Running {
    pub purpose: Purpose,
    pub records: Vec<RecordId>,
}
