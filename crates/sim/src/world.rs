//! One run and its verdict, and the world of each store in it: its setup, nodes and processes.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    fmt,
    panic::{self, AssertUnwindSafe},
    path::Path,
    rc::{Rc, Weak},
    time::Duration,
};

use millpond_archive::model::ModelFs;
use millpond_model::Placement;
use millpond_protocol::node::Sabotage;

use crate::{
    Probe, Process,
    check::{Catalogs, Checked, History, Invariant, Records, Versions, Violation, Watcher, Workflow},
    machine::Machine,
    rng::Rng,
    tasks::Tasks,
    weather::Weather,
};

pub const FAILURE_TIMEOUT: Duration = Duration::from_millis(800);
/// Far longer than faults last, so that a call which reaches it hangs.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(20);
const RUN_TIME_MAX: Duration = Duration::from_secs(600);
const ROOTS: [&str; 2] = ["/out", "/results"];

/// Adds a line about a process to the trace.
macro_rules! trace {
    ($process:expr, $($text:tt)+) => {
        if $process.world.is_traced() {
            $process.world.note(&$process.name, format_args!($($text)+))
        }
    };
}

thread_local! {
    /// For the file system's hooks, which must be `Send` and so cannot hold it.
    static CURRENT: RefCell<Weak<Run>> = RefCell::default();
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub capacity: u64,
    /// The pool has its pages from the start, as when `memory` is given.
    pub grown: bool,
    /// The longest that a job's start, and then its report, are put off.
    pub job_delay_max: Duration,
    /// One file operation in this many lets other threads run first.
    pub linger_odds: u64,
    pub nodes: usize,
    pub copies: u32,
    pub placement: Placement,
    pub spill_bytes: u64,
    pub fan_in: usize,
    /// Servers are started before the jobs, and are not embedded in them.
    pub dedicated: bool,
    /// Clients use the network even on their server's node.
    pub over_tcp: bool,
    pub sabotage: Option<Sabotage>,
}

impl Setup {
    pub(crate) fn draw(rng: &Rng, has_tables: bool) -> Self {
        // Only a large pool grows in several pieces, and has records of several checksum spans.
        let capacity = if rng.one_in(48) { 5 << 20 } else { rng.pick(&[16, 32, 64, 256]) << 10 };
        let nodes = rng.pick(if has_tables { &[1, 2, 2, 3, 3, 3, 4, 5] } else { &[1, 1, 2, 3, 3, 4, 5, 6] });
        Self {
            capacity,
            grown: rng.one_in(3),
            job_delay_max: Duration::from_millis(rng.pick(&[1, 10, if nodes == 1 { 150 } else { 30 }])),
            linger_odds: rng.pick(&[4, 32, 256]),
            nodes,
            copies: rng.pick(&[1, 2, 2, 2, 3]),
            placement: rng.pick(&[
                Placement::Local,
                Placement::Local,
                Placement::Ketama,
                Placement::Isolated,
            ]),
            spill_bytes: capacity * rng.pick(&[0, 0, 1, 16]),
            dedicated: rng.one_in(3) != (nodes > 1),
            over_tcp: rng.one_in(8),
            fan_in: rng.pick(&[2, 2, 16]),
            sabotage: None,
        }
    }
}

pub struct Report {
    pub violation: Option<Violation>,
    pub probes: BTreeSet<Probe>,
    /// A hash of the schedule and of every frame that was logged.
    pub fingerprint: u64,
    pub commits: usize,
    pub trace: Vec<String>,
}

/// What all stores share.
pub struct Run {
    pub(crate) rng: Rng,
    pub(crate) seed: u64,
    pub(crate) tasks: Tasks,
    /// The shared file system. Its own view has no hook, and is the checkers'.
    pub(crate) disk: RefCell<ModelFs>,
    pub(crate) workflow: RefCell<Workflow>,
    pub(crate) records: RefCell<Records>,
    worlds: RefCell<Vec<Rc<World>>>,
    violation: RefCell<Option<Violation>>,
    over: Cell<bool>,
    probes: RefCell<BTreeSet<Probe>>,
    fingerprint: Cell<u64>,
    trace: Option<RefCell<Vec<String>>>,
}

/// One store, with nodes of its own.
pub struct World {
    run: Rc<Run>,
    /// Its position among the run's.
    pub(crate) store: usize,
    pub setup: Setup,
    /// The cluster's nodes, and then a rival's, which no network reaches.
    pub(crate) machines: Vec<Rc<Machine>>,
    pub(crate) processes: RefCell<Vec<Rc<Process>>>,
    pub weather: Weather,
    pub(crate) history: RefCell<History>,
    pub(crate) watcher: RefCell<Watcher>,
    pub(crate) catalogs: RefCell<Catalogs>,
    pub(crate) versions: RefCell<Versions>,
}

impl std::ops::Deref for World {
    type Target = Run;

    fn deref(&self) -> &Run {
        &self.run
    }
}

