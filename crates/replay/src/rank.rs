//! One life of a rank: its sends and receives, and the matching between them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use millpond_model::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::{
    Arrival, Counts, Envelope, Journal, Kind, Needs, Pattern, Position, RequestId, Status,
    channel::Channel,
    diverged,
    event::Event,
    journal::Fate,
    request::{Request, Requests, State},
};

/// What the driver must do, after it has [drained the journal](Journal::drain).
#[derive(Debug)]
pub enum Effect<B> {
    /// Copy the message's bytes, then call [`Rank::handle_filled`].
    Fill { request: RequestId, arrival: Arrival, buffer: B },
    /// Send this, as any frame.
    Acknowledge { to: u32, envelope: Envelope },
    /// The message's bytes will not be asked for.
    Discard(Arrival),
}

/// Whose frames the rank has use for. Others are left in their senders' logs, so no backlog takes its memory.
#[derive(Debug, Default)]
pub struct Wanted {
    any: u32,
    counts: Vec<u32>,
    sources: Vec<u32>,
}

impl Wanted {
    #[inline]
    pub fn includes(&self, source: u32) -> bool {
        self.any > 0 || self.counts[source as usize] > 0
    }

    /// `None` for all.
    #[inline]
    pub fn sources(&self) -> Option<&[u32]> {
        (self.any == 0).then_some(&self.sources)
    }

    #[inline]
    pub(crate) fn add(&mut self, source: Option<u32>) {
        let Some(source) = source else { return self.any += 1 };
        self.counts[source as usize] += 1;
        if self.counts[source as usize] == 1 {
            self.sources.push(source);
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, source: Option<u32>) {
        let Some(source) = source else { return self.any -= 1 };
        self.counts[source as usize] -= 1;
        if self.counts[source as usize] == 0 {
            self.sources.retain(|&other| other != source);
        }
    }
}

struct Posted<B> {
    request: RequestId,
    pattern: Pattern,
    tick: u64,
    /// An earlier life matched it, and may have told the sender so. It is too late to cancel it.
    is_fated: bool,
    buffer: B,
}

/// A rank's part of its checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    #[serde(deserialize_with = "crate::count")]
    tick: u64,
    counts: Counts,
    channels: BTreeMap<u32, Channel>,
    start_up: BTreeMap<u32, Position>,
}

impl Standing {
    /// What a rank that resumes here asks of each peer's log. Of a peer that is not listed, it asks all.
    pub fn needs(&self) -> BTreeMap<u32, Needs> {
        let needs = |peer, channel: &Channel| Needs {
            start_up: self.start_up.get(&peer).copied().unwrap_or_default(),
            checkpoint: channel.position(),
        };
        self.channels.iter().map(|(&peer, channel)| (peer, needs(peer, channel))).collect()
    }
}

enum Phase {
    StartUp,
    Running(BTreeMap<u32, Position>),
    /// A request outlived the start-up, or may in another life. After a jump it would never end.
    Entangled,
}

/// `B` is a receive's buffer.
pub struct Rank<B> {
    pub journal: Journal,
    pub(crate) requests: Requests,
    pub(crate) unexpected: VecDeque<Arrival>,
    pub(crate) wanted: Wanted,
    posted: VecDeque<Posted<B>>,
    channels: Vec<Channel>,
    unacknowledged: BTreeMap<(u32, u64), RequestId>,
    /// In a replay an acknowledgement may come before its message is sent again.
    early: BTreeSet<(u32, u64)>,
    effects: VecDeque<Effect<B>>,
    phase: Phase,
    /// Whether such a receive is complete when the start-up ends differs from life to life.
    has_forgotten_receive: bool,
}

impl<B> Rank<B> {
    pub fn new(size: u32, journal: Journal) -> Self {
        Self {
            journal,
            requests: Requests::new(),
            unexpected: VecDeque::new(),
            wanted: Wanted { counts: vec![0; size as usize], ..Wanted::default() },
            posted: VecDeque::new(),
            channels: vec![Channel::new(); size as usize],
            unacknowledged: BTreeMap::new(),
            early: BTreeSet::new(),
            effects: VecDeque::new(),
            phase: Phase::StartUp,
            has_forgotten_receive: false,
        }
    }

    pub fn wanted(&self) -> &Wanted {
        &self.wanted
    }

    /// The number of the first message from `source` that has yet to come.
    pub fn next_from(&self, source: u32) -> u64 {
        self.channels[source as usize].next
    }

    #[inline]
    pub fn poll_effect(&mut self) -> Option<Effect<B>> {
        self.effects.pop_front()
    }

