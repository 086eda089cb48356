//! What users do. No workload knows of any fault: it only meets the errors that faults cause.

mod clerk;
mod entry;
mod follower;
mod job;
mod office;
mod pipeline;
mod plan;
mod rank;
mod reader;
mod resources;
mod restarted;
mod scribe;
mod servers;
mod team;
mod together;
mod value;

use std::{rc::Rc, time::Duration};

use team::Team;

pub(crate) use job::Job;
use millpond_model::{DrainMode, Error, Keep, StreamChange};
use millpond_protocol::message::{Request, Role};
pub(crate) use office::drive_tables;
pub(crate) use pipeline::drive_pipeline;
pub use plan::{DTYPE, Form, Mode, Part, Plan, Sub, Variable};
pub(crate) use restarted::drive_restarted;
pub(crate) use scribe::drive_files;
pub(crate) use together::drive_together;
pub(crate) use value::{BADGES, COLORS, Value, key_of};

use crate::{Process, World, client::Client};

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

    /// How much a workload does at most. Beside all others it mostly does `less`, so that a seed stays short.
    fn at_most(&self, less: u64, more: u64) -> u64 {
        if self.seed < crate::TOGETHER || self.seed.is_multiple_of(32) { more } else { less }
    }

    /// Between two runs of a program.
    async fn rest(&self, at_most: Duration) {
        self.sleep(Duration::from_secs(1 - self.at_most(0, 1)) + self.rng.delay(at_most)).await
    }

    /// Shows the checkers an error of a program that uses all stores. Any may have the damage that explains it.
    fn judge(&self, error: &Error, calm: bool, complete: bool) {
        let verdicts = self.all().into_iter().map(|own| own.history().failed(error, calm, complete));
        self.check(verdicts.reduce(Result::or).expect("there is a store"));
    }

    /// Runs `main` as a process that then exits.
    pub(crate) fn launch(&self, process: &Rc<Process>, main: impl Future<Output = ()> + 'static) {
        let own = process.clone();
        self.spawn(Some(process), async move {
            main.await;
            own.kill();
        });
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
    let jobs = draw_jobs(world, &["a", "b"][..world.rng.pick(&[1, 1, 2])]);
    world.start_up().await;
    run_jobs(world, jobs).await;
    world.steady().await;
    world.stop(true).await;
}

fn draw_jobs(world: &Rc<World>, names: &[&'static str]) -> Vec<Rc<Job>> {
    let rng = &world.rng;
    let stream = |name: String| {
        world.stream(&name, rng.pick(&[None, Some(1), Some(1), Some(2), Some(3)]), rng.one_in(4))
    };
    let draw = |&name: &&'static str| {
        let streams = (0..rng.within(1..=2)).map(|position| stream(format!("{name}{position}"))).collect();
        Rc::new(Job::draw(world, name, streams))
    };
    names.iter().map(draw).collect()
}

async fn run_jobs(world: &Rc<World>, jobs: Vec<Rc<Job>>) {
    let rng = &world.rng;
    let streams: Vec<_> = jobs.iter().flat_map(|job| job.streams.clone()).collect();
    world.weather.streams.replace(streams.clone());
    let (team, mut readers) = (Rc::new(Team::default()), Vec::new());
    for position in 0..rng.pick(&[0, 1, 2, 3]).min(world.at_most(1, 3) as u32) {
        readers.push(match rng.one_in(2) {
            true => reader::launch(world, position, streams.clone(), team.clone()),
            false => follower::launch(world, position, rng.pick(&streams), team.clone()),
        });
    }
    if rng.one_in(4) {
        readers.extend(resources::launch_services(world));
    }
    for job in jobs {
        team.spawn(world, async move { job.work().await });
    }
    world.until(|| !team.is_working() && readers.iter().all(|reader| reader.is_dead())).await;
}

/// How long a program computes between two calls, at most.
const THINK_TIME_MAX: Duration = Duration::from_millis(150);
