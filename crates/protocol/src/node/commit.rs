//! From votes to outcomes. Within a lane, transactions are decided in the order in which they began.

use std::{collections::BTreeMap, sync::Arc};

use millpond_model::{ClientId, Error, RecordId, Result, STEP_NUMBER_MAX, StepKey, bail, error, names};

use super::{
    Job, Node,
    job::Purpose,
    state::{Entry, Fate, Owner, Transaction},
};
use crate::{
    assemble::{self, Part},
    catalog::{Command, LaneKey, LaneState, Outcome},
    message::{Answer, Lane},
    vote::{Ballot, Contribution, Failure, Form, Piece, Seq, Vote},
};

/// Commits wait while this many steps are undrained, which bounds the manifests in the log.
const UNDRAINED_STEPS_MAX: usize = 16_384;

pub(super) type TransactionKey = (LaneKey, Seq);

#[derive(Default)]
pub(super) struct Commits {
    /// The requests that each outcome answers, with the step that each voted for.
    asked: BTreeMap<TransactionKey, Vec<(ClientId, u64, u64)>>,
    /// `None` while the job runs.
    digests: BTreeMap<TransactionKey, Option<Result<Vec<u128>>>>,
}

impl Transaction {
    fn number(&self) -> u64 {
        self.votes.values().next().expect("a transaction begins with a vote").1.step
    }

    pub(super) fn records(&self) -> impl Iterator<Item = RecordId> {
        self.votes.values().flat_map(|(client, vote)| {
            vote.records.iter().map(|&number| RecordId { client: *client, number })
        })
    }

