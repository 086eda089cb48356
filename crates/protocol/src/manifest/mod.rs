//! A committed step's list of blocks, and the plan for reading a box from them.

mod excerpt;
mod hulls;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

pub use excerpt::{Outline, Wanted};
use hulls::Hulls;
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
    #[serde(skip)]
    pub(crate) survey: Survey,
}

/// What has been worked out about the variables that have many blocks. It is no part of a manifest's value.
#[derive(Default)]
pub(crate) struct Survey(OnceLock<Box<[Findings]>>);

#[derive(Default)]
struct Findings {
    is_stacked: OnceLock<bool>,
    hulls: OnceLock<Hulls>,
}

impl Clone for Survey {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl PartialEq for Survey {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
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

    fn findings(&self, variable: usize) -> &Findings {
        &self.survey.0.get_or_init(|| self.pieces.iter().map(|_| Findings::default()).collect())[variable]
    }

    fn is_stacked(&self, variable: usize) -> bool {
        *self.findings(variable).is_stacked.get_or_init(|| self.meta.is_stacked(variable))
    }

    /// Of the blocks that have bytes in `region`, ascending.
    fn positions_in(&self, variable: usize, region: &Region) -> impl Iterator<Item = usize> {
        let (blocks, pieces) = (&self.meta.variables[variable].blocks, &self.pieces[variable]);
        let stored = |at: usize| (!pieces[at].is_empty()).then(|| (at, &blocks[at].region));
        let hulls = || Hulls::new((0..blocks.len()).filter_map(stored));
        let (few, near) = match blocks.len() {
            count @ ..Hulls::BOXES_MIN => (0..count, Vec::new()),
            _ => (0..0, self.findings(variable).hulls.get_or_init(hulls).near(region)),
        };
        few.chain(near)
            .filter(move |&at| !pieces[at].is_empty() && blocks[at].region.intersect(region).is_some())
    }

    fn blocks_in(&self, variable: usize, region: &Region) -> impl Iterator<Item = (&Region, &Pieces)> {
        let (blocks, pieces) = (&self.meta.variables[variable].blocks, &self.pieces[variable]);
        self.positions_in(variable, region).map(|at| (&blocks[at].region, &pieces[at]))
    }

    /// Whether its blocks leave no hole in `region`.
    pub fn covers(&self, variable: usize, region: &Region) -> bool {
        let shared = self.blocks_in(variable, region).filter_map(|(block, _)| block.intersect(region));
        shared.map(|shared| shared.elements()).sum::<u64>() >= region.elements()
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
        self.meta.variables[variable].fill.as_deref().filter(|_| !self.covers(variable, region))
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
