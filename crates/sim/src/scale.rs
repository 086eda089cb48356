//! Commits of a whole machine: the real state machines of every rank and server, in rounds and with no faults.
//!
//! Each message takes one round. Work on bytes and files takes none, and the clock stands still unless nothing else
//! can move.

use std::{fmt, task::Poll, time::Duration};

use millpond_model::{
    BufferId, CHECKSUM_SPAN_BYTES, ClientId, ClusterId, DType, DrainMode, ServerId, Settings, StreamChange,
};
use millpond_protocol::{
    journal::{Card, Contact, EpochState, Mark, Reign},
    message::{Answer, Join, Lane, Request, Role, ToClient, ToServer},
    node::{Buffer, Config, Drained, Job, Node, Opening, Output, Received, Report, Survey},
    peer::PeerMessage,
    session::{Block, DraftId, Layout, Session, Ticket},
};

use crate::rng::Rng;

const POOL_BYTES: u64 = 1 << 40;
const ELEMENTS_PER_RANK: u64 = (1 << 20) / 8;
const PATIENCE: Duration = Duration::from_secs(3600);
const TICK: Duration = Duration::from_millis(100);
const TICKS_MAX: u64 = 100;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub ranks: u32,
    pub servers: u32,
    pub copies: u32,
    pub fan_in: usize,
    /// The ranks begin each step at random within this many rounds.
    pub spread: u64,
}

/// Of one phase.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub rounds: u64,
    /// How often everything had to wait for a timer.
    pub ticks: u64,
    pub catalog_entries: u64,
    /// The most that any one server received and sent, its own ranks' messages and its copies included.
    pub messages_max: u64,
    /// The same in bytes, but for the arrays'.
    pub bytes_max: u64,
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rounds, ticks, catalog_entries, messages_max, bytes_max } = self;
        write!(f, "rounds {rounds}, timer waits {ticks}, catalog entries {catalog_entries}, ")?;
        write!(f, "most on one server: {messages_max} messages and {bytes_max} bytes")
    }
}

enum Input {
    Client(ClientId, ToServer),
    Peer(BufferId, PeerMessage),
}

struct Server {
    node: Node,
    inbox: Vec<Input>,
    messages: u64,
    bytes: u64,
}

struct Rank {
    session: Session,
    stage: Stage,
    ticket: Option<Ticket>,
}

enum Stage {
    Idle,
    Beginning(u64),
    Putting(DraftId, Block),
    Voted(DraftId),
}

pub struct Machine {
    shape: Shape,
    servers: Vec<Server>,
    ranks: Vec<Rank>,
    /// The ranks' inbox.
    answers: Vec<(usize, ToClient)>,
    /// How many ranks are not idle.
    busy: usize,
    cost: Cost,
    rng: Rng,
}

fn card(server: usize) -> Card {
    let id = server as u64 + 1;
    Card {
        buffer: BufferId(id),
        server: ServerId(id),
        node: format!("n{server}"),
        slot: 0,
        host: String::new(),
        pid: 0,
        uid: 0,
        path_hash: 0,
        folder: "/shm".into(),
        address: None,
        embedded: false,
        standby: false,
    }
}

fn lane() -> Lane {
    Lane { stream: "field".to_owned(), alone: false }
}

impl Machine {
    /// Starts the servers, and has all ranks join one group.
    pub fn start(shape: Shape) -> (Self, Cost) {
        let (servers, ranks, answers, cost) = Default::default();
        let mut own = Self { shape, servers, ranks, answers, busy: 0, cost, rng: Rng::new(0) };
        own.add_server();
        own.run_until(|own| own.servers[0].node.has_root());
        (1..shape.servers).for_each(|_| own.add_server());
        own.run_until(|own| {
            own.servers.iter().all(|server| server.node.has_root()) && own.servers[0].node.status().steady
        });
        let cost = own.measure(|own| {
            (0..shape.ranks).for_each(|rank| own.add_rank(rank));
            own.run_until(|own| own.ranks.iter().all(|rank| rank.session.is_attached()));
        });
        // The drain is no part of a commit.
        own.ask(Request::Configure {
            stream: lane().stream,
            change: StreamChange::default().drain(DrainMode::Lazy),
        });
        (own, cost)
    }

