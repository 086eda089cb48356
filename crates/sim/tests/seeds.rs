use std::collections::BTreeSet;

use millpond_sim::{Probe, Sabotage, TOGETHER, has_files, has_restarts, has_tables, run, run_sabotaged};

#[test]
fn seeds_keep_the_promises_and_reach_every_rare_path() {
    let mut unreached = BTreeSet::from_iter(Probe::ALL);
    // Few seeds fail to spill, or have a pool that is large enough to grow twice.
    for seed in (0..300).chain([351, 481]) {
        let report = run(seed, false);
        assert_eq!(report.violation, None, "`make sim SEED={seed}` shows the run");
        unreached.retain(|probe| !report.probes.contains(probe));
    }
    assert_eq!(unreached, BTreeSet::new());
}

#[test]
fn a_seed_replays_its_run_exactly() {
    let mut fingerprints = BTreeSet::new();
    for seed in 0..16 {
        let (first, second, untraced) = (run(seed, true), run(seed, true), run(seed, false));
        assert_eq!(first.trace, second.trace, "seed {seed}");
        assert_eq!(first.fingerprint, untraced.fingerprint, "seed {seed}");
        assert!(fingerprints.insert(first.fingerprint), "seed {seed} repeats another");
    }
}

/// Each search begins at a seed that is known to catch it, and goes on if a change has moved that.
#[test]
fn a_broken_rule_is_caught() {
    use Sabotage::*;
    let rules = [
        (RunFencing, 129),
        (RootFencing, 211),
        (Replicas, 0),
        (Retention, 0),
        (Removal, 25),
        (Preparation, 89),
    ];
    for (sabotage, first) in rules {
        let mut seeds = (first..first + 1500).filter(|&seed| !has_tables(seed) && !has_files(seed));
        let caught = seeds.find(|&seed| run_sabotaged(seed, false, Some(sabotage)).violation.is_some());
        let seed = caught.unwrap_or_else(|| panic!("no checker notices {sabotage:?}"));
        println!("seed {seed} catches {sabotage:?}");
    }
}

/// Each search begins at a seed that is known to catch it, and goes on among those of its kind if a change has moved
/// that.
#[test]
fn a_broken_rule_of_tables_is_caught() {
    use Sabotage::*;
    for (sabotage, first) in [(Lease, 328), (Backups, 168), (Doubts, 68), (Validation, 38), (Receipts, 3)] {
        let mut seeds = (first..).step_by(15).take(300);
        let caught = seeds.find(|&seed| run_sabotaged(seed, false, Some(sabotage)).violation.is_some());
        let seed = caught.unwrap_or_else(|| panic!("no checker notices {sabotage:?}"));
        assert_eq!(run(seed, false).violation, None, "seed {seed} fails without {sabotage:?}");
    }
}

#[test]
fn files_keep_the_promises_and_a_broken_rule_is_caught() {
    let mut seeds = (300..1000).filter(|&seed| has_files(seed));
    for seed in seeds.clone() {
        assert_eq!(run(seed, false).violation, None, "`make sim SEED={seed}` shows the run");
    }
    assert!(seeds.any(|seed| run_sabotaged(seed, false, Some(Sabotage::Retention)).violation.is_some()));
}

#[test]
fn ranks_that_are_started_again_keep_the_promises() {
    for seed in (300..1000).filter(|&seed| has_restarts(seed)) {
        assert_eq!(run(seed, false).violation, None, "`make sim SEED={seed}` shows the run");
    }
}

/// Runs with rare orders of events, such as a writer that dies with only the later of two votes in, or a client that
/// comes back after a recovery.
#[test]
fn seeds_that_found_faults_pass() {
    for seed in [
        241, 317, 391, 721, 1107, 1685, 1810, 1837, 4610, 5772, 5862, 5915, 6529, 6775, 8441, 9635, 11265,
        28407,
    ] {
        assert_eq!(run(seed, false).violation, None, "`make sim SEED={seed}` shows the run");
    }
}

