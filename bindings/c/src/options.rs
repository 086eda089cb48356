//! Options as `key=value` text.

use std::str::FromStr;

use millpond::{Error, Result};
use millpond_model::{error, names, settings};

use crate::args::Text;

pub fn pairs(options: &Text) -> Result<Vec<(String, String)>> {
    settings::parse_pairs(options.or_empty("options")?)
}

pub fn bad(key: &str, value: &str, expected: &str) -> Error {
    error!(Invalid, "{key}={value:?} is not {expected}")
}

pub fn unknown(key: &str, of: &str, known: &[&str]) -> Error {
    error!(Invalid, "{key:?} is not an option of {of}{}", names::suggest(key, known))
}

pub fn integer<T: FromStr>(key: &str, value: &str) -> Result<T> {
    value.parse().map_err(|_| bad(key, value, "an integer in range"))
}

/// The value of the only option that a call takes, or false.
pub fn flag(options: &Text, name: &str, of: &str) -> Result<bool> {
    pairs(options)?.iter().try_fold(false, |_, (key, value)| match key == name {
        true => boolean(key, value),
        false => Err(unknown(key, of, &[name])),
    })
}

/// Whether `until` is `finish`.
pub fn until_finish(value: &str) -> Result<bool> {
    match value {
        "close" | "finish" => Ok(value == "finish"),
        _ => Err(bad("until", value, "\"close\" or \"finish\"")),
    }
}

pub fn boolean(key: &str, value: &str) -> Result<bool> {
    match value.to_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err(bad(key, value, "\"true\" or \"false\"")),
    }
}
