//! The budget, and what happens when there is no room.

use std::{
    os::unix::fs::MetadataExt,
    sync::{Arc, Mutex},
};

use millpond_model::{ErrorKind, error};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

const BUDGET: u64 = 4 << 20;

fn log_bytes(site: &Site) -> u64 {
    site.files("memory", "").iter().filter_map(|path| Some(path.metadata().ok()?.blocks() * 512)).sum()
}

#[test]
fn tables_much_larger_than_the_budget_stay_within_it() {
    for engine in ENGINES {
        let site = Site::new();
        let room = site.room(BUDGET);
        let mut shelves: Vec<_> = (0..3).map(|id| room.create(id, engine).unwrap()).collect();
        let mut cells = vec![Cells::new(); 3];
        for number in 0..30_000 {
            let (cell, shelf) = (numbered(number * 7919 % 30_000, 1000), (number % 5 % 3) as usize);
            put(&mut shelves[shelf], cell.clone()).unwrap();
            cells[shelf].extend([cell]);
            assert!(room.used_bytes() < BUDGET * 9 / 8, "{} bytes", room.used_bytes());
            assert!(number % 500 != 0 || log_bytes(&site) < BUDGET);
        }
        for (shelf, cells) in shelves.iter_mut().zip(&cells) {
            assert_holds(shelf, cells, "a large table");
        }
    }
}

#[test]
fn idle_shelves_give_up_memory_with_a_summary() {
    let site = Site::new();
    let room = site.room(BUDGET);
    let mut shelves = Vec::new();
    for id in 0..8 {
        let mut shelf = room.create(id, Engine::Redb).unwrap();
        let cells = fill(&mut shelf, 0..800, 1000);
        shelves.push((shelf, cells));
        wait_until("a quarter of the logs' memory is free", || {
            for (shelf, _) in shelves.iter_mut().filter(|(shelf, _)| shelf.wants_summary()) {
                shelf.summarize(b"idle").unwrap();
            }
            log_bytes(&site) < BUDGET * 10 / 16
        });
    }
    shelves.iter_mut().for_each(|(shelf, cells)| assert_holds(shelf, cells, "an idle table"));
}

#[test]
fn a_small_table_never_asks_for_the_spill_folder_however_often_it_changes() {
    let site = Site::new();
    let room = Room::new(site.path("memory"), || Err(error!(Denied, "no spill folder")), BUDGET);
    let (mut shelf, mut cells) = (room.create(ID, Engine::Sqlite).unwrap(), Cells::new());
    for round in 0..300 {
        let gone = [Edit::Delete(numbered(round % 70, 0).0)];
        cells.extend(fill(&mut shelf, 0..70 - round / 5, 1000 + round as usize));
        shelf.write(&gone, b"").unwrap();
        apply(&mut cells, &gone);
        assert!(room.used_bytes() < BUDGET / 2);
    }
    drop(shelf);
    assert_holds(&mut room.open(ID).unwrap().0, &cells, "a small table");
    room.remove(ID).unwrap();
}

#[test]
fn a_summary_larger_than_a_memtable_does_not_ask_for_another() {
    let site = Site::new();
    let mut shelf = site.room(TINY).create(ID, Engine::Redb).unwrap();
    shelf.write(&[], &[1; 100_000]).unwrap();
    assert!(shelf.wants_summary());
    shelf.summarize(&[2; 200_000]).unwrap();
    assert!(!shelf.wants_summary());
    drop(shelf);
    assert!(site.room(TINY).open(ID).unwrap().1 == [[2; 200_000]]);
}

/// Puts new cells until that fails.
fn overfill(shelf: &mut LocalShelf, cells: &mut Cells) -> millpond_model::Error {
    let mut all = (cells.len() as u64..50_000).map(|number| numbered(number, 1000));
    all.try_for_each(|cell| put(shelf, cell.clone()).map(|()| cells.extend([cell]))).unwrap_err()
}

