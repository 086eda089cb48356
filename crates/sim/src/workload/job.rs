//! A job: runs of one program, one after another, and the launcher that starts and kills their ranks.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use millpond_model::{ClusterId, Error, StepKey};
use millpond_protocol::message::Join;

use super::{Plan, Stream, rank};
use crate::{Process, World, client::Client};

pub(crate) struct Job {
    pub(super) world: Rc<World>,
    name: &'static str,
    pub streams: Vec<Stream>,
    /// It is one process that writes alone.
    alone: bool,
    /// Its runs have tokens. Without them, only the death of all ranks keeps two runs apart.
    tokens: bool,
    step_bytes: u64,
    /// It runs on the node that no network reaches.
    rival: bool,
}

/// What all ranks of a run do, in order.
pub(super) enum Action {
    Resume(usize),
    /// Rewinds by this many steps.
    Rewind(usize, u64),
    Write(usize, Rc<Plan>, Until),
    /// One general transaction, with a label.
    Transact(&'static str, Vec<(usize, Rc<Plan>)>, Until),
    Drain,
    Finish(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Until {
    Voted,
    Committed,
    Drained,
}

/// When the first rank called a `Resume`, and what each cluster first answered. A run that two clusters have
/// answered is cut in two, and can commit nothing.
type Resume = (Duration, BTreeMap<Option<ClusterId>, Option<StepKey>>);

pub(super) struct Run {
    pub job: Rc<Job>,
    pub alone: bool,
    pub script: Vec<Action>,
    /// Its ranks go on to the next step after a failed one.
    pub stubborn: bool,
    /// This rank closes before this action.
    pub leaver: Option<(u32, usize)>,
    size: u32,
    began_at: Duration,
    pub clients: RefCell<Vec<Rc<Client>>>,
    /// A rank left before all had joined, so the others may be waiting for one that never comes.
    incomplete: Cell<bool>,
    /// A rank left without waiting for its steps.
    pub abandoned: Cell<bool>,
    /// By position in the script.
    pub resumes: RefCell<BTreeMap<usize, Resume>>,
    /// The ranks that ended well.
    pub succeeded: RefCell<BTreeSet<u32>>,
}

impl Job {
    pub fn draw(world: &Rc<World>, name: &'static str, streams: Vec<Stream>) -> Self {
        let (rng, capacity) = (&world.rng, world.setup.capacity);
        let step_bytes = (capacity / rng.pick(&[1, 2, 4, 16, 64]) * rng.pick(&[1, 1, 2])).min(3 << 20);
        let (alone, tokens) = (rng.one_in(5), rng.one_in(2));
        Self { world: world.clone(), name, streams, alone, tokens, step_bytes, rival: false }
    }

    /// One run on the other node.
    pub(crate) async fn intrude(world: &Rc<World>, streams: Vec<Stream>) {
        let job = Self {
            alone: false,
            tokens: true,
            rival: true,
            step_bytes: 1024,
            ..Self::draw(world, "rival", streams)
        };
        Rc::new(job).run_once().await;
    }

    pub(super) async fn work(self: &Rc<Self>) {
        let world = &self.world;
        let mut stragglers = Vec::new();
        for _ in 0..if world.setup.capacity > 1 << 20 { 1 } else { world.rng.within(1..=world.at_most(1, 4)) }
        {
            world.dawdle(Duration::from_millis(400)).await;
            stragglers.extend(self.run_once().await);
        }
        world
            .until(|| stragglers.iter().all(|rank| rank.is_dead()) && world.weather.has_cleared(world.now()))
            .await;
        self.run_once().await;
    }

    /// Returns the ranks that the launcher has failed to kill.
    async fn run_once(self: &Rc<Self>) -> Vec<Rc<Process>> {
        let (world, rng) = (&self.world, &self.world.rng);
        if world.setup.dedicated && !self.rival && world.weather.outages.get() == 0 {
            world.mend().await;
        }
        let (id, size) =
            (rng.within(0..=0xffff_ffff), if self.alone { 1 } else { rng.pick(&[1, 2, 2, 3, 4]) });
        let size = size.min(world.at_most(2, 4) as u32);
        let run = Rc::new(self.draw_run(id, size));
        let first = world.any_node();
        let node = |rank: u32| {
            if self.rival { world.setup.nodes } else { (first + rank as usize) % world.setup.nodes }
        };
        let ranks: Vec<_> = (0..size)
            .map(|rank| {
                let process = world.process_on(node(rank), format!("{}.{:02x}.{rank}", self.name, id & 0xff));
                let token = self.tokens.then(|| id.to_string());
                let join = (!self.alone).then(|| Join { name: self.name.to_owned(), run: token, rank, size });
                process.vital.set(true);
                world.launch(&process, rank::main(process.clone(), run.clone(), rank, join));
                process
            })
            .collect();
        let failed = || {
            (0..size).any(|rank| ranks[rank as usize].is_dead() && !run.succeeded.borrow().contains(&rank))
        };
        world.until(|| failed() || ranks.iter().all(|rank| rank.is_dead())).await;
        if !run.is_complete() || run.clients.borrow().len() < size as usize {
            world.weather.latecomers.set(true);
        }
        if ranks.iter().all(|rank| rank.is_dead()) {
            if run.is_calm() && !run.abandoned.get() {
                world.check(world.history().undisturbed(&run.tags()));
            }
            run.clients.take();
            return Vec::new();
        }
        world.weather.disturb(world.now());
        run.note_departure();
        if self.tokens && !self.rival && rng.one_in(2) && !world.weather.has_cleared(world.now()) {
            world.spawn(None, linger(world.clone(), ranks.clone()));
            return ranks;
        }
        for rank in &ranks {
            world.dawdle(Duration::from_millis(500)).await;
            world.weather.disturb(world.now());
            rank.kill();
        }
        Vec::new()
    }

    fn draw_run(self: &Rc<Self>, id: u64, size: u32) -> Run {
        let (world, rng, count) = (&self.world, &self.world.rng, self.streams.len());
        // A rerun from scratch usually finds steps in its way.
        let mut script: Vec<_> = (0..count).filter(|_| !rng.one_in(12)).map(Action::Resume).collect();
        let (mistakes, patience) = (rng.one_in(2), rng.pick(&[2, 5, 50]));
        let partial = size > 1 && rng.one_in(5);
        let plan = |stream: usize, bytes| {
            world.history().plan(|tag| {
                let plan =
                    Plan::simple(tag, (!self.alone).then_some(id), &self.streams[stream].name, size, 0);
                Plan { partial, ..plan }.vary(rng, bytes, world.setup.capacity / 128, mistakes)
            })
        };
        for _ in 0..rng.within(1..=if world.setup.capacity > 1 << 20 { 4 } else { world.at_most(4, 12) }) {
            let stream = rng.within(0..=count as u64 - 1) as usize;
            let waits = [Until::Committed, Until::Committed, Until::Drained];
            let until = if rng.one_in(patience) { rng.pick(&waits) } else { Until::Voted };
            script.push(match rng.within(0..=23) {
                0 => Action::Resume(stream),
                1 | 2 => Action::Rewind(stream, rng.within(0..=3)),
                3 => Action::Drain,
                4..=8 => {
                    let steps: Vec<_> =
                        (0..count).map(|stream| (stream, plan(stream, self.step_bytes / 2))).collect();
                    world.history().unite(&steps.iter().map(|(_, plan)| plan.tag).collect::<Vec<_>>());
                    Action::Transact(rng.pick(&["x", "y"]), steps, until)
                }
                _ => Action::Write(stream, plan(stream, self.step_bytes), until),
            });
        }
        script.extend((0..count).filter(|_| rng.one_in(6)).map(Action::Finish));
        let leaver = (rng.within(0..=size as u64 - 1) as u32, rng.within(0..=script.len() as u64) as usize);
        Run {
            job: self.clone(),
            alone: self.alone,
            script,
            stubborn: !rng.one_in(3),
            leaver: rng.one_in(if partial { 2 } else { 10 }).then_some(leaver),
            size,
            began_at: world.now(),
            clients: RefCell::default(),
            incomplete: Cell::new(false),
            abandoned: Cell::new(false),
            resumes: RefCell::default(),
            succeeded: RefCell::default(),
        }
    }
}

/// Ranks of a failed run that go on beside its successor, which may suffer for it.
async fn linger(world: Rc<World>, ranks: Vec<Rc<Process>>) {
    ranks.iter().for_each(|rank| rank.pause(world.rng.delay(Duration::from_secs(2))));
    let end = world.now() + Duration::from_secs(3);
    world
        .until(|| {
            world.weather.disturb(world.now() + Duration::from_millis(100));
            world.now() > end || ranks.iter().all(|rank| rank.is_dead())
        })
        .await;
    ranks.iter().for_each(|rank| rank.kill());
}

impl Run {
    fn is_calm(&self) -> bool {
        self.job.world.weather.is_calm_since(self.began_at) && self.is_complete()
    }

    pub fn is_complete(&self) -> bool {
        let clients = self.clients.borrow();
        self.size == 1
            || (!self.incomplete.get() && clients.iter().all(|client| client.buffers_met.get() == 1))
    }

    pub fn note_departure(&self) {
        self.incomplete.set(self.incomplete.get() || self.clients.borrow().len() < self.size as usize);
    }

    fn tags(&self) -> BTreeSet<usize> {
        let tags = |action: &Action| match action {
            Action::Write(_, plan, _) => vec![plan.tag],
            Action::Transact(_, steps, _) => steps.iter().map(|(_, plan)| plan.tag).collect(),
            _ => Vec::new(),
        };
        self.script.iter().flat_map(tags).collect()
    }

    /// Shows the checkers an error that a rank got.
    pub fn judge(&self, error: &Error) {
        let world = &self.job.world;
        let checked = world.history().failed(error, self.is_calm(), self.is_complete());
        world.check(checked);
    }
}
