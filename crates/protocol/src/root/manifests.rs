//! Makes the manifests of a transaction's steps, and sees that they and their records have their copies.

use std::{sync::Arc, task::Poll, time::Duration};

use millpond_model::{ErrorKind, RecordId, Result};

use super::{Purpose, Root, commit::Ruling};
use crate::{
    assemble::{self, Digests},
    catalog::{NewStep, TxKey},
    manifest::{self, Manifest},
    node::Job,
    tally::Tally,
    vote::{self, Piece},
};

const DIGEST_RETRY_PERIOD: Duration = Duration::from_millis(100);

/// Of the arrays that several ranks put whole.
pub(super) enum Comparison {
    Running,
    Done(Result<Vec<u128>>),
    RetryAt(Duration),
}

impl Root {
    /// A manifest is stored while its records are still being copied.
    pub(super) fn keep_steps(&mut self, whole: &TxKey, tallies: &[Tally]) -> Ruling<Vec<NewStep>> {
        let (mut steps, mut lacking) = (Vec::new(), Vec::new());
        for tally in tallies {
            let vote::StepVote { ref stream, number, round, .. } = *tally.step;
            let (part, edition) = (
                vote::part_of(&whole.lane.stream, stream, number),
                manifest::edition(&tally.missing, tally.lives),
            );
            let (tx, before) = (whole.with_part(part), lacking.len());
            let records = tally.parts.iter().flat_map(|part| part.records());
            lacking.extend(records.filter(|record| !self.is_kept(&tx, record)).map(|record| (part, record)));
            if !lacking[before..].iter().all(|(_, record)| self.has_source(&tx, record)) {
                continue;
            }
            if self.lots.lot(&tx).choose(edition).is_none() {
                let Poll::Ready(manifest) = self.assemble(&tx, tally, lacking.len() == before) else {
                    continue;
                };
                let in_step = |reason| {
                    if part == 0 { reason } else { format!("in step {number} of {stream:?}, {reason}") }
                };
                self.lots.lot(&tx).manifest = Some(Arc::new(manifest.map_err(in_step)?));
            }
            self.place_manifest(&tx);
            let lot = &self.lots.all[&tx];
            let bytes =
                lot.manifest.as_ref().filter(|_| self.has_copies(&lot.keepers)).map(|own| own.bytes());
            steps.extend(bytes.map(|bytes| NewStep {
                part,
                stream: stream.clone(),
                number,
                round,
                bytes,
                edition,
                partial: !tally.missing.ranks.is_empty(),
                delivery: tally.step.likeness.as_ref().map(|likeness| likeness.delivery),
            }));
        }
        let is_kept = lacking.is_empty() && steps.len() == tallies.len();
        self.transaction_mut(whole).expect("it has votes").lacking = lacking;
        if is_kept { Poll::Ready(Ok(steps)) } else { Poll::Pending }
    }

    fn assemble(&mut self, tx: &TxKey, tally: &Tally, is_readable: bool) -> Ruling<Manifest> {
        let (repeats, mut digests) = (assemble::repeats(&tally.parts), Digests::new());
        if !repeats.is_empty() {
            let edition = manifest::edition(&tally.missing, tally.lives);
            match self.transaction(tx).and_then(|own| own.comparisons.get(&(tx.part, edition))) {
                Some(Comparison::Done(Ok(known))) => {
                    digests.extend(repeats.into_iter().zip(known.iter().copied()))
                }
                Some(Comparison::Done(Err(error))) => return Poll::Ready(Err(error.to_string())),
                Some(Comparison::Running) => return Poll::Pending,
                Some(&Comparison::RetryAt(at)) if self.now < at => return Poll::Pending,
                _ => {
                    if is_readable {
                        self.compare(tx, edition, tally, &repeats);
                    }
                    return Poll::Pending;
                }
            }
        }
        let ranks = self.catalog().roster.groups[&tx.lane.group].size;
        let manifest = assemble::assemble(&tally.parts, &digests, ranks, tally.missing.clone())?;
        let manifest = Manifest { lives: tally.lives, ..manifest };
        Poll::Ready(tally.step.likeness.as_deref().into_iter().try_fold(manifest, assemble::liken))
    }

    fn compare(&mut self, tx: &TxKey, edition: u64, tally: &Tally, repeats: &[(usize, usize)]) {
        let (mut records, mut arrays) = (Vec::new(), Vec::new());
        for &(at, position) in repeats {
            let part = tally.parts[at];
            let renumber = |piece: &Piece| {
                records.push(RecordId { client: part.client, number: piece.record });
                Piece { record: records.len() as u64 - 1, ..*piece }
            };
            arrays.push(
                part.body.contribution.variables[position].blocks[0].pieces.iter().map(renumber).collect(),
            );
        }
        self.note_comparison(tx, edition, Comparison::Running);
        self.run(
            Job::Digest { records: self.located(tx, &records), arrays },
            Purpose::Digest(tx.clone(), edition),
        );
    }

    pub(super) fn digested(&mut self, tx: &TxKey, edition: u64, digests: Result<Vec<u128>>) {
        let comparison = match digests {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                Comparison::RetryAt(self.now + DIGEST_RETRY_PERIOD)
            }
            digests => Comparison::Done(digests),
        };
        self.note_comparison(tx, edition, comparison);
    }

    fn note_comparison(&mut self, tx: &TxKey, edition: u64, comparison: Comparison) {
        if let Some(transaction) = self.transaction_mut(tx) {
            transaction.comparisons.insert((tx.part, edition), comparison);
        }
    }
}
