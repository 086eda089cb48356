//! Waits for ranks that are started again, and tells each new life where it stands.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use millpond_model::{ClientId, Missing, RecordId, Result, Serial, StepKey, error};

use super::{
    Root,
    requests::{Served, Waiting, or_answer},
};
use crate::{
    assemble::{self, Digests, Part},
    catalog::{Command, Fate, Horizon, LaneKey, Lineage, Outcome, TxKey},
    life::{SNAPSHOTS, Saved},
    message::{Answer, Lane, Opened, Request},
    peer::ToKeeper,
    tally::Votes,
    vote::{self, Form, Seq, StepVote, Vote},
};

/// A keeper that has not confirmed its copy of a vote is sent it again after this.
const WITNESS_PERIOD: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Lineages {
    /// Those that have seats and no client, and since when.
    away: BTreeMap<u64, Duration>,
    pub review_due: bool,
}

/// The records that a vote lists, each with its part's key.
fn records_of<'a>(
    tx: &'a TxKey,
    client: ClientId,
    vote: &'a Vote,
) -> impl Iterator<Item = (TxKey, RecordId)> {
    vote.steps.iter().flat_map(move |step| {
        let tx = tx.with_part(vote::part_of(&tx.lane.stream, &step.stream, step.number));
        let bodies = step.subs.iter().filter_map(|sub| sub.body.as_ref().ok()).chain([&step.body]);
        bodies.flat_map(|body| &body.records).map(move |&number| (tx.clone(), RecordId { client, number }))
    })
}

impl Root {
    fn homeless(&self) -> impl Iterator<Item = (&u64, &Lineage)> {
        let all = self.catalog().roster.lineages.iter();
        all.filter(|(_, lineage)| self.guests.home_of(lineage.client).is_none())
    }

    /// Gives up the ranks that have not come back within `timeout`, or before the servers stop.
    pub(super) fn forsake_overdue(&mut self) -> Option<()> {
        if !std::mem::take(&mut self.lineages.review_due) || self.catalog().roster.lineages.is_empty() {
            return Some(());
        }
        let since = |id| self.lineages.away.get(&id).copied().unwrap_or(self.now);
        let away = self.homeless().filter(|(_, lineage)| !lineage.closed);
        self.lineages.away = away.map(|(&id, _)| (id, since(id))).collect();
        let is_dissolving = self.is_dissolving();
        let overdue = self
            .lineages
            .away
            .iter()
            .filter(|(_, since)| is_dissolving || self.now - **since > self.config.timeout);
        let overdue: Vec<_> = overdue.map(|(&id, _)| id).collect();
        if overdue.is_empty() { Some(()) } else { self.propose(Command::Forsake(overdue)) }
    }

    /// A job has ended, so no rank of it comes back. One whose ranks have all closed may have been killed before it
    /// could say so, and its checkpoints go too.
    pub(super) fn forsake_absent(&mut self, position: usize, job: Option<u64>) -> Option<()> {
        if self.catalog().roster.lineages.is_empty() {
            return Some(());
        }
        self.has_rolled(self.waiting[position].roll).then_some(())?;
        let open = self.catalog().roster.lineages.values().filter(|own| !own.closed && Some(own.job) != job);
        let running: BTreeSet<_> = open.map(|own| own.job).collect();
        let absent: Vec<_> =
            self.homeless().filter(|(_, own)| !running.contains(&own.job)).map(|(&id, _)| id).collect();
        if absent.is_empty() { Some(()) } else { self.propose(Command::Forsake(absent)) }
    }

    /// Whether a later life may yet replace the vote that `client` gave for this rank.
    pub(super) fn may_vote_again(&self, tx: &TxKey, rank: u32, client: ClientId) -> bool {
        let roster = &self.catalog().roster;
        let Some(lineage) = self.catalog().lineage_at(tx.lane.group, rank) else { return false };
        let is_beyond_it = |waiting: &Waiting| {
            matches!(&*waiting.request, Request::Outcome { lane, seq, .. }
                if waiting.client == lineage.client && *seq == tx.seq && lineage.in_lane(lane).0 == tx.lane)
        };
        roster.groups[&tx.lane.group].members[&rank].fate == Fate::Present
            && (lineage.client != client || !roster.clients.contains_key(&client))
            && !self.waiting.iter().any(is_beyond_it)
    }

