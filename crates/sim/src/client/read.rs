//! Opening steps and reading them, through a server or from the directory.

use std::{rc::Rc, sync::Arc, time::Duration};

use millpond_model::{ErrorKind, Result, StepKey, StepMeta};
use millpond_protocol::{
    journal::StreamContents,
    manifest::Manifest,
    message::{Answer, Opened, Request, Role},
    node::Source,
    session::Ticket,
};

use super::Client;
use crate::{
    Probe,
    check::{Fate, User, read_stored},
    pool::{Records, in_memory},
};

pub struct Step {
    client: Rc<Client>,
    pub key: StepKey,
    manifest: Option<Arc<Manifest>>,
    /// The server's hold, and the client's tenure when it was given.
    hold: Option<(Ticket, u64)>,
}

type Arrays = (Arc<StepMeta>, Vec<Vec<u8>>);

impl Client {
    /// The stream as the directory has it.
    pub(crate) async fn stored(&self, stream: &str) -> Result<StreamContents> {
        let journal = self.process.io(|| self.directory.journal()).await?;
        Ok(journal.contents().streams.get(stream).cloned().unwrap_or_default())
    }

    /// A step by number, or the highest. It asks a server if one runs.
    pub async fn step(self: &Rc<Self>, stream: &str, number: Option<u64>) -> Result<Option<Step>> {
        if self.attach(Role::Reader).await.is_ok() {
            let tenure = self.tenure.get();
            match self.ask(Request::Open { stream: stream.to_owned(), number }).await {
                Ok((Answer::Step(opened), ticket)) => {
                    return Ok(opened.map(|opened| Step::held(self, opened, ticket, tenure)));
                }
                Ok((other, _)) => panic!("{other:?} is no answer to an open"),
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                Err(error) => return Err(error),
            }
        }
        self.stored_step(stream, number).await
    }

    pub async fn stored_step(self: &Rc<Self>, stream: &str, number: Option<u64>) -> Result<Option<Step>> {
        let steps = self.stored(stream).await?.steps;
        let found = number.map_or(steps.last_key_value(), |number| steps.get_key_value(&number));
        Ok(found.map(|(&number, entry)| {
            Step::stored(self, StepKey { stream: stream.to_owned(), number, serial: entry.serial })
        }))
    }
}

impl Step {
    /// `tenure` is the client's when it asked.
    pub(crate) fn held(
        client: &Rc<Client>,
        Opened { key, manifest }: Opened,
        ticket: Ticket,
        tenure: u64,
    ) -> Self {
        Self { client: client.clone(), key, manifest, hold: Some((ticket, tenure)) }
    }

    pub(crate) fn stored(client: &Rc<Client>, key: StepKey) -> Self {
        Self { client: client.clone(), key, manifest: None, hold: None }
    }

    pub fn is_buffered(&self) -> bool {
        self.manifest.is_some()
    }

    /// Reads all of it, which takes up to `time`, and shows the checkers what came of that.
    pub async fn read(&self, time: Duration) -> Result<()> {
        let (client, world) = (&self.client, self.client.world());
        let read = self.fetch(time).await;
        trace!(client.process, "reads {} ({}): {:?}", self.key, self.key.serial, read.as_ref().map(drop));
        // A server that stops lets go of all holds, and only one that is embedded stops under a reader.
        let held = self.hold.is_some_and(|(_, tenure)| tenure == client.tenure.get())
            && (client.session().role() >= Role::Keeper || world.weather.standing.get())
            && world.watcher.borrow().marks(client.mapped().id);
        let history = world.history();
        world.check(match &read {
            Ok((meta, arrays)) => history.saw(&self.key, meta, arrays),
            Err(error) => history.unreadable(&self.key, error, held),
        });
        let displaced = history
            .commits
            .get(&self.key.serial)
            .is_some_and(|own| matches!(own.fate, Fate::Displaced { .. }));
        world.probe_if(held && displaced && read.is_ok(), Probe::ReadHeldAfterDisplacement);
        read.map(drop)
    }

    async fn fetch(&self, time: Duration) -> Result<Arrays> {
        let client = &self.client;
        let mut pin = None;
        if self.hold.is_some() && client.session().is_attached() {
            let records = self.manifest.as_ref().map(|manifest| manifest.records.clone()).unwrap_or_default();
            match client.ask(Request::Pin { step: self.key.clone(), records }).await {
                Ok((Answer::Pinned(records), ticket)) => {
                    pin = Some(ticket);
                    if let Some((manifest, records)) = self.manifest.clone().zip(records) {
                        let read = self.fetch_pinned(Source { manifest, records }, time).await;
                        client.release(pin.take());
                        // Overflow files go with a buffer that retires.
                        if !read.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                            return read;
                        }
                    }
                }
                Ok((other, _)) => panic!("{other:?} is no answer to a pin"),
                Err(error)
                    if error.kind() == ErrorKind::Unavailable
                        && client.world().watcher.borrow().stored.contains(&self.key) => {}
                Err(error) => return Err(error),
            }
        }
        client.world().dawdle(time).await;
        let read = client.process.io(|| {
            let stored = client.directory.open_step(&self.key)?;
            Ok((stored.meta().clone(), read_stored(&stored)?))
        });
        let read = read.await;
        client.release(pin);
        match read {
            Err(error) if self.hold.is_some() && !client.session().is_attached() => {
                Err(millpond_model::error!(Unavailable, "its server has gone: {error}"))
            }
            read => read,
        }
    }

    async fn fetch_pinned(&self, source: Source, time: Duration) -> Result<Arrays> {
        let (client, world, log) = (&self.client, self.client.world(), self.client.mapped());
        let (user, seat) = (User::Pin(client.id, world.id()), client.process.machine.seat.get());
        log.pool.borrow_mut().uses.add(user, in_memory(&source.records));
        world.dawdle(time).await;
        let (fs, overflow_dir) = (client.process.fs(|| None), client.directory.overflow_dir(log.id));
        let read =
            client.process.io(|| Records { pool: &log.pool, fs, overflow_dir }.read_all(&source)).await;
        log.pool.borrow_mut().uses.remove(user);
        world.probe_if(client.process.machine.seat.get() != seat, Probe::PinOutlivedServer);
        if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::Corrupt) {
            world.probe(Probe::ReadFoundDamage);
            client.with(|session| session.post(Request::Doubt { step: self.key.clone() }));
        }
        Ok((source.manifest.meta.clone(), read?))
    }

    pub fn close(self) {
        self.client.release(self.hold.map(|(ticket, _)| ticket));
    }
}

impl Client {
    /// The program holds no step and follows nothing. How much the server keeps for it all the same.
    pub(crate) async fn stale_claims(&self) -> usize {
        let synced = self.attach(Role::Reader).await.is_ok() && self.call(Request::Status).await.is_ok();
        if synced { self.mapped().shadow.borrow().claims_of(self.id) } else { 0 }
    }
}
