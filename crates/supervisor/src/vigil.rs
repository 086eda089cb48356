//! `run`'s watch over ranks that have outlived their launcher, and over a launcher that may outlive them.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use millpond::{Store, Table, admin::supervising};
use millpond_model::Result;

use crate::records::{End, Heartbeat, Unshown, of_all_launches, take_from_all_launches};

/// Every warden is silent for as long as the store is, and notices a lost site only after two of these.
const SILENT_TIMEOUTS: u32 = 6;

pub struct Vigil {
    table: Table,
    patience: Duration,
    heartbeats: Vec<Heartbeat>,
    heard_at: Instant,
}

impl Vigil {
    pub(crate) fn new(store: &Store, table: Table) -> Self {
        let patience = supervising::settings(store).failure_timeout() * SILENT_TIMEOUTS;
        Self { table, patience, heartbeats: Vec::new(), heard_at: Instant::now() }
    }

    /// Whether the job has failed while its ranks were starting their MPI together.
    pub fn has_ended_early(&self) -> Result<bool> {
        Ok(of_all_launches::<End>(&self.table)?.iter().any(|end| end.is_early))
    }

    /// Shows what the ranks have printed, and returns whether they still run. One site alone has no heartbeat, and
    /// no reason to outlive its launcher.
    pub fn look(&mut self) -> Result<bool> {
        let has_ended = !of_all_launches::<End>(&self.table)?.is_empty();
        for Unshown { is_error, bytes } in take_from_all_launches(&self.table)? {
            let _ = if is_error { io::stderr().write_all(&bytes) } else { io::stdout().write_all(&bytes) };
        }
        let _ = io::stdout().flush();
        let heartbeats = of_all_launches(&self.table)?;
        if heartbeats != self.heartbeats {
            (self.heartbeats, self.heard_at) = (heartbeats, Instant::now());
        }
        Ok(!has_ended && self.heartbeats.len() > 1 && self.heard_at.elapsed() < self.patience)
    }
}
