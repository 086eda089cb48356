//! A follower gets every step once, in commit order, or is told that it missed some.

use std::time::Duration;

use millpond_model::{Serial, StepKey};

use super::{Checked, Fate, History, Invariant::FollowedInOrder};

/// What one follower has been given.
pub struct Trail {
    pub stream: String,
    pub skip: bool,
    pub began_at: Duration,
    pub position: Serial,
    /// When it was last told of a miss.
    pub missed_at: Option<Duration>,
}

impl Trail {
    pub fn got(&mut self, history: &History, step: &StepKey) -> Checked {
        let position = std::mem::replace(&mut self.position, step.serial);
        FollowedInOrder.demands(step.serial > position, || format!("{step} came after serial {position}"))?;
        let excused_until = self.missed_at.unwrap_or(self.began_at);
        let between = history.commits.range(position..step.serial).filter(|&(&serial, _)| serial > position);
        for (_, passed) in between.filter(|(_, commit)| !self.skip && commit.step.stream == self.stream) {
            let excused =
                passed.is_forfeit() || matches!(passed.fate, Fate::Displaced { at } if at <= excused_until);
            FollowedInOrder.demands(excused, || {
                format!("a follower got {step}, and never {}, which is {:?}", passed.step, passed.fate)
            })?;
        }
        Ok(())
    }

    /// It is told that it missed the step with this serial. A server has held `keep` back since `held_since`.
    pub fn missed(&mut self, history: &History, serial: Serial, held_since: Option<Duration>) -> Checked {
        self.missed_at = Some(history.now);
        let commit = &history.commits[&serial];
        let overrun =
            matches!(commit.fate, Fate::Displaced { at } if held_since.is_some_and(|since| at > since));
        FollowedInOrder
            .demands(!overrun, || format!("keep displaced {} while a follower was owed it", commit.step))
    }
}
