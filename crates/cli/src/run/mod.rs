//! `run`: servers that outlive each attempt at a program, and not the last.

mod haste;
mod limit;
mod places;

use std::{
    ffi::OsString,
    io,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitStatus},
    time::Duration,
};

use millpond::{
    Error, Result,
    admin::{self, Attempt},
};
use millpond_carrier::LAUNCHER_RANKS;
use rustix::process::Pid;

use self::{haste::Haste, limit::Limit};
use crate::{
    FAILURE,
    args::{Launcher, Run, Target},
    launch::{Crew, running},
    output, posix,
    preload::{Variables, open_mpi},
    progress,
    replay::Logging,
    signals::{self, Forwarder},
    summary::Summary,
};

/// As a shell exits when it cannot start a program.
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;
/// What belongs to a node does not all fail at the same moment.
const AFTERSHOCK: Duration = Duration::from_secs(1);
/// How often the servers on other hosts are looked for while ranks depend on them.
const LOOK_PERIOD: Duration = Duration::from_secs(2);

struct Job<'a> {
    store: &'a Target,
    /// What the program's environment gains.
    variables: Variables,
    /// Whether Open MPI must be told to take those to other hosts.
    needs_forwarding: bool,
    logging: Option<Logging>,
    crew: Crew<'a>,
    limit: Option<Limit>,
    haste: Haste,
    summary: Summary,
}

