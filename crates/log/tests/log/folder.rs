use std::{
    fs,
    os::unix::fs::{MetadataExt, chown, symlink},
    path::Path,
    sync::atomic::{AtomicU32, Ordering},
};

use millpond_log::{Folder, Ledger, Pool, fork_generation, random_id};
use millpond_model::{ClientId, ErrorKind, ServerId, StoreId};

use crate::{Child, seated};

#[test]
fn a_kill_frees_the_seat_and_the_presence() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("buffer");
    let (client, server) = (ClientId(random_id()), ServerId(random_id()));
    let mut child = Child::fork(|report| {
        let folder = Folder::create(&path).unwrap();
        let held = (folder.enter(client, true).unwrap(), folder.take_seat(server).unwrap().unwrap());
        fs::write(folder.socket_path(server), "").unwrap();
        // Closing a second descriptor of the lock file would free the locks.
        drop(Folder::open(&path));
        report(0);
        held
    });
    child.report();
    let folder = Folder::open(&path).unwrap().unwrap();
    assert!(folder.is_present(client) && folder.has_keeper() && !folder.is_present(ClientId(client.0 ^ 1)));
    assert_eq!(folder.server(), Some(server));
    assert!(folder.take_seat(ServerId(1)).unwrap().is_none());
    assert!(folder.socket_path(server).exists());
    drop(child);
    assert!(!folder.is_present(client) && !folder.has_keeper() && folder.server().is_none());
    assert!(folder.take_seat(ServerId(1)).unwrap().is_some());
    assert!(!folder.socket_path(server).exists());
}

#[test]
fn one_process_sees_and_excludes_itself() {
    let (_dir, seat) = seated();
    let folder = Folder::open(seat.folder().path()).unwrap().unwrap();
    assert!(folder.same_as(seat.folder()) && folder.take_seat(ServerId(7)).unwrap().is_none());
    let (reader, neighbour) = (folder.enter(ClientId(1), false).unwrap(), folder.enter(ClientId(2), false));
    assert!(folder.is_present(ClientId(1)) && !folder.has_keeper());
    reader.become_keeper().unwrap();
    assert!(folder.has_keeper());
    drop((reader, seat));
    assert!(!folder.is_present(ClientId(1)) && folder.is_present(ClientId(2)) && !folder.has_keeper());
    assert!(folder.take_seat(ServerId(7)).unwrap().is_some());
    drop(neighbour);
}

#[test]
fn a_forked_child_has_only_the_locks_that_it_takes() {
    let (_dir, seat) = seated();
    let path = seat.folder().path().to_owned();
    let generation = fork_generation();
    let mut held =
        Some((seat.folder().enter(ClientId(1), true).unwrap(), Pool::create(&seat, 1 << 20), seat));
    let mut child = Child::fork(|report| {
        let own = Folder::open(&path).unwrap().unwrap().enter(ClientId(2), false).unwrap();
        held.take();
        report(fork_generation());
        own
    });
    assert_ne!(child.report(), generation);
    let folder = Folder::open(&path).unwrap().unwrap();
    assert!(folder.is_present(ClientId(1)) && folder.is_present(ClientId(2)) && folder.server().is_some());
    drop(held);
    assert!(!folder.is_present(ClientId(1)) && folder.is_present(ClientId(2)) && folder.server().is_none());
}

#[test]
fn creating_and_removing_in_a_race_never_seats_two() {
    let dir = tempfile::tempdir().unwrap();
    let (path, witness) = (dir.path().join("buffer"), dir.path().join("seated"));
    let race = || {
        let mut seats = 0;
        while seats < 100 {
            if let Some(seat) = Folder::create(&path).unwrap().take_seat(ServerId(random_id())).unwrap() {
                fs::create_dir(&witness).expect("two servers have the seat");
                fs::remove_dir(&witness).unwrap();
                seat.remove_folder().unwrap();
                seats += 1;
            }
        }
    };
    let finished = AtomicU32::new(0);
    let mut child = Child::fork(|report| {
        race();
        report(0);
    });
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                race();
                finished.fetch_add(1, Ordering::Relaxed);
            });
        }
    });
    child.report();
    assert_eq!(finished.into_inner(), 2);
    assert!(!path.exists());
}

#[test]
fn a_removed_folder_seats_nobody() {
    let (_dir, seat) = seated();
    let old = seat.folder().clone();
    Ledger::create(&seat, 0, b"state").unwrap();
    seat.remove_folder().unwrap();
    assert!(old.is_removed() && Folder::open(old.path()).unwrap().is_none());
    let new = Folder::create(old.path()).unwrap();
    assert!(old.take_seat(ServerId(1)).unwrap().is_none() && !new.same_as(&old) && !new.has_ledger());
}

#[test]
fn a_log_that_is_set_aside_is_a_leftover() {
    let dir = tempfile::tempdir().unwrap();
    let path = Folder::path_for(dir.path(), "n01", 5, StoreId(9));
    Folder::create(&Folder::path_for(dir.path(), "n01", 6, StoreId(9))).unwrap();
    let seat = Folder::create(&path).unwrap().take_seat(ServerId(1)).unwrap().unwrap();
    Pool::create(&seat, 1 << 20).unwrap();
    Ledger::create(&seat, 4096, b"state").unwrap();
    let aside = seat.set_aside().unwrap();
    assert!(!seat.folder().has_ledger());
    assert_eq!(Folder::leftovers(dir.path(), 5), [path, aside.clone()]);
    let folder = Folder::open(&aside).unwrap().unwrap();
    assert_eq!(Ledger::read(&folder).unwrap().unwrap(), [b"state"]);
    assert_eq!(Pool::open(&folder).unwrap().capacity(), 1 << 20);
    assert_eq!(aside.metadata().unwrap().mode() & 0o777, 0o700);
    for name in ["lock", "ledger", "pool"] {
        assert_eq!(aside.join(name).metadata().unwrap().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_link_or_another_users_folder_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let link = dir.path().join("link");
    symlink(dir.path(), &link).unwrap();
    assert_eq!(Folder::create(&link).unwrap_err().kind(), ErrorKind::Denied);
    let given_away = dir.path().join("theirs");
    fs::create_dir(&given_away).unwrap();
    // Only root can give a folder away, and to anyone else root's are foreign.
    let theirs = match dir.path().metadata().unwrap().uid() {
        0 => chown(&given_away, Some(65534), None).map(|()| &*given_away).unwrap(),
        _ => Path::new("/"),
    };
    assert_eq!(Folder::open(theirs).unwrap_err().kind(), ErrorKind::Denied);
}
