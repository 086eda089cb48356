//! Closing and leaving. A server leaves its log behind unless the directory or other servers hold all of it.
//!
//! While some stay, one that leaves has its copies replaced first. When all leave, everything drains, and they
//! go one by one, the root last.

use std::collections::BTreeSet;

use millpond_model::{BufferId, ClientId, Result, Serial, bail};

use super::{
    Root,
    lines::Leave,
    lots::Lot,
    requests::{Served, Waiting},
};
use crate::{
    catalog::{Command, TxKey},
    message::{Answer, Role},
    node::Ending,
    peer::ToKeeper,
};

#[derive(Default)]
pub(super) struct Stop {
    /// The client of `millpond down`.
    pub asker: Option<ClientId>,
    /// The servers that it is to stop, and that have not said that they are leaving. A line may lose the word.
    pub unaware: BTreeSet<BufferId>,
    /// The newest commit, and how many drains had begun, when the last member asked to leave. With whether
    /// a successor was then to come.
    since: Option<(Serial, u64, bool)>,
    pub is_final: bool,
}

impl Root {
    /// For an embedded server this is undone by a keeper that arrives in time.
    pub(super) fn is_stopping(&self) -> bool {
        self.catalog()
            .members
            .all
            .keys()
            .all(|member| self.lines.all.get(member).is_some_and(|line| line.leave != Leave::Staying))
    }

    /// Whether a client will take over the log once the servers have stopped.
    fn has_successor(&self) -> bool {
        self.open_clients(Role::Keeper).any(|client| self.guests.home_of(client).is_some())
    }

    /// The servers stop, and the only clients that could take over come by the network. Those may start afresh on
    /// another node, so nothing more commits, and all that has committed drains.
    pub(super) fn is_left_to_strangers(&self) -> bool {
        let is_local =
            |client| self.catalog().roster.clients[&client].local && self.guests.home_of(client).is_some();
        self.is_stopping() && self.has_successor() && !self.open_clients(Role::Keeper).any(is_local)
    }

    /// The servers stop for good, so they hold no step for anyone.
    pub(super) fn is_dissolving(&self) -> bool {
        self.is_stopping() && !self.has_successor()
    }

    pub(super) fn note_leaving(&mut self, keeper: BufferId, leaving: bool) {
        let asked = Leave::Asked(self.catalog().serial, self.drain.begun);
        let line = self.line(keeper);
        if leaving != (line.leave != Leave::Staying) {
            line.leave = if leaving { asked } else { Leave::Staying };
            self.drain.hurry();
        }
    }

    pub(super) fn ask_stop(&mut self, client: ClientId) -> Result<Answer> {
        let is_dedicated = |id: &&_| self.lines.all.get(id).is_none_or(|line| !line.entrant.card.embedded);
        let known = self.catalog().members.all.keys().chain(self.lines.all.keys());
        let dedicated: BTreeSet<_> = known.filter(is_dedicated).copied().collect();
        if dedicated.is_empty() {
            let pid = self.config.card.pid;
            bail!(Conflict, "the server is embedded in process {pid}, and stops when its last writer closes");
        }
        (self.stop.asker, self.stop.unaware) = (Some(client), dedicated);
        self.remind_leavers();
        Ok(Answer::Done)
    }

    /// Asks those to leave that are to, and whose lines do not show it.
    pub(super) fn remind_leavers(&mut self) {
        let (members, lines) = (&self.consensus.replica.catalog.members, &self.lines.all);
        self.stop.unaware.retain(|id| members.all.contains_key(id) || lines.contains_key(id));
        let stays = |id: &&BufferId| lines.get(id).is_some_and(|line| line.leave == Leave::Staying);
        let stopped = self.stop.unaware.iter().filter(stays).filter(|id| !lines[id].entrant.card.embedded);
        for keeper in members.retiring.iter().filter(stays).chain(stopped).copied().collect::<Vec<_>>() {
            self.note_leaving(keeper, true);
            self.tell(keeper, ToKeeper::Leave);
        }
    }

