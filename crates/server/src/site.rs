use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use millpond_archive::Directory;
use millpond_log::Folder;
use millpond_model::{Address, BufferId, Error, ErrorKind, Result, ServerId, Settings, bail};
use millpond_net::Key;
use millpond_protocol::{
    journal::{Card, EpochState},
    node::Survey,
};

use crate::{ContactFile, Launch, secret};

/// A store as this node sees it: its directory, and where its servers and buffers are or would be.
#[derive(Clone)]
pub struct Site {
    pub directory: Directory,
    pub settings: Settings,
    node: String,
    memory_dir: PathBuf,
    pub spill_dir: PathBuf,
    /// Set if this node cannot see the directory, and has only this file to go by.
    contact: Option<PathBuf>,
}

/// The servers that there are, or that left a buffer.
pub struct Roll {
    /// By number.
    pub slots: Vec<Slot>,
    /// On other nodes, or another user's. Any may be dead.
    pub foreign: Vec<Card>,
}

/// A folder on this node that has a server or a buffer.
pub struct Slot {
    pub number: u32,
    pub folder: Folder,
    pub server: Option<ServerId>,
    /// Of the last server that posted one.
    pub card: Option<Card>,
}

impl Site {
    /// The directory's path is canonical, so that every way to name it leads to the same folder.
    pub fn new(directory: Directory, settings: Settings) -> Result<Self> {
        let (node, memory_dir, spill_dir) =
            (millpond_log::node_name(&settings), memory_dir(&settings)?, spill_dir(&settings)?);
        Ok(Self { node, memory_dir, spill_dir, directory, settings, contact: None })
    }

    /// The same store as a node sees it that has only its contact.
    pub fn afar(self, contact: &Path) -> Result<Self> {
        Ok(Self { contact: Some(absolute("contact", contact)?), ..self })
    }

    pub fn is_afar(&self) -> bool {
        self.contact.is_some()
    }

    /// Read afresh, since servers that restart rewrite it.
    fn read_contact(&self, path: &Path) -> Result<ContactFile> {
        let contact = ContactFile::read(path)?;
        if contact.store != self.directory.id() {
            bail!(NotFound, "the contact {} is now another store's; open the store again", path.display());
        }
        Ok(contact)
    }

    pub fn memory_dir(&self) -> &Path {
        &self.memory_dir
    }

    pub(crate) fn path_hash(&self) -> u64 {
        path_hash(self.directory.root())
    }

    pub fn key(&self) -> Result<Key> {
        Ok(secret::key(&match &self.contact {
            Some(path) => self.read_contact(path)?.secret,
            None => secret::read(self.directory.root(), false)?,
        }))
    }

    pub(crate) fn card(
        &self,
        launch: Launch,
        server: ServerId,
        buffer: BufferId,
        folder: &Folder,
        address: Option<Address>,
    ) -> Card {
        Card {
            buffer,
            server,
            node: self.node.clone(),
            slot: launch.slot,
            host: millpond_log::host_name(),
            pid: std::process::id(),
            uid: uid(),
            path_hash: self.path_hash(),
            folder: folder.path().to_owned(),
            address,
            embedded: launch.embedded,
            standby: launch.standby,
        }
    }

    /// Whether it belongs to this directory, and not to one that this is a copy of.
    pub(crate) fn is_own(&self, card: &Card) -> bool {
        card.path_hash == self.path_hash()
    }

    /// Whether its locks can be seen from here.
    pub fn is_local(&self, card: &Card) -> bool {
        self.is_own(card) && card.node == self.node && card.uid == uid()
    }

    /// Where this process can dial it. Another host's loopback address would lead to some program of this one.
    pub fn address_of(&self, card: &Card) -> Option<Address> {
        card.address.filter(|address| {
            (card.uid == uid() || self.is_afar())
                && (!address.ips()[0].is_loopback() || card.host == millpond_log::host_name())
        })
    }

    pub(crate) fn log_path(&self, slot: u32) -> PathBuf {
        self.directory.log_path(uid(), &self.node, slot)
    }

    /// Where a new buffer goes.
    pub(crate) fn default_folder(&self, slot: u32) -> PathBuf {
        Folder::path_for(
            &self.memory_dir,
            &Card::name_of(&self.node, slot),
            self.path_hash(),
            self.directory.id(),
        )
    }

    /// Whether a server has that slot's default folder.
    pub fn is_seated(&self, slot: u32) -> bool {
        Folder::open(&self.default_folder(slot))
            .is_ok_and(|folder| folder.is_some_and(|folder| folder.server().is_some()))
    }

