//! Finds the events of a server's life, by comparing its node with what it last saw, and words them for the log.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use millpond_model::{BufferId, units::format_bytes};
use millpond_protocol::{
    node::{Drained, Ending, Node, Report},
    status::Counters,
};

use crate::logbook::Logbook;

/// What goes on for long gets a line this often.
const REMINDER_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct Chronicle {
    logbook: Logbook,
    own: BufferId,
    root: Option<(BufferId, u64)>,
    has_joined: bool,
    is_leaving: bool,
    /// While this server is the root.
    members: BTreeMap<BufferId, String>,
    aborted: u64,
    drain_has_failed: bool,
    /// The counters at the last line about the tiers.
    filed: (Counters, Option<Instant>),
}

impl Chronicle {
    pub fn new(logbook: Logbook, own: BufferId) -> Self {
        let (root, has_joined, is_leaving, members, aborted, drain_has_failed, filed) = Default::default();
        Self { logbook, own, root, has_joined, is_leaving, members, aborted, drain_has_failed, filed }
    }

    fn is_root(&self) -> bool {
        self.root.is_some_and(|(root, _)| root == self.own)
    }

    /// After every turn of the node. It costs a few comparisons.
    pub fn look(&mut self, node: &Node) {
        if let Some(totals) = node.totals() {
            let count = totals.aborted.saturating_sub(std::mem::replace(&mut self.aborted, totals.aborted));
            match totals.last_abort.as_ref().filter(|_| count > 0 && self.is_root()) {
                Some(reason) if count == 1 => self.logbook.note_trouble(reason),
                Some(reason) => self.logbook.note_trouble(format_args!("{count} aborts; the last: {reason}")),
                None => {}
            }
        }
        if std::mem::replace(&mut self.root, node.root()) != self.root {
            self.note_root(node);
        }
        if std::mem::replace(&mut self.is_leaving, node.is_leaving()) != self.is_leaving {
            self.logbook.note(if self.is_leaving { "begins to stop" } else { "stays for a new writer" });
        }
    }

    fn note_root(&mut self, node: &Node) {
        self.members.clear();
        let Some((root, epoch)) = self.root else {
            if !self.is_leaving {
                self.logbook.note_trouble("has lost its root");
            }
            return;
        };
        if !std::mem::replace(&mut self.has_joined, true) {
            self.logbook.note("has joined the store's servers");
        }
        if self.is_root() {
            self.members = members(node);
            self.logbook.note(format_args!("is the root in epoch {epoch}; members: {}", self.members.len()));
            return self.logbook.prune();
        }
        let name = match (node.name_of(root), node.address_of(root)) {
            (Some(name), _) => format!("on node {name}"),
            (None, Some(address)) => format!("at {address}"),
            (None, None) => format!("with the buffer {root}"),
        };
        self.logbook.note(format_args!("follows the root {name} in epoch {epoch}"));
    }

    /// On every tick.
    pub fn review(&mut self, node: &Node, counters: Counters) {
        if self.is_root() && !node.members().map(|member| member.0).eq(self.members.keys().copied()) {
            let before = std::mem::replace(&mut self.members, members(node));
            for (these, others, deed) in
                [(&before, &self.members, "is gone"), (&self.members, &before, "has joined")]
            {
                for (_, name) in these.iter().filter(|(id, _)| !others.contains_key(id)) {
                    self.logbook.note(format_args!("node {name} {deed}; members: {}", self.members.len()));
                }
            }
        }
        if self.filed.1.is_none_or(|at| at.elapsed() >= REMINDER_PERIOD) {
            self.note_tiers(counters);
        }
    }

    fn note_tiers(&mut self, counters: Counters) {
        let new = counters.since(&self.filed.0);
        for (bytes, deed) in
            [(new.bytes_spilled, "spilled"), (new.bytes_overflowed, "overflowed to the directory")]
        {
            if bytes > 0 {
                self.logbook.note(format_args!("memory is short: {} {deed}", format_bytes(bytes)));
                self.filed = (counters, Some(Instant::now()));
            }
        }
    }

    /// The node itself warns when a drain begins to fail.
    pub fn hear(&mut self, report: &Report) {
        match report {
            Report::Drained(Drained::Failed(_) | Drained::Unreadable(..)) => self.drain_has_failed = true,
            Report::Drained(Drained::Journaled { .. }) if std::mem::take(&mut self.drain_has_failed) => {
                self.logbook.note("a drain has succeeded again")
            }
            _ => {}
        }
    }

    pub fn end(&mut self, ending: &Ending, counters: Counters) {
        self.note_tiers(counters);
        let Counters { bytes_taken_in, bytes_copied, bytes_spilled, bytes_written, .. } = counters;
        let [taken, copied, spilled, written] =
            [bytes_taken_in, bytes_copied, bytes_spilled, bytes_written].map(format_bytes);
        self.logbook.note(format_args!(
            "has taken in {taken}, copied {copied}, spilled {spilled} and written {written} to the directory"
        ));
        match ending {
            Ending::Dissolve => self.logbook.note("stops as the last server; everything has drained"),
            Ending::Retire => {
                self.logbook.note("stops; the directory or other servers have all that it held")
            }
            Ending::Keep(Ok(())) => self.logbook.note("stops, and leaves its buffer for a successor"),
            Ending::Keep(Err(error)) => {
                self.logbook.note_trouble(format_args!("stops, and leaves its buffer: {error}"))
            }
        }
    }
}

fn members(node: &Node) -> BTreeMap<BufferId, String> {
    node.members().map(|(id, name)| (id, name.to_owned())).collect()
}
