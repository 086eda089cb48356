//! A committed step's list of blocks, and the plan for reading a box from them.

use std::sync::Arc;

use millpond_model::{Missing, RecordId, Region, Result, StepMeta};
use serde::{Deserialize, Serialize};

use crate::{file::FILE_BYTES_MAX, ring, vote::Pieces};

/// Of a manifest or a vote, encoded. Either travels in one frame, which has room for what goes with it.
pub(crate) const ENCODED_BYTES_MAX: u64 = 192 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub meta: Arc<StepMeta>,
    /// Ascending.
    pub records: Vec<RecordId>,
    /// For each variable, for each of its blocks. A repeat of a whole array has none.
    pub pieces: Vec<Vec<Pieces>>,
    /// A hash of which lives of restarted ranks wrote it, or 0.
    pub lives: u64,
}

/// Bytes to copy from a record into the C order of the box that is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    /// A position in [`Manifest::records`].
    pub record: usize,
    pub from_byte: u64,
    pub len: u64,
    pub to_byte: u64,
}

/// The same votes make different manifests as parts go missing, or are written again. This tells them apart.
pub(crate) fn edition(Missing { ranks, subs }: &Missing, lives: u64) -> u64 {
    let names = subs.iter().flat_map(|name| name.bytes().chain([0])).map(u64::from);
    ring::hash(ranks.len() as u64, ranks.iter().map(|&rank| u64::from(rank)).chain(names)) ^ lives
}

impl Manifest {
    pub(crate) fn edition(&self) -> u64 {
        edition(&self.meta.missing, self.lives)
    }

    /// Of a patch, what it writes. Of any other step, its variables as dense arrays.
    pub(crate) fn bytes(&self) -> u64 {
        match self.meta.variables.first().is_some_and(|variable| variable.shape[..] == [FILE_BYTES_MAX]) {
            true => self.pieces.iter().flatten().flatten().map(|piece| piece.len).sum(),
            false => self.meta.bytes(),
        }
    }

    fn blocks_in(&self, variable: usize, region: &Region) -> impl Iterator<Item = (&Region, &Pieces)> {
        let blocks = self.meta.variables[variable].blocks.iter().map(|block| &block.region);
        blocks
            .zip(&self.pieces[variable])
            .filter(|(block, pieces)| !pieces.is_empty() && block.intersect(region).is_some())
    }

    /// The records that a read of `region` may touch: ascending positions in [`Self::records`].
    pub fn records_in(&self, variable: usize, region: &Region) -> Vec<usize> {
        let pieces = self.blocks_in(variable, region).flat_map(|(_, pieces)| pieces);
        let mut records: Vec<_> = pieces.map(|piece| piece.record as usize).collect();
        records.sort_unstable();
        records.dedup();
        records
    }

    /// The element to write all over `region` first, if the blocks leave holes in it.
    pub fn fill_for(&self, variable: usize, region: &Region) -> Option<&[u8]> {
        let fill = self.meta.variables[variable].fill.as_deref()?;
        let shared = self.blocks_in(variable, region).filter_map(|(block, _)| block.intersect(region));
        (shared.map(|shared| shared.elements()).sum::<u64>() < region.elements()).then_some(fill)
    }

    /// Calls `fetch` for everything in `region`, going forward through each block.
    pub fn plan(
        &self,
        variable: usize,
        region: &Region,
        mut fetch: impl FnMut(Fetch) -> Result<()>,
    ) -> Result<()> {
        let size = self.meta.variables[variable].dtype.size() as u64;
        for (block, pieces) in self.blocks_in(variable, region) {
            let (mut piece, mut piece_start) = (0, 0);
            for run in block.runs(region) {
                let (mut from, mut to_byte, end) =
                    (run.from * size, run.to * size, (run.from + run.len) * size);
                while from < end {
                    while from >= piece_start + pieces[piece].len {
                        piece_start += pieces[piece].len;
                        piece += 1;
                    }
                    let at = pieces[piece];
                    let len = end.min(piece_start + at.len) - from;
                    fetch(Fetch {
                        record: at.record as usize,
                        from_byte: at.offset + from - piece_start,
                        len,
                        to_byte,
                    })?;
                    from += len;
                    to_byte += len;
                }
            }
        }
        Ok(())
    }
}
