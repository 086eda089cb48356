//! The steps and files that a sender has offered on one link, and the order in which their parts leave.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use millpond::Variable;
use millpond_model::{Result, Serial, bail};
use parking_lot::{Condvar, Mutex};

use crate::{files::Original, parts::Part};

/// What a stream may have on its way. Two steps always may, so that one follows the other without a gap.
const WINDOW_STEPS_MAX: usize = 256;
const WINDOW_BYTES_MAX: u64 = 256 << 20;
/// Every so many turns, priority does not count.
const FAIR_TURNS: u64 = 8;

pub(crate) struct Outgoing {
    pub serial: Serial,
    pub bytes: u64,
    pub cargo: Cargo,
}

pub(crate) enum Cargo {
    /// The variables hold the step.
    Step(Vec<Variable>, Vec<Part>),
    /// With the number of its parts.
    File(Original, u32),
}

impl Cargo {
    fn parts(&self) -> usize {
        match self {
            Self::Step(_, parts) => parts.len(),
            Self::File(_, parts) => *parts as usize,
        }
    }
}

pub(crate) struct Outbox {
    state: Mutex<State>,
    has_room: Condvar,
    has_work: Condvar,
}

struct State {
    streams: Vec<Queue>,
    turns: u64,
}

#[derive(Default)]
struct Queue {
    priority: i64,
    last_turn: u64,
    offered: BTreeMap<Serial, Arc<Outgoing>>,
    wanted: VecDeque<(Arc<Outgoing>, Range<u32>)>,
}

impl Outbox {
    pub fn new(priorities: impl Iterator<Item = i64>) -> Self {
        let streams = priorities.map(|priority| Queue { priority, ..Queue::default() }).collect();
        Self {
            state: Mutex::new(State { streams, turns: 0 }),
            has_room: Condvar::new(),
            has_work: Condvar::new(),
        }
    }

    /// False if the stream still has too much on its way after `limit`.
    pub fn await_room(&self, stream: usize, limit: Duration) -> bool {
        let is_full = |state: &mut State| {
            let offered = &state.streams[stream].offered;
            let bytes = offered.values().fold(0, |sum: u64, step| sum.saturating_add(step.bytes));
            offered.len() >= WINDOW_STEPS_MAX || (offered.len() >= 2 && bytes >= WINDOW_BYTES_MAX)
        };
        !self.has_room.wait_while_for(&mut self.state.lock(), is_full, limit).timed_out()
    }

    pub fn offer(&self, stream: usize, step: Outgoing) {
        self.state.lock().streams[stream].offered.insert(step.serial, Arc::new(step));
    }

    pub fn want(&self, stream: usize, serial: Serial, parts: Vec<Range<u32>>) -> Result<()> {
        let queue = &mut self.state.lock().streams[stream];
        let has_all = |step: &&Arc<Outgoing>| {
            parts.iter().all(|own| !own.is_empty() && own.end as usize <= step.cargo.parts())
        };
        let Some(step) = queue.offered.get(&serial).filter(has_all).cloned() else {
            bail!(Invalid, "it wants parts that were not offered");
        };
        queue.wanted.extend(parts.into_iter().map(|parts| (step.clone(), parts)));
        self.has_work.notify_all();
        Ok(())
    }

    /// Lets go of the steps up to `serial`.
    pub fn release(&self, stream: usize, serial: Serial) {
        let _steps: Vec<_> =
            self.state.lock().streams[stream].offered.extract_if(..=serial, |_, _| true).collect();
        self.has_room.notify_all();
    }

    /// Lets go of one, and sends no more of it.
    pub fn remove(&self, stream: usize, serial: Serial) {
        let mut state = self.state.lock();
        let _removed = state.streams[stream].offered.remove(&serial);
        state.streams[stream].wanted.retain(|(wanted, _)| wanted.serial != serial);
        drop(state);
        self.has_room.notify_all();
    }

    /// The stream, step and part to send next. The highest priority goes first, and equals take turns.
    pub fn take(&self, limit: Duration) -> Option<(usize, Arc<Outgoing>, u32)> {
        let mut state = self.state.lock();
        let is_idle = |state: &mut State| state.streams.iter().all(|queue| queue.wanted.is_empty());
        self.has_work.wait_while_for(&mut state, is_idle, limit);
        let State { streams, turns } = &mut *state;
        let is_fair = turns.is_multiple_of(FAIR_TURNS);
        let busy = streams.iter_mut().enumerate().filter(|(_, queue)| !queue.wanted.is_empty());
        let (stream, queue) = busy.min_by_key(|(_, queue)| {
            (std::cmp::Reverse(if is_fair { 0 } else { queue.priority }), queue.last_turn)
        })?;
        *turns += 1;
        queue.last_turn = *turns;
        let (step, parts) = queue.wanted.front_mut()?;
        let next = (stream, step.clone(), parts.next()?);
        if Range::is_empty(parts) {
            queue.wanted.pop_front();
        }
        Some(next)
    }
}

#[cfg(test)]
mod tests {
    use millpond_model::Region;

    use super::*;

    #[test]
    fn a_higher_priority_goes_first_and_nothing_starves() {
        let (outbox, serial) = (Outbox::new([0, 5, 5].into_iter()), Serial::default());
        for stream in 0..3 {
            let parts = (0..100).map(|_| Part { variable: 0, region: Region::whole(&[]) }).collect();
            outbox.offer(stream, Outgoing { serial, bytes: 0, cargo: Cargo::Step(Vec::new(), parts) });
            outbox.want(stream, serial, vec![0..50, 60..100]).unwrap();
        }
        let mut turns = [0; 3];
        (0..80).for_each(|_| turns[outbox.take(Duration::ZERO).unwrap().0] += 1);
        assert_eq!(turns, [10, 35, 35]);
        assert_eq!(std::iter::from_fn(|| outbox.take(Duration::ZERO)).count(), 3 * 90 - 80);
        assert!(outbox.want(0, serial, vec![0..1, 100..101]).is_err());
    }
}
