//! A crash, a failure or a takeover at every operation, on the model.

use std::{
    collections::BTreeSet,
    io,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
};

use millpond_archive::{
    Directory, Epoch, Fs,
    model::{ModelFs, Op, OpKind, Verdict},
};
use millpond_model::{ErrorKind, Region, StoreId};
use millpond_protocol::{
    journal::{Change, Contents},
    node::Claim,
};

use crate::support::*;

/// Calls `act` before the process's operation number `at` among those that `counts`. The flag tells
/// whether it got that far.
fn at_op(
    fs: &ModelFs,
    at: usize,
    counts: fn(Op) -> bool,
    mut act: impl FnMut() -> Verdict + Send + 'static,
) -> Arc<AtomicBool> {
    let reached = Arc::new(AtomicBool::new(false));
    let (flag, mut seen) = (reached.clone(), 0);
    fs.set_hook(move |op| {
        seen += usize::from(counts(op));
        if counts(op) && seen == at + 1 {
            flag.store(true, Ordering::SeqCst);
            return act();
        }
        Verdict::Proceed
    });
    reached
}

fn any(_: Op) -> bool {
    true
}

/// A pause before an operation that changes nothing is no worse than a pause before the next that does,
/// as far as others can see. The tests of pairs of moments use this to stay short.
fn changing(op: Op) -> bool {
    op.kind.changes()
}

/// Runs `case` with 0, 1, 2… until it says that the moment was never reached.
fn every_moment(at_least: usize, mut case: impl FnMut(usize) -> bool) {
    let moments = (0..).take_while(|&at| case(at)).count();
    assert!(moments >= at_least, "only {moments} moments");
}

fn apply(contents: &Contents, changes: &[Change]) -> Contents {
    let mut contents = contents.clone();
    changes.iter().for_each(|change| contents.apply(change));
    contents
}

/// A store at rest, whose next record is a snapshot.
fn prepared() -> (ModelFs, Contents) {
    let fs = ModelFs::new();
    let mut epoch = begin(&create(fs.clone(), ROOT), 1);
    commit(
        &mut epoch,
        &[stream("heat"), publish("heat", 1, 1), publish("gone", 1, 2), publish("anew", 1, 3)],
    );
    (0..31).for_each(|_| commit(&mut epoch, &[Change::Mark(None)]));
    let contents = epoch.contents().clone();
    epoch.end().unwrap();
    (fs.lose_power(|| true), contents)
}

/// Every kind of change, in one record.
fn everything() -> Vec<Change> {
    vec![
        publish("heat", 2, 4),
        retract("heat", 1, 1),
        Change::Retract { step: key("gone", 1, 2), damaged: true },
        remove("gone"),
        retract("anew", 1, 3),
        remove("anew"),
        stream("anew"),
        stream("fresh"),
        publish("fresh", 1, 5),
    ]
}

/// Each place that `everything` touches ends up with another commit in it, which a straggler must not harm.
fn rewrite_all(epoch: &mut Epoch<ModelFs>) -> millpond_model::Result<()> {
    let retracts: Vec<_> =
        steps_of(epoch.contents()).into_iter().map(|step| Change::Retract { step, damaged: false }).collect();
    epoch.commit(&retracts, &mut Source::small())?;
    let count = 100 * epoch.number();
    epoch.commit(
        &[publish("heat", 1, count), publish("gone", 1, count + 1), publish("anew", 1, count + 2)],
        &mut Source::small(),
    )
}

/// A server from its start to its end. True if its commit returned `Ok`, and second if it was finished too.
fn serve(fs: &ModelFs, server: u64, changes: &[Change]) -> (bool, bool) {
    let Ok(Some(directory)) = Directory::open(fs.clone(), Path::new(ROOT)) else { return (false, false) };
    let Ok(Some(mut epoch)) = try_begin(&directory, server) else { return (false, false) };
    let committed = epoch.commit(changes, &mut Source::small()).is_ok();
    let finished = committed && !epoch.has_unfinished();
    let _ = epoch.heart().beat();
    let _ = epoch.end();
    (committed, finished)
}

/// What other programs see is exactly what the journal says, and every step is whole.
fn assert_in_place(fs: &ModelFs, contents: &Contents) {
    assert_eq!(read_all(&open(&fs.process())), *contents);
    let mut expected = BTreeSet::from(["zarr.json".to_owned()]);
    for name in contents.streams.keys() {
        expected.extend([name.clone(), format!("{name}/zarr.json")]);
    }
    for step in steps_of(contents) {
        let files = ["", "/.millpond", "/zarr.json", "/T", "/T/zarr.json", "/T/c.0.0"];
        expected.extend(files.map(|file| format!("{}/{}{file}", step.stream, step.number)));
    }
    let visible: BTreeSet<_> =
        below(fs, "").into_iter().filter(|path| !path.starts_with(".millpond")).collect();
    assert_eq!(visible, expected);
}

