//! One file in the catalog: a base in the directory, and the edits since.

use std::collections::BTreeSet;

use millpond_model::{ClientId, FilePath, Serial};
use serde::{Deserialize, Serialize};

use crate::file::{Alteration, Attributes, FILE_BYTES_MAX, InPlace};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub name: FilePath,
    /// Where the directory has what the edits begin from. A file with one has a whole version.
    pub base: Option<FilePath>,
    /// Before the edits.
    pub origin: Attributes,
    /// When it last began from nothing, or was taken up.
    pub born: Serial,
    pub inode: u64,
    pub edits: Vec<Edit>,
    /// So many edits make its last whole version. That is what drains, and what it goes back to.
    pub whole: Option<usize>,
    /// Writes that repeat the base, for readers.
    pub staged: Vec<Edit>,
    pub handles: BTreeSet<(ClientId, u64)>,
    pub writers: u32,
    pub episode: Serial,
    /// Each edit makes a whole version, until its last writer has gone.
    pub growing: bool,
    /// It was growing at its last whole version.
    pub grown: bool,
    /// A present writer has asked that it never grow.
    pub whole_only: bool,
    pub lazy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub serial: Serial,
    pub time: i64,
    pub what: What,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum What {
    Write { patch: Serial, key: u64, end: u64, appends: bool },
    Alter(Alteration),
}

impl Edit {
    pub fn patch(&self) -> Option<Serial> {
        if let What::Write { patch, .. } = self.what { Some(patch) } else { None }
    }

    pub fn applied_to(&self, before: Attributes) -> Attributes {
        let size = match self.what {
            What::Alter(Alteration::Mode(mode)) => return Attributes { mode, ..before },
            What::Alter(Alteration::Touch) => before.size,
            What::Alter(Alteration::Resize(size)) => size,
            What::Write { end, appends: true, .. } => before.size.saturating_add(end),
            What::Write { end, .. } | What::Alter(Alteration::Extend(end)) => before.size.max(end),
        };
        Attributes { size: size.min(FILE_BYTES_MAX), modified: self.time, ..before }
    }
}

impl File {
    pub fn after(&self, edits: &[Edit]) -> Attributes {
        edits.iter().fold(self.origin, |before, edit| edit.applied_to(before))
    }

    pub fn whole_edits(&self) -> &[Edit] {
        &self.edits[..self.whole.unwrap_or(0)]
    }

    /// Whether the directory has its whole version under its name.
    pub fn is_stored(&self) -> bool {
        self.whole == Some(0) && self.base.as_ref() == Some(&self.name)
    }

    /// `Some` if a drain changes its base, and not a copy of that.
    pub fn in_place(&self) -> Option<InPlace> {
        let (mut how, mut writes) = (InPlace { appends: true, ..InPlace::default() }, false);
        for edit in self.whole_edits() {
            match edit.what {
                What::Write { appends, .. } => (writes, how.appends) = (true, how.appends && appends),
                What::Alter(Alteration::Resize(_)) => {
                    (writes, how.appends, how.resizes) = (true, false, true)
                }
                What::Alter(Alteration::Extend(_)) => (writes, how.appends) = (true, false),
                What::Alter(Alteration::Mode(_)) => how.sets_mode = true,
                What::Alter(Alteration::Touch) => how.sets_time = true,
            }
        }
        how.sets_time |= writes;
        (self.base.is_some() && (self.grown || !writes)).then_some(how)
    }
}
