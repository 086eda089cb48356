//! A `FILE` on a served descriptor. libc's own would make system calls past the hooks, so ours are
//! `fopencookie`'s.

use std::{
    ffi::{c_char, c_int, c_void},
    ptr,
};

use libc::FILE;

use crate::{
    argument::Text,
    handover,
    hook::{self, Errno, Outcome, Result},
    table,
};

const BUFFER_BYTES: usize = 64 << 10;
/// `_IO_USER_BUF`: libc does not free the buffer.
const FOREIGN_BUFFER: c_int = 1;
/// What `fopencookie` leaves in `wide`, by glibc's version.
const NO_WIDE_STATE: [usize; 2] = [0, usize::MAX];

/// glibc's `struct _IO_FILE` and the table behind it. Programs are compiled against it, so it cannot change.
#[repr(C)]
struct Layout {
    flags: c_int,
    pointers: [usize; 13],
    fd: c_int,
    before_wide: [c_int; 11],
    wide: usize,
    after_wide: [usize; 3],
    orientation: c_int,
    unused: [c_int; 5],
    functions: usize,
}
const _: () =
    assert!(std::mem::offset_of!(Layout, fd) == 112 && std::mem::offset_of!(Layout, functions) == 216);

#[repr(C)]
struct Functions {
    read: unsafe extern "C-unwind" fn(usize, *mut c_void, usize) -> isize,
    write: unsafe extern "C-unwind" fn(usize, *const c_char, usize) -> isize,
    seek: unsafe extern "C" fn(usize, *mut i64, c_int) -> c_int,
    close: extern "C" fn(usize) -> c_int,
}

unsafe extern "C" {
    fn fopencookie(cookie: usize, mode: Text, functions: Functions) -> Stream;
}

/// Null, or an open `FILE`. As with the types in [`argument`](crate::argument), the caller has promised that.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Stream(*mut Layout);

impl hook::Answer for Stream {
    const FAILURE: Self = Self(ptr::null_mut());
}

impl Stream {
    /// The stream owns the descriptor, which may be handed over beneath it.
    pub fn open(fd: c_int, mode: Text) -> Result<Self> {
        // `fopencookie` knows a plus only in the second or third place.
        let plus = if mode.bytes().contains(&b'+') { b'+' } else { 0 };
        let mode = [mode.first(), plus, 0];
        // SAFETY: the mode is a string, the functions take a descriptor as their cookie, and the stream is
        // glibc's.
        let stream = unsafe {
            let stream = hook::checked(fopencookie(
                fd as usize,
                Text::from_raw(mode.as_ptr().cast()),
                Functions { read, write, seek, close },
            ))?;
            // For `fileno`: libstdc++ does all its work on that.
            (*stream.0).fd = fd;
            let buffer = libc::malloc(BUFFER_BYTES);
            if !buffer.is_null()
                && libc::setvbuf(stream.raw(), buffer.cast(), libc::_IOFBF, BUFFER_BYTES) == 0
            {
                (*stream.0).flags &= !FOREIGN_BUFFER;
            }
            stream
        };
        table::lock().streams.insert(stream.0 as usize);
        Ok(stream)
    }

    fn raw(self) -> *mut FILE {
        self.0.cast()
    }

    /// Negative if it has none.
    #[inline]
    pub fn fd(self) -> c_int {
        // SAFETY: it is a stream.
        if self.0.is_null() { -1 } else { unsafe { (*self.0).fd } }
    }

    /// Whether it is one of ours, found without a lock. Other streams with no wide state have no descriptor.
    #[inline]
    pub fn is_ours(self) -> bool {
        // SAFETY: it is a stream.
        self.fd() >= 0 && NO_WIDE_STATE.contains(&unsafe { (*self.0).wide })
    }

    /// Before it is closed.
    pub fn forget(self) {
        table::lock().streams.remove(&(self.0 as usize));
    }

    /// Hands its file over and makes it an ordinary stream, for what a cookie's cannot do. `Some` only if
    /// that fails.
    pub fn make_real<T: hook::Answer>(self) -> Option<T> {
        if !self.is_ours() {
            return None;
        }
        // SAFETY: it is a stream.
        unsafe { libc::fflush(self.raw()) };
        hook::serve(|| handover::descriptor(self.fd()).and_then(|()| self.convert()))
    }

    /// The same for a stream that has been flushed, and whose descriptor is no longer served.
    pub fn convert<T>(self) -> Outcome<T> {
        // SAFETY: both are glibc's streams. The donor is never used or freed again, so its wide state lasts.
        unsafe {
            let donor: *mut Layout = hook::checked(libc::fopen(c"/dev/null".as_ptr(), c"r".as_ptr()))?.cast();
            rustix::io::close(std::mem::replace(&mut (*donor).fd, -1));
            ((*self.0).wide, (*self.0).functions, (*self.0).orientation) =
                ((*donor).wide, (*donor).functions, 0);
        }
        self.forget();
        Ok(None)
    }
}

/// At exit, when libc has yet to. Flushing all streams could wait for a thread that reads stdin.
pub fn flush_all() {
    let mut streams = Vec::new();
    hook::aside(|| {
        streams.extend(&table::lock().streams);
        Ok(())
    });
    for stream in streams {
        // SAFETY: it is open, unless another thread closes it during `exit`, which is a race in libc too.
        unsafe { libc::fflush(ptr::with_exposed_provenance_mut(stream)) };
    }
}

/// The flags that `fopen` gives to `open`.
pub fn open_flags(mode: Text) -> Result<c_int> {
    let (access, mut flags) = match mode.first() {
        b'r' => (libc::O_RDONLY, 0),
        b'w' => (libc::O_WRONLY, libc::O_CREAT | libc::O_TRUNC),
        b'a' => (libc::O_WRONLY, libc::O_CREAT | libc::O_APPEND),
        _ => return Err(Errno::INVAL),
    };
    let has = |letter| mode.bytes().iter().take_while(|&&byte| byte != b',').any(|&byte| byte == letter);
    flags |= if has(b'x') { libc::O_EXCL } else { 0 } | if has(b'e') { libc::O_CLOEXEC } else { 0 };
    Ok(flags | if has(b'+') { libc::O_RDWR } else { access })
}

unsafe extern "C-unwind" fn read(fd: usize, out: *mut c_void, len: usize) -> isize {
    // SAFETY: libc gives that much room.
    unsafe { libc::read(fd as c_int, out, len) }
}

/// A short count is how a cookie fails.
unsafe extern "C-unwind" fn write(fd: usize, bytes: *const c_char, len: usize) -> isize {
    let mut done = 0;
    while done < len {
        // SAFETY: libc gives that many bytes.
        match unsafe { libc::write(fd as c_int, bytes.add(done).cast(), len - done) } {
            count @ 1.. => done += count as usize,
            _ => break,
        }
    }
    done as isize
}

unsafe extern "C" fn seek(fd: usize, offset: *mut i64, whence: c_int) -> c_int {
    // SAFETY: libc gives an offset to read and replace.
    unsafe {
        *offset = libc::lseek(fd as c_int, *offset, whence);
        if *offset < 0 { -1 } else { 0 }
    }
}

extern "C" fn close(fd: usize) -> c_int {
    // SAFETY: the stream owns it.
    unsafe { libc::close(fd as c_int) }
}
