//! The checkers. They know what programs did and saw, what caused what, and what the store holds.

use std::{collections::BTreeMap, fmt::Display};

use millpond_replay::Mark;

use super::{
    job::{Job, Nature},
    logs::{Payload, Stored},
    program::{Posting, Program},
};

/// How much of one rank's history.
#[derive(Clone, Copy, Debug, Default)]
pub struct Point {
    pub steps: u64,
    pub event_bytes: u64,
    /// The last call that was a poll and failed.
    pub failed_poll: u64,
}

/// A vector clock: all that something may depend on, by rank.
#[derive(Clone)]
pub struct Past(pub Vec<Point>);

impl Past {
    pub fn new(size: u32) -> Self {
        Self(vec![Point::default(); size as usize])
    }

    pub fn merge(&mut self, other: &Self) {
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            own.steps = own.steps.max(other.steps);
            own.event_bytes = own.event_bytes.max(other.event_bytes);
            own.failed_poll = own.failed_poll.max(other.failed_poll);
        }
    }

    fn require_stored(&self, what: impl Display, store: &[Stored]) -> Result<(), String> {
        for (rank, (point, stored)) in self.0.iter().zip(store).enumerate() {
            let mark = stored.mark();
            if point.event_bytes > mark.bytes || point.failed_poll > mark.horizon {
                return Err(format!(
                    "{what} depends on {point:?} of rank {rank}, but a loss leaves {mark:?}"
                ));
            }
        }
        Ok(())
    }
}

/// By the step of their postings.
pub type Receipts = BTreeMap<u64, (Posting, Payload)>;

#[derive(Default)]
struct Witnessed {
    /// Its program's state after each step that must be repeated.
    states: Vec<u64>,
    /// With their causes, until the store has them.
    events: Vec<(Mark, Past)>,
    shown: Vec<u8>,
    end: Option<(Program, Receipts)>,
}

pub struct Checker {
    ranks: Vec<Witnessed>,
    /// Of all that has left a site.
    known_outside: Past,
}

impl Checker {
    pub fn new(size: u32) -> Self {
        Self { ranks: (0..size).map(|_| Witnessed::default()).collect(), known_outside: Past::new(size) }
    }

    pub fn handle_step(&mut self, rank: u32, program: &Program) -> Result<(), String> {
        let states = &mut self.ranks[rank as usize].states;
        match states.get(program.steps as usize - 1) {
            Some(&before) if before != program.state => {
                return Err(format!("step {} of rank {rank} is not what others have seen", program.steps));
            }
            Some(_) => {}
            None => states.push(program.state),
        }
        Ok(())
    }

    /// Whether an earlier life got further than `steps`.
    pub fn has_seen_more(&self, rank: u32, steps: u64) -> bool {
        self.ranks[rank as usize].states.len() as u64 > steps
    }

    pub fn handle_events(&mut self, rank: u32, end: Mark, past: &Past) {
        self.ranks[rank as usize].events.push((end, past.clone()));
    }

    /// A stored event binds the next life, which must then find its causes.
    pub fn handle_cut(&mut self, store: &[Stored]) -> Result<(), String> {
        for (rank, (witnessed, stored)) in self.ranks.iter_mut().zip(store).enumerate() {
            let stored = stored.mark();
            let is_stored =
                |(end, _): &mut (Mark, _)| end.bytes <= stored.bytes && end.horizon <= stored.horizon;
            for (_, past) in witnessed.events.extract_if(.., is_stored) {
                past.require_stored(format_args!("a stored event of rank {rank}"), store)?;
            }
        }
        Ok(())
    }

    pub fn handle_exit(&mut self, what: impl Display, past: &Past, store: &[Stored]) -> Result<(), String> {
        self.known_outside.merge(past);
        past.require_stored(what, store)
    }

    pub fn handle_shown(&mut self, rank: u32, text: &[u8]) {
        self.ranks[rank as usize].shown.extend(text);
    }

    /// The rank's site is lost, and so it may change what nobody outside knows of.
    pub fn handle_loss(&mut self, rank: u32) {
        let witnessed = &mut self.ranks[rank as usize];
        witnessed.states.truncate(self.known_outside.0[rank as usize].steps as usize);
        witnessed.events.clear();
        witnessed.end = None;
    }

    pub fn handle_end(&mut self, rank: u32, program: Program, receipts: Receipts) {
        self.ranks[rank as usize].end = Some((program, receipts));
    }

    pub fn has_ended(&self, rank: u32) -> bool {
        self.ranks[rank as usize].end.is_some()
    }

    /// When all have ended: their last lives make one run that MPI allows, and that is what was shown.
    pub fn check_job(&self, job: &Job) -> Result<(), String> {
        let end = |rank: u32| self.ranks[rank as usize].end.as_ref().expect("all have ended");
        for rank in 0..job.size() {
            let (program, receipts) = end(rank);
            if self.ranks[rank as usize].shown != program.printed {
                return Err(format!("what is shown of rank {rank} is not what it printed, once"));
            }
            let count = job.messages.iter().filter(|message| message.to == rank).count();
            if receipts.len() != count {
                return Err(format!("rank {rank} has received {} messages of {count}", receipts.len()));
            }
            for &(id, steps) in program.completed.iter().filter(|(id, _)| job.messages[*id].is_synchronous) {
                // The step that acknowledged it had not ended.
                let is_late = |(posting, it): &(Posting, Payload)| it.id == id && posting.step > steps + 1;
                if end(job.messages[id].to).1.values().any(is_late) {
                    return Err(format!("synchronous send {id} was complete before its receive was posted"));
                }
            }
            for source in 0..job.size() {
                let is_flawed = job.nature == Nature::Divergent && source == 0;
                let sent = end(source).0.sent.iter().filter(|sent| job.messages[sent.id].to == rank);
                check_channel(job, sent, receipts, is_flawed)
                    .map_err(|fault| format!("from rank {source} to rank {rank}, {fault}"))?;
            }
        }
        Ok(())
    }
}

fn check_channel<'a>(
    job: &Job,
    sent: impl Iterator<Item = &'a Payload>,
    receipts: &Receipts,
    is_flawed: bool,
) -> Result<(), String> {
    let mut earlier: Vec<&(Posting, Payload)> = Vec::new();
    for sent @ Payload { id, .. } in sent {
        let receipt = receipts.values().find(|(_, received)| received.id == *id);
        let receipt @ (posting, received) =
            receipt.ok_or_else(|| format!("message {id} was not received"))?;
        if !job.messages[*id].matches(&posting.pattern) || !is_flawed && received != sent {
            return Err(format!("{sent:?} came as {received:?} to {posting:?}"));
        }
        for (other_posting, other) in &earlier {
            if other_posting.step > posting.step && job.messages[other.id].matches(&posting.pattern) {
                return Err(format!("message {id} overtook message {}", other.id));
            }
            if is_flawed && other.bytes != received.bytes {
                return Err("messages of lives that differ were mixed, and no divergence was reported".into());
            }
        }
        earlier.push(receipt);
    }
    Ok(())
}
