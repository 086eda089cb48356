//! The command line.

mod serving;
mod watching;

use std::{ffi::OsString, path::PathBuf};

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, Parser, Subcommand};
use millpond::admin::{self, ServerStatus, Settings, settings::KNOWN};
use millpond_forward::{CONNECTIONS_MAX, Peer};
pub use serving::*;
pub use watching::*;

/// A transactional burst buffer that starts with the job
#[derive(Parser)]
#[command(name = "millpond", bin_name = "millpond", version)]
pub struct Cli {
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Start servers, run a program, then drain and stop
    ///
    /// Exits with the program's status, or with 1 if it succeeded and the drain failed.
    Run(Run),
    /// Stand in for a rank of `run --log-messages`
    #[command(hide = true)]
    Supervise {
        order: String,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Compile the MPI layer into an installation
    #[command(hide = true)]
    BuildLayer { mpicc: PathBuf, folder: PathBuf },
    /// Start servers in the background, and return when they are ready
    Up {
        #[command(flatten)]
        servers: Servers,
        #[command(flatten)]
        store: Target,
    },
    /// Drain and stop the servers
    Down {
        #[command(flatten)]
        store: Target,
    },
    /// Run a server in the foreground, joining any that run, until SIGINT, SIGTERM or `millpond down`
    Serve(Serve),
    /// List the streams, tables and buffered files, or one stream's steps, and report damage
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        store: Target,
        /// List this stream's steps, and the variables of the highest
        stream: Option<String>,
    },
    /// Show the servers, and what has yet to drain
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        store: Target,
    },
    /// Watch rates, tiers, the drain's backlog and pending transactions; q quits
    Top(Top),
    /// Print the servers' metrics for Prometheus, or serve them
    Metrics(Metrics),
    /// Check memory, folders, settings, the network and the servers, and say what to change; exit with 1 on a failure
    Doctor(Doctor),
    /// Write all that is committed to the directory, also from a buffer that a crash left
    Drain {
        #[command(flatten)]
        store: Target,
    },
    /// Load files of the directory into the running servers' buffer, ahead of a job that reads them
    Stage {
        #[command(flatten)]
        store: Target,
        /// Files, or folders to load with all below them: absolute, or from DIR
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Go on with the servers and buffers that are left, after so many were lost that nothing commits
    Recover {
        #[command(flatten)]
        store: Target,
    },
    /// Check every byte against its checksum; exit with 1 on damage
    Verify {
        #[command(flatten)]
        store: Target,
        /// Check only this stream or table
        stream: Option<String>,
    },
    /// Remove buffers, and logs of MPI ranks, that were left on this node
    Clean {
        /// Also remove those with steps that have not drained, which are then lost
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        store: Target,
    },
    /// Remove a stream, one of its steps, or a table
    Rm {
        #[command(flatten)]
        store: Target,
        /// The stream or table
        name: String,
        /// Remove only this step
        step: Option<u64>,
    },
    /// Print this site's public key, which the other site of `forward` or `receive` needs
    Key {
        /// The store whose key it is
        #[arg(required_unless_present = "identity")]
        dir: Option<PathBuf>,
        /// The file that holds the private key, and is made if need be [default: one in the store]
        #[arg(long, value_name = "FILE")]
        identity: Option<PathBuf>,
    },
    /// Send streams and files to stores at other sites, until the streams end and the files have arrived
    Forward(Forward),
    /// Take in the steps and files that other sites forward, until SIGINT or SIGTERM
    Receive(Receive),
    /// Print a script with which a shell completes this command
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Forward {
    /// A receiver: KEY@HOST:PORT to dial it, or its KEY alone if it dials. It may be given again
    #[arg(long, value_name = "SITE", required = true)]
    pub to: Vec<Peer>,
    /// `finish` goes on past the writers' close or death, for jobs that are run again, and waits for new files
    #[arg(long, value_parser = ["close", "finish"], default_value = "close")]
    pub until: String,
    /// Let `keep` displace steps that a receiver has not had
    #[arg(long)]
    pub skip: bool,
    /// Send nothing, and no longer hold back `keep` for these receivers
    #[arg(long)]
    pub forget: bool,
    #[command(flatten)]
    pub link: Link,
    #[command(flatten)]
    pub store: Target,
    /// Streams; or files, folders and quoted shell patterns, as paths from the store
    #[arg(required = true, value_name = "NAME")]
    pub names: Vec<String>,
}

#[derive(Args)]
pub struct Receive {
    /// A sender: KEY@HOST:PORT to dial it, or its KEY alone if it dials. It may be given again
    #[arg(long, value_name = "SITE", required = true)]
    pub from: Vec<Peer>,
    /// Retain this many steps of each stream that arrives, or `all`
    #[arg(long, value_name = "N")]
    pub keep: Option<String>,
    /// When those streams drain
    #[arg(long, value_parser = ["eager", "lazy"])]
    pub drain: Option<String>,
    #[command(flatten)]
    pub link: Link,
    #[command(flatten)]
    pub store: Target,
}

#[derive(Args)]
pub struct Link {
    /// Take connections here, from the sites that are given by their KEY alone
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub accept: Option<String>,
    /// Parallel connections to each site that is dialled
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=CONNECTIONS_MAX as i64))]
    pub connections: u16,
    /// The file that holds this site's private key, and is made if need be [default: one in the store]
    #[arg(long, value_name = "FILE")]
    pub identity: Option<PathBuf>,
}

/// The store that a command is about.
#[derive(Args, Clone)]
pub struct Target {
    /// The store's directory
    pub dir: PathBuf,
    #[command(flatten)]
    pub flags: Flags,
}

impl Target {
    pub fn settings(&self) -> &Settings {
        &self.flags.settings
    }

    /// With those from variables. Whatever uses the store reports a bad one.
    pub fn full_settings(&self) -> Settings {
        admin::full_settings(self.settings()).unwrap_or_else(|_| self.settings().clone())
    }

    /// None if they cannot be looked for. Whatever uses the store then says why.
    pub fn servers(&self) -> Vec<ServerStatus> {
        admin::servers(&self.dir, self.settings()).unwrap_or_default()
    }
}

/// The settings that were given as flags.
#[derive(Clone, Default)]
pub struct Flags {
    settings: Settings,
    given: Vec<(&'static str, String)>,
}

impl Flags {
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The same settings for a child, which may have another working directory by the time it reads them.
    pub fn variables(&self) -> impl Iterator<Item = (String, OsString)> {
        self.given.iter().map(|(name, value)| {
            let is_path = name.ends_with("_dir") || *name == "contact";
            let path = is_path.then(|| std::path::absolute(value).ok()).flatten();
            (variable(name), path.map_or_else(|| value.into(), Into::into))
        })
    }
}

/// The variable that holds a setting.
pub fn variable(setting: &str) -> String {
    format!("MILLPOND_{}", setting.to_uppercase())
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(KNOWN.map(|(name, help)| {
            let check = move |value: &str| Settings::default().set(name, value).map(|()| value.to_owned());
            let flag = Arg::new(name).long(name.replace('_', "-")).value_name(name.to_uppercase());
            let flag = if name.contains('_') { flag.alias(name) } else { flag };
            flag.value_parser(check).help(help).help_heading("Settings (also read from MILLPOND_<NAME>)")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for (name, _) in KNOWN {
            if let Some(value) = matches.get_one::<String>(name) {
                self.settings.set(name, value).expect("the flag's parser accepted it");
                self.given.push((name, value.clone()));
            }
        }
        Ok(())
    }
}
