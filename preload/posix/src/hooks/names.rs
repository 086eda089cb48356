//! Making, renaming and removing names.

use std::ffi::{CString, c_int, c_uint};

use libc::{AT_FDCWD, dev_t, mode_t};

use crate::{
    agent,
    argument::{Pointer, Text},
    direct, handover,
    hook::{self, Errno, Outcome, Result, checked},
    name::{Name, Real},
    place::Place,
};

hooks! {
    fn rename(from: Text, to: Text) -> c_int as real {
        rename_at((AT_FDCWD, from), (AT_FDCWD, to), 0, real)
    }
    fn renameat(from_folder: c_int, from: Text, to_folder: c_int, to: Text) -> c_int as real {
        rename_at((from_folder, from), (to_folder, to), 0, real)
    }
    fn renameat2(from_folder: c_int, from: Text, to_folder: c_int, to: Text, flags: c_uint) -> c_int as real {
        rename_at((from_folder, from), (to_folder, to), flags, real)
    }

    fn unlink(path: Text) -> c_int {
        Place::entry(AT_FDCWD, path).on_name(remove_file)
    }
    fn rmdir(path: Text) -> c_int {
        Place::entry(AT_FDCWD, path).on_name(remove_folder)
    }
    fn unlinkat(folder: c_int, path: Text, flags: c_int) -> c_int {
        match flags {
            0 => Place::entry(folder, path).on_name(remove_file),
            libc::AT_REMOVEDIR => Place::entry(folder, path).on_name(remove_folder),
            _ => None,
        }
    }
    fn remove(path: Text) -> c_int {
        Place::entry(AT_FDCWD, path).on_name(|name| match name.real {
            Real::Folder => remove_folder(name),
            _ => remove_file(name),
        })
    }

    fn mkdir | mkfifo (path: Text, mode: mode_t) -> c_int {
        before_making(AT_FDCWD, path)
    }
    fn mkdirat | mkfifoat (folder: c_int, path: Text, mode: mode_t) -> c_int {
        before_making(folder, path)
    }
    fn mknod(path: Text, mode: mode_t, device: dev_t) -> c_int {
        before_making(AT_FDCWD, path)
    }
    fn mknodat(folder: c_int, path: Text, mode: mode_t, device: dev_t) -> c_int {
        before_making(folder, path)
    }
    fn __xmknod(version: c_int, path: Text, mode: mode_t, device: Pointer<dev_t>) -> c_int {
        before_making(AT_FDCWD, path)
    }
    fn __xmknodat(version: c_int, folder: c_int, path: Text, mode: mode_t, device: Pointer<dev_t>) -> c_int {
        before_making(folder, path)
    }
    fn symlink(target: Text, path: Text) -> c_int {
        before_making(AT_FDCWD, path)
    }
    fn symlinkat(target: Text, folder: c_int, path: Text) -> c_int {
        before_making(folder, path)
    }
    fn link(from: Text, to: Text) -> c_int {
        before_linking(AT_FDCWD, from, AT_FDCWD, to, 0)
    }
    fn linkat(from_folder: c_int, from: Text, to_folder: c_int, to: Text, flags: c_int) -> c_int {
        before_linking(from_folder, from, to_folder, to, flags)
    }
    fn inotify_add_watch(fd: c_int, path: Text, mask: u32) -> c_int {
        handover::before_lookup(Place::of(path))
    }
}

fn before_making(folder: c_int, path: Text) -> Option<c_int> {
    if !Place::link_at(folder, path).may_be_ours() {
        return None;
    }
    hook::serve(|| {
        // Here a last slash does not ask for a folder that exists.
        let end = path.bytes().iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1);
        let bare = CString::new(&path.bytes()[..end]).map_err(|_| Errno::INVAL)?;
        let name = Place::link_at(folder, Text::of(&bare)).find()?;
        name.map_or(Ok(()), |name| name.vacate(Errno::EXIST)).map(|()| None)
    })
}

fn before_linking(from_folder: c_int, from: Text, to_folder: c_int, to: Text, flags: c_int) -> Option<c_int> {
    let failure = match flags {
        _ if from.first() == 0 => handover::before_use(from_folder),
        _ if flags & libc::AT_SYMLINK_FOLLOW != 0 => handover::before_lookup(Place::at(from_folder, from, 0)),
        _ => handover::before_lookup(Place::link_at(from_folder, from)),
    };
    failure.or_else(|| handover::before_lookup(Place::link_at(to_folder, to)))
}

fn remove_file(name: &Name) -> Outcome<c_int> {
    let is_ours = name.is_bufferable && !direct::is_in_use(name)?;
    Ok((is_ours && agent::call(|overlay| overlay.remove(&name.path))?).then_some(0))
}

fn remove_folder(name: &Name) -> Outcome<c_int> {
    if name.real != Real::Folder {
        return name.buffered()?.map_or(Ok(None), |_| Err(Errno::NOTDIR));
    }
    if holds_buffered_files(name)? { Err(Errno::NOTEMPTY) } else { name.settle().map(|()| None) }
}

fn holds_buffered_files(folder: &Name) -> Result<bool> {
    Ok(agent::call(|overlay| overlay.list(&folder.path))?.iter().any(|(_, info)| info.is_some()))
}

#[inline]
pub fn rename_at(
    from: (c_int, Text),
    to: (c_int, Text),
    flags: c_uint,
    real: impl FnOnce() -> c_int,
) -> Option<c_int> {
    let [from, to] = [from, to].map(|(folder, path)| Place::entry(folder, path));
    if !from.may_be_ours() && !to.may_be_ours() {
        return None;
    }
    hook::serve(|| {
        let (from, to) = (from.find_for_kernel()?, to.find_for_kernel()?);
        if let (Some(from), Some(to), 0 | libc::RENAME_NOREPLACE) = (&from, &to, flags)
            && from.is_bufferable
            && to.is_bufferable
            && !direct::is_in_use(from)?
            && !direct::is_in_use(to)?
        {
            let renamed = agent::call(|overlay| overlay.rename(&from.path, &to.path, flags == 0))?;
            return Ok(renamed.then_some(0));
        }
        // `mv FILE FOLDER` tries this first, which must not drain either.
        if flags == libc::RENAME_NOREPLACE && to.as_ref().is_some_and(|to| to.real == Real::Folder) {
            return match &from {
                Some(from) if from.buffered()?.is_some() => Err(Errno::EXIST),
                _ => Ok(None),
            };
        }
        rename_in_directory(from.as_ref(), to.as_ref(), flags, real)
    })
}

/// Of folders, links and special files, and into or out of what is buffered. `None` is a name outside the
/// store.
fn rename_in_directory(
    from: Option<&Name>,
    to: Option<&Name>,
    flags: c_uint,
    real: impl FnOnce() -> c_int,
) -> Outcome<c_int> {
    let follows = to.is_some() && flags & libc::RENAME_EXCHANGE == 0;
    match from {
        // The buffer follows the files that are still open in it.
        Some(from) if from.real == Real::Folder && follows => from.settle()?,
        Some(from) => handover::tree(from)?,
        None => {}
    }
    to.map_or(Ok(()), handover::tree)?;
    checked(real())?;
    if let (Some(from), Some(to)) = (from, to)
        && from.real == Real::Folder
        && follows
    {
        agent::call(|overlay| overlay.folder_moved(&from.path, &to.path))?;
    }
    Ok(Some(0))
}
