//! The only instructions that touch shared bytes.
//!
//! In Rust a plain copy that races a write is undefined, and so are racing atomics of different
//! sizes. So every access is assembly, which the compiler cannot look into, repeat or drop. For the
//! memory model, each one stands for atomic loads and stores of single bytes, and those may race.

use core::arch::{asm, naked_asm};
use core::ffi::c_void;

unsafe extern "C" {
    fn memmove(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
}

/// The system's `memmove`, hidden from the compiler, which would assume that nothing races it.
///
/// # Safety
///
/// `from` is readable and `to` is writable for `len` bytes. Whatever else touches them meanwhile,
/// other than to read `from`, does so through this module or from outside Rust.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn copy(to: *mut u8, from: *const u8, len: usize) {
    naked_asm!("jmp {}", sym memmove)
}

/// Adds to a word, and returns its old value.
///
/// # Safety
///
/// `word` is aligned, and is as [`copy`] needs `to`.
#[inline]
pub(super) unsafe fn fetch_add(word: *mut u64, mut value: u64) -> u64 {
    // SAFETY: As the caller promises.
    unsafe { asm!("lock xadd [{}], {}", in(reg) word, inout(reg) value, options(nostack)) };
    value
}

/// Stores `new` if the word holds `expected`, and returns its old value.
///
/// # Safety
///
/// As for [`fetch_add`].
#[inline]
pub(super) unsafe fn compare_swap(word: *mut u64, expected: u64, new: u64) -> u64 {
    let old;
    // SAFETY: As the caller promises.
    unsafe {
        asm!(
            "lock cmpxchg [{}], {}",
            in(reg) word, in(reg) new, inout("rax") expected => old, options(nostack),
        );
    }
    old
}

/// Reads a word. On x86-64 every load has acquire order.
///
/// # Safety
///
/// As for [`fetch_add`].
#[inline]
pub(super) unsafe fn load(word: *mut u64) -> u64 {
    let value;
    // SAFETY: As the caller promises.
    unsafe {
        asm!("mov {}, [{}]", out(reg) value, in(reg) word, options(nostack, preserves_flags))
    };
    value
}

/// Writes a word. On x86-64 every store has release order.
///
/// # Safety
///
/// As for [`fetch_add`].
#[inline]
pub(super) unsafe fn store(word: *mut u64, value: u64) {
    // SAFETY: As the caller promises.
    unsafe { asm!("mov [{}], {}", in(reg) word, in(reg) value, options(nostack, preserves_flags)) };
}
