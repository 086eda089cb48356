//! Carries out the node's jobs on the pool, the log's files and the directory.

use std::{
    io::Write,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64},
    },
};

use millpond_archive::{Depth, Epoch};
use millpond_log::{Files, Pace, Pool, Records, lock};
use millpond_model::{ErrorKind, Extent, Place, RecordId, Result, StoredRecord};
use millpond_protocol::{
    journal::Card,
    node::{Claim, Job, Located, Opening, Received, Report},
    peer::Peer,
    table::server::Snapshots,
    vote::Piece,
};
use millpond_transfer::{Dialler, Origin, Parcel, Reader};

use crate::{
    Site,
    heartbeat::Heartbeat,
    lender::{Borrowed, Caller},
    logbook::Logbook,
};

/// What is taken from the network before it is written to a file.
const FILING_BYTES: usize = 1 << 20;

/// What a server's threads share.
pub(crate) struct Storage {
    pub site: Site,
    pub card: Card,
    pub pool: Pool,
    pub files: Files,
    pub shelves: millpond_table::shelf::Room,
    pub snapshots: Snapshots,
    pub dialler: Dialler,
    /// Its libfabric provider, or why it has none.
    pub provider: Result<String, String>,
    pub caller: Caller,
    pub logbook: Logbook,
    /// What drains have read here, to write it to the directory.
    pub bytes_written: AtomicU64,
    pub epoch: Mutex<Option<Epoch>>,
    /// With its epoch's number.
    pub heartbeat: Mutex<Option<(u64, Heartbeat)>>,
}

impl Storage {
    /// For the threads that a small step passes through. In a rank's process they give way to it.
    pub fn pace(&self) -> Pace {
        if self.card.embedded { Pace::Background } else { Pace::Prompt }
    }

    pub fn run(&self, job: Job, cancelled: &Arc<AtomicBool>) -> Report {
        match job {
            Job::Grow(extent) => Report::Finished(self.pool.grow(extent)),
            Job::Checksum(extent) => Report::Checksums(self.pool.checksums(extent)),
            Job::Check(records) => Report::Checked(self.check(&records)),
            Job::Move { tier, file, records } => {
                Report::Moved(self.files.write(&self.pool, tier, file, &records))
            }
            Job::RemoveFile { tier, file } => {
                self.files.remove(tier, file);
                Report::Finished(Ok(()))
            }
            Job::Intake { record, len, from, into } => {
                Report::Received(self.fetch(record, len, &from, into, cancelled))
            }
            Job::RollCall => unreachable!("the event loop calls the roll"),
            Job::Survey { standby } => {
                Report::Surveyed(self.site.survey(&Card { standby, ..self.card.clone() }))
            }
            Job::Consult(partners, stance) => {
                Report::Consulted(self.site.directory.consult(&partners, stance))
            }
            Job::Digest { records, arrays } => Report::Digests(self.digest(&records, &arrays, cancelled)),
            Job::Verify(step) => {
                let problems =
                    self.site.directory.open_step(&step).map(|stored| stored.check(Depth::Contents));
                Report::Finished(
                    problems.and_then(|problems| problems.into_iter().next().map_or(Ok(()), Err)),
                )
            }
            Job::Open(claim) => Report::Opened(self.open(claim)),
            Job::Drain { changes, sources, tables, files, servers } => {
                Report::Drained(self.drain(&changes, &sources, &tables, &files, &servers, cancelled))
            }
            Job::Resign => Report::Finished(self.resign()),
        }
    }

    fn open(&self, claim: Claim) -> Result<Option<Opening>> {
        let Some((epoch, opening)) = self.site.directory.claim(&self.card, claim)? else { return Ok(None) };
        let heartbeat = Heartbeat::start(epoch.heart(), self.site.settings.failure_timeout());
        *lock(&self.epoch) = Some(epoch);
        let heartbeat = heartbeat.inspect_err(|_| drop(self.resign()))?;
        *lock(&self.heartbeat) = Some((opening.epoch, heartbeat));
        Ok(Some(opening))
    }

    /// If this fails, a successor on another node merely waits for the heartbeat.
    pub fn resign(&self) -> Result<()> {
        let heartbeat = lock(&self.heartbeat).take();
        drop(heartbeat);
        lock(&self.epoch).take().map_or(Ok(()), Epoch::end)
    }

