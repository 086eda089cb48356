//! Who is here: clients, the groups that they form, and what follows when they leave.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millpond_model::{ClientId, GroupId, Result, bail, names};

use super::{
    Node, Output,
    state::{Entry, Fate, Group, State, alone},
};
use crate::{
    catalog::{Command, LaneKey},
    journal::Flow,
    message::{Hello, Join, Lane, Role, ToClient, Welcome},
};

pub(super) struct Roster {
    connected: BTreeSet<ClientId>,
    heard_at: BTreeMap<ClientId, Duration>,
    /// Alive by their locks, but not heard from for `failure_timeout`. Nobody waits for them.
    pub silent: BTreeSet<ClientId>,
    /// Groups that a member has left, and when the last one did.
    pub ailing: BTreeMap<GroupId, Duration>,
}

impl Roster {
    pub fn new(state: &State) -> Self {
        let ailing =
            state.groups.iter().filter(|(_, group)| group.members.values().any(|m| m.fate != Fate::Present));
        Self {
            connected: BTreeSet::new(),
            heard_at: state.clients.keys().map(|&client| (client, Duration::ZERO)).collect(),
            silent: BTreeSet::new(),
            ailing: ailing.map(|(&id, _)| (id, Duration::ZERO)).collect(),
        }
    }

    pub fn is_connected(&self, client: ClientId) -> bool {
        self.connected.contains(&client)
    }

    pub fn disconnect(&mut self, client: ClientId) {
        self.connected.remove(&client);
    }
}

impl Group {
    fn has(&self, fate: Fate) -> bool {
        self.members.values().any(|member| member.fate == fate)
    }

    /// How its streams stand once it writes no more.
    fn ending(&self) -> Flow {
        match self.members.values().find(|member| member.fate == Fate::Died) {
            None => Flow::Closed,
            Some(member) if member.retried => Flow::Open,
            Some(_) => Flow::Lost,
        }
    }
}

impl Node {
    pub(super) fn greet(&mut self, Hello { client, pid, role, join }: Hello) {
        self.handle_disconnect(client);
        let known = self.state.clients.contains_key(&client);
        if !known {
            match join.map(|join| Ok((self.group_for(client, &join)?, join))).transpose() {
                Ok(join) => self.log(Entry::Joined { client, pid, role, join }),
                Err(error) => return self.outputs.push_back(Output::Send(client, ToClient::Refused(error))),
            }
        }
        self.roster.connected.insert(client);
        self.hear_from(client);
        self.promote(client, role);
        let welcome = Welcome {
            buffer: self.state.buffer,
            known,
            capacity: self.state.capacity,
            grown_bytes: self.state.grown_bytes,
            losses: !self.catalog().losses.is_empty(),
            failure_timeout: self.config.failure_timeout,
        };
        self.send(client, ToClient::Welcome(welcome));
    }

    /// The oldest group of this run that still lacks the rank, or else a new one.
    ///
    /// A rank that has left and comes again thus begins the run's next group, and the others follow it there.
    fn group_for(&self, client: ClientId, Join { name, run, rank, size }: &Join) -> Result<GroupId> {
        names::check_label("group", name)?;
        if rank >= size {
            bail!(Invalid, "rank {rank} is not in a group of size {size}");
        }
        let key = Some((name.clone(), run.clone()));
        let mut groups: Vec<_> =
            self.state.groups.iter().filter(|(_, group)| group.joinable && group.key == key).collect();
        groups.sort_by_key(|(_, group)| group.order);
        for (&id, group) in groups {
            match group.members.get(rank) {
                Some(member) if member.fate == Fate::Present => bail!(
                    Conflict,
                    "rank {rank} of group {name:?} has joined this run already, as process {}; \
                     give each process its own rank, and each run its own run token",
                    self.state.clients[&member.client].pid
                ),
                None if group.size == *size => return Ok(id),
                None if !group.has(Fate::Died) && group.has(Fate::Present) => bail!(
                    Invalid,
                    "group {name:?} has size {}, and rank {rank} gives size {size}; all members give the same",
                    group.size
                ),
                _ => {}
            }
        }
        if self.state.groups.contains_key(&GroupId(client.0)) {
            bail!(Unavailable, "this process was taken for dead, and has lost its place in group {name:?}");
        }
        Ok(GroupId(client.0))
    }

