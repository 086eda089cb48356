//! Drives a [`Node`] as the real server does: input, `advance`, the log, and only then output.

mod drain;
mod filing;
mod jobs;
mod promises;
mod start;
mod tables;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use millpond_archive::{Directory, Epoch, Heart, model::ModelFs};
use millpond_model::{BufferId, ClientId, RecordId};
use millpond_protocol::{
    journal::Card,
    message::{ToClient, ToServer},
    node::{Ending, JobId, Node, Output, Report},
    peer::{Peer, PeerMessage},
};
pub(crate) use start::Kind;

use crate::{
    FAILURE_TIMEOUT, Point, Probe, Process, World,
    check::{Invariant, replays},
    machine::{Caller, Log},
    tasks::Bell,
    wire::End,
};

/// What the threads of one server share.
pub(crate) struct Shared {
    pub process: Rc<Process>,
    pub log: Rc<Log>,
    pub card: Card,
    pub node: RefCell<Node>,
    directory: Directory<ModelFs>,
    epoch: RefCell<Option<Epoch<ModelFs>>>,
    heart: RefCell<Option<(u64, Heart<ModelFs>)>>,
    phase: start::Phase,
    bell: Bell,
    reports: RefCell<Vec<(JobId, Report)>>,
    /// With whether each has been cancelled.
    running: RefCell<BTreeMap<JobId, Rc<Cell<bool>>>>,
    /// How many jobs that use the epoch have been given, and done.
    epoch_jobs: Cell<(u64, u64)>,
    /// The records that clients are to send, each once it has arrived.
    pub expected: RefCell<BTreeMap<RecordId, Option<Vec<u8>>>>,
    tables: tables::Hatch,
    /// When it last had a root, or else started.
    rooted_at: Cell<Duration>,
}

struct Server {
    shared: Rc<Shared>,
    /// In the order in which they were accepted. A client is known from its first message.
    accepted: Vec<(End, Caller, Option<ClientId>)>,
    /// With when each last moved.
    links: BTreeMap<BufferId, (Peer, End, Duration)>,
    promises: promises::Promises,
}

impl Shared {
    pub fn is_standby(&self) -> bool {
        self.card.standby && matches!(&*self.node.borrow_mut().status().state, "standby" | "joining")
    }

    /// Beats once, which no fault strikes.
    fn is_over(&self, heart: &Heart<ModelFs>) -> bool {
        let steady = &self.process.world.weather.steady;
        steady.set(true);
        let is_over = heart.beat() == Ok(false);
        steady.set(false);
        is_over
    }
}

impl Server {
    fn new(shared: Rc<Shared>) -> Self {
        Self {
            promises: promises::Promises::new(shared.clone()),
            shared,
            accepted: Vec::new(),
            links: BTreeMap::new(),
        }
    }

    async fn run(mut self) {
        let shared = self.shared.clone();
        let (process, world, node) = (&shared.process, &shared.process.world, &shared.node);
        let (mut ticked_at, mut beaten_at, mut beaten_in) = (world.now(), world.now(), None);
        loop {
            if world.now() - ticked_at >= node.borrow().tick_period() {
                node.borrow_mut()
                    .handle_elapsed(world.now() - std::mem::replace(&mut ticked_at, world.now()));
            }
            self.take_input();
            let epoch = shared.heart.borrow().as_ref().map(|(epoch, _)| *epoch);
            if epoch != beaten_in || world.now() - beaten_at >= FAILURE_TIMEOUT / 4 {
                (beaten_at, beaten_in) = (world.now(), epoch);
                self.beat();
            }
            node.borrow_mut().advance();
            shared.rooted_at.update(|last| if node.borrow().has_root() { world.now() } else { last });
            shared.log.was_leaving.set(shared.log.was_leaving.get() || node.borrow().is_leaving());
            self.log().await;
            if self.act().await {
                break;
            }
            let waiting =
                process.machine.listener.borrow().as_ref().is_some_and(|own| !own.backlog.is_empty());
            let ready = |(end, ..): &(End, _, _)| end.has_input(world) || end.is_hung_up(world);
            let has_news = !(shared.reports.borrow().is_empty() && shared.tables.stocks.borrow().is_empty());
            if waiting || has_news || self.accepted.iter().any(ready) {
                world.breathe().await;
            } else {
                let period = node.borrow().tick_period();
                world.listen(shared.bell, (ticked_at + period).saturating_sub(world.now())).await;
            }
        }
        let ends =
            self.accepted.iter().map(|accepted| &accepted.0).chain(self.links.values().map(|link| &link.1));
        ends.for_each(|end| end.close(world));
        process.machine.seat.set(None);
    }

