//! Remote reads from registered memory through libfabric, which is loaded at run time. Nothing here knows what the
//! bytes mean, or how a [`Window`] reaches its reader.
#![allow(unsafe_code)]

mod abi;
mod library;
mod port;
mod read;

pub use library::{has_rdma_device, load};
pub use port::{Port, Providers, Window};
pub use read::Progress;
