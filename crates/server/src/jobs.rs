//! Carries out the node's jobs on the pool and the directory.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use millpond_archive::{Depth, Directory, Epoch, StepSource};
use millpond_log::{ArrayViewMut, Pool, Records};
use millpond_model::{Error, ErrorKind, Region, Result, Serial, StepKey, StepMeta, StoredRecord, bail};
use millpond_protocol::{
    journal::Change,
    node::{Drained, Job, Report, Source},
    vote::Piece,
};

pub(crate) struct Storage {
    pub pool: Pool,
    pub overflow_dir: PathBuf,
    pub directory: Directory,
    pub epoch: Mutex<Epoch>,
}

impl Storage {
    pub fn run(&self, job: Job, cancelled: &AtomicBool) -> Report {
        match job {
            Job::Grow(extent) => Report::Finished(self.pool.grow(extent)),
            Job::Checksum(extent) => Report::Checksums(self.pool.checksums(extent)),
            Job::Digest { records, arrays } => {
                Report::Digests(arrays.iter().map(|pieces| self.digest(&records, pieces)).collect())
            }
            Job::Verify { records: Some(records), .. } => {
                let mut reader = self.records();
                Report::Finished(
                    records.iter().try_for_each(|record| reader.visit(record, 0, record.len, &mut |_| {})),
                )
            }
            Job::Verify { step, records: None } => {
                let problems = self.directory.open_step(&step).map(|stored| stored.check(Depth::Contents));
                Report::Finished(
                    problems.and_then(|problems| problems.into_iter().next().map_or(Ok(()), Err)),
                )
            }
            Job::Overflow { file, records } => {
                Report::Finished(millpond_log::write_overflow(&self.pool, &self.overflow_dir, file, &records))
            }
            Job::RemoveFile(file) => {
                let path = self.overflow_dir.join(file.to_string());
                Report::Finished(
                    std::fs::remove_file(&path).map_err(|cause| Error::io(path.display(), cause)),
                )
            }
            Job::Drain { changes, sources } => Report::Drained(self.drain(&changes, sources, cancelled)),
        }
    }

    fn records(&self) -> Records<'_> {
        Records::new(&self.pool, &self.overflow_dir)
    }

    fn digest(&self, records: &[StoredRecord], pieces: &[Piece]) -> Result<u128> {
        let (mut hash, mut reader) = (xxhash_rust::xxh3::Xxh3::new(), self.records());
        for piece in pieces {
            reader.visit(&records[piece.record as usize], piece.offset, piece.len, &mut |bytes| {
                hash.update(bytes)
            })?;
        }
        Ok(hash.digest128())
    }

    fn drain(
        &self,
        changes: &[Change],
        sources: BTreeMap<Serial, Source>,
        cancelled: &AtomicBool,
    ) -> Drained {
        let mut steps = BufferedSteps { reader: self.records(), sources, cancelled, damaged: None };
        let mut epoch = self.epoch.lock().expect("a panic ends the server");
        match (epoch.commit(changes, &mut steps), steps.damaged) {
            (Ok(()), _) => Drained::Journaled { unfinished: epoch.has_unfinished() },
            (Err(error), Some(step)) => Drained::Damaged(step, error),
            (Err(error), None) if error.kind() == ErrorKind::Interrupted => Drained::Cancelled,
            (Err(error), None) => Drained::Failed(error),
        }
    }
}

struct BufferedSteps<'a> {
    reader: Records<'a>,
    sources: BTreeMap<Serial, Source>,
    cancelled: &'a AtomicBool,
    damaged: Option<StepKey>,
}

impl StepSource for BufferedSteps<'_> {
    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>> {
        Ok(self.sources[&step.serial].manifest.meta.clone())
    }

    fn read(&mut self, step: &StepKey, variable: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) {
            bail!(Interrupted, "the drain of {step} was cancelled");
        }
        let Source { manifest, records } = &self.sources[&step.serial];
        let mut out = ArrayViewMut::from_bytes(out, manifest.meta.variables[variable].dtype, &region.count)?;
        if let Some(fill) = manifest.fill_for(variable, region) {
            out.fill(fill);
        }
        let copied = manifest.plan(variable, region, |fetch| {
            self.reader.copy(&records[fetch.record], fetch.from_byte, fetch.len, &mut out, fetch.to_byte)
        });
        copied.inspect_err(|error| self.damaged = (error.kind() == ErrorKind::Corrupt).then(|| step.clone()))
    }
}

/// For a journal record that publishes nothing.
pub(crate) struct NoSteps;

impl StepSource for NoSteps {
    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>> {
        unreachable!("{step} is not in this record")
    }

    fn read(&mut self, step: &StepKey, _: usize, _: &Region, _: &mut [u8]) -> Result<()> {
        unreachable!("{step} is not in this record")
    }
}
