use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{Result, bail, error, names::shorten};

/// Zarr readers recurse into attributes, and some give up at 128 levels.
const DEPTH_MAX: usize = 100;

/// The text of one JSON value, kept as written so that large integers stay exact.
///
/// `NaN`, `Infinity` and `-Infinity` count as numbers, as they do to Python and zarr-python: a diverged
/// loss is a value that people store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Json(String);

impl Json {
    pub fn parse(text: &str) -> Result<Self> {
        Self::check_syntax(text)?;
        if depth(text) > DEPTH_MAX {
            bail!(
                Invalid,
                "{:?} nests {} lists and objects; the limit is {DEPTH_MAX}",
                shorten(text),
                depth(text)
            );
        }
        Ok(Self(text.trim().to_owned()))
    }

    pub(crate) fn check_syntax(text: &str) -> Result<()> {
        // Inside a string the replacement changes nothing about validity. Its spaces keep `1NaN` invalid.
        let finite = text.replace("-Infinity", " 0 ").replace("Infinity", " 0 ").replace("NaN", " 0 ");
        let checked = serde_json::from_str::<IgnoredAny>(&finite);
        checked.map(drop).map_err(|cause| error!(Invalid, "{:?} is not a JSON value: {cause}", shorten(text)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The value, if it is a number.
    pub fn as_f64(&self) -> Option<f64> {
        self.0.parse().ok()
    }

    /// The value, if it is an integer.
    pub fn as_i64(&self) -> Option<i64> {
        self.0.parse().ok()
    }

    /// The value, if it is a string.
    pub fn as_string(&self) -> Option<String> {
        serde_json::from_str(&self.0).ok()
    }
}

/// Of a text that is valid.
fn depth(text: &str) -> usize {
    if !text.trim_start().starts_with(['[', '{']) {
        return 0;
    }
    let (mut bytes, mut is_quoted, mut level, mut deepest) = (text.bytes(), false, 0, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_quoted = !is_quoted,
            b'[' | b'{' if !is_quoted => (level, deepest) = (level + 1, deepest.max(level + 1)),
            b']' | b'}' if !is_quoted => level -= 1,
            _ => {}
        }
    }
    deepest
}

impl From<f64> for Json {
    fn from(value: f64) -> Self {
        Self(match value {
            f64::INFINITY => "Infinity".into(),
            f64::NEG_INFINITY => "-Infinity".into(),
            _ => format!("{value:?}"),
        })
    }
}

macro_rules! from_plain {
    ($($plain:ty),*) => {$(
        impl From<$plain> for Json {
            fn from(value: $plain) -> Self {
                Self(serde_json::Value::from(value).to_string())
            }
        }
    )*};
}

from_plain!(bool, i32, i64, u64, &str);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepts_what_python_writes_and_no_more() {
        for text in ["NaN", "[-Infinity, 1e3]", r#"{"NaN": "Infinity"}"#, "123456789012345678901234567890"] {
            assert_eq!(Json::parse(text).unwrap().as_str(), text);
        }
        for text in ["", "1NaN", "-NaN", r#"1, "x": 2"#, "{", "nan"] {
            assert!(Json::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn numbers_come_back_equal() {
        for value in [0.1, -1e300, 5e-324, 3.0, f64::INFINITY, f64::NEG_INFINITY] {
            assert_eq!(Json::parse(Json::from(value).as_str()).unwrap().as_f64(), Some(value));
        }
        assert!(Json::from(f64::NAN).as_f64().unwrap().is_nan());
        assert_eq!(Json::from("é\"").as_string().unwrap(), "é\"");
    }

    #[test]
    fn nesting_has_a_limit_in_which_quoted_brackets_do_not_count() {
        let nested = |levels| format!(r#"{}{{"\"[{{": "]\\"}}{}"#, "[".repeat(levels), "]".repeat(levels));
        assert!(Json::parse(&nested(DEPTH_MAX - 1)).is_ok());
        for levels in [DEPTH_MAX, 1 << 20] {
            assert!(Json::parse(&nested(levels)).unwrap_err().message().ends_with("the limit is 100"));
        }
    }
}
