//! From a transaction's votes to the parts that each of its steps is made of.

use std::{collections::BTreeMap, sync::Arc};

use millpond_model::{ClientId, Missing};

use crate::{
    assemble::{self, Digests, Part},
    ring,
    vote::{Party, StepVote, SubVote, Vote},
};

/// By rank.
pub type Votes = BTreeMap<u32, (ClientId, Arc<Vote>)>;

/// A rank's part of a sub-transaction.
pub type Pledge<'a> = (u32, ClientId, &'a SubVote);

pub struct Tally<'a> {
    /// The lowest rank's.
    pub step: &'a StepVote,
    pub parts: Vec<Part<'a>>,
    pub missing: Missing,
    /// As the manifest has it.
    pub lives: u64,
}

/// Sorted by stream and number. The error is the reason for the abort.
///
/// `absent` are the ranks that a partial transaction goes on without. `flaw` says why a part cannot be used.
pub fn tally<'a>(
    votes: &'a Votes,
    absent: &[u32],
    flaw: impl Fn(&StepVote, Part) -> Option<String>,
) -> Result<Vec<Tally<'a>>, String> {
    let mut steps = BTreeMap::<_, (Tally, BTreeMap<&str, Vec<Pledge>>)>::new();
    for (&rank, (client, vote)) in votes.iter().filter(|(rank, _)| absent.binary_search(rank).is_err()) {
        for step in &vote.steps {
            let (tally, subs) = steps.entry((&step.stream, step.number)).or_insert_with(|| {
                let own = || Missing { ranks: absent.to_vec(), subs: Vec::new() };
                let missing = step.likeness.as_ref().map_or_else(own, |likeness| likeness.missing.clone());
                (Tally { step, parts: Vec::new(), missing, lives: 0 }, BTreeMap::new())
            });
            let part = Part { rank, client: *client, body: &step.body };
            flaw(step, part).map_or(Ok(()), Err)?;
            tally.parts.push(part);
            if vote.terms.restarts > 0 {
                tally.lives = ring::hash(tally.lives, [rank, vote.terms.restarts].into_iter().map(u64::from));
            }
            step.subs.iter().for_each(|sub| subs.entry(&sub.name).or_default().push((rank, *client, sub)));
        }
    }
    let mut tallies = Vec::new();
    for (mut tally, subs) in steps.into_values() {
        for (name, mut pledges) in subs {
            let optional = pledges.iter().all(|pledge| pledge.2.optional) || !absent.is_empty();
            let last = pledges.iter().map(|pledge| pledge.2.attempt).max();
            pledges.retain(|pledge| Some(pledge.2.attempt) == last);
            let judged = judge_sub(&pledges, &[], |part| flaw(tally.step, part));
            match judged.expect("nobody is still to come") {
                Ok(parts) => tally.parts.extend(parts),
                Err(_) if optional => tally.missing.subs.push(name.to_owned()),
                Err(reason) => return Err(format!("its sub-transaction {name:?} failed: {reason}")),
            }
        }
        tally.parts.sort_by_key(|part| part.rank);
        tallies.push(tally);
    }
    Ok(tallies)
}

/// The parts of one try at a sub-transaction, or why it fails. `None` while that depends on the ranks `to_come`.
/// Both lists ascend by rank.
pub fn judge_sub<'a>(
    pledges: &[Pledge<'a>],
    to_come: &[u32],
    flaw: impl Fn(Part) -> Option<String>,
) -> Option<Result<Vec<Part<'a>>, String>> {
    let (first_rank, _, first) = pledges[0];
    let mut parts = Vec::new();
    for &(rank, client, sub) in pledges {
        let part = match (&sub.body, &first.party) {
            (Err(reason), _) => Err(reason.clone()),
            _ if (&sub.party, sub.optional) != (&first.party, first.optional) => Err(format!(
                "ranks {first_rank} and {rank} disagree on who takes part, or whether it is optional"
            )),
            (_, Party::Ranks(ranks)) if ranks.binary_search(&rank).is_err() => {
                Err(format!("rank {rank} is not on its list"))
            }
            (Ok(body), _) => Ok(Part { rank, client, body }),
        };
        match part.and_then(|part| flaw(part).map_or(Ok(part), Err)) {
            Ok(part) => parts.push(part),
            Err(reason) => return Some(Err(reason)),
        }
    }
    match &first.party {
        Party::Ranks(ranks) if parts.len() < ranks.len() => {
            let is_given_up = |rank: &&u32| {
                parts.binary_search_by_key(*rank, |part| part.rank).is_err()
                    && to_come.binary_search(rank).is_err()
            };
            let rank = ranks.iter().find(is_given_up)?;
            Some(Err(format!("rank {rank} is on its list, and has left or committed without it")))
        }
        &Party::Count(count) if parts.len() != count as usize => {
            let may_suffice = (parts.len()..=parts.len() + to_come.len()).contains(&(count as usize));
            (!may_suffice).then(|| Err(format!("its count is {count}, and {} wrote it", parts.len())))
        }
        _ => {
            // Other parts of the step may fill its holes.
            let others = Missing { ranks: Vec::new(), subs: vec![String::new()] };
            Some(assemble::assemble(&parts, &Digests::new(), 0, others).map(|_| parts))
        }
    }
}
