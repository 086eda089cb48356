//! All that a keeper's successor needs. It changes only by [`Entry`], so a snapshot and the entries after it,
//! which are what the node-local log holds, give it back exactly.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use millpond_model::{BufferId, ClientId, ClusterId, Extent, Place, RecordId, StepKey, StoredRecord, Tier};
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use crate::{
    catalog::TxKey,
    manifest::Manifest,
    message::{Hello, Role},
    peer::{Admission, Item},
    vote::Vote,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub buffer: BufferId,
    /// `None` until it has first met a root.
    pub cluster: Option<ClusterId>,
    /// How many servers have had this log.
    pub starts: u64,
    pub capacity: u64,
    pub grown_bytes: u64,
    /// The part of the grown pool that is neither leased nor in a record.
    pub free: RangeSet<u64>,
    pub clients: BTreeMap<ClientId, Client>,
    pub records: BTreeMap<RecordId, Record>,
    /// Records that are done with, or whose memory is, as soon as nobody is using them.
    pub loose: BTreeSet<RecordId>,
    pub files: BTreeMap<u64, File>,
    pub files_made: u64,
    /// With the voter's rank.
    pub votes: BTreeMap<(TxKey, ClientId), (u32, Arc<Vote>)>,
    pub manifests: BTreeMap<TxKey, Arc<Manifest>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    /// Its last, without the holds.
    pub hello: Hello,
    /// It has a lock on this node.
    pub local: bool,
    pub admission: Option<Admission>,
    pub closed: bool,
    /// It has another home, or was taken for dead. Only its memory here still counts.
    pub disowned: bool,
    /// The id of its last request that must not take effect twice.
    pub applied: u64,
    pub leased: RangeSet<u64>,
    /// Its last lease and the id of the request, in case the answer was lost.
    pub granted: Option<(u64, Vec<Extent>)>,
    /// By request id, the steps that must stay readable, and the records that must stay in their places.
    pub holds: BTreeMap<u64, StepKey>,
    pub pins: BTreeMap<u64, Vec<RecordId>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub item: Item,
    /// Its offset in the pool.
    pub memory: Option<u64>,
    /// Its file, and its offset there.
    pub filed: Option<(u64, u64)>,
    pub checksums: Option<Vec<u32>>,
    pub condition: Condition,
    /// Its writer retains its pages, or has an array on them.
    pub viewed: bool,
    /// Local reads in progress.
    pub pins: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Condition {
    /// Its bytes are arriving over the network.
    Incoming,
    Held,
    Dropped,
    /// Dropped, and its bytes are of no use.
    Spoiled,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub tier: Tier,
    pub bytes: u64,
    pub records: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    Started,
    Enrolled(ClusterId),

    Greeted {
        hello: Box<Hello>,
        local: bool,
    },
    Admitted(ClientId, Admission),
    Became(ClientId, Role),
    Applied {
        client: ClientId,
        id: u64,
    },
    Closed(ClientId),
    Disowned(ClientId),
    /// A local process is proven gone, so it can write to its lease no more. Or a remote one has hung up.
    Gone(ClientId),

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
        item: Item,
        offset: u64,
        viewed: bool,
    },
    Expected {
        item: Item,
        place: Place,
    },
    Checksummed {
        record: RecordId,
        checksums: Vec<u32>,
    },
    Unviewed(RecordId),
    Judged(RecordId, Condition),
    /// The next file is about to be written.
    FileBegun {
        tier: Tier,
        bytes: u64,
    },
    /// With the offset of each record in the file.
    Moved {
        file: u64,
        records: Vec<(RecordId, u64)>,
    },
    /// A loose record gives up its memory, and its place in a file too unless it is held.
    Swept(RecordId),
    FileRemoved(u64),

    Voted {
        tx: TxKey,
        rank: u32,
        client: ClientId,
        vote: Arc<Vote>,
    },
    Settled {
        tx: TxKey,
        client: ClientId,
    },
    Manifest(TxKey, Option<Arc<Manifest>>),
    Held {
        client: ClientId,
        id: u64,
        step: StepKey,
    },
    Pinned {
        client: ClientId,
        id: u64,
        records: Vec<RecordId>,
    },
    Released {
        client: ClientId,
        id: u64,
    },
}

