//! A job whose ranks are started again, each alone and on any node, and repeat their calls from a log.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    task::Poll,
    time::Duration,
};

use millpond_model::{ErrorKind, Result, StepKey, error};
use millpond_protocol::{
    codec,
    life::Life,
    message::{Attempt, Join, Lane, Request, Role, Turn},
    session::{Counts, DraftId},
};

use super::{Plan, Stream, THINK_TIME_MAX};
use crate::{
    Probe, Process, World,
    check::Invariant,
    client::{Client, Step},
};

const RESTORE_TRIES_MAX: u32 = 4;

struct Run {
    world: Rc<World>,
    /// The checkpoints' stream, and one that is rewound to go with it.
    streams: [Stream; 2],
    alone: bool,
    size: u32,
    id: u64,
    /// Each write's stream, plan and iteration, and whether its outcome is awaited.
    script: Vec<(usize, Rc<Plan>, u64, bool)>,
    began_at: Duration,
    clients: RefCell<Vec<Rc<Client>>>,
    has_failed: Cell<bool>,
}

/// What the engine keeps of one rank through all its lives.
#[derive(Default)]
struct Log {
    has_joined: Cell<bool>,
    resumed: RefCell<Option<Option<StepKey>>>,
    has_rewound: Cell<bool>,
    /// How many of the script's writes have begun, and have come to their commit.
    begun: Cell<usize>,
    committed: Cell<usize>,
    /// The log before this write has been trimmed.
    kept: Cell<usize>,
    has_settled: Cell<bool>,
    has_ended: Cell<bool>,
}

pub(crate) async fn drive_restarted(world: &Rc<World>) {
    let streams = draw_streams(world);
    world.mend().await;
    world.weather.streams.replace(streams.to_vec());
    run_restarted(world, streams).await;
    world.steady().await;
    world.stop(true).await;
}

pub(super) fn draw_streams(world: &World) -> [Stream; 2] {
    let rng = &world.rng;
    [
        world.stream("state", rng.pick(&[None, Some(1), Some(1), Some(2)]), rng.one_in(4)),
        world.stream("probes", None, rng.one_in(4)),
    ]
}

pub(super) async fn run_restarted(world: &Rc<World>, streams: [Stream; 2]) {
    for is_last in [false, false, true].into_iter().skip(3 - world.at_most(2, 3) as usize) {
        world.until(|| !is_last || world.weather.has_cleared(world.now())).await;
        if world.weather.outages.get() == 0 {
            world.mend().await;
        }
        Rc::new(Run::draw(world, streams.clone())).supervise().await;
    }
}

impl Run {
    fn draw(world: &Rc<World>, streams: [Stream; 2]) -> Self {
        let (rng, capacity) = (&world.rng, world.setup.capacity.min(256 << 10));
        let (alone, id) = (rng.one_in(8), rng.within(0..=0xffff_ffff));
        let (size, bytes) =
            (if alone { 1 } else { rng.pick(&[1, 2, 2, 3, 4]) }, capacity / rng.pick(&[4, 16, 64]));
        let plan = |stream: usize| {
            world.history().plan(|tag| {
                // A partial plan has just the forms in which a rank's own part can be checked alone.
                let plan = Plan::simple(tag, (!alone).then_some(id), &streams[stream].name, size, 0);
                let plan = Plan { partial: stream == 0, ..plan }.vary(rng, bytes, capacity / 128, false);
                Plan { partial: false, subs: Vec::new(), ..plan }
            })
        };
        let writes =
            (0..rng.within(2..=world.at_most(3, 10))).flat_map(|iteration| [(1, iteration), (0, iteration)]);
        let writes = writes.filter(|_| !rng.one_in(3));
        let script =
            writes.map(|(stream, iteration)| (stream, plan(stream), iteration, rng.one_in(8))).collect();
        let (clients, has_failed) = Default::default();
        Self {
            world: world.clone(),
            streams,
            alone,
            size,
            id,
            script,
            began_at: world.now(),
            clients,
            has_failed,
        }
    }

    /// A server that a rank has embedded may stop while that is away.
    fn is_calm(&self) -> bool {
        self.world.weather.is_calm_since(self.began_at) && !self.world.weather.transient.get()
    }

