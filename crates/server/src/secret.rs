//! The secret that a store's servers and remote clients share. Each user has their own, which only they can read.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use millpond_model::{Error, Result, bail};
use millpond_net::{Key, random_bytes};
use millpond_protocol::codec;

use crate::site::uid;

/// With `create`, the first of several processes that race makes it.
pub(crate) fn key(root: &Path, create: bool) -> Result<Key> {
    let path = root.join(".millpond").join(format!("secret-{}", uid()));
    let failed = |cause| Error::io(format_args!("cannot use the secret {}", path.display()), cause);
    if create && path.symlink_metadata().is_err() {
        let draft = path.with_extension(format!("{:x}", millpond_log::random_id()));
        let make = || {
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
            file.write_all(&random_bytes()?).and_then(|()| file.sync_all())?;
            fs::hard_link(&draft, &path).or_else(|cause| {
                if cause.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(cause) }
            })
        };
        let made = make();
        let _ = fs::remove_file(&draft);
        made.map_err(failed)?;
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
    Ok(Key::new(&secret, codec::VERSION))
}
