//! The platform's `long double`, to and from IEEE binary128. Both are 16 bytes, taken here as one integer.

use millpond::Result;
use millpond_model::{bail, error};

/// x87's format has binary128's sign and exponent, and then 64 bits of which the first is binary128's hidden one.
const X87_LEADING: u128 = 1 << 63;
const X87_LACKS_BITS: u32 = 49;
const NAN: u128 = 0x7fff8 << 108;

pub fn check_platform() -> Result<()> {
    if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        bail!(Invalid, "`long double` is a key on x86-64 and 64-bit Arm only; use float128");
    }
    Ok(())
}

pub fn to_quad(bits: u128) -> u128 {
    if cfg!(target_arch = "x86_64") { from_x87(bits) } else { bits }
}

pub fn from_quad(quad: u128) -> Result<u128> {
    let bits = if cfg!(target_arch = "x86_64") { to_x87(quad) } else { Some(quad) };
    bits.ok_or_else(|| {
        error!(Invalid, "the key has more digits than a long double here; read it as float128")
    })
}

/// The six highest bytes are padding, and may hold anything.
fn from_x87(bits: u128) -> u128 {
    let (head, digits) = (u128::from((bits >> 64) as u16), u128::from(bits as u64));
    match (head & 0x7fff, digits & X87_LEADING) {
        (0, _) => head << 112 | digits << X87_LACKS_BITS,
        // The processor takes these for NaN too.
        (_, 0) => NAN,
        _ => head << 112 | (digits ^ X87_LEADING) << X87_LACKS_BITS,
    }
}

fn to_x87(quad: u128) -> Option<u128> {
    let (head, fraction) = (quad >> 112, quad & ((1 << 112) - 1));
    let leading = if head & 0x7fff == 0 { 0 } else { X87_LEADING };
    (fraction.trailing_zeros() >= X87_LACKS_BITS).then_some(head << 64 | leading | fraction >> X87_LACKS_BITS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn x87_numbers_are_the_same_numbers_in_binary128() {
        let minus_one_and_a_half = (0xbfffc << 60, 0xbfff8 << 108);
        let (smallest, infinity) = ((1, 1 << 49), (0x7fff8 << 60, 0x7fff << 112));
        for (x87, quad) in [(0, 0), minus_one_and_a_half, smallest, infinity] {
            assert_eq!((from_x87(x87 | u128::MAX << 80), to_x87(quad)), (quad, Some(x87)));
        }
        assert_eq!(to_x87(0x3fff << 112 | 1 << 48), None);
        assert_eq!(from_x87(0x3fff << 64 | 1), NAN);
        assert_eq!(from_x87(X87_LEADING), 1 << 112);
    }
}
