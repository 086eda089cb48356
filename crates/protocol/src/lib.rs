//! Millpond's messages and state machines. Nothing here has I/O, a clock or a thread: inputs are
//! `handle_*`, outputs are `poll_*`, and the real programs and the simulator drive the same code.

mod assemble;
pub mod bulk;
mod catalog;
pub mod codec;
pub mod deal;
pub mod file;
pub mod follow;
pub mod journal;
mod keeper;
pub mod life;
mod line;
pub mod manifest;
pub mod message;
pub mod node;
mod overlap;
pub mod peer;
mod ring;
mod root;
pub mod ruling;
pub mod session;
pub mod status;
pub mod table;
mod tally;
pub mod vote;
