//! Tables. The catalog charts their ranges, each server's [`server::Tables`] keeps some of those, and
//! [`client`] finds its way among them. `docs/tables-inside.md` tells how they keep the promises.

pub mod call;
pub mod chart;
pub mod client;
pub mod orders;
pub mod server;
