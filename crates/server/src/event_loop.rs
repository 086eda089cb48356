//! The server's main thread: moves messages, reports and time into the node, and its outputs out.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    ops::Bound,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use millpond_archive::Epoch;
use millpond_log::{Ledger, Pool, Seat, warn};
use millpond_model::{BufferId, ClientId, Error, Result, ServerId, bail};
use millpond_net::{Connection, FRAME_BYTES_MAX, Listener};
use millpond_protocol::{
    codec,
    journal::Change,
    message::{ToClient, ToServer},
    node::{Ending, Node, Output},
};
use mio::{Events, Interest, Poll, Token, Waker};

use crate::{
    Site,
    heartbeat::Heartbeat,
    jobs::{NoSteps, Storage},
    workers::Workers,
};

const LISTENER: Token = Token(0);
const WAKER: Token = Token(1);
/// How many clients' locks are probed at a time. Most deaths show sooner, as a closed connection.
const PROBES_MAX: usize = 256;

pub(crate) struct Parts {
    pub server: ServerId,
    pub buffer: BufferId,
    pub node: Node,
    pub ledger: Ledger,
    pub pool: Pool,
    pub overflow_dir: PathBuf,
    pub epoch: Epoch,
    pub heartbeat: Heartbeat,
}

struct Peer {
    connection: Connection,
    client: Option<ClientId>,
}

/// Fields drop in order, so even after a panic the seat is freed only when the workers have stopped.
pub(crate) struct EventLoop {
    workers: Workers,
    storage: Arc<Storage>,
    heartbeat: Heartbeat,
    ledger: Ledger,
    listener: Listener,
    seat: Seat,
    poll: Poll,
    peers: Peers,
    node: Node,
    buffer: BufferId,
    site: Site,
    ending: Arc<AtomicBool>,
    /// Where the next round of lock probes begins.
    probed_to: Option<ClientId>,
}

#[derive(Default)]
struct Peers {
    by_token: HashMap<Token, Peer>,
    tokens: BTreeMap<ClientId, Token>,
    unflushed: BTreeSet<Token>,
    accepted: usize,
}

impl Peers {
    fn send(&mut self, client: ClientId, message: &ToClient) {
        if let Some((&token, peer)) =
            self.tokens.get(&client).and_then(|token| Some((token, self.by_token.get_mut(token)?)))
        {
            peer.connection.send(&codec::encode(message));
            self.unflushed.insert(token);
        }
    }

    /// Returns the connections that have failed, or whose clients have stopped reading.
    fn flush(&mut self) -> Vec<Token> {
        let failed = |token: &Token| {
            let Some(Peer { connection, .. }) = self.by_token.get_mut(token) else { return false };
            connection.flush().is_err() || connection.queued_bytes() > 2 * FRAME_BYTES_MAX
        };
        std::mem::take(&mut self.unflushed).into_iter().filter(failed).collect()
    }
}

