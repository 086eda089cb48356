//! Files on the model's disk. They never change in place: a new one takes the place of one that grows.

use std::path::Path;

use millpond_archive::{Fs, model::ModelFs};
use millpond_model::{Error, FilePath, Result, bail, error};
use millpond_protocol::file::{Attributes, Base, Content, FileMap, Order, Placed, Stamp, Version};

use super::Shared;
use crate::{Point, Probe, World};

fn failed(cause: std::io::Error) -> Error {
    Error::io("cannot write a file", cause)
}

fn stamp(fs: &ModelFs, path: &Path) -> Result<Option<Stamp>> {
    let stat = match fs.stat(path) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        stat => stat.map_err(failed)?,
    };
    let attributes = Attributes { size: stat.bytes, mode: 0, modified: stat.modified as i64 };
    Ok(Some(Stamp { inode: stat.inode, attributes }))
}

impl World {
    /// With its bytes.
    pub(crate) fn stored_file(&self, path: &FilePath) -> Option<(Stamp, Vec<u8>)> {
        let (disk, path) = (self.disk.borrow(), self.root().join(path.as_path()));
        stamp(&disk, &path).ok()?.zip(crate::check::read_file(&disk, &path))
    }

    /// All of a file, as a machine reads it. `Conflict` if the directory has another base.
    pub(crate) fn assemble_file(
        &self,
        machine: usize,
        size: u64,
        base: Option<&Base>,
        map: &FileMap,
    ) -> Result<Vec<u8>> {
        let mut bytes = match base.map(|base| (base, self.stored_file(&base.path))) {
            None => Vec::new(),
            Some((base, Some((stamp, bytes)))) if stamp == base.stamp => bytes,
            Some((base, _)) => bail!(Conflict, "the directory does not have {base:?}"),
        };
        bytes.truncate(map.base_bytes as usize);
        bytes.resize(size as usize, 0);
        let records: Vec<_> =
            map.records.iter().map(|own| self.fetch(machine, own, &mut false)).collect::<Result<_>>()?;
        for run in &map.runs {
            let [at, from, len] = [run.at, run.from_byte, run.len].map(|bytes| bytes as usize);
            bytes[at..at + len].copy_from_slice(&records[run.record][from..from + len]);
        }
        Ok(bytes)
    }
}

impl Shared {
    /// `unreadable` is set if a patch cannot be had.
    pub(super) fn write_files(
        &self,
        batch: &Path,
        orders: &[Order],
        unreadable: &mut bool,
    ) -> Result<Vec<Placed>> {
        let (world, fs) = (&self.process.world, self.process.fs(|| Some(Point::Draining)));
        let place = |(index, order): (usize, &Order)| {
            let staged = batch.join(millpond_archive::staged_file(index));
            let write = |Content { file, edited, attributes, base, map, in_place }: &Content| {
                let bytes =
                    world.assemble_file(self.process.machine.index, attributes.size, base.as_ref(), map);
                let bytes = bytes.inspect_err(|_| *unreadable = true)?;
                match base
                    .as_ref()
                    .filter(|base| map.runs.is_empty() && base.stamp.attributes.size == attributes.size)
                {
                    Some(base) if map.base_bytes == attributes.size => {
                        world.probe_if(base.path != order.path, Probe::DrainedFileRenamed);
                        fs.link(&world.root().join(base.path.as_path()), &staged)
                    }
                    _ => fs.write_new(&staged, &bytes).and_then(|()| fs.sync(&staged)),
                }
                .map_err(failed)?;
                world.probe_if(in_place.is_some() && !map.runs.is_empty(), Probe::FileGrew);
                let stamp = stamp(&fs, &staged)?.ok_or_else(|| error!(Conflict, "its batch has gone"))?;
                Ok(Version { file: *file, edited: *edited, stamp })
            };
            let version = order.content.as_ref().map(write).transpose()?;
            let found = stamp(&fs, &world.root().join(order.path.as_path()))?;
            let is_changed = found.is_some_and(|found| !order.guard.admits(order.expected, found));
            let obstacle = is_changed.then(|| format!("it is {found:?}, and not {:?}", order.expected));
            Ok(Placed { path: order.path.clone(), found, guard: order.guard, version, obstacle })
        };
        orders.iter().enumerate().map(place).collect()
    }
}
