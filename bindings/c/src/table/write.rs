//! Puts, deletes, and index keys for records that exist.

use std::ffi::c_int;

use millpond::{Put, Result, Table};

use super::{
    key_in,
    memory::{ABSENT, IndexKeys, RawBytes, Source, total_bytes, value_size},
};
use crate::{
    args::{Axes, Text, given},
    status::guard,
};

fn put(table: &Table, kind: &Text, key: &Source, value: &Source, size: i64, put: &Put) -> Result<()> {
    table.put_with(key_in::one(kind, key, "key")?, value.bytes(value_size(size, "size")?, "value")?, put)
}

/// Values that lie end to end.
fn split<'a>(values: &'a Source, count: usize, size: i64, sizes: &Axes) -> Result<Vec<&'a [u8]>> {
    let (sizes, total) = match sizes.signed(count) {
        Some(sizes) => {
            let sizes = sizes.iter().map(|&size| value_size(size, "sizes")).collect::<Result<Vec<_>>>()?;
            let total = sizes.iter().sum();
            (sizes, total)
        }
        None => {
            let size = value_size(size, "size")?;
            (vec![size; count], total_bytes(count, size, "values")?)
        }
    };
    let mut rest = values.bytes(total, "values")?;
    Ok(sizes.iter().map(|&size| rest.split_off(..size).expect("the sizes make the total")).collect())
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_put(
    table: Option<&Table>,
    kind: Text,
    key: Source,
    value: Source,
    size: i64,
) -> c_int {
    guard(|| put(given(table, "table")?, &kind, &key, &value, size, &Put::new()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_put_with(
    table: Option<&Table>,
    kind: Text,
    key: Source,
    value: Source,
    size: i64,
    indexes: i64,
    index_keys: IndexKeys,
    expect: Option<&RawBytes>,
) -> c_int {
    guard(|| {
        let (table, mut with) = (given(table, "table")?, Put::new());
        for it in index_keys.get(indexes)? {
            with = with.index(it.index.get("index")?, key_in::one(&it.kind, &it.key, "index_keys")?);
        }
        let with = match expect {
            None => with,
            Some(RawBytes { size: ABSENT, .. }) => with.expect(None),
            Some(it) => {
                with.expect(Some(it.data.bytes(value_size(it.size, "expect->size")?, "expect->data")?))
            }
        };
        put(table, &kind, &key, &value, size, &with)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_put_many(
    table: Option<&Table>,
    count: i64,
    kind: Text,
    keys: Source,
    values: Source,
    size: i64,
    sizes: Axes,
    indexes: i64,
    index_keys: IndexKeys,
) -> c_int {
    guard(|| {
        let (table, keys) = (given(table, "table")?, key_in::many(count, &kind, &keys, "keys")?);
        let values = split(&values, keys.len(), size, &sizes)?;
        let mut columns = Vec::new();
        for it in index_keys.get(indexes)? {
            columns.push((it.index.get("index")?, key_in::many(count, &it.kind, &it.key, "index_keys")?));
        }
        let columns: Vec<_> = columns.iter().map(|(name, keys)| (*name, keys.as_slice())).collect();
        table.put_many(keys, &values, &columns)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_delete(table: Option<&Table>, kind: Text, key: Source) -> c_int {
    guard(|| given(table, "table")?.delete(key_in::one(&kind, &key, "key")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_delete_many(
    table: Option<&Table>,
    count: i64,
    kind: Text,
    keys: Source,
) -> c_int {
    guard(|| given(table, "table")?.delete_many(key_in::many(count, &kind, &keys, "keys")?))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_index_add(
    table: Option<&Table>,
    index: Text,
    kind: Text,
    key: Source,
    index_kind: Text,
    index_key: Source,
) -> c_int {
    guard(|| {
        let index = given(table, "table")?.index(index.get("index")?)?;
        index.add(key_in::one(&kind, &key, "key")?, key_in::one(&index_kind, &index_key, "index_key")?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_index_add_many(
    table: Option<&Table>,
    index: Text,
    count: i64,
    kind: Text,
    keys: Source,
    index_kind: Text,
    index_keys: Source,
) -> c_int {
    guard(|| {
        let index = given(table, "table")?.index(index.get("index")?)?;
        let keys = key_in::many(count, &kind, &keys, "keys")?;
        index.add_many(keys.into_iter().zip(key_in::many(count, &index_kind, &index_keys, "index_keys")?))
    })
}
