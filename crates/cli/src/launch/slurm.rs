//! The Slurm job that this command runs in.

use std::{
    env,
    ffi::OsString,
    process::{Command, Stdio},
    time::{Duration, SystemTime},
};

use millpond::Result;
use millpond_model::units::parse_duration;

use super::hosts::{self, Host, List};
use crate::preload::Variables;

#[derive(Clone)]
pub struct Job {
    pub id: String,
}

/// What the controller says now. The job's variables say how it began.
pub struct Standing {
    pub nodes: Vec<Host>,
    pub end: Option<SystemTime>,
}

impl Job {
    pub fn current() -> Option<Self> {
        env::var("SLURM_JOB_ID").ok().filter(|id| id.parse::<u64>().is_ok()).map(|id| Self { id })
    }

    /// Whether this is the job's script or shell. A task of a step has only its own node to serve.
    pub fn is_in_charge(&self) -> bool {
        /// The ids of batch and interactive steps are above this.
        const STEP_MAX: u32 = 0xffff_ff00;
        let step = env::var("SLURM_STEP_ID").ok().and_then(|step| step.parse::<u32>().ok());
        step.is_none_or(|step| step > STEP_MAX) || env::var_os("SLURM_PTY_PORT").is_some()
    }

    /// The nodes that it began with, each with its number of tasks.
    pub fn nodes(&self) -> Result<Vec<Host>> {
        let mut list = List::default();
        list.add_text(&env::var("SLURM_JOB_NODELIST").unwrap_or_default())
            .map_err(|error| error.context("SLURM_JOB_NODELIST"))?;
        let tasks = counts(&env::var("SLURM_TASKS_PER_NODE").unwrap_or_default());
        list.hosts.iter_mut().zip(tasks).for_each(|(host, tasks)| host.slots = tasks);
        Ok(list.hosts)
    }

    /// `None` if the controller does not answer.
    pub fn standing(&self) -> Option<Standing> {
        let mut squeue = Command::new("squeue");
        squeue.args(["--noheader", "--format=%A|%N|%L", "--jobs", &self.id]).stdin(Stdio::null());
        // A user's default filters could hide the job.
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_")) {
            squeue.env_remove(name);
        }
        let printed = String::from_utf8(squeue.output().ok()?.stdout).ok()?;
        // An array's id lists all its jobs.
        let line = printed.lines().find_map(|line| line.strip_prefix(&self.id)?.strip_prefix('|'))?;
        let ((nodes, left), mut list) = (line.split_once('|')?, List::default());
        list.add_text(nodes).ok()?;
        let left: Option<Duration> = parse_duration(left).ok();
        let end = left.map(|left| SystemTime::now() + left);
        (!list.hosts.is_empty()).then_some(Standing { nodes: list.hosts, end })
    }

    /// The variables of a job that has only the `working` ones of its nodes, from which srun and mpirun take defaults.
    pub fn narrowed(&self, all: &[Host], working: &[Host]) -> Variables {
        let list = |counts: Vec<u32>| counts.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let cpus = all.iter().zip(counts(&env::var("SLURM_JOB_CPUS_PER_NODE").unwrap_or_default()));
        let is_working = hosts::among(working);
        let cpus = cpus.filter(|(host, _)| is_working(host)).map(|(_, cpus)| cpus).collect();
        let tasks: Vec<_> = working.iter().map(|host| host.slots).collect();
        let values: [(&[&str], String); 5] = [
            (&["SLURM_JOB_NODELIST", "SLURM_NODELIST"], hosts::joined(working)),
            (&["SLURM_JOB_NUM_NODES", "SLURM_NNODES"], working.len().to_string()),
            (&["SLURM_NTASKS", "SLURM_NPROCS"], tasks.iter().sum::<u32>().to_string()),
            (&["SLURM_TASKS_PER_NODE"], list(tasks)),
            (&["SLURM_JOB_CPUS_PER_NODE"], list(cpus)),
        ];
        let each = values.iter().flat_map(|(names, value)| names.iter().map(move |&name| (name, value)));
        let set = each.filter(|(name, _)| env::var_os(name).is_some());
        set.map(|(name, value)| (name.to_owned(), OsString::from(value))).collect()
    }
}

/// `2(x3),1` is 2, 2, 2, 1.
fn counts(text: &str) -> Vec<u32> {
    let run = |part: &str| {
        let (count, times) = part.trim_end_matches(')').split_once("(x").unwrap_or((part, "1"));
        Some(std::iter::repeat_n(count.parse::<u32>().ok()?, times.parse().ok()?))
    };
    text.split(',').map_while(run).flatten().take(hosts::HOSTS_MAX).collect()
}
