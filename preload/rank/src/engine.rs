//! Drives a [`Rank`] over its site's logs and its connections.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use millpond_carrier::{
    Ask, Board, Buffer, Frames, Inlets, Line, Mapping, MessageLog, Outlets, Reader, Reply, Site, Spiller,
    Stage, Track, Writer,
};
use millpond_model::{Error, Result, bail};
use millpond_replay::{
    Arrival, Chosen, Effect, Envelope, How, Journal, Kind, Mark, Pattern, Prelude, Rank, RequestId, Status,
    diverged,
};
use rustix::fs::{FlockOperation, fcntl_lock};

use crate::{pace::Pace, state};

/// From one source in one look, so that none starves another.
const FRAMES_MAX: usize = 32;
/// New connections are looked for once in so many looks, unless one is missed.
const ACCEPT_PERIOD: u32 = 256;
const WATCH_PERIOD: Duration = Duration::from_millis(200);

/// A long message that its sender is still writing.
struct Transfer {
    request: RequestId,
    arrival: Arrival,
    buffer: Buffer,
    copied: u64,
}

struct Near {
    frames: Frames,
    is_populated: bool,
}

struct Network {
    inlets: Inlets,
    outlets: Outlets,
}

pub struct Engine {
    pub rank: Rank<Buffer>,
    pub me: u32,
    pub site: Arc<Site>,
    pub line: Line,
    pub messages: MessageLog,
    pub events: Writer,
    /// The bytes of the start-up's events, once it has ended.
    pub start_up_events: Option<Option<u64>>,
    /// How many messages it had sent at its oldest kept checkpoint.
    pub kept_ordinal: u64,
    network: Option<Network>,
    board: Arc<Mapping<Board>>,
    /// Of all ranks of the site.
    boards: Vec<Arc<Mapping<Board>>>,
    /// By rank, for those whose logs it reads.
    near: Vec<Option<Near>>,
    near_ranks: Vec<u32>,
    transfers: Vec<Transfer>,
    sources: Vec<u32>,
    published: Mark,
    is_alone: bool,
    /// Until this tick it is catching up with an earlier life.
    furthest: Option<u64>,
    /// Between a recall and its answer.
    is_outside: bool,
    /// What was last lent to the caller.
    pub lent: Vec<u8>,
    looks: u32,
    _alive: std::fs::File,
}

impl Engine {
    pub fn start(prelude: &Prelude) -> Result<Self> {
        let (site, me) = state::find_site()?;
        let site = Arc::new(site);
        let plan = &site.plan;
        let board = site.board_of(me)?;
        if board.stage() != Stage::Starting {
            bail!(Invalid, "a second process has called MPI_Init; give each program a launcher of its own");
        }
        // A process of the last life may outlive the script that started it by a moment.
        let alive = site.open_file(&format!("{me}.alive"))?;
        rustix::io::retry_on_intr(|| fcntl_lock(&alive, FlockOperation::LockExclusive))
            .map_err(|cause| Error::io("cannot lock its log", cause))?;

        let tape = site.tape(me, Track::Events)?;
        let script = Reader::new(tape.clone()).read_kept(0..tape.written())?;
        let mut journal = Journal::new(script, board.progress.latest().horizon)?;
        journal.begin(prelude);
        let (messages, events) = (MessageLog::open(&site, me)?, Writer::new(tape));
        watch(Line::connect(&site, me)?, [messages.spiller(), events.spiller()])?;

        let open_near = |peer| Ok(Near { frames: Frames::open(&site, peer, me)?, is_populated: false });
        let near = (0..plan.size()).map(|peer| plan.are_near(me, peer).then(|| open_near(peer)).transpose());
        let near: Vec<_> = near.collect::<Result<_>>()?;
        let near_ranks: Vec<_> = (0..plan.size()).filter(|&peer| plan.are_near(me, peer)).collect();
        let (mut network, mut address) = (None, None);
        if near_ranks.len() < near.len() {
            let mut line = Line::connect(&site, me)?;
            let locate = move |rank| match line.ask(&Ask::Locate(rank)) {
                Ok(Reply::At(address)) => address,
                _ => None,
            };
            let outlets = Outlets::start(site.clone(), me, locate, |error| state::fail(&error))?;
            let (inlets, bound) = Inlets::bind(plan, me)?;
            (network, address) = (Some(Network { inlets, outlets }), Some(bound));
        }
        let mut line = Line::connect(&site, me)?;
        if let Reply::Terminal(true) = line.ask(&Ask::Start(address))? {
            state::buffer_stdout_by_lines();
        }
        let mut engine = Self {
            furthest: (state::life() > 1).then(|| board.furthest.load(Relaxed).max(journal.horizon())),
            rank: Rank::new(plan.size(), journal),
            me,
            line,
            messages,
            events,
            start_up_events: None,
            kept_ordinal: 0,
            network,
            board,
            boards: plan.ranks().map(|rank| site.board_of(rank)).collect::<Result<_>>()?,
            near,
            near_ranks,
            transfers: Vec::new(),
            sources: Vec::new(),
            published: Mark::default(),
            is_alone: plan.is_alone(),
            is_outside: false,
            lent: Vec::new(),
            looks: 0,
            _alive: alive,
            site,
        };
        engine.begin_notes()?;
        engine.end_call().map(|()| engine)
    }

