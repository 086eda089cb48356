//! Clients, and the groups that they form.

use std::collections::{BTreeMap, BTreeSet};

use millpond_model::{BufferId, ClientId, GroupId, Result, bail, error, names};
use serde::{Deserialize, Serialize};

use super::{Effect, LaneKey, Lineage};
use crate::{
    journal::Flow,
    life::Life,
    message::{Join, Lane, Role, Visit},
    ruling::{Question, Rulings},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub clients: BTreeMap<ClientId, Client>,
    /// A later group has a higher id.
    pub groups: BTreeMap<GroupId, Group>,
    /// Those with a key. Every client has one of the others.
    named: BTreeSet<GroupId>,
    groups_made: u64,
    pub retrying: bool,
    pub lineages: BTreeMap<u64, Lineage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub pid: u32,
    pub role: Role,
    pub seats: Seats,
    pub lineage: Option<u64>,
    pub closed: bool,
    pub home: BufferId,
    pub visit: Visit,
    /// Its home sees its lock.
    pub local: bool,
}

/// A client's groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seats {
    /// With its rank, unless it only writes alone.
    pub group: Option<(GroupId, u32)>,
    /// The group of one in which it writes alone.
    pub alone: GroupId,
    /// The one that takes its place for all that a later life repeats.
    pub lasting: Option<GroupId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The name and run token. `None` for a process that writes alone.
    pub key: Option<(String, Option<String>)>,
    pub size: u32,
    pub joinable: bool,
    /// Boxed, since each client has a group of one, and a map makes room for eleven.
    pub members: BTreeMap<u32, Box<Member>>,
    pub rulings: BTreeMap<Question, Rulings>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub client: ClientId,
    /// Of its first home.
    pub node: String,
    pub fate: Fate,
    pub retried: bool,
    /// With one, it stays `Present` when its client dies or falls silent.
    pub lineage: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    Present,
    Closed,
    Died,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    pub client: ClientId,
    pub pid: u32,
    pub role: Role,
    pub join: Option<Join>,
    pub life: Option<Life>,
    pub home: BufferId,
    pub node: String,
    pub visit: Visit,
    pub local: bool,
}

impl Seats {
    /// The catalog's name for a client's lane, and the client's rank in it.
    pub fn in_lane(&self, lane: &Lane) -> (LaneKey, u32) {
        let alone = || (self.lasting.filter(|_| !lane.is_passing()).unwrap_or(self.alone), 0);
        let (group, rank) = self.group.filter(|_| !lane.alone).unwrap_or_else(alone);
        (LaneKey { group, stream: lane.stream.clone() }, rank)
    }
}

impl Group {
    pub fn has(&self, fate: Fate) -> bool {
        self.members.values().any(|member| member.fate == fate)
    }

    /// How its streams stand once it writes no more.
    pub fn ending(&self) -> Flow {
        match self.members.values().find(|member| member.fate == Fate::Died) {
            None => Flow::Closed,
            Some(member) if member.retried => Flow::Open,
            Some(_) => Flow::Lost,
        }
    }
}

impl Roster {
    /// The groups of this run that take members, oldest first.
    pub fn joinable(&self, join: &Join) -> impl Iterator<Item = (&GroupId, &Group)> {
        let is_ours = |key: &(String, Option<String>)| key.0 == join.name && key.1 == join.run;
        self.named
            .iter()
            .map(|id| (id, &self.groups[id]))
            .filter(move |(_, group)| group.joinable && group.key.as_ref().is_some_and(is_ours))
    }

    /// The oldest group of this run that still lacks the rank, or `None` for a new one.
    ///
    /// A rank that has left and comes again thus begins the run's next group, and the others follow it there.
    pub fn group_for(&self, join: &Join) -> Result<Option<GroupId>> {
        let Join { name, rank, size, .. } = join;
        names::check_label("group", name)?;
        if rank >= size {
            bail!(Invalid, "rank {rank} is not in a group of size {size}");
        }
        for (&id, group) in self.joinable(join) {
            match group.members.get(rank) {
                Some(member) if member.fate == Fate::Present && self.clients.contains_key(&member.client) => {
                    bail!(
                        Conflict,
                        "rank {rank} of group {name:?} has joined this run already, as process {} on node {}; \
                     give each process its own rank, and each run its own run token",
                        self.clients[&member.client].pid,
                        member.node
                    )
                }
                None if group.size == *size => return Ok(Some(id)),
                None if !group.has(Fate::Died) && group.has(Fate::Present) => bail!(
                    Invalid,
                    "group {name:?} has size {}, and rank {rank} gives size {size}; all members give the same",
                    group.size
                ),
                _ => {}
            }
        }
        Ok(None)
    }

    /// No id that a lost catalog gave out comes again, since records in surviving logs name it.
    pub(super) fn begin_epoch(&mut self, epoch: u64) {
        self.groups_made = self.groups_made.max(epoch << 32);
    }

    /// For a client whose lineage has been here: whether it may take over. Any other goes by its `join`.
    pub fn succession(&self, life: Option<Life>) -> Option<Result<()>> {
        let life = life?;
        match self.lineages.get(&life.lineage) {
            Some(known) if known.life > life.number => {
                Some(Err(error!(Conflict, "this rank was taken for dead, and has been started again")))
            }
            known => (known.is_some() || life.has_joined).then_some(Ok(())),
        }
    }

