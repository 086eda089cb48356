use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as a program needs to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The transaction certainly did not commit.
    Aborted,
    /// Something else holds what was asked for.
    Conflict,
    Exists,
    NotFound,
    /// The buffer or the directory has no room.
    Full,
    /// A live peer took too long. The outcome is not known.
    Timeout,
    /// Stored bytes do not match their checksum, or are missing.
    Corrupt,
    /// A server or the directory cannot be reached. The outcome is not known.
    Unavailable,
    /// A followed stream's writers died.
    WriterLost,
    Denied,
    Invalid,
    /// The caller's interrupt check ended a wait.
    Interrupted,
}

/// An error names the thing, the cause and the way out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    step: Option<u64>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), step: None }
    }

    /// An operating system's error, with `doing` (such as `cannot write out/heat`) before its cause.
    pub fn io(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        use io::ErrorKind as Io;
        let cause = cause.into();
        let kind = match cause.kind() {
            Io::StorageFull | Io::QuotaExceeded | Io::FileTooLarge | Io::OutOfMemory => ErrorKind::Full,
            Io::PermissionDenied | Io::ReadOnlyFilesystem => ErrorKind::Denied,
            Io::NotFound => ErrorKind::NotFound,
            Io::AlreadyExists | Io::DirectoryNotEmpty => ErrorKind::Exists,
            Io::NotADirectory | Io::IsADirectory | Io::InvalidInput | Io::InvalidFilename => {
                ErrorKind::Invalid
            }
            _ => ErrorKind::Unavailable,
        };
        let hint = if cause.kind() == Io::FileTooLarge { "; see ulimit -f" } else { "" };
        Self::new(kind, format!("{doing}: {cause}{hint}"))
    }

    /// Marks the error as one about step `number`.
    pub fn at_step(mut self, number: u64) -> Self {
        self.step = Some(number);
        self
    }

    /// Puts `context` before the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Puts the way out after the message.
    pub fn advise(mut self, advice: impl fmt::Display) -> Self {
        self.message = format!("{}; {advice}", self.message);
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// The number of the step that the error is about.
    pub fn step(&self) -> Option<u64> {
        self.step
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] from a kind and a format string: `error!(Invalid, "{name:?} is empty")`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+))
    };
}
