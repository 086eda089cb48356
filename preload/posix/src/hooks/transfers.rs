//! Calls in which the kernel itself moves a file's bytes, or passes its descriptor on.

use std::{
    ffi::{c_int, c_uint, c_void},
    io::{IoSlice, IoSliceMut},
    os::fd::AsRawFd,
    ptr,
};

use rustix::{
    fs::{self, FileType, MemfdFlags, OFlags},
    mm::{self, MapFlags, ProtFlags},
};

use crate::{
    argument::{Pointer, unsigned},
    description::Description,
    handover,
    hook::{self, Errno, Outcome, Result, checked},
    table::{self, Kind, borrow},
};

/// What one call copies at most. A short count is allowed, and callers repeat.
const COPY_BYTES_MAX: usize = 1 << 30;
const PIECE_BYTES: usize = 1 << 20;
/// A larger private mapping is handed over, since its program may mean to touch only a part.
const FILLED_BYTES_MAX: usize = 256 << 20;

type Offset = Pointer<i64>;

hooks! {
    fn mmap | mmap64 (
        address: usize, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: i64,
    ) -> isize as real {
        let shared = flags & libc::MAP_TYPE != libc::MAP_PRIVATE;
        match table::kind(fd) {
            Kind::Unknown | Kind::Outside => None,
            _ if flags & libc::MAP_ANONYMOUS != 0 => None,
            Kind::Served if !shared && (1..=FILLED_BYTES_MAX).contains(&len) => table::on_file(fd, |served| {
                let Some(copy) = private_copy(served, len, offset)? else { return Ok(None) };
                checked(mmap(address, len, protection, flags, copy.as_raw_fd(), 0)).map(Some)
            }),
            _ => hook::serve(|| {
                handover::descriptor(fd)?;
                let address = checked(real())?;
                if shared {
                    table::lock().mapped.insert(fs::fstat(borrow(fd))?.st_ino);
                }
                Ok(Some(address))
            }),
        }
    }

    fn copy_file_range(
        from: c_int, from_at: Offset, to: c_int, to_at: Offset, len: usize, flags: c_uint,
    ) -> isize {
        copy((from, from_at), (to, to_at), len, flags == 0)
    }
    fn sendfile | sendfile64 (to: c_int, from: c_int, from_at: Offset, len: usize) -> isize {
        copy((from, from_at), (to, Offset::NULL), len, true)
    }
    fn splice(from: c_int, from_at: Offset, to: c_int, to_at: Offset, len: usize, flags: c_uint) -> isize {
        handover::before_use(from).or_else(|| handover::before_use(to))
    }

    // An `aiocb` begins with its descriptor.
    fn aio_read | aio_read64 | aio_write | aio_write64 (block: Pointer<c_int>) -> c_int {
        block.get().ok().and_then(handover::before_use)
    }
    fn aio_fsync | aio_fsync64 (operation: c_int, block: Pointer<c_int>) -> c_int {
        block.get().ok().and_then(handover::before_use)
    }
    fn lio_listio | lio_listio64 (
        mode: c_int, blocks: Pointer<Pointer<c_int>>, count: c_int, event: *mut c_void,
    ) -> c_int {
        // SAFETY: the count came with the pointer.
        let blocks = unsafe { blocks.items(count.max(0) as usize) }.unwrap_or_default();
        blocks.iter().find_map(|block| handover::before_use(block.get().ok()?))
    }

    fn sendmsg(socket: c_int, message: Pointer<libc::msghdr>, flags: c_int) -> isize {
        table::any_served().then(|| before_sending(&message.get().ok()?)).flatten()
    }
    fn sendmmsg(socket: c_int, messages: Pointer<libc::mmsghdr>, count: c_uint, flags: c_int) -> c_int {
        // SAFETY: the count came with the pointer.
        let messages = unsafe { messages.items(if table::any_served() { count as usize } else { 0 }) };
        messages.unwrap_or_default().iter().find_map(|message| before_sending(&message.msg_hdr))
    }

    fn poll(fds: Pointer<libc::pollfd>, count: usize, timeout: c_int) -> c_int {
        before_polling(fds, count)
    }
    fn __poll_chk(fds: Pointer<libc::pollfd>, count: usize, timeout: c_int, room: usize) -> c_int {
        before_polling(fds, count.min(room / size_of::<libc::pollfd>()))
    }
    fn ppoll(fds: Pointer<libc::pollfd>, count: usize, timeout: *const c_void, mask: *const c_void) -> c_int {
        before_polling(fds, count)
    }
    fn __ppoll_chk(
        fds: Pointer<libc::pollfd>, count: usize, timeout: *const c_void, mask: *const c_void, room: usize,
    ) -> c_int {
        before_polling(fds, count.min(room / size_of::<libc::pollfd>()))
    }
}

