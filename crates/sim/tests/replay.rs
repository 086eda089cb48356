//! The replay logic under seeded programs and faults.

use std::collections::BTreeSet;

use millpond_sim::replay::{Probe, Sabotage, run};

const SEEDS: u64 = 2000;

#[test]
fn no_rank_depends_on_a_lost_event() {
    let mut unreached = BTreeSet::from(Probe::ALL);
    for seed in 0..SEEDS {
        let report = run(seed, false, None);
        assert_eq!(report.violation, None, "see `millpond-sim --replay --seed {seed}`");
        unreached.retain(|probe| !report.probes.contains(probe));
    }
    assert_eq!(unreached, BTreeSet::new());
}

#[test]
fn each_sabotage_is_caught() {
    for sabotage in [Sabotage::Stabilization, Sabotage::Stamps, Sabotage::Horizons] {
        let caught = (0..SEEDS).find_map(|seed| run(seed, false, Some(sabotage)).violation);
        assert!(caught.as_ref().is_some_and(|it| it.contains("depends on")), "{sabotage:?}: {caught:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(run(seed, true, None), run(seed, true, None));
    }
}
