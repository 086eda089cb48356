//! Servers on this host, each a child that runs `serve`.

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, PipeReader, Read},
    process::{Child, Stdio},
    sync::mpsc,
};

use millpond::{Error, Result, admin};
use millpond_model::error;
use rustix::process::{Pid, Signal, kill_process};

use super::{
    child::{self, Tie},
    running,
};
use crate::{
    FAILURE,
    args::{Launcher, Target},
    output,
    serve::spawn,
};

/// The line with which a launched server ends its start-up messages.
pub const READY: &str = "ready";
pub const ERROR_PREFIX: &str = "millpond: error: ";

/// Unless they are from `up`, dropping this makes them drain and stop.
pub struct Local<'a> {
    store: &'a Target,
    launcher: Launcher,
    this_command: &'a [OsString],
    servers: Vec<Server>,
}

struct Server {
    child: Child,
    /// Disconnects once all that the server printed has been passed on.
    relayed: mpsc::Receiver<()>,
}

struct Starting {
    child: Child,
    messages: BufReader<PipeReader>,
}

impl<'a> Local<'a> {
    pub fn new(store: &'a Target, launcher: Launcher, this_command: &'a [OsString]) -> Self {
        Self { store, launcher, this_command, servers: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.servers.len()
    }

    /// Returns when this node has `count` servers, and one for each leftover buffer, having passed on what they said
    /// while they started. True if it started any.
    pub fn start(&mut self, count: u32) -> Result<bool> {
        let (store, before) = (self.store, self.len());
        let failed =
            |cause| Error::io(format_args!("cannot start a server for {}", store.dir.display()), cause);
        // All start together, since leftover buffers need a majority to go on.
        let slots = admin::vacant_slots(&store.dir, store.settings(), count)?;
        let spawned: Vec<_> = slots.into_iter().map(|slot| self.spawn_server(slot, count)).collect();
        let mut failure = None;
        for server in spawned {
            let ready = server.map_err(failed).and_then(|server| self.await_ready(server));
            failure = failure.or(ready.err());
        }
        // Another launcher may have won the race, with a server that is still starting.
        if failure.as_ref().is_some_and(|error| error.message().ends_with(admin::SLOT_TAKEN)) {
            admin::await_steady(&store.dir, store.settings())?;
        }
        let node = super::node_of_this_process(store);
        let here = || running(store).iter().filter(|server| super::node_of(server) == node).count();
        if let Some(error) = failure.filter(|_| here() < count.max(1) as usize) {
            for Server { mut child, .. } in self.servers.drain(before..) {
                let _ = kill_process(Pid::from_child(&child), Signal::TERM);
                let _ = child.wait();
            }
            return Err(error);
        }
        Ok(self.len() > before)
    }

    fn spawn_server(&self, slot: u32, among: u32) -> io::Result<Starting> {
        let (name, stdin) =
            if self.launcher == Launcher::Up { ("up", Stdio::null()) } else { ("run", Stdio::piped()) };
        let mut command = child::again(self.this_command);
        command.args(["serve", "--launched-by", name, "--slot", &slot.to_string()]);
        command.args(["--among", &among.max(1).to_string(), "--"]).arg(&self.store.dir);
        command.envs(self.store.flags.variables()).stdin(stdin);
        let (child, messages) = child::spawn(command, Tie::Child)?;
        Ok(Starting { child, messages: BufReader::new(messages) })
    }

    fn await_ready(&mut self, Starting { mut child, mut messages }: Starting) -> Result<()> {
        let mut last_error = None;
        let is_ready = messages.by_ref().split(b'\n').map_while(io::Result::ok).any(|line| {
            let line = String::from_utf8_lossy(&line);
            match line.strip_prefix(ERROR_PREFIX) {
                Some(message) => last_error = Some(error!(Unavailable, "{message}")),
                None if line == READY => return true,
                None => output::relay(format!("{line}\n").as_bytes()),
            }
            false
        });
        if !is_ready {
            let status = child.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string());
            let dir = self.store.dir.display();
            return Err(last_error.unwrap_or_else(|| {
                error!(Unavailable, "the server for {dir} ended as it started ({status})")
            }));
        }
        let (relaying, relayed) = mpsc::channel();
        self.servers.push(Server { child, relayed });
        spawn(move || {
            for line in messages.split(b'\n').map_while(io::Result::ok) {
                output::relay(&[&line[..], b"\n"].concat());
            }
            drop(relaying);
        })
    }

    pub fn has_ended_server(&mut self) -> bool {
        self.servers.iter_mut().any(|server| matches!(server.child.try_wait(), Ok(Some(_))))
    }

    /// Forgets those that have ended, and returns their exit codes. One that was killed has none.
    pub fn reap(&mut self) -> Vec<Option<i32>> {
        let mut codes = Vec::new();
        self.servers.retain_mut(|server| {
            let Ok(Some(status)) = server.child.try_wait() else { return true };
            let _ = server.relayed.recv();
            if !status.success() {
                output::note(format_args!(
                    "the server died ({status}); going on with its buffer if that is left"
                ));
            }
            codes.push(status.code());
            false
        });
        codes
    }

    pub fn terminate(&self) {
        self.servers.iter().for_each(|server| _ = kill_process(Pid::from_child(&server.child), Signal::TERM));
    }

    /// Has each hand over or drain, and waits for that. False if one has reported a failure.
    pub fn stop(&mut self) -> Result<bool> {
        let mut failed = false;
        self.servers.iter_mut().for_each(|server| drop(server.child.stdin.take()));
        for Server { mut child, relayed } in self.servers.drain(..) {
            let status = child.wait().map_err(|cause| Error::io("cannot wait for the server", cause))?;
            let _ = relayed.recv();
            failed |= status.code() == Some(FAILURE);
        }
        Ok(!failed)
    }
}
