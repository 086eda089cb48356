use std::{collections::BTreeMap, fmt, ops::Range};

use serde::{Deserialize, Serialize};

use crate::{DType, Dims, Json, Region, Result, Serial, StoreId, bail, byte_count, names};

/// The highest step number: what C and Fortran can hold.
pub const STEP_NUMBER_MAX: u64 = i64::MAX as u64;

/// The largest group. The root lists the ranks that a transaction lacks, whether or not they ever existed.
pub const RANKS_MAX: u32 = 1 << 23;

pub type Attrs = BTreeMap<String, Json>;

/// One commit of one step.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepKey {
    pub stream: String,
    pub number: u64,
    pub serial: Serial,
}

impl fmt::Display for StepKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step {} of {:?}", self.number, self.stream)
    }
}

/// What a step holds. It is the same in the buffer and in the directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepMeta {
    /// The size of the group that wrote it.
    pub ranks: u32,
    pub attrs: Attrs,
    /// Sorted by name.
    pub variables: Vec<VariableMeta>,
    pub missing: Missing,
    /// If it was forwarded from another store. Its variables' blocks then only say how it arrived.
    pub original: Option<Box<Original>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Original {
    /// The store that sent it.
    pub store: StoreId,
    /// For each variable, the blocks that the program's ranks wrote.
    pub blocks: Vec<Vec<BlockMeta>>,
}

/// What a step committed without. Where those parts would be, its arrays read as their fill value, or zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missing {
    /// The ranks that a partial transaction went on without, ascending.
    pub ranks: Vec<u32>,
    /// The sub-transactions that failed, sorted.
    pub subs: Vec<String>,
}

impl Missing {
    pub fn is_empty(&self) -> bool {
        self.ranks.is_empty() && self.subs.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VariableMeta {
    pub name: String,
    pub dtype: DType,
    pub shape: Dims,
    /// A name for each axis.
    pub dims: Vec<String>,
    /// One little-endian element that holes read as. Without it the blocks cover the shape.
    #[serde(with = "serde_bytes")]
    pub fill: Option<Vec<u8>>,
    /// In rank order. They are disjoint, except that several ranks may each have put the whole array.
    pub blocks: Vec<BlockMeta>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockMeta {
    pub rank: u32,
    pub region: Region,
}

/// The positions of one rank's among blocks in rank order.
pub fn blocks_of_rank(blocks: &[BlockMeta], rank: u32) -> Range<usize> {
    let first = blocks.partition_point(|block| block.rank < rank);
    first..first + blocks[first..].partition_point(|block| block.rank == rank)
}

impl StepMeta {
    /// The position of a variable in `variables`.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.variables.binary_search_by(|variable| variable.name.as_str().cmp(name)).ok()
    }

    /// The size of all variables as dense arrays.
    pub fn bytes(&self) -> u64 {
        self.variables.iter().fold(0, |sum, variable| sum.saturating_add(variable.bytes()))
    }

    /// Whether it is safe to turn into paths, sizes and JSON.
    pub fn check(&self) -> Result<()> {
        self.attrs.values().try_for_each(|value| Json::check_syntax(value.as_str()))?;
        if !self.variables.is_sorted_by(|a, b| a.name < b.name) {
            bail!(Invalid, "the variables are not sorted by name");
        }
        if self.original.as_ref().is_some_and(|original| original.blocks.len() != self.variables.len()) {
            bail!(Invalid, "its variables are not those of the step that it is a copy of");
        }
        for (position, variable) in self.variables.iter().enumerate() {
            let name = &variable.name;
            names::check_variable(name)?;
            byte_count(variable.dtype, &variable.shape)?;
            if let Some(group) = names::groups_of(name).find(|group| self.find(group).is_some()) {
                bail!(Invalid, "{group:?} is a variable, so it cannot also be the group of {name:?}");
            }
            let mut blocks = variable.blocks.iter().chain(self.written_blocks(position));
            if variable.dims.len() != variable.shape.len()
                || variable.fill.as_ref().is_some_and(|fill| fill.len() != variable.dtype.size())
                || blocks.any(|block| !block.region.fits(&variable.shape))
            {
                bail!(
                    Invalid,
                    "the dimension names, fill value or blocks of {name:?} do not fit its shape and type"
                );
            }
        }
        Ok(())
    }

    /// Who wrote what of a variable, in rank order.
    pub fn written_blocks(&self, variable: usize) -> &[BlockMeta] {
        self.original.as_ref().map_or(&self.variables[variable].blocks, |original| &original.blocks[variable])
    }

    /// Whether a variable's blocks are whole rows, and follow each other in rank order, as appended ones do.
    pub fn is_stacked(&self, variable: usize) -> bool {
        let Some((&rows, row)) = self.variables[variable].shape.split_first() else { return false };
        let mut filled = self.written_blocks(variable).iter().filter(|block| block.region.elements() > 0);
        let follows = |end, BlockMeta { region, .. }: &BlockMeta| {
            (region.start[0] == end && region.count[1..] == *row).then(|| region.end(0))
        };
        filled.try_fold(0, follows) == Some(rows)
    }

    /// Of a variable that is stacked.
    pub fn rows_of_rank(&self, variable: usize, rank: u32) -> Range<u64> {
        let blocks = self.written_blocks(variable);
        let end_before = |position: usize| {
            let last = blocks[..position].iter().rfind(|block| block.region.elements() > 0);
            last.map_or(0, |block| block.region.end(0))
        };
        let own = blocks_of_rank(blocks, rank);
        end_before(own.start)..end_before(own.end)
    }

    /// The box that `rank` wrote: no rows if it wrote nothing, an error if its blocks make no one box.
    pub fn region_of_rank(&self, variable: usize, rank: u32) -> Result<Region> {
        let (VariableMeta { name, shape, .. }, blocks) =
            (&self.variables[variable], self.written_blocks(variable));
        let own = blocks[blocks_of_rank(blocks, rank)].iter().map(|block| &block.region);
        let filled = own.clone().filter(|region| region.elements() > 0);
        let Some(hull) = filled.clone().cloned().reduce(|hull, region| hull.hull(&region)) else {
            if let Some(empty) = own.clone().next() {
                return Ok(empty.clone());
            }
            let mut none = Region::whole(shape);
            match none.count.first_mut() {
                Some(rows) => *rows = 0,
                None => bail!(NotFound, "rank {rank} did not write the scalar {name:?}"),
            }
            return Ok(none);
        };
        if filled.map(Region::elements).fold(0, u64::saturating_add) != hull.elements() {
            bail!(Invalid, "rank {rank}'s blocks of {name:?} do not make one box; read them one by one");
        }
        Ok(hull)
    }
}

impl VariableMeta {
    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<u64>() * self.dtype.size() as u64
    }

    /// The names that its axes have unless a program gives some.
    pub fn default_dims(name: &str, axes: usize) -> Vec<String> {
        let leaf = name.rsplit('/').next().unwrap_or(name);
        (0..axes).map(|axis| format!("{leaf}_{axis}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_that_add_up_to_more_than_any_array_make_no_box() {
        let (name, shape, dims) = ("x".into(), Dims::from_slice(&[1 << 62]), vec!["i".into()]);
        let blocks = vec![BlockMeta { rank: 0, region: Region::whole(&shape) }; 5];
        let variables = vec![VariableMeta { name, dtype: DType::UInt8, shape, dims, fill: None, blocks }];
        let (attrs, missing) = Default::default();
        let meta = StepMeta { ranks: 1, attrs, variables, missing, original: None };
        assert!(meta.check().is_ok() && meta.region_of_rank(0, 0).is_err());
    }
}
