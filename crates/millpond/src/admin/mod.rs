//! What the `millpond` command does. This is no part of the stable interface.
//!
//! Every function fills `settings` from the environment, and only [`create`] and those that start servers make a store.

pub mod copying;
mod inspection;
pub mod probes;
mod servers;
pub mod supervising;

use std::path::{Path, PathBuf};

pub use inspection::{Inspection, TableListing};
use millpond_archive::{Directory, Disk};
use millpond_client::{Interrupt, Reply};
use millpond_model::{Result, bail, names};
pub use millpond_model::{Settings, settings, units};
use millpond_protocol::{
    deal::Joint,
    journal::Contents,
    message::{Request, Role},
};
pub use millpond_protocol::{
    journal::Flow,
    life::JOB_VARIABLE,
    message::{Attempt, ServerStatus, StepListing, StreamListing},
    status::{Counters, Totals},
};
use millpond_server::leftovers;
pub use millpond_server::{Control, leftovers::Leftover};
use serde::Serialize;
pub(crate) use servers::statuses;
pub use servers::{SLOT_TAKEN, STATUS_WAIT_MAX, Server, await_steady, vacant_slots};

use crate::{Store, access::Access, open};

#[derive(Clone, Debug, Serialize)]
pub struct Status {
    /// In the server's buffer, or in leftovers.
    pub undrained_bytes: u64,
    pub servers: Vec<ServerStatus>,
    /// The transactions with other stores that are not settled, and what each waits for.
    pub in_doubt: Vec<String>,
    pub leftovers: Vec<Leftover>,
    /// Servers on other nodes, or another user's, that cannot be reached and have not stopped cleanly.
    pub elsewhere: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Cleaned {
    #[serde(flatten)]
    pub leftover: Leftover,
    pub removed: bool,
}

fn existing(path: &Path, settings: &Settings, read_only: bool) -> Result<Store> {
    Ok(Store::new(
        Access::new(open::site(path, settings, false)?, None, read_only, Interrupt::new(None)),
        0,
        1,
    ))
}

/// Loads files of the directory, and those in folders, into its running servers. Returns how many, and their bytes.
pub fn stage(path: &Path, settings: &Settings, names: &[PathBuf]) -> Result<(u64, u64)> {
    let store = existing(path, settings, false)?;
    if !store.live() {
        check_no_server(&store)?;
        bail!(
            Unavailable,
            "{} has no server to hold the files; start one with `millpond up`",
            path.display()
        );
    }
    let staged = store.stage(names)?;
    store.close().map(|()| staged)
}

fn check_no_server(store: &Store) -> Result<()> {
    store.access.client()?.search_failure().map_or(Ok(()), Err)
}

fn elsewhere(store: &Store, servers: &[ServerStatus]) -> Result<Option<String>> {
    let is_reached = |id: String| servers.iter().any(|server| server.id == id && server.is_reached());
    let cards = store
        .access
        .host
        .site
        .roll()?
        .foreign
        .into_iter()
        .filter(|card| !is_reached(card.server.to_string()));
    let names: Vec<_> = cards
        .map(|card| format!("process {} of user {} on node {}", card.pid, card.uid, card.name()))
        .collect();
    Ok((!names.is_empty() && store.access.contents(|contents| contents.mark.is_some())?)
        .then(|| names.join(", ")))
}

/// A server started here would cut those buffers off for good.
fn check_not_elsewhere(store: &Store) -> Result<()> {
    let site = &store.access.host.site;
    let servers = if site.roll()?.foreign.is_empty() { Vec::new() } else { servers::statuses(site)? };
    if let Some(others) =
        elsewhere(store, &servers)?.filter(|_| !servers.iter().any(ServerStatus::is_reached))
    {
        bail!(
            Unavailable,
            "the buffer of {} belongs to {others}; run this there, with `millpond up` on any other of those nodes, \
             or go on without them with `millpond recover`",
            store.path().display()
        );
    }
    Ok(())
}

/// Makes an empty store unless there is one, and returns its whole path.
pub fn create(path: &Path) -> Result<PathBuf> {
    Ok(open::site(path, &Settings::default(), true)?.directory.root().to_owned())
}

pub fn status(path: &Path, settings: &Settings) -> Result<Status> {
    let store = &existing(path, settings, true)?;
    let site = &store.access.host.site;
    let contents = store.access.contents(Contents::clone)?;
    let mut leftovers = leftovers::find(store.path(), &site.settings, &contents)?;
    leftovers.retain(|leftover| !leftover.in_use);
    let servers = servers::statuses(site)?;
    // Leftovers of one cluster hold copies of the same steps.
    let stored = |joint: &Joint| {
        format!("a transaction with the store {} waits for a server of this one", joint.partners.others())
    };
    let (undrained_bytes, in_doubt) = match ServerStatus::root_among(&servers) {
        Some(root) => (root.undrained_bytes, root.in_doubt.clone()),
        None => (
            leftovers.iter().map(|left| left.undrained_bytes).max().unwrap_or(0),
            contents.joints.values().map(stored).collect(),
        ),
    };
    Ok(Status { undrained_bytes, elsewhere: elsewhere(store, &servers)?, servers, in_doubt, leftovers })
}

/// With those from variables.
pub fn full_settings(settings: &Settings) -> Result<Settings> {
    open::settings(settings)
}

/// Raises what is wrong with the variables, and prints their warnings now rather than at first use.
pub fn check_settings(settings: &Settings) -> Result<()> {
    open::settings(settings).and_then(|settings| millpond_transfer::check_transport(settings.transport))
}

/// The servers alone. It reads no more of the directory than their cards.
pub fn servers(path: &Path, settings: &Settings) -> Result<Vec<ServerStatus>> {
    servers::statuses(&open::site(path, settings, false)?)
}

/// As [`status`], for one who looks again and again. While there is a root, it does not look for leftovers.
pub fn glance(path: &Path, settings: &Settings) -> Result<Status> {
    let servers = servers(path, settings)?;
    let Some(root) = ServerStatus::root_among(&servers) else { return status(path, settings) };
    let (undrained_bytes, in_doubt) = (root.undrained_bytes, root.in_doubt.clone());
    Ok(Status { undrained_bytes, in_doubt, servers, leftovers: Vec::new(), elsewhere: None })
}

/// Drains and stops the servers that are not embedded, and returns when they are gone. False if none ran.
/// If the drain fails, they stop all the same and leave their buffers.
pub fn stop(path: &Path, settings: &Settings) -> Result<bool> {
    let site = open::site(path, settings, false)?;
    let running = || -> Result<Vec<_>> {
        let all = servers::statuses(&site)?.into_iter();
        Ok(all.filter(|server| server.is_reached() && !server.embedded).map(|server| server.id).collect())
    };
    let (asked, mut stopped) = (running()?, false);
    // A root may die before it has told all of them.
    while stop_once(path, settings)? {
        stopped = true;
        if !running()?.iter().any(|server| asked.contains(server)) {
            break;
        }
    }
    Ok(stopped)
}

fn stop_once(path: &Path, settings: &Settings) -> Result<bool> {
    let store = existing(path, settings, true)?;
    let client = store.access.client()?;
    let Some(mut asked) = client.ask(Request::Stop)? else { return check_no_server(&store).map(|()| false) };
    let stopped = matches!(asked.wait(None)?, Reply::Answer(_));
    servers::await_stop(&store.access.host.site)?;
    client.report().map(|()| stopped)
}

/// Returns when the store has a root: if need be a new one, from the newest catalog that is left. It adopts this
/// node's leftover buffers if no server runs, and then drains them.
pub fn recover(path: &Path, settings: &Settings) -> Result<()> {
    let store = existing(path, settings, false)?;
    let client = store.writer()?;
    client.demand_recovery()?;
    client.attach(Role::Keeper)?;
    store.close()
}

/// Adopts a leftover buffer if no server runs.
pub fn drain(path: &Path, settings: &Settings) -> Result<()> {
    let store = existing(path, settings, false)?;
    check_not_elsewhere(&store)?;
    store.drain()?;
    check_no_server(&store)?;
    store.close()
}

/// Tells the server where `millpond run` stands, and which [`JOB_VARIABLE`] its ranks have. It does nothing if none runs.
pub fn attempt(path: &Path, settings: &Settings, attempt: Attempt, job: Option<u64>) -> Result<()> {
    existing(path, settings, true)?.access.client()?.request(Request::Attempt(attempt, job)).map(drop)
}

/// Removes a step, a whole stream or a table. Returns the name if it was a table.
pub fn remove(path: &Path, settings: &Settings, name: &str, step: Option<u64>) -> Result<Option<String>> {
    names::check_stream(name).or_else(|error| names::check_table(name).map_err(|_| error))?;
    let store = existing(path, settings, false)?;
    check_not_elsewhere(&store)?;
    let client = store.writer()?;
    client.attach(Role::Keeper)?;
    let table = table_named(&store, name)?.filter(|_| step.is_none());
    client.request(
        table
            .clone()
            .map_or_else(|| Request::Remove { stream: name.to_owned(), number: step }, Request::RemoveTable),
    )?;
    store.close().map(|()| table)
}

/// The table that a command's argument means: its name, unless a stream has that too, or the name of its file.
pub fn table_named(store: &Store, name: &str) -> Result<Option<String>> {
    if store.streams()?.iter().any(|stream| stream == name) {
        return Ok(None);
    }
    let (tables, stem) = (store.tables()?, name.strip_suffix(names::TABLE_SUFFIX));
    Ok([Some(name), stem]
        .into_iter()
        .flatten()
        .find(|name| tables.iter().any(|table| table == name))
        .map(str::to_owned))
}

/// Removes this node's leftovers: those that may hold undrained steps only with `force`, and none in use.
/// It works when the directory is gone.
pub fn clean(path: &Path, settings: &Settings, force: bool) -> Result<Vec<Cleaned>> {
    let (root, settings) = (open::canonical(path)?, open::settings(settings)?);
    let directory = Directory::open(Disk, &root)?;
    let found = buffers(&root, &settings, directory.as_ref())?;
    let clean = |leftover: Leftover| {
        let removed = !leftover.in_use
            && (force || !leftover.may_hold_data())
            && leftover.remove(directory.as_ref())?;
        Ok(Cleaned { leftover, removed })
    };
    leftovers::remove_orphaned_spills(&root, &settings)?;
    found.into_iter().map(clean).collect()
}

/// This node's, for the canonical path. With no journal to read, all their steps count as undrained.
fn buffers(root: &Path, settings: &Settings, directory: Option<&Directory<Disk>>) -> Result<Vec<Leftover>> {
    let journal = directory.and_then(|directory| directory.journal().ok());
    leftovers::find(root, settings, &journal.map(|journal| journal.contents().clone()).unwrap_or_default())
}