    pub(super) fn standing(&self, client: ClientId) -> Answer {
        let (catalog, seats) = (self.catalog(), self.catalog().roster.clients[&client].seats);
        let groups = [(seats.group.map(|seat| seat.0), false), (seats.lasting, true)];
        let lanes = groups.into_iter().flat_map(|(group, alone)| {
            let lanes = group.into_iter().flat_map(|group| catalog.lanes_of(group));
            lanes.map(move |key| (Lane { stream: key.stream.clone(), alone }, catalog.lanes[key].next))
        });
        Answer::Standing(lanes.collect())
    }

    pub(super) fn outcome_for(&self, client: ClientId, lane: &Lane, seq: Seq, step: Option<u64>) -> Served {
        // It only repeats what its earlier lives have been told.
        if self.catalog().roster.clients[&client].seats.lasting.is_none() {
            return Some(Ok(Answer::Committed));
        }
        let (key, rank) = or_answer!(self.seat_in(client, lane));
        let step = step.map(|number| StepVote { stream: lane.stream.clone(), number, ..StepVote::default() });
        let (tx, vote) =
            (TxKey::new(key, seq), Vote { steps: step.into_iter().collect(), ..Vote::default() });
        (self.catalog().outcome(&tx) != Outcome::Undecided).then(|| self.verdict(&tx, rank, &vote))
    }

    fn horizon_of(&self, lane: &LaneKey, rank: u32, vote: &Vote) -> Option<Horizon> {
        let (lanes, lineage) = (vote.terms.horizon.as_ref()?, self.catalog().lineage_at(lane.group, rank)?);
        Some(lanes.iter().map(|(lane, seq)| (lineage.in_lane(lane).0, *seq)).collect())
    }

    /// The ranks for which a transaction is a checkpoint.
    pub(super) fn horizons(
        &self,
        lane: &LaneKey,
        votes: &Votes,
        absent: &[u32],
    ) -> BTreeMap<Horizon, BTreeSet<u32>> {
        let mut all = BTreeMap::<_, BTreeSet<_>>::new();
        for (&rank, (_, vote)) in votes {
            if let Some(horizon) = self.horizon_of(lane, rank, vote).filter(|_| !absent.contains(&rank)) {
                all.entry(horizon).or_default().insert(rank);
            }
        }
        all
    }

    /// The newest checkpoint that the rank can go on from or, with `exactly`, that one once it has committed.
    pub(super) fn checkpoint_for(
        &mut self,
        client: ClientId,
        id: u64,
        lane: &Lane,
        exactly: Option<Seq>,
    ) -> Served {
        let catalog = self.catalog();
        let lineage = catalog.roster.clients[&client].lineage.and_then(|id| catalog.roster.lineages.get(&id));
        let Some(&lineage) = lineage else { return Some(Ok(Answer::Checkpoint(None))) };
        let (key, rank) = lineage.in_lane(lane);
        if exactly.is_some_and(|seq| catalog.unsettled(&key, seq.next()).next().is_some()) {
            return None;
        }
        let pending =
            self.commits.pending.get(&key).into_iter().flatten().rev().filter(|_| exactly.is_none());
        let pending = pending.filter_map(|(&seq, transaction)| {
            let tx = TxKey::new(key.clone(), seq);
            (transaction.refusal.is_none() && catalog.outcome(&tx) == Outcome::Undecided).then_some(())?;
            Some((seq, self.horizon_of(&key, rank, &transaction.votes.get(&rank)?.1)?, None))
        });
        let committed = catalog.checkpoints.get(&key.group).into_iter().flatten().rev().filter_map(|own| {
            let (seq, snapshots) = own.snapshots.clone()?;
            let is_it = own.ranks.contains(&rank) && own.step.stream == key.stream;
            (is_it && exactly.is_none_or(|wanted| wanted == seq))
                .then(|| (seq, own.horizon.clone(), Some((own.step.clone(), snapshots))))
        });
        let found = pending.chain(committed).find_map(|(seq, horizon, steps)| {
            Some((seq, self.votes_before(&lineage, &horizon).or(exactly.map(|_| Vec::new()))?, steps))
        });
        let Some((seq, votes, steps)) = found else { return Some(Ok(Answer::Checkpoint(None))) };
        let lacking = votes.iter().filter(|(tx, rank)| !self.secure_vote(tx, *rank)).count();
        (lacking == 0).then_some(())?;
        let saved = match steps {
            Some((step, snapshots)) => {
                let snapshots = or_answer!(self.hold(client, id, snapshots)?);
                Saved { seq, step: or_answer!(self.hold(client, id, step)?), snapshots, appended: None }
            }
            None => or_answer!(self.own_part(&TxKey::new(key, seq), rank)),
        };
        Some(Ok(Answer::Checkpoint(Some(Box::new(saved)))))
    }

