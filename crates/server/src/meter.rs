//! Counts the bytes that a server's jobs move: a few additions for each job, and nothing for each byte.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
};

use millpond_model::{Place, Tier};
use millpond_protocol::{
    journal::Change,
    node::{Drained, Job, JobId, Received, Report},
    status::Counters,
};

#[derive(Default)]
pub(crate) struct Meter {
    counters: Counters,
    /// What each running job adds if it succeeds.
    running: BTreeMap<JobId, Counters>,
}

impl Meter {
    pub fn begin(&mut self, id: JobId, job: &Job) {
        let mut due = Counters::default();
        match job {
            // Each record that a local client hands over is summed once.
            Job::Checksum(extent) => return self.counters.bytes_taken_in += extent.len,
            Job::Intake { len, from, into, .. } => {
                *if from.is_empty() { &mut due.bytes_taken_in } else { &mut due.bytes_copied } = *len;
                if let Place::File { tier, .. } = into {
                    *filed(&mut due, *tier) = *len;
                }
            }
            Job::Move { tier, records, .. } => {
                *filed(&mut due, *tier) = records.iter().map(|record| record.len).sum()
            }
            Job::Drain { changes, files, .. } => {
                let steps = changes.iter().filter_map(|change| match change {
                    Change::Publish { bytes, .. } => Some(*bytes),
                    _ => None,
                });
                let files = files.iter().filter_map(|order| Some(order.content.as_ref()?.map.run_bytes()));
                due.steps_drained = steps.clone().count() as u64;
                due.bytes_drained = steps.chain(files).fold(0, u64::saturating_add);
            }
            _ => return,
        }
        self.running.insert(id, due);
    }

    pub fn end(&mut self, id: JobId, report: &Report) {
        let succeeded = matches!(
            report,
            Report::Received(Received::Whole(_))
                | Report::Moved(Ok(_))
                | Report::Drained(Drained::Journaled { .. })
        );
        if let Some(due) = self.running.remove(&id).filter(|_| succeeded) {
            self.counters = self.counters.plus(&due);
        }
    }

    /// The threads that drain count `bytes_written` as they go.
    pub fn read(&self, bytes_written: &AtomicU64) -> Counters {
        Counters { bytes_written: bytes_written.load(Ordering::Relaxed), ..self.counters }
    }
}

fn filed(counters: &mut Counters, tier: Tier) -> &mut u64 {
    match tier {
        Tier::Spill => &mut counters.bytes_spilled,
        Tier::Overflow => &mut counters.bytes_overflowed,
    }
}
