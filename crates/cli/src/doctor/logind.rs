//! systemd's `RemoveIPC`, which empties a user's part of /dev/shm when their last session on the node ends.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use super::{Report, trial};

/// The first that has a file of some name hides the others'.
const FOLDERS: [&str; 4] = ["/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd"];
/// logind spares system users.
const UID_MIN: u32 = 1000;

pub fn check(report: &mut Report, memory_dir: &Path) {
    let uid = rustix::process::geteuid().as_raw();
    let is_exposed = uid >= UID_MIN
        && trial::nearest(memory_dir).canonicalize().is_ok_and(|real| real.starts_with("/dev/shm"))
        && Path::new("/run/systemd/seats").exists()
        && !lingers(uid);
    if is_exposed && removes_ipc() {
        report.warn(
            "systemd's RemoveIPC deletes your buffers in /dev/shm when your last login on this node ends, even during a job",
            "run `loginctl enable-linger`, set memory_dir to another tmpfs, or ask for RemoveIPC=no in logind.conf",
        );
    }
}

fn lingers(uid: u32) -> bool {
    let state = fs::read_to_string(format!("/run/systemd/users/{uid}")).unwrap_or_default();
    let name = state.lines().find_map(|line| line.strip_prefix("NAME="));
    name.is_some_and(|name| Path::new("/var/lib/systemd/linger").join(name).exists())
}

fn removes_ipc() -> bool {
    let main = FOLDERS.iter().map(|folder| Path::new(folder).join("logind.conf")).find(|path| path.exists());
    let entries =
        FOLDERS.iter().rev().flat_map(|folder| fs::read_dir(Path::new(folder).join("logind.conf.d")));
    let mut additions: BTreeMap<_, PathBuf> = BTreeMap::new();
    additions.extend(entries.flatten().flatten().map(|entry| (entry.file_name(), entry.path())));
    additions.retain(|_, path| path.extension().is_some_and(|ending| ending == "conf"));
    let texts: Vec<_> = main.iter().chain(additions.values()).flat_map(fs::read_to_string).collect();
    let last = |key: &str| {
        let pairs = texts.iter().flat_map(|text| text.lines()).filter_map(|line| line.split_once('='));
        pairs.rev().find(|pair| pair.0.trim() == key).map(|pair| pair.1.trim().to_lowercase())
    };
    // Distributions differ in the default, and show theirs as a comment.
    let value = last("RemoveIPC").or_else(|| last("#RemoveIPC"));
    !matches!(value.as_deref(), Some("no" | "n" | "false" | "f" | "off" | "0"))
}
