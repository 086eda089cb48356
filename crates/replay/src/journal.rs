//! A rank's events: those of its earlier lives, which it follows, and those that it adds.

use std::collections::BTreeMap;

use millpond_model::Result;
use serde::{Deserialize, Serialize};

use crate::{
    Notes, Prelude, diverged,
    event::{Chosen, Event, PART_BYTES_MAX},
    notes,
};

/// How far a replay looks past readings of other kinds for the one that it wants.
const READINGS_PASSED_MAX: usize = 16;

/// Of the run as it stands, so nothing counts twice for being replayed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    #[serde(deserialize_with = "crate::count")]
    pub receives: u64,
    /// Outcomes of wildcards, probes, tests, waits and cancels.
    #[serde(deserialize_with = "crate::count")]
    pub message_events: u64,
    #[serde(deserialize_with = "crate::count")]
    pub failed_polls: u64,
    /// Of clocks, randomness and calls outside.
    #[serde(deserialize_with = "crate::count")]
    pub answers: u64,
}

/// What became of a receive in an earlier life.
#[derive(Clone, Copy)]
pub(crate) enum Fate {
    Matched(u32),
    Cancelled,
}

#[derive(Default)]
pub struct Journal {
    tick: u64,
    /// A poll up to this tick failed, unless an event says otherwise. So failed polls take no room.
    horizon: u64,
    script: Vec<u8>,
    /// Into `script`.
    followed: usize,
    /// Where the script's last event ends that is no fate, and its tick.
    script_end: usize,
    script_tick: u64,
    fates: BTreeMap<u64, Fate>,
    pub notes: Notes,
    fresh: Vec<u8>,
    fresh_ends: Vec<usize>,
    logged_bytes: usize,
    pub(crate) counts: Counts,
}

impl Journal {
    /// `script` is the log that earlier lives left, less what has been trimmed.
    pub fn new(script: Vec<u8>, mut horizon: u64) -> Result<Self> {
        let (mut fates, mut rest, mut script_end, mut script_tick) = (BTreeMap::new(), &script[..], 0, 0);
        while let Some((tick, event)) = Event::take(&mut rest)? {
            match event {
                Event::Matched { source } => drop(fates.insert(tick, Fate::Matched(source))),
                Event::Cancelled => drop(fates.insert(tick, Fate::Cancelled)),
                Event::Answered { is_last: false, .. } | Event::Noted { .. } => {}
                _ => {
                    (horizon, script_end, script_tick) = (horizon.max(tick), script.len() - rest.len(), tick)
                }
            }
        }
        let notes = Notes::of(&script)?;
        Ok(Self { horizon, notes, script, script_end, script_tick, fates, ..Self::default() })
    }

    /// The rank's first call. The readings before it were followed from [`Prelude::of`].
    pub fn begin(&mut self, prelude: &Prelude) {
        if self.script_end == 0 {
            for reading in &prelude.readings {
                self.log(0, &Event::Read { kind: reading.kind, bytes: &reading.bytes });
            }
            self.log(0, &Event::Began { program: prelude.program });
            self.fresh_ends = vec![self.fresh.len()];
        }
        self.counts.answers += prelude.readings.len() as u64;
        self.advance();
    }

    pub fn tick(&self) -> u64 {
        self.tick
    }

