//! What one process has open and under way in a store's files, and its requests about them.

use std::{
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    sync::{Arc, Condvar, Mutex, OnceLock},
    thread::JoinHandle,
};

use millpond_archive::Directory;
use millpond_client::Client;
use millpond_log::lock;
use millpond_model::{Error, Result, error};
use millpond_protocol::file::{FileAnswer, FileChange, FileRequest};

use super::{handle::Handle, outbox::Outbox};

pub(crate) struct Desk {
    pub(super) client: Client,
    pub(super) directory: Directory,
    device: OnceLock<u64>,
    /// Held during a change, since the catalog remembers one outcome for each client. It counts the handles.
    pub(super) changing: Mutex<u64>,
    pub(super) handles: Mutex<BTreeMap<u64, Arc<Handle>>>,
    pub(super) outbox: Mutex<Outbox>,
    /// Wakes the thread that publishes in the background.
    pub(super) alarm: Condvar,
    pub(super) publisher: Mutex<Option<JoinHandle<()>>>,
}

impl Desk {
    pub fn new(client: Client, directory: Directory) -> Arc<Self> {
        let (device, changing, handles, outbox, alarm, publisher) = Default::default();
        Arc::new(Self { client, directory, device, changing, handles, outbox, alarm, publisher })
    }

    /// Closes the files that are still open, or abandons them.
    pub fn shut(&self, clean: bool) -> Result<()> {
        let closed: Vec<_> = self.open_handles().iter().map(|handle| self.close(handle, clean)).collect();
        self.stop_publishing();
        closed.into_iter().collect()
    }

    /// Of the store's file system.
    pub(super) fn device(&self) -> Result<u64> {
        let root = self.directory.root();
        match self.device.get() {
            Some(&device) => Ok(device),
            None => match std::fs::metadata(root) {
                Ok(metadata) => Ok(*self.device.get_or_init(|| metadata.dev())),
                Err(cause) => Err(Error::io(root.display(), cause)),
            },
        }
    }

    pub(super) fn open_handles(&self) -> Vec<Arc<Handle>> {
        lock(&self.handles).values().cloned().collect()
    }

    /// `None` if the servers have stopped.
    pub(super) fn try_change(&self, change: FileChange) -> Result<Option<FileAnswer>> {
        let _turn = lock(&self.changing);
        // A handle that the program does not have must not stay open.
        let undoing = match change {
            FileChange::Open { handle, .. } => Some(FileChange::Close { handle, clean: false }),
            FileChange::Close { .. } => Some(change.clone()),
            _ => None,
        };
        self.client.ask_file(FileRequest::Change(change)).inspect_err(|error| {
            let is_unknown =
                matches!(error.kind(), crate::ErrorKind::Interrupted | crate::ErrorKind::Unavailable);
            let undoing = undoing.filter(|_| is_unknown).map(FileRequest::Change);
            undoing.into_iter().for_each(|undoing| self.client.post_file(undoing));
        })
    }

    pub(super) fn change(&self, change: FileChange) -> Result<FileAnswer> {
        self.try_change(change)?.ok_or_else(|| self.no_server())
    }

    pub(super) fn no_server(&self) -> Error {
        let root = self.directory.root().display();
        let lost = || {
            error!(Unavailable, "no server of {root} answers; `millpond recover` brings back what they held")
        };
        self.client.search_failure().unwrap_or_else(lost)
    }
}

pub(super) fn unexpected(answer: &FileAnswer) -> Error {
    crate::access::unexpected(&millpond_protocol::message::Answer::File(answer.clone()))
}
