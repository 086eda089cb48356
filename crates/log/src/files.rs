//! The log's files: spilled to the node's disk, or overflowed to the store's directory. Each is written once,
//! from start to end, and removed when its last record has gone.

use std::{
    fs::{self, File},
    io::{self, IoSlice, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use millpond_model::{Error, Extent, Place, Result, StoredRecord, Tier};
use rustix::fs::{Advice, FallocateFlags, OFlags};

use crate::{FileSystem, Folder, Pool, Records, ensure_private_folder, page_bytes, spill};

#[derive(Clone, Debug)]
pub struct Files {
    folder: Folder,
    overflow_dir: PathBuf,
    /// Where the spill tier's folder is made, if it has none yet. Only a server needs it.
    spill_dir: Option<PathBuf>,
}

impl Files {
    pub fn new(folder: &Folder, overflow_dir: PathBuf, spill_dir: Option<PathBuf>) -> Self {
        Self { folder: folder.clone(), overflow_dir, spill_dir }
    }

    pub fn path(&self, tier: Tier, file: u64) -> PathBuf {
        match tier {
            Tier::Spill => self.folder.path().join(spill::LINK).join(file.to_string()),
            Tier::Overflow => self.overflow_dir.join(file.to_string()),
        }
    }

    pub fn remove(&self, tier: Tier, file: u64) {
        let _ = fs::remove_file(self.path(tier, file));
    }

    /// Has `fill` write a new file. Its bytes do not stay in the page cache, which would count against the job's
    /// memory. It need not outlast a power failure, since the log that names it does not.
    pub fn create<T>(
        &self,
        tier: Tier,
        file: u64,
        len: u64,
        fill: impl FnOnce(&mut File) -> io::Result<T>,
    ) -> Result<T> {
        let path = self.path(tier, file);
        let create = || -> io::Result<T> {
            match (tier, &self.spill_dir) {
                (Tier::Spill, Some(spill_dir)) => self.folder.make_spill_folder(spill_dir)?,
                // Never the parents: if they are gone, so is the store.
                _ => ensure_private_folder(&self.overflow_dir)?,
            }
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
            // One allocation costs less than many. The write reports any lack of room.
            let _ = rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, len);
            let filled = fill(&mut file)?;
            if !rustix::fs::fcntl_getfl(&file)?.contains(OFlags::DIRECT) {
                file.sync_data()?;
                let _ = rustix::fs::fadvise(&file, 0, None, Advice::DontNeed);
            }
            Ok(filled)
        };
        create().map_err(|cause| {
            self.remove(tier, file);
            Error::io(format_args!("cannot write {}", path.display()), cause)
        })
    }

    /// Verifies records of the pool and writes them to a new file. Returns where each begins there.
    ///
    /// The file gets the whole pages that they lie in, so that the disk can take them straight from the pool.
    pub fn write(&self, pool: &Pool, tier: Tier, file: u64, records: &[StoredRecord]) -> Result<Vec<u64>> {
        let (mut reader, page) = (Records::new(pool, self), page_bytes());
        let (mut runs, mut offsets, mut len) = (Vec::<Extent>::new(), Vec::new(), 0);
        for record in records {
            reader.visit(record, 0, record.len, &mut |_| {})?;
            let Place::Memory { offset } = record.place else { unreachable!("only records in memory move") };
            let (start, end) = (offset / page * page, (offset + record.len).next_multiple_of(page));
            if runs.last().is_none_or(|run| !(run.offset..=run.end()).contains(&start)) {
                runs.push(Extent { offset: start, len: 0 });
            }
            let run = runs.last_mut().expect("there is one");
            offsets.push(len - run.len + (offset - run.offset));
            len += end.saturating_sub(run.end());
            run.len = run.len.max(end - run.offset);
        }
        let path = self.path(tier, file);
        self.create(tier, file, len, |file| {
            // A client may be writing the rest of a record's first or last page.
            let mut direct = tier == Tier::Spill
                && !FileSystem::sums_blocks(&path)
                && rustix::fs::fcntl_setfl(&*file, OFlags::DIRECT).is_ok();
            let mut slices: Vec<_> = runs.iter().map(|&run| IoSlice::new(pool.bytes(run))).collect();
            let mut left = &mut slices[..];
            while !left.is_empty() {
                match file.write_vectored(left) {
                    Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                    Ok(written) => IoSlice::advance_slices(&mut left, written),
                    Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                    // The disk's blocks may be larger than a page.
                    Err(cause)
                        if cause.kind() == io::ErrorKind::InvalidInput && std::mem::take(&mut direct) =>
                    {
                        rustix::fs::fcntl_setfl(&*file, OFlags::empty())?
                    }
                    Err(cause) => return Err(cause),
                }
            }
            Ok(offsets)
        })
    }
}
