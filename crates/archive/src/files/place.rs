//! Carrying out a filing, under the rules of [`crate::batch`].

use std::{
    collections::BTreeSet,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use millpond_model::Result;
use millpond_protocol::file::{Attributes, Filing, Placed, Stamp};

use super::staged_file;
use crate::{
    FileKind, Stat,
    fs::{Fs, FsExt, IoResult},
    layout::Layout,
};

fn is_as_found(stat: Stat, placed: &Placed) -> bool {
    let attributes = Attributes { size: stat.bytes, mode: 0, modified: stat.modified as i64 };
    stat.kind == FileKind::File && placed.guard.admits(placed.found, Stamp { inode: stat.inode, attributes })
}

/// Whether the user has done something to a place that no later try would get past.
fn is_refusal(cause: &std::io::Error) -> bool {
    use ErrorKind::{CrossesDevices, IsADirectory, NotADirectory, NotFound, PermissionDenied};
    matches!(cause.kind(), CrossesDevices | IsADirectory | NotADirectory | NotFound | PermissionDenied)
}

fn sync_folders(fs: &impl Fs, places: Vec<PathBuf>) -> Result<()> {
    for folder in places.iter().filter_map(|place| place.parent()).collect::<BTreeSet<_>>() {
        fs.sync(folder)
            .or_else(|cause| if is_refusal(&cause) { Ok(()) } else { Err(cause) })
            .cannot("sync", folder)?;
    }
    Ok(())
}

/// Moves the versions into their places, or aside if those have changed since the drain looked.
pub(crate) fn place(fs: &impl Fs, layout: &Layout, batch: &Path, filing: &Filing) -> Result<()> {
    let mut places = Vec::new();
    for (index, placed) in filing.places.iter().enumerate() {
        let Some(version) = placed.version else { continue };
        let (staged, place) = (batch.join(staged_file(index)), layout.file(&placed.path));
        let aside = layout.file(&version.aside(&placed.path));
        let is_free = |stat: Option<Stat>| stat.is_none_or(|stat| is_as_found(stat, placed));
        if placed.obstacle.is_none() && fs.exists(&staged)? && fs.find(&place).is_ok_and(is_free) {
            match fs.rename(&staged, &place) {
                // A rename between two links to one file leaves both.
                Ok(()) => drop(fs.remove_file(&staged)),
                Err(cause) if is_refusal(&cause) => {}
                Err(cause) => return Err(cause).cannot("write", &place),
            }
        }
        if fs.exists(&staged)? {
            fs.ensure_dir(aside.parent().expect("it is in a folder"))?;
            fs.flush(&layout.hidden())?;
            fs.shift(&staged, &aside)?;
        }
        places.extend([place, aside]);
    }
    sync_folders(fs, places)
}

/// After [`place`], so that an old file leaves only when its successor is there.
pub(crate) fn remove(fs: &impl Fs, layout: &Layout, batch: &Path, filing: &Filing) -> Result<()> {
    let mut places = Vec::new();
    for (index, placed) in filing.places.iter().enumerate() {
        if placed.version.is_some() || placed.obstacle.is_some() {
            continue;
        }
        let (place, bin) = (layout.file(&placed.path), batch.join(format!("old-file-{index}")));
        let is_ours = |stat: Option<Stat>| stat.is_some_and(|stat| is_as_found(stat, placed));
        if fs.find(&place).is_ok_and(is_ours) && !fs.exists(&bin)? {
            let moved = fs.rename(&place, &bin);
            moved
                .or_else(|cause| if is_refusal(&cause) { Ok(()) } else { Err(cause) })
                .cannot("remove", &place)?;
        }
        places.push(place);
    }
    sync_folders(fs, places)
}
