//! Committed steps and their variables.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock, PoisonError, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use millpond_archive::{Depth, StoredStep};
use millpond_client::Asked;
use millpond_log::ArrayViewMut;
use millpond_model::{
    Attrs, BlockMeta, DType, Element, Error, ErrorKind, Missing, Region, Result, StepKey, StepMeta,
    VariableMeta, bail, error, names,
};
use millpond_protocol::{manifest::Manifest, message::Opened};

use crate::{access::Access, afar, replay};

/// A long read of the directory goes in slabs of about this size, so that it can be interrupted.
const SLAB_BYTES: u64 = 256 << 20;

/// A committed step. Through a server it stays readable, whatever `keep` does, until closed or dropped.
#[derive(Clone)]
pub struct Step(Arc<Inner>);

struct Inner {
    // Before `access`, whose drop may close the store.
    hold: Mutex<Option<Asked>>,
    access: Arc<Access>,
    key: StepKey,
    meta: Arc<StepMeta>,
    /// If it was in the buffer when it was opened.
    manifest: Option<Arc<Manifest>>,
    stored: OnceLock<StoredStep>,
    closed: AtomicBool,
    replay: Replay,
}

/// How a step differs in a rank that is started again when it dies.
#[derive(Default)]
pub(crate) struct Replay {
    pub logs_reads: bool,
    pub own_part: Option<replay::OwnPart>,
    /// Why a step that an earlier life had cannot be opened again.
    gone: Option<Error>,
}

/// An array of a step.
#[derive(Clone)]
pub struct Variable {
    step: Step,
    position: usize,
}

/// The step that `resume` gave for each stream, which is released at the stream's next write.
#[derive(Default)]
pub(crate) struct Resumed(Mutex<BTreeMap<String, Weak<Inner>>>);

impl Resumed {
    pub fn keep(&self, stream: &str, step: &Step) {
        self.release(stream);
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(stream.to_owned(), Arc::downgrade(&step.0));
    }

    pub fn release(&self, stream: &str) {
        let step = self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(stream);
        step.and_then(|step| step.upgrade()).iter().for_each(|step| step.release());
    }
}

impl Inner {
    fn release(&self) {
        if !self.access.is_inherited() {
            let _hold = self.hold.lock().unwrap_or_else(PoisonError::into_inner).take();
        }
    }

    fn stored(&self) -> Result<&StoredStep> {
        match self.stored.get() {
            Some(stored) => Ok(stored),
            None => self.access.open_stored(&self.key).map(|stored| self.stored.get_or_init(|| stored)),
        }
    }

    /// False if the buffer does not have the step.
    fn read_buffer(&self, variable: usize, region: &Region, out: &mut ArrayViewMut) -> Result<bool> {
        let client = self.access.client()?;
        self.manifest
            .as_ref()
            .map_or(Ok(false), |manifest| client.read(&self.key, manifest, variable, region, out))
    }

    fn read_directory(&self, variable: usize, region: &Region, out: &mut ArrayViewMut) -> Result<()> {
        if self.access.host.site.is_afar() {
            return afar::read(&self.access, &self.key, variable, region, out);
        }
        let (stored, mut interrupt) = (self.stored()?, self.access.interrupt);
        let rows = region.count.first().copied().unwrap_or(1);
        let row_bytes = out.byte_count() / rows;
        let slab_rows = (SLAB_BYTES / row_bytes).max(1);
        for first in (0..rows).step_by(slab_rows as usize) {
            interrupt.check()?;
            let mut slab = region.clone();
            if let Some((start, count)) = slab.start.first_mut().zip(slab.count.first_mut()) {
                (*start, *count) = (*start + first, slab_rows.min(rows - first));
            }
            let read = stored
                .read(variable, &slab, &mut |offset, bytes| out.store(first * row_bytes + offset, bytes));
            read.map_err(|error| self.access.explain(&self.key, error))?;
        }
        Ok(())
    }
}