    /// A file that cannot be opened just now is no damage.
    fn check(&self, records: &[StoredRecord]) -> Vec<(usize, millpond_model::Error)> {
        let mut reader = Records::new(&self.pool, &self.files);
        let damage = |(position, record): (usize, &StoredRecord)| {
            let error = reader.visit(record, 0, record.len, &mut |_| {}).err()?;
            (error.kind() == ErrorKind::Corrupt).then_some((position, error))
        };
        records.iter().enumerate().filter_map(damage).collect()
    }

    pub fn reader(&self, cancelled: &Arc<AtomicBool>) -> Reader<'_> {
        Reader::new(Some(Records::new(&self.pool, &self.files)), Some(&self.dialler), cancelled.clone())
    }

    /// Where records can be read, while the loan lasts.
    pub fn origins<'a>(
        &self,
        records: impl Iterator<Item = &'a Located> + Clone,
    ) -> Result<(Vec<Origin>, Borrowed<'_>)> {
        let mut borrowed = self.caller.borrow(records.clone().map(|record| record.id).collect())?;
        let origin = |(record, here): (&Located, _)| {
            let mut located = record.clone();
            located.holders.retain(|holder| holder.buffer != self.card.buffer);
            Origin { here, located }
        };
        Ok((records.zip(std::mem::take(&mut borrowed.places)).map(origin).collect(), borrowed))
    }

    fn digest(
        &self,
        records: &[Located],
        arrays: &[Vec<Piece>],
        cancelled: &Arc<AtomicBool>,
    ) -> Result<Vec<u128>> {
        let ((origins, _loan), mut reader) = (self.origins(records.iter())?, self.reader(cancelled));
        let digest = |pieces: &Vec<Piece>| {
            let mut hash = xxhash_rust::xxh3::Xxh3::new();
            for piece in pieces {
                reader.visit(&origins[piece.record as usize], piece.offset, piece.len, &mut |bytes| {
                    hash.update(bytes)
                })?;
            }
            Ok(hash.digest128())
        };
        arrays.iter().map(digest).collect()
    }

    fn fetch(
        &self,
        record: RecordId,
        len: u64,
        from: &[Peer],
        into: Place,
        cancelled: &Arc<AtomicBool>,
    ) -> Received {
        let mut worst = Received::Unreachable;
        for &source in from {
            let mut unwritable = None;
            let read = self.dialler.read(source, record, 0, len, cancelled, |parcel| {
                self.take_in(parcel, len, into, &mut unwritable)
            });
            match received(read, unwritable) {
                Received::Unreachable => {}
                Received::Damaged => worst = Received::Damaged,
                ended => return ended,
            }
        }
        worst
    }

    /// Reads a whole record into its place. A failure of the file is also left in `unwritable`.
    pub fn take_in(
        &self,
        parcel: &mut Parcel,
        len: u64,
        into: Place,
        unwritable: &mut Option<millpond_model::Error>,
    ) -> Result<()> {
        match into {
            Place::Memory { offset } => self.pool.fill(Extent { offset, len }, |out| parcel.read(out)),
            Place::File { tier, file, .. } => {
                let filed = self.files.create(tier, file, len, |file| {
                    let mut buffer = vec![0; FILING_BYTES.min(len as usize)];
                    for start in (0..len as usize).step_by(FILING_BYTES) {
                        let part = &mut buffer[..FILING_BYTES.min(len as usize - start)];
                        if let Err(error) = parcel.read(part) {
                            return Ok(Err(error));
                        }
                        file.write_all(part)?;
                    }
                    Ok(Ok(()))
                });
                filed.inspect_err(|error| *unwritable = Some(error.clone()))?
            }
        }
    }
}

pub(crate) fn received(checksums: Result<Vec<u32>>, unwritable: Option<millpond_model::Error>) -> Received {
    match (checksums, unwritable) {
        (Ok(checksums), _) => Received::Whole(checksums),
        (_, Some(error)) => Received::Unwritable(error),
        (Err(error), _) if error.kind() == ErrorKind::Corrupt => Received::Damaged,
        _ => Received::Unreachable,
    }
}
