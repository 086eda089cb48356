//! What the supervisor of an MPI rank needs of a store, beyond the public interface.

use std::path::Path;

use millpond_client::Interrupt;
use millpond_model::{Result, Settings};

use crate::{Store, access::Access, host::Host, open};

/// It writes alone through the server that `rank` would use, and never starts one.
pub fn attach(path: &Path, settings: &Settings, rank: u32) -> Result<Store> {
    let host = Host::new(open::site(path, settings, false)?, Some(rank)).without_servers();
    Ok(Store::new(Access::at(host, None, false, Interrupt::new(None)), 0, 1))
}

pub fn settings(store: &Store) -> &Settings {
    &store.access.host.site.settings
}

pub fn node(settings: &Settings) -> String {
    millpond_log::node_name(settings)
}

/// How many servers take clients on this node.
pub fn local_servers(store: &Store) -> Result<u32> {
    let slots = store.access.host.site.local_roll()?.slots;
    Ok(slots.iter().filter(|slot| slot.server.is_some() && !slot.is_standing_by()).count() as u32)
}

/// `memory_dir` and `spill_dir`.
pub fn folders(store: &Store) -> (&Path, &Path) {
    let site = &store.access.host.site;
    (site.memory_dir(), &site.spill_dir)
}
