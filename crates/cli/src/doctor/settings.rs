//! The settings, each by itself and against each other and the job.

use std::{env, time::Duration};

use millpond::admin::{Settings, probes};

use super::{Report, trial};

/// Below this, a busy node's pause passes for a death.
const FAILURE_TIMEOUT_MIN: Duration = Duration::from_secs(1);

/// Returns the flags, filled in from those variables that are sound.
pub fn check(report: &mut Report, flags: &Settings) -> Settings {
    let (mut settings, before) = (flags.clone(), report.findings.len());
    for (name, value) in env::vars_os() {
        let [name, value] = [name, value].map(|text| text.to_string_lossy().into_owned());
        match settings.fill_from([(name.clone(), value)]) {
            Ok(warnings) => {
                warnings.iter().for_each(|text| report.warn(text, format_args!("rename or unset {name}")))
            }
            Err(error) => report.fail(error, format_args!("correct or unset {name}")),
        }
    }
    let (timeout, failure_timeout) = (settings.timeout(), settings.failure_timeout());
    if failure_timeout < FAILURE_TIMEOUT_MIN {
        report.warn(
            format_args!("with a failure_timeout of {failure_timeout:?}, a busy node may be taken for dead"),
            "raise failure_timeout to a few seconds",
        );
    }
    if timeout < failure_timeout {
        report.warn(
            format_args!(
                "calls give up after {timeout:?}, before a silent node is found dead at {failure_timeout:?}"
            ),
            "raise timeout above failure_timeout",
        );
    }
    let nodes = env::var("SLURM_JOB_NUM_NODES").ok().and_then(|count| count.parse::<u32>().ok());
    if let Some((copies, nodes)) = settings.copies.zip(nodes).filter(|(copies, nodes)| copies > nodes) {
        report.warn(
            format_args!("copies is {copies}, but the job's nodes are {nodes}"),
            "lower copies, or ask for more nodes",
        );
    }
    if let Some(node) = settings.node.as_ref().filter(|_| probes::spans_hosts()) {
        report.warn(
            format_args!(
                "node is {node:?} in a job on several hosts, and hosts of one name are taken to share memory"
            ),
            "unset node, unless each host has a value of its own",
        );
    }
    if let Some(contact) = &settings.contact {
        let tried = match contact.symlink_metadata() {
            Ok(_) => probes::check_contact(contact).map_err(|error| error.to_string()),
            Err(_) => trial::run(contact.parent().unwrap_or(contact), &[trial::RENAME]),
        };
        if let Err(cause) = tried {
            report.fail(cause, "set contact to a file that a server wrote, or that one can write");
        }
    }
    if report.findings.len() == before {
        report.ok(if settings == Settings::default() {
            "all have their defaults"
        } else {
            "all that are given are sound"
        });
    }
    settings
}
