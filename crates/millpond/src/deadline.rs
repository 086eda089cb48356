//! When a program should stop, ahead of its job's time limit.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use millpond_model::Settings;

/// Names the file in which `millpond run` keeps the time to stop, in seconds since 1970. A limit can be raised.
pub const STOP_FILE_VARIABLE: &str = "MILLPOND_STOP_FILE";
const MARGIN_DEFAULT_MAX: Duration = Duration::from_secs(300);

/// How long before its end a job should stop that has this much time in all.
pub fn margin(settings: &Settings, span: Duration) -> Duration {
    settings.stop_margin.unwrap_or((span / 10).min(MARGIN_DEFAULT_MAX))
}

/// Slurm gives this from version 23.02 on.
pub fn end_by_slurm() -> Option<SystemTime> {
    from_seconds(&env::var("SLURM_JOB_END_TIME").ok()?)
}

pub fn write_stop_file(path: &Path, stop: SystemTime) -> io::Result<()> {
    let seconds = stop.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let draft = path.with_extension("draft");
    fs::write(&draft, format!("{seconds:.3}\n")).and_then(|()| fs::rename(draft, path))
}

fn from_seconds(text: &str) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(text.trim().parse().ok()?).ok()?)
}

pub(crate) struct Deadline {
    file: Option<PathBuf>,
    stop: Option<SystemTime>,
}

impl Deadline {
    /// A `time_limit` counts from `opened`.
    pub fn new(settings: &Settings, opened: SystemTime) -> Self {
        let end = settings.time_limit.map(|limit| opened + limit).into_iter().chain(end_by_slurm()).min();
        let stop = end.map(|end| end - margin(settings, end.duration_since(opened).unwrap_or_default()));
        let mut deadline = Self { file: env::var_os(STOP_FILE_VARIABLE).map(Into::into), stop };
        deadline.read();
        deadline
    }

    fn read(&mut self) {
        let read = |file| from_seconds(&fs::read_to_string(file).ok()?);
        self.stop = self.file.as_ref().and_then(read).or(self.stop);
    }

    /// `None` if there is no limit. Thousands of ranks ask, so the file is read again only once the time is `near`.
    pub fn left(&mut self, near: Duration) -> Option<Duration> {
        let left = |stop: SystemTime| stop.duration_since(SystemTime::now()).unwrap_or_default();
        if left(self.stop?) <= near {
            self.read();
        }
        self.stop.map(left)
    }
}
