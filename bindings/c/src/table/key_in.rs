//! Keys from the caller's memory.

use millpond::{Field, Key, Result};
use millpond_model::{KEY_BYTES_MAX, bail, error, names};

use super::{
    layout::{Form, Layout},
    long_double,
    memory::{Source, total_bytes},
};
use crate::args::{self, Text};

/// A lone `str` is the text itself, and not a pointer to it.
pub fn one(kind: &Text, key: &Source, what: &str) -> Result<Key> {
    let layout = Layout::parse(kind.get("type")?)?;
    if !layout.is_tuple && layout.forms[0].0 == Form::Text {
        return text(key.text(what)?, what);
    }
    read(&layout, key, key.bytes(layout.size_bytes, what)?, 0, what)
}

pub fn optional(kind: &Text, key: &Source, what: &str) -> Result<Option<Key>> {
    (!key.is_null()).then(|| one(kind, key, what)).transpose()
}

pub fn many(count: i64, kind: &Text, keys: &Source, what: &str) -> Result<Vec<Key>> {
    let (count, layout) = (args::unsigned(count, "count")? as usize, Layout::parse(kind.get("type")?)?);
    let bytes = keys.bytes(total_bytes(count, layout.size_bytes, what)?, what)?;
    (0..count).map(|number| read(&layout, keys, bytes, number * layout.size_bytes, what)).collect()
}

/// The key that begins `start` bytes into `source`, all of which is `bytes`.
fn read(layout: &Layout, source: &Source, bytes: &[u8], start: usize, what: &str) -> Result<Key> {
    let field = |&(form, offset): &(Form, usize)| {
        let bytes = &bytes[start + offset..][..form.size_bytes()];
        match form {
            Form::Number(field) => Ok(number(field, bytes)),
            Form::LongDouble => Ok(Key::Quad(long_double::to_quad(u128::from_ne_bytes(array(bytes))))),
            Form::Text => text(source.pointer_at(start + offset).text(what)?, what),
            Form::TextArray(_) => text(bytes.split(|&byte| byte == 0).next().unwrap_or_default(), what),
            Form::ByteArray(_) => Ok(bytes.into()),
            Form::Bytes => {
                let raw = source.raw_bytes_at(start + offset);
                match usize::try_from(raw.size) {
                    Ok(len @ ..=KEY_BYTES_MAX) => raw.data.bytes(len, what).map(Key::from),
                    _ => bail!(
                        Invalid,
                        "`{what}` has {} bytes; the limit of a key is {KEY_BYTES_MAX}",
                        raw.size
                    ),
                }
            }
        }
    };
    match layout.is_tuple {
        true => layout.forms.iter().map(field).collect::<Result<_>>().map(Key::Tuple),
        false => field(&layout.forms[0]),
    }
}

fn number(field: Field, bytes: &[u8]) -> Key {
    match field {
        Field::Int32 => i32::from_ne_bytes(array(bytes)).into(),
        Field::Int64 => i64::from_ne_bytes(array(bytes)).into(),
        Field::UInt32 => u32::from_ne_bytes(array(bytes)).into(),
        Field::UInt64 => u64::from_ne_bytes(array(bytes)).into(),
        Field::Float32 => f32::from_ne_bytes(array(bytes)).into(),
        Field::Float64 => f64::from_ne_bytes(array(bytes)).into(),
        _ => Key::Quad(u128::from_ne_bytes(array(bytes))),
    }
}

fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.try_into().expect("a form has the size of its number")
}

fn text(bytes: &[u8], what: &str) -> Result<Key> {
    str::from_utf8(bytes).map(Key::from).map_err(|_| {
        error!(Invalid, "`{what}` is not UTF-8 text: {:?}", names::shorten(&String::from_utf8_lossy(bytes)))
    })
}
