//! The arrays that a stream protects: putting them into a step, and filling them from one.

use std::{collections::BTreeMap, ffi::c_void, ops::Range, ptr::NonNull};

use millpond::{DType, Layout, Region, Result, Step, Store, Variable, Writer};
use millpond_model::{Dims, bail, byte_count, names};
use smallvec::smallvec;

use crate::{
    args,
    block::{Block, Memory},
};

/// The header binds the caller to keep every pointer in here valid while it is protected, and to leave
/// the arrays alone during a checkpoint or a resume. The `unsafe` blocks rest on that.
#[derive(Default)]
pub struct Protected(BTreeMap<String, Array>);

// SAFETY: the pointers are to the caller's memory, which belongs to no thread.
unsafe impl Send for Protected {}

pub enum Array {
    Fixed(Block, Memory),
    Appended(Rows),
}

/// An array whose place and length are read anew at each use.
pub struct Rows {
    pub dtype: DType,
    pub row_elements: u64,
    pub pointer: NonNull<*const c_void>,
    pub count: NonNull<i64>,
}

impl Protected {
    pub fn insert(&mut self, name: &str, array: Array) -> Result<()> {
        names::check_variable(name)?;
        if let Array::Fixed(block, _) = &array {
            block.layout()?;
            let (region, shape) = (Region::new(&block.start, &block.count), block.global_shape());
            byte_count(block.dtype, shape)?;
            if !region.fits(shape) {
                bail!(Invalid, "the block {region} of {name:?} lies outside its shape {shape:?}");
            }
        }
        let prefix = format!("{name}/");
        let below = self.0.range(prefix.clone()..).next().map(|(other, _)| other.as_str());
        let above = names::groups_of(name).find(|group| self.0.contains_key(*group));
        if let Some(other) = above.or(below.filter(|other| other.starts_with(&prefix))) {
            bail!(
                Invalid,
                "{name:?} collides with the protected {other:?}: a variable cannot also be a group"
            );
        }
        self.0.insert(name.to_owned(), array);
        Ok(())
    }

    pub fn remove(&mut self, name: &str) -> Result<()> {
        if self.0.remove(name).is_none() {
            bail!(NotFound, "{name:?} is not protected");
        }
        Ok(())
    }

    pub fn put(&self, writer: &Writer) -> Result<()> {
        self.0.iter().try_for_each(|(name, array)| match array {
            Array::Fixed(block, memory) => {
                // SAFETY: see `Protected`.
                writer.put(name, &unsafe { memory.view(block) }?, block.layout()?)
            }
            Array::Appended(rows) => {
                let (block, memory) = rows.now().map_err(|error| error.context(format_args!("{name:?}")))?;
                // SAFETY: see `Protected`.
                writer.put(name, &unsafe { memory.view(&block) }?, Layout::new().append())
            }
        })
    }

    /// Checks every array against the step before it fills the first.
    pub fn fill(&self, step: &Step, store: &Store) -> Result<()> {
        let mut reads = Vec::new();
        let mut counts = Vec::new();
        for (name, array) in &self.0 {
            let variable = step.variable(name)?;
            let read = match array {
                Array::Fixed(block, memory) => {
                    if (variable.dtype(), variable.shape()) != (block.dtype, block.global_shape()) {
                        return differs(
                            &variable,
                            format_args!("{} {:?}", block.dtype, block.global_shape()),
                        );
                    }
                    // SAFETY: see `Protected`.
                    (unsafe { memory.view_mut(block) }?, block.start.clone())
                }
                Array::Appended(rows) => {
                    let (block, memory) = rows.for_share(&variable, share(step, &variable, store)?)?;
                    counts.push((rows.count, block.count[0]));
                    // SAFETY: see `Protected`; `for_share` checked the room.
                    (unsafe { memory.view_mut(&block) }?, block.start)
                }
            };
            reads.push((variable, read));
        }
        if let Some((_, rows)) = counts.iter().find(|a| counts.iter().any(|b| a.0 == b.0 && a.1 != b.1)) {
            bail!(Invalid, "appended variables share one count, but only some of them have {rows} rows here");
        }
        for (variable, (mut array, start)) in reads {
            variable.read(&mut array, &start)?;
        }
        for (count, rows) in counts {
            // SAFETY: see `Protected`.
            unsafe { count.write(rows as i64) };
        }
        Ok(())
    }
}

impl Rows {
    fn now(&self) -> Result<(Block, Memory)> {
        let mut count: Dims = smallvec![self.rows()?];
        count.extend(Some(self.row_elements).filter(|&elements| elements != 1));
        self.block(0, count)
    }

    fn for_share(&self, stored: &Variable, share: Range<u64>) -> Result<(Block, Memory)> {
        if (stored.dtype(), stored.shape()[1..].iter().product()) != (self.dtype, self.row_elements) {
            return differs(stored, format_args!("{} in rows of {}", self.dtype, self.row_elements));
        }
        let mut count = Dims::from_slice(stored.shape());
        count[0] = share.end - share.start;
        let (name, room) = (stored.name(), self.rows()?);
        if room < count[0] {
            bail!(
                Invalid,
                "{name:?} has {} rows for this rank, but its count is {room}; allocate what \
                 millpond_resume_count gives, and set the count to that",
                count[0]
            );
        }
        self.block(share.start, count).map_err(|error| error.context(format_args!("{name:?}")))
    }

    fn rows(&self) -> Result<u64> {
        // SAFETY: see `Protected`.
        args::unsigned(unsafe { self.count.read() }, "count")
    }

    fn block(&self, first_row: u64, count: Dims) -> Result<(Block, Memory)> {
        let mut start: Dims = smallvec![0; count.len()];
        start[0] = first_row;
        let block = Block { dtype: self.dtype, shape: None, start, count };
        // SAFETY: see `Protected`.
        let data = unsafe { self.pointer.read() };
        if data.is_null() && block.count[0] > 0 {
            bail!(Invalid, "its pointer is NULL, but it has {} rows", block.count[0]);
        }
        Memory::dense(&block, data).map(|memory| (block, memory))
    }
}

fn differs<T>(stored: &Variable, protected: std::fmt::Arguments) -> Result<T> {
    bail!(
        Invalid,
        "{:?} is stored as {} {:?}, but protected as {protected}; protect it as stored, or rewind the stream",
        stored.name(),
        stored.dtype(),
        stored.shape()
    )
}

/// The rows of a variable that this rank resumes with. An even share depends on the length alone, so
/// variables of one length split alike.
pub fn share(step: &Step, variable: &Variable, store: &Store) -> Result<Range<u64>> {
    let Some(&rows) = variable.shape().first() else {
        bail!(Invalid, "{:?} is stored as a scalar, which has no rows to share", variable.name());
    };
    let own =
        (step.ranks() == store.size()).then(|| variable.rows_of_rank(store.rank())).transpose()?.flatten();
    let cut = |rank: u32| (u128::from(rows) * u128::from(rank) / u128::from(store.size())) as u64;
    Ok(own.unwrap_or_else(|| cut(store.rank())..cut(store.rank() + 1)))
}