pub fn run(run: Run, this_command: &[OsString]) -> Result<i32> {
    let Run { retries, servers, sharing, store, posix, replay, command } = run;
    let (store, haste) = (&store, Haste::new(&store));
    let mut crew = Crew::new(store, (&servers, &sharing), Launcher::Run, this_command)?;
    let mut variables = store.flags.variables().collect();
    if posix.enabled {
        posix::prepare(store, &posix, &command, &mut variables)?;
    }
    let prepare = || Logging::prepare(store, &replay, &command, this_command, &mut variables);
    let logging = replay.log_messages.then(prepare).transpose()?;
    let limit = Limit::watch(store, &haste, &mut variables)?;
    match running(store).len() {
        0 => crew.start()?,
        up if up < crew.count() => {
            output::note(format_args!(
                "warning: the store is up with {}; no more are started",
                output::count(up, "server")
            ));
        }
        _ => {}
    }
    let hurry = haste.clone();
    let mut signals = Forwarder::new(move || hurry.begin("the job is told to end"))
        .map_err(|cause| Error::io("cannot handle signals", cause))?;
    if logging.is_some() && crew.plan().is_some() {
        signals::wake_every(LOOK_PERIOD)?;
    }
    let needs_forwarding = posix.enabled || logging.is_some() || crew.plan().is_some() || limit.is_some();
    let mut job = Job {
        store,
        variables,
        needs_forwarding,
        logging,
        crew,
        limit,
        haste,
        summary: Summary::begin(store),
    };
    let written_before = posix.enabled.then(|| posix::files_written(store)).flatten();
    let status = job.attempts(retries, &command, &mut signals).unwrap_or_else(|error| {
        output::error(error);
        FAILURE
    });
    if status == 0 {
        posix::warn_if_unused(store, written_before);
    }
    let last_words = "interrupted; `millpond drain` waits for what has yet to drain";
    let drained = signals
        .unless_interrupted(last_words, || progress::during(store, || job.finish()))
        .unwrap_or_else(|error| {
            output::error(error);
            false
        });
    job.haste.end();
    job.summary.print(drained);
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
            let (mut command, mut watchdog) = (Command::new(program), None);
            if let Some(logging) = &mut self.logging {
                logging.begin(self.store, &mut self.variables)?;
                watchdog = logging.watchdog(self.store)?;
                // Under `srun --pty` this process has a rank, for which the program's launcher would be taken.
                LAUNCHER_RANKS.iter().for_each(|name| _ = command.env_remove(name));
            }
            command.args(args).envs(self.environment()?).env("MILLPOND_ATTEMPT", attempt.to_string());
            let mut child = match command.spawn() {
                Ok(child) => child,
                Err(cause) => {
                    output::error(format_args!("cannot run {}: {cause}", program.display()));
                    let is_missing = cause.kind() == io::ErrorKind::NotFound;
                    return self.end_logging(if is_missing { NOT_FOUND } else { NOT_EXECUTABLE });
                }
            };
            let pid = Pid::from_child(&child);
            let look = || {
                self.mend_under_ranks();
                watchdog.iter().for_each(|watchdog| watchdog.kill_if_hung(pid));
            };
            let status = (signals.wait_for(&mut child, look))
                .map_err(|cause| Error::io(format_args!("cannot wait for {}", program.display()), cause))?;
            drop(watchdog);
            let own = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
            if own != 0 {
                self.outwait_ranks(signals);
            }
            let code = self.end_logging(own)?;
            self.summary.note(self.store);
            let is_late = self.limit.as_ref().is_some_and(Limit::is_near);
            if code == 0 || attempt == retries || is_late || signals.stop_request().is_some() {
                return Ok(code);
            }
            let status = if code == own { status } else { ExitStatus::from_raw(code << 8) };
            attempt += 1;
            output::note(format_args!(
                "{} failed ({status}); retry {attempt} of {retries}",
                program.display()
            ));
            self.crew.mend()?;
        }
    }

    /// Ranks that log their messages outlive a server, and need the store to go on.
    fn mend_under_ranks(&mut self) {
        if self.logging.is_some() && self.crew.has_lost_server() {
            std::thread::sleep(AFTERSHOCK);
            self.crew.mend().unwrap_or_else(output::error);
        }
    }

    fn outwait_ranks(&mut self, signals: &mut Forwarder) {
        let (Some(logging), store) = (self.logging.clone(), self.store) else { return };
        let goes_on = || {
            self.mend_under_ranks();
            signals.stop_request().is_none()
        };
        logging.outwait(store, goes_on);
    }

    fn end_logging(&mut self, status: i32) -> Result<i32> {
        let Some(logging) = self.logging.clone() else { return Ok(status) };
        // What ended the launcher may have struck a server too.
        logging.end(self.store, status).or_else(|error| {
            output::note(format_args!("warning: {error}; trying again"));
            std::thread::sleep(AFTERSHOCK);
            self.crew.mend().and_then(|()| logging.end(self.store, status))
        })
    }

    /// Tells followers whether dead writers will be back. The program runs whether or not they hear it.
    fn announce(&self, attempt: Attempt) {
        let _ = admin::attempt(
            &self.store.dir,
            self.store.settings(),
            attempt,
            self.logging.as_ref().map(|own| own.id),
        );
    }

    fn environment(&self) -> Result<Variables> {
        let mut variables = self.variables.clone();
        let places = self.crew.plan().map(|(plan, folder)| places::describe(plan, folder)).transpose()?;
        let (ours, slurms): (Variables, Variables) =
            places.into_iter().flatten().partition(|(name, _)| name.starts_with("MILLPOND_"));
        variables.extend(ours);
        if self.needs_forwarding {
            variables.extend(open_mpi::forwarding(&variables));
        }
        variables.extend(slurms);
        Ok(variables)
    }

    /// Drains, and stops the servers if they are ours. False if one has reported a failure.
    fn finish(&mut self) -> Result<bool> {
        let (dir, settings) = (&self.store.dir, self.store.settings());
        let is_hasty = self.haste.hand_over();
        if self.crew.has_servers()
            && let Err(error) = self.crew.mend()
        {
            return self.crew.stop().and(Err(error));
        }
        self.announce(Attempt::Over);
        // Servers that have stopped can no longer say what they hold.
        if is_hasty && admin::drain(dir, settings).is_err() {
            self.haste.tell("could not drain");
        }
        self.summary.note(self.store);
        if !self.crew.stop()? {
            return Ok(false);
        }
        // A server that was killed, or one that the program embedded after it, may have left a buffer.
        admin::drain(dir, settings).map(|()| true)
    }
}
