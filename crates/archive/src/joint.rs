//! The outcome of a transaction that stores share: the name of one folder in the first store's directory.
//!
//! It goes from `ID.open` to `ID.committed` to nothing, or from `ID.open` straight to nothing, which is an abort.
//! Each move is a rename, so of a commit and an abort just one succeeds, and the folder is never made again.

use std::path::{Path, PathBuf};

use millpond_model::{Result, error};
use millpond_protocol::{
    deal::{Partners, Stance, Verdict},
    journal::Contents,
};

use crate::{
    Directory,
    fs::{Fs, FsExt, IoResult, is_absent, is_taken},
};

const OPEN: &str = "open";
const COMMITTED: &str = "committed";
const OVER: &str = "over";

impl<F: Fs> Directory<F> {
    /// In the first store, before any store hears of the transaction. A power loss that undoes this aborts it.
    pub fn open_joint(&self, id: u64) -> Result<()> {
        self.check_current()?;
        self.fs.ensure_dir(&self.layout.joints())?;
        let folder = self.joint(id, OPEN);
        self.fs.make_dir(&folder).cannot("create", &folder)
    }

    fn joint(&self, id: u64, state: &str) -> PathBuf {
        self.layout.joints().join(format!("{id:016x}.{state}"))
    }

    /// `None` if its path no longer holds that store.
    fn partner(&self, partners: &Partners, position: usize) -> Result<Option<Self>> {
        let (id, path) = &partners.stores[position];
        let path = if position == partners.position { self.root() } else { Path::new(path) };
        Ok(Self::open(self.fs.clone(), path)?.filter(|found| found.id() == *id))
    }

    /// Says where this store stands, and returns the outcome so far, which no power loss changes.
    pub fn consult(&self, partners: &Partners, stance: Stance) -> Result<Verdict> {
        let gone = || {
            let path = Path::new(&partners.stores[0].1).display();
            error!(NotFound, "the store {path}, which holds its outcome, has been moved, removed or replaced")
        };
        let first = self.partner(partners, 0)?.ok_or_else(gone)?;
        let [open, committed, over] = [OPEN, COMMITTED, OVER].map(|state| first.joint(partners.id, state));
        let fs = &self.fs;
        match stance {
            Stance::Preparing => {}
            Stance::GiveUp => fs.shift(&open, &over)?,
            Stance::Ready => {
                self.sign(&open, "ready", partners)?;
                if self.unsigned(&open, "ready", partners)?.is_empty() {
                    fs.shift(&open, &committed)?;
                }
            }
            Stance::Done => {
                self.sign(&committed, "done", partners)?;
                // This store may now forget the transaction, and so not sign again.
                fs.sync(&committed).if_present().cannot("sync", &committed)?;
                let mut others = self.unsigned(&committed, "done", partners)?.into_iter();
                if others.all(|position| self.is_replaced(partners, position)) {
                    fs.shift(&committed, &over)?;
                }
            }
        }
        if fs.exists(&open)? {
            let mut beats = Vec::new();
            for position in self.unsigned(&open, "ready", partners)? {
                let epoch = self
                    .partner(partners, position)?
                    .map(|other| other.newest_epoch())
                    .transpose()?
                    .flatten();
                beats.extend(epoch.into_iter().flat_map(|epoch| [epoch.number, epoch.heartbeat]));
            }
            return Ok(Verdict::Open {
                pulse: beats.into_iter().fold(0, |all: u64, one| all.rotate_left(17) ^ one),
            });
        }
        let verdict = if fs.exists(&committed)? { Verdict::Committed } else { Verdict::Over };
        // Whoever renamed it may have died before syncing.
        fs.sync(&first.layout.joints()).if_present().cannot("sync", &first.layout.joints())?;
        fs.flush(&first.layout.hidden())?;
        // What was not found may only have been out of reach.
        self.partner(partners, 0)?.ok_or_else(gone)?;
        let _ = fs.remove_tree(&over);
        Ok(verdict)
    }

    /// A store that is merely not there may be on a file system that is not mounted.
    fn is_replaced(&self, partners: &Partners, position: usize) -> bool {
        let (id, path) = &partners.stores[position];
        let has_parent = Path::new(path).parent().is_some_and(|parent| self.fs.exists(parent) == Ok(true));
        has_parent
            && Self::open(self.fs.clone(), Path::new(path))
                .is_ok_and(|found| found.is_none_or(|own| own.id() != *id))
    }

    fn sign(&self, folder: &Path, word: &str, partners: &Partners) -> Result<()> {
        let path = folder.join(format!("{word}-{}", partners.position));
        match self.fs.write_new(&path, &[]) {
            Err(cause) if is_taken(&cause) || is_absent(&cause) => Ok(()),
            signed => signed.cannot("write", &path),
        }
    }

    fn unsigned(&self, folder: &Path, word: &str, partners: &Partners) -> Result<Vec<usize>> {
        let names = self.fs.names(folder)?;
        Ok((0..partners.stores.len())
            .filter(|position| !names.contains(&format!("{word}-{position}")))
            .collect())
    }

    /// Aborts those that this store can no longer prepare, since its servers' buffers are gone.
    pub fn sweep_joints(&self, contents: &Contents) {
        for name in self.fs.names(&self.layout.joints()).unwrap_or_default() {
            let Some((id, OPEN | OVER)) = name.split_once('.') else { continue };
            if let Some(id) = u64::from_str_radix(id, 16).ok().filter(|id| !contents.joints.contains_key(id))
            {
                let over = self.joint(id, OVER);
                let _ = self.fs.shift(&self.joint(id, OPEN), &over).and_then(|()| self.fs.remove_tree(&over));
            }
        }
    }
}
