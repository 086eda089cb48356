//! Copies of contiguous bytes.
//!
//! An ordinary store first reads its cache line from memory, and evicts the application's data.
//! A streaming (non-temporal) store of a whole line does neither.

use std::{
    ptr,
    sync::atomic::{self, Ordering},
};

use super::LINE_BYTES;

/// A smaller array fits in the cache, where ordinary stores are faster.
const STREAMED_ARRAY_BYTES_MIN: u64 = 1 << 20;
/// A smaller piece does not repay the fence after it.
const STREAMED_PIECE_BYTES_MIN: usize = 32 << 10;
/// A file's writes add up to more than the cache holds, and ordinary stores would first load each line.
const STREAMED_WRITE_BYTES_MIN: usize = 4 << 10;
/// Within a larger block, the processor foresees most lines by itself.
const SMALL_BLOCK_BYTES_MAX: usize = 8 << 10;

/// Copies a number of whole lines, at least one, from the second address to the first, which is aligned.
type Kernel = unsafe fn(*mut u8, *const u8, usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    Streamed,
}

impl Stores {
    #[inline]
    pub fn choose(array_bytes: u64, piece_bytes: usize) -> Self {
        let large = array_bytes >= STREAMED_ARRAY_BYTES_MIN && piece_bytes >= STREAMED_PIECE_BYTES_MIN;
        if large { Self::Streamed } else { Self::Cached }
    }

    #[inline]
    pub fn for_file(write_bytes: usize) -> Self {
        if write_bytes >= STREAMED_WRITE_BYTES_MIN { Self::Streamed } else { Self::Cached }
    }

    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`], and [`finish`](Self::finish) comes before any use of the bytes.
    #[inline]
    pub unsafe fn copy(self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise, and the kernel is one that this processor has.
        unsafe {
            match self {
                Self::Streamed if len >= 2 * LINE_BYTES => copy_with(best_kernel(), to, from, len),
                _ => ptr::copy_nonoverlapping(from, to, len),
            }
        }
    }

    /// Orders the copies before every later store. Streaming stores are not ordered by themselves.
    #[inline]
    pub fn finish(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streamed {
            // SAFETY: every x86-64 processor has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
        atomic::fence(Ordering::Release);
    }
}

/// Starts to load a line that the processor would not foresee. Any address is harmless.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let _ = address;
    }
}

/// Small blocks come one after another, so this starts to load where the next one of `len` bytes will go.
#[inline]
pub(crate) fn expect_next(to: *const u8, len: usize) {
    if len <= SMALL_BLOCK_BYTES_MAX {
        (0..len).step_by(LINE_BYTES).for_each(|offset| prefetch(to.wrapping_add(offset)));
    }
}

/// The kernels that this processor can run, best first.
fn kernels() -> impl Iterator<Item = Kernel> {
    [
        #[cfg(target_arch = "x86_64")]
        is_x86_feature_detected!("avx2").then_some(avx2 as Kernel),
        #[cfg(target_arch = "aarch64")]
        std::arch::is_aarch64_feature_detected!("neon").then_some(neon as Kernel),
        Some(portable as Kernel),
    ]
    .into_iter()
    .flatten()
}

fn best_kernel() -> Kernel {
    kernels().next().unwrap_or(portable)
}

/// # Safety
/// As for [`Stores::copy`], with at least two lines' worth of bytes.
unsafe fn copy_with(kernel: Kernel, to: *mut u8, from: *const u8, len: usize) {
    let head = to.addr().wrapping_neg() % LINE_BYTES;
    let lines = (len - head) / LINE_BYTES;
    let tail = head + lines * LINE_BYTES;
    // SAFETY: the three parts make up the caller's range, and the middle one is aligned and not empty.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        kernel(to.add(head), from.add(head), lines);
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
    }
}

unsafe fn portable(to: *mut u8, from: *const u8, lines: usize) {
    // SAFETY: the contract of `Kernel`.
    unsafe { ptr::copy_nonoverlapping(from, to, lines * LINE_BYTES) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn avx2(to: *mut u8, from: *const u8, lines: usize) {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_stream_si256};
    let (to, from) = (to.cast::<__m256i>(), from.cast::<__m256i>());
    for line in 0..lines {
        // SAFETY: the contract of `Kernel`. A line is two vectors.
        unsafe {
            let halves = [_mm256_loadu_si256(from.add(2 * line)), _mm256_loadu_si256(from.add(2 * line + 1))];
            _mm256_stream_si256(to.add(2 * line), halves[0]);
            _mm256_stream_si256(to.add(2 * line + 1), halves[1]);
        }
    }
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
unsafe fn neon(to: *mut u8, from: *const u8, lines: usize) {
    // SAFETY: the contract of `Kernel`. Each turn moves one line. STNP has no intrinsic.
    unsafe {
        std::arch::asm!(
            "2:",
            "ldp q0, q1, [{from}]",
            "ldp q2, q3, [{from}, #32]",
            "add {from}, {from}, #64",
            "subs {lines}, {lines}, #1",
            "stnp q0, q1, [{to}]",
            "stnp q2, q3, [{to}, #32]",
            "add {to}, {to}, #64",
            "b.ne 2b",
            from = inout(reg) from => _,
            to = inout(reg) to => _,
            lines = inout(reg) lines => _,
            out("v0") _, out("v1") _, out("v2") _, out("v3") _,
            options(nostack),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_equals_a_plain_copy_at_every_alignment() {
        let source: Vec<u8> = (0..40_000).map(|i| (i % 251) as u8 + 1).collect();
        for kernel in kernels() {
            for to in 0..=LINE_BYTES {
                for (from, len) in [(0, 128), (1, 129), (31, 191), (7, 192), (64, 4096), (33, 39_001)] {
                    let (mut got, mut expected) = (vec![0; len + 200], vec![0; len + 200]);
                    expected[to..to + len].copy_from_slice(&source[from..from + len]);
                    // SAFETY: both ranges are inside their vectors.
                    unsafe { copy_with(kernel, got[to..].as_mut_ptr(), source[from..].as_ptr(), len) };
                    Stores::Streamed.finish();
                    assert!(got == expected, "{len} bytes from {from} to {to}");
                }
            }
        }
    }
}
