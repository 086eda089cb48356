//! One server's state machine.
//!
//! The driver feeds it with `handle_*`, calls [`Node::advance`], appends [`Node::poll_frame`] to the
//! node-local log, and only then acts on [`Node::poll_output`]. So nothing is acknowledged that a successor
//! would not know.
//!
//! Handlers only take note. `advance` looks at the state and does what is due, which makes a takeover
//! nothing special: the successor looks at the same state, and clients send their open requests again.

mod cache;
mod commit;
mod drain;
mod followers;
mod inspect;
mod job;
mod plan;
mod reads;
mod requests;
mod roster;
mod space;
mod state;
mod stop;
mod turns;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

pub use job::{Drained, Job, JobId, Report, Source};
use job::{Purpose, Running};
use millpond_model::{BufferId, ClientId, RecordId, Result, StoredRecord, error};
pub(crate) use space::ALIGN_BYTES;
use state::{Entry, State};

use crate::{
    catalog::{Catalog, Command, Effect, consensus::Consensus},
    codec,
    journal::{Contact, Contents, Waiter},
    message::{Answer, ToClient, ToServer},
};

#[derive(Clone, Debug)]
pub struct Config {
    pub contact: Contact,
    /// It stops by itself when its last keeper has closed.
    pub embedded: bool,
    /// The pool and the log's reserve together, for `status`.
    pub memory_bytes: u64,
    pub timeout: Duration,
    pub failure_timeout: Duration,
}

#[derive(Debug)]
pub enum Output {
    Send(ClientId, ToClient),
    Run(JobId, Job),
    /// Its result is no longer wanted. It is still answered.
    Cancel(JobId),
    Warn(String),
    /// Take no more clients, wait for running jobs, and end the epoch. Only then send what follows.
    Stop(Ending),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// The directory holds everything. Remove the log, and then the journal's mark.
    Retire,
    /// Leave the log for a successor: writers are still there, or the drain failed.
    Keep(Result<()>),
}

/// What a node-local log holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Buffer(State);

impl Buffer {
    /// An empty one, whose pool has pages up to `grown_bytes`. Its snapshot is the log's first frame.
    pub fn new(id: BufferId, capacity: u64, grown_bytes: u64, contents: &Contents) -> Self {
        let (mut state, effects) = (State::new(id, capacity), &mut Vec::new());
        if grown_bytes > 0 {
            state.apply(Entry::Grown { to: grown_bytes }, effects);
        }
        state.replica.catalog.apply(Command::Load(contents.clone()), effects);
        Self(state)
    }

    pub fn replay(frames: &[Vec<u8>]) -> Result<Self> {
        let (snapshot, rest) =
            frames.split_first().ok_or_else(|| error!(Corrupt, "the node-local log is empty"))?;
        let mut state: State = codec::decode("the node-local log", snapshot)?;
        for frame in rest {
            for entry in codec::decode::<Vec<Entry>>("the node-local log", frame)? {
                state.apply(entry, &mut Vec::new());
            }
        }
        Ok(Self(state))
    }

    pub fn snapshot(&self) -> Vec<u8> {
        codec::encode(&self.0)
    }

    pub fn id(&self) -> BufferId {
        self.0.buffer
    }

    /// Only the buffer that the journal marks continues the directory's history.
    pub fn is_marked_in(&self, contents: &Contents) -> bool {
        contents.mark.as_ref().is_some_and(|mark| mark.buffer == self.0.buffer)
    }

    /// The sizes of its steps that `contents` lacks, and of those that every member has voted for.
    pub fn undrained(&self, contents: &Contents) -> Vec<u64> {
        let State { buffered, replica, pending, groups, records, .. } = &self.0;
        let committed =
            buffered.values().filter(|step| replica.catalog.lists(&step.key) && !contents.has(&step.key));
        let voted = pending.iter().flat_map(|(lane, transactions)| {
            transactions.values().filter(|transaction| transaction.is_unanimous(groups[&lane.group].size))
        });
        let voted = voted.map(|transaction| transaction.records().map(|id| records[&id].len).sum());
        committed.map(|step| step.manifest.meta.bytes()).chain(voted).collect()
    }
}

