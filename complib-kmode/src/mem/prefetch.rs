//! A hint to the processor's cache.

#![allow(unsafe_code)]

use core::marker::PhantomData;

const CACHE_LINE: usize = 64;

/// The cache lines of a `T`, which should start one. They can be asked for without access to the
/// value, such as before its lock is held. Doing so after the value has gone is only wasted.
pub struct CacheLines<T>(usize, PhantomData<fn(T)>);

impl<T> CacheLines<T> {
    /// The lines where `value` is now.
    #[inline]
    pub fn of(value: &T) -> Self {
        Self(core::ptr::from_ref(value).addr(), PhantomData)
    }

    /// Asks for all of them at once, for writing. If another processor wrote them last, the misses
    /// then overlap instead of following each other.
    #[inline]
    pub fn prefetch(&self) {
        for offset in (0..size_of::<T>()).step_by(CACHE_LINE) {
            prefetch_line(self.0 + offset);
        }
    }
}

#[inline]
fn prefetch_line(_address: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: A prefetch changes no memory and never faults. 64-bit Windows requires this one.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, nomem, preserves_flags));
    }
}

/// Asks for the line of `_address`, for reading. Any number will do.
#[inline]
pub(crate) fn prefetch_to_read(_address: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: A prefetch changes no memory and never faults.
    unsafe {
        use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // Unlike assembly, this takes the address's arithmetic into the one instruction.
        _mm_prefetch::<_MM_HINT_T0>(core::ptr::without_provenance(_address));
    }
}
