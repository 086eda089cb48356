//! The memory that a room's shelves share: a quarter for engines' caches, and the rest for logs and memtables.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// To flush less would free less than an engine takes.
const SHARE_BYTES_MIN: u64 = 64 << 10;
const CACHE_BYTES_MIN: u64 = 128 << 10;
/// The page cache lies behind it.
const CACHE_BYTES_MAX: u64 = 256 << 20;

pub struct Budget {
    bytes: u64,
    logs: Arc<AtomicU64>,
    caches: Arc<AtomicU64>,
    shelves: Arc<AtomicU64>,
}

/// Counts towards a total for as long as it lives.
pub struct Charge {
    total: Arc<AtomicU64>,
    amount: AtomicU64,
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        Self { bytes, logs: Arc::default(), caches: Arc::default(), shelves: Arc::default() }
    }

    pub fn used_bytes(&self) -> u64 {
        self.logs.load(Relaxed) + self.caches.load(Relaxed)
    }

    /// How large a memtable may grow, with its log.
    ///
    /// Three quarters of the logs' part go to whoever comes first, so that one busy table among many small ones has
    /// large batches. The last quarter is shared evenly. A shelf has up to two memtables.
    pub fn share_bytes(&self) -> u64 {
        let quarter = self.bytes / 16 * 3;
        let both = match self.logs.load(Relaxed) <= 3 * quarter {
            true => 3 * quarter,
            false => quarter / self.shelves.load(Relaxed).max(1),
        };
        (both / 2).max(SHARE_BYTES_MIN)
    }

    pub fn for_log(&self) -> Charge {
        Charge::new(&self.logs, 0)
    }

    /// A cache cannot shrink once it is open, so each leaves most of what is left to later ones.
    pub fn for_cache(&self) -> Charge {
        let left = (self.bytes / 4).saturating_sub(self.caches.load(Relaxed));
        Charge::new(&self.caches, (left / 3).clamp(CACHE_BYTES_MIN, CACHE_BYTES_MAX))
    }

    pub fn for_shelf(&self) -> Charge {
        Charge::new(&self.shelves, 1)
    }
}

impl Charge {
    fn new(total: &Arc<AtomicU64>, amount: u64) -> Self {
        total.fetch_add(amount, Relaxed);
        Self { total: total.clone(), amount: amount.into() }
    }

    pub fn amount(&self) -> u64 {
        self.amount.load(Relaxed)
    }

    pub fn set(&self, amount: u64) {
        self.total.fetch_add(amount.wrapping_sub(self.amount.swap(amount, Relaxed)), Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
