//! Tables' keys, and their encoding: the bytes compare as the values do, and no key's bytes begin another's.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{Error, Result, bail, error, names::shorten};

/// Of all fields together, with text as UTF-8.
pub const KEY_BYTES_MAX: usize = 4096;
const FIELDS_MAX: usize = 32;

/// Text ends with `[0, END]`, and a zero byte inside it is `[0, ZERO]`.
const END: u8 = 0;
const ZERO: u8 = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Field {
    Int32,
    Int64,
    UInt32,
    UInt64,
    Float32,
    Float64,
    /// IEEE binary128, which holds any platform's `long double`.
    Float128,
    Str,
    Bytes,
}

/// One field, or a tuple of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct KeyType {
    fields: Vec<Field>,
    tuple: bool,
}

impl<'de> Deserialize<'de> for KeyType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Unchecked {
            fields: Vec<Field>,
            tuple: bool,
        }
        let Unchecked { fields, tuple } = Unchecked::deserialize(deserializer)?;
        if !(1..=if tuple { FIELDS_MAX } else { 1 }).contains(&fields.len()) {
            return Err(de::Error::custom("a key's type has too few or too many fields"));
        }
        Ok(Self { fields, tuple })
    }
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Key {
    Int(i128),
    Float(f64),
    /// The bits of an IEEE binary128.
    Quad(u128),
    Str(String),
    Bytes(Vec<u8>),
    Tuple(Vec<Key>),
}

