//! What is known of the program's descriptors.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsString, c_int},
    mem,
    os::{fd::BorrowedFd, unix::ffi::OsStringExt},
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
};

use crate::{
    config,
    description::Description,
    hook::{self, Answer, Outcome},
    listing::Listing,
    status::Sightings,
};

/// Linux allows no more, unless `fs.nr_open` is raised. Pages that are never written cost nothing.
pub const DESCRIPTORS_MAX: c_int = 1 << 20;

static KINDS: [AtomicU8; DESCRIPTORS_MAX as usize] = [const { AtomicU8::new(0) }; _];
static ANY_SERVED: AtomicBool = AtomicBool::new(false);
static TABLE: Mutex<Table> = Mutex::new(Table {
    served: BTreeMap::new(),
    within: BTreeMap::new(),
    mapped: BTreeSet::new(),
    streams: BTreeSet::new(),
    sightings: Sightings::new(),
});

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Closed, or not opened by path in this program.
    Unknown,
    Outside,
    /// A real file or folder in the store.
    Within,
    /// A placeholder, opened with O_PATH so that a call which we miss fails.
    Served,
}

#[inline]
pub fn kind(fd: c_int) -> Kind {
    match KINDS.get(fd as usize).map_or(0, |kind| kind.load(Relaxed)) {
        0 => Kind::Unknown,
        1 => Kind::Outside,
        2 => Kind::Within,
        _ => Kind::Served,
    }
}

#[inline]
fn set_kind(fd: c_int, kind: Kind) {
    if let Some(slot) = KINDS.get(fd as usize) {
        slot.store(kind as u8, Relaxed);
    }
}

/// Notes what libc has just opened, or is about to close.
#[inline]
pub fn note(fd: c_int, new: Kind) {
    if kind(fd).max(new) >= Kind::Within {
        hook::aside(|| {
            let last = lock().put(fd, new);
            last.map_or(Ok(()), |description| description.close())
        });
    } else if new == Kind::Unknown {
        // Forgetting is harmless even if the descriptor is an agent's, and cheaper than asking that.
        if let Some(slot) = KINDS.get(fd as usize).filter(|_| kind(fd) == Kind::Outside) {
            let _ = slot.compare_exchange(Kind::Outside as u8, Kind::Unknown as u8, Relaxed, Relaxed);
        }
    } else if kind(fd) != new && !hook::is_ours() {
        set_kind(fd, new);
    }
}

/// Whether this is a real descriptor in the store. Of an unknown one it asks the kernel, once.
#[inline]
pub fn is_within(fd: c_int) -> bool {
    if kind(fd) == Kind::Unknown && fd >= 0 && config::get().is_some() {
        hook::aside(|| {
            learn(fd);
            Ok(())
        });
    }
    kind(fd) == Kind::Within
}

pub fn learn(fd: c_int) {
    if let (Some(config), Some(path)) = (config::get(), path_of(fd)) {
        let mut table = lock();
        if kind(fd) == Kind::Unknown {
            table.put(fd, if path.starts_with(&config.store) { Kind::Within } else { Kind::Outside });
        }
    }
}

pub fn path_of(fd: c_int) -> Option<PathBuf> {
    let path = rustix::fs::readlink(format!("/proc/thread-self/fd/{fd}"), Vec::new()).ok()?;
    Some(OsString::from_vec(path.into_bytes()).into())
}

/// A number that the program gave, for a call through rustix.
pub fn borrow(fd: c_int) -> BorrowedFd<'static> {
    // SAFETY: the kernel refuses a number that is not open, just as it would have refused the program.
    if fd < 0 { rustix::fs::ABS } else { unsafe { BorrowedFd::borrow_raw(fd) } }
}

#[inline]
pub fn is_served(fd: c_int) -> bool {
    kind(fd) == Kind::Served
}

#[inline]
pub fn any_served() -> bool {
    ANY_SERVED.load(Relaxed)
}

pub fn description(fd: c_int) -> Option<Arc<Description>> {
    is_served(fd).then(|| lock().served.get(&fd).cloned())?
}

