//! Files through the public API, with an embedded server. A real directory is the oracle.

mod support;

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    io::{Read, Seek, SeekFrom, Write},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::Path,
};

use millpond::{DrainMode, ErrorKind, File, FileOptions, Store, Until};
use support::{Place, kind};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) % limit
    }

    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.below(all.len() as u64) as usize]
    }

    fn length(&mut self) -> u64 {
        let limit = self.pick(&[4, 300, 5000, 5000, 400_000]);
        self.below(limit)
    }
}

fn tree(folder: &Path) -> BTreeMap<OsString, (Vec<u8>, u32)> {
    let files = fs::read_dir(folder).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file());
    files
        .map(|own| (own.file_name(), (fs::read(own.path()).unwrap(), own.metadata().unwrap().mode())))
        .collect()
}

fn put(store: &Store, name: &str, bytes: &[u8], drain: DrainMode) {
    let file = store.file_with(name, &FileOptions::from_mode("w").unwrap().drain(drain)).unwrap();
    file.write_at(bytes, 0).unwrap();
    file.close().unwrap();
}

fn get(store: &Store, name: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    store.file(name, "r").unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

fn play(seed: u64) {
    let (place, mut dice) = (Place::new(), Dice(seed));
    let (store, real) = (place.open("out"), place.path("real"));
    fs::create_dir(&real).unwrap();
    let mut open: Vec<(File, fs::File, bool)> = Vec::new();
    for step in 0..400 {
        let (name, other, at) =
            (dice.pick(&NAMES), dice.pick(&NAMES), dice.below(open.len().max(1) as u64) as usize);
        let context = format!("seed {seed}, step {step}");
        match (dice.below(16), open.get(at)) {
            (0 | 1, _) | (6.., None) => {
                let mode = dice.pick(&["r+", "r+", "w+", "a+", "x+"]);
                let mut options = fs::File::options();
                options.read(true).write(true).append(mode == "a+").truncate(mode == "w+");
                let theirs = options.create(mode != "r+").create_new(mode == "x+").open(real.join(name));
                let drain = dice.pick(&[DrainMode::Eager, DrainMode::Eager, DrainMode::Lazy]);
                let ours = store.file_with(name, &FileOptions::from_mode(mode).unwrap().drain(drain));
                assert_eq!(ours.is_ok(), theirs.is_ok(), "{context}: {:?}", ours.err());
                open.extend(ours.ok().zip(theirs.ok()).map(|(ours, theirs)| (ours, theirs, mode == "a+")));
            }
            (2, _) => {
                let renamed = store.rename_file(name, other);
                assert_eq!(
                    renamed.is_ok(),
                    fs::rename(real.join(name), real.join(other)).is_ok(),
                    "{context}: {renamed:?}"
                );
            }
            (3, _) => assert_eq!(
                store.remove_file(name).is_ok(),
                fs::remove_file(real.join(name)).is_ok(),
                "{context}"
            ),
            (4, _) => {
                let sizes =
                    store.files("").unwrap().into_iter().map(|(name, info)| (name, info.size as usize));
                let expected = tree(&real).into_iter().map(|(name, file)| (name, file.0.len()));
                assert_eq!(sizes.collect::<Vec<_>>(), expected.collect::<Vec<_>>(), "{context}");
            }
            (5, _) if dice.below(2) == 0 => store.drain().unwrap(),
            (5, _) if real.join(name).exists() => {
                assert!(get(&store, name) == fs::read(real.join(name)).unwrap(), "{context}")
            }
            (6..=9, Some((ours, theirs, appends))) => {
                let (offset, bytes): (_, Vec<_>) =
                    (dice.length(), (0..dice.length()).map(|n| (n % 251 + step) as u8).collect());
                if *appends { ours.append(&bytes) } else { ours.write_at(&bytes, offset) }.unwrap();
                if *appends {
                    (&mut &*theirs).write_all(&bytes)
                } else {
                    theirs.write_all_at(&bytes, offset)
                }
                .unwrap();
            }
            (10 | 11, Some((ours, theirs, _))) => {
                let (offset, len) = (dice.length(), dice.length() as usize);
                let (mut got, mut expected) = (vec![7; len], vec![7; len]);
                assert_eq!(
                    ours.read_at(&mut got, offset),
                    Ok(theirs.read_at(&mut expected, offset).unwrap()),
                    "{context}"
                );
                assert!(got == expected, "{context}");
            }
            (12, Some((ours, theirs, _))) if dice.below(3) == 0 => {
                let mode = dice.pick(&[0o600, 0o640, 0o755]);
                ours.set_permissions(mode).unwrap();
                theirs.set_permissions(fs::Permissions::from_mode(mode)).unwrap();
            }
            (12, Some((ours, theirs, _))) => {
                let len = dice.length();
                ours.set_len(len).unwrap();
                theirs.set_len(len).unwrap();
            }
            (13.., Some(_)) => open.swap_remove(at).0.close().expect(&context),
            _ => {}
        }
    }
    store.close().unwrap();
    assert!(tree(&place.path("out")) == tree(&real), "seed {seed}");
    for left in ["partial", "open"] {
        assert!(!place.path("out/.millpond").join(left).exists(), "seed {seed} left {left}");
    }
}

#[test]
fn random_calls_agree_with_a_real_directory() {
    let seeds = std::env::var("SEEDS").map_or(12, |count| count.parse().unwrap());
    (0..seeds).for_each(play);
}

#[test]
fn a_file_is_in_the_directory_only_when_it_is_whole() {
    let place = Place::new();
    let store = place.open("out");
    put(&store, "f", b"old", DrainMode::Eager);
    let mut file = store.file("f", "w+").unwrap();
    file.write_all(b"newer").unwrap();
    file.sync().unwrap();
    store.drain().unwrap();
    assert_eq!((get(&store, "f"), fs::read(place.path("out/f")).unwrap()), (b"newer".into(), b"old".into()));
    assert_eq!(file.seek(SeekFrom::End(-1)).unwrap(), 4);
    file.abandon();
    assert_eq!(get(&store, "f"), b"old");
    store.close().unwrap();
    let kept: Vec<_> = tree(&place.path("out/.millpond/partial")).into_values().map(|file| file.0).collect();
    assert_eq!((kept, fs::read(place.path("out/f")).unwrap()), (vec![b"newer".to_vec()], b"old".into()));
}

#[test]
fn a_removal_waits_for_the_files_before_it() {
    let place = Place::new();
    let store = place.open("out");
    put(&store, "old", b"1", DrainMode::Eager);
    store.drain().unwrap();
    put(&store, "new", b"2", DrainMode::Lazy);
    store.remove_file("old").unwrap();
    put(&store, "later", b"3", DrainMode::Eager);
    while store.file_info("later").unwrap().unwrap().buffered {
        std::thread::yield_now();
    }
    assert_eq!(tree(&place.path("out")).into_keys().collect::<Vec<_>>(), ["later", "old"]);
    store.drain().unwrap();
    assert_eq!(tree(&place.path("out")).into_keys().collect::<Vec<_>>(), ["later", "new"]);
}

#[test]
fn a_drain_never_replaces_what_was_changed_behind_it() {
    let place = Place::new();
    let store = place.open("out");
    put(&store, "f", b"ours", DrainMode::Lazy);
    fs::write(place.path("out/f"), b"theirs").unwrap();
    let error = store.drain().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Conflict && error.message().contains(".millpond/partial/f."),
        "{error}"
    );
    assert_eq!(get(&store, "f"), b"theirs");
    assert_eq!(tree(&place.path("out/.millpond/partial")).pop_first().unwrap().1.0, b"ours");
}

#[test]
fn a_transaction_has_its_files_or_none() {
    let place = Place::new();
    let store = place.open("out");
    for commits in [false, true] {
        let tx = store.transaction(None).unwrap();
        tx.write(&store.stream("s").unwrap(), 0).unwrap();
        tx.file("f").unwrap().write_at(b"x", 3).unwrap();
        tx.file("empty").unwrap();
        assert_eq!(store.file_info("f"), Ok(None));
        if commits { tx.commit().and_then(|()| tx.wait(Until::Drained, None)) } else { tx.abort("no") }
            .unwrap();
    }
    assert_eq!(fs::read(place.path("out/f")).unwrap(), b"\0\0\0x");
    assert!(place.path("out/empty").is_file() && place.path("out/s/0").is_dir());
    assert_eq!(kind(store.transaction_partial(None).unwrap().file("f")), Some(ErrorKind::Invalid));
    for bad in ["../f", "/f", ".millpond/format", "", "s"] {
        assert_eq!(kind(store.file(bad, "w")), Some(ErrorKind::Invalid), "{bad:?}");
    }
}
