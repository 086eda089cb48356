//! Writes a table's file from its records.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use millpond_model::{
    Error, ErrorKind, Key, KeyType, Result, bail, error,
    table::{RECORDS, Record, SPACE_BYTES, Schema, Tag, VALUE_BYTES_MAX, space_of},
};
use rusqlite::types::ValueRef::{Blob, Integer};

use super::{
    Contents,
    batch::Batch,
    header::{self, Header},
    insert::Inserter,
    layout::{CREATE_SEEK, Layout, SEEK, SEEK_COLUMNS, SEEK_ROWS},
    natural,
    sort::{Entry, Sorter},
    sqlite::{self, failure},
};

const PAGE_BYTES: usize = 8192;

/// Writes a new file. After an error every call fails, and a writer that is dropped unfinished removes its
/// file.
pub struct TableWriter {
    // Before `output`, so that SQLite has let go of the file when that is removed.
    state: Result<Writing>,
    output: Output,
}

struct Output {
    path: PathBuf,
    file: File,
    finished: bool,
}

struct Writing {
    db: Inserter,
    schema: Schema,
    layouts: Vec<Layout>,
    records: Batch,
    seek: Batch,
    entries: Sorter,
    last_key: Vec<u8>,
    value_bytes: u64,
}

impl TableWriter {
    /// The path must not exist.
    pub fn create(path: &Path, schema: &Schema) -> Result<Self> {
        let file = File::options().write(true).create_new(true).mode(0o644).open(path);
        let file =
            file.map_err(|cause| Error::io(format_args!("cannot create {}", path.display()), cause))?;
        let output = Output { path: path.to_owned(), file, finished: false };
        let writing = Writing::begin(&output, schema).map_err(|error| output.explain(error))?;
        Ok(Self { state: Ok(writing), output })
    }

    /// A record's cell (space 0, value as `Record::encode`). Keys must ascend.
    pub fn push(&mut self, key: &[u8], cell: &[u8]) -> Result<()> {
        let pushed = self.state.as_mut().map_err(|error| error.clone())?.push(key, cell);
        pushed
            .map_err(|error| self.output.explain(error))
            .inspect_err(|error| self.state = Err(error.clone()))
    }

    /// Syncs it. Two records with one key in a unique index give `Conflict`.
    pub fn finish(self) -> Result<Contents> {
        let Self { state, mut output } = self;
        let contents = state?.finish().map_err(|error| output.explain(error))?;
        output
            .seal()
            .map_err(|cause| Error::io(format_args!("cannot write {}", output.path.display()), cause))?;
        Ok(contents)
    }
}

impl Output {
    fn seal(&mut self) -> std::io::Result<()> {
        self.file.set_permissions(Permissions::from_mode(self.file.metadata()?.mode() & 0o444))?;
        self.file.sync_all()?;
        self.finished = true;
        Ok(())
    }