impl Client {
    /// Whether a server that is embedded in process `host` stays for it until it closes. It cannot for another
    /// process that came over the network, which would not take over the log when the host exits.
    pub fn is_keeper(&self, host: u32) -> bool {
        self.hello.role >= Role::Keeper && (self.local || self.hello.pid == host)
    }

    pub fn keeps(&self, host: u32) -> bool {
        self.is_keeper(host) && !self.closed && !self.disowned
    }
}

impl Record {
    pub fn is_whole(&self) -> bool {
        self.condition == Condition::Held && self.checksums.is_some()
    }
}

impl State {
    pub fn new(buffer: BufferId, capacity: u64, grown_bytes: u64) -> Self {
        let mut state = Self { buffer, capacity, ..Self::default() };
        if grown_bytes > 0 {
            state.apply(Entry::Grown { to: grown_bytes });
        }
        state
    }

    /// `None` unless it is here and checksummed.
    pub fn stored(&self, id: &RecordId) -> Option<StoredRecord> {
        let record = self.records.get(id).filter(|record| record.is_whole())?;
        let place = match (record.filed, record.memory) {
            (Some((file, offset)), _) => Place::File { tier: self.files[&file].tier, file, offset },
            (None, memory) => Place::Memory { offset: memory.expect("a record is somewhere") },
        };
        Some(StoredRecord { place, len: record.item.len, checksums: record.checksums.clone()? })
    }

    pub fn filed_bytes(&self, tier: Tier) -> u64 {
        self.files.values().filter(|file| file.tier == tier).map(|file| file.bytes).sum()
    }

    /// The keeper has checked the entry against this state, so all that it names is there.
    pub fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Started => self.starts += 1,
            Entry::Enrolled(cluster) => self.cluster = Some(cluster),

            Entry::Greeted { hello, local } => self.greet(*hello, local),
            Entry::Admitted(client, admission) => {
                let known = self.client(client);
                // A recovered catalog takes it for a newcomer, which has yet to close.
                known.closed &=
                    known.admission.replace(admission).is_some_and(|old| old.seats == admission.seats);
            }
            Entry::Became(client, role) => self.client(client).hello.role = role,
            Entry::Applied { client, id } => self.client(client).applied = id,
            Entry::Closed(client) => {
                self.client(client).closed = true;
                // A read on another thread may outlast `close`, so pins go only with their own release.
                self.client(client).holds.clear();
            }
            Entry::Disowned(client) => self.client(client).disowned = true,
            Entry::Gone(client) => self.forget(client),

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
            Entry::Handed { item, offset, viewed } => {
                self.client(item.id.client).leased.remove(offset..offset + item.len);
                self.add(item, Place::Memory { offset }, Condition::Held, viewed);
            }
            Entry::Expected { item, place } => {
                match place {
                    Place::Memory { offset } => self.free.remove(offset..offset + item.len),
                    Place::File { file, .. } => self.file(file).records += 1,
                }
                self.add(item, place, Condition::Incoming, false);
            }
            Entry::Checksummed { record, checksums } => self.record(record).checksums = Some(checksums),
            Entry::Unviewed(record) => self.record(record).viewed = false,
            Entry::Judged(id, condition) => {
                let record = self.record(id);
                record.condition = condition;
                match condition != Condition::Held || (record.filed.is_some() && record.memory.is_some()) {
                    true => self.loose.insert(id),
                    false => self.loose.remove(&id),
                };
            }
            Entry::FileBegun { tier, bytes } => {
                self.files.insert(self.files_made, File { tier, bytes, records: 0 });
                self.files_made += 1;
            }
            Entry::Moved { file, records } => {
                self.file(file).records += records.len() as u64;
                for (id, offset) in records {
                    self.record(id).filed = Some((file, offset));
                    self.loose.insert(id);
                }
            }
            Entry::Swept(id) => self.sweep(id),
            Entry::FileRemoved(file) => drop(self.files.remove(&file)),

