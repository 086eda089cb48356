//! One checker per invariant. They know what programs asked for and what was observed, and none of the
//! protocol's rules for getting there.

mod catalog;
mod directory;
mod files;
mod follow;
mod history;
mod kept;
mod linear;
mod lives;
mod records;
mod told;
mod uses;
mod versions;
mod watcher;
mod whole;
mod workflow;

use std::fmt;

pub(crate) use catalog::Catalogs;
pub(crate) use files::unique;
pub use follow::Trail;
pub use history::{Commit, Fate, History, Removal, Transaction};
pub(crate) use linear::{Access, Sight};
pub(crate) use records::{Bond, Call, Records, Rows};
pub use told::Inbox;
pub use uses::{User, Uses};
pub(crate) use versions::{CHECKPOINT, Tree, Versions, read_file, tree_in};
pub(crate) use watcher::{Watcher, read_stored};
pub(crate) use workflow::{Analysis, Workflow};
pub use {directory::nothing_left, kept::replays};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// A step is all that its ranks wrote in one transaction, and nothing else.
    WholeOrAbsent,
    /// A transaction's steps commit together and reach the directory together, in all its stores or in none.
    Atomic,
    /// Each name of claimants makes one result of each step.
    ExactlyOnce,
    /// A claimed step leaves the directory only after its results have reached theirs.
    ResultFirst,
    /// Nobody is directed to a resource before it is added, and none stops before it is retired.
    Reconfigured,
    /// A run that another has taken a stream from commits to it no more.
    Fenced,
    /// A step leaves the catalog only by `keep`, by a removal, or because it was damaged.
    CommittedIsKept,
    /// At its commit, every part of a step is on as many nodes as there are copies. A range's copies are alike.
    Replicated,
    /// What is called drained survives a power loss.
    DrainedIsDurable,
    /// A step leaves the directory only after those that displace it have arrived.
    DisplacerFirst,
    /// A step that a rewind removed never comes back.
    RemovedStaysRemoved,
    /// All ranks get the same step from `resume`, and it is the highest. So is what `latest` gives.
    ResumeGivesHighest,
    /// A step stays readable while it is held.
    HeldIsReadable,
    /// A follower gets each step once and in order, or hears that it missed some.
    FollowedInOrder,
    /// Each access to a record takes effect at one time during its call. Scans and the table's files are reads too.
    Linearizable,
    /// An index lists just the records that have a key in it.
    Indexed,
    /// No two records have one key of a unique index.
    Unique,
    /// What is called committed is, and what is called aborted never commits.
    TrueOutcome,
    NoSilentFailure,
    /// Without a fault or a mistake, nothing fails.
    NoNeedlessFailure,
    NoHang,
    /// The log gives back the server's state.
    LogReplays,
    /// No byte of the pool is leased twice, or written while it is read.
    PoolExclusive,
    NoLeak,
    NoPanic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub invariant: Invariant,
    pub text: String,
}

pub type Checked<T = ()> = Result<T, Violation>;

impl Invariant {
    pub fn broken<T>(self, text: impl Into<String>) -> Checked<T> {
        Err(Violation { invariant: self, text: text.into() })
    }

    pub fn demands(self, holds: bool, text: impl FnOnce() -> String) -> Checked {
        if holds { Ok(()) } else { self.broken(text()) }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is broken: {}", self.invariant, self.text)
    }
}
