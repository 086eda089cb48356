//! A store's directory: its id, epochs, journal and staging folders, and its steps as Zarr v3.
//! `docs/format-directory.md` gives the format and the rules that make it safe against crashes.
//!
//! All I/O goes through [`Fs`], and nothing here has a thread, a clock or randomness, so the simulator
//! runs this very code. Only `files` needs the real disk.

mod batch;
mod directory;
mod disk;
mod epoch;
mod files;
mod fs;
mod grid;
mod heart;
mod joint;
mod journal;
mod layout;
mod logs;
mod manifest;
mod members;
#[cfg(feature = "model")]
pub mod model;
mod precheck;
mod sealed;
mod stage;
mod stored;
mod zarr;

pub use directory::Directory;
pub use disk::Disk;
pub use epoch::Epoch;
pub use files::{Domains, FileSource, open_stored, staged_file, stamp_at, stamp_of};
pub use fs::{FileKind, Fs, Stat};
pub use heart::Heart;
pub use journal::Journal;
pub use manifest::Chunk as ChunkSum;
pub use stage::{NoSteps, StepSource};
pub use stored::{Depth, StoredStep};
