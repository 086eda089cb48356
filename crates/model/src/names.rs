//! Names become paths in the directory, so each is checked at the call that brings it in.

use crate::{Result, bail};

/// The longest name, in bytes of UTF-8: what file systems allow in one component.
pub const NAME_BYTES_MAX: usize = 255;

pub const ZARR_JSON: &str = "zarr.json";
/// Files that the directory's format puts beside the folders that users name.
const RESERVED: [&str; 2] = [ZARR_JSON, ".millpond"];

/// Checks a name that is never a path: of a group, run, follower, dimension or attribute.
pub fn check_label(what: &str, name: &str) -> Result<()> {
    if name.is_empty() {
        bail!(Invalid, "the {what} name is empty");
    }
    if name.len() > NAME_BYTES_MAX {
        bail!(
            Invalid,
            "the {what} name {:?} has {} bytes; the limit is {NAME_BYTES_MAX}",
            shorten(name),
            name.len()
        );
    }
    if name.contains('\0') {
        bail!(Invalid, "the {what} name {name:?} holds a NUL character");
    }
    Ok(())
}

pub fn check_stream(name: &str) -> Result<()> {
    if name.contains('/') {
        bail!(
            Invalid,
            "the stream name {:?} holds a \"/\"; only variables' names make groups",
            shorten(name)
        );
    }
    check_path("stream", name)
}

/// A table's file is its name with this after it.
pub const TABLE_SUFFIX: &str = ".db";

pub fn check_table(name: &str) -> Result<()> {
    check_label("table", name)?;
    if name.contains('/') {
        bail!(Invalid, "the table name {name:?} holds a \"/\"");
    }
    if name.len() + TABLE_SUFFIX.len() > NAME_BYTES_MAX {
        bail!(
            Invalid,
            "the table name {:?} leaves no room for {TABLE_SUFFIX:?} in a file's name",
            shorten(name)
        );
    }
    Ok(())
}

pub fn check_variable(name: &str) -> Result<()> {
    check_path("variable", name)
}

fn check_path(what: &str, name: &str) -> Result<()> {
    check_label(what, name)?;
    // Zarr readers turn a backslash into a slash, and would look for the array elsewhere.
    if name.contains('\\') {
        bail!(Invalid, "the {what} name {name:?} holds a backslash, which Zarr readers take for a \"/\"");
    }
    for part in name.split('/') {
        if part.bytes().all(|byte| byte == b'.') {
            bail!(Invalid, "the {what} name {name:?} has a part that is empty or only dots");
        }
        if RESERVED.contains(&part) {
            bail!(
                Invalid,
                "the {what} name {name:?} collides with {part:?}, which the directory's format uses"
            );
        }
    }
    Ok(())
}

/// The groups that hold a variable: `a` and `a/b` for `a/b/c`.
pub fn groups_of(variable: &str) -> impl Iterator<Item = &str> {
    variable.match_indices('/').map(|(end, _)| &variable[..end])
}

/// The start of a user's text, for a message.
pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// `; did you mean "…"?` for the known word nearest to `word`, or the whole list if none is near.
pub fn suggest(word: &str, known: &[&str]) -> String {
    let word = word[..word.floor_char_boundary(NAME_BYTES_MAX)].to_lowercase();
    let scored = known.iter().map(|known| (strsim::jaro_winkler(&word, &known.to_lowercase()), known));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, nearest)) if score > 0.7 => format!("; did you mean {nearest:?}?"),
        _ => format!("; there are: {}", known.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_inside_the_directory() {
        for name in ["T", "mesh/x", "température moyenne", "a.b", "$(x); y", &"é".repeat(127)] {
            assert_eq!(check_variable(name), Ok(()));
        }
        for name in [
            "",
            "..",
            "a/../b",
            "/a",
            "a/",
            "a//b",
            "a/zarr.json",
            ".millpond",
            "a\0",
            "a\\b",
            &"é".repeat(128),
        ] {
            assert!(check_variable(name).is_err(), "{name:?}");
        }
        assert!(check_stream("a/b").is_err());
    }
}
