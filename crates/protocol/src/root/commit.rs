//! From votes to outcomes. Within a lane, transactions are decided in the order in which they began.

use std::{collections::BTreeSet, ops::Bound, task::Poll};

use millpond_model::{ClientId, RecordId, StepKey, error};

use super::{
    Root,
    votes::{Transaction, aborted},
};
use crate::{
    assemble::Part,
    catalog::{Command, Deal, Fate, LaneKey, Member, Outcome, Phase, TxKey},
    deal::Deed,
    file::Target,
    message::JOINED,
    tally,
    vote::{self, StepVote},
};

/// Commits wait while this many steps and units are undrained, which bounds the manifests in the log.
const UNDRAINED_MAX: usize = 16_384;

/// `Pending` while the transaction has to wait. The error is the reason to abort it.
pub(super) type Ruling<T> = Poll<Result<T, String>>;

/// Like `?`, on a [`Ruling`].
macro_rules! ruled {
    ($ruling:expr) => {
        std::task::ready!($ruling)?
    };
}

impl Root {
    pub(super) fn decide(&mut self) -> Option<()> {
        for lane in self.commits.pending.keys().cloned().collect::<Vec<_>>() {
            let mut after = Bound::Unbounded;
            while let Some((&seq, _)) =
                self.commits.pending.get(&lane).and_then(|all| all.range((after, Bound::Unbounded)).next())
            {
                let tx = TxKey::new(lane.clone(), seq);
                if self.catalog().outcome(&tx) != Outcome::Undecided {
                    self.settle(&tx);
                } else if seq < self.next_in(&lane).seq {
                    after = Bound::Excluded(seq);
                } else if let Some(command) = self.close_gap(&lane).or_else(|| self.judge(&tx)) {
                    self.propose(command)?;
                } else {
                    break;
                }
            }
        }
        Some(())
    }

    /// Aborts the lane's next transactions if a member has passed over them.
    fn close_gap(&self, lane: &LaneKey) -> Option<Command> {
        let (all, next) = (
            self.commits.pending.get(lane).filter(|_| lane.stream.starts_with(JOINED))?,
            self.next_in(lane).seq,
        );
        let (seq, _) =
            all.iter().find(|(seq, own)| **seq > next && own.since.is_some_and(|since| since <= next))?;
        let error = error!(Aborted, "a transaction aborted: not all of its members used this store in it");
        let (seq, failure) = (vote::Seq { count: seq.count.checked_sub(1)?, ..*seq }, error.into());
        Some(Command::Abort { lane: lane.clone(), seq, failure })
    }

    /// The proposal for the lane's oldest transaction with votes, once there is one to make.
    fn judge(&mut self, tx: &TxKey) -> Option<Command> {
        let Poll::Ready(ruling) = self.rule_on(tx) else { return None };
        let transaction = self.transaction(tx)?;
        Some(match ruling {
            Ok(deal) => Command::Commit(Box::new(deal)),
            Err(reason) => {
                let for_reason = || aborted(&tx.lane, transaction.first(), reason).into();
                let failure = transaction.refusal.clone().unwrap_or_else(for_reason);
                Command::Abort { lane: tx.lane.clone(), seq: tx.seq, failure }
            }
        })
    }

    fn rule_on(&mut self, tx: &TxKey) -> Ruling<Deal> {
        let absent = ruled!(self.attendance(tx));
        if self.is_still_copying(tx) {
            return Poll::Pending;
        }
        let (now, transaction) = (self.now, self.transaction_mut(tx).expect("it has votes"));
        (transaction.tallied_at, transaction.hindrance) = (Some(now), None);
        transaction.voted_at.get_or_insert(now);
        // Out of the root for a moment, so that both can change.
        let votes = std::mem::take(&mut transaction.votes);
        let deal = self.make_deal(tx, &votes, absent);
        self.transaction_mut(tx).expect("it has votes").votes = votes;
        deal
    }

