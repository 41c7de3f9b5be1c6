//! Aids for tests that run in an ordinary process.

#![allow(unsafe_code)]

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Acquire;
use std::boxed::Box;
use std::time::{Duration, Instant};

use crate::Passive;
use crate::os::{self, CONTEXT};

/// How long a test waits for something that must happen. Only a failing test waits that long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Waits until `condition` holds.
///
/// # Panics
///
/// If it does not within [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// The proof of passive level.
///
/// # Panics
///
/// Under a spin lock or in a DPC.
#[track_caller]
pub fn passive() -> Passive {
    assert!(os::is_passive(), "not at passive level");
    // SAFETY: Checked above, and checked again by every wait and print of this backend.
    unsafe { Passive::assume() }
}

/// Sends each printed line to `debugger` instead of standard error.
pub fn attach_debugger(debugger: impl FnMut(&str) + Send + 'static) {
    *os::lock(&os::DEBUGGER) = Some(Box::new(debugger));
}

/// Makes one allocation on this thread fail: the next if `nth` is 0, the one after if 1, and so
/// on. Dropping the result disarms the failure.
pub fn fail_allocation(nth: usize) -> PlantedFailure {
    CONTEXT.with(|context| context.fail_countdown.set(nth + 1));
    PlantedFailure(core::marker::PhantomData)
}

/// A failure planted by [`fail_allocation`].
#[must_use = "dropping it disarms the failure"]
pub struct PlantedFailure(core::marker::PhantomData<*mut ()>);

impl PlantedFailure {
    /// Whether the allocation has been reached, and failed.
    pub fn happened(&self) -> bool {
        CONTEXT.with(|context| context.fail_countdown.get() == 0)
    }
}

impl Drop for PlantedFailure {
    fn drop(&mut self) {
        CONTEXT.with(|context| context.fail_countdown.set(0));
    }
}

/// Counts one test's live blocks, undisturbed by tests that run beside it.
#[derive(Clone, Copy)]
pub struct Ledger(&'static AtomicUsize);

impl Ledger {
    /// From now on, counts what is allocated by this thread, and by the workers and
    /// [`Thread`](crate::thread::Thread)s that it starts. Any thread may free the blocks.
    pub fn open() -> Self {
        let ledger = Self(Box::leak(Box::default()));
        ledger.join();
        ledger
    }

    /// Counts the calling thread's allocations too.
    pub fn join(self) {
        CONTEXT.with(|context| context.ledger.set(Some(self.0)));
    }

    /// The blocks that have been counted and not freed.
    pub fn live_blocks(self) -> usize {
        self.0.load(Acquire)
    }
}
