//! One file of the log, and its bytes in memory.
//!
//! Its first word says where its frames end, and is stored after each frame. So what a kill tears lies past the end,
//! and a bad checksum before the end is damage.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use millpond_log::{FileSystem, allocate, crc32c, page_bytes};
use millpond_model::Result;
use rustix::{
    fs::{FallocateFlags, fallocate},
    mm::{self, Advice, MapFlags, ProtFlags},
};

use super::{budget::Charge, paths};

const HEADER_BYTES: usize = 8;
/// So that every offset fits in 32 bits.
pub const FRAME_BYTES_MAX: usize = 4000 << 20;
/// Few enough pages to take no write long, and to be in the processor's cache still when they are filled.
const GROWTH_BYTES_MAX: usize = 256 << 10;

pub struct Segment {
    pub number: u64,
    pub path: PathBuf,
    token: u64,
    base: *mut u8,
    len: usize,
    /// The bytes of frames, which never change again.
    filled: AtomicUsize,
    charge: Charge,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Segment {}
// SAFETY: readers see only what `filled` has published, and the one `Tail` writes only past that.
unsafe impl Sync for Segment {}

/// Where a segment's file lies.
#[derive(Clone, Copy, PartialEq)]
pub enum Home {
    /// The file is mapped.
    Memory,
    /// For when the memory folder is full. The bytes are in private memory and are written to the file as well, since a
    /// mapping of a shared file system can raise SIGBUS.
    Spill,
}

/// The right to append to a segment.
pub struct Tail {
    segment: Arc<Segment>,
    file: File,
    home: Home,
    /// A shared file system may accept a write and then drop it, which only a sync shows.
    syncs: bool,
    /// There are pages up to here, so touching them never raises SIGBUS.
    reserved: usize,
}

fn end_word(token: u64, number: u64, filled: usize) -> u64 {
    let sum = crc32c([token, number, filled as u64].map(u64::to_le_bytes).as_flattened());
    u64::from(sum) << 32 | filled as u64
}

impl Segment {
    #[inline]
    pub fn frames(&self) -> &[u8] {
        // SAFETY: these bytes are in the mapping, which lives as long as `self`, and nobody writes them any more.
        unsafe { slice::from_raw_parts(self.base.add(HEADER_BYTES), self.filled.load(Ordering::Acquire)) }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and every slice of it borrowed from `self`.
        let _ = unsafe { mm::munmap(self.base.cast(), self.len) };
    }
}

impl Tail {
    /// An empty segment that can take `room` bytes of frames, and is sparse until it does.
    pub fn create(
        (path, home): (&Path, Home),
        token: u64,
        number: u64,
        room: usize,
        charge: Charge,
    ) -> Result<Self> {
        let file = paths::create(path)?;
        let len = (HEADER_BYTES + room).next_multiple_of(page_bytes() as usize);
        file.set_len(len as u64)
            .and_then(|()| file.write_all_at(&end_word(token, number, 0).to_le_bytes(), 0))
            .map_err(|cause| paths::failed("create", path, cause))?;
        Self::map(file, (path, home), token, number, charge)
    }

    pub fn open((path, home): (&Path, Home), token: u64, number: u64, charge: Charge) -> Result<Self> {
        Self::map(paths::open(path)?, (path, home), token, number, charge)
    }

