//! NumPy arrays as views, through `__array_struct__`. Unlike the buffer protocol it describes bfloat16,
//! and it is in the stable ABI of every Python.
#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_int, c_void},
    slice,
};

use millpond::{ArrayView, ArrayViewMut, DType, Error, ErrorKind, Layout};
use pyo3::{intern, prelude::*, types::PyCapsule};

use crate::call::exception;

/// NumPy's `PyArrayInterface`.
#[repr(C)]
struct Interface {
    two: c_int,
    nd: c_int,
    typekind: c_char,
    itemsize: c_int,
    flags: c_int,
    shape: *const isize,
    strides: *const isize,
    data: *mut c_void,
}

const CONTIGUOUS: c_int = 0x1;
const NOT_SWAPPED: c_int = 0x200;
const WRITEABLE: c_int = 0x400;

/// An array whose memory stays where it is.
pub struct Array<'py> {
    /// Owns the interface and a reference to the array.
    capsule: Bound<'py, PyCapsule>,
    interface: *const Interface,
    dtype: DType,
}

impl<'py> Array<'py> {
    pub fn new(array: &Bound<'py, PyAny>, dtype: &str) -> PyResult<Self> {
        let dtype: DType = dtype.parse().map_err(exception)?;
        let capsule = array.getattr(intern!(array.py(), "__array_struct__"))?.cast_into::<PyCapsule>()?;
        let interface = capsule.pointer_checked(None)?.as_ptr().cast_const().cast();
        let array = Self { capsule, interface, dtype };
        if array.interface().two != 2 || array.interface().itemsize as usize != dtype.size() {
            return Err(invalid(format!("the array's elements are not {dtype}")));
        }
        Ok(array)
    }

    fn interface(&self) -> &Interface {
        // SAFETY: by the protocol the capsule points to this struct, which lives as long as it does.
        unsafe { &*self.interface }
    }

    /// One of the interface's lists, which hold a number for each axis or are null.
    fn axes(&self, list: *const isize) -> Option<&[isize]> {
        // SAFETY: both lists have `nd` entries and live as long as the capsule.
        (!list.is_null()).then(|| unsafe { slice::from_raw_parts(list, self.interface().nd as usize) })
    }

    fn shape(&self) -> Vec<u64> {
        self.axes(self.interface().shape).unwrap_or_default().iter().map(|&len| len as u64).collect()
    }

    fn is_big_endian(&self) -> bool {
        (self.interface().flags & NOT_SWAPPED == 0) == cfg!(target_endian = "little")
    }

    /// # Safety
    /// The capsule must outlive `'a`.
    unsafe fn unbound_view<'a>(&self) -> PyResult<ArrayView<'a>> {
        let &Interface { data, strides, .. } = self.interface();
        // SAFETY: NumPy's shape and strides lie inside the memory that the capsule keeps alive. As with
        // any call that releases the GIL, the program must not write to the array from another thread.
        let view = unsafe { ArrayView::from_raw(data.cast(), self.dtype, &self.shape(), self.axes(strides)) };
        view.map(|view| if self.is_big_endian() { view.big_endian() } else { view }).map_err(exception)
    }

    pub fn view(&self) -> PyResult<ArrayView<'_>> {
        // SAFETY: the view borrows `self`, which holds the capsule.
        unsafe { self.unbound_view() }
    }

    pub fn bytes(&self) -> PyResult<&[u8]> {
        let &Interface { data, flags, .. } = self.interface();
        match self.shape().iter().product::<u64>() as usize * self.dtype.size() {
            0 => Ok(&[]),
            _ if flags & CONTIGUOUS == 0 => Err(invalid("the array is not contiguous".into())),
            // SAFETY: as for `view`, and NumPy says that its elements lie side by side.
            len => Ok(unsafe { slice::from_raw_parts(data.cast(), len) }),
        }
    }

    pub fn bytes_mut(&mut self) -> PyResult<&mut [u8]> {
        let &Interface { data, flags, .. } = self.interface();
        match self.bytes()?.len() {
            0 => Ok(&mut []),
            _ if flags & WRITEABLE == 0 => Err(invalid("the array to read into is not writable".into())),
            // SAFETY: as for `bytes`, and NumPy says that the memory is writable.
            len => Ok(unsafe { slice::from_raw_parts_mut(data.cast(), len) }),
        }
    }

    pub fn view_mut(&mut self) -> PyResult<ArrayViewMut<'_>> {
        let &Interface { data, strides, flags, .. } = self.interface();
        if flags & WRITEABLE == 0 {
            return Err(invalid("the array to read into is not writable".into()));
        }
        // SAFETY: as for `view`, and NumPy says that the memory is writable.
        let view =
            unsafe { ArrayViewMut::from_raw(data.cast(), self.dtype, &self.shape(), self.axes(strides)) };
        view.map(|view| if self.is_big_endian() { view.big_endian() } else { view }).map_err(exception)
    }

    /// Hands the array to `writer`, which keeps it alive until it is copied.
    pub fn put_later(self, writer: &millpond::Writer, name: &str, layout: Layout) -> PyResult<()> {
        // SAFETY: the writer drops the capsule only when it has finished with the view.
        let view = unsafe { self.unbound_view() }?;
        let py = self.capsule.py();
        // Dropped on a thread without the GIL, this is released at the next call from Python.
        let owner = Box::new(self.capsule.unbind());
        crate::call::blocking(py, || writer.put_later(name, view, owner, layout))
    }
}

fn invalid(message: String) -> PyErr {
    exception(Error::new(ErrorKind::Invalid, message))
}
