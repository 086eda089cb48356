//! A job that writes raw steps, and analysers that compete to claim each, write a result and remove it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use millpond_model::{Error, ErrorKind, Result, StepKey};
use millpond_protocol::{
    deal::Deed,
    message::{Join, Role},
};

use super::{Job, Plan, Stream, THINK_TIME_MAX};
use crate::{
    FAILURE_TIMEOUT, Probe, Process, World,
    check::{Analysis, Invariant},
    client::{Client, Step, Transaction},
    faults,
    world::TIMEOUT,
};

struct Pipeline {
    world: Rc<World>,
    /// The store of the results, which may be the same.
    results: Rc<World>,
    raw: Stream,
}

/// One run of an analyser.
struct Team {
    pipeline: Rc<Pipeline>,
    name: &'static str,
    /// Its group's name and run. `None` for one process that works alone.
    group: Option<(String, u64)>,
    /// It is the last, and makes no mistakes.
    sweeps: bool,
    began_at: Duration,
    /// What each of its transactions has claimed, and writes.
    tasks: RefCell<BTreeMap<u64, Rc<Task>>>,
    /// How many ranks have closed without an error.
    succeeded: Cell<u32>,
    /// How many have opened the stores, and whether one left before all had.
    opened: Cell<u32>,
    incomplete: Cell<bool>,
}

struct Task {
    raw: StepKey,
    /// Each with its store.
    steps: Vec<(usize, Rc<Plan>)>,
    removes: bool,
}

pub(crate) async fn drive_pipeline(world: &Rc<World>) {
    let rng = &world.rng;
    let results = if rng.one_in(3) { world.clone() } else { world.add_store() };
    if results.store > 0 {
        faults::unleash(&results);
        results.start_up().await;
    }
    world.start_up().await;
    run_pipeline(world, results).await;
    world.settle_all().await;
    for world in world.all() {
        world.stop(true).await;
    }
    world.check(world.check_workflow());
}

pub(super) async fn run_pipeline(world: &Rc<World>, results: Rc<World>) {
    let rng = &world.rng;
    let raw = world.stream("raw", rng.pick(&[None, None, Some(1)]), rng.one_in(4));
    let (pipeline, names) =
        (Rc::new(Pipeline { world: world.clone(), results, raw }), &["x", "y"][..rng.pick(&[1, 1, 2])]);
    while !pipeline.enrol(names).await {}
    let (producing, analysers) = (Rc::new(Cell::new(true)), super::Team::default());
    for position in 0..rng.within(1..=world.at_most(1, 3)) as usize {
        let (pipeline, producing) = (pipeline.clone(), producing.clone());
        let (name, group) = (names[position % names.len()], rng.one_in(3).then(|| format!("team{position}")));
        analysers.spawn(world, async move {
            while producing.get() {
                pipeline.analyse(name, group.clone(), false).await;
                // A root must last for a while to give up a dead client, so in a long run they come less often.
                let (world, rest) = (&pipeline.world, pipeline.world.rng.delay(2 * FAILURE_TIMEOUT));
                world.sleep(FAILURE_TIMEOUT / 2 + rest + world.now().saturating_sub(TIMEOUT) / 2).await;
            }
        });
    }
    Rc::new(Job::draw(world, "a", vec![pipeline.raw.clone()])).work().await;
    producing.set(false);
    world.until(|| !analysers.is_working() && world.weather.has_cleared(world.now())).await;
    let last = world.history().commits.keys().last().copied().unwrap_or_default();
    world.workflow.borrow_mut().swept_up_to = world.weather.latecomers.get().then_some(last);
    for name in names {
        while !pipeline.analyse(name, None, true).await {}
    }
}

impl Pipeline {
    async fn mend(&self) {
        for world in
            self.world.all().iter().filter(|own| own.setup.dedicated && own.weather.outages.get() == 0)
        {
            world.mend().await;
        }
    }

