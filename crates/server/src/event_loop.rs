//! The server's main thread: moves messages, reports and time into the node, and its outputs out.

use std::{
    collections::BTreeSet,
    io,
    ops::Bound,
    sync::{Arc, atomic::Ordering, mpsc::Receiver},
    time::Instant,
};

use millpond_archive::NoSteps;
use millpond_log::{Ledger, Seat, warn};
use millpond_model::{ClientId, Error, Result, bail};
use millpond_net::{Connection, Listener};
use millpond_protocol::{
    bulk::Purpose,
    codec,
    journal::Change,
    message::{ToClient, ToServer},
    node::{Ending, Job, JobId, Node, Output, Report},
    peer::PeerMessage,
};
use mio::{Events, Interest, Poll, Token};

use crate::{
    bulk::Bulk,
    chronicle::Chronicle,
    jobs::{Storage, lock},
    lender::Call,
    logbook::Scribe,
    meter::Meter,
    sockets::{Kind, Socket, Sockets},
    start::Signs,
    tables::{Input, TableThread},
    workers::Workers,
};

pub(crate) const WAKER: Token = Token(0);
const LOCAL: Token = Token(1);
const NETWORK: Token = Token(2);
/// How many clients' locks are probed on a tick. Most deaths show sooner, as a closed connection.
const PROBES_MAX: usize = 32;

pub(crate) struct Parts {
    pub seat: Seat,
    pub scribe: Scribe,
    pub node: Node,
    pub ledger: Ledger,
    pub storage: Storage,
    pub network: Option<Listener>,
    pub poll: Poll,
    pub calls: Receiver<Call>,
}

/// Fields drop in order, so even after a panic the seat is freed only when the other threads have stopped.
pub(crate) struct EventLoop {
    calls: Receiver<Call>,
    workers: Workers,
    bulk: Bulk,
    tables: TableThread,
    storage: Arc<Storage>,
    ledger: Ledger,
    local: Listener,
    network: Option<Listener>,
    scribe: Scribe,
    seat: Seat,
    poll: Poll,
    sockets: Sockets,
    node: Node,
    meter: Meter,
    chronicle: Chronicle,
    signs: Arc<Signs>,
    /// Where the next round of lock probes begins.
    probed_to: Option<ClientId>,
}

impl EventLoop {
    pub fn new(
        Parts { seat, scribe, node, ledger, storage, mut network, poll, calls }: Parts,
        signs: Arc<Signs>,
    ) -> Result<Self> {
        let failed = |cause| Error::io("cannot start the server", cause);
        let mut local = Listener::bind(&seat.folder().socket_path(storage.card.server))?;
        poll.registry().register(&mut local, LOCAL, Interest::READABLE).map_err(failed)?;
        if let Some(network) = &mut network {
            poll.registry().register(network, NETWORK, Interest::READABLE).map_err(failed)?;
        }
        let (storage, sockets) =
            (Arc::new(storage), Sockets::new(poll.registry().try_clone().map_err(failed)?));
        let (workers, bulk) = (Workers::new(storage.clone()), Bulk::new(storage.clone()));
        let mut own = Self {
            meter: Meter::default(),
            chronicle: Chronicle::new(storage.logbook.clone(), storage.card.buffer),
            scribe,
            calls,
            workers,
            bulk,
            tables: TableThread::new(storage.clone()),
            storage,
            ledger,
            local,
            network,
            seat,
            poll,
            sockets,
            node,
            signs,
            probed_to: None,
        };
        own.probe(usize::MAX);
        Ok(own)
    }

    pub fn run(mut self) -> Result<()> {
        match self.serve() {
            Ok(ending) => {
                while let Some(output) = self.node.poll_output() {
                    if let Output::Send(client, message) = output {
                        self.sockets.send(client, &message);
                    }
                }
                self.end(ending)
            }
            // What the node has not yet sent may rest on what it could not log.
            Err(error) => {
                warn(format_args!(
                    "the server of {} stops: {error}",
                    self.storage.site.directory.root().display()
                ));
                self.end(Ending::Keep(Err(error)))
            }
        }
    }

