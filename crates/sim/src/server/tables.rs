//! Drives a server's [`Tables`] on a thread of their own, which starts when it is first needed.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use millpond_model::BufferId;
use millpond_protocol::{
    codec,
    peer::Peer,
    table::{
        chart::Holder,
        orders::{Orders, Stock},
        server::{Caller, Output, Snapshots, Tables, Word},
    },
};

use super::Shared;
use crate::{
    FAILURE_TIMEOUT, Point, Process,
    shelves::Room,
    tasks::Bell,
    wire::{self, End},
};

/// A route that is mended rings no bell.
const IDLE_TIME_MAX: Duration = Duration::from_millis(100);

/// What passes between the thread and the rest of its server.
#[derive(Default)]
pub(crate) struct Hatch {
    /// While the thread runs.
    bell: Cell<Option<Bell>>,
    closed: Cell<bool>,
    orders: RefCell<Vec<Option<Orders>>>,
    /// A client's, or that server's.
    connections: RefCell<Vec<(End, Option<BufferId>)>>,
    pub(super) stocks: RefCell<Vec<Stock>>,
    pub(super) snapshots: Snapshots,
}

struct Driver {
    shared: Rc<Shared>,
    bell: Bell,
    tables: Tables,
    accepted: BTreeMap<Caller, (End, Option<BufferId>)>,
    made: Caller,
    /// With when each last moved.
    links: BTreeMap<BufferId, (Peer, End, Duration)>,
}

impl Shared {
    fn wake_tables(self: &Rc<Self>) -> Bell {
        let world = &self.process.world;
        let bell = self.tables.bell.get().unwrap_or_else(|| {
            let own = Holder { buffer: self.card.buffer, server: self.card.server };
            let room = Room { process: self.process.clone(), log: self.log.clone() };
            let mut tables = Tables::new(own, Box::new(room), self.tables.snapshots.clone());
            world.setup.sabotage.into_iter().for_each(|rule| tables.sabotage(rule));
            let (bell, (accepted, made, links)) = (world.bell(), Default::default());
            let driver = Driver { shared: self.clone(), bell, tables, accepted, made, links };
            world.spawn(Some(&self.process), driver.run());
            bell
        });
        self.tables.bell.set(Some(bell));
        world.ring(bell);
        bell
    }

    pub(super) fn hand_orders(self: &Rc<Self>, orders: Option<Orders>) {
        if !self.tables.closed.get() {
            self.tables.orders.borrow_mut().push(orders);
            self.wake_tables();
        }
    }

    /// Connects a client, or the server `from`, while this one listens.
    pub fn connect_for_tables(self: &Rc<Self>, process: &Process, bell: Bell, from: Option<BufferId>) -> End {
        let [own, theirs] =
            wire::pair([(bell, process.machine.index), (self.wake_tables(), self.process.machine.index)]);
        process.own(&own);
        self.process.own(&theirs);
        self.tables.connections.borrow_mut().push((theirs, from));
        own
    }

    /// No shelf outlives the server, since a successor opens it.
    pub(super) async fn stop_tables(&self) {
        let world = &self.process.world;
        self.tables.closed.set(true);
        while let Some(bell) = self.tables.bell.get() {
            world.ring(bell);
            world.sleep(Duration::from_millis(2)).await;
        }
        self.tables.snapshots.keep(None);
    }
}

