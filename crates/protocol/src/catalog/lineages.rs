//! The seats that outlast a rank's process, and the checkpoints that its next life may go on from.

use std::collections::BTreeSet;

use millpond_model::{ClientId, GroupId, Serial, StepKey};
use serde::{Deserialize, Serialize};

use super::{Catalog, Effect, Fate, LaneKey, Seats};
use crate::{message::Lane, vote::Seq};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    pub job: u64,
    /// The newest life, and its client, which may have gone.
    pub life: u32,
    pub client: ClientId,
    pub group: Option<(GroupId, u32)>,
    pub lasting: GroupId,
    /// It has given up its seats. A later life still needs its checkpoint to come to that point again.
    pub closed: bool,
}

/// For each lane, the first transaction that a rank had yet to begin. It will not write the earlier ones again.
pub type Horizon = Vec<(LaneKey, Seq)>;

/// A step that stays readable for some ranks of a group, until each has a later one that is settled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub step: StepKey,
    /// With its transaction. `None` for a step that `resume` gave, which a replay from further back reads again.
    pub snapshots: Option<(Seq, StepKey)>,
    pub ranks: BTreeSet<u32>,
    /// It is *settled*, and this empty, once all before it are decided.
    pub horizon: Horizon,
}

impl Lineage {
    pub fn in_lane(&self, lane: &Lane) -> (LaneKey, u32) {
        Seats { group: self.group, alone: self.lasting, lasting: None }.in_lane(lane)
    }

    pub(super) fn seats(&self) -> impl Iterator<Item = (GroupId, u32)> + use<> {
        self.group.into_iter().chain([(self.lasting, 0)])
    }
}

impl Catalog {
    /// The lineage that has this seat.
    pub fn lineage_at(&self, group: GroupId, rank: u32) -> Option<&Lineage> {
        self.roster.lineages.get(&self.roster.groups.get(&group)?.members.get(&rank)?.lineage?)
    }

    /// The lane's transactions before `seq` that still need votes.
    pub fn unsettled(&self, lane: &LaneKey, seq: Seq) -> impl Iterator<Item = Seq> + use<> {
        let state = self.lanes.get(lane);
        let next = state.map(|state| state.next).unwrap_or_default();
        let is_over = state.is_some_and(|state| state.fenced)
            || self.roster.groups.get(&lane.group).is_none_or(|group| !group.has(Fate::Present));
        let first = if next.round == seq.round { next.count } else { 0 };
        (first..if is_over || next >= seq { 0 } else { seq.count }).map(move |count| Seq { count, ..seq })
    }

    /// The steps, and the hidden steps, that checkpoints need.
    pub fn checkpointed(&self) -> impl Iterator<Item = &StepKey> {
        let all = self.checkpoints.values().flatten();
        all.flat_map(|own| own.snapshots.iter().map(|(_, snapshots)| snapshots).chain([&own.step]))
    }

    pub(super) fn add_checkpoint(&mut self, group: GroupId, mut checkpoint: Checkpoint) {
        checkpoint.ranks.retain(|&rank| self.lineage_at(group, rank).is_some());
        if !checkpoint.ranks.is_empty() {
            self.checkpoints.entry(group).or_default().push(checkpoint);
        }
    }

    /// Ranks that have yet to join will resume from it too.
    pub(super) fn hold_resumed(&mut self, id: GroupId, step: &StepKey) {
        let Some(group) = self.roster.groups.get(&id) else { return };
        if group.members.keys().any(|&rank| self.lineage_at(id, rank).is_some()) {
            let (step, ranks) = (step.clone(), (0..group.size).collect());
            let checkpoint = Checkpoint { step, snapshots: None, ranks, horizon: Vec::new() };
            self.checkpoints.entry(id).or_default().push(checkpoint);
        }
    }

    pub(super) fn close_lineage(&mut self, client: ClientId) {
        let Some(id) = self.roster.clients.get(&client).and_then(|known| known.lineage) else { return };
        let Some(lineage) = self.roster.lineages.get_mut(&id).filter(|own| own.client == client) else {
            return;
        };
        lineage.closed = true;
        if !lineage.seats().any(|(group, _)| self.checkpoints.contains_key(&group)) {
            self.roster.lineages.remove(&id);
        }
    }

    /// No life of these will come.
    pub(super) fn forsake(&mut self, lineages: &[u64], effects: &mut Vec<Effect>) {
        for id in lineages {
            let Some(lineage) = self.roster.lineages.remove(id) else { continue };
            if !lineage.closed {
                self.roster.unseat(lineage.seats(), Fate::Died, effects);
            }
            self.see_off(lineage.client, effects);
        }
        let seats = self.roster.lineages.values().flat_map(Lineage::seats);
        let groups: BTreeSet<_> = seats.map(|(group, _)| group).collect();
        let deserted = self.checkpoints.extract_if(.., |group, _| !groups.contains(group));
        let gone = deserted.flat_map(|(_, all)| all).collect();
        self.release_checkpoints(gone, effects);
    }

    pub(super) fn prune_checkpoints(&mut self, effects: &mut Vec<Effect>) {
        let (mut groups, mut gone) = (std::mem::take(&mut self.checkpoints), Vec::new());
        for all in groups.values_mut() {
            for position in 0..all.len() {
                let (earlier, [own, ..]) = all.split_at_mut(position) else { continue };
                let was_settled = own.horizon.is_empty();
                own.horizon.retain(|(lane, seq)| self.unsettled(lane, *seq).next().is_some());
                if own.horizon.is_empty() && !was_settled {
                    earlier.iter_mut().for_each(|other| other.ranks.retain(|rank| !own.ranks.contains(rank)));
                }
            }
            gone.extend(all.extract_if(.., |own| own.ranks.is_empty()));
        }
        self.checkpoints = groups;
        self.release_checkpoints(gone, effects);
    }

    fn release_checkpoints(&self, gone: Vec<Checkpoint>, effects: &mut Vec<Effect>) {
        for Checkpoint { step, snapshots, .. } in gone {
            effects.push(Effect::Changed(step.stream));
            snapshots.into_iter().for_each(|(_, own)| self.release_snapshots(own.serial, effects));
        }
    }

    pub(super) fn release_snapshots(&self, serial: Serial, effects: &mut Vec<Effect>) {
        effects
            .extend(self.checkpointed().all(|step| step.serial != serial).then_some(Effect::Unused(serial)));
    }
}
