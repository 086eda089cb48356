//! A rank that is started again when it dies, and then repeats its calls. Each of its processes is a *life*, and
//! all of one open store's are a *lineage*.
//!
//! A *checkpoint* is a step whose vote also has the rank's snapshot, as a part of a hidden step. So the two commit
//! together, and until then the rank's own vote has all that it needs to go on from there.

use serde::{Deserialize, Serialize};

use crate::{message::Opened, vote::Seq};

/// The hidden stream of snapshots. Its steps have a variable for each rank, and are never listed or drained.
pub const SNAPSHOTS: &str = "/snapshots";

/// How `millpond run` tells its ranks their [`Life::job`].
pub const JOB_VARIABLE: &str = "MILLPOND_REPLAY_JOB";

pub fn snapshot_of(rank: u32) -> String {
    rank.to_string()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Life {
    /// Random, and the same in every life.
    pub lineage: u64,
    /// The `millpond run` that starts it again. Several may use one store.
    pub job: u64,
    /// From 1.
    pub number: u32,
    /// Some life has been admitted. If the catalog does not know the lineage, it is therefore over.
    pub has_joined: bool,
}

/// A checkpoint that a rank can go on from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub seq: Seq,
    pub step: Opened,
    pub snapshots: Opened,
    /// If the step is undecided, these two have only the rank's own part, and the default serial. Its rows of these
    /// appended variables then begin at 0.
    pub appended: Option<Vec<String>>,
}
