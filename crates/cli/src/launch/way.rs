//! The command lines with which srun, ssh and mpirun start a program on other hosts.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    process::Command,
};

use millpond::Result;
use millpond_model::error;

use crate::preload::linking::locate;

/// How the variables begin that a job's script sets for its own steps, and that would shape or break ours.
const STEP_SHAPES: [&str; 25] = [
    // Tasks and their resources.
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_CPUS_PER_",
    "SRUN_CPUS_PER_",
    "SLURM_THREADS_PER_CORE",
    "SLURM_TRES_",
    "SLURM_GPU",
    "SLURM_GRES",
    "SLURM_MEM_",
    "SLURM_RESV_PORTS",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
    "SLURM_HINT",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    // What runs, and for how long.
    "SLURM_SRUN_MULTI",
    "SLURM_BCAST",
    "SLURM_TIMELIMIT",
    "SLURM_SIGNAL",
    // Output, which carries the stations' reports. srun refuses `--quiet` beside a level of debugging.
    "SLURM_LABELIO",
    "SLURM_STDOUTMODE",
    "SLURM_STDERRMODE",
    "SRUN_OUTPUT",
    "SRUN_ERROR",
    "SLURM_DEBUG",
];

/// The step takes no processor, memory or device from the program's, and outlives the loss of any node or task.
const SRUN_OPTIONS: [&str; 14] = [
    "--job-name=millpond",
    "--overlap",
    "--whole",
    "--mem=0",
    "--gres=none",
    "--cpu-bind=none",
    "--mpi=none",
    "--no-kill",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--export=ALL",
    "--input=all",
    "--ntasks-per-node=1",
    "--quiet",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Srun,
    Ssh,
    Mpirun,
    /// Any program that takes a host and a command for the shell there.
    Rsh,
}

pub struct Way {
    pub kind: Kind,
    pub name: String,
    program: PathBuf,
    options: Vec<String>,
}

impl Way {
    /// From a program's name and any options, with spaces between them.
    pub fn new(given: &str) -> Result<Self> {
        let mut words = given.split_whitespace().map(str::to_owned);
        let name = words.next().unwrap_or_default();
        let kind = match Path::new(&name).file_stem().and_then(OsStr::to_str) {
            Some("srun") => Kind::Srun,
            Some("ssh") => Kind::Ssh,
            Some("mpirun" | "mpiexec" | "orterun" | "prterun") => Kind::Mpirun,
            _ => Kind::Rsh,
        };
        Ok(Self { kind, program: PathBuf::from(&name), name, options: words.collect() })
    }

    pub fn check(&self) -> Result<()> {
        locate(&self.program).map(drop).ok_or_else(|| {
            error!(NotFound, "the launcher {:?} is not found", self.name)
                .advise("put it on the PATH, or give --launcher srun, ssh, mpirun or local")
        })
    }

    /// Only srun takes more hosts than one. With the others, a lost host would end the rest.
    pub fn command(&self, hosts: &[String], words: &[OsString]) -> Command {
        let (mut command, list) = (Command::new(&self.program), hosts.join(","));
        match self.kind {
            _ if self.kind != Kind::Srun && is_this_host(&list) => {
                command = Command::new(&words[0]);
                command.args(&words[1..]);
            }
            Kind::Srun => {
                let counts = ["--nodes", "--ntasks"].map(|option| format!("{option}={}", hosts.len()));
                command
                    .args(SRUN_OPTIONS)
                    .args(counts)
                    .args(["--nodelist", &list])
                    .args(&self.options)
                    .args(words);
                for (name, _) in env::vars_os() {
                    if STEP_SHAPES.iter().any(|start| name.as_bytes().starts_with(start.as_bytes())) {
                        command.env_remove(name);
                    }
                }
                // As an option, versions that lack it would refuse it.
                command.env("SLURM_OOM_KILL_STEP", "0");
            }
            // The first value of an option counts, so the user's come first.
            Kind::Ssh => {
                let ours = ["-T", "-x", "-oBatchMode=yes", "-oServerAliveInterval=30", &list];
                command.args(&self.options).args(ours).arg(for_shell(words));
            }
            Kind::Mpirun => {
                command.args(&self.options).args(["-n", "1", "-host", &list]).args(words);
            }
            Kind::Rsh => _ = command.args(&self.options).arg(list).arg(for_shell(words)),
        }
        command
    }
}

fn is_this_host(name: &str) -> bool {
    let own = millpond_log::host_name();
    ["localhost", &own, own.split('.').next().unwrap_or_default()].contains(&name)
}

/// Single quotes mean the same to sh, csh and fish.
pub fn for_shell(words: &[OsString]) -> OsString {
    let quoted = |word: &OsString| {
        let escaped = word.as_bytes().iter().flat_map(|&byte| match byte {
            b'\'' | b'\\' | b'!' => vec![b'\'', b'\\', byte, b'\''],
            _ => vec![byte],
        });
        OsString::from_vec([b'\''].into_iter().chain(escaped).chain([b'\'']).collect())
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(OsStr::new(" "))
}

/// Those that a server needs, and that ssh would not pass on.
pub fn inherited_variables() -> impl Iterator<Item = (String, OsString)> {
    let named = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    named.filter(|(name, _)| name.starts_with("FI_") || ["LD_LIBRARY_PATH", "PYTHONPATH"].contains(&&**name))
}
