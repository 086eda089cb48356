//! The files that are arriving at a store. They outlast a link, so the next sends only what is lacking.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use millpond::Store;
use millpond_model::{Result, StoreId};
use parking_lot::Mutex;

use super::{Version, arrival::Arrival};

/// How long the parts of a file are kept at least, for a sender that has gone.
const ORPHAN_LIFE: Duration = Duration::from_secs(600);

pub(crate) struct Depot<'a> {
    store: &'a Store,
    /// A name has one version on its way from each store.
    arriving: Mutex<BTreeMap<(StoreId, PathBuf), Arc<Arrival>>>,
}

impl<'a> Depot<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, arriving: Mutex::default() }
    }

    pub(super) fn admit(&self, source: StoreId, name: PathBuf, version: Version) -> Result<Arc<Arrival>> {
        self.sweep(|_, touched| touched.elapsed() > ORPHAN_LIFE);
        let (mut arriving, key) = (self.arriving.lock(), (source, name.clone()));
        if let Some(earlier) = arriving.get(&key) {
            if earlier.version == version && !earlier.lacking().is_empty() {
                return Ok(earlier.clone());
            }
            earlier.give_up();
        }
        let arrival = Arc::new(Arrival::begin(self.store, source, name, version)?);
        arriving.insert(key, arrival.clone());
        Ok(arrival)
    }

    /// Drops what a sender that has finished did not come back for.
    pub(super) fn clear(&self, source: StoreId) {
        self.sweep(|from, _| from == source);
    }

    /// Of those that no link has, only drafts are worth keeping.
    fn sweep(&self, is_stale: impl Fn(StoreId, Instant) -> bool) {
        self.arriving.lock().retain(|(source, _), arrival| {
            Arc::strong_count(arrival) > 1 || arrival.touched().is_some_and(|at| !is_stale(*source, at))
        });
    }
}
