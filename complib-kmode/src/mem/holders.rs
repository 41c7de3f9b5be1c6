//! Who holds the references to an [`Arc`](super::Arc).

/// A source line that made references which are still held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder {
    /// The source file.
    pub file: &'static str,
    /// The line in it.
    pub line: u32,
    /// How many references.
    pub references: u64,
}

#[cfg(debug_assertions)]
pub(crate) use recorded::{Hold, Holders};
#[cfg(not(debug_assertions))]
pub(crate) use unrecorded::{Hold, Holders};

#[cfg(debug_assertions)]
mod recorded;
#[cfg(not(debug_assertions))]
mod unrecorded;
