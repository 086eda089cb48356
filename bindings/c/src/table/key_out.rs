//! Keys into the caller's memory, exactly or not at all.

use std::{ffi::CString, sync::OnceLock};

use millpond::{Field, Key, KeyType, Result};
use millpond_model::{bail, error};

use super::{
    layout::{Form, Layout},
    long_double,
    memory::Room,
};
use crate::args::{self, Text};

/// A key that C may keep pointers into.
pub struct HeldKey {
    key: Key,
    /// For each field, its text with a NUL after it.
    texts: OnceLock<Vec<Option<CString>>>,
}

impl From<Key> for HeldKey {
    fn from(key: Key) -> Self {
        Self { key, texts: OnceLock::new() }
    }
}

/// The key as a table of this type would give it back.
pub fn stored_as(kind: &KeyType, key: &Key) -> Result<Key> {
    let mut bytes = Vec::new();
    kind.encode(key, &mut bytes)?;
    Ok(kind.decode(&bytes)?.0)
}

impl HeldKey {
    pub fn give(&self, kind: &Text, room: &Room) -> Result<()> {
        let (pick, layout) = Layout::parse_result(kind.get("type")?)?;
        let (key, count) = (&self.key, self.fields().len());
        if room.is_null() {
            return Err(args::null("key"));
        }
        let fits = match (pick, key) {
            (Some(pick), _) if pick >= count => bail!(Invalid, "the key {key} has too few fields"),
            (None, Key::Tuple(_)) => layout.is_tuple && layout.forms.len() == count,
            _ => !layout.is_tuple,
        };
        if !fits {
            bail!(Invalid, "the key {key} is not of type {}", layout.key_type()?);
        }
        let images = layout.forms.iter().zip(pick.unwrap_or(0)..).map(|(form, at)| self.image(at, form.0));
        for (image, (_, offset)) in images.collect::<Result<Vec<_>>>()?.iter().zip(&layout.forms) {
            room.write(*offset, image);
        }
        Ok(())
    }

    fn fields(&self) -> &[Key] {
        match &self.key {
            Key::Tuple(fields) => fields,
            key => std::slice::from_ref(key),
        }
    }

    /// One field as it will lie in memory.
    fn image(&self, at: usize, form: Form) -> Result<Vec<u8>> {
        let key = &self.fields()[at];
        let address = |bytes: &[u8]| bytes.as_ptr().expose_provenance().to_ne_bytes().to_vec();
        let pair = |bytes: &[u8]| [&address(bytes)[..], &(bytes.len() as i64).to_ne_bytes()].concat();
        match (form, key) {
            (Form::Number(field), _) => number(field, key),
            (Form::LongDouble, _) => Ok(long_double::from_quad(quad(key)?)?.to_ne_bytes().into()),
            (Form::Text, Key::Str(_)) => self.text(at).map(address),
            (Form::TextArray(len), Key::Str(_)) => {
                let mut text = self.text(at)?.to_vec();
                if text.len() > len {
                    bail!(
                        Invalid,
                        "the key {key} and its NUL need {} bytes, and str[{len}] is too small",
                        text.len()
                    );
                }
                text.resize(len, 0);
                Ok(text)
            }
            (Form::Bytes, Key::Str(text)) => Ok(pair(text.as_bytes())),
            (Form::Bytes, Key::Bytes(bytes)) => Ok(pair(bytes)),
            (Form::ByteArray(len), Key::Bytes(bytes)) if bytes.len() == len => Ok(bytes.clone()),
            (Form::ByteArray(len), Key::Bytes(bytes)) => {
                bail!(Invalid, "the key {key} has {} bytes, not {len}", bytes.len())
            }
            _ => bail!(Invalid, "the key {key} is not of type {}", form.field()),
        }
    }

    /// With its NUL.
    fn text(&self, at: usize) -> Result<&[u8]> {
        let terminated = |key: &Key| match key {
            Key::Str(text) => CString::new(text.as_str()).ok(),
            _ => None,
        };
        let text = &self.texts.get_or_init(|| self.fields().iter().map(terminated).collect())[at];
        let text = text.as_ref().map(CString::as_bytes_with_nul);
        text.ok_or_else(|| error!(Invalid, "the key {} holds a NUL; read it as bytes", self.key))
    }
}

fn number(field: Field, key: &Key) -> Result<Vec<u8>> {
    let image = match (field, key) {
        (Field::Int32, &Key::Int(value)) => i32::try_from(value).ok().map(|it| it.to_ne_bytes().into()),
        (Field::Int64, &Key::Int(value)) => i64::try_from(value).ok().map(|it| it.to_ne_bytes().into()),
        (Field::UInt32, &Key::Int(value)) => u32::try_from(value).ok().map(|it| it.to_ne_bytes().into()),
        (Field::UInt64, &Key::Int(value)) => u64::try_from(value).ok().map(|it| it.to_ne_bytes().into()),
        (Field::Float32, &Key::Float(value)) => {
            (f64::from(value as f32) == value).then(|| (value as f32).to_ne_bytes().into())
        }
        (Field::Float64, Key::Float(value)) => Some(value.to_ne_bytes().into()),
        (Field::Float128, _) => Some(quad(key)?.to_ne_bytes().into()),
        _ => bail!(Invalid, "the key {key} is not of type {field}"),
    };
    image.ok_or_else(|| error!(Invalid, "the key {key} does not fit {field}"))
}

fn quad(key: &Key) -> Result<u128> {
    match *key {
        Key::Quad(bits) => Ok(bits),
        Key::Float(_) => quad(&stored_as(&Field::Float128.into(), key)?),
        _ => bail!(Invalid, "the key {key} is not of type float128"),
    }
}
