//! What the directory's journal says. The archive stores these types, so they are part of its format.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use millpond_model::{
    Address, BufferId, ClusterId, Serial, ServerId, StepKey, StoreId, StreamOptions, cells::Bytes,
    table::Schema,
};
use serde::{Deserialize, Serialize};

use crate::{
    deal::{Deed, Joint},
    file::Filing,
    peer::Peer,
};

/// How to find a server and its buffer. Each server keeps its own in the directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    pub buffer: BufferId,
    pub server: ServerId,
    pub node: String,
    /// Tells apart servers that share a node's name, and count as nodes of their own. The first has 0.
    pub slot: u32,
    /// The machine from which a loopback `address` can be reached.
    pub host: String,
    pub pid: u32,
    pub uid: u32,
    /// A hash of the store's path, by which a copy of the directory knows that the card is not its own.
    pub path_hash: u64,
    /// The node-local folder.
    pub folder: PathBuf,
    /// `None` if it could not listen, and so serves its own node alone.
    pub address: Option<Address>,
    /// It leaves by itself when its last keeper has closed.
    pub embedded: bool,
    /// It takes no client and no data until a transaction adds it.
    pub standby: bool,
}

impl Card {
    /// The node's name in messages.
    pub fn name(&self) -> String {
        Self::name_of(&self.node, self.slot)
    }

    pub fn name_of(node: &str, slot: u32) -> String {
        if slot == 0 { node.to_owned() } else { format!("{node}#{slot}") }
    }

    pub fn peer(&self) -> Peer {
        Peer { buffer: self.buffer, address: self.address }
    }
}

/// One root's time at the head of a cluster. A later one compares higher.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reign {
    /// The epoch in which the cluster was founded or last recovered.
    pub generation: u64,
    /// Raft's. It is 0 in the epoch that founds or recovers.
    pub term: u64,
}

/// Who holds an epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub epoch: u64,
    pub reign: Reign,
    pub card: Card,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EpochState {
    pub number: u64,
    /// `None` if it is unreadable.
    pub contact: Option<Contact>,
    /// Changes while the root lives.
    pub heartbeat: u64,
    pub ended: bool,
}

/// The cluster whose buffers may hold what the directory lacks. No other's are ever adopted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub cluster: ClusterId,
    /// Only voters of this generation may lead.
    pub generation: u64,
    /// The server that founded or recovered it.
    pub card: Card,
}

/// Whether more steps are to be expected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Flow {
    #[default]
    Unwritten,
    Open,
    /// The writers closed cleanly.
    Closed,
    /// A writer died.
    Lost,
    Finished,
}

/// The newest step that `keep` has displaced. A follower that is behind it has missed a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Displaced {
    pub number: u64,
    pub serial: Serial,
}

/// A follower's place: it has had every step up to `position`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub position: Serial,
    /// It wants only steps with a higher number.
    pub after: Option<u64>,
    /// It lets `keep` displace steps that it has not had.
    pub skip: bool,
    /// Steps up to here were displaced before it began, or it has been told that it missed them.
    pub excused: Serial,
}

/// All that is kept about a stream, except its steps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamState {
    pub options: StreamOptions,
    pub flow: Flow,
    pub displaced: Option<Displaced>,
    /// The named followers.
    pub followers: BTreeMap<String, Cursor>,
    /// The names under which its steps are claimed.
    pub claimants: BTreeSet<String>,
    /// For each store that forwards to it, the serial there of the last step that has arrived.
    #[serde(default)]
    pub received: BTreeMap<StoreId, Serial>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepEntry {
    pub serial: Serial,
    pub bytes: u64,
    /// It lacks some ranks.
    pub partial: bool,
}

/// What transactions have done to a step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    /// The claimants that are done with it.
    pub had: BTreeSet<String>,
    /// It goes when all are.
    pub doomed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamContents {
    pub state: StreamState,
    pub steps: BTreeMap<u64, StepEntry>,
    pub marks: BTreeMap<u64, Marks>,
}

/// A table's file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableEntry {
    pub schema: Schema,
    /// It has every write of an earlier era.
    pub cut: Serial,
    /// It has the transactions that were committed up to this.
    pub serial: Serial,
    /// It has these joint transactions, which the journal has yet to forget.
    pub joints: BTreeSet<u64>,
    /// Where some of its ranges began, so that the next servers share the loading.
    pub bounds: Vec<Bytes>,
}

/// The sum of all changes in the journal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    /// `None` after a clean stop.
    pub mark: Option<Mark>,
    pub streams: BTreeMap<String, StreamContents>,
    /// Joint transactions that are not over, by id.
    pub joints: BTreeMap<u64, Joint>,
    /// Their steps, which wait out of sight.
    pub prepared: BTreeSet<StepKey>,
    #[serde(default)]
    pub tables: BTreeMap<String, TableEntry>,
    /// A catalog with an earlier serial may be that of a server which the others went on without.
    #[serde(default)]
    pub death: Serial,
    /// The last, which a new root's catalog may lack. The journal keeps no list of files.
    #[serde(default)]
    pub filing: Filing,
    /// The marked cluster has written files, so that its loss may be theirs.
    #[serde(default)]
    pub has_files: bool,
}

