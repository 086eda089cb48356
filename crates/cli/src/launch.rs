//! Starts `serve` as a process of its own, for `up` and `run`.
#![allow(unsafe_code)]

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, PipeReader, Read},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use millpond::{
    Error, Result,
    admin::{self, ServerStatus, settings::KNOWN},
};
use millpond_model::{bail, error};

use crate::{
    args::{Launcher, Target, variable},
    output,
};

/// The line with which a launched server ends its start-up messages.
pub const READY: &str = "ready";

pub enum Launch {
    /// For `run`, closing the child's stdin makes it drain and stop.
    Started {
        child: Child,
        messages: BufReader<PipeReader>,
    },
    AlreadyUp(ServerStatus),
}

pub fn up(store: &Target, this_command: &[OsString]) -> Result<()> {
    let dir = store.dir.display();
    output::print(match launch(store, Launcher::Up, this_command)? {
        Launch::Started { child, .. } => format!("{dir} is up, served by process {}", child.id()),
        Launch::AlreadyUp(ServerStatus { pid, embedded: false, .. }) => {
            format!("{dir} is already up, served by process {pid}")
        }
        Launch::AlreadyUp(ServerStatus { pid, .. }) => {
            format!("{dir} is already up, but only until its writers close: process {pid} embeds the server")
        }
    })
}

/// Returns when a server is ready, having passed on what it said while it started.
pub fn launch(store: &Target, launcher: Launcher, this_command: &[OsString]) -> Result<Launch> {
    // Whatever keeps the status from being known also keeps a server from starting, which then says why.
    let running = || admin::status(&store.dir, store.settings()).ok()?.servers.pop().map(Launch::AlreadyUp);
    if let Some(launch) = running() {
        return Ok(launch);
    }
    let failed = |cause| Error::io(format_args!("cannot start a server for {}", store.dir.display()), cause);
    let (mut child, mut messages) = spawn_server(store, launcher, this_command).map_err(failed)?;
    let mut last_error = None;
    for line in messages.by_ref().split(b'\n').map_while(io::Result::ok) {
        let line = String::from_utf8_lossy(&line);
        if line == READY {
            return Ok(Launch::Started { child, messages });
        }
        match line.strip_prefix("millpond: error: ") {
            Some(message) => last_error = Some(error!(Unavailable, "{message}")),
            None => output::relay(format!("{line}\n").as_bytes()),
        }
    }
    let status = child.wait().map_err(failed)?;
    // Another launcher may have won the race.
    match (running(), last_error) {
        (Some(launch), _) => Ok(launch),
        (None, Some(error)) => Err(error),
        (None, None) => {
            bail!(Unavailable, "the server for {} ended as it started ({status})", store.dir.display())
        }
    }
}

/// The server gets a session of its own and none of our descriptors, so that it neither hears the terminal's
/// signals nor keeps a pipeline open.
fn spawn_server(
    store: &Target,
    launcher: Launcher,
    this_command: &[OsString],
) -> io::Result<(Child, BufReader<PipeReader>)> {
    let (program, args) = this_command.split_first().ok_or(io::ErrorKind::NotFound)?;
    let (messages, theirs) = io::pipe()?;
    let (name, stdin) = match launcher {
        Launcher::Up => ("up", Stdio::null()),
        Launcher::Run => ("run", Stdio::piped()),
    };
    let mut command = Command::new(program);
    command.args(args).args(["serve", "--launched-by", name, "--"]).arg(&store.dir);
    command.envs(store.flags.variables()).stdin(stdin).stdout(theirs.try_clone()?).stderr(theirs);
    // This process has warned of unknown variables, and once is enough.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"MILLPOND_")
            && KNOWN.iter().all(|known| name != *variable(known.0))
        {
            command.env_remove(name);
        }
    }
    let open: Vec<i32> = (std::fs::read_dir("/proc/self/fd")?)
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok().filter(|&fd| fd > 2))
        .collect();
    // SAFETY: the closure makes only system calls, which take no pointer and are allowed after a fork.
    unsafe {
        command.pre_exec(move || {
            for &fd in &open {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(rustix::process::setsid().map(drop)?)
        });
    }
    Ok((command.spawn()?, BufReader::new(messages)))
}
