//! What is said about files. `docs/files-inside.md` tells how the parts work together.
//!
//! The journal stores a [`Filing`], so that and the types in it are part of its format.

use std::ops::Range;

use millpond_model::{ClientId, FilePath, Serial};
use serde::{Deserialize, Serialize};

use crate::{node::Located, ring};

/// A *patch* is a step of this stream, which no user can name. It has a variable for each file that it writes.
pub const PATCHES: &str = "/files";
/// The length of those variables, and so the largest file.
pub const FILE_BYTES_MAX: u64 = i64::MAX as u64;

/// The serial of the entry in which the catalog took the file up.
pub type FileId = Serial;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attributes {
    pub size: u64,
    pub mode: u32,
    /// In nanoseconds since 1970.
    pub modified: i64,
}

/// Tells one state of a file in the directory from any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub attributes: Attributes,
}

/// How much of a stamp must be as expected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Guard {
    #[default]
    Exact,
    /// The file is only moved or changed in place, so a drain or another program may have written to it.
    Inode,
    Any,
}

impl Guard {
    pub fn admits(self, expected: Option<Stamp>, found: Stamp) -> bool {
        let contents = |stamp: Stamp| (stamp.inode, stamp.attributes.size, stamp.attributes.modified);
        match self {
            Self::Exact => expected.map(contents) == Some(contents(found)),
            Self::Inode => expected.is_some_and(|expected| expected.inode == found.inode),
            Self::Any => true,
        }
    }
}

/// A file in the directory that a buffered one is a change of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Base {
    pub path: FilePath,
    pub stamp: Stamp,
    pub guard: Guard,
}

/// What a client found in the directory, after it had heard of the serial `as_of`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seen {
    pub path: FilePath,
    pub stamp: Option<Stamp>,
    pub as_of: Serial,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileRequest {
    /// → `Sighted`
    Look(FilePath),
    /// → `Listed`
    List(FilePath),
    /// → `State`, of a handle's file.
    Inspect(u64),
    /// → `Mapped`. With `fresh`, not before the file's base has come to rest.
    Map { handle: u64, range: Range<u64>, fresh: bool },
    /// → `Done`, once the directory shows the whole versions and the removals at and below this path.
    Settle(FilePath),
    /// A client has one open at a time, and its outcome stays in the catalog until the next.
    Change(FileChange),
    /// → `Listed`, of all folders, as things stand. It waits for no dead writer to be dealt with.
    Survey,
}

