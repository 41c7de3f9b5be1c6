//! What all processes take from, with the rule that none can take the last of it.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use complib_kmode::bug_on;

/// The reserve is this part of the whole.
const RESERVE_DIVISOR: u64 = 4;
/// Within the reserve, a process may hold this part of what is still free.
const SHARE_DIVISOR: u64 = 64;

/// An amount that processes share: bytes, or objects of one kind.
///
/// Its last quarter is only for those that hold little. Their share shrinks with what is free, so hundreds of greedy
/// processes still leave some for the next.
pub struct Shared {
    used: AtomicU64,
    limit: u64,
}

impl Shared {
    /// With nothing taken.
    pub const fn new(limit: u64) -> Self {
        Self { used: AtomicU64::new(0), limit }
    }

    /// How much there is in all.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// How much is taken.
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// Takes `amount` for a process that then holds `own`, and says whether it may. The kernel's clients hold 0.
    #[must_use]
    pub fn take(&self, amount: u64, own: u64) -> bool {
        let take = |used: u64| {
            let free = self.limit.checked_sub(used.checked_add(amount)?)?;
            (free >= self.limit / RESERVE_DIVISOR || own <= free / SHARE_DIVISOR)
                .then(|| used + amount)
        };
        self.used.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    /// Returns what was taken.
    pub fn give(&self, amount: u64) {
        let lowered = self.used.fetch_update(Relaxed, Relaxed, |used| used.checked_sub(amount));
        bug_on!(lowered.is_err(), "more is given back than was taken");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_many_greedy_processes_leaves_some_for_the_next() {
        let shared = Shared::new(1 << 18);
        let take_all = || (1..).take_while(|&own| shared.take(1, own)).count();
        let taken = [(); 300].map(|()| take_all());
        assert_eq!(taken[..2], [3 << 16, 1008]);
        assert!(taken.is_sorted_by(|a, b| a >= b) && taken[299] >= 8, "{taken:?}");
        assert!(!shared.take(u64::MAX, 0) && shared.take(shared.limit() - shared.used(), 0));
        shared.give(shared.limit());
        assert_eq!(take_all(), 3 << 16);
    }
}
