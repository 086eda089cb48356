//! Writing steps into a staging folder.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::{Path, PathBuf},
    sync::Arc,
    thread::JoinHandle,
};

use crc_fast::Digest;
use millpond_model::{Attrs, CHECKSUM_SPAN_BYTES, Region, Result, StepKey, StepMeta, bail, table::Schema};
use millpond_protocol::{
    bulk::{Domain, Share},
    file::Placed,
};

use crate::{
    Directory,
    disk::CACHED_BYTES_MAX,
    fs::{Fs, FsExt, IoResult},
    grid::{Grid, choose_chunk},
    layout::{HIDDEN, ZARR_JSON},
    manifest::{self, Array, Chunk, FileSum, Manifest, SPAN_BYTES, TRAILER_BYTES},
    sealed, zarr,
};

/// A chunk is gathered, summed and written in parts. The smallest stay in the processor's cache meanwhile, and the
/// largest bound a server's memory.
const PART_BYTES_MIN: u64 = 512 << 10;
const PART_BYTES_MAX: u64 = 8 << 20;
/// A sync in the background begins when this much has been written since the last began.
const SYNC_AHEAD_BYTES_MIN: usize = 8 << 20;

/// Where a drain gets its steps from.
pub trait StepSource {
    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>>;
    /// Fills all of `out` with a box of a variable, dense and in C order, holes included.
    fn read(&mut self, step: &StepKey, variable: usize, region: &Region, out: &mut [u8]) -> Result<()>;

    /// Makes a table's file at `path`, which is free.
    fn write_table(&mut self, name: &str, _schema: &Schema, _path: &Path) -> Result<()> {
        unreachable!("the table {name:?} is not in this record")
    }

    /// Calls [`Directory::stage_files`].
    fn write_files(&mut self, _batch: &Path) -> Result<Vec<Placed>> {
        unreachable!("no file is in this record")
    }

    /// Has other servers begin [`Directory::stage_share`] in `batch`. Returns the domains that they have taken.
    fn share_out(
        &mut self,
        _step: &StepKey,
        _batch: &Path,
        _domains: &[(Domain, Region)],
    ) -> BTreeSet<Domain> {
        BTreeSet::new()
    }

    /// Waits for them. The caller writes any share that is left out.
    fn gather(&mut self) -> Vec<(Share, Vec<Chunk>)> {
        Vec::new()
    }
}

/// For a journal record that publishes nothing.
pub struct NoSteps;

impl StepSource for NoSteps {
    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>> {
        unreachable!("{step} is not in this record")
    }

    fn read(&mut self, step: &StepKey, _: usize, _: &Region, _: &mut [u8]) -> Result<()> {
        unreachable!("{step} is not in this record")
    }
}

impl<F: Fs> Directory<F> {
    /// Writes and syncs some chunks of a step, for the root to move into their places.
    ///
    /// They go to a folder of their own inside the root's batch. So a server that is too late fails, or writes
    /// where nobody looks.
    pub fn stage_share(
        &self,
        Share { step, folder, domains, .. }: &Share,
        source: &mut dyn StepSource,
    ) -> Result<Vec<Chunk>> {
        let meta = source.meta(step)?;
        let shapes: Vec<_> = meta.variables.iter().map(choose_chunk).collect();
        let grid = |variable: usize| {
            Some(Grid { shape: &meta.variables.get(variable)?.shape, chunk: &shapes[variable] })
        };
        let exists = |domain: &Domain| grid(domain.variable).is_some_and(|grid| domain.index < grid.count());
        if !folder.components().all(|part| matches!(part, std::path::Component::Normal(_)))
            || !domains.iter().all(exists)
        {
            bail!(Invalid, "the share of {step} in {} is malformed", folder.display());
        }
        let (mut stager, folder) = (Stager::new(self), self.layout.stagings().join(folder));
        stager.make_dir(folder.clone())?;
        let mut write = |&domain: &Domain| {
            let grid = grid(domain.variable).expect("it was checked");
            stager.write_chunk(folder.join(shared_name(domain)), step, &meta, domain, grid, source)
        };
        let chunks = domains.iter().map(&mut write).collect::<Result<_>>()?;
        stager.sync().map(|()| chunks)
    }
}

fn shared_name(Domain { variable, index }: Domain) -> String {
    format!("{variable}-{index}")
}