    /// The client has been with servers that went on without this catalog, and may have heard outcomes that it lacks.
    pub(super) fn has_missed_a_welcome(&self, arrival: &Arrival) -> bool {
        self.clients
            .get(&arrival.client)
            .is_some_and(|known| known.visit.welcomes() + 1 < arrival.visit.welcomes())
    }

    /// No lock shows whether such a client lives.
    pub fn is_remote(&self, client: ClientId) -> bool {
        self.clients.get(&client).is_some_and(|known| !known.local)
    }

    pub(super) fn admit(&mut self, arrival: Arrival, effects: &mut Vec<Effect>) {
        let Arrival { client, pid, role, join, life, home, node, visit, local } = arrival;
        if let Some(known) = self.clients.get_mut(&client) {
            (known.home, known.visit, known.local, known.role) = (home, visit, local, known.role.max(role));
            return;
        }
        let lineage = life.map(|life| life.lineage);
        let member = Member { client, node, fate: Fate::Present, retried: self.retrying, lineage };
        let (mut group, mut lasting) = (None, None);
        match self.succession(life).zip(life) {
            Some((Err(_), _)) => return,
            Some((Ok(()), life)) => {
                let seated = self.succeed(life, &member, effects).filter(|own| !own.closed);
                (group, lasting) = (seated.and_then(|own| own.group), seated.map(|own| own.lasting));
            }
            None => {
                if let Some(join) = join {
                    let Ok(found) = self.group_for(&join) else { return };
                    let id = found.unwrap_or_else(|| self.form(Some((join.name, join.run)), join.size));
                    self.seat((id, join.rank), member.clone());
                    group = Some((id, join.rank));
                }
                if let Some(Life { lineage, job, number: life, .. }) = life {
                    let lasting = *lasting.insert(self.form_alone(member.clone()));
                    self.lineages
                        .insert(lineage, Lineage { job, life, client, group, lasting, closed: false });
                }
            }
        }
        let seats = Seats { group, alone: self.form_alone(Member { lineage: None, ..member }), lasting };
        self.clients.insert(client, Client { pid, role, seats, lineage, closed: false, home, visit, local });
    }

    /// The last life may still run, and can do nothing more.
    fn succeed(&mut self, life: Life, member: &Member, effects: &mut Vec<Effect>) -> Option<Lineage> {
        let known = self.lineages.get_mut(&life.lineage)?;
        let last = std::mem::replace(&mut known.client, member.client);
        known.life = life.number;
        let lineage = *known;
        self.depart(last, None, effects);
        lineage.seats().filter(|_| !lineage.closed).for_each(|seat| self.seat(seat, member.clone()));
        Some(lineage)
    }

    fn seat(&mut self, (group, rank): (GroupId, u32), member: Member) {
        self.groups.get_mut(&group).expect("it was found or formed").members.insert(rank, Box::new(member));
    }

    fn form_alone(&mut self, member: Member) -> GroupId {
        let id = self.form(None, 1);
        self.seat((id, 0), member);
        id
    }

    fn form(&mut self, key: Option<(String, Option<String>)>, size: u32) -> GroupId {
        self.groups_made += 1;
        let id = GroupId(self.groups_made);
        // A token that is used again after a death names a new run, and the old one takes nobody more.
        if key.is_some() {
            for earlier in &self.named {
                let earlier = self.groups.get_mut(earlier).expect("it has not been disbanded");
                earlier.joinable &= earlier.key != key || !earlier.has(Fate::Died);
            }
            self.named.insert(id);
        }
        self.groups.insert(
            id,
            Group { key, size, joinable: true, members: BTreeMap::new(), rulings: BTreeMap::new() },
        );
        id
    }

    pub(super) fn disband(&mut self, group: GroupId) {
        self.groups.remove(&group);
        self.named.remove(&group);
    }

    pub(super) fn promote(&mut self, client: ClientId, role: Role) {
        self.clients.entry(client).and_modify(|known| known.role = known.role.max(role));
    }

    /// Without a `fate` it has not closed, and so keeps the seats that a later life can take.
    pub(super) fn depart(&mut self, client: ClientId, fate: Option<Fate>, effects: &mut Vec<Effect>) {
        let Some(known) = self.clients.get_mut(&client).filter(|known| !known.closed) else { return };
        known.closed = true;
        let Seats { group, alone, lasting } = known.seats;
        let shared = group.into_iter().chain(lasting.map(|lasting| (lasting, 0)));
        let seats = shared.filter(|_| fate.is_some() || lasting.is_none()).chain([(alone, 0)]);
        self.unseat(seats, fate.unwrap_or(Fate::Died), effects);
    }

    pub(super) fn unseat(
        &mut self,
        seats: impl Iterator<Item = (GroupId, u32)>,
        fate: Fate,
        effects: &mut Vec<Effect>,
    ) {
        for (id, rank) in seats {
            let group = self.groups.get_mut(&id).expect("a group outlives its members");
            group.members.get_mut(&rank).expect("it has a seat").fate = fate;
            // Without a token, nothing tells a latecomer from the next run.
            if fate == Fate::Died && matches!(group.key, Some((_, None))) {
                group.joinable = false;
            }
            effects.push(Effect::Ailing(id));
        }
    }
}