    pub(super) fn is_unanimous(&self, size: u32) -> bool {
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

impl Node {
    /// `vote` is `None` if the log has had this request before.
    pub(super) fn take_vote(
        &mut self,
        client: ClientId,
        id: u64,
        lane: &Lane,
        seq: Seq,
        number: u64,
        vote: Option<Arc<Vote>>,
    ) -> Result<()> {
        let (key, rank) = self.seat_in(client, lane)?;
        let voted =
            self.transaction(&key, seq).is_some_and(|transaction| transaction.votes.contains_key(&rank));
        match vote {
            Some(vote) if !voted && self.is_valid(client, lane, &vote) => {
                self.log(Entry::Voted { lane: key.clone(), seq, rank, client, vote });
            }
            None if voted => {}
            None if self.outcome(&key, seq) != Outcome::Undecided => {
                self.reply(client, id, self.verdict(&key, seq, number));
                return Ok(());
            }
            _ => bail!(Invalid, "the vote for step {number} of {:?} is malformed", lane.stream),
        }
        self.commits.asked.entry((key, seq)).or_default().push((client, id, number));
        Ok(())
    }

    fn is_valid(&self, client: ClientId, lane: &Lane, vote: &Vote) -> bool {
        let record = |number| {
            self.state.records.get(&RecordId { client, number }).filter(|r| r.owner == Owner::Client)
        };
        let record_len =
            |number| vote.records.binary_search(&number).ok().and(record(number)).map(|record| record.len);
        names::check_stream(&lane.stream).is_ok()
            && vote.step <= STEP_NUMBER_MAX
            && vote.records.is_sorted_by(|a, b| a < b)
            && vote.records.iter().all(|&number| record(number).is_some())
            && match &vote.ballot {
                Ballot::Yes(contribution) => assemble::is_well_formed(contribution, record_len),
                Ballot::No(_) => true,
            }
    }

    fn transaction(&self, lane: &LaneKey, seq: Seq) -> Option<&Transaction> {
        self.state.pending.get(lane)?.get(&seq)
    }

    fn outcome(&self, lane: &LaneKey, seq: Seq) -> Outcome<'_> {
        self.catalog().lanes.get(lane).map_or(Outcome::Undecided, |state: &LaneState| state.outcome(seq))
    }

    /// A client's undecided votes in a lane, with their steps.
    pub(super) fn votes_of(&self, client: ClientId, lane: &LaneKey) -> impl Iterator<Item = (Seq, &Vote)> {
        let rank =
            self.state.clients[&client].seat.filter(|seat| seat.0 == lane.group).map_or(0, |seat| seat.1);
        self.state.pending.get(lane).into_iter().flatten().filter_map(move |(&seq, transaction)| {
            transaction.votes.get(&rank).filter(|vote| vote.0 == client).map(|vote| (seq, &*vote.1))
        })
    }

    /// Whether the lane's next transaction needs nothing more from any member.
    pub(super) fn is_deciding(&self, lane: &LaneKey) -> bool {
        let next = self.catalog().lanes.get(lane).map(|state| state.next).unwrap_or_default();
        self.transaction(lane, next)
            .is_some_and(|transaction| transaction.is_unanimous(self.state.groups[&lane.group].size))
    }

    pub(super) fn decide(&mut self) -> Option<()> {
        for lane in self.state.pending.keys().cloned().collect::<Vec<_>>() {
            while let Some((&seq, _)) = self.state.pending.get(&lane).and_then(BTreeMap::first_key_value) {
                if self.outcome(&lane, seq) != Outcome::Undecided {
                    self.settle(&lane, seq, None);
                } else if let Some(command) = self.judge(&lane, seq) {
                    self.propose(command)?;
                } else {
                    break;
                }
            }
        }
        Some(())
    }

    /// The proposal for the lane's oldest transaction with votes, once there is one to make.
    fn judge(&mut self, lane: &LaneKey, seq: Seq) -> Option<Command> {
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
        if transaction.votes.len() < self.state.groups[&lane.group].size as usize {
            return None;
        }
        if let Some((rank, (_, vote))) = transaction.votes.iter().find(|(_, (_, vote))| vote.step != number) {
            let other = vote.step;
            return abort_for(format!(
                "rank {rank} wrote step {other} in its place; all members write the same steps in the same order"
            ));
        }
        if transaction.records().any(|id| self.state.records[&id].checksums.is_none())
            || self.drain.backlog_steps() >= UNDRAINED_STEPS_MAX
        {
            return None;
        }
        if transaction.manifest.is_none() {
            match self.assemble(lane, seq)? {
                Ok(manifest) => {
                    self.log(Entry::Assembled { lane: lane.clone(), seq, manifest: Arc::new(manifest) })
                }
                Err(reason) => return abort_for(reason),
            }
        }
        let bytes = self.transaction(lane, seq)?.manifest.as_ref()?.meta.bytes();
        Some(Command::Commit { lane: lane.clone(), seq, number, bytes })
    }

    /// Names a member whose vote will not come. `after_gap` means that an earlier transaction has no vote
    /// at all, so a member that has left dooms this one even though it voted.
    fn absentee(&self, lane: &LaneKey, transaction: &Transaction, after_gap: bool) -> Option<String> {
        if !self.roster.ailing.contains_key(&lane.group) && self.roster.silent.is_empty() {
            return None;
        }
        let (group, node) = (&self.state.groups[&lane.group], &self.config.contact.node);
        for (rank, member) in &group.members {
            let voted = transaction.votes.contains_key(rank);
            let what = match member.fate {
                Fate::Present if !voted && self.roster.silent.contains(&member.client) => {
                    format!("was silent for {:?} without voting", self.config.failure_timeout)
                }
                Fate::Present => continue,
                _ if voted && !after_gap => continue,
                _ if voted => "left before voting for an earlier step".to_owned(),
                Fate::Closed => "closed the store before voting".to_owned(),
                Fate::Died => "died before voting".to_owned(),
            };
            return Some(format!("rank {rank} (node {node}) {what}"));
        }
        let missing = (0..group.size).find(|rank| !group.members.contains_key(rank))?;
        (!self.awaits_latecomers(lane.group))
            .then(|| format!("rank {missing} had not joined when other members left"))
    }

    /// `None` while arrays that several ranks put whole are being compared.
    fn assemble(&mut self, lane: &LaneKey, seq: Seq) -> Option<Result<crate::manifest::Manifest, String>> {
        let key = (lane.clone(), seq);
        let transaction = self.transaction(lane, seq)?;
        let repeats = transaction.repeats();
        let contributions: Vec<_> = transaction.contributions().collect();
        let mut digests = BTreeMap::<usize, BTreeMap<usize, u128>>::new();
        if !repeats.is_empty() {
            let Some(known) = self.commits.digests.get(&key) else {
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
                self.commits.digests.insert(key.clone(), None);
                self.run(
                    Job::Digest { records: self.locate(&records), arrays },
                    Purpose::Digest(key),
                    records,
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

    pub(super) fn digested(&mut self, key: TransactionKey, digests: Result<Vec<u128>>) {
        if let Some(slot) = self.commits.digests.get_mut(&key) {
            *slot = Some(digests);
        }
    }

    /// Tells the voters the catalog's outcome, and hands their records to `step` or to nobody.
    pub(super) fn settle(&mut self, lane: &LaneKey, seq: Seq, step: Option<StepKey>) {
        self.log(Entry::Settled { lane: lane.clone(), seq, step });
        let key = (lane.clone(), seq);
        self.commits.digests.remove(&key);
        for (client, id, number) in self.commits.asked.remove(&key).unwrap_or_default() {
            self.reply(client, id, self.verdict(lane, seq, number));
        }
    }

    fn verdict(&self, lane: &LaneKey, seq: Seq, number: u64) -> Result<Answer> {
        let stream = &lane.stream;
        let abort_for = |reason| Ok(Answer::Aborted(Failure::from(aborted(stream, number, reason))));
        match self.outcome(lane, seq) {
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
        let group = &self.state.groups[&lane.group];
        let missing = (0..group.size).filter(|rank| !oldest.votes.contains_key(rank));
        let name =
            |rank| format!("{rank}{}", if group.members.contains_key(&rank) { "" } else { " (not joined)" });
        let ranks: Vec<_> = missing.take(8).map(name).collect();
        let subject = format!("step {} of {:?}", oldest.number(), lane.stream);
        match group.size as usize - oldest.votes.len() {
            0 if self.drain.backlog_steps() >= UNDRAINED_STEPS_MAX => {
                format!("{subject} waits for the drain to catch up")
            }
            0 => format!("{subject} is being checked"),
            1 => format!("{subject} waits for rank {}", ranks[0]),
            count => format!(
                "{subject} waits for {count} ranks: {}{}",
                ranks.join(", "),
                if count > 8 { ", …" } else { "" }
            ),
        }
    }
}
