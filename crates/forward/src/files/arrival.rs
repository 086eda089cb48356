//! One version of a file, from its offer until it is in the receiver's directory.

use std::{ops::Range, path::PathBuf, time::Instant};

use millpond::{File, FileOptions, Store};
use millpond_model::{ErrorKind, Result, StoreId, bail, names::TABLE_SUFFIX};
use parking_lot::Mutex;
use rangemap::RangeSet;

use super::{OWN_PREFIX, PERMISSIONS, Version, place, receipt::Receipt};

pub(super) struct Arrival {
    store: Store,
    name: PathBuf,
    pub version: Version,
    receipt: PathBuf,
    stage: Mutex<Stage>,
}

enum Stage {
    Drafting(Draft),
    /// It has its name. This handle tells a file that is lost from one that somebody takes away.
    Draining(File),
    Over(Outcome),
}

/// It has another name, so that not even a reader of the buffer sees a part of the file.
struct Draft {
    file: File,
    name: PathBuf,
    lacking: RangeSet<u32>,
    touched: Instant,
}

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Kept,
    Dropped,
}

impl Arrival {
    pub fn begin(store: &Store, source: StoreId, name: PathBuf, version: Version) -> Result<Self> {
        let tables = store.tables()?.into_iter().map(|table| table + TABLE_SUFFIX);
        place::check_name(&name, &Vec::from_iter(tables.chain(store.streams()?)))?;
        let (receipt, stage) = (Receipt::path(store.path(), source, &name), Stage::Over(Outcome::Dropped));
        let arrival = Self { store: store.clone(), name, version, receipt, stage: Mutex::new(stage) };
        *arrival.stage.lock() = arrival.first_stage()?;
        arrival.advance(&mut arrival.stage.lock())?;
        Ok(arrival)
    }

    fn first_stage(&self) -> Result<Stage> {
        let (parts, _) = (self.version.parts()?, self.version.modified()?);
        let receipt = Receipt::load(&self.receipt)?;
        if receipt.later.is_empty() && receipt.drained == Some(self.version) {
            return Ok(Stage::Over(Outcome::Kept));
        }
        self.claim_name(&receipt)?;
        if receipt.later.last() == Some(&self.version)
            && let Ok(copy) = self.store.file(&self.name, "r")
            && copy.info().is_ok_and(|info| {
                self.version.is_copied_in(&info) && info.permissions == self.version.permissions
            })
        {
            return Ok(Stage::Draining(copy));
        }
        let name = self.name.with_file_name(format!("{OWN_PREFIX}-{:016x}", millpond_log::random_id()));
        let file =
            self.store.file_with(&name, &FileOptions::from_mode("x")?.whole(true).permissions(0o600))?;
        let lacking = std::iter::once(0..parts).filter(|all| !all.is_empty()).collect();
        Ok(Stage::Drafting(Draft { file, name, lacking, touched: Instant::now() }))
    }

    fn claim_name(&self, receipt: &Receipt) -> Result<()> {
        place::make_way(self.store.path(), &self.name).and_then(|()| self.check_ours(receipt))
    }

    fn check_ours(&self, receipt: &Receipt) -> Result<()> {
        if self.store.file_info(&self.name)?.is_some_and(|present| !receipt.lists(&present)) {
            bail!(
                Exists,
                "the receiving store has a file of that name from elsewhere, or has changed its copy; remove that, or receive into another store"
            );
        }
        Ok(())
    }

    pub fn lacking(&self) -> Vec<Range<u32>> {
        match &*self.stage.lock() {
            Stage::Drafting(draft) => draft.lacking.iter().cloned().collect(),
            _ => Vec::new(),
        }
    }

    /// When its last part came, if it lacks any.
    pub fn touched(&self) -> Option<Instant> {
        if let Stage::Drafting(draft) = &*self.stage.lock() { Some(draft.touched) } else { None }
    }

    /// `None` stands for zeros, which stay a hole.
    pub fn put(&self, part: u32, bytes: Option<&[u8]>) -> Result<()> {
        let stage = &mut *self.stage.lock();
        // An earlier link may have brought it after all.
        if let Stage::Drafting(draft) = stage
            && draft.lacking.contains(&part)
        {
            let span = self.version.part(part);
            if bytes.is_some_and(|bytes| bytes.len() as u64 != span.end - span.start) {
                bail!(Invalid, "a part of it came with another length");
            }
            bytes.map_or(Ok(()), |bytes| draft.file.write_at(bytes, span.start))?;
            draft.lacking.remove(part..part + 1);
            draft.touched = Instant::now();
        }
        self.advance(stage)
    }

    /// Gives a draft that lacks nothing its name.
    fn advance(&self, stage: &mut Stage) -> Result<()> {
        if let Stage::Drafting(Draft { file, name, lacking, .. }) = &*stage
            && lacking.is_empty()
        {
            let copy = self.store.file(name, "r")?;
            file.set_len(self.version.size)?;
            file.set_permissions(self.version.permissions & PERMISSIONS)?;
            file.set_modified(self.version.modified()?)?;
            let mut receipt = Receipt::load(&self.receipt)?;
            self.claim_name(&receipt)?;
            receipt.later.retain(|other| *other != self.version);
            receipt.later.push(self.version);
            receipt.store(&self.receipt)?;
            self.store.rename_file(name, &self.name)?;
            file.close()?;
            *stage = Stage::Draining(copy);
        }
        Ok(())
    }

    /// `None` while it is on its way.
    pub fn outcome(&self) -> Result<Option<Outcome>> {
        let Some(mut stage) = self.stage.try_lock() else { return Ok(None) };
        if let Stage::Draining(copy) = &*stage {
            match copy.info() {
                Ok(info) if info.buffered && !info.unlinked && self.version.is_copied_in(&info) => {}
                // Another program may take it away as soon as it is in the directory.
                Err(error) if error.kind() != ErrorKind::Conflict => *stage = Stage::Over(Outcome::Dropped),
                _ => {
                    let receipt = Receipt { drained: Some(self.version), later: Vec::new() };
                    // The drain puts it aside if another program has taken the name meanwhile.
                    self.check_ours(&receipt).and(receipt.store(&self.receipt))?;
                    *stage = Stage::Over(Outcome::Kept);
                }
            }
        }
        Ok(if let Stage::Over(outcome) = *stage { Some(outcome) } else { None })
    }

    /// A file that has its name keeps it.
    pub fn give_up(&self) {
        let stage = std::mem::replace(&mut *self.stage.lock(), Stage::Over(Outcome::Dropped));
        if let Stage::Drafting(Draft { file, name, .. }) = stage {
            // Without a name it leaves no fragment.
            let _ = self.store.remove_file(name);
            file.abandon();
        }
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        self.give_up();
    }
}
