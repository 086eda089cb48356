//! Opening a store: its directory, its settings, and the group that this process joins.

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use millpond_archive::{Directory, Disk};
use millpond_client::Interrupt;
use millpond_log::warn;
use millpond_model::{Error, ErrorKind, RANKS_MAX, Result, Settings, StoreId, bail, error, names};
use millpond_protocol::{
    life::Life,
    message::{Join, Role},
};
use millpond_server::{ContactFile, Site};

use crate::{Store, access::Access, replay};

/// A random number for [`OpenOptions::communicator`]. One rank draws it and broadcasts it.
pub fn nonce() -> u64 {
    replay::logged(format_args!("open() with a communicator"), millpond_log::random_id)
}

/// How to open a store. By default the process writes alone.
#[derive(Clone, Debug, Default)]
pub struct OpenOptions {
    read_only: bool,
    name: Option<String>,
    nonce: Option<u64>,
    rank_and_size: Option<(u32, u32)>,
    run: Option<String>,
    settings: Settings,
    interrupt: Option<fn() -> bool>,
}

impl OpenOptions {
    pub fn new() -> Self {
        Self::default()
    }

    /// A read-only store never starts a server or changes the directory.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Joins the processes that give the same name and have the same run token. Opening waits for none of them.
    pub fn group(self, name: &str, rank: u32, size: u32) -> Self {
        Self { name: Some(name.to_owned()), rank_and_size: Some((rank, size)), ..self }
    }

    /// Joins the processes that give the same [`nonce`].
    pub fn communicator(self, nonce: u64, rank: u32, size: u32) -> Self {
        Self { nonce: Some(nonce), rank_and_size: Some((rank, size)), ..self }
    }

    /// Tells this run of a named group from others. The default comes from Slurm, torchrun and `millpond run`.
    pub fn run(self, token: &str) -> Self {
        Self { run: Some(token.to_owned()), ..self }
    }

    /// Gives a setting, such as `memory`, which else comes from its `MILLPOND_…` variable.
    pub fn set(mut self, name: &str, value: &str) -> Result<Self> {
        self.settings.set(name, value)?;
        Ok(self)
    }

    /// `check` is called on the caller's thread about every 50 ms of a long call, with no lock held.
    /// If it returns true, the call ends with [`ErrorKind::Interrupted`].
    pub fn interrupt(self, check: fn() -> bool) -> Self {
        Self { interrupt: Some(check), ..self }
    }

    /// Starts from these settings.
    #[doc(hidden)]
    pub fn settings(self, settings: &Settings) -> Self {
        Self { settings: settings.clone(), ..self }
    }