/// Checks that a reader sees one of `allowed`, and that a successor puts just that in place and clears up.
fn assert_recovers(fs: &ModelFs, allowed: &[&Contents]) {
    let fs = fs.process();
    let visible = below(&fs, "");
    for step in visible.iter().filter(|path| !path.starts_with('.') && path.matches('/').count() == 1) {
        assert!(
            step.ends_with("zarr.json") || visible.contains(&format!("{step}/T/c.0.0")),
            "{step} is torn"
        );
    }
    let seen = read_all(&open(&fs));
    assert!(allowed.contains(&&seen), "{seen:?}");
    let epoch = begin(&open(&fs), 99);
    assert!(!epoch.has_unfinished());
    assert_eq!(*epoch.contents(), seen);
    epoch.end().unwrap();
    assert_in_place(&fs, &seen);
    assert_eq!(below(&fs, ".millpond/staging"), BTreeSet::new());
    assert_eq!(below(&fs, ".millpond/epochs").len(), 3);
}

/// Nothing, and then pseudo-random parts, of what was not synced.
fn power_losses(fs: &ModelFs, seed: usize) -> impl Iterator<Item = ModelFs> {
    [0, 1, 4].into_iter().map(move |eighths| {
        let mut state = seed as u64;
        fs.duplicate().lose_power(|| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            state >> 61 < eighths
        })
    })
}

#[test]
fn a_commit_is_whole_or_absent_after_a_crash_or_power_loss() {
    let (start, before) = prepared();
    let after = apply(&before, &everything());
    every_moment(200, |at| {
        let fs = start.duplicate();
        let reached = at_op(&fs, at, any, || Verdict::Kill);
        let (committed, finished) = serve(&fs, 2, &everything());
        for fs in power_losses(&fs, at) {
            assert_recovers(&fs, &[&after, if finished { &after } else { &before }]);
        }
        assert_recovers(&fs, &[if committed { &after } else { &before }]);
        reached.load(Ordering::SeqCst)
    });
}

#[test]
fn a_prepared_step_stays_out_of_sight_until_it_is_published() {
    let (start, _) = prepared();
    let (kept, dropped) = (key("heat", 2, 4), key("heat", 3, 5));
    let prepare = [Change::Prepare(kept.clone()), Change::Prepare(dropped.clone())];
    let publish = Change::Publish { step: kept, bytes: 0, partial: false, prepared: true };
    for changes in [&prepare[..], &[publish, Change::Discard(dropped)]] {
        let before = read_all(&open(&start));
        let after = apply(&before, changes);
        every_moment(50, |at| {
            let fs = start.duplicate();
            let reached = at_op(&fs, at, any, || Verdict::Kill);
            let (_, finished) = serve(&fs, 2, changes);
            for fs in power_losses(&fs, at).chain([fs.duplicate()]) {
                assert_recovers(&fs, &[&after, if finished { &after } else { &before }]);
                let waiting =
                    below(&fs, ".millpond/prepared").into_iter().filter(|path| path.ends_with("T/c.0.0"));
                assert_eq!(waiting.count(), read_all(&open(&fs)).prepared.len());
            }
            reached.load(Ordering::SeqCst)
        });
        assert_eq!(serve(&start, 3, changes), (true, true));
    }
}

/// A store whose server died with `everything` journaled and none of it carried out.
fn journaled() -> (ModelFs, Contents) {
    let (fs, before) = prepared();
    let mut appended = false;
    fs.set_hook(move |op| {
        let verdict = if appended { Verdict::Kill } else { Verdict::Proceed };
        appended = op.kind.changes() && op.path.ends_with("journal/33");
        verdict
    });
    assert_eq!(serve(&fs, 2, &everything()), (true, false));
    (fs.process(), apply(&before, &everything()))
}

#[test]
fn a_successor_may_crash_while_it_rolls_forward() {
    let (start, after) = journaled();
    start.sync(&Path::new(ROOT).join(".millpond/journal")).unwrap();
    every_moment(150, |at| {
        let fs = start.duplicate();
        let reached = at_op(&fs, at, any, || Verdict::Kill);
        serve(&fs, 3, &[]);
        power_losses(&fs, at).for_each(|fs| assert_recovers(&fs, &[&after]));
        assert_recovers(&fs, &[&after]);
        reached.load(Ordering::SeqCst)
    });
}

