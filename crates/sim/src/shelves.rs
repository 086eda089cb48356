//! A node's shelves, which are part of its log, and a table's file in the directory.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    path::Path,
    rc::Rc,
};

use millpond_archive::{Directory, Fs, model::ModelFs};
use millpond_model::{
    Error, Result, Serial, bail,
    cells::{self, Bytes, Edit, Span, View, Visit},
    error,
    table::{Engine, Record},
};
use millpond_protocol::{
    codec,
    table::{
        chart::{Chart, TableId},
        server,
    },
};

use crate::{Probe, Process, machine::Log};

pub(crate) type Cells = BTreeMap<Bytes, Bytes>;

/// What outlives the server of one shelf.
#[derive(Default)]
pub(crate) struct Stored {
    pub cells: RefCell<Cells>,
    notes: RefCell<Vec<Vec<u8>>>,
    /// Every use of it then gives `Corrupt`.
    pub damaged: Cell<bool>,
}

pub(crate) struct Room {
    pub process: Rc<Process>,
    pub log: Rc<Log>,
}

struct Shelf {
    process: Rc<Process>,
    stored: Rc<Stored>,
}

/// The records of a table as one cut of one life had them.
pub(crate) struct TableFile {
    pub life: TableId,
    pub cut: Serial,
    pub records: Vec<(Bytes, Bytes)>,
}

impl TableFile {
    pub fn write(&self, fs: &ModelFs, path: &Path) -> Result<()> {
        let bytes = codec::encode(&(self.life, self.cut, &self.records));
        fs.write_new(path, &bytes).map_err(|cause| Error::io("cannot write a table's file", cause))
    }

    pub fn read(fs: &ModelFs, directory: &Directory<ModelFs>, name: &str) -> Result<Self> {
        let read = |path: &Path| {
            let (file, stat) = fs.open(path)?;
            let mut bytes = vec![0; stat.bytes as usize];
            fs.read_at(&file, 0, &mut bytes).map(|()| bytes)
        };
        let bytes = directory
            .open_table(name, |path| read(path).map_err(|cause| Error::io("cannot read a table", cause)))?;
        codec::decode("a table's file", &bytes).map(|(life, cut, records)| Self { life, cut, records })
    }

    /// As in the real file, the tags have lost their stamps, and the index entries follow from them.
    fn cells(self) -> Result<Cells> {
        let mut cells = Cells::new();
        for (key, cell) in self.records {
            let mut record = Record::decode(&cell)?;
            record.tags.iter_mut().for_each(|tag| tag.stamp = 0);
            cells.extend(record.tags.iter().map(|tag| tag.entry(&key)));
            cells.insert(key, record.encode());
        }
        Ok(cells)
    }
}

/// A thread that was killed in a file operation runs on until it next waits, and must change nothing meanwhile.
fn check_alive(process: &Process) -> Result<()> {
    if process.is_dead() { Err(error!(Unavailable, "the process was killed")) } else { Ok(()) }
}

impl server::Room for Room {
    fn list(&mut self) -> Result<Vec<TableId>> {
        Ok(self.log.shelves.borrow().keys().copied().collect())
    }

    fn create(&mut self, table: TableId, _: Engine) -> Result<Box<dyn cells::Shelf>> {
        check_alive(&self.process)?;
        let stored = Rc::new(Stored::default());
        assert!(self.log.shelves.borrow_mut().insert(table, stored.clone()).is_none(), "it has a shelf");
        Ok(Box::new(Shelf { process: self.process.clone(), stored }))
    }

    fn open(&mut self, table: TableId) -> Result<server::Opened> {
        let shelf =
            Shelf { process: self.process.clone(), stored: self.log.shelves.borrow()[&table].clone() };
        shelf.check()?;
        self.process.world.probe(Probe::ShelfTakenOver);
        let notes = shelf.stored.notes.borrow().clone();
        Ok((Box::new(shelf), notes))
    }

    fn remove(&mut self, table: TableId) -> Result<()> {
        check_alive(&self.process).map(|()| drop(self.log.shelves.borrow_mut().remove(&table)))
    }

    fn stored(&mut self, chart: &Chart) -> Result<Box<dyn View>> {
        let fs = self.process.fs(|| None);
        let file = TableFile::read(&fs, &self.process.directory(fs.clone())?, &chart.name)?;
        self.process.world.probe_if(!file.records.is_empty(), Probe::TableReloaded);
        Ok(Box::new(file.cells()?))
    }
}

impl Shelf {
    fn check(&self) -> Result<()> {
        if self.stored.damaged.get() {
            self.process.world.probe(Probe::ShelfFoundDamage);
            bail!(Corrupt, "a shelf fails its checksum");
        }
        check_alive(&self.process)
    }

    /// Without room, even the memory beyond its share may run out.
    fn check_reserve(&self) -> Result<()> {
        cells::Shelf::check_room(self)
            .or_else(|full| if self.process.world.rng.one_in(3) { Err(full) } else { Ok(()) })?;
        self.check()
    }
}

impl View for Shelf {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        self.check().and_then(|()| View::get(&mut *self.stored.cells.borrow_mut(), key))
    }

    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()> {
        self.check().and_then(|()| self.stored.cells.borrow_mut().scan(span, reverse, visit))
    }
}

impl cells::Shelf for Shelf {
    fn write(&mut self, edits: &[Edit], note: &[u8]) -> Result<()> {
        self.check_room().and_then(|()| self.write_anyway(edits, note))
    }

    fn check_room(&self) -> Result<()> {
        let world = &self.process.world;
        if world.weather.spill_full.get().is_some() {
            world.probe(Probe::ShelfFull);
            bail!(Full, "the spill folder is full");
        }
        Ok(())
    }

    fn write_anyway(&mut self, edits: &[Edit], note: &[u8]) -> Result<()> {
        self.check_reserve()?;
        let mut cells = self.stored.cells.borrow_mut();
        for edit in edits {
            match edit {
                Edit::Put(key, value) => drop(cells.insert(key.clone(), value.clone())),
                Edit::Delete(key) => drop(cells.remove(key)),
                Edit::Clear(span) => cells.retain(|key, _| !span.contains(key)),
            }
        }
        self.stored.notes.borrow_mut().extend((!note.is_empty()).then(|| note.to_vec()));
        Ok(())
    }

    fn wants_summary(&self) -> bool {
        self.stored.notes.borrow().len() > 24
    }

    fn summarize(&mut self, note: &[u8]) -> Result<()> {
        self.check_reserve()?;
        self.process.world.probe(Probe::ShelfSummarized);
        self.stored.notes.replace(vec![note.to_vec()]);
        Ok(())
    }

    fn snapshot(&mut self) -> Result<Box<dyn View + Send>> {
        self.check()?;
        Ok(Box::new(self.stored.cells.borrow().clone()))
    }
}