    /// Once no more votes are to be expected, the ranks that have not voted.
    fn attendance(&self, tx: &TxKey) -> Ruling<Vec<u32>> {
        let (transaction, id) = (self.transaction(tx).expect("it has votes"), tx.lane.group);
        let (group, after_gap) = (&self.catalog().roster.groups[&id], *tx != self.next_in(&tx.lane));
        let mut absent = Vec::new();
        if self.guests.ailing.contains_key(&id) || !self.guests.silent.is_empty() {
            // Other claimants, and other writers of its keys, do not wait for the ranks of a group that may never come.
            let has_claims = || {
                let claimants = self.catalog().claims.keys().map(|(own, _)| own);
                claimants.chain(self.holders_of_keys()).any(|own| own.lane.group == id)
            };
            let awaits_latecomers = self.awaits_latecomers(id) && (group.has(Fate::Present) || !has_claims());
            let may_be_filled = !transaction.strict && group.has(Fate::Present);
            for rank in 0..group.size {
                let (member, voted) = (group.members.get(&rank), transaction.votes.contains_key(&rank));
                let node = || member.map_or("", |member| &member.node);
                let reason = match member {
                    None if voted => {
                        return Poll::Ready(Err(format!(
                            "rank {rank} had joined through servers that are lost"
                        )));
                    }
                    None if awaits_latecomers => continue,
                    None => format!("rank {rank} had not joined when other members left"),
                    Some(member) if !voted => match self.absence_of(member) {
                        Some(what) => format!("rank {rank} (node {}) {what}", node()),
                        None => continue,
                    },
                    // An earlier transaction has no vote at all, so a member that has left dooms this one too.
                    Some(member) if after_gap && member.fate != Fate::Present && !may_be_filled => {
                        return Poll::Ready(Err(format!(
                            "rank {rank} (node {}) left before voting for an earlier step",
                            node()
                        )));
                    }
                    Some(_) => continue,
                };
                // Only rank 0 knows what the other stores call it.
                if transaction.strict || (rank == 0 && transaction.first().terms.partners.is_some()) {
                    return Poll::Ready(Err(reason));
                }
                absent.push(rank);
            }
        }
        match &transaction.refusal {
            _ if after_gap => Poll::Pending,
            Some(failure) => Poll::Ready(Err(failure.error.to_string())),
            None if transaction.votes.len() + absent.len() < group.size as usize => Poll::Pending,
            None => Poll::Ready(Ok(absent)),
        }
    }

    /// Why a member that has not voted is not waited for.
    pub(super) fn absence_of(&self, member: &Member) -> Option<String> {
        match member.fate {
            Fate::Present => (member.lineage.is_none() && self.guests.silent.contains(&member.client))
                .then(|| format!("was silent for {:?} without voting", self.config.failure_timeout)),
            Fate::Closed => Some("closed the store before voting".to_owned()),
            Fate::Died => Some("died before voting".to_owned()),
        }
    }

    /// Spares a large transaction a look at all its votes whenever one copy arrives. It gets one on each tick.
    fn is_still_copying(&mut self, tx: &TxKey) -> bool {
        let mut lacking = std::mem::take(&mut self.transaction_mut(tx).expect("it has votes").lacking);
        while lacking.pop_if(|(part, record)| self.is_kept(&tx.with_part(*part), record)).is_some() {}
        let is_coming =
            lacking.last().is_some_and(|(part, record)| self.has_source(&tx.with_part(*part), record));
        let (now, transaction) = (self.now, self.transaction_mut(tx).expect("it has votes"));
        transaction.lacking = lacking;
        is_coming && transaction.tallied_at == Some(now)
    }

    pub(super) fn is_kept(&self, tx: &TxKey, record: &RecordId) -> bool {
        let spot = self.lots.all.get(tx).and_then(|lot| lot.records.get(record));
        spot.is_some_and(|spot| self.has_copies(&spot.holders))
    }

