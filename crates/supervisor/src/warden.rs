//! A site's warden shows the others that the site lives, notices the job's end, and finds supervisors for ranks that
//! have lost theirs.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use millpond_carrier::{Site, Stage};
use millpond_model::{Result, bail};
use rustix::fs::FlockOperation;

use crate::{
    adoption,
    post::{FAILURE, Post, lock},
    records::{End, Heartbeat, ONLY},
};

const ROUND: Duration = Duration::from_millis(50);
/// Every warden reads every heartbeat, so rounds take longer with each site.
const ROUND_FOR_A_SITE: Duration = Duration::from_millis(2);
/// A site may be silent for one failure timeout only because the server that it spoke to has died.
const SILENT_TIMEOUTS: u32 = 2;
/// When a node fails, its supervisors do not all die at the same moment.
const ABSENCE: Duration = Duration::from_secs(1);

/// Whether any of its supervisors lives.
pub fn is_attended(site: &Site) -> bool {
    site.plan.ranks().any(|rank| is_present(site, rank))
}

fn is_present(site: &Site, rank: u32) -> bool {
    let presence = site.open_file(&format!("{rank}.presence"));
    presence.and_then(|file| lock(&file, FlockOperation::NonBlockingLockShared)).is_ok_and(|is_free| !is_free)
}

/// Each supervisor calls it, and one at a time gets past the lock.
pub fn run(post: &Arc<Post>) -> Result<()> {
    let (site, plan) = (&post.site, &post.site.plan);
    let seat = site.open_file("warden")?;
    lock(&seat, FlockOperation::LockExclusive)?;
    let boards =
        plan.ranks().map(|rank| Ok((rank, site.board_of(rank)?))).collect::<Result<BTreeMap<_, _>>>()?;
    // Time counts only in rounds that were completed, so not while the store or this process stood still.
    let (mut absences, mut silences) = (BTreeMap::new(), BTreeMap::new());
    while site.board.status().is_none() {
        if site.is_removed() {
            bail!(NotFound, "the folder of its logs has been removed");
        }
        let count =
            |stages: &[Stage]| boards.values().filter(|board| stages.contains(&board.stage())).count() as u32;
        let own = Heartbeat {
            generation: plan.generation,
            beat: 0,
            initialized: count(&[Stage::Initialized, Stage::Finalized, Stage::Finished]),
            finished: count(&[Stage::Finished, Stage::Bypassed]),
            bypassed: count(&[Stage::Bypassed]),
        };
        let all = if plan.is_alone() { [(plan.site, own)].into() } else { exchange(post, own)? };
        if all.is_empty() {
            break;
        }
        let sum = |of: fn(&Heartbeat) -> u32| all.values().map(of).sum::<u32>();
        site.board.moves.store(sum(|site| site.generation).into(), Relaxed);
        if sum(|site| site.initialized) > 0 && sum(|site| site.bypassed) > 0 {
            post.end(FAILURE, Some("a rank exited without MPI_Init, while others wait for it".into()));
        } else if sum(|site| site.finished) == plan.size() {
            post.end(0, None);
        }

        let round = ROUND + ROUND_FOR_A_SITE * all.len() as u32;
        for (&rank, board) in &boards {
            let absence = absences.entry(rank).or_insert(Duration::ZERO);
            let is_absent = board.lives.load(Relaxed) > 0 && !is_present(site, rank);
            *absence = if is_absent { *absence + round } else { Duration::ZERO };
            if *absence > ABSENCE && site.board.status().is_none() {
                adoption::adopt_rank(post, site, rank)?;
                absences.remove(&rank);
            }
        }
        for (&other, heartbeat) in all.iter().filter(|(other, _)| **other != plan.site) {
            let (last, silence) = silences.entry(other).or_insert((*heartbeat, Duration::ZERO));
            (*last, *silence) =
                (*heartbeat, if last == heartbeat { *silence + round } else { Duration::ZERO });
            if *silence > plan.failure_timeout * SILENT_TIMEOUTS {
                adoption::adopt_site(post, other, *heartbeat)?;
            }
        }
        std::thread::sleep(round);
    }
    Ok(())
}

/// All sites' heartbeats, after renewing this one's. None if the job has ended, or has gone on without this site.
fn exchange(post: &Post, own: Heartbeat) -> Result<BTreeMap<u32, Heartbeat>> {
    if let Some(end) = post.records.get::<End>(ONLY)? {
        post.site.board.end(end.status);
        return Ok(BTreeMap::new());
    }
    let (site, mut all) = (post.site.plan.site, post.records.all::<Heartbeat>()?);
    let Some(&last) = all.get(&site) else { bail!(NotFound, "the store has lost the job's table") };
    let own = Heartbeat { beat: last.beat + 1, ..own };
    if last.generation != own.generation {
        post.abandon();
        return Ok(BTreeMap::new());
    }
    post.records.replace((site, 0), Some(&last), &own)?;
    all.insert(site, own);
    Ok(all)
}
