//! Finding, making and removing shelves.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use millpond_model::{Result, bail, table::Engine};

use super::{LocalShelf, budget::Budget, engine::OpenStores, head::Head, paths};

/// Where a server keeps its shelves, and the memory that they share.
///
/// A folder has one room at a time, counting its snapshots, and an id has one [`LocalShelf`] at a time.
#[derive(Clone)]
pub struct Room(Arc<Inner>);

struct Inner {
    memory: PathBuf,
    spill: Box<dyn Fn() -> Result<PathBuf> + Send + Sync>,
    budget: Budget,
    stores: OpenStores,
}

impl Room {
    /// `spill` gives the folder for engines' files, and for segments that find no room in `memory`, creating it. It is
    /// called only when one is needed, on any thread.
    ///
    /// Every file that a shelf makes, in either folder, is 0600, lies directly in that folder, and has a name that
    /// begins with `table-`.
    pub fn new(
        memory: PathBuf,
        spill: impl Fn() -> Result<PathBuf> + Send + Sync + 'static,
        memory_bytes: u64,
    ) -> Self {
        let (spill, budget) = (Box::new(spill), Budget::new(memory_bytes));
        Self(Arc::new(Inner { memory, spill, budget, stores: OpenStores::default() }))
    }

    /// The ids of the shelves that are there, ascending. Damaged and half-removed ones are among them.
    pub fn list(&self) -> Result<Vec<u64>> {
        let files = paths::list(self.memory())?.into_iter().filter(|(_, ending)| ending != paths::DRAFT);
        Ok(files.map(|(id, _)| id).collect::<BTreeSet<_>>().into_iter().collect())
    }

    /// A kill leaves an empty shelf or none.
    pub fn create(&self, id: u64, engine: Engine) -> Result<LocalShelf> {
        if self.list()?.contains(&id) {
            bail!(Exists, "{} has a shelf {id} already; open or remove it", self.memory().display());
        }
        Head::new(engine).create(self.memory(), id)?;
        Ok(LocalShelf::open(self, id)?.0)
    }

    /// With the last summary and the notes after it, in order.
    pub fn open(&self, id: u64) -> Result<(LocalShelf, Vec<Vec<u8>>)> {
        if !self.list()?.contains(&id) {
            bail!(NotFound, "{} has no shelf {id}; create it", self.memory().display());
        }
        LocalShelf::open(self, id)
    }

    /// Removes its files, also those of a damaged or half-created one. The [`LocalShelf`] has been dropped, but
    /// snapshots may live on. After a kill or an error the shelf is whole, `Corrupt` or gone.
    pub fn remove(&self, id: u64) -> Result<()> {
        // The head goes last, since it says whether to look in the spill folder.
        let head = paths::of(self.memory(), id, paths::HEAD);
        if self.list()?.contains(&id) && Head::read(&head).map_or(true, |head| head.spilled) {
            paths::remove_all(&self.spill()?, id, |_| true)?;
        }
        paths::remove_all(self.memory(), id, |ending| ending != paths::HEAD)?;
        paths::remove(&head)
    }

    /// What the logs, memtables and engines' caches of its open shelves and their snapshots take now.
    pub fn used_bytes(&self) -> u64 {
        self.budget().used_bytes()
    }

    pub(super) fn memory(&self) -> &Path {
        &self.0.memory
    }

    pub(super) fn spill(&self) -> Result<PathBuf> {
        (self.0.spill)()
    }

    pub(super) fn budget(&self) -> &Budget {
        &self.0.budget
    }

    pub(super) fn stores(&self) -> &OpenStores {
        &self.0.stores
    }
}
