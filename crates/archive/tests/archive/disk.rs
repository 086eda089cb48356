//! The real file system, and what people do to it by hand.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    thread,
    time::{Duration, SystemTime},
};

use millpond_archive::{Depth, Directory, Disk, Epoch};
use millpond_model::{DType, ErrorKind, Region, StoreId};
use millpond_protocol::journal::Change;
use tempfile::TempDir;

use crate::support::*;

fn store() -> (TempDir, Directory, Epoch) {
    let root = tempfile::tempdir().unwrap();
    let directory = create(Disk, root.path());
    let epoch = begin(&directory, 1);
    (root, directory, epoch)
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

#[test]
fn racing_threads_agree_on_one_id_and_one_winner() {
    let folder = tempfile::tempdir().unwrap();
    let root = &folder.path().join("résultats du jour/out");
    let race = |n| {
        let directory = Directory::create(Disk, root, StoreId(n)).unwrap();
        (directory.id(), directory.begin_epoch(&contact(1, n)).unwrap().is_some())
    };
    let results = thread::scope(|scope| {
        [1, 2, 3, 4, 5, 6].map(|n| scope.spawn(move || race(n))).map(|t| t.join().unwrap())
    });
    assert!(results.iter().all(|result| result.0 == results[0].0));
    assert_eq!(results.iter().filter(|result| result.1).count(), 1);
}

#[test]
fn foreign_things_in_the_way_are_refused_and_kept() {
    let (root, directory, mut epoch) = store();
    let root = root.path();
    fs::write(root.join("file"), "mine").unwrap();
    symlink(root, root.join("link")).unwrap();
    fs::create_dir_all(root.join("shared/5")).unwrap();
    fs::create_dir(root.join("zarr")).unwrap();
    fs::write(root.join("zarr/zarr.json"), "mine").unwrap();
    fs::write(root.join("zarr.json"), "mine").unwrap();
    for change in
        [stream("file"), stream("link"), stream("zarr"), publish("file", 1, 1), publish("shared", 5, 1)]
    {
        let error = epoch.commit(&[change], &mut Source::small()).unwrap_err();
        assert!(error.kind() == ErrorKind::Exists && error.message().contains("move it away"), "{error}");
    }
    assert_eq!(directory.journal().unwrap().position(), 0);

    commit(&mut epoch, &[publish("shared", 6, 1)]);
    assert_eq!(names(root.join("shared")), ["5", "6", "zarr.json"]);
    commit(&mut epoch, &[retract("shared", 6, 1), remove("shared")]);
    assert_eq!(names(root.join("shared")), ["5"]);
    assert_eq!(fs::read(root.join("zarr.json")).unwrap(), b"mine");
}

#[test]
fn steps_changed_by_hand_can_be_retracted_and_lose_nothing_foreign() {
    let (root, directory, mut epoch) = store();
    let (heat, elsewhere) = (root.path().join("heat"), root.path().join("elsewhere"));
    commit(&mut epoch, &Vec::from_iter((1..=6).map(|n| publish("heat", n, n))));
    fs::remove_dir_all(heat.join("1")).unwrap();
    fs::remove_file(heat.join("2/T/c.0.0")).unwrap();
    fs::write(heat.join("3/.millpond"), "").unwrap();
    fs::write(heat.join("4/T/plot.png"), "mine").unwrap();
    fs::remove_dir_all(heat.join("5")).unwrap();
    fs::write(heat.join("5"), "mine").unwrap();
    fs::rename(heat.join("6/T"), &elsewhere).unwrap();
    symlink(&elsewhere, heat.join("6/T")).unwrap();
    commit(&mut epoch, &Vec::from_iter((1..=6).map(|n| retract("heat", n, n))));

    let damaged = root.path().join(".millpond/damaged/heat");
    assert_eq!(names(&heat), ["5", "zarr.json"]);
    assert_eq!(names(&damaged), ["3-2", "4-2", "6-2"]);
    assert_eq!(names(damaged.join("4-2/T")), ["plot.png"]);
    assert_eq!(names(elsewhere), ["c.0.0", "zarr.json"]);

    fs::remove_dir_all(&heat).unwrap();
    commit(&mut epoch, &[publish("heat", 7, 7)]);
    assert_eq!(steps_of(&read_all(&directory)).len(), 1);
    commit(&mut epoch, &[Change::Retract { step: key("heat", 7, 7), damaged: true }, remove("heat")]);
    assert_eq!(names(damaged.join("7-4/T")), ["c.0.0", "zarr.json"]);
    assert!(!heat.exists());
}

#[test]
fn damage_to_any_file_is_found_and_named() {
    let (root, directory, mut epoch) = store();
    let mut source = Source::new(vec![variable("g/T", DType::Float32, &[300_000])]);
    epoch.commit(&[publish("heat", 1, 1)], &mut source).unwrap();
    for name in ["zarr.json", "g/zarr.json", "g/T/zarr.json", "g/T/c.0", ".millpond"] {
        let path = root.path().join("heat/1").join(name);
        let good = fs::read(&path).unwrap();
        let flipped = |at: usize| [&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat();
        let cut = good[..good.len() / 2].to_vec();
        for bad in [None, Some(cut), Some(flipped(good.len() / 2)), Some(flipped(good.len() - 1))] {
            fs::remove_file(&path).unwrap();
            if let Some(bad) = bad {
                fs::write(&path, bad).unwrap();
                File::open(&path).unwrap().set_modified(SystemTime::now() + Duration::from_secs(1)).unwrap();
            }
            let errors = match directory.open_step(&key("heat", 1, 1)) {
                Err(error) => vec![error],
                Ok(step) => {
                    assert_eq!(read(&step, 0, &Region::whole(&[300_000])).is_err(), name == "g/T/c.0");
                    assert_eq!(step.check(Depth::Sizes), step.check(Depth::Contents));
                    step.check(Depth::Contents)
                }
            };
            let [error] = &errors[..] else { panic!("{name}: {errors:?}") };
            assert_eq!((error.kind(), error.step()), (ErrorKind::Corrupt, Some(1)));
            assert!(error.message().contains(path.to_str().unwrap()), "{error}");
            fs::write(&path, &good).unwrap();
        }
    }
}

#[test]
fn an_unwritable_stream_fails_before_the_journal() {
    let test = || {
        // On Linux this changes the calling thread alone.
        if rustix::process::geteuid().is_root() {
            let nobody = rustix::process::Uid::from_raw(65534);
            rustix::thread::set_thread_res_uid(nobody, nobody, nobody).unwrap();
        }
        let (root, directory, mut epoch) = store();
        commit(&mut epoch, &[publish("heat", 1, 1)]);
        let set_mode =
            |mode| fs::set_permissions(root.path().join("heat"), Permissions::from_mode(mode)).unwrap();
        set_mode(0o555);
        for change in [publish("heat", 2, 2), retract("heat", 1, 1)] {
            assert_eq!(epoch.commit(&[change], &mut Source::small()).unwrap_err().kind(), ErrorKind::Denied);
        }
        assert_eq!(directory.journal().unwrap().position(), 1);
        set_mode(0o755);
        commit(&mut epoch, &[publish("heat", 2, 2), retract("heat", 1, 1)]);
    };
    thread::spawn(test).join().unwrap();
}
