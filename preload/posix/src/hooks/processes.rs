//! Running other programs, loading libraries, and ending.

use std::ffi::{CString, c_int, c_void};

use libc::mode_t;

use crate::{
    agent, argument::Text, config, description::Description, handover, hook, life, place::Place, table,
};

type Opaque = *mut c_void;

hooks! {
    // A child that shared our memory would change the parent's table, and use its agents.
    fn vfork | __vfork () -> c_int {
        // SAFETY: whatever is allowed after `vfork` is allowed after `fork`.
        Some(unsafe { libc::fork() })
    }
    fn _exit | _Exit (status: c_int) -> () {
        if status == 0 {
            life::end();
        }
        None
    }

    fn posix_spawn_file_actions_adddup2(actions: Opaque, old: c_int, new: c_int) -> c_int {
        hook::as_number(|| handover::before_use(old))
    }
    fn posix_spawn_file_actions_addopen(
        actions: Opaque, fd: c_int, path: Text, flags: c_int, mode: mode_t,
    ) -> c_int {
        drain(Place::of(path));
        None
    }
}

detours! {
    fn execv | execve | execl | execle (path: Text) {
        drain(Place::of(path));
        before_exec()
    }
    fn execvp | execvpe | execlp (name: Text) {
        drain_from_path(name);
        before_exec()
    }
    fn fexecve(fd: c_int) {
        handover::try_before_use(fd);
        before_exec()
    }
    fn execveat(folder: c_int, path: Text) {
        handover::try_before_use(folder);
        drain(Place::at(folder, path, 0));
        before_exec()
    }
    fn posix_spawn(_pid: Opaque, path: Text) {
        drain(Place::of(path));
        before_spawn()
    }
    fn posix_spawnp(_pid: Opaque, name: Text) {
        drain_from_path(name);
        before_spawn()
    }
    fn system | popen () {
        before_spawn()
    }
    fn dlopen(path: Text) {
        drain_library(path)
    }
    fn dlmopen(_namespace: isize, path: Text) {
        drain_library(path)
    }
}

/// A failure is left for libc's call to find.
fn drain(place: Place) {
    if place.may_be_ours() {
        hook::aside(|| handover::path(place));
    }
}

fn drain_library(path: Text) {
    if path.contains(c"/") {
        drain(Place::of(path));
    }
}

/// Each file that a search of PATH may find.
fn drain_from_path(name: Text) {
    if name.contains(c"/") || config::get().is_none() {
        return drain(Place::of(name));
    }
    hook::aside(|| {
        // SAFETY: the name is a string, and the result null or another. libc is about to read it too.
        let path = unsafe { Text::from_raw(libc::getenv(c"PATH".as_ptr())) };
        for folder in path.bytes().split(|&byte| byte == b':') {
            let slash: &[u8] = if folder.is_empty() { b"" } else { b"/" };
            if let Ok(candidate) = CString::new([folder, slash, name.bytes()].concat()) {
                let _ = handover::path(Place::of(Text::of(&candidate)));
            }
        }
        Ok(())
    });
}

/// Files that are open to write must end cleanly if it succeeds, and stay open if it fails. Real ones do
/// both.
fn before_exec() {
    hook::aside(|| {
        handover::each(|fd, description| description.writes() || is_inherited(fd, description))?;
        if table::any_served() { Ok(()) } else { agent::leave() }
    });
}

fn before_spawn() {
    if table::any_served() {
        hook::aside(|| handover::each(is_inherited).and(handover::publish()));
    }
}

fn is_inherited(fd: c_int, _: &Description) -> bool {
    !handover::closes_on_exec(fd)
}
