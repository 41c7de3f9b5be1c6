//! The one seam between this library and the system. Both backends offer the same names.

#![allow(unsafe_code)]

#[cfg(not(all(windows, feature = "kernel")))]
mod host;
#[cfg(not(all(windows, feature = "kernel")))]
pub(crate) use host::*;

/// The alignment that the pool guarantees.
pub(crate) const POOL_ALIGN: usize = 16;

/// How many copies of per-processor state exist. Further processors share them.
pub(crate) const PROCESSOR_SLOTS: usize = 16;

/// The copy of per-processor state that the caller should use. The thread may move to another
/// processor at any time, so this spreads contention but grants no exclusion.
#[inline]
pub(crate) fn processor_slot() -> usize {
    processor() as usize % PROCESSOR_SLOTS
}

/// What a DPC, a timer or a new thread runs.
#[derive(Clone, Copy)]
pub(crate) struct Callback {
    pub(crate) function: fn(usize),
    pub(crate) context: usize,
}
