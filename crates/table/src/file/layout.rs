//! The SQL tables of a file: their names, their columns, and the statements that depend on those.

use std::collections::HashSet;

use millpond_model::{
    KeyType,
    table::{RECORDS, Schema},
};

use super::natural;

/// Has the cell key of every [`SEEK_ROWS`]th row of each space. An SQL index would hold every key once more.
pub const SEEK: &str = "millpond_seek";
pub const SEEK_ROWS: i64 = 16;
pub const SEEK_COLUMNS: [&str; 3] = ["cell_key", "position", "crc32c"];
pub const CREATE_SEEK: &str =
    "CREATE TABLE millpond_seek (cell_key BLOB PRIMARY KEY, position INTEGER, crc32c INTEGER) WITHOUT ROWID";

/// What no index's column may be called, so that a join with `records` is never ambiguous.
const RESERVED: [&str; 11] = [
    "id",
    "key",
    "value",
    "position",
    "cell_key",
    "cell_head",
    "crc32c",
    "value_crc32c",
    "rowid",
    "oid",
    "_rowid_",
];

/// The SQL table of one space.
///
/// Its columns are the row's number, the key's fields, a link (the value's checksum, or the id of an entry's
/// record), `cell_key`, `cell_head` and `crc32c`. A record's `value` comes last, so that the rest can be read
/// without it.
pub struct Layout {
    pub space: u16,
    /// Quoted, as all names here are where they need it.
    pub table: String,
    number: &'static str,
    link: &'static str,
    keys: Vec<(String, &'static str)>,
}

impl Layout {
    /// By space.
    pub fn all(schema: &Schema) -> Vec<Self> {
        let keys = |name: &str, key: &KeyType| natural::columns(name, key).into_iter();
        let quoted =
            |name: &str, key: &KeyType| keys(name, key).map(|(name, kind)| (quote(&name), kind)).collect();
        let mut all = vec![Self {
            space: RECORDS,
            table: "records".into(),
            number: "id",
            link: "value_crc32c",
            keys: keys("key", &schema.key).collect(),
        }];
        let mut taken: HashSet<_> = RESERVED.map(String::from).into();
        taken.extend(keys("key", &schema.key).map(|column| column.0));
        for (space, index) in (1..).zip(&schema.indexes) {
            let mut name = index.name.clone();
            // SQLite ignores the case of ASCII letters, and of no others.
            while !taken.insert(name.to_ascii_lowercase()) {
                name = format!("{name}_{space}");
            }
            let (table, keys) = (quote(&format!("by_{name}")), quoted(&name, &index.key));
            all.push(Self { space, table, number: "position", link: "id", keys });
        }
        all
    }

    /// Where the link is among the columns. `cell_key`, `cell_head`, `crc32c` and `value` follow it.
    pub fn link_at(&self) -> usize {
        1 + self.keys.len()
    }

    pub fn column_count(&self) -> usize {
        self.link_at() + 4 + usize::from(self.space == RECORDS)
    }

    /// The SQL index is for people's queries. Rows arrive in its order, so it grows at its end and needs no
    /// sort.
    pub fn create(&self) -> String {
        let Self { space, table, number, link, keys } = self;
        let keys: String = keys.iter().map(|(name, kind)| format!("{name} {kind}, ")).collect();
        let value = if *space == RECORDS { ", value BLOB" } else { "" };
        format!(
            "CREATE TABLE {table} ({number} INTEGER PRIMARY KEY, {keys}{link} INTEGER, \
                cell_key BLOB, cell_head BLOB, crc32c INTEGER{value});
            CREATE INDEX millpond_order_{space} ON {table} ({})",
            self.key_names()
        )
    }

    /// Rows from shortly before the span from `?1` to `?2` on, in the scan's direction. Only those in it have
    /// a value.
    pub fn select(&self, rows: i64, reverse: bool) -> String {
        let Self { space, table, number, link, .. } = self;
        let value = if *space == RECORDS {
            ", CASE WHEN cell_key >= ?1 AND cell_key < ?2 THEN value END"
        } else {
            ""
        };
        let (onward, near, end, order) = match reverse {
            false => (">=", format!("<= ?1 AND cell_key >= x'{space:04x}' ORDER BY cell_key DESC"), 1, "ASC"),
            true => {
                ("<=", format!(">= ?2 AND cell_key < x'{:04x}' ORDER BY cell_key", space + 1), rows, "DESC")
            }
        };
        format!(
            "SELECT {number}, {}, {link}, cell_key, cell_head, crc32c{value} FROM {table} \
            WHERE {number} {onward} \
                coalesce((SELECT position FROM {SEEK} WHERE cell_key {near} LIMIT 1), {end}) \
            ORDER BY {number} {order}",
            self.key_names()
        )
    }

    fn key_names(&self) -> String {
        self.keys.iter().map(|column| &*column.0).collect::<Vec<_>>().join(", ")
    }
}

fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
