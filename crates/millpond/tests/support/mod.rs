use std::path::PathBuf;

use millpond::{ErrorKind, OpenOptions, Result, Store};
use tempfile::TempDir;

pub struct Place(TempDir);

impl Place {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn open(&self, name: &str) -> Store {
        let folder = self.0.path().to_str().unwrap();
        let settings =
            [("memory_dir", folder), ("spill_dir", folder), ("table_memory", "1M"), ("timeout", "60s")];
        let options = settings
            .iter()
            .fold(OpenOptions::new(), |options, (name, value)| options.set(name, value).unwrap());
        options.open(self.path(name)).unwrap()
    }
}

pub fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}
