//! The node's shelves and the directory's files, for the tables' state machine.

use std::path::PathBuf;

use millpond_archive::Directory;
use millpond_log::Folder;
use millpond_model::{
    Result, bail,
    cells::{Shelf, View},
    error,
    table::Engine,
};
use millpond_protocol::table::{
    chart::{Chart, TableId},
    server,
};
use millpond_table::{file::TableFile, shelf};

pub(super) struct Room {
    pub shelves: shelf::Room,
    pub directory: Directory,
}

/// Without a `spill_dir`, its tables cannot outgrow their memory.
pub(crate) fn shelves_in(folder: &Folder, spill_dir: Option<PathBuf>, memory_bytes: u64) -> shelf::Room {
    let own = folder.clone();
    let spill = move || {
        match &spill_dir {
        Some(spill_dir) => own.ensure_spill_folder(spill_dir),
        None => own.spill_folder().ok_or_else(|| {
            error!(Full, "a server's tables have outgrown their memory, and spill is 0; raise the spill or table_memory setting")
        }),
    }
    };
    shelf::Room::new(folder.path().to_owned(), spill, memory_bytes)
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
