//! How to open a file, and what is known about one.

use std::time::{Duration, SystemTime};

use millpond_model::{DrainMode, Result, bail};
use millpond_protocol::file::{FileState, Opening, Stamp, Use};

/// As [`std::fs::OpenOptions`]. By default nothing is allowed.
#[derive(Clone, Copy, Debug, Default)]
pub struct FileOptions {
    pub(super) read: bool,
    write: bool,
    pub(super) append: bool,
    create: bool,
    create_new: bool,
    truncate: bool,
    permissions: Option<u32>,
    whole: bool,
    drain: DrainMode,
}

impl FileOptions {
    pub fn new() -> Self {
        Self::default()
    }

    /// From `r`, `w`, `a` or `x`, with `+` or `b` or both, as for `fopen`.
    pub fn from_mode(mode: &str) -> Result<Self> {
        let mut letters = mode.chars();
        let options = match (letters.next(), letters.as_str()) {
            (Some(first), "" | "b" | "+" | "+b" | "b+") => match first {
                'r' => Some(Self::new().read(true)),
                'w' => Some(Self::new().write(true).create(true).truncate(true)),
                'a' => Some(Self::new().append(true).create(true)),
                'x' => Some(Self::new().write(true).create_new(true)),
                _ => None,
            },
            _ => None,
        };
        let Some(options) = options else {
            bail!(Invalid, "{mode:?} is no file mode; give r, w, a or x, and after it + or b if need be");
        };
        Ok(if mode.contains('+') { options.read(true).write(true) } else { options })
    }

    pub fn read(self, read: bool) -> Self {
        Self { read, ..self }
    }

    pub fn write(self, write: bool) -> Self {
        Self { write, ..self }
    }

    /// [`std::io::Write`] then appends, and the file grows in the directory as it is written.
    pub fn append(self, append: bool) -> Self {
        Self { append, ..self }
    }

    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// It is an error if the file exists.
    pub fn create_new(self, create_new: bool) -> Self {
        Self { create_new, ..self }
    }

    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// Of a file that this creates, before the umask. The default is `0o666`.
    pub fn permissions(self, permissions: u32) -> Self {
        Self { permissions: Some(permissions), ..self }
    }

    /// The file appears in the directory only when its last writer has closed it, however long that takes.
    pub fn whole(self, whole: bool) -> Self {
        Self { whole, ..self }
    }

    pub fn drain(self, drain: DrainMode) -> Self {
        Self { drain, ..self }
    }

    pub(super) fn writes(&self) -> bool {
        self.write || self.append
    }

    pub(super) fn changes(&self) -> bool {
        self.writes() || self.create || self.create_new || self.truncate
    }

    pub(super) fn opening(&self) -> Opening {
        Opening {
            purpose: if self.writes() { Use::Write } else { Use::Read },
            create: (self.create || self.create_new).then(|| new_mode(self.permissions)),
            exclusive: self.create_new,
            truncate: self.truncate,
            append: self.append,
            whole: self.whole,
            lazy: self.drain == DrainMode::Lazy,
        }
    }
}

/// The `umask` call cannot read it without changing it for all threads.
pub(super) fn new_mode(permissions: Option<u32>) -> u32 {
    let status = std::fs::read("/proc/thread-self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let umask =
        status.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok());
    permissions.unwrap_or(0o666) & 0o7777 & !umask.unwrap_or(0o077)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    pub size: u64,
    pub permissions: u32,
    pub modified: SystemTime,
    /// It may change when a file that nobody has open drains.
    pub inode: u64,
    /// The directory lacks this version.
    pub buffered: bool,
    /// Some process has it open to write.
    pub writing: bool,
    /// It has been removed, and lasts while it is open.
    pub unlinked: bool,
}

impl FileInfo {
    pub(super) fn stored(Stamp { inode, attributes }: Stamp) -> Self {
        let span = Duration::from_nanos(attributes.modified.unsigned_abs());
        Self {
            size: attributes.size,
            permissions: attributes.mode,
            modified: if attributes.modified < 0 {
                SystemTime::UNIX_EPOCH - span
            } else {
                SystemTime::UNIX_EPOCH + span
            },
            inode,
            buffered: false,
            writing: false,
            unlinked: false,
        }
    }

    /// `stored` is what the directory has of a plain file.
    pub(super) fn of(state: &FileState, stored: Option<Stamp>) -> Self {
        let attributes = stored.map_or(state.attributes, |stored| stored.attributes);
        Self {
            buffered: state.plain.is_none(),
            writing: state.writing,
            unlinked: state.name.is_unlinked(),
            ..Self::stored(Stamp { inode: state.inode, attributes })
        }
    }
}

/// As the protocol has times.
pub(super) fn nanoseconds(time: SystemTime) -> i64 {
    let count = |span: Duration| i64::try_from(span.as_nanos()).unwrap_or(i64::MAX);
    time.duration_since(SystemTime::UNIX_EPOCH).map_or_else(|before| -count(before.duration()), count)
}

pub(super) fn now() -> i64 {
    nanoseconds(SystemTime::now())
}