/// A journal record is a list of changes that happen together. They are carried out in their order, and
/// one record never both retracts and publishes the same number of a stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Mark(Option<Mark>),
    /// Creates the stream if need be.
    Stream {
        name: String,
        state: StreamState,
    },
    /// The stream exists, and has no step of this number. A `prepared` step only has to be moved.
    Publish {
        step: StepKey,
        bytes: u64,
        partial: bool,
        prepared: bool,
    },
    /// A `damaged` step is moved to `.millpond/damaged` for a person to look at. Any other is deleted.
    Retract {
        step: StepKey,
        damaged: bool,
    },
    /// The stream has no steps left.
    RemoveStream {
        name: String,
    },
    /// The claimants of this name are done with a step. Without a name, it is doomed.
    MarkStep(StepKey, Option<String>),
    Joint(u64, Option<Joint>),
    /// Writes a step out of sight.
    Prepare(StepKey),
    /// Deletes such a step.
    Discard(StepKey),
    /// Replaces a table's file, or removes it.
    Table(String, Option<TableEntry>),
    Death(Serial),
    /// A record has at most one.
    Files(Filing),
    HasFiles,
}

impl Change {
    /// The step whose bytes it needs.
    pub fn written(&self) -> Option<&StepKey> {
        match self {
            Self::Publish { step, prepared: false, .. } | Self::Prepare(step) => Some(step),
            _ => None,
        }
    }

    pub fn table(&self) -> Option<&str> {
        if let Self::Table(name, _) = self { Some(name) } else { None }
    }

    pub fn stream(&self) -> Option<&str> {
        match self {
            Self::Mark(_)
            | Self::Joint(..)
            | Self::Table(..)
            | Self::Death(_)
            | Self::Files(_)
            | Self::HasFiles => None,
            Self::MarkStep(step, _) | Self::Prepare(step) | Self::Discard(step) => Some(&step.stream),
            Self::Stream { name, .. } | Self::RemoveStream { name } => Some(name),
            Self::Publish { step, .. } | Self::Retract { step, .. } => Some(&step.stream),
        }
    }
}

impl Contents {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Mark(mark) => {
                self.has_files &=
                    self.mark.as_ref().map(|own| own.cluster) == mark.as_ref().map(|own| own.cluster);
                self.mark = mark.clone();
            }
            Change::HasFiles => self.has_files = true,
            Change::Stream { name, state } => {
                let stream = self.streams.entry(name.clone()).or_default();
                for gone in stream.state.claimants.difference(&state.claimants) {
                    stream.marks.values_mut().for_each(|marks| _ = marks.had.remove(gone));
                }
                stream.state = state.clone();
            }
            &Change::Publish { ref step, bytes, partial, .. } => {
                let stream = self.streams.entry(step.stream.clone()).or_default();
                stream.steps.insert(step.number, StepEntry { serial: step.serial, bytes, partial });
                self.prepared.remove(step);
            }
            Change::Retract { step, .. } => {
                if let Some(stream) = self.streams.get_mut(&step.stream) {
                    stream.steps.remove(&step.number);
                    stream.marks.remove(&step.number);
                }
            }
            Change::MarkStep(step, name) => {
                let is_here = self.has(step);
                if let Some(stream) = self.streams.get_mut(&step.stream).filter(|_| is_here) {
                    let marks = stream.marks.entry(step.number).or_default();
                    marks.had.extend(name.clone());
                    marks.doomed |= name.is_none();
                }
            }
            Change::Joint(id, Some(joint)) => drop(self.joints.insert(*id, joint.clone())),
            Change::Joint(id, None) => drop(self.joints.remove(id)),
            Change::Table(name, Some(entry)) => drop(self.tables.insert(name.clone(), entry.clone())),
            Change::Table(name, None) => drop(self.tables.remove(name)),
            Change::Death(serial) => self.death = *serial,
            Change::Files(filing) => self.filing = filing.clone(),
            Change::Prepare(step) => drop(self.prepared.insert(step.clone())),
            Change::Discard(step) => drop(self.prepared.remove(step)),
            Change::RemoveStream { name } => {
                self.streams.remove(name);
            }
        }
    }

    /// Whether the step that this deed is about is here, with its mark.
    pub(crate) fn shows(&self, deed: &Deed) -> bool {
        let step = deed.step().filter(|step| self.has(step));
        let marks = step.and_then(|step| self.streams[&step.stream].marks.get(&step.number));
        marks.is_some_and(|marks| match deed {
            Deed::Have(_, name) => marks.had.contains(name),
            _ => marks.doomed,
        })
    }

    /// Whether this very commit of the step is in the directory.
    pub fn has(&self, step: &StepKey) -> bool {
        let entry = self.streams.get(&step.stream).and_then(|stream| stream.steps.get(&step.number));
        entry.is_some_and(|entry| entry.serial == step.serial)
    }
}

/// A follower that began while no server ran. It leaves this in the directory, so that the next server
/// holds back `keep` for it from its first step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiter {
    /// Random.
    pub id: u64,
    pub stream: String,
    pub cursor: Cursor,
}
