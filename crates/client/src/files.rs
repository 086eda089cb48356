//! Files: requests about them, writing their ranges into patches, and reading their runs.

use std::time::Instant;

use millpond_log::ArrayView;
use millpond_model::{ClientId, DType, ErrorKind, Result};
use millpond_protocol::{
    file::{FileAnswer, FileMap, FileRequest},
    message::{Answer, Request},
    session::Layout,
};

use crate::{
    Client, Transaction,
    read::{DAMAGED_TRIES_MAX, RETRY_DELAY},
    transaction::copy,
    unexpected,
};

/// How the tries at one read have gone.
#[derive(Default)]
pub struct Tries {
    failed_at: Option<Instant>,
    damaged: u32,
}

impl Client {
    pub fn id(&self) -> Result<ClientId> {
        Ok(self.shared.enter()?.session.id())
    }

    /// `None` if there is no server.
    pub fn ask_file(&self, request: FileRequest) -> Result<Option<FileAnswer>> {
        match self.request(Request::File(Box::new(request)))? {
            Some((Answer::File(answer), _)) => Ok(Some(answer)),
            Some((other, _)) => Err(unexpected(&other)),
            None => Ok(None),
        }
    }

    /// Sends a request and does not wait for it.
    pub fn post_file(&self, request: FileRequest) {
        if let Ok(mut state) = self.shared.enter() {
            state.session.post(Request::File(Box::new(request)));
            self.shared.flush(&mut state);
        }
    }

    /// Reads the runs of a handle's map into `out`, which begins at `start`. Every byte is verified.
    /// False if the caller should try again with a new map, since its patches may have drained or moved.
    pub fn read_runs(
        &self,
        (handle, map): (u64, &FileMap),
        start: u64,
        out: &mut [u8],
        tries: &mut Tries,
    ) -> Result<bool> {
        if map.runs.is_empty() {
            return Ok(true);
        }
        let found = self.pin(map.records.clone())?;
        let mut reader = self.reader(&found)?;
        let read = reader.read_runs(&map.runs, &found.origins, start, out);
        if reader.found_damage {
            self.request(Request::DoubtFile(handle))?;
            tries.damaged += 1;
        }
        let Err(error) = read else { return Ok(true) };
        let failed_for =
            tries.failed_at.replace(tries.failed_at.unwrap_or_else(Instant::now)).map(|at| at.elapsed());
        match (error.kind(), failed_for) {
            (ErrorKind::Corrupt, _) if tries.damaged < DAMAGED_TRIES_MAX => {}
            (ErrorKind::Unavailable, None) => {}
            (ErrorKind::Unavailable, Some(time)) if time / 3 < self.shared.failure_timeout => {
                std::thread::sleep(RETRY_DELAY)
            }
            _ => return Err(error),
        }
        Ok(false)
    }

    pub fn begin_patch(&self) -> Result<Transaction> {
        self.open_draft(|| "a write to files".to_owned(), |session, _| session.begin_patch(None))?
    }
}

impl Transaction {
    /// The patch of a general transaction.
    pub fn begin_patch(&self) -> Result<Self> {
        self.client
            .open_draft(|| "a write to files".to_owned(), |session, _| session.begin_patch(Some(self.id)))?
    }

    /// Calls `declared` once the range has its place among the others, and before the copy. A failure after that
    /// aborts the patch, which would else have a hole.
    pub fn put_range(&self, name: &str, at: u64, bytes: &[u8], declared: impl FnOnce()) -> Result<()> {
        let array = ArrayView::from_bytes(bytes, DType::UInt8, &[bytes.len() as u64])?;
        let (shared, mut block) = (&self.client.shared, self.declare(name, &array, Layout::range(&[at]))?);
        declared();
        let copied = copy(shared, self.attachment.as_deref(), &mut block, &array, shared.interrupt);
        let mut state = shared.enter()?;
        copied.clone().err().into_iter().for_each(|error| state.session.fail(self.id, error));
        self.conclude(&mut state, block);
        copied
    }

    /// The same if it takes no wait and no descriptor. Nobody may commit the patch meanwhile.
    pub fn try_put_range(&self, name: &str, at: u64, bytes: &[u8]) -> bool {
        let (shared, len) = (&self.client.shared, bytes.len() as u64);
        let Ok(mut state) = shared.enter() else { return false };
        let has_pool =
            if state.session.writes_own_pool() { shared.has_own_pool() } else { self.attachment.is_some() };
        let Some((block, slot)) = has_pool.then(|| state.session.try_range(self.id, name, at, len)).flatten()
        else {
            return false;
        };
        drop(state);
        let (pool, to) = shared.resolve(self.attachment.as_deref(), slot.to).expect("it has the pool");
        pool.warm(to);
        pool.write_range(to, bytes);
        // What this has to say to the server goes with the commit at the latest.
        shared.state().session.conclude(block);
        true
    }
}
