//! `millpond._native`: the Rust API, call for call. The Python half checks and converts arguments, and
//! `_native.pyi` lists what is here.

mod array;
mod call;
mod file;
mod key;
mod read;
mod scan;
mod service;
mod store;
mod table;
mod transaction;
mod write;

#[pyo3::pymodule]
mod _native {
    use std::{ffi::OsString, io::Write};

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        file::File,
        read::{Follower, Step, Variable},
        scan::Scan,
        service::Service,
        store::{Store, Stream},
        table::{Index, Table},
        transaction::Transaction,
        write::{Reserved, Writer},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn element_types() -> Vec<&'static str> {
        millpond::DType::ALL.map(millpond::DType::name).into()
    }

    #[pyfunction]
    fn nonce() -> u64 {
        millpond::nonce()
    }

    #[pyfunction]
    fn main(py: Python<'_>, args: Vec<OsString>, this_command: Vec<OsString>) -> i32 {
        py.detach(|| {
            let status = millpond_cli::main(args, this_command);
            // Only a Rust program flushes at exit. Like it, ignore a reader that has gone.
            let _ = std::io::stdout().flush();
            status
        })
    }
}