    /// A card leads to its folder whatever `memory_dir` this process has.
    pub fn roll(&self) -> Result<Roll> {
        if let Some(path) = &self.contact {
            return Ok(Roll { slots: Vec::new(), foreign: self.read_contact(path)?.servers });
        }
        self.roll_of(self.directory.cards()?)
    }

    /// Without the foreign servers, whose cards would be a file to open for each rank and server of a job.
    pub fn local_roll(&self) -> Result<Roll> {
        let slots = match self.contact {
            Some(_) => Vec::new(),
            None => self.roll_of(self.directory.cards_near(uid(), &self.node)?)?.slots,
        };
        Ok(Roll { slots, foreign: Vec::new() })
    }

    fn roll_of(&self, cards: Vec<Card>) -> Result<Roll> {
        let cards = cards.into_iter().filter(|card| self.is_own(card));
        let (local, foreign): (Vec<_>, Vec<_>) = cards.partition(|card| self.is_local(card));
        let mut cards: BTreeMap<_, _> = local.into_iter().map(|card| (card.slot, Some(card))).collect();
        cards.entry(0).or_default();
        let mut slots = Vec::new();
        for (number, card) in cards {
            let is_used = |folder: &Folder| folder.server().is_some() || folder.has_ledger();
            let folder =
                match card.as_ref().map_or(Ok(None), |card| own_folder(&card.folder))?.filter(is_used) {
                    Some(folder) => Some(folder),
                    None => Folder::open(&self.default_folder(number))?.filter(is_used),
                };
            slots.extend(folder.map(|folder| Slot { number, server: folder.server(), folder, card }));
        }
        Ok(Roll { slots, foreign })
    }

    /// The directory's survey, with what this node's locks add to it.
    pub(crate) fn survey(&self, own: &Card) -> Result<Survey> {
        let mut survey = self.directory.survey(own)?;
        let folder = |card: &Card| own_folder(&card.folder).ok().flatten();
        if let Some(epoch) = &mut survey.epoch
            && let Some(contact) = &mut epoch.contact
        {
            let card = &mut contact.card;
            epoch.ended |= self.is_local(card)
                && own_folder(&card.folder)?.and_then(|folder| folder.server()) != Some(card.server);
            card.address = self.address_of(card);
        }
        survey
            .cards
            .retain(|card| !self.is_local(card) || folder(card).is_some_and(|folder| folder.has_ledger()));
        survey.cards.iter_mut().for_each(|card| card.address = self.address_of(card));
        Ok(survey)
    }

    /// Whether only the epoch's heartbeat can show if its root lives.
    pub(crate) fn is_remote(&self, epoch: &EpochState) -> bool {
        !epoch.ended
            && epoch
                .contact
                .as_ref()
                .is_none_or(|contact| self.is_own(&contact.card) && !self.is_local(&contact.card))
    }
}

impl Slot {
    pub fn is_standing_by(&self) -> bool {
        self.card.as_ref().is_some_and(|card| card.standby && Some(card.server) == self.server)
    }
}

impl Roll {
    pub fn has_local_server(&self) -> bool {
        self.slots.iter().any(|slot| slot.server.is_some() && !slot.is_standing_by())
    }

    /// Whether a process on this node would take over a buffer.
    pub fn has_keeper(&self) -> bool {
        self.slots.iter().any(|slot| slot.folder.has_keeper())
    }
}

/// The folder that a card names. `None` if that name is now somebody else's.
fn own_folder(path: &Path) -> Result<Option<Folder>> {
    Folder::open(path).or_else(|error| if error.kind() == ErrorKind::Denied { Ok(None) } else { Err(error) })
}

pub fn memory_dir(settings: &Settings) -> Result<PathBuf> {
    absolute("memory_dir", settings.memory_dir.as_deref().unwrap_or(Path::new("/dev/shm")))
}

pub fn spill_dir(settings: &Settings) -> Result<PathBuf> {
    let temporary = Some(std::env::temp_dir()).filter(|path| path.is_absolute()).unwrap_or("/tmp".into());
    absolute("spill_dir", settings.spill_dir.as_deref().unwrap_or(&temporary))
}

fn absolute(setting: &str, given: &Path) -> Result<PathBuf> {
    std::path::absolute(given)
        .map_err(|cause| Error::io(format_args!("cannot use {setting} {}", given.display()), cause))
}

pub(crate) fn path_hash(root: &Path) -> u64 {
    xxhash_rust::xxh3::xxh3_64(root.as_os_str().as_encoded_bytes())
}

pub(crate) fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}
