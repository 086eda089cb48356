//! `down`, `drain`, `stage`, `recover`, `rm` and `clean`.

use std::path::PathBuf;

use millpond::{
    Result,
    admin::{self, Cleaned, units::format_bytes},
};
use millpond_model::bail;

use crate::{args::Target, output, progress, status::describe};

pub fn down(store: &Target) -> Result<()> {
    let dir = store.dir.display();
    if progress::during(store, || admin::stop(&store.dir, store.settings()))? {
        return output::print(format_args!("{dir} is drained and down"));
    }
    // A server that was killed leaves its buffer, and down means drained.
    progress::during(store, || admin::drain(&store.dir, store.settings()))?;
    output::print(format_args!("{dir} is drained, and had no server to stop"))
}

pub fn drain(store: &Target) -> Result<()> {
    progress::during(store, || admin::drain(&store.dir, store.settings()))?;
    output::print(format_args!("{} is drained", store.dir.display()))
}

pub fn stage(store: &Target, paths: &[PathBuf]) -> Result<()> {
    let (files, bytes) = admin::stage(&store.dir, store.settings(), paths)?;
    output::print(format_args!("staged {} ({})", output::count(files as usize, "file"), format_bytes(bytes)))
}

pub fn recover(store: &Target) -> Result<()> {
    admin::recover(&store.dir, store.settings())?;
    output::print(format_args!("{} can be written again", store.dir.display()))
}

pub fn remove(store: &Target, stream: &str, step: Option<u64>) -> Result<()> {
    output::print(match (admin::remove(&store.dir, store.settings(), stream, step)?, step) {
        (Some(table), _) => format!("removed the table {table:?}"),
        (_, Some(step)) => format!("removed step {step} of {stream:?}"),
        _ => format!("removed the stream {stream:?}"),
    })
}

pub fn clean(store: &Target, force: bool) -> Result<()> {
    let buffers = admin::clean(&store.dir, store.settings(), force)?;
    let logs = millpond_supervisor::remove_deserted_sites(&store.dir, store.settings())?;
    for path in &logs {
        output::print(format_args!("removed {}, with the logs of MPI ranks", path.display()))?;
    }
    if buffers.is_empty() && logs.is_empty() {
        return output::print(format_args!("{} has left nothing on this node", store.dir.display()));
    }
    for Cleaned { leftover, removed } in &buffers {
        output::print(match (removed, leftover.in_use || !leftover.may_hold_data()) {
            (true, _) => format!("removed {}", describe(leftover)),
            (false, true) => format!("kept {}, which is in use", leftover.path.display()),
            (false, false) => format!("kept {}", describe(leftover)),
        })?;
    }
    if buffers
        .iter()
        .any(|buffer| !buffer.removed && !buffer.leftover.in_use && buffer.leftover.may_hold_data())
    {
        bail!(Conflict, "undrained data was kept; save it with `millpond drain`, or lose it with --force");
    }
    Ok(())
}
