//! A *site* is the ranks that share memory and fail together. Its folder holds their logs, which outlive their
//! processes. A frame leaves a log by being read there, or over TCP or a [`Medium`]. docs/format-replay.md gives the bytes.

mod board;
mod control;
mod fabric;
mod frame;
mod inlets;
mod mailbox;
mod mapping;
mod medium;
mod messages;
mod outlets;
mod site;
mod spill;
mod tape;

pub use board::{Board, SiteBoard, Stage};
pub use control::{Ask, Line, Reply};
pub use fabric::{Fabric, FabricUse};
pub use frame::{Frame, Frames};
pub use inlets::{Buffer, Inlets};
pub use mapping::Mapping;
pub use medium::{Addressee, Delivery, MESSAGE_BYTES_MAX, Medium};
pub use messages::MessageLog;
pub use outlets::Outlets;
pub use site::{Plan, Site, Track};
pub use spill::Spiller;
pub use tape::{Reader, Tape, Writer};

use millpond_model::{Result, error};
use serde::{Deserialize, Serialize};

/// What a supervisor tells its rank's processes: the site's folder, the rank, and which life this is.
pub const SITE_VARIABLE: &str = "MILLPOND_REPLAY_SITE";
pub const RANK_VARIABLE: &str = "MILLPOND_REPLAY_RANK";
pub const LIFE_VARIABLE: &str = "MILLPOND_REPLAY_LIFE";
/// What `run` tells its program: the command that starts a supervisor, a word on each line.
pub const SUPERVISOR_VARIABLE: &str = "MILLPOND_REPLAY";
/// Tells apart the launchers that one `run` starts.
pub const LAUNCH_VARIABLE: &str = "MILLPOND_REPLAY_LAUNCH";
/// The variables in which launchers give a process its rank.
pub const LAUNCHER_RANKS: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"];

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, millpond_replay::VERSION.to_le_bytes().to_vec())
        .expect("a vector takes any value")
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    let body = bytes.strip_prefix(&millpond_replay::VERSION.to_le_bytes());
    let body =
        body.ok_or_else(|| error!(Invalid, "parts of this job come from different versions of Millpond"))?;
    postcard::from_bytes(body).map_err(|cause| error!(Corrupt, "a record of the replay is damaged: {cause}"))
}