            Entry::Voted { tx, rank, client, vote } => drop(self.votes.insert((tx, client), (rank, vote))),
            Entry::Settled { tx, client } => drop(self.votes.remove(&(tx, client))),
            Entry::Manifest(tx, Some(manifest)) => drop(self.manifests.insert(tx, manifest)),
            Entry::Manifest(tx, None) => drop(self.manifests.remove(&tx)),
            Entry::Held { client, id, step } => drop(self.client(client).holds.insert(id, step)),
            Entry::Pinned { client, id, records } => {
                self.release(client, id);
                records.iter().for_each(|&record| self.record(record).pins += 1);
                self.client(client).pins.insert(id, records);
            }
            Entry::Released { client, id } => self.release(client, id),
        }
    }

    /// It holds no part of any step.
    pub fn is_empty(&self) -> bool {
        self.votes.is_empty() && self.records.values().all(|record| record.condition != Condition::Held)
    }

    fn client(&mut self, id: ClientId) -> &mut Client {
        self.clients.get_mut(&id).expect("the client has been greeted")
    }

    fn record(&mut self, id: RecordId) -> &mut Record {
        self.records.get_mut(&id).expect("the record is here")
    }

    fn file(&mut self, file: u64) -> &mut File {
        self.files.get_mut(&file).expect("the file has been begun")
    }

    fn add(&mut self, item: Item, place: Place, condition: Condition, viewed: bool) {
        let (memory, filed) = match place {
            Place::Memory { offset } => (Some(offset), None),
            Place::File { file, offset, .. } => (None, Some((file, offset))),
        };
        self.records
            .insert(item.id, Record { item, memory, filed, checksums: None, condition, viewed, pins: 0 });
    }

    fn greet(&mut self, mut hello: Hello, local: bool) {
        let holds = std::mem::take(&mut hello.holds).into_iter().collect();
        let (client, pins) = (hello.client, std::mem::take(&mut hello.pins));
        let known = self.clients.entry(client).or_insert_with(|| Client {
            hello: hello.clone(),
            local,
            admission: None,
            closed: false,
            disowned: false,
            applied: 0,
            leased: RangeSet::new(),
            granted: None,
            holds: BTreeMap::new(),
            pins: BTreeMap::new(),
        });
        (known.hello, known.holds, known.disowned) = (hello, holds, false);
        known.local |= local;
        let stale: Vec<_> = known.pins.keys().copied().filter(|id| !pins.contains(id)).collect();
        stale.into_iter().for_each(|id| self.release(client, id));
    }

    fn forget(&mut self, client: ClientId) {
        let gone = self.clients.remove(&client).expect("the client has been greeted");
        self.free.extend(gone.leased);
        gone.pins.into_values().flatten().for_each(|record| self.record(record).pins -= 1);
        let own = RecordId { client, number: 0 }..=RecordId { client, number: u64::MAX };
        self.records.range_mut(own).for_each(|(_, record)| record.viewed = false);
    }

    fn release(&mut self, client: ClientId, id: u64) {
        self.client(client).holds.remove(&id);
        for record in self.client(client).pins.remove(&id).unwrap_or_default() {
            self.record(record).pins -= 1;
        }
    }

    fn sweep(&mut self, id: RecordId) {
        self.loose.remove(&id);
        let record = self.record(id);
        let (memory, len, filed, condition) =
            (record.memory.take(), record.item.len, record.filed, record.condition);
        if let Some(offset) = memory {
            self.free.insert(offset..offset + len);
        }
        if condition != Condition::Held {
            self.records.remove(&id);
            if let Some((file, _)) = filed {
                self.file(file).records -= 1;
            }
        }
    }
}
