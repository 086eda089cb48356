//! Waiting for a transaction in all its stores.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use millpond_model::{ErrorKind, Result, bail};

use super::{Branch, Transaction};
use crate::{Until, replay};

/// How long an abort in the first store waits to hear why another caused it.
const REASON_WAIT: Duration = Duration::from_millis(100);
const REMOVAL_POLL_PERIOD: Duration = Duration::from_millis(4);

impl Transaction {
    /// Whether the outcome is known in all its stores, so that waiting for [`Until::Committed`] would not block.
    pub fn done(&self) -> bool {
        replay::logged(format_args!("done() of a transaction"), || self.is_decided())
    }

    fn is_decided(&self) -> bool {
        self.branches().iter().all(|branch| branch.part.is_decided())
    }

    /// Returns its failure, or else an earlier one that has not been reported. A timeout names the ranks, the store or
    /// the resource that it waits for.
    pub fn wait(&self, until: Until, timeout: Option<Duration>) -> Result<()> {
        replay::writes::wait(
            format_args!("wait() for a transaction"),
            (&self.store, None),
            timeout.is_some(),
            |limit| self.first.part.wait_copied(limit),
            || self.await_stage(until, timeout),
        )
    }

    fn await_stage(&self, until: Until, timeout: Option<Duration>) -> Result<()> {
        let (branches, began) = (self.branches(), Instant::now());
        let left = || timeout.map(|all| all.saturating_sub(began.elapsed()));
        if until == Until::Copied {
            branches.iter().try_for_each(|branch| branch.part.wait_copied(left()))?;
            if self.store.access.lineage.is_some() || !self.is_decided() {
                return Ok(());
            }
        }
        let await_outcome = |branch: &Branch, limit| {
            branch.part.wait_decided(limit).map_err(|error| match error.kind() {
                ErrorKind::Timeout if branches.len() > 1 => {
                    error.context(format_args!("in {}", branch.access.directory().root().display()))
                }
                _ => error,
            })
        };
        if let Err(error) = await_outcome(&self.first, timeout) {
            let is_aborted = error.kind() == ErrorKind::Aborted;
            let others = branches[1..].iter().filter(|_| is_aborted);
            let reasons =
                others.filter_map(|other| Some((other, other.part.outcome_within(REASON_WAIT).err()?)));
            return Err(reasons.fold(error, |error, (other, reason)| {
                error.advise(format_args!("in {}: {reason}", other.access.directory().root().display()))
            }));
        }
        branches[1..].iter().try_for_each(|other| await_outcome(other, left()))?;
        if until == Until::Drained { await_drains(&branches, left) } else { Ok(()) }
    }
}

/// A removed step leaves its directory only after all the others have drained, which its store learns a little later.
fn await_drains(branches: &[Arc<Branch>], left: impl Fn() -> Option<Duration>) -> Result<()> {
    let mut interrupt = branches[0].access.interrupt;
    loop {
        for branch in branches {
            branch.access.await_drain(None, left())?;
            // A step that was lost meanwhile no longer holds up the drain.
            branch.access.client()?.report()?;
        }
        let removals = branches.iter().map(|branch| branch.is_removing()).collect::<Result<Vec<_>>>()?;
        if !removals.contains(&true) {
            return Ok(());
        } else if left() == Some(Duration::ZERO) {
            bail!(Timeout, "the steps that it removed have yet to leave the directory");
        }
        interrupt.check()?;
        std::thread::sleep(REMOVAL_POLL_PERIOD);
    }
}
