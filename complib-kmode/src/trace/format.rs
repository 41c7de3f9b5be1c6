//! Message formats, which are checked when compiled and applied when printed.

use core::fmt::{self, Write};

use super::arg::Value;
use super::notes;
use super::record::MAX_ARGUMENTS;

/// The longest line. With its line end it fits the 512 bytes that one debugger print may carry.
pub const LINE_BYTES: usize = 500;

/// One line of at most `N` bytes. What does not fit is cut off, and control characters become
/// spaces, so that no text can pass for a second line.
#[derive(Clone)]
#[repr(C)]
pub struct Text<const N: usize = LINE_BYTES> {
    len: usize,
    bytes: [u8; N],
}

impl<const N: usize> Text<N> {
    /// An empty line.
    pub const fn new() -> Self {
        Self { len: 0, bytes: [0; N] }
    }

    /// Replaces the line with as much of `text` as fits.
    pub fn set(&mut self, text: impl fmt::Display) {
        self.len = 0;
        // The only error is that the line is full.
        let _ = write!(self, "{text}");
    }

    /// The line.
    pub fn as_str(&self) -> &str {
        self.bytes.get(..self.len).and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default()
    }
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars().map(|it| if it.is_control() { ' ' } else { it }) {
            let mut encoded = [0; 4];
            let end = self.len + character.encode_utf8(&mut encoded).len();
            let room = self.bytes.get_mut(self.len..end).ok_or(fmt::Error)?;
            room.iter_mut().zip(encoded).for_each(|(place, byte)| *place = byte);
            self.len = end;
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Placeholder {
    prefixed: bool,
    zero_filled: bool,
    width: usize,
    /// `x`, `X` or, for decimal, zero.
    radix: u8,
}

/// Parses what follows a `{`. Returns the placeholder and what follows its `}`.
const fn parse(mut rest: &[u8]) -> Option<(Placeholder, &[u8])> {
    let mut found = Placeholder { prefixed: false, zero_filled: false, width: 0, radix: 0 };
    if let [b':', after @ ..] = rest {
        rest = after;
        if let [b'#', after @ ..] = rest {
            (found.prefixed, rest) = (true, after);
        }
        found.zero_filled = matches!(rest, [b'0', ..]);
        while let [digit @ b'0'..=b'9', after @ ..] = rest {
            (found.width, rest) = (found.width % 100 * 10 + (*digit - b'0') as usize, after);
        }
        if let [radix @ (b'x' | b'X'), after @ ..] = rest {
            (found.radix, rest) = (*radix, after);
        }
    }
    match rest {
        [b'}', after @ ..] => Some((found, after)),
        _ => None,
    }
}

/// Fails the compilation of a trace call whose format does not suit its arguments.
#[cfg_attr(
    not(test),
    expect(clippy::expect_used, clippy::panic, reason = "only the compiler runs it")
)]
pub const fn check_format(format: &str, arguments: usize) {
    let (mut rest, mut placeholders) = (format.as_bytes(), 0);
    loop {
        rest = match rest {
            [] => break,
            [b'{', b'{', after @ ..] | [b'}', b'}', after @ ..] => after,
            [b'{', after @ ..] => {
                placeholders += 1;
                parse(after).expect("a trace placeholder is like {} or {:#06x}, with no name").1
            }
            [b'}', ..] => panic!("a trace format has a lone closing brace"),
            [_, after @ ..] => after,
        };
    }
    assert!(placeholders == arguments, "a trace call needs one argument for each placeholder");
    assert!(arguments <= MAX_ARGUMENTS, "a trace call takes at most eight arguments");
}

pub(super) fn write_message(
    out: &mut fmt::Formatter<'_>,
    mut format: &str,
    mut values: impl Iterator<Item = Value>,
) -> fmt::Result {
    while let Some((text, braced)) =
        format.find(['{', '}']).and_then(|at| format.split_at_checked(at))
    {
        out.write_str(text)?;
        let rest = match braced.as_bytes() {
            [brace, second, rest @ ..] if brace == second => {
                out.write_char(char::from(*brace))?;
                rest
            }
            [_, rest @ ..] => {
                let (placeholder, rest) = parse(rest).ok_or(fmt::Error)?;
                match values.next().ok_or(fmt::Error)? {
                    // A phrase ends its message.
                    Value::Phrase(phrase) => phrase.as_bytes(),
                    value => write_value(out, placeholder, value).map(|()| rest)?,
                }
            }
            [] => &[],
        };
        format = str::from_utf8(rest).map_err(|_| fmt::Error)?;
    }
    out.write_str(format)
}

fn write_value(out: &mut fmt::Formatter<'_>, place: Placeholder, value: Value) -> fmt::Result {
    match value {
        Value::Unsigned(number) => write_number(out, place, "", number),
        Value::Signed(number, _) if place.radix == 0 => {
            let sign = if number < 0 { "-" } else { "" };
            write_number(out, place, sign, number.unsigned_abs().into())
        }
        Value::Signed(number, bits) => {
            write_number(out, place, "", number as u128 & ((1 << bits.min(64)) - 1))
        }
        Value::Text(text) | Value::Phrase(text) => {
            out.write_str(text)?;
            fill(out, ' ', place.width.saturating_sub(text.len()))
        }
        Value::Custom(bits, _) if place.radix != 0 => write_number(out, place, "", bits.into()),
        Value::Custom(bits, show) => show(bits, out),
        Value::Note(number) => notes::show(number, out),
    }
}

fn fill(out: &mut fmt::Formatter<'_>, character: char, count: usize) -> fmt::Result {
    (0..count).try_for_each(|_| out.write_char(character))
}

fn write_number(
    out: &mut fmt::Formatter<'_>,
    place: Placeholder,
    sign: &str,
    number: u128,
) -> fmt::Result {
    let mut digits = Text::<40>::new();
    match place.radix {
        b'x' => write!(digits, "{number:x}"),
        b'X' => write!(digits, "{number:X}"),
        _ => write!(digits, "{number}"),
    }?;
    let lead = if place.prefixed && place.radix != 0 { "0x" } else { sign };
    let padding = place.width.saturating_sub(lead.len() + digits.len);
    let (spaces, zeros) = if place.zero_filled { (0, padding) } else { (padding, 0) };
    fill(out, ' ', spaces)?;
    out.write_str(lead)?;
    fill(out, '0', zeros)?;
    out.write_str(digits.as_str())
}
