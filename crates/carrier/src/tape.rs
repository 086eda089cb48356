//! An append-only log with one writer: its end in a ring in shared memory, and the rest in spill files.
//!
//! No reader holds the writer up. One that has copied from the ring looks afterwards whether the writer has come
//! round, and if so reads the spill file instead. So a reader may die or stop at any moment.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    path::Path,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
            fence,
        },
    },
};

use millpond_model::Result;

use crate::{
    Spiller,
    mapping::{Header, Mapping, Word},
    spill::{BLOCK_BYTES, Blocks, Places},
};

/// The most that is appended whole or not at all.
pub const APPEND_BYTES_MAX: usize = BLOCK_BYTES as usize;

#[repr(C)]
pub struct Ends {
    written: Word,
    /// The writer may be writing anywhere below this. It moves in long strides, so that readers find it cached.
    reserved: Word,
    /// All below is in spill files or in the hole.
    pub(crate) spilled: AtomicU64,
    hole_start: AtomicU64,
    hole_end: AtomicU64,
}

// SAFETY: all its fields are atomic integers.
unsafe impl Header for Ends {}

pub struct Tape {
    pub(crate) ring: Mapping<Ends>,
    pub(crate) places: Places,
}

impl Tape {
    pub(crate) fn open(path: &Path, places: Places) -> Result<Self> {
        Ok(Self { ring: Mapping::open(path)?, places })
    }

    #[inline]
    pub fn written(&self) -> u64 {
        self.ring.written.load(Acquire)
    }

    /// What has been trimmed. The start stays, and the end only rises.
    #[inline]
    pub fn hole(&self) -> Range<u64> {
        match self.ring.hole_end.load(Acquire) {
            0 => 0..0,
            end => self.ring.hole_start.load(Relaxed)..end,
        }
    }

    pub fn populate(&self, to_write: bool) {
        self.ring.populate(to_write);
    }

    pub(crate) fn ring_bytes(&self) -> u64 {
        self.ring.body_bytes() as u64
    }

    /// Where `offset` is in the ring, and how many of `bytes` fit before its end.
    #[inline]
    fn locate(&self, offset: u64, bytes: usize) -> (usize, usize) {
        let at = (offset & (self.ring_bytes() - 1)) as usize;
        (at, bytes.min(self.ring.body_bytes() - at))
    }

    #[inline]
    fn copy_in(&self, offset: u64, bytes: &[u8]) {
        match self.locate(offset, bytes.len()) {
            (at, first) if first == bytes.len() => self.ring.write(at, bytes),
            (at, first) => {
                self.ring.write(at, &bytes[..first]);
                self.ring.write(0, &bytes[first..]);
            }
        }
    }

    /// False if the ring has lost the bytes.
    #[inline]
    pub(crate) fn copy_out(&self, offset: u64, out: &mut [u8]) -> bool {
        let is_there = || self.ring.reserved.load(Relaxed) <= offset + self.ring_bytes();
        if !is_there() {
            return false;
        }
        match self.locate(offset, out.len()) {
            (at, first) if first == out.len() => self.ring.read(at, out),
            (at, first) => {
                self.ring.read(at, &mut out[..first]);
                self.ring.read(0, &mut out[first..]);
            }
        }
        fence(Acquire);
        is_there()
    }
}

pub struct Writer {
    tape: Arc<Tape>,
    spiller: Spiller,
    written: u64,
    reserved: u64,
}

impl Writer {
    /// Goes on where the last writer ended or was killed.
    pub fn new(tape: Arc<Tape>) -> Self {
        let (written, reserved) = (tape.written(), tape.ring.reserved.load(Relaxed));
        Self { spiller: Spiller::new(tape.clone()), tape, written, reserved }
    }

    pub fn tape(&self) -> &Arc<Tape> {
        &self.tape
    }

