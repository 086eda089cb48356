//! A step's arrays, and reading boxes of them.

use std::{ops::Range, sync::atomic::Ordering};

use millpond_log::ArrayViewMut;
use millpond_model::{
    BlockMeta, DType, Element, Error, ErrorKind, Region, Result, VariableMeta, bail, error,
};

use super::{Inner, Step};
use crate::replay;

/// An array of a step.
#[derive(Clone)]
pub struct Variable {
    pub(super) step: Step,
    pub(super) position: usize,
}

impl Variable {
    fn meta(&self) -> &VariableMeta {
        &self.step.0.inventory.meta.variables[self.position]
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
    pub fn blocks(&self) -> Result<&[BlockMeta]> {
        self.step.0.replay.own_part.iter().for_each(replay::OwnPart::note_place);
        Ok(self.step.meta()?.written_blocks(self.position))
    }

    /// The rows that one rank wrote, if the blocks are whole rows in rank order, as appended ones are.
    pub fn rows_of_rank(&self, rank: u32) -> Result<Option<Range<u64>>> {
        self.step.0.replay.own_part.iter().for_each(replay::OwnPart::note_place);
        self.step.0.rows_of_rank(self.position, rank)
    }

    pub(crate) fn own_blocks(&self) -> &[BlockMeta] {
        self.step.0.inventory.meta.written_blocks(self.position)
    }

    /// The box that one rank wrote. It has no rows if the rank wrote nothing.
    pub fn region_of_rank(&self, rank: u32) -> Result<Region> {
        let (key, meta) = (&self.step.0.key, &self.step.0.inventory.meta);
        if rank >= meta.ranks {
            return Err(error!(
                NotFound,
                "{key} was written by {} ranks, and has no rank {rank}", meta.ranks
            )
            .at_step(key.number));
        }
        self.step.0.replay.own_part.iter().try_for_each(|part| part.check_rank(&self.step, rank))?;
        self.step.0.region_of_rank(self.position, rank).map_err(|error| error.at_step(key.number))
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

impl Inner {
    fn read_directory(&self, variable: usize, region: &Region, out: &mut ArrayViewMut) -> Result<()> {
        self.drained.read(&self.access, &self.key, variable, region, out)
    }
}
