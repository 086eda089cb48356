//! A process: what it loses when it dies, and the points at which a fault can strike it.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::{Rc, Weak},
    time::Duration,
};

use millpond_archive::{
    Directory,
    model::{ModelFs, Op, OpKind, Verdict},
};
use millpond_model::{Result, StoreId};

use crate::{Probe, World, machine::Machine, wire::End};

/// A moment too short for a fault that goes by the clock to hit it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// Before a file operation of a server's start.
    Starting,
    /// Before a file operation of a drain.
    Draining,
    /// Before a file operation of a server's stop.
    Stopping,
    /// Before a file operation that settles a transaction with another store.
    Consulting,
    /// The server has decided something, and not logged it.
    Unlogged,
    /// The server has logged something, and not said it.
    Unsent,
    /// A primary has written its shelf, and has not told all its followers.
    Sharing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blow {
    Kill,
    Pause(Duration),
    /// Also starts a run on the other node, which takes the silence for death.
    Usurp,
    /// Its node is lost, with all its processes and its log.
    Wipe,
    /// Every node is lost, and the directory loses power.
    Blackout,
}

pub struct Process {
    pub(crate) world: Rc<World>,
    pub(crate) name: String,
    pub(crate) pid: u32,
    pub(crate) machine: Rc<Machine>,
    /// Some run fails without it.
    pub(crate) vital: Cell<bool>,
    /// The same process in the world of another store.
    twin: RefCell<Weak<Process>>,
    dead: Cell<bool>,
    paused_until: Cell<Duration>,
    /// One for each thread, since a view's hook is not called while it runs.
    views: RefCell<Vec<ModelFs>>,
    ends: RefCell<Vec<End>>,
}

impl World {
    /// A new process on any node.
    pub fn process(self: &Rc<Self>, name: impl Into<String>) -> Rc<Process> {
        self.process_on(self.any_node(), name)
    }

    pub fn process_on(self: &Rc<Self>, machine: usize, name: impl Into<String>) -> Rc<Process> {
        let mut processes = self.processes.borrow_mut();
        let process = Rc::new(Process {
            world: self.clone(),
            name: name.into(),
            pid: processes.len() as u32,
            machine: self.machines[machine].clone(),
            vital: Cell::new(false),
            twin: RefCell::default(),
            dead: Cell::new(false),
            paused_until: Cell::default(),
            views: RefCell::default(),
            ends: RefCell::default(),
        });
        processes.push(process.clone());
        process
    }

    pub(crate) fn living(&self) -> Vec<Rc<Process>> {
        self.processes.borrow().iter().filter(|process| !process.is_dead()).cloned().collect()
    }
}

impl Process {
    /// This process as another store sees it.
    pub(crate) fn enter(self: &Rc<Self>, world: &Rc<World>) -> Rc<Self> {
        let twin = world.process(self.name.clone());
        twin.vital.set(self.vital.get());
        twin.twin.replace(Rc::downgrade(self));
        self.twin.replace(Rc::downgrade(&twin));
        twin
    }

    pub(crate) fn twin(&self) -> Option<Rc<Self>> {
        self.twin.borrow().upgrade()
    }

    pub fn is_dead(&self) -> bool {
        self.dead.get()
    }

    pub(crate) fn paused_until(&self) -> Duration {
        self.paused_until.get()
    }

    pub fn pause(&self, time: Duration) {
        trace!(self, "is stopped for {time:?}");
        self.paused_until.set(self.paused_until().max(self.world.now() + time));
    }

    /// SIGKILL, or an exit: its threads end where they are, and its locks and sockets are released.
    pub fn kill(&self) {
        if self.dead.replace(true) {
            return;
        }
        trace!(self, "is gone");
        self.paused_until.set(Duration::ZERO);
        self.views.take().iter().for_each(ModelFs::kill);
        self.ends.take().iter().for_each(|end| end.sever(&self.world));
        self.machine.release(self);
        self.twin().iter().for_each(|twin| twin.kill());
    }

    pub(crate) fn own(&self, end: &End) {
        self.ends.borrow_mut().push(end.clone());
    }

    /// The file system as one thread sees it. `point` says what that thread is doing.
    pub(crate) fn fs(&self, point: impl Fn() -> Option<Point> + Send + 'static) -> ModelFs {
        let (view, store, pid) = (self.world.disk.borrow().process(), self.world.store, self.pid as usize);
        view.set_hook(move |op| {
            let process = World::current(store).processes.borrow()[pid].clone();
            process.before(op, point())
        });
        self.views.borrow_mut().push(view.clone());
        view
    }

    /// Opens the store, creating it if need be.
    pub(crate) fn directory(&self, fs: ModelFs) -> Result<Directory<ModelFs>> {
        Directory::create(fs, self.world.root(), StoreId(self.world.id()))
    }

    /// Does file operations, during which this process may be killed.
    pub(crate) async fn io<T>(&self, work: impl FnOnce() -> T) -> T {
        let result = work();
        self.world.watch_directory();
        self.world.breathe().await;
        result
    }

    fn before(self: &Rc<Self>, op: Op, point: Option<Point>) -> Verdict {
        let (world, weather) = (&self.world, &self.world.weather);
        if weather.steady.get() {
            return Verdict::Proceed;
        }
        world.watch_directory();
        if let Some(point) = point.filter(|_| op.kind.changes() || op.kind == OpKind::Sync)
            && self.pass(point)
        {
            trace!(self, "  before {:?} of {}", op.kind, op.path.display());
        }
        if world.rng.one_in(world.setup.linger_odds) {
            world.run_until(world.now() + world.rng.delay(Duration::from_millis(4)));
        }
        while world.now() < self.paused_until() && !world.is_over() {
            world.run_until(self.paused_until());
        }
        if op.kind == OpKind::Rename && op.path.parent().is_some_and(|folder| folder.ends_with("journal")) {
            world.watcher.borrow_mut().stale = true;
        }
        match weather.directory_full.get() {
            Some(odds) if op.kind.needs_space() && world.rng.one_in(odds) => {
                world.probe(Probe::DirectoryFull);
                Verdict::Fail(io::ErrorKind::StorageFull)
            }
            _ => Verdict::Proceed,
        }
    }

    /// True if a fault strikes here. The caller then lets others run before it does anything more.
    pub(crate) fn pass(self: &Rc<Self>, point: Point) -> bool {
        let blow = self.world.weather.spring(point);
        if let Some(blow) = blow {
            trace!(self, "is struck at {point:?}");
            self.world.probe_if(blow == Blow::Kill, Probe::killed_at(point));
            self.world.strike(self, blow);
        }
        blow.is_some()
    }
}
