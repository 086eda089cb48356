//! How files leave the catalog: drained, or lost.

use millpond_model::{FilePath, Serial, error};

use super::Editor;
use crate::file::{FileId, Filing, Guard, Placed, Version, key_of};

/// A client whose look at the directory is older than so many drained paths looks again.
const RECENT_MAX: usize = 4096;

impl Editor<'_> {
    pub(super) fn take_filing(&mut self, filing: &Filing) {
        if filing.serial <= self.files.filed {
            return;
        }
        self.files.filed = filing.serial;
        let mut touched = Vec::new();
        for Placed { path, version, obstacle, .. } in &filing.places {
            self.files.recent.push_back((*self.serial, key_of(path)));
            let place = match (version, obstacle) {
                (_, None) => path.clone(),
                (Some(version), Some(_)) => version.aside(path),
                (None, Some(_)) => continue,
            };
            let name = self.name(&place);
            (name.stored, name.guard) = (version.map(|version| version.stamp), Guard::Exact);
            version.iter().for_each(|version| self.take_version(version, path, &place));
            touched.push(place);
        }
        let excess = self.files.recent.len().saturating_sub(RECENT_MAX);
        if let Some((serial, _)) = self.files.recent.drain(..excess).next_back() {
            self.files.forgotten = serial;
        }
        // Whatever the directory still lacks came after the filing was planned.
        let since = Serial { count: filing.serial.count + 1, ..filing.serial };
        for path in touched.iter().chain(filing.places.iter().map(|placed| &placed.path)) {
            if self.files.names.contains_key(path) {
                self.excuse(path);
                self.review_name_since(path, since);
            }
        }
        for Placed { path, version, obstacle, .. } in &filing.places {
            if obstacle.is_some() {
                self.forget(path);
            }
            if let Some(version) = version.filter(|version| self.files.all.contains_key(&version.file)) {
                self.review(version.file);
            }
        }
    }

    /// The directory now has a version at `place`, which was meant for `path`.
    fn take_version(
        &mut self,
        &Version { file: id, edited, stamp }: &Version,
        path: &FilePath,
        place: &FilePath,
    ) {
        let Some(file) = self.files.all.get_mut(&id).filter(|file| file.born <= edited) else { return };
        let count = file.whole_edits().partition_point(|edit| edit.serial <= edited);
        (file.whole, file.origin) = (file.whole.map(|whole| whole - count), stamp.attributes);
        let (drained, is_displaced) = (file.edits.drain(..count).collect::<Vec<_>>(), file.name == *path);
        self.release(drained);
        self.rebase(id, Some(place.clone()));
        if is_displaced && place != path {
            self.rename(id, place.clone());
        }
    }

    pub(super) fn tidy(&mut self, paths: &[FilePath]) {
        for path in paths {
            if self.files.idle.contains(path) {
                self.name(path).file.into_iter().for_each(|id| self.delete(id));
                self.forget(path);
            }
        }
    }

    pub(super) fn unstage_all(&mut self) {
        let staged = self.files.all.iter().filter(|(_, file)| !file.staged.is_empty());
        for id in staged.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.unstage(id);
            self.review(id);
        }
    }

    /// The directory becomes the truth about the file again, and keeps what was removed in favour of it.
    pub(in crate::catalog) fn lose(&mut self, id: FileId, cause: &str) {
        let Some(file) = self.files.all.get(&id) else { return };
        let mut paths: Vec<_> = file.base.iter().chain([&file.name]).cloned().collect();
        let first = file.edits.first().map_or(file.born, |edit| edit.serial);
        let later = self.files.names.iter().filter(|(_, name)| name.since.is_some() && name.vacated >= first);
        paths.extend(later.map(|(path, _)| path.clone()));
        self.revoke(id, |_| true, &error!(Corrupt, "what was written to it is lost: {cause}"));
        self.delete(id);
        paths.iter().for_each(|path| self.forget(path));
    }
}
