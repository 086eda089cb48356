//! The secret that a store's servers and remote clients share. Each user has their own, which only they can read.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::Path,
};

use millpond_model::{Error, Result, bail};
use millpond_net::{Key, random_bytes};
use millpond_protocol::codec;

use crate::site::uid;

pub(crate) fn key(secret: &[u8]) -> Key {
    Key::new(secret, codec::VERSION)
}

/// With `create`, the first of several processes that race makes it.
pub(crate) fn read(root: &Path, create: bool) -> Result<Vec<u8>> {
    let path = root.join(".millpond").join(format!("secret-{}", uid()));
    let failed = |cause| Error::io(format_args!("cannot use the secret {}", path.display()), cause);
    if create && path.symlink_metadata().is_err() {
        random_bytes().and_then(|bytes| millpond_log::create_private(&path, &bytes)).map_err(failed)?;
    }
    let (file, mut secret) = (File::open(&path).map_err(failed)?, Vec::new());
    let about = file.metadata().map_err(failed)?;
    file.take(64).read_to_end(&mut secret).map_err(failed)?;
    if secret.len() != 32 || about.uid() != uid() {
        bail!(
            Denied,
            "the secret {} is damaged or not this user's; remove it while no server runs",
            path.display()
        );
    }
    // A copy of the store may have lost the mode.
    if about.mode() & 0o077 != 0 && create {
        fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).map_err(failed)?;
    }
    Ok(secret)
}
