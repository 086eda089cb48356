use serde::{Deserialize, Serialize};

use crate::{Result, bail, error, names};

/// How many of a stream's highest steps are retained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    #[default]
    All,
    Highest(u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DrainMode {
    #[default]
    Eager,
    /// Only when asked, when room is needed, or when the servers stop.
    Lazy,
}

/// A stream's stored options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StreamOptions {
    pub keep: Keep,
    pub drain: DrainMode,
    pub priority: i64,
}

/// The options that a caller gave. An omitted one changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamChange {
    keep: Option<Keep>,
    drain: Option<DrainMode>,
    priority: Option<i64>,
}

impl StreamChange {
    pub fn keep(self, keep: Keep) -> Self {
        Self { keep: Some(keep), ..self }
    }

    pub fn drain(self, drain: DrainMode) -> Self {
        Self { drain: Some(drain), ..self }
    }

    pub fn priority(self, priority: i64) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Sets one option from text: `keep` (a number or `all`), `drain` (`eager` or `lazy`) or `priority`.
    pub fn set(self, name: &str, value: &str) -> Result<Self> {
        let bad = |expected| error!(Invalid, "{name}={:?} is not {expected}", names::shorten(value));
        Ok(match (name, value.trim().to_lowercase().as_str()) {
            ("keep", "all") => self.keep(Keep::All),
            ("keep", count) => {
                self.keep(Keep::Highest(count.parse().map_err(|_| bad("a count of steps or \"all\""))?))
            }
            ("drain", "eager") => self.drain(DrainMode::Eager),
            ("drain", "lazy") => self.drain(DrainMode::Lazy),
            ("drain", _) => return Err(bad("\"eager\" or \"lazy\"")),
            ("priority", number) => self.priority(number.parse().map_err(|_| bad("an integer"))?),
            _ => bail!(
                Invalid,
                "{name:?} is not a stream option{}",
                names::suggest(name, &["keep", "drain", "priority"])
            ),
        })
    }

    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        if self.keep == Some(Keep::Highest(0)) {
            bail!(Invalid, "keep=0 would drop every step; give 1 or more, or \"all\"");
        }
        Ok(())
    }

    #[doc(hidden)]
    pub fn applied_to(&self, options: StreamOptions) -> StreamOptions {
        StreamOptions {
            keep: self.keep.unwrap_or(options.keep),
            drain: self.drain.unwrap_or(options.drain),
            priority: self.priority.unwrap_or(options.priority),
        }
    }
}
