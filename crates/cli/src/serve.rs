//! `serve`: a server in this process.

use std::{ffi::OsString, io, process, sync::mpsc, thread};

use millpond::{Error, Result, admin};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    iterator::Signals,
    low_level::raise,
};

use crate::{
    args::{Launcher, Serve},
    launch::{local::READY, slurm, station},
    output,
};

pub fn serve(serve: Serve, this_command: &[OsString]) -> Result<()> {
    let Serve { store, standby, launched_by, slot, among, station } = serve;
    if let Some(witness) = station {
        return station::station(&store, among, &witness, this_command);
    }
    // A signal that comes during start-up waits here until there is a server to stop.
    let mut signals =
        Signals::new([SIGINT, SIGTERM]).map_err(|cause| Error::io("cannot handle signals", cause))?;
    let server = admin::Server::start(&store.dir, store.settings(), slot, among, standby)?;
    let control = server.control();
    let greeting = match launched_by {
        Some(_) => READY.to_owned(),
        None if standby => format!(
            "standing by for {} as process {}, with the id {}",
            store.dir.display(),
            process::id(),
            server.id()
        ),
        None => {
            format!("serving {} as process {}; Ctrl-C drains and stops", store.dir.display(), process::id())
        }
    };
    let own = store.clone();
    let (lifeline, cut) = mpsc::channel::<()>();
    let lingers = launched_by == Some(Launcher::Run) && slurm::Job::current().is_some();
    if launched_by == Some(Launcher::Run) {
        spawn(|| {
            // `run` holds the other end until it has finished or is killed.
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            drop(lifeline);
            let _ = raise(SIGTERM);
        })?;
    }
    spawn(move || {
        let mut signals = signals.forever();
        if signals.next() == Some(SIGINT) {
            output::note("draining; another Ctrl-C leaves the rest in the buffer");
        } else if lingers && cut.try_recv() == Err(mpsc::TryRecvError::Empty) {
            // Slurm ends a job by telling all its tasks at once. The ranks may still write a last checkpoint, and `run`
            // may not live to ask for the drain.
            let grace = store.full_settings().failure_timeout();
            let _ = spawn(move || _ = admin::drain(&store.dir, store.settings()));
            let _ = cut.recv_timeout(grace);
        }
        // The outcome is reported once, by `wait`.
        control.leave();
        if signals.any(|signal| signal == SIGINT) {
            output::note("interrupted; `millpond drain` finishes the drain");
            process::exit(128 + SIGINT);
        }
    })?;
    output::print(greeting)?;
    let stopped = server.wait();
    // `run` removes ranks' logs only on its own node.
    let _ = millpond_supervisor::remove_deserted_sites(&own.dir, own.settings());
    stopped
}

/// Starts a thread that ends with the process at the latest.
pub fn spawn(f: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().spawn(f).map(drop).map_err(|cause| Error::io("cannot start a thread", cause))
}
