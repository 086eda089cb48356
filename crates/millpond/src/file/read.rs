//! Reading an open file: from its patches and its base, and ahead of small reads.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::Arc,
    time::{Duration, Instant},
};

use millpond_archive::{open_stored, stamp_of};
use millpond_client::Tries;
use millpond_log::lock;
use millpond_model::{Error, Result, bail};
use millpond_protocol::file::{Base, FILE_BYTES_MAX, FileAnswer, FileRequest, Guard, Mapped, Stamp, Use};

use super::{
    desk::{Desk, unexpected},
    handle::Handle,
};

/// It asks for the map of so much at a time.
const WINDOW_BYTES: usize = 16 << 20;
/// A shorter read fetches this much, or more if it goes on from the last.
const AHEAD_BYTES_MIN: usize = 128 << 10;
const AHEAD_BYTES_MAX: usize = 1 << 20;
/// A reader that looks at the same bytes again and again sees what others publish after this long.
const AHEAD_TIME_MAX: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Ahead {
    start: u64,
    bytes: Vec<u8>,
    read_at: Option<Instant>,
    /// Counts the changes, so that a read which one overtook is not kept.
    changes: u64,
}

impl Handle {
    pub fn read_ahead(&self, out: &mut [u8], offset: u64) -> bool {
        let ahead = lock(&self.ahead);
        let is_fresh = self.is_usable() && ahead.read_at.is_some_and(|at| at.elapsed() < AHEAD_TIME_MAX);
        let from = offset.checked_sub(ahead.start).filter(|_| is_fresh);
        let bytes = from.and_then(|from| ahead.bytes.get(from as usize..)?.get(..out.len()));
        bytes.inspect(|bytes| out.copy_from_slice(bytes)).is_some()
    }

    pub fn forget_ahead(&self) {
        let mut ahead = lock(&self.ahead);
        (ahead.read_at, ahead.changes) = (None, ahead.changes + 1);
    }

    /// An append lies beyond all that has been read.
    pub fn note_write(&self, bytes: &[u8], offset: Option<u64>) {
        let Ahead { start, bytes: known, changes, .. } = &mut *lock(&self.ahead);
        *changes += 1;
        let Some(at) = offset else { return };
        let (low, high) = (at.max(*start), (at + bytes.len() as u64).min(*start + known.len() as u64));
        if low < high {
            let written = &bytes[(low - at) as usize..(high - at) as usize];
            known[(low - *start) as usize..][..written.len()].copy_from_slice(written);
        }
    }
}

/// Short only at the end of the file.
pub(super) fn read_stored(file: &File, out: &mut [u8], offset: u64) -> Result<usize> {
    let (len, mut done) = (out.len().min(FILE_BYTES_MAX.saturating_sub(offset) as usize), 0);
    while done < len {
        match file.read_at(&mut out[done..len], offset + done as u64) {
            Ok(0) => break,
            Ok(count) => done += count,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(Error::io("in the directory", cause)),
        }
    }
    Ok(done)
}

impl Desk {
    pub(super) fn read(&self, handle: &Handle, out: &mut [u8], offset: u64) -> Result<usize> {
        if out.is_empty() || offset >= FILE_BYTES_MAX || handle.read_ahead(out, offset) {
            return handle.check().map(|()| if offset < FILE_BYTES_MAX { out.len() } else { 0 });
        } else if out.len() < AHEAD_BYTES_MIN {
            return self.read_with_more(handle, out, offset);
        }
        let mut done = 0;
        for window in out.chunks_mut(WINDOW_BYTES) {
            let count = self.fetch(handle, window, offset + done as u64)?;
            done += count;
            if count < window.len() {
                break;
            }
        }
        Ok(done)
    }

