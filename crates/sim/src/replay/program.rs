//! A piecewise deterministic program. Every outcome goes into one number, which draws its next call and is what it
//! sends and prints. It blocks only where MPI promises an end.

use millpond_model::Result;
use millpond_replay::{How, Pattern, RequestId, Status};

use super::{
    Probe,
    job::{Job, Message, Nature},
    life::Life,
    logs::Payload,
};
use crate::rng::Rng;

/// A receive, as its buffer knows it.
#[derive(Clone, Copy, Debug)]
pub struct Posting {
    /// The step that posted it, or that claimed its message.
    pub step: u64,
    pub pattern: Pattern,
}

#[derive(Clone, Copy)]
enum Open {
    /// Of this message.
    Send(usize),
    /// Unless it `is_sure`, others may take all that it matches.
    Receive { posting: Posting, is_sure: bool },
}

#[derive(Clone, Default)]
pub struct Program {
    me: u32,
    pub state: u64,
    pub steps: u64,
    /// How many have begun.
    rounds: u64,
    has_resumed: bool,
    unsent: Vec<usize>,
    /// The round's messages that it has yet to see. Of each only the source and tag count.
    expected: Vec<usize>,
    open: Vec<(RequestId, Open)>,
    pub sent: Vec<Payload>,
    /// For each send that it saw complete, how many of the receiver's steps were in its past.
    pub completed: Vec<(usize, u64)>,
    pub printed: Vec<u8>,
}

fn one_of<T>(rng: &Rng, items: &[T]) -> Option<usize> {
    (!items.is_empty()).then(|| rng.bits() as usize % items.len())
}

fn overlap(one: &Pattern, other: &Pattern) -> bool {
    one.source.zip(other.source).is_none_or(|(a, b)| a == b)
        && one.tag.zip(other.tag).is_none_or(|(a, b)| a == b)
}

impl Program {
    pub fn new(me: u32, state: u64) -> Self {
        Self { me, state, ..Self::default() }
    }

    fn note(&mut self, outcome: u64) {
        self.state = Rng::new(self.state ^ outcome).bits();
    }

    fn note_status(&mut self, status: Status) {
        let Status { bytes, source, tag, cancelled } = status;
        [bytes, source.into(), tag as u64, cancelled as u64].into_iter().for_each(|part| self.note(part));
    }

    /// Begins the next round that has work. False after the last.
    pub fn has_work(&mut self, job: &Job) -> bool {
        while self.unsent.is_empty() && self.expected.is_empty() && self.open.is_empty() {
            if self.rounds == job.rounds {
                return false;
            }
            let those = |is_due: &dyn Fn(&Message) -> bool| {
                (0..job.messages.len()).filter(|&id| is_due(&job.messages[id])).collect()
            };
            self.unsent = those(&|message| (message.from, message.round) == (self.me, self.rounds));
            self.expected = those(&|message| (message.to, message.context) == (self.me, self.rounds));
            self.rounds += 1;
        }
        true
    }

    pub async fn step(&mut self, job: &Job, life: &mut Life<'_>) -> Result<()> {
        self.steps += 1;
        self.note(self.steps);
        let (rng, is_racy) = (&Rng::new(!self.state), job.nature != Nature::Deterministic);
        let is_late = !self.has_resumed && self.rounds > job.resumes[self.me as usize];
        if is_late && (self.open.is_empty() || rng.one_in(16)) {
            self.has_resumed = true;
            return life.resume(self).await;
        }
        match rng.within(0..=23) {
            0..=4 => self.send(job, life, rng).await,
            5..=8 => self.receive(job, life, rng, is_racy).await,
            9..=11 => self.wait(job, life, rng).await,
            12..=14 => self.choose(job, life, rng, is_racy).await,
            15 | 16 => self.probe(job, life, rng, is_racy).await,
            17 if is_racy => self.cancel(job, life, rng).await,
            18 => self.forget(job, life, rng).await,
            19 => life.read(rng.within(0..=1) as u32).await.map(|reading| self.note(reading)),
            20 if rng.one_in(2) => life.ask_outside().await.map(|answer| self.note(answer)),
            20 => {
                let line = if rng.one_in(3) { "again\n".into() } else { format!("{:x}\n", self.state) };
                self.printed.extend(line.bytes());
                life.print(line.as_bytes()).await;
                Ok(())
            }
            _ => life.checkpoint(self).await,
        }
    }

