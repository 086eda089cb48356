//! The node-local log: a [`Folder`] with its locks, a [`Ledger`] of small records, a shared [`Pool`] of
//! large ones, and the kernel that copies arrays in and out. docs/format-log.md gives the bytes.
//!
//! Nothing here knows what a record means, or decides where one goes.

#[cfg(not(all(target_os = "linux", target_endian = "little", target_pointer_width = "64")))]
compile_error!("Millpond needs 64-bit little-endian Linux");

mod copy;
mod files;
mod folder;
mod ledger;
mod limits;
mod locks;
mod medium;
mod pool;
mod private;
mod process;
mod records;
mod seat;
mod spill;
mod text;
mod view;

pub use files::Files;
pub use folder::{Folder, Presence};
pub use ledger::Ledger;
pub use limits::{job_bytes, memory_bytes, own_pool_bytes};
pub use medium::{FileSystem, Medium};
pub use pool::{Pool, allocate, page_bytes};
pub use private::{create_private, ensure_private_folder, replace_private};
pub use process::{
    Pace, fork_generation, host_name, is_own_thread, lock, node_name, random_id, set_pace, spawn, warn,
};
pub use records::Records;
pub use seat::Seat;
pub use spill::{remove_orphaned_spills, spill_bytes};
pub use text::printable;
pub use view::{ArrayView, ArrayViewMut};

/// CRC32C, with the processor's instructions where it has them.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
