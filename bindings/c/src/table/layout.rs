//! How a key lies in the caller's memory, from the text that names its type.

use millpond::{Field, KeyType, Result};
use millpond_model::{bail, error, names};
use smallvec::SmallVec;

use super::{long_double, memory::RawBytes};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Number(Field),
    LongDouble,
    /// `const char *`
    Text,
    /// `millpond_bytes`
    Bytes,
    /// `char[N]`, whose text ends at the first NUL, if there is one.
    TextArray(usize),
    ByteArray(usize),
}

/// One field, or a struct of them.
pub struct Layout {
    /// With their offsets.
    pub forms: SmallVec<[(Form, usize); 4]>,
    pub is_tuple: bool,
    pub size_bytes: usize,
}

impl Form {
    fn parse(name: &str) -> Option<Self> {
        if let Some((element, len)) = name.strip_suffix(']').and_then(|rest| rest.split_once('[')) {
            let len = len.trim().parse::<std::num::NonZeroU32>().ok()?.get() as usize;
            return match element.trim() {
                "str" => Some(Self::TextArray(len)),
                "bytes" => Some(Self::ByteArray(len)),
                _ => None,
            };
        }
        match name {
            "long double" => Some(Self::LongDouble),
            "str" => Some(Self::Text),
            "bytes" => Some(Self::Bytes),
            // To the other languages these are 64 bits wide, and to C they are not.
            "int" | "float" => None,
            _ => name
                .parse::<KeyType>()
                .ok()
                .filter(|it| !it.is_tuple())
                .map(|it| Self::Number(it.fields()[0])),
        }
    }

    pub fn field(self) -> Field {
        match self {
            Self::Number(field) => field,
            Self::LongDouble => Field::Float128,
            Self::Text | Self::TextArray(_) => Field::Str,
            Self::Bytes | Self::ByteArray(_) => Field::Bytes,
        }
    }

    pub fn size_bytes(self) -> usize {
        match self {
            Self::Number(_) | Self::LongDouble => self.field().size().expect("a number has a size"),
            Self::Text => size_of::<*const u8>(),
            Self::Bytes => size_of::<RawBytes>(),
            Self::TextArray(len) | Self::ByteArray(len) => len,
        }
    }

    fn alignment(self) -> usize {
        match self {
            Self::Bytes => align_of::<RawBytes>(),
            Self::TextArray(_) | Self::ByteArray(_) => 1,
            _ => self.size_bytes(),
        }
    }
}

impl Layout {
    pub fn parse(text: &str) -> Result<Self> {
        let inside = text.trim().strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        let mut layout = Self { forms: SmallVec::new(), is_tuple: inside.is_some(), size_bytes: 0 };
        let mut alignment = 1;
        for name in inside.unwrap_or(text).split(|letter| letter == ',' && inside.is_some()) {
            let Some(form) = Form::parse(name.trim()) else {
                bail!(
                    Invalid,
                    "{:?} is no key type; give int32, int64, uint32, uint64, float32, float64, float128, long double, \
                     str, bytes, str[N] or bytes[N], or several in brackets",
                    names::shorten(text)
                );
            };
            if form == Form::LongDouble {
                long_double::check_platform()?;
            }
            let offset = layout.size_bytes.next_multiple_of(form.alignment());
            layout.forms.push((form, offset));
            (layout.size_bytes, alignment) = (offset + form.size_bytes(), alignment.max(form.alignment()));
        }
        layout.size_bytes = layout.size_bytes.next_multiple_of(alignment);
        Ok(layout)
    }

    /// The same for a result, where `N:` before the type picks one field of a tuple.
    pub fn parse_result(text: &str) -> Result<(Option<usize>, Self)> {
        let Some((number, rest)) = text.split_once(':') else { return Ok((None, Self::parse(text)?)) };
        let bad = |_| error!(Invalid, "{:?} does not begin with a field's number", names::shorten(text));
        Ok((Some(number.trim().parse().map_err(bad)?), Self::parse(rest)?))
    }

    pub fn key_type(&self) -> Result<KeyType> {
        let fields: Vec<_> = self.forms.iter().map(|(form, _)| form.field()).collect();
        if self.is_tuple { KeyType::tuple(&fields) } else { Ok(fields[0].into()) }
    }
}