impl Field {
    const NAMES: [(Self, &str); 9] = [
        (Self::Int32, "int32"),
        (Self::Int64, "int64"),
        (Self::UInt32, "uint32"),
        (Self::UInt64, "uint64"),
        (Self::Float32, "float32"),
        (Self::Float64, "float64"),
        (Self::Float128, "float128"),
        (Self::Str, "str"),
        (Self::Bytes, "bytes"),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    /// `None` for text and bytes.
    pub fn size(self) -> Option<usize> {
        match self {
            Self::Int32 | Self::UInt32 | Self::Float32 => Some(4),
            Self::Int64 | Self::UInt64 | Self::Float64 => Some(8),
            Self::Float128 => Some(16),
            Self::Str | Self::Bytes => None,
        }
    }

    /// The lowest value of an integer type.
    fn lowest(self) -> Option<i128> {
        match self {
            Self::Int32 => Some(i32::MIN.into()),
            Self::Int64 => Some(i64::MIN.into()),
            Self::UInt32 | Self::UInt64 => Some(0),
            _ => None,
        }
    }

    /// Returns how much the key counts against the limit.
    fn encode(self, key: &Key, out: &mut Vec<u8>) -> Result<usize> {
        let Some(size) = self.size() else {
            let bytes = match (self, key) {
                (Self::Str, Key::Str(text)) => text.as_bytes(),
                (Self::Bytes, Key::Bytes(bytes)) => bytes,
                _ => return Err(self.mismatch(key)),
            };
            for run in bytes[..bytes.len().min(KEY_BYTES_MAX)].split_inclusive(|&byte| byte == 0) {
                out.extend_from_slice(run);
                out.extend(run.ends_with(&[0]).then_some(ZERO));
            }
            out.extend([0, END]);
            return Ok(bytes.len());
        };
        let (sign, all) = (1u128 << (8 * size - 1), u128::MAX >> (128 - 8 * size));
        let rank = match (self.lowest(), key) {
            (Some(lowest), Key::Int(value)) => {
                let rank = value.checked_sub(lowest).and_then(|rank| u128::try_from(rank).ok());
                rank.filter(|&rank| rank <= all)
                    .ok_or_else(|| error!(Invalid, "{value} does not fit {self}"))?
            }
            (Some(_), _) => return Err(self.mismatch(key)),
            (None, _) => match self.float_bits(key)? {
                // Both zeros are one key.
                bits if bits <= sign => bits | sign,
                bits => !bits,
            },
        };
        out.extend(&rank.to_be_bytes()[16 - size..]);
        Ok(size)
    }

    fn float_bits(self, key: &Key) -> Result<u128> {
        let value = match *key {
            Key::Quad(bits) if self == Self::Float128 && bits << 1 <= 0x7fff << 113 => return Ok(bits),
            Key::Quad(_) if self == Self::Float128 => f64::NAN,
            Key::Float(value) => value,
            Key::Int(value) if value.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS => value as f64,
            _ => return Err(self.mismatch(key)),
        };
        match self {
            _ if value.is_nan() => bail!(Invalid, "NaN has no place in an order"),
            Self::Float32 if value.is_finite() && (value as f32).is_infinite() => {
                bail!(Invalid, "{value:e} does not fit {self}")
            }
            Self::Float32 => Ok((value as f32).to_bits().into()),
            Self::Float64 => Ok(value.to_bits().into()),
            _ => Ok(widen(value)),
        }
    }

    fn mismatch(self, key: &Key) -> Error {
        error!(Invalid, "{key} is not of type {self}")
    }

    /// How many bytes its encoding takes at the start of `bytes`.
    fn len_in(self, bytes: &[u8]) -> Option<usize> {
        let text = || Some(bytes.windows(2).position(|pair| pair == [0, END])? + 2);
        self.size().or_else(text).filter(|&len| len <= bytes.len())
    }

    /// Takes only what `encode` writes, or two cells could show as one key, and one of them not be found by it.
    fn decode(self, bytes: &[u8]) -> Option<Key> {
        let Some(size) = self.size() else {
            let body = &bytes[..bytes.len() - 2];
            if body.windows(2).any(|pair| pair[0] == 0 && pair[1] != ZERO) {
                return None;
            }
            let kept =
                (0..body.len()).filter(|&at| at == 0 || body[at - 1] != 0).map(|at| body[at]).collect();
            return if self == Self::Str {
                String::from_utf8(kept).ok().map(Key::Str)
            } else {
                Some(Key::Bytes(kept))
            };
        };
        let (rank, sign) =
            (bytes.iter().fold(0, |rank, &byte| rank << 8 | u128::from(byte)), 1 << (8 * size - 1));
        let bits = if rank & sign == 0 { !rank } else { rank ^ sign };
        let float = match self {
            Self::Float32 => Key::Float(f32::from_bits(bits as u32).into()),
            Self::Float64 => Key::Float(f64::from_bits(bits as u64)),
            Self::Float128 => Key::Quad(bits),
            _ => return Some(Key::Int(rank as i128 + self.lowest()?)),
        };
        self.float_bits(&float).is_ok_and(|bits| bits != sign).then_some(float)
    }
}

/// The same value as a binary128.
fn widen(value: f64) -> u128 {
    let bits = u128::from(value.to_bits());
    let (sign, exponent, fraction) = (bits >> 63 << 127, bits >> 52 & 0x7ff, bits & ((1 << 52) - 1));
    sign | match (exponent, fraction) {
        (0, 0) => 0,
        (0, _) => {
            let top = fraction.ilog2();
            u128::from(16383 - 1074 + top) << 112 | (fraction ^ 1 << top) << (112 - top)
        }
        (0x7ff, _) => 0x7fff << 112,
        _ => (exponent + 16383 - 1023) << 112 | fraction << 60,
    }
}

impl KeyType {
    pub fn tuple(fields: &[Field]) -> Result<Self> {
        if !(1..=FIELDS_MAX).contains(&fields.len()) {
            bail!(Invalid, "a key has 1 to {FIELDS_MAX} fields, not {}", fields.len());
        }
        Ok(Self { fields: fields.to_vec(), tuple: true })
    }

    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    pub fn is_tuple(&self) -> bool {
        self.tuple
    }

    /// Appends the key's bytes. After an error `out` has some of them.
    pub fn encode(&self, key: &Key, out: &mut Vec<u8>) -> Result<()> {
        match key {
            Key::Tuple(parts) if parts.len() < self.fields.len() => {
                bail!(Invalid, "{key} is not of type {self}")
            }
            _ => self.encode_bound(key, out),
        }
    }

