//! One server's state machine: a keeper of records, a voter in the catalog's Raft group if it has a seat, and
//! the root while it leads that group.
//!
//! The driver feeds it with `handle_*`, calls [`Node::advance`], appends [`Node::poll_frame`] to the
//! node-local log, and only then acts on [`Node::poll_output`]. So nothing is acknowledged that a successor
//! would not know.
//!
//! Handlers only take note. `advance` looks at the state and does what is due, which makes a takeover
//! nothing special: the successor looks at the same state, and clients send their open requests again.

mod buffer;
mod inspect;
mod job;
mod office;
mod outlook;
mod relay;
mod search;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

pub use buffer::Buffer;
use buffer::Entry;
pub use inspect::{CatalogView, Holdings, Lot};
pub use job::{Claim, Drained, Job, JobId, Located, Opening, Received, Report, Source, Survey};
use millpond_model::{Address, BufferId, ClientId, Placement, RecordId, Result, StoredRecord};
use serde::{Deserialize, Serialize};

pub use crate::keeper::{INTAKES_MAX, MOVES_MAX, SMALL_BYTES_MAX};
use crate::{
    codec,
    journal::Card,
    keeper::Keeper,
    message::{ServerStatus, ToClient, ToServer},
    peer::{Entrant, Message, Peer, PeerMessage, ToRoot},
    table::orders::{Orders, Stock},
};

/// The longest time between two beats of a root's heartbeat in the directory.
pub const BEAT_PERIOD_MAX: Duration = Duration::from_millis(500);
const TICK_MAX: Duration = Duration::from_millis(100);
const HASTY_TICK: Duration = Duration::from_millis(5);

#[derive(Clone, Debug)]
pub struct Config {
    pub card: Card,
    /// The pool and the log's reserve together, for `status`.
    pub memory_bytes: u64,
    /// 0 turns the tier off.
    pub spill_bytes: u64,
    /// If given, these become the cluster's when the server joins.
    pub copies: Option<u32>,
    pub placement: Option<Placement>,
    /// These count while this server is the root.
    pub fan_in: usize,
    /// The step of a larger group is opened in [outline](crate::manifest::Outline).
    pub outline_above_ranks: u32,
    pub timeout: Duration,
    pub failure_timeout: Duration,
}

impl Config {
    pub(crate) fn entrant(&self) -> Entrant {
        Entrant { card: self.card.clone(), copies: self.copies, placement: self.placement }
    }

    pub(crate) fn heartbeat_period(&self) -> Duration {
        (self.failure_timeout / 8).min(BEAT_PERIOD_MAX)
    }

    /// How long a heartbeat in the directory must stand still to show its root dead.
    pub(crate) fn heartbeat_patience(&self) -> Duration {
        self.failure_timeout.max(BEAT_PERIOD_MAX * 3)
    }
}

/// A rule to break, so that the simulator can show that it notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// A later run fences nobody.
    RunFencing,
    /// A root answers without making sure that it still leads.
    RootFencing,
    /// A step commits as soon as it has one copy.
    Replicas,
    /// An old step or file leaves the directory before what displaces it has arrived.
    Retention,
    /// A step that a transaction removed leaves the directory before the transaction's results have arrived.
    Removal,
    /// A store says that it is ready to commit with another before its journal has its part.
    Preparation,
    /// A table's primary answers before its followers have the write.
    Backups,
    /// A new primary leaves its followers with the writes that the last one sent to only some.
    Doubts,
    /// A primary goes on serving when the root has not answered it for a lease's time.
    Lease,
    /// What a transaction has read of a table is not checked.
    Validation,
    /// A write that is sent again takes effect again.
    Receipts,
}

impl Sabotage {
    pub const ALL: [Self; 11] = [
        Self::RunFencing,
        Self::RootFencing,
        Self::Replicas,
        Self::Retention,
        Self::Removal,
        Self::Preparation,
        Self::Backups,
        Self::Doubts,
        Self::Lease,
        Self::Validation,
        Self::Receipts,
    ];
}

#[derive(Debug)]
pub enum Output {
    Send(ClientId, ToClient),
    /// Close the client's connection, after what was sent on it.
    HangUp(ClientId),
    /// Send it if the server can be reached, and else call [`Node::handle_link_down`].
    Tell(Peer, PeerMessage),
    Run(JobId, Job),
    /// Its result is no longer wanted. It is still answered.
    Cancel(JobId),
    Warn(String),
    /// For [`crate::table::server::Tables::handle_orders`].
    Orders(Option<Box<Orders>>),
    /// Take no more clients, wait for running jobs, and end any epoch. Only then send what follows.
    Stop(Ending),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    /// The directory or other servers hold everything. Remove the log, its files and the card.
    Retire,
    /// The last server retires. It then also removes what former members left in the directory, and the mark.
    Dissolve,
    /// Leave the log for a successor: writers are still there, the drain failed, or the store has gone on
    /// without this server.
    Keep(Result<()>),
}

/// Keeps records in their places while their bytes are being read or sent.
#[derive(Debug, PartialEq, Eq)]
pub struct Loan(Vec<RecordId>);

