//! Gets, and the calls that give one record.

use std::ffi::c_int;

use millpond::{Bytes, Key, Result, Table};

use super::{
    key_in, key_out,
    memory::{Room, Source},
    record::{Record, give_values},
};
use crate::{
    args::{Out, Text, given},
    status::guard,
};

type Found = Result<Option<(Key, Bytes)>>;

fn give(table: Option<&Table>, record: Out<*mut Record>, find: impl FnOnce(&Table) -> Found) -> c_int {
    guard(|| {
        let out = record.cleared("record")?;
        if let Some(found) = find(given(table, "table")?)? {
            out.set_handle(found.into());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_get(
    table: Option<&Table>,
    kind: Text,
    key: Source,
    value: Room,
    room: i64,
    size: Out<i64>,
) -> c_int {
    guard(|| {
        let (table, size) = (given(table, "table")?, size.required("size")?);
        give_values(&[table.get(key_in::one(&kind, &key, "key")?)?], &value, room, &size, "value")
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_get_many(
    table: Option<&Table>,
    count: i64,
    kind: Text,
    keys: Source,
    values: Room,
    room: i64,
    sizes: Out<i64>,
) -> c_int {
    guard(|| {
        let (table, keys) = (given(table, "table")?, key_in::many(count, &kind, &keys, "keys")?);
        if keys.is_empty() {
            return Ok(());
        }
        let sizes = sizes.required("sizes")?;
        give_values(&table.get_many(keys)?, &values, room, &sizes, "values")
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_find(
    table: Option<&Table>,
    kind: Text,
    key: Source,
    record: Out<*mut Record>,
) -> c_int {
    give(table, record, |table| {
        let key = key_in::one(&kind, &key, "key")?;
        table.get(&key)?.map(|value| Ok((key_out::stored_as(table.key_type(), &key)?, value))).transpose()
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_first(table: Option<&Table>, record: Out<*mut Record>) -> c_int {
    give(table, record, Table::first)
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_last(table: Option<&Table>, record: Out<*mut Record>) -> c_int {
    give(table, record, Table::last)
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_next(
    table: Option<&Table>,
    kind: Text,
    key: Source,
    record: Out<*mut Record>,
) -> c_int {
    give(table, record, |table| table.next(key_in::one(&kind, &key, "key")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_prev(
    table: Option<&Table>,
    kind: Text,
    key: Source,
    record: Out<*mut Record>,
) -> c_int {
    give(table, record, |table| table.prev(key_in::one(&kind, &key, "key")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_floor(
    table: Option<&Table>,
    kind: Text,
    key: Source,
    record: Out<*mut Record>,
) -> c_int {
    give(table, record, |table| table.floor(key_in::one(&kind, &key, "key")?))
}
