//! Reports of states that the code holds to be impossible, like Linux's `WARN_ON`.
//!
//! A checked build stops there. A release build traces the place and counts it, and the caller
//! then fails the operation. Bad input is never a bug: it gets a status.
//!
//! ```
//! use complib_kmode::{OrBug, bug_on};
//!
//! fn release(slots: &mut [bool], index: usize) -> Option<()> {
//!     let busy = slots.get_mut(index).or_bug("a completion names no slot")?;
//!     if bug_on!(!*busy, "slot {} is released twice", index) {
//!         return None;
//!     }
//!     *busy = false;
//!     Some(())
//! }
//! # release(&mut [true], 0).unwrap();
//! ```

#![allow(unsafe_code)]

use core::panic::Location;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::trace::{AL_DBG_ERROR, trace_error};

/// The debugger finds it in the PDB, and the testbed among the exports.
#[unsafe(no_mangle)]
static g_cl_bug_count: AtomicU64 = AtomicU64::new(0);

/// How many bugs have been reported.
pub fn count() -> u64 {
    g_cl_bug_count.load(Relaxed)
}

#[doc(hidden)]
#[cold]
#[inline(never)]
#[track_caller]
#[allow(clippy::panic, reason = "only a checked build has it")]
pub fn record(what: &'static str) {
    g_cl_bug_count.fetch_add(1, Relaxed);
    let place = Location::caller();
    trace_error!(AL_DBG_ERROR, "BUG at {}:{}: {}", place.file(), place.line(), what);
    if cfg!(debug_assertions) {
        panic!("BUG: {what}");
    }
}

/// Reports a broken invariant. It takes a message, as the trace macros do.
#[macro_export]
macro_rules! bug {
    ($what:literal $(,)?) => {
        $crate::bug::record($what)
    };
    ($format:literal $(, $argument:expr)+ $(,)?) => {{
        $crate::trace_error!($crate::trace::AL_DBG_ERROR, $format $(, $argument)+);
        $crate::bug::record($format)
    }};
}

/// Calls [`bug!`] if the condition holds, and gives the condition.
#[macro_export]
macro_rules! bug_on {
    ($condition:expr, $($message:tt)+) => {{
        let is_broken: bool = $condition;
        if is_broken {
            $crate::bug!($($message)+);
        }
        is_broken
    }};
}

/// [`bug!`] for a value that must be there.
pub trait OrBug {
    /// Reports `what` if this is `None` or an error, and gives it back for the caller to fail with.
    #[track_caller]
    fn or_bug(self, what: &'static str) -> Self;
}

impl<T> OrBug for Option<T> {
    #[inline]
    fn or_bug(self, what: &'static str) -> Self {
        if self.is_none() {
            record(what);
        }
        self
    }
}

impl<T, E> OrBug for Result<T, E> {
    #[inline]
    fn or_bug(self, what: &'static str) -> Self {
        if self.is_err() {
            record(what);
        }
        self
    }
}
