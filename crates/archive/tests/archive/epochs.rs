//! Epochs, the journal and waiters, on the model.

use std::{io, path::Path, sync::Arc};

use millpond_archive::{
    Directory, Fs, StepSource,
    model::{ModelFs, OpKind, Verdict},
};
use millpond_model::{BufferId, ErrorKind, Region, Result, StepKey, StepMeta, error};
use millpond_protocol::journal::{Change, Cursor, EpochState, Waiter};

use crate::support::*;

fn hidden(path: &str) -> std::path::PathBuf {
    Path::new(ROOT).join(".millpond").join(path)
}

#[test]
fn an_epoch_is_won_once_beats_and_ends() {
    let fs = ModelFs::new();
    let directory = create(fs.clone(), ROOT);
    assert_eq!(directory.newest_epoch(), Ok(None));
    let mut first = begin(&directory, 1);
    assert!(directory.begin_epoch(&contact(1, 2)).unwrap().is_none());

    fs.set_hook(|op| {
        if op.kind.needs_space() { Verdict::Fail(io::ErrorKind::StorageFull) } else { Verdict::Proceed }
    });
    assert_eq!((first.heart().beat(), first.heart().beat()), (Ok(true), Ok(true)));
    let state = EpochState { number: 1, contact: Some(contact(1, 1)), heartbeat: 2, ended: false };
    assert_eq!(directory.newest_epoch(), Ok(Some(state)));
    assert_eq!(try_begin(&directory, 2).unwrap_err().kind(), ErrorKind::Full);
    fs.set_hook(|_| Verdict::Proceed);

    let second = begin(&directory, 2);
    assert_eq!(first.heart().beat(), Ok(false));
    assert_eq!(first.commit(&[stream("a")], &mut Source::small()).unwrap_err().kind(), ErrorKind::Conflict);
    first.end().unwrap();
    assert!(!directory.newest_epoch().unwrap().unwrap().ended);
    second.end().unwrap();
    fs.overwrite(&hidden("epochs/2/contact"), b"?").unwrap();
    let state = EpochState { number: 2, contact: None, heartbeat: 0, ended: true };
    assert_eq!(directory.newest_epoch(), Ok(Some(state)));
}

#[test]
fn a_claim_that_could_not_clear_up_can_be_repeated() {
    let fs = ModelFs::new();
    let directory = create(fs.clone(), ROOT);
    fs.set_hook(|op| match op.path.starts_with(hidden("staging")) && op.path != hidden("staging") {
        true => Verdict::LoseReply(io::ErrorKind::TimedOut),
        false => Verdict::Proceed,
    });
    assert_eq!(try_begin(&directory, 1).unwrap_err().kind(), ErrorKind::Unavailable);
    fs.set_hook(|_| Verdict::Proceed);
    commit(&mut begin(&directory, 1), &[stream("a")]);
}

#[test]
fn a_removed_file_that_nfs_keeps_while_it_is_open_holds_up_no_record() {
    let fs = ModelFs::new();
    let mut epoch = begin(&create(fs.clone(), ROOT), 1);
    fs.make_dir(&hidden("open")).unwrap();
    fs.write_new(&hidden("open/busy"), b"x").unwrap();
    fs.set_hook(|op| match op.kind {
        OpKind::RemoveFile if op.path.ends_with("busy") => Verdict::Fail(io::ErrorKind::ResourceBusy),
        _ => Verdict::Proceed,
    });
    commit(&mut epoch, &[Change::Mark(None)]);
    commit(&mut epoch, &[publish("heat", 1, 1)]);
    fs.set_hook(|_| Verdict::Proceed);
    epoch.end().unwrap();
    assert!(below(&fs, ".millpond").iter().all(|path| !path.ends_with("busy")));
}

#[test]
fn overflow_outlives_epochs() {
    let fs = ModelFs::new();
    let directory = create(fs.clone(), ROOT);
    begin(&directory, 1);
    let folder = directory.overflow_dir(BufferId(7));
    fs.make_dir(&folder).unwrap();
    fs.write_new(&folder.join("0"), b"x").unwrap();
    begin(&directory, 2).end().unwrap();
    assert_eq!(below(&fs, ".millpond/staging").len(), 2);
    directory.remove_overflow(BufferId(7)).unwrap();
    assert_eq!(below(&fs, ".millpond/staging").len(), 0);
}

#[test]
fn waiters_go_to_the_newest_epoch_once() {
    let directory = create(ModelFs::new(), ROOT);
    let waiter = |id| Waiter { id, stream: "heat".into(), cursor: Cursor::default() };
    [1, 2, 2].into_iter().for_each(|id| directory.leave_waiter(&waiter(id)).unwrap());
    directory.remove_waiter(1);
    let (fenced, newest) = (begin(&directory, 1), begin(&directory, 2));
    assert_eq!(
        [fenced.take_waiters(), newest.take_waiters(), newest.take_waiters()],
        [vec![], vec![waiter(2)], vec![]]
    );
}

