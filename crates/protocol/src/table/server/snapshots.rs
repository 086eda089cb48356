//! The snapshots for a cut, which a drain reads on threads of its own.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use millpond_model::{
    Error, ErrorKind, Result, Serial,
    cells::{Span, View},
    error,
};

use crate::table::{
    call::{Page, page},
    chart::TableId,
    orders::SnapshotKey,
};

#[derive(Clone, Default)]
pub struct Snapshots(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    all: BTreeMap<SnapshotKey, Arc<Mutex<Box<dyn View + Send>>>>,
    damage: BTreeMap<TableId, Error>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Snapshots {
    pub fn page(&self, key: SnapshotKey, span: &Span) -> Result<Page> {
        let view = lock(&self.0).all.get(&key).cloned();
        let view =
            view.ok_or_else(|| error!(Unavailable, "a table's server has restarted during its drain"))?;
        let read = page(&mut **lock(&view), span, false, u32::MAX);
        if let Some(error) = read.as_ref().err().filter(|error| error.kind() == ErrorKind::Corrupt) {
            lock(&self.0).damage.insert(key.table, error.clone());
        }
        read
    }

    pub(super) fn add(&self, key: SnapshotKey, view: Box<dyn View + Send>) {
        lock(&self.0).all.insert(key, Arc::new(Mutex::new(view)));
    }

    /// Lets go of all others.
    pub fn keep(&self, cut: Option<Serial>) {
        lock(&self.0).all.retain(|key, _| Some(key.cut) == cut);
    }

    pub(super) fn take_damage(&self) -> BTreeMap<TableId, Error> {
        std::mem::take(&mut lock(&self.0).damage)
    }
}