    /// False for a client that has not been welcomed on this connection.
    pub(super) fn hear_from(&mut self, client: ClientId) -> bool {
        let connected = self.roster.is_connected(client);
        if connected {
            self.roster.heard_at.insert(client, self.now);
            self.roster.silent.remove(&client);
        }
        connected
    }

    pub(super) fn notice_silence(&mut self) {
        let Roster { heard_at, silent, .. } = &mut self.roster;
        silent.extend(
            heard_at.iter().filter(|&(_, &at)| self.now - at > self.config.failure_timeout).map(|(id, _)| id),
        );
    }

    pub(super) fn promote(&mut self, client: ClientId, role: Role) {
        if role > self.state.clients[&client].role {
            self.log(Entry::Became { client, role });
        }
        self.stop.had_keeper |= role >= Role::Keeper;
        if let Some(trouble) = self.drain.trouble.clone().filter(|_| role == Role::Writer) {
            self.send(client, ToClient::DrainTrouble(Some(trouble)));
        }
    }

    pub(super) fn close(&mut self, client: ClientId, clean: bool) {
        if !self.state.clients[&client].closed {
            self.note_departure(client);
            self.log(Entry::Closed { client, clean });
        }
        self.let_all_go(client);
    }

    pub(super) fn see_off(&mut self, client: ClientId) {
        if !self.state.clients[&client].closed {
            self.note_departure(client);
        }
        self.let_all_go(client);
        self.log(Entry::Gone(client));
        self.roster.heard_at.remove(&client);
        self.roster.silent.remove(&client);
        self.space.forget(client);
    }

    fn note_departure(&mut self, client: ClientId) {
        let group = self.state.clients[&client].seat.map(|(group, _)| group);
        self.roster.ailing.extend(group.into_iter().chain([alone(client)]).map(|group| (group, self.now)));
    }

    /// The catalog's name for a client's lane, and the client's rank in it.
    pub(super) fn seat_in(&self, client: ClientId, lane: &Lane) -> Result<(LaneKey, u32)> {
        let known = &self.state.clients[&client];
        if known.closed {
            bail!(Invalid, "the store is closed");
        }
        let (group, rank) = known.seat.filter(|_| !lane.alone).unwrap_or((alone(client), 0));
        Ok((LaneKey { group, stream: lane.stream.clone() }, rank))
    }

    /// Whether a client other than `but` has at least this role and has not closed.
    pub(super) fn anyone_open(&self, role: Role, but: Option<ClientId>) -> bool {
        self.state
            .clients
            .iter()
            .any(|(&id, client)| Some(id) != but && client.role >= role && !client.closed)
    }

    /// Whether a rank that has not joined yet still may.
    pub(super) fn awaits_latecomers(&self, id: GroupId) -> bool {
        let group = &self.state.groups[&id];
        let lingers = || {
            let recent =
                self.roster.ailing.get(&id).is_some_and(|&since| self.now - since < self.config.timeout);
            matches!(group.key, Some((_, Some(_)))) && recent && !self.is_stopping()
        };
        group.joinable && (group.members.len() as u32) < group.size && (group.has(Fate::Present) || lingers())
    }

    /// Tells the catalog about groups that can write no more, once their votes are decided.
    pub(super) fn disband(&mut self) -> Option<()> {
        for id in self.roster.ailing.keys().copied().collect::<Vec<_>>() {
            let group = &self.state.groups[&id];
            let (broken, empty, ending) = (group.has(Fate::Died), !group.has(Fate::Present), group.ending());
            if !broken && !empty {
                continue;
            }
            let first = LaneKey { group: id, stream: String::new() };
            let has_votes =
                self.state.pending.range(&first..).next().is_some_and(|(lane, _)| lane.group == id);
            let forget = empty && !has_votes && !self.awaits_latecomers(id);
            let lanes =
                self.catalog().lanes.range(first..).map(|(lane, _)| lane).take_while(|lane| lane.group == id);
            for lane in lanes.cloned().collect::<Vec<_>>() {
                let writes = self
                    .catalog()
                    .streams
                    .get(&lane.stream)
                    .is_some_and(|stream| stream.writers.contains(&id));
                if forget || (writes && !self.state.pending.contains_key(&lane)) {
                    self.propose(Command::Leave { lane, ending, forget })?;
                }
            }
            if forget {
                self.log(Entry::Disbanded(id));
                self.roster.ailing.remove(&id);
            }
        }
        Some(())
    }
}
