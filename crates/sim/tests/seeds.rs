use std::collections::BTreeSet;

use millpond_sim::{Probe, run};

#[test]
fn seeds_keep_the_promises_and_reach_every_rare_path() {
    let mut unreached = BTreeSet::from_iter(Probe::ALL);
    for seed in 0..500 {
        let report = run(seed, false);
        assert_eq!(report.violation, None, "`make sim SEED={seed}` shows the run");
        unreached.retain(|probe| !report.probes.contains(probe));
    }
    assert_eq!(unreached, BTreeSet::new());
}

#[test]
fn a_seed_replays_its_run_exactly() {
    let mut fingerprints = BTreeSet::new();
    for seed in 0..20 {
        let (first, second, untraced) = (run(seed, true), run(seed, true), run(seed, false));
        assert_eq!(first.trace, second.trace, "seed {seed}");
        assert_eq!(first.fingerprint, untraced.fingerprint, "seed {seed}");
        assert!(fingerprints.insert(first.fingerprint), "seed {seed} repeats another");
    }
}
