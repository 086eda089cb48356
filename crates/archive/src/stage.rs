//! Writing steps into a staging folder.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use millpond_model::{Attrs, Region, Result, StepKey, StepMeta, VariableMeta};

use crate::{
    fs::{Fs, FsExt, IoResult},
    grid::{Grid, choose_chunk},
    layout::{HIDDEN, ZARR_JSON},
    manifest::{self, Array, Chunk, FileSum, Manifest, SPAN_BYTES, TRAILER_BYTES},
    sealed, zarr,
};

/// Where a drain gets its steps from.
pub trait StepSource {
    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>>;
    /// Fills all of `out` with a box of a variable, dense and in C order, holes included.
    fn read(&mut self, step: &StepKey, variable: usize, region: &Region, out: &mut [u8]) -> Result<()>;
}

/// Writes everything first and syncs it afterwards, so that the device works meanwhile and small files
/// share the file system's commits.
pub(crate) struct Stager<'a, F> {
    fs: &'a F,
    unsynced: Vec<PathBuf>,
    chunk: Vec<u8>,
}

impl<'a, F: Fs> Stager<'a, F> {
    pub fn new(fs: &'a F) -> Self {
        Self { fs, unsynced: Vec::new(), chunk: Vec::new() }
    }

    pub fn make_dir(&mut self, path: PathBuf) -> Result<()> {
        self.fs.make_dir(&path).cannot("create", &path)?;
        self.unsynced.push(path);
        Ok(())
    }

    fn write(&mut self, path: PathBuf, bytes: &[u8]) -> Result<()> {
        self.fs.write_new(&path, bytes).cannot("write", &path)?;
        self.unsynced.push(path);
        Ok(())
    }

    pub fn sync(self) -> Result<()> {
        // The newest first: its commit takes all the others' with it.
        self.unsynced.iter().rev().try_for_each(|path| self.fs.flush(path))
    }

    pub fn write_step(&mut self, folder: &Path, step: &StepKey, source: &mut dyn StepSource) -> Result<()> {
        let meta = source.meta(step)?;
        manifest::check_meta(&meta).map_err(|error| error.context(step).at_step(step.number))?;
        let groups = manifest::groups(&meta);
        groups.iter().try_for_each(|group| self.make_dir(folder.join(group)))?;

        let no_attrs = Attrs::new();
        let inner = groups.iter().filter(|group| !group.is_empty());
        let mut members: BTreeMap<&str, String> =
            inner.map(|&group| (group, zarr::group(&no_attrs, std::iter::empty()))).collect();
        let mut arrays = Vec::new();
        for (index, variable) in meta.variables.iter().enumerate() {
            let folder = folder.join(&variable.name);
            self.make_dir(folder.clone())?;
            let chunk_shape = choose_chunk(variable);
            let text = zarr::array(variable, &chunk_shape);
            self.write(folder.join(ZARR_JSON), text.as_bytes())?;
            let grid = Grid { shape: &variable.shape, chunk: &chunk_shape };
            let mut read = |region: &Region, out: &mut [u8]| source.read(step, index, region, out);
            let chunks = self.write_chunks(&folder, variable, grid, &mut read)?;
            arrays.push(Array { metadata: FileSum::of(text.as_bytes()), chunk_shape, chunks });
            members.insert(&variable.name, text);
        }

        let mut sums = BTreeMap::new();
        for group in groups {
            let (prefix, attrs) = if group.is_empty() {
                (String::new(), &meta.attrs)
            } else {
                (format!("{group}/"), &no_attrs)
            };
            let below = members
                .range(prefix.as_str()..)
                .map_while(|(name, text)| Some((name.strip_prefix(&prefix)?, text.as_str())));
            let text = zarr::group(attrs, below);
            self.write(folder.join(group).join(ZARR_JSON), text.as_bytes())?;
            sums.insert(group.to_owned(), FileSum::of(text.as_bytes()));
        }
        // Last, so that a file which is newer than the manifest has been changed since.
        let manifest = Manifest { step: step.clone(), meta: meta.clone(), groups: sums, arrays };
        self.write(folder.join(HIDDEN), &sealed::seal(&format!("the metadata of {step}"), &manifest)?)
    }

    fn write_chunks(
        &mut self,
        folder: &Path,
        variable: &VariableMeta,
        grid: Grid,
        read: &mut dyn FnMut(&Region, &mut [u8]) -> Result<()>,
    ) -> Result<Vec<Chunk>> {
        let size = variable.dtype.size();
        let bytes = grid.chunk_elements() as usize * size;
        let file_bytes = bytes + TRAILER_BYTES as usize;
        let whole = Region::whole(&variable.shape);
        let mut buffer = std::mem::take(&mut self.chunk);
        let mut chunks = Vec::new();
        for index in grid.written(variable) {
            if buffer.len() < file_bytes {
                buffer = vec![0; file_bytes];
            }
            let (data, trailer) = buffer[..file_bytes].split_at_mut(bytes);
            let padded = grid.region(index);
            let inside = padded.intersect(&whole).expect("every chunk of the grid holds an element");
            read(&inside, &mut data[..inside.elements() as usize * size])?;
            pad(data, &inside, &padded, size);

            let mut digest = sealed::crc32c_digest();
            let sum_span = |span| {
                digest.update(span);
                sealed::crc32c(span)
            };
            let spans = data.chunks(SPAN_BYTES as usize).map(sum_span).collect();
            let crc32c = digest.finalize() as u32;
            trailer.copy_from_slice(&crc32c.to_le_bytes());
            self.write(folder.join(grid.key(index)), &buffer[..file_bytes])?;
            chunks.push(Chunk { index, crc32c, spans });
        }
        self.chunk = buffer;
        Ok(chunks)
    }
}

/// Spreads the dense elements of `inside`, which are at the start of `data`, over the whole chunk. The
/// rest becomes zeros, so that no earlier chunk's bytes reach the file.
fn pad(data: &mut [u8], inside: &Region, padded: &Region, size: usize) {
    let dense_bytes = inside.elements() as usize * size;
    if inside.runs(padded).nth(1).is_none() {
        return data[dense_bytes..].fill(0);
    }
    let dense = data[..dense_bytes].to_vec();
    data.fill(0);
    for run in inside.runs(padded) {
        let (from, to, len) = (run.from as usize * size, run.to as usize * size, run.len as usize * size);
        data[to..to + len].copy_from_slice(&dense[from..from + len]);
    }
}
