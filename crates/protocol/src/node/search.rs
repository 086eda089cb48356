//! What a server does while it has no root: look for one in the directory, found a cluster if there is none,
//! and recover one that has lost its majority.

use std::{collections::BTreeMap, time::Duration};

use millpond_model::{BufferId, ClusterId, Error, Result, error};

use super::{Claim, Ending, Job, Node, Output, Survey};
use crate::{
    journal::{Card, EpochState},
    peer::{Message, Standing},
};

const SURVEY_PERIOD_MIN: Duration = Duration::from_millis(10);
const SURVEY_PERIOD_MAX: Duration = Duration::from_millis(250);

/// An answer to a poll. `None` if the server could not be reached.
type Poll = Option<Option<(ClusterId, Standing)>>;

#[derive(Default)]
pub(super) struct Search {
    surveying: bool,
    survey_at: Duration,
    /// It has seen to its card since it last got a root.
    posted: bool,
    /// The last survey did not show its cluster.
    doubted: bool,
    watch: Option<Watch>,
    /// With the time of each answer.
    polls: BTreeMap<BufferId, (Duration, Poll)>,
    /// When it last lost a server that had answered.
    lost_at: Duration,
    /// The epoch that it would win, and when it began to ask the others since the last had ended. An earlier answer or
    /// silence says nothing of what they have now.
    polled_at: Option<(u64, Duration)>,
    urged_at: Option<Duration>,
}

impl Search {
    pub fn lose_link(&mut self, peer: BufferId, now: Duration) {
        if self.polls.insert(peer, (now, None)).is_some_and(|last| last.1.is_some()) {
            self.lost_at = now;
        }
    }
}

/// A root's heartbeat, on this server's own clock.
struct Watch {
    epoch: u64,
    since: Duration,
    heartbeat: u64,
    changed_at: Duration,
}

impl Node {
    pub(super) fn search(&mut self) {
        let search = &mut self.search;
        if self.keeper.has_root() {
            (search.watch, search.polled_at, search.urged_at, search.survey_at) =
                (None, None, None, self.now);
        }
        // Whoever founds a cluster clears the cards away, and may take that of a server that is just arriving.
        let is_due = match self.keeper.has_root() {
            true => !search.posted && !self.office.is_claiming(),
            false => self.now >= search.survey_at && !self.office.is_claiming() && !self.keeper.has_line(),
        };
        if is_due && !search.surveying {
            (search.surveying, search.posted) = (true, self.keeper.has_root());
            self.outbox.run(Job::Survey { standby: self.keeper.is_standby() });
        }
    }

    pub(super) fn surveyed(&mut self, survey: Result<Survey>) {
        self.search.surveying = false;
        self.search.survey_at =
            self.now + (self.keeper.rootless_time() / 4).clamp(SURVEY_PERIOD_MIN, SURVEY_PERIOD_MAX);
        if self.keeper.has_line() || self.office.is_claiming() {
            return;
        }
        let Survey { epoch, mark, cards } = match survey {
            Ok(survey) => survey,
            Err(error) => return self.fail_to_start(error),
        };
        self.book.extend(cards.iter().map(|card| (card.buffer, card.address)));
        let (own, marked) = (self.keeper.state.cluster, mark.as_ref().map(|mark| mark.cluster));
        if self.keeper.is_standby() && own != marked && own.is_some() {
            return self.keeper.end(Ending::Retire);
        } else if self.keeper.is_standby() && marked.is_none() {
            return self
                .give_up(error!(Unavailable, "a standby needs servers to stand by; start those first"));
        }
        let has_ended = own.is_some() && own != marked && epoch.is_some();
        let is_needless = self.keeper.is_evacuated() || (marked.is_none() && self.keeper.state.is_empty());
        if has_ended && self.search.doubted && self.keeper.is_leaving() && is_needless {
            // The root that let it go has ended before it could say so.
            return self.keeper.end(Ending::Retire);
        }
        // A survey that began before this server joined may not show its cluster yet.
        if own.is_some() && own != marked && std::mem::replace(&mut self.search.doubted, true) {
            let folder = self.config.card.folder.display();
            let error = error!(
                Unavailable,
                "the directory was removed, or other servers have taken it over; what was not drained stays in {folder}"
            );
            self.outbox.output(Output::Warn(format!("a server stops: {error}")));
            return self.keeper.end(Ending::Keep(Err(error)));
        } else if own.is_some() && own != marked {
            return self.search.survey_at = self.now;
        }
        self.search.doubted = false;
        self.office.generation = self.office.generation.max(mark.map_or(0, |mark| mark.generation));
        let next = epoch.as_ref().map_or(1, |epoch| epoch.number + 1);
        if epoch.is_some_and(|epoch| self.may_have_root(&epoch)) || self.keeper.is_standby() {
            return self.search.polled_at = None;
        }
        match marked {
            None => self.claim(Claim::Found { epoch: next }, Vec::new()),
            Some(cluster) => self.consider_recovery(cluster, next, &cards),
        }
    }

