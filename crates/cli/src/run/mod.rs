//! `run`: servers that outlive each attempt at a program, and not the last.

use std::{
    ffi::OsString,
    io::{self, BufRead},
    os::unix::process::ExitStatusExt,
    process::{Child, Command, ExitStatus},
    sync::mpsc,
    time::Duration,
};

use millpond::{
    Error, Result,
    admin::{self, Attempt},
};

use crate::{
    FAILURE,
    args::{Launcher, Run, Servers, Target},
    launch::{Launched, launch, running},
    output, posix,
    preload::{Variables, open_mpi},
    progress,
    replay::Logging,
    serve::spawn,
    signals::Forwarder,
    summary::Summary,
};

/// As a shell exits when it cannot start a program.
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;
/// What belongs to a node does not all fail at the same moment.
const AFTERSHOCK: Duration = Duration::from_secs(1);

struct Job<'a> {
    store: Target,
    this_command: &'a [OsString],
    /// What the program's environment gains.
    variables: Variables,
    logging: Option<Logging>,
    /// None while the servers are someone else's.
    servers: Vec<OwnServer>,
}

struct OwnServer {
    child: Child,
    /// Disconnects once all that the server printed has been passed on.
    relayed: mpsc::Receiver<()>,
}

pub fn run(run: Run, this_command: &[OsString]) -> Result<i32> {
    let Run { retries, servers: Servers { count: servers }, store, posix, replay, command } = run;
    let mut variables = store.flags.variables().collect();
    if posix.enabled {
        posix::prepare(&store, &posix, &command, &mut variables)?;
    }
    let prepare = || Logging::prepare(&store, &replay, &command, this_command, &mut variables);
    let logging = replay.log_messages.then(prepare).transpose()?;
    if posix.enabled || logging.is_some() {
        variables.extend(open_mpi::forwarding(&variables));
    }
    let mut job = Job { store, this_command, variables, logging, servers: Vec::new() };
    match running(&job.store).len() {
        0 => job.start_servers(servers)?,
        up if up < servers as usize => {
            output::note(format_args!(
                "warning: the store is up with {}; no more are started",
                output::count(up, "server")
            ));
        }
        _ => {}
    }
    let mut signals = Forwarder::new().map_err(|cause| Error::io("cannot handle signals", cause))?;
    let written_before = posix.enabled.then(|| posix::files_written(&job.store)).flatten();
    let mut summary = Summary::begin(&job.store);
    let status = job.attempts(retries, &command, &mut signals, &mut summary).unwrap_or_else(|error| {
        output::error(error);
        FAILURE
    });
    if status == 0 {
        posix::warn_if_unused(&job.store, written_before);
    }
    let last_words = "interrupted; `millpond drain` waits for what has yet to drain";
    let finish = || progress::during(&job.store.clone(), || job.finish(&mut summary));
    let drained = signals.unless_interrupted(last_words, finish).unwrap_or_else(|error| {
        output::error(error);
        false
    });
    summary.print(drained);
    Ok(if status == 0 && !drained { FAILURE } else { status })
}