    /// For a thread that spills in the background. Without one the writer does, when the ring is full.
    pub fn spiller(&self) -> Spiller {
        self.spiller.clone()
    }

    #[inline]
    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        bytes.chunks(APPEND_BYTES_MAX).try_for_each(|chunk| self.append_whole(&[], chunk, chunk.len()))
    }

    /// Appends `head` and `body`, and pads them to `bytes`.
    #[inline]
    pub(crate) fn append_whole(&mut self, head: &[u8], body: &[u8], bytes: usize) -> Result<()> {
        let end = self.written + bytes as u64;
        if end > self.reserved {
            self.reserve(end)?;
        }
        self.tape.copy_in(self.written, head);
        self.tape.copy_in(self.written + head.len() as u64, body);
        self.written = end;
        self.tape.ring.written.store(end, Release);
        Ok(())
    }

    /// The ring is larger than any cache, and a frame must not wait for memory.
    #[inline]
    pub(crate) fn prefetch(&self) {
        for ahead in [0, 64, 256] {
            self.tape.ring.prefetch(self.tape.locate(self.written + ahead, 0).0);
        }
    }

    #[cold]
    fn reserve(&mut self, end: u64) -> Result<()> {
        let reserved = end.next_multiple_of(self.tape.ring_bytes() / 16);
        self.spiller.make_room(reserved)?;
        self.reserved = reserved;
        self.tape.ring.reserved.store(reserved, Relaxed);
        fence(Release);
        Ok(())
    }

    /// Gives up the bytes of `hole`, which begins where any earlier one did.
    pub fn trim(&mut self, hole: Range<u64>) {
        if hole.start < hole.end && hole.end > self.tape.hole().end {
            self.tape.ring.hole_start.store(hole.start, Relaxed);
            self.tape.ring.hole_end.store(hole.end, Release);
            self.spiller.free(hole);
        }
    }

    /// Goes on after bytes that were trimmed from the log of which this is a copy.
    pub fn append_hole(&mut self, end: u64) -> Result<()> {
        self.trim(self.written..end);
        while self.written < end {
            self.append_whole(&[], &[], (end - self.written).min(BLOCK_BYTES) as usize)?;
        }
        Ok(())
    }
}

pub struct Reader {
    tape: Arc<Tape>,
    blocks: Blocks,
}

impl Reader {
    pub fn new(tape: Arc<Tape>) -> Self {
        Self { tape, blocks: Blocks::default() }
    }

    pub fn tape(&self) -> &Tape {
        &self.tape
    }

    /// Of bytes that have been written. False if they have been trimmed.
    #[inline]
    pub fn read(&mut self, offset: u64, out: &mut [u8]) -> Result<bool> {
        let read = if self.tape.copy_out(offset, out) { Ok(()) } else { self.read_spilled(offset, out) };
        if self.tape.hole().contains(&offset) { Ok(false) } else { read.map(|()| true) }
    }

    #[cold]
    fn read_spilled(&mut self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let within = (offset % BLOCK_BYTES) as usize;
            let part = out.split_off_mut(..out.len().min(BLOCK_BYTES as usize - within)).expect("it fits");
            if !self.tape.copy_out(offset, part) {
                let block = self.blocks.read(&self.tape.places, offset / BLOCK_BYTES)?;
                part.copy_from_slice(&block[within..][..part.len()]);
            }
            offset += part.len() as u64;
        }
        Ok(())
    }

    /// All of `range` but the hole.
    pub fn read_kept(&mut self, range: Range<u64>) -> Result<Vec<u8>> {
        let (hole, mut bytes) = (self.tape.hole(), Vec::new());
        for part in [range.start..range.end.min(hole.start), range.start.max(hole.end)..range.end] {
            if part.start < part.end {
                let filled = bytes.len();
                bytes.resize(filled + (part.end - part.start) as usize, 0);
                self.read(part.start, &mut bytes[filled..])?;
            }
        }
        Ok(bytes)
    }
}
