//! The kernel's `printf` dialect.

use super::text::{CountedString, decode_utf16};
use super::{PASSIVE, Thread};
use crate::Rule;
use crate::flow::{Flow, Ptr, bug_check};
use crate::host::Frame;

/// Longer strings are cut off anyway.
const MAX_STRING: usize = 4096;

/// The bytes in front of a terminator of `width` bytes, at most `limit` characters of them.
fn terminated(address: u64, width: usize, limit: usize) -> Flow<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < limit.min(MAX_STRING) * width {
        let at = Ptr::<u8>::at(address).field::<u8>(bytes.len() as u64);
        let character = [at.read()?, if width == 2 { at.field(1).read()? } else { 0 }];
        if character == [0, 0] {
            break;
        }
        bytes.extend(&character[..width]);
    }
    Ok(bytes)
}

struct Formatter<'a, 'call> {
    rest: &'a [u8],
    arguments: Frame<'call>,
}

impl Formatter<'_, '_> {
    fn argument(&mut self) -> u64 {
        let value = self.arguments.argument(0);
        self.arguments = self.arguments.skip(1);
        value
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix.as_bytes()).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, accepts: impl Fn(&u8) -> bool) -> String {
        let (taken, rest) = self.rest.split_at(self.rest.iter().take_while(|b| accepts(b)).count());
        self.rest = rest;
        String::from_utf8_lossy(taken).into_owned()
    }

    fn number(&mut self) -> usize {
        if self.eat("*") {
            return usize::try_from(self.argument() as i32).unwrap_or(0);
        }
        self.take_while(u8::is_ascii_digit).parse().unwrap_or(0)
    }

    /// Formats the conversion that follows a percent sign.
    fn conversion(&mut self, thread: &Thread<'_>) -> Flow<Vec<u8>> {
        let flags = self.take_while(|flag| b"-+ #0".contains(flag));
        let width = self.number().min(MAX_STRING);
        let precision = self.eat(".").then(|| self.number().min(MAX_STRING));
        let size =
            ["I64", "I32", "ll", "I", "z", "l", "w", "h"].into_iter().find(|size| self.eat(size));
        let kind = self.rest.split_off_first().copied().unwrap_or(0);
        let wide = kind == b'S' || matches!(size, Some("l" | "w")) && b"sZ".contains(&kind);
        if wide && thread.irql() > PASSIVE {
            thread.report(Rule::Irql, "a Unicode conversion above passive level");
        }
        let decoded = |bytes: Vec<u8>| if wide { decode_utf16(&bytes).into_bytes() } else { bytes };

        let mut text = match kind {
            b'%' => vec![b'%'],
            b'c' => vec![self.argument() as u8],
            b'p' => format!("{:016X}", self.argument()).into_bytes(),
            b's' | b'S' => match self.argument() {
                0 => b"(null)".to_vec(),
                at => {
                    decoded(terminated(at, 1 + usize::from(wide), precision.unwrap_or(MAX_STRING))?)
                }
            },
            b'Z' => {
                let string = Ptr::<CountedString>::at(self.argument()).read()?;
                decoded(Ptr::<u8>::at(string.buffer).read_bytes(string.length.into())?)
            }
            b'd' | b'i' | b'u' | b'x' | b'X' => {
                let unused = match size {
                    Some("I64" | "ll" | "I" | "z") => 0,
                    Some("h") => 48,
                    _ => 32,
                };
                let high = self.argument() << unused;
                let (value, signed) = (high >> unused, high.cast_signed() >> unused);
                let digits = precision.unwrap_or(if flags.contains('0') { width } else { 0 });
                match kind {
                    b'u' => format!("{value:0digits$}"),
                    b'x' if flags.contains('#') => format!("{value:#0digits$x}"),
                    b'x' => format!("{value:0digits$x}"),
                    b'X' => format!("{value:0digits$X}"),
                    _ => format!("{signed:0digits$}"),
                }
                .into_bytes()
            }
            _ => bug_check!(Parameter, "the kernel cannot format %{}", kind.escape_ascii()),
        };
        let at = if flags.contains('-') { text.len() } else { 0 };
        text.splice(at..at, std::iter::repeat_n(b' ', width.saturating_sub(text.len())));
        Ok(text)
    }
}

pub(super) fn format(thread: &Thread<'_>, format: Ptr, arguments: Frame<'_>) -> Flow<Vec<u8>> {
    let format = terminated(format.0, 1, super::debugger::MAX_PRINT)?;
    let mut formatter = Formatter { rest: &format, arguments };
    let mut output = Vec::new();
    while let Some(&byte) = formatter.rest.split_off_first() {
        match byte {
            b'%' => output.extend(formatter.conversion(thread)?),
            _ => output.push(byte),
        }
    }
    Ok(output)
}
