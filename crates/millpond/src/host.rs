//! Finds the node's server for a client, and embeds one when the client needs it.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use millpond_client::{Located, Locator};
use millpond_model::{BufferId, Result};
use millpond_server::{Server, Site};

#[derive(Clone)]
pub(crate) struct Host {
    pub site: Site,
    /// The last server that this store started.
    server: Arc<Mutex<Option<Server>>>,
}

impl Host {
    pub fn new(site: Site) -> Self {
        Self { site, server: Arc::default() }
    }

    /// Waits for a server that is stopping. One that other processes still use goes on until this one exits.
    pub fn reap(&self) {
        let stopping =
            self.server.lock().unwrap_or_else(PoisonError::into_inner).take_if(|server| !server.is_running());
        // Its clients have been told why it stopped.
        drop(stopping.map(Server::wait));
    }

    /// Whether a server that has ended left a buffer on this node.
    pub fn has_leftover(&self) -> Result<bool> {
        Ok(self.site.folder()?.is_some_and(|folder| folder.server().is_none() && !folder.has_keeper()))
    }
}

impl Locator for Host {
    fn locate(&self, start: bool, cancelled: &dyn Fn() -> bool) -> Result<Located> {
        let folder = self.site.folder()?;
        if start {
            // The folder is found through the directory, where another store may have taken this one's place.
            self.site.directory.check_current()?;
        }
        if let Some(folder) = folder.clone().filter(|folder| folder.server().is_some()) {
            return Ok(Located::Serving(folder));
        }
        if !start {
            return Ok(if folder.is_some_and(|folder| folder.has_keeper()) {
                Located::Soon
            } else {
                Located::Nowhere
            });
        }
        let Some(server) = Server::start(&self.site, true, cancelled)? else { return Ok(Located::Soon) };
        *self.server.lock().unwrap_or_else(PoisonError::into_inner) = Some(server);
        Ok(self.site.folder()?.map_or(Located::Soon, Located::Serving))
    }

    fn overflow_dir(&self, buffer: BufferId) -> PathBuf {
        self.site.directory.overflow_dir(buffer)
    }

    fn overflow_room(&self) -> u64 {
        rustix::fs::statvfs(self.site.directory.root())
            .map_or(u64::MAX, |room| room.f_bavail.saturating_mul(room.f_frsize))
    }

    fn server_pid(&self) -> Option<u32> {
        Some(self.site.directory.newest_epoch().ok()??.contact?.pid)
    }

    fn describe(&self) -> String {
        self.site.directory.root().display().to_string()
    }
}