impl World {
    /// Runs until `main` returns or an invariant is broken.
    pub(crate) fn run<F: Future<Output = ()> + 'static>(
        seed: u64,
        sabotage: Option<Sabotage>,
        traced: bool,
        main: impl FnOnce(Rc<Self>) -> F,
    ) -> Report {
        let run = Rc::new(Run {
            rng: Rng::new(seed),
            seed,
            tasks: Tasks::default(),
            disk: RefCell::default(),
            workflow: RefCell::default(),
            records: RefCell::default(),
            worlds: RefCell::default(),
            violation: RefCell::default(),
            over: Cell::new(false),
            probes: RefCell::default(),
            fingerprint: Cell::new(0),
            trace: traced.then(RefCell::default),
        });
        CURRENT.set(Rc::downgrade(&run));
        let world = Self::add(&run, sabotage, Weather::default());
        let (main, own) = (main(world.clone()), world.clone());
        world.spawn(None, async move {
            main.await;
            own.over.set(true);
        });
        if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(|| world.run_until(RUN_TIME_MAX))) {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            world.check(Invariant::NoPanic.broken(text.unwrap_or_default()));
        } else if !world.is_over() {
            world.check(Invariant::NoHang.broken(format!("the run is not over after {RUN_TIME_MAX:?}")));
        }
        // These hold the run in turn.
        run.tasks.clear();
        let worlds = run.worlds.take();
        for world in &worlds {
            world.processes.take();
            world.machines.iter().for_each(|machine| machine.clear());
        }
        Report {
            violation: run.violation.take(),
            probes: run.probes.take(),
            fingerprint: run.fingerprint.get(),
            commits: worlds.iter().map(|world| world.history.borrow().commits.len()).sum(),
            trace: run.trace.as_ref().map(RefCell::take).unwrap_or_default(),
        }
    }

    fn add(run: &Rc<Run>, sabotage: Option<Sabotage>, weather: Weather) -> Rc<Self> {
        let setup = Setup { sabotage, ..Setup::draw(&run.rng, crate::has_tables(run.seed)) };
        let setup = Setup { dedicated: setup.dedicated || crate::has_restarts(run.seed), ..setup };
        let world = Rc::new(Self {
            run: run.clone(),
            store: run.worlds.borrow().len(),
            machines: (0..=setup.nodes).map(|index| Rc::new(Machine::new(index))).collect(),
            setup,
            processes: RefCell::default(),
            weather,
            history: RefCell::default(),
            watcher: RefCell::default(),
            catalogs: RefCell::default(),
            versions: RefCell::default(),
        });
        run.worlds.borrow_mut().push(world.clone());
        world.note("world", format_args!("{:?}", world.setup));
        world
    }

    /// Another store, on other nodes.
    pub(crate) fn add_store(&self) -> Rc<Self> {
        Self::add(&self.run, self.setup.sabotage, self.weather.beside())
    }

    pub(crate) fn all(&self) -> Vec<Rc<Self>> {
        self.worlds.borrow().clone()
    }

    pub(crate) fn root(&self) -> &'static Path {
        Path::new(ROOTS[self.store])
    }

    pub(crate) fn current(store: usize) -> Rc<Self> {
        CURRENT.with_borrow(Weak::upgrade).expect("a run is in progress").worlds.borrow()[store].clone()
    }

    pub(crate) fn is_over(&self) -> bool {
        self.over.get()
    }

    /// Ends the run at its first violation.
    pub(crate) fn check(&self, checked: Checked) {
        if let Err(violation) = checked
            && !self.over.replace(true)
        {
            for server in self.machines.iter().filter_map(|machine| machine.server()) {
                let pending = server.node.try_borrow_mut().map(|mut node| node.status().pending);
                pending.iter().flatten().for_each(|text| self.note("status", format_args!("{text}")));
            }
            self.note("checker", format_args!("{violation}"));
            self.violation.replace(Some(violation));
        }
    }

    pub(crate) fn probe(&self, probe: Probe) {
        self.probes.borrow_mut().insert(probe);
    }

    pub(crate) fn probe_if(&self, reached: bool, probe: Probe) {
        if reached {
            self.probe(probe);
        }
    }

    pub(crate) fn mix(&self, value: u64) {
        self.fingerprint.set(Rng::new(self.fingerprint.get() ^ value).bits());
    }

    /// A random id, in the range of the real ones.
    pub(crate) fn id(&self) -> u64 {
        self.rng.within(1..=(1 << 60) - 1)
    }

    pub(crate) fn is_traced(&self) -> bool {
        self.trace.is_some()
    }

    pub(crate) fn note(&self, who: &str, text: fmt::Arguments) {
        if let Some(trace) = &self.trace {
            let (now, store) = (self.now().as_secs_f64(), ["", "2:"][self.store]);
            trace.borrow_mut().push(format!("{now:10.6} {store}{who:<10} {text}"));
        }
    }
}
