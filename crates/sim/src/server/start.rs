//! How a server wins the directory and the node's log, and how it gives them up.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
};

use millpond_archive::{Directory, Epoch, model::ModelFs};
use millpond_model::{BufferId, Extent, Result, ServerId, bail, error};
use millpond_protocol::{
    journal::{Change, Contact, Contents, Mark},
    node::{Buffer, Config, Node},
};

use super::{Server, Shared, jobs::NoSteps};
use crate::{
    FAILURE_TIMEOUT, Point, Probe, Process,
    machine::{Listener, Log},
    pool::Pool,
    world::TIMEOUT,
};

/// What the thread that has the epoch is doing, for its file system's hook.
#[derive(Clone, Default)]
pub(super) struct Phase(Arc<AtomicU8>);

impl Phase {
    pub fn advance(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    fn point(&self) -> Point {
        [Point::Starting, Point::Draining, Point::Stopping][self.0.load(Ordering::Relaxed) as usize]
    }
}

impl Process {
    /// Starts a server in this process. False if another has the node's seat.
    pub async fn serve(self: &Rc<Self>, embedded: bool) -> Result<bool> {
        if self.machine.seat.get().is_some() {
            return Ok(false);
        }
        self.machine.seat.set(Some(self.pid));
        let started = start(self, embedded).await;
        if let Err(error) = &started {
            trace!(self, "cannot start a server: {error}");
            self.machine.seat.set(None);
        }
        started.map(|()| true)
    }
}

async fn start(process: &Rc<Process>, embedded: bool) -> Result<()> {
    let (world, machine, phase) = (&process.world, &process.machine, Phase::default());
    let (own_phase, server) = (phase.clone(), ServerId(world.id()));
    let directory = process.io(|| process.directory(process.fs(move || Some(own_phase.point())))).await?;
    let contact = Contact {
        epoch: next_epoch(process, &directory).await?,
        server,
        node: machine.name.to_owned(),
        pid: process.pid,
        uid: 0,
        path_hash: 0,
        folder: "/shm".into(),
    };
    let epoch = process.io(|| directory.begin_epoch(&contact)).await?;
    let mut epoch = epoch.ok_or_else(|| error!(Unavailable, "another node has begun an epoch"))?;

    let adopted = machine.log().filter(|log| log.shadow.borrow().is_marked_in(epoch.contents()));
    let log = match &adopted {
        Some(log) => log.clone(),
        None => {
            world.probe_if(machine.log().is_some(), Probe::LogSetAside);
            let log = create_log(process, epoch.contents());
            let mark = [Change::Mark(Some(Mark { buffer: log.id, contact: contact.clone() }))];
            if let Err(error) = process.io(|| epoch.commit(&mark, &mut NoSteps)).await {
                machine.wipe();
                let _ = process.io(|| epoch.end()).await;
                return Err(error);
            }
            log
        }
    };
    let waiters = process.io(|| epoch.take_waiters()).await;
    world.probe_if(!waiters.is_empty(), Probe::WaiterAdmitted);
    trace!(
        process,
        "serves epoch {} with the {} {:?}",
        contact.epoch,
        ["new", "old"][adopted.is_some() as usize],
        log.id
    );

    let buffer = Buffer::replay(&log.frames.borrow())?;
    world.probe_if(adopted.is_some(), Probe::Takeover);
    world.probe_if(!buffer.undrained(epoch.contents()).is_empty(), Probe::TakeoverWithUndrained);
    world.watch_start(&log);
    log.pool.borrow_mut().uses.forget_jobs();
    let memory_bytes = world.setup.capacity;
    let config =
        Config { contact, embedded, memory_bytes, timeout: TIMEOUT, failure_timeout: FAILURE_TIMEOUT };
    let node = Node::new(config, buffer, epoch.contents().clone(), waiters);

    phase.advance();
    let (heart, bell) = (epoch.heart(), world.bell());
    let shared = Rc::new(Shared {
        process: process.clone(),
        log,
        directory,
        epoch: RefCell::new(Some(epoch)),
        phase,
        bell,
        reports: RefCell::default(),
        running: RefCell::default(),
        fenced: Cell::new(false),
    });
    machine.listener.replace(Some(Listener { bell, backlog: Vec::new() }));
    world.spawn(Some(process), Server::new(shared.clone(), node).run());
    world.spawn(Some(process), async move {
        let world = &shared.process.world;
        while !shared.fenced.get() {
            world.sleep(FAILURE_TIMEOUT / 4).await;
            world.weather.steady.set(true);
            shared.fenced.set(heart.beat() == Ok(false));
            world.weather.steady.set(false);
        }
    });
    Ok(())
}

/// On its own node the free seat proves a server dead. One on another node is if its heartbeat stands still.
async fn next_epoch(process: &Process, directory: &Directory<ModelFs>) -> Result<u64> {
    let Some(newest) = process.io(|| directory.newest_epoch()).await? else { return Ok(1) };
    if !newest.ended && newest.contact.as_ref().is_none_or(|contact| contact.node != process.machine.name) {
        process.world.sleep(FAILURE_TIMEOUT).await;
        let later = process.io(|| directory.newest_epoch()).await?;
        if later.is_none_or(|later| later != newest && !(later.ended && later.number == newest.number)) {
            bail!(Unavailable, "a server on another node has the store");
        }
    }
    Ok(newest.number + 1)
}

fn create_log(process: &Process, contents: &Contents) -> Rc<Log> {
    let (world, mut pool) = (&process.world, Pool::default());
    let (id, capacity) = (BufferId(world.id()), world.setup.capacity);
    let grown_bytes = if world.setup.grown { capacity } else { 0 };
    pool.grow(Extent { offset: 0, len: grown_bytes });
    let buffer = Buffer::new(id, capacity, grown_bytes, contents);
    let frames = RefCell::new(vec![buffer.snapshot()]);
    let log = Rc::new(Log { id, frames, shadow: RefCell::new(buffer), pool: RefCell::new(pool) });
    process.machine.log.replace(Some(log.clone()));
    log
}

impl Shared {
    /// No job is running.
    pub(super) async fn end_epoch(&self, retire: bool) {
        let (process, world) = (&self.process, &self.process.world);
        let mut epoch: Epoch<ModelFs> = self.epoch.take().expect("an epoch ends once");
        self.phase.advance();
        if retire {
            world.check_durable(self.log.id, |history, durable| history.retiring(durable));
            world.history().retired.insert(self.log.id);
            process.machine.wipe();
            let _ = process.io(|| self.directory.remove_overflow(self.log.id)).await;
            let _ = process.io(|| epoch.commit(&[Change::Mark(None)], &mut NoSteps)).await;
        }
        let _ = process.io(|| epoch.end()).await;
    }
}