impl Step {
    pub(crate) fn open(
        access: &Arc<Access>,
        Opened { key, manifest }: Opened,
        hold: Option<Asked>,
    ) -> Result<Self> {
        let stored = OnceLock::new();
        let meta = match &manifest {
            Some(manifest) => manifest.meta.clone(),
            None if access.host.site.is_afar() => afar::describe(access, &key)?,
            None => access.open_stored(&key).map(|opened| stored.get_or_init(|| opened).meta().clone())?,
        };
        let (hold, (closed, replay)) = (Mutex::new(hold), Default::default());
        Ok(Self(Arc::new(Inner {
            hold,
            access: access.clone(),
            key,
            meta,
            manifest,
            stored,
            closed,
            replay,
        })))
    }

    pub(crate) fn gone(access: &Arc<Access>, key: StepKey, meta: Arc<StepMeta>, cause: Error) -> Self {
        let (hold, manifest, stored, closed) = Default::default();
        let replay = Replay { gone: Some(cause), ..Replay::default() };
        Self(Arc::new(Inner { hold, access: access.clone(), key, meta, manifest, stored, closed, replay }))
    }

    /// For one that has just been opened.
    pub(crate) fn with(mut self, change: impl FnOnce(&mut Replay)) -> Self {
        change(&mut Arc::get_mut(&mut self.0).expect("nobody else has it yet").replay);
        self
    }

    pub fn number(&self) -> u64 {
        self.0.key.number
    }

    /// The size of the group that wrote it.
    pub fn ranks(&self) -> u32 {
        self.0.meta.ranks
    }

    /// The optional sub-transactions and the ranks that it lacks. Their parts of its arrays read as the fill, or 0.
    pub fn missing(&self) -> &Missing {
        &self.0.meta.missing
    }

    pub(crate) fn key(&self) -> &StepKey {
        &self.0.key
    }

    pub(crate) fn meta(&self) -> &Arc<StepMeta> {
        &self.0.meta
    }

    pub(crate) fn access(&self) -> &Arc<Access> {
        &self.0.access
    }

    pub fn attrs(&self) -> &Attrs {
        &self.0.meta.attrs
    }

    /// The names of its variables, sorted.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.meta.variables.iter().map(|variable| variable.name.as_str())
    }

    pub fn variable(&self, name: &str) -> Result<Variable> {
        let Some(position) = self.0.meta.find(name) else {
            if let Some(part) = &self.0.replay.own_part {
                return part.whole(self)?.variable(name);
            }
            let hint = match self.keys().collect::<Vec<_>>() {
                known if (1..=32).contains(&known.len()) => names::suggest(name, &known),
                _ => String::new(),
            };
            return Err(
                error!(NotFound, "{} has no variable {name:?}{hint}", self.0.key).at_step(self.number())
            );
        };
        Ok(Variable { step: self.clone(), position })
    }

    /// Lets the step go. Neither it nor its variables can be read afterwards.
    pub fn close(&self) {
        self.0.closed.store(true, Ordering::Release);
        self.0.release();
    }

    /// The damage in each copy of the step: as far as its files' sizes show, or with `contents` in any byte.
    pub(crate) fn check(&self, contents: bool) -> Result<Vec<Error>> {
        let Inner { access, key, manifest, .. } = &*self.0;
        let mut problems = Vec::new();
        if let Some(manifest) = manifest.as_ref().filter(|_| contents) {
            problems.extend(
                access.client()?.verify(key, manifest).err().map(|error| error.context("in the buffer")),
            );
        }
        if access.contents(|contents| contents.has(key))? {
            let depth = if contents { Depth::Contents } else { Depth::Sizes };
            let found = self.0.stored().map_or_else(|error| vec![error], |stored| stored.check(depth));
            if found.is_empty() || access.contents(|contents| contents.has(key))? {
                problems.extend(found);
            }
        }
        Ok(problems)
    }
}

impl Variable {
    fn meta(&self) -> &VariableMeta {
        &self.step.0.meta.variables[self.position]
    }

    pub fn name(&self) -> &str {
        &self.meta().name
    }

    pub fn dtype(&self) -> DType {
        self.meta().dtype
    }

