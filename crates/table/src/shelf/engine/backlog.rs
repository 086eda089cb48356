//! A file for redb that never syncs, and on which no write fails.
//!
//! After one failed write redb refuses all work until it is opened again, which would end every snapshot on a full
//! disk. So a write that fails, and all after it, wait here in order, and reads see them. The file then is as a kill at
//! that write would have left it.

use std::{collections::VecDeque, fs::File, io, os::unix::fs::FileExt, sync::Arc};

use parking_lot::RwLock;
use redb::{BackendError, StorageBackend};

#[derive(Clone, Debug)]
pub struct Backlogged(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    file: File,
    backlog: RwLock<VecDeque<Operation>>,
}

#[derive(Debug)]
enum Operation {
    Write(u64, Vec<u8>),
    SetLen(u64),
}

impl Backlogged {
    pub fn new(file: File) -> Self {
        Self(Arc::new(Inner { file, backlog: RwLock::default() }))
    }

    /// Succeeds once the file has all that was written.
    pub fn catch_up(&self) -> io::Result<()> {
        let Inner { file, backlog } = &*self.0;
        if backlog.read().is_empty() {
            return Ok(());
        }
        let mut backlog = backlog.write();
        while let Some(operation) = backlog.front() {
            match operation {
                Operation::Write(offset, bytes) => file.write_all_at(bytes, *offset)?,
                Operation::SetLen(len) => file.set_len(*len)?,
            }
            backlog.pop_front();
        }
        Ok(())
    }

    fn try_or_keep(&self, attempt: impl FnOnce(&File) -> io::Result<()>, kept: impl FnOnce() -> Operation) {
        let is_behind = !self.0.backlog.read().is_empty();
        if is_behind || attempt(&self.0.file).is_err() {
            self.0.backlog.write().push_back(kept());
        }
    }
}

impl StorageBackend for Backlogged {
    fn len(&self) -> Result<u64, BackendError> {
        let backlog = self.0.backlog.read();
        Ok(backlog.iter().fold(self.0.file.metadata()?.len(), |len, operation| match operation {
            Operation::Write(offset, bytes) => len.max(offset + bytes.len() as u64),
            Operation::SetLen(len) => *len,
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
            }
        }
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.try_or_keep(|file| file.set_len(len), || Operation::SetLen(len));
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.try_or_keep(
            |file| file.write_all_at(bytes, offset),
            || Operation::Write(offset, bytes.to_vec()),
        );
        Ok(())
    }
}
