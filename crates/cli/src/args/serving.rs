//! The arguments of the commands that start servers.

use std::{ffi::OsString, path::PathBuf};

use clap::{
    Args, ValueEnum,
    builder::{OsStringValueParser, TypedValueParser},
};

use super::Target;
use crate::launch::hosts::HOSTS_MAX;

#[derive(Args)]
pub struct Run {
    /// Run the program again after a failure, up to K times. It sees MILLPOND_ATTEMPT=0, 1, …
    #[arg(long, value_name = "K", default_value_t = 0)]
    pub retries: u32,
    #[command(flatten)]
    pub servers: Servers,
    #[command(flatten)]
    pub sharing: Sharing,
    #[command(flatten)]
    pub store: Target,
    #[command(flatten)]
    pub posix: Posix,
    #[command(flatten)]
    pub replay: Replay,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
#[command(next_help_heading = "MPI programs")]
pub struct Replay {
    /// Log messages, so that a rank that is killed starts again alone. CMD starts the ranks by mpirun, mpiexec or srun
    #[arg(long, conflicts_with = "whole")]
    pub log_messages: bool,
    /// Memory for the end of each rank's log, rounded down to a power of two. The rest spills
    #[arg(long, value_name = "SIZE", default_value = "64M", requires = "log_messages", value_parser = crate::replay::message_memory)]
    pub message_memory: u64,
    /// What must be as before in a replay's messages
    #[arg(long, value_name = "WHAT", default_value = "bytes", requires = "log_messages")]
    pub compare: Compare,
    /// The C compiler of the program's MPI [default: the one beside the launcher]
    #[arg(long, value_name = "PATH", requires = "log_messages")]
    pub mpicc: Option<PathBuf>,
    /// Between ranks that have not restarted, use the MPI's own transport in place of TCP or libfabric
    #[arg(long, requires = "log_messages")]
    pub mpi_transport: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Compare {
    Bytes,
    /// Only receivers, tags and lengths, for a program that sends memory which it never set
    Envelopes,
}

#[derive(Args)]
#[command(next_help_heading = "Unchanged programs")]
pub struct Posix {
    /// Buffer the files that the program writes under DIR, by preloading a library into it
    #[arg(long = "posix")]
    pub enabled: bool,
    /// Buffer only files that match. A pattern with a / is for the path from DIR, any other for each name in it
    #[arg(long, value_name = "PATTERN", requires = "enabled", value_parser = pattern())]
    pub include: Vec<OsString>,
    /// Never buffer files that match
    #[arg(long, value_name = "PATTERN", requires = "enabled", value_parser = pattern())]
    pub exclude: Vec<OsString>,
    /// Files that match appear whole or not at all, however long they stay open
    #[arg(long, value_name = "PATTERN", requires = "enabled", value_parser = pattern())]
    pub whole: Vec<OsString>,
    /// `lazy` keeps files in the buffer until room is short or the program has ended
    #[arg(long, value_parser = ["eager", "lazy"], requires = "enabled")]
    pub drain: Option<String>,
}

/// Patterns reach the library one a line, and it matches them against plain relative paths.
fn pattern() -> impl TypedValueParser<Value = OsString> {
    OsStringValueParser::new().try_map(|pattern| {
        let bytes = pattern.as_encoded_bytes();
        if bytes.contains(&b'\n') {
            Err("a pattern cannot hold a line break, but ? matches one")
        } else if bytes.split(|&byte| byte == b'/').any(|name| matches!(name, b"" | b"." | b"..")) {
            Err("it would match nothing; give a name, such as '*.log', or a path from DIR, such as 'logs/*'")
        } else {
            Ok(pattern)
        }
    })
}

#[derive(Args)]
pub struct Serve {
    /// Take no client and no data until a transaction adds this server
    #[arg(long)]
    pub standby: bool,
    #[arg(long, hide = true)]
    pub launched_by: Option<Launcher>,
    #[arg(long, hide = true)]
    pub slot: Option<u32>,
    #[arg(long, hide = true, default_value_t = 1)]
    pub among: u32,
    #[arg(long, hide = true, value_name = "WITNESS")]
    pub station: Option<PathBuf>,
    #[command(flatten)]
    pub store: Target,
}

/// The command that started `serve` as its child.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Launcher {
    Up,
    Run,
}

#[derive(Args)]
#[command(next_help_heading = "Servers")]
pub struct Servers {
    /// How many to have in all. Those on one host count as separate nodes [default: one on each host]
    #[arg(long = "servers", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=HOSTS_MAX as i64))]
    pub count: Option<u32>,
    /// Where: such as n[01-04],n09, or a file [default: a Slurm job's nodes, else this host]
    #[arg(long, value_name = "LIST")]
    pub hosts: Vec<PathBuf>,
    /// A file that lists them
    #[arg(long, value_name = "FILE")]
    pub hostfile: Vec<PathBuf>,
    /// What starts them: srun, ssh or mpirun with any options, or `local` [default: srun in a Slurm job, else ssh]
    #[arg(long, value_name = "COMMAND")]
    pub launcher: Option<String>,
}

#[derive(Args, Default)]
pub struct Sharing {
    /// Keep the program off the servers' hosts
    #[arg(long)]
    pub staging: bool,
    /// Keep the program off this many hosts, until others are lost
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub spare: u32,
}
