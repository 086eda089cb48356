//! An open file that the buffer serves, with the position and flags that its descriptors share.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    io::{IoSlice, IoSliceMut},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, RwLock,
        atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::Relaxed},
    },
};

use libc::{O_ACCMODE, O_APPEND, O_DSYNC, O_RDONLY, O_RDWR, O_WRONLY};
use millpond::{File, FileInfo};

use crate::{
    agent,
    hook::{Errno, Outcome, Result},
    locks::Locks,
    table,
};

pub struct Description {
    /// As `F_GETFL` gives them.
    pub flags: AtomicI32,
    /// Changed under the table's lock.
    pub descriptors: AtomicUsize,
    /// Tells the descriptions of one file.
    pub inode: u64,
    /// `None` once it is closed or handed over.
    held: RwLock<Option<Held>>,
    /// Locked after `held`. `None` is the end of the file, which an append does not stop to ask for.
    position: Mutex<Option<u64>>,
    /// Another description may move the end, so appends do ask.
    is_shared: AtomicBool,
}

/// What only an agent may drop.
pub struct Held {
    pub file: File,
    pub locks: Mutex<Locks>,
}

impl Held {
    pub fn close(self) -> Result<()> {
        // The locks go last, so that whoever takes them next finds what was written.
        agent::call(move |_| {
            let Self { file, locks } = self;
            let closed = file.close();
            drop((file, locks));
            closed
        })
    }

    pub fn abandon(self) -> Result<()> {
        agent::run(move || {
            self.file.abandon();
            drop(self);
        })
    }
}

impl Description {
    pub fn new(file: File, inode: u64, flags: c_int) -> Self {
        Self {
            flags: flags.into(),
            descriptors: 0.into(),
            inode,
            held: Some(Held { file, locks: Mutex::default() }).into(),
            position: Some(0).into(),
            is_shared: false.into(),
        }
    }

    /// Each description that has a descriptor for which `wanted` holds.
    pub fn all(wanted: impl Fn(c_int, &Self) -> bool) -> Vec<Arc<Self>> {
        let table = table::lock();
        let found = table.served.iter().filter(|(fd, description)| wanted(**fd, description));
        let distinct: BTreeMap<_, _> = found.map(|(_, one)| (Arc::as_ptr(one), one.clone())).collect();
        distinct.into_values().collect()
    }

    pub fn reads(&self) -> bool {
        matches!(self.flags.load(Relaxed) & O_ACCMODE, O_RDONLY | O_RDWR)
    }

    pub fn writes(&self) -> bool {
        matches!(self.flags.load(Relaxed) & O_ACCMODE, O_WRONLY | O_RDWR)
    }

    /// `None` if another thread has just closed it or handed it over.
    pub fn with<T>(&self, work: impl FnOnce(&Held) -> Result<T>) -> Outcome<T> {
        self.held.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(work).transpose()
    }

    /// Calls its file on an agent.
    pub fn call<T: Send>(&self, work: impl FnOnce(&File) -> millpond::Result<T> + Send) -> Outcome<T> {
        self.with(|held| agent::call(|_| work(&held.file)))
    }

    /// Like [`call`](Self::call), for what returns 0 and may move the end of the file.
    pub fn change(&self, work: impl FnOnce(&File) -> millpond::Result<()> + Send) -> Outcome<c_int> {
        self.seek(0, libc::SEEK_CUR)?;
        self.call(|file| work(file).map(|()| 0))
    }

    pub fn info(&self) -> Outcome<FileInfo> {
        self.call(File::info)
    }

    /// Before something else in this process writes to the file.
    pub fn share(&self) {
        self.is_shared.store(true, Relaxed);
        // A failure shows at its own next call.
        let _ = self.seek(0, libc::SEEK_CUR);
    }

    /// Whether its position is yet to be asked for. Never waits.
    pub fn is_at_end(&self) -> bool {
        self.position.try_lock().is_ok_and(|position| position.is_none())
    }

    pub fn position(&self, file: &File) -> Result<u64> {
        resolve(&mut millpond_log::lock(&self.position), file)
    }