    fn serve(&mut self) -> Result<Ending> {
        let (mut events, mut ticked) = (Events::with_capacity(256), Instant::now());
        loop {
            let ending = self.act()?;
            self.chronicle.look(&self.node);
            if let Some(ending) = ending {
                return Ok(ending);
            }
            self.signs.leaving.store(self.node.is_leaving(), Ordering::Release);
            self.signs.rooted.fetch_or(self.node.has_root() || self.node.is_standing_by(), Ordering::Release);
            let failed = self.sockets.flush();
            if !failed.is_empty() {
                failed.into_iter().for_each(|token| self.hang_up(token));
                continue;
            }
            match self.poll.poll(&mut events, Some(self.node.tick_period().saturating_sub(ticked.elapsed())))
            {
                Err(cause) if cause.kind() != io::ErrorKind::Interrupted => {
                    return Err(Error::io("cannot wait for clients", cause));
                }
                _ => {}
            }
            for event in &events {
                match event.token() {
                    LOCAL | NETWORK => self.accept(),
                    WAKER => {}
                    token => self.read(token),
                }
            }
            while let Ok(call) = self.calls.try_recv() {
                self.answer(call)?;
            }
            if ticked.elapsed() >= self.node.tick_period() {
                self.node.handle_elapsed(std::mem::replace(&mut ticked, Instant::now()).elapsed());
                self.probe(PROBES_MAX);
                self.chronicle.review(&self.node, self.meter.read(&self.storage.bytes_written));
                self.bulk.expire(None);
                // A connection that found no descriptor free brings no second event.
                self.accept();
            }
        }
    }

    fn answer(&mut self, call: Call) -> Result<()> {
        match call {
            Call::Lend(records, reply) => drop(reply.send(self.node.lend(&records))),
            Call::Return(loan) => self.node.handle_return(loan),
            Call::Report(id, report) => {
                self.workers.finished(id);
                self.meter.end(id, &report);
                self.chronicle.hear(&report);
                self.node.handle_report(id, *report);
            }
            Call::Stock(stock) => self.node.handle_stock(*stock),
            Call::Panicked => bail!(Unavailable, "the server stopped on an internal error"),
            Call::Park(connection) => {
                self.sockets.park(connection).into_iter().for_each(|token| self.read(token))
            }
            Call::Leave => self.node.handle_leave(),
        }
        Ok(())
    }

    fn advance(&mut self) {
        let fenced = lock(&self.storage.heartbeat)
            .as_ref()
            .and_then(|(epoch, heartbeat)| heartbeat.is_fenced().then_some(*epoch));
        fenced.into_iter().for_each(|epoch| self.node.handle_fenced(epoch));
        self.node.advance();
    }

    /// Lets the node work, logs what it did, and then carries out what it asks.
    fn act(&mut self) -> Result<Option<Ending>> {
        loop {
            self.advance();
            if let Some(frame) = self.node.poll_frame()
                && (self.ledger.append(&frame).is_err() || self.ledger.wants_rewrite())
            {
                self.ledger.rewrite(&self.node.snapshot())?;
            }
            let (mut reports, mut unreachable, mut rolls) = (Vec::new(), BTreeSet::new(), Vec::new());
            while let Some(output) = self.node.poll_output() {
                match output {
                    Output::Send(client, message) => self.sockets.send(client, &message),
                    Output::HangUp(client) => {
                        let socket = self
                            .sockets
                            .clients
                            .get(&client)
                            .copied()
                            .and_then(|token| self.sockets.remove(token));
                        socket.into_iter().for_each(|mut socket| drop(socket.connection.flush()));
                    }
                    Output::Tell(to, message) => {
                        let Storage { card, dialler, site, .. } = &*self.storage;
                        let told = self.sockets.tell(
                            (card.peer(), dialler, site.settings.failure_timeout()),
                            to,
                            &message,
                        );
                        unreachable.extend(told.is_none().then_some(to.buffer));
                    }
                    Output::Run(id, Job::RollCall) => rolls.push(id),
                    Output::Run(id, job) => reports.extend(self.begin(id, job)?.map(|report| (id, report))),
                    Output::Cancel(id) => {
                        self.workers.cancel(id);
                        self.bulk.expire(Some(id));
                    }
                    Output::Orders(orders) => self.tables.hand(Input::Orders(orders))?,
                    Output::Warn(warning) => self.storage.logbook.warn(warning),
                    Output::Stop(ending) => return Ok(Some(ending)),
                }
            }
            if !rolls.is_empty() {
                self.probe(usize::MAX);
                reports.extend(rolls.into_iter().map(|id| (id, Report::Finished(Ok(())))));
            }
            if reports.is_empty() && unreachable.is_empty() {
                return Ok(None);
            }
            unreachable.into_iter().for_each(|peer| self.node.handle_link_down(peer));
            reports.into_iter().for_each(|(id, report)| self.node.handle_report(id, report));
        }
    }

