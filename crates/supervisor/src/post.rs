//! What one supervisor's threads share.

use std::{
    ffi::OsString,
    fs::File,
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering::Relaxed},
};

use millpond_carrier::{Board, Mapping, Site, Track};
use millpond_log::Pace;
use millpond_model::{Error, Result};
use millpond_replay::Counts;
use rustix::fs::{FlockOperation, flock};

use crate::{
    Job,
    cuts::Cutter,
    records::{End, Member, ONLY, Records, Tally},
    together,
};

pub const FAILURE: u8 = 1;

pub struct Post {
    pub job: Job,
    pub rank: u32,
    pub member: Member,
    pub this_command: Vec<OsString>,
    pub records: Records,
    pub site: Arc<Site>,
    pub board: Arc<Mapping<Board>>,
    pub cutter: Mutex<Cutter>,
    pub counts: Mutex<Counts>,
    /// Locked while this process lives.
    pub presence: File,
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// False if it is taken and the operation does not wait.
pub fn lock(file: &File, operation: FlockOperation) -> Result<bool> {
    match rustix::io::retry_on_intr(|| flock(file, operation)) {
        Err(rustix::io::Errno::WOULDBLOCK) => Ok(false),
        locked => locked.map(|()| true).map_err(|cause| Error::io("cannot lock a file of the logs", cause)),
    }
}

pub fn note(message: impl std::fmt::Display) {
    let _ = rustix::io::write(std::io::stderr(), format!("millpond: {message}\n").as_bytes());
}

impl Post {
    /// Ends the job, unless it has ended. `run` shows the message.
    pub fn end(&self, status: u8, message: Option<String>) {
        if self.site.board.status().is_some() {
            return;
        }
        let end =
            End { status, message, is_early: status != 0 && together::is_starting(self).unwrap_or(false) };
        let first = self.records.replace(ONLY, None, &end).and_then(|_| self.records.get::<End>(ONLY));
        if first.is_err() {
            end.message.iter().for_each(|message| note(format_args!("error: {message}")));
        }
        self.site.board.end(first.ok().flatten().unwrap_or(end).status);
    }

    pub fn fail(&self, error: Error) {
        self.end(FAILURE, Some(format!("the supervisor of rank {}: {error}", self.rank)));
    }

    /// Another node runs this site's ranks now, or soon will. That is no failure of the job.
    pub fn abandon(&self) {
        self.site.board.end(0);
    }

    /// An error of `work` ends the job.
    pub fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let post = self.clone();
        let run = move || work(&post).unwrap_or_else(|error| post.fail_or_abandon(error));
        millpond_log::spawn(name, Pace::Prompt, run).map(drop)
    }

    pub fn fail_or_abandon(&self, error: Error) {
        if self.site.is_removed() && !self.site.plan.is_alone() { self.abandon() } else { self.fail(error) }
    }

    /// Before anything leaves the site.
    pub fn stabilize(&self) -> Result<()> {
        if self.site.plan.is_alone() || locked(&self.cutter).cut(&self.site, &self.records)? {
            return Ok(());
        }
        Err(self.taken_over())
    }

    pub fn taken_over(&self) -> Error {
        self.abandon();
        millpond_model::error!(Conflict, "another node has taken over")
    }

    pub fn store_tally(&self) -> Result<()> {
        let bytes = |track| self.site.tape(self.rank, track).map(|tape| tape.written());
        let tally = Tally {
            lives: self.board.lives.load(Relaxed),
            replay_nanos: self.board.replay_nanos.load(Relaxed),
            message_bytes: bytes(Track::Messages)?,
            event_bytes: bytes(Track::Events)?,
            mpi_bytes: self.board.mpi_bytes.load(Relaxed),
            counts: *locked(&self.counts),
        };
        self.records.put((self.rank, 0), &tally)
    }
}
