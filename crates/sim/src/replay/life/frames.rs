//! How a life's frames get into its log, and others' out of theirs.

use std::rc::Rc;

use millpond_model::{Result, bail};
use millpond_replay::{Arrival, Effect, Envelope, Kind, RequestId, diverged};

use super::{
    super::{
        Probe,
        logs::{Frame, Logs, Payload},
        program::Posting,
        world::{World, pause},
    },
    Life,
};

pub struct Traffic {
    /// How many messages the rank has sent.
    pub ordinal: u64,
    /// Acknowledgements, until the replay has reached its log's end.
    deferred: Vec<Frame>,
    /// By source, the log that it reads and how far it is. What a lost site had sent may go on arriving.
    inlets: Vec<(Rc<Logs>, usize)>,
    /// By place.
    arrived: Vec<Rc<Frame>>,
    transfers: Vec<(RequestId, Arrival, Posting)>,
}

impl Traffic {
    pub fn new(world: &World) -> Self {
        let inlets = (0..world.job.size()).map(|source| (world.logs_of(source), 0)).collect();
        Self { ordinal: 0, deferred: Vec::new(), inlets, arrived: Vec::new(), transfers: Vec::new() }
    }
}

impl Life<'_> {
    pub(super) async fn post(&mut self, to: u32, envelope: Envelope, payload: Payload) -> Result<()> {
        if self.site.logs.contains_key(&to) {
            self.publish_outcomes().await
        } else {
            self.stabilize().await
        }?;
        if envelope.kind == Kind::Acknowledgement {
            self.traffic.deferred.push(self.frame(to, envelope, payload));
        } else {
            match self.logs.message(self.traffic.ordinal) {
                Some(logged) if (logged.to, logged.envelope, logged.payload) == (to, envelope, payload) => {}
                Some(logged) => return Err(diverged(format_args!("{payload:?} was {:?}", logged.payload))),
                None => self.append(self.frame(to, envelope, payload).into()).await,
            }
            self.traffic.ordinal += 1;
        }
        if !self.logs.reaches(self.traffic.ordinal) {
            for frame in std::mem::take(&mut self.traffic.deferred) {
                self.append(Frame { ordinal: self.traffic.ordinal, ..frame }.into()).await;
            }
        } else if !self.traffic.deferred.is_empty() {
            self.world.reach(Probe::AcknowledgementDeferred);
        }
        Ok(())
    }

    fn frame(&self, to: u32, envelope: Envelope, payload: Payload) -> Frame {
        let (ordinal, past) = (self.traffic.ordinal, self.past.clone());
        Frame { to, ordinal, envelope, payload, past, is_trimmed: false.into() }
    }

    pub(super) async fn append(&self, frame: Rc<Frame>) {
        if !self.site.logs.contains_key(&frame.to) {
            self.world
                .let_out(format_args!("a frame from rank {} to rank {}", self.me, frame.to), &frame.past);
        }
        self.logs.frames.borrow_mut().push(frame);
        pause().await;
    }

    pub(super) async fn act(&mut self) -> Result<()> {
        while let Some(effect) = self.rank.poll_effect() {
            match effect {
                Effect::Acknowledge { to, envelope } => self.post(to, envelope, Payload::default()).await?,
                Effect::Fill { request, arrival, buffer } => {
                    self.traffic.transfers.push((request, arrival, buffer));
                    self.transfer()?;
                }
                Effect::Discard(_) => {}
            }
        }
        Ok(())
    }

    fn transfer(&mut self) -> Result<()> {
        for (request, arrival, posting) in
            self.traffic.transfers.extract_if(.., |_| !self.world.rng.one_in(3))
        {
            let frame = &self.traffic.arrived[arrival.place as usize];
            if frame.is_trimmed.get() {
                bail!(NotFound, "{:?} has been trimmed from its sender's log", frame.payload);
            }
            self.receipts.insert(posting.step, (posting, frame.payload));
            self.rank.handle_filled(request);
        }
        Ok(())
    }

    /// Takes in some of what the rank has use for.
    pub(super) async fn look(&mut self) -> Result<()> {
        self.transfer()?;
        for _ in 0..self.world.job.size() {
            let source = self.world.rng.within(0..=u64::from(self.world.job.size()) - 1) as u32;
            if self.rank.wanted().includes(source)
                && let Some(frame) = self.next_frame(source)
            {
                self.past.merge(&frame.past);
                let arrival =
                    Arrival { source, envelope: frame.envelope, place: self.traffic.arrived.len() as u64 };
                self.traffic.arrived.push(frame);
                self.rank.handle_frame(arrival)?;
                self.act().await?;
            }
        }
        Ok(())
    }

    fn next_frame(&mut self, source: u32) -> Option<Rc<Frame>> {
        let (inlet, present) = (&mut self.traffic.inlets[source as usize], self.world.logs_of(source));
        if !Rc::ptr_eq(&inlet.0, &present) && self.world.rng.one_in(2) {
            *inlet = (present, 0);
        }
        let frames = inlet.0.frames.borrow();
        frames[inlet.1..]
            .iter()
            .inspect(|_| inlet.1 += 1)
            .find(|it| it.to == self.me && !it.is_trimmed.get())
            .cloned()
    }

    /// Makes every source's frames come again.
    pub(super) fn rewind(&mut self) {
        self.traffic.inlets.iter_mut().for_each(|inlet| inlet.1 = 0);
    }
}
