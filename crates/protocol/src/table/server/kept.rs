//! What a server keeps of a table besides its cells. It changes only by *facts*, which are the shelf's notes.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use millpond_model::{
    Result, Serial,
    cells::{Bytes, Edit, Shelf, Span},
};
use serde::{Deserialize, Serialize};

use crate::{
    catalog::TxKey,
    codec,
    table::{
        call::{Intention, Owner, Ticket},
        client::RETRY_TIME_MAX,
    },
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Fact {
    /// Other holders may lack this batch. They have those of its term up to `safe`.
    Doubt {
        term: u64,
        number: u64,
        safe: u64,
        keys: Vec<Bytes>,
    },
    /// Forgets the doubts, intents and receipts in the span.
    Reset(Span),
    Intend(Owner, Intention),
    Release(TxKey, Span),
    Receipt {
        ticket: Ticket,
        span: Span,
        refused: Vec<Bytes>,
    },
    Stamp(Serial),
}

#[derive(Default)]
pub(super) struct Kept {
    /// By term, the numbers of batches and their keys. Two holders of a range differ only in the keys that they doubt.
    doubts: BTreeMap<u64, VecDeque<(u64, Vec<Bytes>)>>,
    pub intents: BTreeMap<Bytes, Vec<(Owner, Intention)>>,
    pub owned: BTreeMap<TxKey, BTreeSet<Bytes>>,
    pub intent_bytes: usize,
    receipts: BTreeMap<u64, Receipts>,
    pub stamp: Option<Serial>,
}

/// Of one caller's last write.
#[derive(Default)]
struct Receipts {
    number: u64,
    parts: Vec<(Span, Vec<Bytes>)>,
    /// It has been so since the last sweep.
    old: bool,
}

/// A table's cells on this server.
pub(super) struct Local {
    pub shelf: Box<dyn Shelf>,
    pub kept: Kept,
    swept_at: Duration,
}

impl Local {
    pub fn new(shelf: Box<dyn Shelf>, notes: &[Vec<u8>], now: Duration) -> Result<Self> {
        let mut kept = Kept::default();
        for note in notes {
            codec::decode::<Vec<Fact>>("a table's log", note)?.iter().for_each(|fact| kept.apply(fact));
        }
        Ok(Self { shelf, kept, swept_at: now })
    }

    /// After an error nothing has changed. A shelf without room takes it too, since reads and the drain wait for the
    /// batches under way and for new terms. Primaries keep that bounded: they refuse clients, and stop copying.
    pub fn write(&mut self, edits: &[Edit], facts: &[Fact]) -> Result<()> {
        self.summarize()?;
        self.shelf.write_anyway(edits, &if facts.is_empty() { Vec::new() } else { codec::encode(facts) })?;
        facts.iter().for_each(|fact| self.kept.apply(fact));
        Ok(())
    }

    fn summarize(&mut self) -> Result<()> {
        if self.shelf.wants_summary() {
            self.shelf.summarize(&codec::encode(&self.kept.summary()))
        } else {
            Ok(())
        }
    }

    /// Gives up memory that other tables need, and forgets the receipts of calls that are no longer repeated.
    pub fn sweep(&mut self, now: Duration) {
        // The next write reports a failure.
        let _ = self.summarize();
        if now - self.swept_at > 2 * RETRY_TIME_MAX {
            self.swept_at = now;
            self.kept.receipts.retain(|_, receipts| !std::mem::replace(&mut receipts.old, true));
        }
    }
}

impl Kept {
    fn apply(&mut self, fact: &Fact) {
        match fact {
            Fact::Doubt { term, number, safe, keys } => {
                let doubts = self.doubts.entry(*term).or_default();
                doubts.drain(..doubts.partition_point(|doubt| doubt.0 <= *safe));
                doubts.push_back((*number, keys.clone()));
            }
            Fact::Reset(span) => {
                for doubts in self.doubts.values_mut() {
                    doubts.iter_mut().for_each(|doubt| doubt.1.retain(|key| !span.contains(key)));
                    doubts.retain(|doubt| !doubt.1.is_empty());
                }
                self.doubts.retain(|_, doubts| !doubts.is_empty());
                self.owned.keys().cloned().collect::<Vec<_>>().iter().for_each(|tx| self.release(tx, span));
                for Receipts { parts, .. } in self.receipts.values_mut() {
                    let outside = |(own, refused): (Span, Vec<Bytes>)| {
                        own.without(span).map(move |own| (own, refused.clone()))
                    };
                    *parts = std::mem::take(parts).into_iter().flat_map(outside).collect();
                }
            }
            Fact::Intend(owner, intention) => {
                self.intent_bytes += intention.bytes();
                self.owned.entry(owner.tx.clone()).or_default().insert(intention.key.clone());
                self.intents
                    .entry(intention.key.clone())
                    .or_default()
                    .push((owner.clone(), intention.clone()));
            }
            Fact::Release(tx, span) => self.release(tx, span),
            Fact::Receipt { ticket, span, refused } => {
                let receipts = self.receipts.entry(ticket.caller).or_default();
                if ticket.number > receipts.number {
                    (receipts.number, receipts.old) = (ticket.number, false);
                    receipts.parts.clear();
                }
                if ticket.number == receipts.number {
                    receipts.parts.push((span.clone(), refused.clone()));
                }
            }
            Fact::Stamp(era) => self.stamp = self.stamp.max(Some(*era)),
        }
    }

    fn release(&mut self, tx: &TxKey, span: &Span) {
        for key in self.owned_in(tx, span).cloned().collect::<Vec<_>>() {
            let intents = self.intents.get_mut(&key).expect("it is owned");
            self.intent_bytes -=
                intents.extract_if(.., |own| own.0.tx == *tx).map(|own| own.1.bytes()).sum::<usize>();
            if intents.is_empty() {
                self.intents.remove(&key);
            }
            let keys = self.owned.get_mut(tx).expect("it owns the key");
            keys.remove(&key);
            if keys.is_empty() {
                self.owned.remove(tx);
            }
        }
    }

    pub fn owned_in<'a>(&'a self, tx: &TxKey, span: &'a Span) -> impl Iterator<Item = &'a Bytes> + use<'a> {
        self.owned.get(tx).into_iter().flat_map(|keys| keys.range::<[u8], _>(span.bounds()))
    }

    pub fn intents_in(&self, span: &Span) -> impl Iterator<Item = &(Owner, Intention)> {
        self.intents.range::<[u8], _>(span.bounds()).flat_map(|(_, intents)| intents)
    }

    pub fn doubts_in<'a>(&'a self, span: &'a Span) -> impl Iterator<Item = &'a Bytes> {
        self.doubts.values().flatten().flat_map(|doubt| &doubt.1).filter(|key| span.contains(key))
    }

    /// The refused keys of the write's part that has this key, if that has been carried out. A write that its caller
    /// has left behind counts as that.
    pub fn receipt(&self, ticket: Ticket, key: &[u8]) -> Option<Vec<Bytes>> {
        let receipts = self.receipts.get(&ticket.caller).filter(|own| own.number >= ticket.number)?;
        let part = receipts.parts.iter().find(|part| part.0.contains(key));
        if receipts.number > ticket.number { Some(Vec::new()) } else { part.map(|part| part.1.clone()) }
    }

    /// The facts that make another server's intents and receipts in the span like these.
    pub fn likeness(&self, span: &Span) -> Vec<Fact> {
        let mut facts = vec![Fact::Reset(span.clone())];
        facts.extend(
            self.intents_in(span).map(|(owner, intention)| Fact::Intend(owner.clone(), intention.clone())),
        );
        for (&caller, Receipts { number, parts, .. }) in &self.receipts {
            let parts = parts
                .iter()
                .map(|(own, refused)| (own.clip(span), refused))
                .filter(|part| !part.0.is_empty());
            let ticket = Ticket { caller, number: *number };
            facts.extend(parts.map(|(span, refused)| Fact::Receipt {
                ticket,
                span,
                refused: refused.clone(),
            }));
        }
        facts.extend(self.stamp.map(Fact::Stamp));
        facts
    }

    fn summary(&self) -> Vec<Fact> {
        let mut facts = self.likeness(&Span::default());
        for (&term, doubts) in &self.doubts {
            facts.extend(doubts.iter().map(|(number, keys)| Fact::Doubt {
                term,
                number: *number,
                safe: 0,
                keys: keys.clone(),
            }));
        }
        facts
    }
}
