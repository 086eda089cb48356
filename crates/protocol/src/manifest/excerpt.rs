//! Parts of a manifest. If every rank of a large group were sent all ranks' blocks, a restart would take time and
//! memory by the square of their number.

use std::{ops::Range, sync::Arc};

use millpond_model::{Original, Region, Result, StepMeta, VariableMeta, bail, blocks_of_rank};
use serde::{Deserialize, Serialize};

use super::Manifest;
use crate::vote::{Piece, Pieces};

/// Goes with a manifest that has all variables, but only the blocks that one rank needs to read back what it wrote.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub rank: u32,
    /// For each variable, [`StepMeta::rows_of_rank`] if it is stacked.
    pub rows: Vec<Option<Range<u64>>>,
}

/// But for `All`, the result has only that variable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Wanted {
    All,
    Box { variable: usize, region: Region },
    Rank { variable: usize, rank: u32 },
}

impl Manifest {
    pub(crate) fn outline(&self, rank: u32) -> (Self, Outline) {
        let variables = 0..self.meta.variables.len();
        let rows = |variable| self.is_stacked(variable).then(|| self.meta.rows_of_rank(variable, rank));
        let mut manifest = self.select(variables.clone().map(|at| (at, self.of_rank(at, rank))), Some(rank));
        let meta = Arc::make_mut(&mut manifest.meta);
        (meta.attrs, meta.missing) = (self.meta.attrs.clone(), self.meta.missing.clone());
        (manifest, Outline { rank, rows: variables.map(rows).collect() })
    }

    pub(crate) fn excerpt(self: &Arc<Self>, wanted: &Wanted) -> Result<Arc<Self>> {
        let shape = |variable: usize| self.meta.variables.get(variable).map(|about| &about.shape);
        Ok(match *wanted {
            Wanted::All => self.clone(),
            Wanted::Box { variable, ref region }
                if shape(variable).is_some_and(|shape| region.fits(shape)) =>
            {
                self.select([(variable, self.positions_in(variable, region).collect())], None).into()
            }
            Wanted::Rank { variable, rank } if shape(variable).is_some() => {
                self.select([(variable, self.of_rank(variable, rank))], Some(rank)).into()
            }
            _ => bail!(Invalid, "the step has no such variable or box"),
        })
    }

    /// With a block that is the whole array, which the other ranks' only repeat.
    fn of_rank(&self, variable: usize, rank: u32) -> Vec<usize> {
        let VariableMeta { blocks, shape, .. } = &self.meta.variables[variable];
        let is_whole = blocks.first().is_some_and(|first| first.rank != rank && first.region.count == *shape);
        is_whole.then_some(0).into_iter().chain(blocks_of_rank(blocks, rank)).collect()
    }

    /// Some blocks of some variables. Of a forwarded step's original blocks it keeps those of `rank`.
    fn select(&self, chosen: impl IntoIterator<Item = (usize, Vec<usize>)>, rank: Option<u32>) -> Self {
        let (mut variables, mut pieces, mut written) = (Vec::new(), Vec::<Vec<Pieces>>::new(), Vec::new());
        for (variable, positions) in chosen {
            let VariableMeta { name, dtype, shape, dims, fill, blocks } = &self.meta.variables[variable];
            let blocks = positions.iter().map(|&at| blocks[at].clone()).collect();
            let (name, dtype, shape, dims, fill) =
                (name.clone(), *dtype, shape.clone(), dims.clone(), fill.clone());
            variables.push(VariableMeta { name, dtype, shape, dims, fill, blocks });
            pieces.push(positions.iter().map(|&at| self.pieces[variable][at].clone()).collect());
            if let Some(all) = self.meta.original.as_ref().map(|original| &original.blocks[variable]) {
                written.push(all[rank.map_or(0..0, |rank| blocks_of_rank(all, rank))].to_vec());
            }
        }
        let mut used: Vec<_> = pieces.iter().flatten().flatten().map(|piece| piece.record).collect();
        used.sort_unstable();
        used.dedup();
        for Piece { record, .. } in pieces.iter_mut().flatten().flatten() {
            *record = used.partition_point(|own| own < record) as u64;
        }
        let original =
            self.meta.original.as_ref().map(|own| Box::new(Original { store: own.store, blocks: written }));
        let (attrs, missing, survey) = Default::default();
        Self {
            meta: Arc::new(StepMeta { ranks: self.meta.ranks, attrs, variables, missing, original }),
            records: used.into_iter().map(|record| self.records[record as usize]).collect(),
            pieces,
            lives: self.lives,
            survey,
        }
    }
}

#[cfg(test)]
mod tests {
    use millpond_model::{BlockMeta, ClientId, DType, RecordId};

    use super::*;
    use crate::codec;

    /// Each rank has appended `rank % 3` bytes, in a record of its own.
    fn appended(ranks: u32) -> Arc<Manifest> {
        let (mut blocks, mut pieces, mut end) = (Vec::new(), Vec::new(), 0);
        for rank in 0..ranks {
            let len = u64::from(rank % 3);
            blocks.push(BlockMeta { rank, region: Region::new(&[end], &[len]) });
            pieces.push(
                (len > 0).then_some(Piece { record: rank.into(), offset: 0, len }).into_iter().collect(),
            );
            end += len;
        }
        let (shape, dims) = ([end][..].into(), vec!["i".into()]);
        let variables =
            vec![VariableMeta { name: "x".into(), dtype: DType::UInt8, shape, dims, fill: None, blocks }];
        let (attrs, missing, original, survey) = Default::default();
        let meta = Arc::new(StepMeta { ranks, attrs, variables, missing, original });
        let records = (0..ranks).map(|rank| RecordId { client: ClientId(rank.into()), number: 0 }).collect();
        Arc::new(Manifest { meta, records, pieces: vec![pieces], lives: 0, survey })
    }

    #[test]
    fn a_rank_is_told_its_own_rows_and_no_more() {
        let whole = appended(30_000);
        for (rank, rows) in [(0, 0..0), (20_000, 19_999..20_001), (20_001, 20_001..20_001)] {
            let (manifest, outline) = whole.outline(rank);
            assert!(codec::len(&manifest) < 100);
            assert!(manifest.covers(0, &Region::new(&[rows.start], &[rows.end - rows.start])));
            assert!(!manifest.covers(0, &Region::new(&[rows.end], &[1])));
            assert_eq!(outline.rows, [Some(rows)]);
        }
    }

    #[test]
    fn a_box_has_just_its_records_and_one_outside_is_refused() {
        let whole = appended(30_000);
        let of =
            |variable, start| whole.excerpt(&Wanted::Box { variable, region: Region::new(&[start], &[3]) });
        assert_eq!(of(0, 20_000).unwrap().records, [20_000, 20_002, 20_003].map(|at| whole.records[at]));
        assert!(of(0, 29_999).is_err() && of(1, 0).is_err());
    }
}
