//! Runs the real replay logic under seeded programs, schedules and faults. `docs/simulator.md` describes it.

mod check;
mod job;
mod life;
mod logs;
mod program;
mod schedule;
mod site;
mod world;

use std::collections::BTreeSet;

/// A rule that the model's drivers break, to show that the checkers notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// Messages and output leave a site without waiting for a cut.
    Stabilization,
    /// A cut takes what each rank has published last.
    Stamps,
    /// A rank publishes its events, but not how far its polls have failed.
    Horizons,
}

/// A rare path that the seeds must reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    KilledBeforePublishing,
    KilledInReplay,
    SiteLostWithEvents,
    CutBehindARank,
    AcknowledgementDeferred,
    Cancelled,
    CancelledTooLate,
    Entangled,
    Jumped,
    JumpedWithoutLog,
    MessagesTrimmed,
    EventsTrimmed,
    DeterministicReplay,
    DivergenceSeenByReceiver,
}

impl Probe {
    pub const ALL: [Self; 14] = [
        Self::KilledBeforePublishing,
        Self::KilledInReplay,
        Self::SiteLostWithEvents,
        Self::CutBehindARank,
        Self::AcknowledgementDeferred,
        Self::Cancelled,
        Self::CancelledTooLate,
        Self::Entangled,
        Self::Jumped,
        Self::JumpedWithoutLog,
        Self::MessagesTrimmed,
        Self::EventsTrimmed,
        Self::DeterministicReplay,
        Self::DivergenceSeenByReceiver,
    ];
}

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub violation: Option<String>,
    pub probes: BTreeSet<Probe>,
    pub restarts: u64,
    pub trace: Vec<String>,
}

/// Runs the job, schedule and faults that `seed` draws.
pub fn run(seed: u64, traced: bool, sabotage: Option<Sabotage>) -> Report {
    let world = world::World::new(seed, traced, sabotage);
    schedule::run(&world);
    world.report.into_inner()
}
