//! The server: a few threads that drive [`millpond_protocol::node::Node`] over the node-local log, the local
//! socket and the directory. It is the same whether a program embeds it or the command runs it.

mod event_loop;
mod heartbeat;
mod jobs;
pub mod leftovers;
mod site;
mod start;
mod workers;

pub use heartbeat::Watch;
pub use site::Site;
pub use start::Server;
