//! Notices a thread of the driver that has been woken and finds no processor, so that bulk work can make way for it.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::os;

/// A thread that has a free processor starts well within this time.
const OVERDUE_NANOS: u64 = 250_000;

/// When a thread was woken, if none has started since. Otherwise 0.
static SINCE: AtomicU64 = AtomicU64::new(0);

pub(super) fn note_wake_up() {
    if SINCE.load(Relaxed) == 0 {
        SINCE.store(os::now(), Relaxed);
    }
}

pub(super) fn note_running() {
    SINCE.store(0, Relaxed);
}

/// Whether the caller is to give up its processor. Only one is told so for each wake-up.
pub(super) fn take_overdue(now: u64) -> bool {
    let since = SINCE.load(Relaxed);
    since != 0
        && now.saturating_sub(since) > OVERDUE_NANOS
        && SINCE.compare_exchange(since, 0, Relaxed, Relaxed).is_ok()
}
