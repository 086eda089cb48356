//! Reading folders, and the working directory.

use std::{
    ffi::{c_char, c_int, c_long, c_void},
    ptr,
};

use libc::{DIR, dirent64};

use super::{open::try_open, stat};
use crate::{
    argument::{Pointer, Text},
    config, handover,
    hook::{self, Errno},
    listing::{self, on_folder},
    place::Place,
    table::{self, Kind},
    working::WORKING,
};

const FTW_CHDIR: c_int = 4;
const FTS_NOCHDIR: c_int = 4;
const GLOB_ALTDIRFUNC: c_int = 1 << 9;

/// Null, or an open `DIR`. libc's stays beneath a listing, and owns the descriptor.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Folder(*mut DIR);

impl hook::Answer for Folder {
    const FAILURE: Self = Self(ptr::null_mut());
}

impl Folder {
    #[inline]
    fn fd(self) -> c_int {
        // SAFETY: it is open.
        if self.0.is_null() { -1 } else { unsafe { libc::dirfd(self.0) } }
    }
}

type Entries = Pointer<*mut *mut dirent64>;
type Filter = Option<extern "C-unwind" fn(*const dirent64) -> c_int>;
type Order = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;
type Opaque = *mut c_void;

/// `glob_t`.
#[repr(C)]
pub struct Glob {
    results: [usize; 3],
    flags: c_int,
    functions: [*const (); 5],
}

hooks! {
    fn opendir(path: Text) -> Folder as real {
        let mut kind = Kind::Outside;
        // With O_DIRECTORY only a failure is served.
        let refused = try_open(libc::AT_FDCWD, path, libc::O_DIRECTORY, 0, &mut kind).is_some();
        let folder = if refused { Folder(ptr::null_mut()) } else { real() };
        table::note(folder.fd(), kind);
        Some(folder)
    }
    fn fdopendir(fd: c_int) -> Folder {
        table::on_file(fd, |_| Err(Errno::NOTDIR))
    }
    fn closedir(folder: Folder) -> c_int {
        table::note(folder.fd(), Kind::Unknown);
        None
    }
    fn readdir | readdir64 (folder: Folder) -> *mut dirent64 {
        on_folder(folder.fd(), |listing| Ok(listing.advance().map_or(ptr::null_mut(), ptr::from_mut)))
    }
    fn readdir_r | readdir64_r (folder: Folder, entry: Pointer<u8>, result: Pointer<*mut u8>) -> c_int {
        hook::as_number(|| on_folder(folder.fd(), |listing| {
            let Some(next) = listing.advance() else { return result.set(ptr::null_mut()).map(|()| 0) };
            // SAFETY: the caller gives room for an entry up to the end of its name.
            unsafe {
                let len = std::mem::offset_of!(dirent64, d_name) + libc::strlen(next.d_name.as_ptr()) + 1;
                ptr::copy_nonoverlapping(ptr::from_ref(next).cast(), entry.raw(), len);
            }
            result.set(entry.raw()).map(|()| 0)
        }))
    }
    fn getdents64(fd: c_int, out: Pointer<u8>, len: usize) -> isize {
        read_entries(fd, out, len)
    }
    fn rewinddir(folder: Folder) -> () {
        seek(folder, 0, libc::SEEK_SET);
        None
    }
    fn seekdir(folder: Folder, offset: c_long) -> () {
        on_folder(folder.fd(), |listing| {
            listing.next = offset as usize;
            Ok(())
        })
    }
    fn telldir(folder: Folder) -> c_long {
        seek(folder, 0, libc::SEEK_CUR)
    }

    fn scandir | scandir64 (path: Text, out: Entries, filter: Filter, order: Order) -> c_int {
        scan(libc::AT_FDCWD, path, out, filter, order)
    }
    fn scandirat | scandirat64 (
        folder: c_int, path: Text, out: Entries, filter: Filter, order: Order,
    ) -> c_int {
        scan(folder, path, out, filter, order)
    }
    fn glob | glob64 (pattern: Text, flags: c_int, on_error: Opaque, out: *mut Glob) -> c_int {
        (flags & GLOB_ALTDIRFUNC == 0 && !out.is_null() && config::get().is_some()).then(|| {
            let functions = [closedir as _, readdir as _, opendir as _, stat::lstat as _, stat::stat as _];
            // SAFETY: it points to a `glob_t`, whose last fields are these functions in this order.
            unsafe { (*out).functions = functions };
            let answer = glob(pattern, flags | GLOB_ALTDIRFUNC, on_error, out);
            // SAFETY: as above.
            unsafe { (*out).flags &= !GLOB_ALTDIRFUNC };
            answer
        })
    }

    // libc walks these trees past the hooks.
    fn ftw | ftw64 (path: Text, visit: Opaque, descriptors: c_int) -> c_int {
        before_walking(path, false)
    }
    fn nftw | nftw64 (path: Text, visit: Opaque, descriptors: c_int, flags: c_int) -> c_int {
        before_walking(path, flags & FTW_CHDIR != 0)
    }
    fn fts_open | fts64_open (paths: *const *const c_char, options: c_int, order: Opaque) -> Opaque {
        // SAFETY: it is an array of strings that ends with a null pointer.
        let paths = (0..).map(|index| unsafe { Text::from_raw(*paths.add(index)) });
        let moves = options & FTS_NOCHDIR == 0;
        paths.take_while(|path| !path.is_null()).find_map(|path| before_walking(path, moves))
    }

    fn chdir(path: Text) -> c_int as real {
        Place::of(path).on_buffered(|_, _| Err(Errno::NOTDIR)).or_else(|| moving(real))
    }
    fn fchdir(fd: c_int) -> c_int as real {
        moving(real)
    }
}

