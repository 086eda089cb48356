//! The engine SQLite. It runs in WAL mode, and each view is a connection with a read transaction open.

use std::path::{Path, PathBuf};

use millpond_model::{
    Result,
    cells::{Bytes, Span, View, Visit},
    error,
};
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, params_from_iter};

use super::{Batch, Engine, Options, Stamp};
use crate::shelf::paths;

/// With row ids, since a search of a table without them reads each value that it passes, however large.
const SCHEMA: &str = "
    CREATE TABLE cells (key BLOB NOT NULL UNIQUE, value BLOB NOT NULL);
    CREATE TABLE stamp (token INTEGER NOT NULL, next INTEGER NOT NULL);
    INSERT INTO stamp VALUES (0, 0);";
const WRITER: &str = "
    PRAGMA page_size = 8192;
    PRAGMA journal_mode = WAL;
    PRAGMA wal_autocheckpoint = 0;
    PRAGMA journal_size_limit = 67108864;";
const GET: &str = "SELECT value FROM cells WHERE key = ?1";
const PUT: &str = "INSERT INTO cells VALUES (?1, ?2) ON CONFLICT (key) DO UPDATE SET value = excluded.value";
const DELETE: &str = "DELETE FROM cells WHERE key = ?1";

pub struct Sqlite {
    writer: Mutex<Connection>,
    path: PathBuf,
    cache_bytes: u64,
}

struct Reader {
    connection: Connection,
    path: PathBuf,
}

fn attempt<T>(verb: &str, path: &Path, work: impl FnOnce() -> rusqlite::Result<T>) -> Result<T> {
    use ErrorCode::*;
    work().map_err(|cause| {
        let doing = format!("cannot {verb} {}: {cause}", path.display());
        match cause.sqlite_error_code() {
            Some(DiskFull) => error!(Full, "{doing}; make room there"),
            Some(OutOfMemory) => error!(Full, "{doing}; ask for more memory"),
            Some(PermissionDenied) => error!(Denied, "{doing}; check its mode and owner"),
            Some(SystemIoFailure | CannotOpen | DatabaseBusy | FileLockingProtocolFailed) => {
                error!(Unavailable, "{doing}; check that disk, `ulimit -f` and `ulimit -n`")
            }
            // The statements are right for every file that was written here.
            _ => paths::damaged(path, cause),
        }
    })
}

fn connect(path: &Path, cache_bytes: u64) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    // A relative path could be taken for a URI.
    let connection = Connection::open_with_flags(Path::new(".").join(path), flags)?;
    let kib = cache_bytes >> 10;
    connection.execute_batch(&format!(
        "PRAGMA cache_size = -{kib}; PRAGMA temp_store = MEMORY; PRAGMA cell_size_check = ON"
    ))?;
    Ok(connection)
}

/// The condition for a span's keys, and its parameters.
fn within(span: &Span) -> (&'static str, impl rusqlite::Params) {
    let condition = if span.stop.is_some() { "key >= ?1 AND key < ?2" } else { "key >= ?1" };
    (condition, params_from_iter([&*span.start].into_iter().chain(span.stop.as_deref())))
}

fn read_stamp(connection: &Connection) -> rusqlite::Result<Stamp> {
    let words = |row: &rusqlite::Row| Ok((row.get::<_, i64>(0)? as u64, row.get::<_, i64>(1)? as u64));
    connection.query_row("SELECT token, next FROM stamp", [], words)
}

impl Sqlite {
    pub fn open(options: &Options) -> Result<Self> {
        let &Options { path, cache_bytes, is_new, is_checked, syncs } = options;
        let writer = attempt("open", path, || {
            let writer = connect(path, cache_bytes / 2)?;
            writer.pragma_update(None, "synchronous", if syncs { "FULL" } else { "OFF" })?;
            writer.execute_batch(WRITER)?;
            if is_new {
                writer.execute_batch(SCHEMA)?;
            }
            Ok(writer)
        })?;
        if is_checked {
            let check = || writer.query_row("PRAGMA integrity_check(1)", [], |row| row.get::<_, String>(0));
            let verdict = attempt("check", path, check)?;
            if verdict != "ok" {
                return Err(paths::damaged(path, verdict.replace('\n', " ")));
            }
        }
        Ok(Self { writer: Mutex::new(writer), path: path.to_owned(), cache_bytes })
    }
}

impl Engine for Sqlite {
    fn stamp(&self) -> Result<Stamp> {
        attempt("read", &self.path, || read_stamp(&self.writer.lock()))
    }

    fn commit(&self, batch: Batch, (token, next): Stamp) -> Result<()> {
        attempt("write", &self.path, || {
            let mut writer = self.writer.lock();
            let transaction = writer.transaction()?;
            for span in batch.cleared {
                let (condition, keys) = within(&span);
                transaction.prepare_cached(&format!("DELETE FROM cells WHERE {condition}"))?.execute(keys)?;
            }
            let (mut put, mut delete) =
                (transaction.prepare_cached(PUT)?, transaction.prepare_cached(DELETE)?);
            for change in batch.changes {
                match change {
                    Ok((key, Some(sealed))) => put.execute([key, sealed])?,
                    Ok((key, None)) => delete.execute([key])?,
                    Err(error) => return Ok(Err(error)),
                };
            }
            drop((put, delete));
            transaction.execute("UPDATE stamp SET token = ?1, next = ?2", [token as i64, next as i64])?;
            transaction.commit().map(Ok)
        })?
    }

    fn tidy(&self) {
        // What an open snapshot or a full disk holds back stays in SQLite's log until the next time.
        let _ = self.writer.lock().execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
    }

    fn view(&self) -> Result<Box<dyn View + Send>> {
        attempt("read", &self.path, || {
            let connection = connect(&self.path, self.cache_bytes / 4)?;
            connection.execute_batch("BEGIN")?;
            // Only the first read fixes what a transaction sees.
            read_stamp(&connection)?;
            Ok(Box::new(Reader { connection, path: self.path.clone() }) as _)
        })
    }
}

impl View for Reader {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        attempt("read", &self.path, || {
            let mut select = self.connection.prepare_cached(GET)?;
            select.query_row([key], |row| Ok(Bytes::copy_from_slice(row.get_ref(0)?.as_blob()?))).optional()
        })
    }

    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()> {
        attempt("read", &self.path, || {
            let ((condition, keys), order) = (within(span), if reverse { "DESC" } else { "ASC" });
            let text = format!("SELECT key, value FROM cells WHERE {condition} ORDER BY key {order}");
            let mut select = self.connection.prepare_cached(&text)?;
            let mut rows = select.query(keys)?;
            while let Some(row) = rows.next()?
                && visit(row.get_ref(0)?.as_blob()?, row.get_ref(1)?.as_blob()?)
            {}
            Ok(())
        })
    }
}
