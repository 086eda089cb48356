//! What users do. No workload knows of any fault: it only meets the errors that faults cause.

mod follower;
mod job;
mod plan;
mod rank;
mod reader;

use std::{cell::Cell, path::PathBuf, rc::Rc, time::Duration};

pub(crate) use job::Job;
use millpond_model::{DrainMode, Keep, StreamChange};
use millpond_protocol::message::{Request, Role};
pub use plan::{DTYPE, Form, Mode, Part, Plan, Variable};

use crate::{
    Process, World,
    check::{Invariant, nothing_left},
    client::Client,
    world::ROOT,
};

#[derive(Clone)]
pub struct Stream {
    pub name: String,
    pub options: StreamChange,
}

impl World {
    /// A stream whose writers all give the same options. Its name tells the trace's reader what they are.
    pub fn stream(&self, name: &str, keep: Option<u64>, lazy: bool) -> Stream {
        let name = format!(
            "{}{name}{}",
            if lazy { "lazy-" } else { "" },
            keep.map_or(String::new(), |keep| format!("-keep{keep}"))
        );
        self.history().keeps.extend(keep.map(|keep| (name.clone(), keep)));
        let options = StreamChange::default().keep(keep.map_or(Keep::All, Keep::Highest)).drain(if lazy {
            DrainMode::Lazy
        } else {
            DrainMode::Eager
        });
        Stream { name, options }
    }

    /// A transaction of one array, for a script.
    pub fn plan(&self, run: Option<u64>, stream: &Stream, ranks: u32, bytes: u64) -> Rc<Plan> {
        self.history().plan(|tag| Plan::simple(tag, run, &stream.name, ranks, bytes))
    }

    /// Runs `main` as a process that then exits.
    pub(crate) fn launch(&self, process: &Rc<Process>, main: impl Future<Output = ()> + 'static) {
        let own = process.clone();
        self.spawn(Some(process), async move {
            main.await;
            own.kill();
        });
    }

    /// `millpond up`, unless a server runs.
    pub async fn up(self: &Rc<Self>) -> Rc<Process> {
        let (process, done) = (self.process("server"), Rc::new(Cell::new(false)));
        let (own, own_done) = (process.clone(), done.clone());
        self.launch(&process, async move {
            let (world, started) = (&own.world, own.serve(false).await == Ok(true));
            own_done.set(true);
            world.weather.standing.set(started || world.weather.standing.get());
            world.until(|| !started || own.machine.seat.get() != Some(own.pid)).await;
        });
        self.until(|| done.get() || process.is_dead()).await;
        process
    }
}

impl Client {
    pub async fn configure(&self, stream: &Stream) -> millpond_model::Result<()> {
        self.attach(Role::Keeper).await?;
        self.call(Request::Configure { stream: stream.name.clone(), change: stream.options }).await.map(drop)
    }
}

/// Runs the jobs and readers that the seed draws, then a last run in fair weather, and a clean stop.
pub(crate) async fn drive(world: &Rc<World>) {
    let rng = &world.rng;
    let standalone = rng.one_in(3);
    let stream = |name: String| {
        world.stream(&name, rng.pick(&[None, Some(1), Some(1), Some(2), Some(3)]), rng.one_in(4))
    };
    let mut jobs = Vec::new();
    for name in ["a", "b"].into_iter().take(rng.pick(&[1, 1, 2])) {
        let streams = (0..rng.within(1..=2)).map(|position| stream(format!("{name}{position}"))).collect();
        jobs.push(Rc::new(Job::draw(world, name, streams, standalone)));
    }
    if rng.one_in(3) && standalone {
        world.up().await;
    }
    let streams: Vec<_> = jobs.iter().flat_map(|job| job.streams.clone()).collect();
    world.weather.streams.replace(streams.clone());
    let (working, mut readers) = (Rc::new(Cell::new(jobs.len())), Vec::new());
    for position in 0..rng.pick(&[0, 1, 2, 3]) {
        readers.push(match rng.one_in(2) {
            true => reader::launch(world, position, streams.clone(), working.clone()),
            false => follower::launch(world, position, rng.pick(&streams), working.clone()),
        });
    }
    for job in jobs {
        let working = working.clone();
        world.spawn(None, async move {
            job.work().await;
            working.set(working.get() - 1);
        });
    }
    world.until(|| working.get() == 0 && readers.iter().all(|reader| reader.is_dead())).await;
    world.wind_up().await;
}

impl World {
    /// Stops whatever server runs, drains whatever log is left, and checks that nothing else is.
    pub async fn wind_up(self: &Rc<Self>) {
        self.weather.standing.set(false);
        let admin = self.process("admin");
        let stopped = async {
            let client = Client::open(&admin, None).await?;
            if client.attach(Role::Reader).await.is_ok() {
                // An embedded server refuses, and stops by itself.
                let _ = client.call(Request::Stop).await;
            }
            client.close().await?;
            self.until(|| admin.machine.seat.get().is_none()).await;
            let client = Client::open(&admin, None).await?;
            client.drain().await?;
            client.close().await
        };
        if let Err(error) = stopped.await {
            let checked = self.history().failed(&error, true, true);
            self.check(checked);
        }
        self.until(|| admin.machine.seat.get().is_none()).await;
        self.reread_directory();
        self.check(nothing_left(&self.leftovers()));
        self.check(
            Invariant::NoLeak.demands(admin.machine.log().is_none(), || "a clean stop left the log".into()),
        );
    }

    /// What is in the directory that should not be. Another buffer's overflow stays until `millpond clean`.
    fn leftovers(&self) -> Vec<PathBuf> {
        let (root, watcher, history) = (PathBuf::from(ROOT), self.watcher.borrow(), self.history());
        let is_left = |path: &PathBuf| {
            let parts: Vec<_> =
                path.strip_prefix(&root).into_iter().flatten().filter_map(|part| part.to_str()).collect();
            match parts[..] {
                [".millpond", "staging", name] => {
                    !name.starts_with("overflow-")
                        || history.buffer.is_some_and(|own| name.ends_with(&own.to_string()))
                }
                [".millpond", ..] | [_, "zarr.json"] => false,
                [stream, number] => !watcher
                    .stored
                    .iter()
                    .any(|step| step.stream == stream && step.number.to_string() == number),
                _ => false,
            }
        };
        let mut left: Vec<_> = self.disk.borrow().dump().into_keys().filter(is_left).collect();
        left.extend(
            watcher.contents().and_then(|contents| Some(contents.mark.as_ref()?.contact.folder.clone())),
        );
        left
    }
}

/// How long a program computes between two calls, at most.
const THINK_TIME_MAX: Duration = Duration::from_millis(150);