detours! {
    fn select | pselect (count: c_int, read: Pointer<u8>, write: Pointer<u8>, other: Pointer<u8>) {
        if table::any_served() {
            let bytes = (count.max(0) as usize).div_ceil(8);
            // SAFETY: each set is null or has `count` bits.
            let sets = [read, write, other].map(|set| unsafe { set.items(bytes) });
            let has = |bits: &[u8], fd: c_int| fd < count && bits[fd as usize / 8] >> (fd % 8) & 1 != 0;
            hook::aside(|| handover::each(|fd, _| sets.iter().flatten().any(|bits| has(bits, fd))))
        }
    }
}

#[inline]
fn before_polling(fds: Pointer<libc::pollfd>, count: usize) -> Option<c_int> {
    // SAFETY: the count came with the pointer.
    let fds = table::any_served().then(|| unsafe { fds.items(count) })?.ok()?;
    fds.iter().find_map(|polled| handover::before_use(polled.fd))
}

fn before_sending<T: hook::Answer>(message: &libc::msghdr) -> Option<T> {
    // SAFETY: the macros stay within the message's control data, and that of SCM_RIGHTS is an array of
    // descriptors.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(message);
        while let Some(header) = next.as_ref() {
            if (header.cmsg_level, header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let bytes =
                    header.cmsg_len.min(message.msg_controllen).saturating_sub(libc::CMSG_LEN(0) as usize);
                let fds = libc::CMSG_DATA(next).cast::<c_int>();
                let mut fds = (0..bytes / size_of::<c_int>()).map(|index| fds.add(index).read_unaligned());
                if let Some(failure) = fds.find_map(handover::before_use) {
                    return Some(failure);
                }
            }
            next = libc::CMSG_NXTHDR(message, next);
        }
    }
    None
}

/// A file in memory with the mapped range. Unlike anonymous memory it survives MADV_DONTNEED, and ends where
/// the file does.
fn private_copy(description: &Description, len: usize, offset: i64) -> Outcome<std::os::fd::OwnedFd> {
    let (offset, page) = (unsigned(offset)?, rustix::param::page_size());
    if offset % page as u64 != 0 {
        return Err(Errno::INVAL);
    }
    if !description.reads() {
        return Err(Errno::ACCESS);
    }
    let Some(info) = description.info()? else { return Ok(None) };
    let len = info.size.saturating_sub(offset).min(len.next_multiple_of(page) as u64) as usize;
    let copy = fs::memfd_create(c"millpond", MemfdFlags::CLOEXEC)?;
    if len == 0 {
        return Ok(Some(copy));
    }
    fs::ftruncate(&copy, len as u64)?;
    // SAFETY: the mapping is new, has that length, and is not used after it is removed.
    unsafe {
        let start =
            mm::mmap(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, &copy, 0)?;
        let read = description
            .read(&mut [IoSliceMut::new(std::slice::from_raw_parts_mut(start.cast(), len))], Some(offset));
        mm::munmap(start, len)?;
        Ok(read?.map(|_| copy))
    }
}