    pub(super) fn close(&mut self, position: usize, clean: bool) -> Served {
        let Waiting { client, .. } = self.waiting[position];
        let known = &self.catalog().roster.clients[&client];
        let (role, home) = (known.role, known.home);
        if !known.closed {
            self.propose(Command::Close { client, clean })?;
        }
        self.let_all_go(client);
        let embedded = self.lines.all.get(&home).is_some_and(|line| line.entrant.card.embedded);
        // With no keeper left, the home stops, and holds the answer until then.
        let is_last_writer = role == Role::Writer && self.open_clients(Role::Writer).next().is_none();
        if embedded && is_last_writer && self.open_clients(Role::Keeper).next().is_some() {
            self.await_drain(position, None)
        } else {
            Some(Ok(Answer::Done))
        }
    }

    pub(super) fn wind_down(&mut self) -> Option<()> {
        let dismissed = self.lines.all.iter().filter(|(_, line)| line.leave == Leave::Dismissed);
        for keeper in dismissed.map(|(&keeper, _)| keeper).collect::<Vec<_>>() {
            self.tell(keeper, ToKeeper::End(Ending::Retire));
            self.cut_line(keeper);
        }
        if self.is_stopping() {
            return self.stop_all();
        }
        self.stop.since = None;
        let members = &self.catalog().members.all;
        let leavers = self
            .lines
            .all
            .iter()
            .filter(|(id, line)| line.leave != Leave::Staying && members.contains_key(id));
        for keeper in leavers.map(|(&keeper, _)| keeper).collect::<Vec<_>>() {
            let line = &self.lines.all[&keeper];
            match line.leave {
                // The nodes of a job are about to end, so their data had better be in the directory than on the last.
                Leave::Asked(serial, begun)
                    if line.entrant.card.embedded
                        && !self.has_all_reached(serial)
                        && self.drain.failure_after(begun).is_none() => {}
                Leave::Asked(..) => self.vet(keeper),
                Leave::Vetting if self.undrained_lots().any(|(_, lot)| !lot.checking.is_empty()) => {}
                Leave::Vetting => (self.line(keeper).leave, self.stirred) = (Leave::Evacuating, true),
                _ if keeper == self.config.card.buffer => return self.hand_over(),
                _ if self.is_evacuated(keeper) => return self.dismiss(keeper),
                _ => {}
            }
        }
        Some(())
    }

    /// A copy that is made is verified. One that just stays may have rotted unseen.
    fn vet(&mut self, keeper: BufferId) {
        let staying = self
            .staying()
            .filter(|own| self.lines.all.get(own).is_some_and(|own| own.leave == Leave::Staying));
        if staying.count() < self.catalog().members.copies() {
            let own = self.undrained_lots().filter(|(_, lot)| lot.is_at(keeper)).map(|(tx, _)| tx.clone());
            own.collect::<Vec<_>>().iter().for_each(|tx| self.check_copies(tx));
        }
        (self.line(keeper).leave, self.stirred) = (Leave::Vetting, true);
    }

    fn undrained_lots(&self) -> impl Iterator<Item = (&TxKey, &Lot)> {
        self.lots.all.iter().filter(|(tx, _)| {
            let step = self.lots.steps.get(tx).map(|serial| &self.catalog().buffered[serial].key);
            !step.is_some_and(|step| self.drain.directory.has(step))
        })
    }

    fn hand_over(&mut self) -> Option<()> {
        let mut heirs = self.lines.takers.iter().filter(|&heir| self.lines.all[heir].leave == Leave::Staying);
        match heirs.find_map(|&heir| self.catalog().members.seat_of(heir)) {
            Some(seat) => self.consensus.hand_over(seat),
            // A seat has to come free for one that stays.
            None => {
                let others = self.lines.all.iter().filter(|(keeper, line)| {
                    line.leave == Leave::Evacuating && **keeper != self.config.card.buffer
                });
                return self
                    .dismiss(others.map(|(&keeper, _)| keeper).find(|&keeper| self.is_evacuated(keeper))?);
            }
        }
        None
    }

    fn dismiss(&mut self, member: BufferId) -> Option<()> {
        if self.is_relaying(|server| server == member) {
            return Some(());
        }
        self.line(member).leave = Leave::Dismissed;
        self.tell(member, ToKeeper::Evacuated);
        self.propose(Command::Dismiss { member, dead: false })
    }

