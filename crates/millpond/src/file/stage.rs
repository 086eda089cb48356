//! Loading files of the directory into the buffer.

use std::path::PathBuf;

use millpond_archive::stamp_of;
use millpond_log::lock;
use millpond_model::{Error, FilePath, Result, bail};
use millpond_protocol::file::{Opening, Use};

use super::{read::read_stored, resolve, store::open_stored};
use crate::Store;

const STAGING_BYTES: usize = 4 << 20;

impl Store {
    /// Copies files of the directory, and those in folders, into the buffer. Returns how many, and their bytes.
    pub(crate) fn stage(&self, names: &[PathBuf]) -> Result<(u64, u64)> {
        let mut left: Vec<_> =
            names.iter().map(|name| resolve(&self.access, name, true)).collect::<Result<_>>()?;
        let (mut count, mut bytes) = (0, 0);
        while let Some(path) = left.pop() {
            let place = self.path().join(path.as_path());
            let failed = |cause| Error::io(format_args!("cannot stage {}", place.display()), cause);
            if place.is_dir() {
                for entry in std::fs::read_dir(&place).map_err(failed)? {
                    let entry = entry.map_err(failed)?;
                    let inner = FilePath::new(&path.as_path().join(entry.file_name()))?;
                    let kind = entry.file_type().map_err(failed)?;
                    left.extend(
                        Some(inner).filter(|inner| !inner.is_hidden() && (kind.is_dir() || kind.is_file())),
                    );
                }
            } else {
                bytes += self
                    .stage_file(&path)
                    .map_err(|error| error.context(format_args!("cannot stage {path}")))?;
                count += 1;
            }
        }
        Ok((count, bytes))
    }

    fn stage_file(&self, path: &FilePath) -> Result<u64> {
        self.access.settle(path)?;
        let (desk, how) = (self.access.desk()?, Opening { purpose: Use::Stage, ..Opening::default() });
        let handle = self.access.open_file(path, how, true)??;
        let copy = || {
            let state = lock(&handle.state).clone();
            let (stored, mut buffer, mut done) = (open_stored(&desk.place(path))?, vec![0; STAGING_BYTES], 0);
            let is_unchanged = || {
                let stamp = stored.metadata().map(|metadata| stamp_of(&metadata));
                stamp.is_ok_and(|stamp| {
                    Some(stamp.inode) == state.plain && stamp.attributes == state.attributes
                })
            };
            loop {
                let len = read_stored(&stored, &mut buffer, done)?;
                if !is_unchanged() {
                    bail!(Conflict, "it is being changed");
                } else if len == 0 {
                    return Ok(done);
                }
                desk.write(&handle, &buffer[..len], Some(done))?;
                done += len as u64;
            }
        };
        let copied = copy();
        desk.close(&handle, true).and(copied)
    }
}
