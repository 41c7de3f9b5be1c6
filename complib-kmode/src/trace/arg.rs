//! The values that a record can hold.

#![allow(unsafe_code)]

use core::fmt;
use core::time::Duration;

/// Shows a value that was stored as 64 bits.
type Show = fn(u64, &mut fmt::Formatter<'_>) -> fmt::Result;

/// The debugger script knows these numbers.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Kind {
    Unsigned = 1,
    Signed = 2,
    Text = 3,
    Custom = 4,
    Wide = 5,
    Note = 6,
    Phrase = 7,
}

/// One argument of a record, in two words.
#[derive(Clone, Copy)]
pub struct Arg {
    pub(super) kind: Kind,
    pub(super) words: [u64; 2],
}

impl Arg {
    /// A value that `show` formats later, on the printer's thread. In a crash dump, where no code
    /// runs, it appears as `bits` in hexadecimal.
    #[inline]
    pub fn custom(bits: u64, show: fn(u64, &mut fmt::Formatter<'_>) -> fmt::Result) -> Self {
        Self { kind: Kind::Custom, words: [bits, (show as *const ()).expose_provenance() as u64] }
    }
}

/// The end of a message, chosen at run time. It takes the place of the message's last placeholder:
/// `trace_error!(flags, "QP {}: {}", number; phrase)`.
pub struct Phrase {
    /// As that of a trace call.
    pub format: &'static str,
    /// Those beyond the format's placeholders are ignored.
    pub arguments: [Arg; 3],
}

impl Phrase {
    #[doc(hidden)]
    #[inline]
    pub fn to_args(&self) -> [Arg; 4] {
        let [first, second, third] = self.arguments;
        [Arg { kind: Kind::Phrase, ..self.format.to_arg() }, first, second, third]
    }
}

/// A value that can be traced. A type of one's own becomes a number, a static string or an
/// [`Arg::custom`].
pub trait TraceArg {
    /// Captures the value, without formatting it.
    fn to_arg(&self) -> Arg;
}

macro_rules! integers {
    ($kind:ident: $($integer:ty),*) => {$(
        impl TraceArg for $integer {
            #[inline]
            fn to_arg(&self) -> Arg {
                Arg { kind: Kind::$kind, words: [*self as u64, <$integer>::BITS.into()] }
            }
        }
    )*};
}

integers!(Unsigned: u8, u16, u32, u64, usize);
integers!(Signed: i8, i16, i32, i64, isize);

impl TraceArg for u128 {
    #[inline]
    fn to_arg(&self) -> Arg {
        Arg { kind: Kind::Wide, words: [*self as u64, (*self >> 64) as u64] }
    }
}

impl TraceArg for &'static str {
    #[inline]
    fn to_arg(&self) -> Arg {
        let address = self.as_ptr().expose_provenance();
        Arg { kind: Kind::Text, words: [address as u64, self.len() as u64] }
    }
}

impl TraceArg for bool {
    #[inline]
    fn to_arg(&self) -> Arg {
        if *self { "true" } else { "false" }.to_arg()
    }
}

impl TraceArg for Duration {
    fn to_arg(&self) -> Arg {
        Arg::custom(crate::time::nanos(*self) / 1000, |micros, out| write!(out, "{micros} us"))
    }
}

impl TraceArg for Arg {
    #[inline]
    fn to_arg(&self) -> Arg {
        *self
    }
}

/// An argument read back from a record.
pub(super) enum Value {
    Unsigned(u128),
    /// With its width in bits.
    Signed(i64, u32),
    Text(&'static str),
    Custom(u64, Show),
    Note(u64),
    /// The format of the values that follow.
    Phrase(&'static str),
}

/// # Safety
///
/// The words are those of a `&'static str` that was made into an [`Arg`].
unsafe fn text([address, length]: [u64; 2]) -> &'static str {
    let start = core::ptr::with_exposed_provenance(address as usize);
    // SAFETY: As the caller promises.
    unsafe { str::from_utf8_unchecked(core::slice::from_raw_parts(start, length as usize)) }
}

impl Value {
    /// # Safety
    ///
    /// `kind` is zero, or it and the words come from one [`Arg`].
    pub(super) unsafe fn decode(kind: u8, words @ [low, high]: [u64; 2]) -> Option<Self> {
        let is = |other: Kind| kind == other as u8;
        Some(match () {
            () if is(Kind::Unsigned) => Self::Unsigned(low.into()),
            () if is(Kind::Signed) => Self::Signed(low as i64, high as u32),
            () if is(Kind::Wide) => Self::Unsigned(u128::from(high) << 64 | u128::from(low)),
            () if is(Kind::Note) => Self::Note(low),
            // SAFETY: As the caller promises.
            () if is(Kind::Text) => Self::Text(unsafe { text(words) }),
            // SAFETY: As the caller promises.
            () if is(Kind::Phrase) => Self::Phrase(unsafe { text(words) }),
            () if is(Kind::Custom) => {
                let show = core::ptr::with_exposed_provenance::<()>(high as usize);
                // SAFETY: `Arg::custom` made the word from such a function.
                Self::Custom(low, unsafe { core::mem::transmute::<*const (), Show>(show) })
            }
            () => return None,
        })
    }
}
