//! The engine redb.

use std::{
    fs::File,
    io,
    ops::Bound::Included,
    path::{Path, PathBuf},
};

use millpond_model::{
    Result,
    cells::{Bytes, Span, View, Visit},
};
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};

use super::{Batch, Change, Engine, Options, Stamp, backlog::Backlogged};
use crate::shelf::{paths, prefetch::prefetch};

type Raw = &'static [u8];
type Table<'a> = redb::Table<'a, Raw, Raw>;

/// A value that is empty here is in `LARGE`. No sealed value is empty.
const CELLS: TableDefinition<Raw, Raw> = TableDefinition::new("cells");
/// A leaf is read and written whole, so a large value would slow down every key near it.
const LARGE: TableDefinition<Raw, Raw> = TableDefinition::new("large");
const STAMP: TableDefinition<(), Stamp> = TableDefinition::new("stamp");
const SMALL_BYTES_MAX: usize = 16 << 10;
const RUN_CHANGES_MAX: usize = 512;
const RUN_BYTES_MAX: usize = 1 << 20;

pub struct Redb {
    database: Database,
    file: Backlogged,
    path: PathBuf,
}

struct Reader {
    cells: ReadOnlyTable<Raw, Raw>,
    large: ReadOnlyTable<Raw, Raw>,
    path: PathBuf,
}

fn attempt<T>(verb: &str, path: &Path, work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
    use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
    work().map_err(|fault| match fault {
        redb::Error::Io(cause) if !matches!(cause.kind(), InvalidData | InvalidInput | UnexpectedEof) => {
            paths::failed(verb, path, cause)
        }
        cause => paths::damaged(path, cause),
    })
}

fn lacking(what: &str) -> redb::Error {
    redb::Error::Corrupted(format!("{what} is missing"))
}

impl Redb {
    pub fn open(file: File, options: &Options) -> Result<Self> {
        let file = Backlogged::new(file, options.syncs.then_some(File::sync_data));
        let mut builder = Database::builder();
        builder.set_cache_size(options.cache_bytes as usize).set_check_integrity_on_open(options.is_checked);
        let database = attempt("open", options.path, || Ok(builder.create_with_backend(file.clone())?))?;
        Ok(Self { database, file, path: options.path.to_owned() })
    }
}

impl Engine for Redb {
    fn stamp(&self) -> Result<Stamp> {
        attempt("read", &self.path, || {
            let table = self.database.begin_read()?.open_table(STAMP)?;
            Ok(table.get(())?.ok_or_else(|| lacking("its stamp"))?.value())
        })
    }

    fn commit(&self, batch: Batch, stamp: Stamp) -> Result<()> {
        attempt("write", &self.path, || {
            self.file.catch_up()?;
            let mut transaction = self.database.begin_write()?;
            // Without it, opening after a kill reads the whole file.
            transaction.set_quick_repair(true);
            let (mut cells, mut large) = (transaction.open_table(CELLS)?, transaction.open_table(LARGE)?);
            for span in batch.cleared {
                cells.retain_in(span.bounds(), |_, _| false)?;
                large.retain_in(span.bounds(), |_, _| false)?;
            }
            let (mut run, mut run_bytes) = (Vec::with_capacity(RUN_CHANGES_MAX), 0);
            for change in batch.changes {
                let change = match change {
                    Ok(change) => change,
                    Err(error) => return Ok(Err(error)),
                };
                run.push(change);
                run_bytes += change.1.map_or(0, <[u8]>::len);
                if run.len() == RUN_CHANGES_MAX || run_bytes >= RUN_BYTES_MAX {
                    apply(&mut cells, &mut large, &run)?;
                    run.clear();
                    run_bytes = 0;
                    // Giving up early keeps the backlog short.
                    self.file.catch_up()?;
                }
            }
            apply(&mut cells, &mut large, &run)?;
            drop((cells, large));
            transaction.open_table(STAMP)?.insert((), stamp)?;
            transaction.commit()?;
            self.file.catch_up()?;
            Ok(Ok(()))
        })?
    }

    fn view(&self) -> Result<Box<dyn View + Send>> {
        attempt("read", &self.path, || {
            let transaction = self.database.begin_read()?;
            let (cells, large) = (transaction.open_table(CELLS)?, transaction.open_table(LARGE)?);
            Ok(Box::new(Reader { cells, large, path: self.path.clone() }) as _)
        })
    }
}

fn apply(cells: &mut Table, large: &mut Table, run: &[Change]) -> Result<(), redb::Error> {
    let (Some(&(first, _)), Some(&(last, _))) = (run.first(), run.last()) else { return Ok(()) };
    let is_large = |sealed: &[u8]| sealed.len() > SMALL_BYTES_MAX;
    let puts = || run.iter().filter_map(|&(key, sealed)| Some((key, sealed?)));
    for (key, sealed) in puts().filter(|(_, sealed)| is_large(sealed)) {
        large.insert(key, sealed)?;
    }
    // A cursor fills a gap leaf by leaf, which is several times as fast as key by key.
    if cells.range(first..=last)?.next().transpose()?.is_none() {
        let mut cursor = cells.lower_bound_mut(Included(first))?;
        for (key, sealed) in puts() {
            cursor.insert_before(key, if is_large(sealed) { &[] } else { sealed })?;
        }
        return Ok(cursor.close()?);
    }
    for &(key, sealed) in run {
        let old = match sealed {
            Some(sealed) => cells.insert(key, if is_large(sealed) { &[] } else { sealed })?,
            None => cells.remove(key)?,
        };
        if old.is_some_and(|old| old.value().is_empty()) && !sealed.is_some_and(is_large) {
            large.remove(key)?;
        }
    }
    Ok(())
}

impl Reader {
    fn with_value<T>(
        &self,
        key: &[u8],
        stored: &[u8],
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, redb::Error> {
        match stored {
            [] => Ok(take(self.large.get(key)?.ok_or_else(|| lacking("a large value"))?.value())),
            small => Ok(take(small)),
        }
    }
}

impl View for Reader {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        attempt("read", &self.path, || {
            let stored = self.cells.get(key)?;
            stored.map(|stored| self.with_value(key, stored.value(), Bytes::copy_from_slice)).transpose()
        })
    }

    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()> {
        attempt("read", &self.path, || {
            let mut cells = self.cells.range(span.bounds())?;
            // A cell is fetched from memory while the one before it is visited.
            let mut fetch = || {
                let cell = if reverse { cells.next_back() } else { cells.next() };
                cell.iter().flatten().for_each(|(_, stored)| prefetch(stored.value()));
                cell
            };
            let mut ahead = fetch();
            while let Some(cell) = ahead {
                let (key, stored) = cell?;
                ahead = fetch();
                if !self.with_value(key.value(), stored.value(), |sealed| visit(key.value(), sealed))? {
                    break;
                }
            }
            Ok(())
        })
    }
}
