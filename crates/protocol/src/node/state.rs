//! All that a successor needs. It changes only by [`Entry`], so a snapshot and the entries after it, which
//! are what the node-local log holds, give it back exactly.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use millpond_model::{BufferId, ClientId, Extent, GroupId, Place, RecordId, Serial, StepKey, StoredRecord};
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use crate::{
    catalog::{
        Effect, LaneKey,
        consensus::{Progress, Replica},
    },
    manifest::Manifest,
    message::{Handed, Join, Role},
    vote::{Seq, Vote},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub buffer: BufferId,
    pub capacity: u64,
    pub replica: Replica,
    pub clients: BTreeMap<ClientId, Client>,
    pub groups: BTreeMap<GroupId, Group>,
    groups_made: u64,
    /// `millpond run` will start writers that join now again if they die.
    pub retrying: bool,
    pub grown_bytes: u64,
    /// The part of the grown pool that is neither leased nor in a record.
    pub free: RangeSet<u64>,
    pub records: BTreeMap<RecordId, Record>,
    /// Records that are done with, or whose memory is, as soon as nobody is using them.
    pub loose: BTreeSet<RecordId>,
    /// How many records each overflow file holds.
    pub files: BTreeMap<u64, u64>,
    pub files_made: u64,
    pub pending: BTreeMap<LaneKey, BTreeMap<Seq, Transaction>>,
    pub buffered: BTreeMap<Serial, Buffered>,
    pub holds: BTreeMap<(ClientId, u64), Hold>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub pid: u32,
    pub role: Role,
    /// Its group and rank, unless it only writes alone.
    pub seat: Option<(GroupId, u32)>,
    pub closed: bool,
    /// The id of its last request that must not take effect twice.
    pub applied: u64,
    pub leased: RangeSet<u64>,
    /// Its last lease and the id of the request, in case the answer was lost.
    pub granted: Option<(u64, Vec<Extent>)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The name and run token. `None` for a process that writes alone.
    pub key: Option<(String, Option<String>)>,
    pub size: u32,
    /// A later group has a higher one.
    pub order: u64,
    pub joinable: bool,
    pub members: BTreeMap<u32, Member>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub client: ClientId,
    pub fate: Fate,
    pub retried: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    Present,
    Closed,
    Died,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub len: u64,
    /// Its offset in the pool.
    pub memory: Option<u64>,
    /// Its file and offset in the staging folder.
    pub overflow: Option<(u64, u64)>,
    pub checksums: Option<Vec<u32>>,
    pub owner: Owner,
    /// Its writer still has an array on its pages.
    pub viewed: bool,
    /// Reads in progress.
    pub pins: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Owner {
    Client,
    Vote,
    Step,
    Nobody,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Transaction {
    pub votes: BTreeMap<u32, (ClientId, Arc<Vote>)>,
    pub manifest: Option<Arc<Manifest>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Buffered {
    pub key: StepKey,
    pub manifest: Arc<Manifest>,
}

/// Keeps a step readable, and the records that it pins in their places.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub step: StepKey,
    pub pinned: Vec<RecordId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    Catalog(Progress),
    Joined {
        client: ClientId,
        pid: u32,
        role: Role,
        join: Option<(GroupId, Join)>,
    },
    Became {
        client: ClientId,
        role: Role,
    },
    Applied {
        client: ClientId,
        id: u64,
    },
    Closed {
        client: ClientId,
        clean: bool,
    },
    /// The process is proven gone, so it can write to its lease no more.
    Gone(ClientId),
    Disbanded(GroupId),
    Retrying(bool),

    Grown {
        to: u64,
    },
    Leased {
        client: ClientId,
        id: u64,
        extents: Vec<Extent>,
    },
    GivenBack {
        client: ClientId,
        extents: Vec<Extent>,
    },
    Handed {
        client: ClientId,
        records: Vec<Handed>,
    },
    Checksummed {
        record: RecordId,
        checksums: Vec<u32>,
    },
    Unviewed(RecordId),
    /// The records lie back to back in the next overflow file.
    Overflowed(Vec<RecordId>),
    /// A loose record gives up its memory, and its place in a file too if it has no owner.
    Swept(RecordId),
    FileRemoved(u64),

    Voted {
        lane: LaneKey,
        seq: Seq,
        rank: u32,
        client: ClientId,
        vote: Arc<Vote>,
    },
    Assembled {
        lane: LaneKey,
        seq: Seq,
        manifest: Arc<Manifest>,
    },
    /// The transaction became `step`, or aborted.
    Settled {
        lane: LaneKey,
        seq: Seq,
        step: Option<StepKey>,
    },
    Dropped(Serial),
    Held {
        client: ClientId,
        id: u64,
        hold: Hold,
    },
    Released {
        client: ClientId,
        id: u64,
    },
}

/// The group of one in which a client writes alone. Client ids are below 2^62, so it is no other group's id.
pub fn alone(client: ClientId) -> GroupId {
    GroupId(client.0 | 1 << 62)
}

impl Record {
    /// `None` until it is checksummed.
    pub fn stored(&self) -> Option<StoredRecord> {
        let place = match (self.overflow, self.memory) {
            (Some((file, offset)), _) => Place::Overflow { file, offset },
            (None, memory) => Place::Memory { offset: memory.expect("a record is somewhere") },
        };
        Some(StoredRecord { place, len: self.len, checksums: self.checksums.clone()? })
    }
}

impl State {
    pub fn new(buffer: BufferId, capacity: u64) -> Self {
        Self { buffer, capacity, ..Self::default() }
    }

    /// The node has checked the entry against this state, so all that it names is there.
    pub fn apply(&mut self, entry: Entry, effects: &mut Vec<Effect>) {
        match entry {
            Entry::Catalog(progress) => self.replica.apply(progress, effects),
            Entry::Joined { client, pid, role, join } => self.join(client, pid, role, join),
            Entry::Became { client, role } => self.client(client).role = role,
            Entry::Applied { client, id } => self.client(client).applied = id,
            Entry::Closed { client, clean } => {
                self.depart(client, if clean { Fate::Closed } else { Fate::Died })
            }
            Entry::Gone(client) => self.forget(client),
            Entry::Disbanded(group) => drop(self.groups.remove(&group)),
            Entry::Retrying(retrying) => self.retrying = retrying,

            Entry::Grown { to } => {
                self.free.insert(self.grown_bytes..to);
                self.grown_bytes = to;
            }
            Entry::Leased { client, id, extents } => {
                for extent in &extents {
                    self.free.remove(extent.range());
                    self.client(client).leased.insert(extent.range());
                }
                self.client(client).granted = Some((id, extents));
            }
            Entry::GivenBack { client, extents } => {
                for extent in extents {
                    self.client(client).leased.remove(extent.range());
                    self.free.insert(extent.range());
                }
            }
            Entry::Handed { client, records } => {
                for Handed { number, extent, viewed } in records {
                    self.client(client).leased.remove(extent.range());
                    let (len, memory, owner) = (extent.len, Some(extent.offset), Owner::Client);
                    let record =
                        Record { len, memory, overflow: None, checksums: None, owner, viewed, pins: 0 };
                    self.records.insert(RecordId { client, number }, record);
                }
            }
            Entry::Checksummed { record, checksums } => self.record(record).checksums = Some(checksums),
            Entry::Unviewed(record) => self.record(record).viewed = false,
            Entry::Overflowed(records) => {
                let (file, mut offset) = (self.files_made, 0);
                self.files_made += 1;
                self.files.insert(file, records.len() as u64);
                for id in records {
                    self.record(id).overflow = Some((file, offset));
                    offset += self.record(id).len;
                    self.loose.insert(id);
                }
            }
            Entry::Swept(id) => self.sweep(id),
            Entry::FileRemoved(file) => drop(self.files.remove(&file)),

            Entry::Voted { lane, seq, rank, client, vote } => {
                for &number in &vote.records {
                    self.give(RecordId { client, number }, Owner::Vote);
                }
                self.pending
                    .entry(lane)
                    .or_default()
                    .entry(seq)
                    .or_default()
                    .votes
                    .insert(rank, (client, vote));
            }
            Entry::Assembled { lane, seq, manifest } => {
                self.pending.entry(lane).or_default().entry(seq).or_default().manifest = Some(manifest);
            }
            Entry::Settled { lane, seq, step } => self.settle(&lane, seq, step),
            Entry::Dropped(serial) => {
                for &id in &self.buffered.remove(&serial).expect("it is buffered").manifest.records {
                    self.give(id, Owner::Nobody);
                }
            }
            Entry::Held { client, id, hold } => {
                for &record in &hold.pinned {
                    self.record(record).pins += 1;
                }
                self.holds.insert((client, id), hold);
            }
            Entry::Released { client, id } => self.release(client, id),
        }
    }

    fn client(&mut self, id: ClientId) -> &mut Client {
        self.clients.get_mut(&id).expect("the client has joined")
    }

    fn record(&mut self, id: RecordId) -> &mut Record {
        self.records.get_mut(&id).expect("the record has been handed over")
    }

    fn give(&mut self, id: RecordId, owner: Owner) {
        self.record(id).owner = owner;
        if owner == Owner::Nobody {
            self.loose.insert(id);
        }
    }

    fn join(&mut self, client: ClientId, pid: u32, role: Role, join: Option<(GroupId, Join)>) {
        let seat = join.as_ref().map(|(group, join)| (*group, join.rank));
        let joined =
            Client { pid, role, seat, closed: false, applied: 0, leased: RangeSet::new(), granted: None };
        self.clients.insert(client, joined);
        self.groups.remove(&alone(client));
        self.seat(client, alone(client), None, 0, 1);
        if let Some((group, Join { name, run, rank, size })) = join {
            self.seat(client, group, Some((name, run)), rank, size);
        }
    }

    fn seat(
        &mut self,
        client: ClientId,
        id: GroupId,
        key: Option<(String, Option<String>)>,
        rank: u32,
        size: u32,
    ) {
        if !self.groups.contains_key(&id) {
            // A token that is used again after a death names a new run, and the old one takes nobody more.
            for earlier in self.groups.values_mut().filter(|group| key.is_some() && group.key == key) {
                earlier.joinable &= earlier.members.values().all(|member| member.fate != Fate::Died);
            }
            self.groups_made += 1;
            self.groups.insert(
                id,
                Group { key, size, order: self.groups_made, joinable: true, members: BTreeMap::new() },
            );
        }
        let member = Member { client, fate: Fate::Present, retried: self.retrying };
        self.groups.get_mut(&id).expect("it was just made").members.insert(rank, member);
    }

    fn depart(&mut self, client: ClientId, fate: Fate) {
        if std::mem::replace(&mut self.client(client).closed, true) {
            return;
        }
        for (group, rank) in self.client(client).seat.into_iter().chain([(alone(client), 0)]) {
            let group = self.groups.get_mut(&group).expect("a group outlives its members");
            group.members.get_mut(&rank).expect("it has a seat").fate = fate;
            // Without a token, nothing tells a latecomer from the next run.
            if fate == Fate::Died && matches!(group.key, Some((_, None))) {
                group.joinable = false;
            }
        }
    }

    fn forget(&mut self, client: ClientId) {
        self.depart(client, Fate::Died);
        self.free.extend(self.clients.remove(&client).expect("it has joined").leased);
        for id in self.holds.range((client, 0)..=(client, u64::MAX)).map(|(key, _)| key.1).collect::<Vec<_>>()
        {
            self.release(client, id);
        }
        for (id, record) in
            self.records.range_mut(RecordId { client, number: 0 }..=RecordId { client, number: u64::MAX })
        {
            record.viewed = false;
            if record.owner == Owner::Client {
                record.owner = Owner::Nobody;
                self.loose.insert(*id);
            }
        }
    }

    fn release(&mut self, client: ClientId, id: u64) {
        for record in self.holds.remove(&(client, id)).expect("it is held").pinned {
            self.record(record).pins -= 1;
        }
    }

    fn settle(&mut self, lane: &LaneKey, seq: Seq, step: Option<StepKey>) {
        let transactions = self.pending.get_mut(lane).expect("the lane has votes");
        let transaction = transactions.remove(&seq).expect("the transaction has votes");
        if transactions.is_empty() {
            self.pending.remove(lane);
        }
        if let Some(key) = step {
            let manifest = transaction.manifest.expect("the manifest is stored before commit is proposed");
            for &id in &manifest.records {
                self.give(id, Owner::Step);
            }
            self.buffered.insert(key.serial, Buffered { key, manifest });
        }
        for (client, vote) in transaction.votes.into_values() {
            for id in vote.records.iter().map(|&number| RecordId { client, number }) {
                if self.record(id).owner == Owner::Vote {
                    self.give(id, Owner::Nobody);
                }
            }
        }
    }

    fn sweep(&mut self, id: RecordId) {
        self.loose.remove(&id);
        let record = self.record(id);
        let (memory, len, overflow, owner) =
            (record.memory.take(), record.len, record.overflow, record.owner);
        if let Some(offset) = memory {
            self.free.insert(offset..offset + len);
        }
        if owner == Owner::Nobody {
            self.records.remove(&id);
            if let Some((file, _)) = overflow {
                *self.files.get_mut(&file).expect("the file holds the record") -= 1;
            }
        }
    }
}
