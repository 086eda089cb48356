//! Finds a table: its chart while a server runs, and else its file in the directory.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use millpond_client::{Client, Courier, Located, Reply};
use millpond_log::{lock, random_id, warn};
use millpond_model::{
    BufferId, KeyType, Result, ServerId, bail,
    cells::Bytes,
    error,
    table::{Schema, SchemaChange},
};
use millpond_net::Mailbox;
use millpond_protocol::{
    journal::{Card, TableEntry},
    message::{Answer, Request, Role},
    table::{
        call::{Call, Ticket, Told},
        chart::{Chart, Holder, Range, TableId},
        client::{self, RETRY_TIME_MAX, ROUND_BYTES},
    },
};
use millpond_table::file::TableFile;

use crate::{
    Store,
    access::{Access, unexpected},
    replay::tables::Once,
};

const PAUSE_MIN: Duration = Duration::from_micros(250);
const PAUSE_MAX: Duration = Duration::from_millis(50);

/// What a table's handles share.
pub(super) struct Finder {
    pub store: Store,
    pub name: String,
    pub key: KeyType,
    last: Mutex<Arc<Sighting>>,
    /// It has been seen by a writer, for which the servers stay.
    is_held: AtomicBool,
}

/// Where a table was when somebody last looked.
pub(super) struct Sighting {
    pub chart: Arc<Chart>,
    pub cards: Vec<Card>,
    pub round_bytes: usize,
    file: Option<(TableEntry, Mutex<TableFile>)>,
}

/// One call's way to the table.
pub(super) struct Port<'a> {
    finder: &'a Finder,
    courier: Courier,
    writes: bool,
    pub sighting: Arc<Sighting>,
    /// Whether that was made during this call.
    is_fresh: bool,
    /// Since when the call has got nowhere.
    stuck_at: Option<Instant>,
    /// In place of the courier's, for a write that a later life may repeat from any node.
    last_ticket: Option<Ticket>,
}

/// Runs code whose only waits are a [`Port`]'s, which block.
pub(super) fn run<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("a port blocks"),
    }
}

/// `None` if no server runs.
fn ask_servers(access: &Access, name: &str, change: &SchemaChange) -> Result<Option<Sighting>> {
    let request = Request::Table { name: name.to_owned(), change: change.clone().into() };
    let Some(mut asked) = access.client()?.ask(request)? else { return Ok(None) };
    let limit = access.host.site.settings.timeout();
    match asked.wait(Some(limit))? {
        Reply::Answer(Answer::Table(chart, cards)) => {
            // Rounds that fit a mailbox also stay in the processor's cache.
            let is_near = matches!(&cards[..], [only] if chart.ranges.len() == 1 && matches!(access.host.direct_way(only), Located::Local(_)));
            let round_bytes = if is_near { Mailbox::CAPACITY / 8 * 7 } else { ROUND_BYTES };
            Ok(Some(Sighting { chart, cards, round_bytes, file: None }))
        }
        Reply::Answer(other) => Err(unexpected(&other)),
        Reply::NoServer => Ok(None),
        Reply::NotYet => {
            bail!(Timeout, "the servers are still loading the table {name:?} after {limit:?}; try again")
        }
    }
}

fn stored_entry(access: &Access, name: &str) -> Result<Option<TableEntry>> {
    access.contents(|contents| contents.tables.get(name).cloned())
}

fn in_directory(access: &Access, name: &str, entry: TableEntry) -> Result<Sighting> {
    let file = access.directory().open_table(name, TableFile::open)?;
    let nobody = Holder { buffer: BufferId(0), server: ServerId(0) };
    let range = Range { term: 0, holders: vec![nobody], learners: Vec::new(), home: nobody.buffer, bytes: 0 };
    let (schema, ranges) = (file.schema().clone(), BTreeMap::from([(Bytes::new(), range)]));
    let chart = Chart {
        id: TableId::default(),
        name: name.to_owned(),
        version: 0,
        schema,
        seed: None,
        warning: None,
        ranges,
    };
    Ok(Sighting {
        chart: chart.into(),
        cards: Vec::new(),
        round_bytes: ROUND_BYTES,
        file: Some((entry, file.into())),
    })
}