#[test]
fn disk_use_is_flat_over_many_steps_and_epochs() {
    let mut fs = ModelFs::new();
    create(fs.clone(), ROOT);
    for round in 0..20 {
        fs = fs.lose_power(|| true);
        let (mut epoch, mut journal) = (begin(&open(&fs), round), open(&fs).journal().unwrap());
        for n in round * 50..(round + 1) * 50 {
            let old = n.checked_sub(2).map(|old| retract("heat", old, old));
            commit(&mut epoch, &Vec::from_iter([publish("heat", n, n)].into_iter().chain(old)));
            if n % (round * 3 + 1) == 0 {
                journal.refresh().unwrap();
                assert_eq!(journal.contents(), epoch.contents());
            }
        }
        assert!(fs.dump().len() < 65, "{:?}", fs.dump().keys());
    }
}

#[test]
fn any_damaged_or_missing_record_is_an_error() {
    let start = ModelFs::new();
    let mut epoch = begin(&create(start.clone(), ROOT), 1);
    (0..36).for_each(|n| commit(&mut epoch, &[publish("heat", n, n)]));
    let names = below(&start, ".millpond/journal");
    assert_eq!(Vec::from_iter(&names), ["33", "34", "35", "36", "head-36"]);
    let assert_corrupt = |fs: &ModelFs, name: &str| {
        for error in [open(fs).journal().unwrap_err(), try_begin(&open(fs), 2).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Corrupt);
            assert!(error.message().contains(name), "{error}");
        }
    };
    for name in (33..=36).map(|number| format!("journal/{number}")) {
        let fs = start.duplicate();
        fs.overwrite(&hidden(&name), b"[").unwrap();
        assert_corrupt(&fs, &name);
        fs.remove_file(&hidden(&name)).unwrap();
        assert_corrupt(&fs, &name);
    }
    names.iter().for_each(|name| start.remove_file(&hidden("journal").join(name)).unwrap());
    assert_corrupt(&start, "journal");
}

#[test]
fn a_newer_format_is_refused() {
    let fs = ModelFs::new();
    assert!(Directory::open(fs.clone(), Path::new(ROOT)).unwrap().is_none());
    create(fs.clone(), ROOT);
    fs.overwrite(&hidden("format"), br#"{"version": 2"#).unwrap();
    let error = Directory::open(fs, Path::new(ROOT)).unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.message().contains("upgrade"), "{error}");
}

#[test]
fn a_record_that_cannot_be_carried_out_holds_up_the_next_even_across_epochs() {
    let fs = ModelFs::new();
    let directory = create(fs.clone(), ROOT);
    let mut epoch = begin(&directory, 1);
    fs.set_hook(|op| match op.kind {
        OpKind::Rename if op.path.ends_with("heat/1") => Verdict::Fail(io::ErrorKind::PermissionDenied),
        _ => Verdict::Proceed,
    });
    epoch.commit(&[publish("heat", 1, 1)], &mut Source::small()).unwrap();
    for server in [2, 3] {
        assert!(epoch.has_unfinished());
        assert_eq!(epoch.commit(&[stream("b")], &mut Source::small()).unwrap_err().kind(), ErrorKind::Denied);
        assert_eq!(steps_of(&read_all(&directory)), [key("heat", 1, 1)]);
        epoch.end().unwrap();
        epoch = begin(&directory, server);
    }
    fs.set_hook(|_| Verdict::Proceed);
    commit(&mut epoch, &[]);
    assert!(below(&fs, "heat").contains("1/T/c.0.0"));
}

#[test]
fn a_record_of_unknown_fate_is_left_to_the_successor() {
    let fs = ModelFs::new();
    let mut epoch = begin(&create(fs.clone(), ROOT), 1);
    fs.set_hook(|op| match op.path.ends_with("journal/1") {
        true => Verdict::LoseReply(io::ErrorKind::TimedOut),
        false => Verdict::Proceed,
    });
    let error = epoch.commit(&[publish("heat", 1, 1)], &mut Source::small()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    fs.set_hook(|_| Verdict::Proceed);
    assert_eq!(epoch.commit(&[stream("b")], &mut Source::small()), Err(error));
    epoch.end().unwrap();
    assert!(begin(&open(&fs), 2).contents().has(&key("heat", 1, 1)));
    read_all(&open(&fs));
}

#[test]
fn senseless_changes_and_a_failed_source_journal_nothing() {
    struct Failing;
    impl StepSource for Failing {
        fn meta(&mut self, _: &StepKey) -> Result<Arc<StepMeta>> {
            Ok(Source::small().0)
        }
        fn read(&mut self, _: &StepKey, _: usize, _: &Region, _: &mut [u8]) -> Result<()> {
            Err(error!(Corrupt, "a bad record"))
        }
    }

    let fs = ModelFs::new();
    let mut epoch = begin(&create(fs.clone(), ROOT), 1);
    commit(&mut epoch, &[publish("heat", 1, 1)]);
    let before = fs.dump();
    let senseless: [&[Change]; 5] = [
        &[publish("heat", 1, 2)],
        &[retract("heat", 1, 2)],
        &[retract("heat", 1, 1), publish("heat", 1, 2)],
        &[remove("heat")],
        &[stream("..")],
    ];
    for changes in senseless {
        assert_eq!(epoch.commit(changes, &mut Source::small()).unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(epoch.commit(&[publish("heat", 2, 2)], &mut Failing), Err(error!(Corrupt, "a bad record")));
    assert_eq!(fs.dump(), before);
}
