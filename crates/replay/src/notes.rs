//! Answers that a replay finds by a key, and not by their place among the rank's calls.
//!
//! Calls on files are logged so. A program looks at more or fewer files from run to run, and that must not shift the
//! ticks of its messages.

use std::collections::{BTreeMap, VecDeque};

use millpond_model::Result;

use crate::event::{Event, PART_BYTES_MAX};

/// Those of earlier lives that this one has yet to take.
#[derive(Default)]
pub struct Notes {
    /// Each with its tick, oldest first.
    by_key: BTreeMap<u64, VecDeque<(u64, Vec<u8>)>>,
    last_tick: Option<u64>,
}

impl Notes {
    pub fn of(mut log: &[u8]) -> Result<Self> {
        let (mut notes, mut whole) = (Self::default(), Vec::new());
        while let Some((tick, event)) = Event::take(&mut log)? {
            let Event::Noted { key, is_first, is_last, bytes } = event else { continue };
            if is_first {
                whole.clear();
            }
            whole.extend(bytes);
            if is_last {
                notes.by_key.entry(key).or_default().push_back((tick, std::mem::take(&mut whole)));
                notes.last_tick = notes.last_tick.max(Some(tick));
            }
        }
        Ok(notes)
    }

    pub fn has(&self, key: u64) -> bool {
        self.by_key.contains_key(&key)
    }

    /// The oldest with this key.
    pub fn take(&mut self, key: u64) -> Option<Vec<u8>> {
        let queue = self.by_key.get_mut(&key)?;
        let (_, note) = queue.pop_front()?;
        if queue.is_empty() {
            self.by_key.remove(&key);
        }
        Some(note)
    }

    /// Whether an earlier life made any at or after `tick`.
    pub fn reach(&self, tick: u64) -> bool {
        self.last_tick >= Some(tick)
    }

    /// Whether a life that asks for `key` at `tick`, in vain, has left the path of an earlier one. Odd keys are those of
    /// changes. A new change must not come before old ones that will be skipped, or it could undo them.
    pub fn is_out_of_turn(&self, key: u64, tick: u64) -> bool {
        let is_due = |(key, queue): (&u64, &VecDeque<(u64, _)>)| key % 2 == 1 && queue[0].0 == tick;
        key % 2 == 1 && self.reach(tick) && self.by_key.iter().any(is_due)
    }

    pub(crate) fn drop_before(&mut self, tick: u64) {
        self.by_key.retain(|_, queue| {
            queue.retain(|note| note.0 >= tick);
            !queue.is_empty()
        });
    }
}

pub(crate) fn parts(key: u64, note: &[u8]) -> impl Iterator<Item = Event<'_>> {
    let count = note.len().div_ceil(PART_BYTES_MAX).max(1);
    (0..count).map(move |part| {
        let bytes = &note[part * PART_BYTES_MAX..note.len().min((part + 1) * PART_BYTES_MAX)];
        Event::Noted { key, is_first: part == 0, is_last: part + 1 == count, bytes }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Journal, journal::tests::events};

    #[test]
    fn a_note_that_nobody_takes_disturbs_no_call() {
        let mut first = Journal::default();
        [(7, 1), (8, 2), (7, 3)].into_iter().for_each(|(key, note)| first.note(key, &[note]));
        first.recall().unwrap();
        first.answer(&[4]);

        let mut second = Journal::new(events(&mut first).concat(), 0).unwrap();
        assert_eq!([7; 3].map(|key| second.notes.take(key)), [Some(vec![1]), Some(vec![3]), None]);
        assert_eq!(second.recall().unwrap(), Some(vec![4]));
    }

    #[test]
    fn a_note_that_was_logged_in_part_is_void() {
        let mut journal = Journal::default();
        journal.note(7, &[1; 2 * PART_BYTES_MAX]);
        journal.note(8, &[2]);
        let mut log = events(&mut journal);
        log.remove(1);
        let mut notes = Notes::of(&log.concat()).unwrap();
        assert_eq!([7, 8].map(|key| notes.take(key)), [None, Some(vec![2])]);
    }
}
