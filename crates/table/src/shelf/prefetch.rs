//! Asks for bytes before they are read, since a scan spends most of its time waiting for memory.
#![allow(unsafe_code)]

const CACHE_LINE_BYTES: usize = 64;
/// Within anything longer the processor looks ahead by itself.
const BYTES_MAX: usize = 2 << 10;

/// Begins to bring the bytes into the processor's cache.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    bytes[..bytes.len().min(BYTES_MAX)].iter().step_by(CACHE_LINE_BYTES).for_each(prefetch_line);
}

#[inline]
#[allow(unused_variables)]
fn prefetch_line(byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has the instruction, which changes nothing that a program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(
            std::ptr::from_ref(byte).cast(),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the same.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) byte, options(nostack, readonly, preserves_flags));
    }
}
