//! Chooses which task runs, and which is killed.

use std::{
    cell::Cell,
    collections::BTreeMap,
    pin::Pin,
    rc::Rc,
    task::{Context, Waker},
};

use super::{Probe, job::Nature, life, logs::Output, site::Site, world::World};

/// A job that has not ended so many turns after its last fault hangs.
const TURNS_MAX: u64 = 1_000_000;
/// A task runs for up to so many turns in a row, so that others stand still at every point.
const BURST_MAX: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Life(u32),
    Relay(u32),
    Cutter(usize),
}

struct Schedule<'w> {
    world: &'w World,
    tasks: BTreeMap<Role, Pin<Box<dyn Future<Output = ()> + 'w>>>,
    /// By rank: how many lives it has had, and the steps of the present one.
    lives: Vec<(u64, Rc<Cell<u64>>)>,
}

pub fn run(world: &World) {
    let (rng, job) = (&world.rng, &world.job);
    world.trace(format_args!("a {:?} job of {} rounds on the sites {:?}", job.nature, job.rounds, job.sites));
    let lives = job.sites.iter().map(|_| Default::default()).collect();
    let mut schedule = Schedule { world, tasks: BTreeMap::new(), lives };
    (0..job.site_count()).for_each(|site| schedule.start_site(site));
    let (mut faults, mut turns) = (rng.within(1..=12), 0);
    let turns_between_faults = 50 + rng.scaled(100 * job.messages.len() as u64, 3);
    while !world.is_over.get() && !schedule.has_ended() {
        let role =
            *schedule.tasks.keys().nth(rng.bits() as usize % schedule.tasks.len()).expect("it is there");
        for _ in 0..=rng.scaled(BURST_MAX, 6) {
            schedule.poll(role);
            turns += 1;
            if faults > 0 && rng.one_in(turns_between_faults) {
                (faults, turns) = (faults - 1, 0);
                schedule.strike(role);
                while rng.one_in(4) {
                    schedule.strike(Role::Life(rng.within(0..=u64::from(job.size()) - 1) as u32));
                }
            }
        }
        if turns > TURNS_MAX {
            world.require(Err("the job does not end".into()));
        }
    }
    if !world.is_over.get() {
        world.require(world.checker.borrow().check_job(job));
    }
}

impl Schedule<'_> {
    fn has_ended(&self) -> bool {
        let checker = self.world.checker.borrow();
        (0..self.world.job.size())
            .all(|rank| checker.has_ended(rank) && self.world.logs_of(rank).pipe.borrow().is_empty())
    }

    fn poll(&mut self, role: Role) {
        if let Some(task) = self.tasks.get_mut(&role).filter(|_| !self.world.is_over.get())
            && task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
        {
            self.tasks.remove(&role);
        }
    }

    fn start_site(&mut self, number: usize) {
        let (world, site) = (self.world, self.world.sites.borrow()[number].clone());
        self.tasks.insert(Role::Cutter(number), Box::pin(site.clone().take_cuts(world)));
        for rank in world.job.ranks_of(number) {
            self.tasks.insert(Role::Relay(rank), Box::pin(site.clone().relay(world, rank)));
            self.start_life(rank);
        }
    }

    fn start_life(&mut self, rank: u32) {
        let (world, life) = (self.world, &mut self.lives[rank as usize]);
        *life = (life.0 + 1, Rc::default());
        let (number, steps) = life.clone();
        if number > 1 {
            world.report.borrow_mut().restarts += 1;
            if world.job.nature == Nature::Deterministic {
                world.reach(Probe::DeterministicReplay);
            }
        }
        let task = async move {
            let Err(error) = life::live(world, rank, number, &steps).await else { return };
            let has_diverged = world.job.nature == Nature::Divergent && error.message().contains("diverged");
            if !has_diverged || world.report.borrow().restarts == 0 {
                return world.require(Err(format!("rank {rank} fails: {error}")));
            }
            world.trace(format_args!("rank {rank} rightly fails: {error}"));
            world.is_over.set(true);
            if rank != 0 {
                world.reach(Probe::DivergenceSeenByReceiver);
            }
        };
        self.tasks.insert(Role::Life(rank), Box::pin(task));
    }

    /// Strikes the task, or its whole site.
    fn strike(&mut self, role: Role) {
        let (world, job) = (self.world, &self.world.job);
        let role = if job.nature == Nature::Divergent { Role::Life(0) } else { role };
        let is_loss = job.site_count() > 1 && world.rng.one_in(3);
        match role {
            Role::Life(rank) | Role::Relay(rank) if is_loss => self.lose(job.sites[rank as usize]),
            Role::Life(rank) | Role::Relay(rank) => self.kill(rank),
            Role::Cutter(site) if is_loss => self.lose(site),
            Role::Cutter(site) => {
                world.trace(format_args!("FAULT: site {site}'s cut is left to another supervisor"));
                self.tasks.insert(role, Box::pin(world.sites.borrow()[site].clone().take_cuts(world)));
            }
        }
    }

    fn kill(&mut self, rank: u32) {
        let (world, logs) = (self.world, self.world.logs_of(rank));
        if self.tasks.remove(&Role::Life(rank)).is_none() {
            return;
        }
        world.trace(format_args!("FAULT: rank {rank} is killed"));
        if logs.event_bytes() > logs.progress.latest().bytes {
            world.reach(Probe::KilledBeforePublishing);
        }
        if world.checker.borrow().has_seen_more(rank, self.lives[rank as usize].1.get()) {
            world.reach(Probe::KilledInReplay);
        }
        logs.pipe.borrow_mut().push_back(Output::GoTo(0));
        self.start_life(rank);
    }

    fn lose(&mut self, site: usize) {
        let world = self.world;
        world.trace(format_args!("FAULT: site {site} is lost"));
        for rank in world.job.ranks_of(site) {
            world.checker.borrow_mut().handle_loss(rank);
            if world.logs_of(rank).event_bytes() > world.store.borrow()[rank as usize].mark().bytes {
                world.reach(Probe::SiteLostWithEvents);
            }
        }
        world.sites.borrow_mut()[site] = Rc::new(Site::restore(&world.job, site, &world.store.borrow()));
        self.start_site(site);
    }
}