    pub fn horizon(&self) -> u64 {
        self.horizon
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Whether the log holds anything for later calls, or readings for before the next.
    pub fn is_ahead(&self) -> bool {
        let has_readings = self.followed < self.script_end && self.script_tick == self.tick;
        self.tick < self.horizon || !self.fates.is_empty() || has_readings || self.notes.reach(self.tick)
    }

    /// Whether the log goes beyond the next call, and so has all notes that were made before that.
    pub fn is_past(&self) -> bool {
        self.tick < self.horizon || self.notes.reach(self.tick + 1)
    }

    pub fn note(&mut self, key: u64, note: &[u8]) {
        notes::parts(key, note).for_each(|part| self.log(self.tick, &part));
    }

    /// Right after [`Self::begin`], with the notes that are new since the program began. It has taken the others.
    pub fn begin_notes(&mut self, early: &[(u64, Vec<u8>)]) {
        self.notes.drop_before(1);
        early.iter().flat_map(|(key, note)| notes::parts(*key, note)).for_each(|part| self.log(0, &part));
    }

    /// Gives `write` each new event, to be appended whole or not at all. They and the horizon must be in the node's
    /// log before the rank sends anything, returns from its call or acts on an effect.
    #[inline]
    pub fn drain(&mut self, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut start = 0;
        for end in self.fresh_ends.drain(..) {
            write(&self.fresh[start..end])?;
            start = end;
        }
        self.logged_bytes += start;
        self.fresh.clear();
        Ok(())
    }

    /// Begins a call.
    #[inline]
    pub fn advance(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    pub(crate) fn jump(&mut self, tick: u64, counts: Counts) {
        (self.tick, self.counts) = (tick, counts);
        self.fates = self.fates.split_off(&tick);
        self.notes.drop_before(tick);
        while let Some((logged, _, end)) = self.peek(self.followed)
            && logged < tick
        {
            self.followed = end;
        }
    }

    /// Whether the present call's outcome is in the log.
    pub(crate) fn is_settled(&self) -> bool {
        self.tick <= self.horizon
    }

    pub(crate) fn settle(&mut self) {
        self.horizon = self.tick;
    }

    pub(crate) fn log(&mut self, tick: u64, event: &Event) {
        self.fresh = postcard::to_extend(&(tick, event), std::mem::take(&mut self.fresh))
            .expect("a vector takes any event");
        self.fresh_ends.push(self.fresh.len());
    }

    fn log_outcome(&mut self, event: &Event) {
        self.log(self.tick, event);
        self.settle();
    }

    pub(crate) fn fate(&mut self) -> Option<Fate> {
        if self.fates.is_empty() { None } else { self.fates.remove(&self.tick) }
    }

    /// The first event from `at` on that is no fate, with its tick and its end.
    fn peek(&self, at: usize) -> Option<(u64, Event<'_>, usize)> {
        let mut rest = self.script.get(at..self.script_end)?;
        loop {
            match Event::take(&mut rest).expect("it was read before")? {
                (_, Event::Matched { .. } | Event::Cancelled | Event::Noted { .. }) => {}
                (tick, event) => return Some((tick, event, self.script_end - rest.len())),
            }
        }
    }

    /// Takes the present call's next event. Readings that the replay did not ask for are passed over.
    fn follow(&mut self) -> Result<Option<Event<'_>>> {
        loop {
            let Some((tick, event, end)) = self.peek(self.followed) else { return Ok(None) };
            match event {
                Event::Read { .. } | Event::Began { .. } if tick < self.tick => self.followed = end,
                Event::Read { .. } => return Ok(None),
                _ if tick > self.tick => return Ok(None),
                _ if tick < self.tick => return Err(self.other_call(tick)),
                _ => {
                    let at = std::mem::replace(&mut self.followed, end);
                    return Ok(self.peek(at).map(|found| found.1));
                }
            }
        }
    }

    fn other_call(&self, tick: u64) -> millpond_model::Error {
        diverged(format_args!("its call {tick} is of another kind than before"))
    }

    /// For a settled call. Nothing is chosen by a poll that failed.
    pub(crate) fn chosen(&mut self, may_fail: bool) -> Result<Chosen> {
        let chosen = match self.follow()? {
            Some(Event::Chose(chosen)) => chosen,
            None if may_fail => Chosen::new(),
            _ => return Err(self.other_call(self.tick)),
        };
        self.count(&chosen);
        Ok(chosen)
    }

    pub(crate) fn choose(&mut self, chosen: &Chosen) {
        self.count(chosen);
        if chosen.is_empty() { self.settle() } else { self.log_outcome(&Event::Chose(chosen.clone())) }
    }

    fn count(&mut self, chosen: &Chosen) {
        *if chosen.is_empty() { &mut self.counts.failed_polls } else { &mut self.counts.message_events } += 1;
    }

    /// Begins a call outside. `None` if it is to be made, and then [`Self::answer`]ed.
    pub fn recall(&mut self) -> Result<Option<Vec<u8>>> {
        self.advance();
        self.counts.answers += 1;
        if !self.is_settled() {
            return Ok(None);
        }
        let mut answer = Vec::new();
        loop {
            let Some(Event::Answered { is_first, is_last, bytes }) = self.follow()? else {
                return Err(self.other_call(self.tick));
            };
            if is_first {
                answer.clear();
            }
            answer.extend(bytes);
            if is_last {
                return Ok(Some(answer));
            }
        }
    }

    pub fn answer(&mut self, answer: &[u8]) {
        // Parts that an earlier life left must not pass for events to come.
        self.followed = self.script_end;
        let parts = answer.len().div_ceil(PART_BYTES_MAX).max(1);
        for part in 0..parts {
            let bytes = &answer[part * PART_BYTES_MAX..answer.len().min((part + 1) * PART_BYTES_MAX)];
            self.log(self.tick, &Event::Answered { is_first: part == 0, is_last: part + 1 == parts, bytes });
        }
        self.settle();
    }

    /// Logs what a clock or randomness gave, or replaces it by what it gave before.
    ///
    /// Libraries read clocks more or less often from run to run, and so does a program that resumes. So a reading that
    /// the log lacks is no divergence. If it matters, the next message shows that.
    pub fn read(&mut self, kind: u32, value: &mut [u8]) {
        for value in value.chunks_mut(PART_BYTES_MAX) {
            self.read_part(kind, value);
        }
    }

    fn read_part(&mut self, kind: u32, value: &mut [u8]) {
        self.counts.answers += 1;
        let (mut at, mut passed) = (self.followed, 0);
        while let Some((tick, event, end)) = self.peek(at) {
            match event {
                Event::Read { .. } | Event::Began { .. } if tick < self.tick => self.followed = end,
                Event::Read { kind: logged, bytes } if tick == self.tick && passed < READINGS_PASSED_MAX => {
                    if (logged, bytes.len()) == (kind, value.len()) {
                        value.copy_from_slice(bytes);
                        self.followed = end;
                        return;
                    }
                    passed += 1;
                }
                _ => return,
            }
            at = end;
        }
        if self.tick >= self.horizon {
            self.followed = self.script_end;
            self.log(self.tick, &Event::Read { kind, bytes: value });
        }
    }

    /// Ends the start-up, and returns the bytes of its events.
    pub(crate) fn resume(&mut self) -> Result<u64> {
        self.advance();
        if !self.is_settled() {
            self.log_outcome(&Event::Resumed);
            return Ok((self.script.len() + self.logged_bytes + self.fresh.len()) as u64);
        }
        if self.follow()? != Some(Event::Resumed) {
            return Err(self.other_call(self.tick));
        }
        Ok(self.followed as u64)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::Reading;

    pub fn events(journal: &mut Journal) -> Vec<Vec<u8>> {
        let mut events = Vec::new();
        let keep = |event: &[u8]| {
            events.push(event.to_vec());
            Ok(())
        };
        journal.drain(keep).unwrap();
        events
    }

    fn begun(script: Vec<u8>) -> Journal {
        let mut journal = Journal::new(script, 0).unwrap();
        journal.begin(&Prelude::default());
        journal
    }

    fn read(journal: &mut Journal, kind: u32, live: u8) -> u8 {
        let mut value = [live];
        journal.read(kind, &mut value);
        value[0]
    }

    #[test]
    fn an_answer_that_was_logged_in_part_is_asked_for_again() {
        let mut first = begun(Vec::new());
        assert_eq!(first.recall().unwrap(), None);
        first.answer(&[1; 3 * PART_BYTES_MAX]);
        let mut log = events(&mut first)[..3].concat();

        let mut second = begun(log.clone());
        assert_eq!(second.recall().unwrap(), None);
        second.answer(&[2; PART_BYTES_MAX + 1]);
        log.extend(events(&mut second).concat());
        assert_eq!(begun(log).recall().unwrap().unwrap(), [2; PART_BYTES_MAX + 1]);
    }

    #[test]
    fn the_parts_of_a_void_answer_keep_no_reading_from_the_log() {
        let mut first = begun(Vec::new());
        first.recall().unwrap();
        first.answer(&[1; 2 * PART_BYTES_MAX]);
        first.log(1, &Event::Read { kind: 1, bytes: &[1] });
        let mut log = events(&mut first);
        log.remove(2);

        let mut second = begun(log.concat());
        assert_eq!(second.recall().unwrap(), None);
        second.answer(&[2]);
        second.advance();
        read(&mut second, 1, 0);
        assert_eq!(events(&mut second).len(), 2);
    }

    #[test]
    fn readings_stay_between_their_calls() {
        let mut first = begun(Vec::new());
        for (kind, live) in [(1, 10), (2, 11), (1, 12)] {
            read(&mut first, kind, live);
        }
        first.advance();
        read(&mut first, 1, 13);

        let mut second = begun(events(&mut first).concat());
        assert_eq!(
            [read(&mut second, 1, 0), read(&mut second, 1, 0), read(&mut second, 1, 99)],
            [10, 12, 99]
        );
        assert!(events(&mut second).is_empty());
        second.advance();
        assert_eq!([read(&mut second, 1, 0), read(&mut second, 1, 14)], [13, 14]);
        assert_eq!(events(&mut second).len(), 1);
    }

    #[test]
    fn the_prelude_is_one_write_at_the_start() {
        let prelude = Prelude { program: 7, readings: vec![Reading { kind: 1, bytes: vec![4, 2] }] };
        let mut journal = Journal::default();
        journal.begin(&prelude);
        let [log] = &events(&mut journal)[..] else { panic!("it is in pieces") };
        assert_eq!(Prelude::of(log), Some(prelude));
    }

    #[test]
    fn another_kind_of_call_is_a_divergence() {
        let mut first = begun(Vec::new());
        first.resume().unwrap();
        let refused = begun(events(&mut first).concat()).recall().unwrap_err();
        assert!(refused.message().contains("diverged"), "{refused}");
    }

    #[test]
    fn a_log_that_names_a_rank_beyond_the_job_is_damaged() {
        let any = crate::Pattern { source: None, context: 0, tag: None };
        let replaying = |event| {
            let mut first = Journal::default();
            first.log(1, &event);
            crate::Rank::new(3, Journal::new(events(&mut first).concat(), 0).unwrap())
        };
        for (source, is_sound) in [(2, true), (3, false)] {
            assert_eq!(replaying(Event::Matched { source }).receive(any, ()).is_ok(), is_sound);
            let found = Event::Chose(Chosen::from_slice(&[source]));
            assert_eq!(replaying(found).probe(any, false, false).is_ok(), is_sound);
        }
    }

    #[test]
    fn a_stored_count_that_would_overflow_is_refused() {
        let stored = |receives| postcard::to_extend(&Counts { receives, ..Counts::default() }, Vec::new());
        let is_read = |receives| postcard::from_bytes::<Counts>(&stored(receives).unwrap()).is_ok();
        assert_eq!([1 << 61, u64::MAX].map(is_read), [true, false]);
    }
}
