//! The memory tier: one sparse file that the server and every local client map.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    ops::Range,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    ptr::{self, NonNull},
    sync::{
        PoisonError, RwLock,
        atomic::{AtomicU8, AtomicU64, Ordering},
    },
};

use millpond_model::{CHECKSUM_SPAN_BYTES, Error, Extent, Result, units::format_bytes};
use rustix::{
    fs::OFlags,
    mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags},
};

use crate::{ArrayView, Folder, Seat, copy::Stores, crc32c, folder::POOL, fork_generation};

pub fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

/// A mapping of the pool.
///
/// The server's leases say who may write which bytes. Callers touch only extents that have been grown,
/// write only those leased to them, and read only those that nobody writes any more. An extent outside the
/// pool is a bug, and panics.
pub struct Pool {
    /// For messages.
    path: PathBuf,
    file: File,
    base: NonNull<u8>,
    capacity: u64,
    generation: u64,
    /// A bit for each page that `warm` need not, or must not, touch again.
    warmed: Box<[AtomicU64]>,
    /// Held shared to touch pages, and alone to write-protect some.
    touching: RwLock<()>,
}

// SAFETY: the mapping belongs to no thread, and leases keep writers apart as they do between processes.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    /// The server grows a prefix of the pool, in multiples of this or up to the capacity.
    pub const GROWTH_BYTES: u64 = 2 << 20;

    /// Replaces any pool with an empty one, which takes no memory yet.
    pub fn create(seat: &Seat, capacity: u64) -> Result<Self> {
        Self::map(
            seat.folder().path().join(POOL),
            seat.folder().create_file(POOL, |file| file.set_len(capacity))?,
        )
    }

    pub fn open(folder: &Folder) -> Result<Self> {
        Self::map(
            folder.path().join(POOL),
            folder.open_file(POOL, OFlags::RDWR).map_err(|cause| folder.error("open", POOL, cause))?,
        )
    }

    /// A remote client's, which no other process sees. It needs no growing.
    pub fn own(capacity: u64) -> Result<Self> {
        let create = || -> io::Result<File> {
            let file =
                File::from(rustix::fs::memfd_create("millpond-pool", rustix::fs::MemfdFlags::CLOEXEC)?);
            file.set_len(capacity).map(|()| file)
        };
        let file = create().map_err(|cause| Error::io("cannot create this client's pool", cause))?;
        Self::map("this client's pool".into(), file)
    }

    fn map(path: PathBuf, file: File) -> Result<Self> {
        let failed =
            |verb: &str, cause: io::Error| Error::io(format_args!("cannot {verb} {}", path.display()), cause);
        let capacity = file.metadata().map_err(|cause| failed("open", cause))?.len();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), capacity as usize, access, MapFlags::SHARED, &file, 0) }
                .map_err(|cause| {
                    failed(&format!("map {} of", format_bytes(capacity)), cause.into())
                        .advise("lower the setting memory, or raise `ulimit -v`")
                })?;
        let words = capacity.div_ceil(64 * page_bytes()) as usize;
        let pool = Self {
            path: path.clone(),
            file,
            base: NonNull::new(base.cast()).expect("mmap never chooses address 0"),
            capacity,
            generation: fork_generation(),
            // SAFETY: all zeros is an `AtomicU64`. Zeroed memory costs nothing until it is used.
            warmed: unsafe { Box::new_zeroed_slice(words).assume_init() },
            touching: RwLock::new(()),
        };
        // SAFETY: the range is the mapping, and neither advice changes its contents.
        unsafe {
            // A child must not write here once its parent's space has been reused.
            mm::madvise(base, capacity as usize, Advice::LinuxDontFork)
                .map_err(|cause| failed("map", cause.into()))?;
            // A core dump would fault in every page.
            let _ = mm::madvise(base, capacity as usize, Advice::LinuxDontDump);
        }
        Ok(pool)
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Gives `extent` real pages, so that touching it never raises SIGBUS. What it holds is kept.
    pub fn grow(&self, extent: Extent) -> Result<()> {
        assert!(self.contains(extent), "{extent:?} is outside the pool");
        allocate(&self.file, extent).map_err(|cause| {
            Error::io(
                format_args!("cannot find {} more for {}", format_bytes(extent.len), self.path.display()),
                cause,
            )
            .advise("make room there, or set memory_dir")
        })?;
        // The kernel clears a page at its first fault, which must not be on a writer's time.
        self.warm(extent);
        Ok(())
    }

    /// Maps grown pages into this process, so that the first write to them is as fast as any.
    /// Others may be using them meanwhile.
    pub fn warm(&self, extent: Extent) {
        for (word, mask) in words(self.pages(extent)) {
            if self.warmed[word].load(Ordering::Relaxed) & mask != mask {
                let _touching = self.touching.read().unwrap_or_else(PoisonError::into_inner);
                self.touch(word as u64 * 64, mask & !self.warmed[word].load(Ordering::Relaxed));
                self.warmed[word].fetch_or(mask, Ordering::Relaxed);
            }
        }
    }

    pub fn is_warm(&self, extent: Extent) -> bool {
        words(self.pages(extent)).all(|(word, mask)| self.warmed[word].load(Ordering::Relaxed) & mask == mask)
    }

    /// Faults in page `first + i` for each bit `i` of `mask`.
    fn touch(&self, first: u64, mask: u64) {
        let page_bytes = page_bytes();
        let pages = (0..64).filter(|bit| mask >> bit & 1 == 1);
        for page in pages.map(|bit| self.pointer(Extent { offset: (first + bit) * page_bytes, len: 1 })) {
            // SAFETY: the page is grown and not write-protected, and the exchange leaves whatever anyone wrote.
            let byte = unsafe { AtomicU8::from_ptr(page.as_ptr()) };
            // A read fault maps the neighbours too, where a write fault maps one page. The write then
            // only has the processor mark the page dirty, which would else slow the first copy.
            let seen = byte.load(Ordering::Relaxed);
            let _ =
                byte.compare_exchange(seen, std::hint::black_box(seen), Ordering::Relaxed, Ordering::Relaxed);
        }
    }

    /// Fills `to` with the array's little-endian bytes in C order, from byte `from_byte` of them on.
    /// Both ends lie between elements. On return, a message may tell another process to read them.
    #[inline]
    pub fn write(&self, to: Extent, from: &ArrayView, from_byte: u64) {
        // SAFETY: `pointer` checks the bounds, and the lease makes the bytes the caller's alone.
        unsafe { from.gather(from_byte, self.pointer(to).as_ptr(), to.len as usize) }
    }

    /// The same for one write to a file, which fills `to`.
    #[inline]
    pub fn write_range(&self, to: Extent, bytes: &[u8]) {
        assert_eq!(to.len, bytes.len() as u64);
        let stores = Stores::for_file(bytes.len());
        // SAFETY: `pointer` checks the bounds, and the lease makes the bytes the caller's alone.
        unsafe { stores.copy(self.pointer(to).as_ptr(), bytes.as_ptr(), bytes.len()) };
        stores.finish();
    }

    /// The first byte of `extent`, valid while the pool lives.
    #[inline]
    pub fn pointer(&self, extent: Extent) -> NonNull<u8> {
        assert!(self.contains(extent), "{extent:?} is outside the pool");
        // SAFETY: the offset is inside the mapping or at its end.
        unsafe { self.base.add(extent.offset as usize) }
    }

    /// Allows or forbids this mapping's writes to `extent`, which starts on a page and owns its last page.
    pub fn protect(&self, extent: Extent, writable: bool) -> Result<()> {
        let mut access = MprotectFlags::READ;
        access.set(MprotectFlags::WRITE, writable);
        if !writable {
            let _nobody_touching = self.touching.write().unwrap_or_else(PoisonError::into_inner);
            for (word, mask) in words(self.pages(extent)) {
                self.warmed[word].fetch_or(mask, Ordering::Relaxed);
            }
        }
        // SAFETY: the range is inside the mapping, and stays readable.
        unsafe { mm::mprotect(self.pointer(extent).as_ptr().cast(), extent.len as usize, access) }
            .map_err(|cause| Error::io("cannot change the protection of reserved memory", cause))
    }

    /// The CRC32C of each [`CHECKSUM_SPAN_BYTES`] of `extent`.
    pub fn checksums(&self, extent: Extent) -> Vec<u32> {
        self.bytes(extent).chunks(CHECKSUM_SPAN_BYTES as usize).map(crc32c).collect()
    }

    pub(crate) fn contains(&self, extent: Extent) -> bool {
        extent.offset <= self.capacity && extent.len <= self.capacity - extent.offset
    }

    pub(crate) fn bytes(&self, extent: Extent) -> &[u8] {
        // SAFETY: the extent is inside the mapping, and is not leased again while a reader holds its record.
        unsafe { std::slice::from_raw_parts(self.pointer(extent).as_ptr(), extent.len as usize) }
    }

    /// Lends an extent that a server has set aside for a record that it takes in.
    pub fn fill<T>(&self, extent: Extent, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        self.warm(extent);
        // SAFETY: the extent is inside the mapping, and nobody else uses it until its record is whole.
        fill(unsafe { std::slice::from_raw_parts_mut(self.pointer(extent).as_ptr(), extent.len as usize) })
    }

    /// To send bytes from.
    pub fn file(&self) -> &File {
        &self.file
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    fn pages(&self, extent: Extent) -> Range<u64> {
        assert!(self.contains(extent), "{extent:?} is outside the pool");
        let shift = page_bytes().trailing_zeros();
        if extent.len == 0 { 0..0 } else { extent.offset >> shift..((extent.end() - 1) >> shift) + 1 }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A child has no such mapping, and may have put something else at its address.
        if self.generation == fork_generation() {
            // SAFETY: the range is the mapping, and every borrow of it has ended.
            let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.capacity as usize) };
        }
    }
}

/// The words of a bitmap that hold `bits`, each with its part of them.
fn words(bits: Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    (bits.start / 64..bits.end.div_ceil(64)).map(move |word| {
        let (below, above) =
            (bits.start.saturating_sub(word * 64), (word * 64 + 64).saturating_sub(bits.end));
        (word as usize, (u64::MAX << below) & (u64::MAX >> above))
    })
}

/// Reserves room for `extent` of a file, so that a mapping of it never raises SIGBUS.
pub fn allocate(file: &File, extent: Extent) -> io::Result<()> {
    // A signal undoes a whole call on tmpfs, so a profiler's timer could starve one long call.
    for offset in extent.range().step_by(Pool::GROWTH_BYTES as usize) {
        let len = Pool::GROWTH_BYTES.min(extent.end() - offset);
        loop {
            // SAFETY: the call takes no pointer. Unlike the bare system call, it works on any file system.
            match unsafe { libc::posix_fallocate(file.as_raw_fd(), offset as i64, len as i64) } {
                0 => break,
                libc::EINTR => {}
                code => return Err(io::Error::from_raw_os_error(code)),
            }
        }
    }
    Ok(())
}
