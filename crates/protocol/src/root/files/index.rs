//! Works out from a file's edits which record has each of its bytes.

use std::{collections::BTreeMap, ops::Range};

use millpond_model::{RecordId, Serial};
use rangemap::RangeMap;

use crate::{
    catalog::{Edit, File, What},
    file::{Alteration, Attributes, FILE_BYTES_MAX, FileMap, Run, variable_of},
    manifest::Manifest,
    node::Located,
};

pub(super) struct Index {
    /// What it was made from: the file's origin, what is staged of it, and so many edits, with the last's serial.
    origin: (Serial, Attributes, usize),
    taken: (usize, Serial),
    attributes: Attributes,
    base_bytes: u64,
    runs: RangeMap<u64, Source>,
}

/// Neighbours that go on in the same record are equal, and so become one run.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Source {
    patch: Serial,
    record: RecordId,
    /// Added to an offset in the file, with wrapping, it gives that in the record.
    shift: u64,
}

impl Index {
    pub fn new(file: &File) -> Self {
        Self {
            origin: (file.born, file.origin, file.staged.len()),
            taken: Default::default(),
            attributes: file.origin,
            base_bytes: if file.base.is_some() { file.origin.size } else { 0 },
            runs: RangeMap::new(),
        }
    }

    /// Whether the file has only gained edits since.
    pub fn fits(&self, file: &File) -> bool {
        let (count, last) = self.taken;
        self.origin == (file.born, file.origin, file.staged.len())
            && (count == 0 || file.edits.get(count - 1).is_some_and(|edit| edit.serial == last))
    }

    /// Lays what is staged over the base. A patch that has no manifest is passed over.
    pub fn stage<'a>(&mut self, file: &File, manifest_of: impl Fn(Serial) -> Option<&'a Manifest>) {
        for edit in &file.staged {
            if let What::Write { patch, key, .. } = edit.what {
                manifest_of(patch).into_iter().for_each(|manifest| self.write(patch, manifest, key, 0));
            }
        }
    }

    /// Takes in those of `edits` that it lacks. The error is a patch that has no manifest.
    pub fn catch_up<'a>(
        &mut self,
        edits: &[Edit],
        manifest_of: impl Fn(Serial) -> Option<&'a Manifest>,
    ) -> Result<(), Serial> {
        for edit in &edits[self.taken.0..] {
            match edit.what {
                What::Write { patch, key, appends, .. } => {
                    let start = if appends { self.attributes.size } else { 0 };
                    self.write(patch, manifest_of(patch).ok_or(patch)?, key, start);
                }
                What::Alter(Alteration::Resize(size)) => {
                    self.runs.remove(size..u64::MAX);
                    self.base_bytes = self.base_bytes.min(size);
                }
                What::Alter(_) => {}
            }
            self.attributes = edit.applied_to(self.attributes);
            self.taken = (self.taken.0 + 1, edit.serial);
        }
        Ok(())
    }

    fn write(&mut self, patch: Serial, manifest: &Manifest, key: u64, start: u64) {
        let Some(variable) = manifest.meta.find(&variable_of(key)) else { return };
        for (block, pieces) in manifest.meta.variables[variable].blocks.iter().zip(&manifest.pieces[variable])
        {
            let mut at = start + block.region.start.first().copied().unwrap_or(0);
            for piece in pieces {
                let end = at.saturating_add(piece.len).min(FILE_BYTES_MAX);
                let record = manifest.records[piece.record as usize];
                if at < end {
                    self.runs.insert(at..end, Source { patch, record, shift: piece.offset.wrapping_sub(at) });
                }
                at = end;
            }
        }
    }

    /// The error is a patch of which `locate` lacks a record.
    pub fn map(
        &self,
        range: Range<u64>,
        locate: impl Fn(Serial, RecordId) -> Option<Located>,
    ) -> Result<FileMap, Serial> {
        let mut map = FileMap { base_bytes: self.base_bytes, ..FileMap::default() };
        let mut positions = BTreeMap::new();
        for (run, source) in self.runs.overlapping(&range).filter(|_| !range.is_empty()) {
            let (at, count) = (run.start.max(range.start), positions.len());
            let record = *positions.entry(source.record).or_insert(count);
            if record == count {
                map.records.push(locate(source.patch, source.record).ok_or(source.patch)?);
            }
            let len = run.end.min(range.end) - at;
            map.runs.push(Run { at, len, record, from_byte: at.wrapping_add(source.shift) });
        }
        Ok(map)
    }
}
