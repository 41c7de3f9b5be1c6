//! What the wire formats are made of. Every layout has alignment 1 and accepts any bytes.

pub use zerocopy::big_endian::{U16 as Be16, U32 as Be32, U64 as Be64};

/// A wire integer that is divided into bit fields.
pub(crate) trait Packed: Copy {
    fn load(self) -> u32;
    fn store(value: u32) -> Self;

    fn field(self, high: u32, low: u32) -> u32 {
        (self.load() & mask(high, low)) >> low
    }

    fn set_field(&mut self, high: u32, low: u32, value: u32) {
        *self = Self::store((self.load() & !mask(high, low)) | ((value << low) & mask(high, low)));
    }
}

const fn mask(high: u32, low: u32) -> u32 {
    (u32::MAX >> (31 - high)) & (u32::MAX << low)
}

impl Packed for u8 {
    fn load(self) -> u32 {
        self.into()
    }
    fn store(value: u32) -> Self {
        value as u8
    }
}

impl Packed for Be16 {
    fn load(self) -> u32 {
        self.get().into()
    }
    fn store(value: u32) -> Self {
        Self::new(value as u16)
    }
}

impl Packed for Be32 {
    fn load(self) -> u32 {
        self.get()
    }
    fn store(value: u32) -> Self {
        Self::new(value)
    }
}

/// Declares structures whose memory layout is their wire layout, and checks the size of each.
macro_rules! layouts {
    ($($(#[$meta:meta])* pub struct $name:ident: $size:literal { $($fields:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name { $($fields)* }

        const _: () = assert!(size_of::<$name>() == $size);

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )*};
}

/// Declares accessors for bits `high` down to `low` of a field. A setter drops bits that do not fit.
macro_rules! bit_fields {
    ($($(#[$meta:meta])* $get:ident, $set:ident: $ty:ty = $field:ident[$high:literal : $low:literal];)*) => {$(
        $(#[$meta])*
        #[inline]
        pub fn $get(&self) -> $ty {
            $crate::wire::Packed::field(self.$field, $high, $low) as $ty
        }

        #[doc = concat!("Sets [`Self::", stringify!($get), "`].")]
        #[inline]
        pub fn $set(&mut self, value: $ty) {
            $crate::wire::Packed::set_field(&mut self.$field, $high, $low, value.into());
        }
    )*};
}

/// Declares an enumeration in which an unknown value is ordinary data.
macro_rules! open_enum {
    ($(#[$meta:meta])* pub struct $name:ident($ty:ty) { $($(#[$doc:meta])* $constant:ident = $value:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, Default)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(transparent)]
        pub struct $name(pub $ty);

        impl $name {
            $($(#[$doc])* pub const $constant: Self = Self($value);)*
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                $(if *self == Self::$constant {
                    return f.write_str(stringify!($constant));
                })*
                write!(f, "{:#x}", self.0)
            }
        }
    };
}

pub(crate) use {bit_fields, layouts, open_enum};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_written_without_touching_its_neighbours() {
        let mut word = Be32::new(0xaaaa_aaaa);
        word.set_field(27, 8, u32::MAX);
        assert_eq!(word.get(), 0xafff_ffaa);
        assert_eq!((word.field(31, 28), word.field(27, 8), word.field(0, 0)), (0xa, 0xf_ffff, 0));
    }
}
