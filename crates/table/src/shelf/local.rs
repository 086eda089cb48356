//! The shelf itself: what a write does, and when a memtable is full.

use millpond_model::{
    ErrorKind, Result, bail,
    cells::{Bytes, Edit, Shelf, Span, View, Visit},
    units::format_bytes,
};

use super::{
    budget::Charge,
    engine::Store,
    flush::Flusher,
    frame::{Draft, Kind},
    layers::Snapshot,
    log::{Log, Replay},
    memtable::Memtable,
    room::Room,
    segment::{FRAME_BYTES_MAX, Tail},
};

const SEGMENT_BYTES_MIN: u64 = 64 << 10;
const SEGMENT_BYTES_MAX: u64 = 16 << 20;
/// How much is written between two looks at the budget, at most.
const LOOK_BYTES_MAX: u64 = 256 << 10;
/// A table up to this size is written to the log afresh, on the caller's time, instead of to an engine.
const REWRITE_BYTES_MAX: u64 = 1 << 20;
/// What a cell takes in a frame and in the tree beside its key and value, rounded up.
const CELL_BYTES: usize = 48;

/// One server's cells of one table. Dropping it joins its thread.
///
/// Memory comes back only with a summary. Ask idle shelves too whether they [want one](Shelf::wants_summary), since
/// that is how they give up memory which others need.
pub struct LocalShelf {
    room: Room,
    flusher: Flusher,
    active: Memtable,
    /// `None` if the next frame begins a segment.
    tail: Option<Tail>,
    /// The active memtable's first segment.
    active_from: u64,
    /// As in the log, which is behind a lock.
    notes_from: Option<u64>,
    /// The last summary in the active memtable. It does not count, or a large one would ask for the next at once.
    summary_bytes: u64,
    /// The size of the active memtable at which to look at the budget again.
    look_at_bytes: u64,
    _counted: Charge,
}

impl LocalShelf {
    pub(super) fn open(room: &Room, id: u64) -> Result<(Self, Vec<Vec<u8>>)> {
        let Replay { log, memtable, tail, notes } = Log::replay(room, id)?;
        let (head, notes_from) = (log.head(), log.notes_from);
        let store = (head.flushed > 0).then(|| Store::open(room, id, &head)).transpose()?;
        let shelf = Self {
            room: room.clone(),
            flusher: Flusher::new(room.clone(), id, log, store),
            active: memtable,
            tail,
            active_from: head.replay,
            notes_from,
            summary_bytes: 0,
            look_at_bytes: 0,
            _counted: room.budget().for_shelf(),
        };
        Ok((shelf, notes))
    }

    fn grown_bytes(&self) -> u64 {
        self.active.bytes() - self.summary_bytes
    }

    fn is_full(&self) -> bool {
        self.grown_bytes() >= self.room.budget().share_bytes()
    }

    #[cold]
    fn make_room(&mut self) -> Result<()> {
        // The second half of a memtable fills no faster than the last one drains. So a writer that outruns the engine
        // waits often and briefly, and its server is never silent for a whole flush.
        let share = self.room.budget().share_bytes();
        self.flusher.wait(2.0 * self.grown_bytes() as f64 / share as f64 - 1.0)?;
        // The end of a flush may have raised the share.
        if self.is_full() && self.flusher.is_idle() {
            self.turn_over()?;
        }
        self.look_at_bytes = self.active.bytes() + (share / 32).min(LOOK_BYTES_MAX);
        Ok(())
    }

    /// Begins a new memtable, in a new segment. No flush is running.
    fn turn_over(&mut self) -> Result<()> {
        let mut fresh = Memtable::new(self.room.budget());
        self.active_from = match self.as_few_puts()? {
            Some(edits) => {
                let from = self.flusher.state().log.head().next;
                self.tail = None;
                let (at, len) = self.append(Draft { edits: &edits, note: None })?;
                fresh.apply(self.tail.as_ref().expect("a frame was appended").segment(), at, len);
                let offcut = self.flusher.state().log.cut(|head| head.replay = from)?;
                offcut.free();
                from
            }
            None => {
                let from = self.flusher.start(&self.active)?;
                self.tail = None;
                from
            }
        };
        (self.active, self.summary_bytes, self.look_at_bytes) = (fresh, 0, 0);
        Ok(())
    }