pub struct Node {
    config: Config,
    state: State,
    consensus: Consensus,
    /// The time for which this server has been running. It stands still while the process is stopped.
    now: Duration,
    unlogged: Vec<Entry>,
    outputs: VecDeque<Output>,
    /// Something happened that may have made more work due.
    stirred: bool,
    jobs: BTreeMap<JobId, Running>,
    jobs_begun: u64,
    /// How many running jobs use each record.
    busy: BTreeMap<RecordId, u32>,
    waiting: Vec<requests::Waiting>,
    roster: roster::Roster,
    space: space::Space,
    commits: commit::Commits,
    checks: turns::Checks,
    cache: cache::Cache,
    drain: drain::Drain,
    stop: stop::Stop,
}

impl Node {
    /// `contents` is the journal after roll-forward, and marks `buffer`. Before the first `advance`, the
    /// driver reports each of [`Self::clients`] whose lock is free.
    pub fn new(config: Config, buffer: Buffer, contents: Contents, waiters: Vec<Waiter>) -> Self {
        let state = buffer.0;
        let mut node = Self {
            consensus: Consensus::new(&state.replica),
            now: Duration::ZERO,
            unlogged: Vec::new(),
            outputs: VecDeque::new(),
            stirred: true,
            jobs: BTreeMap::new(),
            jobs_begun: 0,
            busy: BTreeMap::new(),
            waiting: Vec::new(),
            roster: roster::Roster::new(&state),
            space: space::Space::default(),
            commits: commit::Commits::default(),
            checks: turns::Checks::default(),
            cache: cache::Cache::default(),
            drain: drain::Drain::new(contents),
            stop: stop::Stop::default(),
            config,
            state,
        };
        node.pump();
        node.propose(Command::Epoch(node.config.contact.epoch));
        node.admit_waiters(waiters);
        node.take_stock();
        node.resume_checksums();
        node.doubt_inherited();
        node
    }

    pub fn handle_message(&mut self, client: ClientId, message: ToServer) {
        if self.stop.is_final() {
            return;
        }
        match message {
            ToServer::Hello(hello) => self.greet(hello),
            _ if !self.hear_from(client) => {}
            ToServer::Ping => self.send(client, ToClient::Pong),
            ToServer::Request { id, request } => self.accept(client, id, Arc::unwrap_or_clone(request)),
        }
    }

    /// The connection has closed. The process may still be alive, and keeps all that it has.
    pub fn handle_disconnect(&mut self, client: ClientId) {
        self.roster.disconnect(client);
        self.waiting.retain(|waiting| waiting.client != client);
    }

    /// The client's lock is free. The driver has first handled all that it sent.
    pub fn handle_gone(&mut self, client: ClientId) {
        if !self.stop.is_final() && self.state.clients.contains_key(&client) {
            self.handle_disconnect(client);
            self.see_off(client);
        }
    }

    pub fn handle_report(&mut self, id: JobId, report: Report) {
        let Running { purpose, records } = self.jobs.remove(&id).expect("a job is answered once");
        if self.stop.is_final() {
            return;
        }
        self.stirred = true;
        for record in &records {
            let users = self.busy.get_mut(record).expect("the job used it");
            *users -= 1;
            if *users == 0 {
                self.busy.remove(record);
            }
        }
        match (purpose, report) {
            (Purpose::Grow { to }, Report::Finished(result)) => self.grown(to, result),
            (Purpose::Checksum, Report::Checksums(checksums)) => {
                self.log(Entry::Checksummed { record: records[0], checksums });
            }
            (Purpose::Digest(transaction), Report::Digests(digests)) => self.digested(transaction, digests),
            (Purpose::Verify { step, buffered }, Report::Finished(result)) => {
                self.verified(step, buffered, result)
            }
            (Purpose::Overflow, Report::Finished(result)) => self.overflowed(records, result),
            (Purpose::RemoveFile, Report::Finished(_)) => {}
            (Purpose::Drain, Report::Drained(drained)) => self.drained(drained),
            (purpose, report) => unreachable!("{report:?} is no answer to {purpose:?}"),
        }
    }