    fn begin(&mut self, id: JobId, job: Job) -> Result<Option<Report>> {
        self.meter.begin(id, &job);
        match job {
            Job::Intake { record, len, from, into } if from.is_empty() => {
                self.bulk.expect(id, record, len, into)
            }
            job => return self.workers.run(id, job),
        }
        Ok(None)
    }

    fn accept(&mut self) {
        while let Ok(Some(connection)) = self.local.accept() {
            self.sockets.add(connection, Kind::Client { client: None, local: true });
        }
        loop {
            let limit = self.storage.site.settings.failure_timeout();
            self.sockets.overdue(limit).into_iter().for_each(|token| self.hang_up(token));
            let Some(Ok(Some(connection))) = self.network.as_ref().map(Listener::accept) else { return };
            self.sockets.add(connection, Kind::Stranger).into_iter().for_each(|token| self.read(token));
        }
    }

    fn read(&mut self, token: Token) {
        if self.receive(token).is_none() {
            self.hang_up(token);
        }
    }

    /// Handles all that has arrived. `None` if the connection is over.
    fn receive(&mut self, token: Token) -> Option<()> {
        self.sockets.unflushed.insert(token);
        loop {
            let socket = self.sockets.all.get_mut(&token)?;
            let Some(frame) = socket.connection.receive().ok()? else { return Some(()) };
            match socket.kind {
                Kind::Stranger => self.introduce(token, codec::decode("a greeting", &frame).ok()?)?,
                Kind::Client { client, local } => self.hear_client(token, client, local, &frame)?,
                Kind::From(peer) => self.node.handle_peer(peer, PeerMessage::decode(&frame).ok()?),
                Kind::To(_) => return None,
                Kind::Bulk => {
                    self.bulk.serve(self.sockets.remove(token)?.connection, frame);
                    return None;
                }
            }
        }
    }

    fn introduce(&mut self, token: Token, purpose: Purpose) -> Option<()> {
        self.sockets.all.get_mut(&token)?.kind = match purpose {
            Purpose::Client => Kind::Client { client: None, local: false },
            Purpose::Link { from, to } if to == self.storage.card.buffer => {
                self.sockets
                    .links_from
                    .get(&from.buffer)
                    .copied()
                    .into_iter()
                    .for_each(|old| drop(self.sockets.remove(old)));
                self.sockets.links_from.insert(from.buffer, token);
                Kind::From(from)
            }
            Purpose::Tables { from, to } if to == self.storage.card.buffer => {
                return self.hand_to_tables(token, |connection| Input::Remote(connection, from));
            }
            Purpose::Link { .. } | Purpose::Tables { .. } => return None,
            Purpose::Bulk => Kind::Bulk,
        };
        Some(())
    }

    /// It is then over for this thread.
    fn hand_to_tables(&mut self, token: Token, input: impl FnOnce(Connection) -> Input) -> Option<()> {
        let handed = self.tables.hand(input(self.sockets.remove(token)?.connection));
        handed.unwrap_or_else(|error| self.storage.logbook.warn(error));
        None
    }