    fn beat(&self) {
        let (Shared { process, node, heart, .. }, world) = (&*self.shared, &self.shared.process.world);
        let Some((epoch, heart)) = heart.borrow().clone() else { return };
        if self.shared.is_over(&heart) {
            world.probe(Probe::ServerFenced);
            trace!(process, "finds that epoch {epoch} is over");
            node.borrow_mut().handle_fenced(epoch);
        }
    }

    fn take_input(&mut self) {
        let shared = self.shared.clone();
        let (process, world, node) = (&shared.process, &shared.process.world, &mut *shared.node.borrow_mut());
        for (end, caller) in
            process.machine.listener.borrow_mut().iter_mut().flat_map(|own| own.backlog.drain(..))
        {
            process.own(&end);
            self.accepted.push((end, caller, None));
        }
        self.see_off_absent(node);
        let mut position = 0;
        while let Some((end, caller, _)) = self.accepted.get(position).cloned() {
            while (end.is_hung_up(world) || !world.rng.one_in(16))
                && let Some(frame) = end.receive(world)
            {
                match caller {
                    Caller::Client { local } => position = self.hear_client(node, position, local, &frame),
                    Caller::Server(from) => {
                        node.handle_peer(from, PeerMessage::decode(&frame).expect("it was encoded"))
                    }
                }
            }
            if !end.is_hung_up(world) {
                position += 1;
                continue;
            }
            match self.accepted.remove(position) {
                (_, Caller::Server(peer), _) => node.handle_link_down(peer.buffer),
                (_, _, Some(client)) => {
                    node.handle_disconnect(client);
                    self.promises.forget(client);
                }
                _ => {}
            }
            self.see_off_absent(node);
        }
        self.links.retain(|&buffer, (_, end, moved_at)| {
            if !end.is_blocked(world) {
                *moved_at = world.now();
            }
            let is_down = end.is_hung_up(world) || world.now() - *moved_at > FAILURE_TIMEOUT;
            if is_down {
                end.sever(world);
                node.handle_link_down(buffer);
            }
            !is_down
        });
        for (id, report) in shared.reports.take() {
            node.handle_report(id, report);
        }
        shared.tables.stocks.take().into_iter().for_each(|stock| node.handle_stock(stock));
    }

    /// Returns the connection's position, once the client's earlier one has been closed.
    fn hear_client(&mut self, node: &mut Node, mut position: usize, local: bool, frame: &[u8]) -> usize {
        let message = ToServer::decode(frame).expect("it was encoded");
        if let ToServer::Hello(hello) = &message {
            if let Some(earlier) = self.accepted.iter().position(|accepted| accepted.2 == Some(hello.client))
            {
                self.accepted.remove(earlier).0.close(&self.shared.process.world);
                node.handle_disconnect(hello.client);
                position -= usize::from(earlier < position);
            }
            self.accepted[position].2 = Some(hello.client);
        }
        let client = self.accepted[position].2.expect("a hello comes first");
        self.promises.asked(client, &message);
        node.handle_message(client, local, message);
        position
    }

