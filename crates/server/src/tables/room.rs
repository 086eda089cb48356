//! The node's shelves and the directory's files, for the tables' state machine.

use std::path::{Path, PathBuf};

use millpond_archive::Directory;
use millpond_log::Folder;
use millpond_model::{
    Error, Result, bail,
    cells::{Shelf, View},
    table::Engine,
};
use millpond_protocol::table::{
    chart::{Chart, TableId},
    server,
};
use millpond_table::{file::TableFile, shelf};

const OVERFLOWED: &str = "tables";

pub(super) struct Room {
    pub shelves: shelf::Room,
    pub directory: Directory,
}

/// The engines' files go to `spill_dir`, and without one to the buffer's overflow in the store's directory. They stay
/// where they are if a successor has other settings.
pub(crate) fn shelves_in(
    folder: &Folder,
    spill_dir: Option<PathBuf>,
    overflow_dir: PathBuf,
    memory_bytes: u64,
) -> shelf::Room {
    let (own, overflowed) = (folder.clone(), overflow_dir.join(OVERFLOWED));
    let spill = move || match (&spill_dir, own.spill_folder()) {
        _ if overflowed.is_dir() => Ok(overflowed.clone()),
        (Some(spill_dir), _) => own.ensure_spill_folder(spill_dir),
        (None, Some(spilled)) => Ok(spilled),
        // Never the parents: if they are gone, so is the store.
        (None, None) => make_folder(&overflow_dir).and_then(|_| make_folder(&overflowed)),
    };
    shelf::Room::new(folder.path().to_owned(), spill, memory_bytes)
}

fn make_folder(path: &Path) -> Result<PathBuf> {
    let made = millpond_log::ensure_private_folder(path).map(|()| path.to_owned());
    made.map_err(|cause| Error::io(format_args!("cannot make {}", path.display()), cause))
}

impl server::Room for Room {
    fn list(&mut self) -> Result<Vec<TableId>> {
        Ok(self.shelves.list()?.into_iter().map(TableId).collect())
    }

    fn create(&mut self, table: TableId, engine: Engine) -> Result<Box<dyn Shelf>> {
        Ok(Box::new(self.shelves.create(table.0, engine)?))
    }

    fn open(&mut self, table: TableId) -> Result<server::Opened> {
        self.shelves.open(table.0).map(|(shelf, notes)| (Box::new(shelf) as _, notes))
    }

    fn remove(&mut self, table: TableId) -> Result<()> {
        self.shelves.remove(table.0)
    }

    fn stored(&mut self, Chart { name, schema, .. }: &Chart) -> Result<Box<dyn View>> {
        let file = self.directory.open_table(name, TableFile::open)?;
        if file.schema().key != schema.key || !schema.indexes.starts_with(&file.schema().indexes) {
            bail!(Corrupt, "its file in {} is another table's", self.directory.root().display());
        }
        Ok(Box::new(file))
    }
}
