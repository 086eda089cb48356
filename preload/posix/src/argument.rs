//! The pointers that C passes. Each comes from a caller who has promised libc what its type says here, or
//! from a reference, and none outlives its call. That is what makes their methods safe.

use std::{
    ffi::{CStr, c_char, c_int},
    io::{IoSlice, IoSliceMut},
    slice,
};

use crate::hook::{Errno, Result};

/// Null, or a string that ends with a NUL.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn of(text: &CStr) -> Self {
        Self(text.as_ptr())
    }

    /// # Safety
    /// The pointer is null, or a string for as long as the result is used.
    pub unsafe fn from_raw(pointer: *const c_char) -> Self {
        Self(pointer)
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Empty if it is null.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: it is a string.
        if self.is_null() { &[] } else { unsafe { CStr::from_ptr(self.0) }.to_bytes() }
    }

    /// # Safety
    /// The call may write to it, and `index` is below its length.
    pub unsafe fn overwrite(self, index: usize, byte: u8) {
        // SAFETY: the caller vouches for both.
        unsafe { *self.0.cast_mut().add(index) = byte as c_char }
    }

    /// NUL if it is empty or null.
    #[inline]
    pub fn first(self) -> u8 {
        // SAFETY: a string has at least its NUL.
        if self.is_null() { 0 } else { unsafe { *self.0.cast() } }
    }

    /// Whether a component of this path is `name`, which is not empty. Right after a system call, a loop here
    /// is faster than a call to libc.
    #[inline]
    pub fn has_component(self, name: &CStr) -> bool {
        let (mut next, name) = (self.0.cast::<u8>(), name.to_bytes());
        // SAFETY: it is a string, and no loop passes its NUL, which `name` does not hold.
        unsafe {
            while !next.is_null() {
                let alike = name.iter().zip(0..).take_while(|&(&byte, at)| *next.add(at) == byte).count();
                next = next.add(alike);
                if alike == name.len() && matches!(*next, 0 | b'/') {
                    return true;
                }
                while !matches!(*next, 0 | b'/') {
                    next = next.add(1);
                }
                if *next == 0 {
                    break;
                }
                next = next.add(1);
            }
        }
        false
    }

    pub fn contains(self, part: &CStr) -> bool {
        // SAFETY: both are strings.
        !self.is_null() && !unsafe { libc::strstr(self.0, part.as_ptr()) }.is_null()
    }
}

/// Null, or a `T` that the call may read or write, as its manual says.
#[repr(transparent)]
pub struct Pointer<T>(*mut T);

impl<T> Clone for Pointer<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Pointer<T> {}

impl<T> Pointer<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn of(value: &mut T) -> Self {
        Self(value)
    }

    /// # Safety
    /// It is an argument that the call takes as such a pointer.
    pub unsafe fn at(address: usize) -> Self {
        Self(address as *mut T)
    }

    pub fn raw(self) -> *mut T {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// # Safety
    /// The call's other arguments say that it points to a `U`.
    pub unsafe fn cast<U>(self) -> Pointer<U> {
        Pointer(self.0.cast())
    }

    pub fn get(self) -> Result<T>
    where
        T: Copy,
    {
        // SAFETY: it points to a `T`.
        if self.is_null() { Err(Errno::FAULT) } else { Ok(unsafe { self.0.read_unaligned() }) }
    }

    pub fn set(self, value: T) -> Result<()> {
        if self.is_null() {
            return Err(Errno::FAULT);
        }
        // SAFETY: it points to room for a `T`.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// # Safety
    /// `count` is the length that came with it.
    pub unsafe fn items<'a>(self, count: usize) -> Result<&'a [T]> {
        // SAFETY: the caller vouches for the length.
        Ok(unsafe { slice::from_raw_parts(self.start_of(count)?, count) })
    }

    /// # Safety
    /// `count` is the length that came with it, and the call may write there.
    pub unsafe fn room<'a>(self, count: usize) -> Result<&'a mut [T]> {
        // SAFETY: the caller vouches for the length.
        Ok(unsafe { slice::from_raw_parts_mut(self.start_of(count)?, count) })
    }

    fn start_of(self, count: usize) -> Result<*mut T> {
        match count {
            0 => Ok(std::ptr::dangling_mut()),
            _ if self.is_null() || count > isize::MAX as usize / size_of::<T>() => Err(Errno::FAULT),
            _ => Ok(self.0),
        }
    }
}

/// An array of `iovec`.
pub type Vectors = Pointer<libc::iovec>;

impl Vectors {
    /// # Safety
    /// As for [`Pointer::items`].
    pub unsafe fn sources<'a>(self, count: c_int) -> Result<Vec<IoSlice<'a>>> {
        // SAFETY: the caller vouches for the count, and each part has its own length.
        unsafe { self.parts(count)?.map(|(start, len)| start.items(len).map(IoSlice::new)).collect() }
    }

    /// # Safety
    /// As for [`Pointer::room`].
    pub unsafe fn targets<'a>(self, count: c_int) -> Result<Vec<IoSliceMut<'a>>> {
        // SAFETY: the caller vouches for the count, and each part has its own length.
        unsafe { self.parts(count)?.map(|(start, len)| start.room(len).map(IoSliceMut::new)).collect() }
    }

    unsafe fn parts(self, count: c_int) -> Result<impl Iterator<Item = (Pointer<u8>, usize)>> {
        if !(0..=libc::UIO_MAXIOV).contains(&count) {
            return Err(Errno::INVAL);
        }
        // SAFETY: the caller vouches for the count.
        let parts = unsafe { self.items(count as usize) }?;
        Ok(parts.iter().map(|part| (Pointer(part.iov_base.cast()), part.iov_len)))
    }
}

/// An offset or a length, which must not be negative.
pub fn unsigned(number: i64) -> Result<u64> {
    number.try_into().map_err(|_| Errno::INVAL)
}
