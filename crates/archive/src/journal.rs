//! The journal: one file per record, numbered from 1 without a gap.

use std::path::PathBuf;

use millpond_model::{ErrorKind, Result, ServerId, StoreId, bail, names};
use millpond_protocol::journal::{Change, Contents};
use serde::{Deserialize, Serialize};

use crate::{
    Directory, Disk,
    fs::{ATTEMPTS_MAX, Fs, FsExt},
    layout::{Layout, head_in, number_in},
    sealed::{self, FILE_BYTES_MAX},
};

/// The bounds on the records between two snapshots.
const RECORDS_MIN: u64 = 32;
const RECORDS_MAX: u64 = 1024;
/// Writing a record costs about as much as this many steps in a snapshot.
const STEPS_PER_RECORD: u64 = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub store: StoreId,
    pub number: u64,
    pub epoch: u64,
    pub server: ServerId,
    /// The oldest record that is still needed: the newest with a snapshot, or 1.
    pub base: u64,
    /// The contents before `changes`.
    pub snapshot: Option<Contents>,
    pub changes: Vec<Change>,
}

impl Record {
    /// The folder that exists until the record has been carried out.
    pub fn batch(&self, layout: &Layout) -> PathBuf {
        layout.staging(self.epoch, self.server).join(self.number.to_string())
    }
}

/// Where the step that the change at `index` writes waits in its batch.
pub(crate) fn staged_name(index: usize) -> String {
    format!("new-{index}")
}

/// What the journal said when it was last read.
#[derive(Clone, Debug)]
pub struct Journal<F: Fs = Disk> {
    directory: Directory<F>,
    contents: Contents,
    /// Without its snapshot.
    last: Option<Record>,
}

impl<F: Fs> Journal<F> {
    pub(crate) fn load(directory: Directory<F>) -> Result<Self> {
        let mut journal = Self { directory, contents: Contents::default(), last: None };
        journal.refresh()?;
        Ok(journal)
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    /// The number of the newest record. It grows whenever the contents change.
    pub fn position(&self) -> u64 {
        self.last.as_ref().map_or(0, |record| record.number)
    }

    /// Whether the newest record's renames are still to be made. The next epoch makes them.
    pub fn has_unfinished(&self) -> Result<bool> {
        let Directory { fs, layout, .. } = &self.directory;
        self.last.as_ref().map_or(Ok(false), |record| fs.exists(&record.batch(layout)))
    }

    /// Reads the records that have been added. `NotFound` if the store was removed or replaced.
    pub fn refresh(&mut self) -> Result<()> {
        let position = self.position();
        let read = read_steadily(&self.directory, |newest| {
            if newest < position {
                return Err(sealed::missing(&self.directory.layout.record(position)));
            }
            let mut records = Vec::new();
            for number in (position + 1..=newest).rev() {
                records.push(read_record(&self.directory, number)?);
                if records.last().is_some_and(|record| record.snapshot.is_some()) {
                    break;
                }
            }
            Ok(records)
        });
        self.directory.check_current()?;
        let records = read.map_err(|error| match error.kind() {
            ErrorKind::Corrupt => error.context("cannot read the store's journal").advise(
                "restore the file from a backup, or read the steps' folders with Zarr and start a new store",
            ),
            _ => error,
        })?;
        records.into_iter().rev().for_each(|record| self.push(record));
        Ok(())
    }

    pub(crate) fn last(&self) -> Option<&Record> {
        self.last.as_ref()
    }

    pub(crate) fn push(&mut self, mut record: Record) {
        if let Some(snapshot) = record.snapshot.take() {
            self.contents = snapshot;
        }
        record.changes.iter().for_each(|change| self.contents.apply(change));
        self.last = Some(record);
    }

    /// The record that would come next.
    pub(crate) fn draft(&self, epoch: u64, server: ServerId, changes: &[Change]) -> Record {
        let number = self.position() + 1;
        let base = self.last.as_ref().map_or(1, |record| record.base);
        let steps: u64 = self.contents.streams.values().map(|stream| stream.steps.len() as u64).sum();
        let due = number - base >= (steps / STEPS_PER_RECORD).clamp(RECORDS_MIN, RECORDS_MAX);
        Record {
            store: self.directory.id(),
            number,
            epoch,
            server,
            base: if due { number } else { base },
            snapshot: due.then(|| self.contents.clone()),
            changes: changes.to_vec(),
        }
    }
}

/// The only record that may not have been carried out yet.
pub(crate) fn newest_record<F: Fs>(directory: &Directory<F>) -> Result<Option<Record>> {
    read_steadily(directory, |newest| (newest > 0).then(|| read_record(directory, newest)).transpose())
}

/// Calls `read` with the number of the newest record. A record that is missing may only have been
/// compacted away, so a failure counts once the folder has stayed the same round it.
fn read_steadily<F: Fs, T>(directory: &Directory<F>, read: impl Fn(u64) -> Result<T>) -> Result<T> {
    let folder = directory.layout.journal();
    let mut names = directory.fs.names(&folder)?;
    for _ in 0..ATTEMPTS_MAX {
        // A head is proof that its record was written, so the loss of the newest ones shows too.
        let newest = names.iter().filter_map(|name| number_in(name).or_else(|| head_in(name))).max();
        let error = match newest.ok_or_else(|| sealed::missing(&folder)).and_then(&read) {
            Err(error) if error.kind() == ErrorKind::Corrupt => error,
            other => return other,
        };
        let earlier = std::mem::replace(&mut names, directory.fs.names(&folder)?);
        if earlier == names {
            return Err(error);
        }
    }
    bail!(Unavailable, "{} changes faster than it can be read; try again", folder.display())
}

fn read_record<F: Fs>(directory: &Directory<F>, number: u64) -> Result<Record> {
    let path = directory.layout.record(number);
    let bytes = directory.fs.read_file(&path, FILE_BYTES_MAX)?.ok_or_else(|| sealed::missing(&path))?;
    let record: Record = sealed::unseal(&path, &bytes)?;
    if record.store != directory.id() || record.number != number || record.base > number {
        return Err(sealed::damaged(&path, "it is another record, or another store's"));
    }
    let in_snapshot = record.snapshot.iter().flat_map(|contents| contents.streams.keys().map(String::as_str));
    for stream in record.changes.iter().filter_map(Change::stream).chain(in_snapshot) {
        names::check_stream(stream).map_err(|error| sealed::damaged(&path, error))?;
    }
    let in_snapshot = record.snapshot.iter().flat_map(|contents| contents.tables.keys().map(String::as_str));
    for table in record.changes.iter().filter_map(Change::table).chain(in_snapshot) {
        names::check_table(table).map_err(|error| sealed::damaged(&path, error))?;
    }
    Ok(record)
}