    async fn send(&mut self, job: &Job, life: &mut Life<'_>, rng: &Rng) -> Result<()> {
        let Some(at) = one_of(rng, &self.unsent) else { return Ok(()) };
        let is_flawed = job.nature == Nature::Divergent && self.me == 0;
        let bytes = if is_flawed { life.number } else { rng.within(0..=99) };
        let payload = Payload { id: self.unsent.swap_remove(at), value: self.state, bytes };
        self.sent.push(payload);
        let request = life.send(payload).await?;
        if request != RequestId::DONE || rng.one_in(8) {
            self.open.push((request, Open::Send(payload.id)));
        }
        Ok(())
    }

    /// One that an expected message fits, and whether such a message is sure to be left for it.
    fn pattern(&self, job: &Job, rng: &Rng, is_racy: bool) -> Option<(Pattern, bool)> {
        let message = &job.messages[self.expected[one_of(rng, &self.expected)?]];
        let pattern = Pattern {
            source: (!is_racy || rng.one_in(2)).then_some(message.from),
            context: message.context,
            tag: rng.one_in(2).then_some(message.tag),
        };
        let is_rival = |open: &Open| matches!(open, Open::Receive { posting, .. } if overlap(&posting.pattern, &pattern));
        let rivals = self.open.iter().filter(|(_, open)| is_rival(open)).count();
        Some((
            pattern,
            self.expected.iter().filter(|&&id| job.messages[id].matches(&pattern)).count() > rivals,
        ))
    }

    /// The match of a receive that names its source is not logged. So a replay could cancel it after an earlier life
    /// has acknowledged a synchronous send.
    fn may_cancel(&self, job: &Job, pattern: &Pattern) -> bool {
        let is_awaited = |it: &Message| {
            it.to == self.me && it.is_synchronous && it.matches(&Pattern { tag: None, ..*pattern })
        };
        pattern.source.is_none() || !job.messages.iter().any(is_awaited)
    }

    /// Others may be waiting for what it has yet to send, or to receive.
    fn may_wait(&self, open: &Open) -> bool {
        self.unsent.is_empty()
            && match open {
                Open::Send(_) => self.expected.is_empty(),
                Open::Receive { is_sure, .. } => *is_sure,
            }
    }

    fn tick_off(&mut self, job: &Job, source: u32, tag: i32) {
        let is_it = |&id: &usize| (job.messages[id].from, job.messages[id].tag) == (source, tag);
        // The checkers report a message that it did not expect.
        if let Some(at) = self.expected.iter().position(is_it) {
            self.expected.remove(at);
        }
    }

    async fn receive(&mut self, job: &Job, life: &mut Life<'_>, rng: &Rng, is_racy: bool) -> Result<()> {
        if let Some((pattern, is_sure)) = self.pattern(job, rng, is_racy)
            && (is_sure || is_racy && rng.one_in(4) && self.may_cancel(job, &pattern))
        {
            let posting = Posting { step: self.steps, pattern };
            self.open.push((life.receive(posting).await?, Open::Receive { posting, is_sure }));
        }
        Ok(())
    }

