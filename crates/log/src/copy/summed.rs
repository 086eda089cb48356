//! A streaming copy that gives the CRC32C of its bytes, for verified reads.
//!
//! The checksum is computed while the processor waits for memory, and so takes almost no time.

use std::{
    arch::x86_64::{__m256i, _mm_crc32_u8, _mm_crc32_u64, _mm256_loadu_si256, _mm256_stream_si256},
    ptr,
};

use super::LINE_BYTES;

/// The CRC instruction takes three cycles, and a new one can start in each.
const LANES: usize = 3;
/// CRC32C's, with the lowest power in the highest bit, as in every polynomial here.
const POLYNOMIAL: u32 = 0x82f6_3b78;
const ONE: u32 = 1 << 31;

/// Copies `from` to `to` and returns its CRC32C, or does nothing if this processor lacks the instructions.
///
/// # Safety
/// As for [`Stores::copy`](super::Stores::copy) with streamed stores.
pub(super) unsafe fn copy(to: *mut u8, from: &[u8]) -> Option<u32> {
    let able = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("sse4.2");
    // SAFETY: the caller's promise, and the processor has both features.
    able.then(|| unsafe { copy_in_lanes(to, from) })
}

#[target_feature(enable = "avx2,sse4.2")]
unsafe fn copy_in_lanes(to: *mut u8, from: &[u8]) -> u32 {
    let (head, rest) = from.split_at((to.addr().wrapping_neg() % LINE_BYTES).min(from.len()));
    // An odd number of lines, since lanes that lie whole pages apart are several times slower.
    let lines = rest.len() / (LANES * LINE_BYTES);
    let lane_bytes = (if lines.is_multiple_of(2) { lines.saturating_sub(1) } else { lines }) * LINE_BYTES;
    let (body, tail) = rest.split_at(LANES * lane_bytes);

    let mut sums = [0; LANES];
    sums[0] = u64::from(extend(!0, head));
    for offset in (0..lane_bytes).step_by(LINE_BYTES) {
        // SAFETY: each line is inside `body`, and its place in `to` is aligned because it follows `head`.
        unsafe {
            let line = |lane: usize| body.as_ptr().add(lane * lane_bytes + offset);
            // Before the stores, because a load that follows one at the same offset in its page waits for it.
            for word in 0..LINE_BYTES / 8 {
                for (lane, sum) in sums.iter_mut().enumerate() {
                    *sum = _mm_crc32_u64(*sum, line(lane).cast::<u64>().add(word).read_unaligned());
                }
            }
            for lane in 0..LANES {
                let from = line(lane).cast::<__m256i>();
                let to = to.add(head.len() + lane * lane_bytes + offset).cast::<__m256i>();
                let halves = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
                _mm256_stream_si256(to, halves[0]);
                _mm256_stream_si256(to.add(1), halves[1]);
            }
        }
    }
    // SAFETY: these are the two ends of the caller's range.
    unsafe {
        ptr::copy_nonoverlapping(head.as_ptr(), to, head.len());
        ptr::copy_nonoverlapping(tail.as_ptr(), to.add(from.len() - tail.len()), tail.len());
    }
    let past_lane = x_to_the(8 * lane_bytes);
    !extend(sums.into_iter().fold(0, |before, sum| multiply(before, past_lane) ^ sum as u32), tail)
}

#[target_feature(enable = "sse4.2")]
fn extend(sum: u32, bytes: &[u8]) -> u32 {
    bytes.iter().fold(sum, |sum, &byte| _mm_crc32_u8(sum, byte))
}

/// Multiplying a sum by this moves it past `power` bits of zeros.
fn x_to_the(power: usize) -> u32 {
    (0..usize::BITS - power.leading_zeros()).rev().fold(ONE, |result, bit| {
        let squared = multiply(result, result);
        if power >> bit & 1 == 1 { times_x(squared) } else { squared }
    })
}

fn multiply(a: u32, b: u32) -> u32 {
    (0..32).fold(0, |product, bit| times_x(product) ^ ((a >> bit & 1) * b))
}

fn times_x(a: u32) -> u32 {
    (a >> 1) ^ ((a & 1) * POLYNOMIAL)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{copy::Stores, crc32c};

    #[test]
    fn it_equals_a_plain_copy_and_checksum_at_every_alignment() {
        let source: Vec<u8> = (0..300_000u32).map(|i| (i.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
        for to in 0..=LINE_BYTES {
            for len in [0, 1, 63, 191, 192, 255, 384, 640, 40_001, 256 << 10] {
                let from = &source[len % 7..][..len];
                let (mut got, mut expected) = (vec![0; len + 200], vec![0; len + 200]);
                expected[to..to + len].copy_from_slice(from);
                // SAFETY: the range is inside `got`.
                let Some(checksum) = (unsafe { copy(got[to..].as_mut_ptr(), from) }) else { return };
                Stores::Streamed.finish();
                assert!(got == expected && checksum == crc32c(from), "{len} bytes to {to}");
            }
        }
    }
}
