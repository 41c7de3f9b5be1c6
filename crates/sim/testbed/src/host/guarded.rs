//! Memory accesses that report a bad address instead of crashing.
//!
//! They are leaf routines in one range of code. The fault handler resumes a fault in that range
//! at a common exit that returns failure, so a good access costs only a call.
//!
//! Addresses come from the driver or are meant for it, and fall under the trust that the crate's
//! documentation describes.

use std::arch::global_asm;
use std::mem::MaybeUninit;
use std::ops::Range;

use zerocopy::FromBytes;

use super::{PAGE, valgrind};

global_asm!(
    #[cfg(unix)]
    ".hidden testbed_guarded_copy, testbed_guarded_exchange, testbed_guarded_touch",
    #[cfg(unix)]
    ".hidden testbed_guarded_failure",
    r"
    .text
    .globl testbed_guarded_copy, testbed_guarded_exchange, testbed_guarded_touch
    .globl testbed_guarded_failure
    .p2align 4
testbed_guarded_copy:
    mov rcx, rdx
    cmp rcx, 128
    ja 5f
    jmp 3f
2:  mov rax, [rsi]
    mov [rdi], rax
    add rsi, 8
    add rdi, 8
3:  sub rcx, 8
    jae 2b
    add rcx, 8
    jz 6f
4:  mov al, [rsi]
    mov [rdi], al
    inc rsi
    inc rdi
    dec rcx
    jnz 4b
    jmp 6f
5:  rep movsb
6:  mov edx, 1
    ret
testbed_guarded_exchange:
    mov rax, rsi
    lock cmpxchg [rdi], rdx
    mov edx, 1
    ret
testbed_guarded_touch:
    movzx eax, byte ptr [rdi]
    test sil, sil
    jz 7f
    lock or byte ptr [rdi], 0
7:  mov edx, 1
    ret
testbed_guarded_failure:
    xor edx, edx
    ret
    "
);

#[repr(C)]
struct Outcome {
    value: u64,
    succeeded: u64,
}

unsafe extern "sysv64" {
    fn testbed_guarded_copy(to: u64, from: u64, length: usize) -> Outcome;
    fn testbed_guarded_exchange(address: u64, expected: u64, new: u64) -> Outcome;
    fn testbed_guarded_touch(address: u64, write: bool) -> Outcome;
    fn testbed_guarded_failure() -> Outcome;
}

/// The guarded code. A fault inside it resumes at its end.
pub(super) fn code() -> Range<u64> {
    testbed_guarded_copy as *const () as u64..testbed_guarded_failure as *const () as u64
}

/// Copies between two ranges that do not overlap.
pub(crate) fn copy(to: u64, from: u64, length: usize) -> bool {
    // SAFETY: a fault is caught, and the addresses are trusted as the module explains.
    unsafe { testbed_guarded_copy(to, from, length) }.succeeded != 0
}

pub(crate) fn read<T: FromBytes>(address: u64) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    copy(value.as_mut_ptr() as u64, address, size_of::<T>())
        // SAFETY: the copy wrote every byte, and any bytes are a `T`.
        .then(|| unsafe { value.assume_init() })
}

pub(crate) fn read_into(address: u64, bytes: &mut [u8]) -> bool {
    copy(bytes.as_mut_ptr() as u64, address, bytes.len())
}

pub(crate) fn write(address: u64, bytes: &[u8]) -> bool {
    copy(address, bytes.as_ptr() as u64, bytes.len())
}

/// Returns what the word held.
pub(crate) fn compare_exchange(address: u64, expected: u64, new: u64) -> Option<u64> {
    // SAFETY: as in `copy`.
    let outcome = unsafe { testbed_guarded_exchange(address, expected, new) };
    (outcome.succeeded != 0).then_some(outcome.value)
}

/// Whether every page of a range can be read, and written too if `write`. Changes nothing.
pub(crate) fn probe(address: u64, length: usize, write: bool) -> bool {
    let Some(end) = address.checked_add(length as u64) else { return false };
    if !valgrind::is_addressable(address, length) {
        return false;
    }
    valgrind::unreported(|| {
        let mut at = address;
        while at < end {
            // SAFETY: a fault is caught, and the atomic OR of zero leaves the byte as it is.
            if unsafe { testbed_guarded_touch(at, write) }.succeeded == 0 {
                return false;
            }
            at = (at | (PAGE as u64 - 1)) + 1;
        }
        true
    })
}