/// Finds the table as it is, with no change. The last sighting will do if the directory has not changed since.
fn look(store: &Store, name: &str, writes: bool, last: Option<&Arc<Sighting>>) -> Result<Arc<Sighting>> {
    let access = &store.access;
    if writes {
        store.writer()?.attach(Role::Writer)?;
    }
    if let Some(sighting) = ask_servers(access, name, &SchemaChange::default())? {
        return Ok(sighting.into());
    } else if writes {
        return Err(store.stopped());
    }
    let entry = stored_entry(access, name)?;
    let entry =
        entry.ok_or_else(|| SchemaChange::default().applied_to(name, None).expect_err("it has no key"))?;
    match last.filter(|last| last.file.as_ref().is_some_and(|file| file.0 == entry)) {
        Some(last) => Ok(last.clone()),
        None => in_directory(access, name, entry).map(Arc::new),
    }
}

/// Whether a new table's file may go in the directory, as far as this node can tell.
fn check_place(access: &Access, name: &str) -> Result<()> {
    let Some(directory) = access.host.seen_directory() else { return Ok(()) };
    let check = || access.contents(|contents| directory.check_table_place(name, contents))?;
    // Another rank's table may reach the directory meanwhile, so the journal is read again after the file is seen.
    check().or_else(|_| check())
}

/// Starts a server only if the change is one.
fn alter(
    store: &Store,
    name: &str,
    change: &SchemaChange,
    found: Option<Arc<Sighting>>,
) -> Result<Arc<Sighting>> {
    let (access, schema) =
        (&store.access, change.applied_to(name, found.as_ref().map(|found| &found.chart.schema))?);
    match found {
        Some(found) if found.chart.schema == schema => return Ok(found),
        Some(_) => {}
        None => check_place(access, name)?,
    }
    store.writer()?.attach(Role::Writer)?;
    ask_servers(access, name, change)?.map(Arc::new).ok_or_else(|| store.stopped())
}

impl Finder {
    pub fn open(
        store: &Store,
        name: &str,
        change: impl FnOnce(Option<&Schema>) -> Result<SchemaChange>,
    ) -> Result<Self> {
        let found = match look(store, name, false, None) {
            Err(error) if error.kind() == millpond_model::ErrorKind::NotFound => {
                store.access.host.check_store().map(|()| None)
            }
            found => found.map(Some),
        }?;
        let change = change(found.as_ref().map(|found| &found.chart.schema))?;
        let sighting = alter(store, name, &change, found)?;
        sighting.chart.warning.iter().for_each(warn);
        let key = sighting.chart.schema.key.clone();
        Ok(Self {
            store: store.clone(),
            name: name.to_owned(),
            key,
            last: sighting.into(),
            is_held: false.into(),
        })
    }

    pub fn client(&self) -> Result<&Client> {
        self.store.access.client()
    }

    /// It may be old.
    pub fn last(&self) -> Result<Arc<Sighting>> {
        // In a forked child, a thread that it lacks may hold the lock.
        self.client().map(|_| lock(&self.last).clone())
    }

    pub fn refresh(&self, writes: bool) -> Result<Arc<Sighting>> {
        self.adopt(look(&self.store, &self.name, writes, Some(&self.last()?))?)
    }

    pub fn change(&self, change: &SchemaChange) -> Result<()> {
        self.adopt(alter(&self.store, &self.name, change, Some(self.refresh(false)?))?).map(drop)
    }

    fn adopt(&self, sighting: Arc<Sighting>) -> Result<Arc<Sighting>> {
        let Chart { id, name, schema, warning, .. } = &*sighting.chart;
        let mut last = lock(&self.last);
        let (old, new) = (&last.chart.schema.indexes, &schema.indexes);
        if schema.key != self.key || !(old.starts_with(new) || new.starts_with(old)) {
            bail!(Conflict, "the table {name:?} was removed and made anew, with other keys; open it again");
        }
        warning.iter().filter(|_| last.chart.id != *id).for_each(warn);
        *last = sighting.clone();
        Ok(sighting)
    }

