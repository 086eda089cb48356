//! Tries what Millpond does in a folder, in a scratch folder that is removed again.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{fd::AsRawFd, unix::net::UnixListener},
    path::Path,
};

use rustix::{
    fs::{FlockOperation, fcntl_lock},
    process::{Resource, getrlimit},
};

/// What is tried, in words, and the try. It is given the scratch folder, with a file in it.
pub type Deed = (&'static str, fn(&Path) -> io::Result<()>);

const FILE: &str = "file";

pub const LINK: Deed = ("make a hard link", |folder| fs::hard_link(folder.join(FILE), folder.join("link")));
pub const SYMLINK: Deed =
    ("make a symbolic link", |folder| std::os::unix::fs::symlink(FILE, folder.join("symlink")));
pub const RENAME: Deed = ("rename a folder", |folder| {
    fs::create_dir(folder.join("old")).and_then(|()| fs::rename(folder.join("old"), folder.join("new")))
});
pub const LOCK: Deed = ("lock a file", |folder| {
    Ok(fcntl_lock(
        File::options().write(true).open(folder.join(FILE))?,
        FlockOperation::NonBlockingLockExclusive,
    )?)
});
/// By way of /proc as a server does, so that the folder's path may be of any length.
pub const SOCKET: Deed = ("make a socket by way of /proc", |folder| {
    let folder = File::open(folder)?;
    UnixListener::bind(format!("/proc/thread-self/fd/{}/socket", folder.as_raw_fd())).map(drop)
});
const WRITE: Deed = ("write a file", |folder| {
    // A write beyond `ulimit -f` would end this process.
    let len = getrlimit(Resource::Fsize).current.map_or(4096, |limit| limit.min(4096));
    let mut file = File::create_new(folder.join(FILE))?;
    file.write_all(&vec![1; len as usize]).and_then(|()| file.sync_all())
});

/// The folder itself, or the one in which it would be made.
pub fn nearest(folder: &Path) -> &Path {
    folder.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(".".as_ref())
}

/// The error says what failed, and where.
pub fn run(folder: &Path, deeds: &[Deed]) -> Result<(), String> {
    let parent = nearest(folder);
    let failed = |deed: &str, cause: io::Error| format!("cannot {deed} in {}: {cause}", parent.display());
    let scratch = parent.join(format!(".millpond-doctor-{:x}", millpond_log::random_id()));
    fs::create_dir(&scratch).map_err(|cause| failed("make a folder", cause))?;
    let tried = [WRITE]
        .iter()
        .chain(deeds)
        .try_for_each(|(deed, run)| run(&scratch).map_err(|cause| failed(deed, cause)));
    tried.and(fs::remove_dir_all(&scratch).map_err(|cause| failed("remove a folder", cause)))
}