/// Copies between two regular files through memory. All else, and so every error in the arguments, is the
/// kernel's.
#[inline]
pub fn copy(from: (c_int, Offset), to: (c_int, Offset), len: usize, is_plain: bool) -> Option<isize> {
    if !table::is_served(from.0) && !table::is_served(to.0) {
        return None;
    }
    hook::serve(|| {
        let ends = End::new(from, OFlags::WRONLY)?.zip(End::new(to, OFlags::RDONLY)?);
        let Some((mut source, mut target)) =
            ends.filter(|(source, target)| is_plain && source.inode != target.inode)
        else {
            return handover::descriptor(from.0).and_then(|()| handover::descriptor(to.0)).map(|()| None);
        };
        let (mut piece, mut left) = (vec![0; len.min(PIECE_BYTES)], len.min(COPY_BYTES_MAX));
        let start = source.at;
        let copied = (|| {
            while let count @ 1.. = source.read(&mut piece[..left.min(PIECE_BYTES)])? {
                let written = target.write(&piece[..count])?;
                (source.at, target.at, left) =
                    (source.at + written as u64, target.at + written as u64, left - written);
            }
            Ok(())
        })();
        source.finish().and(target.finish())?;
        // As with a short write, the error waits for the next call.
        if source.at > start { Ok(Some((source.at - start) as isize)) } else { copied.map(|()| Some(0)) }
    })
}

/// One side of a copy. It may be handed over meanwhile.
struct End {
    fd: c_int,
    given: Offset,
    at: u64,
    inode: u64,
}

impl End {
    /// `None` unless it is a regular file that suits: not opened with `wrong_access`, nor to append if it is
    /// written.
    fn new((fd, given): (c_int, Offset), wrong_access: OFlags) -> Outcome<Self> {
        let (flags, inode) = match table::description(fd) {
            Some(served) => (
                OFlags::from_bits_retain(served.flags.load(std::sync::atomic::Ordering::Relaxed) as u32),
                served.inode,
            ),
            None => match fs::fstat(borrow(fd))? {
                status if FileType::from_raw_mode(status.st_mode).is_file() => {
                    (fs::fcntl_getfl(borrow(fd))?, status.st_ino)
                }
                _ => return Ok(None),
            },
        };
        if flags & OFlags::ACCMODE == wrong_access
            || wrong_access == OFlags::RDONLY && flags.contains(OFlags::APPEND)
        {
            return Ok(None);
        }
        let at = given.get().or_else(|_| seek(fd, 0, libc::SEEK_CUR))?;
        Ok(unsigned(at).ok().map(|at| Self { fd, given, at, inode }))
    }

    fn read(&self, out: &mut [u8]) -> Result<usize> {
        let served =
            table::description(self.fd).map(|served| served.read(&mut [IoSliceMut::new(out)], Some(self.at)));
        served
            .transpose()?
            .flatten()
            .map_or_else(|| rustix::io::pread(borrow(self.fd), out, self.at), |count| Ok(count as usize))
    }

    fn write(&self, bytes: &[u8]) -> Result<usize> {
        let served =
            table::description(self.fd).map(|served| served.write(&[IoSlice::new(bytes)], Some(self.at), 0));
        served
            .transpose()?
            .flatten()
            .map_or_else(|| rustix::io::pwrite(borrow(self.fd), bytes, self.at), |count| Ok(count as usize))
    }

    fn finish(&self) -> Result<()> {
        self.given.set(self.at as i64).or_else(|_| seek(self.fd, self.at as i64, libc::SEEK_SET).map(drop))
    }
}

fn seek(fd: c_int, offset: i64, whence: c_int) -> Result<i64> {
    let served = table::description(fd).map(|served| served.seek(offset, whence));
    served.transpose()?.flatten().map_or_else(|| checked(super::io::lseek(fd, offset, whence)), Ok)
}
