//! Loads libfabric, once.

use std::{
    ffi::{CStr, c_char, c_int},
    io, ptr,
    sync::OnceLock,
};

use crate::abi::{self, Any, Fabric, FabricAttr, Info};

/// Some drivers that libfabric links take these over as they load.
const SIGNALS: [c_int; 6] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGABRT];

type GetInfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const Info, *mut *mut Info) -> c_int;

pub struct Library {
    pub version: u32,
    pub get_info: GetInfo,
    pub copy_info: unsafe extern "C" fn(*const Info) -> *mut Info,
    pub free_info: unsafe extern "C" fn(*mut Info),
    pub fabric: unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fabric, Any) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// Whether this machine has hardware for which loading libfabric is worth its time.
pub fn has_rdma_device() -> bool {
    let has_entries = |folder| std::fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some());
    ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().any(has_entries)
}

pub fn load() -> io::Result<()> {
    Library::get().map(drop)
}

impl Library {
    pub fn get() -> io::Result<&'static Self> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| keeping_signals(Self::load));
        loaded.as_ref().map_err(|cause| io::Error::other(format!("libfabric cannot be loaded: {cause}")))
    }

    fn load() -> Result<Self, String> {
        // SAFETY: each name ends in a NUL, each symbol has the type that it is given, and the library stays loaded.
        unsafe {
            let failure = || CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned();
            let handle = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if handle.is_null() {
                return Err(failure());
            }
            unsafe fn symbol<T: Copy>(handle: Any, name: &CStr) -> Result<T, String> {
                // SAFETY: the caller gives an open handle, and the symbol's type.
                let found: Option<T> =
                    unsafe { std::mem::transmute_copy(&libc::dlsym(handle, name.as_ptr())) };
                found.ok_or_else(|| format!("it lacks {name:?}"))
            }
            let version = symbol::<unsafe extern "C" fn() -> u32>(handle, c"fi_version")?();
            if version < abi::VERSION {
                return Err(format!(
                    "its version is {}.{}, and 1.17 is the oldest that will do",
                    version >> 16,
                    version & 0xffff
                ));
            }
            Ok(Self {
                version,
                get_info: symbol(handle, c"fi_getinfo")?,
                copy_info: symbol(handle, c"fi_dupinfo")?,
                free_info: symbol(handle, c"fi_freeinfo")?,
                fabric: symbol(handle, c"fi_fabric")?,
                describe: symbol(handle, c"fi_strerror")?,
            })
        }
    }

    /// A call's result, which is a negated error code if it failed.
    pub fn check(&self, deed: &str, status: impl TryInto<c_int>) -> io::Result<()> {
        let Some(code) = status.try_into().ok().filter(|&code| code < 0) else { return Ok(()) };
        // SAFETY: the call gives a static string for any code.
        let cause = unsafe { CStr::from_ptr((self.describe)(-code)) }.to_string_lossy();
        Err(io::Error::other(format!("libfabric cannot {deed}: {cause}")))
    }
}

/// Puts the program's signal handlers back after `work`.
pub fn keeping_signals<T>(work: impl FnOnce() -> T) -> T {
    let before = SIGNALS.map(|signal| {
        // SAFETY: all zeros is a `sigaction`, and a null new action changes nothing.
        unsafe {
            let mut action = std::mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        }
    });
    let result = work();
    for (signal, action) in SIGNALS.into_iter().zip(before) {
        // SAFETY: the action is the one that the system gave.
        unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
    }
    result
}