impl EventLoop {
    pub fn new(site: Site, seat: Seat, parts: Parts, ending: Arc<AtomicBool>) -> Result<Self> {
        let Parts { server, buffer, mut node, ledger, pool, overflow_dir, epoch, heartbeat } = parts;
        for client in node.clients().filter(|&client| !seat.folder().is_present(client)).collect::<Vec<_>>() {
            node.handle_gone(client);
        }
        let failed = |cause| Error::io("cannot start the server", cause);
        let poll = Poll::new().map_err(failed)?;
        let storage = Arc::new(Storage {
            pool,
            overflow_dir,
            directory: site.directory.clone(),
            epoch: Mutex::new(epoch),
        });
        let workers = Workers::start(storage.clone(), Waker::new(poll.registry(), WAKER).map_err(failed)?)?;
        let mut listener = Listener::bind(&seat.folder().socket_path(server))?;
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE).map_err(failed)?;
        let peers = Peers::default();
        Ok(Self {
            workers,
            storage,
            heartbeat,
            ledger,
            listener,
            seat,
            poll,
            peers,
            node,
            buffer,
            site,
            ending,
            probed_to: None,
        })
    }

    pub fn run(mut self) -> Result<()> {
        match self.serve() {
            Ok(ending) => {
                while let Some(Output::Send(client, message)) = self.node.poll_output() {
                    self.peers.send(client, &message);
                }
                self.end(ending)
            }
            // What the node has not yet sent may rest on what it could not log.
            Err(error) => {
                warn(format_args!("the server of {} stops: {error}", self.site.directory.root().display()));
                self.end(Ending::Keep(Err(error)))
            }
        }
    }

    fn serve(&mut self) -> Result<Ending> {
        let (mut events, mut ticked) = (Events::with_capacity(256), Instant::now());
        loop {
            if self.heartbeat.is_fenced() {
                let folder = self.seat.folder().path().display();
                bail!(
                    Unavailable,
                    "the directory was removed, or another server has taken it over; what was not drained stays in {folder}"
                );
            }
            if let Some(ending) = self.act()? {
                return Ok(ending);
            }
            let failed = self.peers.flush();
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
                    LISTENER => self.accept(),
                    WAKER => {}
                    token => self.read(token),
                }
            }
            while let Some((id, report)) = self.workers.poll()? {
                self.node.handle_report(id, report);
            }
            if ticked.elapsed() >= self.node.tick_period() {
                self.node.handle_elapsed(std::mem::replace(&mut ticked, Instant::now()).elapsed());
                self.probe();
                // A connection that found no descriptor free brings no second event.
                self.accept();
            }
        }
    }

    /// Lets the node work, logs what it did, and then carries out what it asks.
    fn act(&mut self) -> Result<Option<Ending>> {
        loop {
            self.node.advance();
            if let Some(frame) = self.node.poll_frame()
                && (self.ledger.append(&frame).is_err() || self.ledger.wants_rewrite())
            {
                self.ledger.rewrite(&self.node.snapshot())?;
            }
            let mut reports = Vec::new();
            while let Some(output) = self.node.poll_output() {
                match output {
                    Output::Send(client, message) => self.peers.send(client, &message),
                    Output::Run(id, job) => {
                        reports.extend(self.workers.run(id, job).map(|report| (id, report)))
                    }
                    Output::Cancel(id) => self.workers.cancel(id),
                    Output::Warn(warning) => warn(warning),
                    Output::Stop(ending) => return Ok(Some(ending)),
                }
            }
            if reports.is_empty() {
                return Ok(None);
            }
            reports.into_iter().for_each(|(id, report)| self.node.handle_report(id, report));
        }
    }

    fn accept(&mut self) {
        while let Ok(Some(mut connection)) = self.listener.accept() {
            self.peers.accepted += 1;
            let token = Token(WAKER.0 + self.peers.accepted);
            if self
                .poll
                .registry()
                .register(&mut connection, token, Interest::READABLE | Interest::WRITABLE)
                .is_ok()
            {
                self.peers.by_token.insert(token, Peer { connection, client: None });
            }
        }
    }

    fn read(&mut self, token: Token) {
        if self.receive(token).is_none() {
            self.hang_up(token);
        }
    }

    /// Handles all that has arrived. `None` if the connection is over.
    fn receive(&mut self, token: Token) -> Option<()> {
        self.peers.unflushed.insert(token);
        loop {
            let peer = self.peers.by_token.get_mut(&token)?;
            let Some(frame) = peer.connection.receive().ok()? else { return Some(()) };
            match (codec::decode("a client's message", &frame), peer.client) {
                (Ok(ToServer::Hello(hello)), None) => {
                    let client = hello.client;
                    peer.client = Some(client);
                    if let Some(earlier) = self.peers.tokens.get(&client).copied() {
                        self.hang_up(earlier);
                    }
                    // The rank that it claims may be held by a process that has just died.
                    if hello.join.is_some() {
                        self.probe();
                    }
                    self.peers.tokens.insert(client, token);
                    self.node.handle_message(client, ToServer::Hello(hello));
                }
                (Ok(ToServer::Hello(_)), Some(_)) | (Ok(_), None) => return None,
                (Ok(message), Some(client)) => self.node.handle_message(client, message),
                (Err(error), _) => {
                    peer.connection.send(&codec::encode(&ToClient::Refused(error)));
                    let _ = peer.connection.flush();
                    return None;
                }
            }
        }
    }

    fn hang_up(&mut self, token: Token) {
        // A vote that the client sent before it died counts.
        self.receive(token);
        let Some(Peer { mut connection, client }) = self.peers.by_token.remove(&token) else { return };
        // A forked child of this process would keep it registered.
        let _ = self.poll.registry().deregister(&mut connection);
        if let Some(client) = client {
            self.peers.tokens.remove(&client);
            self.node.advance();
            self.node.handle_disconnect(client);
            if !self.seat.folder().is_present(client) {
                self.node.handle_gone(client);
            }
        }
    }

    /// Only a free lock proves a process gone: its forked child may keep its socket open.
    fn probe(&mut self) {
        let after = self.probed_to.map_or(Bound::Unbounded, Bound::Excluded);
        let all: BTreeSet<_> = self.node.clients().collect();
        let round: Vec<_> = all.range((after, Bound::Unbounded)).copied().take(PROBES_MAX).collect();
        self.probed_to = round.last().copied().filter(|last| Some(last) != all.last());
        for client in round {
            if !self.seat.folder().is_present(client) {
                if let Some(token) = self.peers.tokens.get(&client).copied() {
                    self.hang_up(token);
                }
                self.node.handle_gone(client);
            }
        }
    }

    /// Clients hear that the server has stopped only when nothing of it is left.
    fn end(self, ending: Ending) -> Result<()> {
        let Self {
            workers,
            storage,
            heartbeat,
            ledger,
            listener,
            seat,
            mut peers,
            buffer,
            site,
            ending: flag,
            ..
        } = self;
        flag.store(true, Ordering::Release);
        drop((listener, workers, ledger));
        let storage = Arc::into_inner(storage).expect("the workers have stopped");
        let mut epoch = storage.epoch.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner);
        // The log goes before the mark, so that a kill in between leaves no buffer that nobody may adopt.
        let retired = ending == Ending::Retire && seat.discard_log().inspect_err(|error| warn(error)).is_ok();
        if retired {
            site.directory
                .remove_overflow(buffer)
                .and(epoch.commit(&[Change::Mark(None)], &mut NoSteps))
                .unwrap_or_else(warn);
        }
        drop(heartbeat);
        // If this fails, a successor on another node merely waits for the heartbeat.
        let _ = epoch.end();
        if retired {
            seat.remove_folder().unwrap_or_else(warn);
        } else {
            drop(seat);
        }
        peers.flush();
        match ending {
            Ending::Retire => Ok(()),
            Ending::Keep(result) => result,
        }
    }
}
