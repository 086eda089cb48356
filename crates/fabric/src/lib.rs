//! Remote reads from registered memory, and messages, through libfabric, which is loaded at run time. Nothing here knows
//! what the bytes mean, or how a [`Window`] or a [`Messenger`]'s name reaches the peer.
#![allow(unsafe_code)]

mod abi;
mod library;
mod messenger;
mod port;
mod read;

pub use library::{has_rdma_device, load};
pub use messenger::{Addressee, Delivery, Messenger, Slots};
pub use port::{Port, Providers, Window};
pub use read::Progress;
