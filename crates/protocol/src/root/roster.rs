//! Brings the catalog's clients into line with those that the keepers have, and sees to groups that end.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    time::Duration,
};

use millpond_model::{BufferId, ClientId, GroupId, Placement, Result, StepKey, bail};

use super::Root;
use crate::{
    catalog::{Arrival, Command, Fate, LaneKey},
    message::{Hello, Lane, Role, ToClient},
    node::Sabotage,
    peer::{Admission, ToKeeper},
};

/// It bounds the size of one entry in the catalog.
const ARRIVALS_MAX: usize = 16_384;

#[derive(Default)]
pub(super) struct Guests {
    all: BTreeMap<ClientId, Guest>,
    /// Those about which the catalog may be behind, or that wait for their admission.
    arriving: BTreeSet<ClientId>,
    /// The catalog's clients that no keeper has, and since when.
    absent: BTreeMap<ClientId, Duration>,
    /// Those of them whose holds this root has never heard.
    unheard: BTreeSet<ClientId>,
    /// Which clients are absent must be worked out again.
    recount: bool,
    rolls_begun: u64,
    /// By client and request id, the steps that must stay readable.
    pub holds: BTreeMap<(ClientId, u64), StepKey>,
    /// Alive for all that is known, but not heard from for `failure_timeout`. Nobody waits for them.
    pub silent: BTreeSet<ClientId>,
    /// Groups that a member has left, and when the last one did.
    pub ailing: BTreeMap<GroupId, Duration>,
}

struct Guest {
    home: BufferId,
    hello: Hello,
    local: bool,
    /// If it waits for its admission: the round of confirmation and the roll call that must come first.
    greeting: Option<(u64, u64)>,
}

impl Guests {
    pub fn home_of(&self, client: ClientId) -> Option<BufferId> {
        Some(self.all.get(&client)?.home)
    }

    pub fn of(&self, home: BufferId) -> impl Iterator<Item = ClientId> {
        self.all.iter().filter(move |(_, guest)| guest.home == home).map(|(&client, _)| client)
    }

    pub fn roaming(&self) -> impl Iterator<Item = ClientId> {
        self.all.iter().filter(|(_, guest)| guest.hello.roaming).map(|(&client, _)| client)
    }

    /// Whether the catalog is up to date about it.
    pub fn is_admitted(&self, client: ClientId) -> bool {
        self.all.contains_key(&client) && !self.arriving.contains(&client)
    }

    /// A client that is between two homes may hold steps that this root has not heard of.
    pub fn may_hold_more(&self) -> bool {
        !self.unheard.is_empty()
    }

    /// The catalog's clients that no keeper has.
    pub fn absent(&self) -> impl Iterator<Item = &ClientId> {
        self.absent.keys()
    }

    pub fn next_roll(&self) -> u64 {
        self.rolls_begun + 1
    }

    pub fn note_census(&mut self) {
        self.recount = true;
    }

    pub fn set_silent(&mut self, client: ClientId, silent: bool) {
        let _ = if silent { self.silent.insert(client) } else { self.silent.remove(&client) };
    }
}

impl Root {
    pub(super) fn attach(&mut self, home: BufferId, mut hello: Hello, local: bool, greeting: bool) {
        let (client, visit) = (hello.client, hello.visit);
        match self.guests.all.get(&client).filter(|known| known.home != home) {
            Some(known) if known.hello.visit > visit => {
                return self.tell(home, ToKeeper::Disown { client, visit });
            }
            Some(known) => self.tell(known.home, ToKeeper::Disown { client, visit: known.hello.visit }),
            None => {}
        }
        self.forget_connection(client);
        self.let_all_go(client);
        self.guests.holds.extend(hello.holds.drain(..).map(|(id, step)| ((client, id), step)));
        let greeting = greeting.then(|| (self.consensus.next_round(), self.guests.next_roll()));
        self.guests.all.insert(client, Guest { home, hello, local, greeting });
        self.guests.arriving.insert(client);
        self.guests.absent.remove(&client);
    }

    /// Its holds stay until it has another home, or is gone.
    pub(super) fn detach(&mut self, client: ClientId) {
        self.forget_connection(client);
        self.guests.all.remove(&client);
        self.guests.arriving.remove(&client);
        self.guests.absent.insert(client, self.now);
    }

    fn forget_connection(&mut self, client: ClientId) {
        if self.guests.all.contains_key(&client) {
            self.waiting.retain(|waiting| waiting.client != client);
            self.guests.silent.remove(&client);
            self.lots.forget_asker(client);
            self.forget_pledger(client);
        }
    }