    pub fn seek(&self, offset: i64, whence: c_int) -> Outcome<i64> {
        self.with(|Held { file, .. }| {
            let mut position = millpond_log::lock(&self.position);
            let target = match whence {
                libc::SEEK_SET => Some(offset),
                libc::SEEK_CUR => offset.checked_add_unsigned(resolve(&mut position, file)?),
                libc::SEEK_END => offset.checked_add_unsigned(size(file)?),
                // The whole file counts as data.
                libc::SEEK_DATA | libc::SEEK_HOLE => match size(file)? as i64 {
                    end if !(0..end).contains(&offset) => return Err(Errno::NXIO),
                    end => Some(if whence == libc::SEEK_DATA { offset } else { end }),
                },
                _ => None,
            };
            let target = target.filter(|&target| target >= 0).ok_or(Errno::INVAL)?;
            *position = Some(target as u64);
            Ok(target)
        })
    }

    /// Reads at `offset`, or else at the position.
    pub fn read(&self, parts: &mut [IoSliceMut], offset: Option<u64>) -> Outcome<isize> {
        if !self.reads() {
            return Err(Errno::BADF);
        }
        self.with(|Held { file, .. }| {
            let (start, position) = self.start(file, offset)?;
            end_of(start, parts.iter().map(|part| part.len()).sum())?;
            let mut at = start;
            for part in parts.iter_mut().filter(|part| !part.is_empty()) {
                let count = match file.try_read_at(part, at) {
                    true => part.len(),
                    false => agent::call(|_| file.read_at(part, at))?,
                };
                at += count as u64;
                if count < part.len() {
                    break;
                }
            }
            if let Some(mut position) = position {
                *position = Some(at);
            }
            Ok((at - start) as isize)
        })
    }

    /// Writes all of it at `offset`, or else at the position. `flags` are open flags for this call alone.
    pub fn write(&self, parts: &[IoSlice], offset: Option<u64>, flags: c_int) -> Outcome<isize> {
        if !self.writes() {
            return Err(Errno::BADF);
        }
        let (flags, len) = (flags | self.flags.load(Relaxed), parts.iter().map(|part| part.len()).sum());
        self.with(|Held { file, .. }| {
            if len == 0 {
                return Ok(0);
            }
            if flags & O_APPEND != 0 {
                self.append(file, parts, offset.is_none())?;
            } else {
                let (mut at, position) = self.start(file, offset)?;
                end_of(at, len)?;
                for part in parts.iter().filter(|part| !part.is_empty()) {
                    if !file.try_write(part, Some(at)) {
                        agent::call(|_| file.write_at(part, at))?;
                    }
                    at += part.len() as u64;
                }
                if let Some(mut position) = position {
                    *position = Some(at);
                }
            }
            if flags & O_DSYNC != 0 {
                agent::call(|_| file.sync())?;
            }
            Ok(len as isize)
        })
    }

    fn append(&self, file: &File, parts: &[IoSlice], moves: bool) -> Result<()> {
        let mut position = millpond_log::lock(&self.position);
        if !moves {
            resolve(&mut position, file)?;
        }
        // In one piece, so that no other process's append comes between the parts.
        let joined;
        let bytes: &[u8] = match parts {
            [only] => only,
            _ => {
                joined = parts.iter().map(|part| &part[..]).collect::<Vec<_>>().concat();
                &joined
            }
        };
        if !file.try_write(bytes, None) {
            agent::call(|_| file.append(bytes))?;
        }
        if moves {
            *position = self.is_shared.load(Relaxed).then(|| size(file)).transpose()?;
        }
        Ok(())
    }

    /// Where a transfer begins, and the position if it is to move that.
    fn start(&self, file: &File, offset: Option<u64>) -> Result<(u64, Option<MutexGuard<'_, Option<u64>>>)> {
        if let Some(offset) = offset {
            return Ok((offset, None));
        }
        let mut position = millpond_log::lock(&self.position);
        Ok((resolve(&mut position, file)?, Some(position)))
    }

    /// Runs `work` while no other call uses it. That may take what it holds, which ends it.
    pub fn exclusively(&self, work: impl FnOnce(&mut Option<Held>) -> Result<()>) -> Result<()> {
        work(&mut self.held.write().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn close(&self) -> Result<()> {
        self.exclusively(|held| held.take().map_or(Ok(()), Held::close))
    }
}

fn size(file: &File) -> Result<u64> {
    Ok(agent::call(|_| file.info())?.size)
}

fn resolve(position: &mut Option<u64>, file: &File) -> Result<u64> {
    position.map_or_else(|| Ok(*position.insert(size(file)?)), Ok)
}

fn end_of(start: u64, len: usize) -> Result<i64> {
    (start as i64).checked_add_unsigned(len as u64).ok_or(Errno::INVAL)
}