    fn see_off_absent(&self, node: &mut Node) {
        let is_connected = |client| self.accepted.iter().any(|accepted| accepted.2 == Some(client));
        let absent =
            |&client: &ClientId| !is_connected(client) && !self.shared.process.machine.is_present(client);
        node.clients()
            .filter(absent)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|client| node.handle_gone(client));
    }

    async fn log(&mut self) {
        let Shared { process, log, node, .. } = &*self.shared;
        let Some(frame) = node.borrow_mut().poll_frame() else { return };
        let (world, decided_at) = (&process.world, process.world.now());
        if process.pass(Point::Unlogged) {
            world.breathe().await;
        }
        world.mix(crc_fast::crc32_iscsi(&frame).into());
        world.watch_frame(log, &frame, decided_at);
        log.frames.borrow_mut().push(frame);
        if world.rng.one_in(64) {
            world.probe(Probe::Snapshot);
            let snapshot = node.borrow().snapshot();
            world.check(replays(&log.frames.replace(vec![snapshot.clone()]), &snapshot));
        }
    }

    /// True once the server has stopped.
    async fn act(&mut self) -> bool {
        let shared = self.shared.clone();
        let (process, world) = (&shared.process, &shared.process.world);
        let outputs: Vec<_> = std::iter::from_fn(|| shared.node.borrow_mut().poll_output()).collect();
        // What it says is judged now: a pause before it is sent does not make it untrue.
        outputs.iter().for_each(|output| self.promises.given(output));
        let mut stopped = false;
        for output in outputs {
            if matches!(output, Output::Send(_, ToClient::Reply { .. })) && process.pass(Point::Unsent) {
                world.breathe().await;
            }
            let position_of = |client| self.accepted.iter().position(|accepted| accepted.2 == Some(client));
            match output {
                Output::Send(client, message) => position_of(client)
                    .into_iter()
                    .for_each(|position| self.accepted[position].0.send(world, message.encode())),
                Output::HangUp(client) => position_of(client)
                    .into_iter()
                    .for_each(|position| self.accepted.remove(position).0.close(world)),
                Output::Tell(to, message) => self.tell(world, to, &message),
                Output::Run(_, _) if stopped => {}
                Output::Run(id, job) => shared.begin_job(id, job),
                Output::Cancel(id) => {
                    shared.running.borrow().get(&id).into_iter().for_each(|own| own.set(true))
                }
                Output::Orders(orders) => shared.hand_orders(orders.map(|orders| *orders)),
                Output::Warn(text) => {
                    trace!(process, "warns: {text}");
                    world.check(Invariant::NoHang.demands(!text.contains("internal error"), || text));
                }
                Output::Stop(ending) => {
                    trace!(process, "stops serving: {ending:?}");
                    world.probe(if matches!(ending, Ending::Keep(_)) {
                        Probe::LogKept
                    } else {
                        Probe::Retired
                    });
                    if ending == Ending::Keep(Ok(())) && world.setup.over_tcp {
                        world.watch_handover(shared.log.shadow.borrow().cluster());
                    }
                    process.machine.stop_listening(process);
                    shared.running.borrow().values().for_each(|cancelled| cancelled.set(true));
                    while !shared.running.borrow().is_empty() {
                        world.listen(shared.bell, FAILURE_TIMEOUT / 16).await;
                    }
                    shared.stop_tables().await;
                    shared.end(&ending).await;
                    stopped = true;
                }
            }
        }
        stopped
    }

    fn tell(&mut self, world: &World, to: Peer, message: &PeerMessage) {
        let Shared { process, card, bell, node, .. } = &*self.shared;
        if self.links.get(&to.buffer).is_none_or(|link| link.0 != to) {
            self.links.remove(&to.buffer).into_iter().for_each(|link| link.1.close(world));
            let machine = to
                .address
                .map(|address| world.processes.borrow()[usize::from(address.port())].machine.clone());
            if machine.as_ref().is_some_and(|machine| world.is_apart(process.machine.index, machine.index)) {
                return;
            }
            let connect = |machine: Rc<crate::machine::Machine>| {
                machine.connect(process, *bell, Caller::Server(card.peer()))
            };
            let Some(end) = machine.filter(|_| world.listening_at(to).is_some()).and_then(connect) else {
                return node.borrow_mut().handle_link_down(to.buffer);
            };
            self.links.insert(to.buffer, (to, end, world.now()));
        }
        self.links[&to.buffer].1.send(world, message.encode());
    }
}
