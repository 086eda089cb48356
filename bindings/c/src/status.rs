//! Turns errors and panics into a status and this thread's last error.

use std::{
    any::Any,
    cell::Cell,
    ffi::{c_char, c_int},
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

use millpond::{ErrorKind, Result};

use crate::args::Text;

const OK: c_int = 0;
const INTERNAL: c_int = 12;
const MESSAGE_BYTES_MAX: usize = 4095;

thread_local! {
    // Neither has a destructor, so both still work in an `atexit` handler.
    static MESSAGE: Cell<[u8; MESSAGE_BYTES_MAX + 1]> = const { Cell::new([0; MESSAGE_BYTES_MAX + 1]) };
    static STEP: Cell<i64> = const { Cell::new(-1) };
}

/// Runs the body of an exported function.
#[inline]
pub fn guard(body: impl FnOnce() -> Result<()>) -> c_int {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => OK,
        Ok(Err(error)) => fail(status_of(error.kind()), error.message(), error.step()),
        Err(payload) => {
            fail(INTERNAL, &format!("a bug in Millpond, please report it: {}", text_of(&*payload)), None)
        }
    }
}

/// Makes a panic on any of our threads one warning. The hook belongs to this library's own copy of
/// Rust's runtime, so other Rust code in the process keeps its own.
pub fn warn_of_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| panic::set_hook(Box::new(|info| millpond_log::warn(info))));
}

fn status_of(kind: ErrorKind) -> c_int {
    match kind {
        ErrorKind::Aborted => 1,
        ErrorKind::Conflict => 2,
        ErrorKind::Exists => 3,
        ErrorKind::NotFound => 4,
        ErrorKind::Full => 5,
        ErrorKind::Timeout => 6,
        ErrorKind::Corrupt => 7,
        ErrorKind::Unavailable => 8,
        ErrorKind::WriterLost => 9,
        ErrorKind::Denied => 10,
        ErrorKind::Invalid => 11,
        _ => INTERNAL,
    }
}

fn text_of(payload: &(dyn Any + Send)) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("a panic")
}

#[cold]
fn fail(status: c_int, message: &str, step: Option<u64>) -> c_int {
    let len = message.floor_char_boundary(MESSAGE_BYTES_MAX);
    let mut bytes = [0; MESSAGE_BYTES_MAX + 1];
    bytes[..len].copy_from_slice(&message.as_bytes()[..len]);
    MESSAGE.set(bytes);
    STEP.set(step.and_then(|step| step.try_into().ok()).unwrap_or(-1));
    status
}

#[unsafe(no_mangle)]
extern "C" fn millpond_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_last_error_step() -> i64 {
    STEP.get()
}

#[unsafe(no_mangle)]
extern "C" fn millpond_fail(status: c_int, message: Text) -> c_int {
    fail(status, &String::from_utf8_lossy(message.bytes().unwrap_or_default()), None)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use millpond_model::error;

    use super::*;

    fn last_error() -> String {
        CStr::from_bytes_until_nul(&MESSAGE.get()).unwrap().to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guard(|| panic!("plain")), INTERNAL);
        assert!(last_error().ends_with("report it: plain"));
        assert_eq!(guard(|| panic!("index {}", std::hint::black_box(7))), INTERNAL);
        assert!(last_error().ends_with("report it: index 7"));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        guard(|| Err(error!(Full, "{}", "é".repeat(MESSAGE_BYTES_MAX)).at_step(3)));
        assert_eq!(last_error(), "é".repeat(MESSAGE_BYTES_MAX / 2));
        assert_eq!(millpond_last_error_step(), 3);
    }
}
