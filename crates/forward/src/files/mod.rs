//! Files, which travel beside the streams of a link as if they were one more.
//!
//! The sender keeps no lasting state. It offers each whole version that it finds, and the receiver knows from its
//! *receipts* which it has had, and which of its files are copies.

mod arrival;
mod choice;
mod depot;
mod dispatch;
mod intake;
mod place;
mod receipt;

use std::{
    ffi::{OsStr, OsString},
    ops::Range,
    os::unix::ffi::OsStrExt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub(crate) use choice::Choice;
pub(crate) use depot::Depot;
pub(crate) use dispatch::{Dispatch, Original};
pub(crate) use intake::Intake;
use millpond::FileInfo;
use millpond_model::{Result, error, names::ZARR_JSON};
use serde::{Deserialize, Serialize};

use crate::parts::{PART_BYTES_MAX, part_bytes};

/// Names that begin so are never sent or received: a store's own folder, and the drafts of arriving files.
const OWN_PREFIX: &str = ".millpond";
/// A copy never gets the bits that would run it as its owner or group.
const PERMISSIONS: u32 = 0o777;
const NANOSECONDS: i128 = 1_000_000_000;

fn is_own(part: &OsStr) -> bool {
    part.as_bytes().starts_with(OWN_PREFIX.as_bytes())
}

/// Whether a name in the store's root belongs to its streams.
fn is_of_streams(part: &OsStr, streams: &[String]) -> bool {
    part == ZARR_JSON || streams.iter().any(|stream| part == stream.as_str())
}

#[derive(Serialize, Deserialize)]
pub struct FileOffer {
    pub name: OsString,
    pub version: Version,
}

/// What tells one version of a file from another, in the buffer and in the directory alike.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Version {
    size: u64,
    permissions: u32,
    /// Since 1970.
    modified_ns: i128,
}

impl Version {
    fn of(info: &FileInfo) -> Self {
        let modified_ns = match info.modified.duration_since(UNIX_EPOCH) {
            Ok(since) => since.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        Self { size: info.size, permissions: info.permissions & PERMISSIONS, modified_ns }
    }

    /// The copy may have other permissions by now, and lie on a file system that keeps only seconds.
    fn is_copied_in(&self, copy: &FileInfo) -> bool {
        let seconds = self.modified_ns - self.modified_ns.rem_euclid(NANOSECONDS);
        self.size == copy.size && [self.modified_ns, seconds].contains(&Self::of(copy).modified_ns)
    }

    pub fn modified(&self) -> Result<SystemTime> {
        let span = u64::try_from(self.modified_ns.unsigned_abs()).ok().map(Duration::from_nanos);
        let time = span.map(|span| if self.modified_ns < 0 { UNIX_EPOCH - span } else { UNIX_EPOCH + span });
        time.ok_or_else(|| error!(Invalid, "its time of modification is centuries away"))
    }

    pub fn parts(&self) -> Result<u32> {
        let parts = self.size.div_ceil(part_bytes(self.size));
        parts.try_into().map_err(|_| error!(Invalid, "it has over {} bytes", PART_BYTES_MAX << 32))
    }

    pub fn part(&self, part: u32) -> Range<u64> {
        let each = part_bytes(self.size);
        let start = each * u64::from(part);
        start..self.size.min(start + each)
    }
}
