//! Tells the members of a sub-transaction how it stands, before the whole is decided.
//!
//! None of this is logged. The votes repeat what counts, and a new root hears the pledges again.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use millpond_model::{ClientId, error};

use super::{
    Root,
    requests::{Served, Waiting, or_answer},
};
use crate::{
    catalog::{Outcome, TxKey},
    message::{Answer, Lane, ToClient},
    tally,
    vote::{Party, Seq, SubVote, Vote},
};

/// By step, name and attempt.
pub(super) type Tries = BTreeMap<(TxKey, String, u32), Try>;

#[derive(Default)]
pub(super) struct Try {
    pledges: BTreeMap<u32, Pledged>,
    pledged_at: Duration,
    result: Option<Result<(), String>>,
}

struct Pledged {
    client: ClientId,
    sub: Arc<SubVote>,
    /// The request that waits to hear, while its connection lasts.
    request: Option<u64>,
}

impl Root {
    pub(super) fn pledge(
        &mut self,
        position: usize,
        lane: &Lane,
        (seq, part): (Seq, u64),
        sub: &Arc<SubVote>,
    ) -> Served {
        let Waiting { client, id, .. } = self.waiting[position];
        let (lane, rank) = or_answer!(self.seat_in(client, lane));
        let tx = TxKey { lane, seq, part };
        if self.catalog().outcome(&tx) != Outcome::Undecided {
            return self.fate_of_sub(&tx, rank, sub);
        }
        if !std::mem::replace(&mut self.waiting[position].proposed, true) {
            let own = self.tries.entry((tx, sub.name.clone(), sub.attempt)).or_default();
            own.pledged_at = self.now;
            own.pledges.insert(rank, Pledged { client, sub: sub.clone(), request: Some(id) });
            own.result
                .clone()
                .into_iter()
                .for_each(|result| self.send(client, ToClient::Judged { id, result }));
        }
        None
    }

    fn fate_of_sub(&self, tx: &TxKey, rank: u32, SubVote { name, .. }: &SubVote) -> Served {
        let verdict = self.verdict(tx, rank, &Vote::default());
        let lot = self.lots.all.get(tx).filter(|_| self.lots.steps.contains_key(tx));
        Some(match (verdict, lot.and_then(|lot| lot.manifest.as_ref())) {
            (Ok(Answer::Committed), None) => {
                Err(error!(Unavailable, "its step has committed; look in the step's missing for {name:?}"))
            }
            (Ok(Answer::Committed), Some(manifest)) if manifest.meta.missing.subs.contains(name) => {
                Ok(Answer::Aborted(error!(Aborted, "its step has committed without {name:?}").into()))
            }
            (verdict, _) => verdict,
        })
    }

    pub(super) fn forget_pledger(&mut self, client: ClientId) {
        let pledges = self.tries.values_mut().flat_map(|own| own.pledges.values_mut());
        pledges.filter(|pledged| pledged.client == client).for_each(|pledged| pledged.request = None);
    }

    pub(super) fn judge_subs(&mut self) {
        let mut tries = std::mem::take(&mut self.tries);
        tries.retain(|key, _| self.catalog().outcome(&key.0) == Outcome::Undecided);
        let forgone: Vec<_> = (tries.iter().filter(|(key, _)| key.2 == SubVote::NO_MORE))
            .map(|(key, own)| (key.clone(), own.pledges.keys().copied().collect::<Vec<_>>()))
            .collect();
        for (key, own) in tries.iter_mut().filter(|(_, own)| own.result.is_none()) {
            let quitters = forgone.iter().find(|(last, _)| (&last.0, &last.1) == (&key.0, &key.1));
            own.result = self.judge_try(&key.0, own, quitters.map_or(&[], |own| &own.1));
            let waiting = own.pledges.values().filter_map(|pledged| Some((pledged.client, pledged.request?)));
            for ((client, id), result) in waiting.zip(own.result.iter().cycle()) {
                self.send(client, ToClient::Judged { id, result: result.clone() });
            }
        }
        self.tries = tries;
    }

    pub(super) fn explain_sub(&self, key: &(TxKey, String, u32)) -> Option<String> {
        let Try { pledges, .. } = self.tries.get(key).filter(|own| own.result.is_none())?;
        let lacking = match &pledges.values().next()?.sub.party {
            Party::Ranks(ranks) => {
                let ranks: Vec<_> = ranks.iter().filter(|rank| !pledges.contains_key(rank)).take(8).collect();
                (!ranks.is_empty()).then(|| format!("the ranks {ranks:?}"))
            }
            &Party::Count(count) => (count as usize > pledges.len())
                .then(|| format!("{} more of its {count} ranks", count as usize - pledges.len())),
        };
        Some(format!(
            "the sub-transaction {:?} waits for {}",
            key.1,
            lacking.unwrap_or_else(|| "its copies".to_owned())
        ))
    }

    /// The ranks that are `quitters` make no more tries.
    fn judge_try(
        &self,
        tx: &TxKey,
        Try { pledges, pledged_at, .. }: &Try,
        quitters: &[u32],
    ) -> Option<Result<(), String>> {
        let (group, first) = (&self.catalog().roster.groups[&tx.lane.group], &pledges.values().next()?.sub);
        let latecomers = self.awaits_latecomers(tx.lane.group);
        // A member that has voted has made its pledge, though that may not have been looked at yet.
        let has_pledged = |vote: &Vote| {
            let mut subs = vote.steps.iter().flat_map(|step| &step.subs);
            subs.any(|sub| sub.name == first.name && sub.attempt >= first.attempt)
        };
        let may_come = |rank: &u32| match group.members.get(rank) {
            _ if pledges.contains_key(rank) || quitters.contains(rank) => false,
            None => latecomers && *rank < group.size,
            Some(member) => {
                let vote = self.transaction(tx).and_then(|own| own.votes.get(rank));
                let is_there = self.absence_of(member).is_none();
                // One that has voted and gone leaves the outcome to the whole.
                vote.map_or(is_there, |vote| has_pledged(&vote.1))
            }
        };
        // Nobody knows whether one that has gone was to be counted, so the others are awaited only for a while.
        let has_gone = |rank: &u32| {
            let member = &group.members[rank];
            !pledges.contains_key(rank)
                && self.absence_of(member).is_some()
                && self.transaction(tx).is_none_or(|own| !own.votes.contains_key(rank))
        };
        let is_overdue =
            || self.now - *pledged_at > self.config.failure_timeout && group.members.keys().any(has_gone);
        let to_come: Vec<_> = match &first.party {
            Party::Ranks(ranks) => ranks.iter().copied().filter(may_come).collect(),
            Party::Count(_) if is_overdue() => Vec::new(),
            &Party::Count(count) => (0..group.size).filter(may_come).take(count as usize).collect(),
        };
        let all: Vec<_> =
            pledges.iter().map(|(&rank, pledged)| (rank, pledged.client, &*pledged.sub)).collect();
        let has_spoken = |rank, client| {
            pledges[&rank].request.is_some() || !self.catalog().roster.clients.contains_key(&client)
        };
        let flaw =
            |part: crate::assemble::Part| self.flaw_of(tx, part, || has_spoken(part.rank, part.client));
        match tally::judge_sub(&all, &to_come, flaw)? {
            Ok(parts) => {
                let mut records = parts.iter().flat_map(|part| part.records());
                records.all(|record| self.is_kept(tx, &record)).then_some(Ok(()))
            }
            Err(reason) => Some(Err(reason)),
        }
    }
}
