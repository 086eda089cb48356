//! A file for redb on which no write fails.
//!
//! After one failed write redb refuses all work until it is opened again, which would end every snapshot on a full
//! disk. So a write that fails, and all after it, wait here in order, and reads see them. The file then is as a kill at
//! that write would have left it.
//!
//! On a shared file system, any failure may mean that earlier writes were dropped. So there each is kept until a sync
//! has succeeded, and else made again.

use std::{collections::VecDeque, fs::File, io, os::unix::fs::FileExt, sync::Arc};

use parking_lot::{Mutex, RwLock};
use redb::{BackendError, StorageBackend};

const UNSYNCED_BYTES_MAX: usize = 8 << 20;

type SyncFile = fn(&File) -> io::Result<()>;

#[derive(Clone, Debug)]
pub struct Backlogged(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    file: File,
    /// `None` on the node's own disk.
    sync: Option<SyncFile>,
    /// Locked before `backlog`, and empty unless that is.
    unsynced: Mutex<Unsynced>,
    backlog: RwLock<VecDeque<Operation>>,
}

#[derive(Debug, Default)]
struct Unsynced {
    operations: Vec<Operation>,
    bytes: usize,
}

#[derive(Debug)]
enum Operation {
    Write(u64, Vec<u8>),
    SetLen(u64),
    Sync(SyncFile),
}

impl Backlogged {
    pub fn new(file: File, sync: Option<SyncFile>) -> Self {
        Self(Arc::new(Inner { file, sync, unsynced: Mutex::default(), backlog: RwLock::default() }))
    }

    /// Succeeds once the file has all that was written.
    pub fn catch_up(&self) -> io::Result<()> {
        let Inner { file, sync, backlog, .. } = &*self.0;
        if backlog.read().is_empty() {
            return Ok(());
        }
        let (mut backlog, mut made) = (backlog.write(), 0);
        if !matches!(backlog.back(), Some(Operation::Sync(_))) {
            backlog.extend(sync.map(Operation::Sync));
        }
        while let Some(operation) = backlog.get(made) {
            match operation {
                Operation::Write(offset, bytes) => file.write_all_at(bytes, *offset)?,
                Operation::SetLen(len) => file.set_len(*len)?,
                Operation::Sync(sync) => sync(file)?,
            }
            made += 1;
            if sync.is_none() || matches!(operation, Operation::Sync(_)) {
                backlog.drain(..std::mem::take(&mut made));
            }
        }
        Ok(())
    }

    fn try_or_keep(&self, attempt: impl FnOnce(&File) -> io::Result<()>, kept: impl FnOnce() -> Operation) {
        let Inner { file, sync, unsynced, backlog } = &*self.0;
        let mut unsynced = unsynced.lock();
        let is_behind = !backlog.read().is_empty();
        if is_behind || attempt(file).is_err() {
            backlog.write().extend(std::mem::take(&mut *unsynced).operations.into_iter().chain([kept()]));
        } else if sync.is_some() {
            let operation = kept();
            match &operation {
                Operation::Write(_, bytes) => unsynced.bytes += bytes.len(),
                Operation::SetLen(_) => {}
                Operation::Sync(_) => return *unsynced = Unsynced::default(),
            }
            unsynced.operations.push(operation);
        }
    }
}

impl StorageBackend for Backlogged {
    fn len(&self) -> Result<u64, BackendError> {
        let backlog = self.0.backlog.read();
        Ok(backlog.iter().fold(self.0.file.metadata()?.len(), |len, operation| match operation {
            Operation::Write(offset, bytes) => len.max(offset + bytes.len() as u64),
            Operation::SetLen(len) => *len,
            Operation::Sync(_) => len,
        }))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (file, backlog) = (&self.0.file, self.0.backlog.read());
        if backlog.is_empty() {
            return Ok(file.read_exact_at(out, offset)?);
        }
        let end = offset + out.len() as u64;
        let index = |at: u64| (at.clamp(offset, end) - offset) as usize;
        let (stored, beyond) = out.split_at_mut(index(file.metadata()?.len()));
        file.read_exact_at(stored, offset)?;
        beyond.fill(0);
        for operation in &*backlog {
            match operation {
                Operation::Write(at, bytes) => {
                    let part = &mut out[index(*at)..index(at + bytes.len() as u64)];
                    let skipped = (offset.saturating_sub(*at) as usize).min(bytes.len());
                    part.copy_from_slice(&bytes[skipped..skipped + part.len()]);
                }
                Operation::SetLen(len) => out[index(*len)..].fill(0),
                Operation::Sync(_) => {}
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.try_or_keep(|file| file.set_len(len), || Operation::SetLen(len));
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        if let Some(sync) = self.0.sync {
            self.try_or_keep(sync, || Operation::Sync(sync));
        }
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.try_or_keep(
            |file| file.write_all_at(bytes, offset),
            || Operation::Write(offset, bytes.to_vec()),
        );
        let is_due = self.0.unsynced.lock().bytes >= UNSYNCED_BYTES_MAX;
        if is_due { self.sync_data() } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local!(static IS_OVER_QUOTA: Cell<bool> = const { Cell::new(false) });

    /// Over its quota, it drops what was written after the first four bytes.
    fn sync_like_nfs(file: &File) -> io::Result<()> {
        if IS_OVER_QUOTA.get() {
            file.set_len(4).and(Err(io::ErrorKind::QuotaExceeded.into()))
        } else {
            Ok(())
        }
    }

    #[test]
    fn writes_that_a_failed_sync_has_dropped_are_made_again() {
        let stored = tempfile::NamedTempFile::new().unwrap();
        let file = Backlogged::new(stored.reopen().unwrap(), Some(sync_like_nfs));
        for (offset, bytes, is_over_quota) in [(0, b"kept", false), (4, b"lost", true), (8, b"late", true)] {
            IS_OVER_QUOTA.set(is_over_quota);
            file.write(offset, bytes).and_then(|()| file.sync_data()).unwrap();
        }
        assert_eq!(file.catch_up().unwrap_err().kind(), io::ErrorKind::QuotaExceeded);
        let mut seen = [0; 12];
        file.read(0, &mut seen).unwrap();
        assert_eq!((&seen, &std::fs::read(&stored).unwrap()[..]), (b"keptlostlate", &b"kept"[..]));
        IS_OVER_QUOTA.set(false);
        file.catch_up().unwrap();
        assert_eq!(std::fs::read(&stored).unwrap(), seen);
    }
}
