//! What a node-local log holds: a snapshot, and the entries after it.

use std::{collections::BTreeMap, panic::catch_unwind};

use millpond_model::{BufferId, ClusterId, Result, error};
use serde::{Deserialize, Serialize};

use crate::{
    catalog::{
        Outcome, TxKey,
        replica::{Progress, Replica},
    },
    codec,
    journal::Contents,
    keeper,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Entry {
    Kept(keeper::Entry),
    Catalog(Progress),
    /// The server takes a new seat in Raft.
    Reseated(Box<Replica>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Buffer {
    pub(super) kept: keeper::State,
    pub(super) replica: Option<Replica>,
}

impl Buffer {
    /// An empty one, whose pool has pages up to `grown_bytes`. Its snapshot is the log's first frame.
    pub fn new(id: BufferId, capacity: u64, grown_bytes: u64) -> Self {
        Self { kept: keeper::State::new(id, capacity, grown_bytes), replica: None }
    }

    /// The state machines assert what their entries rely on, so frames of two logs, or with one left out, fail there.
    pub fn replay(frames: &[Vec<u8>]) -> Result<Self> {
        catch_unwind(|| Self::replay_trusting(frames)).unwrap_or_else(|_| {
            Err(error!(Corrupt, "the node-local log has entries that contradict each other"))
        })
    }

    fn replay_trusting(frames: &[Vec<u8>]) -> Result<Self> {
        let (snapshot, rest) =
            frames.split_first().ok_or_else(|| error!(Corrupt, "the node-local log is empty"))?;
        let mut buffer: Self = codec::decode("the node-local log", snapshot)?;
        rest.iter().try_for_each(|frame| buffer.apply_observed(frame, |_, _| {}))?;
        Ok(buffer)
    }

    pub(super) fn apply_observed(
        &mut self,
        frame: &[u8],
        mut observe: impl FnMut(&keeper::State, &Replica),
    ) -> Result<()> {
        for entry in codec::decode::<Vec<Entry>>("the node-local log", frame)? {
            match entry {
                Entry::Kept(entry) => self.kept.apply(entry),
                Entry::Catalog(progress) => {
                    let replica = self.replica.as_mut().expect("it has a seat");
                    replica.apply(progress, &mut Vec::new(), |replica| observe(&self.kept, replica))
                }
                Entry::Reseated(replica) => observe(&self.kept, self.replica.insert(*replica)),
            }
        }
        Ok(())
    }

    pub fn snapshot(&self) -> Vec<u8> {
        codec::encode(self)
    }

    pub fn id(&self) -> BufferId {
        self.kept.buffer
    }

    /// `None` until it has joined one.
    pub fn cluster(&self) -> Option<ClusterId> {
        self.kept.cluster
    }

    /// Only the cluster that the journal marks continues the directory's history.
    pub fn is_marked_in(&self, contents: &Contents) -> bool {
        contents.mark.as_ref().is_some_and(|mark| Some(mark.cluster) == self.cluster())
    }

    /// The sizes of the steps that it has a part of, that `contents` lacks, and that are committed or may yet be.
    pub fn undrained(&self, contents: &Contents) -> Vec<u64> {
        let mut lots = BTreeMap::<&TxKey, u64>::new();
        for record in self.kept.records.values().filter(|record| record.condition == keeper::Condition::Held)
        {
            *lots.entry(&record.item.tx).or_default() += record.item.len;
        }
        lots.extend(self.kept.manifests.iter().map(|(tx, manifest)| (tx, manifest.bytes())));
        let Some(catalog) = self.replica.as_ref().map(|replica| &replica.catalog) else {
            return lots.into_values().collect();
        };
        let committed = catalog.buffered.values().filter(|step| lots.contains_key(&step.tx));
        let committed = committed.filter(|step| {
            catalog.files.patches.contains_key(&step.key.serial)
                || (catalog.lists(&step.key) && !contents.has(&step.key))
        });
        let may_commit = |tx: &TxKey| {
            let yes = self
                .kept
                .votes
                .iter()
                .filter(|(key, vote)| key.0 == tx.with_part(0) && vote.1.refusal.is_none());
            catalog.outcome(tx) == Outcome::Undecided
                && (catalog.members.all.len() > 1
                    || yes.count() == catalog.roster.groups[&tx.lane.group].size as usize)
        };
        let voted = lots.iter().filter(|(tx, _)| may_commit(tx)).map(|(_, &bytes)| bytes);
        // A rename, a removal or an empty file has no patch.
        let names = catalog.files.due.first().filter(|_| catalog.files.patches.is_empty()).map(|_| 0);
        committed.map(|step| step.bytes).chain(voted).chain(names).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_about_what_the_log_lacks_is_damage() {
        let unknown_client = Entry::Kept(keeper::Entry::Closed(millpond_model::ClientId(7)));
        for entry in [unknown_client, Entry::Catalog(Progress::default())] {
            let frames = [Buffer::new(BufferId(1), 0, 0).snapshot(), codec::encode(&vec![entry])];
            assert_eq!(Buffer::replay(&frames).unwrap_err().kind(), millpond_model::ErrorKind::Corrupt);
        }
    }
}
