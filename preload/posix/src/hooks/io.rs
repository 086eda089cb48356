//! Reading, writing, seeking, sizing and syncing.

use std::{
    ffi::{c_int, c_uint},
    io::{IoSlice, IoSliceMut},
};

use millpond::FileOptions;

use super::open::{pin_positions, with_settings};
use crate::{
    agent,
    argument::{Pointer, Text, Vectors, unsigned},
    description::Description,
    handover,
    hook::{self, Errno, Outcome},
    listing,
    place::Place,
    table::{self, Kind, on_file},
};

type Bytes = Pointer<u8>;

hooks! {
    fn read | __read (fd: c_int, out: Bytes, len: usize) -> isize {
        read_bytes(fd, out, len, None)
    }
    fn pread | pread64 | __pread64 (fd: c_int, out: Bytes, len: usize, offset: i64) -> isize {
        read_bytes(fd, out, len, Some(offset))
    }
    // With too little room these end the program.
    fn __read_chk(fd: c_int, out: Bytes, len: usize, room: usize) -> isize {
        (len <= room).then(|| read_bytes(fd, out, len, None)).flatten()
    }
    fn __pread_chk | __pread64_chk (fd: c_int, out: Bytes, len: usize, offset: i64, room: usize) -> isize {
        (len <= room).then(|| read_bytes(fd, out, len, Some(offset))).flatten()
    }
    fn readv(fd: c_int, parts: Vectors, count: c_int) -> isize {
        read_vectors(fd, parts, count, None)
    }
    fn preadv | preadv64 (fd: c_int, parts: Vectors, count: c_int, offset: i64) -> isize {
        read_vectors(fd, parts, count, Some(offset))
    }
    fn preadv2 | preadv64v2 (fd: c_int, parts: Vectors, count: c_int, offset: i64, flags: c_int) -> isize {
        match open_flags(flags) {
            Some(_) => read_vectors(fd, parts, count, (offset != -1).then_some(offset)),
            None => handover::before_use(fd),
        }
    }

    fn write | __write (fd: c_int, bytes: Bytes, len: usize) -> isize {
        write_bytes(fd, bytes, len, None)
    }
    fn pwrite | pwrite64 | __pwrite64 (fd: c_int, bytes: Bytes, len: usize, offset: i64) -> isize {
        write_bytes(fd, bytes, len, Some(offset))
    }
    fn writev(fd: c_int, parts: Vectors, count: c_int) -> isize {
        write_vectors(fd, parts, count, None, 0)
    }
    fn pwritev | pwritev64 (fd: c_int, parts: Vectors, count: c_int, offset: i64) -> isize {
        write_vectors(fd, parts, count, Some(offset), 0)
    }
    fn pwritev2 | pwritev64v2 (fd: c_int, parts: Vectors, count: c_int, offset: i64, flags: c_int) -> isize {
        match open_flags(flags) {
            Some(flags) => write_vectors(fd, parts, count, (offset != -1).then_some(offset), flags),
            None => handover::before_use(fd),
        }
    }

    fn lseek | lseek64 | __lseek (fd: c_int, offset: i64, whence: c_int) -> i64 {
        match table::kind(fd) {
            Kind::Within => hook::serve(|| listing::seek(fd, offset, whence)),
            _ => on_file(fd, |description| description.seek(offset, whence)),
        }
    }

    fn ftruncate | ftruncate64 (fd: c_int, len: i64) -> c_int {
        on_file(fd, |description| {
            let len = unsigned(len).ok().filter(|_| description.writes()).ok_or(Errno::INVAL)?;
            description.change(|file| file.set_len(len))
        })
    }
    fn truncate | truncate64 (path: Text, len: i64) -> c_int {
        let len = unsigned(len).ok();
        len.and_then(|len| Place::of(path).on_buffered(|name, _| {
            pin_positions();
            let options = with_settings(name, FileOptions::new().write(true));
            agent::call(|overlay| {
                let Some(file) = overlay.open(&name.path, &options)? else { return Ok(None) };
                file.set_len(len)?;
                file.close().map(|()| Some(0))
            })
        }))
    }
    fn fallocate | fallocate64 (fd: c_int, mode: c_int, offset: i64, len: i64) -> c_int {
        on_file(fd, |description| allocate(description, mode, offset, len))
    }
    fn posix_fallocate | posix_fallocate64 (fd: c_int, offset: i64, len: i64) -> c_int {
        hook::as_number(|| on_file(fd, |description| allocate(description, 0, offset, len)))
    }

    fn fsync | fdatasync (fd: c_int) -> c_int {
        on_file(fd, |description| description.call(|file| file.sync().map(|()| 0)))
    }
    fn sync() -> () {
        hook::aside(handover::publish);
        None
    }
    fn syncfs(fd: c_int) -> c_int {
        hook::serve(|| handover::publish().map(|()| table::is_served(fd).then_some(0)))
    }

    // Advice, which the buffer has no use for.
    fn sync_file_range(fd: c_int, offset: i64, len: i64, flags: c_uint) -> c_int {
        on_file(fd, |_| unsigned(offset | len).map(|_| Some(0)))
    }
    fn posix_fadvise | posix_fadvise64 (fd: c_int, offset: i64, len: i64, advice: c_int) -> c_int {
        hook::as_number(|| on_file(fd, |_| unsigned(len).map(|_| Some(0))))
    }
    fn readahead(fd: c_int, offset: i64, len: usize) -> isize {
        on_file(fd, |description| if description.reads() { Ok(Some(0)) } else { Err(Errno::BADF) })
    }
}

