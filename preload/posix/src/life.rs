//! The start and end of a process, and its forks.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    mem::ManuallyDrop,
    ptr,
    sync::{
        MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::{
    agent, config, handover, hook, stream,
    table::{self, Table},
    working::WORKING,
};

static BUFFERING: AtomicBool = AtomicBool::new(true);

thread_local! {
    /// Held across a fork, so that the child finds the table whole.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Table>>>> = const { Cell::new(None) };
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    fn __cxa_at_quick_exit(handler: extern "C" fn(), library: *mut c_void) -> c_int;
}

pub fn begin() {
    extern "C" fn at_exit(_: c_int, _: *mut c_void) {
        stream::flush_all();
        end();
    }
    let before = hook::errno();
    if config::load().is_some() {
        // SAFETY: the handlers take what these calls give them, and a preloaded library is never unloaded.
        unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
            // Handlers run in reverse, and the one that runs all destructors is yet to be registered. So this
            // is last.
            on_exit(at_exit, ptr::null_mut());
            __cxa_at_quick_exit(end, ptr::null_mut());
        }
    }
    hook::set_errno(before);
}

/// Closes all served files cleanly.
pub extern "C" fn end() {
    hook::aside(|| {
        if agent::have_started() {
            // A file that is opened from now on would never be closed.
            stop_buffering();
            let open = table::lock().clear(0, c_int::MAX);
            // Each failure has been reported, and the other files still count.
            open.iter().for_each(|description| _ = description.close());
        }
        agent::leave()
    });
}

/// From now on each file is handed over as it is opened.
pub fn stop_buffering() {
    BUFFERING.store(false, Relaxed);
}

pub fn is_buffering() -> bool {
    BUFFERING.load(Relaxed)
}

/// Parent and child share each description, which only the kernel can arrange.
extern "C" fn before_fork() {
    hook::aside(|| {
        let handed = handover::each(|_, _| true);
        FORKING.set(Some(ManuallyDrop::new(table::lock())));
        handed
    });
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    agent::forget();
    // `daemon` goes on to change the working directory.
    WORKING.moved();
    if let Some(table) = FORKING.take() {
        ManuallyDrop::into_inner(table).disown();
    }
}
