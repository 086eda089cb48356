//! Transactions that this store shares with others.
//!
//! Each store prepares its part in its catalog and then in its journal, and says so in the deciding directory. The
//! last to be ready commits there, and any may abort until then. So no store needs another's servers, or the
//! client, to settle a transaction.

use std::{collections::BTreeMap, time::Duration};

use millpond_model::{Error, ErrorKind, Result};

use super::{Purpose, Root};
use crate::{
    catalog::{Command, Phase, Shared},
    deal::{Deed, Partners, Stance, Verdict},
    node::{Job, Output, Sabotage},
    vote,
};

const POLL_PERIOD_MIN: Duration = Duration::from_millis(4);
const POLL_PERIOD_MAX: Duration = Duration::from_secs(2);
/// For this long after it has said something new, the root ticks fast.
const HASTE_TIME: Duration = Duration::from_millis(500);

pub(super) type Consultations = BTreeMap<u64, Consultation>;

#[derive(Default)]
pub(super) struct Consultation {
    began_at: Duration,
    /// It was committed before this root's time.
    inherited: bool,
    /// What it last said, and since when.
    stance: Option<(Stance, Duration)>,
    running: bool,
    due_at: Duration,
    /// The last answer, with the stance that got it, and since when it has been the same.
    answer: Option<(Stance, Verdict, Duration)>,
    trouble: Option<(Error, Duration)>,
    /// Why it gives up.
    reason: Option<String>,
}

impl Root {
    /// This store has aborted a transaction without preparing it, so the others need not wait.
    pub(super) fn call_off(&mut self, partners: &Partners) {
        if !self.catalog().joints.contains_key(&partners.id) {
            self.run(Job::Consult(partners.clone(), Stance::GiveUp), Purpose::Consult(None));
        }
    }

    pub(super) fn consulted(&mut self, id: u64, verdict: Result<Verdict>) {
        let (now, Some(own)) = (self.now, self.consultations.get_mut(&id)) else { return };
        let (stance, since) = own.stance.expect("it has said something");
        (own.running, own.due_at) =
            (false, now + ((now - since) / 8).clamp(POLL_PERIOD_MIN, POLL_PERIOD_MAX));
        match verdict {
            Ok(verdict) => {
                let same_since =
                    own.answer.filter(|answer| answer.1 == verdict).map_or(now, |answer| answer.2);
                (own.answer, own.trouble) = (Some((stance, verdict, same_since)), None);
            }
            Err(error) => own.trouble = Some((error, own.trouble.take().map_or(now, |trouble| trouble.1))),
        }
    }

    pub(super) fn is_consulting(&self) -> bool {
        self.consultations
            .values()
            .any(|own| own.stance.is_some_and(|(_, since)| self.now - since < HASTE_TIME))
    }

    pub(super) fn settle_joints(&mut self) -> Option<()> {
        let joints = &self.consensus.replica.catalog.joints;
        self.consultations.retain(|id, _| joints.get(id).is_some_and(|shared| shared.phase != Phase::Over));
        let open = joints.iter().filter(|(_, shared)| shared.phase != Phase::Over);
        for (id, shared) in open.map(|(&id, shared)| (id, shared.clone())).collect::<Vec<_>>() {
            let (began_at, inherited) = (self.now, shared.phase == Phase::Committed);
            self.consultations.entry(id).or_insert(Consultation {
                began_at,
                inherited,
                ..Default::default()
            });
            match self.next_phase(id, &shared) {
                Some((phase, reason)) => self.propose(Command::Resolve { joint: id, phase, reason })?,
                None => self.consult(id, &shared),
            }
        }
        Some(())
    }

    fn next_phase(&mut self, id: u64, shared: &Shared) -> Option<(Phase, String)> {
        let own = &self.consultations[&id];
        // It may only be out of reach for now, unless this store has never said that it is ready.
        let is_gone = own.trouble.as_ref().filter(|(error, since)| {
            error.kind() == ErrorKind::NotFound
                && (!self.drain.directory.joints.contains_key(&id) || self.now - *since > self.config.timeout)
        });
        if let Some((error, _)) = is_gone.filter(|_| !self.drain.is_changing_joint(id)) {
            let reason = error.to_string();
            self.outbox
                .output(Output::Warn(format!("a transaction with another store is given up: {reason}")));
            return Some((Phase::Over, reason));
        }
        let has_deeds = shared.joint.deeds.iter().any(|deed| deed.step().is_some());
        match (shared.phase, own.answer?) {
            (Phase::InDoubt, (_, Verdict::Committed, _)) => {
                let is_held =
                    self.is_cutting_tables() && shared.joint.deeds.iter().any(|deed| deed.table().is_some());
                (!self.has_earlier_doubt(shared) && !is_held).then(|| (Phase::Committed, String::new()))
            }
            (Phase::InDoubt, (_, Verdict::Over, _)) => {
                let reason =
                    own.reason.clone().unwrap_or_else(|| "that store could not commit its part".to_owned());
                Some((Phase::Over, reason))
            }
            (_, (Stance::Done, verdict, _)) if verdict == Verdict::Over || !has_deeds => {
                Some((Phase::Over, String::new()))
            }
            _ => None,
        }
    }

