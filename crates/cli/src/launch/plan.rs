//! Which hosts get servers, which the program's ranks, and which are spare.

use std::{collections::BTreeMap, env};

use millpond::Result;
use millpond_model::bail;

use super::{
    hosts::{self, Host, List},
    slurm,
    way::{Kind, Way},
};
use crate::{
    args::{Servers, Sharing},
    output,
};

pub const SERVERS_PER_HOST_MAX: u32 = 64;

pub struct Plan {
    pub way: Way,
    /// With the hosts that it began with, if those are the plan's.
    pub allocation: Option<(slurm::Job, Vec<Host>)>,
    /// Those that are not lost.
    pub hosts: Vec<Host>,
    /// How many servers each has, of those that have any.
    pub serving: BTreeMap<String, u32>,
    staging: bool,
    working_max: usize,
}

impl Plan {
    /// `None` if all servers are to be this process's children.
    pub fn new(servers: &Servers, sharing: &Sharing) -> Result<Option<Self>> {
        let plan = Self::spread(servers, sharing)?;
        if plan.is_none() && (sharing.staging || sharing.spare > 0) {
            bail!(Invalid, "--staging and --spare need several nodes: a Slurm job's, or --hosts");
        }
        let most = plan.as_ref().map_or(servers.count, |plan| plan.serving.values().copied().max());
        if most > Some(SERVERS_PER_HOST_MAX) {
            bail!(Invalid, "one host takes at most {SERVERS_PER_HOST_MAX} servers");
        }
        Ok(plan)
    }

    fn spread(servers: &Servers, sharing: &Sharing) -> Result<Option<Self>> {
        let (listed, given) = (listed(servers)?, servers.launcher.as_deref());
        if given == Some("local") {
            return if listed.is_empty() {
                Ok(None)
            } else {
                bail!(Invalid, "--launcher local takes no hosts")
            };
        }
        let job =
            slurm::Job::current().filter(|job| job.is_in_charge() || given.is_some() || !listed.is_empty());
        let allocation = job.map(|job| job.nodes().map(|nodes| (job, nodes))).transpose()?;
        let allocation = allocation.filter(|(_, nodes)| !nodes.is_empty());
        let is_ours = hosts::among(allocation.as_ref().map_or(&[], |(_, nodes)| nodes));
        let way = Way::new(given.unwrap_or(if allocation.is_some() { "srun" } else { "ssh" }))?;
        match (&allocation, listed.iter().find(|host| !is_ours(host))) {
            (None, _) if way.kind == Kind::Srun => {
                bail!(Invalid, "srun needs a Slurm job; run this under sbatch or salloc")
            }
            (None, None) if given.is_some() => bail!(Invalid, "--launcher needs --hosts"),
            (None, None) => return Ok(None),
            (Some((job, nodes)), Some(stranger)) if way.kind == Kind::Srun => {
                bail!(
                    Invalid,
                    "{} is not a node of job {}, which has {}",
                    stranger.name,
                    job.id,
                    hosts::joined(nodes)
                )
            }
            (Some((_, nodes)), None) if given.is_none() && is_only_this_node(nodes) => return Ok(None),
            _ => {}
        }
        way.check()?;
        let is_inside = listed.iter().all(is_ours);
        let allocation = allocation.filter(|_| is_inside);
        let mut all = allocation.as_ref().map_or_else(|| listed.clone(), |(_, nodes)| nodes.clone());
        // An earlier command of this job may have lost some.
        if let Some(standing) = allocation.as_ref().and_then(|(job, _)| job.standing()) {
            all.retain(hosts::among(&standing.nodes));
        }
        let is_listed = hosts::among(&listed);
        let chosen: Vec<_> = all.iter().filter(|host| listed.is_empty() || is_listed(host)).collect();
        let count = servers.count.map_or(chosen.len(), |count| count as usize);
        let mut serving = BTreeMap::new();
        // A job's script runs on its first node, and ranks are dealt from there.
        for host in chosen.iter().rev().cycle().take(count) {
            *serving.entry(host.name.clone()).or_default() += 1;
        }
        if serving.is_empty() {
            bail!(Unavailable, "the job has lost {}", hosts::joined(&listed));
        }
        let set_aside = sharing.spare as usize + if sharing.staging { serving.len() } else { 0 };
        if set_aside >= all.len() {
            bail!(
                Invalid,
                "--staging and --spare set aside {}, which leaves the program none of {}; with --staging, choose \
                 the servers' nodes by --servers or --hosts",
                output::count(set_aside, "node"),
                hosts::joined(&all)
            );
        }
        let working_max = all.len() - set_aside;
        Ok(Some(Self { way, allocation, hosts: all, serving, staging: sharing.staging, working_max }))
    }

    /// The hosts for the program's next attempt.
    pub fn working(&self) -> Vec<Host> {
        let free = self.hosts.iter().filter(|host| !self.staging || !self.serving.contains_key(&host.name));
        free.take(self.working_max).cloned().collect()
    }

    /// The hosts that Slurm has taken from the job.
    pub fn taken_away(&self) -> Vec<String> {
        let Some(standing) = self.allocation.as_ref().and_then(|(job, _)| job.standing()) else {
            return Vec::new();
        };
        let is_left = hosts::among(&standing.nodes);
        self.hosts.iter().filter(|host| !is_left(host)).map(|host| host.name.clone()).collect()
    }

    /// Its servers go to a host that has none, if there is one that the program can share or spare.
    pub fn lose(&mut self, name: &str) {
        self.hosts.retain(|host| host.name != name);
        let Some(count) = self.serving.remove(name) else { return };
        let is_busy = hosts::among(&if self.staging { self.working() } else { Vec::new() });
        let heir = self.hosts.iter().rfind(|host| !self.serving.contains_key(&host.name) && !is_busy(host));
        self.serving.extend(heir.map(|heir| (heir.name.clone(), count)));
    }
}

fn is_only_this_node(nodes: &[Host]) -> bool {
    matches!(nodes, [only] if env::var("SLURMD_NODENAME").is_ok_and(|own| own == only.name))
}

fn listed(servers: &Servers) -> Result<Vec<Host>> {
    let mut list = List::default();
    servers.hosts.iter().try_for_each(|given| list.add_given(given))?;
    servers.hostfile.iter().try_for_each(|path| list.add_file(path))?;
    match servers.hosts.iter().chain(&servers.hostfile).next() {
        Some(given) if list.hosts.is_empty() => bail!(Invalid, "the list {given:?} names no host"),
        _ => Ok(list.hosts),
    }
}
