//! The client: drives [`millpond_protocol::session::Session`] for an application. It knows no server code;
//! a [`Locator`] finds or starts the server.
//!
//! Callers' threads work on the session and write to the socket themselves. One thread of the client's own
//! reads the socket, sends heartbeats and reconnects, and two more are started for `copy=False` and for
//! work on page tables.

mod bell;
mod client;
mod files;
mod link;
mod lives;
mod locator;
mod pact;
mod read;
mod request;
mod reserve;
mod shared;
mod switchboard;
mod tables;
mod transaction;
mod trunks;
mod worker;

pub use client::Client;
pub use files::Tries;
pub use locator::{Located, Locator, Wish};
pub use pact::Claimed;
pub use request::{Asked, Reply};
pub use reserve::Reserved;
pub use shared::Interrupt;
pub use tables::Courier;
pub use transaction::Transaction;
