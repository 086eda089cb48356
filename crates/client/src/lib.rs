//! The client: drives [`millpond_protocol::session::Session`] for an application. It knows no server code;
//! a [`Locator`] finds or starts the server.
//!
//! Callers' threads work on the session and write to the socket themselves. One thread of the client's own
//! reads the socket, sends heartbeats and reconnects. Others start when they are needed: for `copy=False`,
//! for work on page tables, and to send the records that servers pull.

mod bell;
mod client;
mod courier;
mod files;
mod interrupt;
mod link;
mod lives;
mod locator;
mod pact;
mod read;
mod request;
mod reserve;
mod shared;
mod switchboard;
mod transaction;
mod trunks;
mod worker;

pub use client::Client;
pub use courier::Courier;
pub use files::Tries;
pub use interrupt::Interrupt;
pub use locator::{Located, Locator, Wish};
pub use pact::Claimed;
pub use request::{Asked, Reply, unexpected};
pub use reserve::Reserved;
pub use transaction::Transaction;
