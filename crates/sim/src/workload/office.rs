//! Programs that share a few records of a few tables, in one or two shifts with a clean stop after each.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use millpond_model::{Error, ErrorKind, KeyType, Result, table::SchemaChange};
use millpond_protocol::message::{Join, Lane};

use super::{Stream, Value, clerk::Clerk, entry::Entry, value::record_key};
use crate::{
    Blow, FAILURE_TIMEOUT, Process, World,
    client::{Client, Step, Table},
    faults,
};

/// The keys that all programs use are so far apart. Transactions put their markers between them.
pub(super) const KEY_GAP: u32 = 10_000;

pub(super) struct Office {
    pub world: Rc<World>,
    pub tables: Vec<(Rc<World>, &'static str)>,
    change: Arc<SchemaChange>,
    pub is_indexed: bool,
    key_count: u64,
    padding_max: u64,
    pub think_time: Duration,
    /// One transaction in so many has a step.
    pub step_odds: u64,
    is_lazy: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Duty {
    Read,
    /// On this node.
    ReadLocally(usize),
    Write,
    /// Also makes transactions, alone.
    Transact,
    /// Two ranks make transactions together. They write nothing else, which one's intents could keep the other from.
    Group,
    Audit,
}

/// One run of a program.
struct Crew {
    office: Rc<Office>,
    name: String,
    stream: Stream,
    duty: Duty,
    run: Option<u64>,
    began_at: Duration,
    /// It makes no call after this time, and no more than so many.
    end: Duration,
    calls: u64,
    entries: RefCell<Vec<Rc<Entry>>>,
    clients: RefCell<Vec<Rc<Client>>>,
    succeeded: Cell<u32>,
}

pub(crate) async fn drive_tables(world: &Rc<World>) {
    let office = Rc::new(Office::draw(world));
    for own in world.all() {
        faults::unleash_on_tables(&own);
        own.start_up().await;
    }
    for millis in [world.rng.within(3000..=5000), 300].into_iter().take(world.rng.pick(&[1, 1, 2])) {
        office.work(Duration::from_millis(millis)).await;
        office.close().await;
    }
    world.check(world.check_joint_bonds());
}

impl Office {
    pub(super) fn draw(world: &Rc<World>) -> Self {
        let rng = &world.rng;
        // Only large records make a range that is copied or loaded in several pages.
        let (is_large, is_indexed) = (rng.one_in(24), !rng.one_in(4));
        let mut tables = vec![(world.clone(), "a")];
        match rng.within(0..=5) {
            0 if !is_large => tables.push((world.add_store(), "b")),
            1 | 2 => tables.push((world.clone(), "b")),
            _ => {}
        }
        if world.all().len() == 1 {
            world.weather.streams.replace(vec![world.stream("rival", None, false)]);
        }
        let key: KeyType = "uint32".parse().expect("it is a type");
        let indexes = [("color", false), ("badge", true)]
            .map(|(name, unique)| (name.into(), key.clone(), Some(unique)));
        let change = SchemaChange {
            key: Some(key),
            indexes: if is_indexed { indexes.into() } else { Vec::new() },
            splits: rng.one_in(4).then(|| vec![record_key(2 * KEY_GAP)]),
            range_bytes: Some(if is_large { 3 << 20 } else { rng.pick(&[1, 1, 4]) << 10 }),
            servers: rng.one_in(8).then(|| rng.within(1..=2) as u32),
            engine: None,
        };
        Self {
            world: world.clone(),
            tables,
            change: change.into(),
            is_indexed,
            key_count: if is_large { 24 } else { rng.pick(&[4, 12, 24]) },
            padding_max: if is_large { 256 << 10 } else { rng.pick(&[32, 200]) },
            think_time: Duration::from_millis(if is_large { 600 } else { rng.pick(&[200, 500]) }),
            step_odds: rng.pick(&[1, 3, u64::MAX]),
            is_lazy: rng.one_in(2),
        }
    }

    /// At most so many, in any order.
    pub fn keys(&self, count: u64) -> Vec<u32> {
        let mut met = BTreeSet::new();
        let keys = (0..count).map(|_| self.world.rng.within(0..=self.key_count - 1) as u32 * KEY_GAP);
        keys.filter(|&key| met.insert(key)).collect()
    }

    pub fn value(&self, may_be_unique: bool) -> Value {
        let (rng, mut records) = (&self.world.rng, self.world.records.borrow_mut());
        let index_key = |may| if self.is_indexed && may { rng.within(0..=4) as u32 } else { 0 };
        records.values_made += 1;
        let padding = rng.within(0..=self.padding_max) as usize;
        Value { id: records.values_made, color: index_key(true), badge: index_key(may_be_unique), padding }
    }

    /// One shift.
    pub(super) async fn work(self: &Rc<Self>, time: Duration) {
        let world = &self.world;
        let (end, team) = (world.now() + time, super::Team::default());
        let count = world.rng.within(2..=world.at_most(2, 5)) as usize;
        for position in 0..count + if crate::has_local_readers(world.seed) { world.setup.nodes } else { 0 } {
            let duties = [Duty::Read, Duty::Write, Duty::Write, Duty::Transact, Duty::Transact, Duty::Group];
            let (office, duty) = (
                self.clone(),
                position.checked_sub(count).map_or_else(|| world.rng.pick(&duties), Duty::ReadLocally),
            );
            team.spawn(world, async move {
                while office.world.now() < end {
                    office.employ(format!("t{position}"), duty, end).await;
                    office.world.rest(2 * FAILURE_TIMEOUT).await;
                }
            });
        }
        world.until(|| !team.is_working() && world.weather.has_cleared(world.now())).await;
    }

    /// Runs a program once. True if it ended well.
    async fn employ(self: &Rc<Self>, name: String, duty: Duty, end: Duration) -> bool {
        let world = &self.world;
        for own in world.all().iter().filter(|own| own.setup.dedicated && own.weather.outages.get() == 0) {
            if own.nodes().iter().any(|node| node.seat.get().is_none()) {
                own.mend().await;
            }
        }
        let (run, (entries, clients, succeeded)) =
            ((duty == Duty::Group).then(|| world.id()), Default::default());
        let began_at = world.now();
        let calls = if matches!(duty, Duty::ReadLocally(_)) { 200 } else { world.rng.pick(&[10, 40, 200]) };
        let calls = calls.min(world.at_most(10, 200));
        let crew = Rc::new(Crew {
            office: self.clone(),
            stream: world.stream(&format!("steps-{name}"), None, self.is_lazy),
            name,
            duty,
            run,
            began_at,
            end,
            calls,
            entries,
            clients,
            succeeded,
        });
        let launch = |rank| {
            let name = format!("{}.{:02x}.{rank}", crew.name, world.id() & 0xff);
            let process = if let Duty::ReadLocally(node) = duty {
                world.process_on(node, name)
            } else {
                world.process(name)
            };
            process.vital.set(true);
            world.launch(&process, crew.clone().main(process.clone(), rank));
            process
        };
        let ranks: Vec<_> = (0..crew.size()).map(launch).collect();
        let dead = || ranks.iter().filter(|rank| rank.is_dead()).count() as u32;
        world.until(|| dead() > crew.succeeded.get() || dead() == crew.size() || crew.is_split()).await;
        for rank in ranks.iter().filter(|rank| !rank.is_dead()) {
            world.dawdle(FAILURE_TIMEOUT).await;
            world.strike(rank, Blow::Kill);
        }
        crew.clients.take();
        crew.succeeded.get() == crew.size()
    }

    /// Checks the tables at rest, and stops the servers.
    pub(super) async fn close(self: &Rc<Self>) {
        let world = &self.world;
        world.settle_all().await;
        world.all().iter().for_each(|own| own.check(own.check_copies()));
        if world.all().len() > 1 || !world.rng.one_in(4) {
            while !self.employ("auditor".into(), Duty::Audit, world.now()).await {}
            world.settle_all().await;
        }
        for own in world.all() {
            own.stop(world.rng.one_in(2)).await;
        }
        world.check(world.check_records());
    }
}

impl Crew {
    fn size(&self) -> u32 {
        1 + u32::from(self.run.is_some())
    }

    /// Its ranks may be in different groups, where each would wait for the other.
    fn is_split(&self) -> bool {
        let clients = self.clients.borrow();
        let is_apart =
            |a: &Client, b: &Client| a.world().store == b.world().store && a.cluster.get() != b.cluster.get();
        let is_astray =
            |own: &Rc<Client>| own.buffers_met.get() > 1 || clients.iter().any(|other| is_apart(own, other));
        self.run.is_some()
            && !self.office.world.weather.is_calm_since(Duration::ZERO)
            && clients.iter().any(is_astray)
    }

    async fn main(self: Rc<Self>, process: Rc<Process>, rank: u32) {
        let (world, mut clients) = (&self.office.world, Vec::new());
        let mut result = self.work(&process, rank, &mut clients).await;
        result.as_ref().err().into_iter().for_each(|error| self.judge(error));
        for client in clients.iter().rev() {
            if let Some(error) = client.close().await.err().filter(|error| !is_passing(error)) {
                self.judge(&error);
                result = Err(error);
            }
        }
        self.succeeded.update(|count| count + u32::from(result.is_ok()));
        world.dawdle(Duration::from_millis(500)).await;
    }

    async fn work(&self, process: &Rc<Process>, rank: u32, clients: &mut Vec<Rc<Client>>) -> Result<()> {
        let (office, world) = (&self.office, &self.office.world);
        let join =
            self.run.map(|run| Join { name: self.name.clone(), run: Some(run.to_string()), rank, size: 2 });
        let twin = world.all().get(1).map(|other| process.enter(other));
        for process in [process].into_iter().chain(&twin) {
            clients.push(Client::open(process, join.clone()).await?);
            self.clients.borrow_mut().extend(clients.last().cloned());
        }
        let mut clerks = Vec::new();
        for (own, name) in &office.tables {
            let table = Table::open(&clients[own.store], name, &office.change).await?;
            clerks.push(Clerk { office: office.clone(), world: own.clone(), table });
        }
        if self.duty == Duty::Audit {
            world.await_joints().await;
            for clerk in &mut clerks {
                clerk.audit().await?;
            }
            return Ok(());
        }
        for client in clients.iter().filter(|_| matches!(self.duty, Duty::Transact | Duty::Group)) {
            client.configure(&self.stream).await?;
        }
        for position in 0..self.calls {
            if world.now() > self.end && self.entries.borrow().len() as u64 <= position {
                break;
            }
            world.dawdle(office.think_time).await;
            match self.call(&mut clerks, position).await {
                Err(error) if is_passing(&error) => {}
                // It finds the table in its next life, or the disk with room again.
                Err(error)
                    if self.run.is_none() && error.kind() != ErrorKind::Timeout && world.rng.one_in(2) =>
                {
                    self.judge(&error)
                }
                other => other?,
            }
        }
        Ok(())
    }

    async fn call(&self, clerks: &mut [Clerk], position: u64) -> Result<()> {
        let rng = &self.office.world.rng;
        let draw = || Rc::new(Entry::draw(&self.office, &self.stream.name, self.run));
        let clerk = &mut clerks[rng.within(0..=self.office.tables.len() as u64 - 1) as usize];
        match (self.duty, rng.within(0..=39)) {
            (Duty::Group, _) => {
                clerk.read_something().await?;
                if self.entries.borrow().len() as u64 == position {
                    self.entries.borrow_mut().push(draw());
                }
                let entry = self.entries.borrow()[position as usize].clone();
                entry.make(clerks).await
            }
            (Duty::ReadLocally(_), _) => clerk.read_locally().await,
            (Duty::Read, _) | (_, 0..=14) => clerk.read_something().await,
            (_, 15) => clerk.table.client.drain().await,
            (Duty::Transact, 16..=29) => draw().make(clerks).await,
            (Duty::Transact, 30) => {
                let lane = Lane { stream: self.stream.name.clone(), alone: true };
                clerk.table.client.resume(&lane).await.map(|step| step.into_iter().for_each(Step::close))
            }
            _ => clerk.write_something().await,
        }
    }

    fn judge(&self, error: &Error) {
        let world = &self.office.world;
        let records = world.records.borrow();
        let mut lives =
            records.lives.values().filter(|life| life.ended_at.is_none_or(|at| at >= self.began_at));
        // The last embedded server may stop under a write that comes from another node.
        let is_guest =
            world.setup.over_tcp && !world.setup.dedicated && error.message().contains("opened anew");
        let is_calm =
            world.weather.is_calm_since(self.began_at) && !is_guest && !lives.any(|life| life.is_damaged());
        drop(records);
        world.judge(error, is_calm, !self.is_split());
    }
}

fn is_passing(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Aborted | ErrorKind::Conflict)
}
