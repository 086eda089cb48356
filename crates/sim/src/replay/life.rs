//! One life of a rank. It drives a [`Rank`] as the real engine does, and pauses between any two things that it does
//! to the logs.

mod checkpoint;
mod frames;

use std::{cell::Cell, ops::Range, rc::Rc};

use millpond_model::Result;
use millpond_replay::{Chosen, How, Journal, Kind, Mark, Pattern, Prelude, Rank, RequestId, Status};

use self::frames::Traffic;
use super::{
    Sabotage,
    check::{Past, Point, Receipts},
    job::Nature,
    logs::{Checkpoint, Logs, Output, Payload},
    program::{Posting, Program},
    site::Site,
    world::{World, pause},
};

/// Long enough to be logged in three parts.
const LONG_ANSWER_BYTES: usize = 70_000;

pub struct Life<'w> {
    pub world: &'w World,
    /// From 1. Only a divergent program looks at it.
    pub number: u64,
    me: u32,
    rank: Rank<Posting>,
    site: Rc<Site>,
    logs: Rc<Logs>,
    traffic: Traffic,
    receipts: Receipts,
    past: Past,
    published: Mark,
    /// The bytes of the start-up's events, and how many messages it sent, if the rank can have checkpoints.
    start_up: Option<(u64, u64)>,
    uncommitted: Option<Checkpoint>,
}

/// Tells the schedule, in `steps`, how far it is.
pub async fn live(world: &World, me: u32, number: u64, steps: &Cell<u64>) -> Result<()> {
    let logs = world.logs_of(me);
    let mut journal = Journal::new(logs.script(), logs.progress.latest().horizon)?;
    journal.begin(&Prelude::default());
    let mut life = Life {
        world,
        number,
        me,
        rank: Rank::new(world.job.size(), journal),
        site: world.site_of(me),
        logs,
        traffic: Traffic::new(world),
        receipts: Receipts::new(),
        past: Past::new(world.job.size()),
        published: Mark::default(),
        start_up: None,
        uncommitted: None,
    };
    life.publish().await?;
    let mut program = Program::new(me, (world.job.messages.len() as u64) << 8 | u64::from(me));
    while program.has_work(&world.job) {
        program.step(&world.job, &mut life).await?;
        life.own().steps = program.steps;
        steps.set(program.steps);
        world.require(world.checker.borrow_mut().handle_step(me, &program));
        if world.rng.one_in(4) {
            life.commit().await;
        }
    }
    // Forgotten receives may still be open.
    life.until(|rank| rank.wanted().sources().is_some_and(<[_]>::is_empty).then_some(())).await?;
    life.end_call("finalizes").await?;
    world.checker.borrow_mut().handle_end(me, program, life.receipts);
    Ok(())
}

