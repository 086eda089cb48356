//! Draining files. A version is written in the batch and renamed into its place, unless its base is changed in place.

mod place;
mod stage;
mod write;

use std::{
    fs::Metadata,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use millpond_model::{Result, Serial};
use millpond_protocol::file::{Attributes, FileMap, Stamp};
pub(crate) use place::{place, remove};
use rustix::fs::OFlags;

use crate::{
    Directory,
    fs::{FsExt, IoResult},
};

/// Parts of files in a batch, by their paths from the staging folders.
pub type Domains = Vec<(PathBuf, FileMap)>;

/// Where a drain gets the bytes of files from.
pub trait FileSource {
    /// Reads the runs into `out`, which begins at the first of them.
    fn read(&mut self, map: &FileMap, out: &mut [u8]) -> Result<()>;
    /// Has other servers begin [`Directory::fill_files`]. Returns what they have not taken.
    fn share_out(&mut self, domains: Domains) -> Domains;
    /// Waits for them. Returns the files that one of them has not finished, and so may still be writing.
    fn gather(&mut self) -> Vec<PathBuf>;
    /// A number that no other try at a drain has.
    fn tag(&mut self) -> u64;
}

/// Where the version for the filing's place at `index` waits in its batch.
pub fn staged_file(index: usize) -> String {
    format!("file-{index}")
}

pub fn stamp_of(metadata: &Metadata) -> Stamp {
    let modified = metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec());
    let attributes = Attributes { size: metadata.len(), mode: metadata.mode() & 0o7777, modified };
    Stamp { inode: metadata.ino(), attributes }
}

/// What is at a path now, which a network file system may not have in its cache. A final link is not followed.
pub fn stamp_at(path: &Path) -> io::Result<Option<(Stamp, Metadata)>> {
    use rustix::fs::{AtFlags, StatxFlags, statx};
    let Some(found) = open_past_libc(path, OFlags::PATH | OFlags::NOFOLLOW).if_present()? else {
        return Ok(None);
    };
    let _ = statx(&found, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS);
    found.metadata().map(|metadata| Some((stamp_of(&metadata), metadata)))
}

/// Opens the directory's version of a file to read.
pub fn open_stored(path: &Path) -> io::Result<std::fs::File> {
    open_past_libc(path, OFlags::RDONLY)
}

/// In a program that also has the preload library, libc would give the buffer's version.
fn open_past_libc(path: &Path, flags: OFlags) -> io::Result<std::fs::File> {
    Ok(rustix::fs::open(path, flags | OFlags::CLOEXEC, rustix::fs::Mode::empty())?.into())
}

impl Directory {
    /// The empty file that those lock who have a buffered file open in this episode. It may not exist.
    pub fn lock_path(&self, episode: Serial) -> PathBuf {
        let [_, locks] = self.layout.transient();
        locks.join(episode.to_string())
    }

    pub fn make_lock(&self, episode: Serial) -> Result<PathBuf> {
        let path = self.lock_path(episode);
        self.fs.ensure_dir(path.parent().expect("it is in a folder"))?;
        std::fs::File::options().create(true).append(true).open(&path).cannot("create", &path)?;
        Ok(path)
    }
}
