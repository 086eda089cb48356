//! What `run --posix` and `run --log-messages` load into a program.

use std::{fs::File, io::Read};

use super::Report;
use crate::{preload::library, replay::layer};

const INSTALL: &str = "install Millpond again, with `make install` or `pip install`";

/// These are warnings, since a job needs none of it without those flags.
pub fn check(report: &mut Report) {
    for (name, flag) in [(library::POSIX, "--posix"), (library::RANK, "--log-messages")] {
        let mut magic = [0; 4];
        match library::find(name) {
            Err(error) => {
                let cause = error.message().rsplit_once("; ").map_or(error.message(), |parts| parts.0);
                report.warn(format_args!("{flag} cannot work: {cause}"), INSTALL)
            }
            Ok(path)
                if File::open(&path).and_then(|mut file| file.read_exact(&mut magic)).is_err()
                    || magic != *b"\x7fELF" =>
            {
                report.warn(
                    format_args!("{flag} cannot work: {} cannot be read as a library", path.display()),
                    INSTALL,
                )
            }
            Ok(path) => report.ok(format_args!("{flag} has {}", path.display())),
        }
    }
    match layer::compiler(None, &[]) {
        Ok(compiler) => {
            report.ok(format_args!("--log-messages would compile its MPI layer with {}", compiler.display()))
        }
        Err(_) => report
            .warn("--log-messages cannot work: there is no mpicc", "if you use it, load your MPI's module"),
    }
}
