//! One suite for both engines.

mod damage;
mod kills;
mod memory;
mod oracle;

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use millpond_model::{
    cells::{Bytes, Edit, Shelf, Span, View},
    table::Engine,
};
use millpond_table::shelf::{LocalShelf, Room};
use tempfile::TempDir;

const ENGINES: [Engine; 2] = [Engine::Redb, Engine::Sqlite];
const ID: u64 = 7;
/// A budget that gives the smallest memtables.
const TINY: u64 = 1;
const CHILD_FOLDER: &str = "SHELF_TEST_FOLDER";

type Cells = BTreeMap<Bytes, Bytes>;

/// A memory folder and, once it is asked for, a spill folder.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        fs::create_dir(site.path("memory")).unwrap();
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn room(&self, bytes: u64) -> Room {
        room_in(self.0.path(), bytes)
    }

    fn files(&self, folder: &str, ending: &str) -> Vec<PathBuf> {
        let all = fs::read_dir(self.path(folder)).into_iter().flatten().map(|entry| entry.unwrap().path());
        let mut paths: Vec<_> = all.filter(|path| path.to_str().unwrap().ends_with(ending)).collect();
        paths.sort();
        paths
    }

    /// Runs the calling test again in a process in which `as_child` gives this site.
    fn child(&self) -> Killed {
        self.child_by(Command::new(env::current_exe().unwrap()))
    }

    /// The same, with a memory folder that only the child sees, and that has so many bytes.
    fn child_with_memory(&self, bytes: u64) -> Killed {
        let mut command = Command::new("unshare");
        let script = format!(r#"mount -t tmpfs -o size={bytes} none "$0" && exec "$@""#);
        command.args(["--map-root-user", "--mount", "sh", "-c", &script]);
        command.arg(self.path("memory")).arg(env::current_exe().unwrap());
        self.child_by(command)
    }

    fn child_by(&self, mut command: Command) -> Killed {
        command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
        Killed(command.env(CHILD_FOLDER, self.0.path()).stdout(Stdio::null()).spawn().unwrap())
    }
}

fn as_child() -> Option<PathBuf> {
    env::var_os(CHILD_FOLDER).map(PathBuf::from)
}

/// Gets SIGKILL when it is dropped.
struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn room_in(site: &Path, bytes: u64) -> Room {
    let spill = site.join("spill");
    let make = move || {
        fs::create_dir_all(&spill).unwrap();
        Ok(spill.clone())
    };
    Room::new(site.join("memory"), make, bytes)
}

struct Random(u64);

impl Random {
    fn below(&mut self, end: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % end
    }

    /// Among them are the empty key, keys that differ only in trailing zeros, and long common prefixes.
    fn key(&mut self) -> Bytes {
        let stem = vec![b'k'; [0, 0, 3, 9, 30, 100][self.below(6) as usize]];
        let tail = (0..self.below(12)).map(|_| [0, 0, 1, 0xff][self.below(4) as usize]);
        stem.into_iter().chain(tail).collect()
    }

    fn span(&mut self) -> Span {
        let start = self.key();
        let stop = match self.below(16) {
            0 => None,
            1 | 2 => Some(self.key()),
            _ => Some([&start[..], &[1]].concat().into()),
        };
        Span { start, stop }
    }

    fn edits(&mut self, value_bytes: u64) -> Vec<Edit> {
        let edit = |random: &mut Self| match random.below(300) {
            0 | 1 => Edit::Clear(random.span()),
            2..50 => Edit::Delete(random.key()),
            kind => {
                let len = random.below(if kind == 50 { 100 * value_bytes } else { value_bytes });
                Edit::Put(random.key(), vec![random.below(256) as u8; len as usize].into())
            }
        };
        (0..self.below(12)).map(|_| edit(self)).collect()
    }
}

fn apply(cells: &mut Cells, edits: &[Edit]) {
    for edit in edits {
        match edit {
            Edit::Put(key, value) => drop(cells.insert(key.clone(), value.clone())),
            Edit::Delete(key) => drop(cells.remove(key)),
            Edit::Clear(span) => cells.retain(|key, _| !span.contains(key)),
        }
    }
}

fn scan(
    view: &mut dyn View,
    span: &Span,
    reverse: bool,
    limit: usize,
) -> millpond_model::Result<Vec<(Bytes, Bytes)>> {
    let mut cells = Vec::new();
    view.scan(span, reverse, &mut |key, value| {
        cells.push((Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)));
        cells.len() < limit
    })?;
    Ok(cells)
}

#[track_caller]
fn assert_holds(view: &mut dyn View, cells: &Cells, context: &str) {
    let found = scan(view, &Span::default(), false, usize::MAX).unwrap();
    let is_equal = found.iter().map(|(key, value)| (key, value)).eq(cells);
    assert!(is_equal, "{context}: the {} cells are not the {} expected", found.len(), cells.len());
}

fn numbered(number: u64, value_bytes: usize) -> (Bytes, Bytes) {
    let mut value = format!("<value {number}>").into_bytes();
    value.resize(value_bytes, b'.');
    (format!("key {number:08}").into(), value.into())
}

/// Writes as a server does, with a note, and a summary when one is wanted.
fn put(shelf: &mut LocalShelf, (key, value): (Bytes, Bytes)) -> millpond_model::Result<()> {
    shelf.write(&[Edit::Put(key, value)], b"note")?;
    if shelf.wants_summary() {
        shelf.summarize(b"summary").unwrap();
    }
    Ok(())
}

fn fill(shelf: &mut LocalShelf, numbers: impl Iterator<Item = u64>, value_bytes: usize) -> Cells {
    let cells = numbers.map(|number| numbered(number, value_bytes));
    cells.inspect(|cell| put(shelf, cell.clone()).unwrap()).collect()
}

#[track_caller]
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_micros(200));
    }
}
