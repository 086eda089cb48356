//! Shared memory, and the limits on this process.

use millpond::admin::{Settings, probes, units::format_bytes};
use millpond_log::{FileSystem, Medium, job_bytes, memory_bytes};
use rustix::process::{Resource, getrlimit};

use super::{Report, folders, logind, trial};

const ELSEWHERE: &str = "set memory_dir to a folder of yours on a tmpfs, such as /dev/shm";
/// A server has a descriptor for each client and several for each peer, and starts threads as it needs them.
const FILES_MIN: u64 = 1024;
const THREADS_MIN: u64 = 256;

/// Returns the size that a buffer would have, if it can have one.
pub fn check(report: &mut Report, settings: &Settings) -> Option<u64> {
    let folder = probes::memory_dir(settings).inspect_err(|error| report.fail(error, ELSEWHERE)).ok()?;
    let deeds = [trial::RENAME, trial::SYMLINK, trial::LOCK, trial::SOCKET];
    let system = folders::usable(&folder, &deeds).inspect_err(|cause| report.fail(cause, ELSEWHERE)).ok()?;
    let (place, FileSystem { name, medium, free_bytes, .. }) = (folder.display(), system);
    match medium {
        Medium::Memory => {
            report.ok(format_args!("{place} is on {name}, with {} free", format_bytes(free_bytes)))
        }
        Medium::Network => {
            report.fail(format_args!("{place} is on {name}, which is not this node's own"), ELSEWHERE)
        }
        _ => report.warn(format_args!("{place} is on {name}, so writers will wait for a disk"), ELSEWHERE),
    }
    logind::check(report, &folder);

    let bytes = memory_bytes(settings.memory, &folder, 1)
        .inspect_err(|error| report.fail_with(error, ELSEWHERE))
        .ok()?;
    let (job, machine) = (job_bytes(), rustix::system::sysinfo());
    let whose = if job < machine.totalram.saturating_mul(machine.mem_unit.into()) {
        "control group"
    } else {
        "machine"
    };
    let size = format!(
        "a buffer takes up to {} of the {} that this {whose} has",
        format_bytes(bytes),
        format_bytes(job)
    );
    if bytes > job / 4 * 3 {
        report.warn(
            format_args!("{size}, which leaves the program little"),
            "lower memory, or ask for more for the job",
        );
    } else if settings.memory.is_none() && bytes < job / 8 {
        let (cause, change) = if free_bytes / 2 < bytes {
            (format!("{place} has little room"), "make room there, or set memory_dir to a larger tmpfs")
        } else {
            ("a limit on the process allows no more".to_owned(), "raise `ulimit -v` and `ulimit -f`")
        };
        report.warn(format_args!("{size}, and not a quarter, since {cause}"), change);
    } else {
        report.ok(size);
    }
    Some(bytes)
}

pub fn check_limits(report: &mut Report) {
    let before = report.findings.len();
    for (resource, least, what, flag) in [
        (Resource::Nofile, FILES_MIN, "open files", 'n'),
        (Resource::Nproc, THREADS_MIN, "processes and threads", 'u'),
    ] {
        if let Some(limit) = getrlimit(resource).current.filter(|&limit| limit < least) {
            report.warn(
                format_args!("only {limit} {what} are allowed"),
                format_args!("raise `ulimit -{flag}` to {least} or more"),
            );
        }
    }
    if let Some(limit) = getrlimit(Resource::Fsize).current {
        report.warn(
            format_args!("no buffer, spill file or drained file can be larger than {}", format_bytes(limit)),
            "set `ulimit -f unlimited`",
        );
    }
    if report.findings.len() == before {
        report.ok("open files, threads and the size of files are not short");
    }
}