#[test]
fn all_workloads_together_keep_the_promises() {
    for seed in TOGETHER + 1..TOGETHER + 20 {
        assert_eq!(run(seed, false).violation, None, "`make sim SEED={seed}` shows the run");
    }
}

/// A change of schedule can move a seed off its story, so each of these also has a test that does not depend on one.
#[test]
fn seeds_that_found_faults_in_all_workloads_together_pass() {
    let seeds = [
        (689, "the only server that is left has been retired"),
        (924, "a client dies while it offers records of a step that has committed"),
        (2157, "a step that keep would displace has lost its result"),
        (2108, "new servers admit a rank without its group"),
        (3329, "the last embedded server stops under clients of other nodes"),
        (7660, "a server leaves while another is shunned for its broken shelf, and the third is lost"),
        (10364, "a lost step of a lazy stream is claimed again and again"),
        (11758, "a recovered catalog has a follower that has ended, of a client that is still there"),
        (13205, "a server that has just left recovers with the one voter of two that is not lost"),
        (13857, "a server stands still as it wins its epoch, and others come and go meanwhile"),
        (21145, "a server that has committed its own death recovers with all the others there"),
        (21209, "a client that has closed is admitted again after a recovery, and its server keeps stopping"),
        (24802, "an ordinary server adopts the log of a standby whose addition is aborted"),
        (25353, "no server can be started while a first patch waits for one"),
        (26384, "the last server unloads a table whose record in the journal is not yet synced"),
        (29019, "a sub-transaction's try is lost after only one rank has heard that it stands"),
        (34669, "a client comes back to a server that was taken for dead, and has outlived the others"),
        (41332, "a server stands still between deciding a commit and logging it, while a rival commits"),
        (45434, "a server recovers alone from a log that ends with its own death"),
        (50116, "a server leaves, and the copy that stays has rotted"),
        (50140, "another run begins while a rank is between two servers"),
        (52075, "a rename rests on a look from before the last drain of servers that are lost"),
        (52526, "the last tables are lost while a drain waits for a cut of them"),
        (54442, "a full server waits for the drain, which waits for a copy that has no room there"),
        (58099, "embedded servers stay adrift until another starts, long after the fault"),
        (59238, "two of three servers are slow to leave, and the third is lost"),
        (59773, "the folder above a new store cannot be synced"),
        (60867, "a server comes back with old votes while their group is being disbanded"),
        (61009, "a remote writer of a file dies behind a partition, and the next attempt begins"),
        (63296, "a rank resumes after the others have committed a partial step without it"),
        (64027, "the last of three recovers without a commit that it has the vote of"),
        (65810, "a server comes back with votes of a rank that the recovered catalog never saw join"),
        (71113, "the last embedded server stops while a remote claimant is between two"),
        (74059, "a server is fenced between winning its epoch and marking the journal"),
        (
            82226,
            "a client begins its first transaction after the last server has gone and before its own is up",
        ),
        (93408, "the only survivor's server is killed just as a new one is asked to recover"),
        (99812, "a recovery goes on from a catalog with a transaction that others have taken back"),
    ];
    for (offset, story) in seeds {
        let seed = TOGETHER + offset;
        assert_eq!(run(seed, false).violation, None, "{story}: `make sim SEED={seed}` shows the run");
    }
}

/// A holder comes back to servers that first heard of its table while it was taken for dead. A recovery goes on from
/// a catalog that has missed a whole generation. A shelf is damaged while its table is being loaded. A writer
/// closes while a primary still reports its intents. A server that was taken for dead comes back without a majority.
#[test]
fn seeds_that_found_faults_in_tables_pass() {
    for seed in [293, 573, 1248, 1413, 3693, 4863, 5883, 6263, 8343, 9613] {
        assert_eq!(run(seed, false).violation, None, "`make sim SEED={seed}` shows the run");
    }
}
