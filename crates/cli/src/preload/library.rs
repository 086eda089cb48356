//! Where a preload library is, and a path from which every node can load it.

use std::{
    env, fs, io,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use millpond::{Error, Result};
use millpond_model::{bail, error};
use rustix::fs::StatVfsMountFlags;

pub const POSIX: &str = "libmillpond_posix.so";
pub const RANK: &str = "libmillpond_rank.so";
pub const MPI: &str = "libmillpond_mpi.so";
pub const ALL: [&str; 3] = [POSIX, RANK, MPI];

/// Beside this code, as in cargo's target folder and the Python package, or in the `lib` of its prefix.
pub fn find(name: &str) -> Result<PathBuf> {
    find_among(name, &[name, &format!("../lib/{name}")])
}

/// The first of `places` that exists. They are relative to the folder of this code.
pub fn find_among(what: &str, places: &[&str]) -> Result<PathBuf> {
    let code = this_code().map_err(|cause| Error::io(format_args!("cannot look for {what}"), cause))?;
    let beside = code.parent().unwrap_or(&code);
    let whole = |place: &&str| match place.strip_prefix("../") {
        Some(place) => beside.with_file_name(place),
        None => beside.join(place),
    };
    let paths: Vec<_> = places.iter().map(whole).collect();
    paths.iter().find(|path| path.exists()).cloned().ok_or_else(|| {
        let paths: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        error!(NotFound, "{what} is not at {}", paths.join(" or "))
            .advise("`make install` and `pip install .` both install it with the command")
    })
}

pub fn cache() -> Option<PathBuf> {
    let given = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(given.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("millpond"))
}

/// The file that this function was loaded from. Under Python that is not the executable.
fn this_code() -> io::Result<PathBuf> {
    let address = this_code as *const () as usize;
    let file_if_here = |line: &[u8]| {
        let (start, rest) = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(rest, 16).ok()?;
        let path = &line[line.iter().position(|&byte| byte == b'/')?..];
        range.contains(&address).then(|| std::ffi::OsStr::from_bytes(path).into())
    };
    let maps = fs::read("/proc/self/maps")?;
    maps.split(|&byte| byte == b'\n').find_map(file_if_here).ok_or(io::ErrorKind::NotFound.into())
}

/// Every node sees the store's file system, so the library is loaded from there. Failing that, a home is
/// more often shared than an installation is.
pub fn for_all_nodes(installed: &Path, root: &Path) -> Result<PathBuf> {
    let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
    if can_be_listed(installed) && device(installed) == device(root) {
        return Ok(installed.into());
    }
    let folders = [Some(root.join(".millpond/preload")), cache()];
    let mut folders = folders.into_iter().flatten().filter(|folder| can_be_listed(folder));
    match folders.find_map(|folder| copy_into(&folder, installed).ok()) {
        Some(copy) => Ok(copy),
        None if can_be_listed(installed) => Ok(installed.into()),
        None => bail!(
            Invalid,
            "LD_PRELOAD cannot name {}, and there is no place for a copy; set XDG_CACHE_HOME to a folder that \
             all nodes see, with no space, colon or $ in its path",
            installed.display()
        ),
    }
}

/// `LD_PRELOAD` has no quoting.
fn can_be_listed(path: &Path) -> bool {
    path.is_absolute() && !path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte))
}

/// One copy for each user and build, which stays, since other jobs may be loading it.
fn copy_into(folder: &Path, installed: &Path) -> io::Result<PathBuf> {
    let (source, uid) = (installed.metadata()?, rustix::process::geteuid().as_raw());
    let folder = folder.join(format!("{uid}-{:x}-{:x}", source.len(), source.mtime()));
    fs::create_dir_all(&folder)?;
    if rustix::fs::statvfs(&folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return fs::remove_dir(&folder).and(Err(io::ErrorKind::PermissionDenied.into()));
    }
    let (copy, bytes) = (folder.join(installed.file_name().unwrap_or_default()), fs::read(installed)?);
    if !fs::read(&copy).is_ok_and(|found| found == bytes) {
        let draft = folder.join(format!("draft-{:x}", millpond::nonce()));
        fs::write(&draft, bytes)
            .and_then(|()| fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)))
            .and_then(|()| fs::rename(&draft, &copy))
            .inspect_err(|_| drop(fs::remove_file(&draft)))?;
    }
    Ok(copy)
}
