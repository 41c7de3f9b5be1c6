//! Threads that wait for a change at an address.
//!
//! A waiter's kernel event is on its own stack, so what it waits for needs only a few bits. A waker
//! uses the address as a key and never touches it, so the waiter may free that memory at once.

#![allow(unsafe_code)]

use core::cell::Cell;
use core::ptr;
use core::time::Duration;

use super::SpinLock;
use crate::mem::{spread, table};
use crate::{Passive, os};

struct Waiter {
    key: usize,
    signal: *const os::Signal,
    next: Cell<*const Waiter>,
}

/// A chain with at most one entry for each blocked thread.
struct Bucket(Cell<*const Waiter>);

// SAFETY: A waiter stays valid until it has been unlinked, under the bucket's lock.
unsafe impl Send for Bucket {}

const BUCKET_BITS: u32 = 7;

static BUCKETS: [SpinLock<Bucket>; 1 << BUCKET_BITS] =
    [const { SpinLock::new(Bucket(Cell::new(ptr::null()))) }; 1 << BUCKET_BITS];

fn bucket(key: usize) -> &'static SpinLock<Bucket> {
    table::entry(&BUCKETS, spread(key as u64, BUCKET_BITS))
}

impl Bucket {
    /// Unlinks up to `limit` waiters that `select` picks.
    fn unlink(&mut self, mut limit: usize, mut select: impl FnMut(&Waiter) -> bool) {
        let mut link = &self.0;
        // SAFETY: No waiter leaves `park` while the bucket is locked.
        while let Some(waiter) = unsafe { link.get().as_ref() }.filter(|_| limit > 0) {
            if select(waiter) {
                link.set(waiter.next.get());
                limit -= 1;
            } else {
                link = &waiter.next;
            }
        }
    }
}

/// Blocks until `key` is unparked or the time is up, unless `must_wait` is false. No unpark can
/// slip in between that test and the wait. May return early, so callers loop.
pub(crate) fn park(
    passive: Passive,
    key: usize,
    timeout: Option<Duration>,
    must_wait: impl FnOnce() -> bool,
) {
    os::Signal::with(|signal| {
        let waiter = Waiter { key, signal, next: Cell::new(ptr::null()) };
        let linked = bucket(key).with_unchecked(|bucket| {
            let must_wait = must_wait();
            if must_wait {
                waiter.next.set(bucket.0.replace(&waiter));
            }
            must_wait
        });
        if linked {
            signal.wait(passive, timeout);
            // Taking the lock also waits until a waker has finished with the signal.
            bucket(key).with_unchecked(|bucket| bucket.unlink(1, |other| ptr::eq(other, &waiter)));
        }
    });
}

/// Wakes up to `limit` threads that are parked on `key`.
pub(crate) fn unpark(key: usize, limit: usize) {
    bucket(key).with(|bucket| {
        bucket.unlink(limit, |waiter| {
            if waiter.key != key {
                return false;
            }
            // SAFETY: The signal outlives its waiter.
            unsafe { &*waiter.signal }.raise();
            true
        });
    });
}