    async fn supervise(self: &Rc<Self>) {
        let (world, team) = (&self.world, super::Team::default());
        for rank in 0..self.size {
            let run = self.clone();
            team.spawn(world, async move { run.keep_alive(rank).await });
        }
        world.until(|| !team.is_working()).await;
        if self.has_failed.get() {
            world.weather.latecomers.set(true);
            world.weather.disturb(world.now());
        } else if self.is_calm() {
            let tags: BTreeSet<_> = self.script.iter().map(|write| write.1.tag).collect();
            world.check(world.history().undisturbed(&tags));
        }
        self.clients.take();
        let launcher = world.process("launcher");
        let (own, job) = (launcher.clone(), self.id);
        world.launch(&launcher, async move {
            let Ok(client) = Client::open(&own, None).await else { return };
            if client.attach(Role::Reader).await.is_ok() {
                let _ = client.call(Request::Attempt(Attempt::Over, Some(job))).await;
                let _ = client.close().await;
            }
        });
        world.until(|| launcher.is_dead()).await;
    }

    async fn keep_alive(self: &Rc<Self>, rank: u32) {
        let (world, log) = (&self.world, Rc::new(Log::default()));
        let (lineage, mut node) = (world.id(), world.any_node());
        for number in 1.. {
            let process = world.process_on(node, format!("mpi.{:02x}.{rank}.{number}", self.id & 0xff));
            let (run, own, own_log) = (self.clone(), process.clone(), log.clone());
            let life = Life { lineage, job: self.id, number, has_joined: log.has_joined.get() };
            world.launch(&process, async move {
                match run.live(&own, rank, life, &own_log).await {
                    Ok(()) => own_log.has_ended.set(true),
                    Err(error) => run.fail(&error),
                }
            });
            world.until(|| process.is_dead() || self.has_failed.get()).await;
            process.kill();
            if log.has_ended.get() || self.has_failed.get() {
                return;
            }
            world.dawdle(Duration::from_millis(300)).await;
            if world.nodes()[node].server().is_none() || world.rng.one_in(3) {
                node = world.any_node();
            }
        }
    }

    fn fail(&self, error: &millpond_model::Error) {
        let clients = self.clients.borrow();
        let is_whole =
            clients.iter().all(|own| own.buffers_met.get() == 1 && own.cluster == clients[0].cluster);
        self.world.check(self.world.history().failed(error, self.is_calm(), is_whole));
        let has_cause = !self.is_calm() || error.kind() == ErrorKind::Corrupt;
        self.world.check(Invariant::NoNeedlessFailure.demands(has_cause, || error.to_string()));
        self.has_failed.set(true);
    }

    fn lane(&self, stream: usize) -> Lane {
        Lane { stream: self.streams[stream].name.clone(), alone: self.alone }
    }

    async fn live(&self, process: &Rc<Process>, rank: u32, life: Life, log: &Log) -> Result<()> {
        let (world, size) = (&self.world, self.size);
        world.dawdle(Duration::from_millis(100)).await;
        let join = (!self.alone).then(|| Join {
            name: "mpi".to_owned(),
            run: Some(self.id.to_string()),
            rank,
            size,
        });
        let client = Client::open_as(process, join, Some(life)).await?;
        self.clients.borrow_mut().push(client.clone());
        client.take_standing().await?;
        log.has_joined.set(true);
        if client.session().is_over() && !log.has_settled.get() {
            return Err(error!(Unavailable, "rank {rank} has been given up"));
        }
        world.probe_if(client.session().is_over(), Probe::RestartedAfterClose);
        let (first, position) = self.start_up(&client, life, log).await?;
        let (think_time, mut unsettled) =
            (world.rng.delay(THINK_TIME_MAX), BTreeMap::<DraftId, usize>::new());
        for (position, (stream, plan, iteration, waits)) in self.script.iter().enumerate().skip(position) {
            let writer = if position < log.begun.get() {
                client.write_again(plan, first + iteration).await?
            } else {
                world.sleep(think_time + world.rng.delay(think_time)).await;
                client.write(plan, first + iteration).await?
            };
            log.begun.set(log.begun.get().max(position + 1));
            let (put, is_past) = (writer.put_all().await, client.session().is_decided_before(writer.id()));
            if put.is_err() {
                writer.abort();
                return put;
            }
            let is_first = position >= log.committed.get();
            log.committed.set(log.committed.get().max(position + 1));
            world.probe_if(!is_first, if is_past { Probe::WriteDropped } else { Probe::WrittenAgain });
            if *stream == 0 && is_first && !is_past && !world.rng.one_in(5) {
                let counts = client.session().counts(Some(writer.id())).expect("no other step is open");
                writer.put_snapshot(&codec::encode(&(counts, position + 1))).await?;
                unsettled.insert(writer.id(), position + 1);
            }
            writer.commit().await?;
            if *waits {
                writer.outcome().await?;
            }
            writer.forget();
            client
                .with(|session| session.take_settled())
                .into_iter()
                .for_each(|id| log.kept.set(unsettled[&id]));
        }
        let newest = client.session().newest();
        let settle = |session: &mut millpond_protocol::session::Session| match session
            .oldest_undecided(newest, false)
        {
            None => Poll::Ready(session.take_failure().map_or(Ok(()), Err)),
            Some(_) => Poll::Pending,
        };
        client.wait("outcomes", settle).await?;
        log.has_settled.set(true);
        client.close().await?;
        world.dawdle(Duration::from_millis(300)).await;
        Ok(())
    }

