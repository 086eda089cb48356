//! Moves records over the network, verified. Clients and servers share it, and it decides nothing.

mod dialler;
mod express;
mod parcel;
mod ports;
mod post;
mod reader;
mod routes;

pub use dialler::{Dialler, Wire};
pub use express::{Express, Side};
pub use parcel::{Parcel, Source, send_no_parcel, send_parcel};
pub use ports::{Ports, check_transport};
pub use post::{Post, seal, unseal};
pub use reader::{Origin, Reader};
