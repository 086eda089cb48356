//! `run --log-messages`: the environment in which a launcher's ranks get supervisors.

pub mod layer;
mod watchdog;

use std::{
    ffi::{OsStr, OsString},
    time::Duration,
};

use millpond::{Result, admin};
use millpond_carrier::{LAUNCH_VARIABLE, SUPERVISOR_VARIABLE};
use millpond_model::{
    bail,
    units::{Size, format_bytes},
};
use millpond_supervisor::{Job, Vigil};

pub use self::watchdog::Watchdog;
use crate::{
    FAILURE,
    args::{Compare, Replay, Target},
    launch::running,
    output,
    preload::{self, Variables, library, linking},
};

/// With these a launcher goes on when one of its processes is killed, as a lost node's are. Some then exit with 0
/// whatever happens, so the status comes from the supervisors.
const RECOVERY: [(&str, &str); 4] = [
    ("OMPI_MCA_orte_enable_recovery", "1"),
    ("PRTE_MCA_state_base_recoverable", "1"),
    ("SLURM_NO_KILL", "set"),
    ("SLURM_KILL_BAD_EXIT", "0"),
];

/// With these Open MPI's launchers do not mind a process whose real `MPI_Finalize` has not ended.
const UNFINALIZED: [&str; 2] =
    ["OMPI_MCA_orte_allowed_exit_without_sync", "PRTE_MCA_prte_allowed_exit_without_sync"];

const LOOK_PERIOD: Duration = Duration::from_millis(100);
const FAILED_LOOKS_MAX: u32 = 50;

#[derive(Clone)]
pub struct Logging {
    job: Job,
    /// Tells its ranks from those of other runs on the store.
    pub id: u64,
    supervisor: Vec<OsString>,
    /// Else the command is a script, which goes on when its launcher has ended, so the ranks must not.
    is_launcher: bool,
}

impl Logging {
    /// Makes the store and the MPI layer if need be.
    pub fn prepare(
        store: &Target,
        replay: &Replay,
        command: &[OsString],
        this_command: &[OsString],
        variables: &mut Variables,
    ) -> Result<Self> {
        if let Some(program) = linking::static_programs(command).next() {
            bail!(Invalid, "{} is statically linked, so its messages cannot be logged", program.display());
        }
        let installed = library::find(library::RANK)?;
        let layer = layer::find_or_build(&layer::compiler(replay.mpicc.as_deref(), command)?)?;
        let root = admin::create(&store.dir)?;
        preload::preload(&library::for_all_nodes(&installed, &root)?, variables);
        variables.extend([SUPERVISOR_VARIABLE, LAUNCH_VARIABLE].map(|name| (name.into(), OsString::new())));
        variables.extend(RECOVERY.map(|(name, value)| (name.into(), value.into())));
        let layer = library::for_all_nodes(&layer, &root)?;
        let mut job = Job::new(root, layer, replay.message_memory, replay.compare == Compare::Bytes);
        job.uses_mpi_transport = replay.mpi_transport;
        if replay.mpi_transport {
            variables.extend(UNFINALIZED.map(|name| (name.into(), "1".into())));
        }
        let id = millpond_log::random_id();
        variables.insert(admin::JOB_VARIABLE.into(), id.to_string().into());
        Ok(Self {
            job,
            id,
            supervisor: supervisor(this_command),
            is_launcher: layer::is_launcher(command[0].as_ref()),
        })
    }

    /// Before each attempt, with the servers up.
    pub fn begin(&mut self, store: &Target, variables: &mut Variables) -> Result<()> {
        self.job.begin(store.settings(), &running(store))?;
        let words = [&self.supervisor[..], &[self.job.order().into()]].concat();
        variables.insert(SUPERVISOR_VARIABLE.into(), words.join(OsStr::new("\n")));
        Ok(())
    }

    /// For an attempt that has begun. Ranks connect to the launcher only to use the MPI's transport.
    pub fn watchdog(&self, store: &Target) -> Result<Option<Watchdog>> {
        let watch = || Watchdog::start(self.job.vigil(store.settings())?);
        (self.is_launcher && self.job.uses_mpi_transport).then(watch).transpose()
    }

    /// For a command that has failed. Waits for ranks that go on without it, for as long as `goes_on` says.
    pub fn outwait(&self, store: &Target, mut goes_on: impl FnMut() -> bool) {
        let (mut vigil, mut has_waited, mut failures) = (None, false, 0);
        while self.is_launcher && failures < FAILED_LOOKS_MAX && goes_on() {
            vigil = vigil.or_else(|| self.job.vigil(store.settings()).ok());
            match vigil.as_mut().map(Vigil::look) {
                Some(Ok(false)) => break,
                Some(Ok(true)) if !std::mem::replace(&mut has_waited, true) => {
                    output::note("the launcher has ended; its ranks go on without it");
                }
                Some(Ok(true)) => failures = 0,
                _ => failures += 1,
            }
            std::thread::sleep(LOOK_PERIOD);
        }
    }

    /// Prints the closing report, and returns the attempt's status, given the command's.
    pub fn end(&self, store: &Target, status: i32) -> Result<i32> {
        let report = self.job.end(store.settings())?;
        report.ends.iter().filter_map(|(_, message)| message.as_ref()).for_each(output::error);
        if report.has_logged() {
            report.to_string().lines().for_each(output::note);
            if self.job.uses_mpi_transport {
                output::note(format_args!(
                    "through the MPI's transport: {}",
                    format_bytes(report.mpi_bytes())
                ));
            }
        } else if status == 0 && report.ends.iter().all(|&(status, _)| status == 0) {
            output::note(
                "warning: nothing was protected: no program that mpirun, mpiexec or srun started called MPI_Init in a \
                 shared MPI library",
            );
        }
        if report.is_unfinished {
            output::error("the launcher ended before its ranks had");
            return Ok(if status == 0 { FAILURE } else { status });
        }
        let status = if self.is_launcher && !report.ends.is_empty() { 0 } else { status };
        Ok(report.ends.iter().map(|&(status, _)| status.into()).find(|&status| status != 0).unwrap_or(status))
    }
}

fn supervisor(this_command: &[OsString]) -> Vec<OsString> {
    [this_command, &["supervise".into()]].concat()
}

pub fn supervise(order: &str, command: Vec<OsString>, this_command: &[OsString]) -> Result<i32> {
    millpond_supervisor::supervise(order, command, supervisor(this_command)).map(i32::from)
}

pub fn message_memory(text: &str) -> Result<u64> {
    match Size::parse(text)? {
        Size::Bytes(bytes) if bytes >= 1 << 20 => Ok(bytes),
        _ => bail!(Invalid, "give a size of at least 1M"),
    }
}
