//! Reading and checking a step in the directory.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use millpond_model::{Error, ErrorKind, Region, Result, StepKey, StepMeta, bail, names};
use millpond_protocol::journal::Change;

use crate::{
    Directory, Disk, FileKind, Stat,
    fs::{Fs, FsExt, IoResult, is_absent},
    journal::{newest_record, staged_name},
    layout::{HIDDEN, ZARR_JSON},
    manifest::{Chunk, FileSum, Manifest, SPAN_BYTES, TRAILER_BYTES},
    sealed,
};

/// How closely [`StoredStep::check`] looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Every file's size, and the bytes of those that were modified after the step was written.
    Sizes,
    /// Every byte.
    Contents,
}

/// One commit of a step. It holds no descriptor, so once the step is retracted its reads are `Corrupt`.
#[derive(Clone, Debug)]
pub struct StoredStep<F: Fs = Disk> {
    fs: F,
    /// Where it was when it was opened, and where it may move from there. The last is its place.
    way: Vec<PathBuf>,
    manifest: Arc<Manifest>,
}

struct OpenFile<F: Fs> {
    file: F::File,
    stat: Stat,
    path: PathBuf,
}

impl<F: Fs> StoredStep<F> {
    pub(crate) fn open(directory: &Directory<F>, step: &StepKey) -> Result<Self> {
        names::check_stream(&step.stream)?;
        let Directory { fs, layout, .. } = directory;
        let open = |way: &[PathBuf]| {
            let manifest = Arc::new(Manifest::read(fs, &way[0], step)?);
            Ok(Self { fs: fs.clone(), way: way.to_vec(), manifest })
        };
        let is_corrupt =
            |opened: &Result<Self>| opened.as_ref().is_err_and(|e| e.kind() == ErrorKind::Corrupt);
        let mut way = vec![layout.step(step)];
        let mut opened = open(&way);
        if is_corrupt(&opened) {
            let publishes =
                |change: &Change| matches!(change, Change::Publish { step: other, .. } if other == step);
            if let Some(record) = newest_record(directory)?
                && let Some(index) = record.changes.iter().position(publishes)
            {
                way.insert(0, record.batch(layout).join(staged_name(index)));
            }
            way.insert(0, layout.prepared(step));
            // It may move on meanwhile.
            for first in 0..way.len() {
                if is_corrupt(&opened) {
                    opened = open(&way[first..]);
                }
            }
        }
        opened.map_err(|error| about(step, error))
    }

    pub fn meta(&self) -> &Arc<StepMeta> {
        &self.manifest.meta
    }

    /// Gives `sink` all the bytes of a box, verified and in pieces of whole elements, each with its offset
    /// in the box's C order. The pieces need not ascend.
    pub fn read(&self, variable: usize, region: &Region, sink: &mut dyn FnMut(u64, &[u8])) -> Result<()> {
        self.read_box(variable, region, sink).map_err(|error| about(&self.manifest.step, error))
    }

    fn read_box(&self, variable: usize, region: &Region, sink: &mut dyn FnMut(u64, &[u8])) -> Result<()> {
        let Some(meta) = self.meta().variables.get(variable) else {
            bail!(Invalid, "there is no variable number {variable}");
        };
        if !region.fits(&meta.shape) {
            bail!(Invalid, "{region} is outside {:?}, which has the shape {:?}", meta.name, &meta.shape[..]);
        }
        let size = meta.dtype.size() as u64;
        let (grid, chunks) = (self.manifest.grid(variable), &self.manifest.arrays[variable].chunks);
        let bytes = self.manifest.chunk_bytes(variable);
        let (mut span, mut holes) = (Vec::new(), Vec::new());
        for index in grid.touched(region) {
            let stored = match chunks.binary_search_by_key(&index, |chunk| chunk.index) {
                Ok(found) => {
                    let name = Path::new(&meta.name).join(grid.key(index));
                    Some((self.open_file(&name, Some(bytes + TRAILER_BYTES))?, &chunks[found]))
                }
                Err(_) => None,
            };
            if stored.is_none() && holes.is_empty() {
                let fill =
                    meta.fill.as_ref().expect("a manifest lists every chunk of an array without a fill");
                holes = fill.repeat((bytes.min(SPAN_BYTES) / size) as usize);
            }
            let mut loaded = None;
            let padded = grid.region(index);
            for run in padded.runs(region) {
                let (mut from, mut to, end) = (run.from * size, run.to * size, (run.from + run.len) * size);
                while from < end {
                    let (number, offset) = (from / SPAN_BYTES, from % SPAN_BYTES);
                    if let Some((file, chunk)) = &stored
                        && loaded.replace(number) != Some(number)
                    {
                        self.read_span(file, chunk, number, &mut span)?;
                    }
                    let len = (end - from).min(SPAN_BYTES - offset);
                    let source = if stored.is_some() { &span } else { &holes };
                    sink(to, &source[offset as usize..(offset + len) as usize]);
                    (from, to) = (from + len, to + len);
                }
            }
        }
        Ok(())
    }