    /// For one batch of a write outside transactions.
    pub fn batch_port(&self, once: Option<&mut Once>) -> Result<Port<'_>> {
        Ok(Port { last_ticket: once.map(Once::batch), ..self.port(true)? })
    }

    pub fn port(&self, writes: bool) -> Result<Port<'_>> {
        if writes {
            self.store.writer()?.attach(Role::Writer)?;
            if !self.is_held.load(Ordering::Acquire) {
                self.refresh(true).map(|_| self.is_held.store(true, Ordering::Release))?;
            }
        }
        let client = self.client()?;
        client.settle_tables()?;
        Ok(Port {
            finder: self,
            courier: client.courier()?,
            writes,
            sighting: self.last()?,
            is_fresh: false,
            stuck_at: None,
            last_ticket: None,
        })
    }
}

impl Port<'_> {
    pub fn refresh(&mut self) -> Result<()> {
        (self.sighting, self.is_fresh) = (self.finder.refresh(self.writes)?, true);
        Ok(())
    }

    fn pause(&mut self, tries: u32) -> Result<()> {
        let (Finder { store, name, .. }, stuck_at) =
            (self.finder, *self.stuck_at.get_or_insert_with(Instant::now));
        let limit = store.access.host.site.settings.timeout().min(RETRY_TIME_MAX);
        let is_unreachable = |card: &&Card| matches!(store.access.host.direct_way(card), Located::Nowhere);
        let failure_timeout = store.access.host.site.settings.failure_timeout();
        if let Some(card) = self
            .sighting
            .cards
            .iter()
            .find(is_unreachable)
            .filter(|_| stuck_at.elapsed() / 3 > failure_timeout)
        {
            bail!(
                Unavailable,
                "the server of the table {name:?} on node {} cannot be reached from here; set listen there",
                card.name()
            );
        } else if stuck_at.elapsed() > limit {
            let outcome = if self.writes { ", and the write may still take effect" } else { "" };
            return Err(error!(
                Timeout,
                "the table {name:?} has not answered for {limit:?}{outcome}: its servers are not reached, or a transaction \
                 holds the key; see `millpond status`"
            ));
        }
        if tries > 1 {
            std::thread::sleep((PAUSE_MIN * (1 << tries.min(10))).min(PAUSE_MAX));
        }
        self.courier.tidy();
        self.courier.interrupt.check()
    }
}

impl client::Port for Port<'_> {
    async fn chart(&mut self, tries: u32) -> Result<Arc<Chart>> {
        match tries {
            0 => self.stuck_at = None,
            _ => self.pause(tries)?,
        }
        // Nothing tells a reader of the file that servers have come.
        if tries > 0 || (self.sighting.file.is_some() && !self.is_fresh) {
            self.refresh()?;
        }
        Ok(self.sighting.chart.clone())
    }

    async fn exchange(&mut self, calls: Vec<(Holder, Call)>) -> Result<Vec<Result<Told>>> {
        let Sighting { cards, file, .. } = &*self.sighting;
        if let Some((_, file)) = file {
            return Ok(calls.iter().map(|(_, call)| call.ask.read(&mut *lock(file))).collect());
        }
        let way_to = |holder: Holder| {
            let card = cards.iter().find(|card| card.server == holder.server);
            card.map_or(Located::Soon, |card| self.finder.store.access.host.direct_way(card))
        };
        self.courier.exchange(calls, way_to)
    }

    fn ticket(&mut self) -> Ticket {
        let Some(last) = &mut self.last_ticket else { return self.courier.ticket() };
        last.number += 1;
        *last
    }

    fn round_bytes(&self) -> usize {
        if self.last_ticket.is_some() { ROUND_BYTES } else { self.sighting.round_bytes }
    }
}

/// Tells the index entries of one put from those of any other.
pub(super) fn stamps(once: Option<&Once>) -> impl FnMut() -> u64 + use<> {
    let mut last = once.map(|once| once.stamp);
    move || *last.insert(last.map_or_else(random_id, |last: u64| last + 1))
}