    pub(super) fn placement_of(&self, client: ClientId) -> Placement {
        let own = self.guests.all.get(&client).and_then(|guest| guest.hello.placement);
        own.unwrap_or(self.catalog().members.placement)
    }

    pub(super) fn is_confirmed(&mut self, round: u64) -> bool {
        self.consensus.confirm(round) || self.breaks(Sabotage::RootFencing)
    }

    pub(super) fn receive_guests(&mut self) -> Option<()> {
        self.see_off_absent()?;
        let (mut arrivals, mut after) = (Vec::new(), Bound::Unbounded);
        while let Some(&client) = self.guests.arriving.range((after, Bound::Unbounded)).next()
            && arrivals.len() < ARRIVALS_MAX
        {
            arrivals.extend(self.receive(client));
            after = Bound::Excluded(client);
        }
        if arrivals.is_empty() { Some(()) } else { self.propose(Command::Admit(arrivals)).and(None) }
    }

    fn see_off_absent(&mut self) -> Option<()> {
        let catalog = &self.consensus.replica.catalog;
        if std::mem::take(&mut self.guests.recount) {
            for &client in
                catalog.roster.clients.keys().filter(|client| !self.guests.all.contains_key(client))
            {
                self.guests.absent.entry(client).or_insert_with(|| {
                    self.guests.unheard.insert(client);
                    self.now
                });
            }
        }
        let limit = self.config.failure_timeout;
        let is_gone = |client: &ClientId, since: &mut Duration| match catalog.roster.clients.get(client) {
            None => true,
            // Its home would have it still, unless its lock was free.
            Some(known) if catalog.members.all.contains_key(&known.home) && known.local => true,
            Some(known) if catalog.members.all.contains_key(&known.home) => {
                known.closed || self.now - *since > limit
            }
            Some(known) => known.closed || (self.now - *since) / 2 > limit,
        };
        let mut gone: Vec<_> = self.guests.absent.extract_if(.., is_gone).map(|(client, _)| client).collect();
        if self.guests.unheard.extract_if(.., |client| !self.guests.absent.contains_key(client)).count() > 0 {
            self.drain.changed.extend(self.drain.directory.streams.keys().cloned());
        }
        gone.iter().for_each(|&client| self.let_all_go(client));
        gone.retain(|client| self.catalog().roster.clients.contains_key(client));
        if gone.is_empty() {
            return Some(());
        }
        self.lots.later.extend(self.lots.undecided.iter().map(|tx| (tx.clone(), None)));
        self.propose(Command::Gone(gone))
    }

    /// Answers a client's greeting, or returns what the catalog must learn first.
    fn receive(&mut self, client: ClientId) -> Option<Arrival> {
        let Guest { home, ref hello, local, greeting } = self.guests.all[&client];
        let Hello { pid, role, life, visit, .. } = *hello;
        let node = self.catalog().members.all.get(&home)?.name.clone();
        let arrival = Arrival { client, pid, role, join: hello.join.clone(), life, home, node, visit, local };
        let result = match (self.catalog().roster.clients.get(&client), greeting) {
            (Some(known), _) if known.visit < visit => return Some(arrival),
            (Some(known), _) if known.visit == visit => Ok(known.seats),
            (None, Some((_, roll))) => match self.may_join(&arrival, roll)? {
                Ok(()) => return Some(arrival),
                Err(error) => Err(error),
            },
            _ => {
                self.tell(home, ToKeeper::Disown { client, visit });
                self.detach(client);
                return None;
            }
        };
        if let Some((round, _)) = greeting {
            self.is_confirmed(round).then_some(())?;
            let (placement, losses) = (self.placement_of(client), !self.catalog().losses.is_empty());
            let result = result.clone().map(|seats| Admission { seats, placement, losses });
            self.tell(home, ToKeeper::Admitted { client, visit, result });
            self.tell_of_trouble(client, role);
        }
        self.guests.arriving.remove(&client);
        if result.is_err() {
            self.detach(client);
        }
        None
    }

