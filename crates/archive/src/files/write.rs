//! Putting bytes into one file.

use std::{
    fs::{File, Permissions},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
};

use millpond_model::Result;
use millpond_protocol::file::{Content, FileMap, InPlace, Run};
use rustix::{
    fs::{Advice, AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT},
    io::Errno,
};

use super::FileSource;
use crate::{
    disk::{CACHED_BYTES_MAX, close, start_writeback},
    fs::IoResult,
};

/// What is gathered and written at once. It bounds a server's memory.
const PART_BYTES: u64 = 4 << 20;

/// Shows `take` each stretch of the map that has no hole, in parts, with its offset.
fn gather(
    map: &FileMap,
    source: &mut dyn FileSource,
    buffer: &mut Vec<u8>,
    mut take: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    for part in map.parts(PART_BYTES) {
        let span = |runs: &[Run]| (runs[0].at, (runs[runs.len() - 1].end() - runs[0].at) as usize);
        let (start, len) = span(&part.runs);
        buffer.resize(len.max(buffer.len()), 0);
        source.read(&part, &mut buffer[..len])?;
        for (at, len) in part.runs.chunk_by(|a, b| a.end() == b.at).map(span) {
            take(at, &buffer[(at - start) as usize..][..len])?;
        }
    }
    Ok(())
}

/// Writes the runs in ascending order. `may_write` is asked before each write.
pub(super) fn write_runs(
    (file, path): (&File, &Path),
    map: &FileMap,
    source: &mut dyn FileSource,
    buffer: &mut Vec<u8>,
    may_write: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let mut unhinted = 0;
    gather(map, source, buffer, |at, bytes| {
        may_write()?;
        file.write_all_at(bytes, at).cannot("write", path)?;
        unhinted += bytes.len() as u64;
        if unhinted >= PART_BYTES {
            unhinted = 0;
            start_writeback(file);
            uncache_behind(file, at);
        }
        Ok(())
    })?;
    start_writeback(file);
    Ok(())
}

fn uncache_behind(file: &File, at: u64) {
    let end = at.saturating_sub(CACHED_BYTES_MAX as u64);
    let start = end.saturating_sub(CACHED_BYTES_MAX as u64);
    if let Some(len) = std::num::NonZeroU64::new(end - start) {
        let _ = rustix::fs::fadvise(file, start, Some(len), Advice::DontNeed);
    }
}

/// Copies the first `len` bytes, and leaves holes as they are.
pub(super) fn copy_base(mut base: &File, mut to: &File, len: u64) -> io::Result<()> {
    use rustix::fs::{
        SeekFrom::{Data, Hole},
        seek,
    };
    let mut at = 0;
    while at < len {
        let (start, end) = match seek(base, Data(at)) {
            Ok(start) => (start.min(len), seek(base, Hole(start))?.min(len)),
            Err(Errno::NXIO) => break,
            Err(_) => (at, len),
        };
        base.seek(SeekFrom::Start(start))?;
        to.seek(SeekFrom::Start(start))?;
        io::copy(&mut base.take(end - start), &mut to)?;
        at = end;
    }
    Ok(())
}

/// Makes a new file with the bytes and the mode of another.
pub(super) fn copy_file(from: &Path, to: &Path) -> io::Result<()> {
    let (from, to) = (File::open(from)?, File::create_new(to)?);
    to.set_permissions(from.metadata()?.permissions())?;
    io::copy(&mut &from, &mut &to)?;
    close(to)
}

pub(super) fn set_mode(path: &Path, mode: u32) -> Result<()> {
    std::fs::set_permissions(path, Permissions::from_mode(mode)).cannot("set the mode of", path)
}

pub(super) fn set_modified(path: &Path, nanoseconds: i64) -> Result<()> {
    let (tv_sec, tv_nsec) = (nanoseconds.div_euclid(1_000_000_000), nanoseconds.rem_euclid(1_000_000_000));
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec, tv_nsec },
    };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::empty())
        .map_err(io::Error::from)
        .cannot("set the time of", path)
}

/// A program may have made the file without the right to write it, and have gone on writing.
pub(super) fn open_anyway(path: &Path, options: &std::fs::OpenOptions) -> io::Result<File> {
    options.open(path).or_else(|cause| {
        let before = std::fs::metadata(path)?.permissions();
        std::fs::set_permissions(path, Permissions::from_mode(before.mode() | 0o600)).map_err(|_| cause)?;
        let opened = options.open(path);
        std::fs::set_permissions(path, before).and(opened)
    })
}

/// Makes the edits in the base itself, which had `size` bytes. Doing it twice changes nothing.
pub(super) fn write_in_place(
    (path, size): (&Path, u64),
    (content, how): (&Content, InPlace),
    source: &mut dyn FileSource,
    buffer: &mut Vec<u8>,
    may_write: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let Content { map, attributes, .. } = content;
    if !map.runs.is_empty() || how.resizes || attributes.size != size {
        let file = open_anyway(path, File::options().read(true).write(true)).cannot("open", path)?;
        let len = file.metadata().cannot("examine", path)?.len();
        if how.appends && len != size && !(len > size && has_begun((&file, path), len, map, source, buffer)?)
        {
            // A program that was handed the file has appended to it too, or has truncated it.
            let mut end = open_anyway(path, File::options().append(true)).cannot("open", path)?;
            gather(map, source, buffer, |_, bytes| {
                may_write().and_then(|()| end.write_all(bytes).cannot("write", path))
            })?;
            close(end).cannot("write", path)?;
        } else {
            if how.resizes {
                may_write().and_then(|()| file.set_len(map.base_bytes).cannot("truncate", path))?;
            }
            write_runs((&file, path), map, source, buffer, may_write)?;
            if file.metadata().cannot("examine", path)?.len() < attributes.size {
                may_write().and_then(|()| file.set_len(attributes.size).cannot("extend", path))?;
            }
        }
        file.sync_data().cannot("sync", path)?;
    }
    // Only its owner may do these, and the bytes matter more.
    let _ = how.sets_mode.then(|| set_mode(path, attributes.mode));
    let _ = how.sets_time.then(|| set_modified(path, attributes.modified));
    Ok(())
}

/// Whether what the file has of the runs' places is the runs, as after a drain that was cut short.
fn has_begun(
    (file, path): (&File, &Path),
    len: u64,
    map: &FileMap,
    source: &mut dyn FileSource,
    buffer: &mut Vec<u8>,
) -> Result<bool> {
    let (mut stored, mut is_same) = (Vec::new(), true);
    gather(&map.part(0..len), source, buffer, |at, bytes| {
        stored.resize(bytes.len(), 0);
        file.read_exact_at(&mut stored, at).cannot("read", path)?;
        is_same &= stored == bytes;
        Ok(())
    })?;
    Ok(is_same)
}