impl Driver {
    async fn run(mut self) {
        let shared = self.shared.clone();
        let (world, hatch, began_at) = (&shared.process.world, &shared.tables, shared.process.world.now());
        while !hatch.closed.get() {
            self.tables.handle_time(world.now() - began_at);
            self.take_input();
            self.act().await;
            self.tables.advance();
            self.act().await;
            let has_input = |(end, _): &(End, _)| end.has_input(world) || end.is_hung_up(world);
            let is_behind = !(hatch.orders.borrow().is_empty() && hatch.connections.borrow().is_empty())
                || self.accepted.values().any(has_input);
            match self.tables.patience().unwrap_or(Duration::MAX).min(IDLE_TIME_MAX) {
                patience if is_behind || patience.is_zero() => world.breathe().await,
                patience => world.listen(self.bell, patience).await,
            }
        }
        let accepted = self.accepted.into_values().chain(hatch.connections.take()).map(|own| own.0);
        accepted.chain(self.links.into_values().map(|link| link.1)).for_each(|end| end.close(world));
        hatch.bell.set(None);
    }

    fn take_input(&mut self) {
        let (world, hatch, tables) = (&self.shared.process.world, &self.shared.tables, &mut self.tables);
        for connection in hatch.connections.take() {
            self.made += 1;
            self.accepted.insert(self.made, connection);
        }
        // All of it is received before any is handled, which may take time.
        let (mut frames, mut gone) = (Vec::new(), Vec::new());
        for (&caller, (end, from)) in &self.accepted {
            while (end.is_hung_up(world) || !world.rng.one_in(16))
                && let Some(frame) = end.receive(world)
            {
                frames.push((caller, *from, frame));
            }
            gone.extend(end.is_hung_up(world).then_some(caller));
        }
        hatch.orders.take().into_iter().for_each(|orders| tables.handle_orders(orders));
        for (caller, from, frame) in frames {
            match from {
                None => tables.handle_call(caller, codec::decode("a call", &frame).expect("it was encoded")),
                Some(from) => {
                    tables.handle_word(from, codec::decode("a word", &frame).expect("it was encoded"))
                }
            }
        }
        for caller in gone {
            self.accepted.remove(&caller);
            tables.handle_hang_up(caller);
        }
        self.links.retain(|_, (_, end, moved_at)| {
            if !end.is_blocked(world) {
                *moved_at = world.now();
            }
            let is_down = end.is_hung_up(world) || world.now() - *moved_at > FAILURE_TIMEOUT;
            if is_down {
                end.sever(world);
            }
            !is_down
        });
    }

    async fn act(&mut self) {
        let shared = self.shared.clone();
        let (process, world) = (&shared.process, &shared.process.world);
        while let Some(output) = self.tables.poll_output() {
            let point = match &output {
                Output::Reply(..) => Some(Point::Unsent),
                Output::Tell(_, word) => word.is_batch().then_some(Point::Sharing),
                _ => None,
            };
            if process.is_dead() || point.is_some_and(|point| process.pass(point)) {
                world.breathe().await;
            }
            match output {
                Output::Reply(caller, reply) => {
                    if let Some((end, _)) = self.accepted.get(&caller) {
                        end.send(world, codec::encode(&reply));
                        world.may_reset(end);
                    }
                }
                Output::Tell(to, word) => self.tell(to, &word),
                Output::Stock(stock) => {
                    shared.tables.stocks.borrow_mut().push(stock);
                    world.ring(shared.bell);
                }
                Output::Warn(text) => trace!(process, "warns: {text}"),
            }
        }
    }

    fn tell(&mut self, to: Peer, word: &Word) {
        let (process, world) = (&self.shared.process, &self.shared.process.world);
        if self.links.get(&to.buffer).is_none_or(|link| link.0 != to) {
            self.links.remove(&to.buffer).into_iter().for_each(|link| link.1.close(world));
            let is_near =
                |server: &Rc<Shared>| !world.is_apart(process.machine.index, server.process.machine.index);
            let Some(server) = world.listening_at(to).filter(is_near) else { return };
            let end = server.connect_for_tables(process, self.bell, Some(self.shared.card.buffer));
            self.links.insert(to.buffer, (to, end, world.now()));
        }
        let end = &self.links[&to.buffer].1;
        end.send(world, codec::encode(word));
        if world.may_reset(end) {
            self.links.remove(&to.buffer);
        }
    }
}