    /// Waits for the open requests at these ascending positions.
    async fn end(&mut self, job: &Job, life: &mut Life<'_>, positions: &[usize]) -> Result<Status> {
        let mut status = Status::default();
        for &at in positions.iter().rev() {
            let (request, open) = self.open.remove(at);
            status = life.wait(request).await?;
            self.note_status(status);
            if let (Open::Receive { posting, .. }, 0) = (open, status.cancelled) {
                self.note(life.buffer(posting).value);
                self.tick_off(job, status.source, status.tag);
            } else if let Open::Send(id) = open {
                self.completed.push((id, life.steps_known(job.messages[id].to)));
            }
        }
        Ok(status)
    }

    async fn wait(&mut self, job: &Job, life: &mut Life<'_>, rng: &Rng) -> Result<()> {
        let at = one_of(rng, &self.open).filter(|&at| self.may_wait(&self.open[at].1));
        self.end(job, life, at.as_slice()).await.map(drop)
    }

    async fn choose(&mut self, job: &Job, life: &mut Life<'_>, rng: &Rng, is_racy: bool) -> Result<()> {
        let some: Vec<_> = (0..self.open.len()).filter(|_| !rng.one_in(4)).collect();
        let requests: Vec<_> = some.iter().map(|&at| self.open[at].0).collect();
        let how = if is_racy { rng.pick(&[How::One, How::Some, How::All]) } else { How::All };
        let safe = some.iter().filter(|&&at| self.may_wait(&self.open[at].1)).count();
        let blocks = (safe == some.len() || safe > 0 && how != How::All) && (!is_racy || rng.one_in(2));
        if some.is_empty() || !is_racy && !blocks {
            return Ok(());
        }
        let chosen: Vec<_> = if how == How::All && rng.one_in(2) {
            let whole = life.join(&requests).await?;
            if life.choose(How::One, blocks, &[whole]).await?.is_empty() {
                life.forget(whole).await.map(|()| Vec::new())?
            } else {
                life.wait(whole).await.map(|_| some)?
            }
        } else {
            life.choose(how, blocks, &requests).await?.iter().map(|&at| some[at as usize]).collect()
        };
        chosen.iter().for_each(|&at| self.note(at as u64));
        self.end(job, life, &chosen).await.map(drop)
    }

    async fn probe(&mut self, job: &Job, life: &mut Life<'_>, rng: &Rng, is_racy: bool) -> Result<()> {
        let Some((pattern, is_sure)) = self.pattern(job, rng, is_racy) else { return Ok(()) };
        let (blocks, claims) = (is_sure && self.unsent.is_empty() && rng.one_in(2), rng.one_in(2));
        if !is_racy && !blocks {
            return Ok(());
        }
        let Some((status, claim)) = life.probe(pattern, blocks, claims).await? else { return Ok(()) };
        self.note_status(status);
        if claims {
            let posting = Posting { step: self.steps, pattern };
            life.receive_claimed(claim, posting).await?;
            self.open.push((claim, Open::Receive { posting, is_sure: true }));
        }
        Ok(())
    }

    async fn cancel(&mut self, job: &Job, life: &mut Life<'_>, rng: &Rng) -> Result<()> {
        if let Some(at) = one_of(rng, &self.open)
            && let (request, Open::Receive { posting, .. }) = self.open[at]
            && self.may_cancel(job, &posting.pattern)
        {
            life.cancel(request).await?;
            let has_worked = self.end(job, life, &[at]).await?.cancelled != 0;
            life.world.reach(if has_worked { Probe::Cancelled } else { Probe::CancelledTooLate });
        }
        Ok(())
    }

    async fn forget(&mut self, job: &Job, life: &mut Life<'_>, rng: &Rng) -> Result<()> {
        let Some(at) = one_of(rng, &self.open) else { return Ok(()) };
        if let Open::Receive { posting, is_sure } = self.open[at].1 {
            let (Some(source), Some(tag), true) = (posting.pattern.source, posting.pattern.tag, is_sure)
            else {
                return Ok(());
            };
            self.tick_off(job, source, tag);
        }
        life.forget(self.open.remove(at).0).await
    }
}
