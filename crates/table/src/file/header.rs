//! The one row of the SQL table `millpond`, which describes the file.

use millpond_model::{Result, bail, error, table::Schema};
use rusqlite::Connection;

use super::{
    Contents,
    batch::Batch,
    checksum::{RowSum, Tally},
    insert::Inserter,
    sqlite::failure,
};

const VERSION: i64 = 1;

pub const CREATE: &str = "CREATE TABLE millpond \
    (version INTEGER, records INTEGER, value_bytes INTEGER, schema TEXT, tallies TEXT, crc32c INTEGER)";

pub struct Header {
    pub schema: Schema,
    pub contents: Contents,
    /// One for each space, and then the seek table's.
    pub tallies: Vec<Tally>,
}

impl Header {
    pub fn write(&self, db: &mut Inserter) -> Result<()> {
        use rusqlite::types::ValueRef::{Integer, Text};
        let texts = [serde_json::to_vec(&self.schema), serde_json::to_vec(&self.tallies)];
        let mut row = Batch::new("millpond", 6);
        row.add([VERSION, self.contents.records as i64, self.contents.value_bytes as i64].map(Integer));
        for text in texts {
            row.add([Text(&text.expect("neither has a map"))]);
        }
        row.seal();
        row.flush(db)
    }

    pub fn read(db: &Connection) -> Result<Self> {
        let listed = "SELECT count(*) FROM sqlite_schema WHERE type = 'table' AND name = 'millpond'";
        if db.query_row(listed, [], |row| row.get::<_, i64>(0)).map_err(failure)? == 0 {
            bail!(
                Invalid,
                "it is an SQLite database, but not one that Millpond wrote; move it, or use another name"
            );
        }
        // A later version may change all the rest.
        let version: i64 =
            db.query_row("SELECT version FROM millpond", [], |row| row.get(0)).map_err(failure)?;
        if version > VERSION {
            bail!(
                Invalid,
                "its format has version {version}, and this Millpond reads up to {VERSION}; upgrade Millpond"
            );
        }
        let parse = |row: &rusqlite::Row| {
            RowSum::default().verified(row, 5)?;
            let number = |at| u64::try_from(row.get::<_, i64>(at).ok()?).ok();
            let text = |at| row.get::<_, String>(at).ok();
            let header = Self {
                contents: Contents { records: number(1)?, value_bytes: number(2)? },
                schema: serde_json::from_str(&text(3)?).ok()?,
                tallies: serde_json::from_str(&text(4)?).ok()?,
            };
            (header.tallies.len() == header.schema.indexes.len() + 2).then_some(header)
        };
        let select = "SELECT version, records, value_bytes, schema, tallies, crc32c FROM millpond";
        let header = db.query_one(select, [], |row| Ok(parse(row))).map_err(failure)?;
        header
            .ok_or_else(|| error!(Corrupt, "its description, in the SQL table millpond, fails its checksum"))
    }
}
