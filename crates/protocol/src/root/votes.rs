//! The votes of undecided transactions, and what their members are told.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use millpond_model::{BufferId, ClientId, Error, GroupId, RecordId, Result, error};

use super::{Root, manifests::Comparison};
use crate::{
    catalog::{FENCED, LaneKey, Outcome, TxKey},
    deal::{Deed, Partners},
    message::{Answer, Lane},
    peer::ToKeeper,
    tally::Votes,
    vote::{self, Failure, Seq, Vote},
};

#[derive(Default)]
pub(super) struct Commits {
    pub pending: BTreeMap<LaneKey, BTreeMap<Seq, Transaction>>,
}

#[derive(Default)]
pub(super) struct Transaction {
    pub votes: Votes,
    /// The first vote against it.
    pub refusal: Option<Failure>,
    /// Whether any vote is not for a partial transaction.
    pub strict: bool,
    /// The first of the transactions before it that some member has passed over.
    pub since: Option<Seq>,
    /// The keepers that have each client's vote in their logs, and whether they have it from the client's present
    /// connection too. With the client's rank.
    pub homes: BTreeMap<(ClientId, BufferId), (u32, bool)>,
    /// When its votes were last looked through, and the records, by part, that then lacked their copies.
    pub tallied_at: Option<Duration>,
    pub lacking: Vec<(u64, RecordId)>,
    /// By part and edition.
    pub comparisons: BTreeMap<(u64, u64), Comparison>,
    /// Since when it has had its votes, and the services and servers that it has seen since.
    pub voted_at: Option<Duration>,
    pub met: BTreeSet<Deed>,
    /// What it last waited for, other than votes and copies.
    pub hindrance: Option<String>,
    /// When copies of a rank's vote were last ordered.
    pub witnessed_at: BTreeMap<u32, Duration>,
}

impl Transaction {
    /// The lowest rank's.
    pub fn first(&self) -> &Vote {
        &self.votes.values().next().expect("a transaction begins with a vote").1
    }

    pub fn partners(&self) -> Option<&Partners> {
        self.votes.get(&0)?.1.terms.partners.as_deref()
    }

    fn writes(&self, lane: &LaneKey, stream: &str) -> bool {
        let is_labelled = lane.stream.starts_with('/');
        lane.stream == stream || (is_labelled && self.votes.values().any(|vote| vote.1.writes(stream)))
    }
}

pub(super) fn aborted(lane: &LaneKey, vote: &Vote, reason: impl std::fmt::Display) -> Error {
    about(vote, error!(Aborted, "{} aborted: {reason}", vote.title(&lane.stream)))
}

fn about(vote: &Vote, error: Error) -> Error {
    vote.number().into_iter().fold(error, Error::at_step)
}

impl Root {
    pub(super) fn take_vote(
        &mut self,
        home: BufferId,
        tx: TxKey,
        rank: u32,
        client: ClientId,
        vote: Arc<Vote>,
        spoken: bool,
    ) {
        let transaction = self.commits.pending.entry(tx.lane).or_default().entry(tx.seq).or_default();
        transaction.refusal = transaction.refusal.take().or_else(|| vote.refusal.clone());
        transaction.since = transaction.since.into_iter().chain(vote.terms.since).min();
        transaction.strict |= !vote.terms.partial;
        transaction.tallied_at = None;
        if transaction.votes.get(&rank).is_none_or(|known| known.1.terms.restarts < vote.terms.restarts) {
            transaction.votes.insert(rank, (client, vote));
        }
        transaction.homes.insert((client, home), (rank, spoken));
    }

    pub(super) fn transaction(&self, tx: &TxKey) -> Option<&Transaction> {
        self.commits.pending.get(&tx.lane)?.get(&tx.seq)
    }

    pub(super) fn transaction_mut(&mut self, tx: &TxKey) -> Option<&mut Transaction> {
        self.commits.pending.get_mut(&tx.lane)?.get_mut(&tx.seq)
    }

    pub(super) fn has_voted(&self, tx: &TxKey, client: ClientId) -> bool {
        let mut homes =
            self.transaction(tx).into_iter().flat_map(|own| own.homes.range((client, BufferId(0))..));
        homes.next().is_some_and(|(home, _)| home.0 == client)
    }

    /// A client's undecided votes in a lane, with those of its earlier lives.
    pub(super) fn votes_of(&self, client: ClientId, lane: &LaneKey) -> impl Iterator<Item = (Seq, &Vote)> {
        let seats = self.catalog().roster.clients[&client].seats;
        let rank = seats.group.filter(|seat| seat.0 == lane.group).map_or(0, |seat| seat.1);
        self.commits.pending.get(lane).into_iter().flatten().filter_map(move |(&seq, transaction)| {
            let vote = transaction.votes.get(&rank);
            vote.filter(|vote| vote.0 == client || seats.lasting.is_some()).map(|vote| (seq, &*vote.1))
        })
    }

    /// The lanes, of a group or of all, in which undecided transactions write to a stream.
    pub(super) fn lanes_writing(
        &self,
        stream: &str,
        group: Option<GroupId>,
    ) -> impl Iterator<Item = &LaneKey> {
        let lanes =
            self.commits.pending.range(LaneKey { group: group.unwrap_or_default(), stream: String::new() }..);
        let lanes = lanes.take_while(move |(lane, _)| group.is_none_or(|own| own == lane.group));
        lanes
            .filter(move |(lane, all)| all.values().any(|own| own.writes(lane, stream)))
            .map(|(lane, _)| lane)
    }

    /// The first that is neither decided nor in doubt.
    pub(super) fn next_in(&self, lane: &LaneKey) -> TxKey {
        TxKey::new(lane.clone(), self.catalog().lanes.get(lane).map(|state| state.next).unwrap_or_default())
    }

