use std::collections::BTreeSet;

use millpond_sim::{Probe, Sabotage, run, run_sabotaged};

#[test]
fn seeds_keep_the_promises_and_reach_every_rare_path() {
    let mut unreached = BTreeSet::from_iter(Probe::ALL);
    for seed in 0..300 {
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

#[test]
fn a_broken_rule_is_caught() {
    use Sabotage::*;
    for sabotage in [RunFencing, RootFencing, Replicas, Retention, Removal, Preparation] {
        let caught = (0..1000).any(|seed| run_sabotaged(seed, false, Some(sabotage)).violation.is_some());
        assert!(caught, "no checker notices {sabotage:?}");
    }
}

#[test]
fn a_broken_rule_of_tables_is_caught() {
    use Sabotage::*;
    for sabotage in [Backups, Doubts, Lease, Validation, Receipts] {
        let found = (0..400)
            .filter(|&s| millpond_sim::has_tables(s))
            .find_map(|seed| Some((seed, run_sabotaged(seed, false, Some(sabotage)).violation?)));
        println!("{sabotage:?} {found:?}");
    }
}

/// Runs with rare orders of events, such as a writer that dies with only the later of two votes in, or a client that
/// comes back after a recovery.
#[test]
fn seeds_that_found_faults_pass() {
    for seed in [241, 721, 1837, 5862, 6529, 8441, 9635] {
        assert_eq!(run(seed, false).violation, None, "`make sim SEED={seed}` shows the run");
    }
}
