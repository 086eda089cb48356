//! The keeper's end of its line to the root.

use std::{collections::BTreeSet, time::Duration};

use millpond_model::{BufferId, Error, error};

use super::{Condition, Entry, Keeper, Purpose};
use crate::{
    line::{Inflow, Packet},
    message::ToClient,
    node::{Ending, Job, Output},
    peer::{Message, Pressure, ToKeeper, ToRoot, View},
};

#[derive(Default)]
pub(super) struct Link {
    line: Option<Line>,
    lines_made: u64,
    /// No earlier epoch's root is obeyed.
    epoch: u64,
    /// The last that a root gave.
    pub view: View,
    pub ever_rooted: bool,
    rooted_at: Duration,
    /// What clients have been told.
    pub adrift: Option<Error>,
    /// The last root that listed it has said that nothing depends on its log.
    evacuated: bool,
    /// Members that the root has asked about.
    probes: BTreeSet<BufferId>,
}

struct Line {
    root: BufferId,
    id: u64,
    sent: u64,
    inflow: Inflow<ToKeeper>,
    heard_at: Duration,
    listed: bool,
    /// What the root has been told, and when.
    leaving: bool,
    load: Option<(Duration, Pressure)>,
}

impl Keeper {
    pub fn has_line(&self) -> bool {
        self.link.line.is_some()
    }

    /// Whether it has a line to a root that lists it.
    pub fn has_root(&self) -> bool {
        self.link.line.as_ref().is_some_and(|line| line.listed)
    }

    /// That root, and its epoch.
    pub fn root(&self) -> Option<(BufferId, u64)> {
        self.link.line.as_ref().filter(|line| line.listed).map(|line| (line.root, self.link.epoch))
    }

    pub fn is_standby(&self) -> bool {
        self.config.card.standby && !self.link.ever_rooted
    }

    pub fn is_evacuated(&self) -> bool {
        self.link.evacuated
    }

    pub fn ever_had_root(&self) -> bool {
        self.link.ever_rooted
    }

    /// For how long it has had none.
    pub fn rootless_time(&self) -> Duration {
        if self.has_root() { Duration::ZERO } else { self.now - self.link.rooted_at }
    }

    pub fn handle_peer(&mut self, from: BufferId, message: Message) {
        self.stirred = true;
        let current = self.link.line.as_ref().filter(|line| line.root == from).map(|line| line.id);
        match message {
            Message::Call { cluster, epoch, broken } => {
                let is_due = epoch > self.link.epoch
                    || (epoch == self.link.epoch && (current.is_none() || current == broken));
                if is_due && self.state.cluster.is_none_or(|own| own == cluster) {
                    self.enroll(cluster);
                    self.link.epoch = epoch;
                    self.enter(from);
                }
            }
            Message::Abdicated { epoch } if current.is_some() && epoch == self.link.epoch => self.cut_line(),
            Message::Down(packet) if current == Some(packet.line) => {
                let line = self.link.line.as_mut().expect("it is current");
                let path = line.inflow.path.clone();
                let Some(messages) = line.inflow.take(packet, self.now) else { return self.enter(from) };
                line.heard_at = self.now;
                // A gap then shows the root whether the old path lost anything.
                line.load.take_if(|_| path != line.inflow.path);
                for message in messages {
                    if self.has_line() && !self.ended {
                        self.obey(message);
                    }
                }
            }
            Message::Ping => self.outbox.tell(from, Message::Pong),
            Message::Pong => self.probed(from, true),
            _ => {}
        }
    }

    pub fn handle_link_down(&mut self, peer: BufferId) {
        if self.link.line.as_ref().is_some_and(|line| line.root == peer) {
            self.cut_line();
        }
        self.probed(peer, false);
    }

    fn probed(&mut self, member: BufferId, alive: bool) {
        if self.link.probes.remove(&member) {
            self.tell_root(ToRoot::Probed { member, alive });
        }
    }

    fn cut_line(&mut self) {
        if self.has_root() {
            self.link.rooted_at = self.now;
        }
        self.link.line = None;
        self.link.probes.clear();
        self.tiers.relief = None;
        self.intakes.forget_queued();
        self.stirred = true;
    }

