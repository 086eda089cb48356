//! How a step is cut up for the journey. Both ends work this out alone, so it is part of the protocol.

use millpond_model::{CHECKSUM_SPAN_BYTES, Region, StepMeta};

const PART_BYTES_MIN: u64 = 2 << 20;
pub(crate) const PART_BYTES_MAX: u64 = 128 << 20;
/// A larger step gets larger parts, since each is a block in the receiver's vote.
const PARTS_WANTED_MAX: u64 = 1 << 18;

pub(crate) struct Part {
    pub variable: usize,
    pub region: Region,
}

/// For a step or a file of so many bytes.
pub(crate) fn part_bytes(bytes: u64) -> u64 {
    (bytes / PARTS_WANTED_MAX).clamp(PART_BYTES_MIN, PART_BYTES_MAX)
}

/// None is empty, and none has any of a hole.
pub(crate) fn cut(meta: &StepMeta) -> Vec<Part> {
    let mut boxes = Vec::new();
    for (position, variable) in meta.variables.iter().enumerate() {
        let mut blocks: Vec<_> = variable.blocks.iter().map(|block| block.region.clone()).collect();
        // Several ranks may each have put the whole array.
        blocks.dedup();
        // Blocks are read fastest one by one, unless they are small.
        if variable.fill.is_none() && variable.bytes() < blocks.len() as u64 * CHECKSUM_SPAN_BYTES {
            blocks = vec![Region::whole(&variable.shape)];
        }
        boxes.extend(blocks.into_iter().map(|region| (position, region, variable.dtype.size() as u64)));
    }
    let bytes =
        boxes.iter().fold(0, |sum: u64, (_, region, size)| sum.saturating_add(region.elements() * size));
    let part_bytes = part_bytes(bytes);
    let parts = boxes.iter().flat_map(|&(variable, ref region, size)| {
        region.slabs(part_bytes / size).map(move |region| Part { variable, region })
    });
    parts.collect()
}
