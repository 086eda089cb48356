//! Sizes and times as people type them.

use std::time::Duration;

use crate::{Result, bail, error};

/// An amount of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Bytes(u64),
    Percent(f64),
}

impl Size {
    /// Reads `4G`, `4 GiB`, `4gb`, `1.5e9` or `25%`. As in Slurm, every unit is a power of 1024.
    pub fn parse(text: &str) -> Result<Self> {
        let bad = || error!(Invalid, "{text:?} is not a size such as 4G, 512 MiB or 25%");
        let (number, unit) = split(text).ok_or_else(bad)?;
        if unit == "%" {
            if number > 100.0 {
                bail!(Invalid, "{text:?} is more than 100%");
            }
            return Ok(Self::Percent(number));
        }
        let prefix = ["bytes", "ib", "b", "i"].iter().find_map(|end| unit.strip_suffix(end)).unwrap_or(&unit);
        let power =
            ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == prefix).ok_or_else(bad)?;
        let bytes = number * 1024f64.powi(power as i32);
        if bytes < i64::MAX as f64 { Ok(Self::Bytes(bytes as u64)) } else { Err(bad()) }
    }

    /// In bytes, where 100% is `whole`.
    pub fn of(self, whole: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (whole as f64 * percent / 100.0) as u64,
        }
    }
}

/// Longer times are cut to this, a century, so that adding one to a clock cannot overflow.
pub const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Reads `90s`, `10 min`, `1.5h`, `250ms`, `inf`, plain seconds, or `1:30:00` and `2-12` as Slurm does.
pub fn parse_duration(text: &str) -> Result<Duration> {
    if text.trim().eq_ignore_ascii_case("inf") {
        return Ok(FOREVER);
    }
    if let Some(seconds) = clock_seconds(text.trim()) {
        return Ok(Duration::from_secs(seconds).min(FOREVER));
    }
    let bad = || error!(Invalid, "{text:?} is not a time such as 90s, 10 min or 250ms");
    let (number, unit) = split(text).ok_or_else(bad)?;
    let unit_seconds = match unit.as_str() {
        "ms" | "msec" | "millisecond" | "milliseconds" => 0.001,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        _ => return Err(bad()),
    };
    Ok(Duration::from_secs_f64((number * unit_seconds).min(FOREVER.as_secs_f64())))
}

/// `minutes:seconds`, `hours:minutes:seconds` or `days-hours[:minutes[:seconds]]`.
fn clock_seconds(text: &str) -> Option<u64> {
    let fields: Vec<u32> =
        text.replacen('-', ":", 1).split(':').map(str::parse).collect::<Result<_, _>>().ok()?;
    let has_days = text.split(':').next()?.contains('-');
    let units: &[u64] = match (has_days, fields.len()) {
        (true, 2..=4) => &[86_400, 3600, 60, 1],
        _ if text.contains('-') => return None,
        (_, 3) => &[3600, 60, 1],
        (_, 2) => &[60, 1],
        _ => return None,
    };
    Some(fields.into_iter().zip(units).map(|(count, unit)| u64::from(count) * unit).sum())
}

/// A number that is not negative, and the lower-case unit after it.
fn split(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let number = text.trim_end_matches(|c: char| c.is_alphabetic() || c == '%');
    let value: f64 = number.trim().replace('_', "").parse().ok()?;
    (value >= 0.0).then(|| (value, text[number.len()..].to_lowercase()))
}

/// For a message: `1.5 GiB`.
pub fn format_bytes(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024);
    match power {
        0 => format!("{bytes} B"),
        _ => {
            let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for text in ["4G", "4 GiB", " 4gb ", "4Gi", "4096M", "4294967296", "4_294_967_296 bytes"] {
            assert_eq!(Size::parse(text), Ok(Size::Bytes(4 << 30)), "{text}");
        }
        assert_eq!(Size::parse("1.5e3"), Ok(Size::Bytes(1500)));
        assert_eq!(Size::parse("25 %").unwrap().of(400), 100);
        for text in ["", "G", "-1", "4X", "1,5G", "101%", "nan", "1e30"] {
            assert!(Size::parse(text).is_err(), "{text}");
        }
        assert_eq!(format_bytes(3 << 29), "1.5 GiB");
    }

    #[test]
    fn times() {
        for text in ["90", "90s", "1.5 min", "90000ms", "0.025h", "1:30", "00:01:30", "0-0:1:30"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert_eq!(parse_duration("1e99"), Ok(FOREVER));
        assert_eq!(parse_duration("2-12"), parse_duration("60h"));
        assert!(
            ["-1s", "soon", "-1", "1:2-3", "1:2:3:4", "1:"].iter().all(|text| parse_duration(text).is_err())
        );
    }
}
