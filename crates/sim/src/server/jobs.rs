//! Carries out a server's jobs, each on a thread of its own that starts late and reports late.

use std::{
    cell::Cell,
    hash::{DefaultHasher, Hasher},
    rc::Rc,
    time::Duration,
};

use millpond_archive::{Depth, Fs};
use millpond_model::{Error, ErrorKind, Extent, Place, Result, StoredRecord, Tier, bail};
use millpond_protocol::{
    journal::{Card, Change},
    node::{Claim, Job, JobId, Located, Opening, Received, Report, Survey},
    vote::Piece,
};

use super::Shared;
use crate::{
    FAILURE_TIMEOUT, Point, Probe,
    check::User,
    pool::{checksums, in_memory},
};

impl Shared {
    pub(super) fn begin_job(self: &Rc<Self>, id: JobId, job: Job) {
        let extents = match &job {
            Job::Grow(extent) | Job::Checksum(extent) => vec![*extent],
            Job::Check(records) | Job::Move { records, .. } => in_memory(records),
            &Job::Intake { len, into: Place::Memory { offset }, .. } => {
                self.process.world.check(self.log.pool.borrow().uses.take_in(Extent { offset, len }));
                vec![Extent { offset, len }]
            }
            _ => Vec::new(),
        };
        self.log.pool.borrow_mut().uses.add(User::Job(id), extents);
        let (shared, cancelled, (given, done)) =
            (self.clone(), Rc::new(Cell::new(false)), self.epoch_jobs.get());
        self.running.borrow_mut().insert(id, cancelled.clone());
        let uses_epoch = matches!(job, Job::Open(_) | Job::Drain { .. } | Job::Resign);
        self.epoch_jobs.set((given + u64::from(uses_epoch), done));
        let pulled = match &job {
            Job::Intake { record, from, .. } if from.is_empty() => Some(*record),
            _ => None,
        };
        self.expected.borrow_mut().extend(pulled.map(|record| (record, None)));
        self.process.world.spawn(Some(&self.process), async move {
            let (process, world) = (&shared.process, &shared.process.world);
            let deadline = world.now() + FAILURE_TIMEOUT / 2;
            let awaits_client = || pulled.is_some_and(|record| shared.expected.borrow()[&record].is_none());
            while (uses_epoch && shared.epoch_jobs.get().1 < given)
                || (awaits_client() && world.now() < deadline && !cancelled.get())
            {
                world.sleep(Duration::from_millis(3)).await;
            }
            world.dawdle(world.setup.job_delay_max).await;
            let report = process.io(|| shared.work(&job, &cancelled)).await;
            shared.epoch_jobs.update(|(given, done)| (given, done + u64::from(uses_epoch)));
            shared.log.pool.borrow_mut().uses.remove(User::Job(id));
            world.dawdle(world.setup.job_delay_max).await;
            match (&job, &report) {
                (Job::Checksum(_) | Job::Survey { .. } | Job::Digest { .. } | Job::RollCall, _)
                | (_, Report::Received(Received::Whole(_))) => {}
                (Job::Drain { changes, .. }, _) => {
                    trace!(process, "drain of {}: {report:?}", describe(changes))
                }
                (Job::Open(claim), Report::Opened(Ok(Some(opening)))) => {
                    trace!(process, "wins epoch {} by {claim:?}", opening.epoch)
                }
                (job, _) => trace!(process, "{}: {report:?}", crate::client::brief(job)),
            }
            shared.running.borrow_mut().remove(&id);
            shared.reports.borrow_mut().push((id, report));
            world.ring(shared.bell);
        });
    }

