//! Sends streams and files from a store to one at another site, each step or version whole and exactly once.
//!
//! The receiving store records, in the same commit as each step, how far the sending store has come. So all that a
//! failure calls for is a new *link*, on which the sender goes on from there.

mod files;
mod forwarding;
mod gate;
mod identity;
mod inbox;
mod link;
mod message;
mod outbox;
mod parts;
mod peers;
mod receive;
mod send;
mod tls;
mod wire;

pub use forwarding::Forwarding;
pub use identity::{Identity, PublicKey};
pub use link::CONNECTIONS_MAX;
pub use peers::{Peer, Site};
pub use receive::receive;
pub use send::{forget, forward};

/// What a fuzzer feeds.
#[doc(hidden)]
pub mod decoders {
    pub use crate::{files::FileOffer, message::*, parts::cut, wire::next_frame};
}
