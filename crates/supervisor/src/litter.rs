//! What is left on a node when all of a site's supervisors are killed, as srun kills them when it gets SIGTERM.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::Ordering::Relaxed,
};

use millpond::admin::{self, probes};
use millpond_carrier::Site;
use millpond_model::{Result, Settings};

use crate::{job, warden};

/// Removes the store's sites on this node that no supervisor attends, and returns their folders.
pub fn remove_deserted_sites(store: &Path, settings: &Settings) -> Result<Vec<PathBuf>> {
    let overflow_dir = job::overflow_dir(&probes::canonical(store)?);
    let entries = fs::read_dir(probes::memory_dir(&admin::full_settings(settings)?)?);
    let mut removed = Vec::new();
    for entry in entries.into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(job::NAME_START.as_bytes())
            && let Ok(Some(site)) = Site::open(&entry.path())
            && Path::new(&site.plan.overflow_folder).parent() == Some(&overflow_dir)
            && is_deserted(&site)
        {
            site.remove();
            removed.push(entry.path());
        }
    }
    Ok(removed)
}

/// A site in which no rank has begun to live is still waiting for its supervisors.
fn is_deserted(site: &Site) -> bool {
    let has_lived = |rank| site.board_of(rank).is_ok_and(|board| board.born_nanos.load(Relaxed) > 0);
    site.plan.ranks().any(has_lived) && !warden::is_attended(site)
}
