//! Transactions at a primary. A member leaves its intents before it votes, and the catalog's outcome resolves them.
//!
//! An intent that has seen its cell keeps all others from changing it. One that only writes keeps nobody waiting for
//! longer than it takes to ask the root whether it has committed.

use std::time::Duration;

use millpond_model::{
    Result, bail,
    cells::{Bytes, Span},
    units::format_bytes,
};

use super::{
    Context,
    calls::{Wait, evaluate},
    kept::{Fact, Kept, Local},
    lead::{Gated, Lead},
    table::Standing,
};
use crate::{
    catalog::TxKey,
    node::Sabotage,
    ring,
    table::call::{Ask, Intention, Owner, digest},
};

const INTENT_BYTES_MAX: usize = 512 << 20;
/// How long a transaction waits for another. The one that comes first in an arbitrary order waits longer, so that one of
/// two which wait for each other commits.
const SHORT_WAIT: Duration = Duration::from_millis(100);
const LONG_WAIT: Duration = Duration::from_millis(600);

fn precedence(tx: &TxKey) -> u64 {
    ring::hash(tx.lane.group.0, tx.lane.stream.bytes().map(u64::from).chain([tx.seq.count]))
}

impl Kept {
    fn intents_on(&self, key: &[u8]) -> &[(Owner, Intention)] {
        self.intents.get(key).map_or(&[], Vec::as_slice)
    }

    fn rivals<'a>(&'a self, owner: &'a Owner, own: &'a Intention) -> impl Iterator<Item = &'a Owner> {
        let clash = |a: &Intention, b: &Intention| a.seen.is_some() && b.write.is_some();
        let is_rival = move |(by, other): &&(Owner, Intention)| {
            (clash(own, other) || clash(other, own))
                && (by.tx != owner.tx || (own.write.is_some() && other.write.is_some()))
        };
        self.intents_on(&own.key).iter().filter(is_rival).map(|(by, _)| by)
    }

    /// What the intents make a call wait for. It is `informed` once orders have come that are newer than it.
    pub fn hindrance(&self, ask: &Ask, informed: bool, waited: Duration) -> Option<Wait> {
        let writes = |(_, intention): &(Owner, Intention)| intention.write.is_some();
        let in_span = |span: &Span| self.intents_in(span).any(writes);
        let (is_met, is_held) = match ask {
            _ if self.intents.is_empty() => return None,
            Ask::Get { keys, patient } => {
                let is_met = keys.iter().flat_map(|key| self.intents_on(key)).any(writes);
                (is_met, is_met && *patient && waited < SHORT_WAIT)
            }
            Ask::Scan { span, .. } | Ask::Count(span) => (in_span(span), false),
            Ask::Write { writes, .. } => {
                let met = || writes.iter().flat_map(|(key, _)| self.intents_on(key));
                (met().next().is_some(), met().any(|(_, intention)| intention.seen.is_some()))
            }
            Ask::Intend { owner, intentions, .. } => {
                let rivals = || intentions.iter().flat_map(|own| self.rivals(owner, own));
                let limit = |by: &Owner| {
                    if precedence(&owner.tx) < precedence(&by.tx) { LONG_WAIT } else { SHORT_WAIT }
                };
                let limit =
                    rivals().map(|by| if by.tx == owner.tx { Duration::ZERO } else { limit(by) }).min();
                (limit.is_some(), limit.is_some_and(|limit| waited < limit))
            }
        };
        if is_met && !informed { Some(Wait::Orders) } else { is_held.then_some(Wait::Outcome) }
    }
}

/// The facts of these intentions, or else the keys that stand in their way.
pub(super) fn intend(
    context: &Context,
    local: &mut Local,
    owner: &Owner,
    intentions: Vec<Intention>,
) -> Result<(Vec<Fact>, Vec<Bytes>)> {
    if local.kept.intent_bytes > INTENT_BYTES_MAX {
        let limit = format_bytes(INTENT_BYTES_MAX as u64);
        bail!(
            Full,
            "undecided transactions have written {limit} to it on one server; wait for their outcomes"
        );
    }
    for own in intentions.iter().filter(|_| !context.breaks(Sabotage::Validation)) {
        let has_changed =
            own.seen.is_some() && own.seen != Some(digest(local.shelf.get(&own.key)?.as_deref()));
        if has_changed || local.kept.rivals(owner, own).next().is_some() {
            return Ok((Vec::new(), vec![own.key.clone()]));
        }
    }
    Ok((intentions.into_iter().map(|intention| Fact::Intend(owner.clone(), intention)).collect(), Vec::new()))
}

impl Lead {
    /// Resolves the intents whose outcomes it has heard of.
    pub fn settle(&mut self, context: &mut Context, local: &mut Local, orders: &Standing) -> Result<()> {
        let commits =
            orders.commits.range(orders.commits.partition_point(|own| own.number <= self.settled)..);
        let void = orders.void.iter().map(|tx| (tx, &[][..]));
        for (tx, ranks) in commits.map(|commit| (&commit.tx, &commit.ranks[..])).chain(void) {
            let keys = local.kept.owned_in(tx, &self.span);
            let mut intents: Vec<_> =
                keys.flat_map(|key| local.kept.intents_on(key)).filter(|own| own.0.tx == *tx).collect();
            if intents.is_empty() {
                continue;
            }
            intents.retain(|(owner, _)| ranks.binary_search(&owner.rank).is_ok());
            intents.sort_by_key(|(owner, _)| owner.rank);
            let writes =
                intents.iter().filter_map(|(_, own)| Some((own.key.clone(), own.write.clone()?))).collect();
            let edits = evaluate(&mut *local.shelf, writes, false)?.edits;
            self.write(context, local, edits, vec![Fact::Release(tx.clone(), self.span.clone())])?;
        }
        if std::mem::replace(&mut self.settled, orders.heard) != orders.heard {
            self.gate(context, Gated::Settled(orders.heard));
        }
        Ok(())
    }
}
