//! Claiming steps, and removing them.

use std::time::Duration;

use millpond_client::Claimed;
use millpond_log::lock;
use millpond_model::{Error, ErrorKind, Result};
use millpond_protocol::deal::Deed;

use super::{Branch, Transaction};
use crate::{Step, Stream, replay};

/// How to claim a step.
#[derive(Clone, Debug, Default)]
pub struct Claim {
    name: Option<String>,
    until_finish: bool,
    timeout: Option<Duration>,
}

impl Claim {
    pub fn new() -> Self {
        Self::default()
    }

    /// Claimants of one name share the steps, and each name gets them all. The default is `default`.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Goes on past the writers' close, until the stream is finished.
    pub fn until_finish(self, until_finish: bool) -> Self {
        Self { until_finish, ..self }
    }

    /// The longest wait for a step.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

impl Transaction {
    /// A claimant that stalled finds the result of the one that took over. That is no mistake of the program's.
    pub(super) fn lost_claim(&self) -> Option<Error> {
        self.branches().iter().find_map(|branch| {
            let claiming = lock(&branch.last_claim).clone()?;
            branch.part.check_claim(&claiming).err().filter(|error| error.kind() == ErrorKind::Aborted)
        })
    }

    /// Waits for the oldest step that claimants of this name have not had and that none of them has now. `None`
    /// when the stream has ended and all its steps are dealt with.
    ///
    /// The commit marks the step done. If the transaction aborts, or a member dies or falls silent, another gets it.
    pub fn claim(&self, stream: &Stream, options: &Claim) -> Result<Option<Step>> {
        stream.store().writer()?;
        let (branch, name) =
            (self.branch_in(&stream.store().access)?, options.name.as_deref().unwrap_or("default"));
        let claim = || self.claim_in(&branch, stream, name, options);
        match replay::enter(format_args!("claim() on {:?}", stream.name())) {
            Some(call) => {
                replay::reads::claim(&call, &branch.access, claim, |step| branch.part.claim_again(name, step))
            }
            None => claim(),
        }
    }

    fn claim_in(
        &self,
        branch: &Branch,
        stream: &Stream,
        name: &str,
        options: &Claim,
    ) -> Result<Option<Step>> {
        let claimed = branch.part.claim(stream.name(), name, options.until_finish, options.timeout)?;
        let Some(Claimed { step, hold, claiming }) = claimed else { return Ok(None) };
        *lock(&branch.last_claim) = Some(claiming);
        // A step that the program never got must not be marked done.
        Step::open(&branch.access, step, Some(hold))
            .map(Some)
            .inspect_err(|error| drop(self.abort(error.message())))
    }

    /// Removes a step, once the claimants of every name have had it. The commit fails if it has gone by then.
    pub fn remove(&self, step: &Step) -> Result<()> {
        let (branch, deed) = (self.branch_in(step.access())?, Deed::Remove(step.key().clone()));
        branch.part.add_deed(deed.clone())?;
        lock(&branch.removals).push(deed);
        Ok(())
    }
}