    /// The same, but a tuple may lack its last fields. It then comes before all keys that begin with it.
    pub fn encode_bound(&self, key: &Key, out: &mut Vec<u8>) -> Result<()> {
        let parts = match key {
            Key::Tuple(parts) if self.tuple && parts.len() <= self.fields.len() => parts,
            _ if self.tuple => bail!(Invalid, "{key} is not of type {self}"),
            _ => std::slice::from_ref(key),
        };
        let sizes = self.fields.iter().zip(parts).map(|(field, part)| field.encode(part, out));
        match sizes.sum::<Result<usize>>()? {
            ..=KEY_BYTES_MAX => Ok(()),
            bytes => bail!(Invalid, "{key} has {bytes} bytes; the limit of a key is {KEY_BYTES_MAX}"),
        }
    }

    /// The bytes of each field of the key that `bytes` begin with. It ends early if they are cut short.
    pub fn split<'a>(&self, mut bytes: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        self.fields.iter().map_while(move |field| bytes.split_off(..field.len_in(bytes)?))
    }

    /// The key that `bytes` begin with, and what follows it.
    pub fn decode<'a>(&self, mut bytes: &'a [u8]) -> Result<(Key, &'a [u8])> {
        let mut next = |field: &Field| field.decode(bytes.split_off(..field.len_in(bytes)?)?);
        let key = match self.tuple {
            true => self.fields.iter().map(next).collect::<Option<_>>().map(Key::Tuple),
            false => next(&self.fields[0]),
        };
        Ok((key.ok_or_else(|| error!(Corrupt, "a stored key is not of type {self}"))?, bytes))
    }
}

impl From<Field> for KeyType {
    fn from(field: Field) -> Self {
        Self { fields: vec![field], tuple: false }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// As `int64` or `(str, float64)`.
impl fmt::Display for KeyType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.tuple { write_tuple(f, &self.fields) } else { self.fields[0].fmt(f) }
    }
}

impl FromStr for KeyType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let field = |name: &str| match name.trim() {
            "int" => Ok(Field::Int64),
            "float" => Ok(Field::Float64),
            name => Field::NAMES.iter().find(|own| own.1 == name).map(|own| own.0).ok_or_else(|| {
                let names = Field::NAMES.map(|own| own.1).join(", ");
                error!(
                    Invalid,
                    "{:?} is no key type; give one of {names}, or several in brackets",
                    shorten(text)
                )
            }),
        };
        match text.trim().strip_prefix('(').and_then(|rest| rest.strip_suffix(')')) {
            Some(inside) => Self::tuple(&inside.split(',').map(field).collect::<Result<Vec<_>>>()?),
            None => field(text).map(Self::from),
        }
    }
}

/// For a message, so long text is cut short.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Quad(bits) => write!(f, "float128 {bits:#034x}"),
            Self::Str(text) => write!(f, "{:?}", shorten(text)),
            Self::Bytes(bytes) => {
                write!(f, "b\"{}\"", shorten(&bytes[..bytes.len().min(64)].escape_ascii().to_string()))
            }
            Self::Tuple(parts) => write_tuple(f, &parts[..parts.len().min(FIELDS_MAX + 1)]),
        }
    }
}

