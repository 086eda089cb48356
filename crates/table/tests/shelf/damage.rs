//! Damaged, missing and foreign files.

use std::os::unix::fs::FileExt;

use millpond_model::{ErrorKind, Result};

use super::*;

/// A closed shelf, with most of its cells in the engine.
fn spilled(engine: Engine) -> (Site, Cells) {
    let site = Site::new();
    let cells = fill(&mut site.room(TINY).create(ID, engine).unwrap(), 0..1000, 500);
    (site, cells)
}

fn engine_file(site: &Site) -> PathBuf {
    [site.files("spill", ".redb"), site.files("spill", ".sqlite")].concat().remove(0)
}

fn overwrite(path: &Path, offset: usize, bytes: &[u8]) {
    fs::File::options().write(true).open(path).unwrap().write_all_at(bytes, offset as u64).unwrap();
}

/// Changes one byte of each copy of `text`.
fn spoil(paths: &[PathBuf], text: &[u8]) {
    let mut copies = 0;
    for path in paths {
        for (at, _) in fs::read(path).unwrap().windows(text.len()).enumerate().filter(|(_, at)| *at == text) {
            overwrite(path, at, b"?");
            copies += 1;
        }
    }
    assert!(copies > 0);
}

#[track_caller]
fn assert_corrupt<T>(outcome: Result<T>) {
    let error = outcome.err().expect("the damage went unnoticed");
    assert_eq!(error.kind(), ErrorKind::Corrupt, "{error}");
}

#[test]
fn a_torn_tail_is_cut_and_any_other_changed_byte_of_the_log_is_corrupt() {
    let site = Site::new();
    let room = site.room(TINY);
    let mut cells = fill(&mut room.create(ID, Engine::Redb).unwrap(), 0..3, 20);
    let (head, segment) = (site.path("memory/table-7.head"), site.path("memory/table-7.0.log"));
    let end = 8 + u32::from_le_bytes(*fs::read(&segment).unwrap().first_chunk().unwrap()) as usize;
    for (path, len) in [(&head, fs::read(&head).unwrap().len()), (&segment, end)] {
        for (at, byte) in fs::read(path).unwrap().into_iter().enumerate().take(len) {
            overwrite(path, at, &[byte ^ 4]);
            assert_corrupt(room.open(ID));
            overwrite(path, at, &[byte]);
        }
    }

    overwrite(&segment, end, &[0xab; 500]);
    fs::write(site.path("memory/table-7.1.log"), "half made").unwrap();
    cells.extend(fill(&mut room.open(ID).unwrap().0, 3..5, 20));
    let (mut shelf, notes) = room.open(ID).unwrap();
    assert_holds(&mut shelf, &cells, "after a torn write");
    assert_eq!((notes.len(), site.files("memory", ".log")), (5, vec![segment]));
}

#[test]
fn a_later_format_is_refused_and_not_taken_for_damage() {
    let site = Site::new();
    drop(site.room(TINY).create(ID, Engine::Redb).unwrap());
    let path = site.path("memory/table-7.head");
    let mut head = fs::read(&path).unwrap();
    head[12] += 1;
    let (body, sum) = head.split_last_chunk_mut().unwrap();
    *sum = crc_fast::crc32_iscsi(body).to_le_bytes();
    fs::write(path, head).unwrap();
    let error = site.room(TINY).open(ID).err().unwrap();
    assert!(error.kind() == ErrorKind::Invalid && error.message().contains("format 2"), "{error}");
}

