//! From votes to outcomes. Within a lane, transactions are decided in the order in which they began.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use millpond_model::{BufferId, ClientId, Error, ErrorKind, RecordId, Result, error};

use super::{Purpose, Root};
use crate::{
    assemble::{self, Part},
    catalog::{Command, Fate, LaneKey, Outcome, TxKey},
    manifest::Manifest,
    message::{Answer, Lane},
    node::Job,
    peer::ToKeeper,
    vote::{Ballot, Contribution, Failure, Form, Piece, Seq, Vote},
};

/// Commits wait while this many steps are undrained, which bounds the manifests in the log.
const UNDRAINED_STEPS_MAX: usize = 16_384;
const DIGEST_RETRY_PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Commits {
    pub pending: BTreeMap<LaneKey, BTreeMap<Seq, Transaction>>,
}

#[derive(Default)]
pub(super) struct Transaction {
    votes: BTreeMap<u32, (ClientId, Arc<Vote>)>,
    /// The keepers that have each client's vote in their logs.
    homes: BTreeSet<(ClientId, BufferId)>,
    /// Those that have it from the client's present connection, and not only from their logs.
    spoken: BTreeSet<(ClientId, BufferId)>,
    /// `Some(None)` while the job runs.
    digests: Option<Option<Result<Vec<u128>>>>,
    digest_at: Duration,
}

impl Transaction {
    fn number(&self) -> u64 {
        self.votes.values().next().expect("a transaction begins with a vote").1.step
    }

    fn records(&self) -> impl Iterator<Item = RecordId> {
        self.votes.values().flat_map(|(client, vote)| {
            vote.records.iter().map(|&number| RecordId { client: *client, number })
        })
    }

    fn is_unanimous(&self, size: u32) -> bool {
        self.votes.len() == size as usize && self.contributions().count() == size as usize
    }

    fn contributions(&self) -> impl Iterator<Item = (ClientId, &Contribution)> {
        self.votes.values().filter_map(|(client, vote)| match &vote.ballot {
            Ballot::Yes(contribution) => Some((*client, contribution)),
            Ballot::No(_) => None,
        })
    }

    /// Each rank's copies of arrays that several ranks put whole, as (rank, position of the variable).
    fn repeats(&self) -> Vec<(usize, usize)> {
        let mut by_name = BTreeMap::<&str, Vec<_>>::new();
        for (rank, (_, contribution)) in self.contributions().enumerate() {
            for (position, variable) in contribution.variables.iter().enumerate() {
                if variable.declared.form == Form::Whole {
                    by_name.entry(&variable.name).or_default().push((rank, position));
                }
            }
        }
        by_name.into_values().filter(|copies| copies.len() > 1).flatten().collect()
    }
}

fn aborted(stream: &str, number: u64, reason: impl std::fmt::Display) -> Error {
    error!(Aborted, "step {number} of {stream:?} aborted: {reason}").at_step(number)
}

