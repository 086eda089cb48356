//! The threads that run jobs. Each kind has its own queue, so a commit never waits behind a disk.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, Sender, channel},
    },
    thread::JoinHandle,
};

use millpond_log::Pace;
use millpond_model::{Result, error};
use millpond_protocol::node::{Job, JobId, Report};
use mio::Waker;

use crate::jobs::Storage;

const CHECKERS_MAX: usize = 8;
/// Checksumming this much takes less than waking a thread.
const INLINE_BYTES_MAX: u64 = 256 << 10;

type Task = (JobId, Job, Arc<AtomicBool>);

pub(crate) struct Workers {
    storage: Arc<Storage>,
    /// For checksums, growth, other work on files, and the drain.
    queues: Vec<Sender<Task>>,
    threads: Vec<JoinHandle<()>>,
    cancels: BTreeMap<JobId, Arc<AtomicBool>>,
    /// `None` for a job that panicked.
    reports: Receiver<Option<(JobId, Report)>>,
}

impl Workers {
    pub fn start(storage: Arc<Storage>, waker: Waker) -> Result<Self> {
        let (waker, (report, reports)) = (Arc::new(waker), channel());
        let mut workers =
            Self { storage, queues: Vec::new(), threads: Vec::new(), cancels: BTreeMap::new(), reports };
        // One core is left out, for the rank that is still copying when the others' records arrive.
        let checkers = std::thread::available_parallelism().map_or(1, |cores| cores.get() - 1);
        let checkers = checkers.clamp(1, CHECKERS_MAX);
        for (name, count) in
            [("millpond-check", checkers), ("millpond-grow", 1), ("millpond-files", 1), ("millpond-drain", 1)]
        {
            let (queue, tasks) = channel::<Task>();
            workers.queues.push(queue);
            let tasks = Arc::new(Mutex::new(tasks));
            for _ in 0..count {
                let (tasks, storage, report, waker) =
                    (tasks.clone(), workers.storage.clone(), report.clone(), waker.clone());
                let next = move || tasks.lock().ok()?.recv().ok();
                workers.threads.push(millpond_log::spawn(name, Pace::Background, move || {
                    while let Some((id, job, cancelled)) = next() {
                        let done = catch_unwind(AssertUnwindSafe(|| (id, storage.run(job, &cancelled))));
                        if report.send(done.ok()).is_err() || waker.wake().is_err() {
                            break;
                        }
                    }
                })?);
            }
        }
        Ok(workers)
    }

    /// Returns the report of a job that is too small to hand to a thread.
    pub fn run(&mut self, id: JobId, job: Job) -> Option<Report> {
        if matches!(job, Job::Checksum(extent) if extent.len <= INLINE_BYTES_MAX) {
            return Some(self.storage.run(job, &AtomicBool::new(false)));
        }
        let queue = match job {
            Job::Checksum(_) | Job::Digest { .. } => 0,
            Job::Grow(_) => 1,
            Job::Verify { .. } | Job::Overflow { .. } | Job::RemoveFile(_) => 2,
            Job::Drain { .. } => 3,
        };
        let cancelled = self.cancels.entry(id).or_default().clone();
        self.queues[queue].send((id, job, cancelled)).expect("workers last as long as their queues");
        None
    }

    pub fn cancel(&self, id: JobId) {
        if let Some(cancelled) = self.cancels.get(&id) {
            cancelled.store(true, Ordering::Relaxed);
        }
    }

    pub fn poll(&mut self) -> Result<Option<(JobId, Report)>> {
        let Ok(done) = self.reports.try_recv() else { return Ok(None) };
        let (id, report) =
            done.ok_or_else(|| error!(Unavailable, "the server stopped on an internal error"))?;
        self.cancels.remove(&id);
        Ok(Some((id, report)))
    }
}

/// No job outlives the server, since a successor reuses the memory that it reads.
impl Drop for Workers {
    fn drop(&mut self) {
        self.cancels.keys().for_each(|&id| self.cancel(id));
        self.queues.clear();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
