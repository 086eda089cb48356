//! Carries out a server's jobs, each on a thread of its own that starts late and reports late.

use std::{
    cell::Cell,
    collections::BTreeMap,
    hash::{DefaultHasher, Hasher},
    rc::Rc,
    sync::Arc,
};

use millpond_archive::{Depth, Fs, StepSource};
use millpond_model::{
    Error, ErrorKind, Place, Region, Result, Serial, StepKey, StepMeta, StoredRecord, bail,
};
use millpond_protocol::{
    journal::Change,
    node::{Drained, Job, JobId, Report, Source},
    vote::Piece,
};

use super::Shared;
use crate::{
    Probe,
    check::User,
    pool::{Records, checksums, in_memory},
};

/// The source of a journal record that publishes nothing.
pub(super) struct NoSteps;

impl StepSource for NoSteps {
    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>> {
        unreachable!("{step} is not published")
    }

    fn read(&mut self, step: &StepKey, _: usize, _: &Region, _: &mut [u8]) -> Result<()> {
        unreachable!("{step} is not published")
    }
}

struct Steps<'a> {
    records: Records<'a>,
    sources: &'a BTreeMap<Serial, Source>,
    cancelled: &'a Cell<bool>,
    damaged: Option<StepKey>,
}

impl StepSource for Steps<'_> {
    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>> {
        Ok(self.sources[&step.serial].manifest.meta.clone())
    }

    fn read(&mut self, step: &StepKey, variable: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        if self.cancelled.get() {
            bail!(Interrupted, "the drain was cancelled");
        }
        let read = self.records.read(&self.sources[&step.serial], variable, region, out);
        read.inspect_err(|error| self.damaged = (error.kind() == ErrorKind::Corrupt).then(|| step.clone()))
    }
}

impl Shared {
    pub(super) fn begin_job(self: &Rc<Self>, id: JobId, job: Job) {
        let extents = match &job {
            Job::Grow(extent) | Job::Checksum(extent) => vec![*extent],
            Job::Digest { records, .. } | Job::Overflow { records, .. } => in_memory(records),
            Job::Verify { records, .. } => in_memory(records.as_deref().unwrap_or_default()),
            Job::Drain { sources, .. } => {
                sources.values().flat_map(|source| in_memory(&source.records)).collect()
            }
            Job::RemoveFile(_) => Vec::new(),
        };
        self.log.pool.borrow_mut().uses.add(User::Job(id), extents);
        let (shared, cancelled) = (self.clone(), Rc::new(Cell::new(false)));
        self.running.borrow_mut().insert(id, cancelled.clone());
        self.process.world.spawn(Some(&self.process), async move {
            let (process, world) = (&shared.process, &shared.process.world);
            world.dawdle(world.setup.job_delay_max).await;
            let report = process.io(|| shared.work(&job, &cancelled)).await;
            shared.log.pool.borrow_mut().uses.remove(User::Job(id));
            world.dawdle(world.setup.job_delay_max).await;
            match (&job, &report) {
                (Job::Checksum(_), _) => {}
                (Job::Drain { changes, .. }, _) => {
                    trace!(process, "drain of {}: {report:?}", describe(changes))
                }
                (Job::Verify { step, .. }, _) => trace!(process, "verify of {step}: {report:?}"),
                (Job::Digest { .. }, _) => trace!(process, "digest done"),
                (job, _) => trace!(process, "{job:?}: {report:?}"),
            }
            shared.running.borrow_mut().remove(&id);
            shared.reports.borrow_mut().push((id, report));
            world.ring(shared.bell);
        });
    }