    /// The driver logs and sends the frame. The request completes when the send has.
    #[inline]
    pub fn send(&mut self, to: u32, kind: Kind, context: u64, tag: i32, bytes: u64) -> (Envelope, RequestId) {
        self.journal.advance();
        let channel = &mut self.channels[to as usize];
        let mut envelope = Envelope { kind, number: channel.sent, context, tag, bytes, history: 0 };
        envelope.history = envelope.history_after(channel.sent_history);
        (channel.sent, channel.sent_history) = (channel.sent + 1, envelope.history);
        if kind != Kind::Synchronous {
            return (envelope, RequestId::DONE);
        }
        // Never `DONE`, which would let the program tell a replay from the first run.
        let request = self.requests.add(State::Done);
        self.requests[request].sent = Some((to, envelope.number));
        if !self.early.remove(&(to, envelope.number)) {
            self.requests[request].state = State::Waiting;
            self.unacknowledged.insert((to, envelope.number), request);
            self.wanted.add(Some(to));
        }
        (envelope, request)
    }

    #[inline]
    pub fn receive(&mut self, mut pattern: Pattern, buffer: B) -> Result<RequestId> {
        let tick = self.journal.advance();
        self.journal.counts.receives += 1;
        let fate = self.journal.fate();
        if let Some(fate) = fate {
            self.journal.counts.message_events += 1;
            match fate {
                Fate::Cancelled => return Ok(self.requests.add(State::Doomed)),
                // Channels keep their order, so the source decides the message.
                Fate::Matched(source) if pattern.source.is_none() => {
                    pattern.source = Some(self.logged_peer(source)?)
                }
                Fate::Matched(_) => {
                    return Err(diverged(format_args!("its call {tick} has lost its wildcard")));
                }
            }
        }
        let request = self.requests.add(State::Waiting);
        let posted = Posted { request, pattern, tick, is_fated: fate.is_some(), buffer };
        self.wanted.add(pattern.source);
        match self.unexpected.iter().position(|arrival| pattern.matches(arrival)) {
            Some(at) => {
                let arrival = self.unexpected.remove(at).expect("it was found");
                self.match_with(posted, arrival);
            }
            None => self.posted.push_back(posted),
        }
        Ok(request)
    }

    pub(crate) fn logged_peer(&self, peer: u32) -> Result<u32> {
        if peer as usize >= self.channels.len() {
            bail!(Corrupt, "the log of events names rank {peer}, and the job has {}", self.channels.len());
        }
        Ok(peer)
    }

    #[inline]
    fn match_with(&mut self, posted: Posted<B>, arrival: Arrival) {
        if posted.pattern.source.is_none() {
            self.journal.log(posted.tick, &Event::Matched { source: arrival.source });
            self.journal.counts.message_events += 1;
            self.wanted.remove(None);
            self.wanted.add(Some(arrival.source));
        }
        self.fill(posted.request, arrival, posted.buffer);
    }

    #[inline]
    fn fill(&mut self, request: RequestId, arrival: Arrival, buffer: B) {
        (self.requests[request].state, self.requests[request].status) = (State::Filling, arrival.status());
        if arrival.envelope.kind == Kind::Synchronous {
            let envelope = Envelope::acknowledging(arrival.envelope.number);
            self.effects.push_back(Effect::Acknowledge { to: arrival.source, envelope });
        }
        self.effects.push_back(Effect::Fill { request, arrival, buffer });
    }

    /// Receives the message that a probe has claimed.
    pub fn receive_claimed(&mut self, claim: RequestId, buffer: B) {
        self.journal.advance();
        self.journal.counts.receives += 1;
        let State::Claimed(arrival) = self.requests[claim].state else { panic!("{claim:?} is no claim") };
        self.wanted.add(Some(arrival.source));
        self.fill(claim, arrival, buffer);
    }

    /// The frames of one source come in order, from no later than [`Self::next_from`]. Earlier ones are ignored.
    #[inline]
    pub fn handle_frame(&mut self, arrival: Arrival) -> Result<()> {
        let Arrival { source, envelope, .. } = arrival;
        if envelope.kind == Kind::Acknowledgement {
            self.handle_acknowledgement(source, envelope.number);
            return Ok(());
        }
        let channel = &mut self.channels[source as usize];
        if envelope.number != channel.next {
            // What follows a start-up is trimmed, and the jump will ask for the rest again.
            if envelope.number > channel.next && !matches!(self.phase, Phase::StartUp) {
                bail!(NotFound, "message {} from rank {source} is in no log", channel.next);
            }
            self.effects.push_back(Effect::Discard(arrival));
            return Ok(());
        }
        if channel.history.is_some_and(|before| envelope.history != envelope.history_after(before)) {
            return Err(diverged(format_args!("rank {source} has sent other messages than before")));
        }
        (channel.next, channel.history) = (channel.next + 1, Some(envelope.history));
        if !channel.matched.is_empty() && channel.matched.remove(&envelope.number) {
            self.effects.push_back(Effect::Discard(arrival));
        } else if let Some(at) = self.posted.iter().position(|posted| posted.pattern.matches(&arrival)) {
            let posted = self.posted.remove(at).expect("it was found");
            self.match_with(posted, arrival);
        } else {
            self.unexpected.push_back(arrival);
        }
        Ok(())
    }

