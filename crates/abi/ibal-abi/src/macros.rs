//! Declarations of layouts and requests.

/// Declares C structures, each with its size in brackets and an offset before each field.
///
/// A wrong size or offset, or a gap that no field covers, does not compile. So a value never holds
/// an uninitialised byte, and is laid out alike on every target. The default value is all zeros.
/// A field whose name starts with `_pad` is padding.
///
/// ```
/// ibal_abi::layout! {
///     pub struct Pair[16] { 0 first: u32, 4 _pad4: [u8; 4], 8 second: u64 }
/// }
/// ```
///
/// ```compile_fail,E0080
/// ibal_abi::layout! {
///     pub struct Pair[16] { 0 first: u32, 4 _pad4: [u8; 4], 12 second: u64 }
/// }
/// ```
#[macro_export]
macro_rules! layout {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident[$size:literal] {
            $($(#[$field_meta:meta])* $offset:literal $field:ident: $type:ty),* $(,)?
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type),*
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        impl $crate::extension::Layout for $name {
            const PADDING: &'static [core::ops::Range<usize>] =
                &[$($crate::extension::padding(stringify!($field), $offset, size_of::<$type>())),*];
        }

        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(core::mem::offset_of!($name, $field) == $offset);)*
        };
    )*};
}

/// Declares marker types that implement [`Request`](crate::Request).
#[macro_export]
macro_rules! requests {
    ($($(#[$meta:meta])* $marker:ident = $code:expr, $name:literal, $input:ty => $output:ty;)*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        pub struct $marker;

        impl $crate::Request for $marker {
            const CODE: u32 = $code;
            const NAME: &'static str = $name;
            type Input = $input;
            type Output = $output;
        }
    )*};
}

/// Implements [`HasStatus`](crate::HasStatus) for outputs that have a `status: u32` field.
#[macro_export]
macro_rules! has_status {
    ($($output:ty),* $(,)?) => {$(
        impl $crate::HasStatus for $output {
            #[inline]
            fn raw_status(&self) -> u32 {
                self.status
            }

            #[inline]
            fn set_raw_status(&mut self, status: u32) {
                self.status = status;
            }
        }
    )*};
}
