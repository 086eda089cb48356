//! Which faults are in force, and until when they may explain an error.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
    time::Duration,
};

use crate::{Blow, Point, workload::Stream};

/// The faults that are in force.
#[derive(Default)]
pub struct Weather {
    /// One in this many operations that need room in the directory fails.
    pub directory_full: Cell<Option<u64>>,
    /// The pool cannot grow past this.
    pub memory_room: Cell<Option<u64>>,
    pub spill_full: Cell<Option<u64>>,
    /// One message in this many about tables breaks its connection.
    pub(crate) resets: Cell<Option<u64>>,
    /// The routes on which nothing arrives.
    pub(crate) cuts: RefCell<BTreeSet<(usize, usize)>>,
    /// How many nodes are out, or not yet back.
    pub(crate) outages: Cell<u32>,
    /// A blow for the process that passes a point after this many others have.
    pub trap: Cell<Option<(Point, u64, Blow)>>,
    /// File operations go through untouched.
    pub(crate) steady: Cell<bool>,
    /// Some server has been embedded, or the servers are being stopped, so they may stop under a reader.
    pub(crate) transient: Cell<bool>,
    /// A run has ended that a server may still expect ranks of.
    pub(crate) latecomers: Cell<bool>,
    /// For a rival or an operator to work on.
    pub(crate) streams: RefCell<Vec<Stream>>,
    /// Faults that are yet to come or to end.
    pub(crate) brewing: Rc<Cell<u32>>,
    disturbed_until: Rc<Cell<Option<Duration>>>,
}

impl Weather {
    /// That of another store. A fault in either may fail a call to the other.
    pub(crate) fn beside(&self) -> Self {
        Self {
            brewing: self.brewing.clone(),
            disturbed_until: self.disturbed_until.clone(),
            ..Self::default()
        }
    }

    /// Programs may meet errors until `end`.
    pub(crate) fn disturb(&self, end: Duration) {
        self.disturbed_until.set(self.disturbed_until.get().max(Some(end)));
    }

    pub(crate) fn is_calm_since(&self, start: Duration) -> bool {
        self.disturbed_until.get() < Some(start)
    }

    pub(crate) fn has_cleared(&self, now: Duration) -> bool {
        self.brewing.get() == 0 && self.is_calm_since(now)
    }

    pub(crate) fn spring(&self, point: Point) -> Option<Blow> {
        let (_, left, blow) = self.trap.get().filter(|trap| trap.0 == point)?;
        self.trap.set(left.checked_sub(1).map(|left| (point, left, blow)));
        (left == 0).then_some(blow)
    }
}
