//! A manual-reset event in four bytes.

use core::time::Duration;

use crate::Passive;
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use crate::sync::parking;
use crate::time::Instant;

const SET: u32 = 1;
const WAITERS: u32 = 2;
/// The remaining bits count sets, so that a waiter sees one that a reset has already undone.
const GENERATION: u32 = 4;

/// A manual-reset event. A thread that returns from a wait may free the event at once.
#[derive(Default)]
pub struct Event(AtomicU32);

impl Event {
    /// An event that is not set.
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    fn key(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// Sets the event and releases every waiter.
    pub fn set(&self) {
        let key = self.key();
        let set = |state: u32| Some(state.wrapping_add(GENERATION) & !WAITERS | SET);
        if self.0.fetch_update(AcqRel, Relaxed, set).is_ok_and(|state| state & WAITERS != 0) {
            parking::unpark(key, usize::MAX);
        }
    }

    /// Clears the event. The caller then sees all that was done before the sets that it undid.
    pub fn reset(&self) {
        self.0.fetch_and(!SET, AcqRel);
    }

    /// Whether the event is set.
    pub fn is_set(&self) -> bool {
        self.0.load(Acquire) & SET != 0
    }

    /// Waits until the event is set.
    pub fn wait(&self, passive: Passive) {
        self.wait_until(passive, None);
    }

    /// Waits until the event is set, and returns `false` if `timeout` passes first.
    pub fn wait_for(&self, passive: Passive, timeout: Duration) -> bool {
        self.wait_until(passive, Some(Instant::now() + timeout))
    }

    fn wait_until(&self, passive: Passive, deadline: Option<Instant>) -> bool {
        let generation = self.0.load(Acquire) / GENERATION;
        let released = |state: u32| state & SET != 0 || state / GENERATION != generation;
        while !released(self.0.load(Acquire)) {
            let left = deadline.map(|deadline| deadline - Instant::now());
            if left == Some(Duration::ZERO) {
                return false;
            }
            let must_wait = || !released(self.0.fetch_or(WAITERS, Acquire));
            parking::park(passive, self.key(), left, must_wait);
        }
        true
    }
}
