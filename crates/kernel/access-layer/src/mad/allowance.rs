//! An amount whose parts are held by datagrams on their way, so that a flood of them stays bounded.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use complib_kmode::mem::Arc;
use verbs::{OrNoMemory, Result};

use super::TAG;

/// What is left of the amount.
pub struct Allowance(Arc<AtomicU32>);

/// A part of an [`Allowance`], which gets it back when this is dropped.
pub struct Allotment {
    left: Arc<AtomicU32>,
    amount: u32,
}

impl Allowance {
    /// With all of `amount` left.
    pub fn try_new(amount: u32) -> Result<Self> {
        Arc::try_new(TAG, AtomicU32::new(amount)).map(Self).or_no_memory()
    }

    /// Takes as much of `wanted` as is left, unless that is nothing.
    pub fn take(&self, wanted: u32) -> Option<Allotment> {
        let lower = |left: u32| (left > 0).then(|| left.saturating_sub(wanted));
        let before = self.0.fetch_update(Relaxed, Relaxed, lower).ok()?;
        Some(Allotment { left: self.0.clone(), amount: before.min(wanted) })
    }
}

impl Allotment {
    pub(super) fn amount(&self) -> u32 {
        self.amount
    }
}

impl Drop for Allotment {
    fn drop(&mut self) {
        self.left.fetch_add(self.amount, Relaxed);
    }
}
