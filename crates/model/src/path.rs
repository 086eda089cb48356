//! The names of files. They become paths in the directory, so each is checked when it is made or decoded.

use std::{
    ffi::OsStr,
    fmt,
    os::unix::ffi::OsStrExt,
    path::{Component, Path},
};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    Error, Result, Serial, bail,
    names::{NAME_BYTES_MAX, shorten},
};

pub(crate) const PATH_BYTES_MAX: usize = 4095;
const HIDDEN: &str = ".millpond";
const PARTIAL: &str = ".millpond/partial/";
const UNLINKED: &str = ".millpond/open/";

/// A path from the store's directory that cannot leave it. The default is that directory.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "ByteBuf", into = "ByteBuf")]
pub struct FilePath(Vec<u8>);

impl FilePath {
    pub fn new(path: &Path) -> Result<Self> {
        let mut parts = Vec::new();
        for component in path.components() {
            match component {
                Component::CurDir => {}
                Component::Normal(part) if part.len() > NAME_BYTES_MAX => {
                    let path = shorten(&path.to_string_lossy());
                    bail!(Invalid, "a part of the file name {path:?} has over {NAME_BYTES_MAX} bytes")
                }
                Component::Normal(part) if part.as_bytes().contains(&0) => {
                    bail!(Invalid, "the file name {path:?} holds a NUL character")
                }
                Component::Normal(part) => parts.push(part.as_bytes()),
                _ => bail!(Invalid, "the file name {path:?} leaves the store's directory"),
            }
        }
        let bytes = parts.join(&b'/');
        if bytes.len() > PATH_BYTES_MAX {
            bail!(Invalid, "a file name has {} bytes; the limit is {PATH_BYTES_MAX}", bytes.len());
        }
        Ok(Self(bytes))
    }

    /// An error unless a program may give a file this name.
    pub fn check_usable(&self) -> Result<()> {
        if self.0.is_empty() {
            bail!(Invalid, "the file name is empty");
        } else if self.as_path().starts_with(HIDDEN) {
            bail!(Invalid, "the file name {self} is inside {HIDDEN}, which the directory's format uses");
        }
        Ok(())
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Where a version of this file is kept that must not take its place.
    pub fn aside(&self, version: Serial) -> Self {
        let leaf = self.as_path().file_name().unwrap_or_default().to_string_lossy();
        Self(format!("{PARTIAL}{}.{version}", &leaf[..leaf.floor_char_boundary(200)]).into())
    }

    /// The name of a file that has been removed while it is open.
    pub fn unlinked(file: Serial) -> Self {
        Self(format!("{UNLINKED}{file}").into())
    }

    pub fn is_unlinked(&self) -> bool {
        self.0.starts_with(UNLINKED.as_bytes())
    }

    pub fn is_hidden(&self) -> bool {
        self.as_path().starts_with(HIDDEN)
    }

    /// Its path from `folder`, if it is that or lies below it.
    pub fn below(&self, folder: &Self) -> Option<&Path> {
        self.as_path().strip_prefix(folder.as_path()).ok()
    }
}

impl TryFrom<ByteBuf> for FilePath {
    type Error = Error;

    fn try_from(bytes: ByteBuf) -> Result<Self> {
        Self::new(Path::new(OsStr::from_bytes(&bytes)))
    }
}

impl From<FilePath> for ByteBuf {
    fn from(path: FilePath) -> Self {
        path.0.into()
    }
}

impl fmt::Display for FilePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.as_path())
    }
}

impl fmt::Debug for FilePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_inside_the_directory() {
        let path = |text: &str| FilePath::new(Path::new(text));
        assert_eq!(path("./a//b/").unwrap().as_bytes(), b"a/b");
        for bad in ["..", "a/../b", "/a", "a\0", &"x".repeat(256), &"x/".repeat(2049)] {
            assert!(path(bad).is_err(), "{bad:?}");
            assert!(FilePath::try_from(ByteBuf::from(bad.as_bytes())).is_err());
        }
        for own in ["", ".millpond", ".millpond/format"] {
            assert!(path(own).unwrap().check_usable().is_err(), "{own:?}");
        }
        assert_eq!(path("ab/c").unwrap().below(&path("a").unwrap()), None);
    }
}
