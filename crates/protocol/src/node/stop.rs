//! Closing and stopping. A server leaves its log behind unless the directory holds all of it.

use millpond_model::{Serial, error};

use super::{
    Ending, Node, Output,
    requests::{Served, Waiting},
};
use crate::{
    catalog::Command,
    message::{Answer, Request, Role},
};

#[derive(Default)]
pub(super) struct Stop {
    /// An embedded server does not stop before the process that started it has connected.
    pub had_keeper: bool,
    asked: bool,
    /// The newest commit, and how many drains had begun, when it began to stop.
    since: Option<(Serial, u64)>,
    done: bool,
}

impl Stop {
    pub fn is_final(&self) -> bool {
        self.done
    }
}

impl Node {
    /// For an embedded server this is undone by a keeper that arrives in time.
    pub(super) fn is_stopping(&self) -> bool {
        let settled = self.stop.had_keeper || self.now > self.config.failure_timeout;
        self.stop.asked || (self.config.embedded && settled && !self.anyone_open(Role::Keeper, None))
    }

    pub(super) fn ask_stop(&mut self) -> Served {
        if self.config.embedded {
            let pid = self.config.contact.pid;
            return Some(Err(error!(
                Conflict,
                "the server is embedded in process {pid}, and stops when its last writer closes"
            )));
        }
        self.stop.asked = true;
        None
    }

    pub(super) fn await_close(&mut self, position: usize) -> Served {
        let Waiting { client, .. } = self.waiting[position];
        let role = self.state.clients[&client].role;
        if !self.config.embedded || role == Role::Reader {
            Some(Ok(Answer::Done))
        } else if self.is_stopping() {
            None
        } else if role == Role::Writer && !self.anyone_open(Role::Writer, Some(client)) {
            self.await_drain(position, None)
        } else {
            Some(Ok(Answer::Done))
        }
    }

    pub(super) fn wind_down(&mut self) -> Option<()> {
        if !self.is_stopping() {
            self.stop.since = None;
            return Some(());
        }
        let Some((serial, drains_begun)) = self.stop.since else {
            self.stop.since = Some((self.catalog().serial, self.drain.begun));
            self.drain.hurry();
            // Old steps that waited for a reader's hold go now.
            self.drain.changed.extend(self.state.replica.catalog.streams.keys().cloned());
            self.stirred = true;
            return Some(());
        };
        if let Some(error) = self.drain.failure_after(drains_begun) {
            let kept = format!(
                "the buffer is kept in {}: run `millpond drain` on this node",
                self.config.contact.folder.display()
            );
            self.end(Ending::Keep(Err(error.advise(kept))));
        } else if self.anyone_open(Role::Keeper, None) {
            if self.drain.has_all_reached(serial) {
                self.end(Ending::Keep(Ok(())));
            }
        } else if self.state.pending.is_empty() && self.catalog().lanes.is_empty() {
            if self.catalog().deserted_streams().next().is_some() {
                return self.propose(Command::GiveUp);
            }
            self.drain.changed.append(&mut self.drain.moved);
            if self.drain.is_idle() && !self.stirred {
                self.end(Ending::Retire);
            }
        }
        Some(())
    }

    fn end(&mut self, ending: Ending) {
        self.stop.done = true;
        let result = match &ending {
            Ending::Retire => Ok(()),
            Ending::Keep(result) => result.clone(),
        };
        self.outputs.push_back(Output::Stop(ending));
        for Waiting { client, id, request, .. } in std::mem::take(&mut self.waiting) {
            if matches!(*request, Request::Close { .. } | Request::Stop) {
                self.reply(client, id, result.clone().map(|()| Answer::Done));
            }
        }
    }
}
