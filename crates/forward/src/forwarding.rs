//! What a sender is asked to send.

use std::slice;

use millpond::Store;
use millpond_model::{Result, bail};

use crate::files::Choice;

pub struct Forwarding {
    pub(crate) streams: Vec<String>,
    pub(crate) files: Vec<Choice>,
    /// Lets `keep` displace steps that a receiver has not had.
    pub(crate) skip: bool,
    /// Goes on past the writers' close or death, until the streams are finished. With none, it never ends.
    pub(crate) until_finish: bool,
}

impl Forwarding {
    /// Each name is a stream's, or else that of a file, a folder or a shell pattern in the store.
    pub fn new(store: &Store, names: &[String], skip: bool, until_finish: bool) -> Result<Self> {
        let mut it = Self { streams: Vec::new(), files: Vec::new(), skip, until_finish };
        for name in names {
            match Choice::parse(store, name)? {
                Some(choice) => it.files.push(choice),
                None => it.streams.push(name.clone()),
            }
        }
        Ok(it)
    }

    /// The word for what it sends.
    pub fn units(&self) -> &'static str {
        match (self.streams.is_empty(), self.files.is_empty()) {
            (_, true) => "step",
            (true, _) => "file",
            _ => "step and file",
        }
    }

    pub(crate) fn check_files(&self, store: &Store, note: fn(&str)) -> Result<()> {
        for choice in &self.files {
            let name = choice.text();
            match Choice::find(store, slice::from_ref(choice))?.is_empty() {
                true if self.streams.is_empty() && !self.until_finish => bail!(
                    NotFound,
                    "{name:?} names no file in {}; `--until finish` waits for files to come",
                    store.path().display()
                ),
                true => note(&format!("{name:?} names no file yet")),
                false => {}
            }
        }
        Ok(())
    }
}