    /// Those that share a stream or a label commit in the order in which they were prepared.
    fn has_earlier_doubt(&self, Shared { joint, tx, .. }: &Shared) -> bool {
        let catalog = self.catalog();
        let in_lane = |tx: &crate::catalog::TxKey| catalog.lanes.get(&tx.lane)?.in_doubt.first().copied();
        let first_serial = joint.steps.iter().map(|(step, _)| step.serial).min();
        tx.as_ref().is_some_and(|tx| in_lane(tx).is_some_and(|first| first < tx.seq))
            || (joint.steps.iter()).any(|(step, _)| {
                catalog.prepared_in(&step.stream).any(|other| Some(other.serial) < first_serial)
            })
    }

    fn consult(&mut self, id: u64, shared: &Shared) {
        let is_synced = !self.drain.unfinished;
        let reason = self.consultations[&id].reason.clone().or_else(|| self.reason_to_give_up(id, shared));
        let stance = match shared.phase {
            Phase::InDoubt if reason.is_some() => Stance::GiveUp,
            Phase::InDoubt if is_synced && self.drain.directory.joints.contains_key(&id) => Stance::Ready,
            Phase::InDoubt if self.breaks(Sabotage::Preparation) => Stance::Ready,
            Phase::InDoubt => Stance::Preparing,
            _ if is_synced && !self.catalog().units.values().any(|unit| unit.joint == Some(id)) => {
                Stance::Done
            }
            _ => return,
        };
        let (now, own) = (self.now, self.consultations.get_mut(&id).expect("it was just made"));
        own.reason = reason;
        if own.running {
            return;
        }
        if own.stance.is_none_or(|(last, _)| last != stance) {
            (own.stance, own.due_at) = (Some((stance, now)), now);
        }
        if now >= own.due_at {
            own.running = true;
            self.run(Job::Consult(shared.joint.partners.clone(), stance), Purpose::Consult(Some(id)));
        }
    }

    /// Giving up is always safe. It is put off while the others may yet get ready.
    fn reason_to_give_up(&self, id: u64, shared: &Shared) -> Option<String> {
        let (own, catalog) = (&self.consultations[&id], self.catalog());
        let (waited, limit) = (self.now - own.began_at, self.config.failure_timeout);
        if shared.phase != Phase::InDoubt {
            return None;
        } else if !self.drain.directory.joints.contains_key(&id) {
            let mut steps =
                shared.joint.steps.iter().filter_map(|(step, _)| catalog.buffered.get(&step.serial));
            if let Some(cause) = steps.find_map(|step| self.cause_of_loss(&step.tx)) {
                return Some(format!("a step of it was lost: {cause}"));
            }
            let mut lodged = shared.joint.deeds.iter().filter_map(Deed::lodged);
            if let Some(lost) = lodged.find(|lodged| !catalog.has_intents_of(lodged)) {
                return Some(format!("its writes to the table {:?} were lost", lost.table));
            }
            if let Some(trouble) = self.drain.trouble.as_ref().filter(|_| waited > limit) {
                return Some(trouble.to_string());
            }
        }
        let group = shared.tx.as_ref().and_then(|tx| catalog.roster.groups.get(&tx.lane.group));
        let is_attended = || {
            let is_there = |group: &crate::catalog::Group| {
                group.members.values().all(|member| self.absence_of(member).is_none())
            };
            group.is_some_and(is_there) && !self.is_stopping()
        };
        match own.answer {
            Some((Stance::Ready, Verdict::Open { .. }, since))
                if self.now - since > self.config.heartbeat_patience() =>
            {
                Some("that store's servers have stopped".to_owned())
            }
            _ if waited > self.config.timeout => {
                Some(format!("it was not ready within {:?}", self.config.timeout))
            }
            _ if waited > limit && !is_attended() => {
                Some(format!("its process has gone, and it was not ready within {limit:?}"))
            }
            _ => None,
        }
    }

    /// Whether the servers may stop. What is then left in the journal, the next ones settle.
    pub(super) fn joints_are_at_rest(&self) -> bool {
        self.catalog().joints.iter().all(|(id, shared)| {
            let Some(own) = self.consultations.get(id) else { return false };
            let since = own.stance.map_or(self.now, |stance| stance.1);
            let has_spoken = matches!(own.answer, Some((Stance::Done, ..)));
            self.drain.directory.joints.contains_key(id)
                && (own.trouble.is_some() || shared.phase == Phase::Committed)
                && ((own.inherited && has_spoken) || self.now - since > self.config.failure_timeout)
        })
    }

    pub(super) fn explain_doubt(&self, Shared { joint, tx, phase }: &Shared) -> String {
        let step = joint.steps.first().map(|(step, _)| (step.stream.as_str(), step.number));
        let title = vote::title(tx.as_ref().map_or("/", |tx| &tx.lane.stream), step);
        let trouble = self.consultations.get(&joint.partners.id).and_then(|own| own.trouble.as_ref());
        let (others, trouble) =
            (joint.partners.others(), trouble.map_or(String::new(), |own| format!(" ({})", own.0)));
        match phase {
            Phase::InDoubt if !self.drain.directory.joints.contains_key(&joint.partners.id) => {
                format!("{title}, shared with the store {others}, waits for this store's drain{trouble}")
            }
            Phase::InDoubt => format!("{title} waits for the store {others}{trouble}"),
            _ => format!("{title} has committed, and waits for the store {others} to drain it{trouble}"),
        }
    }
}