    /// From the first rank's `write` until all know that the step has committed.
    pub fn commit(&mut self, number: u64) -> Cost {
        let mut starts = vec![Vec::new(); self.shape.spread.max(1) as usize];
        let last = starts.len() as u64 - 1;
        (0..self.ranks.len()).for_each(|rank| starts[self.rng.within(0..=last) as usize].push(rank));
        let cost = self.measure(|own| {
            own.busy = own.ranks.len();
            for ranks in starts {
                for rank in ranks {
                    own.ranks[rank].stage = Stage::Beginning(number);
                    own.work(rank);
                }
                own.round();
            }
            own.run_until(|own| own.busy == 0);
        });
        let Answer::Listing(streams) = self.ask(Request::List { stream: None, steps: true }) else {
            panic!("it is listed")
        };
        let step = streams[0].steps.last().expect("a step has committed");
        assert_eq!((step.number, step.bytes), (number, u64::from(self.shape.ranks) * ELEMENTS_PER_RANK * 8));
        cost
    }

    fn measure(&mut self, phase: impl FnOnce(&mut Self)) -> Cost {
        while self.round() {}
        self.servers.iter_mut().for_each(|server| (server.messages, server.bytes) = (0, 0));
        self.cost = Cost::default();
        let entries = self.servers[0].node.catalog_entries();
        phase(self);
        let timed = self.cost;
        // What follows the last rank's outcome counts too, but for its time.
        while self.round() {}
        let most = |count: fn(&Server) -> u64| self.servers.iter().map(count).max().unwrap_or(0);
        Cost {
            catalog_entries: self.servers[0].node.catalog_entries() - entries,
            messages_max: most(|server| server.messages),
            bytes_max: most(|server| server.bytes),
            ..timed
        }
    }

    fn ask(&mut self, request: Request) -> Answer {
        let (ticket, mut answer) = (self.ranks[0].session.call(request), Poll::Pending);
        self.work(0);
        self.run_until(|own| {
            answer = own.ranks[0].session.poll_answer(ticket);
            answer.is_ready()
        });
        let Poll::Ready(Ok(answer)) = answer else { panic!("a request has failed: {answer:?}") };
        answer
    }

    fn add_server(&mut self) {
        let (card, Shape { copies, fan_in, .. }) = (card(self.servers.len()), self.shape);
        let buffer = Buffer::new(card.buffer, POOL_BYTES, POOL_BYTES);
        let config = Config {
            card,
            memory_bytes: POOL_BYTES,
            spill_bytes: 0,
            copies: Some(copies),
            placement: None,
            fan_in,
            outline_above_ranks: 16,
            timeout: PATIENCE,
            failure_timeout: PATIENCE,
        };
        self.servers.push(Server {
            node: Node::new(config, buffer),
            inbox: Vec::new(),
            messages: 0,
            bytes: 0,
        });
        self.advance(self.servers.len() - 1);
    }

