//! A request that a caller has made, and what the server holds for it.

use std::{sync::Arc, time::Duration};

use millpond_model::{Error, Result, error, names};
use millpond_protocol::{message::Answer, session::Ticket};

use crate::shared::Shared;

/// Dropping it withdraws the request, or releases the step that its answer named.
pub struct Asked {
    shared: Arc<Shared>,
    ticket: Ticket,
    /// Whether the server may be keeping anything for it.
    outstanding: bool,
}

#[derive(Debug)]
pub enum Reply {
    Answer(Answer),
    /// The servers have stopped, and the directory is all that there is.
    NoServer,
    /// The limit has passed, and the request still stands.
    NotYet,
}

pub fn unexpected(answer: &Answer) -> Error {
    error!(
        Corrupt,
        "the server's answer does not fit the request: {}",
        names::shorten(&format!("{answer:?}"))
    )
}

impl Asked {
    pub(crate) fn new(shared: &Arc<Shared>, ticket: Ticket) -> Self {
        Self { shared: shared.clone(), ticket, outstanding: true }
    }

    pub fn wait(&mut self, limit: Option<Duration>) -> Result<Reply> {
        let reply = self.shared.wait(limit, self.shared.interrupt, |state| {
            state.session.poll_answer(self.ticket).map(|result| {
                self.outstanding = matches!(
                    result,
                    Ok(Answer::Step(Some(_))
                        | Answer::Checkpoint(Some(_))
                        | Answer::Turned { step: Some(_), .. }
                        | Answer::Pinned(_)
                        | Answer::Located(_))
                );
                match result {
                    Err(_) if !state.session.is_attached() && state.search_failure.is_none() => {
                        Ok(Reply::NoServer)
                    }
                    result => result.map(Reply::Answer),
                }
            })
        });
        Ok(reply?.unwrap_or(Reply::NotYet))
    }
}

impl Drop for Asked {
    fn drop(&mut self) {
        if self.outstanding
            && let Ok(mut state) = self.shared.enter()
        {
            state.session.release(self.ticket);
            self.shared.flush(&mut state);
        }
    }
}
