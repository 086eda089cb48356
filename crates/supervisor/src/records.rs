//! What a launch keeps in its job's table, which the store replicates.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    ops::Range,
    time::{Duration, Instant},
};

use millpond::{Key, Put, ScanOptions, Store, Table, admin::supervising};
use millpond_carrier::{decode, encode};
use millpond_model::{Address, ErrorKind, Result};
use millpond_replay::{Counts, Mark, Needs};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

use crate::Job;

/// A lost server is replaced within so many failure timeouts, or not at all.
const PATIENCE: u32 = 6;
const RETRY_PERIOD: Duration = Duration::from_millis(100);

/// Its key is a range, its kind, the launch, and two numbers that each kind explains.
pub trait Record: Serialize + DeserializeOwned {
    const KIND: u8;
    /// Whether the first number chooses among the servers. All other kinds are on the first.
    const IS_SPREAD: bool = false;
}

/// By rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    /// What fails together: a node, and one of its servers.
    pub place: (String, u32),
    pub host: String,
    pub command: Vec<OsString>,
    pub folder: OsString,
    /// The launcher's variables that tell a program who it is.
    pub identity: Vec<(String, OsString)>,
}

#[derive(Serialize, Deserialize)]
pub struct Roster {
    pub sites: Vec<u32>,
    /// For each rank, how many its host has.
    pub crowds: Vec<u32>,
    pub secret: [u8; 32],
}

/// By site. Its warden renews it, and whoever raises its generation takes the site over.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub generation: u32,
    pub beat: u64,
    /// Ranks, by their stage.
    pub initialized: u32,
    pub finished: u32,
    pub bypassed: u32,
}

/// By rank.
#[derive(Serialize, Deserialize)]
pub struct Listening(pub Address);

/// All ranks are through the real `MPI_Init`, which they called together.
#[derive(Serialize, Deserialize)]
pub struct Joined;

/// By site and number.
#[derive(Serialize, Deserialize)]
pub struct Cut {
    pub generation: u32,
    /// None in the record with which a generation begins. That takes the number of its predecessor's next cut.
    pub slices: Vec<Slice>,
    /// A long cut takes several records, and counts only with its last.
    pub is_last: bool,
}

/// The end of a rank's log of events.
#[derive(Serialize, Deserialize)]
pub struct Slice {
    pub rank: u32,
    pub bytes: ByteBuf,
    pub end: Mark,
}

/// By rank, for its oldest kept checkpoint.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Kept {
    /// An earlier one may not replace it.
    pub generation: u32,
    /// `None` until it has one.
    pub needs: Option<BTreeMap<u32, Needs>>,
    pub unused_events: Range<u64>,
}

/// By 3 × rank + descriptor, and offset: standard input, and the transcripts of the two outputs.
#[derive(Serialize, Deserialize)]
pub struct Text(pub ByteBuf);

/// By rank and time: output that the launcher no longer takes.
#[derive(Serialize, Deserialize)]
pub struct Unshown {
    pub is_error: bool,
    pub bytes: ByteBuf,
}

/// The first one stands.
#[derive(Serialize, Deserialize)]
pub struct End {
    pub status: u8,
    pub message: Option<String>,
    /// The ranks were starting their MPI together, and failed to.
    pub is_early: bool,
}

/// By rank.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    pub lives: u64,
    pub replay_nanos: u64,
    pub message_bytes: u64,
    pub event_bytes: u64,
    pub mpi_bytes: u64,
    pub counts: Counts,
}

macro_rules! kinds {
    ($($type:ty = $kind:literal $(, spread $spread:literal)?;)*) => {$(
        impl Record for $type {
            const KIND: u8 = $kind;
            $(const IS_SPREAD: bool = $spread;)?
        }
    )*};
}

kinds! {
    Member = 0; Roster = 1; Heartbeat = 2; Listening = 3; Cut = 4, spread true; Kept = 5; Text = 6, spread true;
    End = 7; Tally = 8; Unshown = 9; Joined = 10;
}

pub type Name = (u32, u64);
/// For a kind of which a launch has one.
pub const ONLY: Name = (0, 0);