    fn work(&self, job: &Job, cancelled: &Cell<bool>) -> Report {
        let world = &self.process.world;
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
            Job::Check(records) => {
                let damage =
                    |(position, record)| Some((position, self.log.read(&world.disk.borrow(), record).err()?));
                Report::Checked(records.iter().enumerate().filter_map(damage).collect())
            }
            Job::Move { tier, file, records } => Report::Moved(self.move_out(*tier, *file, records)),
            Job::RemoveFile { tier, file } => {
                self.log.spilled.borrow_mut().remove(file);
                if *tier == Tier::Overflow {
                    let _ =
                        self.process.fs(|| None).remove_file(&self.log.overflow_dir.join(file.to_string()));
                }
                Report::Finished(Ok(()))
            }
            Job::Intake { record, len, from, into } => Report::Received(
                self.take_in(&Located { id: *record, len: *len, holders: from.clone() }, *into),
            ),
            // The server looks at every lock each time that it wakes.
            Job::RollCall => Report::Finished(Ok(())),
            Job::Survey { standby } => Report::Surveyed(self.survey(*standby)),
            Job::Consult(partners, stance) => Report::Consulted(
                self.process
                    .directory(self.process.fs(|| Some(Point::Consulting)))
                    .and_then(|own| own.consult(partners, *stance)),
            ),
            Job::Digest { records, arrays } => {
                Report::Digests(arrays.iter().map(|pieces| self.digest(records, pieces)).collect())
            }
            Job::Verify(step) => Report::Finished((|| {
                let stored = self.process.directory(self.process.fs(|| None))?.open_step(step)?;
                stored.check(Depth::Contents).pop().map_or(Ok(()), Err)
            })()),
            Job::Open(claim) => Report::Opened(self.open(*claim)),
            Job::Drain { changes, sources, tables, files, servers } => {
                Report::Drained(self.drain(changes, sources, tables, files, servers, cancelled))
            }
            Job::Resign => {
                self.heart.take();
                Report::Finished(self.epoch.take().map_or(Ok(()), |epoch| epoch.end()))
            }
        }
    }

    fn survey(&self, standby: bool) -> Result<Survey> {
        let world = &self.process.world;
        world.weather.steady.set(true);
        let survey = self
            .process
            .directory(world.disk.borrow().clone())
            .and_then(|directory| directory.survey(&Card { standby, ..self.card.clone() }));
        world.weather.steady.set(false);
        let mut survey = survey?;
        // On its own node, having the seat proves every other server dead.
        if let Some(epoch) = &mut survey.epoch {
            epoch.ended |= epoch.contact.as_ref().is_some_and(|contact| {
                contact.card.node == self.card.node && contact.card.server != self.card.server
            });
        }
        Ok(survey)
    }

    fn open(&self, claim: Claim) -> Result<Option<Opening>> {
        self.phase.set(Point::Starting);
        let Some((epoch, opening)) = self.directory.claim(&self.card, claim)? else { return Ok(None) };
        let world = &self.process.world;
        world.probe_if(!opening.waiters.is_empty(), Probe::WaiterAdmitted);
        world.probe_if(matches!(claim, Claim::Lead(..)) && world.setup.nodes > 1, Probe::RootChanged);
        self.phase.set(Point::Draining);
        self.heart.replace(Some((opening.epoch, epoch.heart())));
        self.epoch.replace(Some(epoch));
        Ok(Some(opening))
    }

    fn take_in(&self, record: &Located, into: Place) -> Received {
        let (world, mut damage) = (&self.process.world, false);
        let bytes = match self.expected.borrow_mut().remove(&record.id) {
            Some(pushed) => pushed,
            None => world.fetch(self.process.machine.index, record, &mut damage).ok(),
        };
        let Some(bytes) = bytes else {
            return if damage { Received::Damaged } else { Received::Unreachable };
        };
        world.probe(if record.holders.is_empty() { Probe::Pulled } else { Probe::Replicated });
        let history = world.history();
        let mut struck = history.commits.values().filter(|commit| commit.struck.contains(&self.log.id));
        world.probe_if(struck.any(|commit| commit.manifest.records.contains(&record.id)), Probe::Repaired);
        drop(history);
        match into {
            Place::Memory { offset } => {
                self.log.pool.borrow_mut().at(Extent { offset, len: record.len }).copy_from_slice(&bytes)
            }
            Place::File { tier, file, .. } => {
                if let Err(error) = self.write_file(tier, file, &bytes) {
                    return Received::Unwritable(error);
                }
            }
        }
        Received::Whole(checksums(&bytes))
    }

    fn move_out(&self, tier: Tier, file: u64, records: &[StoredRecord]) -> Result<Vec<u64>> {
        let (mut bytes, mut offsets) = (Vec::new(), Vec::new());
        for record in records {
            offsets.push(bytes.len() as u64);
            bytes.extend(self.log.read(&self.process.world.disk.borrow(), record)?);
        }
        self.write_file(tier, file, &bytes).map(|()| offsets)
    }

    fn write_file(&self, tier: Tier, file: u64, bytes: &[u8]) -> Result<()> {
        let world = &self.process.world;
        if tier == Tier::Spill && world.weather.spill_full.get().is_some() {
            world.probe(Probe::SpillFailed);
            bail!(Full, "the spill folder is full");
        } else if tier == Tier::Spill {
            world.probe(Probe::Spilled);
            self.log.spilled.borrow_mut().insert(file, bytes.to_vec());
            return Ok(());
        }
        let (fs, folder) = (self.process.fs(|| None), &self.log.overflow_dir);
        let (made, path) =
            (fs.stat(folder).map(drop).or_else(|_| fs.make_dir(folder)), folder.join(file.to_string()));
        let written = made.and_then(|()| fs.write_new(&path, bytes)).and_then(|()| fs.sync(&path));
        world.probe(if written.is_ok() { Probe::Overflow } else { Probe::OverflowFailed });
        written.map_err(|cause| Error::io("cannot overflow", cause))
    }

    fn digest(&self, records: &[Located], pieces: &[Piece]) -> Result<u128> {
        let mut bytes = Vec::new();
        for piece in pieces {
            let record = self.process.world.fetch(
                self.process.machine.index,
                &records[piece.record as usize],
                &mut false,
            )?;
            bytes.extend_from_slice(&record[piece.offset as usize..][..piece.len as usize]);
        }
        let mut hasher = DefaultHasher::new();
        hasher.write(&bytes);
        Ok(hasher.finish().into())
    }
}

fn describe(changes: &[Change]) -> String {
    let describe = |change: &Change| match change {
        Change::Stream { name, state } => format!("{name} is {:?}", state.flow),
        Change::Publish { step, .. } => format!("+{}/{}", step.stream, step.number),
        Change::Retract { step, .. } => format!("-{}/{}", step.stream, step.number),
        Change::Table(name, Some(entry)) => format!("{name} at cut {} with {:?}", entry.cut, entry.joints),
        other => crate::client::brief(other),
    };
    format!("[{}]", changes.iter().map(describe).collect::<Vec<_>>().join(", "))
}
