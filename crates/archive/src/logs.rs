//! The servers' log files. They are for people: nothing reads them back, and nothing is synced.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use millpond_model::{Error, Result};
use rustix::fs::OFlags;

use crate::{Directory, sealed};

/// A log that would grow beyond this becomes the older half, and replaces the one before.
const LOG_BYTES_MAX: u64 = 1 << 20;
const OLDER: &str = "1";
/// How many files are kept besides those of the servers that have a card.
const FORMER_LOGS_MAX: usize = 64;
const NODE_CHARS_MAX: usize = 64;

impl Directory {
    /// The servers that follow each other in a slot share a log.
    pub fn log_path(&self, uid: u32, node: &str, slot: u32) -> PathBuf {
        let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || "._-".contains(*letter);
        let mut name: String = node.chars().filter(is_plain).take(NODE_CHARS_MAX).collect();
        if name != node {
            name += &format!("_{:08x}", sealed::crc32c(node.as_bytes()));
        }
        self.layout.logs().join(format!("{uid}-{name}-{slot}.log"))
    }

    /// It holds the file open only meanwhile, and writes nothing to a store that has replaced this one.
    pub fn append_log(&self, path: &Path, lines: &str) -> Result<()> {
        self.check_current()?;
        let open = || {
            let flags = OFlags::NOFOLLOW.bits() as i32;
            File::options().append(true).create(true).custom_flags(flags).open(path)
        };
        let append = || {
            let mut file = open().or_else(|_: io::Error| {
                let _ = fs::create_dir(self.layout.logs());
                open()
            })?;
            if file.metadata()?.len() + lines.len() as u64 > LOG_BYTES_MAX {
                fs::rename(path, path.with_added_extension(OLDER))?;
                file = open()?;
            }
            file.write_all(lines.as_bytes())
        };
        append().map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))
    }

    /// Removes all but the newest logs of servers that have retired.
    pub fn prune_logs(&self) -> Result<()> {
        let entries: Vec<_> = fs::read_dir(self.layout.logs()).into_iter().flatten().flatten().collect();
        if entries.len() <= FORMER_LOGS_MAX {
            return Ok(());
        }
        let paths = self.cards()?.into_iter().map(|card| self.log_path(card.uid, &card.node, card.slot));
        let in_use: BTreeSet<_> = paths.flat_map(|path| [path.with_added_extension(OLDER), path]).collect();
        let mut former: Vec<_> = (entries.iter().filter(|entry| !in_use.contains(&entry.path())))
            .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
            .collect();
        former.sort();
        former.iter().rev().skip(FORMER_LOGS_MAX).for_each(|(_, path)| drop(fs::remove_file(path)));
        Ok(())
    }
}
