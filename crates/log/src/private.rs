//! Folders and files that only their owner may read. The files appear whole.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
};

/// Leaves a folder that exists as it is, and makes none above it.
pub fn ensure_private_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

/// Leaves a file that exists as it is, so the first of several processes that race makes it.
pub fn create_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    put(path, bytes, |draft| match fs::hard_link(draft, path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    })
}

pub fn replace_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    put(path, bytes, |draft| fs::rename(draft, path))
}

fn put(path: &Path, bytes: &[u8], place: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{:x}", crate::random_id()));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let placed = file.write_all(bytes).and_then(|()| file.sync_all()).and_then(|()| place(&draft));
    let _ = fs::remove_file(&draft);
    placed
}
