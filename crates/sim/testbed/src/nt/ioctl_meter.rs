//! The count and the cost of ioctls, for benchmarks.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Sharded, shard};
use crate::host;

thread_local!(static IS_IN_IOCTL: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is handing an ioctl to a driver. A global allocator may ask, to tell the testbed's allocations
/// from the program's.
pub fn is_in_ioctl() -> bool {
    IS_IN_IOCTL.get()
}

#[derive(Default)]
pub(crate) struct IoctlMeter(Sharded<AtomicU64>);

/// Holds what [`is_in_ioctl`] said before.
pub(crate) struct InIoctl(bool);

impl IoctlMeter {
    /// Counts an ioctl, and makes it pay for a system call as it would on Windows.
    #[inline]
    pub fn enter(&self) -> InIoctl {
        host::null_system_call();
        self.0[shard()].fetch_add(1, Relaxed);
        InIoctl(IS_IN_IOCTL.replace(true))
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|count| count.load(Relaxed)).sum()
    }
}

impl Drop for InIoctl {
    #[inline]
    fn drop(&mut self) {
        IS_IN_IOCTL.set(self.0);
    }
}