#[inline]
fn read_bytes(fd: c_int, out: Bytes, len: usize, offset: Option<i64>) -> Option<isize> {
    on_file(fd, move |description| {
        // SAFETY: the length came with the pointer.
        description.read(&mut [IoSliceMut::new(unsafe { out.room(len) }?)], offset.map(unsigned).transpose()?)
    })
}

#[inline]
fn read_vectors(fd: c_int, parts: Vectors, count: c_int, offset: Option<i64>) -> Option<isize> {
    on_file(fd, move |description| {
        // SAFETY: the count came with the pointer.
        description.read(&mut unsafe { parts.targets(count) }?, offset.map(unsigned).transpose()?)
    })
}

#[inline]
fn write_bytes(fd: c_int, bytes: Bytes, len: usize, offset: Option<i64>) -> Option<isize> {
    on_file(fd, move |description| {
        // SAFETY: the length came with the pointer.
        description.write(&[IoSlice::new(unsafe { bytes.items(len) }?)], offset.map(unsigned).transpose()?, 0)
    })
}

#[inline]
fn write_vectors(
    fd: c_int,
    parts: Vectors,
    count: c_int,
    offset: Option<i64>,
    flags: c_int,
) -> Option<isize> {
    on_file(fd, move |description| {
        // SAFETY: the count came with the pointer.
        description.write(&unsafe { parts.sources(count) }?, offset.map(unsigned).transpose()?, flags)
    })
}

/// The open flags that do what these of `pwritev2` do, if any.
fn open_flags(flags: c_int) -> Option<c_int> {
    let sync = if flags & (libc::RWF_SYNC | libc::RWF_DSYNC) != 0 { libc::O_DSYNC } else { 0 };
    let append = if flags & libc::RWF_APPEND != 0 { libc::O_APPEND } else { 0 };
    (flags & !(libc::RWF_SYNC | libc::RWF_DSYNC | libc::RWF_APPEND | libc::RWF_HIPRI) == 0)
        .then_some(sync | append)
}

/// No room is set aside. What punches or moves ranges is the real file system's.
fn allocate(description: &Description, mode: c_int, offset: i64, len: i64) -> Outcome<c_int> {
    if offset < 0 || len <= 0 {
        return Err(Errno::INVAL);
    }
    if !description.writes() {
        return Err(Errno::BADF);
    }
    let end = offset.checked_add(len).ok_or(Errno::FBIG)?;
    match mode {
        0 => description.change(|file| file.allocate(end as u64)),
        libc::FALLOC_FL_KEEP_SIZE => Ok(Some(0)),
        _ => handover::file(description.inode).map(|()| None),
    }
}
