//! What an engine must do, and what is the same for all: checksums, whose file it is, and panics.

mod backlog;
mod redb;
mod sqlite;

use std::{
    collections::HashMap,
    panic::{self, AssertUnwindSafe},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use millpond_log::FileSystem;
use millpond_model::{
    Error, Result,
    cells::{Bytes, Span, View, Visit},
    table,
};
use parking_lot::{Condvar, Mutex};

use super::{budget::Charge, frame, head::Head, paths, room::Room};

/// A file up to this size has its whole structure checked when it is opened. A larger one would hold up a takeover.
const CHECKED_BYTES_MAX: u64 = 64 << 20;

/// A key, with its sealed value or none for a delete.
pub type Change<'a> = (&'a [u8], Option<&'a [u8]>);

/// Spans to clear, and then changes in ascending order.
pub struct Batch<'a, 'b> {
    pub cleared: &'a mut dyn Iterator<Item = Span>,
    pub changes: &'a mut dyn Iterator<Item = Result<Change<'b>>>,
}

/// The shelf's token, and the first segment whose edits the file lacks.
type Stamp = (u64, u64);

/// An ordered map in a file. It must outlive a kill, but not the node, so on the node's own disk it never syncs.
trait Engine: Send + Sync {
    /// Of the last commit.
    fn stamp(&self) -> Result<Stamp>;
    /// All or nothing. After an error it can be read, and can commit again.
    fn commit(&self, batch: Batch, stamp: Stamp) -> Result<()>;
    /// Does what is best done after a commit, and may be left undone.
    fn tidy(&self) {}
    /// The sealed values as of the last commit, whatever is committed later. It is dropped before the engine.
    fn view(&self) -> Result<Box<dyn View + Send>>;
}

struct Options<'a> {
    path: &'a Path,
    cache_bytes: u64,
    is_new: bool,
    is_checked: bool,
    /// A shared file system may accept a write and then drop it, which only a sync shows.
    syncs: bool,
}

/// A shelf's engine. Snapshots keep it open.
pub struct Store {
    engine: Guarded<Box<dyn Engine>>,
    path: PathBuf,
    token: u64,
    _cache: Charge,
    /// Last, so that it is dropped when the file has been closed.
    _entry: Entry,
}

/// By token. A shelf that is opened again must share its engine with the snapshots from before.
#[derive(Default)]
pub struct OpenStores {
    stores: Mutex<HashMap<u64, Weak<Store>>>,
    closed: Condvar,
}

struct Entry(Room, u64);

/// An engine's cells at one moment, verified.
pub struct Reader {
    view: Guarded<Box<dyn View + Send>>,
    store: Arc<Store>,
}

/// Something of an engine's, which may panic even when it is dropped.
struct Guarded<T>(Option<T>);

impl<T> Guarded<T> {
    fn get(&self) -> &T {
        self.0.as_ref().expect("it is taken only when dropped")
    }

    fn get_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it is taken only when dropped")
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(self.0.take())));
    }
}

fn guard<T>(path: &Path, call: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err(unreadable(path)))
}

fn unreadable(path: &Path) -> Error {
    paths::damaged(path, "its engine cannot make sense of it")
}

impl OpenStores {
    fn find(&self, token: u64) -> Option<Arc<Store>> {
        let mut stores = self.stores.lock();
        loop {
            match stores.get(&token)?.upgrade() {
                Some(store) => return Some(store),
                None => self.closed.wait(&mut stores),
            }
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let open = self.0.stores();
        open.stores.lock().remove(&self.1);
        open.closed.notify_all();
    }
}

impl Store {
    /// Replaces whatever an earlier try has left.
    pub fn create(room: &Room, id: u64, head: &Head) -> Result<Arc<Self>> {
        let folder = room.spill()?;
        paths::remove_all(&folder, id, |ending| paths::segment_number(ending).is_none())?;
        Self::start(room, &folder, id, head, true)
    }

