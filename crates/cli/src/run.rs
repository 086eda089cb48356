//! `run`: a server that outlives each attempt at a program, and not the last.

use std::{
    ffi::OsString,
    io::{self, BufRead},
    os::unix::process::ExitStatusExt,
    process::{Child, Command},
    sync::mpsc,
};

use millpond::{
    Error, Result,
    admin::{self, Attempt},
};

use crate::{
    FAILURE,
    args::{Launcher, Target},
    launch::{Launch, launch},
    output,
    serve::spawn,
    signals::Forwarder,
};

/// As a shell exits when it cannot start a program.
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;

struct Job<'a> {
    store: Target,
    this_command: &'a [OsString],
    /// `None` while the server is someone else's.
    server: Option<OwnServer>,
}

struct OwnServer {
    child: Child,
    /// Disconnects once all that the server printed has been passed on.
    relayed: mpsc::Receiver<()>,
}

pub fn run(store: Target, retries: u32, command: &[OsString], this_command: &[OsString]) -> Result<i32> {
    let mut job = Job { store, this_command, server: None };
    job.ensure_server()?;
    let mut signals = Forwarder::new().map_err(|cause| Error::io("cannot handle signals", cause))?;
    let status = job.attempts(retries, command, &mut signals).unwrap_or_else(|error| {
        output::error(error);
        FAILURE
    });
    let last_words = "interrupted; `millpond drain` waits for what has yet to drain";
    let drained = signals.unless_interrupted(last_words, || job.finish()).unwrap_or_else(|error| {
        output::error(error);
        false
    });
    Ok(if status == 0 && !drained { FAILURE } else { status })
}

impl Job<'_> {
    fn attempts(&mut self, retries: u32, command: &[OsString], signals: &mut Forwarder) -> Result<i32> {
        let (program, args) = command.split_first().expect("the parser requires a program");
        let mut attempt = 0;
        loop {
            if retries > 0 {
                self.announce(if attempt < retries { Attempt::Retried } else { Attempt::Last });
            }
            if let Some(signal) = signals.stop_request() {
                return Ok(128 + signal);
            }
            let mut command = Command::new(program);
            command
                .args(args)
                .envs(self.store.flags.variables())
                .env("MILLPOND_ATTEMPT", attempt.to_string());
            let mut child = match command.spawn() {
                Ok(child) => child,
                Err(cause) => {
                    output::error(format_args!("cannot run {}: {cause}", program.display()));
                    return Ok(if cause.kind() == io::ErrorKind::NotFound {
                        NOT_FOUND
                    } else {
                        NOT_EXECUTABLE
                    });
                }
            };
            let status = (signals.wait_for(&mut child))
                .map_err(|cause| Error::io(format_args!("cannot wait for {}", program.display()), cause))?;
            if status.success() || attempt == retries || signals.stop_request().is_some() {
                return Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
            }
            attempt += 1;
            output::note(format_args!(
                "{} failed ({status}); retry {attempt} of {retries}",
                program.display()
            ));
            self.ensure_server()?;
        }
    }

    /// Tells followers whether dead writers will be back. The program runs whether or not they hear it.
    fn announce(&self, attempt: Attempt) {
        let _ = admin::attempt(&self.store.dir, self.store.settings(), attempt);
    }

    fn ensure_server(&mut self) -> Result<()> {
        self.forget_ended_server();
        if self.server.is_none()
            && let Launch::Started { child, messages } =
                launch(&self.store, Launcher::Run, self.this_command)?
        {
            let (relaying, relayed) = mpsc::channel();
            self.server = Some(OwnServer { child, relayed });
            spawn(move || {
                for line in messages.split(b'\n').map_while(io::Result::ok) {
                    output::relay(&[&line[..], b"\n"].concat());
                }
                drop(relaying);
            })?;
        }
        Ok(())
    }

    fn forget_ended_server(&mut self) {
        if let Some(server) = &mut self.server
            && let Ok(Some(status)) = server.child.try_wait()
        {
            if !status.success() {
                output::note(format_args!("the server died ({status}); another takes over its buffer"));
            }
            self.server = None;
        }
    }

    /// Drains, and stops the server if it is ours. False if that server has reported a failure.
    fn finish(&mut self) -> Result<bool> {
        self.announce(Attempt::Over);
        self.forget_ended_server();
        if let Some(OwnServer { mut child, relayed }) = self.server.take() {
            // Waiting closes its stdin, which is its cue.
            let status = child.wait().map_err(|cause| Error::io("cannot wait for the server", cause))?;
            let _ = relayed.recv();
            if status.code() == Some(FAILURE) {
                return Ok(false);
            }
        }
        // A server that was killed, or one that the program embedded after it, may have left a buffer.
        admin::drain(&self.store.dir, self.store.settings()).map(|()| true)
    }
}
