//! Tells the program, and the launcher that it uses, which hosts it has.

use std::{env, fs, io, os::unix::fs::PermissionsExt, path::Path};

use millpond::{Error, Result};
use millpond_model::bail;

use crate::{
    launch::{
        folder::Folder,
        hosts::{self, Host},
        plan::Plan,
        way,
    },
    preload::{Variables, linking},
};

/// For the next attempt.
pub fn describe(plan: &Plan, folder: &Folder) -> Result<Variables> {
    let (working, hostfile) = (plan.working(), folder.path().join("hosts"));
    if working.is_empty() {
        bail!(Unavailable, "no node is left for the program");
    }
    let failed = |cause| Error::io(format_args!("cannot write in {}", folder.path().display()), cause);
    // A line for each slot is what Open MPI, MPICH and srun all understand.
    let lines = working.iter().map(|host| format!("{}\n", host.name).repeat(host.slots as usize));
    fs::write(&hostfile, lines.collect::<String>()).map_err(failed)?;
    let mut variables = Variables::from([
        ("MILLPOND_HOSTS".into(), hosts::joined(&working).into()),
        ("MILLPOND_HOSTFILE".into(), hostfile.into()),
    ]);
    if let Some((job, all)) = plan.allocation.as_ref().filter(|(_, all)| all.len() > working.len()) {
        variables.extend(job.narrowed(all, &working));
        let is_working = hosts::among(&working);
        let others: Vec<_> = all.iter().filter(|host| !is_working(host)).cloned().collect();
        variables.extend(wrap_srun(folder.path(), &others).map_err(failed)?);
    }
    Ok(variables)
}

/// srun has no variable for nodes to avoid, and takes a dead one for free until the controller has noticed, minutes
/// later. So the program's `PATH` leads to a script that adds the option.
fn wrap_srun(folder: &Path, avoided: &[Host]) -> io::Result<Variables> {
    let Some(srun) = linking::locate("srun".as_ref()) else { return Ok(Variables::new()) };
    let words = [std::path::absolute(srun)?.into(), format!("--exclude={}", hosts::joined(avoided)).into()];
    let (bin, words) = (folder.join("bin"), way::for_shell(&words));
    fs::create_dir_all(&bin)?;
    fs::write(bin.join("srun"), [b"#!/bin/sh\nexec ", words.as_encoded_bytes(), b" \"$@\"\n"].concat())?;
    fs::set_permissions(bin.join("srun"), fs::Permissions::from_mode(0o755))?;
    let before = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([bin].into_iter().chain(env::split_paths(&before)));
    Ok(path.into_iter().map(|path| ("PATH".into(), path)).collect())
}
