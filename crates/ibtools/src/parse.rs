//! Values as people type them.

use std::time::Duration;

use ibal::{Faults, Guid};

type Parsed<T> = Result<T, String>;

fn without_hex_prefix(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

/// A decimal number, or a hexadecimal one after `0x`.
pub fn number<T: TryFrom<u64>>(text: &str) -> Parsed<T> {
    let text = text.trim();
    let value = without_hex_prefix(text)
        .map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16));
    let value = value.map_err(|_| "expected a whole number, such as 20 or 0x14")?;
    T::try_from(value).map_err(|_| format!("{value} does not fit in {} bits", size_of::<T>() * 8))
}

/// A hexadecimal number, with or without `0x`.
pub fn hex<T: TryFrom<u64>>(text: &str) -> Parsed<T> {
    let text = text.trim();
    let value = u64::from_str_radix(without_hex_prefix(text).unwrap_or(text), 16).ok();
    value
        .and_then(|value| T::try_from(value).ok())
        .ok_or(format!("expected up to {} hexadecimal digits", size_of::<T>() * 2))
}

/// Sixteen hexadecimal digits, in any groups.
pub fn guid(text: &str) -> Option<Guid> {
    let text = text.trim();
    let digits = without_hex_prefix(text).unwrap_or(text).replace([':', '-'], "");
    Guid::new(u64::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 16)?)
}

/// A count of bytes, with `K` or `M` for powers of 1,024.
pub fn size(text: &str) -> Parsed<usize> {
    const LARGEST: usize = 256 << 20;
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale = match unit.trim() {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        _ => None,
    };
    let bytes =
        digits.parse::<usize>().ok().zip(scale).and_then(|(count, scale)| count.checked_mul(scale));
    bytes
        .filter(|bytes| (1..=LARGEST).contains(bytes))
        .ok_or("expected a size from 1 to 256M, such as 64 or 4K".into())
}

/// A percentage, as packets per million.
pub fn rate(text: &str) -> Parsed<u32> {
    let percent = text.trim().trim_end_matches('%').trim().parse::<f64>().ok();
    let percent = percent.filter(|&percent| percent == 0.0 || (0.0001..=100.0).contains(&percent));
    let percent =
        percent.ok_or("expected 0, or a percentage from 0.0001 to 100, such as 5 or 0.5%")?;
    Ok((percent / 100.0 * f64::from(Faults::ALWAYS)).round() as u32)
}

/// A positive number of seconds.
pub fn seconds(text: &str) -> Parsed<Duration> {
    let duration =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a number of seconds above 0, such as 5 or 0.5".into())
}

/// `NAME=TEXT`.
#[cfg(not(windows))]
pub fn named_text(text: &str) -> Parsed<(String, String)> {
    let (name, value) = text
        .split_once('=')
        .filter(|(name, _)| !name.trim().is_empty())
        .ok_or("expected NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

/// `NAME=NUMBER`.
#[cfg(not(windows))]
pub fn named_number(text: &str) -> Parsed<(String, u32)> {
    let (name, value) = named_text(text)?;
    Ok((name, number(&value).map_err(|reason| format!("{reason}; --set-string takes text"))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_however_they_are_typed() {
        for text in ["0002:C903:002E:8681", "0x0002c903002e8681", " 00-02-c9-03-00-2e-86-81 "] {
            assert_eq!(guid(text), Guid::new(0x0002_c903_002e_8681), "{text}");
        }
        assert_eq!(["8001", "0X8001"].map(hex::<u16>), [Ok(0x8001), Ok(0x8001)]);
        assert_eq!(["64", "4k", "1 MiB"].map(size), [Ok(64), Ok(4096), Ok(1 << 20)]);
        assert_eq!(
            ["5", "0.5%", "100 %", "0"].map(rate),
            [Ok(50_000), Ok(5_000), Ok(1_000_000), Ok(0)]
        );
    }

    #[test]
    fn values_that_would_be_misread_are_refused() {
        assert_eq!(["0002:c903", "0000:0000:0000:0000"].map(guid), [None, None]);
        assert!(hex::<u16>("18001").is_err() && number::<u32>("4294967296").is_err());
        assert!(["0", "1.5k", "257m", "99999999999999999m"].map(size).iter().all(Result::is_err));
        assert!(["0,5", "101", "-1", "NaN", "0.00001"].map(rate).iter().all(Result::is_err));
        assert!(["0", "-1", "inf"].map(seconds).iter().all(Result::is_err));
    }
}
