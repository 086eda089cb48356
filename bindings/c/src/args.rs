//! Pointers as they arrive from C.
//!
//! Only a C caller can make these types, and the header binds it to pass NULL or memory that is valid
//! during the call, with `ndim` entries where there is one per axis. The `unsafe` blocks rest on that.

use std::{
    borrow::Cow,
    ffi::{CStr, OsStr, c_char, c_int},
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr::{self, NonNull},
    slice,
};

use millpond::{Error, Result};
use millpond_model::{DIMENSIONS_MAX, Dims, bail, error, names};

#[cold]
pub fn null(what: &str) -> Error {
    error!(Invalid, "the argument `{what}` is NULL")
}

pub fn given<T>(handle: Option<T>, what: &str) -> Result<T> {
    handle.ok_or_else(|| null(what))
}

pub fn unsigned(value: i64, what: &str) -> Result<u64> {
    value.try_into().map_err(|_| error!(Invalid, "`{what}` is {value}, and cannot be negative"))
}

pub fn rank_number(value: i64, what: &str) -> Result<u32> {
    unsigned(value, what)?.try_into().map_err(|_| error!(Invalid, "`{what}` is {value}, beyond any group"))
}

pub fn axis_count(ndim: c_int) -> Result<usize> {
    match usize::try_from(ndim) {
        Ok(ndim @ ..=DIMENSIONS_MAX) => Ok(ndim),
        _ => bail!(Invalid, "`ndim` is {ndim}, and must be from 0 to {DIMENSIONS_MAX}"),
    }
}

/// `const char *`
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: a string from C ends in a NUL, and outlives the call's argument that we borrow.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn path(&self, what: &str) -> Result<&Path> {
        Ok(Path::new(OsStr::from_bytes(given(self.bytes(), what)?)))
    }

    pub fn get(&self, what: &str) -> Result<&str> {
        let bytes = given(self.bytes(), what)?;
        str::from_utf8(bytes).map_err(|_| {
            error!(
                Invalid,
                "`{what}` is not UTF-8 text: {:?}",
                names::shorten(&String::from_utf8_lossy(bytes))
            )
        })
    }

    /// A reason that is not UTF-8 is no reason to leave the other ranks waiting.
    pub fn as_reason(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes().unwrap_or(b"no reason was given"))
    }

    pub fn or_empty(&self, what: &str) -> Result<&str> {
        if self.0.is_null() { Ok("") } else { self.get(what) }
    }
}

/// `const int64_t *`, with an entry for each axis, rank or key.
#[repr(transparent)]
pub struct Axes(*const i64);

impl Axes {
    pub const NULL: Self = Self(ptr::null());

    pub fn signed(&self, ndim: usize) -> Option<&[i64]> {
        // SAFETY: the caller gave `ndim` entries, which outlive the call's argument that we borrow.
        (!self.0.is_null()).then(|| unsafe { slice::from_raw_parts(self.0, ndim) })
    }

    pub fn get(&self, ndim: usize, what: &str) -> Result<Option<Dims>> {
        match self.signed(ndim) {
            Some(values) if values.iter().any(|&value| value < 0) => {
                bail!(Invalid, "`{what}` is {values:?}, and cannot be negative")
            }
            values => Ok(values.map(|values| values.iter().map(|&value| value as u64).collect())),
        }
    }
}

/// `T *`, where a result goes.
#[repr(transparent)]
pub struct Out<T>(Option<NonNull<T>>);

impl<T> Out<T> {
    /// Checked before the call does any work, so that no result is lost.
    pub fn required(self, what: &str) -> Result<Self> {
        given(self.0, what).map(|_| self)
    }

    pub fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    pub fn set(&self, value: T) {
        if let Some(place) = self.0 {
            // SAFETY: the caller gave room for one `T`.
            unsafe { place.write(value) }
        }
    }
}

impl Out<i64> {
    pub fn set_each(&self, values: impl Iterator<Item = i64>) {
        if let Some(place) = self.0 {
            // SAFETY: the caller gave room for an entry for each of its keys, and there is a value for each.
            values.enumerate().for_each(|(number, value)| unsafe { place.add(number).write(value) });
        }
    }

    pub fn set_axes(&self, values: &[u64], what: &str) -> Result<()> {
        for (axis, &value) in values.iter().enumerate() {
            // SAFETY: the caller gave room for `ndim` entries, and `values` was checked to have as many.
            unsafe { given(self.0, what)?.add(axis).write(value as i64) }
        }
        Ok(())
    }
}

impl<T> Out<*mut T> {
    /// As `required`, and leaves NULL there in case the call fails.
    pub fn cleared(self, what: &str) -> Result<Self> {
        self.set(ptr::null_mut());
        self.required(what)
    }

    pub fn set_handle(&self, handle: T) {
        self.set(Box::into_raw(Box::new(handle)));
    }
}

/// A copy of `items` that C frees with `free`, with `spare_bytes` of zeros after it.
pub fn allocate<T: Copy>(items: &[T], spare_bytes: usize) -> Result<*mut T> {
    let bytes = (size_of_val(items) + spare_bytes).max(1);
    // SAFETY: `calloc` takes any size.
    let block = unsafe { libc::calloc(1, bytes) }.cast::<T>();
    if block.is_null() {
        bail!(Full, "no memory for a result of {bytes} bytes");
    }
    // SAFETY: the block is new, aligned for any C type, and large enough.
    unsafe { block.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    Ok(block)
}

pub fn allocate_text(text: &str) -> Result<*mut c_char> {
    allocate(text.as_bytes(), 1).map(<*mut u8>::cast)
}

/// Gives C a list of numbers, none of them above `i64::MAX`.
pub fn give_numbers(
    numbers: Out<*mut i64>,
    count: Out<i64>,
    list: impl FnOnce() -> Result<Vec<u64>>,
) -> Result<()> {
    let (numbers, count) = (numbers.cleared("numbers")?, count.required("count")?);
    count.set(0);
    let list = list()?;
    numbers.set(allocate(&list, 0)?.cast());
    count.set(list.len() as i64);
    Ok(())
}

/// Gives C a list of names as one block: pointers, a NULL, and then the text that they point to.
pub fn give_names<Name: AsRef<OsStr>>(
    names: Out<*mut *mut c_char>,
    count: Out<i64>,
    list: impl FnOnce() -> Result<Vec<Name>>,
) -> Result<()> {
    let (names, count) = (names.cleared("names")?, count.required("count")?);
    count.set(0);
    let list = list()?;
    let list: Vec<_> = list.iter().map(|name| name.as_ref().as_bytes()).collect();
    let text_bytes = list.iter().map(|name| name.len() + 1).sum();
    let table = allocate(&vec![ptr::null_mut::<c_char>(); list.len() + 1], text_bytes)?;
    // SAFETY: the block has room for the pointers, and after them for each name with its NUL.
    unsafe {
        let mut text = table.add(list.len() + 1).cast::<c_char>();
        for (index, name) in list.iter().enumerate() {
            table.add(index).write(text);
            text.copy_from_nonoverlapping(name.as_ptr().cast(), name.len());
            text = text.add(name.len() + 1);
        }
    }
    names.set(table);
    count.set(list.len() as i64);
    Ok(())
}