fn write_tuple(f: &mut fmt::Formatter<'_>, parts: &[impl fmt::Display]) -> fmt::Result {
    write!(f, "({})", parts.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
}

macro_rules! keys_from {
    ($($variant:ident: $($source:ty),*;)*) => {$($(
        impl From<$source> for Key {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*)*};
}

keys_from! {
    Int: i32, i64, u32, u64;
    Float: f32, f64;
    Str: &str, String;
    Bytes: &[u8], Vec<u8>;
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

impl<A: Into<Key>, B: Into<Key>> From<(A, B)> for Key {
    fn from((a, b): (A, B)) -> Self {
        Self::Tuple(vec![a.into(), b.into()])
    }
}

impl<A: Into<Key>, B: Into<Key>, C: Into<Key>> From<(A, B, C)> for Key {
    fn from((a, b, c): (A, B, C)) -> Self {
        Self::Tuple(vec![a.into(), b.into(), c.into()])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn bytes(kind: &str, key: impl Into<Key>) -> Result<Vec<u8>> {
        let (kind, mut out) = (kind.parse::<KeyType>()?, Vec::new());
        kind.encode(&key.into(), &mut out).map(|()| out)
    }

    fn check<T: Into<Key> + PartialOrd + Clone>(kind: &str, a: T, b: T) {
        let (x, y) = (bytes(kind, a.clone()).unwrap(), bytes(kind, b.clone()).unwrap());
        assert_eq!(x.partial_cmp(&y), a.partial_cmp(&b));
        let joined = [x, y.clone()].concat();
        assert_eq!(kind.parse::<KeyType>().unwrap().decode(&joined).unwrap(), (a.into(), &y[..]));
    }

    fn awkward() -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(prop::sample::select(vec![0, 1, 255]), 0..4)
    }

    proptest! {
        #[test]
        fn numbers_keep_their_order(a: (i32, i64, u32, u64), b: (i32, i64, u32, u64), x: (f32, f64), y: (f32, f64)) {
            check("int32", a.0, b.0);
            check("int64", a.1, b.1);
            check("uint32", a.2, b.2);
            check("uint64", a.3, b.3);
            check("float32", x.0, y.0);
            check("float64", x.1, y.1);
            prop_assert_eq!(bytes("float128", x.1)?.partial_cmp(&bytes("float128", y.1)?), x.1.partial_cmp(&y.1));
        }

        #[test]
        fn tuples_keep_their_order(a in (awkward(), "[a\\x00é]{0,2}", -1..2), b in (awkward(), "[a\\x00é]{0,2}", -1..2)) {
            check("(bytes, str, int32)", a, b);
        }
    }

    #[test]
    fn the_encoding_is_fixed() {
        assert_eq!(bytes("(int32, str)", (-2, "a\0")).unwrap(), b"\x7f\xff\xff\xfea\0\xff\0\0");
        assert_eq!(bytes("float32", -0.0).unwrap(), [0x80, 0, 0, 0]);
        assert_eq!(bytes("float", 2).unwrap(), bytes("float64", 2.0).unwrap());
        assert_eq!((widen(-1.5), widen(5e-324)), (0xbfff8 << 108, 0x3bcd << 112));
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        let long = "x".repeat(KEY_BYTES_MAX + 1);
        for (kind, key) in [
            ("int", Key::from(1.0)),
            ("int32", Key::from(1i64 << 31)),
            ("uint64", Key::from(-1)),
            ("int", Key::Int(i128::MAX)),
            ("float", Key::from(f64::NAN)),
            ("float", Key::from(i64::MAX)),
            ("float32", Key::from(1e39)),
            ("float128", Key::Quad(0x7fff8 << 108)),
            ("str", Key::from(vec![1])),
            ("str", Key::from(&*long)),
            ("(int, int)", Key::from(1)),
            ("(int, int, int)", Key::from((1, 2))),
            ("(int, int)", Key::from((1, 2, 3))),
            ("()", Key::from(1)),
        ] {
            assert_eq!(bytes(kind, key).unwrap_err().kind(), crate::ErrorKind::Invalid, "{kind}");
        }
        bytes("str", &long[1..]).unwrap();
    }

    #[test]
    fn bytes_that_no_key_is_written_as_are_corrupt() {
        let refusal =
            |kind: &str, bytes: &[u8]| kind.parse::<KeyType>().unwrap().decode(bytes).unwrap_err().kind();
        for (kind, size) in [("float32", 4), ("float64", 8), ("float128", 16)] {
            // Negative zero, and NaN with either sign.
            for (first, others) in [(0x7f, 0xff), (0xff, 0xff), (0, 0)] {
                let bytes = [vec![first], vec![others; size - 1]].concat();
                assert_eq!(refusal(kind, &bytes), crate::ErrorKind::Corrupt, "{kind} {bytes:?}");
            }
        }
        for kind in ["str", "bytes"] {
            assert_eq!(refusal(kind, b"a\0b\0\0"), crate::ErrorKind::Corrupt);
        }
    }

    #[test]
    fn a_stored_type_has_as_many_fields_as_a_given_one() {
        let read = |count, tuple: bool| {
            let text = serde_json::json!({"fields": vec!["str"; count], "tuple": tuple}).to_string();
            serde_json::from_str::<KeyType>(&text).is_ok()
        };
        assert_eq!([0, 1, 2].map(|count| read(count, false)), [false, true, false]);
        assert_eq!([0, 1, 32, 33].map(|count| read(count, true)), [false, true, true, false]);
    }
}
