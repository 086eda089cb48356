//! Crossing from Python into the library: the GIL, signals and errors.

use std::{cell::RefCell, ops::Deref, time::Duration};

use pyo3::prelude::*;

thread_local! {
    /// What a signal handler raised while this thread was inside the library.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// The library's interrupt check: runs Python's signal handlers, and tells whether one raised.
pub fn interrupted() -> bool {
    if RAISED.with_borrow(Option::is_some) {
        return true;
    }
    // A handler may itself call the library, so no borrow is held while it runs.
    let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) else { return false };
    RAISED.set(Some(raised));
    true
}

/// Runs `f` without the GIL. What a signal handler raised meanwhile comes before its result.
pub fn blocking<T: Send>(py: Python<'_>, f: impl FnOnce() -> millpond::Result<T> + Send) -> PyResult<T> {
    let result = py.detach(f);
    match RAISED.take() {
        Some(raised) => Err(raised),
        None => result.map_err(exception),
    }
}

/// Runs `f`, which has nothing to report, without the GIL.
pub fn quietly(py: Python<'_>, f: impl FnOnce() + Send) -> PyResult<()> {
    blocking(py, || {
        f();
        Ok(())
    })
}

/// The `millpond.Error` for an error of the library.
pub fn exception(error: millpond::Error) -> PyErr {
    Python::attach(|py| {
        let parts = (format!("{:?}", error.kind()), error.message(), error.step());
        let made = py.import("millpond._errors").and_then(|errors| errors.call_method1("from_native", parts));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn duration(text: Option<&str>) -> millpond::Result<Option<Duration>> {
    text.map(millpond::admin::units::parse_duration).transpose().map_err(|error| error.context("timeout"))
}

/// A handle that is dropped without the GIL, because dropping a store's last one closes and drains it.
pub struct Handle<T: Send>(Option<T>);

impl<T: Send> From<T> for Handle<T> {
    fn from(handle: T) -> Self {
        Self(Some(handle))
    }
}

impl<T: Send> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only drop takes the handle")
    }
}

impl<T: Send> Drop for Handle<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| {
            let handle = self.0.take();
            // Python may be unwinding, and signal handlers must not run with that exception set.
            let unwinding = PyErr::take(py);
            if let Err(raised) = quietly(py, || drop(handle)) {
                raised.write_unraisable(py, None);
            }
            if let Some(unwinding) = unwinding {
                unwinding.restore(py);
            }
        });
    }
}
