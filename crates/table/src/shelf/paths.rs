//! The names of a shelf's files, and how they are made and found.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use millpond_model::{Error, Result, error};

pub const HEAD: &str = "head";
/// A head that is being written, which makes no shelf yet.
pub const DRAFT: &str = "new";

pub fn of(folder: &Path, id: u64, ending: &str) -> PathBuf {
    folder.join(format!("table-{id}.{ending}"))
}

pub fn segment(folder: &Path, id: u64, number: u64) -> PathBuf {
    of(folder, id, &format!("{number}.log"))
}

pub fn segment_number(ending: &str) -> Option<u64> {
    ending.strip_suffix(".log")?.parse().ok()
}

/// The id and the ending of every shelf's file in the folder.
pub fn list(folder: &Path) -> Result<Vec<(u64, String)>> {
    let parse = |name: &str| {
        let (id, ending) = name.strip_prefix("table-")?.split_once('.')?;
        Some((id.parse().ok()?, ending.to_owned()))
    };
    let names: io::Result<Vec<_>> =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    match names {
        Ok(names) => Ok(names.iter().filter_map(|name| parse(name.to_str()?)).collect()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(cause) => Err(failed("list", folder, cause)),
    }
}

/// Removes those of a shelf's files whose ending is chosen.
pub fn remove_all(folder: &Path, id: u64, chosen: impl Fn(&str) -> bool) -> Result<()> {
    let mut own = list(folder)?.into_iter().filter(|(other, ending)| *other == id && chosen(ending));
    own.try_for_each(|(_, ending)| remove(&of(folder, id, &ending)))
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(failed("remove", path, cause)),
        _ => Ok(()),
    }
}

/// An old file of that name is unlinked and not truncated, since a snapshot may have it mapped.
pub fn create(path: &Path) -> Result<File> {
    remove(path)?;
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path);
    file.map_err(|cause| failed("create", path, cause))
}

/// Opens a file that must exist.
pub fn open(path: &Path) -> Result<File> {
    File::options().read(true).write(true).open(path).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => damaged(path, "it is missing"),
        _ => failed("open", path, cause),
    })
}

pub fn failed(verb: &str, path: &Path, cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    let is_full = matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let error = Error::io(format_args!("cannot {verb} {}", path.display()), cause);
    if is_full { error.advise("make room there") } else { error }
}

pub fn damaged(path: &Path, how: impl std::fmt::Display) -> Error {
    error!(
        Corrupt,
        "{} is damaged: {how}; this copy of the table must be rebuilt from another",
        path.display()
    )
}
