//! Copies a site's events to the store, and back into the logs of its next generation.

use std::{
    collections::BTreeMap,
    fs::File,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use millpond_carrier::{Board, Mapping, Reader, Site, Track, Writer};
use millpond_model::{Result, bail};
use millpond_replay::{Mark, Progress};
use rustix::fs::FlockOperation;
use serde_bytes::ByteBuf;

use crate::{
    post::lock,
    records::{Cut, Kept, Records, Slice},
};

const RECORD_BYTES: u64 = 4 << 20;

pub struct Cutter {
    /// Locked by the supervisor that takes a cut.
    turn: File,
    logs: Vec<(u32, Arc<Mapping<Board>>, Reader)>,
    /// Cuts below this are deleted, or needed for good.
    swept: u64,
}

impl Cutter {
    pub fn new(site: &Site) -> Result<Self> {
        let open = |rank| Ok((rank, site.board_of(rank)?, Reader::new(site.tape(rank, Track::Events)?)));
        let logs = site.plan.ranks().filter(|_| !site.plan.is_alone()).map(open).collect::<Result<_>>()?;
        Ok(Self { turn: site.open_file("turn")?, logs, swept: 0 })
    }

    /// Stores all that has been published. False if the site has been taken over.
    pub fn cut(&mut self, site: &Site, records: &Records) -> Result<bool> {
        if self.logs.iter().all(|(_, board, _)| board.progress.is_stable()) {
            return Ok(true);
        }
        lock(&self.turn, FlockOperation::LockExclusive)?;
        let stored = self.cut_in_turn(site, records);
        lock(&self.turn, FlockOperation::Unlock).and(stored)
    }

    fn cut_in_turn(&mut self, site: &Site, records: &Records) -> Result<bool> {
        let cut = Progress::cut(&site.board.cuts);
        let ends: Vec<_> = self.logs.iter().map(|(_, board, _)| board.progress.at(cut)).collect();
        let (mut slices, mut gathered) = (Vec::new(), 0);
        for ((rank, board, log), &end) in self.logs.iter_mut().zip(&ends) {
            let mut done = board.progress.stable();
            while done != end {
                if gathered >= RECORD_BYTES {
                    gathered = 0;
                    if !store(site, records, std::mem::take(&mut slices), false)? {
                        return Ok(false);
                    }
                }
                let next = Mark { bytes: end.bytes.min(done.bytes + RECORD_BYTES), ..end };
                let bytes = ByteBuf::from(log.read_kept(done.bytes..next.bytes)?);
                gathered += bytes.len() as u64;
                slices.push(Slice { rank: *rank, bytes, end: next });
                done = next;
            }
        }
        if !slices.is_empty() && !store(site, records, slices, true)? {
            return Ok(false);
        }
        self.logs.iter().zip(ends).for_each(|((_, board, _), end)| board.progress.set_stable(end));
        Ok(true)
    }

    /// Deletes the cuts that hold only events between start-ups and kept checkpoints.
    pub fn sweep(&mut self, site: &Site, records: &Records) -> Result<()> {
        let mut unused = BTreeMap::new();
        for (rank, ..) in &self.logs {
            let Some(Kept { needs: Some(_), unused_events, .. }) = records.get((*rank, 0))? else {
                return Ok(());
            };
            unused.insert(*rank, unused_events);
        }
        let (mut spent, mut is_continued) = (Vec::new(), false);
        for found in records.scan::<Cut>((site.plan.site, self.swept)..(site.plan.site, u64::MAX))? {
            let (name, Cut { slices, is_last, .. }) = found?;
            let is_early = |it: &Slice| it.end.bytes - (it.bytes.len() as u64) < unused[&it.rank].start;
            // One that ends at a checkpoint may have the horizon of later polls.
            if slices.iter().any(|it| !is_early(it) && it.end.bytes >= unused[&it.rank].end) {
                break;
            }
            if slices.is_empty() || slices.iter().any(is_early) || is_continued && is_last {
                is_continued = !is_last && !slices.is_empty();
            } else {
                spent.push(name);
            }
            if !is_continued {
                self.swept = name.1 + 1;
            }
        }
        records.delete::<Cut>(spent)
    }
}

fn store(site: &Site, records: &Records, slices: Vec<Slice>, is_last: bool) -> Result<bool> {
    let cut = Cut { generation: site.plan.generation, slices, is_last };
    loop {
        let name = (site.plan.site, site.board.next_cut.load(Relaxed));
        let is_stored = records.replace(name, None, &cut)?;
        // Else it is of a supervisor that died before it could count it.
        if !is_stored && records.get::<Cut>(name)?.is_some_and(|found| found.generation != cut.generation) {
            return Ok(false);
        }
        site.board.next_cut.store(name.1 + 1, Relaxed);
        if is_stored {
            return Ok(true);
        }
    }
}

/// Fills the new site's logs of events, and shuts its earlier generations out.
pub fn restore(site: &Site, records: &Records) -> Result<()> {
    let mut logs = BTreeMap::new();
    for rank in site.plan.ranks() {
        let unused = loop {
            let old = records.get::<Kept>((rank, 0))?;
            let mut kept = old.clone().unwrap_or_default();
            kept.generation = kept.generation.max(site.plan.generation);
            if records.replace((rank, 0), old.as_ref(), &kept)? {
                break kept.unused_events;
            }
        };
        logs.insert(rank, (Writer::new(site.tape(rank, Track::Events)?), unused, 0));
    }
    let (mut next, mut unfinished) = (0, Vec::new());
    let seal = Cut { generation: site.plan.generation, slices: Vec::new(), is_last: false };
    loop {
        for found in records.scan::<Cut>((site.plan.site, next)..(site.plan.site, u64::MAX))? {
            let ((_, number), cut) = found?;
            next = number + 1;
            if cut.slices.is_empty() {
                unfinished.clear();
            }
            unfinished.extend(cut.slices);
            for slice in if cut.is_last { std::mem::take(&mut unfinished) } else { Vec::new() } {
                let (log, unused, horizon) = logs.get_mut(&slice.rank).expect("a site keeps its ranks");
                append(log, unused, &slice)?;
                *horizon = slice.end.horizon;
            }
        }
        if records.replace((site.plan.site, next), None, &seal)? {
            break;
        }
    }
    site.board.next_cut.store(next + 1, Relaxed);
    for (rank, (log, _, horizon)) in logs {
        let (board, end) = (site.board_of(rank)?, Mark { bytes: log.written(), horizon });
        board.progress.publish(&site.board.cuts, end);
        board.progress.set_stable(end);
    }
    Ok(())
}

/// Slices may overlap, and some of those inside `unused` are gone.
fn append(log: &mut Writer, unused: &std::ops::Range<u64>, slice: &Slice) -> Result<()> {
    let start = slice.end.bytes - slice.bytes.len() as u64;
    while log.written() < slice.end.bytes {
        let at = log.written();
        if unused.contains(&at) {
            log.append_hole(unused.end)?;
        } else if at < start {
            bail!(Corrupt, "the store has lost events of rank {}", slice.rank);
        } else {
            let end = if at < unused.start { slice.end.bytes.min(unused.start) } else { slice.end.bytes };
            log.append(&slice.bytes[(at - start) as usize..(end - start) as usize])?;
        }
    }
    Ok(())
}
