//! The layouts and the numbers of the C headers, under their C names. They are the same on Linux and on Windows.
//!
//! A field that C may write while the library holds its object is atomic. One whose name begins with `_` is not used here.

#![allow(non_camel_case_types)]

/// Declares constants and structures, and for the tests what a C compiler must say of them.
///
/// `field = "path"` gives the C name of a member of a union.
macro_rules! layouts {
    (
        $(const $kind:ty { $($constant:ident = $value:expr),* $(,)? })*
        $($(#[$attribute:meta])* struct $name:ident { $($field:ident $(= $path:literal)?: $type:ty),* $(,)? })*
    ) => {
        $($(pub const $constant: $kind = $value;)*)*
        $($(#[$attribute])* #[repr(C)] pub struct $name { $(pub $field: $type),* })*

        #[cfg(test)]
        pub(in crate::abi) fn facts() -> Vec<(String, i64)> {
            let mut facts = vec![$($((stringify!($constant).into(), $constant as i64),)*)*];
            $(
                facts.push((format!("sizeof(struct {})", stringify!($name)), size_of::<$name>() as i64));
                $(if let [.., path] = [stringify!($field) $(, $path)?] && !path.starts_with('_') {
                    let path = path.trim_start_matches("r#");
                    let offset = std::mem::offset_of!($name, $field) as i64;
                    facts.push((format!("offsetof(struct {}, {path})", stringify!($name)), offset));
                })*
            )*
            facts
        }
    };
}

mod cm;
mod device;
mod queues;
#[cfg(test)]
mod tests;
mod work;

pub use cm::*;
pub use device::*;
pub use queues::*;
pub use work::*;

/// The room of a `pthread_mutex_t` and a `pthread_cond_t`. Only rdma-core's own code uses them.
pub type UnusedLocks = [u64; 11];

/// The address of a function that the headers call, or 0.
pub type Slot = usize;

/// `union ibv_gid`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct ibv_gid(pub [u8; 16]);

/// Text of a fixed size, which ends with a zero.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text<const N: usize>(pub [u8; N]);

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> From<&str> for Text<N> {
    fn from(text: &str) -> Self {
        let mut padded = Self::default();
        padded.0.iter_mut().zip(text.bytes().take(N - 1)).for_each(|(place, byte)| *place = byte);
        padded
    }
}
