//! Questions about a file.

use std::{
    ffi::{CString, c_char, c_int, c_long, c_uint},
    os::unix::ffi::{OsStrExt, OsStringExt},
};

use libc::{AT_EMPTY_PATH, PATH_MAX, R_OK, W_OK, X_OK};
use rustix::process::{geteuid, getuid};

use crate::{
    argument::{Pointer, Text},
    config,
    hook::{Answer, Errno, Outcome, checked},
    name::Name,
    place::Place,
    status::{self, Status},
    table::on_file,
};

type Out = Pointer<libc::stat>;

hooks! {
    fn stat | stat64 (path: Text, out: Out) -> c_int as real {
        status::of_place(Place::of(path), out, real)
    }
    fn lstat | lstat64 (path: Text, out: Out) -> c_int as real {
        status::of_place(Place::link(path), out, real)
    }
    fn fstat | fstat64 (fd: c_int, out: Out) -> c_int as real {
        status::of_descriptor(fd, out, real)
    }
    fn fstatat | fstatat64 (folder: c_int, path: Text, out: Out, flags: c_int) -> c_int as real {
        status_at(folder, path, flags, out, real)
    }
    fn statx(
        folder: c_int, path: Text, flags: c_int, mask: c_uint, out: Pointer<libc::statx>,
    ) -> c_int as real {
        status_at(folder, path, flags, out, real)
    }

    // What programs call that were built before glibc 2.33. On these architectures all versions have one
    // layout.
    fn __xstat | __xstat64 (version: c_int, path: Text, out: Out) -> c_int as real {
        status::of_place(Place::of(path), out, real)
    }
    fn __lxstat | __lxstat64 (version: c_int, path: Text, out: Out) -> c_int as real {
        status::of_place(Place::link(path), out, real)
    }
    fn __fxstat | __fxstat64 (version: c_int, fd: c_int, out: Out) -> c_int as real {
        status::of_descriptor(fd, out, real)
    }
    fn __fxstatat | __fxstatat64 (
        version: c_int, folder: c_int, path: Text, out: Out, flags: c_int,
    ) -> c_int as real {
        status_at(folder, path, flags, out, real)
    }

    fn access(path: Text, wanted: c_int) -> c_int {
        permits(Place::of(path), wanted, 0)
    }
    fn eaccess | euidaccess (path: Text, wanted: c_int) -> c_int {
        permits(Place::of(path), wanted, libc::AT_EACCESS)
    }
    fn faccessat(folder: c_int, path: Text, wanted: c_int, flags: c_int) -> c_int {
        permits(Place::at(folder, path, flags), wanted, flags)
    }

    fn readlink(path: Text, out: Pointer<u8>, len: usize) -> isize {
        no_link(Place::link(path))
    }
    fn readlinkat(folder: c_int, path: Text, out: Pointer<u8>, len: usize) -> isize {
        no_link(Place::link_at(folder, path))
    }
    fn __readlink_chk(path: Text, out: Pointer<u8>, len: usize, room: usize) -> isize {
        no_link(Place::link(path))
    }
    fn __readlinkat_chk(folder: c_int, path: Text, out: Pointer<u8>, len: usize, room: usize) -> isize {
        no_link(Place::link_at(folder, path))
    }

    fn realpath(path: Text, out: Pointer<u8>) -> *mut c_char {
        Place::of(path).on_buffered(|name, _| resolved(name, out))
    }
    fn __realpath_chk(path: Text, out: Pointer<u8>, room: usize) -> *mut c_char {
        (room >= PATH_MAX as usize).then(|| realpath(path, out))
    }
    fn canonicalize_file_name(path: Text) -> *mut c_char {
        Place::of(path).on_buffered(|name, _| resolved(name, Pointer::NULL))
    }

    // A buffered file is on the file system that it will drain to.
    fn statfs | statfs64 (path: Text, out: Pointer<libc::statfs>) -> c_int {
        Place::of(path).on_buffered(|_, _| of_store(|store| statfs(store, out)))
    }
    fn fstatfs | fstatfs64 (fd: c_int, out: Pointer<libc::statfs>) -> c_int {
        on_file(fd, |_| of_store(|store| statfs(store, out)))
    }
    fn statvfs | statvfs64 (path: Text, out: Pointer<libc::statvfs>) -> c_int {
        Place::of(path).on_buffered(|_, _| of_store(|store| statvfs(store, out)))
    }
    fn fstatvfs | fstatvfs64 (fd: c_int, out: Pointer<libc::statvfs>) -> c_int {
        on_file(fd, |_| of_store(|store| statvfs(store, out)))
    }
    fn pathconf(path: Text, limit: c_int) -> c_long {
        Place::of(path).on_buffered(|_, _| of_store(|store| pathconf(store, limit)))
    }
    fn fpathconf(fd: c_int, limit: c_int) -> c_long {
        on_file(fd, |_| of_store(|store| pathconf(store, limit)))
    }
}

#[inline]
pub fn status_at<S: Status>(
    folder: c_int,
    path: Text,
    flags: c_int,
    out: Pointer<S>,
    real: impl FnOnce() -> c_int,
) -> Option<c_int> {
    if flags & AT_EMPTY_PATH != 0 && path.first() == 0 {
        status::of_descriptor(folder, out, real)
    } else {
        status::of_place(Place::at(folder, path, flags), out, real)
    }
}

#[inline]
fn permits(place: Place, wanted: c_int, flags: c_int) -> Option<c_int> {
    place.on_buffered(|_, info| {
        if wanted & !(R_OK | W_OK | X_OK) != 0 {
            return Err(Errno::INVAL);
        }
        let user = if flags & libc::AT_EACCESS != 0 { geteuid() } else { getuid() };
        let granted = match user.is_root() {
            true => R_OK | W_OK | if info.permissions & 0o111 != 0 { X_OK } else { 0 },
            false => (info.permissions >> 6) as c_int,
        };
        if wanted & !granted == 0 { Ok(Some(0)) } else { Err(Errno::ACCESS) }
    })
}

#[inline]
fn no_link(place: Place) -> Option<isize> {
    place.on_buffered(|_, _| Err(Errno::INVAL))
}

/// `out` is null, or has room for `PATH_MAX` bytes.
fn resolved(name: &Name, out: Pointer<u8>) -> Outcome<*mut c_char> {
    let path = CString::new(name.absolute().into_os_string().into_vec()).map_err(|_| Errno::INVAL)?;
    if path.count_bytes() >= PATH_MAX as usize {
        return Err(Errno::NAMETOOLONG);
    }
    // SAFETY: it is a string, and fits.
    checked(unsafe {
        if out.is_null() {
            libc::strdup(path.as_ptr())
        } else {
            libc::strcpy(out.raw().cast(), path.as_ptr())
        }
    })
    .map(Some)
}

fn of_store<T: Answer + PartialEq>(call: impl FnOnce(Text) -> T) -> Outcome<T> {
    let store = config::get().and_then(|config| CString::new(config.store.as_os_str().as_bytes()).ok());
    store.map(|store| checked(call(Text::of(&store)))).transpose()
}
