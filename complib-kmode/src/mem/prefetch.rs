//! A hint to the processor's cache.

#![allow(unsafe_code)]

const CACHE_LINE: usize = 64;

/// Asks for all of `value`'s cache lines at once, for writing. If another processor wrote it last,
/// the misses then overlap instead of following each other. `value` should start a line.
#[inline]
pub fn prefetch<T>(value: &T) {
    for offset in (0..size_of::<T>()).step_by(CACHE_LINE) {
        prefetch_line(core::ptr::from_ref(value).addr() + offset);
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