    /// Whether the lane's next transaction needs nothing more from any member, service or server.
    pub(super) fn is_deciding(&self, lane: &LaneKey) -> bool {
        let tx = self.next_in(lane);
        let has_sources = |(client, vote): &(ClientId, Arc<Vote>)| {
            vote.steps.iter().all(|step| {
                let tx = tx.with_part(vote::part_of(&lane.stream, &step.stream, step.number));
                step.body
                    .records
                    .iter()
                    .all(|&number| self.has_source(&tx, &RecordId { client: *client, number }))
            })
        };
        self.transaction(&tx).is_some_and(|own| {
            (own.voted_at.is_some()
                || own.votes.len() == self.catalog().roster.groups[&lane.group].size as usize)
                && own.refusal.is_none()
                && own.hindrance.is_none()
                && own.votes.values().all(has_sources)
        })
    }

    pub(super) fn has_source(&self, tx: &TxKey, record: &RecordId) -> bool {
        self.lots.all.get(tx).and_then(|lot| lot.records.get(record)).is_some_and(|spot| spot.has_source())
    }

    /// Tells the voters the catalog's outcome.
    pub(super) fn settle(&mut self, tx: &TxKey) {
        let transactions = self.commits.pending.get_mut(&tx.lane).expect("the lane has votes");
        let transaction = transactions.remove(&tx.seq).expect("the transaction has votes");
        if transactions.is_empty() {
            self.commits.pending.remove(&tx.lane);
        }
        if let Some(partners) =
            transaction.partners().filter(|_| self.catalog().outcome(tx) != Outcome::Committed)
        {
            self.call_off(partners);
        }
        for ((client, home), (rank, _)) in transaction.homes {
            let result = self.verdict(tx, rank, &transaction.votes[&rank].1);
            self.tell(home, ToKeeper::Decided { tx: tx.clone(), client, result });
        }
    }

    pub(super) fn verdict(&self, tx: &TxKey, rank: u32, vote: &Vote) -> Result<Answer> {
        let abort_for = |reason: &str| Ok(Answer::Aborted(Failure::from(aborted(&tx.lane, vote, reason))));
        let has_part = || self.catalog().lanes[&tx.lane].has_part_of(tx.seq, rank);
        match self.catalog().outcome(tx) {
            Outcome::Committed if has_part() == Some(true) => Ok(Answer::Committed),
            Outcome::Committed if has_part() == Some(false) => {
                abort_for(&format!("the others committed it without rank {rank}, which they took for dead"))
            }
            Outcome::Aborted(Some(failure)) => {
                Ok(Answer::Aborted(Failure { error: about(vote, failure.error.clone()), ..failure.clone() }))
            }
            Outcome::Aborted(None) => {
                abort_for("another member left, or called resume or rewind, without writing it")
            }
            Outcome::Fenced => abort_for(FENCED),
            Outcome::Committed | Outcome::Forgotten | Outcome::Undecided => {
                let title = vote.title(&tx.lane.stream);
                Err(about(
                    vote,
                    error!(
                        Unavailable,
                        "the outcome of {title} is no longer on record; look for it in steps()"
                    ),
                ))
            }
        }
    }

    pub(super) fn explain_to(
        &self,
        client: ClientId,
        lane: &Lane,
        seq: Seq,
        sub: Option<(u64, String, u32)>,
    ) -> Result<Answer> {
        let (lane, _) = self.seat_in(client, lane)?;
        let of_sub = |(part, name, attempt)| {
            self.explain_sub(&(TxKey { lane: lane.clone(), seq, part }, name, attempt))
        };
        Ok(Answer::Text(sub.and_then(of_sub).unwrap_or_else(|| self.explain(&lane, seq))))
    }

    /// What holds up the lane's transactions up to `seq`.
    pub(super) fn explain(&self, lane: &LaneKey, seq: Seq) -> String {
        let tx = TxKey::new(lane.clone(), self.next_in(lane).seq.min(seq));
        if let Some(shared) = self.catalog().in_doubt().find(|shared| shared.tx.as_ref() == Some(&tx)) {
            return self.explain_doubt(shared);
        }
        let Some(oldest) = self.transaction(&tx) else {
            return "it waits for an earlier one that has begun, and that no member has committed".to_owned();
        };
        let Some(group) = self.catalog().roster.groups.get(&lane.group) else {
            return "it is being decided".to_owned();
        };
        let missing = (0..group.size).filter(|rank| !oldest.votes.contains_key(rank));
        let name = |rank| match group.members.get(&rank) {
            None => format!("{rank} (not joined)"),
            Some(member) if member.lineage.is_some() && self.guests.home_of(member.client).is_none() => {
                format!("{rank} (to be started again)")
            }
            Some(_) => rank.to_string(),
        };
        let ranks: Vec<_> = missing.take(8).map(name).collect();
        let subject = oldest.first().title(&lane.stream);
        let mut lots = self.lots.all.range(tx.clone()..=tx.with_part(u64::MAX));
        match if oldest.voted_at.is_some() { 0 } else { group.size as usize - oldest.votes.len() } {
            0 => match (&oldest.hindrance, lots.find_map(|(_, lot)| lot.hindrance.as_ref())) {
                (Some(hindrance), _) => format!("{subject} waits for {hindrance}"),
                (None, Some(hindrance)) => format!("{subject} waits for room for its copies: {hindrance}"),
                (None, None) => format!("{subject} is being checked and copied"),
            },
            1 => format!("{subject} waits for rank {}", ranks[0]),
            count => {
                format!(
                    "{subject} waits for {count} ranks: {}{}",
                    ranks.join(", "),
                    if count > 8 { ", …" } else { "" }
                )
            }
        }
    }
}
