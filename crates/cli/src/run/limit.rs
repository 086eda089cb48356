//! Watches the job's time limit, which Slurm may change while it runs.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use millpond::{
    Error, Result,
    admin::Settings,
    deadline::{self, STOP_FILE_VARIABLE},
};
use rustix::process::{Signal, getpid, kill_process};

use super::haste::Haste;
use crate::{
    args::Target,
    launch::{folder::Folder, slurm},
    output,
    preload::Variables,
    serve::spawn,
};

/// The controller serves a whole cluster, so it is asked seldom.
const LOOK_PERIOD_MAX: Duration = Duration::from_secs(300);
const LOOK_PERIOD_MIN: Duration = Duration::from_secs(2);

pub struct Limit {
    _folder: Folder,
    is_near: Arc<AtomicBool>,
}

struct Watch {
    job: Option<slurm::Job>,
    given: Option<SystemTime>,
    end: SystemTime,
    margin: Duration,
    file: PathBuf,
}

impl Limit {
    /// `None` if there is none. Tells the program where to find it.
    pub fn watch(store: &Target, haste: &Haste, variables: &mut Variables) -> Result<Option<Self>> {
        let (settings, job): (Settings, _) = (store.full_settings(), slurm::Job::current());
        let given = settings.time_limit.map(|limit| SystemTime::now() + limit);
        let slurms =
            job.as_ref().and_then(slurm::Job::standing).map_or_else(deadline::end_by_slurm, |now| now.end);
        let Some(end) = given.into_iter().chain(slurms).min() else { return Ok(None) };
        let (folder, is_near) = (Folder::new(&store.dir)?, Arc::new(AtomicBool::new(false)));
        let (margin, file) = (deadline::margin(&settings, until(end)), folder.path().join("stop"));
        if margin >= until(end) {
            output::note("warning: stop_margin is longer than the time that the job has left");
        }
        variables.insert(STOP_FILE_VARIABLE.into(), file.clone().into());
        let watch = Watch { job, given, end, margin, file };
        watch.publish()?;
        let (haste, near) = (haste.clone(), is_near.clone());
        spawn(move || watch.run(&haste, &near))?;
        Ok(Some(Self { _folder: folder, is_near }))
    }

    /// It is too late for another attempt.
    pub fn is_near(&self) -> bool {
        self.is_near.load(Ordering::Relaxed)
    }
}

impl Watch {
    fn publish(&self) -> Result<()> {
        deadline::write_stop_file(&self.file, self.end - self.margin)
            .map_err(|cause| Error::io(format_args!("cannot write {}", self.file.display()), cause))
    }

    fn run(mut self, haste: &Haste, is_near: &AtomicBool) {
        self.sleep_until(self.margin);
        is_near.store(true, Ordering::Relaxed);
        haste.begin(&format!("the time limit is in {} s", until(self.end).as_secs_f64().round()));
        // The other half is for the program's end and the last drain.
        self.sleep_until(self.margin / 2);
        let _ = kill_process(getpid(), Signal::TERM);
    }

    fn sleep_until(&mut self, before_end: Duration) {
        while let left = until(self.end - before_end)
            && !left.is_zero()
        {
            std::thread::sleep((left / 2).clamp(LOOK_PERIOD_MIN, LOOK_PERIOD_MAX).min(left));
            let Some(standing) = self.job.as_ref().and_then(slurm::Job::standing) else { continue };
            let unlimited = SystemTime::now() + millpond_model::units::FOREVER;
            let end = self.given.into_iter().chain(standing.end).min().unwrap_or(unlimited);
            // Slurm counts whole seconds.
            if end > self.end + LOOK_PERIOD_MIN || end + LOOK_PERIOD_MIN < self.end {
                self.end = end;
                self.publish().unwrap_or_else(output::error);
            }
        }
    }
}

fn until(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::now()).unwrap_or_default()
}
