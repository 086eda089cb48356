#![allow(unsafe_code)]

mod folder;
mod ledger;
mod records;
mod views;

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use millpond_log::{Folder, Seat, random_id};
use millpond_model::ServerId;
use tempfile::TempDir;

fn seated() -> (TempDir, Seat) {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder::create(&dir.path().join("buffer")).unwrap();
    (dir, folder.take_seat(ServerId(random_id())).unwrap().unwrap())
}

/// Bytes with no short period.
fn noise(len: usize) -> Vec<u8> {
    (0..len as u64)
        .map(|i| ((i + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_pow(2) >> 56) as u8)
        .collect()
}

/// A forked process, which gets SIGKILL when this is dropped.
struct Child {
    pid: i32,
    reports: UnixStream,
}

impl Child {
    /// Runs `f`, which reports numbers through its argument. What it returns lives until the kill.
    fn fork<T>(f: impl FnOnce(&dyn Fn(u64)) -> T) -> Self {
        let (reports, theirs) = UnixStream::pair().unwrap();
        reports.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        // SAFETY: the child never returns to the test harness, and the allocator is usable after a fork.
        unsafe {
            let pid = libc::fork();
            assert!(pid >= 0);
            if pid == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                let report = |number: u64| (&theirs).write_all(&number.to_le_bytes()).unwrap();
                let kept = catch_unwind(AssertUnwindSafe(|| f(&report)));
                if kept.is_ok() {
                    libc::sleep(600);
                }
                libc::_exit(1);
            }
            Self { pid, reports }
        }
    }

    fn report(&mut self) -> u64 {
        let mut bytes = [0; 8];
        self.reports.read_exact(&mut bytes).expect("the child failed");
        u64::from_le_bytes(bytes)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the process is this one's child, and has not been waited for.
        unsafe {
            libc::kill(self.pid, libc::SIGKILL);
            libc::waitpid(self.pid, std::ptr::null_mut(), 0);
        }
    }
}