    /// `None` while a member of a group that it might join may be dead unnoticed.
    fn may_join(&mut self, arrival: &Arrival, roll: u64) -> Option<Result<()>> {
        if let Some(verdict) = self.catalog().roster.succession(arrival.life) {
            return Some(verdict);
        }
        let Some(join) = &arrival.join else { return Some(Ok(())) };
        let roster = &self.catalog().roster;
        let verdict = roster.group_for(join).map(drop);
        if verdict.is_ok() && (join.run.is_some() || roster.joinable(join).next().is_none()) {
            return Some(verdict);
        }
        let is_absent = |client| self.guests.absent.contains_key(&client);
        if roster
            .joinable(join)
            .flat_map(|(_, group)| group.members.values())
            .any(|member| member.fate == Fate::Present && is_absent(member.client))
        {
            return None;
        }
        self.has_rolled(roll).then_some(verdict)
    }

    /// Whether every keeper has looked for dead clients in this roll call, which it begins if need be.
    pub(super) fn has_rolled(&mut self, roll: u64) -> bool {
        let lines = self.catalog().members.all.keys().map(|member| (*member, self.lines.all[member].rolled));
        let behind: Vec<_> = lines.filter(|line| line.1 < roll).map(|line| line.0).collect();
        self.guests.rolls_begun = self.guests.rolls_begun.max(roll);
        for &member in &behind {
            if self.line(member).called_roll < roll {
                self.line(member).called_roll = roll;
                self.tell(member, ToKeeper::Roll(roll));
            }
        }
        behind.is_empty()
    }

    pub(super) fn tell_of_trouble(&mut self, client: ClientId, role: Role) {
        if let Some(trouble) = self.drain.trouble.clone().filter(|_| role == Role::Writer) {
            self.send(client, ToClient::DrainTrouble(Some(trouble)));
        }
    }

    /// The catalog's name for a client's lane, and the client's rank in it.
    pub(super) fn seat_in(&self, client: ClientId, lane: &Lane) -> Result<(LaneKey, u32)> {
        let known = &self.catalog().roster.clients[&client];
        if known.closed {
            bail!(Invalid, "the store is closed");
        }
        Ok(known.seats.in_lane(lane))
    }

    /// The clients that have at least this role and have not closed.
    pub(super) fn open_clients(&self, role: Role) -> impl Iterator<Item = ClientId> {
        let clients = self.catalog().roster.clients.iter();
        clients.filter(move |(_, client)| client.role >= role && !client.closed).map(|(&id, _)| id)
    }

    /// Whether a rank that has not joined yet still may.
    pub(super) fn awaits_latecomers(&self, id: GroupId) -> bool {
        let group = &self.catalog().roster.groups[&id];
        let lingers = || {
            let recent =
                self.guests.ailing.get(&id).is_some_and(|&since| self.now - since < self.config.timeout);
            matches!(group.key, Some((_, Some(_)))) && recent && !self.is_stopping()
        };
        group.joinable && (group.members.len() as u32) < group.size && (group.has(Fate::Present) || lingers())
    }

    /// Tells the catalog about groups that can write no more, once their votes are decided.
    pub(super) fn disband(&mut self) -> Option<()> {
        for id in self.guests.ailing.keys().copied().collect::<Vec<_>>() {
            let Some(group) = self.catalog().roster.groups.get(&id) else {
                self.guests.ailing.remove(&id);
                continue;
            };
            let (broken, empty, ending) = (group.has(Fate::Died), !group.has(Fate::Present), group.ending());
            if !broken && !empty {
                continue;
            }
            let first = LaneKey { group: id, stream: String::new() };
            let has_votes =
                self.commits.pending.range(first..).next().is_some_and(|(lane, _)| lane.group == id);
            let lanes: Vec<_> = self.catalog().lanes_of(id).cloned().collect();
            if empty && !has_votes && !self.awaits_latecomers(id) {
                // A client that comes back after a recovery gets another.
                let clients = &self.catalog().roster.clients;
                let has_it = |client| clients.get(&client).is_some_and(|own| own.seats.alone == id);
                // A group of one that has never written goes with its client, which saves an entry.
                if lanes.is_empty()
                    && group.key.is_none()
                    && group.members.values().all(|member| has_it(member.client))
                {
                    self.guests.ailing.remove(&id);
                } else {
                    self.propose(Command::Disband(id))?;
                }
                continue;
            }
            for lane in lanes {
                let stream = self.catalog().streams.get(&lane.stream);
                let writes = stream.is_some_and(|stream| stream.writers.contains(&id));
                let goes_on = !empty && self.catalog().lanes[&lane].tolerant;
                if writes && !goes_on && self.lanes_writing(&lane.stream, Some(id)).next().is_none() {
                    self.propose(Command::Leave { lane, ending })?;
                }
            }
        }
        Some(())
    }
}
