//! One process of a run.

use std::{rc::Rc, time::Duration};

use millpond_model::{ErrorKind, Result};
use millpond_protocol::message::{Join, Lane, Role};

use super::{
    Plan, THINK_TIME_MAX,
    job::{Action, Run, Until},
};
use crate::{
    Process,
    check::Invariant,
    client::{Client, Step, Transaction, Writer},
};

struct Rank {
    run: Rc<Run>,
    client: Rc<Client>,
    /// For each stream: the next step's number, and what `resume` gave, which is held until then.
    streams: Vec<(u64, Option<Step>)>,
    /// The last step, whose reserved arrays the program still has.
    last: Option<Writer>,
}

pub(super) async fn main(process: Rc<Process>, run: Rc<Run>, rank: u32, join: Option<Join>) {
    let world = &process.world;
    world.dawdle(Duration::from_millis(300)).await;
    let client = match Client::open(&process, join).await {
        Ok(client) => client,
        Err(error) => return run.judge(&error),
    };
    run.clients.borrow_mut().push(client.clone());
    let streams = run.job.streams.iter().map(|_| (0, None)).collect();
    let mut own = Rank { run: run.clone(), client: client.clone(), streams, last: None };
    let worked = own.work(rank).await;
    own.streams.into_iter().flat_map(|(_, step)| step).for_each(Step::close);
    own.last.into_iter().for_each(Writer::forget);
    run.note_departure();
    if let Err(error) = &worked {
        run.judge(error);
    }
    let closed = if worked.is_ok() || world.rng.one_in(2) {
        client.close().await
    } else {
        run.abandoned.set(true);
        client.abandon().await
    };
    match closed {
        Err(error) if !(run.stubborn && error.kind() == ErrorKind::Aborted) => run.judge(&error),
        _ => run.succeeded.borrow_mut().extend(worked.is_ok().then_some(rank)),
    }
    // A host goes on serving until it exits.
    world.dawdle(Duration::from_millis(500)).await;
}

impl Rank {
    async fn work(&mut self, rank: u32) -> Result<()> {
        let (run, client) = (self.run.clone(), self.client.clone());
        let (world, think_time) = (client.world(), client.world().rng.delay(THINK_TIME_MAX));
        if run.alone && world.rng.one_in(2) {
            let _ = client.attach(Role::Reader).await;
            world.dawdle(THINK_TIME_MAX).await;
        }
        for stream in &run.job.streams {
            client.configure(stream).await?;
        }
        for (position, action) in run.script.iter().enumerate() {
            if run.leaver == Some((rank, position)) {
                break;
            }
            world.sleep(think_time + world.rng.delay(think_time)).await;
            match *action {
                Action::Resume(stream) => self.resume(position, stream).await?,
                Action::Rewind(stream, steps) => {
                    self.rewind(stream, self.streams[stream].0.saturating_sub(steps)).await?
                }
                Action::Write(stream, ref plan, until) => self.write(stream, plan, until).await?,
                Action::Transact(label, ref steps, until) => self.transact(label, steps, until).await?,
                Action::Drain => client.drain().await?,
                Action::Finish(stream) if rank == 0 || world.rng.one_in(2) => {
                    client.finish(&self.lane(stream)).await?
                }
                Action::Finish(_) => {}
            }
        }
        Ok(())
    }

    fn lane(&self, stream: usize) -> Lane {
        Lane { stream: self.run.job.streams[stream].name.clone(), alone: self.run.alone }
    }

    fn go_on_from(&mut self, stream: usize, next: u64, step: Option<Step>) {
        std::mem::replace(&mut self.streams[stream], (next, step)).1.into_iter().for_each(Step::close);
    }

