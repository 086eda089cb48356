//! The server's main thread: moves messages, reports and time into the node, and its outputs out.

mod connections;
mod ending;

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, atomic::Ordering, mpsc::Receiver},
    time::{Duration, Instant},
};

use millpond_log::{Ledger, Seat, lock, warn};
use millpond_model::{ClientId, Error, Result, bail};
use millpond_net::Listener;
use millpond_protocol::node::{Ending, Job, JobId, Node, Output, Report};
use mio::{Events, Interest, Poll, Token};

use crate::{
    bulk::Bulk,
    chronicle::Chronicle,
    jobs::Storage,
    lender::Call,
    logbook::Scribe,
    meter::Meter,
    sockets::Sockets,
    start::Signs,
    tables::{Input, TableThread},
    workers::Workers,
};

pub(crate) const WAKER: Token = Token(0);
const LOCAL: Token = Token(1);
const NETWORK: Token = Token(2);
/// How many clients' locks are probed on a tick. Most deaths show sooner, as a closed connection.
const PROBES_MAX: usize = 32;
/// Checksumming this much takes less than waking a thread.
const INLINE_BYTES_MAX: u64 = 256 << 10;
/// Roll calls take at most one part in so many of the time, unless they are brief.
const ROLL_SHARE_MAX: u32 = 8;
const BRIEF_ROLL_TIME: Duration = Duration::from_micros(200);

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
    /// Roll calls that wait, and until when. The kernel walks all locks for each probe, so with a thousand clients
    /// that join at once, a roll call for each would leave no time for anything else.
    rolls: Vec<JobId>,
    next_roll_at: Instant,
    has_failed_to_accept: bool,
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
            rolls: Vec::new(),
            next_roll_at: Instant::now(),
            has_failed_to_accept: false,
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
            let tick_at = ticked + self.node.tick_period();
            let due_at = if self.rolls.is_empty() { tick_at } else { tick_at.min(self.next_roll_at) };
            match self.poll.poll(&mut events, Some(due_at.saturating_duration_since(Instant::now()))) {
                Err(cause) if cause.kind() != io::ErrorKind::Interrupted => {
                    return Err(Error::io("cannot wait for clients", cause));
                }
                _ => {}
            }
            for event in &events {
                match event.token() {
                    LOCAL | NETWORK => self.accept().unwrap_or_else(|error| self.warn_of_waiting(error)),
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
                let _ = self.accept();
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

    /// Lets the node work, logs what it did, and returns what it asks for, up to a stop.
    ///
    /// A checksum changes nothing, so small ones come before the log. A small step then costs that one write.
    fn work(&mut self) -> Result<Vec<Output>> {
        let (mut frames, mut outputs, mut goes_on) = (Vec::new(), Vec::new(), true);
        while goes_on {
            self.advance();
            frames.extend(self.node.poll_frame());
            let mut small = Vec::new();
            while let Some(output) = self.node.poll_output() {
                match output {
                    Output::Run(id, Job::Checksum(extent)) if extent.len <= INLINE_BYTES_MAX => {
                        small.push((id, extent))
                    }
                    Output::Stop(_) => {
                        outputs.push(output);
                        small.clear();
                        break;
                    }
                    _ => outputs.push(output),
                }
            }
            goes_on = !small.is_empty();
            for (id, extent) in small {
                self.meter.begin(id, &Job::Checksum(extent));
                self.node.handle_report(id, Report::Checksums(self.storage.pool.checksums(extent)));
            }
        }
        if !frames.is_empty() && (self.ledger.append(&frames).is_err() || self.ledger.wants_rewrite()) {
            self.ledger.rewrite(&self.node.snapshot())?;
        }
        Ok(outputs)
    }

    /// Carries out what the node asks, until it rests.
    fn act(&mut self) -> Result<Option<Ending>> {
        loop {
            let (mut rolled, mut unreachable) = (Vec::new(), BTreeSet::new());
            for output in self.work()? {
                match output {
                    Output::Send(client, message) => self.sockets.send(client, &message),
                    Output::HangUp(client) => self.sockets.dismiss(client),
                    Output::Tell(to, message) => {
                        let Storage { card, dialler, site, .. } = &*self.storage;
                        let told = self.sockets.tell(
                            (card.peer(), dialler, site.settings.failure_timeout()),
                            to,
                            &message,
                        );
                        unreachable.extend(told.is_none().then_some(to.buffer));
                    }
                    Output::Run(id, Job::RollCall) => self.rolls.push(id),
                    Output::Run(id, job) => self.begin(id, job)?,
                    Output::Cancel(id) => {
                        self.workers.cancel(id);
                        self.bulk.expire(Some(id));
                    }
                    Output::Orders(orders) => self.tables.hand(Input::Orders(orders))?,
                    Output::Warn(warning) => self.storage.logbook.warn(warning),
                    Output::Stop(ending) => return Ok(Some(ending)),
                }
            }
            if !self.rolls.is_empty() && Instant::now() >= self.next_roll_at {
                let began = Instant::now();
                self.probe(usize::MAX);
                self.next_roll_at = began + began.elapsed().saturating_sub(BRIEF_ROLL_TIME) * ROLL_SHARE_MAX;
                rolled = std::mem::take(&mut self.rolls);
            }
            if rolled.is_empty() && unreachable.is_empty() {
                return Ok(None);
            }
            unreachable.into_iter().for_each(|peer| self.node.handle_link_down(peer));
            rolled.into_iter().for_each(|id| self.node.handle_report(id, Report::Finished(Ok(()))));
        }
    }

    fn begin(&mut self, id: JobId, job: Job) -> Result<()> {
        self.meter.begin(id, &job);
        match job {
            Job::Intake { record, len, from, into } if from.is_empty() => {
                self.bulk.expect(id, record, len, into)
            }
            job => self.workers.run(id, job)?,
        }
        Ok(())
    }
}
