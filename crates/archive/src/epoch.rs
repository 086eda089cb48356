//! The right to change the directory: winning it, using it and giving it up.

use std::{io, path::PathBuf};

use millpond_model::{Error, Result, ServerId, error};
use millpond_protocol::journal::{Change, Contact, Contents, Waiter};

use crate::{
    Directory, Disk, Heart, Journal, StepSource,
    batch::{self, Batch},
    fs::{Fs, FsExt, IoResult, is_taken},
    heart,
    journal::{Record, staged_name},
    layout::{GATE, epoch_of_staging, number_in},
    precheck, sealed,
    stage::Stager,
};

/// One server's turn at the directory. Dropping it is as a crash would be.
#[derive(Debug)]
pub struct Epoch<F: Fs = Disk> {
    directory: Directory<F>,
    number: u64,
    server: ServerId,
    /// Made before the epoch is won and never again, so that its removal is final.
    staging: PathBuf,
    journal: Journal<F>,
    heart: Heart<F>,
    progress: Progress,
    /// Predecessors' staging folders. One may hold the last record's batch.
    inherited: Vec<PathBuf>,
}

#[derive(Debug)]
enum Progress {
    Finished,
    /// The last record has not been carried out.
    Unfinished,
    /// The file system would not say whether a record arrived. Only a successor can find out.
    InDoubt(Error),
}

impl<F: Fs> Epoch<F> {
    pub(crate) fn begin(directory: &Directory<F>, contact: &Contact) -> Result<Option<Self>> {
        let Directory { fs, layout, .. } = directory;
        directory.check_current()?;
        if heart::newest_number(directory)? >= Some(contact.epoch) {
            return Ok(None);
        }
        fs.ensure_dir(&layout.epochs())?;
        fs.ensure_dir(&layout.stagings())?;
        let staging = layout.staging(contact.epoch, contact.card.server);
        match fs.make_dir(&staging) {
            // An earlier try of this server's has failed, and could not clear up.
            Err(cause) if is_taken(&cause) => {
                fs.remove_tree(&staging)?;
                fs.make_dir(&staging).cannot("create", &staging)?;
            }
            made => made.cannot("create", &staging)?,
        }

        let heart = Heart::new(directory.clone(), contact);
        let won = Self::claim(directory, contact);
        let begun = won.clone().and_then(|()| Self::take_over(directory, contact, &heart));
        if !matches!(begun, Ok(Some(_))) {
            // Nobody need wait for this epoch's heartbeat. If it is stale, the next one clears it away.
            let _ = heart.stop();
            let _ = fs.remove_tree(&staging);
            directory.check_current()?;
            let beaten_by = contact.epoch + u64::from(won.is_ok());
            if heart::newest_number(directory)? >= Some(beaten_by) {
                return Ok(None);
            }
        }
        begun
    }

    /// Renames a folder that is not empty to the epoch's number, which only one server can do.
    fn claim(directory: &Directory<F>, contact: &Contact) -> Result<()> {
        let Directory { fs, layout, .. } = directory;
        let staging = layout.staging(contact.epoch, contact.card.server);
        // From here on the staging folder vouches for the store: it goes if the store does.
        directory.check_current()?;
        fs.make_dir(&staging.join(GATE)).cannot("create a folder in", &staging)?;
        let (draft, epoch) = (staging.join("epoch"), layout.epoch(contact.epoch));
        heart::prepare(fs, &draft, contact)?;
        fs.rename(&draft, &epoch).cannot("create", &epoch)
    }

