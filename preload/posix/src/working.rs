//! The working directory, as far as relative paths need it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::{config::Config, hook};

pub static WORKING: WorkingDirectory =
    WorkingDirectory { state: AtomicU64::new(0), untracked: AtomicBool::new(false) };

/// Remembers whether the working directory is in the store.
pub struct WorkingDirectory {
    /// A count of moves, above the two flags.
    state: AtomicU64,
    untracked: AtomicBool,
}

impl WorkingDirectory {
    const KNOWN: u64 = 1;
    const WITHIN: u64 = 2;
    const FLAGS: u64 = 3;

    #[inline]
    pub fn is_within(&self, config: &Config) -> bool {
        let state = self.state.load(Relaxed);
        if state & Self::KNOWN == 0 { self.learn(config, state) } else { state & Self::WITHIN != 0 }
    }

    #[cold]
    fn learn(&self, config: &Config, state: u64) -> bool {
        // Within a call that is being served nothing is learnt, and the walk of the path decides.
        let mut within = true;
        hook::aside(|| {
            within = std::env::current_dir().is_ok_and(|path| path.starts_with(&config.store));
            if !self.untracked.load(Relaxed) {
                let learnt = state | Self::KNOWN | if within { Self::WITHIN } else { 0 };
                let _ = self.state.compare_exchange(state, learnt, Relaxed, Relaxed);
            }
            Ok(())
        });
        within
    }

    /// A number that is not 0, and changes with the working directory.
    pub fn moves(&self) -> Option<u64> {
        (!self.untracked.load(Relaxed)).then(|| self.state.load(Relaxed) | Self::FLAGS)
    }

    pub fn moved(&self) {
        let _ = self.state.fetch_update(Relaxed, Relaxed, |state| Some((state | Self::FLAGS) + 1));
    }

    /// From now on libc may move it without our seeing.
    pub fn lose_track(&self) {
        self.untracked.store(true, Relaxed);
        self.moved();
    }
}
