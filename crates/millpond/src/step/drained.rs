//! A step's copy in the directory.

use std::sync::{Arc, OnceLock};

use millpond_archive::StoredStep;
use millpond_log::ArrayViewMut;
use millpond_model::{Error, ErrorKind, Region, Result, StepKey, StepMeta, error};

use super::afar;
use crate::access::Access;

/// A long read of the directory goes in slabs of about this size, so that it can be interrupted.
const SLAB_BYTES: u64 = 256 << 20;

/// It is opened at its first use.
#[derive(Default)]
pub(super) struct Drained(OnceLock<StoredStep>);

impl Drained {
    pub fn open(&self, access: &Access, step: &StepKey) -> Result<&StoredStep> {
        if let Some(stored) = self.0.get() {
            return Ok(stored);
        }
        let stored = access.directory().open_step(step).map_err(|error| explain(access, step, error))?;
        Ok(self.0.get_or_init(|| stored))
    }

    pub fn describe(&self, access: &Access, step: &StepKey) -> Result<Arc<StepMeta>> {
        match access.host.seen_directory() {
            Some(_) => Ok(self.open(access, step)?.meta().clone()),
            None => afar::describe(access, step),
        }
    }

    pub fn read(
        &self,
        access: &Access,
        step: &StepKey,
        variable: usize,
        region: &Region,
        out: &mut ArrayViewMut,
    ) -> Result<()> {
        if access.host.seen_directory().is_none() {
            return afar::read(access, step, variable, region, out);
        }
        let (stored, mut interrupt) = (self.open(access, step)?, access.interrupt);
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
            read.map_err(|error| explain(access, step, error))?;
        }
        Ok(())
    }
}

/// A file that is missing or different is damage, unless its step has been removed meanwhile.
fn explain(access: &Access, step: &StepKey, error: Error) -> Error {
    let removed = error.kind() == ErrorKind::Corrupt
        && access.contents(|contents| !contents.has(step)).unwrap_or(false);
    let error = match removed {
        true => error!(NotFound, "{step} has been removed, or its server has ended without draining it"),
        false => error,
    };
    error.at_step(step.number)
}
