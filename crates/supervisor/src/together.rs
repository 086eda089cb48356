//! `--mpi-transport`: the ranks' first lives start their MPI together, through the launcher.
#![allow(unsafe_code)]

use std::{env, os::fd::BorrowedFd};

use millpond_carrier::Stage;
use millpond_model::Result;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::SendFlags,
};

use crate::{
    post::Post,
    records::{Joined, ONLY},
};

/// Tells the layer to start so. It gets each of the launcher's variables under this name, `_` and the variable's own,
/// and sets them only during `MPI_Init`. So the program finds the same ones in every life.
pub const VARIABLE: &str = "MILLPOND_REPLAY_TOGETHER";
pub const TOO_EARLY: &str =
    "before all ranks were through MPI_Init, which cannot be survived with --mpi-transport";
const ANSWER_PATIENCE: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// Ranks that all read each other's logs have no use for it.
pub fn is_wanted(post: &Post) -> bool {
    post.job.uses_mpi_transport && (post.site.plan.only_tcp || !post.site.plan.is_alone())
}

/// Whether other ranks may be in the real `MPI_Init`, where they would wait for ever for a first life that has died.
pub fn is_starting(post: &Post) -> Result<bool> {
    Ok(is_wanted(post) && post.records.get::<Joined>(ONLY)?.is_none())
}

/// Open MPI 4's launcher can hang for good if a process dies while it connects. A little later the process is past
/// that, and waits for the others.
pub fn may_be_connecting(post: &Post) -> bool {
    post.board.stage() == Stage::Starting && is_starting(post).unwrap_or(false)
}

/// MPICH's launcher fails a job in which a process has not said this, and no rank's real `MPI_Finalize` gets so far.
pub fn take_leave(post: &Post) {
    let descriptor = env::var("PMI_FD").ok().and_then(|number| number.parse::<u16>().ok());
    let Some(descriptor) = descriptor.filter(|_| is_wanted(post)) else { return };
    // SAFETY: it was inherited, and nothing in this process closes it.
    let launcher = unsafe { BorrowedFd::borrow_raw(descriptor.into()) };
    if rustix::net::send(launcher, b"cmd=finalize\n", SendFlags::NOSIGNAL).is_ok()
        && poll(&mut [PollFd::new(&launcher, PollFlags::IN)], Some(&ANSWER_PATIENCE)) == Ok(1)
    {
        let _ = rustix::io::read(launcher, &mut [0; 256]);
    }
}