/// Those that name a path may be answered `Again`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileChange {
    /// → `State`. The client numbers its handles.
    Open {
        handle: u64,
        seen: Seen,
        how: Opening,
        time: i64,
    },
    /// → `Closed`. A writer that is not `clean` counts as dead.
    Close {
        handle: u64,
        clean: bool,
    },
    Alter {
        handle: u64,
        alteration: Alteration,
        time: i64,
    },
    /// → `State`. Unless it is `forced`, a writer that wants the file whole prevails.
    Grow {
        handle: u64,
        forced: bool,
    },
    Rename {
        from: Seen,
        to: Seen,
        replace: bool,
    },
    Remove(Seen),
    /// The client has renamed this folder in the directory.
    MoveFolder {
        from: FilePath,
        to: FilePath,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Use {
    #[default]
    Read,
    Write,
    /// Its writes are a copy of what the directory has.
    Stage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub purpose: Use,
    /// The mode, if an absent file is to be made.
    pub create: Option<u32>,
    pub exclusive: bool,
    pub truncate: bool,
    pub append: bool,
    pub whole: bool,
    pub lazy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Alteration {
    Resize(u64),
    /// It never shrinks the file.
    Extend(u64),
    Mode(u32),
    /// Only the time changes.
    Touch,
}

/// The deed by which a patch's variable becomes part of a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Written {
    pub target: Target,
    /// Where its last range ends.
    pub end: u64,
    pub time: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Target {
    /// `nth` counts the handle's patches, so that none takes effect after one that failed. Offsets count from the
    /// file's end if it `appends`.
    Handle { client: ClientId, handle: u64, nth: u64, appends: bool },
    /// A transaction's file, which takes the place of any other.
    Anew { seen: Seen, mode: u32 },
}

/// The variable of a transaction's file. A handle's is its number.
pub fn key_of(path: &FilePath) -> u64 {
    ring::hash(0, path.as_bytes().iter().map(|&byte| u64::from(byte)))
}

pub fn variable_of(key: u64) -> String {
    format!("{key:x}")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileAnswer {
    Done,
    /// A drain has come between the client's look at the directory and its request.
    Again,
    Sighted(Serial, Overlaid),
    /// The overlaid names in a folder.
    Listed(Vec<(FilePath, Overlaid)>),
    State(FileState),
    Mapped(Box<Mapped>),
    /// Whether no handle of the file is left.
    Closed(bool),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Overlaid {
    /// The directory is the truth.
    No,
    Absent,
    File(FileState),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileState {
    pub id: FileId,
    pub name: FilePath,
    pub attributes: Attributes,
    /// It stays the same while the catalog has the file.
    pub inode: u64,
    /// The inode in the directory, if that has all of the file under its name, and so may know better.
    pub plain: Option<u64>,
    pub writing: bool,
    /// The same for all who have it open at once.
    pub episode: Serial,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mapped {
    pub state: FileState,
    pub base: Option<Base>,
    pub map: FileMap,
}

/// Where a file's bytes are: in its runs, else in its base, and else they are zeros.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileMap {
    /// How much of the base shows.
    pub base_bytes: u64,
    /// Ascending and disjoint.
    pub runs: Vec<Run>,
    pub records: Vec<Located>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub at: u64,
    pub len: u64,
    /// A position in [`FileMap::records`], and the place in that record.
    pub record: usize,
    pub from_byte: u64,
}

impl Run {
    pub fn end(&self) -> u64 {
        self.at + self.len
    }
}

impl FileMap {
    /// What lies in `range`, with only the records that this needs.
    pub fn part(&self, range: Range<u64>) -> Self {
        let first = self.runs.partition_point(|run| run.end() <= range.start);
        let inside = || self.runs[first..].iter().take_while(|run| run.at < range.end);
        let mut wanted: Vec<_> = inside().map(|run| run.record).collect();
        wanted.sort_unstable();
        wanted.dedup();
        let clip = |run: &Run| {
            let (at, record) = (run.at.max(range.start), wanted.partition_point(|&own| own < run.record));
            Run { at, len: run.end().min(range.end) - at, record, from_byte: run.from_byte + (at - run.at) }
        };
        let records = wanted.iter().map(|&record| self.records[record].clone()).collect();
        Self { base_bytes: self.base_bytes, runs: inside().map(clip).collect(), records }
    }

    /// Cuts it at the multiples of `bytes`, and leaves out the parts with no run.
    pub fn parts(&self, bytes: u64) -> impl Iterator<Item = Self> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let run = self.runs.get(self.runs.partition_point(|run| run.end() <= next))?;
            let start = run.at.max(next) / bytes * bytes;
            next = start + bytes;
            Some(self.part(start..next))
        })
    }

    pub fn run_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.len).sum()
    }
}

/// What a drain is to leave at one path.
#[derive(Clone, Debug)]
pub struct Order {
    pub path: FilePath,
    pub expected: Option<Stamp>,
    pub guard: Guard,
    /// `None` removes it.
    pub content: Option<Content>,
}

#[derive(Clone, Debug)]
pub struct Content {
    pub file: FileId,
    /// It has the edits up to this serial.
    pub edited: Serial,
    pub attributes: Attributes,
    pub base: Option<Base>,
    pub map: FileMap,
    /// If the base itself is changed, and not a copy.
    pub in_place: Option<InPlace>,
}

/// What the edits do to a base besides writing it.
#[derive(Clone, Copy, Debug, Default)]
pub struct InPlace {
    pub resizes: bool,
    pub sets_mode: bool,
    pub sets_time: bool,
    /// All its writes belong at the end, wherever that is by now.
    pub appends: bool,
}

/// What one journal record does to files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filing {
    /// The catalog's when it was planned.
    pub serial: Serial,
    /// One for each [`Order`]. The drain fills them in.
    pub places: Vec<Placed>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    pub path: FilePath,
    /// What was there. Nothing else is replaced or removed.
    pub found: Option<Stamp>,
    pub guard: Guard,
    pub version: Option<Version>,
    /// Why the path is left as it is. The version then goes to its [`Version::aside`].
    pub obstacle: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub file: FileId,
    pub edited: Serial,
    pub stamp: Stamp,
}

impl Version {
    pub fn aside(&self, path: &FilePath) -> FilePath {
        path.aside(self.file.max(self.edited))
    }
}
