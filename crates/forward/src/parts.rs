//! How a step is cut up for the journey. Both ends work this out alone, so it is part of the protocol.

use millpond_model::{CHECKSUM_SPAN_BYTES, Region, Result, StepMeta, bail};

const PART_BYTES_MIN: u64 = 2 << 20;
pub(crate) const PART_BYTES_MAX: u64 = 128 << 20;
/// A larger step gets larger parts, since each is a block in the receiver's vote.
const PARTS_WANTED_MAX: u64 = 1 << 18;
/// No vote has room for more.
const PARTS_MAX: usize = 1 << 21;

pub struct Part {
    pub variable: usize,
    pub region: Region,
}

/// For a step or a file of so many bytes.
pub(crate) fn part_bytes(bytes: u64) -> u64 {
    (bytes / PARTS_WANTED_MAX).clamp(PART_BYTES_MIN, PART_BYTES_MAX)
}

/// None is empty, and none has any of a hole.
pub fn cut(meta: &StepMeta) -> Result<Vec<Part>> {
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
    let counts = boxes.iter().map(|(_, region, size)| region.slabs(part_bytes / size).size_hint().0);
    let count = counts.fold(0, usize::saturating_add);
    if count > PARTS_MAX {
        bail!(Invalid, "a step would be forwarded in {count} parts; the limit is {PARTS_MAX}");
    }
    let parts = boxes.iter().flat_map(|&(variable, ref region, size)| {
        region.slabs(part_bytes / size).map(move |region| Part { variable, region })
    });
    Ok(parts.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_of_an_exbibyte_is_refused_before_it_is_cut() {
        use millpond_model::{BlockMeta, DType, Dims, VariableMeta};
        let count = |len: u64| {
            let (name, shape, dims) = ("x".into(), Dims::from_slice(&[len]), vec!["i".into()]);
            let blocks = vec![BlockMeta { rank: 0, region: Region::whole(&shape) }];
            let variables = vec![VariableMeta { name, dtype: DType::UInt8, shape, dims, fill: None, blocks }];
            let (attrs, missing) = Default::default();
            Some(cut(&StepMeta { ranks: 1, attrs, variables, missing, original: None }).ok()?.len())
        };
        assert_eq!([5 << 20, (1 << 48) + 1, 1 << 60].map(count), [Some(3), None, None]);
    }
}
