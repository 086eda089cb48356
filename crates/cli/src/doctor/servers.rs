//! The store's servers, and the buffers that servers have left on this node.

use std::path::{Path, PathBuf};

use millpond::admin::{
    ServerStatus, Settings,
    probes::{self, Examined, Route},
};
use millpond_log::Folder;

use super::Report;
use crate::{output::count, status::describe};

/// Returns those that answer.
pub fn check(report: &mut Report, root: &Path, settings: &Settings) -> Vec<ServerStatus> {
    let Examined { servers, is_marked } = match probes::examine(root, settings) {
        Ok(Some(examined)) => examined,
        Ok(None) => {
            report.ok("there is no store here yet; the first writer makes it");
            return Vec::new();
        }
        Err(error) => {
            report.fail_with(error, "restore the store's .millpond folder, or begin a new store elsewhere");
            return Vec::new();
        }
    };
    let before = report.findings.len();
    servers.iter().for_each(|(server, route)| check_server(report, server, *route, is_marked));
    let reached: Vec<_> =
        servers.into_iter().map(|(server, _)| server).filter(ServerStatus::is_reached).collect();
    if report.findings.len() == before {
        report.ok(match reached.len() {
            0 => "none runs".to_owned(),
            all => format!("{} can be reached, and no other is known", count(all, "server")),
        });
    }
    reached
}

fn check_server(report: &mut Report, server: &ServerStatus, route: Route, is_marked: bool) {
    const OR_RECOVER: &str =
        "if it is gone, run `millpond up` there, or go on without it by `millpond recover`";
    let ServerStatus { node, pid, log, .. } = server;
    let (who, address) =
        (format!("the server on {node} (process {pid})"), server.address.clone().unwrap_or_default());
    match (server.is_reached(), route) {
        (true, Route::Open) => {}
        (true, _) => report.warn(
            format_args!("{who} answers on this node, but not over the network"),
            "start it again with listen set to an interface that is up, if other servers are to join it",
        ),
        (false, _) if !is_marked => report.warn(
            format_args!("{who} does not answer, but holds nothing that the directory lacks"),
            format_args!("see {log}; the next server that starts goes on without it"),
        ),
        (false, Route::OtherUser(uid)) => {
            report.fail(format_args!("{who} belongs to user {uid}"), "have that user run `millpond down`")
        }
        (false, Route::Loopback | Route::None) => report.fail(
            format_args!("{who} does not answer, and has no address that other hosts can reach"),
            format_args!("start it with listen set to the cluster's network; {OR_RECOVER}"),
        ),
        (false, _) => report.fail(
            format_args!("{who} does not answer at {address}"),
            format_args!("see {log}, and whether it is stopped or behind a firewall; {OR_RECOVER}"),
        ),
    }
    if server.state == "adrift" {
        report.fail(
            format_args!("{who} has lost its root, so nothing commits"),
            "if that lasts, start the missing servers again, or go on without them by `millpond recover`",
        );
    }
    if let Some(error) = &server.drain_error {
        let cause = error.rsplit_once("; ").map_or(error.as_str(), |parts| parts.0);
        report.fail(cause, "mend that in the directory, and run `millpond drain`");
    }
}

pub fn check_leftovers(report: &mut Report, root: Option<&Path>, settings: &Settings) {
    let before = report.findings.len();
    let own = root.map_or(Ok(Vec::new()), |root| probes::leftovers(root, settings));
    let own = own.inspect_err(|error| report.fail_with(error, "check memory_dir")).unwrap_or_default();
    for leftover in &own {
        let change = match (&leftover.unreadable, leftover.may_hold_data()) {
            (Some(_), _) => "give it up with `millpond clean --force`",
            (None, true) => {
                "save it with `millpond drain`, or resume the job; `millpond clean --force` gives it up"
            }
            (None, false) => "free it with `millpond clean`",
        };
        report.warn(format_args!("a server has left {}", describe(leftover)), change);
    }
    let is_idle = |path: &PathBuf| {
        Folder::open(path)
            .is_ok_and(|found| found.is_some_and(|it| it.server().is_none() && !it.has_keeper()))
    };
    let mut others = probes::memory_dir(settings).map(|folder| Folder::all(&folder)).unwrap_or_default();
    others.retain(|path| own.iter().all(|leftover| leftover.path != *path) && is_idle(path));
    if let Some(first) = others.first() {
        report.warn(
            format_args!(
                "memory is held by {} that no server uses, such as {}",
                count(others.len(), "buffer"),
                first.display()
            ),
            "run `millpond drain` or `millpond clean` on the stores of your jobs that were killed",
        );
    }
    if report.findings.len() == before {
        report.ok("no server has left a buffer on this node");
    }
}
