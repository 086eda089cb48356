//! The right to serve a folder's log, and to remove it.

use std::{ops::Range, path::PathBuf};

use millpond_model::{Result, ServerId, error};
use rustix::{
    fs::{self, AtFlags, Dir},
    io::Errno,
};

use crate::{
    Folder,
    folder::{LEDGER, LOCK, POOL, SEAT, SOCKET_PREFIX},
    process::ID_END,
    random_id,
};

/// The files of tables begin so. They are part of the log.
const TABLE_PREFIX: &str = "table-";

/// One server's hold on a folder. It ends when this is dropped or the process dies.
#[derive(Debug)]
pub struct Seat {
    folder: Folder,
    bytes: Range<u64>,
}

impl Folder {
    /// `None` if a server of any process, this one included, has the seat, or if the folder was removed.
    pub fn take_seat(&self, server: ServerId) -> Result<Option<Seat>> {
        assert!((1..ID_END).contains(&server.0), "{server:?} is not from random_id");
        let bytes = SEAT..SEAT + server.0;
        if !self.try_lock(bytes.clone())? {
            return Ok(None);
        }
        let seat = Seat { folder: self.clone(), bytes };
        // Only a seat's holder unlinks the lock file, so the answer cannot change from here on.
        if self.is_removed() {
            return Ok(None);
        }
        seat.remove_files(|name| name.starts_with(SOCKET_PREFIX))?;
        Ok(Some(seat))
    }
}

impl Seat {
    pub fn folder(&self) -> &Folder {
        &self.folder
    }

    /// Unlinks the log. Readers that have mapped the pool keep it.
    pub fn discard_log(&self) -> Result<()> {
        // The ledger goes first, so that none ever lacks its pool.
        self.folder.remove_file(LEDGER)?;
        self.folder.remove_file(POOL)?;
        self.remove_files(|name| name.starts_with(TABLE_PREFIX))?;
        self.folder.remove_spill_folder()
    }

    /// Moves the log to a new folder beside this one, and returns that folder's path.
    pub fn set_aside(&self) -> Result<PathBuf> {
        let id = ServerId(random_id());
        let mut path = self.folder.path().as_os_str().to_owned();
        path.push(format!("-aside-{id}"));
        let aside = Folder::create(path.as_ref())?;
        let _seat = (aside.take_seat(id)?)
            .ok_or_else(|| error!(Conflict, "{} is being cleaned; try again", aside.path().display()))?;
        // With links, one folder or the other has the whole log at every moment.
        let tables =
            self.names()?.into_iter().filter(|name| name.starts_with(TABLE_PREFIX)).collect::<Vec<_>>();
        for name in tables.iter().map(String::as_str).chain([POOL, LEDGER]) {
            match fs::linkat(self.folder.dir(), name, aside.dir(), name, AtFlags::empty()) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(cause) => return Err(self.folder.error("set aside", name, cause)),
            }
        }
        self.folder
            .give_spill_folder(&aside)
            .map_err(|cause| self.folder.error("set aside", "spill", cause))?;
        self.discard_log()?;
        Ok(path.into())
    }

    pub fn remove_folder(self) -> Result<()> {
        if self.folder.is_removed() {
            return Ok(());
        }
        self.discard_log()?;
        self.remove_files(|name| name != LOCK)?;
        // From here on a newcomer may make a new lock file, and the folder is then the newcomer's.
        self.folder.remove_file(LOCK)?;
        match fs::rmdir(self.folder.path()) {
            Ok(()) | Err(Errno::NOENT | Errno::NOTEMPTY | Errno::EXIST) => Ok(()),
            Err(cause) => Err(self.folder.error("remove", "", cause)),
        }
    }

    fn remove_files(&self, chosen: impl Fn(&str) -> bool) -> Result<()> {
        self.names()?.iter().filter(|name| chosen(name)).try_for_each(|name| self.folder.remove_file(name))
    }

    fn names(&self) -> Result<Vec<String>> {
        let (failed, mut names) = (|cause| self.folder.error("list", "", cause), Vec::new());
        for entry in Dir::read_from(self.folder.dir()).map_err(failed)? {
            let name = entry.map_err(failed)?.file_name().to_str().map(str::to_owned);
            names.extend(name.ok().filter(|name| name != "." && name != ".."));
        }
        Ok(names)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.folder.unlock(self.bytes.clone());
    }
}
