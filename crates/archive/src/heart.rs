//! An epoch's folder: its contact, and the heartbeat that shows its server to be alive.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use millpond_model::{Result, ServerId, bail};
use millpond_protocol::journal::{Contact, EpochState};

use crate::{
    Directory, Disk,
    fs::{ATTEMPTS_MAX, Fs, FsExt, IoResult},
    layout::number_in,
    sealed,
};

const CONTACT: &str = "contact";
// These end in the server's id, so that a server cannot touch an equal epoch of a store that replaced its own.
const BEATING: &str = "heartbeat-";
const ENDED: &str = "ended-";

/// Advances an epoch's heartbeat, from any thread.
#[derive(Clone, Debug)]
pub struct Heart<F: Fs = Disk> {
    directory: Directory<F>,
    epoch: u64,
    server: ServerId,
    count: Arc<AtomicU64>,
}

impl<F: Fs> Heart<F> {
    pub(crate) fn new(directory: Directory<F>, contact: &Contact) -> Self {
        Self { directory, epoch: contact.epoch, server: contact.card.server, count: Arc::default() }
    }

    /// Advances the counter, in place, so that it needs no free space. False if the epoch is over: it
    /// has ended, a newer one exists, or the store is gone or replaced.
    pub fn beat(&self) -> Result<bool> {
        let path = self.directory.layout.epoch(self.epoch).join(format!("{BEATING}{}", self.server));
        let text = counter_text(self.count.fetch_add(1, Ordering::Relaxed) + 1);
        let written = self.directory.fs.overwrite(&path, text.as_bytes()).if_present();
        if newest_number(&self.directory)? != Some(self.epoch) {
            return Ok(false);
        }
        Ok(written.cannot("write", &path)?.is_some())
    }

    pub(crate) fn stop(&self) -> Result<()> {
        let folder = self.directory.layout.epoch(self.epoch);
        let named = |prefix| folder.join(format!("{prefix}{}", self.server));
        self.directory.fs.shift(&named(BEATING), &named(ENDED))
    }
}

fn counter_text(count: u64) -> String {
    format!("{count:020}\n")
}

/// Makes a folder that becomes an epoch by being renamed.
pub(crate) fn prepare(fs: &impl Fs, folder: &Path, contact: &Contact) -> Result<()> {
    fs.make_dir(folder).cannot("create", folder)?;
    let heartbeat = folder.join(format!("{BEATING}{}", contact.card.server));
    fs.write_new(&heartbeat, counter_text(0).as_bytes()).cannot("write", &heartbeat)?;
    fs.write_synced(&folder.join(CONTACT), &sealed::seal("the server's contact", contact)?)?;
    fs.flush(folder)
}

pub(crate) fn numbers<F: Fs>(directory: &Directory<F>) -> Result<Vec<u64>> {
    Ok(directory.fs.names(&directory.layout.epochs())?.iter().filter_map(|name| number_in(name)).collect())
}

pub(crate) fn newest_number<F: Fs>(directory: &Directory<F>) -> Result<Option<u64>> {
    Ok(numbers(directory)?.into_iter().max())
}

pub(crate) fn newest_state<F: Fs>(directory: &Directory<F>) -> Result<Option<EpochState>> {
    let fs = &directory.fs;
    for _ in 0..ATTEMPTS_MAX {
        let Some(number) = newest_number(directory)? else { return Ok(None) };
        let folder = directory.layout.epoch(number);
        let contact = sealed::read(fs, &folder.join(CONTACT)).ok().flatten();
        let mut state = EpochState { number, contact, heartbeat: 0, ended: false };
        let mut steady = true;
        for name in
            fs.names(&folder)?.iter().filter(|name| name.starts_with(BEATING) || name.starts_with(ENDED))
        {
            state.ended |= name.starts_with(ENDED);
            match fs.read_file(&folder.join(name), 64)? {
                Some(text) => state.heartbeat = String::from_utf8_lossy(&text).trim().parse().unwrap_or(0),
                None => steady = false,
            }
        }
        if steady && newest_number(directory)? == Some(number) {
            return Ok(Some(state));
        }
    }
    bail!(Unavailable, "the servers of {} keep replacing each other; try again", directory.root().display())
}