    /// Returns the number of the run's first step, and where in the script this life begins.
    async fn start_up(&self, client: &Rc<Client>, life: Life, log: &Log) -> Result<(u64, usize)> {
        let (lanes, earlier) = ([self.lane(0), self.lane(1)], log.resumed.borrow().clone());
        let again = async |lane, turn, kept| {
            client.wait("a turn", |session| session.turn_again(lane, turn, 1, Some(kept)).map(Ok)).await
        };
        let resumed = match earlier {
            Some(step) => {
                again(&lanes[0], Turn::Resume, step.as_ref().map(|step| step.number)).await.map(|()| step)?
            }
            None => {
                for stream in &self.streams {
                    client.configure(stream).await?;
                }
                let step = client.resume(&lanes[0]).await?;
                let key = step.as_ref().map(|step| step.key.clone());
                step.into_iter().for_each(Step::close);
                log.resumed.replace(Some(key.clone()));
                key
            }
        };
        let done = resumed.as_ref().map(|step| step.number);
        let first = done.map_or(0, |done| done + 1);
        let restored = if life.number > 1 { self.restore(client).await? } else { None };
        let (position, kept) = (restored.unwrap_or(0), log.kept.get());
        if position < kept {
            return Err(error!(
                Unavailable,
                "a rank goes back to write {position}, and its log begins at {kept}"
            ));
        } else if restored.is_some() {
            return Ok((first, position));
        }
        if let Some(step) = resumed.filter(|_| self.is_calm()) {
            let step = client.reopen(step).await?;
            let read = step.fetch(THINK_TIME_MAX).await;
            step.close();
            read?;
        }
        match log.has_rewound.get() {
            true => again(&lanes[1], Turn::Rewind(done), done).await?,
            false => client.rewind(&lanes[1], done).await?,
        }
        log.has_rewound.set(true);
        Ok((first, 0))
    }

    async fn restore(&self, client: &Rc<Client>) -> Result<Option<usize>> {
        let mut restored = self.try_restore(client).await;
        for _ in 1..RESTORE_TRIES_MAX {
            if restored.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                restored = self.try_restore(client).await;
            }
        }
        restored
    }

    async fn try_restore(&self, client: &Rc<Client>) -> Result<Option<usize>> {
        let Some((step, is_own, snapshot)) = client.checkpoint(&self.lane(0)).await? else { return Ok(None) };
        let (counts, position): (Counts, usize) = codec::decode("a snapshot", &snapshot)?;
        let (read, plan) = (step.fetch(Duration::from_millis(20)).await, &self.script[position - 1].1);
        step.close();
        let (meta, arrays) = read?;
        let (attrs, variables) = plan.expected(&meta);
        let is_right = |(variable, bytes): &(&super::Variable, Vec<u8>)| {
            meta.find(&variable.name).is_some_and(|position| arrays[position] == *bytes)
        };
        self.world.check(
            Invariant::WholeOrAbsent.demands(meta.attrs == attrs && variables.iter().all(is_right), || {
                format!("rank {} goes on from a step that is not {plan:?}", client.rank)
            }),
        );
        self.world.probe(if is_own { Probe::RestoredOwnPart } else { Probe::RestoredWhole });
        client.with(|session| session.jump(counts));
        Ok(Some(position))
    }
}
