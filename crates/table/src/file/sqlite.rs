//! Opens SQLite's files without locks, and puts its errors in Millpond's terms.

use std::{fmt::Write, os::unix::ffi::OsStrExt, path::Path};

use millpond_model::{Error, ErrorKind, Result, bail};
use rusqlite::{Connection, ErrorCode, OpenFlags};

/// SQLite's limit, which applies after symbolic links are resolved.
const PATH_BYTES_MAX: usize = 504;

/// The file must exist, and be empty.
pub fn open_to_write(path: &Path) -> Result<Connection> {
    open(path, "nolock=1", OpenFlags::SQLITE_OPEN_READ_WRITE)
}

pub fn open_to_read(path: &Path) -> Result<Connection> {
    open(path, "immutable=1", OpenFlags::SQLITE_OPEN_READ_ONLY)
}

fn open(path: &Path, option: &str, access: OpenFlags) -> Result<Connection> {
    // An absolute path is also never one of SQLite's special names, such as ":memory:".
    let path = path.canonicalize().map_err(|cause| Error::io("it cannot be found", cause))?;
    let bytes = path.as_os_str().as_bytes();
    if bytes.len() > PATH_BYTES_MAX {
        bail!(
            Invalid,
            "its full path has {} bytes, and SQLite's limit is {PATH_BYTES_MAX}; \
            use a shorter directory or name",
            bytes.len()
        );
    }
    let escaped = bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "%{byte:02x}");
        text
    });
    let flags = access | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    Connection::open_with_flags(format!("file:{escaped}?{option}"), flags).map_err(|cause| {
        // SQLite does not pass on the system's reason.
        std::fs::File::open(&path)
            .map_or_else(|cause| Error::io("it cannot be opened", cause), |_| failure(cause))
    })
}

/// Millpond's statements fit every sound file, so whatever the machine did not cause is the file's fault.
pub fn failure(cause: rusqlite::Error) -> Error {
    let kind = match cause.sqlite_error_code() {
        Some(ErrorCode::DiskFull | ErrorCode::OutOfMemory) => ErrorKind::Full,
        Some(ErrorCode::PermissionDenied | ErrorCode::ReadOnly) => ErrorKind::Denied,
        Some(ErrorCode::SystemIoFailure | ErrorCode::CannotOpen) => ErrorKind::Unavailable,
        _ => ErrorKind::Corrupt,
    };
    match cause {
        // Its own text would have the whole statement.
        rusqlite::Error::SqlInputError { msg, .. } => Error::new(kind, msg),
        cause => Error::new(kind, cause.to_string()),
    }
}