    /// Whether all that it has, and that the directory lacks, has its copies without it.
    fn is_evacuated(&self, keeper: BufferId) -> bool {
        self.has_no_range(keeper)
            && self.undrained_lots().all(|(_, lot)| {
                let mut own = lot
                    .records
                    .values()
                    .filter(|spot| spot.holders.contains(&keeper) || spot.coming.contains_key(&keeper));
                (!lot.keepers.contains(&keeper) || self.has_copies(&lot.keepers))
                    && own.all(|spot| self.has_copies(&spot.holders))
            })
    }

    fn stop_all(&mut self) -> Option<()> {
        let has_successor = self.has_successor();
        let Some((serial, drains_begun, _)) = self.stop.since.filter(|since| since.2 == has_successor) else {
            self.stop.since = Some((self.catalog().serial, self.drain.begun, has_successor));
            let asked = Leave::Asked(self.catalog().serial, self.drain.begun);
            self.lines
                .all
                .values_mut()
                .filter(|line| matches!(line.leave, Leave::Vetting | Leave::Evacuating))
                .for_each(|line| line.leave = asked);
            self.drain.hurry();
            // Old steps that waited for a reader's hold go now.
            self.drain.changed.extend(self.consensus.replica.catalog.streams.keys().cloned());
            self.stirred = true;
            return Some(());
        };
        if self.is_relaying(|_| true) {
            return Some(());
        }
        if let Some(error) = self.drain.failure_after(drains_begun) {
            self.end(|folder| {
                Ending::Keep(Err(error.clone().advise(format_args!(
                    "the buffer is kept in {folder}: run `millpond drain` on this node"
                ))))
            });
        } else if has_successor {
            let has_drained = match self.is_left_to_strangers() {
                true => self.has_all_reached(self.catalog().serial) && self.tables_are_at_rest(),
                false => self.has_all_reached(serial),
            };
            if has_drained {
                self.end(|_| Ending::Keep(Ok(())));
            }
        } else if self.commits.pending.is_empty() && self.catalog().lanes.is_empty() {
            if self.catalog().deserted_streams().next().is_some() {
                return self.propose(Command::GiveUp);
            }
            self.drain.changed.append(&mut self.drain.moved);
            self.unload_tables()?;
            if self.hindrance_to_stop().is_none() && !self.stirred {
                let own = self.config.card.buffer;
                match self.catalog().members.all.keys().copied().find(|&member| member != own) {
                    Some(member) => return self.dismiss(member),
                    None => self.end(|_| Ending::Dissolve),
                }
            }
        }
        Some(())
    }

    /// What the last servers wait for, besides undecided transactions.
    pub(super) fn hindrance_to_stop(&self) -> Option<String> {
        let catalog = self.catalog();
        if let Some(lane) = catalog.lanes.keys().next() {
            let mut members = catalog.roster.groups[&lane.group].members.values();
            let writer =
                members.find_map(|member| Some((catalog.roster.clients.get(&member.client)?, member)));
            let writer =
                writer.map(|(client, member)| format!(", process {} on node {}", client.pid, member.node));
            Some(format!("the writers of {:?}{}", lane.stream, writer.unwrap_or_default()))
        } else if !self.drain.is_idle() || !catalog.units.is_empty() {
            Some("the drain".to_owned())
        } else if let Some(name) = catalog.tables.all.keys().chain(&catalog.tables.removed).next() {
            Some(format!("the drain of the table {name:?}"))
        } else if let Some(hindrance) = self.hindrance_of_files() {
            Some(hindrance)
        } else {
            (!self.joints_are_at_rest()).then(|| "transactions with other stores".to_owned())
        }
    }

    /// `ending` is given each member's folder.
    fn end(&mut self, ending: impl Fn(std::path::Display) -> Ending) {
        let mut members: Vec<_> = self.catalog().members.all.keys().copied().collect();
        members.sort_by_key(|&member| member == self.config.card.buffer);
        for member in members {
            let ending = ending(self.lines.all[&member].entrant.card.folder.display());
            self.tell(member, ToKeeper::End(ending));
        }
        self.stop.is_final = true;
    }
}
