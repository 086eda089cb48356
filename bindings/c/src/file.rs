//! Files in the store.

use std::{
    ffi::{c_char, c_int},
    time::UNIX_EPOCH,
};

use millpond::{DrainMode, File, FileInfo, FileOptions, Result, Transaction};
use millpond_model::bail;

use crate::{
    args::{self, Out, Text, given, unsigned},
    options,
    status::guard,
    store::StoreHandle,
    table::memory::{ABSENT, Room, Source},
};

fn parse(mode: &Text, text: &Text) -> Result<FileOptions> {
    let mode = FileOptions::from_mode(mode.get("mode")?)?;
    options::pairs(text)?.iter().try_fold(mode, |file, (key, value)| {
        Ok(match (key.as_str(), value.as_str()) {
            ("whole", _) => file.whole(options::boolean(key, value)?),
            ("drain", "eager") => file.drain(DrainMode::Eager),
            ("drain", "lazy") => file.drain(DrainMode::Lazy),
            ("drain", _) => return Err(options::bad(key, value, "\"eager\" or \"lazy\"")),
            ("permissions", _) => match u32::from_str_radix(value, 8) {
                Ok(bits @ ..=0o7777) => file.permissions(bits),
                _ => return Err(options::bad(key, value, "an octal mode, such as 640")),
            },
            _ => return Err(options::unknown(key, "a file", &["whole", "drain", "permissions"])),
        })
    })
}

fn seconds(info: &FileInfo) -> f64 {
    let since = info.modified.duration_since(UNIX_EPOCH);
    since.map_or_else(|before| -before.duration().as_secs_f64(), |since| since.as_secs_f64())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_open(
    store: Option<&StoreHandle>,
    name: Text,
    mode: Text,
    options: Text,
    file: Out<*mut File>,
) -> c_int {
    guard(|| {
        let (out, store) = (file.cleared("file")?, &given(store, "store")?.store);
        out.set_handle(store.file_with(name.path("name")?, &parse(&mode, &options)?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_transaction_file(
    transaction: Option<&Transaction>,
    name: Text,
    file: Out<*mut File>,
) -> c_int {
    guard(|| {
        file.cleared("file")?.set_handle(given(transaction, "transaction")?.file(name.path("name")?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_pwrite(file: Option<&File>, data: Source, size: i64, offset: i64) -> c_int {
    guard(|| {
        let file = given(file, "file")?;
        file.write_at(data.bytes(unsigned(size, "size")? as usize, "data")?, unsigned(offset, "offset")?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_append(file: Option<&File>, data: Source, size: i64) -> c_int {
    guard(|| given(file, "file")?.append(data.bytes(unsigned(size, "size")? as usize, "data")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_pread(
    file: Option<&File>,
    mut data: Room,
    size: i64,
    offset: i64,
    count: Out<i64>,
) -> c_int {
    guard(|| {
        count.set(0);
        let (file, size) = (given(file, "file")?, unsigned(size, "size")? as usize);
        let filled = file.read_at(data.bytes(size, "data")?, unsigned(offset, "offset")?)?;
        if filled < size && !count.is_wanted() {
            let name = file.name();
            bail!(
                Invalid,
                "{name:?} has {filled} bytes from offset {offset}, not the {size} that were asked for"
            );
        }
        count.set(filled as i64);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_truncate(file: Option<&File>, size: i64) -> c_int {
    guard(|| given(file, "file")?.set_len(unsigned(size, "size")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_size(file: Option<&File>, size: Out<i64>) -> c_int {
    guard(|| {
        size.required("size")?.set(given(file, "file")?.info()?.size as i64);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_sync(file: Option<&File>) -> c_int {
    guard(|| given(file, "file")?.sync())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_close(file: Option<Box<File>>) -> c_int {
    guard(|| file.map_or(Ok(()), |file| file.close()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_abandon(file: Option<Box<File>>) -> c_int {
    guard(|| {
        if let Some(file) = file {
            file.abandon();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_file_info(
    store: Option<&StoreHandle>,
    name: Text,
    size: Out<i64>,
    permissions: Out<c_int>,
    modified: Out<f64>,
    buffered: Out<c_int>,
    writing: Out<c_int>,
) -> c_int {
    guard(|| {
        let info = given(store, "store")?.store.file_info(name.path("name")?)?;
        let info = info.as_ref();
        size.set(info.map_or(ABSENT, |info| info.size as i64));
        permissions.set(info.map_or(0, |info| info.permissions as c_int));
        modified.set(info.map_or(0.0, seconds));
        buffered.set(info.is_some_and(|info| info.buffered).into());
        writing.set(info.is_some_and(|info| info.writing).into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_files(
    store: Option<&StoreHandle>,
    folder: Text,
    names: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> c_int {
    let list = || {
        let folder = folder.path("folder").unwrap_or("".as_ref());
        let files = given(store, "store")?.store.files(folder)?;
        Ok(files.into_iter().map(|(name, _)| name).collect())
    };
    guard(|| args::give_names(names, count, list))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_rename_file(store: Option<&StoreHandle>, from: Text, to: Text) -> c_int {
    guard(|| given(store, "store")?.store.rename_file(from.path("from")?, to.path("to")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_remove_file(store: Option<&StoreHandle>, name: Text) -> c_int {
    guard(|| given(store, "store")?.store.remove_file(name.path("name")?))
}
