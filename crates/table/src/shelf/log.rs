//! A shelf's head and its segments: adding to them, cutting them, and reading them back.
//!
//! A segment is whole before the head names it, and is unlinked only after the head has dropped it.

use std::{path::PathBuf, sync::Arc};

use millpond_model::Result;

use super::{
    frame::{self, Kind},
    head::Head,
    memtable::Memtable,
    paths,
    room::Room,
    segment::{Segment, Tail},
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
            let opened = Tail::open(&log.path_of(number), head.token, number, room.budget().for_log())?;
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
        let is_stray = |number| !(head.first..head.next).contains(&number);
        paths::remove_all(room.memory(), id, |ending| paths::segment_number(ending).is_some_and(is_stray))?;
        Ok(Replay { log, memtable, tail, notes })
    }

    pub fn head(&self) -> Head {
        self.head
    }

    fn path_of(&self, number: u64) -> PathBuf {
        paths::segment(self.room.memory(), self.id, number)
    }

    /// Begins a segment for `bytes` of frames.
    pub fn extend(&mut self, bytes: usize) -> Result<Tail> {
        let Head { token, next, .. } = self.head;
        let tail = Tail::create(&self.path_of(next), token, next, bytes, self.room.budget().for_log())?;
        self.write(Head { next: next + 1, ..self.head })?;
        self.segments.push(tail.segment().clone());
        Ok(tail)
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
