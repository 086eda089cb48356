//! The store's directory and the spill tier's folder.

use std::path::Path;

use millpond::admin::{
    Settings, probes,
    units::{Size, format_bytes},
};
use millpond_log::{FileSystem, Medium, spill_bytes};

use super::{Report, trial};

const NAME_BYTES_MAX: usize = 255;
const PATH_BYTES_MAX: usize = 4095;
/// What Millpond's own names add to a path, before those of streams and variables.
const OWN_BYTES: usize = 128;

/// The folder's file system, or why the folder cannot be used.
pub fn usable(folder: &Path, deeds: &[trial::Deed]) -> Result<FileSystem, String> {
    let len = folder.as_os_str().len();
    if len + OWN_BYTES > PATH_BYTES_MAX {
        return Err(format!(
            "a path of {len} bytes leaves too few of the {PATH_BYTES_MAX} that Linux allows"
        ));
    } else if let Some(name) = folder.iter().find(|name| name.len() > NAME_BYTES_MAX) {
        return Err(format!("the name {} is longer than {NAME_BYTES_MAX} bytes", name.display()));
    }
    trial::run(folder, deeds)?;
    FileSystem::of(folder).map_err(|cause| format!("cannot look at {}: {cause}", folder.display()))
}

/// False if it is no folder, and so has no servers to look for.
pub fn check_store(report: &mut Report, root: &Path, buffer_bytes: Option<u64>) -> bool {
    const SHARED: &str =
        "put the store on a file system that lasts and that all nodes see, such as your scratch";
    // Tried there, the scratch folder stays out of the sight of those who list the store.
    let own = Some(root.join(".millpond")).filter(|own| own.is_dir());
    let FileSystem { name, medium, free_bytes, name_bytes_max } =
        match usable(own.as_deref().unwrap_or(root), &[trial::LINK, trial::RENAME]) {
            Ok(system) => system,
            Err(cause) => {
                report.fail(
                    cause,
                    "choose a folder that you can write, with a short path, room and hard links",
                );
                return root.is_dir();
            }
        };
    let (place, free, before) = (root.display(), format_bytes(free_bytes), report.findings.len());
    if own.is_some() && rustix::fs::access(root, rustix::fs::Access::WRITE_OK).is_err() {
        report.fail(
            format_args!("{place} cannot be written, so nothing can drain"),
            "make it writable with chmod",
        );
    }
    if medium == Medium::Memory {
        report
            .warn(format_args!("{place} is on {name}, so what drains is still lost with this node"), SHARED);
    } else if medium == Medium::Disk && probes::spans_hosts() {
        report.warn(format_args!("{place} is on {name}, which the job's other hosts may not see"), SHARED);
    }
    if let Some(bytes) = buffer_bytes.filter(|&bytes| bytes > free_bytes) {
        report.warn(
            format_args!("{place} has {free} free, and a full buffer drains {}", format_bytes(bytes)),
            "make room there, or choose another file system",
        );
    }
    if name_bytes_max < NAME_BYTES_MAX as u64 {
        report.warn(
            format_args!("{name} allows names of only {name_bytes_max} bytes"),
            "keep the names of streams and variables shorter, or choose another file system",
        );
    }
    let left = PATH_BYTES_MAX - OWN_BYTES - root.as_os_str().len();
    if left < 2 * NAME_BYTES_MAX {
        report.warn(
            format_args!("its path leaves only {left} bytes for the names in it"),
            "choose a shorter path",
        );
    }
    if report.findings.len() == before {
        report.ok(format_args!("{place} is on {name}, with {free} free, and mkdir, link and rename work"));
    }
    true
}

pub fn check_spill(report: &mut Report, settings: &Settings) {
    const ELSEWHERE: &str = "set spill_dir to a folder of yours on the node's own disk, or set spill to 0";
    if settings.spill == Some(Size::Bytes(0)) {
        return report.ok("the tier is turned off");
    }
    let tried = probes::spill_dir(settings).map_err(|error| error.to_string()).and_then(|folder| {
        let system = usable(&folder, &[trial::SYMLINK, trial::RENAME])?;
        Ok((spill_bytes(settings.spill, &folder, 1).map_err(|error| error.to_string())?, system, folder))
    });
    let (bytes, FileSystem { name, medium, free_bytes, .. }, folder) = match tried {
        Ok(found) => found,
        // A server goes on without the tier, which matters only to one who asked for it.
        Err(cause) if settings.spill.is_none() && settings.spill_dir.is_none() => {
            return report.warn(cause, ELSEWHERE);
        }
        Err(cause) => return report.fail(cause, ELSEWHERE),
    };
    let (place, size) = (folder.display(), format_bytes(bytes));
    match medium {
        _ if bytes == 0 => {
            report.warn(format_args!("the tier is off, since {place} is on {name}"), ELSEWHERE)
        }
        _ if bytes > free_bytes => report.warn(
            format_args!("spill is {size}, but {place} has {} free", format_bytes(free_bytes)),
            "lower spill, or make room there",
        ),
        Medium::Memory => {
            report.warn(format_args!("{place} is on {name}, so spilling frees no memory"), ELSEWHERE)
        }
        Medium::Network => {
            report.warn(format_args!("{place} is on {name}, so spilling crosses the network"), ELSEWHERE)
        }
        _ => report.ok(format_args!("up to {size} in {place}, on {name}")),
    }
}