    pub fn rank_and_size(&self) -> (u32, u32) {
        (self.me, self.site.plan.size())
    }

    /// Whether an earlier life got further.
    pub fn is_behind(&self) -> bool {
        self.rank.journal.is_ahead() || self.messages.is_ahead() || self.furthest.is_some()
    }

    /// Any call may be followed by output, for which the supervisor takes the events from the log.
    #[inline]
    pub fn end_call(&mut self) -> Result<()> {
        self.publish()?;
        let tick = self.rank.journal.tick();
        self.board.tick.store(tick, Relaxed);
        if self.furthest.take_if(|furthest| tick >= *furthest).is_some() {
            self.board
                .replay_nanos
                .fetch_add(Board::now_nanos() - self.board.born_nanos.load(Relaxed), Relaxed);
        }
        Ok(())
    }

    #[inline]
    fn publish(&mut self) -> Result<()> {
        self.rank.journal.drain(|event| self.events.append(event))?;
        let mark = Mark { bytes: self.events.written(), horizon: self.rank.journal.horizon() };
        if mark != self.published {
            self.board.progress.publish(&self.site.board.cuts, mark);
            self.published = mark;
        }
        Ok(())
    }

    /// Before anything leaves the site.
    pub fn stabilize(&mut self) -> Result<()> {
        self.publish()?;
        if !self.is_alone && !self.boards.iter().all(|board| board.progress.is_stable()) {
            self.line.ask(&Ask::Stabilize)?;
        }
        Ok(())
    }

    #[inline]
    fn post(&mut self, to: u32, envelope: Envelope, data: &[u8]) -> Result<()> {
        if self.site.plan.is_local(to) { self.publish() } else { self.stabilize() }?;
        if let (None, Some(network)) = (&self.near[to as usize], &self.network)
            && envelope.kind != Kind::Acknowledgement
            && !self.messages.is_ahead()
        {
            network.outlets.send_early(to, envelope, data);
        }
        self.messages.send(to, envelope, data)?;
        self.push()
    }

