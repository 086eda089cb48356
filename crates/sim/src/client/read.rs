//! Opening steps and reading them, through a server or from the directory.

use std::{rc::Rc, sync::Arc, time::Duration};

use millpond_model::{ErrorKind, Result, StepKey, StepMeta};
use millpond_protocol::{
    journal::StreamContents,
    manifest::{Manifest, Wanted},
    message::{Answer, Opened, Request, Role},
    session::Ticket,
};

use super::Client;
use crate::{
    Probe,
    check::{Fate, User, read_stored},
    pool::{in_memory, read_all},
};

pub struct Step {
    client: Rc<Client>,
    pub key: StepKey,
    manifest: Option<Arc<Manifest>>,
    is_outline: bool,
    /// The server's hold, and the client's tenure when it was given.
    hold: Option<(Ticket, u64)>,
}

const TRIES_MAX: u32 = 4;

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
            let (tenure, since) = (self.tenure.get(), self.world().now());
            match self.ask(Request::Open { stream: stream.to_owned(), number }).await {
                Ok((Answer::Step(opened), ticket)) => {
                    if number.is_none() {
                        self.world().check(self.world().history().resumed(
                            stream,
                            opened.as_ref().map(|opened| &opened.key),
                            false,
                            since,
                        ));
                    }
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
        Opened { key, manifest, outline }: Opened,
        ticket: Ticket,
        tenure: u64,
    ) -> Self {
        Self {
            client: client.clone(),
            key,
            manifest,
            is_outline: outline.is_some(),
            hold: Some((ticket, tenure)),
        }
    }

    pub(crate) fn stored(client: &Rc<Client>, key: StepKey) -> Self {
        Self { client: client.clone(), key, manifest: None, is_outline: false, hold: None }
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
            && (client.session().role() >= Role::Keeper || !world.weather.transient.get())
            && world.watcher.borrow().marks(client.cluster.get());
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

    pub(crate) async fn fetch(&self, time: Duration) -> Result<Arrays> {
        let client = &self.client;
        let mut pin = None;
        for tries in 0.. {
            if self.hold.is_none() || !client.session().is_attached() {
                break;
            }
            client.release(pin.take());
            match self.fetch_buffered(time, tries > 0, &mut pin).await {
                Ok(Some(read)) => {
                    client.release(pin);
                    return Ok(read);
                }
                Ok(None) => break,
                Err(error)
                    if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Unavailable)
                        && tries < TRIES_MAX =>
                {
                    client.world().sleep(crate::FAILURE_TIMEOUT / 4).await
                }
                Err(error) => {
                    client.release(pin);
                    return Err(error);
                }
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

    /// `None` if it is only in the directory, where `hold` then keeps it.
    async fn fetch_buffered(
        &self,
        time: Duration,
        everywhere: bool,
        hold: &mut Option<Ticket>,
    ) -> Result<Option<Arrays>> {
        let (client, world, machine) = (&self.client, self.client.world(), &self.client.process.machine);
        let manifest = self.whole_manifest().await?;
        let records = manifest.as_ref().map(|manifest| manifest.records.clone()).unwrap_or_default();
        let log = client
            .log
            .borrow()
            .clone()
            .filter(|_| client.session().is_resident() && !everywhere && manifest.is_some());
        let (user, mut pin, mut here) = (User::Pin(client.id, world.id()), None, vec![None; records.len()]);
        if let Some(log) = &log {
            let (Answer::Pinned(places), ticket) = client.ask(Request::Pin(records.clone())).await? else {
                panic!("a pin gets places")
            };
            pin = Some(ticket);
            if client.log.borrow().as_ref().is_some_and(|now| now.id == log.id) {
                here = places;
            }
            log.pool
                .borrow_mut()
                .uses
                .add(user, in_memory(&here.iter().flatten().cloned().collect::<Vec<_>>()));
        }
        let (seat, mut damage) = (machine.seat.get(), false);
        let read = async {
            let mut located = Vec::new();
            if log.is_none() || here.contains(&None) {
                let (Answer::Located(found), ticket) =
                    client.ask(Request::Locate { step: self.key.clone(), records }).await?
                else {
                    panic!("it is located")
                };
                *hold = Some(ticket);
                let Some(found) = found.filter(|_| manifest.is_some()) else { return Ok(None) };
                world.probe(Probe::ReadRemotely);
                located = found;
            }
            world.dawdle(time).await;
            let manifest = manifest.as_ref().expect("it is buffered");
            let load = |position: usize| match log.as_ref().zip(here[position].as_ref()) {
                Some((log, record)) => log.read(&world.disk.borrow(), record).map_err(|error| {
                    // Files go with a buffer that retires.
                    damage |= error.kind() == ErrorKind::Corrupt;
                    if damage { error } else { millpond_model::error!(Unavailable, "{error}") }
                }),
                None => world.fetch(machine.index, &located[position], &mut damage),
            };
            Ok(Some((manifest.meta.clone(), read_all(manifest, load)?)))
        };
        let read = read.await;
        log.iter().for_each(|log| log.pool.borrow_mut().uses.remove(user));
        client.release(pin);
        world.probe_if(pin.is_some() && machine.seat.get() != seat, Probe::PinOutlivedServer);
        if damage {
            world.probe(Probe::ReadFoundDamage);
            client.with(|session| session.post(Request::Doubt { step: self.key.clone() }));
        }
        read
    }

    async fn whole_manifest(&self) -> Result<Option<Arc<Manifest>>> {
        if !self.is_outline {
            return Ok(self.manifest.clone());
        }
        let request = Request::Excerpt { step: self.key.clone(), wanted: Wanted::All };
        let (Answer::Step(Some(opened)), ticket) = self.client.ask(request).await? else {
            panic!("an excerpt comes as a step")
        };
        self.client.release(Some(ticket));
        Ok(opened.manifest)
    }

    pub fn close(self) {
        self.client.release(self.hold.map(|(ticket, _)| ticket));
    }
}

impl Client {
    /// The program holds no step and follows nothing. How much the server keeps for it all the same.
    pub(crate) async fn stale_claims(&self) -> usize {
        let sync = || self.call(Request::List { stream: None, steps: false });
        if self.attach(Role::Reader).await.is_err() || sync().await.is_err() || sync().await.is_err() {
            return 0;
        }
        let claims = |server: Rc<crate::server::Shared>| {
            let (shadow, is_root) = (server.log.shadow.borrow(), server.node.borrow_mut().status().steady);
            let is_home = self.session().welcome().is_some_and(|welcome| welcome.buffer == server.log.id);
            let followers = shadow
                .catalog()
                .filter(|_| is_root && is_home)
                .map_or(0, |catalog| catalog.followers_of(self.id));
            followers + if is_home { shadow.claims_of(self.id) } else { 0 }
        };
        self.world().nodes().iter().filter_map(|node| node.server()).map(claims).sum()
    }
}
