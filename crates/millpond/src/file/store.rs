//! A store's calls on files.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::OsString,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use millpond_archive::stamp_at;
use millpond_model::{Error, ErrorKind, FilePath, Result, bail};
use millpond_protocol::message::Role;

use super::{File, FileInfo, FileOptions, Inner, names::Sight, resolve};
use crate::{Store, replay};

impl Store {
    /// Opens a file as `fopen` would. Its name is relative to the store's directory, and its folder must exist.
    pub fn file(&self, name: impl AsRef<Path>, mode: &str) -> Result<File> {
        self.file_with(name, &FileOptions::from_mode(mode)?)
    }

    pub fn file_with(&self, name: impl AsRef<Path>, options: &FileOptions) -> Result<File> {
        let name = name.as_ref();
        let _call = replay::unrepeatable(format_args!("file({name:?})"));
        let open = || {
            let path = self.file_path(name, true, options.changes())?;
            match self.access.open_file(&path, options.opening(), options.read)? {
                Ok(handle) => Ok(Inner::Buffered(handle)),
                Err(reason) if options.changes() => Err(reason),
                Err(_) => open_stored(&self.path().join(path.as_path())).map(Inner::Stored),
            }
        };
        let inner = open().map_err(|error| error.context(format_args!("cannot open {name:?}")))?;
        Ok(File::new(&self.access, name, options, inner))
    }

    fn file_path(&self, name: &Path, follow: bool, changes: bool) -> Result<FilePath> {
        self.check_open()?;
        let path = resolve(&self.access, name, follow)?;
        path.check_usable()?;
        if changes {
            self.writer()?.attach(Role::Writer)?;
        }
        Ok(path)
    }

    /// `None` if there is no regular file of that name, in the buffer or in the directory.
    pub fn file_info(&self, name: impl AsRef<Path>) -> Result<Option<FileInfo>> {
        let _call = replay::unrepeatable(format_args!("file_info()"));
        let path = self.file_path(name.as_ref(), true, false)?;
        match self.access.look(&path)? {
            Sight::Buffered(info) => Ok(Some(info)),
            Sight::Absent => Ok(None),
            Sight::Directory => info_at(&self.path().join(path.as_path())),
        }
    }

    /// The regular files in one folder, sorted. `""` is the store's directory.
    pub fn files(&self, folder: impl AsRef<Path>) -> Result<Vec<(OsString, FileInfo)>> {
        self.check_open()?;
        let _call = replay::unrepeatable(format_args!("files()"));
        let folder = resolve(&self.access, folder.as_ref(), true)?;
        let mut all: BTreeMap<_, _> = self.access.list_files(&folder)?.into_iter().collect();
        let place = self.path().join(folder.as_path());
        let failed = |cause| Error::io(format_args!("cannot list {}", place.display()), cause);
        for entry in std::fs::read_dir(&place).map_err(failed)? {
            let entry = entry.map_err(failed)?;
            if let Entry::Vacant(slot) = all.entry(entry.file_name()) {
                slot.insert(info_at(&entry.path())?);
            }
        }
        Ok(all.into_iter().filter_map(|(name, info)| Some((name, info?))).collect())
    }

    /// Replaces any file of the new name, in one step whatever crashes. What the file holds now counts as whole.
    pub fn rename_file(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (from.as_ref(), to.as_ref());
        let _call = replay::unrepeatable(format_args!("rename_file()"));
        let rename = || {
            self.access.rename_file(
                &self.file_path(from, false, true)?,
                &self.file_path(to, false, true)?,
                true,
            )?
        };
        rename().map_err(|error| error.context(format_args!("cannot rename {from:?} to {to:?}")))
    }

    /// It leaves the directory only after the files that were closed before have arrived there.
    pub fn remove_file(&self, name: impl AsRef<Path>) -> Result<()> {
        let name = name.as_ref();
        let _call = replay::unrepeatable(format_args!("remove_file()"));
        let remove = || self.access.remove_file(&self.file_path(name, false, true)?)?;
        remove().map_err(|error| error.context(format_args!("cannot remove {name:?}")))
    }
}

pub(super) fn open_stored(place: &Path) -> Result<std::fs::File> {
    let failed = |cause| Error::io(place.display(), cause);
    // Opening a named pipe would otherwise wait for a writer.
    let no_wait = rustix::fs::OFlags::NONBLOCK.bits() as i32;
    let file = std::fs::File::options().read(true).custom_flags(no_wait).open(place).map_err(failed)?;
    if !file.metadata().map_err(failed)?.is_file() {
        bail!(Invalid, "it is no regular file");
    }
    Ok(file)
}

fn info_at(place: &Path) -> Result<Option<FileInfo>> {
    match stamp_at(place)
        .map_err(|cause| Error::io(format_args!("cannot examine {}", place.display()), cause))
    {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => {
            Ok(found?.filter(|(_, metadata)| metadata.is_file()).map(|(stamp, _)| FileInfo::stored(stamp)))
        }
    }
}
