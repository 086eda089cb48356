//! How large a pool this job, this process and the memory folder allow.

use std::{fs, path::Path};

use millpond_model::{
    Error, Result, bail,
    settings::MEMORY_BYTES_MIN,
    units::{Size, format_bytes},
};
use rustix::process::{Resource, getrlimit};

use crate::page_bytes;

/// In bytes. No limit is `u64::MAX`.
#[derive(Clone, Copy)]
struct Limits {
    job: u64,
    folder_room: u64,
    address_space_left: u64,
    file_size: u64,
}

/// The capacity for a new pool, in whole pages: the `memory` setting if it fits, else a `Full` error.
/// Without a setting it is a quarter of what the job may use, within every other limit, shared
/// among `servers` on this host.
pub fn memory_bytes(setting: Option<Size>, memory_dir: &Path, servers: u32) -> Result<u64> {
    let limits = Limits {
        job: job_bytes(),
        folder_room: folder_room(memory_dir)?,
        address_space_left: rlimit(Resource::As).saturating_sub(mapped_bytes().unwrap_or(0)),
        file_size: rlimit(Resource::Fsize),
    };
    let share = choose(setting, limits, memory_dir)? / if setting.is_some() { 1 } else { u64::from(servers) };
    Ok(share.max(MEMORY_BYTES_MIN) / page_bytes() * page_bytes())
}

/// The capacity for a client's own pool, in whole pages.
pub fn own_pool_bytes(setting: Option<Size>) -> u64 {
    let default =
        || (1 << 30).min(job_bytes() / 8).min(rlimit(Resource::As) / 8).min(rlimit(Resource::Fsize));
    setting.map_or_else(default, |size| size.of(job_bytes())).max(MEMORY_BYTES_MIN) / page_bytes()
        * page_bytes()
}

fn rlimit(resource: Resource) -> u64 {
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

/// The machine's memory, or less under a control group's limit.
pub fn job_bytes() -> u64 {
    let (system, groups) =
        (rustix::system::sysinfo(), fs::read_to_string("/proc/self/cgroup").unwrap_or_default());
    cgroup_limit(Path::new("/sys/fs/cgroup"), &groups)
        .min(system.totalram.saturating_mul(system.mem_unit.into()))
}

fn choose(setting: Option<Size>, limits: Limits, memory_dir: &Path) -> Result<u64> {
    let Limits { job, folder_room, address_space_left, file_size } = limits;
    // A process may map the pool twice, as a client and as a server.
    let mappable = address_space_left / 2;
    let bytes = match setting {
        Some(size) => size.of(job),
        None => (job / 4).min(folder_room / 4 * 3).min(mappable / 4).min(file_size),
    };
    let bytes = bytes.max(MEMORY_BYTES_MIN);
    let room = format!("the free room in {}", memory_dir.display());
    for (limit, what, way_out) in [
        (job, "the memory that this job may use", "ask for more memory"),
        (folder_room, &room, "make room there or set memory_dir"),
        (mappable, "half of the address space that is left", "raise `ulimit -v`"),
        (file_size, "the largest file allowed", "raise `ulimit -f`"),
    ] {
        if bytes > limit {
            let lower = if bytes > MEMORY_BYTES_MIN { "lower the setting memory, or " } else { "" };
            let (bytes, limit) = (format_bytes(bytes), format_bytes(limit));
            bail!(Full, "a buffer of {bytes} does not fit: {what} is {limit}; {lower}{way_out}");
        }
    }
    Ok(bytes)
}

fn folder_room(memory_dir: &Path) -> Result<u64> {
    // The folder is made when it is first needed.
    let existing = memory_dir.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let room = rustix::fs::statvfs(existing)
        .map_err(|cause| Error::io(format_args!("cannot use memory_dir {}", memory_dir.display()), cause))?;
    // A tmpfs with no limit reports no blocks.
    Ok(if room.f_blocks == 0 { u64::MAX } else { room.f_bavail.saturating_mul(room.f_frsize) })
}

fn mapped_bytes() -> Option<u64> {
    let pages: u64 = fs::read_to_string("/proc/self/statm").ok()?.split(' ').next()?.parse().ok()?;
    Some(pages * page_bytes())
}

/// The least memory limit on the control groups in `groups` (as in /proc/self/cgroup) and their ancestors.
fn cgroup_limit(mount: &Path, groups: &str) -> u64 {
    let mut least = u64::MAX;
    for line in groups.lines() {
        let (root, files, group): (_, &[&str], _) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (mount.to_owned(), &["memory.max", "memory.high"], group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), &["memory.limit_in_bytes"], group)
            }
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let limit = |file| fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok();
            least = files.iter().filter_map(limit).fold(least, u64::min);
        }
    }
    least
}

#[cfg(test)]
mod tests {
    use millpond_model::ErrorKind;

    use super::*;

    const ROOMY: Limits =
        Limits { job: 16 << 30, folder_room: u64::MAX, address_space_left: u64::MAX, file_size: u64::MAX };

    #[test]
    fn the_default_bends_to_each_limit_and_a_setting_is_refused_by_it() {
        let dir = Path::new("/dev/shm");
        assert_eq!(choose(None, ROOMY, dir), Ok(4 << 30));
        assert_eq!(choose(Some(Size::Percent(50.0)), ROOMY, dir), Ok(8 << 30));
        for (limits, default, named) in [
            (Limits { job: 512 << 20, ..ROOMY }, 128 << 20, "this job"),
            (Limits { folder_room: 64 << 20, ..ROOMY }, 48 << 20, "/dev/shm is 64.0 MiB"),
            (Limits { address_space_left: 1 << 30, ..ROOMY }, 128 << 20, "ulimit -v"),
            (Limits { file_size: 10 << 20, ..ROOMY }, 10 << 20, "ulimit -f"),
        ] {
            assert_eq!(choose(None, limits, dir), Ok(default));
            let error = choose(Some(Size::Bytes(1 << 30)), limits, dir).unwrap_err();
            assert!(error.kind() == ErrorKind::Full && error.message().contains(named), "{error}");
        }
        assert!(choose(None, Limits { folder_room: 4096, ..ROOMY }, dir).is_err());
    }

    #[test]
    fn an_ancestor_limits_a_control_group() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "1000\n"),
            ("job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
            ("memory/job/memory.limit_in_bytes", "9223372036854771712\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(cgroup_limit(mount.path(), "0::/job/step\n"), 1000);
        assert_eq!(cgroup_limit(mount.path(), "5:cpu:/job\n4:memory:/job\n0::/\n"), 700);
        assert_eq!(cgroup_limit(mount.path(), "0::/other\n"), u64::MAX);
    }
}
