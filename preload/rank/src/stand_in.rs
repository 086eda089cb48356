//! MPICH's launcher kills all its children when one is killed, or when it loses a node. So its child only stands in for
//! the supervisor, which has a process group of its own and goes on without it.

use std::{
    ffi::c_int,
    io,
    os::unix::process::CommandExt,
    process::Command,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};

static SUPERVISOR: AtomicI32 = AtomicI32::new(0);

pub fn is_needed() -> bool {
    std::env::var_os("MPI_LOCALRANKID").is_some()
}

extern "C" fn pass_on(signal: c_int) {
    // SAFETY: it takes no pointer, and is allowed in a handler.
    unsafe { libc::kill(SUPERVISOR.load(Relaxed), signal) };
}

/// The launcher's daemon passes on its own pipes, and the launcher cannot end while anybody has them.
fn close_leaked_descriptors() {
    let kept = std::env::var("PMI_FD").ok().and_then(|descriptor| descriptor.parse().ok());
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<c_int> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2 && Some(descriptor) != kept) {
        // SAFETY: this process never returns to the code that may own it.
        unsafe { libc::close(descriptor) };
    }
}

/// Returns only if the supervisor cannot be started.
pub fn run(command: &mut Command) -> io::Error {
    close_leaked_descriptors();
    let mut supervisor = match command.process_group(0).spawn() {
        Ok(supervisor) => supervisor,
        Err(cause) => return cause,
    };
    SUPERVISOR.store(supervisor.id() as i32, Relaxed);
    // Whoever kills the program by its name does not mean this process.
    let _ = rustix::thread::set_name(c"millpond");
    for signal in [SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2] {
        // SAFETY: the handler is fit to be one.
        unsafe { libc::signal(signal, pass_on as *const () as usize) };
    }
    // One that was killed gets a successor, or else `run` finds the job unfinished.
    let status = supervisor.wait().map_or(1, |status| status.code().unwrap_or(0));
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(status) }
}
