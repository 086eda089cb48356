//! The part of a tape that has left its ring: blocks at their own offsets in one of two sparse files, and an index
//! that gives each block's file and checksum.

use std::{
    fs::{DirBuilder, File},
    io,
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::Ordering::{Acquire, Release},
    },
    thread::{self, Thread},
};

use millpond_log::crc32c;
use millpond_model::{Error, Result, bail};
use rustix::fs::FallocateFlags;

use crate::Tape;

pub const BLOCK_BYTES: u64 = 64 << 10;
const ENTRY_BYTES: u64 = 8;

pub struct Places {
    pub index: PathBuf,
    /// On the node's disk, and in the store's directory.
    pub files: [PathBuf; 2],
    pub first_bytes_max: u64,
}

/// A file that is opened, or made, when it is first used.
#[derive(Default)]
struct Lazy(Option<File>);

impl Lazy {
    fn get_with_folder(&mut self, path: &Path) -> io::Result<&File> {
        if self.0.is_none() {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path.parent().expect("it is in a folder"))?;
        }
        self.get(path)
    }

    fn get(&mut self, path: &Path) -> io::Result<&File> {
        if self.0.is_none() {
            let mut options = File::options();
            self.0 =
                Some(options.read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?);
        }
        Ok(self.0.as_ref().expect("it is open"))
    }
}

#[derive(Default)]
pub struct Blocks {
    index: Lazy,
    files: [Lazy; 2],
    /// The number of the block in `block`.
    cached: Option<u64>,
    block: Vec<u8>,
}

impl Blocks {
    pub fn read(&mut self, places: &Places, number: u64) -> Result<&[u8]> {
        if self.cached.take() != Some(number) {
            let failed =
                |path: &Path, cause| Error::io(format_args!("cannot read {}", path.display()), cause);
            let mut entry = [0; ENTRY_BYTES as usize];
            (self
                .index
                .get(&places.index)
                .and_then(|file| file.read_exact_at(&mut entry, number * ENTRY_BYTES)))
            .map_err(|cause| failed(&places.index, cause))?;
            let tier = usize::from(entry[4] != 0);
            let path = &places.files[tier];
            self.block.resize(BLOCK_BYTES as usize, 0);
            (self.files[tier]
                .get(path)
                .and_then(|file| file.read_exact_at(&mut self.block, number * BLOCK_BYTES)))
            .map_err(|cause| failed(path, cause))?;
            if crc32c(&self.block).to_le_bytes() != entry[..4] {
                bail!(Corrupt, "{} is damaged at byte {}", path.display(), number * BLOCK_BYTES);
            }
        }
        self.cached = Some(number);
        Ok(&self.block)
    }

    fn spill(&mut self, tape: &Tape, offset: u64) -> Result<()> {
        let (places, hole) = (&tape.places, tape.hole());
        self.block.resize(BLOCK_BYTES as usize, 0);
        assert!(tape.copy_out(offset, &mut self.block), "the writer waits for what has not spilled");
        let failed = |path: &Path, cause| {
            Error::io(format_args!("cannot spill a log to {}", path.display()), cause)
                .advise("checkpoints let logs be trimmed, and spill_dir gives them another disk")
        };
        // First, so that a site which has been removed makes no folder again.
        let index = self.index.get(&places.index).map_err(|cause| failed(&places.index, cause))?;
        let mut write = |tier: usize| {
            self.files[tier].get_with_folder(&places.files[tier])?.write_all_at(&self.block, offset)
        };
        let kept_bytes = offset + BLOCK_BYTES - (hole.end.min(offset).saturating_sub(hole.start));
        let tier = u8::from(kept_bytes > places.first_bytes_max || write(0).is_err());
        if tier == 1 {
            write(1).map_err(|cause| failed(&places.files[1], cause))?;
        }
        let entry = (u64::from(tier) << 32 | u64::from(crc32c(&self.block))).to_le_bytes();
        let at = offset / BLOCK_BYTES * ENTRY_BYTES;
        index.write_all_at(&entry, at).map_err(|cause| failed(&places.index, cause))
    }
}

/// Spills late, so that a log that checkpoints trim in time never reaches a disk.
#[derive(Clone)]
pub struct Spiller {
    tape: Arc<Tape>,
    shared: Arc<(Mutex<Blocks>, OnceLock<Thread>)>,
}

impl Spiller {
    pub(crate) fn new(tape: Arc<Tape>) -> Self {
        Self { tape, shared: Arc::default() }
    }

    /// Keeps a quarter of the ring free. The calling thread is unparked when there is more to do. An error comes
    /// again to the writer, once that needs the room.
    pub fn work(&self) {
        self.shared.1.get_or_init(thread::current);
        let _ = self.spill_to(self.due(self.tape.written()));
    }

    fn due(&self, end: u64) -> u64 {
        end.saturating_sub(self.tape.ring_bytes() / 4 * 3)
    }

    pub(crate) fn make_room(&self, end: u64) -> Result<()> {
        if self.due(end) > self.tape.ring.spilled.load(Acquire).max(self.tape.hole().end)
            && let Some(thread) = self.shared.1.get()
        {
            thread.unpark();
        }
        self.spill_to(end.saturating_sub(self.tape.ring_bytes()))
    }

    fn spill_to(&self, end: u64) -> Result<()> {
        let spilled = &self.tape.ring.spilled;
        while spilled.load(Acquire) < end {
            let mut blocks = self.shared.0.lock().unwrap_or_else(PoisonError::into_inner);
            let (offset, hole) = (spilled.load(Acquire), self.tape.hole());
            if offset >= end {
                break;
            }
            if offset < hole.start || offset + BLOCK_BYTES > hole.end {
                blocks.spill(&self.tape, offset)?;
            }
            spilled.store(offset + BLOCK_BYTES, Release);
        }
        Ok(())
    }

    /// A file system that cannot free a range keeps it.
    pub(crate) fn free(&self, hole: Range<u64>) {
        let (start, end) = (hole.start.next_multiple_of(BLOCK_BYTES), hole.end - hole.end % BLOCK_BYTES);
        for path in self.tape.places.files.iter().filter(|_| start < end) {
            if let Ok(file) = File::options().write(true).open(path) {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = rustix::fs::fallocate(&file, flags, start, end - start);
            }
        }
    }
}
