//! The commands of the staging benchmarks. Their steps are numbered one after another.

use std::hint::black_box;

use millpond::{ArrayView, ArrayViewMut, Follow, Follower, Layout, Result, Step, Until, Writer};

use crate::{Clients, now};

#[derive(Default)]
pub struct Streaming {
    next: u64,
    /// Of the last step.
    writers: Vec<Writer>,
    /// What `put-later` hands over.
    lent: &'static [u64],
    follower: Option<Follower>,
}

impl Clients {
    pub fn stream(&mut self, command: &str, count: u64) -> Result<Option<f64>> {
        match command {
            "put" => self.put()?,
            "lend" => self.streaming.lent = self.array.clone().leak(),
            "put-later" => self.put_later()?,
            "settle" => self.settle()?,
            "stream" => {
                (0..count).try_for_each(|_| self.put())?;
                let voted = now();
                return self.settle().map(|()| Some(voted));
            }
            "check-last" => self.check(self.streaming.next - 1)?,
            "compute" => _ = (0..count).fold(1, |state: u64, _| black_box(state.wrapping_mul(state) ^ count)),
            "subscribe" => self.streaming.follower = Some(self.streams[0].follow(&Follow::new())?),
            "follow" => (0..count).try_for_each(|_| self.take())?,
            "await" => (0..count).try_for_each(|_| self.next_step().map(drop))?,
            "check-taken" => assert!(self.copies[1..] == self.array[1..], "the data came back wrong"),
            other => panic!("{other:?} is no command"),
        }
        Ok(None)
    }

    fn put(&mut self) -> Result<()> {
        self.streaming.writers = self.vote(self.streaming.next)?;
        self.streaming.next += 1;
        Ok(())
    }

    fn put_later(&mut self) -> Result<()> {
        let writer = self.streams[0].write(self.streaming.next)?;
        writer.put_later("a", ArrayView::from(self.streaming.lent), Box::new(()), Layout::new())?;
        writer.commit()?;
        (self.streaming.writers, self.streaming.next) = (vec![writer], self.streaming.next + 1);
        Ok(())
    }

    fn settle(&self) -> Result<()> {
        self.streaming.writers.iter().rev().try_for_each(|writer| writer.wait(Until::Committed, None))
    }

    fn next_step(&mut self) -> Result<Step> {
        let step = self.streaming.follower.as_ref().expect("it has subscribed").next_step()?;
        let step = step.filter(|step| step.number() == self.streaming.next).expect("the next step comes");
        self.streaming.next += 1;
        Ok(step)
    }

    fn take(&mut self) -> Result<()> {
        let (step, len) = (self.next_step()?, self.array.len());
        self.copies.resize(len, 0);
        self.copies[len - 1] = 0;
        step.variable("a")?.read(&mut ArrayViewMut::from(&mut self.copies[..]), &[0])?;
        assert_eq!((self.copies[0] >> 32, self.copies[len - 1]), (step.number(), 1), "a step is wrong");
        Ok(())
    }
}