    fn take_over(directory: &Directory<F>, contact: &Contact, heart: &Heart<F>) -> Result<Option<Self>> {
        let Directory { fs, layout, .. } = directory;
        let staging = layout.staging(contact.epoch, contact.card.server);
        let mut inherited = stagings_up_to(directory, contact.epoch)?;
        inherited.retain(|folder| *folder != staging);
        // A slow server can win a number that was cleared away. The highest is never cleared away.
        let epochs = heart::numbers(directory)?;
        if epochs.iter().any(|&number| number > contact.epoch) {
            return Ok(None);
        }
        // Serials hold the epoch's number, so it must not come back after a power loss.
        fs.flush(&layout.epochs())?;
        fs.flush(&layout.stagings())?;
        fs.flush(&layout.hidden())?;
        // This also proves that the lists above are of this store, and not of one that replaced it.
        fs.flush(&staging)?;

        for folder in &inherited {
            fs.remove_tree(&folder.join(GATE))?;
        }
        // No predecessor can add a record now, so this is their last word.
        let journal = directory.journal()?;
        if journal.last().is_some_and(|record| record.epoch > contact.epoch) {
            if heart::newest_number(directory)? > Some(contact.epoch) {
                return Ok(None);
            }
            return Err(sealed::damaged(&layout.epochs(), "it lacks the epoch that last wrote the journal"));
        }
        for number in epochs.into_iter().filter(|&number| number < contact.epoch) {
            let bin = staging.join(format!("epoch-{number}"));
            fs.shift(&layout.epoch(number), &bin)?;
            let _ = fs.remove_tree(&bin);
        }

        let mut epoch = Self {
            directory: directory.clone(),
            number: contact.epoch,
            server: contact.card.server,
            staging,
            journal,
            heart: heart.clone(),
            progress: Progress::Unfinished,
            inherited,
        };
        // Every commit tries again, and reports the failure.
        let _ = epoch.finish();
        Ok(Some(epoch))
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn contents(&self) -> &Contents {
        self.journal.contents()
    }

    /// Makes `changes` together: stages the steps, adds one journal record, and carries it out.
    ///
    /// `Err` means that nothing was journaled; it is `Conflict` if this epoch has been fenced. Once the
    /// record is in the journal the result is `Ok`, and whatever then failed (even the journal's sync)
    /// shows in [`Self::has_unfinished`]. The next commit does that first, so `commit(&[])` finishes up.
    pub fn commit(&mut self, changes: &[Change], source: &mut dyn StepSource) -> Result<()> {
        self.try_commit(changes, source).map_err(|error| match self.directory.fs.find(&self.gate()) {
            Ok(None) => error!(
                Conflict,
                "this server may no longer change {}: another has taken over, or the store was removed",
                self.directory.root().display()
            ),
            _ => error,
        })
    }

    fn try_commit(&mut self, changes: &[Change], source: &mut dyn StepSource) -> Result<()> {
        self.finish()?;
        if changes.is_empty() {
            return Ok(());
        }
        precheck::check(&self.directory, self.contents(), changes, &self.gate())?;
        let mut record = self.journal.draft(self.number, self.server, changes);
        if let Err(error) = self.stage(&mut record, source).and_then(|()| self.append(&record)) {
            if !self.has_unfinished() {
                let _ = self.directory.fs.remove_tree(&record.batch(&self.directory.layout));
                let _ = self.directory.fs.remove_file(&self.gate().join("record"));
            }
            return Err(error);
        }
        self.journal.push(record);
        self.progress = Progress::Unfinished;
        let _ = self.finish();
        Ok(())
    }

    fn gate(&self) -> PathBuf {
        self.staging.join(GATE)
    }

    fn stage(&self, record: &mut Record, source: &mut dyn StepSource) -> Result<()> {
        let fs = &self.directory.fs;
        let folder = record.batch(&self.directory.layout);
        // A failed attempt may have been unable to clear up.
        fs.remove_tree(&folder)?;
        let mut stager = Stager::new(&self.directory);
        stager.make_dir(folder.clone())?;
        fs.write_new(&folder.join(batch::HEAD), &[]).cannot("write in", &folder)?;
        for (index, change) in record.changes.iter().enumerate() {
            if matches!(change, Change::Prepare(_)) {
                fs.ensure_dir(&self.directory.layout.waiting_room())?;
                fs.flush(&self.directory.layout.hidden())?;
            }
            if let Change::Table(name, Some(entry)) = change {
                let path = folder.join(staged_name(index));
                source.write_table(name, &entry.schema, &path)?;
                fs.flush(&path)?;
            }
            if let Some(step) = change.written() {
                stager.write_step(&folder.join(staged_name(index)), step, source)?;
            }
        }
        stager.sync()?;
        // Last, so that little time passes between its look at the files' places and their renames.
        for change in &mut record.changes {
            if let Change::Files(filing) = change {
                filing.places = source.write_files(&folder)?;
                fs.flush(&folder)?;
            }
        }
        fs.flush(&self.staging)
    }

    fn append(&mut self, record: &Record) -> Result<()> {
        use io::ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let fs = &self.directory.fs;
        let (draft, path) = (self.gate().join("record"), self.directory.layout.record(record.number));
        let bytes = sealed::seal("a journal record", record)?;
        fs.remove_tree(&draft)?;
        fs.write_synced(&draft, &bytes)?;
        let Err(cause) = fs.rename(&draft, &path) else { return Ok(()) };
        let refused =
            matches!(cause.kind(), StorageFull | QuotaExceeded | PermissionDenied | ReadOnlyFilesystem);
        let error = Error::io(format_args!("cannot write {}", path.display()), cause);
        if refused {
            return Err(error);
        }
        // A network file system can report a failure for a rename that took place.
        match fs.read_file(&path, bytes.len() as u64) {
            Ok(found) if found.as_ref() == Some(&bytes) => Ok(()),
            Ok(_) => Err(error),
            Err(_) => {
                let error =
                    error!(Unavailable, "{error}; the record may have arrived, so restart the server");
                self.progress = Progress::InDoubt(error.clone());
                Err(error)
            }
        }
    }

    fn finish(&mut self) -> Result<()> {
        match &self.progress {
            Progress::Finished => return Ok(()),
            Progress::InDoubt(error) => return Err(error.clone()),
            Progress::Unfinished => {}
        }
        if let Some(record) = self.journal.last() {
            Batch::new(&self.directory, record, self.journal.contents(), self.server).carry_out()?;
        }
        self.progress = Progress::Finished;
        // What is left in them was never journaled. The next epoch removes what this one cannot.
        for folder in self.inherited.drain(..) {
            let _ = self.directory.fs.remove_tree(&folder);
        }
        Ok(())
    }

    /// Whether the last record is still to be synced or carried out.
    pub fn has_unfinished(&self) -> bool {
        !matches!(self.progress, Progress::Finished)
    }

    /// Reads and deletes what followers left while no server ran.
    pub fn take_waiters(&self) -> Vec<Waiter> {
        let Directory { fs, layout, .. } = &self.directory;
        let take = |name: &String| -> Option<Waiter> {
            // Through the gate, so that a fenced server takes nothing from its successor.
            let (path, taken) = (layout.waiters().join(name), self.gate().join("waiter"));
            fs.rename(&path, &taken).ok()?;
            let waiter = sealed::read(fs, &taken);
            let _ = fs.remove_tree(&taken);
            waiter.ok()?
        };
        let names = fs.names(&layout.waiters()).unwrap_or_default();
        names.iter().filter(|name| number_in(name).is_some()).filter_map(take).collect()
    }

    pub fn heart(&self) -> Heart<F> {
        self.heart.clone()
    }

    /// Marks the epoch as ended, so that a successor need not wait for its heartbeat.
    pub fn end(self) -> Result<()> {
        let removed = if self.has_unfinished() { Ok(()) } else { self.remove_stagings() };
        self.heart.stop().and(removed)
    }

    /// Its own, and those of slow servers that claimed no later epoch.
    fn remove_stagings(&self) -> Result<()> {
        let (fs, folders) =
            (&self.directory.fs, stagings_up_to(&self.directory, self.number).unwrap_or_default());
        // Without its own, the list may be of a store that has replaced this one.
        if folders.contains(&self.staging) {
            folders
                .iter()
                .filter(|folder| **folder != self.staging)
                .for_each(|folder| _ = fs.remove_tree(folder));
        }
        fs.remove_tree(&self.staging)
    }
}

/// The staging folders of this epoch's claimants, and of earlier ones'.
fn stagings_up_to<F: Fs>(Directory { fs, layout, .. }: &Directory<F>, epoch: u64) -> Result<Vec<PathBuf>> {
    let names = fs.names(&layout.stagings())?.into_iter();
    let names = names.filter(|name| epoch_of_staging(name).is_some_and(|number| number <= epoch));
    Ok(names.map(|name| layout.stagings().join(name)).collect())
}
