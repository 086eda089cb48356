//! What must hold before a record is journaled, since afterwards there is no way back.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use millpond_model::{Error, Result, bail, error, names};
use millpond_protocol::journal::{Change, Contents};

use crate::{
    Directory, FileKind,
    fs::{Fs, FsExt, IoResult},
    layout::ZARR_JSON,
    zarr,
};

pub(crate) fn check<F: Fs>(
    directory: &Directory<F>,
    contents: &Contents,
    changes: &[Change],
    gate: &Path,
) -> Result<()> {
    check_sense(contents, changes)?;
    let Directory { fs, layout, .. } = directory;
    let device = fs.stat(gate).cannot("examine", gate)?.device;
    let mut checked = BTreeSet::new();
    for change in changes {
        match change {
            Change::Mark(_)
            | Change::MarkStep(..)
            | Change::Joint(..)
            | Change::Discard(_)
            | Change::Death(_)
            | Change::Files(_)
            | Change::HasFiles => {}
            // What would keep it from its place should abort it now, while that is possible.
            Change::Prepare(step) => {
                check_stream(directory, &step.stream, contents.streams.contains_key(&step.stream), device)?;
                let is_ours = contents
                    .streams
                    .get(&step.stream)
                    .is_some_and(|own| own.steps.contains_key(&step.number));
                if !is_ours && fs.exists(&layout.step(step))? {
                    return Err(in_the_way(step, &layout.step(step)).at_step(step.number));
                }
            }
            Change::Stream { name, .. } => {
                if !contents.streams.contains_key(name) && checked.insert(name) {
                    check_stream(directory, name, false, device)?;
                }
            }
            Change::Publish { step, .. } => {
                if checked.insert(&step.stream) {
                    check_stream(
                        directory,
                        &step.stream,
                        contents.streams.contains_key(&step.stream),
                        device,
                    )?;
                }
                if fs.exists(&layout.step(step))? {
                    return Err(in_the_way(step, &layout.step(step)).at_step(step.number));
                }
            }
            Change::Retract { step, .. } => {
                // Moving a folder to another parent changes the folder too.
                if is_folder(fs, &layout.step(step))? {
                    check_writable(fs, &layout.stream(&step.stream))?;
                    check_writable(fs, &layout.step(step))?;
                }
            }
            Change::Table(name, entry) => {
                names::check_table(name)?;
                if entry.is_some() {
                    directory.check_table_place(name, contents)?;
                }
                check_writable(fs, layout.root())?;
            }
            Change::RemoveStream { name } => {
                if is_folder(fs, &layout.stream(name))? {
                    check_writable(fs, layout.root())?;
                    check_writable(fs, &layout.stream(name))?;
                }
            }
        }
    }
    Ok(())
}

/// Carrying out a record twice is harmless only if it touches each step's place once.
fn check_sense(contents: &Contents, changes: &[Change]) -> Result<()> {
    let mut touched = BTreeSet::new();
    let mut step_counts = BTreeMap::new();
    for change in changes {
        let Some(stream) = change.stream() else { continue };
        names::check_stream(stream)?;
        let steps = contents.streams.get(stream).map(|stream| &stream.steps);
        let count = step_counts.entry(stream).or_insert(steps.map_or(0, BTreeMap::len));
        match change {
            Change::Publish { step, .. } | Change::Retract { step, .. }
                if !touched.insert((stream, step.number)) =>
            {
                bail!(Invalid, "one journal record changes {step} twice")
            }
            Change::Publish { step, .. } if steps.is_some_and(|steps| steps.contains_key(&step.number)) => {
                bail!(Invalid, "cannot publish {step}: the directory has it already")
            }
            Change::Publish { step, prepared: true, .. } if !contents.prepared.contains(step) => {
                bail!(Invalid, "cannot publish {step}: it has not been prepared")
            }
            Change::Retract { step, .. } if !contents.has(step) => {
                bail!(Invalid, "cannot retract {step}: the directory does not have commit {}", step.serial)
            }
            Change::RemoveStream { .. } if *count > 0 => {
                bail!(Invalid, "cannot remove the stream {stream:?}: it still has steps")
            }
            Change::Publish { .. } => *count += 1,
            Change::Retract { .. } => *count -= 1,
            _ => {}
        }
    }
    Ok(())
}

impl<F: Fs> Directory<F> {
    /// An error if the table's file would replace something of the user's.
    pub fn check_table_place(&self, name: &str, contents: &Contents) -> Result<()> {
        let place = self.layout.table(name);
        match self.fs.find(&place)? {
            Some(stat) if stat.kind != FileKind::File || !contents.tables.contains_key(name) => {
                Err(in_the_way(format_args!("the table {name:?}"), &place))
            }
            _ => Ok(()),
        }
    }
}

/// A stream may share a folder with a user's files, but not with a user's Zarr group or array.
fn check_stream<F: Fs>(directory: &Directory<F>, name: &str, known: bool, device: u64) -> Result<()> {
    let Directory { fs, layout, .. } = directory;
    let folder = layout.stream(name);
    let Some(stat) = fs.find(&folder)? else { return check_writable(fs, layout.root()) };
    let stream = format_args!("the stream {name:?}");
    if stat.kind != FileKind::Folder {
        return Err(in_the_way(stream, &folder));
    }
    if stat.device != device {
        let folder = folder.display();
        bail!(
            Invalid,
            "cannot write {stream}: {folder} is on another file system than the rest of the store"
        );
    }
    let metadata = folder.join(ZARR_JSON);
    if !known && fs.exists(&metadata)? && !zarr::is_plain_group(fs, &metadata)? {
        return Err(in_the_way(stream, &metadata));
    }
    check_writable(fs, &folder)
}

pub(crate) fn is_folder(fs: &impl Fs, path: &Path) -> Result<bool> {
    Ok(fs.find(path)?.is_some_and(|stat| stat.kind == FileKind::Folder))
}

fn check_writable(fs: &impl Fs, folder: &Path) -> Result<()> {
    fs.check_writable(folder).cannot("change", folder)
}

pub(crate) fn in_the_way(what: impl std::fmt::Display, path: &Path) -> Error {
    error!(
        Exists,
        "cannot write {what}: {} exists and is not part of this store; move it away",
        path.display()
    )
}