    /// A long gap means that this process was stopped, which says nothing about its peers.
    pub fn handle_elapsed(&mut self, elapsed: Duration) {
        self.now += elapsed.min(self.tick_period() * 2);
        self.stirred = true;
        self.notice_silence();
    }

    /// How soon the driver should call [`Self::handle_elapsed`].
    pub fn tick_period(&self) -> Duration {
        let period = (self.config.failure_timeout / 8).min(Duration::from_millis(100));
        if self.space.is_short() { period.min(space::RECALL_WAIT) } else { period }
    }

    pub fn advance(&mut self) {
        while std::mem::take(&mut self.stirred) && !self.stop.is_final() {
            self.pump();
            if self.consensus.is_settled() {
                self.pass();
            }
        }
    }

    /// Each part reads the catalog, so the pass ends at a proposal that is still undecided.
    fn pass(&mut self) -> Option<()> {
        self.decide()?;
        self.disband()?;
        self.drop_absent_followers()?;
        self.reconcile()?;
        self.serve_waiting();
        self.consensus.is_settled().then_some(())?;
        self.evict();
        self.allot();
        // The drain and the stop are planned from a state in which all else has come to rest.
        if !self.stirred {
            self.start_drain();
            self.wind_down()?;
        }
        Some(())
    }

    /// What must be appended to the log before any output is acted on.
    pub fn poll_frame(&mut self) -> Option<Vec<u8>> {
        (!self.unlogged.is_empty()).then(|| codec::encode(&std::mem::take(&mut self.unlogged)))
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        assert!(self.unlogged.is_empty(), "log before acting");
        self.outputs.pop_front()
    }

    /// One frame that stands for all frames so far.
    pub fn snapshot(&self) -> Vec<u8> {
        assert!(self.unlogged.is_empty(), "a snapshot follows the last frame");
        codec::encode(&self.state)
    }

    /// All that the log knows, connected or not.
    pub fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.state.clients.keys().copied()
    }

    fn catalog(&self) -> &Catalog {
        &self.state.replica.catalog
    }

    fn log(&mut self, entry: Entry) {
        let mut effects = Vec::new();
        self.unlogged.push(entry.clone());
        self.state.apply(entry, &mut effects);
        self.stirred = true;
        for effect in effects {
            self.cache.review_due = true;
            match effect {
                Effect::Committed { lane, seq, step } => {
                    self.drain.expect(&step);
                    self.settle(&lane, seq, Some(step));
                }
                Effect::Removed(step) => {
                    self.drain.forget(&step);
                    self.cache.spare.insert(step.serial);
                }
                Effect::Changed(stream) => drop(self.drain.changed.insert(stream)),
                Effect::Moved(stream) => drop(self.drain.moved.insert(stream)),
            }
        }
    }

    /// `None` while the catalog has not applied the command. The caller then returns, and looks again later.
    fn propose(&mut self, command: Command) -> Option<()> {
        self.consensus.propose(&command);
        self.pump();
        self.consensus.is_settled().then_some(())
    }

    fn pump(&mut self) {
        while let Some(progress) = self.consensus.poll() {
            self.log(Entry::Catalog(progress));
        }
    }

    fn send(&mut self, client: ClientId, message: ToClient) {
        if self.roster.is_connected(client) {
            self.outputs.push_back(Output::Send(client, message));
        }
    }

    fn reply(&mut self, client: ClientId, id: u64, result: Result<Answer>) {
        self.send(client, ToClient::Reply { id, result });
    }

    fn run(&mut self, job: Job, purpose: Purpose, records: Vec<RecordId>) -> JobId {
        self.jobs_begun += 1;
        let id = JobId(self.jobs_begun);
        for &record in &records {
            *self.busy.entry(record).or_default() += 1;
        }
        self.jobs.insert(id, Running { purpose, records });
        self.outputs.push_back(Output::Run(id, job));
        id
    }

    /// Where checksummed records are now.
    fn locate(&self, records: &[RecordId]) -> Vec<StoredRecord> {
        records.iter().map(|id| self.state.records[id].stored().expect("it is checksummed")).collect()
    }
}
