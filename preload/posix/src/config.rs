//! The store and the patterns, from the variables that `millpond run --posix` sets.

use std::{
    env,
    ffi::{CString, OsStr},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::OnceLock,
};

static CONFIG: OnceLock<Config> = OnceLock::new();

pub struct Config {
    /// Absolute, and with no symbolic link in it.
    pub store: PathBuf,
    /// The store's last component, and those of the links to it that are known. A path from outside has one
    /// of them.
    pub gates: Vec<CString>,
    pub include: Patterns,
    pub exclude: Patterns,
    pub whole: Patterns,
    pub lazy: bool,
    /// Under `--log-messages`. A rank that starts again goes on with its files, so its death must take nothing back.
    pub all_grow: bool,
}

/// `None` if the library is to do nothing.
#[inline]
pub fn get() -> Option<&'static Config> {
    CONFIG.get()
}

pub fn load() -> Option<&'static Config> {
    let store: PathBuf =
        Path::new(&env::var_os("MILLPOND_POSIX").filter(|text| !text.is_empty())?).iter().collect();
    if !store.is_absolute() || store.file_name().is_none() {
        millpond_log::warn(format_args!(
            "nothing is buffered: MILLPOND_POSIX is {store:?}, and must be the absolute path of a store \
             other than /"
        ));
        return None;
    }
    let spellings =
        [Some(store.clone()), env::var_os("MILLPOND_POSIX_ALIAS").map(PathBuf::from), as_in_pwd(&store)];
    let mut gates: Vec<_> = spellings
        .iter()
        .flatten()
        .filter_map(|path| CString::new(path.file_name()?.as_bytes()).ok())
        .collect();
    gates.dedup();
    let config = Config {
        store,
        gates,
        include: Patterns::from_variable("MILLPOND_POSIX_INCLUDE"),
        exclude: Patterns::from_variable("MILLPOND_POSIX_EXCLUDE"),
        whole: Patterns::from_variable("MILLPOND_POSIX_WHOLE"),
        lazy: env::var_os("MILLPOND_POSIX_DRAIN").is_some_and(|mode| mode == "lazy"),
        all_grow: env::var_os("MILLPOND_REPLAY_RANK").is_some(),
    };
    Some(CONFIG.get_or_init(|| config))
}

/// The store as the shell spells it, if the working directory is in it.
fn as_in_pwd(store: &Path) -> Option<PathBuf> {
    let depth = env::current_dir().ok()?.strip_prefix(store).ok()?.iter().count();
    Some(Path::new(&env::var_os("PWD")?).ancestors().nth(depth)?.to_owned())
}

impl Config {
    /// Whether a regular file of this name, which is relative to the store, goes through the buffer.
    pub fn buffers(&self, name: &Path) -> bool {
        (self.include.0.is_empty() || self.include.matches(name)) && !self.exclude.matches(name)
    }
}

pub struct Patterns(Vec<CString>);

impl Patterns {
    fn from_variable(variable: &str) -> Self {
        let text = env::var_os(variable).unwrap_or_default();
        let lines = text.as_bytes().split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        Self(lines.filter_map(|line| CString::new(line).ok()).collect())
    }

    /// A pattern with a slash is matched against the path from the store, and any other against each
    /// component. So one that matches a folder matches all in it.
    pub fn matches(&self, name: &Path) -> bool {
        self.0.iter().any(|pattern| {
            let fits = |text: &OsStr| {
                // SAFETY: both end with a NUL.
                CString::new(text.as_bytes())
                    .is_ok_and(|text| unsafe { libc::fnmatch(pattern.as_ptr(), text.as_ptr(), 0) } == 0)
            };
            match pattern.as_bytes().contains(&b'/') {
                true => name.ancestors().any(|path| fits(path.as_os_str())),
                false => name.iter().any(fits),
            }
        })
    }
}
