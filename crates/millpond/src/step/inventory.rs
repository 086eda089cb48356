//! What a step holds, and where. Of a large group's step in the buffer a reader is told only what it asks for.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use millpond_log::ArrayViewMut;
use millpond_model::{Region, Result, StepMeta};
use millpond_protocol::{
    manifest::{Manifest, Outline, Wanted},
    message::{Answer, Request},
};

use super::Inner;

pub(super) struct Inventory {
    pub meta: Arc<StepMeta>,
    /// If the step was in the buffer.
    pub manifest: Option<Arc<Manifest>>,
    /// If those lack other ranks' blocks.
    pub outline: Option<Box<Outline>>,
    whole: OnceLock<Box<Self>>,
}

impl Inventory {
    pub fn new(meta: Arc<StepMeta>, manifest: Option<Arc<Manifest>>, outline: Option<Box<Outline>>) -> Self {
        Self { meta, manifest, outline, whole: OnceLock::new() }
    }
}

impl Inner {
    fn known(&self) -> &Inventory {
        self.inventory.whole.get().map_or(&self.inventory, |whole| whole)
    }

    /// `None` if the buffer does not have the step.
    fn ask(&self, wanted: Wanted) -> Result<Option<Arc<Manifest>>> {
        Ok(match self.access.client()?.request(Request::Excerpt { step: self.key.clone(), wanted })? {
            Some((Answer::Step(Some(opened)), _)) => opened.manifest,
            _ => None,
        })
    }

    pub fn whole(&self) -> Result<&Inventory> {
        if self.known().outline.is_some() {
            let manifest = self.ask(Wanted::All)?;
            let meta = match &manifest {
                Some(manifest) => manifest.meta.clone(),
                None => self.drained.describe(&self.access, &self.key)?,
            };
            let _ = self.inventory.whole.set(Box::new(Inventory::new(meta, manifest, None)));
        }
        Ok(self.known())
    }

    pub fn region_of_rank(&self, variable: usize, rank: u32) -> Result<Region> {
        let Inventory { meta, outline, .. } = self.known();
        if outline.as_ref().is_none_or(|outline| outline.rank == rank) {
            return meta.region_of_rank(variable, rank);
        }
        match self.ask(Wanted::Rank { variable, rank })? {
            Some(excerpt) => excerpt.meta.region_of_rank(0, rank),
            None => self.whole()?.meta.region_of_rank(variable, rank),
        }
    }

    pub fn rows_of_rank(&self, variable: usize, rank: u32) -> Result<Option<Range<u64>>> {
        if let Some(outline) = self.inventory.outline.as_ref().filter(|outline| outline.rank == rank) {
            return Ok(outline.rows[variable].clone());
        }
        let meta = &self.whole()?.meta;
        Ok(meta.is_stacked(variable).then(|| meta.rows_of_rank(variable, rank)))
    }

    /// False if the buffer does not have the step.
    pub fn read_buffer(&self, variable: usize, region: &Region, out: &mut ArrayViewMut) -> Result<bool> {
        let (client, Inventory { manifest, outline, .. }) = (self.access.client()?, self.known());
        let Some(manifest) = manifest else { return Ok(false) };
        if outline.is_none() || manifest.covers(variable, region) {
            return client.read(&self.key, manifest, variable, region, out);
        }
        let excerpt = self.ask(Wanted::Box { variable, region: region.clone() })?;
        excerpt.map_or(Ok(false), |excerpt| client.read(&self.key, &excerpt, 0, region, out))
    }
}