    fn may_have_root(&mut self, EpochState { number, contact, heartbeat, ended }: &EpochState) -> bool {
        let root = contact.as_ref().map(|contact| &contact.card);
        if *ended || root.is_some_and(|root| root.buffer == self.config.card.buffer) {
            return false;
        }
        if let Some(root) = root {
            self.book.entry(root.buffer).or_insert(root.address);
            self.outbox.tell(root.buffer, Message::Seek);
        }
        self.search.watch.take_if(|watch| watch.epoch != *number);
        let fresh = Watch { epoch: *number, since: self.now, heartbeat: *heartbeat, changed_at: self.now };
        let watch = self.search.watch.get_or_insert(fresh);
        if std::mem::replace(&mut watch.heartbeat, *heartbeat) != *heartbeat {
            watch.changed_at = self.now;
        }
        let (patience, beaten_for, changed_at) =
            (self.config.heartbeat_patience(), watch.changed_at - watch.since, watch.changed_at);
        if beaten_for > patience && !self.keeper.ever_had_root() {
            let describe = |card @ Card { pid, uid, address, .. }: &Card| {
                let address = address.map_or("no address".to_owned(), |address| address.to_string());
                format!("process {pid} of user {uid} on node {}, at {address}", card.name())
            };
            self.give_up(error!(
                Unavailable,
                "the store is served by {}, which cannot be reached from here; its servers must be one user's, and \
                 need the setting listen to span hosts; or open it with mode \"r\" to read what has drained",
                root.map_or("a server that gives no address".to_owned(), describe)
            ));
        }
        self.now - changed_at <= patience
    }

    /// No root lives. The server with the newest catalog goes on, if somebody wants that and no election will do.
    fn consider_recovery(&mut self, cluster: ClusterId, epoch: u64, others: &[Card]) {
        let (limit, now) = (self.config.failure_timeout, self.now);
        self.search.polled_at.take_if(|polled| polled.0 != epoch);
        let (_, since) = *self.search.polled_at.get_or_insert((epoch, now));
        let poll_of = |card: &Card| {
            self.search.polls.get(&card.buffer).filter(|poll| poll.0 >= since).map(|poll| poll.1)
        };
        let polls: Vec<_> = others.iter().map(|card| (card.buffer, poll_of(card))).collect();
        let answered: Vec<_> = polls.iter().filter_map(|&(buffer, poll)| Some((buffer, poll??))).collect();

        // A server that has just started stands for a new run, but other nodes may be slower to start theirs.
        let starting = !self.keeper.ever_had_root() && (answered.len() == others.len() || now > limit);
        let urge = starting || self.keeper.greetings().any(|hello| hello.recover);
        others.iter().for_each(|card| self.outbox.tell(card.buffer, Message::Poll { urge }));
        let urged = urge || self.search.urged_at.is_some_and(|at| now - at < limit / 2);
        let complete = polls.iter().all(|poll| poll.1.is_some()) || now - since > limit / 2;
        // One that refuses connections may be starting again, and is worth a wait if it could have the last copy.
        let may_gain = answered.len() < others.len()
            && now - since.max(self.search.lost_at) <= limit / 2
            && !self.can_do_with(|member| answered.iter().any(|other| other.0 == member));

        let own = self.config.card.buffer;
        let voters: Vec<_> =
            self.office.replica().iter().flat_map(|replica| replica.catalog.members.voters()).collect();
        let present = voters.iter().filter(|voter| {
            voter.1 == own || answered.iter().any(|other| other.0 == voter.1 && other.1.is_some())
        });
        let electing = self.office.is_current() && present.count() > voters.len() / 2 && now - since < limit;
        if !urged || !complete || may_gain || electing {
            return;
        }
        let standings = answered.iter().copied().chain([(own, self.standing())]);
        let best = standings
            .filter_map(|(buffer, standing)| Some((standing.filter(|of| of.0 == cluster)?.1, buffer)))
            .max();
        match best {
            Some((_, best)) if best != own => {}
            Some(_) => {
                self.claim(Claim::Recover { epoch, cluster }, answered.iter().map(|other| other.0).collect())
            }
            None => self.claim(Claim::Found { epoch }, Vec::new()),
        }
    }

    /// Whether this server and those that are there have a copy of everything, as far as its catalog knows.
    fn can_do_with(&self, is_there: impl Fn(BufferId) -> bool) -> bool {
        self.standing().and(self.office.replica()).is_some_and(|replica| {
            let members = &replica.catalog.members;
            let absent = members.all.keys().filter(|&&own| own != self.config.card.buffer && !is_there(own));
            absent.count() < members.copies().min(members.all.len())
        })
    }

    fn standing(&self) -> Option<(ClusterId, Standing)> {
        self.keeper.state.cluster.zip(self.office.replica()?.standing())
    }

    pub(super) fn answer_poll(&mut self, from: BufferId, urge: bool) {
        if urge {
            self.search.urged_at = Some(self.now);
        }
        self.outbox.tell(from, Message::Polled(self.standing()));
    }

    pub(super) fn polled(&mut self, from: BufferId, standing: Option<(ClusterId, Standing)>) {
        self.search.polls.insert(from, (self.now, Some(standing)));
    }

    /// The directory cannot be used. A server that has a log to save tries for a while, and one that has served, for ever.
    pub(super) fn fail_to_start(&mut self, error: Error) {
        let is_hopeless = self.keeper.state.cluster.is_none() || self.now > self.config.failure_timeout / 4;
        if is_hopeless && !self.keeper.ever_had_root() {
            self.give_up(error);
        }
    }

    fn give_up(&mut self, error: Error) {
        self.keeper.end(Ending::Keep(Err(error.clone())));
        self.keeper.refuse_greetings(&error);
    }
}
