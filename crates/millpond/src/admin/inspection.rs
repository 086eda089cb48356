//! What `ls` and `verify` see of a store.

use std::path::{Path, PathBuf};

use millpond_model::{Error, ErrorKind, Result, Settings};
use millpond_table::file::TableFile;
use serde::Serialize;

use super::{StreamListing, existing};
use crate::{FileInfo, Store};

/// All but the name is unknown until it has drained.
#[derive(Clone, Debug, Serialize)]
pub struct TableListing {
    pub name: String,
    pub key: Option<String>,
    pub indexes: Vec<String>,
    pub drained_records: Option<u64>,
    pub drained_bytes: Option<u64>,
}

/// A store opened to be looked at. It never starts a server.
pub struct Inspection(Store);

impl Inspection {
    pub fn open(path: &Path, settings: &Settings) -> Result<Self> {
        existing(path, settings, true).map(Self)
    }

    pub fn list(&self, stream: Option<&str>) -> Result<Vec<StreamListing>> {
        self.0.access.list(stream, true)
    }

    /// The files that the servers hold, sorted.
    pub fn files(&self) -> Result<Vec<(PathBuf, FileInfo)>> {
        self.0.access.survey_files()
    }

    pub fn store(&self) -> &Store {
        &self.0
    }

    /// Reads every byte of a table's file, if it has drained. Its copies in the buffer are checked as they are read.
    pub fn check_table(&self, name: &str) -> Result<Option<Error>> {
        let access = &self.0.access;
        let is_stored = || access.contents(|contents| contents.tables.contains_key(name));
        let check = || access.directory().open_table(name, TableFile::open)?.check();
        Ok(is_stored()?.then(check).and_then(Result::err).filter(|_| is_stored().unwrap_or(true)))
    }

    /// The tables, or the one of this name, as the directory has them. Looking loads none into the buffer.
    pub fn tables(&self, only: Option<&str>) -> Result<Vec<TableListing>> {
        let describe = |name: String| {
            let file = self.0.access.directory().open_table(&name, TableFile::open).ok();
            let (schema, contents) = file.map(|file| (file.schema().clone(), file.contents())).unzip();
            TableListing {
                name,
                key: schema.as_ref().map(|schema| schema.key.to_string()),
                indexes: schema
                    .into_iter()
                    .flat_map(|schema| schema.indexes)
                    .map(|index| index.name)
                    .collect(),
                drained_records: contents.as_ref().map(|contents| contents.records),
                drained_bytes: contents.map(|contents| contents.value_bytes),
            }
        };
        Ok(self
            .0
            .tables()?
            .into_iter()
            .filter(|name| only.is_none_or(|only| only == name))
            .map(describe)
            .collect())
    }

    /// The damage in every copy of a step: found cheaply, or in any byte. `NotFound` if it has gone meanwhile.
    pub fn check(&self, stream: &str, step: u64, contents: bool) -> Result<Vec<Error>> {
        match self.0.stream(stream)?.step(step) {
            Ok(step) => step.check(contents),
            Err(error) if error.kind() == ErrorKind::Corrupt => Ok(vec![error]),
            Err(error) => Err(error),
        }
    }
}
