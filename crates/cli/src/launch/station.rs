//! What a launcher starts on another host. It starts that host's servers, and again those that are killed.
//!
//! It reports on its output, and stops them when its input ends, unless that first says [`STAY`].

use std::{
    ffi::OsString,
    fmt, io,
    path::Path,
    sync::mpsc,
    time::{Duration, Instant},
};

use millpond::{Error, Result};
use millpond_model::bail;
use signal_hook::{
    consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};

use super::local::Local;
use crate::{
    args::{Launcher, Target},
    output,
    serve::spawn,
};

pub const STAY: &str = "stay";
const MARK: &str = "millpond-station";
/// A file system that caches names may show a new one late.
const WITNESS_WAIT: Duration = Duration::from_secs(3);
/// A server that dies again within this time is left dead.
const RESTART_PERIOD_MIN: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Begun,
    /// With the name that its servers have for their node.
    Ready(String),
    Refused(String),
    Stopped,
    /// A server has left its buffer undrained.
    Failed,
}

impl Report {
    /// With the name of its host, if the launcher has told it that.
    pub fn parse(line: &str) -> Option<(&str, Self)> {
        let mut words = line.split_once(MARK)?.1.trim_end().splitn(4, ' ').skip(1);
        let (host, kind, text) = (words.next()?, words.next()?, words.next().unwrap_or_default().to_owned());
        let all = [Self::Begun, Self::Ready(text.clone()), Self::Refused(text), Self::Stopped, Self::Failed];
        Some((host, all.into_iter().find(|report| report.to_string().split(' ').next() == Some(kind))?))
    }

    fn send(&self) {
        let host = std::env::var("SLURMD_NODENAME").unwrap_or_default();
        // Whoever asked may have gone.
        let _ = output::print(format_args!("{MARK} {host} {self}"));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Begun => f.write_str("begun"),
            Self::Ready(node) => write!(f, "ready {node}"),
            Self::Refused(why) => write!(f, "refused {}", why.replace('\n', " ")),
            Self::Stopped => f.write_str("stopped"),
            Self::Failed => f.write_str("failed"),
        }
    }
}

enum Event {
    Signal(i32),
    Dismissed,
}

/// The command has just made `witness` in the store, to tell that from any other folder at the same path.
pub fn station(store: &Target, count: u32, witness: &Path, this_command: &[OsString]) -> Result<()> {
    Report::Begun.send();
    let mut servers = Local::new(store, Launcher::Run, this_command);
    let report = match listen()
        .and_then(|events| look_for(store, witness).and_then(|()| servers.start(count)).map(|_| events))
    {
        Ok(events) => {
            Report::Ready(super::node_of_this_process(store)).send();
            if tend(&mut servers, &events)? { Report::Stopped } else { Report::Failed }
        }
        Err(error) => Report::Refused(error.to_string()),
    };
    report.send();
    Ok(())
}

fn listen() -> Result<mpsc::Receiver<Event>> {
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM])
        .map_err(|cause| Error::io("cannot handle signals", cause))?;
    let (sender, events) = mpsc::channel();
    let dismiss = sender.clone();
    spawn(move || signals.forever().for_each(|signal| _ = sender.send(Event::Signal(signal))))?;
    spawn(move || {
        if !io::stdin().lines().map_while(io::Result::ok).any(|line| line == STAY) {
            let _ = dismiss.send(Event::Dismissed);
        }
    })?;
    Ok(events)
}

fn look_for(store: &Target, witness: &Path) -> Result<()> {
    let began = Instant::now();
    while !witness.exists() {
        if began.elapsed() > WITNESS_WAIT {
            bail!(
                NotFound,
                "it does not see the store {}; put that on a file system which all hosts have at the same path",
                store.dir.display()
            );
        }
        std::thread::sleep(WITNESS_WAIT / 30);
    }
    Ok(())
}

/// False if a server has reported a failure.
fn tend(servers: &mut Local, events: &mpsc::Receiver<Event>) -> Result<bool> {
    let (mut is_sound, mut is_ending, mut restarted) = (true, false, None::<Instant>);
    while servers.len() > 0 {
        match events.recv() {
            Ok(Event::Signal(SIGTERM | SIGINT)) => {
                is_ending = true;
                servers.terminate();
            }
            Ok(Event::Signal(_)) => {}
            Ok(Event::Dismissed) | Err(_) => return Ok(servers.stop()? && is_sound),
        }
        let codes = servers.reap();
        is_sound &= !codes.contains(&Some(crate::FAILURE));
        if codes.contains(&None)
            && !is_ending
            && restarted.is_none_or(|last| last.elapsed() > RESTART_PERIOD_MIN)
        {
            servers.start(0).map_or_else(output::error, drop);
            restarted = Some(Instant::now());
        }
    }
    Ok(is_sound)
}