    /// What is wrong with the step's files, one error for each.
    pub fn check(&self, depth: Depth) -> Vec<Error> {
        let step = &self.manifest.step;
        let written = match self.open_file(Path::new(HIDDEN), None) {
            Ok(manifest) => manifest.stat.modified,
            Err(error) => return vec![about(step, error)],
        };
        // Clocks tick coarsely, so an equal time proves nothing. Small files cost little to read.
        let suspect = |Stat { modified, bytes, .. }: Stat| {
            depth == Depth::Contents || modified > written || (modified == written && bytes <= SPAN_BYTES)
        };
        let mut span = Vec::new();
        let mut errors = Vec::new();
        for (name, sum, variable) in self.manifest.nodes() {
            let folder = Path::new(name);
            let metadata = self.open_file(&folder.join(ZARR_JSON), Some(sum.bytes));
            let checked = metadata
                .and_then(|file| if suspect(file.stat) { self.check_file(&file, sum) } else { Ok(()) });
            errors.extend(checked.err());
            let Some(variable) = variable else { continue };
            let file_bytes = self.manifest.chunk_bytes(variable) + TRAILER_BYTES;
            for (key, chunk) in self.manifest.chunks(variable) {
                let checked = self.open_file(&folder.join(key), Some(file_bytes)).and_then(|file| {
                    let spans = if suspect(file.stat) { chunk.spans.len() as u64 } else { 0 };
                    (0..spans).try_for_each(|number| self.read_span(&file, chunk, number, &mut span))
                });
                errors.extend(checked.err());
            }
        }
        errors.into_iter().map(|error| about(step, error)).collect()
    }

    fn open_file(&self, name: &Path, bytes: Option<u64>) -> Result<OpenFile<F>> {
        for folder in &self.way {
            let path = folder.join(name);
            let Some((file, stat)) = self.fs.open(&path).if_present().cannot("read", &path)? else {
                continue;
            };
            return match bytes {
                _ if stat.kind != FileKind::File => Err(sealed::damaged(&path, "it is not a file")),
                Some(bytes) if bytes != stat.bytes => {
                    Err(sealed::damaged(&path, format_args!("it has {} bytes, not {bytes}", stat.bytes)))
                }
                _ => Ok(OpenFile { file, stat, path }),
            };
        }
        Err(sealed::missing(&self.way[self.way.len() - 1].join(name)))
    }

    fn read_at(&self, file: &OpenFile<F>, offset: u64, len: u64, out: &mut Vec<u8>) -> Result<()> {
        out.resize(len as usize, 0);
        match self.fs.read_part((&file.file, &file.path), offset, out) {
            Err(cause) if is_absent(&cause) => Err(sealed::missing(&file.path)),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                Err(sealed::damaged(&file.path, "it is cut short"))
            }
            read => read.cannot("read", &file.path),
        }
    }

    /// Leaves a verified span at the start of `out`. With the last one it verifies the trailer.
    fn read_span(&self, file: &OpenFile<F>, chunk: &Chunk, number: u64, out: &mut Vec<u8>) -> Result<()> {
        let start = number * SPAN_BYTES;
        let len = SPAN_BYTES.min(file.stat.bytes - TRAILER_BYTES - start);
        let last = number + 1 == chunk.spans.len() as u64;
        self.read_at(file, start, len + if last { TRAILER_BYTES } else { 0 }, out)?;
        let (data, trailer) = out.split_at(len as usize);
        if sealed::crc32c(data) != chunk.spans[number as usize]
            || (last && trailer != chunk.crc32c.to_le_bytes())
        {
            return Err(mismatch(&file.path));
        }
        Ok(())
    }

    fn check_file(&self, file: &OpenFile<F>, sum: FileSum) -> Result<()> {
        let mut digest = sealed::crc32c_digest();
        let mut piece = Vec::new();
        for start in (0..sum.bytes).step_by(SPAN_BYTES as usize) {
            self.read_at(file, start, SPAN_BYTES.min(sum.bytes - start), &mut piece)?;
            digest.update(&piece);
        }
        if digest.finalize() as u32 == sum.crc32c { Ok(()) } else { Err(mismatch(&file.path)) }
    }
}

fn mismatch(path: &Path) -> Error {
    sealed::damaged(path, "it does not match its checksum")
}

fn about(step: &StepKey, error: Error) -> Error {
    error.context(step).at_step(step.number)
}
