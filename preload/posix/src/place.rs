//! From a path to a name in the store.

use std::{
    ffi::{OsStr, OsString, c_int},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use millpond::FileInfo;

use crate::{
    argument::Text,
    config::{self, Config},
    handover,
    hook::{self, Answer, Errno, Outcome, Result},
    name::{Name, Real},
    table,
    working::WORKING,
};

const LINKS_MAX: usize = 40;

/// A path as a call gives it.
#[derive(Clone, Copy)]
pub struct Place {
    folder: c_int,
    path: Text,
    follow: bool,
    /// Whether a slash at its end makes the kernel follow a link all the same.
    slash_follows: bool,
}

impl Place {
    pub fn of(path: Text) -> Self {
        Self::at(libc::AT_FDCWD, path, 0)
    }

    /// A symbolic link stands for itself.
    pub fn link(path: Text) -> Self {
        Self::link_at(libc::AT_FDCWD, path)
    }

    pub fn link_at(folder: c_int, path: Text) -> Self {
        Self::at(folder, path, libc::AT_SYMLINK_NOFOLLOW)
    }

    /// A folder's entry that is to be removed or renamed.
    pub fn entry(folder: c_int, path: Text) -> Self {
        Self { slash_follows: false, ..Self::link_at(folder, path) }
    }

    pub fn at(folder: c_int, path: Text, flags: c_int) -> Self {
        Self { folder, path, follow: flags & libc::AT_SYMLINK_NOFOLLOW == 0, slash_follows: true }
    }

    /// False for nearly all paths outside the store, at the price of one search through the text.
    #[inline]
    pub fn may_be_ours(self) -> bool {
        let Some(config) = config::get() else { return false };
        let starts_within = match self.path.first() {
            0 => return false,
            b'/' => table::any_served() && self.names_descriptor(),
            _ if self.folder == libc::AT_FDCWD => WORKING.is_within(config),
            _ => table::is_within(self.folder) || table::kind(self.folder) == table::Kind::Unknown,
        };
        starts_within
            || config.gates.iter().any(|gate| self.path.has_component(gate)) && self.passes_gate(config)
    }

    fn names_descriptor(self) -> bool {
        self.path.contains(c"/fd/")
            && [&b"/proc/"[..], b"/dev/"].iter().any(|top| self.path.bytes().starts_with(top))
    }

    /// The path up to the last component that is called like the store.
    fn gate(&self, config: &Config) -> Option<&[u8]> {
        let path = self.path.bytes();
        let mut end = path.len();
        for part in path.rsplit(|&byte| byte == b'/') {
            if config.gates.iter().any(|gate| gate.as_bytes() == part) {
                return Some(&path[..end]);
            }
            end = end.saturating_sub(part.len() + 1);
        }
        None
    }

    fn passes_gate(self, config: &Config) -> bool {
        self.gate(config)
            .is_some_and(|gate| self.namesake(gate).is_none_or(|(slot, hash)| slot.load(Relaxed) != hash))
    }

    /// Where and how it is remembered that `gate` is some other folder, which only shares the store's name.
    fn namesake(self, gate: &[u8]) -> Option<(&'static AtomicU64, u64)> {
        static NAMESAKES: [AtomicU64; 64] = [const { AtomicU64::new(0) }; _];
        let start = match self.path.first() {
            b'/' => 0,
            _ if self.folder == libc::AT_FDCWD => WORKING.moves()?,
            _ => return None,
        };
        let hash = xxhash_rust::xxh3::xxh3_64_with_seed(gate, start);
        Some((&NAMESAKES[hash as usize % NAMESAKES.len()], hash))
    }

    fn remember_namesake(self, config: &Config) {
        if let Some(gate) = self.gate(config)
            && let Some((slot, hash)) = self.namesake(gate)
            && Path::new(OsStr::from_bytes(gate))
                .canonicalize()
                .is_ok_and(|real| !real.starts_with(&config.store))
        {
            slot.store(hash, Relaxed);
        }
    }

    /// Serves a call if its path leads to a name in the store.
    #[inline]
    pub fn on_name<T: Answer>(self, work: impl FnOnce(&Name) -> Outcome<T>) -> Option<T> {
        if !self.may_be_ours() {
            return None;
        }
        hook::serve(|| self.find()?.map_or(Ok(None), |name| work(&name)))
    }

    /// Serves a call if its path leads to a buffered file, and fails it if that has been removed.
    #[inline]
    pub fn on_buffered<T: Answer>(self, work: impl FnOnce(&Name, FileInfo) -> Outcome<T>) -> Option<T> {
        self.on_name(|name| name.buffered()?.map_or(Ok(None), |info| work(name, info)))
    }

    /// Walks the path as the kernel would. `None` if the kernel's own walk gives the right answer.
    pub fn find(self) -> Outcome<Name> {
        self.walk(|file| file.buffered()?.map_or(Ok(()), |_| Err(Errno::NOTDIR)))
    }

    /// Like [`find`](Self::find), but leaves all errors to the kernel, for calls that have several to choose
    /// from.
    pub fn find_for_kernel(self) -> Outcome<Name> {
        self.walk(handover::name)
    }

    /// `no_folder` gets a name that the path takes for a folder, and that the directory does not have as one.
    fn walk(self, no_folder: impl Fn(&Name) -> Result<()>) -> Outcome<Name> {
        let Some(config) = config::get().filter(|_| self.may_be_ours()) else { return Ok(None) };
        let Some((mut at, path)) = self.start(config) else { return Ok(None) };
        // The next component is the last of these.
        let mut ahead = components(path);
        let (mut real, mut links, mut wants_folder) = (Real::Folder, 0, path.ends_with(b"/"));
        while let Some(part) = ahead.pop() {
            if real != Real::Folder {
                return Name::new(config, &at, real).map_or(Ok(()), |name| no_folder(&name)).map(|()| None);
            }
            if part == ".." {
                at.pop();
            } else if part != "." {
                at.push(part);
                if let Some(fd) = own_descriptor(&at).filter(|_| ahead.is_empty()) {
                    return handover::descriptor(fd).map(|()| None);
                }
                let Some(found) = Real::at(&at) else { return Ok(None) };
                real = found;
            }
            if real == Real::Link && (self.follow || wants_folder && self.slash_follows || !ahead.is_empty())
            {
                links += 1;
                let Some(target) = at.read_link().ok().filter(|_| links <= LINKS_MAX) else {
                    return Ok(None);
                };
                wants_folder |= ahead.is_empty() && target.as_os_str().as_bytes().ends_with(b"/");
                ahead.extend(components(target.as_os_str().as_bytes()));
                at.pop();
                if target.is_absolute() {
                    at = "/".into();
                }
                real = Real::Folder;
            }
        }
        if !at.starts_with(&config.store) {
            self.remember_namesake(config);
        }
        let Some(mut name) = Name::new(config, &at, real) else { return Ok(None) };
        if wants_folder && name.is_bufferable {
            no_folder(&name)?;
            name.is_bufferable = false;
        }
        Ok(Some(name))
    }

    /// Like [`find`](Self::find), but a folder above the store stands for all of it.
    pub fn find_tree(self) -> Outcome<Name> {
        let above = |config: &'static Config| {
            let real = Path::new(OsStr::from_bytes(self.path.bytes())).canonicalize().ok()?;
            Name::new(config, &config.store, Real::Folder).filter(|_| config.store.starts_with(real))
        };
        Ok(self.find()?.or_else(|| above(config::get()?)))
    }

    /// The resolved folder at which the walk begins, and the path from there.
    fn start(&self, config: &Config) -> Option<(PathBuf, &[u8])> {
        let path = self.path.bytes();
        if let Some(rest @ [b'/', ..]) = path.strip_prefix(config.store.as_os_str().as_bytes()) {
            return Some((config.store.clone(), rest));
        }
        let folder = match path {
            [b'/', ..] => "/".into(),
            _ if self.folder == libc::AT_FDCWD => std::env::current_dir().ok()?,
            _ => table::path_of(self.folder).filter(|folder| folder.is_absolute() && folder.is_dir())?,
        };
        Some((folder, path))
    }
}

/// In reverse.
fn components(path: &[u8]) -> Vec<OsString> {
    let parts = path.rsplit(|&byte| byte == b'/').filter(|part| !part.is_empty());
    parts.map(|part| OsString::from_vec(part.to_vec())).collect()
}

/// The number in /proc/PID/fd/N or /proc/PID/task/TID/fd/N, for this process.
fn own_descriptor(path: &Path) -> Option<c_int> {
    let in_proc = path.strip_prefix("/proc").ok()?;
    let is_own =
        in_proc.starts_with(std::fs::read_link("/proc/self").ok()?) && in_proc.parent()?.ends_with("fd");
    is_own.then(|| in_proc.file_name()?.to_str()?.parse().ok())?
}
