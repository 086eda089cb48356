//! Moves records over the network, verified. Clients and servers share it, and it decides nothing.

mod dialler;
mod parcel;
mod reader;

pub use dialler::{Dialler, Wire};
pub use parcel::{Parcel, send_parcel};
pub use reader::{Origin, Reader};
