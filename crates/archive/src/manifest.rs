//! The file `.millpond` in a step's folder: which commit it is, what it holds, and every file's checksum.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use millpond_model::{Dims, Result, StepKey, StepMeta, bail, byte_count, names};
use serde::{Deserialize, Serialize};

use crate::{
    Fs,
    grid::{CHUNK_BYTES_MAX, Grid},
    layout::HIDDEN,
    sealed,
};

/// A chunk has a checksum for each span of this size, so that a small read need not fetch all of it.
pub(crate) const SPAN_BYTES: u64 = 512 << 10;
/// The `crc32c` codec's checksum at the end of a chunk's file.
pub(crate) const TRAILER_BYTES: u64 = 4;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub step: StepKey,
    pub meta: Arc<StepMeta>,
    /// The `zarr.json` of each group. The step's own has the name "".
    pub groups: BTreeMap<String, FileSum>,
    /// One for each variable.
    pub arrays: Vec<Array>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileSum {
    pub bytes: u64,
    pub crc32c: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Array {
    pub metadata: FileSum,
    pub chunk_shape: Dims,
    /// Ascending. A chunk that is not listed has no file and holds only the fill value.
    pub chunks: Vec<Chunk>,
}

/// The checksums of one chunk's file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub(crate) index: u64,
    pub(crate) crc32c: u32,
    pub(crate) spans: Vec<u32>,
}

impl FileSum {
    pub fn of(bytes: &[u8]) -> Self {
        Self { bytes: bytes.len() as u64, crc32c: sealed::crc32c(bytes) }
    }
}

impl Manifest {
    /// `Corrupt` unless the folder holds this very commit.
    pub fn read(fs: &impl Fs, folder: &Path, step: &StepKey) -> Result<Self> {
        let path = folder.join(HIDDEN);
        let manifest: Self = sealed::read(fs, &path)?.ok_or_else(|| sealed::missing(&path))?;
        if manifest.step != *step {
            let found = &manifest.step;
            bail!(Corrupt, "{} is of commit {} ({found}), not {}", path.display(), found.serial, step.serial);
        }
        manifest.check().map_err(|error| sealed::damaged(&path, error))?;
        Ok(manifest)
    }

    pub fn grid(&self, variable: usize) -> Grid<'_> {
        Grid { shape: &self.meta.variables[variable].shape, chunk: &self.arrays[variable].chunk_shape }
    }

    /// Without the trailer.
    pub fn chunk_bytes(&self, variable: usize) -> u64 {
        self.grid(variable).chunk_elements() * self.meta.variables[variable].dtype.size() as u64
    }

    /// Each folder of the step, with its `zarr.json` and, for an array, its variable.
    pub fn nodes(&self) -> impl Iterator<Item = (&str, FileSum, Option<usize>)> {
        let groups = self.groups.iter().map(|(name, sum)| (name.as_str(), *sum, None));
        let arrays = self.meta.variables.iter().zip(&self.arrays).enumerate();
        groups.chain(arrays.map(|(i, (variable, array))| (variable.name.as_str(), array.metadata, Some(i))))
    }

    /// A variable's chunks, with the names of their files.
    pub fn chunks(&self, variable: usize) -> impl Iterator<Item = (String, &Chunk)> {
        self.arrays[variable].chunks.iter().map(move |chunk| (self.grid(variable).key(chunk.index), chunk))
    }

    /// All that the reader relies on.
    fn check(&self) -> Result<()> {
        self.meta.check()?;
        if self.arrays.len() != self.meta.variables.len() || !self.groups.keys().eq(groups(&self.meta)) {
            bail!(Corrupt, "its files are not those of its variables");
        }
        for (index, (variable, array)) in self.meta.variables.iter().zip(&self.arrays).enumerate() {
            let shaped = array.chunk_shape.len() == variable.shape.len()
                && (1..=CHUNK_BYTES_MAX).contains(&byte_count(variable.dtype, &array.chunk_shape)?);
            let listed = || {
                let (count, spans) = (self.grid(index).count(), self.chunk_bytes(index).div_ceil(SPAN_BYTES));
                array.chunks.is_sorted_by(|a, b| a.index < b.index)
                    && array
                        .chunks
                        .iter()
                        .all(|chunk| chunk.index < count && chunk.spans.len() as u64 == spans)
                    && (variable.fill.is_some() || array.chunks.len() as u64 == count)
            };
            if !shaped || !listed() {
                bail!(Corrupt, "the chunks of {:?} do not fit its shape", variable.name);
            }
        }
        Ok(())
    }
}

/// The step's groups, each before those inside it.
pub(crate) fn groups(meta: &StepMeta) -> BTreeSet<&str> {
    meta.variables.iter().flat_map(|variable| names::groups_of(&variable.name)).chain([""]).collect()
}
