//! Lets go of what the buffer no longer needs, at once, so that its pages come back warm.

use std::collections::BTreeSet;

use millpond_model::Serial;

use super::{Job, Node, job::Purpose, state::Entry};

#[derive(Default)]
pub(super) struct Cache {
    /// Buffered steps that are in the directory too, or no longer in the catalog.
    pub spare: BTreeSet<Serial>,
    pub review_due: bool,
}

impl Node {
    pub(super) fn evict(&mut self) {
        if std::mem::take(&mut self.cache.review_due) {
            self.drop_spare_steps(false);
        }
        self.sweep();
    }

    /// Steps in use, and each stream's highest, go only when room is `short`, and only if the directory has them.
    pub(super) fn drop_spare_steps(&mut self, short: bool) {
        if self.cache.spare.is_empty() {
            return;
        }
        let held = self.held();
        for serial in std::mem::take(&mut self.cache.spare) {
            let Some(step) = self.state.buffered.get(&serial).map(|buffered| &buffered.key) else { continue };
            let (catalog, held) = (self.catalog(), held.contains(&serial));
            let in_directory =
                self.drain.directory.has(step) && catalog.cut_of(&step.stream, step.number, serial).is_none();
            let highest = catalog.find(&step.stream, None).is_some_and(|highest| highest.serial == serial);
            if (held || highest) && !(short && in_directory) {
                self.cache.spare.insert(serial);
            } else {
                assert!(in_directory || !catalog.lists(step), "{step} has no other copy");
                self.checks.forget(serial);
                self.log(Entry::Dropped(serial));
            }
        }
    }

    /// Space is reused only when no job, reader or view is on it.
    pub(super) fn sweep(&mut self) {
        let unused = self.state.loose.iter().copied().filter(|id| {
            let record = &self.state.records[id];
            !record.viewed && record.pins == 0 && !self.busy.contains_key(id)
        });
        let unused: Vec<_> = unused.collect();
        if unused.is_empty() {
            return;
        }
        for id in unused {
            self.log(Entry::Swept(id));
        }
        for file in self
            .state
            .files
            .iter()
            .filter(|(_, records)| **records == 0)
            .map(|(&file, _)| file)
            .collect::<Vec<_>>()
        {
            self.log(Entry::FileRemoved(file));
            self.run(Job::RemoveFile(file), Purpose::RemoveFile, Vec::new());
        }
    }
}