    async fn resume(&mut self, position: usize, stream: usize) -> Result<()> {
        let (client, lane) = (self.client.clone(), self.lane(stream));
        let world = client.world();
        self.run.resumes.borrow_mut().entry(position).or_insert((world.now(), Default::default()));
        let step = match client.resume(&lane).await {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                self.run.judge(&error);
                return self.rewind(stream, 0).await;
            }
            resumed => resumed?,
        };
        let key = step.as_ref().map(|step| step.key.clone());
        let (since, first) = {
            let mut resumes = self.run.resumes.borrow_mut();
            let (since, first) = resumes.get_mut(&position).expect("it was noted above");
            (*since, first.entry(client.cluster.get()).or_insert(key.clone()).clone())
        };
        if self.run.is_complete() && world.history().cluster == client.cluster.get() {
            world.check(world.history().resumed(&lane.stream, key.as_ref(), true, since));
            world.check(
                Invariant::ResumeGivesHighest
                    .demands(first == key, || format!("ranks resume at {first:?} and {key:?}")),
            );
        }
        self.go_on_from(stream, key.map_or(0, |key| key.number + 1), step);
        match &self.streams[stream].1 {
            Some(step) if !self.is_left_behind(stream) => step.read(THINK_TIME_MAX).await,
            _ => Ok(()),
        }
    }

    /// The others have committed a step without this rank, and so what they resumed is kept for it no longer.
    fn is_left_behind(&self, stream: usize) -> bool {
        let mut plans = self.run.script.iter().flat_map(|action| match action {
            Action::Write(own, plan, _) => vec![(*own, plan.clone())],
            Action::Transact(_, steps, _) => steps.clone(),
            _ => Vec::new(),
        });
        let history = self.client.world().history();
        let lacks_it = |tag| history.commit_of(tag).is_some_and(|commit| !commit.has_rank(self.client.rank));
        plans.any(|(own, plan)| own == stream && lacks_it(plan.tag))
    }

    async fn rewind(&mut self, stream: usize, next: u64) -> Result<()> {
        self.go_on_from(stream, next, None);
        self.client.rewind(&self.lane(stream), next.checked_sub(1)).await
    }

    async fn write(&mut self, stream: usize, plan: &Rc<Plan>, until: Until) -> Result<()> {
        let (client, number) = (self.client.clone(), self.streams[stream].0);
        self.go_on_from(stream, number + 1, None);
        self.last.take().into_iter().for_each(Writer::forget);
        let mut begun = client.write(plan, number).await;
        if let Err(error) = &begun
            && self.survives(error)
            && client.world().rng.one_in(2)
        {
            begun = client.write(plan, number).await;
        }
        let written = match begun {
            Ok(writer) => Self::fill(self.last.insert(writer), client.rank, until).await,
            Err(error) => Err(error),
        };
        match written {
            // A faster rank may have rewound the stream before this one asks for the drain.
            Err(error) if error.kind() == ErrorKind::NotFound && self.is_forfeit(plan) => Ok(()),
            Err(error) if self.survives(&error) => Ok(()),
            written => written,
        }
    }

    async fn transact(&mut self, label: &str, steps: &[(usize, Rc<Plan>)], until: Until) -> Result<()> {
        let client = self.client.clone();
        self.last.take().into_iter().for_each(Writer::forget);
        let mut transaction =
            Transaction::begin(&client, Some(label), self.run.alone, steps[0].1.partial).await?;
        let mut result = Ok(());
        for (stream, plan) in steps {
            let number = self.streams[*stream].0;
            self.go_on_from(*stream, number + 1, None);
            if result.is_ok() {
                result = transaction.write(&client, plan, number).await;
            }
        }
        if result.is_err() || steps.iter().any(|(_, plan)| plan.aborter == Some(client.rank)) {
            transaction.abort();
        } else {
            result = transaction.commit().await;
            if result.is_ok() && until != Until::Voted {
                result = transaction.outcome().await;
            }
            if result.is_ok() && until == Until::Drained {
                result = client.drain().await;
            }
        }
        transaction.forget();
        result.or_else(|error| if self.survives(&error) { Ok(()) } else { Err(error) })
    }

    async fn fill(writer: &Writer, rank: u32, until: Until) -> Result<()> {
        let put = writer.put_all().await;
        if put.is_err() || writer.plan.aborter == Some(rank) {
            writer.abort();
            return put;
        }
        writer.commit().await?;
        match until {
            Until::Voted => Ok(()),
            Until::Committed => writer.outcome().await,
            Until::Drained => writer.drained().await,
        }
    }

    fn is_forfeit(&self, plan: &Plan) -> bool {
        self.client.world().history().commit_of(plan.tag).is_some_and(|commit| commit.is_forfeit())
    }

    /// Whether the program goes on after a step's error.
    fn survives(&self, error: &millpond_model::Error) -> bool {
        self.run.judge(error);
        let passing = matches!(error.kind(), ErrorKind::Aborted | ErrorKind::Full | ErrorKind::Corrupt);
        self.run.stubborn && passing && !error.message().starts_with("cannot go on")
    }
}
