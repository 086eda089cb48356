//! What the `millpond` command does. This is no part of the stable interface.
//!
//! Every function fills `settings` from the environment, and none but [`Server::start`] creates a store.

use std::{path::Path, time::Duration};

use millpond_archive::{Directory, Disk};
use millpond_client::{Interrupt, Reply};
use millpond_model::{Error, ErrorKind, Result, bail, names};
pub use millpond_model::{Settings, settings, units};
use millpond_protocol::{
    journal::Contents,
    message::{Answer, Request, Role},
};
pub use millpond_protocol::{
    journal::Flow,
    message::{Attempt, ServerStatus, StepListing, StreamListing},
};
use millpond_server::leftovers;
pub use millpond_server::leftovers::Leftover;
use serde::Serialize;

use crate::{
    Store,
    access::{Access, unexpected},
    open,
};

const RETRY_PERIOD: Duration = Duration::from_millis(10);

/// A server that runs until it is stopped.
pub struct Server(millpond_server::Server);

impl Server {
    /// Returns when it takes clients. `Exists` if the store has a server.
    pub fn start(path: &Path, settings: &Settings) -> Result<Self> {
        let site = open::site(path, settings, true)?;
        loop {
            if let Some(server) = millpond_server::Server::start(&site, false, &|| false)? {
                return Ok(Self(server));
            }
            if let Some(running) = Inspection::open(path, settings)?.server()? {
                bail!(Exists, "{} has a server already, process {}", path.display(), running.pid);
            }
            std::thread::sleep(RETRY_PERIOD);
        }
    }

    pub fn is_running(&self) -> bool {
        self.0.is_running()
    }

