//! Reads a table's file as cells, and verifies all that it reads.

use std::{
    fs,
    path::{Path, PathBuf},
};

use millpond_model::{
    Error, ErrorKind, Result, bail,
    cells::{Bytes, Span, View, Visit, after},
    error,
    table::{RECORDS, SPACE_BYTES, Schema, space_of, span_of},
};
use rusqlite::{Connection, Row, types::ValueRef};

use super::{
    Contents,
    checksum::{RowSum, Tally},
    header::Header,
    layout::{Layout, SEEK, SEEK_COLUMNS},
    sqlite::{self, failure},
};

/// An open file, which stays the same when another is renamed over it. It gives the right cells or `Corrupt`,
/// and that holds for the absence of a cell too.
pub struct TableFile {
    path: PathBuf,
    db: Connection,
    header: Header,
    layouts: Vec<Layout>,
}

/// A row whose checksum is right. Its cell's value is `head` and then the user's value.
struct Verified<'a> {
    number: i64,
    link: i64,
    key: &'a [u8],
    head: &'a [u8],
    crc: u32,
}

impl TableFile {
    /// `NotFound` if there is no file, and `Corrupt` or `Invalid` if it is not a Millpond table.
    pub fn open(path: &Path) -> Result<Self> {
        let found = fs::metadata(path).map_err(|cause| Error::io(reading(path), cause))?;
        let open = || {
            if !found.is_file() {
                bail!(Invalid, "it is not a regular file; move it, or use another name");
            }
            let db = sqlite::open_to_read(path)?;
            db.execute_batch("PRAGMA trusted_schema = OFF; PRAGMA cell_size_check = ON").map_err(failure)?;
            // SQLite takes an empty file for a database, and fills up a last page that is cut short.
            let page_bytes = number(&db, "PRAGMA page_size")? as u64;
            if found.len() == 0 || !found.len().is_multiple_of(page_bytes) {
                bail!(Corrupt, "it is cut short, or is not a Millpond table");
            }
            let header = Header::read(&db)?;
            Ok(Self { path: path.to_owned(), db, layouts: Layout::all(&header.schema), header })
        };
        open().map_err(|error| explain(path, error))
    }

    pub fn schema(&self) -> &Schema {
        &self.header.schema
    }

    pub fn contents(&self) -> Contents {
        self.header.contents.clone()
    }

    /// Reads everything, also the SQL indexes that only people's queries use.
    pub fn check(&mut self) -> Result<()> {
        self.check_tables().map_err(|error| explain(&self.path, error))
    }

    fn check_tables(&self) -> Result<()> {
        let compare = |table: &str, found: Tally, written: Tally| {
            let rows = number(&self.db, &format!("SELECT count(*) FROM {table}"))?;
            if rows != written.rows {
                bail!(Corrupt, "{table} has {rows} rows, and {} were written", written.rows);
            }
            if found != written {
                bail!(Corrupt, "{table} has other rows than were written");
            }
            Ok(())
        };
        for (layout, &written) in self.layouts.iter().zip(&self.header.tallies) {
            let mut found = Tally::default();
            self.walk(layout, &span_of(layout.space), false, &mut |row, _| {
                found.add(row.crc);
                true
            })?;
            compare(&layout.table, found, written)?;
        }
        compare(SEEK, self.tally_seek()?, self.header.tallies[self.layouts.len()])?;
        let verdict: String =
            self.db.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0)).map_err(failure)?;
        if verdict != "ok" {
            bail!(Corrupt, "SQLite's own check says {verdict:?}");
        }
        Ok(())
    }

    fn tally_seek(&self) -> Result<Tally> {
        let sql = format!("SELECT {} FROM {SEEK} ORDER BY cell_key", SEEK_COLUMNS.join(", "));
        let mut statement = self.db.prepare(&sql).map_err(failure)?;
        let (mut rows, mut sum, mut tally) = (statement.raw_query(), RowSum::default(), Tally::default());
        while let Some(row) = rows.next().map_err(failure)? {
            let crc = sum.verified(row, SEEK_COLUMNS.len() - 1);
            tally.add(crc.ok_or_else(|| error!(Corrupt, "a row of {SEEK} fails its checksum"))?);
        }
        Ok(tally)
    }

    /// Visits the rows in a span of one space, with their values, and says whether `visit` wanted more.
    ///
    /// The seek table is only a hint. The proof that no row is left out is that the numbers have no gap, from
    /// a row before the span or the table's end, to a row after the span or the other end.
    fn walk(
        &self,
        layout: &Layout,
        span: &Span,
        reverse: bool,
        visit: &mut dyn FnMut(&Verified, &[u8]) -> bool,
    ) -> Result<bool> {
        let (table, count) = (&layout.table, self.header.tallies[usize::from(layout.space)].rows);
        let Span { start, stop: Some(stop) } = &span.clip(&span_of(layout.space)) else {
            unreachable!("a space has an end");
        };
        if count == 0 || start >= stop {
            return Ok(true);
        }
        let mut statement = self.db.prepare_cached(&layout.select(count, reverse)).map_err(failure)?;
        for (at, bound) in (1..=statement.parameter_count()).zip([start, stop]) {
            statement.raw_bind_parameter(at, &bound[..]).map_err(failure)?;
        }
        let (first, last, step) = if reverse { (count, 1, -1) } else { (1, count, 1) };
        let (mut rows, mut sum, mut expected) = (statement.raw_query(), RowSum::default(), None);
        while let Some(row) = rows.next().map_err(failure)? {
            let own = verify(layout, row, &mut sum).ok_or_else(|| {
                let number = row.get::<_, i64>(0).map_or_else(|_| "?".into(), |number| number.to_string());
                error!(Corrupt, "row {number} of {table} fails its checksum")
            })?;
            let (below, above) = (*own.key < **start, *own.key >= **stop);
            let (before, past) = if reverse { (above, below) } else { (below, above) };
            let begins = own.number == first || before || !reverse && *own.key == **start;
            if !expected.map_or(begins, |number| number == own.number) {
                break;
            }
            if past {
                return Ok(true);
            }
            if !before && !visit(&own, value_of(layout, row, &own)?) {
                return Ok(false);
            }
            if own.number == last {
                return Ok(true);
            }
            expected = own.number.checked_add(step);
        }
        match expected {
            Some(number) => bail!(Corrupt, "row {number} of {table} is missing"),
            None => bail!(Corrupt, "rows of {table} are missing, or {SEEK} does not lead to them"),
        }
    }
}

