//! A site's folder.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, File},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use millpond_model::{Address, Error, Result, bail};
use millpond_net::Key;
use serde::{Deserialize, Serialize};

use crate::{
    Board, FabricUse, SiteBoard, Tape, decode, encode,
    mailbox::Mailbox,
    mapping::{self, Mapping},
    spill::{BLOCK_BYTES, Places},
};

const EVENT_RING_BYTES: u64 = 2 << 20;
const MESSAGE_RING_BYTES_MIN: u64 = 16 * BLOCK_BYTES;

/// What does not change while a site runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// For each rank of the job. A site is called by its lowest rank.
    pub sites: Vec<u32>,
    pub site: u32,
    /// How often the site has been lost.
    pub generation: u32,
    pub secret: [u8; 32],
    pub listen: Address,
    /// Even between the ranks of one site.
    pub only_tcp: bool,
    pub fabric: FabricUse,
    /// The host has more ranks than cores.
    pub is_crowded: bool,
    /// A replay's messages must have the same bytes, and not just the same envelopes.
    pub compares_bytes: bool,
    pub message_ring_bytes: u64,
    /// The node's disk, what each log may put there, and where the rest goes.
    pub spill_folder: OsString,
    pub spill_bytes: u64,
    pub overflow_folder: OsString,
    pub timeout: Duration,
    pub failure_timeout: Duration,
}

impl Plan {
    pub fn size(&self) -> u32 {
        self.sites.len() as u32
    }

    pub fn is_local(&self, rank: u32) -> bool {
        self.sites[rank as usize] == self.site
    }

    pub fn ranks(&self) -> impl Iterator<Item = u32> {
        (0..self.size()).filter(|&rank| self.is_local(rank))
    }

    /// With no other site, nobody would be left to use a copy.
    pub fn is_alone(&self) -> bool {
        self.sites.iter().all(|&site| site == self.site)
    }

    /// Whether two ranks of which one is here read each other's logs.
    pub fn are_near(&self, local: u32, peer: u32) -> bool {
        local == peer || self.is_local(peer) && !self.only_tcp
    }

    pub(crate) fn key(&self) -> Key {
        Key::new(&self.secret, millpond_replay::VERSION)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Track {
    Messages,
    Events,
}

impl Track {
    fn name(self) -> &'static str {
        match self {
            Self::Messages => "messages",
            Self::Events => "events",
        }
    }
}

pub struct Site {
    pub plan: Plan,
    pub board: Mapping<SiteBoard>,
    path: PathBuf,
    folder: File,
}

impl Site {
    /// Makes the folder, with empty logs. Nobody opens it until it is [published](Self::publish).
    pub fn create(path: &Path, plan: Plan) -> Result<Self> {
        let failed = |cause| Error::io(format_args!("cannot create {}", path.display()), cause);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
        DirBuilder::new().mode(0o700).create(path).map_err(failed)?;
        mapping::create(&path.join("board"), 0)?;
        let site = Self::attach(path, plan)?;
        let ring_bytes = site.plan.message_ring_bytes.max(MESSAGE_RING_BYTES_MIN);
        for rank in site.plan.ranks() {
            mapping::create(
                &site.file(rank, "board"),
                u64::from(site.plan.size()) * size_of::<Mailbox>() as u64,
            )?;
            mapping::create(&site.file(rank, Track::Messages.name()), 1 << ring_bytes.ilog2())?;
            mapping::create(&site.file(rank, Track::Events.name()), EVENT_RING_BYTES)?;
        }
        Ok(site)
    }

    pub fn publish(&self) -> Result<()> {
        millpond_log::replace_private(&self.path.join("plan"), &encode(&self.plan))
            .map_err(|cause| Error::io(format_args!("cannot write to {}", self.path.display()), cause))
    }

    /// `None` until it is published.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let Ok(about) = path.symlink_metadata() else { return Ok(None) };
        if !about.is_dir() || about.uid() != rustix::process::geteuid().as_raw() {
            bail!(Denied, "{} is not a folder of this user's", path.display());
        }
        let Ok(plan) = fs::read(path.join("plan")) else { return Ok(None) };
        Self::attach(path, decode(&plan)?).map(Some)
    }

    fn attach(path: &Path, plan: Plan) -> Result<Self> {
        let folder = File::open(path)
            .map_err(|cause| Error::io(format_args!("cannot open {}", path.display()), cause))?;
        Ok(Self { plan, board: Mapping::open(&path.join("board"))?, path: path.into(), folder })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_removed(&self) -> bool {
        !self.path.join("plan").exists()
    }

    /// Removes the folder and what has spilled from it.
    pub fn remove(&self) {
        for folder in [&self.plan.spill_folder, &self.plan.overflow_folder, self.path.as_os_str()] {
            let _ = fs::remove_dir_all(folder);
        }
    }

    pub fn file(&self, rank: u32, kind: &str) -> PathBuf {
        self.path.join(format!("{rank}.{kind}"))
    }

    /// Opens one of the folder's plain files to read and append, and makes it if need be.
    pub fn open_file(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        (File::options().read(true).append(true).create(true).mode(0o600).open(&path))
            .map_err(|cause| Error::io(format_args!("cannot open {}", path.display()), cause))
    }

    /// A path that is short enough for a socket, however long the folder's is.
    pub fn socket(&self, rank: u32) -> PathBuf {
        format!("/proc/self/fd/{}/{rank}.socket", self.folder.as_raw_fd()).into()
    }

    /// By a process on the rank's own cores, so that the pages are near them.
    pub fn allocate(&self, rank: u32) -> Result<()> {
        let kinds = ["board", Track::Messages.name(), Track::Events.name()];
        kinds.iter().try_for_each(|kind| mapping::allocate(&self.file(rank, kind)))
    }

    pub fn board_of(&self, rank: u32) -> Result<Arc<Mapping<Board>>> {
        Mapping::open(&self.file(rank, "board")).map(Arc::new)
    }

    pub fn tape(&self, rank: u32, track: Track) -> Result<Arc<Tape>> {
        let name = format!("{rank}.{}", track.name());
        let places = Places {
            index: self.path.join(format!("{name}.index")),
            files: [&self.plan.spill_folder, &self.plan.overflow_folder]
                .map(|folder| Path::new(folder).join(&name)),
            first_bytes_max: self.plan.spill_bytes,
        };
        Tape::open(&self.path.join(name), places).map(Arc::new)
    }
}
