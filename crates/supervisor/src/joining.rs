//! How the supervisors of a launch find each other, and their sites.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use millpond::admin::supervising;
use millpond_carrier::{FabricUse, LAUNCH_VARIABLE, LAUNCHER_RANKS, Plan, Site};
use millpond_model::{Error, Result, Transport, bail, error};
use rustix::fs::FlockOperation;

use crate::{
    Job,
    cuts::Cutter,
    job::Order,
    post::{FAILURE, Post, lock},
    records::{End, Heartbeat, Member, ONLY, Records, Roster},
};

const LAUNCHER_SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
const LOOK_PERIOD_MIN: Duration = Duration::from_millis(2);

/// Variables that only inform a program. With any other of the launcher's, its MPI would not start alone.
pub fn is_identity(name: &str) -> bool {
    name.starts_with("OMPI_COMM_WORLD_") || ["PMI_RANK", "PMI_SIZE"].contains(&name)
}

fn launchers_number(names: [&str; 3]) -> Result<u32> {
    let number = names.iter().find_map(|name| env::var(name).ok()?.parse().ok());
    number.ok_or_else(|| error!(Invalid, "the launcher has set none of {}", names.join(", ")))
}

/// The post, or the status of a job that has ended meanwhile.
pub fn join(
    order: Order,
    command: Vec<OsString>,
    this_command: Vec<OsString>,
) -> Result<Result<Arc<Post>, u8>> {
    let Order { job, orphan } = order;
    let (launch, rank) = match &orphan {
        Some(orphan) => (orphan.launch, orphan.rank),
        None => (launch_id(), launchers_number(LAUNCHER_RANKS)?),
    };
    let records = Records::open(&job, launch, rank)?;
    let found = match orphan {
        Some(orphan) => Site::open(orphan.site.as_ref()),
        None => enrol(&job, &records, rank, command),
    };
    let site = found.and_then(|site| site.map(|site| site.allocate(rank).map(|()| site)).transpose());
    let site = match site {
        Ok(Some(site)) => Arc::new(site),
        Ok(None) => return Ok(Err(records.get::<End>(ONLY)?.map_or(0, |end| end.status))),
        Err(error) => {
            let message = Some(format!("rank {rank}: {error}"));
            records.replace(ONLY, None, &End { status: FAILURE, message, is_early: false })?;
            return Ok(Err(FAILURE));
        }
    };
    let presence = site.open_file(&format!("{rank}.presence"))?;
    lock(&presence, FlockOperation::LockExclusive)?;
    let member = records.get((rank, 0))?.ok_or_else(|| error!(NotFound, "rank {rank} is not in the job"))?;
    let (board, cutter, counts) = (site.board_of(rank)?, Mutex::new(Cutter::new(&site)?), Mutex::default());
    Ok(Ok(Arc::new(Post { job, rank, member, this_command, records, site, board, cutter, counts, presence })))
}

fn launch_id() -> u64 {
    let names = [LAUNCH_VARIABLE, "PMIX_NAMESPACE"];
    let id = names.iter().find_map(|name| env::var_os(name).filter(|id| !id.is_empty()));
    xxhash_rust::xxh3::xxh3_64(id.unwrap_or_default().as_encoded_bytes())
}

/// `None` if the job ends first.
fn await_some<T>(
    records: &Records,
    what: &str,
    mut look: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let (start, timeout) = (Instant::now(), supervising::settings(&records.store).timeout());
    loop {
        if let Some(found) = look()? {
            return Ok(Some(found));
        }
        if records.get::<End>(ONLY)?.is_some() {
            return Ok(None);
        }
        if start.elapsed() > timeout {
            bail!(Timeout, "it waited {timeout:?} for {what}");
        }
        std::thread::sleep(LOOK_PERIOD_MIN.max(start.elapsed() / 16));
    }
}