impl Life<'_> {
    fn own(&mut self) -> &mut Point {
        &mut self.past.0[self.me as usize]
    }

    fn trace(&self, what: impl std::fmt::Display) {
        self.world.trace(format_args!("rank {}, call {}: {what}", self.me, self.rank.journal.tick()));
    }

    /// Returns the offsets of the new events.
    async fn publish(&mut self) -> Result<Range<u64>> {
        let (start, mut events) = (self.logs.event_bytes(), Vec::new());
        self.rank.journal.drain(|event| {
            events.push(event.to_vec());
            Ok(())
        })?;
        for event in events {
            pause().await;
            self.logs.events.borrow_mut().extend(event);
        }
        let horizon =
            if self.world.sabotage == Some(Sabotage::Horizons) { 0 } else { self.rank.journal.horizon() };
        let mark = Mark { bytes: self.logs.event_bytes(), horizon };
        self.own().event_bytes = mark.bytes;
        if mark != self.published {
            pause().await;
            self.logs.progress.publish(&self.site.cuts, mark);
            self.published = mark;
            self.world.checker.borrow_mut().handle_events(self.me, mark, &self.past);
        }
        pause().await;
        Ok(start..mark.bytes)
    }

    /// For a call that is about messages.
    async fn publish_outcomes(&mut self) -> Result<()> {
        let (events, counts) = (self.publish().await?, self.rank.journal.counts());
        let has_logged = !events.is_empty() || counts.message_events + counts.failed_polls > 0;
        if has_logged && self.world.job.nature == Nature::Deterministic {
            self.world.require(Err(format!("rank {} is deterministic, and logs a message event", self.me)));
        }
        Ok(())
    }

    async fn end_call(&mut self, what: impl std::fmt::Display) -> Result<()> {
        self.act().await?;
        self.publish_outcomes().await?;
        self.trace(what);
        Ok(())
    }

    async fn end_poll(&mut self, has_failed: bool, what: String) -> Result<()> {
        if has_failed {
            self.own().failed_poll = self.rank.journal.tick();
        }
        self.end_call(what).await
    }

    async fn until<T>(&mut self, mut outcome: impl FnMut(&mut Rank<Posting>) -> Option<T>) -> Result<T> {
        loop {
            self.look().await?;
            if let Some(outcome) = outcome(&mut self.rank) {
                return Ok(outcome);
            }
            pause().await;
        }
    }

    pub async fn send(&mut self, payload: Payload) -> Result<RequestId> {
        let message = &self.world.job.messages[payload.id];
        let kind = if message.is_synchronous { Kind::Synchronous } else { Kind::Message };
        let (envelope, request) =
            self.rank.send(message.to, kind, message.context, message.tag, payload.bytes);
        self.post(message.to, envelope, payload).await?;
        self.end_call(format!("sends {message:?} as number {}", envelope.number)).await.map(|()| request)
    }

    pub async fn receive(&mut self, posting: Posting) -> Result<RequestId> {
        let request = self.rank.receive(posting.pattern, posting)?;
        self.end_call(format!("posts {:?} as {request:?}", posting.pattern)).await.map(|()| request)
    }

    pub async fn receive_claimed(&mut self, claim: RequestId, posting: Posting) -> Result<()> {
        self.rank.receive_claimed(claim, posting);
        self.end_call("receives its claim").await
    }

    pub fn steps_known(&self, rank: u32) -> u64 {
        self.past.0[rank as usize].steps
    }

    pub fn buffer(&self, posting: Posting) -> Payload {
        self.receipts[&posting.step].1
    }

    pub async fn wait(&mut self, request: RequestId) -> Result<Status> {
        self.rank.wait(request)?;
        let status = match self.rank.poll_wait(request) {
            Some(status) => status,
            None => self.until(|rank| rank.poll_wait(request)).await?,
        };
        self.end_call(format!("ends {request:?} with {status:?}")).await.map(|()| status)
    }

    pub async fn choose(&mut self, how: How, blocks: bool, requests: &[RequestId]) -> Result<Chosen> {
        let choice = self.rank.choose(how, blocks, requests)?;
        let chosen = self.until(|rank| rank.poll_choice(&choice, requests)).await?;
        self.end_poll(chosen.is_empty(), format!("chooses {chosen:?} of {requests:?}")).await.map(|()| chosen)
    }

    pub async fn probe(
        &mut self,
        pattern: Pattern,
        blocks: bool,
        claims: bool,
    ) -> Result<Option<(Status, RequestId)>> {
        let probe = self.rank.probe(pattern, blocks, claims)?;
        let found = match self.rank.has_found(&probe) {
            true => self.rank.poll_probe(&probe).expect("it has its outcome"),
            false => self.until(|rank| rank.poll_probe(&probe)).await?,
        };
        self.end_poll(found.is_none(), format!("probes {pattern:?} and finds {found:?}"))
            .await
            .map(|()| found)
    }

    pub async fn join(&mut self, parts: &[RequestId]) -> Result<RequestId> {
        let whole = self.rank.join(parts);
        self.end_call(format!("joins {parts:?} as {whole:?}")).await.map(|()| whole)
    }

    pub async fn cancel(&mut self, request: RequestId) -> Result<()> {
        self.rank.cancel(request);
        self.end_call(format!("cancels {request:?}")).await
    }

    pub async fn forget(&mut self, request: RequestId) -> Result<()> {
        self.rank.forget(request);
        self.end_call(format!("forgets {request:?}")).await
    }

    pub async fn read(&mut self, kind: u32) -> Result<u64> {
        let mut value = self.world.rng.bits().to_le_bytes();
        self.rank.journal.read(kind, &mut value);
        self.publish().await?;
        self.trace(format_args!("reads {value:?}"));
        Ok(u64::from_le_bytes(value))
    }

    /// A call of the store's, which answers something else each time.
    pub async fn ask_outside(&mut self) -> Result<u64> {
        let answer = match self.rank.journal.recall()? {
            Some(answer) => answer,
            None => {
                self.stabilize().await?;
                self.world.let_out(format_args!("rank {}'s call outside", self.me), &self.past);
                let bytes = if self.world.rng.one_in(16) { LONG_ANSWER_BYTES } else { 8 };
                let answer = self.world.rng.bits().to_le_bytes().repeat(bytes / 8);
                self.rank.journal.answer(&answer);
                answer
            }
        };
        self.publish().await?;
        self.trace("asks outside");
        Ok(answer.as_chunks().0.iter().fold(0, |sum, &word| u64::from_le_bytes(word).wrapping_add(sum)))
    }

    pub async fn print(&mut self, line: &[u8]) {
        for text in line.chunks(self.world.rng.within(3..=20) as usize) {
            self.logs.pipe.borrow_mut().push_back(Output::Text(text.into(), self.past.clone()));
            pause().await;
        }
    }

    async fn stabilize(&mut self) -> Result<()> {
        self.publish_outcomes().await?;
        self.site.stabilize(self.world).await;
        Ok(())
    }
}
