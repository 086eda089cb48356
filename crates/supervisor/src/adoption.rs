//! New supervisors, for one rank or for all of a site that is lost. Their output goes out with their adopter's.

use std::{
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
};

use millpond_carrier::Site;
use millpond_model::{Error, Result, error};

use crate::{
    cuts,
    job::{Order, Orphan},
    joining,
    post::{Post, locked, note},
    records::{Heartbeat, ONLY, Roster, Tally},
    relay,
};

static ADOPTED: Mutex<Vec<Child>> = Mutex::new(Vec::new());

/// The launcher knows nothing of them, and must not end before they have.
pub fn await_adopted() {
    for mut child in std::mem::take(&mut *locked(&ADOPTED)) {
        let _ = child.wait();
    }
}

pub fn adopt_rank(post: &Post, site: &Site, rank: u32) -> Result<()> {
    note(format_args!(
        "rank {rank} has lost its supervisor; it starts again on {}",
        millpond_log::host_name()
    ));
    let orphan = Orphan { launch: post.records.launch, rank, site: site.path().into() };
    let mut command = Command::new(&post.this_command[0]);
    command.args(&post.this_command[1..]).arg(Order { job: post.job.clone(), orphan: Some(orphan) }.word());
    // This supervisor's cores have a rank already.
    let cores = rustix::thread::sched_getaffinity(rustix::process::getppid());
    let child = command
        .stdin(Stdio::null())
        .spawn()
        .map_err(|cause| Error::io("cannot start a supervisor", cause))?;
    let _ = cores.and_then(|cores| {
        rustix::thread::sched_setaffinity(Some(rustix::process::Pid::from_child(&child)), &cores)
    });
    locked(&ADOPTED).push(child);
    Ok(())
}

/// Unless another warden is first. The work has a thread of its own, so that this site's heart goes on beating.
pub fn adopt_site(post: &Arc<Post>, site: u32, last: Heartbeat) -> Result<()> {
    // The random beat tells this try from another warden's.
    let first =
        Heartbeat { generation: last.generation + 1, beat: millpond_log::random_id(), ..Default::default() };
    if !post.records.replace((site, 0), Some(&last), &first)? {
        return Ok(());
    }
    post.spawn("adopt", move |post| {
        let records = &post.records;
        let roster: Roster =
            records.get(ONLY)?.ok_or_else(|| error!(NotFound, "the job's roster is lost"))?;
        let crowd = roster.crowds[post.rank as usize] + roster.crowds[site as usize];
        let (path, plan) = joining::plan(&post.job, records, &roster, (site, first.generation), crowd)?;
        let site = Site::create(&path, plan)?;
        site.plan.ranks().try_for_each(|rank| site.allocate(rank))?;
        cuts::restore(&site, records)?;
        for rank in site.plan.ranks() {
            relay::restore(&site, records, rank)?;
            let (board, tally) = (site.board_of(rank)?, records.get::<Tally>((rank, 0))?.unwrap_or_default());
            board.lives.store(tally.lives.max(1), Relaxed);
            board.replay_nanos.store(tally.replay_nanos, Relaxed);
            board.mpi_bytes.store(tally.mpi_bytes, Relaxed);
        }
        site.publish()?;
        site.plan.ranks().try_for_each(|rank| adopt_rank(post, &site, rank))
    })
}