    /// SQLite calls a spent quota or a limit on file size an I/O error. A write of our own gets the system's
    /// reason, and cannot harm a file that is lost already.
    fn explain(&self, error: Error) -> Error {
        let doing = format!("cannot write {}", self.path.display());
        let grow = || self.file.write_all_at(&[0; PAGE_BYTES], self.file.metadata()?.len());
        let error = match (error.kind() == ErrorKind::Unavailable).then(grow) {
            Some(Err(cause)) => Error::io(doing, cause),
            _ => error.context(doing),
        };
        if error.kind() == ErrorKind::Full { error.advise("make room there") } else { error }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if !self.finished {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Writing {
    fn begin(output: &Output, schema: &Schema) -> Result<Self> {
        let inode = output.file.metadata().map_err(|cause| Error::io("it cannot be examined", cause))?.ino();
        let (db, layouts) = (sqlite::open_to_write(&output.path)?, Layout::all(schema));
        // SQLite ignores what its `close` reports, so it must sync before that.
        let settings = format!(
            "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA synchronous = NORMAL;
            PRAGMA temp_store = MEMORY; PRAGMA foreign_keys = OFF; BEGIN; {}; {CREATE_SEEK}",
            header::CREATE
        );
        let mut statements = [settings].into_iter().chain(layouts.iter().map(Layout::create));
        statements.try_for_each(|sql| db.execute_batch(&sql)).map_err(failure)?;
        Ok(Self {
            db: Inserter::start(db)?,
            schema: schema.clone(),
            records: batch_for(&layouts[0]),
            layouts,
            seek: Batch::new(SEEK, SEEK_COLUMNS.len()),
            entries: Sorter::new(output.path.with_file_name(format!(".millpond-sort-{inode}"))),
            last_key: Vec::new(),
            value_bytes: 0,
        })
    }

    fn push(&mut self, key: &[u8], cell: &[u8]) -> Result<()> {
        let shown = key.strip_prefix(&RECORDS.to_be_bytes()).and_then(|own| whole_key(&self.schema.key, own));
        let shown =
            shown.ok_or_else(|| error!(Invalid, "a record's key is not of type {}", self.schema.key))?;
        if *key <= *self.last_key {
            bail!(Invalid, "the key {shown} is not above the one before it; keys must ascend");
        }
        let Record { mut tags, value } = Record::decode(cell)?;
        if value.len() > VALUE_BYTES_MAX {
            bail!(Invalid, "the value of {shown} has {} bytes; the limit is {VALUE_BYTES_MAX}", value.len());
        }
        let fits = |tag: &Tag| {
            let index = self.schema.index_in(tag.space);
            index.is_some_and(|index| index.unique == tag.unique && whole_key(&index.key, &tag.key).is_some())
        };
        if !tags.iter().all(fits) || !tags.is_sorted_by(|a, b| a.space < b.space) {
            bail!(Invalid, "the index keys of the record {shown} do not fit the table's indexes");
        }
        let id = self.records.tally.rows + 1;
        for tag in &mut tags {
            tag.stamp = 0;
            let (entry_key, entry_value) = tag.entry(key);
            self.entries.push(&entry_key, &entry_value, id)?;
        }
        let head = Record { tags, value: &[] }.encode();
        add_row(&mut self.records, &mut self.seek, &shown, crc_fast::crc32_iscsi(value).into(), key, &head);
        self.records.append(Blob(value));
        self.value_bytes += value.len() as u64;
        key.clone_into(&mut self.last_key);
        self.records.flush_if_full(&mut self.db)?;
        self.seek.flush_if_full(&mut self.db)
    }

    fn finish(self) -> Result<Contents> {
        let Self { mut db, schema, layouts, records, mut seek, entries, value_bytes, .. } = self;
        let contents = Contents { records: records.tally.rows as u64, value_bytes };
        let mut tallies = vec![Default::default(); layouts.len()];
        let (mut space, mut rows, mut last) = (usize::from(RECORDS), records, Entry::default());
        entries.finish(|entry| {
            let own = usize::from(space_of(&entry.key));
            if own != space {
                rows.flush(&mut db)?;
                tallies[space] = rows.tally;
                (space, rows) = (own, batch_for(&layouts[own]));
            }
            let index = &schema.indexes[own - 1];
            let (shown, _) = index.key.decode(&entry.key[SPACE_BYTES..])?;
            if entry.key == last.key {
                let (a, b) = (schema.key.decode(&last.value)?.0, schema.key.decode(&entry.value)?.0);
                bail!(
                    Conflict,
                    "the records {a} and {b} both have {shown} in the unique index {:?}; \
                    change or delete one",
                    index.name
                );
            }
            last.key.clone_from(&entry.key);
            last.value.clone_from(&entry.value);
            add_row(&mut rows, &mut seek, &shown, entry.id, &entry.key, &entry.value);
            rows.flush_if_full(&mut db)?;
            seek.flush_if_full(&mut db)
        })?;
        rows.flush(&mut db)?;
        seek.flush(&mut db)?;
        tallies[space] = rows.tally;
        tallies.push(seek.tally);
        Header { schema, contents: contents.clone(), tallies }.write(&mut db)?;
        db.commit()?;
        Ok(contents)
    }
}

fn batch_for(layout: &Layout) -> Batch {
    Batch::new(&layout.table, layout.column_count())
}

fn whole_key(kind: &KeyType, bytes: &[u8]) -> Option<Key> {
    kind.decode(bytes).ok().filter(|(_, rest)| rest.is_empty()).map(|(key, _)| key)
}

/// The columns of a [`Layout`], up to the checksum.
fn add_row(rows: &mut Batch, seek: &mut Batch, shown: &Key, link: i64, key: &[u8], head: &[u8]) {
    if rows.tally.rows % SEEK_ROWS == 0 {
        seek.add([Blob(key), Integer(rows.tally.rows + 1)]);
        seek.seal();
    }
    rows.number();
    rows.add(natural::values(shown));
    rows.add([Integer(link), Blob(key), Blob(head)]);
    rows.seal();
}