    /// Makes the claimants' names known before the first step. False if that has failed.
    async fn enrol(self: &Rc<Self>, names: &'static [&'static str]) -> bool {
        self.mend().await;
        let (world, process) = (&self.world, self.world.process("enroller"));
        let (own, pipeline) = (process.clone(), self.clone());
        world.launch(&process, async move {
            let enrol = async {
                let (client, raw) = (Client::open(&own, None).await?, &pipeline.raw.name);
                let mut transaction = Transaction::begin(&client, None, true, false).await?;
                for name in names {
                    transaction.claim(&client, raw, name, FAILURE_TIMEOUT / 8).await?;
                }
                transaction.abort();
                transaction.forget();
                client.drain().await?;
                if client.stored(raw).await?.state.claimants.len() == names.len() {
                    let mut workflow = own.world.workflow.borrow_mut();
                    (workflow.raw, workflow.names) = (Some(raw.clone()), names.to_vec());
                }
                client.close().await
            };
            let _ = enrol.await;
        });
        world.until(|| process.is_dead()).await;
        world.workflow.borrow().raw.is_some()
    }

    /// True if all ranks ended well.
    async fn analyse(self: &Rc<Self>, name: &'static str, group: Option<String>, sweeps: bool) -> bool {
        self.mend().await;
        let (world, group) = (&self.world, group.map(|group| (group, self.world.id())));
        let (tasks, succeeded, opened, incomplete) = Default::default();
        let team = Rc::new(Team {
            pipeline: self.clone(),
            name,
            group,
            sweeps,
            began_at: world.now(),
            tasks,
            succeeded,
            opened,
            incomplete,
        });
        let launch = |rank| {
            let process = world.process(format!("{name}.{:02x}.{rank}", world.id() & 0xff));
            process.vital.set(true);
            world.launch(&process, team.clone().main(process.clone(), rank));
            process
        };
        let ranks: Vec<_> = (0..team.size()).map(launch).collect();
        let dead = || ranks.iter().filter(|rank| rank.is_dead()).count() as u32;
        world.until(|| dead() > team.succeeded.get() || dead() == team.size()).await;
        for rank in ranks.iter().filter(|rank| !rank.is_dead()) {
            world.dawdle(FAILURE_TIMEOUT).await;
            world.strike(rank, crate::Blow::Kill);
        }
        team.succeeded.get() == team.size()
    }
}

impl Team {
    fn size(&self) -> u32 {
        if self.group.is_some() { 2 } else { 1 }
    }