#[derive(Debug)]
enum Action {
    Output(Output),
    /// To any server, this one included.
    Tell(BufferId, Message),
}

/// What one part of the node wants done.
pub(crate) struct Outbox {
    actions: Vec<Action>,
    last_job: JobId,
}

impl Outbox {
    /// No two parts have the same number.
    pub fn new(part: u64) -> Self {
        Self { actions: Vec::new(), last_job: JobId(part, 0) }
    }

    pub fn output(&mut self, output: Output) {
        self.actions.push(Action::Output(output));
    }

    pub fn tell(&mut self, to: BufferId, message: Message) {
        self.actions.push(Action::Tell(to, message));
    }

    pub fn run(&mut self, job: Job) -> JobId {
        self.last_job.1 += 1;
        self.output(Output::Run(self.last_job, job));
        self.last_job
    }
}

pub struct Node {
    config: Config,
    keeper: Keeper,
    office: office::Office,
    search: search::Search,
    relay: relay::Relay,
    outbox: Outbox,
    /// The last known address of each server.
    book: BTreeMap<BufferId, Option<Address>>,
    /// The time for which this server has been running. It stands still while the process is stopped.
    now: Duration,
    unlogged: Vec<Entry>,
    outputs: VecDeque<Output>,
    sabotage: Option<Sabotage>,
}

impl Node {
    /// Before the first `advance`, the driver posts the card, and reports each of [`Self::clients`] whose lock is free.
    pub fn new(config: Config, buffer: Buffer) -> Self {
        Self {
            keeper: Keeper::new(config.clone(), buffer.kept),
            office: office::Office::new(buffer.replica),
            search: search::Search::default(),
            relay: relay::Relay::default(),
            outbox: Outbox::new(u64::MAX),
            book: BTreeMap::new(),
            now: Duration::ZERO,
            unlogged: Vec::new(),
            outputs: VecDeque::new(),
            sabotage: None,
            config,
        }
    }

    /// For the simulator alone.
    pub fn sabotage(&mut self, rule: Sabotage) {
        self.sabotage = Some(rule);
    }

    /// `local` if it came over the node's own socket, so that the client's lock shows whether it lives.
    pub fn handle_message(&mut self, client: ClientId, local: bool, message: ToServer) {
        if !self.keeper.has_ended() {
            self.keeper.handle_message(client, local, message);
        }
    }

    /// The connection has closed. A local process may still be alive, and keeps all that it has.
    pub fn handle_disconnect(&mut self, client: ClientId) {
        if !self.keeper.has_ended() {
            self.keeper.handle_disconnect(client);
        }
    }

    /// A local client's lock is free. The driver has first handled all that it sent.
    pub fn handle_gone(&mut self, client: ClientId) {
        if !self.keeper.has_ended() {
            self.keeper.handle_gone(client);
        }
    }

    /// `from` has proven that it knows the store's secret.
    pub fn handle_peer(&mut self, from: Peer, PeerMessage(message): PeerMessage) {
        self.book.insert(from.buffer, from.address);
        self.deliver(from.buffer, message);
    }

    /// A connection to or from that server has closed, or could not be made.
    pub fn handle_link_down(&mut self, peer: BufferId) {
        if !self.keeper.has_ended() {
            self.keeper.handle_link_down(peer);
            self.lose_link(peer);
            self.relay.stop_waiting(Some(peer));
        }
    }

    pub fn handle_report(&mut self, id: JobId, report: Report) {
        if self.keeper.has_ended() {
            return;
        }
        match self.keeper.handle_report(id, report) {
            None => {}
            Some(Report::Surveyed(survey)) => self.surveyed(survey),
            Some(Report::Opened(opening)) => self.opened(opening),
            Some(report) => {
                if let Report::Drained(Drained::Fenced(epoch)) = report {
                    self.handle_fenced(epoch);
                }
                self.office.root().into_iter().for_each(|root| root.handle_report(id, report.clone()))
            }
        }
    }

    /// From this server's tables.
    pub fn handle_stock(&mut self, stock: Stock) {
        if !self.keeper.has_ended() {
            self.keeper.tell_root(ToRoot::Stock(Box::new(stock)));
        }
    }

    /// A long gap means that this process was stopped, which says nothing about its peers.
    pub fn handle_elapsed(&mut self, elapsed: Duration) {
        if !self.keeper.has_ended() {
            self.now += elapsed.min(self.calm_tick() * 2);
            self.keeper.handle_time(self.now);
            self.relay.stop_waiting(None);
        }
        if !self.keeper.has_ended() {
            self.tick_office();
        }
    }

    fn calm_tick(&self) -> Duration {
        (self.config.failure_timeout / 16).min(TICK_MAX)
    }

    /// How soon the driver should call [`Self::handle_elapsed`].
    pub fn tick_period(&self) -> Duration {
        let searching = !self.keeper.has_root() && self.keeper.rootless_time() < 5 * TICK_MAX;
        let hasty = searching || self.keeper.is_in_haste() || self.office.is_in_haste();
        if hasty { self.calm_tick().min(HASTY_TICK) } else { self.calm_tick() }
    }