    fn read_with_more(&self, handle: &Handle, out: &mut [u8], offset: u64) -> Result<usize> {
        let mut ahead = lock(&handle.ahead);
        let end = ahead.start + ahead.bytes.len() as u64;
        let goes_on =
            offset <= end && end < offset + out.len() as u64 && ahead.bytes.len() >= AHEAD_BYTES_MIN;
        let (mut bytes, changes) = (std::mem::take(&mut ahead.bytes), ahead.changes);
        drop(ahead);
        bytes.resize(if goes_on { AHEAD_BYTES_MAX } else { AHEAD_BYTES_MIN }, 0);
        let len = self.fetch(handle, &mut bytes, offset)?;
        bytes.truncate(len);
        let count = len.min(out.len());
        out[..count].copy_from_slice(&bytes[..count]);
        let mut ahead = lock(&handle.ahead);
        if ahead.changes == changes {
            *ahead = Ahead { start: offset, bytes, read_at: Some(Instant::now()), changes };
        }
        Ok(count)
    }

    fn fetch(&self, handle: &Handle, out: &mut [u8], offset: u64) -> Result<usize> {
        self.publish_for(handle.file)?;
        let (range, mut tries) = (offset..offset + out.len() as u64, Tries::default());
        let (mut fresh, mut unusable) = (false, None);
        loop {
            handle.check()?;
            let request = FileRequest::Map { handle: handle.number, range: range.clone(), fresh };
            let Mapped { state, base, map } = match self.client.ask_file(request)? {
                Some(FileAnswer::Mapped(mapped)) => *mapped,
                Some(other) => return Err(unexpected(&other)),
                None => return read_stored(&*self.drained(handle)?, out, offset),
            };
            let len = out.len().min(state.attributes.size.saturating_sub(offset) as usize);
            let (is_plain, has_gaps) =
                (state.plain.is_some() && map.runs.is_empty(), map.run_bytes() < len as u64);
            *lock(&handle.state) = state;
            let (was_fresh, mut from_base) = (std::mem::replace(&mut fresh, true), 0);
            if let Some(base) = base.filter(|_| is_plain || (has_gaps && offset < map.base_bytes)) {
                // A drain may have replaced it since, and the next answer then says so.
                let Some(file) = self.open_base(handle, &base, is_plain) else {
                    if unusable.replace(base.clone()) == Some(base) && was_fresh {
                        bail!(Conflict, "another program has changed or removed it in the directory");
                    }
                    continue;
                };
                if is_plain {
                    return read_stored(&file, out, offset);
                }
                from_base =
                    read_stored(&file, &mut out[..len.min((map.base_bytes - offset) as usize)], offset)?;
            }
            if has_gaps {
                out[from_base..len].fill(0);
            }
            if self.client.read_runs((handle.number, &map), offset, &mut out[..len], &mut tries)? {
                return Ok(len);
            }
        }
    }

    /// While it is open, no other file can have its inode.
    fn open_base(&self, handle: &Handle, base: &Base, is_plain: bool) -> Option<Arc<File>> {
        let mut known = lock(&handle.base);
        if known.as_ref().is_none_or(|known| known.0 != base.stamp.inode) {
            let file = open_stored(&self.place(&base.path)).ok()?;
            let guard = if is_plain || base.guard != Guard::Exact { Guard::Inode } else { Guard::Exact };
            guard.admits(Some(base.stamp), stamp_of(&file.metadata().ok()?)).then_some(())?;
            *known = Some((base.stamp.inode, Arc::new(file)));
        }
        known.as_ref().map(|known| known.1.clone())
    }

    /// The file in the directory, for a reader whose servers have stopped.
    pub(super) fn drained(&self, handle: &Handle) -> Result<Arc<File>> {
        let (mut state, mut known) = (lock(&handle.state), lock(&handle.base));
        if let Some((_, file)) = known.as_ref().filter(|known| Some(known.0) == state.plain) {
            return Ok(file.clone());
        }
        let opened =
            open_stored(&self.place(&state.name)).and_then(|file| Ok((stamp_of(&file.metadata()?), file)));
        let is_it = |(stamp, _): &(Stamp, File)| {
            let has_drained =
                || self.directory.journal().is_ok_and(|journal| journal.contents().mark.is_none());
            stamp.attributes == state.attributes || (state.writing && has_drained())
        };
        let found = opened.ok().filter(|found| handle.how.purpose == Use::Read && is_it(found));
        let (stamp, file) = found.ok_or_else(|| self.no_server())?;
        state.plain = Some(stamp.inode);
        Ok(known.insert((stamp.inode, Arc::new(file))).1.clone())
    }
}