    /// The undecided transactions that a life would not write again, with its rank in each. `None` if one needs that.
    fn votes_before(&self, lineage: &Lineage, horizon: &Horizon) -> Option<Vec<(TxKey, u32)>> {
        let all = horizon.iter().flat_map(|(lane, end)| {
            self.catalog().unsettled(lane, *end).map(|seq| TxKey::new(lane.clone(), seq))
        });
        let check = |tx: TxKey| {
            let rank = lineage.group.filter(|seat| seat.0 == tx.lane.group).map_or(0, |seat| seat.1);
            let (client, vote) = self.transaction(&tx)?.votes.get(&rank)?;
            let is_whole = records_of(&tx, *client, vote).all(|(tx, record)| self.has_source(&tx, &record));
            is_whole.then_some((tx, rank))
        };
        all.map(check).collect()
    }

    /// Nobody can give this vote again, so it gets copies as its records do. True once all have them.
    fn secure_vote(&mut self, tx: &TxKey, rank: u32) -> bool {
        let transaction = self.transaction(tx).expect("it has the vote");
        let (client, vote) = transaction.votes[&rank].clone();
        let homes = transaction.homes.keys().filter(|home| home.0 == client);
        let homes: BTreeSet<_> = homes.map(|home| home.1).filter(|&home| self.stays(home)).collect();
        if self.has_copies(&homes) {
            return records_of(tx, client, &vote).all(|(tx, record)| self.is_kept(&tx, &record));
        }
        if transaction.witnessed_at.get(&rank).is_none_or(|&at| self.now - at > WITNESS_PERIOD) {
            let (now, lacking) = (self.now, self.copies_needed() - homes.len());
            self.transaction_mut(tx).expect("it has the vote").witnessed_at.insert(rank, now);
            let others = self.lines.ring.chain(client.0).filter(|keeper| !homes.contains(keeper));
            for keeper in others.take(lacking).collect::<Vec<_>>() {
                self.tell(keeper, ToKeeper::Witness { tx: tx.clone(), rank, client, vote: vote.clone() });
            }
        }
        false
    }

    fn own_part(&self, tx: &TxKey, rank: u32) -> Result<Saved> {
        let (client, vote) = &self.transaction(tx).expect("it has the vote").votes[&rank];
        let size = self.catalog().roster.groups[&tx.lane.group].size;
        let open = |step: &StepVote| {
            let others =
                Missing { ranks: (0..size).filter(|&other| other != rank).collect(), subs: Vec::new() };
            let key = StepKey { stream: step.stream.clone(), number: step.number, serial: Serial::default() };
            match assemble::assemble(
                &[Part { rank, client: *client, body: &step.body }],
                &Digests::new(),
                size,
                others,
            ) {
                Ok(manifest) => Ok(Opened { key, manifest: Some(Arc::new(manifest)), outline: None }),
                Err(reason) => Err(error!(Aborted, "{key} cannot commit: {reason}").at_step(key.number)),
            }
        };
        let [step, snapshots] = &vote.steps[..] else { unreachable!("a checkpoint's vote has been checked") };
        let variables = step.body.contribution.variables.iter();
        let appended =
            variables.filter(|own| own.declared.form == Form::Appended).map(|own| own.name.clone());
        debug_assert_eq!(snapshots.stream, SNAPSHOTS);
        Ok(Saved {
            seq: tx.seq,
            step: open(step)?,
            snapshots: open(snapshots)?,
            appended: Some(appended.collect()),
        })
    }

    /// Records of a rank's own part, which are there until its transaction has been decided.
    pub(super) fn locate_own(&self, step: &StepKey, records: &[RecordId]) -> Result<Answer> {
        match self.lots.all.iter().find(|(_, lot)| records.iter().all(|record| lot.is_held(record))) {
            Some((tx, _)) => Ok(Answer::Located(Some(self.located(tx, records)))),
            None => {
                Err(error!(NotFound, "this rank's part of {step} has left the buffer").at_step(step.number))
            }
        }
    }
}
