//! Drives a [`Node`] as the real server does: input, `advance`, the log, and only then output.

mod jobs;
mod promises;
mod start;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use millpond_archive::{Directory, Epoch, model::ModelFs};
use millpond_model::ClientId;
use millpond_protocol::{
    codec,
    message::{ToClient, ToServer},
    node::{Ending, JobId, Node, Output, Report},
};

use crate::{Point, Probe, Process, check::replays, machine::Log, pool::Records, tasks::Bell, wire::End};

/// What the threads of one server share.
struct Shared {
    process: Rc<Process>,
    log: Rc<Log>,
    directory: Directory<ModelFs>,
    epoch: RefCell<Option<Epoch<ModelFs>>>,
    phase: start::Phase,
    bell: Bell,
    reports: RefCell<Vec<(JobId, Report)>>,
    /// With whether each has been cancelled.
    running: RefCell<BTreeMap<JobId, Rc<Cell<bool>>>>,
    /// The epoch is over.
    fenced: Cell<bool>,
}

impl Shared {
    fn records(&self, fs: ModelFs) -> Records<'_> {
        Records { pool: &self.log.pool, fs, overflow_dir: self.directory.overflow_dir(self.log.id) }
    }
}

struct Server {
    shared: Rc<Shared>,
    node: Node,
    /// In the order in which they were accepted. The client is known from its first message.
    peers: Vec<(End, Option<ClientId>)>,
    promises: promises::Promises,
}

impl Server {
    fn new(shared: Rc<Shared>, node: Node) -> Self {
        Self { promises: promises::Promises::new(shared.clone()), shared, node, peers: Vec::new() }
    }

    async fn run(mut self) {
        let shared = self.shared.clone();
        let (process, world) = (&shared.process, &shared.process.world);
        let mut ticked_at = world.now();
        loop {
            if shared.fenced.get() {
                world.probe(Probe::ServerFenced);
                trace!(process, "finds that it has been fenced");
                self.stop(false).await;
                break;
            }
            if world.now() - ticked_at >= self.node.tick_period() {
                self.node.handle_elapsed(world.now() - std::mem::replace(&mut ticked_at, world.now()));
            }
            self.take_input();
            self.node.advance();
            self.log().await;
            if self.act().await {
                break;
            }
            let waiting =
                process.machine.listener.borrow().as_ref().is_some_and(|own| !own.backlog.is_empty());
            if waiting
                || !shared.reports.borrow().is_empty()
                || self.peers.iter().any(|(end, _)| end.has_input() || end.is_hung_up())
            {
                world.breathe().await;
            } else {
                world
                    .listen(shared.bell, (ticked_at + self.node.tick_period()).saturating_sub(world.now()))
                    .await;
            }
        }
        self.peers.iter().for_each(|(end, _)| end.close(world));
        process.machine.seat.set(None);
    }

    fn take_input(&mut self) {
        let shared = self.shared.clone();
        let (process, world) = (&shared.process, &shared.process.world);
        for end in process.machine.listener.borrow_mut().iter_mut().flat_map(|own| own.backlog.drain(..)) {
            process.own(&end);
            self.peers.push((end, None));
        }
        self.see_off_absent();
        let mut position = 0;
        while let Some((end, _)) = self.peers.get(position).cloned() {
            while (end.is_hung_up() || !world.rng.one_in(16))
                && let Some(frame) = end.receive()
            {
                let message: ToServer = codec::decode("a message", &frame).expect("it was encoded");
                if let ToServer::Hello(hello) = &message {
                    self.peers[position].1 = Some(hello.client);
                }
                let client = self.peers[position].1.expect("a hello comes first");
                self.promises.asked(client, &message);
                self.node.handle_message(client, message);
            }
            if end.is_hung_up() {
                if let (_, Some(client)) = self.peers.remove(position) {
                    self.node.handle_disconnect(client);
                    self.promises.forget(client);
                }
                self.see_off_absent();
            } else {
                position += 1;
            }
        }
        for (id, report) in shared.reports.take() {
            self.node.handle_report(id, report);
        }
    }

    fn see_off_absent(&mut self) {
        let is_connected = |client| self.peers.iter().any(|peer| peer.1 == Some(client));
        let absent =
            |&client: &ClientId| !is_connected(client) && !self.shared.process.machine.is_present(client);
        for client in self.node.clients().filter(absent).collect::<Vec<_>>() {
            self.node.handle_gone(client);
        }
    }

    async fn log(&mut self) {
        let Some(frame) = self.node.poll_frame() else { return };
        let Shared { process, log, .. } = &*self.shared;
        let world = &process.world;
        if process.pass(Point::Unlogged) {
            world.breathe().await;
        }
        world.mix(crc_fast::crc32_iscsi(&frame).into());
        let records = self.shared.records(world.disk.borrow().clone());
        world.watch_frame(log, &records, &frame, &self.promises.removals());
        log.frames.borrow_mut().push(frame);
        if world.rng.one_in(32) {
            world.probe(Probe::Snapshot);
            let snapshot = self.node.snapshot();
            world.check(replays(&log.frames.replace(vec![snapshot.clone()]), &snapshot));
        }
    }

    /// True once the server has stopped.
    async fn act(&mut self) -> bool {
        let shared = self.shared.clone();
        let (process, world) = (&shared.process, &shared.process.world);
        let outputs: Vec<_> = std::iter::from_fn(|| self.node.poll_output()).collect();
        // What it says is judged now: a pause before it is sent does not make it untrue.
        for output in &outputs {
            self.promises.given(output);
        }
        let mut stopped = false;
        for output in outputs {
            if matches!(output, Output::Send(_, ToClient::Reply { .. })) && process.pass(Point::Unsent) {
                world.breathe().await;
            }
            match output {
                Output::Send(client, message) => {
                    if let Some((end, _)) = self.peers.iter().rfind(|peer| peer.1 == Some(client)) {
                        end.send(world, codec::encode(&message));
                    }
                }
                Output::Run(id, job) => shared.begin_job(id, job),
                Output::Cancel(id) => {
                    shared.running.borrow().get(&id).into_iter().for_each(|own| own.set(true))
                }
                Output::Warn(text) => trace!(process, "warns: {text}"),
                Output::Stop(ending) => {
                    trace!(process, "stops serving: {ending:?}");
                    world.probe(if ending == Ending::Retire { Probe::Retired } else { Probe::LogKept });
                    self.stop(ending == Ending::Retire).await;
                    stopped = true;
                }
            }
        }
        stopped
    }

    async fn stop(&mut self, retire: bool) {
        let process = &self.shared.process;
        process.machine.stop_listening(process);
        while !self.shared.running.borrow().is_empty() {
            process.world.listen(self.shared.bell, self.node.tick_period()).await;
        }
        self.shared.end_epoch(retire).await;
    }
}
