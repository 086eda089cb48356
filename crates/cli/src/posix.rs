//! `run --posix`: the environment in which a program's files go through the buffer.

use std::{
    env,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use millpond::{Result, admin};

use crate::{
    args::{Posix, Target},
    output,
    preload::{self, Variables, library, linking},
};

/// Makes the store if need be, and adds to the program's environment.
pub fn prepare(store: &Target, posix: &Posix, command: &[OsString], variables: &mut Variables) -> Result<()> {
    let installed = library::find(library::POSIX)?;
    let root = admin::create(&store.dir)?;
    let library = library::for_all_nodes(&installed, &root)?;
    for program in linking::static_programs(command) {
        output::note(format_args!(
            "warning: {} is statically linked, so it bypasses the buffer and sees only what has drained",
            program.display()
        ));
    }
    preload::preload(&library, variables);
    variables.extend(alias(&store.dir, &root).map(|alias| ("MILLPOND_POSIX_ALIAS".into(), alias.into())));
    variables.insert("MILLPOND_POSIX".into(), root.into());
    let lists = [("INCLUDE", &posix.include), ("EXCLUDE", &posix.exclude), ("WHOLE", &posix.whole)];
    for (name, patterns) in lists.into_iter().filter(|(_, patterns)| !patterns.is_empty()) {
        variables.insert(format!("MILLPOND_POSIX_{name}"), patterns.join(OsStr::new("\n")));
    }
    variables.extend(posix.drain.iter().map(|mode| ("MILLPOND_POSIX_DRAIN".into(), mode.into())));
    Ok(())
}

/// The store as the user spells it, if that is by a symbolic link. The library knows paths into it by that name too.
fn alias(dir: &Path, root: &Path) -> Option<PathBuf> {
    let by_shell = env::var_os("PWD").map(|folder| Path::new(&folder).join(dir));
    let mut spellings = by_shell.into_iter().chain(std::path::absolute(dir));
    spellings.find(|path| path != root && path.canonicalize().is_ok_and(|real| real == root))
}

/// How often a file has been opened to write, if the store's root says.
pub fn files_written(store: &Target) -> Option<u64> {
    store.servers().iter().find(|server| server.root).map(|root| root.files_written)
}

pub fn warn_if_unused(store: &Target, written_before: Option<u64>) {
    if written_before.is_some() && files_written(store) == written_before {
        output::note(format_args!(
            "warning: nothing was buffered: the program wrote no file under {} through the C library, or none \
             that the patterns let in",
            store.dir.display()
        ));
    }
}
