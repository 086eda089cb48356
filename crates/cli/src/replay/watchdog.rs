//! Open MPI 4's launcher can hang for good, with no rank left, after one has died while it connected.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use millpond::Result;
use millpond_supervisor::Vigil;
use rustix::process::{Pid, Signal, kill_process};

use crate::{output, serve, signals};

const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// Supervisors take two seconds to end their ranks.
const PATIENCE: Duration = Duration::from_secs(8);

/// It looks from a thread, since the store may be waiting for `run` to replace a server. That ends when this is dropped.
pub struct Watchdog {
    alarm: mpsc::Receiver<()>,
    _leash: mpsc::Sender<()>,
}

impl Watchdog {
    pub fn start(vigil: Vigil) -> Result<Self> {
        let ((sound, alarm), (_leash, leash)) = (mpsc::channel(), mpsc::channel());
        serve::spawn(move || {
            let lasts = |time| leash.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            while lasts(LOOK_PERIOD) {
                if vigil.has_ended_early().unwrap_or(false) && lasts(PATIENCE) {
                    let _ = sound.send(());
                    return signals::wake();
                }
            }
        })?;
        Ok(Self { alarm, _leash })
    }

    /// The launcher must not have been waited for, so that the id is still its own.
    pub fn kill_if_hung(&self, launcher: Pid) {
        if self.alarm.try_recv().is_ok() {
            output::note(format_args!(
                "the launcher is still there {PATIENCE:?} after its job failed; it is killed"
            ));
            let _ = kill_process(launcher, Signal::KILL);
        }
    }
}
