//! The small file that says which other files make up a shelf.

use std::{fs, io::Read, os::unix::fs::FileExt, path::Path};

use millpond_log::crc32c;
use millpond_model::{Result, bail, table::Engine};

use super::paths;

const MAGIC: &[u8; 12] = b"millpond-tab";
const VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Head {
    pub engine: Engine,
    /// Random. It tells this shelf's files from those of any other with the same id.
    pub token: u64,
    /// The log is the segments `first..next`.
    pub first: u64,
    pub next: u64,
    /// The segments before this are kept only for their notes.
    pub replay: u64,
    /// The engine has the edits of the segments before this. While it is 0, no engine's file is needed.
    pub flushed: u64,
    /// Whether the spill folder may hold files of this shelf.
    pub spilled: bool,
}

impl Head {
    pub fn new(engine: Engine) -> Self {
        let token = millpond_log::random_id();
        Self { engine, token, first: 0, next: 0, replay: 0, flushed: 0, spilled: false }
    }

    pub fn create(&self, folder: &Path, id: u64) -> Result<()> {
        let (draft, path) = (paths::of(folder, id, paths::DRAFT), paths::of(folder, id, paths::HEAD));
        paths::create(&draft)?;
        self.write(&draft)?;
        fs::rename(&draft, &path).map_err(|cause| paths::failed("create", &path, cause))
    }

    /// A kill does not split a write within one page, and one over old bytes needs no room.
    pub fn write(&self, path: &Path) -> Result<()> {
        let engine = match self.engine {
            Engine::Redb => 1,
            Engine::Sqlite => 2,
            other => bail!(Invalid, "this build has no engine {other:?}; give redb or sqlite"),
        };
        let words =
            [engine, self.token, self.first, self.next, self.replay, self.flushed, self.spilled.into()];
        let mut bytes =
            [MAGIC, &VERSION.to_le_bytes()[..], words.map(u64::to_le_bytes).as_flattened()].concat();
        bytes.extend(crc32c(&bytes).to_le_bytes());
        paths::open(path)?.write_all_at(&bytes, 0).map_err(|cause| paths::failed("write", path, cause))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = paths::open(path)?.take(4096).read_to_end(&mut bytes);
        read.map_err(|cause| paths::failed("read", path, cause))?;
        let sound = bytes.split_last_chunk().filter(|(body, sum)| crc32c(body).to_le_bytes() == **sum);
        let Some((version, words)) =
            sound.and_then(|(body, _)| body.strip_prefix(MAGIC)?.split_first_chunk())
        else {
            return Err(paths::damaged(path, "it fails its checksum"));
        };
        let version = u32::from_le_bytes(*version);
        if version != VERSION {
            bail!(
                Invalid,
                "{} has format {version}, and this Millpond reads {VERSION}; use the version that wrote it",
                path.display()
            );
        }
        Self::decode(words).ok_or_else(|| paths::damaged(path, "its fields contradict each other"))
    }

    fn decode(words: &[u8]) -> Option<Self> {
        let (words, []) = words.as_chunks() else { return None };
        let words: [[u8; 8]; 7] = words.try_into().ok()?;
        let [engine, token, first, next, replay, flushed, spilled] = words.map(u64::from_le_bytes);
        let engine = match engine {
            1 => Engine::Redb,
            2 => Engine::Sqlite,
            _ => return None,
        };
        let head = Self { engine, token, first, next, replay, flushed, spilled: spilled != 0 };
        (first.max(flushed) <= replay && replay <= next && next < 1 << 62).then_some(head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_cannot_be_numbered_on_from_the_last_number() {
        let words = |next: u64| [1, 7, next, next, next, 0, 0].map(u64::to_le_bytes).concat();
        assert_eq!([9, u64::MAX].map(|next| Head::decode(&words(next)).is_some()), [true, false]);
    }

    /// `write` does not shorten the file, so bytes that were let pass would spoil the next head.
    #[test]
    fn a_head_has_one_length() {
        let words = [1, 7, 0, 0, 0, 0, 0, 0, 0].map(u64::to_le_bytes).concat();
        let taken: Vec<_> = (0..=words.len()).filter(|&len| Head::decode(&words[..len]).is_some()).collect();
        assert_eq!(taken, [56]);
    }
}
