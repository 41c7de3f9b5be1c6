//! The one seam between this library and the system. Both backends offer the same names.

#![allow(unsafe_code)]

#[cfg(not(all(windows, feature = "kernel")))]
mod host;
#[cfg(not(all(windows, feature = "kernel")))]
pub(crate) use host::*;
#[cfg(all(windows, feature = "kernel"))]
mod kernel;
#[cfg(all(windows, feature = "kernel"))]
pub(crate) use kernel::*;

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

/// What a DPC or a timer runs.
#[derive(Clone, Copy)]
pub(crate) struct Callback {
    pub(crate) function: fn(usize),
    pub(crate) context: usize,
}

/// What a new thread runs.
pub(crate) trait Task: 'static {
    /// # Safety
    ///
    /// `this` is what the thread was started with, and this is the thread's one call.
    unsafe fn run(this: *mut Self);
}

/// One line of the trace.
#[cfg_attr(
    not(all(windows, feature = "kernel")),
    expect(dead_code, reason = "only ETW has fields")
)]
pub(crate) struct Line<'a> {
    /// It has no line end.
    pub(crate) text: &'a str,
    pub(crate) level: crate::trace::Level,
    pub(crate) flags: u32,
    /// When it was traced, which may be well before it is printed.
    pub(crate) time: u64,
}
