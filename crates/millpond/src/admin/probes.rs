//! What `millpond doctor` asks of the library. These take settings as they are, and make no store.

use std::path::{Path, PathBuf};

use millpond_archive::{Directory, Disk};
use millpond_model::{Address, Result, Settings};
use millpond_net::{Key, Listener};
use millpond_protocol::journal::Card;
use millpond_server::{ContactFile, Site};
pub use millpond_server::{memory_dir, spill_dir};
use millpond_transfer::Ports;
pub use millpond_transfer::check_transport;

use super::{Leftover, ServerStatus, servers};

/// A store that exists, as this node finds it.
pub struct Examined {
    pub servers: Vec<(ServerStatus, Route)>,
    /// Some buffer may hold what the directory lacks.
    pub is_marked: bool,
}

/// How a server can be reached over the network from here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Open,
    Silent,
    /// It could not listen.
    None,
    /// It listens on another host's loopback.
    Loopback,
    OtherUser(u32),
}

pub fn canonical(path: &Path) -> Result<PathBuf> {
    crate::open::canonical(path)
}

/// `None` if there is no store at this canonical path.
pub fn examine(root: &Path, settings: &Settings) -> Result<Option<Examined>> {
    let Some(directory) = Directory::open(Disk, root)? else { return Ok(None) };
    let is_marked = directory.journal()?.contents().mark.is_some();
    let site = &Site::new(directory, settings.clone())?;
    let route = |card: &Card, answers: &dyn Fn() -> bool| match (card.address, site.address_of(card)) {
        _ if card.uid != rustix::process::geteuid().as_raw() => Route::OtherUser(card.uid),
        (None, _) => Route::None,
        (Some(_), None) => Route::Loopback,
        _ if answers() => Route::Open,
        _ => Route::Silent,
    };
    let servers = servers::ask_each(site, |card, folder| {
        let status = servers::status_of(site, card, folder);
        let answers =
            || status.is_reached() && (folder.is_none() || servers::ask(site, card, None).is_some());
        let route = route(card, &answers);
        (status, route)
    })?;
    Ok(Some(Examined { servers, is_marked }))
}

/// This node's buffers for the canonical path that nobody uses, even if the store is gone.
pub fn leftovers(root: &Path, settings: &Settings) -> Result<Vec<Leftover>> {
    let found = super::buffers(root, settings, Directory::open(Disk, root).ok().flatten().as_ref())?;
    Ok(found.into_iter().filter(|leftover| !leftover.in_use).collect())
}

pub fn check_contact(path: &Path) -> Result<()> {
    ContactFile::read(path).map(drop)
}

pub fn has_rdma_device() -> bool {
    Ports::new(None).is_wanted()
}

pub fn spans_hosts() -> bool {
    millpond_net::spans_hosts(|name| std::env::var(name).ok())
}

/// Where a server would listen.
pub fn listen_address(settings: &Settings) -> Result<Address> {
    millpond_net::listen_addresses(settings.listen.as_ref(), spans_hosts())
}

/// Takes the address for a moment, and accepts nobody.
pub fn try_listening(address: Address) -> Result<()> {
    Listener::bind_tcp(address, &Key::new(&[], 0)).map(drop)
}

/// The libfabric provider that a server there would use, or why it would use TCP.
pub fn provider(settings: &Settings, address: Address) -> Result<String, String> {
    Ports::new(settings.transport).warm(address.ips()[0])
}
