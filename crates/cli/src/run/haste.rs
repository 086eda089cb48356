//! Drains while the program winds down, since SIGKILL may come at any moment, and keeps saying what that would lose.

use std::{
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use millpond::{
    Result,
    admin::{self, Inspection, units::format_bytes},
};

use crate::{args::Target, output};

const DRAIN_PERIOD: Duration = Duration::from_millis(500);
const REPORT_PERIOD: Duration = Duration::from_secs(5);
const PENDING: &str = "not drained yet";
const NAMED_MAX: usize = 12;

#[derive(Clone)]
pub struct Haste(Arc<Shared>);

struct Shared {
    store: Target,
    phase: Mutex<Phase>,
    changed: Condvar,
    has_begun: AtomicBool,
}

enum Phase {
    /// With the thread that drains meanwhile.
    Running(Option<JoinHandle<()>>),
    /// The last drain has taken over.
    Finishing,
    Over,
}

impl Haste {
    pub fn new(store: &Target) -> Self {
        Self(Arc::new(Shared {
            store: store.clone(),
            phase: Mutex::new(Phase::Running(None)),
            has_begun: AtomicBool::new(false),
            changed: Condvar::new(),
        }))
    }

    fn phase(&self) -> std::sync::MutexGuard<'_, Phase> {
        self.0.phase.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sleeps, and returns whether the phase still `is` so.
    fn lasts(&self, is: fn(&Phase) -> bool, period: Duration) -> bool {
        let waited = self.0.changed.wait_timeout_while(self.phase(), period, |phase| is(phase));
        is(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    /// Only the first call counts.
    pub fn begin(&self, reason: &str) {
        let mut phase = self.phase();
        if self.0.has_begun.swap(true, Ordering::Relaxed) {
            return;
        }
        output::note(format_args!("{reason}; draining"));
        let (drainer, teller) = (self.clone(), self.clone());
        let drain = move || {
            drainer.tell(PENDING);
            // The last drain reports a failure.
            while admin::drain(&drainer.0.store.dir, drainer.0.store.settings()).is_ok()
                && drainer.lasts(|phase| matches!(phase, Phase::Running(_)), DRAIN_PERIOD)
            {}
        };
        let is_running = matches!(*phase, Phase::Running(_));
        if is_running {
            *phase = Phase::Running(thread::Builder::new().spawn(drain).ok());
        }
        let _ = thread::Builder::new().spawn(move || {
            let mut period = if is_running { REPORT_PERIOD } else { Duration::ZERO };
            while teller.lasts(|phase| !matches!(phase, Phase::Over), period) {
                teller.tell(PENDING);
                period = REPORT_PERIOD;
            }
        });
    }

    /// Once the program has ended. True if there has been haste.
    pub fn hand_over(&self) -> bool {
        let phase = std::mem::replace(&mut *self.phase(), Phase::Finishing);
        self.0.changed.notify_all();
        if let Phase::Running(Some(drainer)) = phase {
            let _ = drainer.join();
        }
        self.0.has_begun.load(Ordering::Relaxed)
    }

    pub fn end(&self) {
        *self.phase() = Phase::Over;
        self.0.changed.notify_all();
    }

    /// Names what the directory lacks, if that is anything.
    pub fn tell(&self, heading: &str) {
        let Ok(mut names) = backlog(&self.0.store) else { return };
        let more = names.split_off(names.len().min(NAMED_MAX)).len();
        let more = if more > 0 { format!(", and {more} more") } else { String::new() };
        if !names.is_empty() {
            output::note(format_args!("{heading}: {}{more}", names.join(", ")));
        }
    }
}

/// Each stream's highest steps come first, since a restart would miss those.
fn backlog(store: &Target) -> Result<Vec<String>> {
    let store = Inspection::open(&store.dir, store.settings())?;
    let mut steps = Vec::new();
    for stream in store.list(None)? {
        let undrained = stream.steps.iter().rev().filter(|step| !step.drained).enumerate();
        steps.extend(undrained.map(|(age, step)| {
            (age, format!("step {} of {:?} ({})", step.number, stream.name, format_bytes(step.bytes)))
        }));
    }
    let files = store.files()?.into_iter().filter(|(_, file)| file.buffered);
    steps.extend(files.map(|(path, file)| (0, format!("the file {path:?} ({})", format_bytes(file.size)))));
    steps.sort_by_key(|(age, _)| *age);
    Ok(steps.into_iter().map(|(_, name)| name).collect())
}
