//! How a server takes its node's log, and how it gives that up.

use std::{
    cell::{Cell, RefCell},
    net::Ipv4Addr,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
};

use millpond_archive::NoSteps;
use millpond_model::{Address, BufferId, Extent, Result, ServerId};
use millpond_protocol::{
    journal::{Card, Change},
    node::{Buffer, Config, Ending, Node},
};

use super::{Server, Shared};
use crate::{
    FAILURE_TIMEOUT, Point, Probe, Process,
    machine::{Listener, Log},
    pool::Pool,
    world::TIMEOUT,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Embedded,
    Dedicated,
    Standby,
}

/// What the thread that has the epoch is doing, for its file system's hook.
#[derive(Clone, Default)]
pub(super) struct Phase(Arc<AtomicU8>);

impl Phase {
    pub fn set(&self, point: Point) {
        self.0.store(point as u8, Ordering::Relaxed);
    }

    fn point(&self) -> Point {
        [Point::Starting, Point::Draining, Point::Stopping][self.0.load(Ordering::Relaxed) as usize]
    }
}

impl Process {
    /// Starts a server in this process. False if another has the node's seat.
    pub async fn serve(self: &Rc<Self>, kind: Kind) -> Result<bool> {
        if self.machine.seat.get().is_some() {
            return Ok(false);
        }
        self.machine.seat.set(Some(self.pid));
        let started = start(self, kind).await;
        if let Err(error) = &started {
            trace!(self, "cannot start a server: {error}");
            self.machine.seat.set(None);
        }
        started.map(|()| true)
    }
}

async fn start(process: &Rc<Process>, kind: Kind) -> Result<()> {
    let (embedded, standby) = (kind == Kind::Embedded, kind == Kind::Standby);
    let (world, machine, phase) = (&process.world, &process.machine, Phase::default());
    let (own_phase, server) = (phase.clone(), ServerId(world.id()));
    let directory = process.io(|| process.directory(process.fs(move || Some(own_phase.point())))).await?;
    let journal = process.io(|| directory.journal()).await?;
    let is_current = |log: &Rc<Log>| {
        log.shadow.borrow().cluster().is_none() || log.shadow.borrow().is_marked_in(journal.contents())
    };
    let adopted = machine.log().filter(is_current);
    world.probe_if(adopted.is_some(), Probe::Takeover);
    if let Some(old) = machine.log().filter(|_| adopted.is_none()) {
        world.probe(Probe::LogSetAside);
        world.watch_leaving_out(old.id);
    }
    // Among embedded servers, an outage lasts until one that starts has waited for the others, and recovers.
    let mut others = world.nodes().iter().filter_map(|node| node.server());
    let is_outage = !world.setup.dedicated && !world.weather.is_calm_since(world.now());
    if is_outage && others.any(|other| world.now() - other.rooted_at.get() > FAILURE_TIMEOUT) {
        world.weather.disturb(world.now() + 4 * FAILURE_TIMEOUT);
    }
    let log = adopted.clone().unwrap_or_else(|| create_log(process));
    let card = Card {
        buffer: log.id,
        server,
        node: format!("n{}", machine.index),
        slot: 0,
        host: String::new(),
        pid: process.pid,
        uid: 0,
        path_hash: 0,
        folder: "/shm".into(),
        address: Address::new(&[Ipv4Addr::LOCALHOST.into()], process.pid as u16),
        embedded,
        standby,
    };
    log.embedded.set(embedded);
    log.uninvited.set(standby && adopted.is_none());
    world.weather.transient.update(|transient| transient || embedded);
    process.io(|| directory.post_card(&card)).await?;
    trace!(
        process,
        "serves node {} with the {} {:?}",
        machine.index,
        ["new", "old"][usize::from(adopted.is_some())],
        log.id
    );

    let buffer = Buffer::replay(&log.frames.borrow())?;
    world.probe_if(!buffer.undrained(journal.contents()).is_empty(), Probe::TakeoverWithUndrained);
    log.pool.borrow_mut().uses.forget_jobs();
    let setup = &world.setup;
    let config = Config {
        card: card.clone(),
        memory_bytes: setup.capacity,
        spill_bytes: setup.spill_bytes,
        copies: Some(setup.copies),
        placement: Some(setup.placement),
        fan_in: setup.fan_in,
        outline_above_ranks: if world.seed % 7 == 0 { 1 } else { 16 },
        timeout: TIMEOUT,
        failure_timeout: FAILURE_TIMEOUT,
    };
    let mut node = Node::new(config, buffer);
    setup.sabotage.into_iter().for_each(|rule| node.sabotage(rule));
    let (bell, (epoch, heart, reports, running, epoch_jobs, expected)) = (world.bell(), Default::default());
    let (process, node) = (process.clone(), RefCell::new(node));
    let shared = Rc::new(Shared {
        process,
        log,
        card,
        node,
        directory,
        epoch,
        heart,
        phase,
        bell,
        reports,
        running,
        epoch_jobs,
        expected,
        tables: Default::default(),
        rooted_at: Cell::new(world.now()),
    });
    machine.listener.replace(Some(Listener { bell, backlog: Vec::new(), server: shared.clone() }));
    world.spawn(Some(&shared.process), Server::new(shared.clone()).run());
    Ok(())
}

fn create_log(process: &Process) -> Rc<Log> {
    let (world, mut pool) = (&process.world, Pool::default());
    let (id, capacity) = (BufferId(world.id()), world.setup.capacity);
    let grown_bytes = if world.setup.grown { capacity } else { 0 };
    pool.grow(Extent { offset: 0, len: grown_bytes });
    let buffer = Buffer::new(id, capacity, grown_bytes);
    let log = Rc::new(Log {
        id,
        frames: RefCell::new(vec![buffer.snapshot()]),
        shadow: RefCell::new(buffer),
        pool: RefCell::new(pool),
        spilled: RefCell::default(),
        shelves: RefCell::default(),
        overflow_dir: world.root().join(format!(".millpond/staging/overflow-{id}")),
        uninvited: Cell::new(false),
        embedded: Cell::new(false),
        was_leaving: Cell::new(false),
    });
    process.machine.log.replace(Some(log.clone()));
    log
}

impl Shared {
    /// No job is running.
    pub(super) async fn end(&self, ending: &Ending) {
        let (process, world, cluster) =
            (&self.process, &self.process.world, self.log.shadow.borrow().cluster());
        let (mut epoch, retire) =
            (self.epoch.take(), !matches!(ending, Ending::Keep(_)) || cluster.is_none());
        self.phase.set(Point::Stopping);
        if *ending == Ending::Dissolve {
            let waits = epoch.as_ref().is_some_and(|epoch| !epoch.contents().joints.is_empty());
            world.check_durable(cluster, |history, durable| history.retiring(durable, waits));
            world.history().retired.extend(cluster);
        }
        if retire {
            process.machine.wipe();
        }
        if let Some(epoch) = epoch.as_mut().filter(|_| *ending == Ending::Dissolve) {
            process.io(|| self.directory.sweep_joints(epoch.contents())).await;
            let _ = process.io(|| self.directory.remove_members_but(&self.card)).await;
            let _ = process.io(|| epoch.commit(&[Change::Mark(None)], &mut NoSteps)).await;
        }
        let _ = process.io(|| epoch.map(|epoch| epoch.end())).await;
        if retire {
            let _ = process.io(|| self.directory.remove_member(&self.card)).await;
        }
    }
}
