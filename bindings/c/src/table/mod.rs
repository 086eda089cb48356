//! Opening tables, and what they are declared to be.

mod key_in;
mod key_out;
mod layout;
mod long_double;
pub mod memory;
mod read;
mod record;
mod scan;
mod stats;
mod write;

use std::ffi::{c_char, c_int};

use layout::Layout;
use memory::Source;
use millpond::{KeyType, Result, Table, TableOptions, Transaction};
use millpond_model::units::Size;

use crate::{
    args::{self, Out, Text, given},
    options,
    status::guard,
    store::StoreHandle,
};

fn key_type(text: &str) -> Result<KeyType> {
    Layout::parse(text)?.key_type()
}

fn parse(text: &Text) -> Result<TableOptions> {
    options::pairs(text)?.iter().try_fold(TableOptions::new(), |table, (key, value)| {
        Ok(match (key.as_str(), key.split_once('.')) {
            (_, Some(("index", name))) => table.index(name, key_type(value)?),
            (_, Some(("unique", name))) => table.unique_index(name, key_type(value)?),
            ("key", _) => table.key(key_type(value)?),
            ("range_size", _) => match Size::parse(value)? {
                Size::Bytes(bytes) => table.range_size(bytes),
                Size::Percent(_) => return Err(options::bad(key, value, "a size such as 64M")),
            },
            ("servers", _) => table.servers(options::integer(key, value)?),
            ("engine", _) => table.engine(value.parse()?),
            _ => {
                let known = ["key", "index.NAME", "unique.NAME", "range_size", "servers", "engine"];
                return Err(options::unknown(key, "a table", &known));
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_open(
    store: Option<&StoreHandle>,
    name: Text,
    options: Text,
    table: Out<*mut Table>,
) -> c_int {
    guard(|| {
        let (out, store) = (table.cleared("table")?, &given(store, "store")?.store);
        out.set_handle(store.table_with(name.get("name")?, &parse(&options)?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_open_split(
    store: Option<&StoreHandle>,
    name: Text,
    options: Text,
    count: i64,
    kind: Text,
    splits: Source,
    table: Out<*mut Table>,
) -> c_int {
    guard(|| {
        let (out, store) = (table.cleared("table")?, &given(store, "store")?.store);
        let options = parse(&options)?.splits(key_in::many(count, &kind, &splits, "splits")?);
        out.set_handle(store.table_with(name.get("name")?, &options)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_transaction_table(
    transaction: Option<&Transaction>,
    table: Option<&Table>,
    transacted: Out<*mut Table>,
) -> c_int {
    guard(|| {
        let (out, transaction) = (transacted.cleared("transacted")?, given(transaction, "transaction")?);
        out.set_handle(transaction.table(given(table, "table")?)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_close(table: Option<Box<Table>>) -> c_int {
    guard(|| {
        drop(table);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_tables(
    store: Option<&StoreHandle>,
    names: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> c_int {
    guard(|| args::give_names(names, count, || given(store, "store")?.store.tables()))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_info(table: Option<&Table>, kind: Out<*mut c_char>) -> c_int {
    guard(|| {
        let out = kind.cleared("type")?;
        out.set(args::allocate_text(&given(table, "table")?.key_type().to_string())?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_add_index(
    table: Option<&Table>,
    index: Text,
    kind: Text,
    options: Text,
) -> c_int {
    guard(|| {
        let (table, unique) = (given(table, "table")?, options::flag(&options, "unique", "an index")?);
        table.add_index(index.get("index")?, key_type(kind.get("type")?)?, unique).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn millpond_table_indexes(
    table: Option<&Table>,
    names: Out<*mut *mut c_char>,
    count: Out<i64>,
) -> c_int {
    let list = || Ok(given(table, "table")?.indexes()?.into_iter().map(|index| index.name).collect());
    guard(|| args::give_names(names, count, list))
}

#[unsafe(no_mangle)]
extern "C" fn millpond_index_info(
    table: Option<&Table>,
    index: Text,
    kind: Out<*mut c_char>,
    unique: Out<c_int>,
) -> c_int {
    guard(|| {
        kind.set(std::ptr::null_mut());
        let index = given(table, "table")?.index(index.get("index")?)?;
        if kind.is_wanted() {
            kind.set(args::allocate_text(&index.key_type().to_string())?);
        }
        unique.set(index.is_unique().into());
        Ok(())
    })
}
