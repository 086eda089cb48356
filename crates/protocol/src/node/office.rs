//! The server's part in the catalog: its seat in Raft, its elections, and the epoch that makes a leader the root.

use std::{collections::BTreeMap, time::Duration};

use millpond_model::{Address, BufferId, ClusterId, Result};

use super::{Claim, Entry, Job, Node, Opening};
use crate::{
    catalog::{
        consensus::{Consensus, LEASE_TICKS},
        replica::Replica,
        wire::RaftMessage,
    },
    journal::Reign,
    peer::Message,
    root::Root,
};

/// Voters stand this far apart, so that the first usually wins.
const STAGGER: Duration = Duration::from_millis(25);
const OPEN_RETRY_PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
enum Post {
    #[default]
    None,
    Voter(Box<Consensus>),
    Root(Box<Root>),
}

#[derive(Default)]
pub(super) struct Office {
    post: Post,
    /// Where voters are that the catalog may not list here yet.
    seats: BTreeMap<u64, BufferId>,
    ticked_at: Duration,
    /// When it last heard from a leader. `None` if that is known to be gone.
    led_at: Option<Duration>,
    /// When it last stood, or began to wait for its turn to, and how often it has stood in vain.
    stood_at: Duration,
    attempts: u32,
    /// The job that is running, with the members that a recovery goes on with.
    claim: Option<(Claim, Vec<BufferId>)>,
    open_at: Duration,
    /// The directory has gone on to this generation.
    pub generation: u64,
    /// This epoch is over. Word of that may overtake the report that it was won.
    pub fenced: u64,
}

impl Office {
    pub fn new(replica: Option<Replica>) -> Self {
        let post = replica.map_or(Post::None, |replica| Post::Voter(Box::new(Consensus::new(replica))));
        Self { post, ..Self::default() }
    }

    pub fn root(&mut self) -> Option<&mut Root> {
        if let Post::Root(root) = &mut self.post { Some(root) } else { None }
    }

    fn consensus(&mut self) -> Option<&mut Consensus> {
        match &mut self.post {
            Post::None => None,
            Post::Voter(consensus) => Some(consensus),
            Post::Root(root) => Some(&mut root.consensus),
        }
    }

    pub fn replica(&self) -> Option<&Replica> {
        match &self.post {
            Post::None => None,
            Post::Voter(consensus) => Some(&consensus.replica),
            Post::Root(root) => Some(&root.consensus.replica),
        }
    }

    pub fn address_of(&self, member: BufferId) -> Option<Option<Address>> {
        Some(self.replica()?.catalog.members.all.get(&member)?.address)
    }

    fn holder_of(&self, seat: u64) -> Option<BufferId> {
        let listed = || self.replica()?.catalog.members.voters().find(|voter| voter.0 == seat);
        self.seats.get(&seat).copied().or_else(|| Some(listed()?.1))
    }

    /// It is the root, or is asking the directory to make it that.
    pub fn is_claiming(&self) -> bool {
        self.claim.is_some() || matches!(self.post, Post::Root(_))
    }

    /// Whether its seat is of the generation that the directory marks, as far as it knows.
    pub fn is_current(&self) -> bool {
        self.replica().is_some_and(|replica| replica.generation >= self.generation)
    }

    pub fn is_in_haste(&self) -> bool {
        matches!(&self.post, Post::Root(root) if root.is_in_haste())
    }
}

impl Node {
    pub(super) fn step_raft(
        &mut self,
        from: BufferId,
        cluster: ClusterId,
        generation: u64,
        message: RaftMessage,
    ) {
        if self.keeper.state.cluster != Some(cluster) || generation < self.office.generation {
            return;
        }
        let own = self.office.replica().map(|replica| (replica.generation, replica.seat));
        if own < Some((generation, message.to)) && message.is_from_leader() {
            self.reseat(Replica::empty(generation, message.to));
        } else if own != Some((generation, message.to)) {
            return;
        }
        self.office.seats.insert(message.from, from);
        let (sender, from_leader) = (message.from, message.is_from_leader());
        let consensus = self.office.consensus().expect("it has a seat");
        consensus.step(message);
        if from_leader && consensus.leader() == Some(sender) {
            (self.office.led_at, self.office.attempts) = (Some(self.now), 0);
        }
        self.check_lead();
    }

    /// The old seat is given up for good, so forgetting its votes harms no election.
    fn reseat(&mut self, replica: Replica) {
        self.abdicate();
        self.collect();
        self.unlogged.push(Entry::Reseated(Box::new(replica.clone())));
        self.office.seats.clear();
        self.office.post = Post::Voter(Box::new(Consensus::new(replica)));
    }

    pub(super) fn lose_link(&mut self, peer: BufferId) {
        self.search.lose_link(peer, self.now);
        if let Some(root) = self.office.root() {
            return root.handle_link_down(peer);
        }
        let leader = self.office.consensus().and_then(|consensus| consensus.leader());
        if leader.and_then(|seat| self.office.holder_of(seat)) == Some(peer) {
            self.distrust_leader();
        }
    }

    fn distrust_leader(&mut self) {
        (self.office.led_at, self.office.stood_at) = (None, self.now);
        self.office.consensus().into_iter().for_each(Consensus::distrust_leader);
    }