#[test]
fn a_failed_commit_leaves_nothing_and_can_be_repeated() {
    let (start, before) = prepared();
    let after = apply(&before, &everything());
    let full = (Verdict::Fail(io::ErrorKind::StorageFull), ErrorKind::Full);
    for (verdict, kind) in [full, (Verdict::LoseReply(io::ErrorKind::TimedOut), ErrorKind::Unavailable)] {
        every_moment(100, |at| {
            let fs = start.duplicate();
            let mut epoch = begin(&open(&fs), 2);
            let untouched = below(&fs, "");
            let reached = at_op(&fs, at, |op| op.kind.changes() || op.kind.needs_space(), move || verdict);
            if let Err(error) = epoch.commit(&everything(), &mut Source::small()) {
                assert_eq!((error.kind(), epoch.contents()), (kind, &before));
                assert_eq!(below(&fs, ""), untouched);
                commit(&mut epoch, &everything());
            }
            commit(&mut epoch, &[]);
            assert_eq!(read_all(&open(&fs.process())), after);
            assert_eq!(read_all(&open(&fs.lose_power(|| false))), after);
            assert!(below(&fs, ".millpond/damaged").contains("gone/1-33/T/c.0.0"));
            reached.load(Ordering::SeqCst)
        });
    }
}

#[test]
fn a_file_system_that_is_out_of_reach_is_not_taken_for_empty() {
    let (start, before) = prepared();
    let after = apply(&before, &everything());
    // As after an unmount, and on a node that the file system has expelled.
    for cause in [io::ErrorKind::NotFound, io::ErrorKind::StaleNetworkFileHandle] {
        every_moment(100, |at| {
            let fs = start.duplicate();
            let (mut epoch, reached) = (begin(&open(&fs), 2), Arc::new(AtomicBool::new(false)));
            let (flag, mut moments) = (reached.clone(), 0..);
            fs.set_hook(move |_| {
                flag.store(moments.next() >= Some(at), Ordering::SeqCst);
                if flag.load(Ordering::SeqCst) { Verdict::Fail(cause) } else { Verdict::Proceed }
            });
            let committed = epoch.commit(&everything(), &mut Source::small()).is_ok();
            fs.set_hook(|_| Verdict::Proceed);
            // A record of unknown fate is for a successor to settle.
            let goes_on = epoch.commit(&[Change::Mark(None)], &mut Source::small()).is_ok();
            assert!(goes_on || !committed);
            assert_recovers(&fs, &[if committed { &after } else { &before }]);
            reached.load(Ordering::SeqCst)
        });
    }
}

#[test]
fn a_server_that_wakes_after_a_takeover_harms_nothing() {
    for (start, changes) in [(prepared(), everything()), (journaled(), vec![publish("heat", 9, 9)])] {
        let (start, before) = start;
        let after = apply(&before, &changes);
        every_moment(200, |at| {
            let fs = start.duplicate();
            let rival = Arc::new(Mutex::new(None));
            let (other, slot) = (fs.process(), rival.clone());
            at_op(&fs, at, any, move || {
                // The second epoch clears away the number that the sleeper may be about to claim.
                let found = begin(&open(&other), 5).contents().clone();
                let mut epoch = begin(&open(&other), 6);
                rewrite_all(&mut epoch).unwrap();
                *slot.lock().unwrap() = Some((found, epoch));
                Verdict::Proceed
            });
            let (committed, _) = serve(&fs, 4, &changes);
            let Some((found, mut epoch)) = rival.lock().unwrap().take() else { return false };
            if open(&fs).newest_epoch().unwrap().unwrap().number > epoch.number() {
                // The sleeper had not yet looked at the epochs, and is the rightful successor.
                assert_eq!(
                    epoch.commit(&[stream("x")], &mut Source::small()).unwrap_err().kind(),
                    ErrorKind::Conflict
                );
                read_all(&open(&fs));
                return true;
            }
            assert_eq!(found, *if committed { &after } else { &before });
            assert_eq!(epoch.heart().beat(), Ok(true));
            commit(&mut epoch, &[Change::Mark(None)]);
            assert_in_place(&fs, epoch.contents());
            assert_recovers(&fs, &[epoch.contents()]);
            true
        });
    }
}

