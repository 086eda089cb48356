//! Printing. Results go to stdout and all else to stderr, and a reader that has left is no failure.

use std::{
    fmt::Display,
    io::{self, Write},
};

use millpond::{Error, Result};
use serde::Serialize;

pub fn print(line: impl Display) -> Result<()> {
    match io::stdout().write_all(format!("{line}\n").as_bytes()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(Error::io("cannot print", cause)),
        _ => Ok(()),
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value).map_err(|cause| Error::io("cannot print JSON", cause))?)
}

pub fn note(message: impl Display) {
    relay(format!("millpond: {message}\n").as_bytes());
}

pub fn error(message: impl Display) {
    note(format_args!("error: {message}"));
}

pub fn relay(bytes: &[u8]) {
    let _ = io::stderr().write_all(bytes);
}

/// `1 step`, `2 steps`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Prints rows in columns. A heading that starts with `>` is aligned to the right.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let mut lines = vec![headings.map(|heading| heading.trim_start_matches('>').to_owned())];
    lines.extend(rows);
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
    });
    lines.iter().try_for_each(|line| {
        let cells = line.iter().zip(widths).zip(headings).map(|((cell, width), heading)| {
            if heading.starts_with('>') { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        print(cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}
