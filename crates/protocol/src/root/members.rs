//! Who is a member: joins, seats in Raft, and deaths.
//!
//! The root suspects a member whose link breaks or that falls silent, and asks its neighbour on the ring.
//! Only the catalog's entry makes it dead. One that comes back joins again with whatever its log still has.

use std::time::Duration;

use millpond_model::BufferId;

use super::{Root, lines::Leave};
use crate::{
    catalog::{Command, VOTERS_MAX},
    node::Output,
    peer::{Entrant, ToKeeper, View},
    ring::{self, Ring},
};

/// After a broken link, the time for another process to take over the member's log.
const TAKEOVER_TIME: Duration = Duration::from_millis(250);
const INQUIRY_PERIOD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Watch {
    heard_at: Duration,
    /// Since when no connection to it can be had.
    down_at: Option<Duration>,
    inquired_at: Option<Duration>,
    /// Whether its neighbour can reach it.
    pub second_opinion: Option<bool>,
}

impl Root {
    pub(super) fn hear_from(&mut self, keeper: BufferId) {
        self.lines.watches.insert(keeper, Watch { heard_at: self.now, ..Watch::default() });
    }

    pub fn handle_link_down(&mut self, peer: BufferId) {
        self.cut_line(peer);
        self.lines.watches.entry(peer).and_modify(|watch| _ = watch.down_at.get_or_insert(self.now));
    }

    pub(super) fn is_suspect(&self, member: BufferId) -> bool {
        let is_quiet = |watch: &Watch| self.now - watch.heard_at > self.config.failure_timeout / 2;
        !self.lines.all.contains_key(&member) || self.lines.watches.get(&member).is_none_or(is_quiet)
    }

    fn neighbour_of(&self, member: BufferId) -> Option<BufferId> {
        let mut others = self.lines.ring.chain(ring::point_of(member));
        others.find(|&other| other != member && other != self.config.card.buffer)
    }

    fn is_dead(&self, member: BufferId) -> bool {
        let Some(watch) = self.lines.watches.get(&member).filter(|_| member != self.config.card.buffer)
        else {
            return false;
        };
        let (limit, silence) = (self.config.failure_timeout, self.now - watch.heard_at);
        let is_down = watch.down_at.is_some_and(|at| self.now - at > TAKEOVER_TIME.min(limit / 2));
        match watch.second_opinion {
            // It lives, but a member that the root cannot reach holds everything up.
            Some(true) => silence / 2 > limit,
            Some(false) => is_down || silence > limit,
            None => silence > limit || (is_down && self.neighbour_of(member).is_none()),
        }
    }

    pub(super) fn watch_members(&mut self) {
        if self.waiters.is_some() {
            return;
        }
        let members = &self.consensus.replica.catalog.members.all;
        self.lines
            .watches
            .retain(|keeper, _| members.contains_key(keeper) || self.lines.all.contains_key(keeper));
        for &member in members.keys() {
            self.lines.watches.entry(member).or_insert(Watch { heard_at: self.now, ..Watch::default() });
        }
        let suspects = self.lines.watches.keys().copied().filter(|&keeper| self.is_suspect(keeper));
        for suspect in suspects.collect::<Vec<_>>() {
            let watch = self.lines.watches.get_mut(&suspect).expect("it is watched");
            if watch.inquired_at.is_some_and(|at| self.now - at < INQUIRY_PERIOD) {
                continue;
            }
            watch.inquired_at = Some(self.now);
            if !self.catalog().members.all.contains_key(&suspect) {
                self.cut_line(suspect);
                continue;
            }
            self.call(suspect, None);
            self.neighbour_of(suspect)
                .into_iter()
                .for_each(|neighbour| self.tell(neighbour, ToKeeper::Probe(suspect)));
        }
    }

    /// It needs only a majority, so that a dead voter cannot hold up its own dismissal.
    pub(super) fn govern(&mut self) -> Option<()> {
        while let Some(command) = self.next_change() {
            self.propose(command);
            self.consensus.is_applied().then_some(())?;
        }
        let members = &self.consensus.replica.catalog.members;
        let view = |keeper| View {
            listed: members.all.contains_key(&keeper),
            company: members.all.len() > 1,
            seat: members.seat_of(keeper),
        };
        let news =
            self.lines.all.iter().filter(|(keeper, line)| line.synced && line.view != Some(view(**keeper)));
        for (keeper, view) in news.map(|(&keeper, _)| (keeper, view(keeper))).collect::<Vec<_>>() {
            self.line(keeper).view = Some(view);
            self.tell(keeper, ToKeeper::View(view));
            self.stirred = true;
        }
        let takers: Vec<_> = self.staying().filter(|&member| !self.is_suspect(member)).collect();
        if takers != self.lines.takers {
            (self.lines.ring, self.lines.takers) = (Ring::new(takers.iter().copied()), takers);
            self.lots.touch_all(self.now);
        }
        self.remind_leavers();
        self.lay_tree();
        Some(())
    }

    fn next_change(&mut self) -> Option<Command> {
        let members = &self.catalog().members;
        if let Some((&member, known)) = members.all.iter().find(|(member, _)| self.is_dead(**member)) {
            let (name, left) = (&known.name, members.all.len() - 1);
            let fewer = if left < members.copies() {
                format!(", and so with fewer than {} copies", members.copies())
            } else {
                String::new()
            };
            self.outbox.output(Output::Warn(format!(
                "the server on node {name} is taken for dead; going on with {left}{fewer}"
            )));
            self.cut_line(member);
            self.lines.mourn_until = self.now + self.config.failure_timeout;
            self.guests.note_census();
            self.lots.touch_all(self.now);
            return Some(Command::Dismiss { member, dead: true });
        }
        let lines = self.lines.all.values().filter(|line| line.synced && line.leave != Leave::Dismissed);
        let is_welcome =
            |entrant: &&Entrant| !entrant.card.standby || members.invited.contains(&entrant.card.buffer);
        let new =
            lines.map(|line| &line.entrant).filter(is_welcome).filter(|entrant| !members.knows(entrant));
        let new: Vec<_> = new.cloned().collect();
        if !new.is_empty() {
            return Some(Command::Enlist(new));
        }
        // A new voter that never answers would cost a small group its majority.
        let is_fit = |&member: &BufferId| {
            members.seat_of(member).is_none()
                && !self.is_suspect(member)
                && self.lines.all[&member].view.is_some_and(|view| view.listed)
        };
        (members.voters().count() < VOTERS_MAX).then(|| self.staying().find(is_fit))?.map(Command::Seat)
    }

    /// The members whose copies count.
    pub(super) fn staying(&self) -> impl Iterator<Item = BufferId> {
        self.catalog().members.all.keys().copied().filter(|&member| self.stays(member))
    }

    pub(super) fn stays(&self, keeper: BufferId) -> bool {
        self.catalog().members.all.contains_key(&keeper)
            && self
                .lines
                .all
                .get(&keeper)
                .is_none_or(|line| matches!(line.leave, Leave::Staying | Leave::Asked(..) | Leave::Vetting))
    }

    pub(super) fn is_mourning(&self) -> bool {
        self.now < self.lines.mourn_until
    }
}
