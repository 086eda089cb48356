//! Gives each step to one transaction of each claimants' name, and takes it back from those that fail.

use std::collections::BTreeSet;

use millpond_model::{StepKey, error};

use super::{
    Root,
    requests::{Served, Waiting, or_answer},
};
use crate::{
    catalog::{Claimed, Command, Outcome, TxKey},
    message::{Answer, Claiming},
    vote::{self, Vote},
};

impl Root {
    pub(super) fn claim(&mut self, position: usize, claiming: &Claiming) -> Served {
        let (Waiting { client, id, .. }, Claiming { stream, name, count, .. }) =
            (&self.waiting[position], claiming);
        let (client, id) = (*client, *id);
        let (lane, rank) = or_answer!(self.seat_in(client, &claiming.lane));
        let key = (TxKey::new(lane, claiming.seq), *count);
        if self.catalog().outcome(&key.0) != Outcome::Undecided {
            return Some(match or_answer!(self.verdict(&key.0, rank, &Vote::default())) {
                Answer::Aborted(failure) => Err(failure.error),
                _ => {
                    Err(error!(Aborted, "the other members have committed without this claim on {stream:?}"))
                }
            });
        }
        if self.catalog().streams.get(stream).is_none_or(|known| !known.state.claimants.contains(name)) {
            self.propose(Command::Enrol { stream: stream.clone(), name: name.clone() })?;
        }
        if !self.catalog().claims.contains_key(&key) {
            // It would only be taken back.
            (!self.guests.silent.contains(&client)).then_some(())?;
            let claimed = Claimed { name: name.clone(), step: or_answer!(self.unclaimed(&key.0, claiming)?) };
            self.propose(Command::Claim { tx: key.0.clone(), count: *count, claimed })?;
        }
        match self.catalog().claims[&key].clone() {
            Claimed { step: None, .. } => Some(Ok(Answer::Step(None))),
            Claimed { step: Some(step), name: first } if (&step.stream, &first) == (stream, name) => {
                Some(self.hold(client, id, step)?.map(|opened| Answer::Step(Some(opened))))
            }
            Claimed { step: Some(step), name: first } => Some(Err(error!(
                Invalid,
                "members disagree: one claimed from {:?} as {first:?}, and this one from {stream:?} as {name:?}",
                step.stream
            ))),
        }
    }

    /// The oldest step that is free, or the stream's end. `None` while more may come, or come free.
    fn unclaimed(&self, tx: &TxKey, claiming: &Claiming) -> Option<millpond_model::Result<Option<StepKey>>> {
        let (catalog, Claiming { stream: name, until_finish, .. }) = (self.catalog(), claiming);
        let stream = catalog.streams.get(name)?;
        let owed = || {
            let owed = stream.owed_to(&claiming.name).into_iter().flatten();
            owed.map(|(number, serial)| StepKey { stream: name.clone(), number, serial })
        };
        if let Some(step) = owed().find(|step| !catalog.is_claimed(step, &claiming.name)) {
            return Some(Ok(Some(step)));
        }
        // Transactions that have steps already would wait for each other for ever.
        let mut own = catalog.claims.range((tx.clone(), 0)..=(tx.clone(), u32::MAX));
        let is_over = owed().next().is_none() || own.any(|(_, claimed)| claimed.step.is_some());
        let ending = stream.state.flow.ending(name, *until_finish);
        Some(ending.filter(|_| is_over && catalog.prepared_in(name).next().is_none())?.map(|()| None))
    }

    /// Aborts the transactions that have claims, no vote, and a member that will give none.
    pub(super) fn free_claims(&mut self) -> Option<()> {
        let holders =
            self.catalog().claims.iter().filter(|(_, claimed)| claimed.step.is_some()).map(|(key, _)| &key.0);
        let is_troubled =
            |tx: &&TxKey| self.guests.ailing.contains_key(&tx.lane.group) || !self.guests.silent.is_empty();
        for tx in holders.filter(is_troubled).cloned().collect::<BTreeSet<_>>() {
            let voted = self.commits.pending.get(&tx.lane).into_iter().flatten();
            let next = self.next_in(&tx.lane).seq;
            if tx.seq < next || voted.map(|(&seq, _)| seq).any(|seq| (next..=tx.seq).contains(&seq)) {
                continue;
            }
            let mut members = self.catalog().roster.groups[&tx.lane.group].members.iter();
            let absence = members.find_map(|(rank, member)| {
                Some(format!("rank {rank} (node {}) {}", member.node, self.absence_of(member)?))
            });
            if let Some(absence) = absence {
                let title = vote::title(&tx.lane.stream, None);
                let error = error!(Aborted, "{title} aborted, and its claims went to others: {absence}");
                self.propose(Command::Abort { lane: tx.lane, seq: tx.seq, failure: error.into() })?;
            }
        }
        Some(())
    }
}
