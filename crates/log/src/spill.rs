//! The spill tier's folder. It and the log's folder each have a link to the other, so whoever finds one finds both.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, symlink},
    path::{Path, PathBuf},
    sync::PoisonError,
};

use millpond_model::{Error, Result, units::Size};
use rustix::process::geteuid;

use crate::{FileSystem, Folder, Medium, random_id};

pub(crate) const LINK: &str = "spill";
const BACK_LINK: &str = "owner";
const PREFIX: &str = "millpond-spill-";

/// The tier's size. Without a setting, `servers` share half of what is free on a disk of the node's own.
pub fn spill_bytes(setting: Option<Size>, spill_dir: &Path, servers: u32) -> Result<u64> {
    match (setting, FileSystem::of(spill_dir)) {
        (Some(Size::Bytes(0)), _) | (None, Err(_)) => Ok(0),
        (None, Ok(FileSystem { medium: Medium::Memory | Medium::Network, .. })) => Ok(0),
        (None, Ok(disk)) => Ok(disk.free_bytes / 2 / u64::from(servers)),
        (Some(size), Ok(disk)) => Ok(size.of(disk.free_bytes)),
        (Some(_), Err(cause)) => {
            Err(Error::io(format_args!("cannot use spill_dir {}", spill_dir.display()), cause))
        }
    }
}

fn is_ours(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()))
        && path.symlink_metadata().is_ok_and(|about| about.is_dir() && about.uid() == geteuid().as_raw())
}

impl Folder {
    /// `None` until something has been spilled.
    pub fn spill_folder(&self) -> Option<PathBuf> {
        fs::read_link(self.path().join(LINK)).ok().filter(|path| is_ours(path))
    }

    /// The spill folder, which is made in `spill_dir` if there is none.
    pub fn ensure_spill_folder(&self, spill_dir: &Path) -> Result<PathBuf> {
        let made = self.make_spill_folder(spill_dir).and_then(|()| fs::read_link(self.path().join(LINK)));
        made.map_err(|cause| {
            Error::io(format_args!("cannot make a folder in {}", spill_dir.display()), cause)
        })
    }

    pub(crate) fn make_spill_folder(&self, spill_dir: &Path) -> io::Result<()> {
        let _alone = self.spill_lock().lock().unwrap_or_else(PoisonError::into_inner);
        if self.spill_folder().is_none() {
            let (link, path) =
                (self.path().join(LINK), spill_dir.join(format!("{PREFIX}{:016x}", random_id())));
            let _ = fs::remove_file(&link);
            symlink(&path, link)?;
            fs::create_dir_all(spill_dir)?;
            DirBuilder::new().mode(0o700).create(&path)?;
            symlink(self.path(), path.join(BACK_LINK))?;
        }
        Ok(())
    }

    pub(crate) fn remove_spill_folder(&self) -> Result<()> {
        if let Some(path) = self.spill_folder() {
            fs::remove_dir_all(&path)
                .map_err(|cause| Error::io(format_args!("cannot remove {}", path.display()), cause))?;
        }
        self.remove_file(LINK)
    }

    pub(crate) fn give_spill_folder(&self, heir: &Folder) -> io::Result<()> {
        if let Some(path) = self.spill_folder() {
            symlink(heir.path(), path.join("heir"))
                .and_then(|()| fs::rename(path.join("heir"), path.join(BACK_LINK)))?;
            fs::rename(self.path().join(LINK), heir.path().join(LINK))?;
        }
        Ok(())
    }
}

/// Removes this user's spill folders whose logs are gone, as after a reboot. Nothing can read them.
pub fn remove_orphaned_spills(spill_dir: &Path, path_hash: u64) {
    // On a shared file system they may be other nodes', whose logs cannot be seen from here.
    if !FileSystem::is_local(spill_dir) {
        return;
    }
    let is_orphan = |path: &PathBuf| {
        let owner =
            fs::read_link(path.join(BACK_LINK)).ok().filter(|owner| Folder::is_named_for(owner, path_hash));
        owner.is_some_and(|owner| {
            owner.symlink_metadata().is_err() || fs::read_link(owner.join(LINK)).ok().as_ref() != Some(path)
        })
    };
    let paths = fs::read_dir(spill_dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| is_ours(path) && is_orphan(path)).for_each(|path| drop(fs::remove_dir_all(path)));
}