impl View for TableFile {
    fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>> {
        let Some(layout) = self.layouts.get(usize::from(space_of(key))) else {
            return Ok(None);
        };
        let (span, mut found) = (Span { start: Bytes::copy_from_slice(key), stop: Some(after(key)) }, None);
        let walked = self.walk(layout, &span, false, &mut |row, value| {
            found = Some([row.head, value].concat().into());
            false
        });
        walked.map(|_| found).map_err(|error| explain(&self.path, error))
    }

    fn scan(&mut self, span: &Span, reverse: bool, visit: Visit) -> Result<()> {
        let last = span.stop.as_deref().filter(|stop| stop.len() >= SPACE_BYTES).map_or(u16::MAX, space_of);
        let end = self.layouts.len().min(usize::from(last) + 1);
        let mut layouts =
            self.layouts.get(usize::from(space_of(&span.start))..end).unwrap_or_default().iter();
        let mut cell = Vec::new();
        let mut visit = |row: &Verified, value: &[u8]| {
            cell.clear();
            cell.extend_from_slice(row.head);
            cell.extend_from_slice(value);
            visit(row.key, &cell)
        };
        while let Some(layout) = if reverse { layouts.next_back() } else { layouts.next() } {
            if !self.walk(layout, span, reverse, &mut visit).map_err(|error| explain(&self.path, error))? {
                break;
            }
        }
        Ok(())
    }
}

fn verify<'a>(layout: &Layout, row: &'a Row, sum: &mut RowSum) -> Option<Verified<'a>> {
    let at = layout.link_at();
    let crc = sum.verified(row, at + 3)?;
    let (number, link) = (row.get(0).ok()?, row.get(at).ok()?);
    let (key, head) = (blob(row, at + 1)?, blob(row, at + 2)?);
    (space_of(key) == layout.space).then_some(Verified { number, link, key, head, crc })
}

/// It has a checksum of its own, so that a large value is read only when it is asked for.
fn value_of<'a>(layout: &Layout, row: &'a Row, own: &Verified) -> Result<&'a [u8]> {
    if layout.space != RECORDS {
        return Ok(&[]);
    }
    let value =
        blob(row, layout.link_at() + 4).filter(|value| i64::from(crc_fast::crc32_iscsi(value)) == own.link);
    value.ok_or_else(|| {
        error!(Corrupt, "the value in row {} of {} fails its checksum", own.number, layout.table)
    })
}

fn blob<'a>(row: &'a Row, at: usize) -> Option<&'a [u8]> {
    match row.get_ref(at) {
        Ok(ValueRef::Blob(bytes)) => Some(bytes),
        _ => None,
    }
}

fn number(db: &Connection, sql: &str) -> Result<i64> {
    db.query_row(sql, [], |row| row.get(0)).map_err(failure)
}

fn reading(path: &Path) -> String {
    format!("cannot read the table in {}", path.display())
}

fn explain(path: &Path, error: Error) -> Error {
    match error.context(reading(path)) {
        error if error.kind() == ErrorKind::Corrupt => {
            error.advise("if it was damaged or edited, put a sound copy back, or else move it away")
        }
        error => error,
    }
}
