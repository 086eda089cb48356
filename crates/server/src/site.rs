use std::path::{Path, PathBuf};

use millpond_archive::{Directory, EpochState};
use millpond_log::Folder;
use millpond_model::{Error, ErrorKind, Result, ServerId, Settings};
use millpond_protocol::journal::Contact;

/// A store as this node sees it: its directory, and where its server and buffer are or would be.
#[derive(Clone)]
pub struct Site {
    pub directory: Directory,
    pub settings: Settings,
    node: String,
    memory_dir: PathBuf,
}

impl Site {
    /// The directory's path is canonical, so that every way to name it leads to the same folder.
    pub fn new(directory: Directory, settings: Settings) -> Result<Self> {
        Ok(Self {
            node: millpond_log::node_name(&settings),
            memory_dir: memory_dir(&settings)?,
            directory,
            settings,
        })
    }

    pub(crate) fn memory_dir(&self) -> &Path {
        &self.memory_dir
    }

    pub(crate) fn path_hash(&self) -> u64 {
        path_hash(self.directory.root())
    }

    pub(crate) fn contact(&self, epoch: u64, server: ServerId, folder: &Folder) -> Contact {
        let (node, folder) = (self.node.clone(), folder.path().to_owned());
        Contact {
            epoch,
            server,
            node,
            pid: std::process::id(),
            uid: uid(),
            path_hash: self.path_hash(),
            folder,
        }
    }

    /// Whether it belongs to this directory, and not to one that this is a copy of.
    pub fn is_own(&self, contact: &Contact) -> bool {
        contact.path_hash == self.path_hash()
    }

    /// Whether its locks can be seen from here.
    pub fn is_local(&self, contact: &Contact) -> bool {
        self.is_own(contact) && contact.node == self.node && contact.uid == uid()
    }

    /// Where a new buffer goes.
    pub(crate) fn default_folder(&self) -> PathBuf {
        Folder::path_for(&self.memory_dir, &self.node, self.path_hash(), self.directory.id())
    }

    /// The folder on this node that has a server or a buffer. The last server's comes first, whatever
    /// `memory_dir` this process has.
    pub fn folder(&self) -> Result<Option<Folder>> {
        let last = self
            .directory
            .newest_epoch()?
            .and_then(|epoch| epoch.contact)
            .filter(|contact| self.is_local(contact));
        let last = last.and_then(|contact| own_folder(&contact.folder).transpose()).transpose()?;
        let used = |folder: &Folder| folder.server().is_some() || folder.has_ledger();
        match last.filter(used) {
            Some(folder) => Ok(Some(folder)),
            None => Ok(Folder::open(&self.default_folder())?.filter(used)),
        }
    }

    /// The contact of an epoch whose life only its heartbeat can show. `Some(None)` if that is unreadable.
    pub(crate) fn remote<'a>(&self, epoch: &'a EpochState) -> Option<Option<&'a Contact>> {
        let contact = epoch.contact.as_ref();
        (!epoch.ended && contact.is_none_or(|contact| self.is_own(contact) && !self.is_local(contact)))
            .then_some(contact)
    }
}

/// The folder that a contact names. `None` if that name is now somebody else's.
pub(crate) fn own_folder(path: &Path) -> Result<Option<Folder>> {
    Folder::open(path).or_else(|error| if error.kind() == ErrorKind::Denied { Ok(None) } else { Err(error) })
}

pub(crate) fn memory_dir(settings: &Settings) -> Result<PathBuf> {
    let given = settings.memory_dir.as_deref().unwrap_or(Path::new("/dev/shm"));
    std::path::absolute(given)
        .map_err(|cause| Error::io(format_args!("cannot use memory_dir {}", given.display()), cause))
}

pub(crate) fn path_hash(root: &Path) -> u64 {
    xxhash_rust::xxh3::xxh3_64(root.as_os_str().as_encoded_bytes())
}

fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}