    fn map(file: File, (path, home): (&Path, Home), token: u64, number: u64, charge: Charge) -> Result<Self> {
        let failed = |cause| paths::failed("read", path, cause);
        let len = file.metadata().map_err(failed)?.len() as usize;
        let mut word = [0; HEADER_BYTES];
        file.read_at(&mut word, 0).map_err(failed)?;
        let word = u64::from_le_bytes(word);
        let filled = word as u32 as usize;
        if word != end_word(token, number, filled) {
            return Err(paths::damaged(path, "its header fails its checksum, or is another table's"));
        }
        let reserved = HEADER_BYTES + filled;
        if reserved > len || len > u32::MAX as usize {
            return Err(paths::damaged(path, "its length has changed"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let base = unsafe {
            match home {
                Home::Memory => mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0),
                Home::Spill => mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE),
            }
        }
        .map_err(|cause| paths::failed("map", path, cause).advise("check `ulimit -v`"))?;
        // A forked child would keep the pages after the log is cut, and a core dump would fill the holes.
        for advice in [Advice::LinuxDontFork, Advice::LinuxDontDump] {
            // SAFETY: the range is the mapping, and neither advice changes its contents.
            let _ = unsafe { mm::madvise(base, len, advice) };
        }
        charge.set(reserved as u64);
        let (base, filled) = (base.cast(), filled.into());
        let segment = Arc::new(Segment { number, path: path.to_owned(), token, base, len, filled, charge });
        if home == Home::Spill {
            // SAFETY: the range is in the mapping, which nothing else refers to yet.
            file.read_exact_at(unsafe { slice::from_raw_parts_mut(base, reserved) }, 0).map_err(failed)?;
        }
        Ok(Self { segment, file, home, syncs: home == Home::Spill && !FileSystem::is_local(path), reserved })
    }

    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    pub fn fits(&self, bytes: usize) -> bool {
        HEADER_BYTES + self.segment.frames().len() + bytes <= self.segment.len
    }

    /// Has `fill` write a frame that [fits](Self::fits), and returns its offset among the frames.
    pub fn append(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<usize> {
        assert!(self.fits(bytes), "a frame past the end of its segment");
        let at = self.segment.frames().len();
        if HEADER_BYTES + at + bytes > self.reserved {
            self.reserve(HEADER_BYTES + at + bytes)?;
        }
        let segment = &*self.segment;
        // SAFETY: the range is in the mapping and reserved. It is past what readers see, and there is one tail.
        let frame = unsafe { slice::from_raw_parts_mut(segment.base.add(HEADER_BYTES + at), bytes) };
        fill(frame);
        let word = end_word(segment.token, segment.number, at + bytes);
        if self.home == Home::Spill {
            (self.write(frame, HEADER_BYTES + at).and_then(|()| self.write(&word.to_le_bytes(), 0)))
                .map_err(|cause| paths::failed("write", &segment.path, cause))?;
        }
        // SAFETY: the mapping begins on a page, and its first word is in no slice.
        let end = unsafe { AtomicU64::from_ptr(segment.base.cast()) };
        end.store(word, Ordering::Release);
        segment.filled.store(at + bytes, Ordering::Release);
        Ok(at)
    }

    #[cold]
    fn write(&self, bytes: &[u8], offset: usize) -> io::Result<()> {
        self.file.write_all_at(bytes, offset as u64)?;
        if self.syncs { self.file.sync_data() } else { Ok(()) }
    }

    #[cold]
    fn reserve(&mut self, needed: usize) -> Result<()> {
        let (segment, page, from) = (&*self.segment, page_bytes() as usize, self.reserved);
        let wanted =
            needed.max(from + (from / 4).min(GROWTH_BYTES_MAX)).next_multiple_of(page).min(segment.len);
        if self.home == Home::Memory
            && let Err(cause) = allocate(&self.file, (from as u64..wanted as u64).into())
        {
            // A large write that fails must not keep the last of the room.
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, punch, from as u64, (wanted - from) as u64);
            return Err(paths::failed("grow", &segment.path, cause));
        }
        // One call is cheaper than a fault for each page, which is what a kernel before 5.14 falls back on.
        let first = from - from % page;
        // SAFETY: the range is in the mapping, and the advice does not change its contents.
        let _ = unsafe {
            mm::madvise(segment.base.add(first).cast(), wanted - first, Advice::LinuxPopulateWrite)
        };
        self.reserved = wanted;
        segment.charge.set(wanted as u64);
        Ok(())
    }
}
