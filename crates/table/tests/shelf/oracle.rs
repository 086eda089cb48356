//! A shelf against a `BTreeMap`, and its life from `create` to `remove`.

use std::{
    os::unix::fs::PermissionsExt,
    panic::{AssertUnwindSafe, catch_unwind},
};

use millpond_model::ErrorKind;

use super::*;

fn compare(view: &mut dyn View, cells: &mut Cells, random: &mut Random, context: &str) {
    let key = random.key();
    assert_eq!(view.get(&key), View::get(cells, &key), "{context}: get {key:?}");
    let (span, reverse, limit) = (random.span(), random.below(2) == 0, 1 + random.below(40) as usize);
    let is_equal = scan(view, &span, reverse, limit) == scan(cells, &span, reverse, limit);
    assert!(is_equal, "{context}: scan of {span:?}, reverse {reverse}, limit {limit}");
}

fn run(engine: Engine, seed: u64, budget: u64, value_bytes: u64, rounds: u64) -> Site {
    let (site, mut random) = (Site::new(), Random(seed));
    let room = site.room(budget);
    let mut shelf = room.create(ID, engine).unwrap();
    let (mut cells, mut notes, mut snapshots) = (Cells::new(), Vec::new(), Vec::new());
    for round in 0..rounds {
        let context = format!("{engine:?}, seed {seed}, round {round}");
        let (edits, note) = (random.edits(value_bytes), vec![round as u8; random.below(3) as usize]);
        shelf.write(&edits, &note).unwrap();
        apply(&mut cells, &edits);
        notes.extend((!note.is_empty()).then_some(note));
        if random.below(if shelf.wants_summary() { 20 } else { 500 }) == 0 {
            notes = vec![round.to_le_bytes().to_vec()];
            shelf.summarize(&notes[0]).unwrap();
        }
        compare(&mut shelf, &mut cells, &mut random, &context);
        match random.below(400) {
            0..4 => snapshots.push((shelf.snapshot().unwrap(), cells.clone())),
            4..8 if !snapshots.is_empty() => {
                let (mut view, then) = snapshots.swap_remove(random.below(snapshots.len() as u64) as usize);
                thread::spawn(move || assert_holds(&mut *view, &then, &context)).join().unwrap();
            }
            8 => {
                drop(shelf);
                let found;
                (shelf, found) = room.open(ID).unwrap();
                assert_eq!(found, notes, "{context}");
                assert_holds(&mut shelf, &cells, &context);
            }
            9..60 => {
                for (view, then) in &mut snapshots {
                    compare(&mut **view, then, &mut random, &context);
                }
            }
            _ => {}
        }
    }
    assert_holds(&mut shelf, &cells, "at the end");
    site
}

#[test]
fn random_operations_across_many_flushes() {
    for engine in ENGINES {
        for (seed, value_bytes) in [(1, 8), (2, 60), (3, 400), (4, 2000)] {
            assert!(!run(engine, seed, TINY, value_bytes, 3000).files("spill", "").is_empty());
        }
    }
}

#[test]
fn random_operations_in_one_memtable() {
    assert!(!run(Engine::Redb, 5, 1 << 30, 20, 15_000).path("spill").exists());
}

#[test]
fn clears_cut_through_a_deep_tree() {
    let (site, mut random) = (Site::new(), Random(6));
    let mut shelf = site.room(1 << 30).create(ID, Engine::Redb).unwrap();
    let mut cells = fill(&mut shelf, 0..40_000, 0);
    let (mut before, then) = (shelf.snapshot().unwrap(), cells.clone());
    for round in 0..60 {
        let (start, len) = (random.below(40_000), 1 << (round % 15));
        let span = Span { start: numbered(start, 0).0, stop: Some(numbered(start + len, 0).0) };
        let puts = (0..300).map(|_| numbered(start + random.below(2 * len), 9));
        let edits: Vec<_> =
            [Edit::Clear(span)].into_iter().chain(puts.map(|(k, v)| Edit::Put(k, v))).collect();
        shelf.write(&edits, b"").unwrap();
        apply(&mut cells, &edits);
        let all = |view: &mut dyn View| scan(view, &Span::default(), round % 2 == 0, usize::MAX);
        assert!(all(&mut shelf) == all(&mut cells), "round {round}");
    }
    assert_holds(&mut *before, &then, "the snapshot");
}

#[test]
fn the_largest_keys_and_values_pass_through_the_engine() {
    for engine in ENGINES {
        let site = Site::new();
        let room = site.room(1 << 20);
        let mut shelf = room.create(ID, engine).unwrap();
        let mut cells: Cells =
            (0..40).map(|last| ([vec![7; 17_500], vec![last]].concat().into(), Bytes::new())).collect();
        cells.extend([numbered(1 << 20, (64 << 20) + 50_000), (Bytes::new(), Bytes::new())]);
        cells.iter().for_each(|(key, value)| put(&mut shelf, (key.clone(), value.clone())).unwrap());
        wait_until("the large value has left memory", || {
            put(&mut shelf, Default::default()).unwrap();
            room.used_bytes() < 1 << 20
        });
        drop(shelf);
        let mut shelf = room.open(ID).unwrap().0;
        assert!(cells.iter().all(|(key, value)| shelf.get(key).unwrap().as_ref() == Some(value)));
    }
}

#[test]
fn files_are_private_and_go_with_their_shelf_while_a_snapshot_lives_on() {
    for engine in ENGINES {
        let site = Site::new();
        let room = site.room(TINY);
        assert_eq!(room.open(ID).err().unwrap().kind(), ErrorKind::NotFound);
        let (mut shelf, other) = (room.create(ID, engine).unwrap(), room.create(77, engine).unwrap());
        assert_eq!(room.create(ID, engine).err().unwrap().kind(), ErrorKind::Exists);
        let cells = fill(&mut shelf, 0..500, 1000);
        let mut snapshot = shelf.snapshot().unwrap();
        drop((shelf, other));
        assert_eq!(room.list().unwrap(), [ID, 77]);
        for path in [site.files("memory", ""), site.files("spill", "")].concat() {
            assert!(path.file_name().unwrap().to_str().unwrap().starts_with("table-"));
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{path:?}");
        }

        room.remove(ID).unwrap();
        assert_eq!(site.files("memory", ""), [site.path("memory/table-77.head")]);
        assert!(site.files("spill", "").is_empty());
        let mut successor = room.create(ID, engine).unwrap();
        let later = fill(&mut successor, 300..800, 900);
        assert_holds(&mut *snapshot, &cells, "the snapshot");
        drop((snapshot, successor));
        assert_holds(&mut room.open(ID).unwrap().0, &later, "the successor");
        assert_eq!(room.used_bytes(), 0);
    }
}

#[test]
fn a_visitors_panic_is_not_taken_for_damage() {
    for engine in ENGINES {
        let site = Site::new();
        let mut shelf = site.room(TINY).create(ID, engine).unwrap();
        let cells = fill(&mut shelf, 0..500, 1000);
        let mut visit = |_: &[u8], _: &[u8]| std::panic::resume_unwind(Box::new(5));
        let outcome = catch_unwind(AssertUnwindSafe(|| shelf.scan(&Span::default(), false, &mut visit)));
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&5));
        assert_holds(&mut shelf, &cells, "afterwards");
    }
}
