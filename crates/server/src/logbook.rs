//! A server's log file. A thread of its own writes it, so a file system that hangs or fails costs only lines.

use std::{
    fmt::{Display, Write},
    path::{Path, PathBuf},
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread::JoinHandle,
    time::{Duration, SystemTime},
};

use millpond_archive::Directory;
use millpond_log::{Pace, lock, printable};

/// Lines beyond this many unwritten bytes are only counted.
const BACKLOG_BYTES_MAX: usize = 128 << 10;
const LINE_CHARS_MAX: usize = 2000;
/// Between two writes, so that a storm of events is no storm of calls on a shared file system.
const PAUSE: Duration = Duration::from_millis(100);
/// How long a server that stops waits for its last lines.
const CLOSE_WAIT_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct Logbook(Arc<(Mutex<Backlog>, Condvar)>);

/// Nobody touches a file while holding it.
#[derive(Default)]
struct Backlog {
    lines: String,
    dropped: u64,
    wants_pruning: bool,
    closing: bool,
    closed: bool,
}

/// The writing thread. Dropping this closes the log.
pub(crate) struct Scribe {
    pub logbook: Logbook,
    thread: Option<JoinHandle<()>>,
}

impl Logbook {
    pub fn note(&self, event: impl Display) {
        self.add("info", &event.to_string());
    }

    /// For what somebody else prints, or the caller returns.
    pub fn note_trouble(&self, trouble: impl Display) {
        self.add("warning", &trouble.to_string());
    }

    /// Also prints it.
    pub fn warn(&self, warning: impl Display) {
        self.note_trouble(&warning);
        millpond_log::warn(warning);
    }

    /// Has the logs of former servers thinned out.
    pub fn prune(&self) {
        self.change(|backlog| backlog.wants_pruning = true);
    }

    fn add(&self, level: &str, text: &str) {
        let line = line(level, text);
        self.change(|backlog| match backlog.lines.len() + line.len() {
            ..=BACKLOG_BYTES_MAX => backlog.lines += &line,
            _ => backlog.dropped += 1,
        });
    }

    fn change(&self, change: impl FnOnce(&mut Backlog)) {
        change(&mut lock(&self.0.0));
        self.0.1.notify_all();
    }

    /// Whether it came true in time.
    fn wait(&self, time: Duration, is_true: impl Fn(&Backlog) -> bool) -> bool {
        let waited = self.0.1.wait_timeout_while(lock(&self.0.0), time, |backlog| !is_true(backlog));
        is_true(&waited.unwrap_or_else(PoisonError::into_inner).0)
    }

    fn write_until_closed(&self, directory: &Directory, path: &Path) {
        loop {
            self.wait(Duration::MAX, |due| !due.lines.is_empty() || due.wants_pruning || due.closing);
            let Backlog { mut lines, dropped, wants_pruning, closing, .. } =
                std::mem::take(&mut *lock(&self.0.0));
            if dropped > 0 {
                lines += &line("warning", &format!("{dropped} lines came too fast for this file"));
            }
            let _ = directory.append_log(path, &lines);
            if wants_pruning {
                let _ = directory.prune_logs();
            }
            if closing {
                return self.change(|backlog| backlog.closed = true);
            }
            self.wait(PAUSE, |backlog| backlog.closing);
        }
    }
}

fn line(level: &str, text: &str) -> String {
    let mut line = String::new();
    // The formatter takes no time before 1970.
    let _ =
        write!(line, "{}", humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH)));
    let text: String = text.chars().take(LINE_CHARS_MAX).collect();
    line + &format!(" {level} {}\n", printable(&text))
}

impl Scribe {
    /// Without a thread to spare there is no log.
    pub fn start(directory: Directory, path: PathBuf) -> Self {
        let logbook = Logbook::default();
        let own = logbook.clone();
        let write = move || own.write_until_closed(&directory, &path);
        Self { logbook, thread: millpond_log::spawn("millpond-log", Pace::Background, write).ok() }
    }
}

impl Drop for Scribe {
    fn drop(&mut self) {
        self.logbook.change(|backlog| backlog.closing = true);
        if let Some(thread) = self.thread.take()
            && self.logbook.wait(CLOSE_WAIT_MAX, |backlog| backlog.closed)
        {
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_nobody_writes_is_bounded_and_counted() {
        let logbook = Logbook::default();
        (0..1000).for_each(|_| logbook.note("x".repeat(10 * LINE_CHARS_MAX)));
        let backlog = lock(&logbook.0.0);
        assert!(backlog.lines.len() <= BACKLOG_BYTES_MAX && backlog.lines.lines().count() > 50);
        assert_eq!(backlog.lines.lines().count() as u64 + backlog.dropped, 1000);
    }
}
