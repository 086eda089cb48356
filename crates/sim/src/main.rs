//! Runs a batch of seeds, one with its trace, or the commits of a whole machine.

use std::{
    collections::BTreeMap,
    io::Write,
    ops::Range,
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Duration,
};

use clap::{Parser, value_parser};
use millpond_model::Settings;
use millpond_sim::{
    Probe, Sabotage, has_files, has_restarts, has_tables, run_sabotaged,
    scale::{Machine, Shape},
};
use rustix::time::{ClockId, clock_gettime};

/// A seed takes well under a second. One that takes this long is in a loop that the virtual clock cannot see.
const SEED_TIME_MAX: Duration = Duration::from_secs(60);

static CURRENT: AtomicU64 = AtomicU64::new(0);

/// Runs Millpond's state machines under seeded workloads and faults
#[derive(Parser)]
struct Arguments {
    /// How many seeds to run
    #[arg(long, default_value_t = 1000)]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value_t = 0)]
    from: u64,
    /// Of those, run only the ones with tables
    #[arg(long)]
    tables: bool,
    /// Or only those with files
    #[arg(long, conflicts_with = "tables")]
    files: bool,
    /// Or only those whose ranks are started again
    #[arg(long, conflicts_with_all = ["tables", "files"])]
    restarts: bool,
    /// Run MPI ranks that log and replay, in place of the store
    #[arg(long, conflicts_with_all = ["tables", "files", "restarts", "ranks"])]
    replay: bool,
    /// Have the servers break this rule, to find the seeds that catch it
    #[arg(long, conflicts_with_all = ["replay", "ranks"], value_parser = sabotage_named)]
    sabotage: Option<Sabotage>,
    /// Run this one seed, and print its trace
    #[arg(long, conflicts_with_all = ["seeds", "from"])]
    seed: Option<u64>,
    /// Commit two steps from this many ranks, and report what that costs
    #[arg(long, conflicts_with_all = ["seeds", "from", "seed"], value_parser = value_parser!(u32).range(1..))]
    ranks: Option<u32>,
    /// On this many servers
    #[arg(long, default_value_t = 8192, requires = "ranks", value_parser = value_parser!(u32).range(1..))]
    servers: u32,
    /// With this many copies
    #[arg(long, default_value_t = 2, requires = "ranks", value_parser = value_parser!(u32).range(1..=5))]
    copies: u32,
    /// The ranks begin each step at random within this many rounds
    #[arg(long, default_value_t = 16, requires = "ranks")]
    spread: u64,
}

fn sabotage_named(name: &str) -> Result<Sabotage, String> {
    let all = Sabotage::ALL;
    all.into_iter().find(|own| format!("{own:?}") == name).ok_or_else(|| format!("it is none of {all:?}"))
}

fn main() -> ExitCode {
    let Arguments {
        seeds,
        from,
        tables,
        files,
        restarts,
        replay: is_replay,
        sabotage,
        seed,
        ranks,
        servers,
        copies,
        spread,
    } = Arguments::parse();
    if let Some(ranks) = ranks {
        commit_at_scale(Shape { ranks, servers, copies, fan_in: Settings::default().fan_in(), spread });
        return ExitCode::SUCCESS;
    }
    thread::spawn(watch);
    let batch = (from..from.saturating_add(seeds))
        .filter(|&seed| (!tables || has_tables(seed)) && (!files || has_files(seed)))
        .filter(|&seed| !restarts || has_restarts(seed));
    let passed = match is_replay {
        true => run_ranks(
            seed.map_or(from..from.saturating_add(seeds), |seed| seed..seed.saturating_add(1)),
            seed.is_some(),
        ),
        false => seed.map_or_else(|| run_batch(batch, sabotage), |seed| replay(seed, sabotage)),
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn commit_at_scale(shape: Shape) {
    println!("{shape:?}");
    let (mut machine, joining) = Machine::start(shape);
    println!("joining:     {joining}");
    println!("first step:  {}", machine.commit(0));
    println!("second step: {}", machine.commit(1));
    // Freeing it takes long.
    std::mem::forget(machine);
}

fn replay(seed: u64, sabotage: Option<Sabotage>) -> bool {
    CURRENT.store(seed, Ordering::Relaxed);
    let report = run_sabotaged(seed, true, sabotage);
    // A reader such as `head` may have gone.
    let _ = writeln!(std::io::stdout(), "{}", report.trace.join("\n"));
    report.violation.is_none()
}

fn run_batch(seeds: impl Iterator<Item = u64>, sabotage: Option<Sabotage>) -> bool {
    let mut reached: BTreeMap<_, u64> = Probe::ALL.iter().map(|&probe| (probe, 0)).collect();
    let (mut count, mut failed, mut commits) = (0, 0, 0);
    for seed in seeds {
        CURRENT.store(seed, Ordering::Relaxed);
        let report = run_sabotaged(seed, false, sabotage);
        (count, commits) = (count + 1, commits + report.commits);
        report.probes.into_iter().for_each(|probe| *reached.entry(probe).or_default() += 1);
        if let Some(violation) = report.violation {
            failed += 1;
            println!("seed {seed}: {violation}");
        }
    }
    let reached: Vec<_> = reached.iter().map(|(probe, seeds)| format!("{probe:?} {seeds}")).collect();
    println!("seeds that reached each probe: {}", reached.join(", "));
    println!("{count} seeds, {commits} commits, {failed} failed");
    failed == 0
}

fn run_ranks(seeds: Range<u64>, traced: bool) -> bool {
    let (mut count, mut failed, mut restarts) = (0, 0, 0);
    for seed in seeds {
        CURRENT.store(seed, Ordering::Relaxed);
        let report = millpond_sim::replay::run(seed, traced, None);
        (count, restarts) = (count + 1, restarts + report.restarts);
        let _ = report.trace.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}"));
        if let Some(violation) = report.violation {
            failed += 1;
            let _ = writeln!(std::io::stdout(), "seed {seed}: {violation}");
        }
    }
    let _ = writeln!(std::io::stdout(), "{count} seeds, {restarts} restarts, {failed} failed");
    failed == 0
}

/// It counts the processor's time, since a run may be stopped or starved.
fn watch() {
    let spent = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).expect("it is not negative");
    let (mut seed, mut since) = (0, spent());
    loop {
        thread::sleep(Duration::from_secs(1));
        if std::mem::replace(&mut seed, CURRENT.load(Ordering::Relaxed)) != seed {
            since = spent();
        } else if spent() - since > SEED_TIME_MAX {
            eprintln!("seed {seed}: it has run for over {SEED_TIME_MAX:?}, and is taken for a livelock");
            std::process::exit(1);
        }
    }
}