#[test]
fn a_slow_rival_cannot_win_a_number_that_was_cleared_away() {
    let (start, _) = prepared();
    let mut losses = 0;
    every_moment(30, |at| {
        let fs = start.duplicate();
        let (directory, other) = (open(&fs), fs.process());
        let reached = at_op(&fs, at, any, move || {
            // They journal nothing, so only the epochs can tell the sleeper that it is late.
            begin(&open(&other), 5);
            begin(&open(&other), 6);
            Verdict::Proceed
        });
        let begun = directory.begin_epoch(&contact(2, 4)).unwrap();
        let reached = reached.load(Ordering::SeqCst);
        losses += usize::from(begun.is_none());
        if let Some(mut epoch) = begun.filter(|_| reached) {
            assert_eq!(
                epoch.commit(&[stream("x")], &mut Source::small()).unwrap_err().kind(),
                ErrorKind::Conflict
            );
        }
        reached
    });
    assert!(losses > 10);
}

#[test]
fn a_store_that_has_been_made_and_claimed_outlasts_the_power_whichever_sync_failed() {
    every_moment(4, |at| {
        let fs = ModelFs::new();
        let is_sync = |op: Op| op.kind == OpKind::Sync;
        let reached = at_op(&fs, at, is_sync, || Verdict::Fail(io::ErrorKind::StorageFull));
        let first = Directory::create(fs.clone(), Path::new(ROOT), StoreId(1));
        let reached = reached.load(Ordering::SeqCst);
        if first.is_err() {
            create(fs.process(), ROOT);
        }
        begin(&open(&fs.process()), 1);
        assert!(Directory::open(fs.lose_power(|| false), Path::new(ROOT)).unwrap().is_some(), "sync {at}");
        reached
    });
}

#[test]
fn a_claim_that_is_overtaken_at_any_moment_is_no_error() {
    let (start, _) = prepared();
    every_moment(30, |at| {
        let fs = start.duplicate();
        let (directory, other) = (open(&fs), fs.process());
        let reached = at_op(&fs, at, any, move || {
            begin(&open(&other), 5);
            Verdict::Proceed
        });
        let claimed = directory.claim(&contact(2, 4).card, Claim::Found { epoch: 2 });
        assert_eq!(claimed.err(), None, "at {at}");
        reached.load(Ordering::SeqCst)
    });
}

#[test]
fn an_epoch_that_ends_removes_the_folder_of_a_claimant_that_lost_and_died() {
    let fs = ModelFs::new();
    let epoch = begin(&create(fs.clone(), ROOT), 1);
    for name in ["1-0000000000000002", "2-0000000000000003"] {
        fs.make_dir(&Path::new(ROOT).join(".millpond/staging").join(name)).unwrap();
    }
    epoch.end().unwrap();
    assert_eq!(below(&fs, ".millpond/staging"), ["2-0000000000000003".to_owned()].into());
}

#[test]
fn a_server_may_wake_at_any_moment_of_a_takeover() {
    let (start, before) = prepared();
    let changes = [publish("heat", 2, 4), retract("heat", 1, 1), retract("gone", 1, 2), remove("gone")];
    let after = apply(&before, &changes);
    // Without a snapshot to make, there are far fewer pairs.
    serve(&start, 2, &[Change::Mark(None)]);
    every_moment(25, |sleep_at| {
        let mut slept = false;
        every_moment(0, |wake_at| {
            let fs = start.duplicate();
            let mut sleeper = begin(&open(&fs), 3);
            let ((tell_asleep, asleep), (wake, woken)) = (mpsc::channel(), mpsc::channel::<()>());
            let tell_done = tell_asleep.clone();
            at_op(&fs, sleep_at, changing, move || {
                tell_asleep.send(true).unwrap();
                let _ = woken.recv();
                Verdict::Proceed
            });
            let changes = changes.clone();
            let sleeper = thread::spawn(move || {
                let committed = sleeper.commit(&changes, &mut Source::small()).is_ok();
                tell_done.send(false).unwrap();
                committed
            });
            slept = asleep.recv().unwrap();
            if !slept {
                return false;
            }
            let (other, mut alarm) = (fs.process(), Some(wake.clone()));
            let asleep = Arc::new(Mutex::new(asleep));
            let done = asleep.clone();
            let reached = at_op(&other, wake_at, changing, move || {
                alarm.take().unwrap().send(()).unwrap();
                done.lock().unwrap().recv().unwrap();
                Verdict::Proceed
            });
            let mut epoch = begin(&open(&other), 4);
            let found = epoch.contents().clone();
            // The takeover's first record is all that matters: by then the sleeper's folders are gone.
            let again = if found == after { publish("heat", 1, 7) } else { publish("heat", 2, 7) };
            let reached = reached.load(Ordering::SeqCst);
            other.set_hook(|_| Verdict::Proceed);
            commit(&mut epoch, &[again]);
            let _ = wake.send(());
            assert_eq!(found, *if sleeper.join().unwrap() { &after } else { &before });
            assert_in_place(&fs, epoch.contents());
            assert_eq!(below(&fs, ".millpond/damaged"), BTreeSet::new());
            reached
        });
        slept
    });
}

