//! A *supervisor* stands in for one rank towards its launcher. It runs the rank's program, again if that is killed,
//! passes its output on once, and is its only way to the store. One supervisor of each site is also its *warden*.

mod adoption;
mod cuts;
mod job;
mod joining;
mod litter;
mod lives;
mod post;
mod records;
mod relay;
mod report;
mod together;
mod vigil;
mod warden;

pub use job::Job;
pub use litter::remove_deserted_sites;
pub use report::Report;
pub use vigil::Vigil;

use std::ffi::OsString;

use millpond_model::Result;

/// Returns the job's status. `order` is from [`Job::order`], or a warden's. `command` is the rank's program, and then
/// its arguments from the zeroth on. `this_command` starts another supervisor, given an order.
pub fn supervise(order: &str, command: Vec<OsString>, this_command: Vec<OsString>) -> Result<u8> {
    let post = joining::join(job::Order::parse(order)?, command, this_command)?;
    Ok(post.map_or_else(|status| status, lives::run))
}
