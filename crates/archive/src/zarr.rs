//! Zarr v3 metadata. It is written for other programs; Millpond reads its own manifest.
//!
//! The text is put together by hand, because attributes may hold `NaN`, which serde_json refuses.

use std::path::Path;

use millpond_model::{Attrs, DType, Json, Result, VariableMeta};
use serde_json::{Value, json};

use crate::fs::{Fs, FsExt};

/// The root's and each stream's metadata. It lists no members, so it never changes.
pub(crate) const PLAIN_GROUP: &str = "{\"zarr_format\":3,\"node_type\":\"group\",\"attributes\":{}}\n";

pub(crate) fn is_plain_group(fs: &impl Fs, path: &Path) -> Result<bool> {
    Ok(fs.read_file(path, PLAIN_GROUP.len() as u64)?.is_some_and(|text| text == PLAIN_GROUP.as_bytes()))
}

/// A group with the metadata of all below it inline. xarray warns without that, and zarr-python would
/// list the folder and warn about the manifest.
pub(crate) fn group<'a>(attrs: &'a Attrs, members: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let attributes = object(attrs.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    let inline = format!(r#"{{"kind":"inline","must_understand":false,"metadata":{}}}"#, object(members));
    format!(
        r#"{{"zarr_format":3,"node_type":"group","attributes":{attributes},"consolidated_metadata":{inline}}}"#
    )
}

fn object<'a>(members: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let members: Vec<_> =
        members.map(|(name, text)| format!("{}:{text}", Json::from(name).as_str())).collect();
    format!("{{{}}}", members.join(","))
}

pub(crate) fn array(variable: &VariableMeta, chunk: &[u64]) -> String {
    let (data_type, attributes) = match variable.dtype {
        DType::BFloat16 => (DType::UInt16, json!({ "millpond_dtype": "bfloat16" })),
        dtype => (dtype, json!({})),
    };
    let zero = [0; 16];
    json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": variable.shape,
        "data_type": data_type.name(),
        "chunk_grid": { "name": "regular", "configuration": { "chunk_shape": chunk } },
        "chunk_key_encoding": { "name": "default", "configuration": { "separator": "." } },
        "fill_value": fill_value(data_type, variable.fill.as_deref().unwrap_or(&zero[..data_type.size()])),
        "codecs": [{ "name": "bytes", "configuration": { "endian": "little" } }, { "name": "crc32c" }],
        "dimension_names": variable.dims,
        "attributes": attributes,
    })
    .to_string()
}

fn fill_value(dtype: DType, element: &[u8]) -> Value {
    use DType::*;
    match dtype {
        Bool => (element[0] != 0).into(),
        UInt8 | UInt16 | UInt32 | UInt64 | BFloat16 => bits(element).into(),
        Int8 | Int16 | Int32 | Int64 => {
            let unused = 64 - 8 * element.len();
            (((bits(element) << unused) as i64) >> unused).into()
        }
        Float16 | Float32 | Float64 => float(element),
        Complex64 | Complex128 => element.chunks(dtype.word_size()).map(float).collect(),
    }
}

fn bits(word: &[u8]) -> u64 {
    word.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// Every narrower float is exactly some `f64`. Any NaN but the usual one is given by its bits.
fn float(word: &[u8]) -> Value {
    let bits = bits(word);
    let (value, usual_nan) = match word.len() {
        2 => (from_half(bits as u16), 0x7e00),
        4 => (f32::from_bits(bits as u32).into(), 0x7fc0_0000),
        _ => (f64::from_bits(bits), 0x7ff8 << 48),
    };
    match value {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if bits == usual_nan => "NaN".into(),
        _ if value.is_nan() => format!("0x{bits:x}").into(),
        _ => value.into(),
    }
}

fn from_half(bits: u16) -> f64 {
    let fraction = f64::from(bits & 0x3ff);
    let magnitude = match bits >> 10 & 0x1f {
        0 => fraction / f64::from(1 << 24),
        31 if fraction == 0.0 => f64::INFINITY,
        31 => f64::NAN,
        exponent => (1024.0 + fraction) * f64::from(1u32 << exponent) / f64::from(1 << 25),
    };
    if bits >> 15 == 0 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fill_values_are_exact() {
        let text = |dtype, element: &[u8]| fill_value(dtype, element).to_string();
        assert_eq!(text(DType::Bool, &[1]), "true");
        assert_eq!(text(DType::Int16, &(-2i16).to_le_bytes()), "-2");
        assert_eq!(text(DType::Int64, &i64::MIN.to_le_bytes()), i64::MIN.to_string());
        assert_eq!(text(DType::UInt64, &[255; 8]), u64::MAX.to_string());
        assert_eq!(text(DType::Float16, &0xc100u16.to_le_bytes()), "-2.5");
        assert_eq!(text(DType::Float16, &0x7bffu16.to_le_bytes()), "65504.0");
        assert_eq!(text(DType::Float16, &0x0200u16.to_le_bytes()), "0.000030517578125");
        assert_eq!(text(DType::Float16, &0x7e01u16.to_le_bytes()), r#""0x7e01""#);
        assert_eq!(text(DType::Float64, &(-0.0f64).to_le_bytes()), "-0.0");
        assert_eq!(text(DType::Float64, &(0x7ff8u64 << 48).to_le_bytes()), r#""NaN""#);
        let complex = [f32::NEG_INFINITY.to_le_bytes(), 0xffc0_0000u32.to_le_bytes()].concat();
        assert_eq!(text(DType::Complex64, &complex), r#"["-Infinity","0xffc00000"]"#);
    }
}