    pub fn shape(&self) -> &[u64] {
        &self.meta().shape
    }

    /// The name of each axis.
    pub fn dims(&self) -> &[String] {
        &self.meta().dims
    }

    /// Who wrote what, in rank order.
    pub fn blocks(&self) -> &[BlockMeta] {
        self.step.0.replay.own_part.iter().for_each(replay::OwnPart::note_place);
        self.own_blocks()
    }

    pub(crate) fn own_blocks(&self) -> &[BlockMeta] {
        self.step.0.meta.written_blocks(self.position)
    }

    /// The box that one rank wrote. It has no rows if the rank wrote nothing.
    pub fn region_of_rank(&self, rank: u32) -> Result<Region> {
        let Inner { key, meta, .. } = &*self.step.0;
        if rank >= meta.ranks {
            return Err(error!(
                NotFound,
                "{key} was written by {} ranks, and has no rank {rank}", meta.ranks
            )
            .at_step(key.number));
        }
        self.step.0.replay.own_part.iter().try_for_each(|part| part.check_rank(&self.step, rank))?;
        meta.region_of_rank(self.position, rank).map_err(|error| error.at_step(key.number))
    }

    /// Fills `out` with the box of its shape that begins at `start`. Every byte is verified.
    pub fn read(&self, out: &mut ArrayViewMut, start: &[u64]) -> Result<()> {
        let (Inner { key, replay: how, .. }, name) = (&*self.step.0, self.name());
        let read = |out: &mut ArrayViewMut| self.read_box(out, start);
        let call = match how.logs_reads && out.byte_count() > 0 {
            true => replay::enter(format_args!("a read of {name:?} of {key}")),
            false => None,
        };
        let _aside = replay::aside();
        match (&call, &how.own_part) {
            (Some(call), _) => replay::reads::read(call, out, read),
            (None, Some(part)) => part.read((&self.step, self), out, start, read),
            (None, None) => read(out),
        }
    }

    fn read_box(&self, out: &mut ArrayViewMut, start: &[u64]) -> Result<()> {
        let (step, region) = (&*self.step.0, Region::new(start, out.shape()));
        let about = |error: Error| {
            error
                .context(format_args!("cannot read {:?} of {}", self.name(), step.key))
                .at_step(step.key.number)
        };
        self.check_read(out.dtype(), &region).map_err(about)?;
        if out.byte_count() == 0 {
            return Ok(());
        } else if let Some(cause) = &step.replay.gone {
            return Err(replay::reads::stop_for_gone(&step.key, cause));
        }
        match step.read_buffer(self.position, &region, out) {
            Ok(true) => Ok(()),
            Ok(false) => step.read_directory(self.position, &region, out),
            // The directory may have a good copy.
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                step.read_directory(self.position, &region, out).map_err(|_| about(error))
            }
            Err(error) => Err(error),
        }
    }

    fn check_read(&self, dtype: DType, region: &Region) -> Result<()> {
        let shape = self.shape();
        if self.step.0.closed.load(Ordering::Acquire) {
            bail!(Invalid, "the step has been closed");
        }
        if dtype != self.dtype() {
            bail!(Invalid, "it holds {}, and the array to read into holds {dtype}", self.dtype());
        }
        if region.start.len() != shape.len() || region.count.len() != shape.len() {
            bail!(
                Invalid,
                "it has shape {shape:?}, and the array to read into has {:?}, at {:?}",
                region.count,
                region.start
            );
        }
        if !region.fits(shape) {
            bail!(Invalid, "the box {region} lies outside its shape {shape:?}");
        }
        Ok(())
    }

    /// The whole array, in C order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let (whole, mut elements) = (Region::whole(self.shape()), Vec::new());
        let count = whole.elements() as usize;
        elements
            .try_reserve_exact(count)
            .map_err(|_| error!(Full, "{:?} is too large to read whole; read boxes of it", self.name()))?;
        elements.resize(count, T::default());
        self.read(&mut ArrayViewMut::new(&mut elements, self.shape())?, &whole.start)?;
        Ok(elements)
    }
}
