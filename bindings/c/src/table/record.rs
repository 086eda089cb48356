//! Records that have been read, and values on their way to the caller.

use std::ffi::c_int;

use millpond::{Bytes, Entry, Key, Result};
use millpond_model::{bail, error};

use super::{
    key_out::HeldKey,
    memory::{ABSENT, Room, total_bytes},
};
use crate::{
    args::{self, Out, Text, given},
    status::guard,
};

pub struct Record {
    key: HeldKey,
    index_key: Option<HeldKey>,
    /// The ends of a range have none.
    value: Option<Bytes>,
}

impl From<Key> for Record {
    fn from(key: Key) -> Self {
        Self { key: key.into(), index_key: None, value: None }
    }
}

impl From<(Key, Bytes)> for Record {
    fn from((key, value): (Key, Bytes)) -> Self {
        Self { value: Some(value), ..key.into() }
    }
}

impl From<Entry> for Record {
    fn from(Entry { index_key, key, value }: Entry) -> Self {
        Self { index_key: Some(index_key.into()), ..(key, value).into() }
    }
}

/// Gives all the sizes, and then all the values or none. Each has `room` bytes of `place`.
pub fn give_values(
    values: &[Option<Bytes>],
    place: &Room,
    room: i64,
    sizes: &Out<i64>,
    what: &str,
) -> Result<()> {
    let room = args::unsigned(room, "room")? as usize;
    if total_bytes(values.len(), room, what)? > 0 && place.is_null() {
        return Err(args::null(what));
    }
    sizes.set_each(values.iter().map(|value| value.as_ref().map_or(ABSENT, |value| value.len() as i64)));
    if place.is_null() {
        return Ok(());
    }
    if let Some(len) = values.iter().flatten().map(Bytes::len).max().filter(|&len| len > room) {
        bail!(Invalid, "a value has {len} bytes, and there is room for {room}");
    }
    for (number, value) in values.iter().enumerate() {
        place.write(number * room, value.as_deref().unwrap_or_default());
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_record_key(record: Option<&Record>, kind: Text, key: Room) -> c_int {
    guard(|| given(record, "record")?.key.give(&kind, &key))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_record_index_key(record: Option<&Record>, kind: Text, key: Room) -> c_int {
    guard(|| {
        let held = given(record, "record")?.index_key.as_ref();
        held.ok_or_else(|| error!(Invalid, "only a record from the scan of an index has an index key"))?
            .give(&kind, &key)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_record_value(
    record: Option<&Record>,
    value: Room,
    room: i64,
    size: Out<i64>,
) -> c_int {
    guard(|| {
        let held = &given(record, "record")?.value;
        if held.is_none() {
            bail!(Invalid, "the ends of a range are keys with no value; get the key from the table");
        }
        give_values(std::slice::from_ref(held), &value, room, &size, "value")
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_record_close(record: Option<Box<Record>>) -> c_int {
    guard(|| {
        drop(record);
        Ok(())
    })
}