    fn work(&self, job: &Job, cancelled: &Cell<bool>) -> Report {
        let world = &self.process.world;
        let records = || self.records(self.process.fs(|| None));
        match job {
            Job::Grow(extent) if world.weather.memory_room.get().is_some_and(|room| extent.end() > room) => {
                world.probe(Probe::GrowthFailed);
                Report::Finished(Err(Error::new(ErrorKind::Full, "the memory folder is full")))
            }
            Job::Grow(extent) => {
                world.probe_if(extent.offset > 0, Probe::GrewAgain);
                self.log.pool.borrow_mut().grow(*extent);
                Report::Finished(Ok(()))
            }
            Job::Checksum(extent) => Report::Checksums(checksums(self.log.pool.borrow_mut().at(*extent))),
            Job::Digest { records: stored, arrays } => {
                let records = records();
                Report::Digests(arrays.iter().map(|pieces| digest(&records, stored, pieces)).collect())
            }
            Job::Verify { records: Some(stored), .. } => {
                let records = records();
                Report::Finished(stored.iter().try_for_each(|record| records.verified(record).map(drop)))
            }
            Job::Verify { step, records: None } => Report::Finished((|| {
                let stored = self.process.directory(self.process.fs(|| None))?.open_step(step)?;
                stored.check(Depth::Contents).pop().map_or(Ok(()), Err)
            })()),
            Job::Overflow { file, records: stored } => {
                let written = overflow(&records(), *file, stored);
                world.probe(if written.is_ok() { Probe::Overflow } else { Probe::OverflowFailed });
                Report::Finished(written)
            }
            Job::RemoveFile(file) => {
                let Records { fs, overflow_dir, .. } = records();
                Report::Finished(
                    fs.remove_file(&overflow_dir.join(file.to_string())).map_err(|e| Error::io("remove", e)),
                )
            }
            Job::Drain { changes, sources } => Report::Drained(
                self.drain(changes, Steps { records: records(), sources, cancelled, damaged: None }),
            ),
        }
    }

    fn drain(&self, changes: &[Change], mut steps: Steps) -> Drained {
        let mut epoch = self.epoch.borrow_mut();
        let epoch = epoch.as_mut().expect("the epoch outlasts the jobs");
        let (drained, probe) = match (epoch.commit(changes, &mut steps), steps.damaged) {
            (Ok(()), _) if epoch.has_unfinished() => {
                (Drained::Journaled { unfinished: true }, Some(Probe::DrainUnfinished))
            }
            (Ok(()), _) => {
                let mut records = steps.sources.values().flat_map(|source| &source.records);
                let overflowed = records.any(|record| matches!(record.place, Place::Overflow { .. }));
                (Drained::Journaled { unfinished: false }, overflowed.then_some(Probe::DrainFromOverflow))
            }
            (Err(error), _) if error.kind() == ErrorKind::Interrupted => {
                (Drained::Cancelled, Some(Probe::DrainCancelled))
            }
            (Err(error), Some(step)) if error.kind() == ErrorKind::Corrupt => {
                (Drained::Damaged(step, error), Some(Probe::DrainFoundDamage))
            }
            (Err(error), _) => (Drained::Failed(error), Some(Probe::DrainFailed)),
        };
        probe.into_iter().for_each(|probe| self.process.world.probe(probe));
        drained
    }
}

fn digest(records: &Records, stored: &[StoredRecord], pieces: &[Piece]) -> Result<u128> {
    let mut bytes = Vec::new();
    for piece in pieces {
        let record = records.verified(&stored[piece.record as usize])?;
        bytes.extend_from_slice(&record[piece.offset as usize..][..piece.len as usize]);
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes);
    Ok(hasher.finish().into())
}

fn overflow(records: &Records, file: u64, stored: &[StoredRecord]) -> Result<()> {
    let (fs, path) = (&records.fs, records.overflow_dir.join(file.to_string()));
    let bytes = stored.iter().map(|record| records.unverified(record)).collect::<Result<Vec<_>>>()?.concat();
    let made = fs.stat(&records.overflow_dir).map(drop).or_else(|_| fs.make_dir(&records.overflow_dir));
    let _ = fs.remove_file(&path);
    made.and_then(|()| fs.write_new(&path, &bytes)).and_then(|()| fs.sync(&path)).map_err(|cause| {
        let _ = fs.remove_file(&path);
        Error::io("cannot overflow", cause)
    })
}

fn describe(changes: &[Change]) -> String {
    let describe = |change: &Change| match change {
        Change::Stream { name, state } => format!("{name} is {:?}", state.flow),
        Change::Publish { step, .. } => format!("+{}/{}", step.stream, step.number),
        Change::Retract { step, .. } => format!("-{}/{}", step.stream, step.number),
        other => format!("{other:?}"),
    };
    format!("[{}]", changes.iter().map(describe).collect::<Vec<_>>().join(", "))
}
