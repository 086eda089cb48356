//! The root's ends of the keepers' lines.

use std::{collections::BTreeMap, time::Duration};

use millpond_model::BufferId;

use super::Root;
use crate::{
    peer::{Entrant, Load, Message, Numbered, Peer, Relief, ToKeeper, ToRoot, View},
    ring::Ring,
};

#[derive(Default)]
pub(super) struct Lines {
    pub all: BTreeMap<BufferId, Line>,
    /// The newest line of each keeper that has had one. An older one would tell of copies that have gone since.
    newest: BTreeMap<BufferId, u64>,
    pub watches: BTreeMap<BufferId, super::members::Watch>,
    /// The members that take new copies, and their ring.
    pub takers: Vec<BufferId>,
    pub ring: Ring,
    /// Until then a member that was declared dead is waited for, if only it has a part of a step.
    pub mourn_until: Duration,
}

pub(super) struct Line {
    id: u64,
    sent: u64,
    received: u64,
    pub entrant: Entrant,
    pub synced: bool,
    pub load: Load,
    /// What the keeper has been told.
    pub view: Option<View>,
    pub relief: Option<Relief>,
    /// The last roll call that it has been asked for, and that it has answered.
    pub called_roll: u64,
    pub rolled: u64,
    pub leave: Leave,
}

/// How far a keeper is on its way out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Leave {
    Staying,
    /// With the newest commit, and the number of drains begun, when it asked.
    Asked(millpond_model::Serial, u64),
    /// Its copies no longer count, and are being replaced.
    Evacuating,
    Dismissed,
}

impl Root {
    pub fn call(&mut self, keeper: BufferId, broken: Option<u64>) {
        if self.waiters.is_none() && !self.stop.is_final {
            let broken = broken.or(self
                .lines
                .newest
                .get(&keeper)
                .copied()
                .filter(|_| !self.lines.all.contains_key(&keeper)));
            self.outbox.tell(keeper, Message::Call { cluster: self.cluster, epoch: self.epoch, broken });
        }
    }

    pub fn handle_keeper(
        &mut self,
        from: BufferId,
        Numbered { line: id, number, message, .. }: Numbered<ToRoot>,
    ) {
        let newest = self.lines.newest.get(&from).copied();
        match (message, self.lines.all.get_mut(&from)) {
            _ if Some(id) < newest || self.stop.is_final => {}
            (ToRoot::Enter(entrant), _) if Some(id) > newest => {
                self.cut_line(from);
                self.lines.newest.insert(from, id);
                let (load, leave) = (Load::default(), Leave::Staying);
                let line = Line {
                    id,
                    sent: 0,
                    received: 1,
                    entrant: *entrant,
                    synced: false,
                    load,
                    view: None,
                    relief: None,
                    called_roll: 0,
                    rolled: 0,
                    leave,
                };
                self.lines.all.insert(from, line);
                self.hear_from(from);
                self.consensus.ping();
            }
            (message, Some(line)) if (line.id, line.received) == (id, number) => {
                line.received += 1;
                self.hear_from(from);
                self.note(from, message);
            }
            _ => {
                self.cut_line(from);
                self.call(from, Some(id));
            }
        }
    }

    /// Handlers only take note: the catalog may not be current.
    fn note(&mut self, from: BufferId, message: ToRoot) {
        match message {
            ToRoot::Enter(_) => {}
            ToRoot::Synced => {
                self.line(from).synced = true;
                self.guests.note_census();
            }
            ToRoot::Load(load) => {
                let line = self.line(from);
                if std::mem::replace(&mut line.load, load).pressure != load.pressure {
                    line.relief = None;
                }
                let view = line.view.unwrap_or_default();
                self.tell(from, ToKeeper::View(view));
            }
            ToRoot::Leaving(leaving) => self.note_leaving(from, leaving),
            ToRoot::Attach { hello, local, greeting } => self.attach(from, *hello, local, greeting),
            ToRoot::Detach(client) | ToRoot::Silent { client, .. } | ToRoot::Request { client, .. }
                if self.guests.home_of(client) != Some(from) => {}
            ToRoot::Detach(client) => self.detach(client),
            ToRoot::Silent { client, silent } => self.guests.set_silent(client, silent),
            ToRoot::Request { client, id, request } => self.accept(client, id, request),
            ToRoot::Vote { tx, rank, client, vote, spoken } => {
                self.take_vote(from, tx, rank, client, vote, spoken)
            }
            ToRoot::Expecting { item, pull } => self.lots.expect(from, item, pull),
            ToRoot::Have(item) => self.lots.have(from, item),
            ToRoot::Lack { tx, record, why } => self.lack(from, &tx, record, why),
            ToRoot::HaveManifest { tx, manifest } => self.lots.have_manifest(from, tx, manifest),
            ToRoot::Checked(tx) => self.lots.checked(from, &tx),
            ToRoot::Probed { member, alive } => {
                self.lines.watches.entry(member).and_modify(|watch| watch.second_opinion = Some(alive));
            }
            ToRoot::Rolled(roll) => self.line(from).rolled = self.line(from).rolled.max(roll),
        }
    }

    pub(super) fn line(&mut self, keeper: BufferId) -> &mut Line {
        self.lines.all.get_mut(&keeper).expect("it has a line")
    }

    /// Forgets all that the keeper has said.
    pub(super) fn cut_line(&mut self, keeper: BufferId) {
        if self.lines.all.remove(&keeper).is_some() {
            self.lots.forget_keeper(keeper);
            self.guests.of(keeper).collect::<Vec<_>>().into_iter().for_each(|client| self.detach(client));
        }
    }

    pub(super) fn tell(&mut self, keeper: BufferId, message: ToKeeper) {
        if let Some(line) = self.lines.all.get_mut(&keeper) {
            let numbered = Numbered { epoch: self.epoch, line: line.id, number: line.sent, message };
            line.sent += 1;
            self.outbox.tell(keeper, Message::Down(numbered));
        }
    }

    pub(super) fn peer(&self, keeper: BufferId) -> Peer {
        self.lines.all[&keeper].entrant.card.peer()
    }

    /// Whether every member has said all that it holds.
    pub(super) fn has_census(&self) -> bool {
        self.catalog()
            .members
            .all
            .keys()
            .all(|member| self.lines.all.get(member).is_some_and(|line| line.synced))
    }

    pub fn abdicate(&mut self) {
        self.jobs.keys().for_each(|&job| self.outbox.output(crate::node::Output::Cancel(job)));
        self.lines
            .all
            .keys()
            .for_each(|&keeper| self.outbox.tell(keeper, Message::Abdicated { epoch: self.epoch }));
    }
}
