//! Gets a library into a program's processes, on every node.

pub mod library;
pub mod linking;
pub mod open_mpi;

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
};

pub const LD_PRELOAD: &str = "LD_PRELOAD";

pub type Variables = BTreeMap<String, OsString>;

/// Ours is last, since a sanitizer's runtime insists on being first.
pub fn preload(library: &Path, variables: &mut Variables) {
    let before = variables.remove(LD_PRELOAD).or_else(foreign_preloads);
    variables.insert(LD_PRELOAD.into(), extended(before, ":", library.as_os_str()));
}

/// This process's `LD_PRELOAD` without Millpond's libraries, if anything is left.
pub fn foreign_preloads() -> Option<OsString> {
    let all = env::var_os(LD_PRELOAD)?;
    let is_ours = |entry| library::ALL.iter().any(|name| Path::new(OsStr::from_bytes(entry)).ends_with(name));
    let entries = all.as_bytes().split(|byte| b": ".contains(byte));
    let foreign: Vec<_> = entries.filter(|entry| !entry.is_empty() && !is_ours(*entry)).collect();
    (!foreign.is_empty()).then(|| OsString::from_vec(foreign.join(&b':')))
}

fn extended(list: Option<OsString>, separator: &str, more: &OsStr) -> OsString {
    match list.filter(|list| !list.is_empty()) {
        Some(list) => [&list, more].join(OsStr::new(separator)),
        None => more.into(),
    }
}
