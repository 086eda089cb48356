//! RocksDB in this process, through its C interface. It is loaded at run time, so that the build does not need it.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr, slice,
    sync::Arc,
};

use crate::{Connect, Result, Session};

/// Any of its objects.
type Handle = usize;
type Failure = *mut *mut c_char;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Library {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            fn load() -> Result<Self> {
                // SAFETY: the name ends with a NUL, and the library is never unloaded.
                let library = unsafe { libc::dlopen(c"librocksdb.so".as_ptr(), libc::RTLD_NOW) };
                if library.is_null() {
                    return Err("cannot load librocksdb.so".into());
                }
                Ok(Self {
                    $($name: {
                        // SAFETY: the name ends with a NUL, and the type is the one in rocksdb/c.h.
                        let found = unsafe {
                            let address = libc::dlsym(library, concat!("rocksdb_", stringify!($name), "\0").as_ptr().cast());
                            std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>>(address)
                        };
                        found.ok_or(concat!("RocksDB lacks ", stringify!($name)))?
                    },)*
                })
            }
        }
    };
}

functions! {
    options_create() -> Handle;
    options_set_create_if_missing(Handle, u8);
    options_set_compression(Handle, c_int);
    readoptions_create() -> Handle;
    writeoptions_create() -> Handle;
    open(Handle, *const c_char, Failure) -> Handle;
    put(Handle, Handle, *const u8, usize, *const u8, usize, Failure);
    get(Handle, Handle, *const u8, usize, *mut usize, Failure) -> *mut u8;
    free(*mut u8);
    create_iterator(Handle, Handle) -> Handle;
    iter_seek(Handle, *const u8, usize);
    iter_valid(Handle) -> u8;
    iter_value(Handle, *mut usize) -> *const u8;
    iter_next(Handle);
    iter_destroy(Handle);
}

/// It stays open until the process ends.
struct Rocks {
    library: Library,
    database: Handle,
    reading: Handle,
    writing: Handle,
}

fn checked<T>(call: impl FnOnce(Failure) -> T) -> Result<T> {
    let mut failure = ptr::null_mut();
    let result = call(&raw mut failure);
    if failure.is_null() {
        return Ok(result);
    }
    // SAFETY: RocksDB has set it to a string that ends with a NUL.
    Err(unsafe { CStr::from_ptr(failure) }.to_string_lossy().into())
}

pub fn connector(path: &str) -> Result<Connect> {
    let (library, path) = (Library::load()?, CString::new(path)?);
    // SAFETY: each call gets the object that it expects, and the path outlives its call.
    let rocks = Arc::new(unsafe {
        let options = (library.options_create)();
        (library.options_set_create_if_missing)(options, 1);
        (library.options_set_compression)(options, 0);
        let database = checked(|failure| (library.open)(options, path.as_ptr(), failure))?;
        Rocks {
            database,
            reading: (library.readoptions_create)(),
            writing: (library.writeoptions_create)(),
            library,
        }
    });
    Ok(Box::new(move || Ok(Box::new(rocks.clone()))))
}

impl Session for Arc<Rocks> {
    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>> {
        let (Rocks { library, database, reading, .. }, mut len) = (&**self, 0);
        // SAFETY: the key outlives the call, which gives `len` bytes that are ours to free.
        unsafe {
            let value = checked(|failure| {
                (library.get)(*database, *reading, key.as_ptr(), key.len(), &raw mut len, failure)
            })?;
            let copy = (!value.is_null()).then(|| slice::from_raw_parts(value, len).to_vec());
            (library.free)(value);
            Ok(copy)
        }
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let Rocks { library, database, writing, .. } = &**self;
        // SAFETY: the key and the value outlive the call.
        checked(|failure| unsafe {
            (library.put)(*database, *writing, key.as_ptr(), key.len(), value.as_ptr(), value.len(), failure)
        })
    }

    fn scan(&mut self, key: &str, limit: u32, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let (Rocks { library, database, reading, .. }, mut len) = (&**self, 0);
        // SAFETY: a value is read only while the iterator is valid and rests on it.
        unsafe {
            let iterator = (library.create_iterator)(*database, *reading);
            (library.iter_seek)(iterator, key.as_ptr(), key.len());
            for _ in (0..limit).take_while(|_| (library.iter_valid)(iterator) != 0) {
                let value = (library.iter_value)(iterator, &raw mut len);
                visit(slice::from_raw_parts(value, len));
                (library.iter_next)(iterator);
            }
            (library.iter_destroy)(iterator);
        }
        Ok(())
    }
}
