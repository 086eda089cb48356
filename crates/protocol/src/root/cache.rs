//! Lets go of what the buffer no longer needs, at once, so that its pages come back warm. It also answers
//! keepers that are short of room.

use std::collections::BTreeSet;

use millpond_model::{BufferId, Serial};

use super::Root;
use crate::{
    catalog::Command,
    peer::{Pressure, Relief, ToKeeper},
};

#[derive(Default)]
pub(super) struct Cache {
    /// Buffered steps that are in the directory too, or no longer listed.
    pub spare: BTreeSet<Serial>,
    pub review_due: bool,
    /// It goes through every record, so once a tick and not for every reader.
    pub search_for_losses_due: bool,
}

impl Root {
    fn pressed(&self) -> impl Iterator<Item = BufferId> {
        self.lines
            .all
            .iter()
            .filter(|(_, line)| line.load.pressure != Pressure::None)
            .map(|(&keeper, _)| keeper)
    }

    /// Steps in use, and each stream's highest, go only if the directory has them, and only for want of room.
    pub(super) fn evict(&mut self) -> Option<()> {
        let pressed: Vec<_> = self.pressed().collect();
        if self.cache.spare.is_empty() || (!std::mem::take(&mut self.cache.review_due) && pressed.is_empty())
        {
            return Some(());
        }
        let (held, may_be_held, mut dropped) = (self.held(), self.guests.may_hold_more(), Vec::new());
        let searches = std::mem::take(&mut self.cache.search_for_losses_due);
        for serial in std::mem::take(&mut self.cache.spare) {
            let catalog = self.catalog();
            let Some(buffered) = catalog.buffered.get(&serial) else { continue };
            let (step, lot) = (&buffered.key, self.lots.all.get(&buffered.tx));
            let in_directory =
                self.drain.directory.has(step) && catalog.cut_of(&step.stream, step.number, serial).is_none();
            let highest = catalog.find(&step.stream, None).is_some_and(|highest| highest.serial == serial);
            let is_wanted =
                highest || held.contains(&serial) || (may_be_held && !in_directory && pressed.is_empty());
            let in_the_way = lot.is_some_and(|lot| pressed.iter().any(|&keeper| lot.is_at(keeper)));
            let is_lost = || searches && self.cause_of_loss(&buffered.tx).is_some();
            let is_expendable = in_directory && (in_the_way || is_lost());
            if (is_wanted && !is_expendable) || self.is_draining(serial) {
                self.cache.spare.insert(serial);
            } else {
                assert!(in_directory || !catalog.lists(step), "{step} has no other copy");
                dropped.push(serial);
            }
        }
        if dropped.is_empty() { Some(()) } else { self.propose(Command::Drop(dropped)) }
    }

    pub(super) fn relieve_keepers(&mut self) {
        for keeper in self.pressed().collect::<Vec<_>>() {
            let steps = self.drain.undrained.values().flat_map(|steps| steps.keys().copied());
            let undrained = steps.chain(self.drainable_patches());
            let lots: Vec<_> = undrained
                .filter_map(|serial| self.lots.all.get(&self.catalog().buffered[&serial].tx))
                .collect();
            // The drain may itself be waiting for this keeper to have room.
            let is_held_up = !self.drain.is_running() && lots.iter().any(|lot| lot.awaits(keeper));
            let has_room = |other: &BufferId| {
                let load = self.lines.all[other].load;
                load.pressure == Pressure::None && load.memory_room >= load.capacity / 8
            };
            let relief = Relief {
                draining: self.drain.trouble.is_none()
                    && !is_held_up
                    && (lots.iter().any(|lot| lot.is_at(keeper)) || self.drain.is_publishing_any()),
                elsewhere: self.lines.takers.iter().filter(|other| has_room(other)).count()
                    >= self.copies_needed(),
            };
            if self.line(keeper).relief.replace(relief) != Some(relief) {
                self.tell(keeper, ToKeeper::Relief(relief));
            }
        }
    }
}
