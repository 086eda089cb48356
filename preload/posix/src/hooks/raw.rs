//! `syscall`, which libraries use for calls that an older libc lacks.

use std::ffi::{c_int, c_long};

use super::{descriptors, folders, names, open, stat, transfers};
use crate::{
    argument::{Pointer, Text},
    handover, hook, life,
};

hooks! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long as real {
        // SAFETY: the caller gives the arguments that the number needs.
        unsafe { dispatch(number, [a, b, c, d, e, f], || real() as c_int) }
    }
}

/// # Safety
/// The arguments are those that the kernel takes for `number`.
#[inline]
unsafe fn dispatch(
    number: c_long,
    [a, b, c, d, e, f]: [usize; 6],
    real: impl FnOnce() -> c_int,
) -> Option<c_long> {
    // SAFETY: each function takes its arguments as the kernel does.
    unsafe {
        let text = |address: usize| Text::from_raw(address as _);
        match number {
            libc::SYS_openat => Some(open::open_at(a as _, text(b), c as _, d as _, real).into()),
            libc::SYS_close => Some(descriptors::close(a as _).into()),
            libc::SYS_close_range => {
                descriptors::before_closing(a as _, b as _, c as _);
                None
            }
            libc::SYS_statx => stat::status_at::<libc::statx>(a as _, text(b), c as _, Pointer::at(e), real)
                .map(c_long::from),
            libc::SYS_renameat2 => {
                names::rename_at((a as _, text(b)), (c as _, text(d)), e as _, real).map(c_long::from)
            }
            libc::SYS_getdents64 => {
                folders::read_entries(a as _, Pointer::at(b), c as u32 as _).map(|used| used as _)
            }
            libc::SYS_copy_file_range => {
                transfers::copy((a as _, Pointer::at(b)), (c as _, Pointer::at(d)), e, f as u32 == 0)
                    .map(|count| count as _)
            }
            // The kernel will be given descriptors in memory that no hook sees.
            libc::SYS_io_setup | libc::SYS_io_uring_setup => hook::serve(|| {
                life::stop_buffering();
                handover::each(|_, _| true).map(|()| None)
            }),
            _ => None,
        }
    }
}