/// Those of a kind that is not spread, from all launches.
pub fn of_all_launches<R: Record>(table: &Table) -> Result<Vec<R>> {
    table.scan(&all_of::<R>())?.map(|found| decode(&found?.1)).collect()
}

/// The same, and deletes them.
pub fn take_from_all_launches<R: Record>(table: &Table) -> Result<Vec<R>> {
    let found: Vec<_> = table.scan(&all_of::<R>())?.collect::<Result<_>>()?;
    table.delete_many(found.iter().map(|(key, _)| key))?;
    found.iter().map(|(_, value)| decode(value)).collect()
}

fn all_of<R: Record>() -> ScanOptions {
    ScanOptions::new().start(vec![0, R::KIND]).stop(vec![0, R::KIND + 1])
}

pub struct Records {
    pub store: Store,
    pub launch: u64,
    table: Table,
    servers: u32,
    patience: Duration,
}

impl Records {
    pub fn open(job: &Job, launch: u64, rank: u32) -> Result<Self> {
        let store = supervising::attach(job.store.as_ref(), &Default::default(), rank)?;
        let patience = supervising::settings(&store).failure_timeout() * PATIENCE;
        Ok(Self { table: store.table(&job.name())?, store, launch, servers: job.servers, patience })
    }

    fn key<R: Record>(&self, (first, second): Name) -> Vec<u8> {
        let range = if R::IS_SPREAD { first % self.servers } else { 0 } as u8;
        [&[range, R::KIND][..], &self.launch.to_be_bytes(), &first.to_be_bytes(), &second.to_be_bytes()]
            .concat()
    }

    fn patiently<T>(&self, call: impl Fn() -> Result<T>) -> Result<T> {
        let mut since = None;
        loop {
            match call() {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && since.get_or_insert_with(Instant::now).elapsed() < self.patience =>
                {
                    std::thread::sleep(RETRY_PERIOD);
                }
                done => return done,
            }
        }
    }

    pub fn get<R: Record>(&self, name: Name) -> Result<Option<R>> {
        self.patiently(|| self.table.get(self.key::<R>(name)))?.map(|bytes| decode(&bytes)).transpose()
    }

    pub fn put<R: Record>(&self, name: Name, record: &R) -> Result<()> {
        self.patiently(|| self.table.put(self.key::<R>(name), &encode(record)))
    }

    /// False if there is something else than `old`.
    pub fn replace<R: Record>(&self, name: Name, old: Option<&R>, new: &R) -> Result<bool> {
        let (key, old, new) = (self.key::<R>(name), old.map(encode), encode(new));
        let put = Put::new().expect(old.as_deref());
        self.patiently(|| match self.table.put_with(&key[..], &new, &put) {
            // An earlier try may have worked.
            Err(error) if error.kind() == ErrorKind::Conflict => {
                Ok(self.table.get(&key[..])?.is_some_and(|found| found == new))
            }
            done => done.map(|()| true),
        })
    }

    pub fn delete<R: Record>(&self, names: Vec<Name>) -> Result<()> {
        self.patiently(|| self.table.delete_many(names.iter().map(|&name| self.key::<R>(name))))
    }

    /// In order. For a kind that is spread, the names have one first number.
    pub fn scan<R: Record>(&self, names: Range<Name>) -> Result<impl Iterator<Item = Result<(Name, R)>>> {
        let span = ScanOptions::new().start(self.key::<R>(names.start)).stop(self.key::<R>(names.end));
        Ok(self.patiently(|| self.table.scan(&span))?.map(|found| {
            let (Key::Bytes(key), value) = found? else { unreachable!("the table's keys are bytes") };
            let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
            Ok(((number(&key[10..14]) as u32, number(&key[14..])), decode(&value)?))
        }))
    }

    /// By their first number.
    pub fn all<R: Record>(&self) -> Result<BTreeMap<u32, R>> {
        let first_only = |found: Result<(Name, R)>| found.map(|(name, record)| (name.0, record));
        self.patiently(|| self.scan((0, 0)..(u32::MAX, 0))?.map(first_only).collect())
    }
}