    fn add_rank(&mut self, rank: u32) {
        let join = Join { name: "all".to_owned(), run: Some("0".to_owned()), rank, size: self.shape.ranks };
        let mut session =
            Session::new(ClientId(rank.into()), rank, Some(join), &Settings::default(), POOL_BYTES);
        session.promote(Role::Writer);
        let hello = session.hello(false);
        self.ranks.push(Rank { session, stage: Stage::Idle, ticket: None });
        self.send(rank as usize, hello);
    }

    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        while !is_done(self) {
            if !self.round() {
                self.cost.ticks += 1;
                assert!(
                    self.cost.ticks < TICKS_MAX,
                    "nothing moves: {:?}",
                    self.servers[0].node.status().pending
                );
                for server in 0..self.servers.len() {
                    self.servers[server].node.handle_elapsed(TICK);
                    self.advance(server);
                }
            }
        }
    }

    /// False if no message was on its way.
    fn round(&mut self) -> bool {
        let inboxes: Vec<_> =
            self.servers.iter_mut().map(|server| std::mem::take(&mut server.inbox)).collect();
        let answers = std::mem::take(&mut self.answers);
        if answers.is_empty() && inboxes.iter().all(Vec::is_empty) {
            return false;
        }
        self.cost.rounds += 1;
        for (rank, message) in answers {
            self.ranks[rank].session.handle_message(message);
            self.work(rank);
        }
        for (server, inbox) in inboxes.into_iter().enumerate().filter(|(_, inbox)| !inbox.is_empty()) {
            let node = &mut self.servers[server].node;
            for input in inbox {
                match input {
                    Input::Client(client, message) => node.handle_message(client, true, message),
                    Input::Peer(from, message) => node.handle_peer(card(from.0 as usize - 1).peer(), message),
                }
            }
            self.advance(server);
        }
        true
    }

    fn count(&mut self, server: usize, bytes: usize) {
        self.servers[server].messages += 1;
        self.servers[server].bytes += bytes as u64;
    }

    fn send(&mut self, rank: usize, message: ToServer) {
        let home = rank * self.servers.len() / self.shape.ranks as usize;
        self.count(home, message.encode().len());
        self.servers[home].inbox.push(Input::Client(ClientId(rank as u64), message));
    }

    fn work(&mut self, rank: usize) {
        let (Rank { session, stage, ticket }, size) = (&mut self.ranks[rank], u64::from(self.shape.ranks));
        if let Stage::Beginning(number) = *stage
            && let Poll::Ready(begun) = session.begin(&lane(), number, ticket)
        {
            let (shape, start) = ([size * ELEMENTS_PER_RANK], [rank as u64 * ELEMENTS_PER_RANK]);
            let (draft, layout) =
                (begun.expect("the step is new"), Layout::new().shape(&shape).start(&start));
            let block = session.declare(draft, "u", DType::Float64, &[ELEMENTS_PER_RANK], layout);
            *stage = Stage::Putting(draft, block.expect("it is well formed"));
        }
        while let Stage::Putting(draft, ref mut block) = *stage
            && let Poll::Ready(slot) = session.allocate(block, ticket)
        {
            if slot.expect("there is room").is_none()
                && let Stage::Putting(_, block) = std::mem::replace(stage, Stage::Voted(draft))
            {
                session.conclude(block);
                session.commit(draft).expect("it is open");
            }
        }
        if let Stage::Voted(draft) = *stage
            && let Poll::Ready(outcome) = session.poll_outcome(draft)
        {
            outcome.expect("nothing fails");
            session.forget(draft);
            (*stage, self.busy) = (Stage::Idle, self.busy - 1);
        }
        while session.poll_event().is_some() {}
        while let Some(message) = self.ranks[rank].session.poll_message() {
            self.send(rank, message);
        }
    }

    fn advance(&mut self, server: usize) {
        loop {
            let (node, mut reports) = (&mut self.servers[server].node, Vec::new());
            node.advance();
            node.poll_frame();
            while let Some(output) = self.servers[server].node.poll_output() {
                match output {
                    Output::Send(client, message) => {
                        self.count(server, message.encode().len());
                        self.answers.push((client.0 as usize, message));
                    }
                    Output::Tell(to, message) => {
                        let (to, bytes) = (to.buffer.0 as usize - 1, message.encode().len());
                        [server, to].into_iter().for_each(|end| self.count(end, bytes));
                        self.servers[to].inbox.push(Input::Peer(BufferId(server as u64 + 1), message));
                    }
                    Output::Run(id, job) => reports.push((id, self.carry_out(server, job))),
                    other => panic!("without a fault there is no {other:?}"),
                }
            }
            if reports.is_empty() {
                return;
            }
            reports.into_iter().for_each(|(id, report)| self.servers[server].node.handle_report(id, report));
        }
    }

    fn carry_out(&mut self, server: usize, job: Job) -> Report {
        let (cluster, checksums) =
            (ClusterId(1), |len: u64| vec![0; len.div_ceil(CHECKSUM_SPAN_BYTES) as usize]);
        match job {
            Job::Checksum(extent) => Report::Checksums(checksums(extent.len)),
            Job::Intake { len, from, .. } => {
                // A request and its answer.
                [server, from[0].buffer.0 as usize - 1]
                    .repeat(2)
                    .into_iter()
                    .for_each(|end| self.count(end, 0));
                Report::Received(Received::Whole(checksums(len)))
            }
            Job::Survey { .. } if self.servers.len() == 1 => Report::Surveyed(Ok(Survey::default())),
            Job::Survey { .. } => {
                let contact = Some(Contact { epoch: 1, reign: Reign::default(), card: card(0) });
                let epoch = Some(EpochState { number: 1, contact, heartbeat: 0, ended: false });
                let mark = Some(Mark { cluster, generation: 1, card: card(0) });
                Report::Surveyed(Ok(Survey { epoch, mark, cards: Vec::new() }))
            }
            Job::Open(_) => {
                let (contents, waiters) = Default::default();
                Report::Opened(Ok(Some(Opening { epoch: 1, cluster, contents, waiters, unfinished: false })))
            }
            Job::Drain { .. } => {
                Report::Drained(Drained::Journaled { unfinished: false, doubted: Vec::new(), filing: None })
            }
            other => panic!("without a fault there is no {}", crate::client::brief(&other)),
        }
    }
}
