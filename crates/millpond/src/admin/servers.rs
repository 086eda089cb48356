//! Starting servers that run until they are stopped, and looking at all of a store's.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use millpond_log::Folder;
use millpond_model::{Result, Settings, Transport, bail};
use millpond_net::{Blocking, Connection};
use millpond_protocol::{
    bulk::Purpose,
    journal::Card,
    message::{ServerStatus, ToClient, ToServer},
};
use millpond_server::{Control, Launch, Site};
use millpond_transfer::Dialler;

use crate::open;

const POLL_PERIOD: Duration = Duration::from_millis(10);
/// A server that takes longer counts as unreachable.
pub const STATUS_WAIT_MAX: Duration = Duration::from_secs(2);
const ASKERS_MAX: usize = 64;

/// How the error ends of a server whose slot another has.
pub const SLOT_TAKEN: &str = "has a server already";

pub struct Server(millpond_server::Server);

impl Server {
    /// Returns when it has joined the store's servers, or is the first. It takes this slot of the node, or else a
    /// vacant one. It is one `among` those that share the host's default memory.
    pub fn start(
        path: &Path,
        settings: &Settings,
        slot: Option<u32>,
        among: u32,
        standby: bool,
    ) -> Result<Self> {
        let site = open::site(path, settings, true)?;
        let server = loop {
            let live = site.local_roll()?.slots.iter().filter(|slot| slot.server.is_some()).count() as u32;
            let launch = Launch {
                slot: slot.map_or_else(|| vacancies(&site, live + 1).map(|slots| slots[0]), Ok)?,
                embedded: false,
                standby,
                among: among.max(live + 1),
            };
            match millpond_server::Server::start(&site, launch)? {
                Some(server) => break server,
                None if slot.is_some() => bail!(Exists, "{} {SLOT_TAKEN}", path.display()),
                None => std::thread::sleep(POLL_PERIOD),
            }
        };
        while !server.has_joined() {
            if !server.is_running() {
                server.wait()?;
                bail!(Unavailable, "the servers of {} stopped as this one joined", path.display());
            }
            std::thread::sleep(POLL_PERIOD / 4);
        }
        Ok(Self(server))
    }

    pub fn id(&self) -> String {
        self.0.id.to_string()
    }

    pub fn control(&self) -> Control {
        self.0.control().clone()
    }

    /// Until someone stops it. An error means that it left its buffer undrained.
    pub fn wait(self) -> Result<()> {
        self.0.wait()
    }
}

/// The slots to start so that this node has `count` servers. Every buffer that has lost its server is among them.
pub fn vacant_slots(path: &Path, settings: &Settings, count: u32) -> Result<Vec<u32>> {
    vacancies(&open::site(path, settings, true)?, count)
}

fn vacancies(site: &Site, count: u32) -> Result<Vec<u32>> {
    let slots = site.local_roll()?.slots;
    let left = slots.iter().filter(|slot| slot.server.is_none()).map(|slot| slot.number);
    // A server that is starting has its seat before it has a card.
    let is_new = |&number: &u32| slots.iter().all(|slot| slot.number != number) && !site.is_seated(number);
    let taken = slots.iter().filter(|slot| !slot.is_standing_by()).count();
    Ok(left.chain((0..).filter(is_new).take((count as usize).saturating_sub(taken))).collect())
}

/// Waits, within `failure_timeout`, until new servers have their seats in the catalog.
pub fn await_steady(path: &Path, settings: &Settings) -> Result<()> {
    let (site, began) = (open::site(path, settings, false)?, Instant::now());
    while !statuses(&site)?.iter().any(|server| server.steady)
        && began.elapsed() < site.settings.failure_timeout()
    {
        std::thread::sleep(POLL_PERIOD);
    }
    Ok(())
}

pub(super) fn await_stop(site: &Site) -> Result<()> {
    let is_stopping = |server: &ServerStatus| !server.embedded && server.is_reached() && server.state != "up";
    // One that is ending takes no connection, but has its seat until nothing of it is left.
    let is_ending = |server: &ServerStatus| {
        !server.embedded
            && !server.is_reached()
            && site.local_roll().is_ok_and(|roll| {
                roll.slots.iter().any(|slot| slot.server.is_some_and(|id| id.to_string() == server.id))
            })
    };
    let began = Instant::now();
    while statuses(site)?.iter().any(|server| {
        is_stopping(server) || (is_ending(server) && began.elapsed() < site.settings.failure_timeout())
    }) {
        std::thread::sleep(POLL_PERIOD);
    }
    Ok(())
}

/// Of every server that runs or may run.
pub(crate) fn statuses(site: &Site) -> Result<Vec<ServerStatus>> {
    ask_each(site, |card, folder| status_of(site, card, folder))
}

pub(super) fn status_of(site: &Site, card: &Card, folder: Option<&Folder>) -> ServerStatus {
    let log = site.directory.log_path(card.uid, &card.node, card.slot).display().to_string();
    ServerStatus { log, ..ask(site, card, folder).unwrap_or_else(|| ServerStatus::of(card, "unreachable")) }
}

/// Side by side, since some may not answer. Those on this node come with their folders.
pub(super) fn ask_each<T: Send>(
    site: &Site,
    ask: impl Fn(&Card, Option<&Folder>) -> T + Sync,
) -> Result<Vec<T>> {
    let roll = site.roll()?;
    let local = roll.slots.iter().filter_map(|slot| {
        Some((slot.card.as_ref().filter(|card| Some(card.server) == slot.server)?, Some(&slot.folder)))
    });
    let servers: Vec<_> = local.chain(roll.foreign.iter().map(|card| (card, None))).collect();
    let status = |&(card, folder): &(&Card, Option<&Folder>)| ask(card, folder);
    let ask_all = |servers: &[(&Card, Option<&Folder>)]| {
        std::thread::scope(|scope| {
            let askers: Vec<_> = servers
                .iter()
                .map(|server| {
                    (server, std::thread::Builder::new().spawn_scoped(scope, move || status(server)))
                })
                .collect();
            askers
                .into_iter()
                .map(|(server, asker)| {
                    asker.ok().and_then(|asker| asker.join().ok()).unwrap_or_else(|| status(server))
                })
                .collect::<Vec<_>>()
        })
    };
    Ok(servers.chunks(ASKERS_MAX).flat_map(ask_all).collect())
}

/// Without a folder, over the network.
pub(super) fn ask(site: &Site, card: &Card, folder: Option<&Folder>) -> Option<ServerStatus> {
    let connection = match folder {
        Some(folder) => Connection::connect(&folder.socket_path(card.server)).ok()??,
        None => {
            let dialler = Dialler::new(site.key().ok()?, STATUS_WAIT_MAX, Some(Transport::Tcp));
            dialler.dial(site.address_of(card)?, &Purpose::Client).ok()?
        }
    };
    let mut stream =
        Blocking::new(connection, site.settings.failure_timeout().min(STATUS_WAIT_MAX), Default::default());
    stream.send(&ToServer::Status.encode()).ok()?;
    match ToClient::decode(&stream.receive().ok()?).ok()? {
        ToClient::Status(status) => Some(*status).filter(|status| status.id == card.server.to_string()),
        _ => None,
    }
}
