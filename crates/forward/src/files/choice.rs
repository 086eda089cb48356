//! Which files the names on the command line mean.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs, io,
    path::{Component, Path, PathBuf},
};

use glob::{MatchOptions, Pattern};
use millpond::{FileInfo, Store};
use millpond_model::{Error, ErrorKind, Result, bail};

use super::{is_of_streams, is_own};

const AS_IN_A_SHELL: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: true };

/// A file, a folder with all below it, or a shell pattern for those.
pub(crate) struct Choice {
    text: String,
    /// Each also stands for itself, so that `a[1]` finds the file of that name.
    parts: Vec<(String, Option<Pattern>)>,
    /// How many folders its files are in at least.
    depth_min: usize,
}

impl Choice {
    /// `None` if `name` is that of a stream, present or future.
    pub fn parse(store: &Store, name: &str) -> Result<Option<Self>> {
        let (root, streams) = (store.path(), store.streams()?);
        if name.is_empty() || streams.iter().any(|stream| stream == name) {
            return Ok(None);
        }
        let mut parts = Vec::new();
        for part in Path::new(name).strip_prefix(root).unwrap_or(name.as_ref()).components() {
            match part {
                Component::CurDir => {}
                Component::Normal(part) if is_own(part) => bail!(Invalid, "{name:?} is Millpond's own"),
                Component::Normal(part) if parts.is_empty() && is_of_streams(part, &streams) => {
                    bail!(Invalid, "{name:?} is part of a stream; give the stream's name alone")
                }
                Component::Normal(part) => {
                    let part = part.to_string_lossy();
                    parts.push((part.to_string(), Pattern::new(&part).ok()));
                }
                _ => bail!(Invalid, "{name:?} is neither a stream nor a path inside {}", root.display()),
            }
        }
        let is_path = name.contains(['/', '*', '?', '['])
            || root.join(name).exists()
            || store.file_info(name)?.is_some();
        let depth_min = parts.len().saturating_sub((!name.ends_with('/')).into());
        Ok(is_path.then(|| Self { text: name.to_owned(), parts, depth_min }))
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The regular files that any of `choices` means now. No symbolic link is followed.
    pub fn find(store: &Store, choices: &[Self]) -> Result<BTreeMap<PathBuf, FileInfo>> {
        let mut found = BTreeMap::new();
        let mut folders = vec![(PathBuf::new(), Vec::from_iter(choices))];
        while let Some((folder, choices)) = folders.pop() {
            let (path, depth) = (store.path().join(&folder), folder.components().count());
            let failed = |cause| Error::io(format_args!("cannot list {}", path.display()), cause);
            let entries = fs::read_dir(&path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
            // After the listing, which might else show the folder of a newer stream.
            let streams = if depth == 0 { store.streams()? } else { Vec::new() };
            let admitting = |name: &OsStr| -> Vec<_> {
                let is_barred = is_own(name) || (depth == 0 && is_of_streams(name, &streams));
                choices.iter().copied().filter(|choice| !is_barred && choice.admits(depth, name)).collect()
            };
            for (name, info) in unless_gone(store.files(&folder))? {
                if admitting(&name).iter().any(|choice| choice.depth_min <= depth) {
                    found.insert(folder.join(name), info);
                }
            }
            for entry in unless_gone(entries.map_err(failed))? {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    let choices = admitting(&entry.file_name());
                    folders.extend((!choices.is_empty()).then(|| (folder.join(entry.file_name()), choices)));
                }
            }
        }
        Ok(found)
    }

    fn admits(&self, depth: usize, name: &OsStr) -> bool {
        let matches = |pattern: &Pattern| pattern.matches_with(&name.to_string_lossy(), AS_IN_A_SHELL);
        self.parts
            .get(depth)
            .is_none_or(|(text, pattern)| name == text.as_str() || pattern.as_ref().is_some_and(matches))
    }
}

/// A folder may be removed while it is searched.
fn unless_gone<T>(listing: Result<Vec<T>>) -> Result<Vec<T>> {
    listing.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(Vec::new()) } else { Err(error) })
}