    pub(super) fn tick_office(&mut self) {
        let lease = self.config.failure_timeout / 2;
        if self.office.led_at.is_some_and(|at| self.now - at > lease) {
            self.distrust_leader();
        }
        if self.now - self.office.ticked_at >= lease / LEASE_TICKS {
            self.office.ticked_at = self.now;
            self.office.consensus().into_iter().for_each(Consensus::tick);
            self.check_lead();
        }
        self.office.root().into_iter().for_each(|root| root.handle_time(self.now));
    }

    fn check_lead(&mut self) {
        if self
            .office
            .root()
            .is_some_and(|root| !root.consensus.is_leader() || root.consensus.term() != root.term)
        {
            self.abdicate();
        }
    }

    pub(super) fn abdicate(&mut self) {
        self.office.root().into_iter().for_each(Root::abdicate);
        self.collect();
        self.office.post = match std::mem::take(&mut self.office.post) {
            Post::Root(root) => {
                self.outbox.run(Job::Resign);
                self.office.stood_at = self.now;
                Post::Voter(Box::new(root.consensus))
            }
            post => post,
        };
    }

    pub(super) fn advance_office(&mut self) {
        self.check_lead();
        if let Some(root) = self.office.root() {
            root.advance();
        } else if self.office.is_current() && self.office.claim.is_none() {
            self.stand();
        }
        self.collect();
    }

    fn stand(&mut self) {
        let Office { led_at, stood_at, attempts, open_at, .. } = self.office;
        let consensus = self.office.consensus().expect("it has a seat");
        let Replica { seat, generation, ref catalog, .. } = consensus.replica;
        let turn = catalog.members.voters().filter(|voter| voter.0 <= seat).count() as u32;
        let delay = (STAGGER * (1 << attempts.min(8))).min(self.config.failure_timeout / 8) * turn;
        let is_due = catalog.members.voters().count() == 1 || self.now - stood_at >= delay;
        // With a root and no leader, it has lost its seat and not heard of that.
        if !consensus.is_leader() && led_at.is_none() && is_due && !self.keeper.has_root() {
            consensus.campaign();
            (self.office.stood_at, self.office.attempts) = (self.now, attempts + 1);
        }
        let consensus = self.office.consensus().expect("it has a seat");
        if consensus.is_leader() && self.now >= open_at {
            let (term, cluster) =
                (consensus.term(), self.keeper.state.cluster.expect("a voter has a cluster"));
            self.claim(Claim::Lead(cluster, Reign { generation, term }), Vec::new());
        }
    }

    pub(super) fn claim(&mut self, claim: Claim, survivors: Vec<BufferId>) {
        self.office.claim = Some((claim, survivors));
        self.outbox.run(Job::Open(claim));
    }

    pub(super) fn opened(&mut self, opening: Result<Option<Opening>>) {
        let (claim, survivors) = self.office.claim.take().expect("a claim was running");
        let opening = match opening {
            Ok(Some(opening)) if opening.epoch <= self.office.fenced => {
                self.outbox.run(Job::Resign);
                return;
            }
            Ok(Some(opening)) => opening,
            failed => {
                self.office.open_at = self.now + OPEN_RETRY_PERIOD;
                return failed.err().into_iter().for_each(|error| self.fail_to_start(error));
            }
        };
        let (own, Opening { epoch, contents, .. }) = (self.config.entrant(), &opening);
        let replica = match (claim, self.office.replica()) {
            (Claim::Lead(..), _) => None,
            (Claim::Recover { .. }, Some(replica)) => {
                Some(replica.clone().recover(&own, *epoch, &survivors, contents))
            }
            _ => Some(Replica::found(&own, *epoch, contents)),
        };
        if let Some(replica) = replica {
            self.keeper.enroll(opening.cluster);
            self.reseat(replica);
            self.office.consensus().expect("it has a seat").campaign();
        }
        let holds = |consensus: &Consensus| {
            let reign = Reign { generation: consensus.replica.generation, term: consensus.term() };
            consensus.is_leader() && !matches!(claim, Claim::Lead(_, claimed) if claimed != reign)
        };
        self.office.post = match std::mem::take(&mut self.office.post) {
            Post::Voter(consensus) if holds(&consensus) => {
                (self.office.led_at, self.office.attempts) = (None, 0);
                Post::Root(Box::new(Root::new(
                    self.config.clone(),
                    *consensus,
                    opening,
                    self.now,
                    self.sabotage,
                )))
            }
            post => {
                self.outbox.run(Job::Resign);
                post
            }
        };
    }

    /// Takes over what Raft and the root have to log and to say.
    pub(super) fn collect(&mut self) {
        self.unlogged.extend(self.keeper.unlogged.drain(..).map(Entry::Kept));
        if let Some(root) = self.office.root() {
            self.outbox.actions.append(&mut root.outbox.actions);
        } else if let Some(consensus) = self.office.consensus() {
            consensus.effects.clear();
        }
        let Some((consensus, cluster)) = self.office.consensus().zip(self.keeper.state.cluster) else {
            return;
        };
        self.unlogged.extend(consensus.unlogged.drain(..).map(Entry::Catalog));
        let generation = consensus.replica.generation;
        for message in std::mem::take(&mut consensus.messages) {
            if let Some(to) = self.office.holder_of(message.to) {
                self.outbox.tell(to, Message::Raft { cluster, generation, message: Box::new(message) });
            }
        }
    }
}
