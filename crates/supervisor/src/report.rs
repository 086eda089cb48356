//! The closing report.

use std::{fmt, time::Duration};

use millpond::Table;
use millpond_model::{Result, units::format_bytes};

use crate::records::{End, Roster, Tally, of_all_launches};

/// Of all launches of a job.
pub struct Report {
    /// Each launch's status, and why it was stopped.
    pub ends: Vec<(u8, Option<String>)>,
    /// A launch began and has no status.
    pub is_unfinished: bool,
    tallies: Vec<Tally>,
}

impl Report {
    pub(crate) fn read(table: &Table) -> Result<Self> {
        let ends: Vec<_> = of_all_launches(table)?
            .into_iter()
            .map(|End { status, message, .. }| (status, message))
            .collect();
        let is_unfinished = of_all_launches::<Roster>(table)?.len() > ends.len();
        Ok(Self { ends, is_unfinished, tallies: of_all_launches(table)? })
    }

    /// Whether any rank's program called MPI through the layer.
    pub fn has_logged(&self) -> bool {
        self.tallies.iter().any(|tally| tally.event_bytes > 0)
    }

    /// What ranks have received through the MPI's own transport.
    pub fn mpi_bytes(&self) -> u64 {
        self.tallies.iter().map(|tally| tally.mpi_bytes).sum()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |of: fn(&Tally) -> u64| self.tallies.iter().map(of).sum::<u64>();
        let (receives, events) = (sum(|it| it.counts.receives), sum(|it| it.counts.message_events));
        write!(
            f,
            "ranks: {}, restarts: {}, replaying: {:.2} s\n\
             logged: {} of messages, {} of events\n\
             receives: {receives}, message events: {events} ({:.1}% of receives), failed polls: {}, other answers: {}",
            self.tallies.len(),
            sum(|it| it.lives.saturating_sub(1)),
            Duration::from_nanos(sum(|it| it.replay_nanos)).as_secs_f64(),
            format_bytes(sum(|it| it.message_bytes)),
            format_bytes(sum(|it| it.event_bytes)),
            100.0 * events as f64 / receives.max(1) as f64,
            sum(|it| it.counts.failed_polls),
            sum(|it| it.counts.answers),
        )
    }
}
