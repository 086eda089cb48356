//! What is said on a network connection besides a client's requests and a link's messages.
//!
//! Bytes move on connections of their own, so that no vote or heartbeat ever queues behind them.

use std::path::{Path, PathBuf};

use millpond_model::{BufferId, RecordId, Region, StepKey, cells::Span};
use serde::{Deserialize, Serialize};

use crate::{node::Source, peer::Peer, table::orders::SnapshotKey};

/// A connection's first frame.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    Client,
    /// One server's messages to another. Nothing comes back on it.
    Link {
        from: Peer,
        to: BufferId,
    },
    Bulk,
    /// A client's calls on tables or, with `from`, that server's words about them.
    Tables {
        from: Option<BufferId>,
        to: BufferId,
    },
}

/// A *parcel* is some bytes of a record with their checksums, as the `transfer` crate sends them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Errand {
    /// → a parcel. The range starts on a checksum's span, and ends on one or at the record's end.
    Read { record: RecordId, from_byte: u64, len: u64 },
    /// → `bool`: whether the server still waits for it. If so, a parcel follows.
    Push(RecordId),
    /// → an empty frame for each chunk, and then `Result<Vec<ChunkSum>>`.
    Stage(Box<Share>),
    /// → `Result<StepMeta>`, of a step in the directory. It is for a client that cannot see that.
    Describe(StepKey),
    /// → `Result<u32>`: the checksum of a box of such a step. If it has one, a frame with the bytes follows.
    ReadStored { step: StepKey, variable: usize, region: Region },
    /// → `Result<Page>`, with a checksum: the first cells of a snapshot in the span.
    Page(SnapshotKey, Span),
}

/// The largest box of an [`Errand::ReadStored`].
pub const STORED_BOX_BYTES_MAX: u64 = 8 << 20;

/// One server's part in the drain of a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub step: StepKey,
    pub source: Source,
    /// A new folder for its chunks, relative to the staging folders.
    pub folder: PathBuf,
    pub domains: Vec<Domain>,
}

/// One Zarr chunk of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Domain {
    pub variable: usize,
    pub index: u64,
}

/// A smaller step is written sooner than it is shared out.
const SHARED_BYTES_MIN: u64 = 2 << 20;

impl Source {
    /// Shares out a step's chunks evenly, each to a server that has its first record if one has room in its share.
    /// What the result leaves out is for the first of `servers`, the root.
    pub fn divide(
        &self,
        step: &StepKey,
        batch: &Path,
        domains: &[(Domain, Region)],
        servers: &[Peer],
    ) -> Vec<(Peer, Share)> {
        let bytes = |(domain, region): &(Domain, Region)| {
            region.elements() * self.manifest.meta.variables[domain.variable].dtype.size() as u64
        };
        let fair = domains.iter().map(bytes).sum::<u64>().div_ceil(servers.len() as u64);
        let mut shares = vec![(0, Vec::new()); servers.len()];
        for domain in domains.iter().filter(|_| servers.len() > 1) {
            let first = self
                .manifest
                .records_in(domain.0.variable, &domain.1)
                .first()
                .map(|&record| &self.records[record]);
            let is_near = |server: usize| first.is_some_and(|first| first.holders.contains(&servers[server]));
            let cost = |&server: &usize| (shares[server].0 >= fair, !is_near(server), shares[server].0);
            let server = (0..servers.len()).min_by_key(cost).expect("there are servers");
            shares[server].0 += bytes(domain);
            shares[server].1.push(domain.0);
        }
        let share = |(&server, (_, domains)): (&Peer, (u64, Vec<Domain>))| {
            let folder = batch.join(format!("part-{}-{}", server.buffer, step.serial));
            (server, Share { step: step.clone(), source: self.clone(), folder, domains })
        };
        servers.iter().zip(shares).skip(1).filter(|(_, share)| !share.1.is_empty()).map(share).collect()
    }

    pub fn is_worth_dividing(&self) -> bool {
        self.manifest.meta.bytes() >= SHARED_BYTES_MIN
    }
}