    /// Creates the store if need be, unless it is opened read-only.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Store> {
        let (path, name) = (path.as_ref(), format_args!("open()"));
        if self.read_only {
            return replay::repeatable(name, || self.open_as(path, None));
        }
        match replay::enter(name) {
            Some(call) => replay::seat::open(&call, |life| self.open_as(path, Some(life))),
            None => self.open_as(path, None),
        }
    }

    fn open_as(&self, path: &Path, life: Option<Life>) -> Result<Store> {
        let join = self.join()?;
        let site = match site_afar(path, &self.settings)? {
            Some(site) => site,
            None => site(path, &self.settings, !self.read_only)?,
        };
        let eager = join.is_some()
            || life.is_some()
            || site.settings.memory.is_some()
            || site.settings.pool.is_some();
        let (rank, size) = self.rank_and_size.unwrap_or((0, 1));
        let mut access = Access::new(
            site,
            join.filter(|_| !self.read_only),
            self.read_only,
            Interrupt::new(self.interrupt),
        );
        if let Some(life) = life {
            access.client()?.set_life(life)?;
            access.lineage = Some(life.lineage);
        }
        if !self.read_only && (eager || access.host.has_leftover()? || access.has_doubts()) {
            match access.client()?.attach(if eager { Role::Writer } else { Role::Keeper }) {
                Ok(_) => access.client()?.map_pool(access.host.site.settings.pool.is_some())?,
                // A directory that cannot be written can still be read, and a write will say why it fails.
                Err(error) if error.kind() == ErrorKind::Denied => {
                    if access.host.has_leftover()? {
                        warn(format_args!(
                            "steps that an earlier run left in the buffer cannot be read: {error}"
                        ));
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Store::new(access, rank, size))
    }

    fn join(&self) -> Result<Option<Join>> {
        let Some((rank, size)) = self.rank_and_size else { return Ok(None) };
        if rank >= size {
            bail!(Invalid, "rank {rank} is not in a group of size {size}; ranks count from 0");
        }
        if size > RANKS_MAX {
            bail!(Invalid, "the group has size {size}; the limit is {RANKS_MAX}");
        }
        let nonce = self.nonce.map(|nonce| format!("{nonce:x}"));
        let name = self
            .name
            .clone()
            .unwrap_or_else(|| format!("communicator {}", nonce.as_deref().unwrap_or_default()));
        names::check_label("group", &name)?;
        self.run.iter().try_for_each(|run| names::check_label("run", run))?;
        Ok(Some(Join { name, run: self.run.clone().or(nonce).or_else(launcher_token), rank, size }))
    }
}

/// What the launchers say about this job and attempt.
fn launcher_token() -> Option<String> {
    const VARIABLES: [&str; 6] = [
        "SLURM_JOB_ID",
        "SLURM_STEP_ID",
        "SLURM_RESTART_COUNT",
        "TORCHELASTIC_RUN_ID",
        "TORCHELASTIC_RESTART_COUNT",
        "MILLPOND_ATTEMPT",
    ];
    let set = |name: &str| Some(format!("{name}={}", std::env::var(name).ok()?));
    // A batch job's id alone is the same for every program that its script runs.
    VARIABLES[1..].iter().find_map(|name| set(name).filter(|_| *name != "SLURM_RESTART_COUNT"))?;
    Some(VARIABLES.into_iter().filter_map(set).collect::<Vec<_>>().join(" "))
}

/// `given`, filled in from the environment.
pub(crate) fn settings(given: &Settings) -> Result<Settings> {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let mut settings = given.clone();
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let warnings = settings.fill_from(std::env::vars_os().map(|(name, value)| (text(name), text(value))))?;
    if !warnings.is_empty() && !WARNED.swap(true, Ordering::Relaxed) {
        warnings.into_iter().for_each(warn);
    }
    Ok(settings)
}

/// With the setting `contact`, unless this node sees that very store at `path`.
fn site_afar(path: &Path, given: &Settings) -> Result<Option<Site>> {
    let settings = settings(given)?;
    let Some(contact) = settings.contact.clone() else { return Ok(None) };
    let root = canonical(path).or_else(|error| std::path::absolute(path).map_err(|_| error))?;
    let seen = Directory::open(Disk, &root).ok().flatten().map(|directory| directory.id());
    let id = match ContactFile::read(&contact) {
        Err(error) if error.kind() == ErrorKind::NotFound && seen.is_some() => return Ok(None),
        read => read?.store,
    };
    if seen == Some(id) {
        return Ok(None);
    }
    millpond_transfer::check_transport(settings.transport)?;
    Site::new(Directory::unseen(Disk, &root, id), settings)?.afar(&contact).map(Some)
}

pub(crate) fn site(path: &Path, given: &Settings, create: bool) -> Result<Site> {
    let settings = settings(given)?;
    millpond_transfer::check_transport(settings.transport)?;
    if create {
        Directory::create(Disk, &canonical(path)?, StoreId(millpond_log::random_id()))?;
    }
    let directory = Directory::open(Disk, &canonical(path)?)?;
    Site::new(directory.ok_or_else(|| error!(NotFound, "there is no store at {}", path.display()))?, settings)
}

/// The path with every link resolved, as far as it exists. It stays right after a `chdir`.
pub(crate) fn canonical(path: &Path) -> Result<PathBuf> {
    let failed = |cause| Error::io(format_args!("cannot open the store {path:?}"), cause);
    let absolute = std::path::absolute(path).map_err(failed)?;
    match (absolute.canonicalize(), absolute.parent().zip(absolute.file_name())) {
        (Err(cause), Some((parent, name))) if cause.kind() == std::io::ErrorKind::NotFound => {
            let parent = canonical(parent)?;
            match std::fs::read_link(&absolute) {
                Ok(target) => canonical(&parent.join(target)),
                Err(_) => Ok(parent.join(name)),
            }
        }
        (resolved, _) => resolved.map_err(failed),
    }
}
