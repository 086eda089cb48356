//! What `top` shows, as text that is safe to print.

use std::{collections::VecDeque, time::Instant};

use millpond::{
    Error,
    admin::{Counters, ServerStatus, Status, units::format_bytes},
};
use millpond_log::printable;

use crate::{
    odometer::{Leg, Odometer},
    output::count,
    status::describe,
};

/// As [`crate::output::table`] takes them.
pub const HEADINGS: [&str; 9] =
    ["NODE", "STATE", ">MEMORY", ">IN/s", ">DRAIN/s", ">SPILL", ">COPY/s", ">OVERFLOW", ">CLIENTS"];
const HISTORY_MAX: usize = 512;

#[derive(Default)]
pub struct Picture {
    /// About the whole store, each with its name.
    pub facts: Vec<(&'static str, String)>,
    pub rows: Vec<Row>,
    pub waits: Vec<Wait>,
    /// Bytes a second, taken in and drained, the newest last.
    pub history: VecDeque<[u64; 2]>,
}

pub struct Row {
    pub cells: [String; HEADINGS.len()],
    pub is_well: bool,
}

pub struct Wait {
    pub kind: &'static str,
    pub text: String,
    pub is_trouble: bool,
}

impl Picture {
    pub fn of_error(error: &Error) -> Self {
        Self { waits: vec![Wait::new("waiting", error.message(), true)], ..Self::default() }
    }
}

impl Wait {
    fn new(kind: &'static str, text: &str, is_trouble: bool) -> Self {
        Self { kind, text: printable(text), is_trouble }
    }
}

/// Remembers enough of each look to give the next its rates.
#[derive(Default)]
pub struct Camera {
    last: Option<(Odometer, Instant)>,
    history: VecDeque<[u64; 2]>,
}

impl Camera {
    pub fn take(&mut self, mut status: Status, now: Instant) -> Picture {
        status.servers.sort_by(|a, b| (a.node.len(), &a.node).cmp(&(b.node.len(), &b.node)));
        let (odometer, then) = self.last.get_or_insert_with(|| (Odometer::new(&status.servers), now));
        let seconds = (now - std::mem::replace(then, now)).as_secs_f64().max(1e-3);
        let leg = odometer.advance(&status.servers);
        let rates = [leg.counters.bytes_taken_in, leg.counters.bytes_written];
        self.history.push_back(rates.map(|bytes| (bytes as f64 / seconds) as u64));
        self.history.drain(..self.history.len().saturating_sub(HISTORY_MAX));
        let rows = status.servers.iter().zip(&leg.servers).map(|(server, done)| row(server, done, seconds));
        Picture {
            facts: facts(&status, &leg, seconds),
            rows: rows.collect(),
            waits: waits(&status),
            history: self.history.clone(),
        }
    }
}

fn rate(bytes: u64, seconds: f64) -> String {
    format_bytes((bytes as f64 / seconds) as u64)
}

fn facts(status: &Status, leg: &Leg, seconds: f64) -> Vec<(&'static str, String)> {
    let (servers, root) = (&status.servers, ServerStatus::root_among(&status.servers));
    let up = servers.iter().filter(|server| server.state == "up").count();
    let mut facts = vec![match root {
        _ if servers.is_empty() => ("servers", "none".to_owned()),
        None => ("servers", format!("{up} of {} up, with no root", servers.len())),
        Some(root) => {
            let unsteady = if root.steady { "" } else { "; copies or members are on the move" };
            ("servers", format!("{up} of {} up{unsteady}", servers.len()))
        }
    }];
    let mut backlog = format_bytes(status.undrained_bytes);
    if let Some(ServerStatus { totals, undecided, undrained_steps, .. }) = root {
        let mut committed = format!(
            "{} ({})",
            count(totals.steps_committed as usize, "step"),
            format_bytes(totals.bytes_committed)
        );
        if totals.file_bytes_committed > 0 {
            committed += &format!(" and {} of files", format_bytes(totals.file_bytes_committed));
        }
        facts.push(("committed", format!("{committed}; {} aborted, {undecided} pending", totals.aborted)));
        backlog += &format!(" in {}", count(*undrained_steps as usize, "step"));
    }
    facts.push(("undrained", backlog));
    if !servers.iter().any(ServerStatus::is_reached) {
        return facts;
    }
    let Counters { bytes_taken_in, bytes_copied, bytes_spilled, bytes_written, .. } = leg.counters;
    let [taken, copied, spilled, drained] =
        [bytes_taken_in, bytes_copied, bytes_spilled, bytes_written].map(|bytes| rate(bytes, seconds));
    let steps = leg.totals.steps_committed as f64 / seconds;
    facts.push((
        "a second",
        format!("{steps:.1} steps, {taken} in, {drained} drained, {copied} copied, {spilled} spilled"),
    ));
    let sum = |field: fn(&ServerStatus) -> u64| {
        format_bytes(servers.iter().map(field).fold(0, u64::saturating_add))
    };
    let spill = match servers.iter().any(|server| server.spill > 0) {
        true => format!("{} of {}", sum(|server| server.spill_used), sum(|server| server.spill)),
        false => "off".to_owned(),
    };
    let (used, memory) = (sum(|server| server.memory_used), sum(|server| server.memory));
    facts.push((
        "tiers",
        format!("memory {used} of {memory}, spill {spill}, overflow {}", sum(|server| server.overflow_used)),
    ));
    facts
}

fn row(server: &ServerStatus, done: &Counters, seconds: f64) -> Row {
    let tier = |used: u64, size: u64| match size {
        0 => "off".to_owned(),
        _ => format!("{} {:3.0}%", format_bytes(used), 100.0 * used as f64 / size as f64),
    };
    let mut cells = [
        printable(&server.node),
        printable(&server.state) + if server.root { ", root" } else { "" },
        tier(server.memory_used, server.memory),
        rate(done.bytes_taken_in, seconds),
        rate(done.bytes_written, seconds),
        tier(server.spill_used, server.spill),
        rate(done.bytes_copied, seconds),
        format_bytes(server.overflow_used),
        server.clients.to_string(),
    ];
    if !server.is_reached() {
        cells[2..].fill("-".to_owned());
    }
    Row { cells, is_well: server.is_reached() && server.state != "adrift" }
}

fn waits(status: &Status) -> Vec<Wait> {
    let (mut waits, root) = (Vec::new(), ServerStatus::root_among(&status.servers));
    waits.extend(root.and_then(|root| root.drain_error.as_ref()).map(|text| Wait::new("drain", text, true)));
    waits.extend(root.iter().flat_map(|root| &root.pending).map(|text| Wait::new("pending", text, false)));
    waits.extend(status.in_doubt.iter().map(|text| Wait::new("in doubt", text, false)));
    waits.extend(status.leftovers.iter().map(|left| Wait::new("leftover", &describe(left), true)));
    waits.extend(
        root.and_then(|root| root.totals.last_abort.as_ref())
            .map(|text| Wait::new("last abort", text, false)),
    );
    waits
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_rate_is_what_was_added_over_the_time_between_two_looks() {
        let status = |bytes_taken_in| {
            let counters = Counters { bytes_taken_in, ..Counters::default() };
            let servers = vec![ServerStatus { counters, ..ServerStatus::default() }];
            Status { undrained_bytes: 0, servers, in_doubt: vec![], leftovers: vec![], elsewhere: None }
        };
        let (mut camera, began) = (Camera::default(), Instant::now());
        assert_eq!(camera.take(status(1 << 30), began).rows[0].cells[3], "0 B");
        assert_eq!(camera.take(status(4 << 30), began + Duration::from_secs(2)).rows[0].cells[3], "1.5 GiB");
    }
}
