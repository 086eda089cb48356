//! Where a receiver lets a file go.

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use millpond_model::{Error, Result, bail};

use super::{is_of_streams, is_own};

/// The folders and files in `taken` are those of its streams and tables.
pub(super) fn check_name(name: &Path, taken: &[String]) -> Result<()> {
    let bytes = name.as_os_str().as_bytes();
    let is_odd = |part: &[u8]| matches!(part, b"" | b"." | b"..") || part.contains(&0);
    if bytes.split(|&byte| byte == b'/').any(is_odd) || name.iter().any(is_own) {
        bail!(Invalid, "that is no name for a file inside the receiving store");
    }
    if name.iter().next().is_some_and(|first| is_of_streams(first, taken)) {
        bail!(Exists, "that name belongs to a stream or table of the receiving store");
    }
    Ok(())
}

/// Makes the folders on the way to `name`. A symbolic link is in the way, since it might lead anywhere.
pub(super) fn make_way(root: &Path, name: &Path) -> Result<()> {
    let mut path = PathBuf::new();
    for part in name {
        path.push(part);
        let (whole, is_folder) = (root.join(&path), path != name);
        let made = if is_folder { fs::create_dir(&whole) } else { Ok(()) };
        match whole.symlink_metadata() {
            Ok(found) if found.is_dir() && is_folder || found.is_file() && !is_folder => {}
            Ok(_) => bail!(
                Exists,
                "{path:?} in the receiving store is no plain {}; remove that, or receive into another store",
                if is_folder { "folder" } else { "file" }
            ),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !is_folder => {}
            Err(cause) => {
                return Err(Error::io(
                    format_args!("the receiver cannot make {path:?}"),
                    made.err().unwrap_or(cause),
                ));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_leaves_the_store_or_enters_its_own_folder() {
        let is_admitted = |name: &str| check_name(Path::new(name), &["heat".into()]).is_ok();
        for name in ["f", "a/b/..c", "a/heat", "a/zarr.json", "$(x) \n"] {
            assert!(is_admitted(name), "{name:?}");
        }
        let outside = ["", ".", "..", "../f", "a/../../f", "/f", "a/", "a\0"];
        let own = [".millpond", "./.millpond/f", "a/.millpond/f", ".millpond-1", "heat/0/f", "zarr.json"];
        for name in outside.into_iter().chain(own) {
            assert!(!is_admitted(name), "{name:?}");
        }
    }
}
