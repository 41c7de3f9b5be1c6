//! Fails one chosen call out of the driver's fallible calls.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Faults {
    /// Zero when no failure is due.
    countdown: AtomicU64,
    struck: Mutex<Option<&'static str>>,
}

impl Faults {
    pub fn arm(&self, nth: u64) {
        *self.struck.lock() = None;
        self.countdown.store(nth, Relaxed);
    }

    /// Counts a fallible call, and says whether it must fail.
    pub fn strikes(&self, routine: &'static str) -> bool {
        let due =
            self.countdown.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1);
        if due {
            *self.struck.lock() = Some(routine);
        }
        due
    }

    pub fn struck(&self) -> Option<&'static str> {
        *self.struck.lock()
    }
}