    /// Until someone stops it. An error means that it left its buffer undrained.
    pub fn wait(self) -> Result<()> {
        self.0.wait()
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Status {
    /// In the server's buffer, or in leftovers.
    pub undrained_bytes: u64,
    pub servers: Vec<ServerStatus>,
    pub leftovers: Vec<Leftover>,
    /// The server, if it is on another node or is another user's, and has not stopped cleanly.
    pub elsewhere: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Cleaned {
    #[serde(flatten)]
    pub leftover: Leftover,
    pub removed: bool,
}

/// A store opened to be looked at. It never starts a server.
pub struct Inspection(Store);

impl Inspection {
    pub fn open(path: &Path, settings: &Settings) -> Result<Self> {
        existing(path, settings, true).map(Self)
    }

    pub fn list(&self, stream: Option<&str>) -> Result<Vec<StreamListing>> {
        self.0.access.list(stream, true)
    }

    pub fn store(&self) -> &Store {
        &self.0
    }

    /// The damage in every copy of a step: found cheaply, or in any byte. `NotFound` if it has gone meanwhile.
    pub fn check(&self, stream: &str, step: u64, contents: bool) -> Result<Vec<Error>> {
        match self.0.stream(stream)?.step(step) {
            Ok(step) => step.check(contents),
            Err(error) if error.kind() == ErrorKind::Corrupt => Ok(vec![error]),
            Err(error) => Err(error),
        }
    }

    fn server(&self) -> Result<Option<ServerStatus>> {
        // Unlike a read, this must not pass over a server that is there and does not answer.
        match self.0.access.client()?.request(Request::Status)? {
            Some((Answer::Status(status), _)) => Ok(Some(*status)),
            Some((other, _)) => Err(unexpected(&other)),
            None => check_no_server(&self.0).map(|()| None),
        }
    }
}

fn existing(path: &Path, settings: &Settings, read_only: bool) -> Result<Store> {
    Ok(Store::new(
        Access::new(open::site(path, settings, false)?, None, read_only, Interrupt::new(None)),
        0,
        1,
    ))
}

fn check_no_server(store: &Store) -> Result<()> {
    store.access.client()?.search_failure().map_or(Ok(()), Err)
}

/// Names the marked buffer if only another node or user can adopt it.
fn elsewhere(store: &Store) -> Result<Option<String>> {
    let (site, mark) = (&store.access.host.site, store.access.contents(|contents| contents.mark.clone())?);
    let contact =
        mark.map(|mark| mark.contact).filter(|contact| site.is_own(contact) && !site.is_local(contact));
    Ok(contact
        .map(|contact| format!("process {} of user {} on node {}", contact.pid, contact.uid, contact.node)))
}

/// A server started here would cut that buffer off for good.
fn check_not_elsewhere(store: &Store) -> Result<()> {
    if let Some(server) = elsewhere(store)? {
        bail!(Unavailable, "the buffer of {} belongs to {server}; run this there", store.path().display());
    }
    Ok(())
}

pub fn status(path: &Path, settings: &Settings) -> Result<Status> {
    let inspection = Inspection::open(path, settings)?;
    let (store, servers) = (&inspection.0, Vec::from_iter(inspection.server()?));
    let mut leftovers = leftovers::find(
        store.path(),
        &store.access.host.site.settings,
        &store.access.contents(Contents::clone)?,
    )?;
    leftovers.retain(|leftover| !leftover.in_use);
    let undrained = servers
        .iter()
        .map(|server| server.undrained_bytes)
        .chain(leftovers.iter().map(|left| left.undrained_bytes));
    Ok(Status {
        undrained_bytes: undrained.fold(0, u64::saturating_add),
        servers,
        leftovers,
        elsewhere: elsewhere(store)?,
    })
}

/// Drains and stops a server that is not embedded, and returns when it is gone. False if none ran.
/// If the drain fails, the server stops all the same and leaves its buffer.
pub fn stop(path: &Path, settings: &Settings) -> Result<bool> {
    let store = existing(path, settings, true)?;
    let client = store.access.client()?;
    let Some(mut asked) = client.ask(Request::Stop)? else { return check_no_server(&store).map(|()| false) };
    let stopped = matches!(asked.wait(None)?, Reply::Answer(_));
    client.report().map(|()| stopped)
}

/// Adopts a leftover buffer if no server runs.
pub fn drain(path: &Path, settings: &Settings) -> Result<()> {
    let store = existing(path, settings, false)?;
    check_not_elsewhere(&store)?;
    store.drain()?;
    check_no_server(&store)?;
    store.close()
}

/// Tells the server where `millpond run` stands. It does nothing if none runs.
pub fn attempt(path: &Path, settings: &Settings, attempt: Attempt) -> Result<()> {
    existing(path, settings, true)?.access.client()?.request(Request::Attempt(attempt)).map(drop)
}

/// Removes a step, or a whole stream.
pub fn remove(path: &Path, settings: &Settings, stream: &str, step: Option<u64>) -> Result<()> {
    names::check_stream(stream)?;
    let store = existing(path, settings, false)?;
    check_not_elsewhere(&store)?;
    let client = store.writer()?;
    client.attach(Role::Keeper)?;
    client.request(Request::Remove { stream: stream.to_owned(), number: step })?;
    store.close()
}

/// Removes this node's leftovers: those that may hold undrained steps only with `force`, and none in use.
/// It works when the directory is gone.
pub fn clean(path: &Path, settings: &Settings, force: bool) -> Result<Vec<Cleaned>> {
    let (root, settings) = (open::canonical(path)?, open::settings(settings)?);
    let directory = Directory::open(Disk, &root)?;
    let journal = directory.as_ref().and_then(|directory| directory.journal().ok());
    let found = leftovers::find(
        &root,
        &settings,
        &journal.map(|journal| journal.contents().clone()).unwrap_or_default(),
    )?;
    let clean = |leftover: Leftover| {
        let removed = !leftover.in_use
            && (force || !leftover.may_hold_data())
            && leftover.remove(directory.as_ref())?;
        Ok(Cleaned { leftover, removed })
    };
    found.into_iter().map(clean).collect()
}