impl Job<'_> {
    fn attempts(
        &mut self,
        retries: u32,
        command: &[OsString],
        signals: &mut Forwarder,
        summary: &mut Summary,
    ) -> Result<i32> {
        let (program, args) = command.split_first().expect("the parser requires a program");
        let mut attempt = 0;
        loop {
            if retries > 0 {
                self.announce(if attempt < retries { Attempt::Retried } else { Attempt::Last });
            }
            if let Some(signal) = signals.stop_request() {
                return Ok(128 + signal);
            }
            if let Some(logging) = &mut self.logging {
                logging.begin(&self.store, &mut self.variables)?;
            }
            let mut command = Command::new(program);
            command.args(args).envs(&self.variables).env("MILLPOND_ATTEMPT", attempt.to_string());
            let mut child = match command.spawn() {
                Ok(child) => child,
                Err(cause) => {
                    output::error(format_args!("cannot run {}: {cause}", program.display()));
                    let is_missing = cause.kind() == io::ErrorKind::NotFound;
                    return self.end_logging(if is_missing { NOT_FOUND } else { NOT_EXECUTABLE });
                }
            };
            let status = (signals.wait_for(&mut child, || self.mend_under_ranks()))
                .map_err(|cause| Error::io(format_args!("cannot wait for {}", program.display()), cause))?;
            let own = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
            if own != 0 {
                self.outwait_ranks(signals);
            }
            let code = self.end_logging(own)?;
            summary.note(&self.store);
            if code == 0 || attempt == retries || signals.stop_request().is_some() {
                return Ok(code);
            }
            let status = if code == own { status } else { ExitStatus::from_raw(code << 8) };
            attempt += 1;
            output::note(format_args!(
                "{} failed ({status}); retry {attempt} of {retries}",
                program.display()
            ));
            self.mend()?;
        }
    }

    /// Ranks that log their messages outlive a server, and need the store to go on.
    fn mend_under_ranks(&mut self) {
        let has_ended = |server: &mut OwnServer| matches!(server.child.try_wait(), Ok(Some(_)));
        if self.logging.is_some() && self.servers.iter_mut().any(has_ended) {
            std::thread::sleep(AFTERSHOCK);
            self.mend().unwrap_or_else(output::error);
        }
    }

    fn outwait_ranks(&mut self, signals: &mut Forwarder) {
        let (Some(logging), store) = (self.logging.clone(), self.store.clone()) else { return };
        let goes_on = || {
            self.mend_under_ranks();
            signals.stop_request().is_none()
        };
        logging.outwait(&store, goes_on);
    }

    fn end_logging(&mut self, status: i32) -> Result<i32> {
        let Some(logging) = self.logging.clone() else { return Ok(status) };
        // What ended the launcher may have struck a server too.
        logging.end(&self.store, status).or_else(|error| {
            output::note(format_args!("warning: {error}; trying again"));
            std::thread::sleep(AFTERSHOCK);
            self.mend().and_then(|()| logging.end(&self.store, status))
        })
    }

    /// Tells followers whether dead writers will be back. The program runs whether or not they hear it.
    fn announce(&self, attempt: Attempt) {
        let _ = admin::attempt(&self.store.dir, self.store.settings(), attempt);
    }

    fn start_servers(&mut self, count: u32) -> Result<()> {
        for Launched { child, messages } in launch(&self.store, count, Launcher::Run, self.this_command)? {
            let (relaying, relayed) = mpsc::channel();
            self.servers.push(OwnServer { child, relayed });
            spawn(move || {
                for line in messages.split(b'\n').map_while(io::Result::ok) {
                    output::relay(&[&line[..], b"\n"].concat());
                }
                drop(relaying);
            })?;
        }
        Ok(())
    }

    /// Returns whether any has ended.
    fn forget_ended_servers(&mut self) -> bool {
        let before = self.servers.len();
        self.servers.retain_mut(|server| match server.child.try_wait() {
            Ok(Some(status)) if !status.success() => {
                output::note(format_args!(
                    "the server died ({status}); going on with its buffer if that is left"
                ));
                false
            }
            ended => !matches!(ended, Ok(Some(_))),
        });
        self.servers.len() < before
    }

    /// Gives each buffer that is left a server again, and goes on without the nodes that are lost.
    fn mend(&mut self) -> Result<()> {
        let (ended, is_deserted) = (self.forget_ended_servers(), running(&self.store).is_empty());
        if ended || is_deserted {
            self.start_servers(is_deserted.into())?;
        }
        admin::recover(&self.store.dir, self.store.settings())
    }

    /// Drains, and stops the servers if they are ours. False if one has reported a failure.
    fn finish(&mut self, summary: &mut Summary) -> Result<bool> {
        let (dir, settings) = (&self.store.dir.clone(), &self.store.settings().clone());
        if !self.servers.is_empty() {
            self.mend()?;
        }
        self.announce(Attempt::Over);
        summary.note(&self.store);
        // All at once, or the first to go would hand its records to the others. They report what fails.
        if self.servers.len() > 1 && running(&self.store).len() == self.servers.len() {
            let _ = admin::stop(dir, settings);
        }
        let mut failed = false;
        self.servers.iter_mut().for_each(|server| drop(server.child.stdin.take()));
        for OwnServer { mut child, relayed } in self.servers.drain(..) {
            let status = child.wait().map_err(|cause| Error::io("cannot wait for the server", cause))?;
            let _ = relayed.recv();
            failed |= status.code() == Some(FAILURE);
        }
        // A server that was killed, or one that the program embedded after it, may have left a buffer.
        if failed { Ok(false) } else { admin::drain(dir, settings).map(|()| true) }
    }
}