/// Writes everything first and syncs it afterwards, so that small files share the file system's commits. Meanwhile
/// it syncs one large file after another in the background, which has the device empty its own cache too.
pub(crate) struct Stager<'a, F> {
    fs: &'a F,
    stagings: PathBuf,
    unsynced: Vec<PathBuf>,
    part: Vec<u8>,
    ahead: Option<(PathBuf, JoinHandle<std::io::Result<()>>)>,
    bytes_since_ahead: usize,
    /// With their sizes.
    cached: VecDeque<(PathBuf, usize)>,
    cached_bytes: usize,
}

impl<F> Drop for Stager<'_, F> {
    fn drop(&mut self) {
        self.ahead.take().into_iter().for_each(|(_, thread)| drop(thread.join()));
        // Freeing a large block whole would make glibc keep all later ones of that size, the program's too.
        self.part.clear();
        self.part.shrink_to(1);
    }
}

impl<'a, F: Fs> Stager<'a, F> {
    pub fn new(directory: &'a Directory<F>) -> Self {
        Self {
            fs: &directory.fs,
            stagings: directory.layout.stagings(),
            unsynced: Vec::new(),
            part: Vec::new(),
            ahead: None,
            bytes_since_ahead: 0,
            cached: VecDeque::new(),
            cached_bytes: 0,
        }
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

    fn sync_ahead(&mut self, path: &Path, bytes: usize) -> Result<()> {
        self.bytes_since_ahead += bytes;
        let is_idle = self.ahead.as_ref().is_none_or(|(_, thread)| thread.is_finished());
        if is_idle && self.bytes_since_ahead >= SYNC_AHEAD_BYTES_MIN {
            self.await_ahead()?;
            self.ahead = self.fs.begin_sync(path).map(|thread| (path.to_owned(), thread));
            self.bytes_since_ahead = 0;
        }
        Ok(())
    }

    fn limit_cache(&mut self, path: &Path, bytes: usize) -> Result<()> {
        self.cached.push_back((path.to_owned(), bytes));
        self.cached_bytes += bytes;
        while self.cached_bytes > CACHED_BYTES_MAX
            && let Some((oldest, bytes)) = self.cached.pop_front()
        {
            self.fs.uncache(&oldest).cannot("write", &oldest)?;
            self.cached_bytes -= bytes;
        }
        Ok(())
    }

    fn await_ahead(&mut self) -> Result<()> {
        let Some((path, thread)) = self.ahead.take() else { return Ok(()) };
        thread.join().expect("a sync does not panic").cannot("sync", &path)
    }

    pub fn sync(mut self) -> Result<()> {
        self.await_ahead()?;
        // The newest first: its commit takes all the others' with it.
        self.unsynced.iter().rev().try_for_each(|path| self.fs.flush(path))
    }

    pub fn write_step(&mut self, folder: &Path, step: &StepKey, source: &mut dyn StepSource) -> Result<()> {
        let meta = source.meta(step)?;
        meta.check().map_err(|error| error.context(step).at_step(step.number))?;
        let groups = manifest::groups(&meta);
        groups.iter().try_for_each(|group| self.make_dir(folder.join(group)))?;

        let no_attrs = Attrs::new();
        let inner = groups.iter().filter(|group| !group.is_empty());
        let mut members: BTreeMap<&str, String> =
            inner.map(|&group| (group, zarr::group(&no_attrs, std::iter::empty()))).collect();
        let mut arrays = Vec::new();
        for variable in &meta.variables {
            let folder = folder.join(&variable.name);
            self.make_dir(folder.clone())?;
            let chunk_shape = choose_chunk(variable);
            let text = zarr::array(variable, &chunk_shape);
            self.write(folder.join(ZARR_JSON), text.as_bytes())?;
            arrays.push(Array { metadata: FileSum::of(text.as_bytes()), chunk_shape, chunks: Vec::new() });
            members.insert(&variable.name, text);
        }
        for (domain, chunk) in self.write_chunks(folder, step, &meta, &arrays, source)? {
            arrays[domain.variable].chunks.push(chunk);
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

    /// The first phase of a drain. Other servers write what they can, and this one the rest.
    fn write_chunks(
        &mut self,
        folder: &Path,
        step: &StepKey,
        meta: &StepMeta,
        arrays: &[Array],
        source: &mut dyn StepSource,
    ) -> Result<BTreeMap<Domain, Chunk>> {
        let grid = |variable: usize| Grid {
            shape: &meta.variables[variable].shape,
            chunk: &arrays[variable].chunk_shape,
        };
        let place = |domain: Domain| {
            folder.join(&meta.variables[domain.variable].name).join(grid(domain.variable).key(domain.index))
        };
        let mut domains = Vec::new();
        for (variable, about) in meta.variables.iter().enumerate() {
            let domain = |index| (Domain { variable, index }, grid(variable).inside(index));
            domains.extend(grid(variable).written(about).into_iter().map(domain));
        }
        let batch = folder.parent().and_then(|batch| batch.strip_prefix(&self.stagings).ok());
        let shared = source.share_out(step, batch.expect("a step is staged in a batch"), &domains);
        let mut chunks = BTreeMap::new();
        for &(domain, _) in domains.iter().filter(|(domain, _)| !shared.contains(domain)) {
            chunks.insert(
                domain,
                self.write_chunk(place(domain), step, meta, domain, grid(domain.variable), source)?,
            );
        }
        for (share, written) in source.gather() {
            for (domain, chunk) in share.domains.into_iter().zip(written) {
                if self
                    .fs
                    .rename(&self.stagings.join(&share.folder).join(shared_name(domain)), &place(domain))
                    .is_ok()
                {
                    chunks.insert(domain, chunk);
                }
            }
        }
        for domain in shared {
            if let std::collections::btree_map::Entry::Vacant(slot) = chunks.entry(domain) {
                slot.insert(self.write_chunk(
                    place(domain),
                    step,
                    meta,
                    domain,
                    grid(domain.variable),
                    source,
                )?);
            }
        }
        Ok(chunks)
    }

    fn write_chunk(
        &mut self,
        path: PathBuf,
        step: &StepKey,
        meta: &StepMeta,
        Domain { variable, index }: Domain,
        grid: Grid,
        source: &mut dyn StepSource,
    ) -> Result<Chunk> {
        let about = &meta.variables[variable];
        let (size, array) = (about.dtype.size(), Region::whole(grid.shape));
        // A part may cut through every block, and reads at least a span of each that it cuts.
        let part_bytes =
            (about.blocks.len() as u64 * CHECKSUM_SPAN_BYTES).clamp(PART_BYTES_MIN, PART_BYTES_MAX);
        let (parts, trailer_bytes) = (grid.parts(index, part_bytes / size as u64), TRAILER_BYTES as usize);
        let room = parts[0].elements() as usize * size + trailer_bytes;
        if self.part.len() < room {
            self.part.resize(room, 0);
        }
        let file_bytes = grid.chunk_elements() as usize * size + trailer_bytes;
        let chunk = self.fs.write_parts(&path, file_bytes, |file| {
            let mut sums = Sums::new();
            for (nth, part) in parts.iter().enumerate() {
                let mut len = part.elements() as usize * size;
                let data = &mut self.part[..len];
                match part.intersect(&array) {
                    Some(inside) => {
                        source.read(
                            step,
                            variable,
                            &inside,
                            &mut data[..inside.elements() as usize * size],
                        )?;
                        pad(data, &inside, part, size);
                    }
                    None => data.fill(0),
                }
                sums.add(data);
                if nth + 1 == parts.len() {
                    self.part[len..len + trailer_bytes].copy_from_slice(&sums.crc32c().to_le_bytes());
                    len += trailer_bytes;
                }
                file.write_all(&self.part[..len]).cannot("write", &path)?;
            }
            Ok(sums.into_chunk(index))
        })?;
        self.sync_ahead(&path, file_bytes)?;
        self.limit_cache(&path, file_bytes)?;
        self.unsynced.push(path);
        Ok(chunk)
    }
}

/// The checksums of a chunk and of each of its spans, from bytes that come in parts of any length.
struct Sums {
    whole: Digest,
    spans: Vec<u32>,
    span: Digest,
    span_bytes: usize,
}

impl Sums {
    fn new() -> Self {
        Self {
            whole: sealed::crc32c_digest(),
            spans: Vec::new(),
            span: sealed::crc32c_digest(),
            span_bytes: 0,
        }
    }

    fn add(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.span_bytes == SPAN_BYTES as usize {
                self.spans.push(self.span.finalize_reset() as u32);
                self.span_bytes = 0;
            }
            let (now, later) = bytes.split_at(bytes.len().min(SPAN_BYTES as usize - self.span_bytes));
            self.whole.update(now);
            self.span.update(now);
            self.span_bytes += now.len();
            bytes = later;
        }
    }

    fn crc32c(&self) -> u32 {
        self.whole.finalize() as u32
    }

    fn into_chunk(mut self, index: u64) -> Chunk {
        self.spans.push(self.span.finalize() as u32);
        Chunk { index, crc32c: self.crc32c(), spans: self.spans }
    }
}

/// Spreads the dense elements of `inside`, which are at the start of `data`, over all of `padded`. The
/// rest becomes zeros, so that no earlier part's bytes reach the file.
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
