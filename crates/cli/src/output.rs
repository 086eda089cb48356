//! Printing. Results go to stdout and all else to stderr, and a reader that has left is no failure.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use millpond::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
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
    crate::progress::aside(|| write_stderr(bytes));
}

/// With no regard for a progress bar.
pub fn write_stderr(bytes: &[u8]) {
    let _ = io::stderr().write_all(bytes);
}

/// Whether it is one on which the cursor can be moved.
pub fn is_terminal(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_some_and(|name| name != "dumb" && !name.is_empty())
}

/// For a command that would else print to nobody for long.
pub fn reader_has_left() -> bool {
    poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}

/// `0.4 s`, `12 s`, `3 min 20 s`, `2 h 5 min`.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        ..10 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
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
