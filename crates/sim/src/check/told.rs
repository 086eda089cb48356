//! Promise 4: programs are told the truth, all of it, and in time.

use std::collections::BTreeSet;

use millpond_model::{Error, ErrorKind, Result};

use super::{
    Checked, History,
    Invariant::{NoHang, NoNeedlessFailure, NoSilentFailure, TrueOutcome},
};

/// All the errors and warnings that one program has been given.
#[derive(Default)]
pub struct Inbox {
    pub texts: Vec<String>,
    /// It has been told that nothing more can be known.
    pub cut_off: bool,
}

impl Inbox {
    pub fn add(&mut self, error: &Error) {
        self.cut_off |= error.kind() == ErrorKind::Unavailable || error.kind() == ErrorKind::Timeout;
        self.texts.push(error.to_string());
    }

    fn names(&self, stream: &str, number: u64) -> bool {
        let name = format!("step {number} of {stream:?}");
        // A failure names at most eight more, and counts the rest.
        let counts = |text: &str| {
            text.split_once(" more failed too").is_some_and(|(_, rest)| rest.matches("step ").count() >= 8)
        };
        self.cut_off || self.texts.iter().any(|text| text.contains(&name) || counts(text))
    }
}

impl History {
    /// A rank has waited for a transaction's outcome.
    pub fn heard(&mut self, tag: usize, outcome: &Result<()>) -> Checked {
        let transaction = &mut self.transactions[tag];
        transaction.called_committed |= outcome.is_ok();
        match outcome {
            Ok(()) => TrueOutcome.demands(transaction.commit.is_some(), || {
                format!("{:?} is called committed, and was never listed", transaction.plan)
            }),
            Err(error) if matches!(error.kind(), ErrorKind::Aborted | ErrorKind::Exists) => {
                transaction.called_aborted = Some(error.to_string());
                TrueOutcome
                    .demands(transaction.commit.is_none(), || format!("a step committed, yet: {error}"))
            }
            Err(_) => Ok(()),
        }
    }

    /// A program's `close` has returned. It had committed the transactions `tags` as `rank`.
    pub fn closed(&self, rank: u32, tags: &[usize], inbox: &Inbox) -> Checked {
        for transaction in tags.iter().map(|&tag| &self.transactions[tag]) {
            let (stream, number) = (&transaction.plan.stream, transaction.votes[&rank]);
            NoSilentFailure.demands(transaction.commit.is_some() || inbox.names(stream, number), || {
                format!("step {number} of {stream:?} failed, and rank {rank} heard only {:?}", inbox.texts)
            })?;
        }
        Ok(())
    }

    /// No fault touched the transactions `tags`, so those that every rank wrote well have committed.
    pub fn undisturbed(&self, tags: &BTreeSet<usize>) -> Checked {
        for transaction in tags.iter().map(|&tag| &self.transactions[tag]) {
            let due =
                transaction.votes.len() == transaction.plan.ranks as usize && !transaction.plan.is_spoiled();
            NoNeedlessFailure.demands(transaction.commit.is_some() || !due, || {
                format!("{:?} did not commit: {:?}", transaction.plan, transaction.called_aborted)
            })?;
        }
        Ok(())
    }

    /// A call has failed. `calm` says that no fault could be the cause, and `complete` that every rank that
    /// it could wait for had joined.
    pub fn failed(&self, error: &Error, calm: bool, complete: bool) -> Checked {
        let explained = match error.kind() {
            ErrorKind::Timeout => return NoHang.demands(!complete, || error.to_string()),
            // Programs make these mistakes. `undisturbed` finds the aborts that had no cause.
            ErrorKind::Aborted | ErrorKind::Exists => true,
            ErrorKind::Corrupt => self.commits.values().any(|commit| commit.damaged),
            _ => false,
        };
        NoNeedlessFailure.demands(explained || !calm, || error.to_string())
    }
}
