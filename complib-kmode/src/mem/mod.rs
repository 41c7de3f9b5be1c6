//! Fallible, tracked, non-paged memory.
//!
//! Each allocation is counted under its tag and the source line that asked for it. Alignments up
//! to 4096 are honoured. Everything here may be used and dropped at dispatch level.

mod arc;
pub(crate) mod block;
mod boxed;
mod buffer;
#[cfg(debug_assertions)]
mod checked;
mod fifo;
mod holders;
mod physical;
mod prefetch;
mod ring;
mod shared;
mod sites;
pub(crate) mod table;
pub mod tracker;
mod unsize;
mod vec;

use core::fmt;

pub(crate) use arc::RawArc;
pub use arc::{Arc, ArcRef, Weak};
pub use boxed::Box;
pub use fifo::Fifo;
pub(crate) use holders::Hold;
pub use holders::Holder;
pub use physical::{PhysicalLayout, PhysicalPages, PhysicalRange};
pub use prefetch::CacheLines;
pub(crate) use prefetch::prefetch_to_read;
pub use ring::Ring;
pub use shared::{SharedBuffer, SharedBytes, SharedBytesMut, SharedU64};
#[doc(hidden)]
pub use unsize::Unsize;
pub use vec::{IntoIter, Vec};

pub use crate::unsize;

/// Four characters that say what an allocation is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag([u8; 4]);

impl Tag {
    /// The tag that reads as `text`.
    pub const fn new(text: &[u8; 4]) -> Self {
        Self(*text)
    }

    /// The four characters.
    pub const fn bytes(self) -> [u8; 4] {
        self.0
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(formatter)
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// The system had no memory, or no other resource, for the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocError;

impl fmt::Display for AllocError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("insufficient memory")
    }
}

impl core::error::Error for AllocError {}

/// Hashes `key` to an index of `bits` bits, by Fibonacci hashing.
#[inline]
pub(crate) fn spread(key: u64, bits: u32) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize
}
