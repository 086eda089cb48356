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
use millpond_model::error;

use crate::{
    args::{Launcher, Servers, Target, variable},
    output, preload,
};

/// The line with which a launched server ends its start-up messages.
pub const READY: &str = "ready";

/// For `run`, closing the child's stdin makes it drain and stop.
pub struct Launched {
    pub child: Child,
    pub messages: BufReader<PipeReader>,
}

pub fn up(store: &Target, servers: &Servers, this_command: &[OsString]) -> Result<()> {
    let started = launch(store, servers.count, Launcher::Up, this_command)?;
    let (dir, servers) = (store.dir.display(), running(store));
    let pids = servers.iter().map(|server| server.pid.to_string()).collect::<Vec<_>>().join(", ");
    let processes = if servers.len() == 1 { "process" } else { "processes" };
    output::print(match (started.is_empty(), servers.iter().all(|server| server.embedded)) {
        (false, _) => format!("{dir} is up, served by {processes} {pids}"),
        (true, false) => format!("{dir} is already up, served by {processes} {pids}"),
        (true, true) => format!(
            "{dir} is already up, but only until its writers close: its servers are embedded in {processes} {pids}"
        ),
    })
}

/// Whatever keeps the status from being known also keeps a server from starting, which then says why.
pub fn running(store: &Target) -> Vec<ServerStatus> {
    let servers = admin::status(&store.dir, store.settings()).map(|status| status.servers);
    servers.into_iter().flatten().filter(ServerStatus::is_reached).collect()
}

/// Returns when this node has `count` servers, and one for each leftover buffer, having passed on what they said
/// while they started.
pub fn launch(
    store: &Target,
    count: u32,
    launcher: Launcher,
    this_command: &[OsString],
) -> Result<Vec<Launched>> {
    let failed = |cause| Error::io(format_args!("cannot start a server for {}", store.dir.display()), cause);
    // All start together, since leftover buffers need a majority to go on.
    let slots = admin::vacant_slots(&store.dir, store.settings(), count)?;
    let spawned: Vec<_> =
        slots.into_iter().map(|slot| spawn_server(store, launcher, (slot, count), this_command)).collect();
    let (mut started, mut failure) = (Vec::new(), None);
    for server in spawned {
        match server.map_err(failed).and_then(|server| await_ready(store, server)) {
            Ok(server) => started.push(server),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    // Another launcher may have won the race, with a server that is still starting.
    if failure.as_ref().is_some_and(|error| error.message().ends_with(admin::SLOT_TAKEN)) {
        admin::await_steady(&store.dir, store.settings())?;
    }
    if let Some(error) = failure.filter(|_| running(store).len() < count.max(1) as usize) {
        for Launched { child, .. } in &mut started {
            let _ = rustix::process::kill_process(
                rustix::process::Pid::from_child(child),
                rustix::process::Signal::TERM,
            );
            let _ = child.wait();
        }
        return Err(error);
    }
    if !started.is_empty() {
        admin::await_steady(&store.dir, store.settings())?;
        let servers = running(store).len();
        if let Some(copies) = store.settings().copies.filter(|&copies| copies as usize > servers) {
            let servers = output::count(servers, "server");
            output::note(format_args!("warning: with {servers} there are fewer than {copies} copies"));
        }
    }
    Ok(started)
}

fn await_ready(store: &Target, mut server: Launched) -> Result<Launched> {
    let mut last_error = None;
    for line in server.messages.by_ref().split(b'\n').map_while(io::Result::ok) {
        let line = String::from_utf8_lossy(&line);
        if line == READY {
            return Ok(server);
        }
        match line.strip_prefix("millpond: error: ") {
            Some(message) => last_error = Some(error!(Unavailable, "{message}")),
            None => output::relay(format!("{line}\n").as_bytes()),
        }
    }
    let status = server.child.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string());
    Err(last_error.unwrap_or_else(|| {
        error!(Unavailable, "the server for {} ended as it started ({status})", store.dir.display())
    }))
}

/// The server gets a session of its own and none of our descriptors, so that it neither hears the terminal's
/// signals nor keeps a pipeline open.
fn spawn_server(
    store: &Target,
    launcher: Launcher,
    (slot, among): (u32, u32),
    this_command: &[OsString],
) -> io::Result<Launched> {
    let (program, args) = this_command.split_first().ok_or(io::ErrorKind::NotFound)?;
    let (messages, theirs) = io::pipe()?;
    let (name, stdin) = match launcher {
        Launcher::Up => ("up", Stdio::null()),
        Launcher::Run => ("run", Stdio::piped()),
    };
    let mut command = Command::new(program);
    command
        .args(args)
        .args([
            "serve",
            "--launched-by",
            name,
            "--slot",
            &slot.to_string(),
            "--among",
            &among.max(1).to_string(),
            "--",
        ])
        .arg(&store.dir);
    command.envs(store.flags.variables()).stdin(stdin).stdout(theirs.try_clone()?).stderr(theirs);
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
    // SAFETY: the closure makes only system calls, which take no pointer and are allowed after a fork.
    unsafe {
        command.pre_exec(move || {
            for &fd in &open {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(rustix::process::setsid().map(drop)?)
        });
    }
    Ok(Launched { child: command.spawn()?, messages: BufReader::new(messages) })
}