fn enrol(job: &Job, records: &Records, rank: u32, command: Vec<OsString>) -> Result<Option<Site>> {
    let size = launchers_number(LAUNCHER_SIZES)?;
    let node = millpond_log::node_name(supervising::settings(&records.store));
    let variables = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let member = Member {
        place: (node.clone(), if node == job.node { rank % job.local_servers } else { 0 }),
        host: millpond_log::host_name(),
        command,
        folder: env::current_dir()
            .map_err(|cause| Error::io("cannot find the working directory", cause))?
            .into(),
        identity: variables.filter(|(name, _)| is_identity(name)).collect(),
    };
    if records.get::<Member>((rank, 0))?.is_some() {
        bail!(
            Exists,
            "it is started twice; use mpirun, mpiexec or srun, and let that pass on {LAUNCH_VARIABLE}"
        );
    }
    records.put((rank, 0), &member)?;
    if rank == 0 {
        let all = || Ok(Some(records.all::<Member>()?).filter(|members| members.len() == size as usize));
        let Some(members) = await_some(records, "the other ranks to start", all)? else { return Ok(None) };
        let roster = roster(&members)?;
        for (site, _) in (0..).zip(&roster.sites).filter(|&(rank, &site)| rank == site) {
            records.put((site, 0), &Heartbeat::default())?;
        }
        records.put(ONLY, &roster)?;
    }
    let Some(roster) = await_some(records, "rank 0 to start", || records.get::<Roster>(ONLY))? else {
        return Ok(None);
    };
    let Some(&site) = roster.sites.get(rank as usize) else {
        bail!(Invalid, "the launch has only {} ranks; is one launcher inside another?", roster.sites.len());
    };
    let (path, plan) = plan(job, records, &roster, (site, 0), roster.crowds[rank as usize])?;
    if rank == site {
        Site::create(&path, plan)?.publish()?;
    }
    await_some(records, "its node's first rank", || Site::open(&path))
}

fn roster(members: &BTreeMap<u32, Member>) -> Result<Roster> {
    let (mut firsts, mut hosts) = (BTreeMap::new(), BTreeMap::new());
    for (&rank, member) in members {
        firsts.entry(&member.place).or_insert(rank);
        *hosts.entry(&member.host).or_insert(0) += 1;
    }
    Ok(Roster {
        sites: members.values().map(|member| firsts[&member.place]).collect(),
        crowds: members.values().map(|member| hosts[&member.host]).collect(),
        secret: millpond_net::random_bytes().map_err(|cause| Error::io("cannot make a secret", cause))?,
    })
}

/// For a site on this host, which has `crowd` ranks in all.
pub fn plan(
    job: &Job,
    records: &Records,
    roster: &Roster,
    (site, generation): (u32, u32),
    crowd: u32,
) -> Result<(PathBuf, Plan)> {
    let (settings, (memory_dir, spill_dir)) =
        (supervising::settings(&records.store), supervising::folders(&records.store));
    let name = format!("{}-{:x}-{site}-{generation}", job.name(), records.launch);
    let spans_hosts = (roster.crowds[0] as usize) < roster.sites.len();
    let listen = millpond_net::listen_addresses(settings.listen.as_ref(), spans_hosts)?;
    let plan = Plan {
        sites: roster.sites.clone(),
        site,
        generation,
        secret: roster.secret,
        listen: millpond_model::Address::new(listen.ips(), 0).expect("it has an interface"),
        only_tcp: settings.transport.unwrap_or_default() != Transport::Auto,
        fabric: match settings.transport.unwrap_or_default() {
            Transport::Fabric => FabricUse::Always,
            Transport::Auto if spans_hosts => FabricUse::IfRdma,
            _ => FabricUse::Never,
        },
        is_crowded: crowd > cores(),
        compares_bytes: job.compares_bytes,
        message_ring_bytes: job.message_memory_bytes,
        // It may be the memory folder too.
        spill_folder: spill_dir.join(format!("{name}-spill")).into(),
        spill_bytes: millpond_log::spill_bytes(settings.spill, spill_dir, 1)? / u64::from(2 * crowd),
        overflow_folder: job.overflow_dir().join(&name).into(),
        timeout: settings.timeout(),
        failure_timeout: settings.failure_timeout(),
    };
    Ok((memory_dir.join(name), plan))
}

/// The launcher's, since it may have bound this process to one of them.
fn cores() -> u32 {
    let of = |process| rustix::thread::sched_getaffinity(process).map_or(1, |cores| cores.count());
    of(rustix::process::getppid()).max(of(None))
}
