//! The `millpond` command. It is a library so that the Python package can offer it too.

mod args;
mod completions;
mod doctor;
mod launch;
mod ls;
mod metrics;
mod odometer;
mod output;
mod posix;
mod preload;
mod progress;
mod replay;
mod run;
mod serve;
mod signals;
mod sites;
mod status;
mod summary;
mod top;
mod upkeep;
mod verify;

use std::ffi::OsString;

use clap::Parser;
use millpond::Result;

use args::{Action, Cli};

/// The exit status when Millpond itself fails or finds damage. A wrong command line gives 2.
const FAILURE: i32 = 1;

/// Runs the command and returns its exit status. `args[0]` is the program's name, and `this_command` starts
/// the command again, such as `[python, -m, millpond]`.
///
/// The process must ignore SIGPIPE, as Rust and Python do, and should exit afterwards: signal handlers stay.
pub fn main(args: Vec<OsString>, this_command: Vec<OsString>) -> i32 {
    match Cli::try_parse_from(args) {
        Ok(cli) => dispatch(cli.action, &this_command).unwrap_or_else(|error| {
            output::error(error);
            FAILURE
        }),
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code()
        }
    }
}

fn dispatch(action: Action, this_command: &[OsString]) -> Result<i32> {
    match action {
        Action::Run(run) => return run::run(run, this_command),
        Action::Supervise { order, command } => return replay::supervise(&order, command, this_command),
        Action::BuildLayer { mpicc, folder } => replay::layer::install(&mpicc, &folder),
        Action::Verify { store, stream } => return verify::verify(&store, stream.as_deref()),
        Action::Forward(forward) => return sites::forward(forward),
        Action::Receive(receive) => sites::receive(receive),
        Action::Key { dir, identity } => sites::key(dir.as_deref(), identity),
        Action::Up { store, servers } => launch::up(&store, &servers, this_command),
        Action::Recover { store } => upkeep::recover(&store),
        Action::Down { store } => upkeep::down(&store),
        Action::Serve(serve) => serve::serve(serve, this_command),
        Action::Ls { store, stream, json } => ls::ls(&store, stream.as_deref(), json),
        Action::Status { store, json } => status::status(&store, json),
        Action::Top(top) => return top::top(top),
        Action::Metrics(metrics) => metrics::metrics(metrics),
        Action::Doctor(doctor) => return doctor::doctor(doctor),
        Action::Completions { shell } => completions::completions(shell),
        Action::Drain { store } => upkeep::drain(&store),
        Action::Stage { store, paths } => upkeep::stage(&store, &paths),
        Action::Clean { store, force } => upkeep::clean(&store, force),
        Action::Rm { store, name, step } => upkeep::remove(&store, &name, step),
    }
    .map(|()| 0)
}