    fn make_deal(&mut self, tx: &TxKey, votes: &tally::Votes, mut absent: Vec<u32>) -> Ruling<Deal> {
        let (transaction, lane) = (self.transaction(tx).expect("it has votes"), &tx.lane);
        let first = &votes.values().next().expect("it has votes").1;
        if let Some((rank, (_, other))) =
            votes.iter().find(|(_, vote)| !lane.stream.starts_with('/') && vote.1.number() != first.number())
        {
            return Poll::Ready(Err(format!(
                "rank {rank} wrote step {} in its place; all members write the same steps in the same order",
                other.number().unwrap_or_default()
            )));
        }
        let flaw = |step: &StepVote, part: Part| {
            let is_final = || {
                self.has_spoken(transaction, part.client) && !self.may_vote_again(tx, part.rank, part.client)
            };
            self.flaw_of(
                &tx.with_part(vote::part_of(&lane.stream, &step.stream, step.number)),
                part,
                is_final,
            )
        };
        let (group, partial) = (&self.catalog().roster.groups[&lane.group], !transaction.strict);
        let is_lost = |&(&rank, (client, vote)): &(&u32, &(ClientId, std::sync::Arc<vote::Vote>))| {
            group.members.get(&rank).is_some_and(|member| member.fate != Fate::Present)
                && vote
                    .steps
                    .iter()
                    .any(|step| flaw(step, Part { rank, client: *client, body: &step.body }).is_some())
        };
        absent.extend(votes.iter().filter(|vote| partial && is_lost(vote)).map(|(&rank, _)| rank));
        absent.sort_unstable();
        if absent.len() == group.size as usize {
            return Poll::Ready(Err("the blocks of all its ranks were lost with their servers".to_owned()));
        }
        let tallies = tally::tally(votes, &absent, flaw)?;
        let present =
            || votes.iter().filter(|(rank, _)| absent.binary_search(rank).is_err()).map(|(_, own)| &own.1);
        let deeds: BTreeSet<Deed> = present().flat_map(|vote| &vote.terms.deeds).cloned().collect();
        let stores =
            |vote: &vote::Vote| vote.terms.partners.as_ref().map(|own| (own.position, own.stores.len()));
        if present().any(|vote| stores(vote) != stores(first)) {
            return Poll::Ready(Err("its members do not all use the same stores".to_owned()));
        }

        for written in deeds.iter().filter_map(Deed::written) {
            if let Target::Anew { seen, .. } = &written.target {
                let checked = seen.path.check_usable().and_then(|()| self.check_may_change(&seen.path));
                checked.map_err(|error| error.to_string())?;
            }
        }

        let steps = ruled!(self.keep_steps(tx, &tallies));
        let partners = first.terms.partners.as_deref().cloned();
        let horizons = self.horizons(lane, votes, &absent);
        let deal =
            Deal { tx: tx.clone(), steps, deeds, absent: partial.then_some(absent), partners, horizons };
        let mut hindrance = self.precedent_of(&deal, first)?;
        if hindrance.is_none() {
            hindrance = self.await_resources(tx, &deal.deeds)?;
        }
        let is_due = hindrance.is_none();
        self.transaction_mut(tx).expect("it has votes").hindrance = hindrance;
        if is_due { Poll::Ready(Ok(deal)) } else { Poll::Pending }
    }