    fn enter(&mut self, root: BufferId) {
        self.cut_line();
        self.link.lines_made += 1;
        let (id, heard_at) = (self.state.starts << 32 | self.link.lines_made, self.now);
        self.link.line = Some(Line {
            root,
            id,
            sent: 0,
            inflow: Inflow::default(),
            heard_at,
            listed: false,
            leaving: false,
            load: None,
        });
        let mut entrant = self.config.entrant();
        entrant.card.standby = self.is_standby();
        let mut messages = vec![ToRoot::Enter(Box::new(entrant))];
        for record in self.state.records.values() {
            match record.condition {
                _ if record.is_whole() => messages.push(ToRoot::Have(record.item.clone())),
                Condition::Held | Condition::Incoming => {
                    messages.push(ToRoot::Expecting { item: record.item.clone(), pull: false })
                }
                Condition::Dropped | Condition::Spoiled => {}
            }
        }
        for (tx, manifest) in &self.state.manifests {
            messages.push(ToRoot::HaveManifest(tx.clone(), manifest.clone()));
        }
        for ((tx, client), (rank, vote)) in &self.state.votes {
            let spoken = self.guests.connected.get(client).is_some_and(|guest| guest.votes.contains_key(tx));
            messages.push(ToRoot::Vote {
                tx: tx.clone(),
                rank: *rank,
                client: *client,
                vote: vote.clone(),
                spoken,
            });
        }
        messages.into_iter().for_each(|message| self.tell_root(message));
        self.state
            .clients
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|client| self.attach(client));
        self.report_state();
        self.tell_root(ToRoot::Synced);
    }

    /// Without a line it is not needed, since the next begins with the whole state.
    pub fn tell_root(&mut self, message: ToRoot) {
        if let Some(line) = &mut self.link.line {
            let (number, path) = (line.sent, line.inflow.path.clone());
            let bytes = if line.root == self.state.buffer { 0 } else { message.bytes() };
            line.sent += 1;
            let packet = Packet {
                epoch: self.link.epoch,
                line: line.id,
                number,
                path,
                bytes,
                messages: vec![message],
            };
            self.outbox.tell(line.root, Message::Up(packet));
        }
    }

    pub(super) fn report_state(&mut self) {
        let (leaving, pressure, period) =
            (self.is_leaving(), self.pressure(), self.config.heartbeat_period());
        let Some(line) = &mut self.link.line else { return };
        let turned = std::mem::replace(&mut line.leaving, leaving) != leaving;
        if line.load.is_none_or(|(at, told)| self.now - at >= period || told != pressure) {
            line.load = Some((self.now, pressure));
            self.tiers.relief.take_if(|_| pressure == Pressure::None);
            self.tell_root(ToRoot::Load(self.load()));
        }
        if turned {
            self.tell_root(ToRoot::Leaving(leaving));
        }
    }

    pub(super) fn watch_line(&mut self) {
        let limit = self.config.failure_timeout;
        if self.link.line.as_ref().is_some_and(|line| self.now - line.heard_at > limit / 2) {
            self.cut_line();
        }
        if let Some(line) = self.link.line.as_ref().filter(|line| line.inflow.is_broken(self.now, limit)) {
            self.enter(line.root);
        }
        if self.is_standby() {
            return;
        }
        // A new server may have to wait out a dead root's heartbeat, and then recover.
        let patience =
            if self.link.ever_rooted { limit } else { self.config.heartbeat_patience().saturating_mul(3) };
        if self.link.adrift.is_none() && self.rootless_time() > patience {
            let error = error!(
                Unavailable,
                "the server on node {} has long reached no majority of the store's servers, so the outcome is not \
                 known; start the others again, or run `millpond recover` to go on without them",
                self.config.card.name()
            );
            self.link.adrift = Some(error.clone());
            self.tell_guests(&ToClient::Adrift(Some(error)));
        }
        if let Some(error) =
            self.link.adrift.clone().filter(|_| self.is_leaving() && self.greetings().next().is_none())
        {
            self.end(Ending::Keep(Err(error)));
        }
    }

    fn obey(&mut self, message: ToKeeper) {
        match message {
            ToKeeper::View(view) => self.take_view(view),
            ToKeeper::Admitted { client, visit, result } => self.admitted(client, visit, result),
            ToKeeper::Disown { client, visit } => self.disown(client, visit),
            ToKeeper::Client(client, message) => self.relay(client, message),
            ToKeeper::Decided { tx, client, result } => self.decided(tx, client, result),
            ToKeeper::Witness { tx, rank, client, vote } => {
                self.log(Entry::Voted { tx: tx.clone(), rank, client, vote: vote.clone() });
                self.tell_root(ToRoot::Vote { tx, rank, client, vote, spoken: false });
            }
            ToKeeper::Copy(order) => self.order_intake(order),
            ToKeeper::Store { tx, manifest } => {
                let edition = manifest.edition();
                self.log(Entry::Manifest(tx.clone(), Some(manifest)));
                self.tell_root(ToRoot::Stored(tx, edition));
            }
            ToKeeper::Drop { records, manifest } => {
                records.into_iter().for_each(|record| self.drop_record(record));
                manifest.into_iter().for_each(|tx| self.log(Entry::Manifest(tx, None)));
            }
            ToKeeper::Check { tx, records } => self.check(Some(tx), records),
            ToKeeper::Relief(relief) => self.tiers.relief = Some(relief),
            ToKeeper::Probe(member) => {
                self.link.probes.insert(member);
                self.outbox.tell(member, Message::Ping);
            }
            ToKeeper::Roll(roll) => _ = self.run(Job::RollCall, Purpose::RollCall(roll), Vec::new()),
            ToKeeper::Orders(orders) => self.outbox.output(Output::Orders(orders)),
            ToKeeper::Leave => self.leave(),
            ToKeeper::Evacuated => self.link.evacuated = true,
            // A keeper has arrived meanwhile, so it joins again.
            ToKeeper::End(Ending::Retire) if !self.is_leaving() => self.cut_line(),
            ToKeeper::End(ending) => self.end(ending),
        }
    }

    fn take_view(&mut self, view: View) {
        let line = self.link.line.as_mut().expect("a view comes on a line");
        self.link.evacuated &= line.listed || !view.listed;
        if std::mem::replace(&mut line.listed, view.listed) || view.listed {
            self.link.rooted_at = self.now;
        }
        if !view.listed {
            return;
        }
        self.link.ever_rooted = true;
        if self.link.adrift.take().is_some() {
            self.tell_guests(&ToClient::Adrift(None));
        }
        if std::mem::replace(&mut self.link.view, view).company != view.company {
            self.tell_guests(&ToClient::Company(view.company));
        }
    }
}