#[test]
fn a_missing_short_or_foreign_file_is_corrupt_and_can_be_removed() {
    let picks: [fn(&Site) -> PathBuf; 3] =
        [|site| site.path("memory/table-7.head"), |site| site.files("memory", ".log").remove(0), engine_file];
    for engine in ENGINES {
        let other = spilled(engine).0;
        for (pick, harm) in picks.iter().flat_map(|pick| (0..4).map(move |harm| (pick, harm))) {
            let site = spilled(engine).0;
            let (path, room) = (pick(&site), site.room(TINY));
            match harm {
                0 => fs::remove_file(&path),
                1 => fs::write(&path, ""),
                2 => fs::write(&path, &fs::read(&path).unwrap()[..60]),
                _ => fs::copy(pick(&other), &path).map(drop),
            }
            .unwrap();
            assert_eq!(room.list().unwrap(), [ID]);
            assert_corrupt(room.open(ID));
            room.remove(ID).unwrap();
            assert!(site.files("memory", "").is_empty() && site.files("spill", "").is_empty());
        }
    }
}

#[test]
fn an_older_copy_of_the_engines_file_is_corrupt() {
    for engine in ENGINES {
        let site = spilled(engine).0;
        let older = fs::read(engine_file(&site)).unwrap();
        fill(&mut site.room(TINY).open(ID).unwrap().0, 0..1000, 400);
        fs::write(engine_file(&site), older).unwrap();
        assert_corrupt(site.room(TINY).open(ID));
    }
}

#[test]
fn a_value_that_changes_under_an_open_shelf_is_corrupt() {
    for engine in ENGINES {
        let (site, mut cells) = spilled(engine);
        let mut shelf = site.room(64 << 10).open(ID).unwrap().0;
        // This leaves no early page in the engine's cache.
        cells.extend(fill(&mut shelf, 1000..1500, 500));
        assert_holds(&mut shelf, &cells, "before");
        spoil(&site.files("spill", ""), b"<value 300>");
        assert_corrupt(shelf.get(&numbered(300, 0).0));
        assert_corrupt(scan(&mut shelf, &Span::default(), true, usize::MAX));
        assert_eq!(shelf.get(&numbered(301, 0).0).unwrap(), Some(numbered(301, 500).1));
    }
    let site = Site::new();
    let mut shelf = site.room(TINY).create(ID, Engine::Redb).unwrap();
    fill(&mut shelf, 0..10, 20);
    spoil(&site.files("memory", ".log"), b"<value 3>");
    assert_corrupt(shelf.get(&numbered(3, 0).0));
    assert_corrupt(scan(&mut shelf, &Span::default(), false, usize::MAX));
}

#[test]
fn random_damage_to_the_engines_file_is_corrupt_or_harmless() {
    for engine in ENGINES {
        let ((site, cells), mut random, mut noticed) = (spilled(engine), Random(1), 0);
        let (path, expected) = (engine_file(&site), Vec::from_iter(cells));
        let sound = fs::read(&path).unwrap();
        for round in 0..150 {
            fs::write(&path, &sound).unwrap();
            // A page's structure is at its start.
            let at = random.below(sound.len() as u64 / 4096) * 4096 + random.below(1 << (round % 12));
            overwrite(&path, at as usize, &random.below(u64::MAX).to_le_bytes()[..1 + round % 8]);
            let opened = site.room(TINY).open(ID);
            match opened.and_then(|(mut shelf, _)| scan(&mut shelf, &Span::default(), false, usize::MAX)) {
                Ok(found) => assert!(found == expected, "{engine:?}: wrong cells after damage at {at}"),
                failed => {
                    assert_corrupt(failed);
                    noticed += 1;
                }
            }
        }
        assert!(noticed > 20, "{engine:?}: {noticed}");
    }
}

#[test]
fn pages_that_turn_to_nonsense_under_an_open_shelf_are_corrupt() {
    for engine in ENGINES {
        let site = spilled(engine).0;
        let mut shelf = site.room(TINY).open(ID).unwrap().0;
        let path = engine_file(&site);
        overwrite(&path, 8192, &vec![0xee; path.metadata().unwrap().len() as usize - 8192]);
        assert_corrupt(scan(&mut shelf, &Span::default(), false, usize::MAX));
        assert_corrupt((0..5000).try_for_each(|number| put(&mut shelf, numbered(number, 500))));
    }
}