    pub fn open(room: &Room, id: u64, head: &Head) -> Result<Arc<Self>> {
        let found = room.stores().find(head.token);
        let store = found.map_or_else(|| Self::start(room, &room.spill()?, id, head, false), Ok)?;
        match guard(&store.path, || store.engine.get().stamp())? {
            (token, _) if token != head.token => Err(paths::damaged(&store.path, "it is another table's")),
            (_, next) if !(head.flushed..=head.next).contains(&next) => {
                Err(paths::damaged(&store.path, "it is from another time than the table's log"))
            }
            _ => Ok(store),
        }
    }

    fn start(room: &Room, folder: &Path, id: u64, head: &Head, is_new: bool) -> Result<Arc<Self>> {
        let (token, is_sqlite) = (head.token, head.engine == table::Engine::Sqlite);
        // With the token in the name, closing a removed shelf's engine cannot touch its successor's files.
        let path = paths::of(folder, id, &format!("{token:x}.{}", if is_sqlite { "sqlite" } else { "redb" }));
        let file = if is_new { paths::create(&path) } else { paths::open(&path) }?;
        let len = file.metadata().map_err(|cause| paths::failed("open", &path, cause))?.len();
        let cache = room.budget().for_cache();
        let is_checked = !is_new && len <= CHECKED_BYTES_MAX;
        let syncs = !FileSystem::is_local(folder);
        let options = Options { path: &path, cache_bytes: cache.amount(), is_new, is_checked, syncs };
        let engine = guard(&path, || -> Result<Box<dyn Engine>> {
            if is_sqlite {
                // To close it later would free SQLite's locks.
                drop(file);
                Ok(Box::new(sqlite::Sqlite::open(&options)?))
            } else {
                Ok(Box::new(redb::Redb::open(file, &options)?))
            }
        })?;
        let (engine, entry) = (Guarded(Some(engine)), Entry(room.clone(), token));
        let store = Arc::new(Self { engine, path, token, _cache: cache, _entry: entry });
        room.stores().stores.lock().insert(token, Arc::downgrade(&store));
        Ok(store)
    }

    /// Commits the edits of the segments before `next`.
    pub fn commit(&self, batch: Batch, next: u64) -> Result<()> {
        guard(&self.path, || self.engine.get().commit(batch, (self.token, next)))
    }

    pub fn tidy(&self) {
        self.engine.get().tidy();
    }

    pub fn reader(self: &Arc<Self>) -> Result<Reader> {
        let view = guard(&self.path, || self.engine.get().view())?;
        Ok(Reader { view: Guarded(Some(view)), store: self.clone() })
    }
}

fn unsound(path: &Path) -> Error {
    paths::damaged(path, "a cell fails its checksum")
}

impl View for Reader {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        let path = &self.store.path;
        let Some(mut sealed) = guard(path, || self.view.get_mut().get(key))? else { return Ok(None) };
        sealed.truncate(frame::unseal(key, &sealed).ok_or_else(|| unsound(path))?.len());
        Ok(Some(sealed))
    }

    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()> {
        let (path, mut is_sound, mut is_visiting) = (&self.store.path, true, false);
        let mut verify = |key: &[u8], sealed: &[u8]| {
            let value = frame::unseal(key, sealed).filter(|_| span.contains(key));
            (is_sound, is_visiting) = (value.is_some(), true);
            let goes_on = value.is_some_and(|value| visit(key, value));
            is_visiting = false;
            goes_on
        };
        match panic::catch_unwind(AssertUnwindSafe(|| self.view.get_mut().scan(span, reverse, &mut verify))) {
            Ok(Ok(())) if !is_sound => Err(unsound(path)),
            Ok(outcome) => outcome,
            // The caller's own panic says nothing about the file.
            Err(panic) if is_visiting => panic::resume_unwind(panic),
            Err(_) => Err(unreadable(path)),
        }
    }
}
