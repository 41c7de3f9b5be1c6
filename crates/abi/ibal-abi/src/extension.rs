//! The checks behind [the rule by which ibbus's own ioctls grow](crate#how-the-interface-grows).

use core::ops::Range;

/// The first of ibbus's own codes: function 0x800, where Windows starts the range for vendors.
const FIRST_OWN_CODE: u32 = 0x003B_2000;
/// The last of them: function 0xFFF.
const LAST_OWN_CODE: u32 = 0x003B_3FFC;

/// The shortest that an extensible output may be cut to. It holds the status, if there is one.
const MIN_OUTPUT: usize = size_of::<u32>();

/// Whether `code` lies in the range of the ioctls that ibbus adds to WinOFED's.
pub const fn is_own(code: u32) -> bool {
    // The two low bits are the transfer method, and 0 is buffered.
    FIRST_OWN_CODE <= code && code <= LAST_OWN_CODE && code & 3 == 0
}

/// Whether `length` bytes can stand for an extensible output whose layout has `size`.
pub const fn holds_output(size: usize, length: usize) -> bool {
    length >= size || length >= MIN_OUTPUT
}

/// A structure that [`layout!`](crate::layout) has declared, or `()`.
pub trait Layout: crate::Plain {
    /// The bytes of its `_pad` fields, with an empty range for each other field.
    const PADDING: &'static [Range<usize>];
}

impl Layout for () {
    const PADDING: &'static [Range<usize>] = &[];
}

/// A field's entry in [`Layout::PADDING`].
#[doc(hidden)]
pub const fn padding(field: &str, offset: usize, size: usize) -> Range<usize> {
    match field.as_bytes() {
        [b'_', b'p', b'a', b'd', ..] => offset..offset + size,
        _ => 0..0,
    }
}