pub(super) const FENCED: &str = "a later run has taken over the stream, so this one must stop writing it";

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
        transaction.votes.entry(rank).or_insert((client, vote));
        transaction.homes.insert((client, home));
        if spoken {
            transaction.spoken.insert((client, home));
        } else {
            transaction.spoken.remove(&(client, home));
        }
    }

    fn transaction(&self, lane: &LaneKey, seq: Seq) -> Option<&Transaction> {
        self.commits.pending.get(lane)?.get(&seq)
    }

    fn transaction_mut(&mut self, tx: &TxKey) -> Option<&mut Transaction> {
        self.commits.pending.get_mut(&tx.lane)?.get_mut(&tx.seq)
    }

    pub(super) fn has_voted(&self, tx: &TxKey, client: ClientId) -> bool {
        let homes = self.transaction(&tx.lane, tx.seq).map(|transaction| &transaction.homes);
        homes
            .and_then(|homes| homes.range((client, BufferId(0))..).next())
            .is_some_and(|home| home.0 == client)
    }

    /// A client's undecided votes in a lane.
    pub(super) fn votes_of(&self, client: ClientId, lane: &LaneKey) -> impl Iterator<Item = (Seq, &Vote)> {
        let seat = self.catalog().roster.clients[&client].seats.group;
        let rank = seat.filter(|seat| seat.0 == lane.group).map_or(0, |seat| seat.1);
        self.commits.pending.get(lane).into_iter().flatten().filter_map(move |(&seq, transaction)| {
            transaction.votes.get(&rank).filter(|vote| vote.0 == client).map(|vote| (seq, &*vote.1))
        })
    }

    /// Whether the lane's next transaction needs nothing more from any member.
    pub(super) fn is_deciding(&self, lane: &LaneKey) -> bool {
        let seq = self.catalog().lanes.get(lane).map(|state| state.next).unwrap_or_default();
        let tx = TxKey { lane: lane.clone(), seq };
        self.transaction(lane, seq).is_some_and(|transaction| {
            transaction.is_unanimous(self.catalog().roster.groups[&lane.group].size)
                && transaction.records().all(|id| self.has_source(&tx, &id))
        })
    }

    fn has_source(&self, tx: &TxKey, record: &RecordId) -> bool {
        self.lots.all.get(tx).and_then(|lot| lot.records.get(record)).is_some_and(|spot| spot.has_source())
    }

    pub(super) fn decide(&mut self) -> Option<()> {
        for lane in self.commits.pending.keys().cloned().collect::<Vec<_>>() {
            while let Some((&seq, _)) = self.commits.pending.get(&lane).and_then(BTreeMap::first_key_value) {
                let tx = TxKey { lane: lane.clone(), seq };
                if self.catalog().outcome(&tx) != Outcome::Undecided {
                    self.settle(&tx);
                } else if let Some(command) = self.judge(&tx) {
                    self.propose(command)?;
                } else {
                    break;
                }
            }
        }
        Some(())
    }

    /// The proposal for the lane's oldest transaction with votes, once there is one to make.
    fn judge(&mut self, tx: &TxKey) -> Option<Command> {
        let (lane, seq) = (&tx.lane, tx.seq);
        let next = self.catalog().lanes.get(lane).map(|state| state.next).unwrap_or_default();
        let transaction = self.transaction(lane, seq)?;
        let number = transaction.number();
        let abort = |failure| Some(Command::Abort { lane: lane.clone(), seq, failure });
        let abort_for = |reason: String| abort(aborted(&lane.stream, number, reason).into());

        if let Some(reason) = self.absentee(lane, transaction, seq != next) {
            let own = transaction.votes.values().find_map(|(_, vote)| vote.ballot.failure());
            return own.map_or_else(|| abort_for(reason), |failure| abort(failure.clone()));
        }
        if seq != next {
            return None;
        }
        if let Some(failure) = transaction.votes.values().find_map(|(_, vote)| vote.ballot.failure()) {
            return abort(failure.clone());
        }
        if transaction.votes.len() < self.catalog().roster.groups[&lane.group].size as usize {
            return None;
        }
        if let Some((rank, (_, vote))) = transaction.votes.iter().find(|(_, (_, vote))| vote.step != number) {
            let other = vote.step;
            return abort_for(format!(
                "rank {rank} wrote step {other} in its place; all members write the same steps in the same order"
            ));
        }
        if let Some(reason) = self.lost_part(tx, transaction) {
            return abort_for(reason);
        }
        let lot = self.lots.all.get(tx);
        let is_kept =
            |id| lot.and_then(|lot| lot.records.get(&id)).is_some_and(|spot| self.has_copies(&spot.holders));
        if !transaction.records().all(is_kept) || self.drain.backlog_steps() >= UNDRAINED_STEPS_MAX {
            return None;
        }
        if lot.is_none_or(|lot| lot.manifest.is_none()) {
            match self.assemble(tx)? {
                Ok(manifest) => self.lots.lot(tx).manifest = Some(Arc::new(manifest)),
                Err(reason) => return abort_for(reason),
            }
        }
        self.place_manifest(tx);
        let lot = &self.lots.all[tx];
        let bytes = lot.manifest.as_ref()?.meta.bytes();
        self.has_copies(&lot.keepers).then(|| Command::Commit { lane: lane.clone(), seq, number, bytes })
    }

    /// Names a member with a record that no server has, and that it cannot send again.
    fn lost_part(&self, tx: &TxKey, transaction: &Transaction) -> Option<String> {
        // A client announces what it retains before it repeats its vote to a new home.
        let has_spoken = |client| match self.guests.home_of(client) {
            Some(home) => transaction.spoken.contains(&(client, home)),
            None => !self.catalog().roster.clients.contains_key(&client),
        };
        let lost = transaction.records().find(|id| !self.has_source(tx, id) && has_spoken(id.client))?;
        let (rank, _) = transaction.votes.iter().find(|(_, vote)| vote.0 == lost.client)?;
        let damage = self.lots.all.get(tx).and_then(|lot| lot.damage.as_ref());
        Some(match damage {
            Some(damage) => format!("a block of rank {rank} was damaged before it had its copies: {damage}"),
            None => format!("a block of rank {rank} was lost with its server before it had its copies"),
        })
    }

    /// Names a member whose vote will not come. `after_gap` means that an earlier transaction has no vote
    /// at all, so a member that has left dooms this one even though it voted.
    fn absentee(&self, lane: &LaneKey, transaction: &Transaction, after_gap: bool) -> Option<String> {
        if !self.guests.ailing.contains_key(&lane.group) && self.guests.silent.is_empty() {
            return None;
        }
        let group = &self.catalog().roster.groups[&lane.group];
        for (rank, member) in &group.members {
            let voted = transaction.votes.contains_key(rank);
            let what = match member.fate {
                Fate::Present if !voted && self.guests.silent.contains(&member.client) => {
                    format!("was silent for {:?} without voting", self.config.failure_timeout)
                }
                Fate::Present => continue,
                _ if voted && !after_gap => continue,
                _ if voted => "left before voting for an earlier step".to_owned(),
                Fate::Closed => "closed the store before voting".to_owned(),
                Fate::Died => "died before voting".to_owned(),
            };
            return Some(format!("rank {rank} (node {}) {what}", member.node));
        }
        let missing = (0..group.size).find(|rank| !group.members.contains_key(rank))?;
        (!self.awaits_latecomers(lane.group))
            .then(|| format!("rank {missing} had not joined when other members left"))
    }

    /// `None` while arrays that several ranks put whole are being compared.
    fn assemble(&mut self, tx: &TxKey) -> Option<Result<Manifest, String>> {
        let transaction = self.transaction(&tx.lane, tx.seq)?;
        let contributions: Vec<_> = transaction.contributions().collect();
        for (rank, ((client, contribution), (_, vote))) in
            contributions.iter().zip(transaction.votes.values()).enumerate()
        {
            let record_len = |number| {
                vote.records.binary_search(&number).ok()?;
                Some(self.lots.all[tx].records[&RecordId { client: *client, number }].len)
            };
            if !assemble::is_well_formed(contribution, record_len) {
                return Some(Err(format!("the vote of rank {rank} is malformed")));
            }
        }
        let repeats = transaction.repeats();
        let mut digests = BTreeMap::<usize, BTreeMap<usize, u128>>::new();
        if !repeats.is_empty() {
            let Some(known) = &transaction.digests else {
                (self.now >= transaction.digest_at).then_some(())?;
                let (mut records, mut arrays) = (Vec::new(), Vec::new());
                for &(rank, position) in &repeats {
                    let (client, contribution) = contributions[rank];
                    let renumber = |piece: &Piece| {
                        records.push(RecordId { client, number: piece.record });
                        Piece { record: records.len() as u64 - 1, ..*piece }
                    };
                    arrays.push(
                        contribution.variables[position].blocks[0].pieces.iter().map(renumber).collect(),
                    );
                }
                self.transaction_mut(tx)?.digests = Some(None);
                self.run(
                    Job::Digest { records: self.located(tx, &records), arrays },
                    Purpose::Digest(tx.clone()),
                );
                return None;
            };
            match known.as_ref()? {
                Ok(known) => {
                    for (&(rank, position), &digest) in repeats.iter().zip(known) {
                        digests.entry(rank).or_default().insert(position, digest);
                    }
                }
                Err(error) => return Some(Err(error.to_string())),
            }
        }
        let part =
            |(rank, (client, contribution))| Part { client, contribution, digests: digests.get(&rank) };
        Some(assemble::assemble(&contributions.into_iter().enumerate().map(part).collect::<Vec<_>>()))
    }

    pub(super) fn digested(&mut self, tx: TxKey, digests: Result<Vec<u128>>) {
        let retry_at = self.now + DIGEST_RETRY_PERIOD;
        match (self.transaction_mut(&tx), digests) {
            (None, _) => {}
            (Some(transaction), Err(error)) if error.kind() == ErrorKind::Unavailable => {
                (transaction.digests, transaction.digest_at) = (None, retry_at)
            }
            (Some(transaction), digests) => transaction.digests = Some(Some(digests)),
        }
    }

    /// Tells the voters the catalog's outcome.
    fn settle(&mut self, tx: &TxKey) {
        let transactions = self.commits.pending.get_mut(&tx.lane).expect("the lane has votes");
        let Transaction { votes, homes, .. } =
            transactions.remove(&tx.seq).expect("the transaction has votes");
        if transactions.is_empty() {
            self.commits.pending.remove(&tx.lane);
        }
        let numbers: BTreeMap<_, _> = votes.into_values().map(|(client, vote)| (client, vote.step)).collect();
        for (client, home) in homes {
            let result = self.verdict(tx, numbers.get(&client).copied().unwrap_or_default());
            self.tell(home, ToKeeper::Decided { tx: tx.clone(), client, result });
        }
    }

    fn verdict(&self, tx: &TxKey, number: u64) -> Result<Answer> {
        let stream = &tx.lane.stream;
        let abort_for = |reason| Ok(Answer::Aborted(Failure::from(aborted(stream, number, reason))));
        match self.catalog().outcome(tx) {
            Outcome::Committed => Ok(Answer::Committed),
            Outcome::Aborted(Some(failure)) => Ok(Answer::Aborted(Failure {
                error: failure.error.clone().at_step(number),
                ..failure.clone()
            })),
            Outcome::Aborted(None) => {
                abort_for("another member left, or called resume or rewind, without writing it")
            }
            Outcome::Fenced => abort_for(FENCED),
            Outcome::Forgotten | Outcome::Undecided => Err(error!(
                Unavailable,
                "the outcome of step {number} of {stream:?} is no longer on record; look for it in steps()"
            )
            .at_step(number)),
        }
    }

    pub(super) fn explain_to(&self, client: ClientId, lane: &Lane, seq: Seq) -> Result<Answer> {
        let (lane, _) = self.seat_in(client, lane)?;
        Ok(Answer::Text(self.explain(&lane, seq)))
    }

    /// What holds up the lane's transactions up to `seq`.
    pub(super) fn explain(&self, lane: &LaneKey, seq: Seq) -> String {
        let next = self.catalog().lanes.get(lane).map(|state| state.next).unwrap_or_default();
        let Some(oldest) = self.transaction(lane, next.min(seq)) else {
            return "it waits for an earlier step that has begun, and that no member has committed"
                .to_owned();
        };
        let Some(group) = self.catalog().roster.groups.get(&lane.group) else {
            return "it is being decided".to_owned();
        };
        let hindrance = self
            .lots
            .all
            .get(&TxKey { lane: lane.clone(), seq: next })
            .and_then(|lot| lot.hindrance.as_ref());
        let missing = (0..group.size).filter(|rank| !oldest.votes.contains_key(rank));
        let name =
            |rank| format!("{rank}{}", if group.members.contains_key(&rank) { "" } else { " (not joined)" });
        let ranks: Vec<_> = missing.take(8).map(name).collect();
        let subject = format!("step {} of {:?}", oldest.number(), lane.stream);
        match group.size as usize - oldest.votes.len() {
            0 if self.drain.backlog_steps() >= UNDRAINED_STEPS_MAX => {
                format!("{subject} waits for the drain to catch up")
            }
            0 => match hindrance {
                Some(hindrance) => format!("{subject} waits for room for its copies: {hindrance}"),
                None => format!("{subject} is being checked and copied"),
            },
            1 => format!("{subject} waits for rank {}", ranks[0]),
            count => format!(
                "{subject} waits for {count} ranks: {}{}",
                ranks.join(", "),
                if count > 8 { ", …" } else { "" }
            ),
        }
    }
}
