//! What is said on a network connection besides a client's requests and a link's messages.
//!
//! Bytes move on connections of their own, so that no vote or heartbeat ever queues behind them.

use std::path::{Path, PathBuf};

use millpond_model::{BufferId, RecordId, Region, StepKey, cells::Span};
use serde::{Deserialize, Serialize};

use crate::{
    file::FileMap,
    node::{Located, Source},
    peer::Peer,
    table::orders::SnapshotKey,
};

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
    /// → an empty frame for each part, and then `Result<()>`. Writes domains of files that the root has made, whose
    /// paths are relative to the staging folders.
    Fill(Vec<(PathBuf, FileMap)>),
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

/// Shares out pieces of work evenly, each to a server that has its first record if one has room in its share. A piece
/// is its size and that record. The result has a position in `servers` for each.
pub fn assign(pieces: &[(u64, Option<&Located>)], servers: &[Peer]) -> Vec<usize> {
    let total: u64 = pieces.iter().map(|piece| piece.0).sum();
    let (fair, mut loads) = (total.div_ceil(servers.len() as u64), vec![0; servers.len()]);
    let choose = |&(bytes, first): &(u64, Option<&Located>)| {
        let is_near = |server: usize| first.is_some_and(|first| first.holders.contains(&servers[server]));
        let cost = |&server: &usize| (loads[server] >= fair, !is_near(server), loads[server]);
        let server = (0..servers.len()).min_by_key(cost).expect("there are servers");
        loads[server] += bytes;
        server
    };
    pieces.iter().map(choose).collect()
}

pub fn is_worth_dividing(bytes: u64) -> bool {
    bytes >= SHARED_BYTES_MIN
}

impl Source {
    /// Shares out a step's chunks. What the result leaves out is for the first of `servers`, the root.
    pub fn divide(
        &self,
        step: &StepKey,
        batch: &Path,
        domains: &[(Domain, Region)],
        servers: &[Peer],
    ) -> Vec<(Peer, Share)> {
        let piece = |(domain, region): &(Domain, Region)| {
            let bytes = region.elements() * self.manifest.meta.variables[domain.variable].dtype.size() as u64;
            let first = self.manifest.records_in(domain.variable, region).first().copied();
            (bytes, first.map(|record| &self.records[record]))
        };
        let pieces: Vec<_> = domains.iter().filter(|_| servers.len() > 1).map(piece).collect();
        let mut shares = vec![Vec::new(); servers.len()];
        assign(&pieces, servers)
            .into_iter()
            .zip(domains)
            .for_each(|(server, own)| shares[server].push(own.0));
        let share = |(&server, domains): (&Peer, Vec<Domain>)| {
            let folder = batch.join(format!("part-{}-{}", server.buffer, step.serial));
            (server, Share { step: step.clone(), source: self.clone(), folder, domains })
        };
        servers.iter().zip(shares).skip(1).filter(|(_, share)| !share.is_empty()).map(share).collect()
    }

    pub fn is_worth_dividing(&self) -> bool {
        is_worth_dividing(self.manifest.meta.bytes())
    }
}