    /// The whole table, if it is small however long its log has grown.
    fn as_few_puts(&self) -> Result<Option<Vec<Edit>>> {
        if self.flusher.state().log.head().flushed > 0 {
            return Ok(None);
        }
        let limit = (self.room.budget().share_bytes() / 4).min(REWRITE_BYTES_MAX) as usize;
        let (mut puts, mut bytes) = (Vec::new(), 0);
        for change in self.active.changes(&Span::default(), false) {
            let Some(value) = change.value()? else { continue };
            bytes += CELL_BYTES + change.key().len() + value.len();
            if bytes > limit {
                return Ok(None);
            }
            puts.push(Edit::Put(Bytes::copy_from_slice(change.key()), Bytes::copy_from_slice(value)));
        }
        Ok(Some(puts))
    }

    /// Returns the frame's offset in the tail, and its length.
    fn append(&mut self, draft: Draft) -> Result<(usize, usize)> {
        let len = draft.bytes();
        if len > FRAME_BYTES_MAX {
            let (len, limit) = (format_bytes(len as u64), format_bytes(FRAME_BYTES_MAX as u64));
            bail!(Invalid, "a write of {len} to a table is over the limit of {limit}; split it");
        }
        if let Some(tail) = self.tail.as_mut().filter(|tail| tail.fits(len)) {
            match tail.append(len, |frame| draft.encode(frame)) {
                // The other folder may have room.
                Err(error) if error.kind() == ErrorKind::Full => {}
                appended => return appended.map(|at| (at, len)),
            }
        }
        let bytes = self.active.bytes().clamp(SEGMENT_BYTES_MIN, SEGMENT_BYTES_MAX) as usize;
        self.tail = Some(self.flusher.state().log.extend(bytes.max(len), draft)?);
        Ok((0, len))
    }

    /// Logs the frame and makes its edits. Returns its length.
    fn commit(&mut self, draft: Draft) -> Result<u64> {
        let (at, len) = self.append(draft)?;
        let segment = self.tail.as_ref().expect("a frame was appended").segment();
        self.active.apply(segment, at, len);
        if draft.note.is_some_and(|(kind, _)| kind == Kind::Summary || self.notes_from.is_none()) {
            self.notes_from = Some(segment.number);
            self.flusher.state().log.notes_from = self.notes_from;
        }
        Ok(len as u64)
    }
}

impl View for LocalShelf {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        match self.active.get(key)? {
            Some(value) => Ok(value),
            None => self.flusher.state().older()?.get(key),
        }
    }

    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()> {
        self.flusher.state().older()?.under(&self.active, |cells| cells.scan(span, reverse, visit))
    }
}

impl Shelf for LocalShelf {
    fn write(&mut self, edits: &[Edit], note: &[u8]) -> Result<()> {
        if edits.is_empty() && note.is_empty() {
            return Ok(());
        }
        self.flusher.check()?;
        if self.active.bytes() >= self.look_at_bytes {
            self.make_room()?;
        }
        self.commit(Draft { edits, note: (!note.is_empty()).then_some((Kind::Note, note)) }).map(drop)
    }

    fn check_room(&self) -> Result<()> {
        self.flusher.check()
    }

    fn write_anyway(&mut self, edits: &[Edit], note: &[u8]) -> Result<()> {
        match self.write(edits, note) {
            Err(error) if error.kind() != ErrorKind::Corrupt && self.check_room().is_err() => {
                self.commit(Draft { edits, note: (!note.is_empty()).then_some((Kind::Note, note)) }).map(drop)
            }
            outcome => outcome,
        }
    }

    fn wants_summary(&self) -> bool {
        self.notes_from.is_some_and(|from| from < self.active_from)
            || self.is_full() && self.flusher.is_idle()
    }

    fn summarize(&mut self, note: &[u8]) -> Result<()> {
        if self.is_full() && self.flusher.is_idle() {
            self.turn_over()?;
        }
        self.summary_bytes = self.commit(Draft { edits: &[], note: Some((Kind::Summary, note)) })?;
        // The summary counts by now, so this must not fail. The next cut makes up for one that did.
        let offcut = self.flusher.state().log.cut(|_| {});
        if let Ok(offcut) = offcut {
            offcut.free();
        }
        Ok(())
    }

    fn snapshot(&mut self) -> Result<Box<dyn View + Send>> {
        Ok(Box::new(Snapshot { active: self.active.clone(), older: self.flusher.state().snapshot()? }))
    }
}