    fn handle_acknowledgement(&mut self, source: u32, number: u64) {
        if let Some(request) = self.unacknowledged.remove(&(source, number)) {
            self.wanted.remove(Some(source));
            self.requests.complete(request);
        } else if number >= self.channels[source as usize].sent {
            self.early.insert((source, number));
        }
    }

    #[inline]
    pub fn handle_filled(&mut self, request: RequestId) {
        self.wanted.remove(Some(self.requests[request].status.source));
        self.requests.complete(request);
    }

    /// A request that is complete when all of `parts` are.
    pub fn join(&mut self, parts: &[RequestId]) -> RequestId {
        self.journal.advance();
        if parts.iter().all(|&part| part == RequestId::DONE) {
            return RequestId::DONE;
        }
        self.requests.add(State::Joining(parts.to_vec()))
    }

    /// Begins to wait for one request, which has only one outcome.
    #[inline]
    pub fn wait(&mut self, request: RequestId) -> Result<()> {
        let tick = self.journal.advance();
        if matches!(self.requests[request].state, State::Doomed) {
            return Err(diverged(format_args!(
                "its call {tick} waits for a receive that it cancelled before"
            )));
        }
        Ok(())
    }

    /// Ends the request if it is complete.
    #[inline]
    pub fn poll_wait(&mut self, request: RequestId) -> Option<Status> {
        self.requests.is_done(request).then(|| self.requests.end(request))
    }

    /// A receive ends when it is complete, and any other request at once.
    pub fn forget(&mut self, request: RequestId) {
        self.journal.advance();
        let Request { ref state, status, sent, .. } = self.requests[request];
        if let Some(sent) = sent {
            if self.unacknowledged.remove(&sent).is_some() {
                self.wanted.remove(Some(sent.0));
            }
        } else if request != RequestId::DONE && !matches!(state, State::Joining(_)) && status.cancelled == 0 {
            self.has_forgotten_receive = true;
            if !matches!(state, State::Done) {
                return self.requests[request].is_forgotten = true;
            }
        }
        self.requests.end(request);
    }

    pub fn cancel(&mut self, request: RequestId) {
        self.journal.advance();
        if !matches!(self.requests[request].state, State::Doomed) {
            if self.journal.is_settled() {
                return;
            }
            self.journal.settle();
            let is_open = |posted: &Posted<B>| posted.request == request && !posted.is_fated;
            let Some(at) = self.posted.iter().position(is_open) else { return };
            let posted = self.posted.remove(at).expect("it was found");
            self.wanted.remove(posted.pattern.source);
            self.journal.log(posted.tick, &Event::Cancelled);
            self.journal.counts.message_events += 1;
        }
        self.requests[request].status.cancelled = 1;
        self.requests.complete(request);
    }

    /// Ends the start-up, which every life replays. Returns the bytes of its events, if the rank can have checkpoints.
    pub fn resume(&mut self) -> Result<Option<u64>> {
        let bytes = self.journal.resume()?;
        let positions = self.used_channels().map(|(peer, channel)| (peer, channel.position())).collect();
        let is_free = self.requests.is_empty() && !self.has_forgotten_receive;
        self.phase = if is_free { Phase::Running(positions) } else { Phase::Entangled };
        Ok(is_free.then_some(bytes))
    }

    fn used_channels(&self) -> impl Iterator<Item = (u32, &Channel)> {
        (0..).zip(&self.channels).filter(|(_, channel)| channel.is_used())
    }

    /// `None` during the start-up, and while a request is open, which no jump could bring back.
    pub fn checkpoint(&mut self) -> Option<Standing> {
        let tick = self.journal.advance();
        let Phase::Running(start_up) = &self.phase else { return None };
        if !self.requests.is_empty() {
            return None;
        }
        let mut channels: BTreeMap<_, _> =
            self.used_channels().map(|(peer, channel)| (peer, channel.clone())).collect();
        // Unmatched messages are still in their senders' logs, so the channel goes back to the first.
        for Arrival { source, envelope, .. } in &self.unexpected {
            let channel = channels.get_mut(source).expect("it has brought a message");
            if envelope.number < channel.next {
                channel.matched.extend(envelope.number..channel.next);
                (channel.next, channel.history) = (envelope.number, None);
            }
            channel.matched.remove(&envelope.number);
        }
        Some(Standing { tick, counts: self.journal.counts, channels, start_up: start_up.clone() })
    }

    /// Right after [`Self::resume`]. The driver then brings each source's frames anew, from [`Self::next_from`].
    pub fn jump(&mut self, standing: &Standing) {
        self.journal.jump(standing.tick, standing.counts);
        self.phase = Phase::Running(standing.start_up.clone());
        self.unexpected.clear();
        self.early.clear();
        for (peer, channel) in (0..).zip(&mut self.channels) {
            *channel = standing.channels.get(&peer).cloned().unwrap_or_else(Channel::new);
        }
    }
}