#[test]
fn a_failed_flush_fails_writes_with_its_cause_until_a_retry_succeeds() {
    for engine in ENGINES {
        let site = Site::new();
        let spill = Arc::new(Mutex::new(Err(error!(Full, "the quota is spent"))));
        let answer = spill.clone();
        let room = Room::new(site.path("memory"), move || answer.lock().unwrap().clone(), TINY);
        let (mut shelf, mut cells) = (room.create(ID, engine).unwrap(), Cells::new());
        for _ in 0..2 {
            let error = overfill(&mut shelf, &mut cells);
            assert!(error.kind() == ErrorKind::Full && error.message().contains("quota"), "{error}");
            assert_holds(&mut shelf, &cells, "while it fails");
            drop(shelf);
            shelf = room.open(ID).unwrap().0;
        }
        overfill(&mut shelf, &mut cells);
        *spill.lock().unwrap() = Ok(site.0.path().to_owned());
        wait_until("a write succeeds", || shelf.write(&[], b"again").is_ok());
        cells.extend(fill(&mut shelf, 0..500, 1000));
        assert_holds(&mut shelf, &cells, "afterwards");
    }
}

/// The limit on a file's size stands in for a full disk. It holds for a whole process.
#[test]
fn an_engine_whose_file_cannot_grow_keeps_its_cells_and_snapshots() {
    let Some(site) = as_child() else {
        let site = Site::new();
        return assert!(site.child().0.wait().unwrap().success());
    };
    let (room, own) = (room_in(&site, TINY), getrlimit(Resource::Fsize));
    for (id, engine) in (0..).zip(ENGINES) {
        let mut shelf = room.create(id, engine).unwrap();
        let mut cells = fill(&mut shelf, 0..500, 1000);
        let (mut snapshot, then) = (shelf.snapshot().unwrap(), cells.clone());
        for limit in [300_000, 1_500_000, 2_500_000, 6_000_000] {
            setrlimit(Resource::Fsize, Rlimit { current: Some(limit), ..own }).unwrap();
            let error = overfill(&mut shelf, &mut cells);
            assert!(error.message().contains("ulimit -f"), "{error}");
            assert_holds(&mut shelf, &cells, "while it fails");
            assert_holds(&mut *shelf.snapshot().unwrap(), &cells, "a new snapshot");
            assert_holds(&mut *snapshot, &then, "an old snapshot");
            setrlimit(Resource::Fsize, own).unwrap();
            wait_until("a write succeeds", || shelf.write(&[], b"again").is_ok());
        }
        drop((shelf, snapshot));
        assert_holds(&mut room.open(id).unwrap().0, &cells, "afterwards");
    }
}

#[test]
fn a_full_memory_folder_sends_the_log_to_the_spill_folder() {
    let Some(site) = as_child() else {
        let site = Site::new();
        return assert!(site.child_with_memory(256 << 10).0.wait().unwrap().success());
    };
    let spilled_segments = || {
        let files = fs::read_dir(site.join("spill")).into_iter().flatten();
        files.filter(|file| file.as_ref().unwrap().path().extension().is_some_and(|own| own == "log")).count()
    };
    let room = room_in(&site, BUDGET);
    let mut shelf = room.create(ID, Engine::Redb).unwrap();
    let mut cells = fill(&mut shelf, 0..20, 1000);
    assert_eq!(spilled_segments(), 0);
    fs::write(site.join("memory/other"), vec![1; 256 << 10]).unwrap_err();
    // The first round stays in the log, and the second goes through several flushes.
    for numbers in [20..200, 200..3000] {
        cells.extend(fill(&mut shelf, numbers, 1000));
        assert!(spilled_segments() > 0 && room.used_bytes() < BUDGET * 9 / 8);
        assert_holds(&mut shelf, &cells, "while it is full");
        drop(shelf);
        shelf = room.open(ID).unwrap().0;
        assert_holds(&mut shelf, &cells, "when it is opened again");
    }
    drop(shelf);
    room.remove(ID).unwrap();
    assert_eq!(fs::read_dir(site.join("spill")).unwrap().count(), 0);
}
