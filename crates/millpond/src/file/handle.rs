//! A file that is open in the buffer, from the catalog's answer to its close.

use std::{
    path::PathBuf,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Instant,
};

use millpond_archive::stamp_at;
use millpond_log::lock;
use millpond_model::{Error, FilePath, Result, bail};
use millpond_protocol::file::{
    Alteration, FileAnswer, FileChange, FileId, FileRequest, FileState, Opening, Seen, Stamp, Use,
    variable_of,
};

use super::{
    FileInfo,
    desk::{Desk, unexpected},
    options::now,
    read::Ahead,
};

pub(super) struct Handle {
    pub number: u64,
    pub file: FileId,
    /// Its variable in patches, and how many of those it has been in.
    pub variable: String,
    pub patches: AtomicU64,
    pub how: Opening,
    pub opened_at: Instant,
    pub grows: AtomicBool,
    /// The last that the servers gave.
    pub state: Mutex<FileState>,
    /// Shared by this process's handles of the file.
    pub ahead: Arc<Mutex<Ahead>>,
    /// With its inode.
    pub base: Mutex<Option<(u64, Arc<std::fs::File>)>>,
    failure: OnceLock<Error>,
    is_closed: AtomicBool,
    has_lock: AtomicBool,
}

impl Handle {
    /// Some of what it wrote is lost, so it can only be closed, and the file must not look whole.
    pub fn fail(&self, error: Error) {
        let _ = self.failure.set(error);
    }

    pub fn is_usable(&self) -> bool {
        self.failure.get().is_none() && !self.is_closed.load(Ordering::Relaxed)
    }

    pub fn check(&self) -> Result<()> {
        if self.is_closed.load(Ordering::Relaxed) {
            bail!(Invalid, "it is closed");
        }
        self.check_writes()
    }

    pub fn check_writes(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Desk {
    /// `None` if the client must look at the directory again.
    pub(super) fn open(self: &Arc<Self>, seen: Seen, how: Opening) -> Result<Option<Arc<Handle>>> {
        if how.purpose == Use::Write {
            self.start_publishing()?;
        }
        let number = {
            let mut made = lock(&self.changing);
            *made += 1;
            *made
        };
        let state = match self.change(FileChange::Open { handle: number, seen, how, time: now() })? {
            FileAnswer::State(state) => state,
            FileAnswer::Again => return Ok(None),
            other => return Err(unexpected(&other)),
        };
        let mut handles = lock(&self.handles);
        let ahead = handles.values().find(|other| other.file == state.id).map(|other| other.ahead.clone());
        let handle = Arc::new(Handle {
            number,
            file: state.id,
            variable: variable_of(number),
            patches: AtomicU64::new(0),
            how,
            opened_at: Instant::now(),
            grows: AtomicBool::new(how.append && !how.whole),
            state: Mutex::new(state),
            ahead: ahead.unwrap_or_default(),
            base: Mutex::default(),
            failure: OnceLock::new(),
            is_closed: AtomicBool::new(false),
            has_lock: AtomicBool::new(false),
        });
        handle.forget_ahead();
        handles.insert(number, handle.clone());
        Ok(Some(handle))
    }

    pub(super) fn close(&self, handle: &Handle, clean: bool) -> Result<()> {
        if handle.is_closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let writes = handle.how.purpose != Use::Read;
        let published = if writes { self.publish() } else { Ok(()) };
        let published = handle.check_writes().and(published);
        let closed =
            self.try_change(FileChange::Close { handle: handle.number, clean: clean && published.is_ok() });
        lock(&self.handles).remove(&handle.number);
        lock(&handle.base).take();
        if closed == Ok(Some(FileAnswer::Closed(true))) && handle.has_lock.load(Ordering::Relaxed) {
            let _ = std::fs::remove_file(self.directory.lock_path(lock(&handle.state).episode));
        }
        match writes && clean {
            true => published.and(closed?.map(drop).ok_or_else(|| self.no_server())),
            false => Ok(()),
        }
    }

    /// Also raises the death of another writer, after which this one's patches are passed over.
    pub(super) fn sync(&self, handle: &Handle) -> Result<()> {
        handle.forget_ahead();
        if handle.how.purpose == Use::Read {
            return handle.check();
        }
        self.publish()?;
        self.info(handle).map(drop)
    }

    pub(super) fn info(&self, handle: &Handle) -> Result<FileInfo> {
        self.publish_for(handle.file)?;
        handle.check()?;
        match self.client.ask_file(FileRequest::Inspect(handle.number))? {
            Some(FileAnswer::State(state)) => {
                let info = FileInfo::of(&state, self.stored(&state));
                *lock(&handle.state) = state;
                Ok(info)
            }
            Some(other) => Err(unexpected(&other)),
            None => super::stored_info(&*self.drained(handle)?),
        }
    }

    /// What the directory has of a plain file, unless that is another by now.
    pub(super) fn stored(&self, state: &FileState) -> Option<Stamp> {
        let inode = state.plain?;
        Some(stamp_at(&self.place(&state.name)).ok()??.0).filter(|stamp| stamp.inode == inode)
    }

    pub(super) fn place(&self, path: &FilePath) -> PathBuf {
        self.directory.root().join(path.as_path())
    }

    pub(super) fn alter(&self, handle: &Handle, alteration: Alteration, time: i64) -> Result<()> {
        self.publish_for(handle.file)?;
        handle.check()?;
        let altered = self.change(FileChange::Alter { handle: handle.number, alteration, time });
        handle.forget_ahead();
        altered.map(drop)
    }

    /// Drains what the file holds now, whole or not.
    pub(super) fn hand_over(&self, handle: &Handle) -> Result<PathBuf> {
        self.publish()?;
        handle.check()?;
        let name = match self.try_change(FileChange::Grow { handle: handle.number, forced: true })? {
            Some(FileAnswer::State(state)) => state.name,
            Some(other) => return Err(unexpected(&other)),
            None => return self.drained(handle).map(|_| self.place(&lock(&handle.state).name)),
        };
        self.client.ask_file(FileRequest::Settle(name.clone()))?.ok_or_else(|| self.no_server())?;
        self.info(handle)?;
        // It may have been renamed meanwhile, or set aside.
        if lock(&handle.state).name == name { Ok(self.place(&name)) } else { self.hand_over(handle) }
    }

    pub(super) fn lock_path(&self, handle: &Handle) -> Result<PathBuf> {
        handle.has_lock.store(true, Ordering::Relaxed);
        self.directory.make_lock(lock(&handle.state).episode)
    }
}
