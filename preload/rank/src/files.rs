//! What the layer's shim over files needs: notes, and a part in checkpoints. `files_engine.h` declares the calls.

use std::{
    ptr, slice,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use millpond_carrier::{Board, Mapping, Reader, Stage, Track};
use millpond_model::Result;
use millpond_replay::{Notes, Prelude};

use crate::{
    engine::Engine,
    prelude,
    state::{self, with_engine},
};

/// Of the notes that wait for `MPI_Init`, which may never come.
const EARLY_BYTES_MAX: usize = 64 << 20;
const NOTE_BYTES: usize = 64;
/// The key of a note which says that those before `MPI_Init` are incomplete.
const OVERFLOW: u64 = 0;

#[repr(C)]
enum Found {
    Logged,
    New,
    Missing,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub enum Caller {
    Program,
    Store,
    OtherThread,
    Child,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Hooks {
    flush: extern "C" fn(),
    save: extern "C" fn(&mut u64) -> *const u8,
    load: extern "C" fn(*const u8, u64),
}

struct Early {
    /// From an earlier life, if this is the same program.
    logged: Option<Notes>,
    fresh: Vec<(u64, Vec<u8>)>,
    bytes: usize,
}

static EARLY: Mutex<Early> = Mutex::new(Early { logged: None, fresh: Vec::new(), bytes: 0 });
static LENT: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static HOOKS: OnceLock<Hooks> = OnceLock::new();
static BOARD: OnceLock<Arc<Mapping<Board>>> = OnceLock::new();
static IS_RESTARTED: AtomicBool = AtomicBool::new(false);

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Early {
    fn logged(&mut self) -> &mut Notes {
        // If the log cannot be read, `MPI_Init` will say why.
        self.logged.get_or_insert_with(|| read_log().ok().flatten().unwrap_or_default())
    }
}

fn read_log() -> Result<Option<Notes>> {
    if state::life() <= 1 {
        return Ok(None);
    }
    let (site, rank) = state::find_site()?;
    // This is a child of the rank.
    if site.board_of(rank)?.stage() != Stage::Starting {
        return Ok(None);
    }
    let tape = site.tape(rank, Track::Events)?;
    let log = Reader::new(tape.clone()).read_kept(0..tape.written())?;
    let is_own = Prelude::of(&log).is_some_and(|logged| logged.program == prelude::program());
    is_own.then(|| Notes::of(&log)).transpose()
}

impl Engine {
    /// Logs what was noted before `MPI_Init`.
    pub fn begin_notes(&mut self) -> Result<()> {
        let mut early = locked(&EARLY);
        early.logged = None;
        self.rank.journal.begin_notes(&std::mem::take(&mut early.fresh));
        IS_RESTARTED.store(state::life() > 1, Relaxed);
        let _ = BOARD.set(self.site.board_of(self.me)?);
        Ok(())
    }
}

/// Has the program's buffers written out. That calls the engine, which must be free.
pub fn flush() {
    HOOKS.get().into_iter().for_each(|hooks| (hooks.flush)());
}

/// The open files, for a snapshot.
pub fn save() -> Vec<u8> {
    let mut bytes = 0;
    let start = HOOKS.get().map_or(ptr::null(), |hooks| (hooks.save)(&mut bytes));
    // SAFETY: the hook lends so many until its next call.
    if bytes == 0 { Vec::new() } else { unsafe { slice::from_raw_parts(start, bytes as usize) }.to_vec() }
}

pub fn load(saved: &[u8]) {
    HOOKS.get().into_iter().for_each(|hooks| (hooks.load)(saved.as_ptr(), saved.len() as u64));
}

#[unsafe(no_mangle)]
extern "C" fn replay_on_checkpoints(hooks: &Hooks) {
    let _ = HOOKS.set(*hooks);
}

#[unsafe(no_mangle)]
extern "C" fn replay_caller() -> Caller {
    state::caller()
}

#[unsafe(no_mangle)]
extern "C" fn replay_tick() -> u64 {
    BOARD.get().map_or(0, |board| board.tick.load(Relaxed))
}

#[unsafe(no_mangle)]
extern "C" fn replay_may_repeat() -> bool {
    let is_behind = |board: &Board| board.tick.load(Relaxed) <= board.furthest.load(Relaxed);
    BOARD.get().map_or_else(|| state::life() > 1, |board| IS_RESTARTED.load(Relaxed) && is_behind(board))
}

#[unsafe(no_mangle)]
extern "C" fn replay_find(key: u64, note: &mut *const u8, bytes: &mut u64) -> Found {
    let (found, is_missing) = if state::is_rank() {
        with_engine(|engine| {
            let journal = &mut engine.rank.journal;
            let found = journal.notes.take(key);
            let is_missing =
                found.is_none() && (journal.is_past() || journal.notes.is_out_of_turn(key, journal.tick()));
            Ok((found, is_missing))
        })
    } else {
        let mut early = locked(&EARLY);
        let notes = early.logged();
        let found = notes.take(key);
        let is_missing = found.is_none() && (notes.has(OVERFLOW) || notes.is_out_of_turn(key, 0));
        (found, is_missing)
    };
    let Some(found) = found else { return if is_missing { Found::Missing } else { Found::New } };
    let mut lent = locked(&LENT);
    *lent = found;
    (*note, *bytes) = (lent.as_ptr(), lent.len() as u64);
    Found::Logged
}

#[unsafe(no_mangle)]
extern "C" fn replay_foresee(key: u64) -> bool {
    match state::is_rank() {
        true => with_engine(|engine| Ok(engine.rank.journal.notes.has(key))),
        false => locked(&EARLY).logged().has(key),
    }
}

#[unsafe(no_mangle)]
extern "C" fn replay_stabilize() {
    if state::is_rank() {
        with_engine(Engine::stabilize);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn replay_note(key: u64, note: *const u8, bytes: usize) {
    // SAFETY: the caller lends so many, and at least one.
    let note = unsafe { slice::from_raw_parts(note, bytes) };
    if state::is_rank() {
        return with_engine(|engine| {
            engine.rank.journal.note(key, note);
            Ok(())
        });
    }
    let mut early = locked(&EARLY);
    if early.bytes <= EARLY_BYTES_MAX {
        early.bytes += NOTE_BYTES + bytes;
        let entry =
            if early.bytes <= EARLY_BYTES_MAX { (key, note.to_vec()) } else { (OVERFLOW, Vec::new()) };
        early.fresh.push(entry);
    }
}
