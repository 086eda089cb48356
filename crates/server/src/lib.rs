//! The server: a few threads that drive [`millpond_protocol::node::Node`] over the node-local log, the network
//! and the directory. It is the same whether a program embeds it or the command runs it.

mod bulk;
mod chronicle;
mod contact;
mod drain;
mod event_loop;
mod filing;
mod heartbeat;
mod jobs;
pub mod leftovers;
mod lender;
mod logbook;
mod meter;
mod secret;
mod site;
mod sockets;
mod start;
mod tables;
mod workers;

pub use contact::ContactFile;
pub use heartbeat::Watch;
pub use site::{Roll, Site, Slot, memory_dir, spill_dir};
pub use start::{Control, Launch, Server};