    fn hear_client(
        &mut self,
        token: Token,
        client: Option<ClientId>,
        local: bool,
        frame: &[u8],
    ) -> Option<()> {
        let mut answer = |message: ToClient| {
            let Socket { connection, .. } = self.sockets.all.get_mut(&token)?;
            connection.send(&message.encode());
            connection.flush().ok()
        };
        match (ToServer::decode(frame), client) {
            (Ok(ToServer::Status), _) => {
                let mut status = self.node.status();
                status.paths.extend(self.seat.folder().spill_folder());
                status.counters = self.meter.read(&self.storage.bytes_written);
                let ports = &self.storage.dialler.ports;
                status.transport = ports.describe(&self.storage.provider);
                status.fabric_bytes = ports.bytes_read();
                status.fabric_calls = ports.calls_heard();
                answer(ToClient::Status(Box::new(status)))?;
            }
            (Ok(ToServer::Tables), None) if local => return self.hand_to_tables(token, Input::Local),
            (Ok(ToServer::Hello(hello)), None) => {
                let client = hello.client;
                self.sockets
                    .clients
                    .get(&client)
                    .copied()
                    .into_iter()
                    .for_each(|earlier| self.hang_up(earlier));
                self.sockets.all.get_mut(&token)?.kind = Kind::Client { client: Some(client), local };
                self.sockets.clients.insert(client, token);
                self.node.handle_message(client, local, ToServer::Hello(hello));
            }
            (Ok(ToServer::Hello(_) | ToServer::Tables), Some(_)) | (Ok(_), None) => return None,
            (Ok(message), Some(client)) => self.node.handle_message(client, local, message),
            (Err(error), _) => return answer(ToClient::Refused(error)).and(None),
        }
        Some(())
    }

    fn hang_up(&mut self, token: Token) {
        // A vote that a client sent before it died counts.
        self.receive(token);
        match self.sockets.remove(token).map(|socket| socket.kind) {
            Some(Kind::Client { client: Some(client), local }) => {
                self.advance();
                self.node.handle_disconnect(client);
                if local && !self.seat.folder().is_present(client) {
                    self.node.handle_gone(client);
                }
            }
            Some(Kind::From(peer) | Kind::To(peer)) => self.node.handle_link_down(peer.buffer),
            _ => {}
        }
    }

    /// Only a free lock proves a process gone: its forked child may keep its socket open.
    fn probe(&mut self, most: usize) {
        let after = self.probed_to.filter(|_| most == PROBES_MAX).map_or(Bound::Unbounded, Bound::Excluded);
        let all: BTreeSet<_> = self.node.clients().collect();
        let round: Vec<_> = all.range((after, Bound::Unbounded)).copied().take(most).collect();
        self.probed_to = round.last().copied().filter(|last| Some(last) != all.last());
        for client in round {
            if !self.seat.folder().is_present(client) {
                if let Some(token) = self.sockets.clients.get(&client).copied() {
                    self.hang_up(token);
                }
                self.node.handle_gone(client);
            }
        }
    }

    /// Clients hear that the server has stopped only when nothing of it is left.
    fn end(self, ending: Ending) -> Result<()> {
        let Self {
            calls,
            workers,
            bulk,
            tables,
            storage,
            ledger,
            local,
            network,
            seat,
            mut sockets,
            node,
            signs,
            scribe,
            meter,
            mut chronicle,
            ..
        } = self;
        signs.ending.store(true, Ordering::Release);
        drop((calls, local, network, workers, bulk, tables, ledger));
        let Storage { site, card, logbook, bytes_written, .. } = &*storage;
        // The log goes before the mark, so that a kill in between leaves no buffer that nobody may adopt.
        let is_needless = !matches!(ending, Ending::Keep(_)) || !node.is_enrolled();
        let retired = is_needless && seat.discard_log().inspect_err(|error| logbook.warn(error)).is_ok();
        if let Some(epoch) = lock(&storage.epoch).as_mut().filter(|_| retired && ending == Ending::Dissolve) {
            site.directory
                .journal()
                .iter()
                .for_each(|journal| site.directory.sweep_joints(journal.contents()));
            site.directory
                .remove_members_but(card)
                .and(epoch.commit(&[Change::Mark(None)], &mut NoSteps))
                .unwrap_or_else(|error| logbook.warn(error));
        }
        let _ = storage.resign();
        chronicle.end(&ending, meter.read(bytes_written));
        drop(scribe);
        if retired {
            let _ = site.directory.remove_member(card);
            seat.remove_folder().unwrap_or_else(warn);
        } else {
            drop(seat);
        }
        sockets.unflushed.extend(sockets.all.keys());
        sockets.flush();
        if let Ending::Keep(result) = ending { result } else { Ok(()) }
    }
}
