//! Children that are to outlive this command's terminal, and perhaps the command.
#![allow(unsafe_code)]

use std::{
    io::{self, PipeReader},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::{Child, Command},
};

use millpond::admin::settings::KNOWN;

use crate::{args::variable, preload};

#[derive(Clone, Copy, PartialEq)]
pub enum Tie {
    Child,
    /// The `Child` ends at once, and leaves the program in its process group. At a job's end, Slurm may send SIGTERM to
    /// all that descends from its script, and srun would answer that by killing the servers in mid-drain.
    Orphan,
}

/// The child gets a session of its own and none of our descriptors, so that it neither hears the terminal's signals nor
/// keeps a pipeline open. Returns what it prints too.
pub fn spawn(mut command: Command, tie: Tie) -> io::Result<(Child, PipeReader)> {
    let (messages, theirs) = io::pipe()?;
    command.stdout(theirs.try_clone()?).stderr(theirs);
    // This process has warned of unknown variables, and once is enough.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"MILLPOND_")
            && KNOWN.iter().all(|known| name != *variable(known.0))
        {
            command.env_remove(name);
        }
    }
    // A preloaded script may be the one that starts servers.
    match preload::foreign_preloads() {
        Some(others) => command.env(preload::LD_PRELOAD, others),
        None => command.env_remove(preload::LD_PRELOAD),
    };
    let open: Vec<i32> = (std::fs::read_dir("/proc/self/fd")?)
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok().filter(|&fd| fd > 2))
        .collect();
    let reader = messages.as_raw_fd();
    // SAFETY: the closure makes only system calls, which take no pointer and are allowed after a fork.
    unsafe {
        command.pre_exec(move || {
            for &fd in &open {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            rustix::process::setsid()?;
            if tie == Tie::Orphan {
                // A launcher that holds both ends gets no SIGPIPE when this command has gone.
                libc::fcntl(reader, libc::F_SETFD, 0);
                match libc::fork() {
                    -1 => return Err(io::Error::last_os_error()),
                    0 => {}
                    _ => libc::_exit(0),
                }
            }
            Ok(())
        });
    }
    Ok((command.spawn()?, messages))
}

/// This command again, with more arguments to come.
pub fn again(this_command: &[std::ffi::OsString]) -> Command {
    let mut command = Command::new(&this_command[0]);
    command.args(&this_command[1..]);
    command
}