    /// The heartbeat has found this epoch over. A driver that may have been stopped for long beats before it
    /// calls `advance` again.
    pub fn handle_fenced(&mut self, epoch: u64) {
        if self.sabotage == Some(Sabotage::RootFencing) {
            return;
        }
        self.office.fenced = self.office.fenced.max(epoch);
        if self.office.root().is_some_and(|root| root.epoch == epoch) {
            self.abdicate();
        }
    }

    /// Hands this server's records to the others, or drains them, and then stops it.
    pub fn handle_leave(&mut self) {
        self.keeper.leave();
    }

    pub fn is_leaving(&self) -> bool {
        self.keeper.is_leaving()
    }

    /// Whether it has a line to a root that lists it.
    pub fn has_root(&self) -> bool {
        self.keeper.has_root()
    }

    pub fn is_standing_by(&self) -> bool {
        self.keeper.is_standby() && self.keeper.has_line()
    }

    /// Whether it has ever joined a cluster. If not, its log holds nothing.
    pub fn is_enrolled(&self) -> bool {
        self.keeper.state.cluster.is_some()
    }

    /// Where these records are, with `None` for those that this server lacks. They stay until the loan's return.
    pub fn lend(&mut self, records: &[RecordId]) -> (Vec<Option<StoredRecord>>, Loan) {
        self.keeper.use_records(records);
        (records.iter().map(|id| self.keeper.state.stored(id)).collect(), Loan(records.to_vec()))
    }

    pub fn handle_return(&mut self, loan: Loan) {
        self.keeper.unuse(&loan.0);
    }

    pub fn advance(&mut self) {
        loop {
            if self.keeper.has_ended() {
                self.collect();
            } else {
                self.keeper.advance();
            }
            // The root hears all that its own keeper has to say before it decides anything.
            if !self.keeper.has_ended() && self.keeper.outbox.actions.is_empty() {
                self.advance_office();
                self.search();
            }
            let actions: Vec<_> =
                self.outbox.actions.drain(..).chain(self.keeper.outbox.actions.drain(..)).collect();
            if actions.is_empty() {
                return self.send_bundles(false);
            }
            for action in actions {
                match action {
                    Action::Output(output) => {
                        if matches!(output, Output::Stop(_)) {
                            self.send_bundles(true);
                        }
                        self.outputs.push_back(output);
                    }
                    Action::Tell(to, message) if to == self.config.card.buffer => self.deliver(to, message),
                    Action::Tell(to, packet @ (Message::Up(_) | Message::Down(_))) => self.route(to, packet),
                    Action::Tell(to, message) => self.send(to, message),
                }
            }
        }
    }

    fn send_bundles(&mut self, all: bool) {
        self.relay.flush(all).into_iter().for_each(|(to, bundle)| self.send(to, bundle));
    }

    fn send(&mut self, buffer: BufferId, message: Message) {
        let address = self.book.get(&buffer).copied().or_else(|| self.office.address_of(buffer)).flatten();
        self.outputs.push_back(Output::Tell(Peer { buffer, address }, PeerMessage(message)));
    }

    fn deliver(&mut self, from: BufferId, message: Message) {
        match message {
            _ if self.keeper.has_ended() => {}
            Message::Raft { cluster, generation, message } => {
                self.step_raft(from, cluster, generation, *message)
            }
            Message::Bundle { packets, paced } => self.unbundle(from, packets, paced),
            Message::Taken => self.relay.stop_waiting(Some(from)),
            Message::Poll { urge } => self.answer_poll(from, urge),
            Message::Polled(standing) => self.polled(from, standing),
            Message::Seek => self.office.root().into_iter().for_each(|root| root.call(from, None)),
            Message::Up(packet) => match self.office.root().filter(|root| root.epoch == packet.epoch) {
                Some(root) => root.handle_keeper(from, packet),
                None => self.outbox.tell(from, Message::Abdicated { epoch: packet.epoch }),
            },
            message => self.keeper.handle_peer(from, message),
        }
    }

    /// What must be appended to the log before any output is acted on.
    pub fn poll_frame(&mut self) -> Option<Vec<u8>> {
        let kept = self.keeper.unlogged.drain(..).map(Entry::Kept);
        let entries: Vec<_> = self.unlogged.drain(..).chain(kept).collect();
        (!entries.is_empty()).then(|| codec::encode(&entries))
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        assert!(self.is_logged(), "log before acting");
        self.outputs.pop_front()
    }

    /// One frame that stands for all frames so far.
    pub fn snapshot(&self) -> Vec<u8> {
        assert!(self.is_logged(), "a snapshot follows the last frame");
        codec::encode(&(&self.keeper.state, self.office.replica()))
    }

    fn is_logged(&self) -> bool {
        self.unlogged.is_empty() && self.keeper.unlogged.is_empty()
    }

    /// The local clients that the log knows, connected or not.
    pub fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.keeper.local_clients()
    }

    pub fn status(&mut self) -> ServerStatus {
        let status = self.keeper.status();
        self.office.root().map_or(status.clone(), |root| root.describe(status))
    }
}
