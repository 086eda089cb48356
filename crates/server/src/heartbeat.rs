//! How servers that cannot see each other's locks tell life from death.

use std::{
    sync::{Arc, Mutex, mpsc},
    thread::JoinHandle,
    time::{Duration, Instant},
};

use millpond_archive::Heart;
use millpond_log::Pace;
use millpond_model::Result;

use millpond_protocol::node::BEAT_PERIOD_MAX;

use crate::Site;

/// Beats on its own thread, since a shared file system may stall.
pub(crate) struct Heartbeat {
    pulse: Arc<Pulse>,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

struct Pulse {
    heart: Heart,
    /// When the last beat began, or `None` once one has found the epoch over.
    last: Mutex<Option<Instant>>,
    lease: Duration,
}

impl Pulse {
    fn beat(&self) {
        let began = Instant::now();
        // A directory that cannot be written is no sign of a successor. The drain reports it.
        let alive = self.heart.beat().unwrap_or(true);
        let mut last = self.last.lock().expect("nothing panics under it");
        *last = last.filter(|_| alive).map(|last| last.max(began));
    }

    fn last(&self) -> Option<Instant> {
        *self.last.lock().expect("nothing panics under it")
    }
}

impl Heartbeat {
    pub fn start(heart: Heart, failure_timeout: Duration) -> Result<Self> {
        let pulse =
            Arc::new(Pulse { heart, last: Mutex::new(Some(Instant::now())), lease: failure_timeout / 2 });
        // The server may have stood still for long since it won the epoch.
        pulse.beat();
        let (stop, stopped) = mpsc::channel();
        let (own, period) = (pulse.clone(), (failure_timeout / 4).min(BEAT_PERIOD_MAX));
        let thread = millpond_log::spawn("millpond-heart", Pace::Prompt, move || {
            while stopped.recv_timeout(period) == Err(mpsc::RecvTimeoutError::Timeout) {
                own.beat();
            }
        })?;
        Ok(Self { pulse, thread: Some((stop, thread)) })
    }

    /// A server that was stopped for long looks before it answers anyone, since it may have been replaced.
    pub fn is_fenced(&self) -> bool {
        if self.pulse.last().is_some_and(|last| last.elapsed() > self.pulse.lease) {
            self.pulse.beat();
        }
        self.pulse.last().is_none()
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Watches the heartbeat of a server on another node, on this process's own clock.
#[derive(Default)]
pub struct Watch {
    seen: Option<((u64, u64), Instant)>,
}

impl Watch {
    /// Whether such a server is alive. `None` while it is too early to say.
    pub fn look(&mut self, site: &Site) -> Result<Option<bool>> {
        let Some(epoch) = site.directory.newest_epoch()?.filter(|epoch| site.is_remote(epoch)) else {
            return Ok(Some(false));
        };
        let now = (epoch.number, epoch.heartbeat);
        let patience = site.settings.failure_timeout().max(BEAT_PERIOD_MAX * 3);
        Ok(match self.seen {
            Some((before, since)) if before == now => (since.elapsed() > patience).then_some(false),
            _ => self.seen.replace((now, Instant::now())).map(|_| true),
        })
    }
}
