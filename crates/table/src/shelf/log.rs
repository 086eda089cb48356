//! A shelf's head and its segments: adding to them, cutting them, and reading them back.
//!
//! A segment is whole before the head names it, and is unlinked only after the head has dropped it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use millpond_model::{ErrorKind, Result};

use super::{
    frame::{self, Draft, Kind},
    head::Head,
    memtable::Memtable,
    paths,
    room::Room,
    segment::{Home, Segment, Tail},
};

pub struct Log {
    room: Room,
    id: u64,
    head: Head,
    segments: Vec<Arc<Segment>>,
    /// The segment with the oldest note that still counts.
    pub notes_from: Option<u64>,
}

/// All that a log holds.
pub struct Replay {
    pub log: Log,
    pub memtable: Memtable,
    pub tail: Option<Tail>,
    pub notes: Vec<Vec<u8>>,
}

/// Segments that the head has dropped. Freeing them takes long, so it is done with no lock held.
#[must_use]
pub struct Offcut(Vec<Arc<Segment>>);

impl Offcut {
    pub fn free(self) {
        for segment in self.0 {
            // One that stays is removed when the shelf is next opened or removed.
            let _ = paths::remove(&segment.path);
        }
    }
}

impl Log {
    pub fn replay(room: &Room, id: u64) -> Result<Replay> {
        let head = Head::read(&paths::of(room.memory(), id, paths::HEAD))?;
        let mut log = Self { room: room.clone(), id, head, segments: Vec::new(), notes_from: None };
        let (mut memtable, mut tail, mut notes) = (Memtable::new(room.budget()), None, Vec::new());
        for number in head.first..head.next {
            let (path, home) = log.find(number)?;
            let opened = Tail::open((&path, home), head.token, number, room.budget().for_log())?;
            let (segment, mut at) = (opened.segment(), 0);
            while let rest @ [_, ..] = &segment.frames()[at..] {
                let len = frame::verify(rest).ok_or_else(|| {
                    paths::damaged(&segment.path, format_args!("the frame at {at} fails its checksum"))
                })?;
                for (_, item) in frame::items(&rest[..len]) {
                    if item.kind == Kind::Summary {
                        (notes, log.notes_from) = (Vec::new(), None);
                    }
                    if matches!(item.kind, Kind::Note | Kind::Summary) {
                        notes.push(item.value().to_vec());
                        log.notes_from.get_or_insert(number);
                    }
                }
                if number >= head.replay {
                    memtable.apply(segment, at, len);
                }
                at += len;
            }
            log.segments.push(segment.clone());
            tail = (number >= head.replay).then_some(opened);
        }
        let is_stray = |ending: &str| {
            paths::segment_number(ending).is_some_and(|own| !(head.first..head.next).contains(&own))
        };
        paths::remove_all(room.memory(), id, is_stray)?;
        if head.spilled {
            let _ = room.spill().and_then(|spill| paths::remove_all(&spill, id, is_stray));
        }
        Ok(Replay { log, memtable, tail, notes })
    }

    pub fn head(&self) -> Head {
        self.head
    }

    /// One that is in neither folder is missing from the memory folder.
    fn find(&self, number: u64) -> Result<(PathBuf, Home)> {
        let usual = paths::segment(self.room.memory(), self.id, number);
        if self.head.spilled && !usual.exists() {
            let spilled = paths::segment(&self.room.spill()?, self.id, number);
            if !matches!(spilled.try_exists(), Ok(false)) {
                return Ok((spilled, Home::Spill));
            }
        }
        Ok((usual, Home::Memory))
    }

    /// Begins a segment for `bytes` of frames, with its first. If the memory folder is full it goes to the spill folder,
    /// since a range's reads and its drain wait until every follower has the batches under way.
    pub fn extend(&mut self, bytes: usize, first: Draft) -> Result<Tail> {
        let tail = match self.begin((self.room.memory(), Home::Memory), bytes, first) {
            Err(error) if error.kind() == ErrorKind::Full => {
                self.begin_spilled(bytes, first).map_err(|_| error)
            }
            begun => begun,
        }?;
        self.write(Head { next: self.head.next + 1, ..self.head })?;
        self.segments.push(tail.segment().clone());
        Ok(tail)
    }

    fn begin_spilled(&mut self, bytes: usize, first: Draft) -> Result<Tail> {
        let folder = self.room.spill()?;
        self.write(Head { spilled: true, ..self.head })?;
        self.begin((&folder, Home::Spill), bytes, first)
    }

    fn begin(&self, (folder, home): (&Path, Home), bytes: usize, first: Draft) -> Result<Tail> {
        let Head { token, next, .. } = self.head;
        let path = paths::segment(folder, self.id, next);
        let begun = Tail::create((&path, home), token, next, bytes, self.room.budget().for_log())
            .and_then(|mut tail| tail.append(first.bytes(), |frame| first.encode(frame)).map(|_| tail));
        begun.or_else(|error| paths::remove(&path).and(Err(error)))
    }

    /// Changes the head, and drops the segments that neither edits nor notes then need.
    pub fn cut(&mut self, change: impl FnOnce(&mut Head)) -> Result<Offcut> {
        let mut head = self.head;
        change(&mut head);
        head.first = head.replay.min(self.notes_from.unwrap_or(u64::MAX));
        let dropped = (head.first - self.head.first) as usize;
        self.write(head)?;
        Ok(Offcut(self.segments.drain(..dropped).collect()))
    }

    fn write(&mut self, head: Head) -> Result<()> {
        if head != self.head {
            head.write(&paths::of(self.room.memory(), self.id, paths::HEAD))?;
            self.head = head;
        }
        Ok(())
    }
}
