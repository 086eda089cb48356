//! A folder in the store for one command's files, which every host can see.

use std::{
    fs,
    path::{Path, PathBuf},
};

use millpond::{Error, Result, admin};

/// Dropping it removes it.
pub struct Folder(PathBuf);

impl Folder {
    /// Makes the store too, if need be.
    pub fn new(store: &Path) -> Result<Self> {
        let path = admin::create(store)?.join(format!(".millpond/run-{:x}", millpond::nonce()));
        fs::create_dir(&path)
            .map_err(|cause| Error::io(format_args!("cannot make {}", path.display()), cause))?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
