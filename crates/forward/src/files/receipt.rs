//! What a store has had of one file from one other store.

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use millpond::FileInfo;
use millpond_model::{Error, Result, StoreId};
use millpond_protocol::codec;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::{OWN_PREFIX, Version};

/// It is stored before the file takes its name, so after any crash it lists whatever copy is there.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Receipt {
    /// The last version that reached the directory.
    pub drained: Option<Version>,
    /// Those that have taken the name since, or were about to.
    pub later: Vec<Version>,
}

impl Receipt {
    pub fn path(root: &Path, source: StoreId, name: &Path) -> PathBuf {
        let hash = hex::encode(&digest(&SHA256, name.as_os_str().as_bytes()).as_ref()[..16]);
        root.join(OWN_PREFIX).join("received").join(format!("{source}-{hash}"))
    }

    pub fn load(path: &Path) -> Result<Self> {
        match fs::read(path) {
            Ok(bytes) => codec::decode(&format!("the receipt {}", path.display()), &bytes),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(cause) => Err(Error::io(format_args!("cannot read {}", path.display()), cause)),
        }
    }

    pub fn store(&self, path: &Path) -> Result<()> {
        let folder = path.parent().expect("it lies in the store");
        fs::create_dir_all(folder)
            .and_then(|()| millpond_log::replace_private(path, &codec::encode(self)))
            .and_then(|()| fs::File::open(folder)?.sync_all())
            .map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))
    }

    pub fn lists(&self, copy: &FileInfo) -> bool {
        !copy.writing && self.drained.iter().chain(&self.later).any(|version| version.is_copied_in(copy))
    }
}
