//! The root's ends of the keepers' lines.

use std::{collections::BTreeMap, time::Duration};

use millpond_model::BufferId;

use super::Root;
use crate::{
    line::{Inflow, Packet, Path},
    peer::{Entrant, Load, Message, Peer, Relief, ToKeeper, ToRoot, View},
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
    /// The keepers in the tree, level by level, and until when others are kept out of it.
    pub tree: Vec<BufferId>,
    pub outside_until: BTreeMap<BufferId, Duration>,
    /// Until then a member that was declared dead is waited for, if only it has a part of a step.
    pub mourn_until: Duration,
}

pub(super) struct Line {
    id: u64,
    sent: u64,
    pub inflow: Inflow<ToRoot>,
    pub path: Path,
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
    pub trade: super::tables::Trade,
}

/// How far a keeper is on its way out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Leave {
    Staying,
    /// With the newest commit, and the number of drains begun, when it asked.
    Asked(millpond_model::Serial, u64),
    /// The copies that are to stay are being read through, since no new one will take the place of its own.
    Vetting,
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

    pub fn handle_keeper(&mut self, from: BufferId, packet: Packet<ToRoot>) {
        let (id, newest) = (packet.line, self.lines.newest.get(&from).copied());
        if Some(id) < newest || self.stop.is_final {
            return;
        }
        if let Some(ToRoot::Enter(entrant)) = packet.messages.first().filter(|_| Some(id) > newest) {
            self.cut_line(from);
            self.lines.newest.insert(from, id);
            let line = Line {
                id,
                sent: 0,
                inflow: Inflow::default(),
                path: Path::default(),
                entrant: Entrant::clone(entrant),
                synced: false,
                load: Load::default(),
                view: None,
                relief: None,
                called_roll: 0,
                rolled: 0,
                leave: Leave::Staying,
                trade: Default::default(),
            };
            self.lines.all.insert(from, line);
            self.consensus.ping();
        }
        let line = self.lines.all.get_mut(&from).filter(|line| line.id == id);
        let Some(messages) = line.and_then(|line| line.inflow.take(packet, self.now)) else {
            return self.break_line(from, id);
        };
        self.hear_from(from);
        messages.into_iter().for_each(|message| self.note(from, message));
    }

    fn break_line(&mut self, keeper: BufferId, id: u64) {
        self.cut_line(keeper);
        self.call(keeper, Some(id));
    }

    pub(super) fn watch_gaps(&mut self) {
        let broken = self
            .lines
            .all
            .iter()
            .filter(|(_, line)| line.inflow.is_broken(self.now, self.config.failure_timeout));
        for (keeper, id) in broken.map(|(&keeper, line)| (keeper, line.id)).collect::<Vec<_>>() {
            self.break_line(keeper, id);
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
            ToRoot::Leaving(leaving) => {
                self.stop.unaware.remove(&from);
                self.note_leaving(from, leaving);
            }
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
            ToRoot::HaveManifest(tx, manifest) => self.lots.have_manifest(from, tx, manifest),
            ToRoot::Stored(tx, edition) => self.lots.stored(from, &tx, edition),
            ToRoot::Checked(tx) => self.lots.checked(from, &tx),
            ToRoot::Probed { member, alive } => {
                self.lines.watches.entry(member).and_modify(|watch| watch.second_opinion = Some(alive));
            }
            ToRoot::Stock(stock) => self.take_table_stock(from, stock),
            ToRoot::Rolled(roll) => self.line(from).rolled = self.line(from).rolled.max(roll),
        }
    }

    pub(super) fn line(&mut self, keeper: BufferId) -> &mut Line {
        self.lines.all.get_mut(&keeper).expect("it has a line")
    }

    /// Forgets all that the keeper has said.
    pub(super) fn cut_line(&mut self, keeper: BufferId) {
        if let Some(line) = self.lines.all.remove(&keeper) {
            if !line.path.is_empty() || !line.inflow.path.is_empty() {
                self.lines
                    .outside_until
                    .insert(keeper, self.now + self.config.failure_timeout.saturating_mul(4));
            }
            self.lots.forget_keeper(keeper);
            self.guests.of(keeper).collect::<Vec<_>>().into_iter().for_each(|client| self.detach(client));
        }
    }

    pub(super) fn tell(&mut self, keeper: BufferId, message: ToKeeper) {
        if let Some(line) = self.lines.all.get_mut(&keeper) {
            let (number, path, bytes) = (
                line.sent,
                line.path.clone(),
                if keeper == self.config.card.buffer { 0 } else { message.bytes() },
            );
            line.sent += 1;
            let packet =
                Packet { epoch: self.epoch, line: line.id, number, path, bytes, messages: vec![message] };
            self.outbox.tell(keeper, Message::Down(packet));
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
