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
use millpond_model::Result;
use millpond_protocol::node::{INTAKES_MAX, Job, JobId, MOVES_MAX, SMALL_BYTES_MAX};

use crate::{jobs::Storage, lender::Call};

const SMALL: &str = "millpond-small";
const CORES_MAX: usize = 8;

type Task = (JobId, Job, Arc<AtomicBool>);

pub(crate) struct Workers {
    storage: Arc<Storage>,
    /// How many threads of one kind may compute at once.
    cores: usize,
    /// By their threads' name.
    queues: BTreeMap<&'static str, Queue>,
    threads: Vec<JoinHandle<()>>,
    running: BTreeMap<JobId, (&'static str, Arc<AtomicBool>)>,
}

/// Its threads start as they are needed.
struct Queue {
    sender: Sender<Task>,
    tasks: Arc<Mutex<Receiver<Task>>>,
    threads: usize,
    unfinished: usize,
}

impl Workers {
    pub fn new(storage: Arc<Storage>) -> Self {
        // One core is left out, for a rank that is still copying while records are summed and copied.
        let cores = std::thread::available_parallelism().map_or(1, |all| all.get() - 1).clamp(1, CORES_MAX);
        Self { storage, cores, queues: BTreeMap::new(), threads: Vec::new(), running: BTreeMap::new() }
    }

    pub fn run(&mut self, id: JobId, job: Job) -> Result<()> {
        let (name, threads_max) = match job {
            Job::Checksum(_) => ("millpond-check", self.cores),
            Job::Digest { .. } => ("millpond-digest", self.cores),
            Job::Grow(_) => ("millpond-grow", 1),
            Job::Check(_) | Job::Verify(_) => ("millpond-verify", 1),
            Job::Survey { .. } | Job::RemoveFile { .. } | Job::RollCall => ("millpond-files", 2),
            Job::Consult(..) => ("millpond-joint", 4),
            Job::Move { .. } => ("millpond-spill", MOVES_MAX),
            Job::Intake { len, .. } if len <= SMALL_BYTES_MAX => (SMALL, INTAKES_MAX),
            Job::Intake { .. } => ("millpond-intake", INTAKES_MAX.min(self.cores)),
            Job::Open(_) | Job::Drain { .. } | Job::Resign => ("millpond-drain", 1),
        };
        let queue = self.queues.entry(name).or_insert_with(|| {
            let (sender, tasks) = channel();
            Queue { sender, tasks: Arc::new(Mutex::new(tasks)), threads: 0, unfinished: 0 }
        });
        queue.unfinished += 1;
        if queue.threads < queue.unfinished.min(threads_max) {
            let (tasks, storage) = (queue.tasks.clone(), self.storage.clone());
            let next = move || tasks.lock().ok()?.recv().ok();
            let work = move || {
                while let Some((id, job, cancelled)) = next() {
                    let report = catch_unwind(AssertUnwindSafe(|| storage.run(job, &cancelled)));
                    storage
                        .caller
                        .call(report.map_or(Call::Panicked, |report| Call::Report(id, Box::new(report))));
                }
            };
            let pace = if name == SMALL { self.storage.pace() } else { Pace::Background };
            match millpond_log::spawn(name, pace, work) {
                Ok(thread) => {
                    self.threads.push(thread);
                    queue.threads += 1;
                }
                Err(error) if queue.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        let cancelled = Arc::<AtomicBool>::default();
        self.running.insert(id, (name, cancelled.clone()));
        queue.sender.send((id, job, cancelled)).expect("the queue holds its own receiver");
        Ok(())
    }

    pub fn cancel(&self, id: JobId) {
        if let Some((_, cancelled)) = self.running.get(&id) {
            cancelled.store(true, Ordering::Relaxed);
        }
    }

    pub fn finished(&mut self, id: JobId) {
        if let Some((name, _)) = self.running.remove(&id) {
            self.queues.entry(name).and_modify(|queue| queue.unfinished -= 1);
        }
    }
}

/// No job outlives the server, since a successor reuses the memory that it reads.
impl Drop for Workers {
    fn drop(&mut self) {
        self.running.keys().for_each(|&id| self.cancel(id));
        self.queues.clear();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
