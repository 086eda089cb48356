//! Runs the real state machines and the real archive code under a virtual clock, with seeded workloads
//! and faults, and checks the promises. `docs/simulator.md` describes it.

#[macro_use]
mod world;

pub mod check;
pub mod client;
mod faults;
mod machine;
mod nodes;
mod pool;
mod probes;
mod process;
pub mod replay;
mod rng;
pub mod scale;
mod server;
mod shelves;
mod tasks;
mod weather;
mod wire;
pub mod workload;

pub use millpond_protocol::node::Sabotage;
pub use probes::Probe;
pub use process::{Blow, Point, Process};
pub use world::{FAILURE_TIMEOUT, Report, Setup, World};

/// From this seed on, all workloads run together. Each seed below it has one.
pub const TOGETHER: u64 = 1_000_000;

/// Whether the seed has the workload on tables.
pub fn has_tables(seed: u64) -> bool {
    seed % 5 == 3 || seed >= TOGETHER
}

/// Whether it has the one on files.
pub fn has_files(seed: u64) -> bool {
    seed % 20 == 7 || seed >= TOGETHER
}

/// Whether it surely has a job whose ranks are started again.
pub fn has_restarts(seed: u64) -> bool {
    seed % 20 == 11
}

/// Whether every node also has a program that reads the records which are served there, and outlasts a long partition.
fn has_local_readers(seed: u64) -> bool {
    seed % 15 == 13 && seed < TOGETHER
}

/// Runs the setup, workloads and faults that `seed` draws.
pub fn run(seed: u64, traced: bool) -> Report {
    run_sabotaged(seed, traced, None)
}

/// The same, with servers that break a rule.
pub fn run_sabotaged(seed: u64, traced: bool, sabotage: Option<Sabotage>) -> Report {
    World::run(seed, sabotage, traced, |world| async move {
        if seed >= TOGETHER {
            return workload::drive_together(&world).await;
        }
        if has_tables(seed) {
            return workload::drive_tables(&world).await;
        }
        faults::unleash(&world);
        if has_files(seed) {
            return workload::drive_files(&world).await;
        }
        if has_restarts(seed) {
            faults::unleash_on_ranks(&world);
            return workload::drive_restarted(&world).await;
        }
        match world.rng.one_in(4) {
            true => workload::drive_pipeline(&world).await,
            false => workload::drive(&world).await,
        }
    })
}