pub fn read_entries(fd: c_int, out: Pointer<u8>, len: usize) -> Option<isize> {
    // SAFETY: the length came with the pointer.
    on_folder(fd, |listing| listing.fill(unsafe { out.room(len) }?).map(|used| used as isize))
}

fn moving(real: impl FnOnce() -> c_int) -> Option<c_int> {
    let answer = real();
    WORKING.moved();
    Some(answer)
}

fn seek(folder: Folder, offset: i64, whence: c_int) -> Option<i64> {
    (table::kind(folder.fd()) == Kind::Within)
        .then(|| hook::serve(|| listing::seek(folder.fd(), offset, whence)))?
}

fn before_walking<T: hook::Answer>(path: Text, moves: bool) -> Option<T> {
    if moves {
        WORKING.lose_track();
    }
    hook::serve(|| Place::of(path).find_tree()?.map_or(Ok(()), |top| handover::tree(&top)).map(|()| None))
}

fn scan(folder: c_int, path: Text, out: Entries, filter: Filter, order: Order) -> Option<c_int> {
    if !Place::at(folder, path, 0).may_be_ours() || hook::is_ours() {
        return None;
    }
    let fd = super::open::openat(folder, path, libc::O_RDONLY | libc::O_DIRECTORY | libc::O_CLOEXEC, 0);
    let folder = if fd < 0 { return Some(-1) } else { fdopendir(fd) };
    let (before, mut chosen) = (hook::errno(), Vec::new());
    // SAFETY: each entry is copied by its own length into memory from `malloc`, as is the array, and the
    // program frees them. `order` compares two of the array's items.
    unsafe {
        let mut error = loop {
            hook::set_errno(0);
            let entry = if folder.0.is_null() { break libc::ENOMEM } else { readdir(folder) };
            if entry.is_null() {
                break hook::errno();
            }
            if filter.is_none_or(|filter| filter(entry) != 0) {
                let (len, copy) = ((*entry).d_reclen.into(), libc::malloc((*entry).d_reclen.into()));
                if copy.is_null() {
                    break libc::ENOMEM;
                }
                chosen.push(libc::memcpy(copy, entry.cast(), len));
            }
        };
        _ = if folder.0.is_null() { libc::close(fd) } else { closedir(folder) };
        let array = if error == 0 { libc::malloc(size_of_val(&chosen[..]).max(1)) } else { ptr::null_mut() };
        if array.is_null() {
            error = if error == 0 { libc::ENOMEM } else { error };
            chosen.into_iter().for_each(|entry| libc::free(entry));
            return Some(hook::fail(Errno::from_raw_os_error(error)));
        }
        libc::memcpy(array, chosen.as_ptr().cast(), size_of_val(&chosen[..]));
        if order.is_some() {
            libc::qsort(array, chosen.len(), size_of::<Opaque>(), order);
        }
        hook::set_errno(before);
        Some(out.set(array.cast()).map_or_else(hook::fail, |()| chosen.len() as c_int))
    }
}