#[test]
fn a_server_that_wakes_in_a_new_store_harms_nothing() {
    let (start, _) = journaled();
    every_moment(200, |at| {
        let fs = start.duplicate();
        let directory = open(&fs);
        let rival = Arc::new(Mutex::new(None));
        let (other, slot) = (fs.process(), rival.clone());
        at_op(&fs, at, any, move || {
            for (path, bytes) in other.dump().iter().rev().filter(|(path, _)| path.starts_with(ROOT)) {
                if bytes.is_some() { other.remove_file(path) } else { other.remove_dir(path) }.unwrap();
            }
            let directory = Directory::create(other.clone(), Path::new(ROOT), StoreId(2)).unwrap();
            begin(&directory, 11);
            let mut epoch = begin(&directory, 12);
            rewrite_all(&mut epoch).unwrap();
            *slot.lock().unwrap() = Some(epoch);
            Verdict::Proceed
        });
        let mut beat = Ok(false);
        if let Ok(Some(mut epoch)) = directory.begin_epoch(&contact(3, 3)) {
            let _ = epoch.commit(&[retract("heat", 2, 4), publish("heat", 3, 6)], &mut Source::small());
            let heart = epoch.heart();
            let _ = epoch.end();
            beat = heart.beat();
        }
        let Some(mut epoch) = rival.lock().unwrap().take() else { return false };
        assert_eq!((beat, epoch.heart().beat()), (Ok(false), Ok(true)));
        commit(&mut epoch, &[Change::Mark(None)]);
        assert_recovers(&fs, &[epoch.contents()]);
        true
    });
}

#[test]
fn a_reader_may_pause_anywhere() {
    let (start, after) = journaled();
    every_moment(20, |at| {
        let fs = start.duplicate();
        let (directory, other) = (open(&fs), fs.process());
        let reached = at_op(&fs, at, any, move || {
            let mut epoch = begin(&open(&other), 3);
            (0..40).for_each(|_| commit(&mut epoch, &[Change::Mark(None)]));
            Verdict::Proceed
        });
        assert_eq!(read_all(&directory), after);
        reached.load(Ordering::SeqCst)
    });
}

#[test]
fn a_reader_never_gets_the_bytes_of_a_rewritten_step() {
    let (start, _) = prepared();
    let (step, whole) = (key("heat", 1, 1), Region::whole(&[2, 3]));
    every_moment(4, |at| {
        let fs = start.duplicate();
        let (directory, other) = (open(&fs), fs.process());
        let reached = at_op(&fs, at, any, move || {
            rewrite_all(&mut begin(&open(&other), 3)).unwrap();
            Verdict::Proceed
        });
        match directory.open_step(&step).and_then(|step| read(&step, 0, &whole)) {
            Ok(bytes) => assert_eq!(bytes, Source::small().expected(&step, 0, &whole)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Corrupt),
        }
        reached.load(Ordering::SeqCst)
    });
}

#[test]
fn creators_may_race_or_die() {
    let root = Path::new(ROOT);
    every_moment(15, |at| {
        let fs = ModelFs::new();
        let (other, theirs) = (fs.process(), Arc::new(Mutex::new(None)));
        let slot = theirs.clone();
        let reached = at_op(&fs, at, any, move || {
            let directory = Directory::create(other.clone(), root, StoreId(2)).unwrap();
            commit(&mut begin(&directory, 1), &[publish("heat", 1, 1)]);
            *slot.lock().unwrap() = Some(directory.id());
            Verdict::Proceed
        });
        let ours = create(fs.clone(), root);
        if let Some(theirs) = *theirs.lock().unwrap() {
            assert_eq!((ours.id(), steps_of(&read_all(&ours)).len()), (theirs, 1));
        }

        let fs = ModelFs::new();
        at_op(&fs, at, any, || Verdict::Kill);
        let _ = Directory::create(fs.clone(), root, StoreId(2));
        for fs in power_losses(&fs, at).chain([fs.duplicate()]) {
            commit(&mut begin(&create(fs.clone(), root), 1), &[publish("heat", 1, 1)]);
            assert_eq!(steps_of(&read_all(&open(&fs.lose_power(|| false)))).len(), 1);
        }
        reached.load(Ordering::SeqCst)
    });
}
