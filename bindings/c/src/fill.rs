//! The option `fill=`: text to one little-endian element.

use millpond::{DType, Result};

use crate::options;

pub fn parse(dtype: DType, text: &str) -> Result<Vec<u8>> {
    element(dtype, text).ok_or_else(|| options::bad("fill", text, &format!("a value of {dtype}")))
}

fn element(dtype: DType, text: &str) -> Option<Vec<u8>> {
    macro_rules! number {
        ($rust:ty) => {
            text.trim().parse::<$rust>().ok()?.to_le_bytes().to_vec()
        };
    }
    let complex = |part| {
        let (real, imaginary) = text.split_once(',').unwrap_or((text, "0"));
        Some([element(part, real)?, element(part, imaginary)?].concat())
    };
    Some(match dtype {
        DType::Bool => vec![options::boolean("fill", text).ok()?.into()],
        DType::Int8 => number!(i8),
        DType::Int16 => number!(i16),
        DType::Int32 => number!(i32),
        DType::Int64 => number!(i64),
        DType::UInt8 => number!(u8),
        DType::UInt16 => number!(u16),
        DType::UInt32 => number!(u32),
        DType::UInt64 => number!(u64),
        DType::Float16 => narrow(text.parse().ok()?, 10).to_le_bytes().to_vec(),
        DType::BFloat16 => narrow(text.parse().ok()?, 7).to_le_bytes().to_vec(),
        DType::Float32 => number!(f32),
        DType::Float64 => number!(f64),
        DType::Complex64 => complex(DType::Float32)?,
        DType::Complex128 => complex(DType::Float64)?,
    })
}

/// The nearest 16-bit float that has `fraction_bits`.
fn narrow(value: f64, fraction_bits: i32) -> u16 {
    let bias = (1 << (14 - fraction_bits)) - 1;
    let infinity = (2 * bias + 1) << fraction_bits;
    if value.is_nan() {
        return (infinity | 1 << (fraction_bits - 1)) as u16;
    }
    let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - bias, bias);
    let units = (value.abs() * 2f64.powi(fraction_bits - exponent)).round_ties_even();
    // The leading one of `units`, which a subnormal lacks, carries into the exponent.
    let magnitude = ((exponent + bias - 1) << fraction_bits).saturating_add(units as i32).min(infinity);
    magnitude as u16 | u16::from(value.is_sign_negative()) << 15
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bfloat16_comes_back() {
        for bits in 0..=u16::MAX {
            let value = f32::from_bits(u32::from(bits) << 16);
            assert!(value.is_nan() || narrow(value.into(), 7) == bits, "{value}");
        }
    }

    #[test]
    fn float16_rounds_to_the_nearest() {
        let cases = [
            (0.1, 0x2e66),
            (-2.0, 0xc000),
            (65519.0, 0x7bff),
            (65520.0, 0x7c00),
            (6e-8, 1),
            (f64::NAN, 0x7e00),
        ];
        for (value, bits) in cases {
            assert_eq!(narrow(value, 10), bits, "{value}");
        }
    }

    #[test]
    fn a_value_must_fit_its_type() {
        for (dtype, text) in [(DType::UInt8, "256"), (DType::Int32, "1.5"), (DType::Float64, "1,2")] {
            assert!(parse(dtype, text).is_err(), "{text}");
        }
    }
}
