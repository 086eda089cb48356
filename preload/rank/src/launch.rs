//! Puts a supervisor in the place of each process that a launcher starts as a rank.

use std::{
    env,
    ffi::{CStr, OsStr, OsString, c_char, c_int},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::Command,
};

use millpond_carrier::{LAUNCH_VARIABLE, LAUNCHER_RANKS, SUPERVISOR_VARIABLE};

use crate::stand_in;

const LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "orterun", "prterun", "srun"];
/// In a Slurm job a launcher starts these by srun, which may give them ranks of its own.
const DAEMONS: [&str; 4] = ["hydra_pmi_proxy", "hydra_bstrap_proxy", "orted", "prted"];

/// glibc passes `main`'s arguments to these.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: unsafe extern "C" fn(c_int, *const *const c_char) = at_load;

unsafe extern "C" fn at_load(count: c_int, words: *const *const c_char) {
    let Some(supervisor) = env::var_os(SUPERVISOR_VARIABLE).filter(|_| count > 0) else { return };
    // SAFETY: these are the process's arguments.
    let word = |at| OsStr::from_bytes(unsafe { CStr::from_ptr(*words.add(at)) }.to_bytes());
    let words: Vec<_> = (0..count as usize).map(word).collect();
    let name = Path::new(words[0]).file_name().unwrap_or_default().as_bytes();
    if DAEMONS.iter().any(|daemon| name == daemon.as_bytes()) {
        // SAFETY: `main` has not begun, so no thread of the program's reads the environment.
        LAUNCHER_RANKS.iter().for_each(|name| unsafe { env::remove_var(name) });
    } else if LAUNCHER_RANKS.iter().any(|name| env::var_os(name).is_some()) {
        become_supervisor(&supervisor, &words);
    }
    let is_launcher = LAUNCHERS.iter().any(|launcher| name.starts_with(launcher.as_bytes()));
    // One launcher may start its daemons through another.
    if is_launcher && env::var_os(LAUNCH_VARIABLE).is_none_or(|launch| launch.is_empty()) {
        // SAFETY: `main` has not begun, so no thread of the program's reads the environment.
        unsafe { env::set_var(LAUNCH_VARIABLE, format!("{:x}", millpond_log::random_id())) };
    }
}

fn become_supervisor(supervisor: &OsStr, words: &[&OsStr]) -> ! {
    let mut supervisor = supervisor.as_bytes().split(|&byte| byte == b'\n').map(OsStr::from_bytes);
    let mut command = Command::new(supervisor.next().unwrap_or_default());
    // For a script these are its interpreter and that one's arguments.
    let program = env::current_exe().map_or_else(|_| words[0].into(), OsString::from);
    command.args(supervisor).arg("--").arg(program).args(words).env_remove(SUPERVISOR_VARIABLE);
    let cause = if stand_in::is_needed() { stand_in::run(&mut command) } else { command.exec() };
    eprintln!("millpond: error: cannot start the supervisor {:?}: {cause}", command.get_program());
    // SAFETY: it takes no pointer. The program's destructors must not run, since its constructors may not have.
    unsafe { libc::_exit(1) }
}
