//! A file in shared memory: a header of atomics, and then bytes.
#![allow(unsafe_code)]

use std::{
    fs::File,
    marker::PhantomData,
    ops::Deref,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    ptr::{self, NonNull},
    sync::atomic::AtomicU64,
};

use millpond_model::{Error, Result, bail};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::mailbox::Mailbox;

const HEADER_BYTES: usize = 4096;

/// # Safety
/// The type consists of atomic integers, so any bytes are one, and another process may change them.
pub unsafe trait Header: Sync {}

/// A word that shares its cache line with no other.
#[repr(C, align(64))]
pub struct Word(AtomicU64);

impl Deref for Word {
    type Target = AtomicU64;

    fn deref(&self) -> &AtomicU64 {
        &self.0
    }
}

pub struct Mapping<T> {
    start: NonNull<u8>,
    body_bytes: usize,
    header: PhantomData<T>,
}

// SAFETY: the memory is shared anyway, and is reached only through atomics and raw copies.
unsafe impl<T: Header> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Header> Sync for Mapping<T> {}

/// Makes a file of zeros. Only its header has pages, until [`allocate`].
pub fn create(path: &Path, body_bytes: u64) -> Result<()> {
    let made = File::options().write(true).create_new(true).mode(0o600).open(path).and_then(|file| {
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, HEADER_BYTES as u64)?;
        file.set_len(HEADER_BYTES as u64 + body_bytes)
    });
    made.map_err(|cause| Error::io(format_args!("cannot create {}", path.display()), cause))
}

/// Gives a file its pages, so that no write to it ends in SIGBUS.
pub fn allocate(path: &Path) -> Result<()> {
    let done = File::options().write(true).open(path).and_then(|file| {
        let (flags, bytes) = (rustix::fs::FallocateFlags::empty(), file.metadata()?.len());
        Ok(rustix::io::retry_on_intr(|| rustix::fs::fallocate(&file, flags, 0, bytes))?)
    });
    done.map_err(|cause| {
        Error::io(format_args!("cannot make room for {}", path.display()), cause)
            .advise("give a smaller --message-memory, or another memory_dir")
    })
}

impl<T: Header> Mapping<T> {
    pub fn open(path: &Path) -> Result<Self> {
        const { assert!(size_of::<T>() <= HEADER_BYTES) };
        let failed = |cause| Error::io(format_args!("cannot map {}", path.display()), cause);
        let file = File::options().read(true).write(true).open(path).map_err(failed)?;
        let bytes = file.metadata().map_err(failed)?.len() as usize;
        let Some(body_bytes) = bytes.checked_sub(HEADER_BYTES) else {
            bail!(Corrupt, "{} is cut short", path.display());
        };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a place where nothing is.
        let start = unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, &file, 0) };
        let start = NonNull::new(start.map_err(|cause| failed(cause.into()))?.cast()).expect("it is mapped");
        Ok(Self { start, body_bytes, header: PhantomData })
    }

    /// Maps every page now, which costs far less than a fault for each. An old kernel leaves them to faults.
    pub fn populate(&self, to_write: bool) {
        let advice = if to_write { mm::Advice::LinuxPopulateWrite } else { mm::Advice::LinuxPopulateRead };
        // SAFETY: the range is this mapping, and its contents stay.
        let _ = unsafe { mm::madvise(self.start.as_ptr().cast(), HEADER_BYTES + self.body_bytes, advice) };
    }

    pub fn body_bytes(&self) -> usize {
        self.body_bytes
    }

    #[inline]
    fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset <= self.body_bytes && bytes <= self.body_bytes - offset);
        // SAFETY: it is inside the mapping.
        unsafe { self.start.as_ptr().add(HEADER_BYTES + offset) }
    }

    /// For a body that is never copied to or from.
    #[inline]
    pub fn mailbox(&self, rank: u32) -> &Mailbox {
        // SAFETY: it is inside the mapping and aligned, and a mailbox is all atomic integers.
        unsafe { &*self.at(rank as usize * size_of::<Mailbox>(), size_of::<Mailbox>()).cast() }
    }

    /// Fetches a cache line that will soon be written.
    #[inline]
    pub fn prefetch(&self, offset: usize) {
        let _line = self.at(offset, 0);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it only hints, and every such processor takes the instruction.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly))
        };
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the mapping, to whose bytes no reference is ever made.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    /// The caller checks afterwards that no writer has come near the range.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) {
        // SAFETY: as above.
        unsafe { ptr::copy_nonoverlapping(self.at(offset, out.len()), out.as_mut_ptr(), out.len()) }
    }
}

impl<T: Header> Deref for Mapping<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping begins with a page for it, and `Header` promises the rest.
        unsafe { self.start.cast().as_ref() }
    }
}

impl<T> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: every reference into it borrows from `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), HEADER_BYTES + self.body_bytes) };
    }
}
