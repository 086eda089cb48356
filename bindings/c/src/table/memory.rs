//! The caller's keys, values and file data, as they arrive from C.
//!
//! As in [`crate::args`], only a C caller can make these types. The header binds it to pass NULL, or as much memory as
//! the types, counts and sizes beside the pointer say, valid during the call.

use std::{
    ffi::{CStr, c_void},
    slice,
};

use millpond::Result;
use millpond_model::{bail, error, table::VALUE_BYTES_MAX, units::format_bytes};

use crate::args::{self, Text};

/// The size of a value that is not there.
pub const ABSENT: i64 = -1;

/// `const void *`
#[repr(transparent)]
pub struct Source(*const c_void);

/// `void *`, where results go.
#[repr(transparent)]
pub struct Room(*mut c_void);

/// `millpond_bytes`
#[repr(C)]
pub struct RawBytes {
    pub data: Source,
    pub size: i64,
}

/// `millpond_index_key`
#[repr(C)]
pub struct IndexKey {
    pub index: Text,
    pub kind: Text,
    pub key: Source,
}

/// `const millpond_index_key *`
#[repr(transparent)]
pub struct IndexKeys(*const IndexKey);

/// The size of `count` things.
pub fn total_bytes(count: usize, each_bytes: usize, what: &str) -> Result<usize> {
    let total = count.checked_mul(each_bytes).filter(|&total| total <= isize::MAX as usize);
    total.ok_or_else(|| error!(Invalid, "{count} `{what}` of {each_bytes} bytes are more than any memory"))
}

pub fn value_size(size: i64, what: &str) -> Result<usize> {
    match args::unsigned(size, what)? as usize {
        size @ ..=VALUE_BYTES_MAX => Ok(size),
        _ => bail!(
            Invalid,
            "`{what}` is {size}; the limit of a value is {}",
            format_bytes(VALUE_BYTES_MAX as u64)
        ),
    }
}

impl Source {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// The pointer that lies `offset` bytes into the caller's memory.
    pub fn pointer_at(&self, offset: usize) -> Self {
        // SAFETY: the key's type says that a pointer lies there.
        unsafe { self.0.byte_add(offset).cast::<Self>().read_unaligned() }
    }

    pub fn raw_bytes_at(&self, offset: usize) -> RawBytes {
        // SAFETY: the key's type says that a `millpond_bytes` lies there.
        unsafe { self.0.byte_add(offset).cast::<RawBytes>().read_unaligned() }
    }

    /// No bytes need no pointer.
    pub fn bytes(&self, len: usize, what: &str) -> Result<&[u8]> {
        match len {
            0 => Ok(&[]),
            _ if self.is_null() => Err(args::null(what)),
            // SAFETY: the caller gave `len` bytes, which outlive the call's argument that we borrow.
            _ => Ok(unsafe { slice::from_raw_parts(self.0.cast(), len) }),
        }
    }

    pub fn text(&self, what: &str) -> Result<&[u8]> {
        if self.is_null() {
            return Err(args::null(what));
        }
        // SAFETY: a string from C ends in a NUL, and outlives the call's argument that we borrow.
        Ok(unsafe { CStr::from_ptr(self.0.cast()) }.to_bytes())
    }
}

impl Room {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// No bytes need no pointer.
    pub fn bytes(&mut self, len: usize, what: &str) -> Result<&mut [u8]> {
        match len {
            0 => Ok(&mut []),
            _ if self.is_null() => Err(args::null(what)),
            // SAFETY: the caller gave room for `len` bytes, which outlives the call's argument that we borrow.
            _ => Ok(unsafe { slice::from_raw_parts_mut(self.0.cast(), len) }),
        }
    }

    /// The caller of this has checked that the room is not NULL, and that the bytes fit the size that came with it.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        if !bytes.is_empty() {
            // SAFETY: as said above, and our own bytes are no part of the caller's memory.
            unsafe { self.0.byte_add(offset).copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len()) }
        }
    }
}

impl IndexKeys {
    pub fn get(&self, count: i64) -> Result<&[IndexKey]> {
        let count = args::unsigned(count, "indexes")? as usize;
        match total_bytes(count, size_of::<IndexKey>(), "index_keys")? {
            0 => Ok(&[]),
            _ if self.0.is_null() => Err(args::null("index_keys")),
            // SAFETY: the caller gave `count` entries, which outlive the call's argument that we borrow.
            _ => Ok(unsafe { slice::from_raw_parts(self.0, count) }),
        }
    }
}