    #[inline]
    pub fn push(&mut self) -> Result<()> {
        while let Some(to) = self.messages.poll_touched() {
            if let (None, Some(network)) = (&self.near[to as usize], &self.network) {
                network.outlets.push(to)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub fn send(&mut self, to: u32, kind: Kind, context: u64, tag: i32, data: &[u8]) -> Result<RequestId> {
        let (envelope, request) = self.rank.send(to, kind, context, tag, data.len() as u64);
        self.post(to, envelope, data).map(|()| request)
    }

    /// Carries out the rank's effects.
    #[inline]
    pub fn act(&mut self) -> Result<()> {
        while let Some(effect) = self.rank.poll_effect() {
            match (effect, &mut self.network) {
                (Effect::Acknowledge { to, envelope }, _) => self.post(to, envelope, &[])?,
                (Effect::Fill { request, arrival, buffer }, Some(network))
                    if self.near[arrival.source as usize].is_none() =>
                {
                    network.inlets.fill(arrival.source, arrival.envelope.number, request, buffer);
                    self.take_filled();
                }
                (Effect::Fill { request, arrival, buffer }, _) => {
                    self.transfer(Transfer { request, arrival, buffer, copied: 0 })?;
                }
                (Effect::Discard(arrival), Some(network)) => network.inlets.discard(arrival.source),
                (Effect::Discard(_), None) => {}
            }
        }
        Ok(())
    }

    fn take_filled(&mut self) -> bool {
        let mut any = false;
        while let Some(request) = self.network.as_mut().and_then(|network| network.inlets.poll_filled()) {
            self.rank.handle_filled(request);
            any = true;
        }
        any
    }

    /// Returns whether any bytes were copied.
    #[inline]
    fn transfer(&mut self, mut transfer: Transfer) -> Result<bool> {
        let Arrival { source, envelope, place } = transfer.arrival;
        let near = self.near[source as usize].as_mut().expect("the message is in its log");
        let rest = transfer.buffer.part(transfer.copied..envelope.bytes);
        let copied = near.frames.copy(place + transfer.copied, envelope.bytes, rest)?;
        if copied == rest.len() {
            self.rank.handle_filled(transfer.request);
        } else {
            transfer.copied += copied as u64;
            self.transfers.push(transfer);
        }
        Ok(copied > 0)
    }

    /// Returns whether anything came.
    #[inline]
    fn pull(&mut self, source: u32) -> Result<bool> {
        for pulled in 0..FRAMES_MAX {
            if !self.rank.wanted().includes(source) {
                return Ok(pulled > 0);
            }
            let frame = match (&mut self.near[source as usize], &mut self.network) {
                (Some(near), _) => {
                    let frame = near.frames.poll()?;
                    if frame.is_some() && !std::mem::replace(&mut near.is_populated, true) {
                        near.frames.populate();
                    }
                    frame.map(|(frame, place)| (frame.envelope, place))
                }
                (None, network) => {
                    let inlets = &mut network.as_mut().expect("a rank that is not near needs one").inlets;
                    inlets.poll(source)?.map(|envelope| (envelope, 0))
                }
            };
            let Some((envelope, place)) = frame else { return Ok(self.take_filled() || pulled > 0) };
            self.rank.handle_frame(Arrival { source, envelope, place })?;
            self.act()?;
        }
        Ok(true)
    }

    /// Looks once at all that the rank waits for, and returns whether anything moved.
    #[inline]
    fn look(&mut self) -> Result<bool> {
        let mut has_moved = false;
        if !self.transfers.is_empty() {
            for transfer in std::mem::take(&mut self.transfers) {
                has_moved |= self.transfer(transfer)?;
            }
        }
        self.looks = self.looks.wrapping_add(1);
        self.sources.clear();
        let wanted = self.rank.wanted().sources();
        self.sources.extend(wanted.unwrap_or(&self.near_ranks));
        if let Some(Network { inlets, outlets }) = &mut self.network {
            outlets.help()?;
            let is_missed =
                |&source: &u32| self.near[source as usize].is_none() && !inlets.is_connected(source);
            if self.looks.is_multiple_of(ACCEPT_PERIOD)
                || inlets.has_strangers()
                || self.sources.iter().any(is_missed)
            {
                inlets.accept(|source| self.rank.next_from(source))?;
            }
            if wanted.is_none() {
                inlets.ready(&mut self.sources);
            }
        }
        // A wildcard must not always favour the same source.
        let count = self.sources.len();
        let first = if count > 1 { self.looks as usize % count } else { 0 };
        for at in (first..count).chain(0..first) {
            has_moved |= self.pull(self.sources[at])?;
        }
        Ok(has_moved)
    }

    #[inline]
    fn until<T>(&mut self, mut outcome: impl FnMut(&mut Rank<Buffer>) -> Option<T>) -> Result<T> {
        // The message that it waits for may itself wait for this node's server to copy events.
        let shares_core = self.site.plan.is_crowded || !self.is_alone;
        let mut pace = Pace::new(shares_core);
        loop {
            let has_moved = self.look()?;
            if let Some(outcome) = outcome(&mut self.rank) {
                return Ok(outcome);
            }
            if has_moved {
                pace = Pace::new(shares_core);
            } else if let Some(waited) = pace.idle() {
                self.check_wait(waited)?;
            }
        }
    }

    /// A call that an earlier life got past has its messages in the logs. Those of a site outlive their ranks.
    #[cold]
    fn check_wait(&mut self, waited: Duration) -> Result<()> {
        // A look that may sleep can afford a system call.
        self.looks = self.looks.wrapping_add(1).next_multiple_of(ACCEPT_PERIOD).wrapping_sub(1);
        let tick = self.rank.journal.tick();
        let is_local = |sources: &[u32]| sources.iter().all(|&source| self.near[source as usize].is_some());
        let is_sure = self.network.is_none() || self.rank.wanted().sources().is_some_and(is_local);
        // A site that was lost has its messages only once it has replayed so far.
        let is_overdue = waited > self.site.plan.timeout && self.site.board.moves.load(Relaxed) == 0;
        if tick <= self.board.furthest.load(Relaxed) && (is_sure || is_overdue) {
            return Err(diverged(format_args!("its call {tick} waits for a message that was never sent")));
        }
        Ok(())
    }

    #[inline]
    pub fn wait(&mut self, request: RequestId) -> Result<Status> {
        self.rank.wait(request)?;
        self.rank.poll_wait(request).map_or_else(|| self.until(|rank| rank.poll_wait(request)), Ok)
    }

    pub fn cancel(&mut self, request: RequestId) -> Result<()> {
        // An earlier life may have matched it and told a synchronous sender so.
        while self.look()? {}
        self.rank.cancel(request);
        Ok(())
    }

    /// A program that polls is waiting, and on a crowded host the rank that it waits for may need its core.
    fn after_failed_poll(&self) {
        if self.site.plan.is_crowded && self.furthest.is_none() {
            std::thread::yield_now();
        }
    }

    #[inline]
    pub fn choose(&mut self, how: How, blocks: bool, requests: &[RequestId]) -> Result<Chosen> {
        let choice = self.rank.choose(how, blocks, requests)?;
        let chosen = self.until(|rank| rank.poll_choice(&choice, requests))?;
        if chosen.is_empty() {
            self.after_failed_poll();
        }
        Ok(chosen)
    }

    pub fn probe(
        &mut self,
        pattern: Pattern,
        blocks: bool,
        claims: bool,
    ) -> Result<Option<(Status, RequestId)>> {
        let probe = self.rank.probe(pattern, blocks, claims)?;
        let found = match self.rank.has_found(&probe) {
            true => self.rank.poll_probe(&probe).expect("it has its outcome"),
            false => self.until(|rank| rank.poll_probe(&probe))?,
        };
        if found.is_none() {
            self.after_failed_poll();
        }
        Ok(found)
    }

    /// Whether the call has been made before. Its answer is then [`Self::lent`].
    pub fn recall(&mut self) -> Result<bool> {
        let Some(answer) = self.rank.journal.recall()? else {
            self.is_outside = true;
            return self.stabilize().map(|()| false);
        };
        self.lent = answer;
        Ok(true)
    }

    pub fn answer(&mut self, answer: &[u8]) {
        self.is_outside = false;
        self.rank.journal.answer(answer);
    }

    pub fn read(&mut self, kind: u32, value: &mut [u8]) -> Result<()> {
        if !self.is_outside {
            self.rank.journal.read(kind, value);
        }
        self.publish()
    }

    /// Makes every source's frames come again.
    pub fn rewind(&mut self) {
        self.near.iter_mut().flatten().for_each(|near| near.frames.rewind());
        self.network.iter_mut().for_each(|network| network.inlets.rewind());
    }

    pub fn finish(&mut self) -> Result<()> {
        if self.messages.has_more()? {
            return Err(diverged("it finalizes before it has sent all that it did"));
        }
        self.line.ask(&Ask::Finish(self.rank.journal.counts())).map(drop)
    }
}

/// Starts the thread that spills the logs, and that ends this process if its supervisor dies.
fn watch(mut line: Line, spillers: [Spiller; 2]) -> Result<()> {
    let run = move || {
        while !line.is_broken() {
            spillers.iter().for_each(Spiller::work);
            std::thread::park_timeout(WATCH_PERIOD);
        }
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    };
    millpond_log::spawn("millpond-spill", millpond_log::Pace::Background, run).map(drop)
}