    /// What must be decided or drained first. The error is the reason to abort.
    fn precedent_of(&self, deal: &Deal, vote: &vote::Vote) -> Result<Option<String>, String> {
        let (catalog, group) = (self.catalog(), deal.tx.lane.group);
        // Patches of an open file cannot drain, so they count only while the drain fails.
        let patches = self.drain.trouble.as_ref().map_or(0, |_| catalog.files.patches.len());
        if self.drain.backlog_steps() + catalog.units.len() + patches >= UNDRAINED_MAX {
            return Ok(Some("the drain to catch up".to_owned()));
        }
        if self.is_left_to_strangers() {
            return Ok(Some("a server to take over from those that stop".to_owned()));
        }
        if let Some(hindrance) = self.hindrance_of_tables(deal) {
            return Ok(Some(hindrance));
        }
        let earlier = vote.terms.after.iter();
        let mut earlier =
            earlier.map(|(lane, seq)| TxKey::new(LaneKey { group, stream: lane.clone() }, *seq));
        let is_open =
            |tx: &TxKey| tx.seq >= self.next_in(&tx.lane).seq && catalog.outcome(tx) == Outcome::Undecided;
        match earlier.find(is_open) {
            Some(tx)
                if self.transaction(&tx).is_none() && !catalog.roster.groups[&group].has(Fate::Present) =>
            {
                Err("its members left before voting for an earlier transaction in the same stream".to_owned())
            }
            Some(_) => Ok(Some("an earlier transaction in the same stream".to_owned())),
            None => Ok(self.other_precedent_of(deal)),
        }
    }

    /// The same among the transactions of other groups and stores.
    fn other_precedent_of(&self, deal: &Deal) -> Option<String> {
        let catalog = self.catalog();
        // The directory would lose the step before it has the result that was made from it.
        let of_units = catalog.units.values().flat_map(|unit| &unit.deeds);
        let joints = catalog.joints.values().filter(|shared| shared.phase != Phase::Over);
        let mut used = of_units.chain(joints.flat_map(|shared| &shared.joint.deeds)).filter_map(Deed::step);
        let is_rewritten = |old: &&StepKey| {
            deal.steps.iter().any(|new| new.number == old.number && new.stream == old.stream)
                && !catalog.lists(old)
        };
        if let Some(step) = used.find(is_rewritten) {
            return Some(format!("the drain of the transaction that removed {step}"));
        }
        // Prepared steps have their places in their streams' order. Others that are only prepared can queue up.
        let shared = catalog.in_doubt().find(|shared| {
            let is_ahead = shared.joint.steps.iter().any(|(prepared, _)| {
                let mut steps = deal.steps.iter().filter(|step| step.stream == prepared.stream);
                steps.any(|step| deal.partners.is_none() || step.number == prepared.number)
            });
            is_ahead
                || (deal.partners.is_none() && shared.tx.as_ref().is_some_and(|tx| tx.lane == deal.tx.lane))
        })?;
        Some(format!("an earlier transaction with the store {}", shared.joint.partners.others()))
    }

    /// A client announces what it retains before it repeats its vote to a new home.
    fn has_spoken(&self, transaction: &Transaction, client: ClientId) -> bool {
        match self.guests.home_of(client) {
            Some(home) => transaction.homes.get(&(client, home)).is_some_and(|home| home.1),
            None => !self.catalog().roster.clients.contains_key(&client),
        }
    }

    /// Why a part cannot be used: it is malformed, or no server has a record that its client cannot send again.
    pub(super) fn flaw_of(&self, tx: &TxKey, part: Part, has_spoken: impl Fn() -> bool) -> Option<String> {
        let (lot, Part { rank, client, body }) = (self.lots.all.get(tx), part);
        let spot = |number| lot?.records.get(&RecordId { client, number }).filter(|spot| spot.has_source());
        if body.records.iter().all(|&number| spot(number).is_some()) {
            let record_len =
                |number| body.records.binary_search(&number).ok().and(spot(number)).map(|spot| spot.len);
            let is_sound = crate::assemble::is_well_formed(&body.contribution, record_len);
            return (!is_sound).then(|| format!("the vote of rank {rank} is malformed"));
        }
        has_spoken().then(|| match lot.and_then(|lot| lot.damage.as_ref()) {
            Some(damage) => format!("a block of rank {rank} was damaged before it had its copies: {damage}"),
            None => format!("a block of rank {rank} was lost with its server before it had its copies"),
        })
    }
}
