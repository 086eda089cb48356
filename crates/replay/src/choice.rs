//! The calls whose outcome depends on what has arrived: tests, waits for any, and probes.
//!
//! Each is begun, and then polled after the driver has taken in frames, until it has an answer.

use millpond_model::Result;

use crate::{Pattern, Rank, RequestId, Status, diverged, event::Chosen, request::State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum How {
    One,
    Some,
    All,
}

pub struct Choice {
    how: How,
    blocks: bool,
    /// By the log, or because there is no other outcome.
    fixed: Option<Chosen>,
}

pub struct Probe {
    pattern: Pattern,
    claims: bool,
    outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Open { blocks: bool },
    Found,
    Failed,
}

impl<B> Rank<B> {
    #[inline]
    pub fn choose(&mut self, how: How, blocks: bool, requests: &[RequestId]) -> Result<Choice> {
        let tick = self.journal.advance();
        let all = || (0..requests.len() as u32).collect();
        let first_done = requests.iter().position(|&request| request == RequestId::DONE);
        let fixed = match first_done {
            Some(at) if how == How::One => Some(Chosen::from_slice(&[at as u32])),
            _ if requests.iter().all(|&request| request == RequestId::DONE) => Some(all()),
            _ if blocks && (how == How::All || requests.len() == 1) => Some(all()),
            _ if self.journal.is_settled() => {
                let chosen = self.journal.chosen(!blocks)?;
                if chosen.iter().any(|&at| at as usize >= requests.len()) {
                    return Err(diverged(format_args!("its call {tick} has fewer requests than before")));
                }
                Some(chosen)
            }
            _ => None,
        };
        Ok(Choice { how, blocks, fixed })
    }

    /// The positions of the chosen requests, which are complete. None are for a test that failed.
    #[inline]
    pub fn poll_choice(&mut self, choice: &Choice, requests: &[RequestId]) -> Option<Chosen> {
        let is_done = |at: &u32| self.requests.is_done(requests[*at as usize]);
        if let Some(fixed) = &choice.fixed {
            return fixed.iter().all(is_done).then(|| fixed.clone());
        }
        let mut done = (0..requests.len() as u32).filter(is_done);
        let mut chosen = Chosen::new();
        if let Some(first) = done.next() {
            chosen.push(first);
            if choice.how != How::One {
                chosen.extend(done);
            }
        }
        if choice.how == How::All && chosen.len() < requests.len() {
            chosen.clear();
        }
        if chosen.is_empty() && choice.blocks {
            return None;
        }
        self.journal.choose(&chosen);
        Some(chosen)
    }

    /// With `claims`, the message that it finds is taken out of matching.
    pub fn probe(&mut self, mut pattern: Pattern, blocks: bool, claims: bool) -> Result<Probe> {
        let tick = self.journal.advance();
        let outcome = if blocks && pattern.source.is_some() {
            Outcome::Found
        } else if !self.journal.is_settled() {
            Outcome::Open { blocks }
        } else if let Some(&source) = self.journal.chosen(!blocks)?.first() {
            if pattern.source.replace(self.logged_peer(source)?).is_some_and(|asked| asked != source) {
                return Err(diverged(format_args!("its call {tick} probes another rank than before")));
            }
            Outcome::Found
        } else {
            return Ok(Probe { pattern, claims, outcome: Outcome::Failed });
        };
        self.wanted.add(pattern.source);
        Ok(Probe { pattern, claims, outcome })
    }

    /// Whether the probe has use for no more frames.
    pub fn has_found(&self, probe: &Probe) -> bool {
        probe.outcome == Outcome::Failed
            || self.unexpected.iter().any(|arrival| probe.pattern.matches(arrival))
    }

    /// The message's status and its claim, or `Some(None)` if the probe failed.
    pub fn poll_probe(&mut self, probe: &Probe) -> Option<Option<(Status, RequestId)>> {
        if probe.outcome == Outcome::Failed {
            return Some(None);
        }
        let at = self.unexpected.iter().position(|arrival| probe.pattern.matches(arrival));
        if at.is_none() && probe.outcome != (Outcome::Open { blocks: false }) {
            return None;
        }
        self.wanted.remove(probe.pattern.source);
        if probe.outcome != Outcome::Found {
            self.journal.choose(&at.iter().map(|&at| self.unexpected[at].source).collect());
        }
        Some(at.map(|at| {
            let arrival = self.unexpected[at];
            if !probe.claims {
                return (arrival.status(), RequestId::DONE);
            }
            self.unexpected.remove(at);
            (arrival.status(), self.requests.add(State::Claimed(arrival)))
        }))
    }
}
