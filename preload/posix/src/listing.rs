//! A folder's entries: the real ones, with the buffer's laid over them.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    mem::{self, MaybeUninit, offset_of},
    os::unix::ffi::OsStringExt,
};

use libc::dirent64;
use rustix::fs::{self, RawDir, SeekFrom};

use crate::{
    agent, config,
    hook::{self, Answer, Errno, Outcome, Result},
    name::{Name, Real},
    table,
};

/// Taken at the first read of a descriptor, and again after a rewind.
pub struct Listing {
    entries: Vec<Entry>,
    /// An index into `entries`, which is also the offset that the program sees.
    pub next: usize,
    /// What `readdir` last returned.
    current: Box<dirent64>,
}

struct Entry {
    name: Vec<u8>,
    inode: u64,
    kind: u8,
}

impl Entry {
    fn record_bytes(&self) -> usize {
        (offset_of!(dirent64, d_name) + self.name.len() + 1).next_multiple_of(8)
    }
}

/// Serves a call if its descriptor is a folder in the store.
#[inline]
pub fn on_folder<T: Answer>(fd: c_int, work: impl FnOnce(&mut Listing) -> Result<T>) -> Option<T> {
    if !table::is_within(fd) {
        return None;
    }
    hook::serve(|| {
        let has_one = table::lock().within.get(&fd).is_some_and(|within| within.listing.is_some());
        let new = if has_one { None } else { Listing::read(fd)? };
        let mut table = table::lock();
        let Some(within) = table.within.get_mut(&fd) else { return Ok(None) };
        within.listing = within.listing.take().or(new);
        within.listing.as_mut().map(work).transpose()
    })
}

/// Serves `lseek` on a folder that has a listing. A rewind drops that, and is libc's too.
pub fn seek(fd: c_int, offset: i64, whence: c_int) -> Outcome<i64> {
    let mut table = table::lock();
    let Some(slot) = table.within.get_mut(&fd).map(|within| &mut within.listing) else { return Ok(None) };
    match (slot.as_mut(), whence, offset) {
        (None, ..) => Ok(None),
        (Some(_), libc::SEEK_SET, 0) => {
            *slot = None;
            Ok(None)
        }
        (Some(listing), libc::SEEK_SET, 1..) => {
            listing.next = offset as usize;
            Ok(Some(offset))
        }
        (Some(listing), libc::SEEK_CUR, 0) => Ok(Some(listing.next as i64)),
        _ => Err(Errno::INVAL),
    }
}

impl Listing {
    fn read(fd: c_int) -> Outcome<Self> {
        let name =
            || Name::new(config::get()?, &table::path_of(fd).filter(|path| path.is_dir())?, Real::Folder);
        let Some(folder) = name() else { return Ok(None) };
        // In this order, a file that drains meanwhile is in at least one of the two.
        let mut overlaid = agent::call(|overlay| overlay.list(&folder.path))?;
        overlaid.retain(|(name, _)| folder.config.buffers(&folder.path.join(name)));
        let overlaid: BTreeMap<_, _> =
            overlaid.into_iter().map(|(name, info)| (name.into_vec(), info)).collect();

        let mut entries = Vec::new();
        let mut buffer = vec![MaybeUninit::uninit(); 32 << 10];
        fs::seek(table::borrow(fd), SeekFrom::Start(0))?;
        let mut real = RawDir::new(table::borrow(fd), &mut buffer);
        while let Some(entry) = real.next().transpose()? {
            let name = entry.file_name().to_bytes();
            if !overlaid.contains_key(name) {
                let kind = match entry.file_type() {
                    fs::FileType::Unknown => libc::DT_UNKNOWN,
                    known => (known.as_raw_mode() >> 12) as u8,
                };
                entries.push(Entry { name: name.to_vec(), inode: entry.ino(), kind });
            }
        }
        let buffered = overlaid.into_iter().filter_map(|(name, info)| Some((name, info?.inode)));
        entries.extend(buffered.map(|(name, inode)| Entry { name, inode, kind: libc::DT_REG }));
        // SAFETY: all zeros is a `dirent64`.
        Ok(Some(Self { entries, next: 0, current: Box::new(unsafe { mem::zeroed() }) }))
    }

    /// The next entry, which lasts until the next call.
    pub fn advance(&mut self) -> Option<&mut dirent64> {
        let (entry, record) = (self.entries.get(self.next)?, &mut *self.current);
        self.next += 1;
        (record.d_ino, record.d_off) = (entry.inode, self.next as i64);
        (record.d_reclen, record.d_type) = (entry.record_bytes() as u16, entry.kind);
        record.d_name.fill(0);
        let name = entry.name.iter().take(record.d_name.len() - 1);
        record.d_name.iter_mut().zip(name).for_each(|(to, &byte)| *to = byte as _);
        Some(record)
    }

    /// Packs the next entries as `getdents64` does, and gives their size.
    pub fn fill(&mut self, out: &mut [u8]) -> Result<usize> {
        let mut used = 0;
        while let Some(entry) = self.entries.get(self.next) {
            let len = entry.record_bytes();
            let Some(room) = out.get_mut(used..used + len) else {
                return if used == 0 { Err(Errno::INVAL) } else { Ok(used) };
            };
            self.next += 1;
            let (inode, offset) = (entry.inode.to_ne_bytes(), self.next.to_ne_bytes());
            let mut record =
                [&inode[..], &offset, &(len as u16).to_ne_bytes(), &[entry.kind], &entry.name].concat();
            record.resize(len, 0);
            room.copy_from_slice(&record);
            used += len;
        }
        Ok(used)
    }
}
