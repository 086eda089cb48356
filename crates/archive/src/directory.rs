//! Creating and opening a store, and what needs no epoch.

use std::path::{Path, PathBuf};

use millpond_model::{BufferId, ErrorKind, Result, StepKey, StoreId, bail, error};
use millpond_protocol::journal::{Change, Contact, EpochState, Waiter};
use serde::Deserialize;

use crate::{
    Disk, Epoch, Journal, StoredStep,
    fs::{Fs, FsExt, IoResult, is_taken},
    heart,
    journal::{newest_record, staged_name},
    layout::Layout,
    sealed::{self, VERSION},
};

const FORMAT_BYTES_MAX: u64 = 1 << 16;

/// One store's directory. It holds no descriptor.
#[derive(Clone, Debug)]
pub struct Directory<F: Fs = Disk> {
    pub(crate) fs: F,
    pub(crate) layout: Layout,
    id: StoreId,
}

impl<F: Fs> Directory<F> {
    /// Opens the store at the absolute path `root`, if there is one. Changes nothing.
    pub fn open(fs: F, root: &Path) -> Result<Option<Self>> {
        let layout = Layout::new(root);
        Ok(read_id(&fs, &layout)?.map(|id| Self { fs, layout, id }))
    }

    /// Stands for a store that this machine cannot see. Only its path and its id are of use.
    pub fn unseen(fs: F, root: &Path, id: StoreId) -> Self {
        Self { fs, layout: Layout::new(root), id }
    }

    /// Opens the store, or creates it with `id`. Of several processes that race, one's id wins.
    pub fn create(fs: F, root: &Path, id: StoreId) -> Result<Self> {
        if let Some(directory) = Self::open(fs.clone(), root)? {
            return Ok(directory);
        }
        let layout = Layout::new(root);
        let journal = layout.journal();
        let mut absent = Vec::new();
        for folder in journal.ancestors() {
            if fs.exists(folder)? {
                break;
            }
            absent.push(folder);
        }
        absent.into_iter().rev().try_for_each(|folder| fs.ensure_dir(folder))?;
        match fs.write_new(&layout.head(0), &[]) {
            Err(cause) if is_taken(&cause) => {}
            written => written.cannot("write", &layout.head(0))?,
        }
        // A rival may have made any of these folders and died. Those above the root need not be readable.
        for folder in journal.ancestors() {
            match fs.flush(folder) {
                Err(error) if folder.starts_with(root) || error.kind() != ErrorKind::Denied => {
                    return Err(error);
                }
                _ => {}
            }
        }

        let draft = layout.hidden().join(format!("format-{id}"));
        let text = format!("{{\"version\": {VERSION}, \"id\": \"{id}\"}}\n");
        fs.remove_tree(&draft)?;
        let linked =
            fs.write_synced(&draft, text.as_bytes()).and_then(|()| match fs.link(&draft, &layout.format()) {
                Err(cause) if is_taken(&cause) => Ok(()),
                linked => linked.cannot("make the hard link", &layout.format()),
            });
        let _ = fs.remove_file(&draft);
        linked?;
        fs.flush(&layout.hidden())?;
        Self::open(fs, root)?
            .ok_or_else(|| error!(NotFound, "{} was removed while it was being created", root.display()))
    }

    pub fn id(&self) -> StoreId {
        self.id
    }

    pub fn root(&self) -> &Path {
        self.layout.root()
    }

    /// Whether the path still holds this store: it was neither removed nor replaced by another.
    pub fn is_current(&self) -> Result<bool> {
        Ok(read_id(&self.fs, &self.layout)? == Some(self.id))
    }

    pub fn check_current(&self) -> Result<()> {
        if !self.is_current()? {
            let root = self.root().display();
            bail!(NotFound, "the store {root} was removed or replaced while it was open; open it again");
        }
        Ok(())
    }

    pub fn newest_epoch(&self) -> Result<Option<EpochState>> {
        heart::newest_state(self)
    }

    /// Wins the epoch `contact.epoch`, which is one above the newest, and fences all before it. The
    /// caller has judged the newest dead. `None` if another server won this epoch or a later one.
    ///
    /// If a predecessor's last record cannot be carried out now, the epoch starts with
    /// [`Epoch::has_unfinished`]. `NotFound` if the store is no longer there.
    pub fn begin_epoch(&self, contact: &Contact) -> Result<Option<Epoch<F>>> {
        Epoch::begin(self, contact)
    }

    /// A view of the journal, which changes nothing.
    pub fn journal(&self) -> Result<Journal<F>> {
        Journal::load(self.clone())
    }

    /// Finds this very commit of a step, even if it is journaled but not yet in its place.
    /// `Corrupt` if it is absent or damaged: the journal tells which.
    pub fn open_step(&self, step: &StepKey) -> Result<StoredStep<F>> {
        StoredStep::open(self, step)
    }

    /// Has `open` take a table's newest file, even if that is journaled but not yet in its place. `Corrupt` if it is
    /// absent: the journal tells whether it has been removed.
    pub fn open_table<T>(&self, name: &str, open: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let writes_it = |change: &Change| matches!(change, Change::Table(own, Some(_)) if own == name);
        let staged = newest_record(self)?.and_then(|record| {
            Some(record.batch(&self.layout).join(staged_name(record.changes.iter().position(writes_it)?)))
        });
        let place = self.layout.table(name);
        for path in staged.iter().chain([&place]) {
            match open(path) {
                Err(_) if !self.fs.exists(path)? => {}
                opened => return opened,
            }
        }
        Err(sealed::missing(&place))
    }

    /// Where a buffer puts what does not fit in it. The parent exists during an epoch.
    pub fn overflow_dir(&self, buffer: BufferId) -> PathBuf {
        self.layout.overflow(buffer)
    }

    pub fn remove_overflow(&self, buffer: BufferId) -> Result<()> {
        self.fs.remove_tree(&self.overflow_dir(buffer))
    }

    /// Leaves word for the next server, in place of any under the same id. It is not synced, because a
    /// power loss ends the follower too.
    pub fn leave_waiter(&self, waiter: &Waiter) -> Result<()> {
        let path = self.waiter(waiter.id);
        let draft = path.with_extension("new");
        self.fs.ensure_dir(&self.layout.waiters())?;
        let bytes = sealed::seal("a follower", waiter)?;
        let left = self.fs.write_new(&draft, &bytes).and_then(|()| self.fs.rename(&draft, &path));
        if left.is_err() {
            let _ = self.fs.remove_file(&draft);
        }
        left.cannot("write", &path)
    }

    pub fn remove_waiter(&self, id: u64) {
        let _ = self.fs.remove_file(&self.waiter(id));
    }

    fn waiter(&self, id: u64) -> PathBuf {
        self.layout.waiters().join(id.to_string())
    }
}

fn read_id(fs: &impl Fs, layout: &Layout) -> Result<Option<StoreId>> {
    /// All that every version has in common.
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    #[derive(Deserialize)]
    struct Format {
        id: String,
    }

    let path = layout.format();
    let Some(bytes) = fs.read_file(&path, FORMAT_BYTES_MAX)? else { return Ok(None) };
    let damaged = || sealed::damaged(&path, "it does not hold a format version and a store id");
    let Versioned { version } = serde_json::from_slice(&bytes).map_err(|_| damaged())?;
    sealed::check_version(&path, version)?;
    let Format { id } = serde_json::from_slice(&bytes).map_err(|_| damaged())?;
    Ok(Some(StoreId(u64::from_str_radix(&id, 16).map_err(|_| damaged())?)))
}
