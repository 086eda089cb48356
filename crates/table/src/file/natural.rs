//! Keys as SQL's own values. These are for people: Millpond finds and orders cells by their bytes alone.

use millpond_model::{Field, Key, KeyType};
use rusqlite::types::ValueRef;

/// The names and SQL types of a key's columns.
pub fn columns(name: &str, key: &KeyType) -> Vec<(String, &'static str)> {
    let column = |(at, field): (usize, &Field)| {
        let kind = match field {
            Field::Int32 | Field::Int64 | Field::UInt32 | Field::UInt64 => "INTEGER",
            Field::Float32 | Field::Float64 | Field::Float128 => "REAL",
            Field::Str => "TEXT",
            _ => "BLOB",
        };
        (if key.is_tuple() { format!("{name}_{at}") } else { name.to_owned() }, kind)
    };
    key.fields().iter().enumerate().map(column).collect()
}

/// Each is what SQLite gives back from its column, or the row's checksum would fail.
pub fn values(key: &Key) -> impl Iterator<Item = ValueRef<'_>> {
    let parts = match key {
        Key::Tuple(parts) => parts,
        _ => std::slice::from_ref(key),
    };
    parts.iter().map(|part| match part {
        // SQL reads a literal of that size as a REAL too, so comparisons with one work.
        &Key::Int(number) => i64::try_from(number).map_or_else(|_| real(number as f64), ValueRef::Integer),
        &Key::Float(number) => real(number),
        &Key::Quad(bits) => real(narrow(bits)),
        Key::Str(text) => ValueRef::Text(text.as_bytes()),
        Key::Bytes(bytes) => ValueRef::Blob(bytes),
        _ => ValueRef::Null,
    })
}

/// SQLite has neither NaN nor, in a REAL column, a negative zero.
fn real(number: f64) -> ValueRef<'static> {
    if number.is_nan() { ValueRef::Null } else { ValueRef::Real(number + 0.0) }
}

/// Rounds a binary128.
fn narrow(bits: u128) -> f64 {
    let power = |exponent: i32| f64::from_bits(((exponent + 1023) as u64) << 52);
    let significand = (bits & ((1 << 112) - 1) | 1 << 112) as f64 * power(-112);
    // Beyond these bounds the product is zero or infinite anyway, and each half of them fits a float64.
    let exponent = ((bits >> 112 & 0x7fff) as i32 - 16383).clamp(-1100, 1100);
    let size = significand * power(exponent / 2) * power(exponent - exponent / 2);
    if bits >> 127 == 0 { size } else { -size }
}
