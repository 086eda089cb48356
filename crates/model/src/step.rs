use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{DType, Dims, Json, Region, Result, Serial, bail};

/// The highest step number: what C and Fortran can hold.
pub const STEP_NUMBER_MAX: u64 = i64::MAX as u64;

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

impl StepMeta {
    /// The position of a variable in `variables`.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.variables.binary_search_by(|variable| variable.name.as_str().cmp(name)).ok()
    }

    /// The size of all variables as dense arrays.
    pub fn bytes(&self) -> u64 {
        self.variables.iter().fold(0, |sum, variable| sum.saturating_add(variable.bytes()))
    }
}

impl VariableMeta {
    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<u64>() * self.dtype.size() as u64
    }

    /// The box that `rank` wrote: no rows if it wrote nothing, an error if its blocks make no one box.
    pub fn region_of_rank(&self, rank: u32) -> Result<Region> {
        let own = self.blocks.iter().filter(|block| block.rank == rank).map(|block| &block.region);
        let filled = own.clone().filter(|region| region.elements() > 0);
        let Some(hull) = filled.clone().cloned().reduce(|hull, region| hull.hull(&region)) else {
            if let Some(empty) = own.clone().next() {
                return Ok(empty.clone());
            }
            let mut none = Region::whole(&self.shape);
            match none.count.first_mut() {
                Some(rows) => *rows = 0,
                None => bail!(NotFound, "rank {rank} did not write the scalar {:?}", self.name),
            }
            return Ok(none);
        };
        if filled.map(Region::elements).sum::<u64>() != hull.elements() {
            bail!(
                Invalid,
                "rank {rank}'s blocks of {:?} do not make one box; read them one by one",
                self.name
            );
        }
        Ok(hull)
    }
}