    async fn main(self: Rc<Self>, process: Rc<Process>, rank: u32) {
        let Pipeline { world, results, .. } = &*self.pipeline;
        let join =
            self.group.clone().map(|(name, run)| Join { name, run: Some(run.to_string()), rank, size: 2 });
        let twin = (results.store > 0).then(|| process.enter(results));
        let (mut clients, mut result) = (Vec::new(), Ok(()));
        for process in [process.clone()].iter().chain(&twin) {
            match Client::open(process, join.clone()).await {
                Ok(client) => clients.push(client),
                Err(error) => return self.judge(&error),
            }
            // Only a server of each store can settle what an earlier analyser has left in doubt.
            result = result.and(clients[clients.len() - 1].attach(Role::Writer).await);
        }
        self.opened.update(|count| count + 1);
        for position in 0..if self.sweeps { u64::MAX } else { 8 } {
            match if result.is_ok() { self.transact(&clients, position).await } else { break } {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) if !self.sweeps && is_passing(&error) => {
                    world.probe_if(error.message().contains("claims went to others"), Probe::ClaimTakenBack);
                    world.probe_if(error.message().contains("a transaction with /"), Probe::JointAborted);
                }
                Err(error) => result = Err(error),
            }
        }
        self.incomplete.update(|so| so || self.opened.get() < self.size());
        for client in clients.iter().rev() {
            result = result
                .and(client.close().await.or_else(|own| if is_passing(&own) { Ok(()) } else { Err(own) }));
        }
        match result {
            Ok(()) => self.succeeded.update(|count| count + 1),
            Err(error) => self.judge(&error),
        }
        world.dawdle(Duration::from_millis(500)).await;
    }

    fn judge(&self, error: &Error) {
        let world = &self.pipeline.world;
        // The last embedded server may stop while a writer that comes over the network is between two.
        let is_stranded = error.message().contains("the buffer was lost")
            && world.all().iter().any(|own| own.setup.over_tcp && !own.setup.dedicated);
        let calm = world.weather.is_calm_since(self.began_at) && !self.incomplete.get();
        world.judge(error, calm && !is_stranded, calm || self.group.is_none());
    }

    /// False if there was nothing to claim.
    async fn transact(&self, clients: &[Rc<Client>], position: u64) -> Result<bool> {
        let Pipeline { world, raw, .. } = &*self.pipeline;
        // Either store may be the one that holds the outcome.
        let first = &clients
            [self.group.as_ref().map_or_else(|| world.id(), |group| group.1) as usize % clients.len()];
        let mut transaction = Transaction::begin(first, None, self.group.is_none(), false).await?;
        let limit = FAILURE_TIMEOUT * if self.sweeps { 6 } else { 2 };
        let mut result = match transaction.claim(&clients[0], &raw.name, self.name, limit).await {
            Ok(Some(step)) => {
                let written = self.distil(&mut transaction, clients, &step, position).await;
                step.close();
                written.map(|()| true)
            }
            other => other.map(|_| false),
        };
        if result != Ok(true) || (!self.sweeps && world.rng.one_in(12)) {
            transaction.abort();
        } else if let Err(error) = transaction.commit().await {
            result = Err(error);
        } else if self.sweeps || world.rng.one_in(2) {
            result = transaction.outcome().await.and(result);
        }
        transaction.forget();
        result
    }

    async fn distil(
        &self,
        transaction: &mut Transaction,
        clients: &[Rc<Client>],
        step: &Step,
        position: u64,
    ) -> Result<()> {
        let world = &self.pipeline.world;
        let task =
            self.tasks.borrow_mut().entry(position).or_insert_with(|| self.draw_task(&step.key)).clone();
        world.check(Invariant::ExactlyOnce.demands(
            task.raw == step.key || self.incomplete.get() || !world.weather.is_calm_since(self.began_at),
            || format!("one rank has claimed {}, and another {}", task.raw, step.key),
        ));
        // A step that a rewind has taken away cannot be read, and its claim then fails at the commit.
        let is_gone = |kind| kind == ErrorKind::NotFound || world.history().is_removed(&step.key);
        step.read(THINK_TIME_MAX)
            .await
            .or_else(|error| if is_gone(error.kind()) { Ok(()) } else { Err(error) })?;
        for (store, plan) in &task.steps {
            transaction.write(&clients[*store], plan, plan.tag as u64).await?;
        }
        if task.removes {
            world.history().consumable.insert(step.key.serial);
            transaction.add_deed(&clients[0], Deed::Remove(step.key.clone())).await?;
        }
        Ok(())
    }

    /// Results are numbered by their tags, so that nothing but the claim keeps a second one out.
    fn draw_task(&self, raw: &StepKey) -> Rc<Task> {
        let (Pipeline { world, results, .. }, rng) = (&*self.pipeline, &self.pipeline.world.rng);
        let plan = |(own, kind): (&Rc<World>, &str)| {
            // Groups would fence each other in one stream.
            let stream = format!("{kind}-{}", self.group.as_ref().map_or(self.name, |group| &group.0));
            let plan = |tag| {
                Plan::simple(
                    tag,
                    self.group.as_ref().map(|own| own.1),
                    &stream,
                    self.size(),
                    rng.scaled(4096, 6),
                )
            };
            (own.store, own.history().plan(plan))
        };
        let steps: Vec<_> =
            [(results, "result"), (world, "note")].into_iter().take(rng.pick(&[1, 2])).map(plan).collect();
        let tags: Vec<_> = steps.iter().map(|(store, plan)| (*store, plan.tag)).collect();
        for own in world.all() {
            own.history()
                .unite(&tags.iter().filter(|tag| tag.0 == own.store).map(|tag| tag.1).collect::<Vec<_>>());
        }
        world.workflow.borrow_mut().analyses.push(Analysis {
            raw: raw.clone(),
            name: self.name,
            steps: tags,
        });
        Rc::new(Task { raw: raw.clone(), steps, removes: !rng.one_in(3) })
    }
}

/// Whether an analyser goes on to its next transaction.
fn is_passing(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Aborted | ErrorKind::Conflict)
}
