//! A table in the directory: its SQLite file, that file's description of itself, and the cells that it is written from.

#[allow(dead_code)]
#[path = "../../crates/table/src/file/checksum.rs"]
mod checksum;

use std::{fs, path::Path, sync::LazyLock};

use millpond_model::table::{Record, space_of};
use millpond_table::file::{TableFile, TableWriter};
use rusqlite::{Connection, types::ValueRef};

use crate::{MARK, Samples, parts, scratch, shelf::cells_of};

type Cells = Vec<(Vec<u8>, Vec<u8>)>;

const SAMPLE: &str = "out/atoms.db";

static CELLS: LazyLock<Cells> = LazyLock::new(|| read(&scratch(SAMPLE)).unwrap());

pub fn feed(choice: u8, bytes: &[u8]) -> Option<()> {
    let path = scratch("table.db");
    let _ = fs::remove_file(&path);
    match choice % 3 {
        0 => damaged(&path, bytes),
        1 => described(&path, parts(bytes).try_into().ok()?),
        _ => written(&path, &parts(bytes)),
    }
}

fn read(path: &Path) -> Option<Cells> {
    let mut file = TableFile::open(path).ok()?;
    let _ = file.check();
    cells_of(&mut file)
}

/// Each three bytes flip bits near a page's start or end, where its contents are. That gives the same cells or an error.
fn damaged(path: &Path, flips: &[u8]) -> Option<()> {
    const PAGE_BYTES: usize = 8192;
    let mut file = fs::read(scratch(SAMPLE)).unwrap();
    for &[low, high, bits] in flips.as_chunks().0 {
        let (page, near) = (usize::from(high / 8), usize::from(high % 8) << 8 | usize::from(low));
        let at = (page * PAGE_BYTES + near + PAGE_BYTES - 1536) % file.len();
        file[at] ^= bits;
    }
    fs::write(path, file).unwrap();
    read(path).map(|cells| assert_eq!(cells, *CELLS))
}

fn described(path: &Path, [schema, tallies]: [&[u8]; 2]) -> Option<()> {
    let texts = [str::from_utf8(schema).ok()?, str::from_utf8(tallies).ok()?];
    let mut sum = checksum::RowSum::default();
    [1, 1, 8].map(ValueRef::Integer).into_iter().chain(texts.map(ValueRef::from)).for_each(|it| sum.add(it));
    fs::write(path, fs::read(scratch(SAMPLE)).unwrap()).unwrap();
    let update = "UPDATE millpond SET records = 1, value_bytes = 8, schema = ?, tallies = ?, crc32c = ?";
    Connection::open(path).unwrap().execute(update, (texts[0], texts[1], sum.take())).unwrap();
    // The rows are the sample's, so a description that counts fewer may hide some, but cannot make any up.
    let mut file = TableFile::open(path).ok()?;
    file.check().ok()?;
    cells_of(&mut file).map(|cells| assert!(cells.iter().all(|cell| CELLS.contains(cell))))
}

/// The parts are a schema, and then keys and cells in turn.
fn written(path: &Path, parts: &[&[u8]]) -> Option<()> {
    let mut writer = TableWriter::create(path, &serde_json::from_slice(parts[0]).ok()?).ok()?;
    let pushed: &[[&[u8]; 2]] = parts[1..].as_chunks().0;
    pushed.iter().try_for_each(|[key, cell]| writer.push(key, cell)).ok()?;
    writer.finish().ok()?;
    TableFile::open(path).unwrap().check().unwrap();
    let cells = read(path).unwrap();
    let plain = |key: &[u8], cell: &[u8]| [key, Record::decode(cell).unwrap().value].map(<[u8]>::to_vec);
    let records = cells.iter().filter(|(key, _)| space_of(key) == 0).map(|(key, cell)| plain(key, cell));
    assert!(records.eq(pushed.iter().map(|[key, cell]| plain(key, cell))));
    Some(())
}

pub fn samples() -> Samples {
    let texts = |row: &rusqlite::Row| Ok([row.get(0)?, row.get(1)?].map(String::into_bytes));
    let db = Connection::open(scratch(SAMPLE)).unwrap();
    let [schema, tallies] = db.query_row("SELECT schema, tallies FROM millpond", [], texts).unwrap();
    let (key, cell) = &CELLS[0];
    vec![(0, vec![0; 6]), (1, [&schema[..], &tallies].join(MARK)), (2, [&schema[..], key, cell].join(MARK))]
}
