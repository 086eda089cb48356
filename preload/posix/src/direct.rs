//! Tells a file that is in use in the directory itself. Its users would miss what went to the buffer, and the
//! drain would find the file changed, so whoever comes to change it goes to the directory too.

use std::{
    ffi::c_int,
    os::fd::AsRawFd,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use millpond::overlay::Sight;
use rustix::fs::{self, Mode, OFlags};

use crate::{
    agent,
    hook::{self, Result},
    name::{Name, Real},
    table,
};

const F_SETSIG: c_int = 10;
/// ext4, XFS, Btrfs, tmpfs, OverlayFS, ZFS and Lustre. NFS and SMB refuse leases for reasons of their own.
const PLAIN_LEASES: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0x2fc1_2fc1, 0x0bd0_0bd0];

/// Whether the real file has another name too, or this process has it open or mapped, or another on this
/// host has it open to write.
pub fn is_in_use(name: &Name) -> Result<bool> {
    let Real::File { device, inode, is_linked } = name.real else { return Ok(false) };
    learn_inherited();
    let is_used_here = table::lock().has_real(device, inode);
    agent::call(|overlay| {
        let is_real = matches!(overlay.look(&name.path)?, Sight::Directory);
        Ok(is_real && (is_linked || is_used_here || has_writer(&name.absolute())))
    })
}

fn learn_inherited() {
    static LEARNT: AtomicBool = AtomicBool::new(false);
    if !LEARNT.swap(true, Relaxed) {
        let entries = std::fs::read_dir("/proc/thread-self/fd").into_iter().flatten().flatten();
        let fds: Vec<c_int> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        fds.into_iter().for_each(table::learn);
    }
}

/// The kernel refuses a read lease on just such a file. On an agent, since closing a descriptor of the
/// program's would end its record locks.
fn has_writer(path: &Path) -> bool {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let Ok(file) = fs::open(path, flags, Mode::empty()) else { return false };
    // SAFETY: neither command takes a pointer.
    fs::fstatfs(&file).is_ok_and(|system| PLAIN_LEASES.contains(&(system.f_type as u32)))
        && unsafe {
            // A writer that comes before the lease is closed raises a signal. This one is ignored by default.
            libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG) == 0
                && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == -1
                && hook::errno() == libc::EAGAIN
        }
}