/// Serves a call if its descriptor is ours.
#[inline]
pub fn on_file<T: Answer>(fd: c_int, work: impl FnOnce(&Description) -> Outcome<T>) -> Option<T> {
    if !is_served(fd) {
        return None;
    }
    hook::serve(|| description(fd).map_or(Ok(None), |description| work(&description)))
}

/// Its holder waits neither for an agent nor for a description.
pub fn lock() -> MutexGuard<'static, Table> {
    millpond_log::lock(&TABLE)
}

pub struct Table {
    pub served: BTreeMap<c_int, Arc<Description>>,
    pub within: BTreeMap<c_int, Within>,
    /// The inodes of real files in the store that were ever mapped as shared.
    pub mapped: BTreeSet<u64>,
    /// The addresses of our open `FILE`s.
    pub streams: BTreeSet<usize>,
    pub sightings: Sightings,
}

/// What has been needed so far of a real descriptor in the store.
#[derive(Default)]
pub struct Within {
    pub inode: Option<u64>,
    pub listing: Option<Listing>,
    pub first_status: Option<Box<libc::stat>>,
}

impl Table {
    /// Forgets what `fd` was. If that leaves a description with no descriptor, the caller must close it.
    pub fn put(&mut self, fd: c_int, kind: Kind) -> Option<Arc<Description>> {
        self.within.remove(&fd);
        if kind == Kind::Within && fd >= 0 {
            self.within.insert(fd, Within::default());
        }
        set_kind(fd, kind);
        let former = self.served.remove(&fd);
        ANY_SERVED.store(!self.served.is_empty(), Relaxed);
        former.filter(|description| description.descriptors.fetch_sub(1, Relaxed) == 1)
    }

    /// Like [`put`](Self::put).
    pub fn put_served(&mut self, fd: c_int, description: Arc<Description>) -> Option<Arc<Description>> {
        description.descriptors.fetch_add(1, Relaxed);
        let last = self.put(fd, Kind::Served);
        self.served.insert(fd, description);
        ANY_SERVED.store(true, Relaxed);
        last
    }

    /// Like [`put`](Self::put), once the kernel has made `new` a duplicate of `old`.
    pub fn duplicate(&mut self, old: c_int, new: c_int) -> Option<Arc<Description>> {
        match self.served.get(&old) {
            Some(description) => self.put_served(new, description.clone()),
            None => self.put(new, kind(old)),
        }
    }

    /// Forgets a range of descriptors, and gives the descriptions to close.
    pub fn clear(&mut self, first: c_int, last: c_int) -> Vec<Arc<Description>> {
        // Above this, a stale `Outside` is as rare as a program that has so many, and the scan stays short.
        const SCANNED_MAX: c_int = 4096;
        let ours = self.served.range(first..=last).map(|(&fd, _)| fd);
        let fds: Vec<_> = (ours.chain(self.within.range(first..=last).map(|(&fd, _)| fd)))
            .chain((first..=last.min(SCANNED_MAX)).filter(|&fd| kind(fd) == Kind::Outside))
            .collect();
        fds.into_iter().filter_map(|fd| self.put(fd, Kind::Unknown)).collect()
    }

    /// In a forked child. Whatever could not be handed over is the parent's alone.
    pub fn disown(&mut self) {
        for (fd, description) in mem::take(&mut self.served) {
            set_kind(fd, Kind::Unknown);
            mem::forget(description);
        }
        ANY_SERVED.store(false, Relaxed);
    }

    /// Whether the program reaches this real file without us, and so would miss what we buffered for it.
    pub fn has_real(&mut self, device: u64, inode: u64) -> bool {
        let of =
            |fd| rustix::fs::fstat(borrow(fd)).ok().filter(|s| s.st_dev == device).map_or(0, |s| s.st_ino);
        self.mapped.contains(&inode)
            || self
                .within
                .iter_mut()
                .any(|(&fd, within)| *within.inode.get_or_insert_with(|| of(fd)) == inode)
    }
}
