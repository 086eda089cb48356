//! The last line of `run`: what the store did for the job.

use std::{collections::BTreeSet, time::Instant};

use millpond::admin::{ServerStatus, units::format_bytes};

use crate::{args::Target, odometer::Odometer, output};

pub struct Summary {
    began: Instant,
    odometer: Odometer,
    /// The ids of the servers that have answered, and of those that did at the last look.
    seen: BTreeSet<String>,
    present: BTreeSet<String>,
    servers_max: usize,
    /// `None` if the last look found no root.
    undrained_bytes: Option<u64>,
}

impl Summary {
    /// Call it once the servers are up. What they, or the buffers that they took over, have done so far is left out.
    pub fn begin(store: &Target) -> Self {
        let (began, servers) = (Instant::now(), store.servers());
        let (odometer, (seen, present, servers_max, undrained_bytes)) =
            (Odometer::new(&servers), Default::default());
        let mut summary = Self { began, odometer, seen, present, servers_max, undrained_bytes };
        summary.take(&servers);
        summary
    }

    /// Looks at the servers. The last call comes just before they drain and stop.
    pub fn note(&mut self, store: &Target) {
        self.take(&store.servers());
    }

    fn take(&mut self, servers: &[ServerStatus]) {
        self.odometer.advance(servers);
        self.present =
            servers.iter().filter(|server| server.is_reached()).map(|server| server.id.clone()).collect();
        self.seen.extend(self.present.iter().cloned());
        self.servers_max = self.servers_max.max(self.present.len());
        self.undrained_bytes = ServerStatus::root_among(servers).map(|root| root.undrained_bytes);
    }

    /// `drained` tells whether the last drain has succeeded.
    pub fn print(&self, drained: bool) {
        let Odometer { counters, totals, .. } = &self.odometer;
        let lost = self.seen.len() - self.present.len();
        // A server takes its own counts with it, while the catalog's last as long as there is a root.
        let at_least = |is_partial| if is_partial { "at least " } else { "" };
        let is_rootless = self.undrained_bytes.is_none();
        let (catalogs, servers) = (at_least(is_rootless), at_least(is_rootless || lost > 0));

        let steps = output::count(totals.steps_committed as usize, "step");
        let mut line = format!("{catalogs}{steps} ({})", format_bytes(totals.bytes_committed));
        if totals.file_bytes_committed > 0 {
            line += &format!(" and {} of files", format_bytes(totals.file_bytes_committed));
        }
        let backlog = self.undrained_bytes.unwrap_or(0);
        let bytes_drained = counters.bytes_drained.saturating_add(if drained { backlog } else { 0 });
        line += &format!(
            " committed, {} aborted; {servers}{} drained, ",
            totals.aborted,
            format_bytes(bytes_drained)
        );
        if !drained && backlog > 0 {
            line += &format!("up to {} not drained, ", format_bytes(backlog));
        }
        line += &format!("{servers}{} spilled; ", format_bytes(counters.bytes_spilled));
        line += &format!(
            "{} on {}",
            output::duration(self.began.elapsed()),
            output::count(self.servers_max, "server")
        );
        if lost > 0 {
            line += &format!(", {lost} lost");
        }
        output::note(line);
    }
}
